"""Lays out one generated product's tasks and workspace, and runs it on the threads."""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gemmsmith.arrays.storage import host_memory
from gemmsmith.backends.cpu import threads
from gemmsmith.backends.cpu.memory import CACHE_LINE
from gemmsmith.backends.cpu.native import narrow
from gemmsmith.backends.cpu.native.arithmetic import Arithmetic
from gemmsmith.backends.cpu.native.blocked import CHUNK, SPARE_WORDS, STRIP_ROWS
from gemmsmith.backends.cpu.native.finish import Finish, Term
from gemmsmith.backends.cpu.native.job import MOST_ARRAYS, Driver, Job
from gemmsmith.core.dtypes import uint8
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.quantization import UNIT_ROWS
from gemmsmith.planner.algorithm import log
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.compiler import Function, Processor

# So many tasks for each thread even out their finishing times.
_TASKS_PER_THREAD = 4


class Method(NamedTuple):
    """How a product is generated."""

    # As the sweep sees it, which may be the transpose of the caller's.
    problem: Problem
    arithmetic: Arithmetic
    sweep: Function
    pack_a: Function | None
    pack_b: Function
    # Then the sums lie by rows. Otherwise `b` is packed in lines, and the sums lie by columns.
    b_in_strips: bool
    # The sweep's rows and columns come in multiples of these.
    grain: tuple[int, int]
    # Of a task.
    most: tuple[int, int]
    # The estimate for one thread.
    microseconds: float
    description: str
    mirrors: bool = False


def block_bytes(processor: Processor) -> int:
    """Of packed `b`: half of the second-level cache that processors with such vectors have at least."""
    return 2**19 if processor.vector_bytes == 64 else 2**18


def finish_terms(problem: Problem) -> list[Operand]:
    """`out`, and what is applied to the sums on their way there, in that order."""
    inputs = problem.inputs[2:]
    return [problem.out, *(each for role in ("scale", "c", "bias") for each in inputs if each.role == role)]


def sections(operand: Operand) -> list[tuple[Operand, int]]:
    """A factor as the matrices that generated code reads, each with its offset in the operand's buffer."""
    if (matrix := operand.quantization) is None:
        return [(operand, 0)]
    found = []
    for name in ("codes", "scales", "zeros", "global_scale"):
        if section := matrix.sections.get(name):
            dtype, pitch = section.dtype, section.strides[0]
            if name == "codes":
                dtype, pitch = uint8, pitch * dtype.itemsize // (UNIT_ROWS if matrix.kind.bits == 4 else 1)
            batch = tuple(step // dtype.itemsize for step in operand.batch_strides)
            strides = (pitch, 1) if name == "codes" else (1, pitch)
            found.append((Operand(dtype, batch, *strides, name=operand.name), section.offset))
    return found


def arrays(problem: Problem) -> list[tuple[Operand, int]]:
    """Those of a `Job`, with their offsets."""
    return [(problem.b.transposed(), 0), *sections(problem.a), *((each, 0) for each in finish_terms(problem))]


def can_finish(problem: Problem, processor: Processor) -> bool:
    """Whether generated code can take the sums all the way to `out`."""
    out, *terms = finish_terms(problem)
    scalar = problem.scalar_type
    if problem.function or problem.block_scales or problem.has_device_scalar or len(terms) > MOST_ARRAYS - 5:
        return False
    # An integer alpha passes as a double.
    if scalar.is_complex or (scalar.is_integer and scalar is not problem.accumulator):
        return False
    return narrow.can_round(scalar, out.dtype, processor) and all(
        narrow.can_widen(each.dtype, processor) and not (each.is_number or each.negated) for each in terms
    )


def finishes_by_columns(problem: Problem) -> bool:
    return problem.m > 1 and (problem.n == 1 or problem.out.is_by_columns)


def task_shape(method: Method, thread_count: int) -> tuple[int, int]:
    """Even blocks of the result: the largest that fit the caches and give every thread several."""
    problem = method.problem
    sizes = problem.m, problem.n
    counts = [ceildiv(size, most) for size, most in zip(sizes, method.most, strict=True)]
    wanted = ceildiv(_TASKS_PER_THREAD * thread_count * (1 + method.mirrors), problem.batch_count)
    while True:
        rows, columns = (
            round_up(ceildiv(*x[:2]), x[2]) for x in zip(sizes, counts, method.grain, strict=True)
        )
        splits_columns = method.b_in_strips and columns > max(method.grain[1], STRIP_ROWS)
        splits_rows = rows > max(method.grain[0], STRIP_ROWS)
        if thread_count == 1 or counts[0] * counts[1] >= wanted or not (splits_rows or splits_columns):
            return rows, columns
        counts[splits_columns and (columns > rows or not splits_rows)] *= 2


class Product:
    """A method with its code loaded. `run` takes the addresses of its `arrays`, and then alpha and beta."""

    def __init__(self, method: Method) -> None:
        self._method, problem = method, method.problem
        self._by_columns = finishes_by_columns(problem)
        terms = [each.transposed() if self._by_columns else each for each in finish_terms(problem)]
        factors = [each for each, _ in arrays(problem)[: -len(terms)]]
        self._arrays, self._out = [*factors, *terms], len(factors)
        described = tuple(Term(each.role, each.dtype, _access(each)) for each in terms)
        parts = (
            method.pack_a,
            method.pack_b,
            method.sweep,
            Finish(problem.accumulator, problem.scalar_type, described),
        )
        # They keep the code alive.
        self._parts = [part and compiler.load(part) for part in parts]
        self._driver = compiler.load(Driver())
        self._shared = ctypes.c_int64 * (1 + len(self._arrays))
        self._job = functools.cache(self._lay_out)

    def run(self, stream: int, *values: Any) -> None:
        *addresses, alpha, beta = values
        count = threads.worth(self._method.microseconds)
        (job, tasks, size), shared = self._job(count), self._shared(0, *addresses)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: %d tasks on %d threads", self._method.description, tasks, count)
        # All memory is found before anything is written.
        count = min(count, tasks)
        _owner, start = host_memory(count * size)
        workspaces = range(start, start + count * size, size)
        threads.for_each(lambda each: self._driver.call(job, shared, each, alpha, beta), workspaces)

    def _lay_out(self, thread_count: int) -> tuple[Any, int, int]:
        """The job's table, its tasks, and the bytes of each thread's workspace."""
        method, problem = self._method, self._method.problem
        word, per_word, width = method.arithmetic.word.size, method.arithmetic.depth, method.grain[1]
        rows, columns = task_shape(method, thread_count)
        chunks = max(block_bytes(compiler.processor()) // (columns * CHUNK * word), 1)
        # Padded to the longest vectors and units of any pack.
        words = min(chunks * CHUNK, round_up(ceildiv(problem.k, per_word), CACHE_LINE))
        # If `b` is packed only once, a few rows at a time keep their sums in the cache.
        is_short = method.b_in_strips and problem.k <= words * per_word and columns > STRIP_ROWS
        pass_rows = min(rows, STRIP_ROWS) if is_short else rows
        if method.b_in_strips:
            b_pitch, sums_row, sums_column = words * width * word, _pitch(columns * word), word
            spare, sums_bytes = columns // width * b_pitch, round_up(pass_rows, STRIP_ROWS) * sums_row
            sums = spare + (SPARE_WORDS + columns) * word
        else:
            b_pitch, sums_row, sums_column = _pitch(words * word), word, _pitch(rows * word)
            spare, sums_bytes = columns * b_pitch, columns * sums_column
            sums = spare + columns * CACHE_LINE
        sums = round_up(sums, CACHE_LINE)
        tasks = problem.batch_count * ceildiv(problem.m, rows) * ceildiv(problem.n, columns)
        pack_a, pack_b, sweep, finish = (part.address if part else 0 for part in self._parts)
        job = Job(
            m=problem.m,
            n=problem.n,
            k=problem.k,
            task_rows=rows,
            task_columns=columns,
            pass_rows=pass_rows,
            block_depth=words * per_word,
            tasks=tasks,
            arrays=len(self._arrays),
            rank=len(problem.batch),
            out=self._out,
            pack_a=pack_a,
            pack_b=pack_b,
            sweep=sweep,
            finish=finish,
            a_bits=problem.a.dtype.bits * (not problem.a.quantization),
            b_width=width,
            b_pitch=b_pitch,
            spare=spare,
            sums=sums,
            sums_row=sums_row,
            sums_column=sums_column,
            by_columns=int(self._by_columns),
            mirrors=int(method.mirrors),
        )
        # The finish may read a vector past the sums.
        entries = [*job, *_strides(self._arrays, problem.batch)]
        return (
            (ctypes.c_int64 * len(entries))(*entries),
            tasks,
            round_up(sums + sums_bytes, CACHE_LINE) + CACHE_LINE,
        )


def _pitch(size: int) -> int:
    """Long rows lie an odd number of cache lines apart, so that they spread over the cache's sets."""
    return size if size <= CACHE_LINE else round_up(size, CACHE_LINE) | CACHE_LINE


def _access(operand: Operand) -> Literal["contiguous", "constant", "strided"]:
    return "contiguous" if operand.column_stride == 1 else "strided" if operand.column_stride else "constant"


def _strides(arrays: Sequence[Operand], batch: Sequence[int]) -> list[int]:
    """The tables that follow a `Job`."""
    in_bytes = [[step * each.dtype.itemsize for step in each.strides] for each in arrays]
    entries = [step for strides in in_bytes for step in strides[-2:]]
    for axis in reversed(range(len(batch))):
        entries += [batch[axis], *(strides[axis] for strides in in_bytes)]
    return entries
