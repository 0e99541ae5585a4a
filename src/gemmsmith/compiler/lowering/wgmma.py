"""Hopper's products: a warpgroup multiplies 64 rows by up to 256 columns, reading shared memory by itself."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.compiler.lowering import descriptors
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.loops import evaluate
from gemmsmith.compiler.lowering.registers import register
from gemmsmith.compiler.lowering.tensor_cores import accumulator, fragment_words, share_of
from gemmsmith.compiler.products import Product
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr


def lower_wgmma(context: Context, gemm: tile.Gemm) -> None:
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
                left = (
                    next(held) if held else descriptors.descriptor(context, a, arith.add(first_row, row), k)
                )
                for column in range(0, columns, n):
                    right = descriptors.descriptor(context, b, arith.add(first_column, column), k)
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


def lower_wait(context: Context, wait: tile.Wait) -> None:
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


def _a_registers(context: Context, product: Product) -> Iterator[machine.Registers]:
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
