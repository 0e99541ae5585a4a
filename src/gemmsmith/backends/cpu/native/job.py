"""The loop that drives every generated product, and the tables that it reads.

As in BLIS, one loop serves all types and layouts, and calls a small function for each part of the work:

    for each task, a block of the result:
        for each block of K:
            pack that block of `b`, unless the last task left it there
            sweep the task's rows of `a` over it, and add to the task's sums
        finish the sums into the result

Each thread runs the loop once, with a workspace of its own, and takes tasks from a shared counter.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from gemmsmith.runtime.native.builder import DOUBLE, INDEX, POINTER, Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

T = TypeVar("T")

MOST_ARRAYS = 12
# Further than any row or column.
UNLIMITED = 1 << 60
MATRIX_BYTES = 24

# The matrix, its first line and K, the lines and depth, the target, its width in lines, and its pitch.
PACK = (POINTER, INDEX, INDEX, INDEX, INDEX, POINTER, INDEX, INDEX)
# The job, and then the fields of `Block`.
SWEEP = (POINTER, POINTER, *[INDEX] * 8, POINTER, POINTER, POINTER)
# The matrix `out`, the sums and their two strides, the first line and place, the number of each, the bounds
# of `place - line`, alpha and beta.
FINISH = (POINTER, POINTER, *[INDEX] * 8, DOUBLE, DOUBLE)


class Job(NamedTuple, Generic[T]):
    """What stays the same in every run. Strides and offsets count bytes.

    In memory it is followed by the two strides of each array, and then by a row `extent, stride of each
    array` for each batch axis. The arrays are `b`, `a`, whatever else `a` is decoded with, `out`, and the
    other terms of the finish.
    """

    m: T
    n: T
    k: T
    task_rows: T
    task_columns: T
    # The rows of a task that are summed and finished together.
    pass_rows: T
    block_depth: T
    tasks: T
    arrays: T
    rank: T
    # Which array `out` is.
    out: T
    # The addresses of the parts.
    pack_a: T
    pack_b: T
    sweep: T
    finish: T
    # Of an element of `a`, or 0 if its pack does its own prefetching.
    a_bits: T
    # Of packed `b`, which starts the workspace.
    b_width: T
    b_pitch: T
    # In the workspace.
    spare: T
    sums: T
    sums_row: T
    sums_column: T
    # Whether the finish's lines are the columns of the result.
    by_columns: T
    # Whether only the lower triangle is summed, and each sum also serves its mirror image.
    mirrors: T

    @staticmethod
    def read(pointer: Value) -> Job[Value]:
        return Job(*pointer.code.integers(pointer, len(Job._fields)))


class Matrix(NamedTuple):
    """One matrix of a batch. Its lines are the rows of `a`, the columns of `b`, or those of the finish."""

    address: Value
    line_stride: Value
    stride: Value

    @staticmethod
    def read(pointer: Value, place: int = 0) -> Matrix:
        code, entry = pointer.code, pointer + place * MATRIX_BYTES
        return Matrix(code.load(POINTER, entry), *code.integers(entry + 8, 2))

    def at(self, line: Value, place: Value) -> Value:
        return self.address + (line * self.line_stride + place * self.stride)


class Block(NamedTuple):
    """What one sweep multiplies."""

    a: Value
    # Where it starts in `a`.
    row: Value
    k: Value
    rows: Value
    columns: Value
    depth: Value
    # Row i needs no column beyond i + reach.
    reach: Value
    # What packing `b` gave.
    b_exponent: Value
    # Whether this is the first sweep since then. If not, `spare` is as the last one left it.
    b_is_new: Value
    b: Value
    spare: Value
    # They hold nothing yet where `k` is zero.
    sums: Value


@dataclass(frozen=True)
class Driver:
    """Takes the job, a run's counter followed by its arrays' addresses, a workspace, alpha and beta."""

    SIGNATURE: ClassVar[tuple[Type, ...]] = (POINTER, POINTER, POINTER, DOUBLE, DOUBLE)

    def write(self, code: Builder, processor: Processor) -> None:
        table, run, workspace, alpha, beta = code.parameters
        job, matrices = Job.read(table), code.slot(MOST_ARRAYS * MATRIX_BYTES)
        row_blocks = (job.m + job.task_rows - 1) // job.task_rows
        column_blocks = (job.n + job.task_columns - 1) // job.task_columns
        # The address, column and K of the block of `b` that is packed.
        packed = [code.variable(code.index(-1)) for _ in range(3)]
        b_exponent, sums = code.variable(code.index(0)), workspace + job.sums
        counter = code.variable(code.take_next(run))
        with code.while_below(counter, job.tasks) as task:
            first_row = task % row_blocks * job.task_rows
            last_row = code.minimum(first_row + job.task_rows, job.m)
            column = task // row_blocks % column_blocks * job.task_columns
            columns = code.minimum(job.n - column, job.task_columns)
            _locate(job, table, run + 8, task // (row_blocks * column_blocks), matrices)
            # A `gram` needs no row above the diagonal.
            first_row = code.select(job.mirrors > 0, code.maximum(first_row, column), first_row)
            with code.loop(last_row, job.pass_rows, first_row) as row:
                rows = code.minimum(last_row - row, job.pass_rows)
                reach = code.select(job.mirrors > 0, row - column, UNLIMITED)
                with code.loop(job.k, job.block_depth) as k:
                    depth = code.minimum(job.k - k, job.block_depth)
                    wanted = list(zip(packed, (code.load(INDEX, matrices), column, k), strict=True))
                    same = [held.get().equals(value) for held, value in wanted]
                    is_new = ~(same[0] & same[1] & same[2])
                    with code.when(is_new):
                        layout = workspace, job.b_width, job.b_pitch
                        b_exponent.set(code.call(job.pack_b, matrices, column, k, columns, depth, *layout))
                        for held, value in wanted:
                            held.set(value)
                    sizes = row, k, rows, columns, depth, reach, b_exponent.get(), is_new.cast("zext", INDEX)
                    block = Block(matrices + MATRIX_BYTES, *sizes, workspace, workspace + job.spare, sums)
                    code.call(job.sweep, table, *block)
                # The second round finishes the mirror image, without the diagonal.
                with code.loop(job.mirrors + 1) as is_mirrored:
                    crosswise = (is_mirrored ^ job.by_columns) > 0
                    pairs = (job.sums_row, job.sums_column), (row, column), (rows, columns)
                    oriented = [
                        code.select(crosswise, pair[1 - i], pair[i]) for pair in pairs for i in range(2)
                    ]
                    low = code.select(crosswise, is_mirrored - reach, -UNLIMITED)
                    high = code.select(~crosswise, reach + 1 - is_mirrored, UNLIMITED)
                    out = matrices + job.out * MATRIX_BYTES
                    code.call(job.finish, out, sums, *oriented, low, high, alpha, beta)
            counter.set(code.take_next(run))


def _locate(job: Job[Value], table: Value, addresses: Value, position: Value, matrices: Value) -> None:
    """Writes each array's `Matrix` for one position in the batch."""
    code, strides = table.code, table + 8 * len(job)
    with code.loop(job.arrays) as array:
        entries = code.load(INDEX, addresses + array * 8), *code.integers(strides + array * 16, 2)
        code.store(code.vector(entries), matrices + array * MATRIX_BYTES)
    rest = code.variable(position)
    with code.loop(job.rank) as axis:
        entry = strides + (job.arrays * 16 + axis * (job.arrays + 1) * 8)
        extent = code.load(INDEX, entry)
        index = rest.get() % extent
        rest.set(rest.get() // extent)
        with code.loop(job.arrays) as array:
            matrix = matrices + array * MATRIX_BYTES
            code.store(code.load(INDEX, matrix) + index * code.load(INDEX, entry + (array * 8 + 8)), matrix)
