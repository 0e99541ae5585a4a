"""Barriers, fences, waits and atomics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from gemmsmith.core.targets import WARP
from gemmsmith.ir import tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.language.tracing import buffers
from gemmsmith.language.tracing.buffers import Buffer, Element, barrier
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Scalar, Value, int32, static, typed
from gemmsmith.language.vocabulary.hints import Annotations, check_annotations
from gemmsmith.language.vocabulary.launch import teams, threads_here
from gemmsmith.language.vocabulary.loops import nested
from gemmsmith.language.vocabulary.memory import Tile, each_element

# Barriers, fences and waits.

# An mbarrier counts bytes in 20 bits.
_MOST_BYTES = (1 << 20) - 1
_MOST_PENDING = 1024


def _emit(operation: str, kind: Callable[..., tile.Statement], *fields: Any) -> None:
    builder = current()
    builder.together(operation)
    builder.emit(kind(*fields, location=here()))


def _rank(cta_id: Scalar | None) -> Expr | None:
    if cta_id is None:
        return None
    return int32(cta_id, "cta_id", 0, math.prod(current().kernel("an arrival").cluster) - 1)


def _bytes(count: Scalar) -> Expr:
    return int32(count, "the count of bytes", 0, _MOST_BYTES)


def _pending(count: int, what: str) -> int:
    return static(count, f"the number of {what}", 0, _MOST_PENDING)


def mbarrier_wait_parity(mbarrier: Tile, parity: Scalar) -> None:
    """Waits until the barrier's phase of this parity has ended. A new barrier's phase has parity 0."""
    phase = int32(parity, "the parity", 0, 1)
    _emit("a wait at a barrier", tile.BarrierWait, barrier(mbarrier, "a wait"), phase)


def mbarrier_arrive(mbarrier: Tile, cta_id: Scalar | None = None) -> None:
    """One arrival from each thread that is here, at this block's barrier or at that of block `cta_id`."""
    _emit("an arrival", tile.BarrierArrive, barrier(mbarrier, "an arrival"), _rank(cta_id))


def mbarrier_expect_tx(mbarrier: Tile, tx: Scalar) -> None:
    """Each thread that is here makes the present phase also wait for `tx` bytes."""
    operation = "T.mbarrier_expect_tx"
    _emit(operation, tile.BarrierExpect, barrier(mbarrier, operation), _bytes(tx))


def mbarrier_arrive_expect_tx(mbarrier: Tile, tx: Scalar, cta_id: Scalar | None = None) -> None:
    """`mbarrier_expect_tx` and `mbarrier_arrive` in one instruction."""
    operation = "T.mbarrier_arrive_expect_tx"
    _emit(operation, tile.BarrierArrive, barrier(mbarrier, operation), _rank(cta_id), _bytes(tx))


def cp_async_barrier_noinc(mbarrier: Tile) -> None:
    """One arrival from each thread, once its earlier `T.async_copy` calls have ended."""
    operation = "T.cp_async_barrier_noinc"
    _emit(operation, tile.AsyncArrive, "copy", barrier(mbarrier, operation))


def tcgen05_mma_arrive(mbar: Tile, arrive_2cta: bool = False) -> None:
    """One arrival, once the issuer's earlier products have ended. `arrive_2cta` reaches both of a pair."""
    operation = "T.tcgen05_mma_arrive"
    _emit(operation, tile.AsyncArrive, "tcgen05", barrier(mbar, operation), bool(arrive_2cta))


def sync_threads(barrier_id: int | None = None, arrive_count: int | None = None) -> None:
    """A barrier among the threads that reach this line. The compiler numbers barriers itself."""
    if barrier_id is not None or arrive_count is not None:
        block = math.prod(current().kernel("T.sync_threads").threads)
        expected, reaching = static(arrive_count or block, "arrive_count"), threads_here()
        if reaching != expected:
            raise error(
                f"T.sync_threads waits for {expected} threads, but {reaching or 'others'} reach this line",
                "leave out its arguments to join the threads here; join other roles with T.alloc_barrier",
            )
    _emit("T.sync_threads", tile.Sync, "threads")


def cluster_sync() -> None:
    """A barrier among all the threads of the cluster."""
    _emit("T.cluster_sync", tile.Sync, "cluster")


def sync_grid() -> None:
    """A barrier among all the threads of the grid, whose blocks must all fit on the GPU at once."""
    _emit("T.sync_grid", tile.Sync, "grid")


def sync_warp() -> None:
    """A barrier within each warp."""
    with teams(min(WARP, math.prod(current().kernel("T.sync_warp").threads))):
        sync_threads()


def threadfence() -> None:
    """Orders the thread's earlier accesses before its later ones, as the whole device sees them."""
    current().emit(tile.Fence("gpu", location=here()))


def fence_proxy_async() -> None:
    """Orders the thread's accesses to shared memory before later TMA and tensor-core ones."""
    _emit("T.fence_proxy_async", tile.Fence, "proxy.async")


def tcgen05_before_thread_sync() -> None:
    """Orders the thread's tensor-memory work before a barrier that follows."""
    _emit("T.tcgen05_before_thread_sync", tile.Fence, "tcgen05.before_thread_sync")


def tcgen05_after_thread_sync() -> None:
    """Orders the thread's later tensor-memory work after a barrier that it has passed."""
    _emit("T.tcgen05_after_thread_sync", tile.Fence, "tcgen05.after_thread_sync")


def ptx_commit_group() -> None:
    """Closes a group of `T.async_copy(..., commit=False)` calls."""
    _emit("T.ptx_commit_group", tile.CommitCopies)


def ptx_wait_group(num: int) -> None:
    """Waits until at most `num` of the thread's groups of asynchronous copies are unfinished."""
    _emit("T.ptx_wait_group", tile.Wait, "copy", _pending(num, "groups"))


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until at most `count` TMA stores have yet to read their source, or without `read`, to end."""
    _emit("T.tma_store_wait", tile.Wait, "tma_store", _pending(count, "stores"), not read)


def wait_wgmma(id: int = 0) -> None:
    """Waits until at most `id` calls of `T.wgmma_gemm` are unfinished."""
    _emit("T.wait_wgmma", tile.Wait, "wgmma", _pending(id, "products"))


def set_max_nreg(reg_count: int, is_inc: int) -> None:
    """Raises or lowers the registers of each thread of the warp groups that are here."""
    count = static(reg_count, "the number of registers", 24, 256)
    if count % 8:
        raise error(f"the number of registers is {count}", "make it a multiple of 8")
    _emit("T.set_max_nreg", tile.SetMaxRegisters, count, bool(is_inc))


def inc_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, False)


def pdl_sync() -> None:
    """Waits for the previous kernel of the stream, which lets this one start before that one has ended."""
    _emit("T.pdl_sync", tile.GridDependency, "wait")


def pdl_trigger() -> None:
    """Lets the next kernel of the stream start, if it uses `T.pdl_sync`."""
    _emit("T.pdl_trigger", tile.GridDependency, "launch_dependents")


# Atomic operations on elements and tiles.

Atomic = Literal["add", "min", "max", "load", "store"]
# The last order of each is the strongest, which "seq_cst" uses after a fence.
_ORDERS: dict[str, tuple[tile.Order, ...]] = {"load": ("relaxed", "acquire"), "store": ("relaxed", "release")}
_ALL_ORDERS: tuple[tile.Order, ...] = ("relaxed", "acquire", "release", "acq_rel")


def atomic_add(
    dst: Tile,
    value: Tile | Scalar,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Annotations = None,
) -> Any:
    """Adds to an element or a tile of global or shared memory. An element can give its old value.

    The compiler adds neighbouring elements as vectors, and `use_tma`, TileLang's hint, changes nothing.
    """
    check_annotations(annotations)
    return _update("add", dst, value, memory_order, return_prev)


def atomic_addx2(dst: Tile, value: Tile) -> None:
    """Adds the two elements from `value` on to the two from `dst` on."""
    _add_run(dst, value, 2)


def atomic_addx4(dst: Tile, value: Tile) -> None:
    """Adds the four elements from `value` on to the four from `dst` on."""
    _add_run(dst, value, 4)


def _add_run(dst: Tile, value: Tile, length: int) -> None:
    targets, addends = (buffers.run(side, length, f"T.atomic_addx{length}") for side in (dst, value))
    for (step,) in nested([length], unrolled=True):
        _atomic("add", targets[step], addends[step], None, returns=False)


def atomic_max(
    dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False
) -> Any:
    return _update("max", dst, value, memory_order, return_prev)


def atomic_min(
    dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False
) -> Any:
    return _update("min", dst, value, memory_order, return_prev)


def atomic_load(src: Tile, memory_order: str = "seq_cst") -> Any:
    return _atomic("load", src, None, memory_order, returns=True)


def atomic_store(dst: Tile, src: Scalar, memory_order: str = "seq_cst") -> None:
    _atomic("store", dst, src, memory_order, returns=False)


def _update(
    operator: Atomic, dst: Tile, value: Tile | Scalar, order: str | None, returns: bool
) -> Value | None:
    operation = f"T.atomic_{operator}"
    if not isinstance(value, Buffer) and _element(dst) is not None:
        return _atomic(operator, dst, value, order, returns)
    if returns:
        raise error(f"{operation} on a tile has no one value to return", "use return_prev on single elements")
    if isinstance(value, Buffer):
        for addend, target in each_element(operation, *buffers.pair(value, dst, operation)):
            _atomic(operator, target, addend, order, returns)
    else:
        for (target,) in each_element(operation, buffers.box(dst, f"the destination of {operation}")):
            _atomic(operator, target, value, order, returns)
    return None


def _element(place: object) -> Element | None:
    """A buffer of one element stands for that element."""
    if isinstance(place, Buffer) and not buffers.squeezed(place).shape:
        place = buffers.squeezed(place)[()]
    return place if isinstance(place, Element) else None


def _atomic(operator: Atomic, place: object, value: object, order: str | None, returns: bool) -> Value | None:
    operation, builder, element = f"T.atomic_{operator}", current(), _element(place)
    if element is None:
        raise error(f"{operation} needs one element, not {place!r}", "index the buffer, as in `flags[i]`")
    node = element.node
    buffers.check_scope(node, f"the target of {operation}", ["global", "shared"])
    allowed = _ORDERS.get(operator, _ALL_ORDERS)
    chosen = (
        allowed[-1] if order == "seq_cst" else next((o for o in allowed if o == (order or "relaxed")), None)
    )
    if chosen is None:
        raise error(f"{operation} has memory_order {order!r}", f"use {', '.join(allowed)} or seq_cst")
    if order == "seq_cst":
        threadfence()
    stored = None if operator == "load" else typed(value, node.dtype)
    result = builder.define(Var(f"{node.name}_before", dtype=node.dtype)) if returns else None
    at = element.place()
    builder.emit(tile.Atomic(operator, at.buffer, at.indices, stored, result, chosen, location=here()))
    return None if result is None else Value(result)
