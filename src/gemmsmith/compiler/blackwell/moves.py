"""Allocates and frees tensor memory, and moves tiles between it and registers.

Every access stands between the two tcgen05 fences, so any barrier at all hands a tile to other threads.
"""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.compiler.analysis.groups import WARP
from gemmsmith.compiler.blackwell import tiles
from gemmsmith.compiler.lowering import signals
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.loops import evaluate_region
from gemmsmith.compiler.lowering.memory import distance
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr

MOST_REGISTERS = 128


def allocate(context: Context) -> Expr:
    """Gives the shared address where the base is, once the block has met at a barrier."""
    memory, storage = context.storage.tensor_memory, context.storage
    slot = arith.add(
        storage.shared_base, storage.allocate("tensor memory's address", 4, 16, context.location)
    )
    if memory.is_paired:
        signals.synchronise_cluster(context)
    with context.only_if(arith.eq(context.warp, 0)):
        context.emit(machine.TmemAllocate, slot, memory.columns, memory.is_paired)
        context.emit(machine.TmemRelinquish, memory.is_paired)
        context.emit(machine.Fence, "tcgen05.before_thread_sync")
    return slot


def free(context: Context) -> None:
    """Every thread that uses the memory has been met at a barrier."""
    memory = context.storage.tensor_memory
    with context.only_if(arith.eq(context.warp, 0)):
        context.emit(machine.Fence, "tcgen05.after_thread_sync")
        context.emit(machine.TmemFree, memory.base, memory.columns, memory.is_paired)


def lower_move(context: Context, copy: tile.Copy) -> None:
    region, held = tiles.sides(copy)
    buffer, memory, is_load = region.buffer, context.storage.tensor_memory, region is copy.source
    layout, file = context.fragments.layouts[held.buffer], context.storage.file(held.buffer)
    rank, each = context.rank(context.groups[copy]), tiles.per_register(buffer)
    *origin, first = evaluate_region(context, region).origin
    # A warp names the corner of what it moves. Its lanes are fixed by its number.
    first = arith.add(first, layout.offset(arith.mul(arith.floordiv(rank, WARP), WARP))[-1])
    corner = arith.add(memory.base, arith.mul(arith.mod(context.warp, 4), WARP << tiles.LANE_SHIFT))
    # Instructions start at multiples of this many registers, and move a multiple of it.
    unit = 1 if tiles.move_shape(buffer) == "32x32b" else 4
    columns = [
        memory.column(buffer, [arith.add(*pair) for pair in zip((*origin, first), slot, strict=True)])
        for slot in layout.slots[:: each * unit]
    ]
    step, packed = tiles.move_unit(buffer) // memory.packing(buffer), memory.packing(buffer) < each
    with context.only_if(arith.lt(rank, layout.threads)):
        context.emit(machine.Fence, "tcgen05.after_thread_sync")
        for start, count in _runs(columns, step, MOST_REGISTERS // unit):
            registers = machine.Registers(file, start * unit, count * unit)
            address = arith.cast(arith.add(corner, columns[start]), dtypes.int32)
            if is_load:
                context.emit(machine.TmemLoad, tiles.move_shape(buffer), registers, address, packed)
            else:
                context.emit(machine.TmemStore, tiles.move_shape(buffer), address, registers, packed)
        context.emit(machine.TmemWait, "ld" if is_load else "st")
        if is_load:
            context.emit(machine.PinRegisters, machine.Registers(file, 0, file.size))
        context.emit(machine.Fence, "tcgen05.before_thread_sync")


def _runs(columns: list[Expr], step: int, longest: int) -> Iterator[tuple[int, int]]:
    """The starts and lengths of the fewest runs, each a power of two of columns that are `step` apart."""
    start = 0
    while start < len(columns):
        most, length = min(longest, len(columns) - start), 1
        while length < most and distance(columns[start], columns[start + length]) == length * step:
            length += 1
        length = 1 << length.bit_length() - 1
        yield start, length
        start += length
