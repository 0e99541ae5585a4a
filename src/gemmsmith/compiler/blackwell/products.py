"""Blackwell's products: one thread issues them, and their end arrives at a barrier."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith.compiler.analysis.groups import WARP, require_together
from gemmsmith.compiler.blackwell.instructions import Form
from gemmsmith.compiler.lowering import descriptors
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.loops import evaluate, evaluate_region
from gemmsmith.compiler.lowering.signals import barrier_address
from gemmsmith.compiler.products import matrix_indices
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.expr import Expr

# All that tells a tcgen05 descriptor from one of wgmma.
_VERSION = 1 << 46
_BOTH_BLOCKS = 0b11


def lower_product(context: Context, gemm: tile.Gemm) -> None:
    a, b, c = (evaluate_region(context, region) for region in (gemm.a, gemm.b, gemm.c))
    form, memory = Form.of(dataclasses.replace(gemm, a=a, b=b, c=c)), context.storage.tensor_memory
    assert form.kind is not None
    keeps = context.bind("keeps", arith.not_(evaluate(context, gemm.clear)))
    barrier = gemm.barrier and barrier_address(context, gemm.barrier)

    def address(region: tile.Region, row: int, column: int) -> Expr:
        return arith.add(memory.base, memory.column(region.buffer, matrix_indices(region, row, column)))

    a_in_tmem = a.buffer.scope == "tmem"
    with _issuer(context, gemm):
        context.emit(machine.Fence, "tcgen05.after_thread_sync")
        for k, row, column in itertools.product(
            range(0, form.a.k, form.a.step),
            range(0, form.a.extent, form.rows),
            range(0, form.b.extent, form.columns),
        ):
            left = (
                address(a, row, k) if a_in_tmem else descriptors.descriptor(context, form.a, row, k, _VERSION)
            )
            right = descriptors.descriptor(context, form.b, column, k, _VERSION)
            context.emit(
                machine.Tcgen05Mma,
                *(form.kind.name, address(c, row, column), left, right, form.descriptor),
                *(arith.TRUE if k else keeps, a_in_tmem, gemm.pair),
            )
        if barrier is not None:
            _commit(context, barrier, gemm.pair)


def lower_arrive(context: Context, arrive: tile.AsyncArrive) -> None:
    groups = context.groups
    issuers = {
        team[0] // WARP: gemm
        for gemm in walk.statements(context.program.body)
        if isinstance(gemm, tile.Gemm) and gemm.instruction == "tcgen05" and gemm in groups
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
def _issuer(context: Context, statement: tile.Gemm | tile.AsyncArrive) -> Iterator[None]:
    """One thread, and for a pair only in its even block."""
    group = context.groups[statement]
    require_together(group, "this use of tcgen05", statement.location)
    leads = arith.eq(context.program.cluster_rank, 0) if statement.pair else arith.TRUE
    with context.only_if(leads), context.elected(group):
        yield


def _commit(context: Context, barrier: Expr, to_both: bool) -> None:
    mask = arith.const(_BOTH_BLOCKS) if to_both else None
    context.emit(machine.Tcgen05Commit, barrier, context.storage.tensor_memory.is_paired, mask)
