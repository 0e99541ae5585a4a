"""Sends each Tile IR statement to the code that lowers it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from gemmsmith.compiler.analysis.groups import WARP
from gemmsmith.compiler.blackwell import moves, products
from gemmsmith.compiler.lowering import entries, loops, mma, reductions, signals, tma, wgmma
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.iterations import Batch
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr, Op


def lower_body(batch: Batch, body: tile.Body) -> None:
    context = batch.context
    for statement in body:
        if statement not in context.groups:
            continue
        context.location = statement.location
        if (lower := _LOWERINGS.get(type(statement))) is not None:
            lower(context, statement)
        elif isinstance(statement, tile.If):
            batch.step(
                dataclasses.replace(statement, condition=_by_warp(context, statement.condition)), lower_body
            )
        else:
            batch.step(statement, lower_body)


def _by_warp(context: Context, condition: Expr) -> Expr:
    """Spells tests that whole warps pass without the lane, so that NVRTC knows that no warp splits there."""
    values = context.groups.values(condition)
    if (
        values is not None
        and len(values) % WARP == 0
        and (values[::WARP] == values.reshape(-1, WARP).T).all()
    ):
        return arith.substitute(condition, {context.program.thread: arith.mul(context.warp, WARP)})
    if isinstance(condition, Op) and condition.operator in ("and", "or", "not"):
        return arith.rebuild(condition, tuple(_by_warp(context, part) for part in condition.arguments))
    return condition


def _teams(context: Context, teams: tile.Teams) -> None:
    context.values[teams.var] = arith.floordiv(context.place(context.groups[teams]), teams.size)
    lower_body(Batch.single(context), teams.body)


def _gemm(context: Context, gemm: tile.Gemm) -> None:
    if gemm.instruction == "tcgen05":
        products.lower_product(context, gemm)
    elif context.fragments.products[gemm].instruction == "wgmma":
        wgmma.lower_wgmma(context, gemm)
    else:
        mma.lower_mma(context, gemm)


def _wait(context: Context, wait: tile.Wait) -> None:
    if wait.work == "wgmma":
        wgmma.lower_wait(context, wait)
    elif wait.work == "copy":
        context.emit(machine.WaitGroup, "cp.async", wait.pending)
    elif context.target.has_tma:
        context.emit(machine.WaitGroup, "cp.async.bulk.read", wait.pending)


def _async_arrive(context: Context, arrive: tile.AsyncArrive) -> None:
    if arrive.work == "tcgen05":
        products.lower_arrive(context, arrive)
    else:
        context.emit(machine.CopyAsyncArrive, signals.barrier_address(context, arrive.barrier))


_LOWERINGS: dict[type[tile.Statement], Callable[[Context, Any], None]] = {
    tile.Parallel: loops.lower_parallel,
    tile.Teams: _teams,
    tile.Copy: moves.lower_move,
    tile.AsyncCopy: loops.lower_async_copy,
    tile.CommitCopies: lambda context, _: context.emit(machine.CommitGroup, "cp.async"),
    tile.TmaCopy: tma.lower_tma_copy,
    tile.Gemm: _gemm,
    tile.Reduce: reductions.lower_reduce,
    tile.BarrierWait: signals.lower_barrier_wait,
    tile.BarrierArrive: signals.lower_barrier_arrive,
    tile.BarrierExpect: signals.lower_barrier_expect,
    tile.AsyncArrive: _async_arrive,
    tile.Sync: signals.lower_sync,
    tile.Fence: signals.lower_fence,
    tile.Wait: _wait,
    tile.SetMaxRegisters: signals.lower_set_max_registers,
    tile.Enter: entries.lower_enter,
    tile.GridDependency: signals.lower_grid_dependency,
}
