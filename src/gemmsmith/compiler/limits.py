"""Resource limits: a thread's registers, and programs too large to compile quickly or run well."""

from __future__ import annotations

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.simplify import steps_to_unroll, trips
from gemmsmith.core.errors import CompileError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.targets import WARPGROUP
from gemmsmith.ir import tile, walk

# Far past the 255 that a thread has.
MOST_REGISTERS = 2048
MOST_UNROLLED_STATEMENTS = 16384


def even_share(threads: int, blocks: int) -> int:
    """The registers of each thread, if `blocks` of `threads` share an SM evenly."""
    # It deals warps in turn to four register files, each with 512 registers a lane.
    warps_per_file = ceildiv(blocks * threads, WARPGROUP)
    return min(512 // warps_per_file // 8 * 8, 255)


def check_limits(program: tile.Program) -> None:
    for buffer in effects.buffers(program.body):
        if buffer.scope in ("local", "fragment"):
            check_registers(buffer, buffer.size // (program.threads if buffer.scope == "fragment" else 1))
    _unrolled_size(program.body)


def check_registers(buffer: tile.Buffer, count: int) -> None:
    if count > MOST_REGISTERS:
        raise CompileError(
            f"`{buffer.name}` would take {count} registers in each thread; the limit is {MOST_REGISTERS}",
            buffer.location,
            remedy="use a smaller tile, more threads, or shared memory",
        )


def _unrolled_size(body: tile.Body) -> int:
    total = 0
    for statement in body:
        size = max(sum(map(_unrolled_size, walk.bodies(statement))), 1)
        if isinstance(statement, tile.For) and (statement.unroll or steps_to_unroll(statement)):
            size *= len(trips(statement) or [0])
            if size > MOST_UNROLLED_STATEMENTS:
                raise CompileError(
                    f"this loop would unroll into {size} statements; the limit is {MOST_UNROLLED_STATEMENTS}",
                    statement.location,
                    remedy="use `T.serial` for `T.unroll`, and `T.Parallel` for loops that index a fragment",
                )
        total += size
    return total
