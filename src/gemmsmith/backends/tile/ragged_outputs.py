"""Has the GEMM of a ragged M make several outputs itself. The pass before it clears the rows in no group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.backends import gathered
from gemmsmith.backends.outputs import Chooser, Fold, Partials
from gemmsmith.backends.tile import outputs as dense
from gemmsmith.backends.tile import ragged
from gemmsmith.backends.tile.gemm import Gemm, Operands
from gemmsmith.backends.tile.tensor_cores import checked, ragged_group_m
from gemmsmith.core.formula import Output
from gemmsmith.core.integers import round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.kernels.gemm.spec import Tiling
from gemmsmith.planner.algorithm import Rejected
from gemmsmith.planner.builder import Builder, staged

# Where the bare product would take two consumers, these hide a long epilogue behind the next tile's MMAs.
_DEFERRING = Tiling(128, 256, 64, 4, 2, defer_store=True)
_PING_PONG = Tiling(128, 128, 64, 8, 2, ping_pong=True)
# The time of a column in tiles of each width. Beside the widest, an epilogue with inputs lacks registers.
_COLUMN_TIMES = {192: 1.0, 256: 1.15}


def fused(
    whole: Builder, problem: Problem, outputs: Sequence[Output], chooser: Chooser, twin: Operand | None = None
) -> bool:
    """Whether it has added the steps. A `twin` of `b` lies to its right, and gives the last input."""
    if whole.gpu.target.tensor_core != "wgmma" or not _is_fusable(whole, problem, outputs):
        return False
    like = staged("out", problem.out.dtype, (1, problem.m, columns := problem.n * (1 + bool(twin))))
    bare = replace(problem, n=columns).summed_into(like.operand)
    best = next(iter(chooser.ranked(bare)), None)
    if best is None or best.name not in ("gather", "ragged") or best.knobs["swap"] or best.knobs["parts"] > 1:
        return False
    plan = Builder(whole.gpu)
    problem = replace(problem if best.name == "gather" else gathered.copied(plan, problem), precision="full")
    if twin:
        sums = Operand(problem.scalar_type, (0,), 0, 0, role="argument", is_number=True)
        problem = replace(problem, inputs=(*problem.inputs[:-1], sums, problem.ends))
    operands = Operands(dense.with_one_output(problem, outputs), plan.gpu.target)
    gemm = operands.tiled(best.knobs)
    if gemm.tiling.num_consumers > 1 and not chooser.is_pinned and (twin or operands.matrices):
        width = min(_COLUMN_TIMES, key=lambda width: round_up(bare.n, width) * _COLUMN_TIMES[width])
        gemm = Gemm(operands, _DEFERRING if twin else replace(_DEFERRING, block_n=width))
        if not (twin or (chooser.may_round and _can_defer(gemm, outputs, problem))):
            gemm = Gemm(operands, _PING_PONG)
        gemm = replace(gemm, group_m=ragged_group_m(Operands(bare, plan.gpu.target), gemm.tiling, plan.gpu))
    unit = 32 if operands.b.k_major else 128
    if gemm.tiling.cluster_k > 1 or (twin and (gemm.tiling.block_n % unit or operands.b.copy)):
        return False
    try:
        gemm = checked(
            dense.deferring(gemm, chooser.may_round and _can_defer(gemm, outputs, problem), 1 + bool(twin))
        )
    except Rejected:
        return False
    first = len(plan.steps)
    tables = ragged.reserve_tables(plan, problem, gemm.ragged_height)
    partials = dense.emit_fused(plan, dense.Choice(gemm, best.microseconds), problem, outputs, twin, tables)
    # The partial sums exist only now, but their rows too are cleared ahead of the product.
    product, plan.steps[first:] = plan.steps[first:], []
    cleared = [(x, problem.n) for number, x in enumerate(problem.outputs) if number not in partials]
    cleared += [(x.transposed(), shape[-2]) for x, shape in partials.values()]
    ragged.fill_tables(plan, problem, gemm.ragged_height, tables, cleared)
    plan.steps += product
    for number, (source, shape) in partials.items():
        source, target = (
            replace(x, batch_strides=()) for x in (source, problem.outputs[number].transposed())
        )
        dense.fold(plan, Fold("sum", Partials(source, shape[1:]), target, is_final=True))
    whole.include(plan.finish(), {}, "")
    return True


def _is_fusable(plan: Builder, problem: Problem, outputs: Sequence[Output]) -> bool:
    """Of a row of zeros, only a sum is as simple as its partial results."""
    are_sums = all(x.reduction is None or (x.reduction, x.axis) == ("sum", -1) for x in outputs)
    are_rows = not outputs[0].reduction and all(x.column_stride in (0, 1) for x in problem.outputs)
    return are_sums and are_rows and dense.can_fuse(replace(problem, ragged=None), outputs, plan)


def _can_defer(gemm: Gemm, outputs: Sequence[Output], problem: Problem) -> bool:
    """A sum is deferred only by the writer that prefetches."""
    matrices = {x: output for x, output in zip(problem.outputs, outputs, strict=True) if not output.reduction}
    inputs = tuple(x for x in problem.inputs if x.role != "ends")
    own = replace(problem, inputs=inputs, outputs=tuple(matrices))
    has_room = len(matrices) == len(outputs) or bool(dense.prefetches(gemm, len(matrices)))
    return has_room and dense.can_defer(own, list(matrices.values()), gemm.operands.target)
