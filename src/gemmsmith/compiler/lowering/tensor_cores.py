"""What the two register-accumulating instructions, mma.sync and wgmma, have in common."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gemmsmith.compiler.layouts.fragment import Layout
from gemmsmith.compiler.layouts.inference import accumulator_layout, operand_layout
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.loops import evaluate_region
from gemmsmith.compiler.lowering.registers import as_words, read_slot
from gemmsmith.compiler.products import Operand, Product
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr


class Share(NamedTuple):
    """The part of a product that this thread's warp or warpgroup computes."""

    product: Product
    exists: Expr
    row: Expr
    column: Expr


def share_of(context: Context, gemm: tile.Gemm) -> Share:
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


def accumulator(context: Context, gemm: tile.Gemm) -> machine.Registers:
    slots = context.fragments.registers(gemm.c, accumulator_layout(gemm, context.fragments.products[gemm]))
    assert slots is not None
    return machine.Registers(context.storage.file(gemm.c.buffer), slots[0], len(slots))


def fragment_words(context: Context, operand: Operand, layout: Layout) -> list[Expr]:
    slots = context.fragments.registers(operand.region, operand_layout(operand, layout))
    assert slots is not None
    return as_words([read_slot(context, operand.buffer, slot) for slot in slots])
