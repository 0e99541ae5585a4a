"""Copies and fills tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal

from gemmsmith.ir import tile
from gemmsmith.language.tracing import regions
from gemmsmith.language.tracing.buffers import Buffer, Element, Reading, Variable
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.regions import check_scope, region, squeezed
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Scalar, Value, int32
from gemmsmith.language.vocabulary import loops
from gemmsmith.language.vocabulary.memory import alloc_fragment, alloc_local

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
    source, destination = regions.pair(src, dst, "T.copy")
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
    target = regions.box(buffer, "what T.fill or T.clear sets")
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
    source, destination = regions.pair(src, dst, operation)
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
    signal = None if barrier is None else regions.barrier(barrier, "T.tma_copy")
    everyone = (1 << math.prod(current().kernel("T.tma_copy").cluster)) - 1
    mask = None if cluster_mask is None else int32(cluster_mask, "cluster_mask", 0, everyone)
    options = (bool(announce), bool(use_2cta), bool(add), _EVICTIONS[eviction])
    current().emit(tile.TmaCopy(source, destination, signal, mask, *options, location=here()))
