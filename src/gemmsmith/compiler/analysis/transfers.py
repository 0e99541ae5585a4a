"""Analysis of memory transfers: vector widths, and which copies `cp.async` or TMA can make."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.compiler.analysis import effects
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.targets import VECTOR_BYTES
from gemmsmith.ir import arith, linear, tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import facts, is_multiple

# How many neighbouring elements one access can move.


def contiguous_axis(buffer: tile.Buffer) -> int | None:
    if buffer.scope != "global":
        return len(buffer.shape) - 1 if buffer.shape else None
    units = [axis for axis, stride in enumerate(buffer.strides) if arith.constant(stride) == 1]
    return units[-1] if units else None


def aligned_length(buffer: tile.Buffer, indices: Sequence[Expr]) -> int:
    """The longest vector, in elements, that may start at this element."""
    item = buffer.dtype.itemsize
    if buffer.address is None:
        counts = [indices[-1], *([buffer.shape[-1]] if len(indices) > 1 else [])]
    else:
        pairs = zip(indices, buffer.strides, strict=True)
        counts = [arith.mul(arith.cast(i, dtypes.int64), arith.cast(step, dtypes.int64)) for i, step in pairs]
    length = 1 if buffer.dtype is dtypes.bool_ else VECTOR_BYTES // item
    while length > 1 and not (
        all(is_multiple(count, length) for count in counts)
        and (buffer.address is None or is_multiple(buffer.address, length * item))
    ):
        length //= 2
    return length


def memory_accesses(loop: tile.Parallel) -> list[effects.BufferAccess]:
    """Those in global memory first, and writes before reads."""
    found = [a for a in effects.accesses(loop.body) if a.region.buffer.scope in ("global", "shared")]
    return sorted(found, key=lambda access: (access.region.buffer.scope != "global", not access.writes))


def run_of(loop: tile.Parallel) -> tuple[int, int]:
    """The axis of the loop that walks along memory, and how many iterations of it a thread should take.

    A thread takes no more than it can move at once, since the rest would spread a warp's accesses apart.
    """
    regions = [access.region for access in memory_accesses(loop)]
    for region in regions:
        for axis, var in enumerate(loop.vars):
            if _walks_along(region, var) and arith.constant(loop.extents[axis]) != 1:
                alike = (r for r in regions if r.buffer.scope == region.buffer.scope and _walks_along(r, var))
                return axis, min(_longest_run(other, var) for other in alike)
    return max(len(loop.vars) - 1, 0), 1 if regions else 4


def crossings(loop: tile.Parallel) -> dict[tile.Buffer, int]:
    """The shared buffers that the loop transposes, each with the loop's axis that walks along its rows."""
    walked = [
        (access.storage, axis)
        for access in effects.accesses(loop.body)
        for axis, var in enumerate(loop.vars)
        if _walks_along(access.region, var) and len(_varying(access.region, loop)) > 1
    ]
    if len({axis for _, axis in walked}) < 2:
        return {}
    return {buffer: axis for buffer, axis in walked if buffer.scope == "shared"}


def _varying(region: tile.Region, loop: tile.Parallel) -> set[Var]:
    return {var for index in region.origin for var in arith.variables(index)} & set(loop.vars)


def _walks_along(region: tile.Region, var: Var) -> bool:
    axis = contiguous_axis(region.buffer)
    if axis is None:
        return False
    index = region.origin[axis]
    terms = linear.linear(index).terms
    return 1 in (terms.get(var), terms.get(arith.cast(var, index.dtype)))


def _longest_run(region: tile.Region, var: Var) -> int:
    start = {var: arith.const(0, var.dtype)}
    return aligned_length(region.buffer, [arith.substitute(index, start) for index in region.origin])


# Whether a copy can be left to `cp.async` or to TMA, from types, shapes and what is known of addresses.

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
    source: tile.Region,
    destination: tile.Region,
    *,
    checked_at_launch: bool = False,
    trusts_origin: bool = False,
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
    if not trusts_origin and not _spans(far.origin[-1], item, 16):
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
    # Each row may then be a box of its own, and a box starts on a multiple of 128 bytes.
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
