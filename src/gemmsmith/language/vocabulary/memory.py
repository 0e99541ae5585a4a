"""Buffer allocation, and the copies and fills between buffers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, cast

from gemmsmith.core import dtypes
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr
from gemmsmith.language.tracing import buffers
from gemmsmith.language.tracing.buffers import (
    Buffer,
    Element,
    SlicedAxis,
    Variable,
    box,
    check_scope,
    region,
    squeezed,
)
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.codes import Codes, encoded, taken_apart
from gemmsmith.language.tracing.control import Branch
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.tensors import as_shape, storage_of
from gemmsmith.language.tracing.values import Scalar, Value, code_type, int32, resolve, static
from gemmsmith.language.vocabulary import loops
from gemmsmith.language.vocabulary.hints import Annotations, check_annotations
from gemmsmith.language.vocabulary.parameters import alloc_global, reshape, view  # noqa: F401  For old pickles.
from gemmsmith.language.vocabulary.scalars import if_then_else, index_to_coordinates

# Allocates buffers.

Shape = Scalar | Sequence[Scalar]
# An mbarrier counts arrivals in 20 bits.
_MOST_ARRIVALS = (1 << 20) - 1


def _allocate(scope: tile.Scope, shape: Shape, dtype: object) -> tile.Buffer:
    builder = current()
    builder.kernel("an allocation")
    extents = _extents(shape, f"a size of a {scope} buffer")
    return tile.Buffer(builder.label(scope), scope, resolve(dtype), extents, here())


def _allocate_data(scope: tile.Scope, shape: Shape, dtype: object) -> Buffer:
    if (codes := code_type(dtype)) is None:
        return Buffer(_allocate(scope, shape, dtype))
    storage = storage_of(shape, codes) if scope == "shared" else (shape, dtypes.uint8)
    return cast("Buffer", Codes(Buffer(_allocate(scope, *storage)), codes))


def _extents(shape: Shape, what: str) -> tuple[Expr, ...]:
    return tuple(arith.const(static(size, what)) for size in as_shape(shape))


def alloc_shared(shape: Shape, dtype: object, scope: str = "shared") -> Buffer:
    """A tile in the block's shared memory. The compiler chooses its layout."""
    if scope not in ("shared", "shared.dyn"):
        raise error(f"T.alloc_shared has scope {scope!r}", "leave the scope out")
    return _allocate_data("shared", shape, dtype)


def alloc_fragment(shape: Shape, dtype: object, scope: str = "local.fragment") -> Buffer:
    """A tile spread over the registers of the threads that use it."""
    if scope not in ("local.fragment", "local"):
        raise error(f"T.alloc_fragment has scope {scope!r}", "leave the scope out")
    return _allocate_data("local" if scope == "local" else "fragment", shape, dtype)


def alloc_local(shape: Shape, dtype: object, scope: str = "local") -> Buffer:
    """An array of which each thread has its own."""
    if scope != "local":
        raise error(f"T.alloc_local has scope {scope!r}", "leave the scope out")
    return _allocate_data("local", shape, dtype)


def alloc_var(dtype: object, init: Scalar | None = None) -> Any:
    """A scalar of each thread that assignment changes. It starts as `init`, or zero."""
    variable = Variable(_allocate("local", (), dtype))
    variable.store(0 if init is None else init)
    return variable


def alloc_reducer(shape: Shape, dtype: object, op: str = "sum", replication: str | None = None) -> Buffer:
    """A fragment that many iterations of a `T.Parallel` loop may update by `op`, as in `r[i] += x[i, j]`."""
    kinds: dict[str, Literal["sum", "max", "min"]] = {"sum": "sum", "max": "max", "min": "min"}
    if op not in kinds:
        raise error(f"T.alloc_reducer has op {op!r}", 'use "sum", "max" or "min"')
    return Buffer(dataclasses.replace(_allocate("fragment", shape, dtype), reducer=kinds[op]))


def alloc_buffer(shape: Shape, dtype: object = "float32", scope: str = "global") -> Buffer:
    """The allocation of TileLang's `scope`."""
    if scope == "global":
        return alloc_global(shape, dtype)
    if scope.startswith("shared"):
        return alloc_shared(shape, dtype, scope)
    return alloc_fragment(shape, dtype, scope)


def alloc_scratch(shape: Sequence[int], dtype: object, name: str) -> Buffer:
    """Shared memory for the threads that are here. Each team has its own."""
    builder = current()
    teams = [frame.team for frame in builder.top.outwards() if frame.team is not None]
    extents = _extents([*((team.high or 0) + 1 for team in teams), *shape], f"a size of {name}")
    scratch: Buffer = Buffer(tile.Buffer(name, "shared", resolve(dtype), extents, here()))[
        tuple(map(Value, teams))
    ]
    return scratch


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
    *,
    prefer_instruction: str | None = None,
    loop_layout: object = None,
    annotations: Annotations = None,
) -> None:
    """Copies a tile, converting its type. An element stands for the tile that starts there.

    The compiler chooses the instructions, so the other arguments, TileLang's hints, change nothing.
    """
    check_annotations(annotations)
    src, dst = _as_bytes(src, dst, "T.copy")
    if taken_apart(src)[0] or taken_apart(dst)[0]:
        _convert_codes(src, dst)
        return
    if isinstance(src, Element) and isinstance(dst, Element):
        dst.store(src)
        return
    source, destination = buffers.pair(src, dst, "T.copy")
    has_layout = not current().kernel("T.copy").layouts.keys().isdisjoint((source.node, destination.node))
    if "local" in (source.node.scope, destination.node.scope) or has_layout:
        if source.node.storage is destination.node.storage:
            # The two may overlap, so every element is read before any is written.
            held = (alloc_fragment if has_layout else alloc_local)(squeezed(source).shape or 1, source.dtype)
            copy(source, held)
            source = held
        for old, new in each_element("T.copy", source, destination):
            new.store(old)
        return
    builder = current()
    builder.together("T.copy")
    builder.emit(tile.Copy(region(source), region(destination), location=here()))


def _as_bytes(src: Tile, dst: Tile, operation: str) -> tuple[Tile, Tile]:
    """Between two buffers that hold the same codes in the same way, a copy moves their bytes."""
    (old, source), (new, destination) = taken_apart(src), taken_apart(dst)
    if old is None or new is None or (old.dtype, old.is_packed) != (new.dtype, new.is_packed):
        return src, dst
    source, destination = buffers.pair(source, destination, operation)
    return old.box_of(source), new.box_of(destination)


def _convert_codes(src: Tile, dst: Tile) -> None:
    (old, source), (new, destination) = taken_apart(src), taken_apart(dst)
    source, destination = buffers.pair(source, destination, "T.copy")

    def value_of(element: Element) -> Value:
        return old.read(element) if old else element

    if new is None or not new.is_packed:
        for given, element in each_element("T.copy", source, new.box_of(destination) if new else destination):
            element.store(encoded(value_of(given), new.dtype) if new else value_of(given))
        return
    # A loop over all elements takes a fragment's own layout. Each even one stores its neighbour too.
    start, axis = new.box_of(destination).axes[-1].origin, region(source).axes[-1]
    for given, element in each_element("T.copy", source, destination):
        *row, column = element.indices
        place = column - 2 * start
        branch = Branch(place % 2 == 0)
        if branch.then():
            beside = [*given.indices]
            beside[axis] = source.axes[axis].origin + place // 2 * 2 + 1
            low, high = (encoded(value_of(x), new.dtype) for x in (given, Element(given.node, beside)))
            Element(new.octets.node, [*row, start + place // 2]).store(low | high << 4)
        branch.end()


def fill(buffer: Tile, value: Scalar, annotations: Annotations = None) -> None:
    """Sets every element of a tile, or one element."""
    check_annotations(annotations)
    if isinstance(buffer, Element) and buffer.node.scope == "fragment" and not current().in_parallel:
        buffer = Buffer(buffer.node, [SlicedAxis(index, 1) for index in buffer.indices])
    if isinstance(buffer, Variable | Element):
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


def clear(buffer: Tile, annotations: Annotations = None) -> None:
    fill(buffer, 0, annotations)


def im2col(
    img: Buffer,
    col: Buffer,
    nhw_step: Scalar,
    c_step: Scalar,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Annotations = None,
) -> None:
    """Fills `col` with tile (`nhw_step`, `c_step`) of the matrix of patches of an NHWC image.

    That matrix has a row for each output pixel, and a column for each tap of the square `kernel` and channel.
    """
    check_annotations(annotations)
    image, patches = box(img, "the image of T.im2col", ["global"]), box(col, "the tile of T.im2col")
    if not image.is_whole or len(image.shape) != 4 or len(patches.shape) != 2:
        raise error(
            f"T.im2col is given {image!r} and {patches!r}", "pass a whole (N, H, W, C) tensor and a matrix"
        )
    current().together("T.im2col")
    taps, stride, dilation = static(kernel, "kernel"), static(stride, "stride"), static(dilation, "dilation")
    _, height, width, channels = image.shape
    margin = 2 * static(pad, "pad", low=0) - dilation * (taps - 1) - 1
    rows, columns = (height + margin) // stride + 1, (width + margin) // stride + 1
    for i, j in loops.parallel(patches.shape, is_operation=True):
        n, y, x = index_to_coordinates(nhw_step * patches.shape[0] + i, (None, rows, columns))
        down, across, channel = index_to_coordinates(c_step * patches.shape[1] + j, (None, taps, channels))
        # Padding lies outside the image, where reads give zero. So do the columns past the last tap.
        y = if_then_else(down < taps, y * stride + down * dilation - pad, -1)
        patches[i, j] = image[n, y, x * stride + across * dilation - pad, channel]


def _unconverted(src: Tile, dst: Tile, operation: str) -> tuple[tile.Region, tile.Region]:
    current().together(operation)
    source, destination = buffers.pair(*_as_bytes(src, dst, operation), operation)
    if source.dtype != destination.dtype and {source.dtype, destination.dtype} != {"float32", "tfloat32"}:
        raise error(
            f"{operation} cannot convert `{source.name}` from {source.dtype} to {destination.dtype}",
            "give both sides one type, or use T.copy",
        )
    return region(source), region(destination)


def async_copy(
    src: Tile,
    dst: Tile,
    *,
    commit: bool = True,
    coalesced_width: int | None = None,
    loop_layout: object = None,
    annotations: Annotations = None,
) -> None:
    """Starts a copy from global to shared memory with `cp.async`. With `commit` it closes a group."""
    check_annotations(annotations)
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
    leader_scope_threads: int | None = None,
    annotations: Annotations = None,
) -> None:
    """Starts a copy between global and shared memory with TMA. It does not wait.

    A load announces its bytes to `barrier`, unless `announce` is false, and does not arrive. It lands in each
    block of `cluster_mask`; with `use_2cta` it completes at the barrier of the pair's even block. A store
    commits, and with `add` it adds to global memory. `eviction` is "first" or "last", and `eviction_policy`
    is TileLang's name for it.
    """
    check_annotations(annotations)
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
