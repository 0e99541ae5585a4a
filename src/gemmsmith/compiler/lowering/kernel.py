"""Lowers a whole program: its prologue, its body, its epilogue and its signature."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import WARPGROUP
from gemmsmith.compiler.blackwell import moves
from gemmsmith.compiler.blackwell.instructions import Form
from gemmsmith.compiler.layouts.inference import Fragments
from gemmsmith.compiler.layouts.shared import Demand
from gemmsmith.compiler.limits import even_share
from gemmsmith.compiler.lowering import descriptors, signals, tma
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.entries import read_entries
from gemmsmith.compiler.lowering.iterations import Batch
from gemmsmith.compiler.lowering.registers import register
from gemmsmith.compiler.lowering.sharing import share_expressions
from gemmsmith.compiler.lowering.statements import lower_body
from gemmsmith.compiler.lowering.storage import Storage
from gemmsmith.compiler.options import Options
from gemmsmith.core import dtypes
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.facts import limits
from gemmsmith.ir.signature import Signature, TensorParameter
from gemmsmith.ir.verify import launch_variables


def lower_program(
    program: tile.Program,
    fragments: Fragments,
    target: Target,
    overlaid: Mapping[tile.Buffer, int],
    options: Options,
) -> machine.Kernel:
    storage = Storage(program, fragments, _demands(program, fragments), overlaid)
    storage.check_fits(target, program.location)
    context = Context(program, target, fragments, storage, options)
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
    )


def _demands(program: tile.Program, fragments: Fragments) -> Iterator[Demand]:
    for gemm, product in fragments.products.items():
        if product.instruction == "wgmma":
            yield from descriptors.demands(product.a, product.b, product.rows, product.columns, gemm.location)
    for statement in walk.statements(program.body):
        if isinstance(statement, tile.TmaCopy):
            yield from tma.demands(statement)
        elif isinstance(statement, tile.Gemm) and statement.instruction == "tcgen05":
            form = Form.of(statement)
            yield from descriptors.demands(form.a, form.b, form.rows, form.columns, statement.location)


def _reorder_blocks(context: Context) -> None:
    """Blocks that run at the same time then cover a squarer part of the grid, and share more of L2."""
    program, order = context.program, context.program.block_order
    if order is None or signals.is_clustered(context):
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


def _begin(context: Context) -> None:
    with context.only_if(arith.eq(context.thread, context.program.threads - 1)):
        for tensor_map in context.tensor_maps.values() if context.entry is None else ():
            context.emit(machine.PrefetchTensorMap, tensor_map)
    storage = context.storage
    slot = moves.allocate(context) if storage.tensor_memory.columns else None
    if storage.barriers:
        signals.initialise_barriers(context)
    # Nothing may touch a barrier before all blocks that could do so have seen it initialised.
    if storage.barriers or slot is not None:
        signals.synchronise_all(context)
    if slot is not None:
        context.emit(machine.Load, "shared", (storage.tensor_memory.base,), slot)
    for file in context.zeroed_files:
        for number in range(file.size):
            context.emit(machine.Assign, register(file, number), arith.const(0, file.dtype))


def _end(context: Context) -> None:
    """A block's shared memory must outlive the stores that read it and the arrivals sent to it."""
    if any(isinstance(statement, machine.TmaStore) for statement in walk.statements(context.body)):
        context.emit(machine.WaitGroup, "cp.async.bulk.read", 0)
    has_tensor_memory = context.storage.tensor_memory.columns > 0
    if has_tensor_memory or (signals.is_clustered(context) and context.storage.barriers):
        signals.synchronise_all(context)
    if has_tensor_memory:
        moves.free(context)


def _signature(context: Context) -> Signature:
    program, written = context.program, effects.written(context.program.body)
    tensors = tuple(
        TensorParameter(p.name, p.dtype, p.address, p.shape, p.strides, p in written)
        for p in program.parameters
        if isinstance(p, tile.Buffer) and p.address is not None
    )
    waits = (s for s in walk.statements(context.body) if isinstance(s, machine.GridDependency))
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
        any(wait.action == "wait" for wait in waits),
        program.capacity,
    )


def _claimed_registers(context: Context) -> int:
    """A warpgroup that sets no count keeps an even share."""
    program, counts = context.program, dict[int, int]()
    for statement in walk.statements(program.body):
        if isinstance(statement, tile.SetMaxRegisters) and statement in context.groups:
            counts.update(
                (thread // WARPGROUP, statement.count) for thread in context.groups[statement].members
            )
    if not counts or not context.target.moves_registers:
        return 0
    warpgroups = math.ceil(program.threads / WARPGROUP)
    share = even_share(warpgroups * WARPGROUP, program.min_resident_blocks)
    return WARPGROUP * sum(counts.get(warpgroup, min(share, 248)) for warpgroup in range(warpgroups))
