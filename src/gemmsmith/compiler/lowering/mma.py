"""Lowering of `mma.sync` and `wgmma` products, and the matrix descriptors of shared-memory operands."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemmsmith.compiler.layouts.fragment import FragmentLayout
from gemmsmith.compiler.layouts.inference import accumulator_layout, operand_layout
from gemmsmith.compiler.layouts.shared import PIECE, Demand, SharedLayout
from gemmsmith.compiler.lowering import memory
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.compiler.lowering.loops import evaluate, evaluate_region
from gemmsmith.compiler.lowering.memory import as_words, read_slot, register
from gemmsmith.compiler.products import GemmOperand, MmaProduct
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import facts, is_multiple

# The 64-bit descriptors through which wgmma and tcgen05 read a tile in shared memory.
#
# Bits 0-13 hold the address, 16-29 the leading offset and 32-45 the stride offset, each in units of 16 bytes,
# and bits 62-63 the swizzle. For a K-major tile with 128-byte panels the stride offset is 1024, the distance
# between groups of eight rows, and the leading offset is unused.

_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}
_FIELD_LIMIT = 1 << 14


def demands(a: GemmOperand, b: GemmOperand, rows: int, columns: int, location: Location) -> Iterator[Demand]:
    """For a product whose instructions each make `rows` by `columns` sums.

    An MN-major tile is entered only at the start of a panel.
    """
    for operand, part in ((a, rows), (b, columns)):
        if operand.buffer.scope == "shared":
            starts = math.gcd(facts(operand.region.origin[-1]).multiple, part if part < operand.extent else 0)
            yield Demand(operand.buffer, 0 if operand.k_major else starts * operand.dtype.itemsize, location)


def fixed_bits(layout: SharedLayout, k_major: bool) -> int:
    """A descriptor of the tile at address zero."""
    panel, eight_rows = layout.rows * layout.width, 8 * layout.width
    if layout.swizzle:
        leading, stride = (PIECE if k_major else panel), eight_rows
    else:
        leading, stride = (panel, eight_rows) if k_major else (eight_rows, panel)
    assert max(leading, stride) // PIECE < _FIELD_LIMIT, "a tile that fits in shared memory can be described"
    return leading // PIECE << 16 | stride // PIECE << 32 | _SWIZZLE_CODES[layout.width] << 62


def descriptor(
    context: LoweringContext, operand: GemmOperand, outer: Expr | int, k: int, extra_bits: int = 0
) -> Expr:
    """For the part of the operand from row or column `outer` and from `k`. Its origin is lowered already."""
    storage = context.storage
    offset = storage.shared_offset(operand.buffer, operand.indices(outer, k), swizzled=False)
    bits = fixed_bits(storage.layouts[operand.buffer.storage], operand.k_major) | extra_bits
    return descriptor_at(context, offset, bits)


def descriptor_at(context: LoweringContext, offset: Expr, bits: int) -> Expr:
    """The descriptor with these fields, for the bytes from `offset` in shared memory."""
    # In a cluster, the bits of a shared address above the field carry the block's rank.
    base = arith.mod(arith.floordiv(context.storage.shared_base, PIECE), _FIELD_LIMIT)
    high, low = divmod(bits, 1 << 32)
    word = arith.cast(arith.add(base, arith.floordiv(offset, PIECE), low), dtypes.uint32)
    return arith.apply("or", arith.cast(word, dtypes.uint64), arith.const(high << 32, dtypes.uint64))


# What the two register-accumulating instructions, mma.sync and wgmma, have in common.


class Share(NamedTuple):
    """The part of a product that this thread's warp or warpgroup computes."""

    product: MmaProduct
    exists: Expr
    row: Expr
    column: Expr


def share_of(context: LoweringContext, gemm: tile.Gemm) -> Share:
    product = context.fragments.products[gemm]
    a, b = (dataclasses.replace(x, region=evaluate_region(context, x.region)) for x in (product.a, product.b))
    unit = arith.floordiv(context.rank(context.groups[gemm]), product.unit_threads)
    (down, across), (rows, columns) = product.units, product.share
    return Share(
        dataclasses.replace(product, a=a, b=b),
        arith.lt(unit, down * across),
        arith.mul(arith.mod(unit, down), rows),
        arith.mul(arith.mod(arith.floordiv(unit, down), across), columns),
    )


def accumulator(context: LoweringContext, gemm: tile.Gemm) -> machine.Registers:
    slots = context.fragments.registers(gemm.c, accumulator_layout(gemm, context.fragments.products[gemm]))
    assert slots is not None
    return machine.Registers(context.storage.file(gemm.c.buffer), slots[0], len(slots))


def fragment_words(context: LoweringContext, operand: GemmOperand, layout: FragmentLayout) -> list[Expr]:
    slots = context.fragments.registers(operand.region, operand_layout(operand, layout))
    assert slots is not None
    return as_words([read_slot(context, operand.buffer, slot) for slot in slots])


# Products by `mma.sync`, which every target has: a warp multiplies operands from its registers.


def lower_mma(context: LoweringContext, gemm: tile.Gemm) -> None:
    product, exists, first_row, first_column = share_of(context, gemm)
    a, b, sums = product.a, product.b, accumulator(context, gemm)
    rank = context.rank(context.groups[gemm])
    down, across, steps = product.share[0] // product.rows, product.share[1] // 8, a.k // product.step
    each = sums.count // (down * across)
    with context.only_if(exists):
        with context.only_if(evaluate(context, gemm.clear)):
            for number in range(sums.start, sums.start + sums.count):
                context.emit(machine.Assign, register(sums.file, number), arith.const(0, sums.file.dtype))
        for step in range(steps):
            left = _words(context, a, product.a_layout, rank, first_row, step, steps)
            right = _words(context, b, product.b_layout, rank, first_column, step, steps)
            for row in range(down):
                # Going back along every other row reuses the last B registers from the operand cache.
                for column in range(across)[:: -1 if row % 2 else 1]:
                    context.emit(
                        machine.Mma,
                        *((product.rows, 8, product.step), sums.file.dtype, a.dtype, b.dtype),
                        machine.Registers(sums.file, sums.start + (row * across + column) * each, each),
                        *(tuple(_part(left, row, down)), tuple(_part(right, column, across))),
                    )


def _part(items: Sequence[Expr], number: int, parts: int) -> Sequence[Expr]:
    size = len(items) // parts
    return items[number * size : (number + 1) * size]


def _words(
    context: LoweringContext,
    operand: GemmOperand,
    layout: FragmentLayout,
    rank: Expr,
    first: Expr,
    step: int,
    steps: int,
) -> Sequence[Expr]:
    """The registers of one step of K. `first` is the warp's first row of A or column of B."""
    count = len(layout.slots) // steps
    part = FragmentLayout(layout.shape, layout.digits, layout.slots[step * count : (step + 1) * count])
    if operand.buffer.scope == "fragment":
        return fragment_words(context, operand, part)
    item = operand.dtype.itemsize
    rows_are_pieces = operand.buffer.extents[-1] * item % 16 == 0 and is_multiple(
        operand.region.origin[-1], 16 // item
    )
    if rows_are_pieces and (item == 2 or (item <= 4 and operand.k_major)):
        corners = part.slots[:: 4 // item]
        return [
            word
            for at in range(0, len(corners), 4)
            for word in _load_matrices(context, operand, first, corners[at : at + 4])
        ]
    outer, k = layout.offset(rank)
    elements = [
        memory.GuardedElement(operand.indices(arith.add(outer, i), arith.add(k, j))) for i, j in part.slots
    ]
    return as_words(memory.load(context, operand.buffer, elements))


def _load_matrices(
    context: LoweringContext, operand: GemmOperand, first: Expr, corners: Sequence[tuple[int, ...]]
) -> list[Var]:
    """One `ldmatrix` of two or four 8x8 matrices, where lane `8j + r` names row `r` of matrix `j`."""
    lane = context.lane
    bits = [arith.mod(arith.floordiv(lane, 8), 2), arith.floordiv(lane, 16)][: len(corners) // 2]
    outer, k = (
        arith.add(
            corners[0][axis],
            *(arith.mul(bit, corners[1 + n][axis] - corners[0][axis]) for n, bit in enumerate(bits)),
        )
        for axis in (0, 1)
    )
    row = arith.mod(lane, 8)
    outer, k = (arith.add(outer, row), k) if operand.k_major else (outer, arith.add(k, row))
    address = context.storage.address(operand.buffer, operand.indices(arith.add(first, outer), k))
    words = [Var(operand.buffer.name, dtype=dtypes.uint32) for _ in corners]
    context.emit(machine.LoadMatrix, tuple(words), address, not operand.k_major)
    return words


# Hopper's products: a warpgroup multiplies 64 rows by up to 256 columns, reading shared memory by itself.


def lower_wgmma(context: LoweringContext, gemm: tile.Gemm) -> None:
    product, exists, first_row, first_column = share_of(context, gemm)
    a, b, sums = product.a, product.b, accumulator(context, gemm)
    (rows, columns), n = product.share, product.columns
    keeps = context.bind("keeps", arith.not_(evaluate(context, gemm.clear)))
    with context.only_if(exists):
        held = _a_registers(context, product) if a.buffer.scope == "fragment" else None
        if keeps != arith.FALSE:
            context.emit(machine.PinRegisters, sums)
        context.emit(machine.Fence, "wgmma")
        for k in range(0, a.k, a.step):
            start = sums.start
            for row in range(0, rows, product.rows):
                left = next(held) if held else descriptor(context, a, arith.add(first_row, row), k)
                for column in range(0, columns, n):
                    right = descriptor(context, b, arith.add(first_column, column), k)
                    context.emit(
                        machine.Wgmma,
                        *(n, sums.file.dtype, a.dtype, b.dtype, machine.Registers(sums.file, start, n // 2)),
                        *(left, right, arith.TRUE if k else keeps),
                        a_mn_major=held is None and not a.k_major,
                        b_mn_major=not b.k_major,
                    )
                    start += n // 2
        context.emit(machine.CommitGroup, "wgmma")
        if gemm.instruction == "auto":
            context.emit(machine.WaitGroup, "wgmma", 0)
            context.emit(machine.PinRegisters, sums)


def lower_wait(context: LoweringContext, wait: tile.Wait) -> None:
    group = context.groups[wait]
    if context.target.tensor_core != "wgmma":
        raise CompileError(
            f"`wait_wgmma` needs sm_90a, and the target is {context.target.name}",
            wait.location,
            remedy="use `T.gemm`, which waits by itself",
        )
    context.emit(machine.WaitGroup, "wgmma", wait.pending)
    awaited = (
        accumulator(context, gemm)
        for gemm in context.fragments.products
        if gemm.instruction == "wgmma" and not context.groups[gemm].members.isdisjoint(group.members)
    )
    for sums in dict.fromkeys(awaited):
        context.emit(machine.PinRegisters, sums)


def _a_registers(context: LoweringContext, product: MmaProduct) -> Iterator[machine.Registers]:
    """Four words for each instruction, in order: the fragment's own if consecutive, or else copies."""
    words = fragment_words(context, product.a, product.a_layout)
    file = context.storage.file(product.a.buffer)
    numbers = [_number(word) for word in words]
    if None in numbers or any(
        numbers[at] != (numbers[at - at % 4] or 0) + at % 4 for at in range(len(words))
    ):
        file = context.storage.new_file(file.name, dtypes.uint32, len(words))
        numbers = list(range(len(words)))
        for number, word in enumerate(words):
            context.emit(machine.Assign, register(file, number), word)
    quads = [machine.Registers(file, start or 0, 4) for start in numbers[::4]]
    for quad in quads:
        context.emit(machine.PinRegisters, quad)
    return iter(quads)


def _number(word: Expr) -> int | None:
    return arith.constant(word.index) if isinstance(word, machine.Register) else None
