"""Gives parts of a block's threads different work."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.ir import arith, tile
from gemmsmith.ir.evaluate import tabulate
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.control import Branch
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.values import Value, static

_WARP_GROUP = 128


@contextlib.contextmanager
def ws(*warp_groups: int) -> Iterator[None]:
    """A role: only the threads of these warp groups, of 128 threads each, run the body."""
    builder = current()
    builder.together("T.ws")
    launch = builder.kernel("T.ws")
    if not warp_groups:
        raise error("T.ws names no warp group", "give at least one, as in `T.ws(0)`")
    last = (math.prod(launch.threads) - 1) // _WARP_GROUP
    groups = sorted({static(group, "the warp group", 0, last) for group in warp_groups})
    chosen: Expr = arith.FALSE
    for group in groups:
        chosen = arith.apply("or", chosen, arith.eq(arith.floordiv(launch.thread, _WARP_GROUP), group))
    branch = Branch(Value(chosen))
    branch.then()
    yield
    branch.end()


@contextlib.contextmanager
def teams(size: int) -> Iterator[Value]:
    """Splits the threads that are here into teams, which each run the body. Gives the team's number."""
    builder = current()
    builder.together("T.teams")
    count = math.prod(builder.kernel("T.teams").threads)
    size = static(size, "the size of a team", high=count)
    reaching = threads_here() or count
    if reaching % size:
        raise error(
            f"{reaching} threads do not form whole teams of {size}", "choose a size that divides them"
        )
    frame = builder.open("block")
    team = builder.define(Var("team", 0, reaching // size - 1, dtype=dtypes.int32))
    yield Value(team)
    builder.close(frame)
    builder.emit(tile.Teams(team, size, frame.body(), location=frame.location))


def shuffle_elect(thread_extent: int) -> Value:
    """True in the first thread of every `thread_extent`, or for 0 in the first of the block."""
    thread = Value(current().kernel("T.shuffle_elect").thread)
    extent = static(thread_extent, "thread_extent", low=0)
    elected: Value = (thread % extent if extent else thread) == 0
    return elected


def threads_here() -> int | None:
    """How many threads of a block reach the present line, if the conditions on their indices settle that."""
    builder = current()
    launch = builder.kernel("this")
    threads = np.arange(math.prod(launch.threads))
    reach = np.ones(len(threads), bool)
    for frame in builder.top.outwards(launch.frame):
        if frame.kind == "block":
            return None
        test = arith.TRUE if frame.condition is None else builder.expand(frame.condition)
        if (passes := tabulate(test, {launch.thread: threads})) is not None:
            reach &= passes
        elif launch.thread in arith.variables(test):
            return None
    return int(reach.sum())
