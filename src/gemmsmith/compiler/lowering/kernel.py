"""Lowering of a whole program, statement by statement, to a Machine IR kernel."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.blackwell import Form
from gemmsmith.compiler.layouts.inference import Fragments
from gemmsmith.compiler.layouts.shared import Demand
from gemmsmith.compiler.limits import even_share
from gemmsmith.compiler.lowering import loops, mma, reductions, synchronisation, tcgen05, tma
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.compiler.lowering.cse import share_expressions
from gemmsmith.compiler.lowering.iterations import Batch
from gemmsmith.compiler.lowering.loops import evaluate
from gemmsmith.compiler.lowering.memory import register
from gemmsmith.compiler.lowering.storage import BufferStorage
from gemmsmith.compiler.options import Options
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARP, WARPGROUP, Target
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.expr import Expr, Op, Var
from gemmsmith.ir.facts import limits
from gemmsmith.ir.signature import PARAMETER_BYTES, Signature
from gemmsmith.ir.verify import launch_variables

# Gives each use of a parameter the value that it has in the entry at hand, in a kernel that takes a list.


def lower_enter(context: LoweringContext, enter: tile.Enter) -> None:
    """Only marks the place. Which parameters are needed is known once the rest has been lowered."""
    if context.entry is None:
        raise CompileError("this kernel takes no list", enter.location, remedy="call `take_list` first")
    context.emit(machine.Let, context.entry, evaluate(context, enter.entry))


def read_entries(context: LoweringContext, signature: Signature) -> machine.Body:
    """The kernel's body, with the parameters read anew at each mark."""
    if context.entry is None:
        return tuple(context.body)
    if signature.capacity * signature.entry_bytes > PARAMETER_BYTES:
        raise CompileError(
            f"{signature.capacity} entries of {signature.entry_bytes} bytes are more than the "
            f"{PARAMETER_BYTES} bytes of parameters that a launch takes",
            context.program.location,
            remedy="allow fewer entries",
        )
    body = _with_reads(context.body, context.entry, signature.parameters)
    return walk.substitute(body, {context.entry: arith.const(0)})


def _with_reads(
    body: Sequence[machine.Statement], mark: Var, parameters: Sequence[Var]
) -> Iterator[machine.Statement]:
    for place, statement in enumerate(body):
        if isinstance(statement, machine.Let) and statement.var is mark:
            yield from _entered(statement, body[place + 1 :], parameters)
            return
        yield walk.map_bodies(statement, lambda inner: _with_reads(inner, mark, parameters))


def _entered(
    mark: machine.Let, rest: Sequence[machine.Statement], parameters: Sequence[Var]
) -> Iterator[machine.Statement]:
    used: set[Var] = set()
    for statement in walk.statements(rest):
        # Earlier passes take a parameter for a constant, and could move its use from one entry to the other.
        if mark.var in walk.bound(statement):
            raise CompileError(
                "an entry is entered inside another", statement.location, remedy="end the first one before"
            )
        used.update(var for expr in walk.expressions(statement) for var in arith.variables(expr))
    entry = dataclasses.replace(mark.var)
    values: dict[Var, Expr] = {mark.var: entry}
    yield dataclasses.replace(mark, var=entry)
    for position, parameter in enumerate(parameters):
        if parameter in used:
            values[parameter] = own = dataclasses.replace(parameter)
            yield machine.ReadParameter(own, position, entry, location=mark.location)
    yield from walk.substitute(rest, values)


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


def _by_warp(context: LoweringContext, condition: Expr) -> Expr:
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


def _teams(context: LoweringContext, teams: tile.Teams) -> None:
    context.values[teams.var] = arith.floordiv(context.place(context.groups[teams]), teams.size)
    lower_body(Batch.single(context), teams.body)


def _gemm(context: LoweringContext, gemm: tile.Gemm) -> None:
    if gemm.instruction == "tcgen05":
        tcgen05.lower_product(context, gemm)
    elif context.fragments.products[gemm].instruction == "wgmma":
        mma.lower_wgmma(context, gemm)
    else:
        mma.lower_mma(context, gemm)


def _wait(context: LoweringContext, wait: tile.Wait) -> None:
    if wait.work == "wgmma":
        mma.lower_wait(context, wait)
    elif wait.work == "copy":
        context.emit(machine.WaitGroup, "cp.async", wait.pending)
    elif context.target.has_tma:
        context.emit(
            machine.WaitGroup, "cp.async.bulk" if wait.written else "cp.async.bulk.read", wait.pending
        )


def _async_arrive(context: LoweringContext, arrive: tile.AsyncArrive) -> None:
    if arrive.work == "tcgen05":
        tcgen05.lower_arrive(context, arrive)
    else:
        context.emit(machine.CopyAsyncArrive, synchronisation.barrier_address(context, arrive.barrier))


_LOWERINGS: dict[type[tile.Statement], Callable[[LoweringContext, Any], None]] = {
    tile.Parallel: loops.lower_parallel,
    tile.Teams: _teams,
    tile.Copy: tcgen05.lower_move,
    tile.AsyncCopy: loops.lower_async_copy,
    tile.CommitCopies: lambda context, _: context.emit(machine.CommitGroup, "cp.async"),
    tile.TmaCopy: tma.lower_tma_copy,
    tile.TmaPrefetch: tma.lower_tma_prefetch,
    tile.CopyScales: tcgen05.lower_copy_scales,
    tile.Gemm: _gemm,
    tile.Shuffle: synchronisation.lower_shuffle,
    tile.Vote: synchronisation.lower_vote,
    tile.Reduce: reductions.lower_reduce,
    tile.BarrierWait: synchronisation.lower_barrier_wait,
    tile.BarrierArrive: synchronisation.lower_barrier_arrive,
    tile.BarrierExpect: synchronisation.lower_barrier_expect,
    tile.AsyncArrive: _async_arrive,
    tile.Sync: synchronisation.lower_sync,
    tile.Fence: synchronisation.lower_fence,
    tile.Wait: _wait,
    tile.SetMaxRegisters: synchronisation.lower_set_max_registers,
    tile.Enter: lower_enter,
    tile.GridDependency: synchronisation.lower_grid_dependency,
}


# Lowers a whole program: its prologue, its body, its epilogue and its signature.


def lower_program(
    program: tile.Program,
    fragments: Fragments,
    target: Target,
    overlaid: Mapping[tile.Buffer, int],
    options: Options,
) -> machine.Kernel:
    storage = BufferStorage(program, fragments, _demands(program, fragments), overlaid)
    storage.check_fits(target, program.location)
    context = LoweringContext(program, target, fragments, storage, options)
    _reorder_blocks(context)
    with context.nested() as main:
        lower_body(Batch.single(context), program.body)
    context.location = program.location
    _begin(context)
    context.body += main
    _end(context)
    storage.check_fits(target, program.location)
    signature = _signature(context)
    return machine.Kernel(
        signature,
        context.warp,
        context.lane,
        program.block,
        program.cluster_rank,
        storage.shared_base,
        tuple(storage.register_files),
        tuple(storage.allocations),
        storage.tensor_memory.allocations,
        share_expressions(read_entries(context, signature)),
        program.location,
        options.strict_overflow,
        storage.placements(fragments),
    )


def _demands(program: tile.Program, fragments: Fragments) -> Iterator[Demand]:
    for gemm, product in fragments.products.items():
        if product.instruction == "wgmma":
            yield from mma.demands(product.a, product.b, product.rows, product.columns, gemm.location)
    for statement in walk.statements(program.body):
        if isinstance(statement, tile.TmaCopy):
            yield from tma.demands(statement)
        elif isinstance(statement, tile.CopyScales):
            yield Demand(statement.source.buffer, 0, statement.location, is_plain=True)
        elif isinstance(statement, tile.Gemm) and statement.instruction == "tcgen05":
            form = Form.of(statement)
            yield from mma.demands(form.a, form.b, form.rows, form.columns, statement.location)


def _reorder_blocks(context: LoweringContext) -> None:
    """Blocks that run at the same time then cover a squarer part of the grid, and share more of L2."""
    program, order = context.program, context.program.block_order
    if order is None or synchronisation.is_clustered(context):
        return
    (x, y, _), (width, height, _) = program.block, program.grid
    (banded, bands), (free, length) = ((y, height), (x, width))[:: 1 if order.order == "row" else -1]
    number = context.bind("number", arith.add(arith.mul(y, arith.cast(width, y.dtype)), x))
    size = arith.mul(arith.cast(length, y.dtype), order.panel)
    first = context.bind("panel", arith.mul(arith.floordiv(number, size), order.panel))
    depth = context.bind("depth", arith.minimum(arith.sub(arith.cast(bands, y.dtype), first), order.panel))
    place = context.bind("place", arith.mod(number, size))
    # A grid whose blocks or panels int32 cannot count keeps its order.
    count = arith.mul(
        arith.cast(length, dtypes.int64), arith.maximum(arith.cast(bands, dtypes.int64), order.panel)
    )
    is_counted = arith.le(count, limits(dtypes.int32).high)
    for var, index in (
        (banded, arith.add(first, arith.mod(place, depth))),
        (free, arith.floordiv(place, depth)),
    ):
        context.values[var] = context.bind(var, arith.select(is_counted, index, var))


def _begin(context: LoweringContext) -> None:
    with context.only_if(arith.eq(context.thread, context.program.threads - 1)):
        for tensor_map in context.tensor_maps.values() if context.entry is None else ():
            context.emit(machine.PrefetchTensorMap, tensor_map)
    storage = context.storage
    slot = tcgen05.allocate(context) if storage.tensor_memory.columns else None
    if storage.barriers:
        synchronisation.initialise_barriers(context)
    # Nothing may touch a barrier before all blocks that could do so have seen it initialised.
    if storage.barriers or slot is not None:
        # Their own fence publishes the barriers, so only the slot needs a release.
        synchronisation.synchronise_all(context, "relaxed" if slot is None else "release")
    if slot is not None:
        context.emit(machine.Load, "shared", (storage.tensor_memory.base,), slot)
    for file in context.zeroed_files:
        for number in range(file.size):
            context.emit(machine.Assign, register(file, number), arith.const(0, file.dtype))


def _end(context: LoweringContext) -> None:
    """A block's shared memory must outlive the stores that read it and the arrivals sent to it."""
    if walk.find(context.body, machine.TmaStore):
        context.emit(machine.WaitGroup, "cp.async.bulk.read", 0)
    has_tensor_memory = context.storage.tensor_memory.columns > 0
    is_visited = synchronisation.is_clustered(context) and context.storage.barriers
    if has_tensor_memory or (is_visited and not context.program.drains):
        synchronisation.synchronise_all(context)
    if has_tensor_memory:
        tcgen05.free(context)


def _signature(context: LoweringContext) -> Signature:
    program, written = context.program, effects.written(context.program.body)
    tensors = tuple(p.as_parameter(p in written) for p in program.parameters if isinstance(p, tile.Buffer))
    return Signature(
        program.name,
        context.target.name,
        launch_variables(program),
        tensors,
        tuple(context.tensor_maps.values()),
        (*program.requirements, *context.requirements),
        program.grid,
        program.threads,
        program.cluster,
        context.storage.shared_bytes,
        program.min_resident_blocks,
        _claimed_registers(context),
        any(wait.action == "wait" for wait in walk.find(context.body, machine.GridDependency)),
        program.capacity,
        bool(walk.find(context.body, machine.SyncGrid)),
    )


def _claimed_registers(context: LoweringContext) -> int:
    """A warpgroup that sets no count keeps an even share."""
    program, counts = context.program, dict[int, int]()
    for statement in walk.find(program.body, tile.SetMaxRegisters):
        if statement in context.groups:
            counts.update(
                (thread // WARPGROUP, statement.count) for thread in context.groups[statement].members
            )
    if not counts or not context.target.moves_registers:
        return 0
    warpgroups = math.ceil(program.threads / WARPGROUP)
    share = even_share(warpgroups * WARPGROUP, program.min_resident_blocks)
    return WARPGROUP * sum(counts.get(warpgroup, min(share, 248)) for warpgroup in range(warpgroups))
