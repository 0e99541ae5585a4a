"""Lowering of TMA copies: the boxes of a tile, and the tensor maps that the host must build."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import require_together
from gemmsmith.compiler.analysis.transfers import TMA_BOX_LIMIT, has_panels, largest_part, sides, tma_refusal
from gemmsmith.compiler.layouts.shared import Demand
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.compiler.lowering.loops import evaluate, evaluate_region
from gemmsmith.compiler.lowering.synchronisation import barrier_address, in_block
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import facts
from gemmsmith.ir.signature import Requirement, TensorMap

_FARTHEST = (1 << 31) - TMA_BOX_LIMIT


def check(copy: tile.TmaCopy, target: Target, loaded: set[Var]) -> None:
    """An origin that comes from memory, as `loaded` do, cannot be proven aligned. The hardware checks it."""
    start = sides(copy.source, copy.destination, "global")[0].origin[-1]
    is_data = effects.is_loaded(start, loaded)
    reason = tma_refusal(copy.source, copy.destination, checked_at_launch=True, trusts_origin=is_data)
    if not target.has_tma:
        reason = f"{target.name} has no TMA"
    elif copy.pair and target.tensor_core != "tcgen05":
        reason = f"`use_2cta` needs sm_100a, and the target is {target.name}"
    elif copy.pair and copy.announce and copy.cluster_mask is not None:
        reason = "a pair that multicasts must announce its bytes itself, with `announce=False`"
    elif reason is None and copy.source.buffer.scope == "global" and copy.barrier is None:
        reason = "a load needs `barrier=`"
    if reason is not None:
        raise CompileError(
            f"`tma_copy` cannot make this copy: {reason}", copy.location, remedy="use `T.copy`"
        )


def demands(copy: tile.TmaCopy) -> Iterator[Demand]:
    """A box is one panel wide, so the tile must start and end between panels."""
    _, near = sides(copy.source, copy.destination, "global")
    if has_panels(near.buffer):
        columns = math.gcd(near.extents[-1], facts(near.origin[-1]).multiple)
        yield Demand(near.buffer, columns * near.buffer.dtype.itemsize, copy.location)
    else:
        yield Demand(near.buffer, 0, copy.location)


def lower_tma_copy(context: LoweringContext, copy: tile.TmaCopy) -> None:
    group = context.groups[copy]
    require_together(group, "this copy", copy.location)
    far, near = (evaluate_region(context, side) for side in sides(copy.source, copy.destination, "global"))
    box = _box(context, near)
    tensor_map = _tensor_map(context, far, near, box)
    if copy.source.buffer.scope == "shared" or copy.barrier is None:
        whole = arith.eq(arith.mod(far.buffer.shape[-1], 16 // far.buffer.dtype.itemsize), 0)
        _require(
            context,
            whole,
            f"each row of `{far.buffer.name}` to be a multiple of 16 bytes, as TMA writes no less",
        )
        with context.elected(group):
            for address, coordinates in _boxes(context, far, near, box):
                context.emit(
                    machine.TmaStore, address, tensor_map, coordinates, copy.add, copy.eviction, context.entry
                )
            context.emit(machine.CommitGroup, "cp.async.bulk")
        return
    barrier = barrier_address(context, copy.barrier)
    mask = copy.cluster_mask and evaluate(context, copy.cluster_mask)
    rank = context.program.cluster_rank
    with context.elected(group):
        if copy.announce:
            # The leader of a pair speaks for both blocks.
            size = math.prod(near.extents) * near.buffer.dtype.itemsize * (2 if copy.pair else 1)
            with context.only_if(arith.eq(rank, 0) if copy.pair else arith.TRUE):
                context.emit(machine.MbarrierExpect, barrier, arith.const(size))
        if copy.pair:
            barrier = in_block(context, barrier, arith.const(0))
        for condition, ranks in _senders(mask, rank) if mask and copy.once else [(arith.TRUE, mask)]:
            with context.only_if(condition):
                for address, coordinates in _boxes(context, far, near, box):
                    context.emit(
                        machine.TmaLoad,
                        *(address, tensor_map, coordinates, barrier),
                        *(ranks, copy.pair, copy.eviction, context.entry),
                    )


def _senders(mask: Expr, rank: Expr) -> list[tuple[Expr, Expr | None]]:
    """Which blocks issue a load that all of them reach, and with which mask."""
    own = arith.apply("shl", 1, rank)
    is_lowest = arith.eq(arith.apply("and", mask, arith.sub(arith.mul(own, 2), 1)), own)
    everyone = (2 << facts(rank).high) - 1
    is_outside = (
        arith.FALSE if arith.constant(mask) == everyone else arith.eq(arith.apply("and", mask, own), 0)
    )
    return [(is_lowest, mask), (is_outside, None)]


def lower_tma_prefetch(context: LoweringContext, prefetch: tile.TmaPrefetch) -> None:
    group = context.groups[prefetch]
    require_together(group, "this prefetch", prefetch.location)
    far, near = evaluate_region(context, prefetch.source), evaluate_region(context, prefetch.destination)
    box = _box(context, near)
    tensor_map = _tensor_map(context, far, near, box)
    with context.elected(group):
        for _, coordinates in _boxes(context, far, near, box):
            context.emit(machine.TmaPrefetch, tensor_map, coordinates)


def _box(context: LoweringContext, near: tile.Region) -> tuple[int, ...]:
    """The extents of one box along the shared buffer's axes."""
    width = context.storage.layouts[near.buffer.storage].width
    item, box = near.buffer.dtype.itemsize, [1] * len(near.extents)
    if width:
        box[-2:] = largest_part(near.extents[-2], 8, TMA_BOX_LIMIT), width // item
    elif near.extents[-1] <= TMA_BOX_LIMIT:
        box[-1] = near.extents[-1]
        # Whole rows lie one after another, as a box lands.
        for axis in reversed(range(len(box) - 1)):
            if box[axis + 1] != near.buffer.extents[axis + 1]:
                break
            box[axis] = largest_part(near.extents[axis], 1, TMA_BOX_LIMIT)
    else:
        box[-1] = largest_part(near.extents[-1], 128 // item, TMA_BOX_LIMIT)
    return tuple(box)


def _along_far(far: tile.Region, near: tile.Region, values: tuple[int, ...], missing: int) -> list[int]:
    """Carries a value for each shared axis over to the global axis that it is paired with."""
    paired = {outer: values[inner] for outer, inner in zip(far.axes, near.axes, strict=True)}
    return [paired.get(axis, missing) for axis in range(len(far.extents))]


def _boxes(
    context: LoweringContext, far: tile.Region, near: tile.Region, box: tuple[int, ...]
) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    for corner in itertools.product(*(range(0, n, step) for n, step in zip(near.extents, box, strict=True))):
        indices = [arith.add(start, step) for start, step in zip(near.origin, corner, strict=True)]
        axes = zip(far.origin, _along_far(far, near, corner, 0), far.buffer.shape, strict=True)
        coordinates = [_coordinate(context, *axis) for axis in axes]
        yield context.storage.address(near.buffer, indices, swizzled=False), tuple(reversed(coordinates))


def _coordinate(context: LoweringContext, start: Expr, step: int, extent: Expr) -> Expr:
    """TMA counts in int32. A box beyond that range is moved to its end, which is outside the tensor too."""
    low, high, _ = facts(start)
    if start.dtype is dtypes.int32 or max(-low, high) <= _FARTHEST:
        return arith.add(arith.cast(start, dtypes.int32), step)
    _require(context, arith.le(extent, _FARTHEST), f"at most {_FARTHEST} elements along an axis, for TMA")
    nearest = arith.maximum(arith.minimum(arith.add(start, step), _FARTHEST), -_FARTHEST)
    return arith.cast(nearest, dtypes.int32)


def _tensor_map(
    context: LoweringContext, far: tile.Region, near: tile.Region, box: tuple[int, ...]
) -> TensorMap:
    buffer, swizzle = far.buffer, context.storage.layouts[near.buffer.storage].swizzle
    far_box = tuple(reversed(_along_far(far, near, box, 1)))
    key = buffer, far_box, swizzle
    if key not in context.tensor_maps:
        assert buffer.address is not None
        name, item = buffer.storage.name, buffer.dtype.itemsize
        strides = tuple(arith.mul(arith.cast(s, dtypes.int64), item) for s in reversed(buffer.strides[:-1]))
        context.tensor_maps[key] = TensorMap(
            f"{name}_map{len(context.tensor_maps)}",
            name,
            buffer.dtype,
            buffer.address,
            tuple(reversed(buffer.shape)),
            strides,
            far_box,
            swizzle,
        )
        aligned = arith.all_of(arith.eq(arith.mod(value, 16), 0) for value in (buffer.address, *strides))
        _require(context, aligned, f"each row of `{name}` to start on a multiple of 16 bytes, for TMA")
    return context.tensor_maps[key]


def _require(context: LoweringContext, condition: Expr, description: str) -> None:
    if condition == arith.FALSE:
        raise CompileError(f"`tma_copy` requires {description}", context.location, remedy="use `T.copy`")
    if condition != arith.TRUE:
        context.requirements[Requirement(condition, description)] = None
