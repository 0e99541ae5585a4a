"""The launch grid, block and thread indices, and warp specialisation."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.core import dtypes
from gemmsmith.core.targets import GRID_LIMITS, MAX_THREADS, WARP, WARPGROUP
from gemmsmith.ir import arith, tile
from gemmsmith.ir.evaluate import tabulate
from gemmsmith.ir.expr import Expr, Op, Var
from gemmsmith.ir.facts import facts
from gemmsmith.ir.signature import Requirement
from gemmsmith.language.tracing.builder import LaunchConfig, current
from gemmsmith.language.tracing.control import Branch
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.values import Scalar, Value, condition, int32, plain, static
from gemmsmith.language.vocabulary.hints import Annotations, check_annotations
from gemmsmith.language.vocabulary.parameters import AllDeclared

# The grid of blocks, and the indices of blocks and threads.

_MOST_IN_A_CLUSTER = 16
_MOST_RESIDENT_THREADS = 2048


class _OnlyIndex(Value):
    """An index that `as (bx,)` may also unpack, and a `for` statement run over."""

    def __iter__(self) -> Iterator[Value]:
        yield self


def Kernel(
    *blocks: Scalar,
    threads: int | Sequence[int] | None = 128,
    min_blocks: int = 1,
    prelude: str | None = None,
) -> AbstractContextManager[Any]:
    """The part of a function that runs on the device. Gives the block's index along each axis of the grid.

    `min_blocks` is how many blocks must fit on an SM, which caps each thread's registers.
    """
    if prelude:
        raise error("T.Kernel has a `prelude`, but external source is left out", "write it as a @T.macro")
    return _launch(blocks, 1, 128 if threads is None else threads, min_blocks)


def ClusterKernel(
    *blocks: Scalar,
    cluster_dims: int | Sequence[int],
    threads: int | Sequence[int] = 128,
    min_blocks: int = 1,
) -> AbstractContextManager[Any]:
    """`T.Kernel` with blocks that run in clusters. The grid counts blocks, not clusters."""
    return _launch(blocks, cluster_dims, threads, min_blocks)


@contextlib.contextmanager
def _launch(
    blocks: Sequence[Scalar], cluster_dims: object, threads: object, min_blocks: int
) -> Iterator[Any]:
    builder = current()
    if builder.sought is not None:
        raise AllDeclared
    if builder.in_kernel:
        raise error(
            "T.Kernel is inside another",
            "end the first one before: a function's kernels run one after another",
            ("the first is here:", builder.launches[-1].frame.location),
        )
    if builder.top.parent is not None:
        raise error(
            "T.Kernel is under a condition that is known only when the kernel runs",
            "move the `if` inside T.Kernel, or decide it by a Python value or a T.const size",
            ("the condition is here:", builder.top.location),
        )
    if len(blocks) > 3:
        raise error(f"the grid has {len(blocks)} axes", "fold them into at most three")
    shape, cluster = _three(threads, "threads"), _three(cluster_dims, "cluster_dims")
    count = static(math.prod(shape), "the number of threads", high=MAX_THREADS)
    static(math.prod(cluster), "the number of blocks in a cluster", high=_MOST_IN_A_CLUSTER)
    x, y, z = (_grid_axis(size, axis, cluster[axis]) for axis, size in enumerate((*blocks, 1, 1, 1)[:3]))
    frame = builder.open("block")
    bx, by, bz = (
        _index(f"block_{name}", min(facts(size).high, most))
        for name, size, most in zip("xyz", (x, y, z), GRID_LIMITS, strict=True)
    )
    resident = static(min_blocks, "min_blocks")
    if resident * count > _MOST_RESIDENT_THREADS:
        # NVRTC too ignores a wish that no SM can meet.
        resident = 1
    thread, rank = _index("thread", count), _index("cluster_rank", math.prod(cluster))
    builder.launches.append(
        LaunchConfig((x, y, z), shape, cluster, resident, thread, (bx, by, bz), rank, frame)
    )
    yield tuple(map(Value, (bx, by, bz)[: len(blocks)])) if len(blocks) > 1 else _OnlyIndex(bx)
    builder.close(frame)


def _index(name: str, count: int) -> Var:
    return current().define(Var(name, 0, max(count - 1, 0), dtype=dtypes.int32))


def _three(sizes: object, what: str) -> tuple[int, int, int]:
    given = list(sizes) if isinstance(sizes, tuple | list) else [sizes]
    if not 1 <= len(given) <= 3:
        raise error(f"{what} has {len(given)} axes", "give one number, or up to three")
    x, y, z = (static(size, what) for size in (*given, 1, 1)[:3])
    return x, y, z


def _grid_axis(blocks: Scalar, axis: int, cluster: int) -> Expr:
    what = f"the grid's size along {'xyz'[axis]}"
    size = int32(blocks, what, 0, GRID_LIMITS[axis])
    whole = arith.eq(arith.mod(size, cluster), 0)
    if whole == arith.FALSE:
        raise error(
            f"{what} is not a multiple of the cluster's, {cluster}", "round the grid up to whole clusters"
        )
    if whole != arith.TRUE:
        current().requirements.append(Requirement(whole, f"{what} to be a multiple of {cluster}"))
    return size


def _axis(dim: int) -> int:
    return static(dim, "dim", 0, 2)


def get_thread_binding(dim: int = 0) -> Value:
    """The thread's index in its block."""
    launch = current().kernel("T.get_thread_binding")
    return Value(launch.thread) // math.prod(launch.threads[: _axis(dim)]) % launch.threads[dim]


def get_thread_bindings() -> list[Value]:
    return [get_thread_binding(dim) for dim in range(3)]


def thread_binding(
    start: Scalar,
    stop: Scalar | str | None = None,
    thread: str | None = None,
    *,
    annotations: Annotations = None,
) -> Any:
    """The index that CUDA calls `thread`, such as "threadIdx.x". Its range must be the launch's own."""
    check_annotations(annotations)
    if isinstance(stop, str):
        stop, thread = None, stop
    first, last = (0, start) if stop is None else (start, stop)
    named = re.fullmatch(r"(thread|block)Idx\.([xyz])", thread or "")
    if named is None:
        raise error(
            f"T.thread_binding names {thread!r}", 'name an index such as "threadIdx.x" or "blockIdx.y"'
        )
    dim, is_thread = "xyz".index(named[2]), named[1] == "thread"
    extent = (get_thread_extent if is_thread else get_block_extent)(dim)
    if condition(last - first == extent) != arith.TRUE:
        raise error(
            f"T.thread_binding covers {last - first} values, but {thread} has {extent}",
            "give T.Kernel that size",
        )
    return _OnlyIndex((first + (get_thread_binding if is_thread else get_block_binding)(dim)).expr)


def get_lane_idx() -> Value:
    return Value(current().kernel("T.get_lane_idx").thread) % WARP


def get_warp_idx() -> Value:
    return Value(current().kernel("T.get_warp_idx").thread) // WARP


def get_warp_group_idx() -> Value:
    return Value(current().kernel("T.get_warp_group_idx").thread) // WARPGROUP


def get_thread_extent(dim: int = 0) -> int:
    return current().kernel("T.get_thread_extent").threads[_axis(dim)]


def get_block_binding(dim: int = 0) -> Value:
    return Value(current().kernel("T.get_block_binding").block[_axis(dim)])


def get_block_extent(dim: int = 0) -> Any:
    return plain(current().kernel("T.get_block_extent").grid[_axis(dim)])


def block_rank_in_cluster() -> Value:
    return Value(current().kernel("T.block_rank_in_cluster").cluster_rank)


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Visits the blocks of the grid in panels, so that neighbours share their inputs in the L2 cache."""
    launch = current().kernel("T.use_swizzle")
    if order not in ("row", "col", "column"):
        raise error(f"T.use_swizzle has order {order!r}", 'use "row" or "column"')
    if enable:
        # A panel wider than the grid gives the same order, and could overflow the arithmetic.
        widest = max(facts(launch.grid[order == "row"]).high, 1)
        panel = min(static(panel_size, "panel_size"), widest)
        launch.block_order = tile.BlockOrder(panel, "row" if order == "row" else "column")


# Gives parts of a block's threads different work.


@contextlib.contextmanager
def ws(*warp_groups: int) -> Iterator[None]:
    """A role: only the threads of these warp groups, of 128 threads each, run the body."""
    builder = current()
    builder.together("T.ws")
    launch = builder.kernel("T.ws")
    if not warp_groups:
        raise error("T.ws names no warp group", "give at least one, as in `T.ws(0)`")
    last = (math.prod(launch.threads) - 1) // WARPGROUP
    groups = sorted({static(group, "the warp group", 0, last) for group in warp_groups})
    chosen: Expr = arith.FALSE
    for group in groups:
        chosen = arith.apply("or", chosen, arith.eq(arith.floordiv(launch.thread, WARPGROUP), group))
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
    team = frame.team = builder.define(Var("team", 0, reaching // size - 1, dtype=dtypes.int32))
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
    reach, doubts = np.ones(len(threads), bool), []
    for frame in builder.top.outwards(launch.frame):
        if frame.kind == "block":
            return None
        test = arith.TRUE if frame.condition is None else builder.expand(frame.condition)
        may_pass, must_pass, is_even = _outcomes(test, launch.thread, threads)
        reach &= may_pass
        doubts.append((must_pass, is_even))
    # Where other values decide, they must do so for all of these threads alike.
    is_settled = all(sure[reach].all() or (is_even and not sure[reach].any()) for sure, is_even in doubts)
    return int(reach.sum()) if is_settled else None


def _outcomes(test: Expr, thread: Var, threads: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], bool]:
    """Which threads may pass a test, which must, and whether the thread's index plays no further part."""
    if (passes := tabulate(test, {thread: threads})) is not None:
        passes = np.broadcast_to(passes, threads.shape)
        return passes, passes, True
    if isinstance(test, Op) and test.operator in ("and", "or", "not"):
        may, must, even = zip(*(_outcomes(part, thread, threads) for part in test.arguments), strict=True)
        if test.operator == "not":
            return ~must[0], ~may[0], even[0]
        join = np.logical_and if test.operator == "and" else np.logical_or
        return join(*may), join(*must), all(even)
    return np.ones(len(threads), bool), np.zeros(len(threads), bool), thread not in arith.variables(test)
