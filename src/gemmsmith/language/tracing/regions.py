"""Turns the operands of tile operations into regions and barrier elements."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from gemmsmith.ir import tile
from gemmsmith.language.tracing.buffers import Axis, Buffer, Element, check_bounds, index_exprs
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.values import static

_ALLOCATORS = {
    "global": "a tensor parameter",
    "shared": "T.alloc_shared",
    "fragment": "T.alloc_fragment",
    "local": "T.alloc_local",
    "tmem": "T.alloc_tmem",
}
DATA = tuple(_ALLOCATORS)


def box(value: object, what: str, scopes: Collection[str] = DATA) -> Buffer:
    """A whole buffer or a slice, in one of `scopes`."""
    if not isinstance(value, Buffer):
        found = f"one element of `{value.node.name}`" if isinstance(value, Element) else repr(value)
        raise error(
            f"{what} must be a tile, not {found}", "pass a whole buffer or a slice such as `S[k, :, :]`"
        )
    check_scope(value.node, what, scopes)
    return value


def check_scope(node: tile.Buffer, what: str, scopes: Collection[str]) -> None:
    if node.scope not in scopes:
        raise error(
            f"{what} cannot be the {node.scope} buffer `{node.name}`",
            f"use {' or '.join(_ALLOCATORS[scope] for scope in scopes)}",
            (f"`{node.name}` comes from here:", node.location),
        )


def region(value: Buffer) -> tile.Region:
    if not all(isinstance(axis.extent, int) for axis in value.axes):
        raise error(
            f"the size of this tile of `{value.name}` is known only when the kernel runs",
            "give slices constant lengths, as in `A[k * 32 : (k + 1) * 32]`, or give only the tile's origin",
        )
    extents = tuple(axis.extent for axis in value.axes)
    static(math.prod(extents), f"the number of elements in this tile of `{value.name}`", low=0)
    return tile.Region(value.node, index_exprs(value.node, [axis.origin for axis in value.axes]), extents)


def pair(source: object, destination: object, operation: str) -> tuple[Buffer, Buffer]:
    """The two sides of a copy, with equal shapes but for axes of one. An element is a tile's origin."""
    for side, name in ((source, "source"), (destination, "destination")):
        if isinstance(side, Element):
            check_scope(side.node, f"the {name} of {operation}", DATA)
        else:
            box(side, f"the {name} of {operation}")
    first, second = _sized(source, destination), _sized(destination, source)
    if region(first).shape != region(second).shape:
        raise error(
            f"{operation} from `{first.name}` to `{second.name}` has unequal shapes, "
            f"{first.shape} and {second.shape}",
            "slice the larger side, or give only its origin, as in `A[i, j]`",
        )
    return first, second


def _sized(side: object, other: object) -> Buffer:
    if isinstance(side, Buffer):
        return side
    assert isinstance(side, Element)
    rank = len(side.indices)
    extents: Sequence[int] = ()
    if isinstance(other, Buffer):
        choices = (region(other).extents, other.shape, region(other).shape)
        extents = next((choice for choice in choices if len(choice) <= rank), choices[-1])
        if len(extents) > rank:
            raise error(
                f"`{side.node.name}` has too few axes for a tile of shape {other.shape}",
                "slice the other side, or use T.reshape",
            )
    padded = [1] * (rank - len(extents)) + list(extents)
    axes = [Axis(origin, extent, extent != 1) for origin, extent in zip(side.indices, padded, strict=True)]
    check_bounds(side.node, axes)
    return Buffer(side.node, axes)


def squeezed(value: Buffer) -> Buffer:
    """The same box, indexed only by its axes longer than one."""
    return Buffer(value.node, [axis._replace(kept=not _is_one(axis.extent)) for axis in value.axes])


def _is_one(extent: object) -> bool:
    return isinstance(extent, int) and extent == 1


def barrier(value: object, operation: str) -> tile.Load:
    if not isinstance(value, Buffer | Element) or value.node.scope != "barrier":
        found = f"`{value.node.name}`" if isinstance(value, Buffer | Element) else repr(value)
        raise error(f"{operation} needs a barrier, not {found}", "make one with T.alloc_barrier")
    if isinstance(value, Element):
        return value.place()
    if value.shape != (1,):
        raise error(
            f"{operation} needs one barrier, but `{value.name}` holds {value.shape[0]}",
            f"index it, as in `{value.name}[stage]`",
        )
    return barrier(value[0], operation)
