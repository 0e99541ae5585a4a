"""Lowering of barriers, fences and waits."""

from __future__ import annotations

from gemmsmith.compiler.analysis.groups import Group, require_together
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.compiler.lowering.loops import evaluate
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARPGROUP
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr, Var


def barrier_address(context: LoweringContext, barrier: tile.Load) -> Expr:
    return context.storage.address(barrier.buffer, [evaluate(context, index) for index in barrier.indices])


def in_block(context: LoweringContext, address: Expr, rank: Expr) -> Var:
    """The same shared address in another block of the cluster."""
    remote = Var("remote", dtype=dtypes.int32)
    context.emit(machine.MapShared, remote, address, arith.cast(rank, dtypes.int32))
    return remote


def is_clustered(context: LoweringContext) -> bool:
    return context.program.cluster != (1, 1, 1)


def initialise_barriers(context: LoweringContext) -> None:
    with context.only_if(arith.eq(context.thread, 0)):
        for buffer in context.storage.barriers:
            context.location = buffer.location
            for index, count in enumerate(buffer.arrivals):
                context.emit(
                    machine.MbarrierInit, context.storage.address(buffer, [arith.const(index)]), count
                )
        if context.target.has_tma:
            context.emit(machine.Fence, "mbarrier_init")
    context.location = context.program.location


def synchronise_all(context: LoweringContext, order: str = "release") -> None:
    if is_clustered(context):
        synchronise_cluster(context, order)
    else:
        context.synchronise(context.groups.block)


def synchronise_cluster(context: LoweringContext, order: str = "release") -> None:
    # The instructions need whole warps, and a role may have left one split.
    context.emit(machine.SyncWarp)
    context.emit(machine.ClusterArrive, order)
    context.emit(machine.ClusterWait)


def lower_sync(context: LoweringContext, sync: tile.Sync) -> None:
    group = context.groups[sync]
    require_together(group, "this barrier", sync.location)
    if sync.scope == "cluster" and is_clustered(context):
        synchronise_cluster(context)
    elif sync.scope == "grid":
        _synchronise_grid(context, group)
    else:
        context.synchronise(group)


def _synchronise_grid(context: LoweringContext, group: Group) -> None:
    """The barrier of CUDA's cooperative groups. The first block's weight makes up the rest of 2^31."""
    if not group.is_block:
        raise CompileError(
            f"`sync_grid` waits for every thread, but {group} reach it",
            context.location,
            remedy="move it out of the role",
        )
    program = context.program
    x, y, z = (arith.cast(size, dtypes.uint32) for size in program.grid)
    rest = arith.sub(arith.const((1 << 31) + 1, dtypes.uint32), arith.mul(arith.mul(x, y), z))
    is_first = arith.all_of(arith.eq(index, 0) for index in program.block)
    context.synchronise(group)
    with context.only_if(arith.eq(context.thread, 0)):
        context.emit(machine.SyncGrid, arith.select(is_first, rest, 1))
    context.synchronise(group)


def lower_shuffle(context: LoweringContext, shuffle: tile.Shuffle) -> None:
    value, lane = evaluate(context, shuffle.value), evaluate(context, shuffle.operand)
    context.emit(machine.Shuffle, shuffle.result, value, shuffle.mode, lane, shuffle.mask)


def lower_vote(context: LoweringContext, vote: tile.Vote) -> None:
    context.emit(machine.Vote, vote.result, evaluate(context, vote.condition), vote.mask)


def lower_barrier_wait(context: LoweringContext, wait: tile.BarrierWait) -> None:
    parity = arith.cast(evaluate(context, wait.parity), dtypes.int32)
    context.emit(
        machine.MbarrierWait, barrier_address(context, wait.barrier), parity, _scope(context, wait.barrier)
    )


def lower_barrier_arrive(context: LoweringContext, arrive: tile.BarrierArrive) -> None:
    address = barrier_address(context, arrive.barrier)
    size = arrive.expect_bytes and _bytes(context, arrive.expect_bytes)
    remote = arrive.rank is not None and is_clustered(context)
    if arrive.rank is not None and remote:
        address = in_block(context, address, evaluate(context, arrive.rank))
    context.emit(machine.MbarrierArrive, address, size, remote, _scope(context, arrive.barrier))


def lower_barrier_expect(context: LoweringContext, expect: tile.BarrierExpect) -> None:
    context.emit(
        machine.MbarrierExpect, barrier_address(context, expect.barrier), _bytes(context, expect.expect_bytes)
    )


def lower_fence(context: LoweringContext, fence: tile.Fence) -> None:
    # Without TMA there is no other proxy to fence against.
    if fence.kind != "proxy.async" or context.target.has_tma:
        context.emit(machine.Fence, fence.kind)


def lower_set_max_registers(context: LoweringContext, statement: tile.SetMaxRegisters) -> None:
    group = context.groups[statement]
    if not (group.together and group.is_made_of(WARPGROUP)):
        raise CompileError(
            f"`set_max_nreg` is reached by {group}, but registers move between whole warpgroups of 128",
            statement.location,
            remedy="put it first in a role such as `if tx < 128` or `with T.ws(0)`",
        )
    if context.target.moves_registers:
        context.emit(machine.SetMaxRegisters, statement.count, statement.increase)


def lower_grid_dependency(context: LoweringContext, statement: tile.GridDependency) -> None:
    # On older GPUs a kernel never starts early, so there is nothing to wait for.
    if context.target.has_tma:
        context.emit(machine.GridDependency, statement.action)


def _bytes(context: LoweringContext, size: Expr) -> Expr:
    if not context.target.has_tma:
        raise CompileError(
            f"barriers cannot count bytes on {context.target.name}",
            context.location,
            remedy="compile for sm_90a or later, or use `T.async_copy`",
        )
    return arith.cast(evaluate(context, size), dtypes.int32)


def _scope(context: LoweringContext, barrier: tile.Load) -> str:
    return "cluster" if barrier.buffer.cluster_wide and is_clustered(context) else "cta"
