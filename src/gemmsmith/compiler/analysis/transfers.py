"""Whether a copy can be left to `cp.async` or to TMA, from types, shapes and what is known of addresses."""

from __future__ import annotations

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr
from gemmsmith.ir.facts import facts, is_multiple

TMA_BOX_LIMIT = 256


def same_bits(source: DType, destination: DType) -> bool:
    """Whether a copy between these types converts nothing.

    Tensor cores drop tfloat32's low bits themselves.
    """
    return source is destination or {source, destination} == {dtypes.float32, dtypes.tfloat32}


def largest_part(extent: int, unit: int, limit: int) -> int:
    """The largest multiple of `unit`, up to `limit`, that cuts `extent` into equal parts, or else 0."""
    return max((part for part in range(unit, limit + 1, unit) if extent % part == 0), default=0)


def sides(
    source: tile.Region, destination: tile.Region, scope: tile.Scope
) -> tuple[tile.Region, tile.Region]:
    """The side of a copy that is in `scope`, then the other."""
    return (source, destination) if source.buffer.scope == scope else (destination, source)


def async_copy_size(source: tile.Region, destination: tile.Region) -> int | None:
    """The widest `cp.async`, in bytes, that suits every row."""
    item = source.buffer.dtype.itemsize
    for size in (16, 8, 4):
        counts = (destination.buffer.shape[-1], destination.origin[-1], source.origin[-1])
        aligned = all(_spans(count, item, size) for count in counts) and source.extents[-1] * item % size == 0
        if size >= item and aligned and _rows_are_aligned(source.buffer, size):
            return size
    return None


def async_copy_refusal(source: tile.Region, destination: tile.Region) -> str | None:
    if (source.buffer.scope, destination.buffer.scope) != ("global", "shared"):
        return "it does not go from global to shared memory"
    reason = _row_refusal(source, destination)
    if reason is None and async_copy_size(source, destination) is None:
        return f"the rows of `{source.buffer.name}` are not known to start on multiples of 4 bytes"
    return reason


def tma_refusal(
    source: tile.Region, destination: tile.Region, *, checked_at_launch: bool = False
) -> str | None:
    """With `checked_at_launch`, what is unknown about a parameter is left to the launch to check."""
    if {source.buffer.scope, destination.buffer.scope} != {"global", "shared"}:
        return "it does not go between global and shared memory"
    far, near = sides(source, destination, "global")
    item, name = far.buffer.dtype.itemsize, far.buffer.name
    if (reason := _row_refusal(far, near)) is not None:
        return reason
    if len(far.extents) > 5:
        return f"`{name}` has more than 5 axes"
    fixed = [stride for stride in far.buffer.strides[:-1] if arith.constant(stride) is not None]
    if not all(_spans(stride, item, 16) for stride in fixed):
        return f"the rows of `{name}` are not a multiple of 16 bytes apart"
    if any(facts(stride).high < 0 for stride in far.buffer.strides):
        return f"`{name}` has a negative stride"
    if not checked_at_launch and not _rows_are_aligned(far.buffer, 16):
        return f"the rows of `{name}` are not known to start on multiples of 16 bytes"
    if not _spans(far.origin[-1], item, 16):
        return f"the tile is not known to start on a multiple of 16 bytes within a row of `{name}`"
    return _box_refusal(near)


def has_panels(buffer: tile.Buffer) -> bool:
    """Whether a shared buffer can be cut into the panels that TMA and tensor cores work on."""
    extents = buffer.extents
    return len(extents) >= 2 and extents[-2] % 8 == 0 and extents[-1] * buffer.dtype.itemsize % 16 == 0


def _box_refusal(near: tile.Region) -> str | None:
    buffer, item = near.buffer, near.buffer.dtype.itemsize
    width = near.extents[-1] * item
    if width % 16 or not _spans(near.origin[-1], item, 16):
        return f"the tile's rows in `{buffer.name}` are not whole 16-byte pieces"
    if has_panels(buffer):
        if near.extents[-2] % 8 or not is_multiple(near.origin[-2], 8):
            return f"the tile does not take the rows of `{buffer.name}` in whole groups of 8"
        return None
    # Each row is then a box of its own, and a box starts on a multiple of 128 bytes.
    rows_apart = buffer.extents[-1] * item if buffer.size > buffer.extents[-1] else 0
    if rows_apart % 128 or not _spans(near.origin[-1], item, 128):
        return f"`{buffer.name}` has neither a multiple of 8 rows nor rows on multiples of 128 bytes"
    if near.extents[-1] > TMA_BOX_LIMIT and width % 128:
        return f"a row of more than {TMA_BOX_LIMIT} elements must be a multiple of 128 bytes"
    return None


def _row_refusal(far: tile.Region, near: tile.Region) -> str | None:
    if not same_bits(far.buffer.dtype, near.buffer.dtype):
        return f"it converts between {far.buffer.dtype} and {near.buffer.dtype}"
    if not far.extents or not near.extents or far.extents[-1] != near.extents[-1]:
        return "the last axes of its two sides do not run along one another"
    if arith.constant(far.buffer.strides[-1]) != 1:
        return f"the last axis of `{far.buffer.name}` is not known to be contiguous"
    return None


def _rows_are_aligned(buffer: tile.Buffer, size: int) -> bool:
    assert buffer.address is not None
    item = buffer.dtype.itemsize
    return is_multiple(buffer.address, size) and all(_spans(s, item, size) for s in buffer.strides[:-1])


def _spans(count: Expr, itemsize: int, size: int) -> bool:
    """Whether `count` elements are known to make a multiple of `size` bytes."""
    return is_multiple(count, max(size // itemsize, 1))
