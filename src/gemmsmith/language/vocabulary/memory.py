"""Buffer allocation and views, and the copies and fills between buffers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr
from gemmsmith.language.tracing import buffers
from gemmsmith.language.tracing.buffers import (
    Buffer,
    Element,
    Reading,
    Variable,
    box,
    check_scope,
    region,
    squeezed,
)
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Scalar, Value, int32, integer, resolve, static
from gemmsmith.language.vocabulary import loops
from gemmsmith.language.vocabulary.parameters import as_shape, require, row_major

# Allocates buffers, and sees them in other shapes and types.

Shape = Scalar | Sequence[Scalar]
# An mbarrier counts arrivals in 20 bits.
_MOST_ARRIVALS = (1 << 20) - 1


def _allocate(scope: tile.Scope, shape: Shape, dtype: object) -> tile.Buffer:
    builder = current()
    builder.kernel("an allocation")
    extents = _extents(shape, f"a size of a {scope} buffer")
    return tile.Buffer(builder.label(scope), scope, resolve(dtype), extents, here())


def _extents(shape: Shape, what: str) -> tuple[Expr, ...]:
    return tuple(arith.const(static(size, what)) for size in as_shape(shape))


def alloc_shared(shape: Shape, dtype: object, scope: str = "shared") -> Buffer:
    """A tile in the block's shared memory. The compiler chooses its layout."""
    if scope not in ("shared", "shared.dyn"):
        raise error(f"T.alloc_shared has scope {scope!r}", "leave the scope out")
    return Buffer(_allocate("shared", shape, dtype))


def alloc_fragment(shape: Shape, dtype: object, scope: str = "local.fragment") -> Buffer:
    """A tile spread over the registers of the threads that use it."""
    if scope not in ("local.fragment", "local"):
        raise error(f"T.alloc_fragment has scope {scope!r}", "leave the scope out")
    return Buffer(_allocate("local" if scope == "local" else "fragment", shape, dtype))


def alloc_local(shape: Shape, dtype: object) -> Buffer:
    """An array of which each thread has its own."""
    return Buffer(_allocate("local", shape, dtype))


def alloc_var(dtype: object, init: Scalar | None = None) -> Any:
    """A scalar of each thread that assignment changes. It starts as `init`, or zero."""
    variable = Variable(_allocate("local", (), dtype))
    variable.store(0 if init is None else init)
    return variable


def alloc_tmem(shape: Shape, dtype: object) -> Buffer:
    """A tile in tensor memory, which the compiler allocates and frees."""
    if len(as_shape(shape)) < 2:
        raise error("a tile in tensor memory needs rows and columns", "give a shape such as (128, 128)")
    return Buffer(_allocate("tmem", shape, dtype))


def alloc_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """Barriers, each of whose phases ends after that many arrivals. A list gives one for each count."""
    arrivals = tuple(
        static(count, "an arrival count", high=_MOST_ARRIVALS) for count in as_shape(arrive_count)
    )
    return Buffer(dataclasses.replace(_allocate("barrier", len(arrivals), dtypes.uint64), arrivals=arrivals))


def alloc_cluster_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """Barriers at which the other blocks of the cluster also arrive."""
    return Buffer(dataclasses.replace(alloc_barrier(arrive_count).node, cluster_wide=True))


def view(src: Buffer, shape: Shape | None = None, dtype: object = None) -> Buffer:
    """The same bytes, in row-major order, as another shape or type."""
    node = box(src, "the source of a view").node
    if not src.is_whole or (node.scope == "global" and not _is_row_major(node)):
        raise error(
            f"a view needs all of a row-major buffer, which this part of `{node.name}` is not",
            "view the whole buffer, and slice the view",
        )
    element = node.dtype if dtype is None else resolve(dtype)
    sizes: tuple[Expr, ...]
    if shape is None:
        last = [
            arith.floordiv(arith.mul(size, node.dtype.itemsize), element.itemsize) for size in node.shape[-1:]
        ]
        sizes = (*node.shape[:-1], *last)
    elif node.scope == "global":
        sizes = tuple(current().expand(integer(size, "a size of a view")) for size in as_shape(shape))
    else:
        sizes = _extents(shape, "a size of a view")
    _check_bytes(node, sizes, element)
    strides = row_major(sizes) if node.scope == "global" else ()
    name = current().label(f"{node.name}_view")
    return Buffer(
        tile.Buffer(name, node.scope, element, sizes, here(), node.address, strides, base=node.storage)
    )


def reshape(src: Buffer, shape: Shape) -> Buffer:
    """The same elements, in row-major order, as another shape."""
    return view(src, shape)


def _is_row_major(node: tile.Buffer) -> bool:
    return all(
        arith.eq(*pair) == arith.TRUE for pair in zip(node.strides, row_major(node.shape), strict=True)
    )


def _check_bytes(node: tile.Buffer, sizes: Sequence[Expr], element: DType) -> None:
    def count(shape: Sequence[Expr], dtype: DType) -> Expr:
        return functools.reduce(arith.mul, shape, arith.const(dtype.itemsize, dtypes.int64))

    builder, equal = current(), arith.eq(count(sizes, element), count(node.shape, node.dtype))
    if node.address is not None:
        equal = arith.all_of([equal, arith.eq(arith.mod(node.address, element.itemsize), 0)])
    if equal == arith.FALSE or (equal != arith.TRUE and not require(builder, equal)):
        raise error(
            f"this view does not have as many bytes as `{node.name}`",
            "make the product of its sizes and its item size the same",
            (f"`{node.name}` comes from here:", node.location),
        )


# Copies and fills tiles.

Tile = Buffer | Value
_EVICTIONS: dict[str | None, Literal["first", "last"] | None] = {
    None: None,
    "evict_normal": None,
    "first": "first",
    "evict_first": "first",
    "last": "last",
    "evict_last": "last",
}


def each_element(operation: str, *tiles: Buffer) -> Iterator[tuple[Any, ...]]:
    """A loop over the corresponding elements of tiles. Each thread covers all of a local buffer."""
    sides = [squeezed(side) for side in tiles]
    scopes = {side.node.scope for side in sides}
    if {"local", "fragment"} <= scopes or "tmem" in scopes:
        raise error(
            f"{operation} cannot pair {' and '.join(map(repr, tiles))}",
            "go through shared memory for a local buffer, and through a fragment for tensor memory",
        )
    if "local" not in scopes:
        current().together(operation)
    shape = sides[0].shape
    loop = loops.nested(shape, unrolled=True) if "local" in scopes else loops.parallel(shape or (1,), True)
    for indices in loop:
        yield tuple(side[indices[: len(shape)]] for side in sides)


def copy(
    src: Tile,
    dst: Tile,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
) -> None:
    """Copies a tile, converting its type. An element stands for the tile that starts there.

    The compiler chooses the instructions, so the last three arguments, TileLang's hints, change nothing.
    """
    if isinstance(src, Element) and isinstance(dst, Element):
        dst.store(src)
        return
    source, destination = buffers.pair(src, dst, "T.copy")
    if "local" in (source.node.scope, destination.node.scope):
        if source.node.storage is destination.node.storage:
            # The two may overlap, so every element is read before any is written.
            held = alloc_local(region(source).shape or 1, source.dtype)
            copy(source, held)
            source = held
        for old, new in each_element("T.copy", source, destination):
            new.store(old)
        return
    builder = current()
    builder.together("T.copy")
    builder.emit(tile.Copy(region(source), region(destination), location=here()))


def fill(buffer: Tile, value: Scalar) -> None:
    """Sets every element of a tile."""
    if isinstance(buffer, Variable | Reading):
        buffer.store(value)
        return
    target = buffers.box(buffer, "what T.fill or T.clear sets")
    # A value that reads memory is read once, before the loop.
    value = value.named("value") if isinstance(value, Value) else value
    if target.node.scope == "tmem":
        registers = alloc_fragment(region(target).shape, target.dtype)
        fill(registers, value)
        copy(registers, target)
        return
    for (element,) in each_element("T.fill or T.clear", target):
        element.store(value)


def clear(buffer: Tile) -> None:
    fill(buffer, 0)


def _unconverted(src: Tile, dst: Tile, operation: str) -> tuple[tile.Region, tile.Region]:
    current().together(operation)
    source, destination = buffers.pair(src, dst, operation)
    if source.dtype != destination.dtype and {source.dtype, destination.dtype} != {"float32", "tfloat32"}:
        raise error(
            f"{operation} cannot convert `{source.name}` from {source.dtype} to {destination.dtype}",
            "give both sides one type, or use T.copy",
        )
    return region(source), region(destination)


def async_copy(src: Tile, dst: Tile, *, commit: bool = True) -> None:
    """Starts a copy from global to shared memory with `cp.async`. With `commit` it closes a group."""
    source, destination = _unconverted(src, dst, "T.async_copy")
    check_scope(source.buffer, "the source of T.async_copy", ["global"])
    check_scope(destination.buffer, "the destination of T.async_copy", ["shared"])
    current().emit(tile.AsyncCopy(source, destination, location=here()))
    if commit:
        current().emit(tile.CommitCopies(location=here()))


def tma_copy(
    src: Tile,
    dst: Tile,
    *,
    barrier: Tile | None = None,
    cluster_mask: Scalar | None = None,
    announce: bool = True,
    eviction: str | None = None,
    eviction_policy: str | None = None,
    use_2cta: bool = False,
    add: bool = False,
) -> None:
    """Starts a copy between global and shared memory with TMA. It does not wait.

    A load announces its bytes to `barrier`, unless `announce` is false, and does not arrive. It lands in each
    block of `cluster_mask`; with `use_2cta` it completes at the barrier of the pair's even block. A store
    commits, and with `add` it adds to global memory. `eviction` is "first" or "last", and `eviction_policy`
    is TileLang's name for it.
    """
    source, destination = _unconverted(src, dst, "T.tma_copy")
    check_scope(source.buffer, "the source of T.tma_copy", ["global", "shared"])
    loading = source.buffer.scope == "global"
    check_scope(destination.buffer, "the destination of this T.tma_copy", ["shared" if loading else "global"])
    if loading and (barrier is None or add):
        raise error("a TMA load needs a barrier, and cannot add", "pass `barrier=`, and leave `add` out")
    if not loading and (barrier is not None or cluster_mask is not None or use_2cta):
        raise error(
            "a TMA store takes no barrier, cluster_mask or use_2cta",
            "leave them out, and use T.tma_store_wait",
        )
    eviction = eviction or eviction_policy
    if eviction not in _EVICTIONS:
        raise error(f"T.tma_copy has eviction {eviction!r}", 'use "first", "last" or None')
    signal = None if barrier is None else buffers.barrier(barrier, "T.tma_copy")
    everyone = (1 << math.prod(current().kernel("T.tma_copy").cluster)) - 1
    mask = None if cluster_mask is None else int32(cluster_mask, "cluster_mask", 0, everyone)
    options = (bool(announce), bool(use_2cta), bool(add), _EVICTIONS[eviction])
    current().emit(tile.TmaCopy(source, destination, signal, mask, *options, location=here()))
