"""Atomic operations on elements and tiles."""

from __future__ import annotations

from typing import Any, Literal

from gemmsmith.ir import tile
from gemmsmith.ir.expr import Var
from gemmsmith.language.tracing import regions
from gemmsmith.language.tracing.buffers import Buffer, Element
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Scalar, Value, typed
from gemmsmith.language.vocabulary.movement import Tile, each_element
from gemmsmith.language.vocabulary.synchronisation import threadfence

Atomic = Literal["add", "min", "max", "load", "store"]
# The last order of each is the strongest, which "seq_cst" uses after a fence.
_ORDERS: dict[str, tuple[tile.Order, ...]] = {"load": ("relaxed", "acquire"), "store": ("relaxed", "release")}
_ALL_ORDERS: tuple[tile.Order, ...] = ("relaxed", "acquire", "release", "acq_rel")


def atomic_add(
    dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False
) -> Any:
    """Adds to an element or a tile of global or shared memory. An element can give its old value."""
    return _update("add", dst, value, memory_order, return_prev)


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
        for addend, target in each_element(operation, *regions.pair(value, dst, operation)):
            _atomic(operator, target, addend, order, returns)
    else:
        for (target,) in each_element(operation, regions.box(dst, f"the destination of {operation}")):
            _atomic(operator, target, value, order, returns)
    return None


def _element(place: object) -> Element | None:
    """A buffer of one element stands for that element."""
    if isinstance(place, Buffer) and not regions.squeezed(place).shape:
        place = regions.squeezed(place)[()]
    return place if isinstance(place, Element) else None


def _atomic(operator: Atomic, place: object, value: object, order: str | None, returns: bool) -> Value | None:
    operation, builder, element = f"T.atomic_{operator}", current(), _element(place)
    if element is None:
        raise error(f"{operation} needs one element, not {place!r}", "index the buffer, as in `flags[i]`")
    node = element.node
    regions.check_scope(node, f"the target of {operation}", ["global", "shared"])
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
    builder.emit(
        tile.Atomic(operator, node, element.place().indices, stored, result, chosen, location=here())
    )
    return None if result is None else Value(result)
