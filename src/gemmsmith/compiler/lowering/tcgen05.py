"""Lowering of Blackwell's tensor memory and its `tcgen05.mma` products."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith.compiler.analysis.groups import require_together
from gemmsmith.compiler.blackwell import Form
from gemmsmith.compiler.layouts import tensor_memory
from gemmsmith.compiler.lowering import mma, synchronisation
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.compiler.lowering.loops import evaluate, evaluate_region
from gemmsmith.compiler.lowering.memory import distance
from gemmsmith.compiler.lowering.synchronisation import barrier_address
from gemmsmith.compiler.products import matrix_indices
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARP
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.expr import Expr

# Allocates and frees tensor memory, and moves tiles between it and registers.
#
# Every access stands between the two tcgen05 fences, so any barrier at all hands a tile to other threads.

MOST_REGISTERS = 128


def allocate(context: LoweringContext) -> Expr:
    """Gives the shared address where the base is, once the block has met at a barrier."""
    memory, storage = context.storage.tensor_memory, context.storage
    slot = arith.add(
        storage.shared_base, storage.allocate("tensor memory's address", 4, 16, context.location)
    )
    if memory.is_paired:
        synchronisation.synchronise_cluster(context)
    with context.only_if(arith.eq(context.warp, 0)):
        context.emit(machine.TmemAllocate, slot, memory.columns, memory.is_paired)
        context.emit(machine.TmemRelinquish, memory.is_paired)
        context.emit(machine.Fence, "tcgen05.before_thread_sync")
    return slot


def free(context: LoweringContext) -> None:
    """Every thread that uses the memory has been met at a barrier."""
    memory = context.storage.tensor_memory
    with context.only_if(arith.eq(context.warp, 0)):
        context.emit(machine.Fence, "tcgen05.after_thread_sync")
        context.emit(machine.TmemFree, memory.base, memory.columns, memory.is_paired)


def lower_move(context: LoweringContext, copy: tile.Copy) -> None:
    region, held = tensor_memory.sides(copy)
    buffer, memory, is_load = region.buffer, context.storage.tensor_memory, region is copy.source
    layout, file = context.fragments.layouts[held.buffer], context.storage.file(held.buffer)
    rank, each = context.rank(context.groups[copy]), tensor_memory.per_register(buffer)
    *origin, first = evaluate_region(context, region).origin
    # A warp names the corner of what it moves. Its lanes are fixed by its number.
    first = arith.add(first, layout.offset(arith.mul(arith.floordiv(rank, WARP), WARP))[-1])
    corner = arith.add(memory.base, arith.mul(arith.mod(context.warp, 4), WARP << tensor_memory.LANE_SHIFT))
    # Instructions start at multiples of this many registers, and move a multiple of it.
    unit = 1 if tensor_memory.move_shape(buffer) == "32x32b" else 4
    columns = [
        memory.column(buffer, [arith.add(*pair) for pair in zip((*origin, first), slot, strict=True)])
        for slot in layout.slots[:: each * unit]
    ]
    step, packed = tensor_memory.move_unit(buffer) // memory.packing(buffer), memory.packing(buffer) < each
    with context.only_if(arith.lt(rank, layout.threads)):
        context.emit(machine.Fence, "tcgen05.after_thread_sync")
        for start, count in _runs(columns, step, MOST_REGISTERS // unit):
            registers = machine.Registers(file, start * unit, count * unit)
            address = arith.cast(arith.add(corner, columns[start]), dtypes.int32)
            if is_load:
                context.emit(machine.TmemLoad, tensor_memory.move_shape(buffer), registers, address, packed)
            else:
                context.emit(machine.TmemStore, tensor_memory.move_shape(buffer), address, registers, packed)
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


# Blackwell's products: one thread issues them, and their end arrives at a barrier.

# All that tells a tcgen05 descriptor from one of wgmma.
_VERSION = 1 << 46
_BOTH_BLOCKS = 0b11
# Unswizzled rows of 16 bytes, whose groups of eight are 128 bytes apart.
_ROWS_OF_SCALES = _VERSION | 128 // 16 << 32


def lower_product(context: LoweringContext, gemm: tile.Gemm) -> None:
    a, b, c = (evaluate_region(context, region) for region in (gemm.a, gemm.b, gemm.c))
    form, memory = Form.of(dataclasses.replace(gemm, a=a, b=b, c=c)), context.storage.tensor_memory
    assert form.kind is not None
    keeps = context.bind("keeps", arith.not_(evaluate(context, gemm.clear)))
    barrier = gemm.barrier and barrier_address(context, gemm.barrier)

    def address(region: tile.Region, row: int, column: int) -> Expr:
        return arith.add(memory.base, memory.column(region.buffer, matrix_indices(region, row, column)))

    a_in_tmem = a.buffer.scope == "tmem"
    k_start = evaluate(context, gemm.k_start or arith.const(0))
    with _issuer(context, gemm):
        context.emit(machine.Fence, "tcgen05.after_thread_sync")
        for k, row, column in itertools.product(
            range(0, form.a.k, form.a.step),
            range(0, form.a.extent, form.rows),
            range(0, form.b.extent, form.columns),
        ):
            left = address(a, row, k) if a_in_tmem else mma.descriptor(context, form.a, row, k, _VERSION)
            right = mma.descriptor(context, form.b, column, k, _VERSION)
            context.emit(
                machine.Tcgen05Mma,
                *(form.kind.name, address(c, row, column), left, right, form.descriptor),
                *(arith.TRUE if k else keeps, a_in_tmem, gemm.pair),
                _scales(context, gemm, k_start, k, row) if gemm.scales else (),
            )
        if barrier is not None:
            _commit(context, barrier, gemm.pair)


def _scales(context: LoweringContext, gemm: tile.Gemm, k_start: Expr, k: int, row: int) -> tuple[Expr, ...]:
    """The `scales` of the instruction at this row and this step of K. A column serves 32 rows."""
    memory, (a, b) = context.storage.tensor_memory, (evaluate_region(context, r) for r in gemm.scales)
    a_byte, b_byte = (arith.mod(arith.floordiv(arith.add(k_start, k), n), 4) for n in gemm.granularity)
    return (
        arith.add(memory.base, memory.column(a.buffer, a.origin), row // WARP),
        arith.add(memory.base, memory.column(b.buffer, b.origin)),
        arith.cast(arith.add(arith.mul(a_byte, 1 << 29), arith.mul(b_byte, 1 << 4)), dtypes.uint32),
    )


def lower_copy_scales(context: LoweringContext, copy: tile.CopyScales) -> None:
    source, destination = (evaluate_region(context, region) for region in (copy.source, copy.destination))
    memory, (*leading, first) = context.storage.tensor_memory, source.origin
    corner = arith.add(memory.base, memory.column(destination.buffer, destination.origin))
    with _issuer(context, copy):
        context.emit(machine.Fence, "tcgen05.after_thread_sync")
        for word in range(0, source.extents[-1], tensor_memory.LANES):
            offset = context.storage.shared_offset(source.buffer, (*leading, arith.add(first, word)))
            described = mma.descriptor_at(context, offset, _ROWS_OF_SCALES)
            context.emit(machine.Tcgen05Copy, arith.add(corner, word // WARP), described, copy.pair)


def lower_arrive(context: LoweringContext, arrive: tile.AsyncArrive) -> None:
    groups = context.groups
    issuers = {
        team[0] // WARP: gemm
        for gemm in walk.find(context.program.body, tile.Gemm)
        if gemm.instruction == "tcgen05" and gemm in groups
        for team in groups[gemm].teams
    }
    if issuers and (warp := groups[arrive].first // WARP) not in issuers:
        raise CompileError(
            f"`tcgen05_mma_arrive` follows the products of its own thread, and warp {warp} issues none",
            arrive.location,
            notes=[(f"warp {number} issues this one", gemm.location) for number, gemm in issuers.items()],
            remedy="put it under the same condition as the products",
        )
    barrier = barrier_address(context, arrive.barrier)
    with _issuer(context, arrive):
        _commit(context, barrier, arrive.pair)


@contextmanager
def _issuer(
    context: LoweringContext, statement: tile.Gemm | tile.AsyncArrive | tile.CopyScales
) -> Iterator[None]:
    """One thread, and for a pair only in its even block."""
    group = context.groups[statement]
    require_together(group, "this use of tcgen05", statement.location)
    leads = arith.eq(context.program.cluster_rank, 0) if statement.pair else arith.TRUE
    with context.only_if(leads), context.elected(group):
        yield


def _commit(context: LoweringContext, barrier: Expr, to_both: bool) -> None:
    mask = arith.const(_BOTH_BLOCKS) if to_both else None
    context.emit(machine.Tcgen05Commit, barrier, context.storage.tensor_memory.is_paired, mask)
