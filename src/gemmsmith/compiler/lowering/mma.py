"""Products by `mma.sync`, which every target has: a warp multiplies operands from its registers."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.compiler.layouts.fragment import Layout
from gemmsmith.compiler.lowering import memory
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.loops import evaluate
from gemmsmith.compiler.lowering.registers import as_words, register
from gemmsmith.compiler.lowering.tensor_cores import accumulator, fragment_words, share_of
from gemmsmith.compiler.products import Operand
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import is_multiple


def lower_mma(context: Context, gemm: tile.Gemm) -> None:
    product, exists, first_row, first_column = share_of(context, gemm)
    a, b, sums = product.a, product.b, accumulator(context, gemm)
    rank = context.rank(context.groups[gemm])
    down, across, steps = product.share[0] // product.rows, product.share[1] // 8, a.k // a.step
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
                        *((product.rows, 8, a.step), sums.file.dtype, a.dtype, b.dtype),
                        machine.Registers(sums.file, sums.start + (row * across + column) * each, each),
                        *(tuple(_part(left, row, down)), tuple(_part(right, column, across))),
                    )


def _part(items: Sequence[Expr], number: int, parts: int) -> Sequence[Expr]:
    size = len(items) // parts
    return items[number * size : (number + 1) * size]


def _words(
    context: Context, operand: Operand, layout: Layout, rank: Expr, first: Expr, step: int, steps: int
) -> Sequence[Expr]:
    """The registers of one step of K. `first` is the warp's first row of A or column of B."""
    count = len(layout.slots) // steps
    part = Layout(layout.shape, layout.digits, layout.slots[step * count : (step + 1) * count])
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
    elements = [memory.Element(operand.indices(arith.add(outer, i), arith.add(k, j))) for i, j in part.slots]
    return as_words(memory.load(context, operand.buffer, elements))


def _load_matrices(
    context: Context, operand: Operand, first: Expr, corners: Sequence[tuple[int, ...]]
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
