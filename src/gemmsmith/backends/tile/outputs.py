"""The GPU's steps for an epilogue with several outputs. See `backends/outputs.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from gemmsmith.backends.outputs import Fold, Partials, partials
from gemmsmith.backends.tile import copy
from gemmsmith.backends.tile.arguments import (
    block_scale_arguments,
    epilogue_arguments,
    epilogue_spec,
    loose_spec,
    tensor_spec,
)
from gemmsmith.backends.tile.gemm import MOST_BATCH_AXES, Gemm, Operands
from gemmsmith.backends.tile.stage import suits_tma
from gemmsmith.backends.tile.tensor_cores import checked
from gemmsmith.core import dtypes
from gemmsmith.core.formula import Output
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.kernels.gemm.spec import Store
from gemmsmith.kernels.spec import OUTPUTS_TILE, OutputSpec
from gemmsmith.planner.algorithm import Candidate, Rejected
from gemmsmith.planner.builder import Builder, Tensor, staged
from gemmsmith.planner.steps import Kernel, Resident

# The threads that share a line's slots, where there are many lines and where there is one.
_LANES, _ALL_LANES = 8, 256
# With wider tiles, a consumer of many rows or few registers has none left for a reduction.
_WIDEST_CROWDED = 128


class _Described:
    """The outputs as a kernel takes them, with so many slots along M and along N."""

    def __init__(
        self, plan: Builder, problem: Problem, outputs: Sequence[Output], slots: Sequence[int]
    ) -> None:
        self.partials = {
            n: partials(plan, problem, n, x, slots) for n, x in enumerate(outputs) if x.reduction
        }
        self.specs = tuple(
            OutputSpec(x.function, None if x.reduction else tensor_spec(operand), x.reduction, x.axis or -1)
            for x, operand in zip(outputs, problem.outputs, strict=True)
        )
        self.arguments = {
            f"output{n}": Tensor.of(*self.partials.get(n, (operand, problem.result_shape)))
            for n, operand in enumerate(problem.outputs)
        }


def from_sums(
    plan: Builder, problem: Problem, outputs: Sequence[Output], sums: Operand
) -> dict[int, Partials]:
    slots = [ceildiv(size, side) for size, side in zip((problem.m, problem.n), OUTPUTS_TILE, strict=True)]
    described, reading = _Described(plan, problem, outputs, slots), replace(problem, outputs=(sums,))
    spec, arguments = replace(epilogue_spec(reading), alpha=None), epilogue_arguments(reading)
    arguments = {name: x for name, x in arguments.items() if not name.startswith("alpha")}
    size = sums.dtype.itemsize + sum(x.matrix.dtype.itemsize for x in described.specs if x.matrix)
    time = copy.microseconds(size * math.prod(problem.result_shape), plan.gpu)
    kernel = Kernel("outputs:from_sums", (spec, described.specs, len(problem.batch)))
    plan.launch("outputs", kernel, {**arguments, **described.arguments}, time, "one pass makes the outputs")
    return described.partials


def fold(plan: Builder, fold: Fold) -> None:
    (source, shape), out = fold.source, loose_spec(fold.target) if fold.is_final else None
    target = Tensor.of(fold.target, (*shape[:-2], 1, shape[-1]))
    arguments: dict[str, Tensor | int] = {"partial": Tensor.of(source, shape), "origin": fold.origin}
    arguments |= {"out": target} if fold.is_final else {"state": target, "continues": int(fold.continues)}
    # A line's order of summation must not depend on how many lines there are.
    lanes = _LANES if source.column_stride else _ALL_LANES
    kernel = Kernel("outputs:fold", (fold.reduction, len(shape) - 2, lanes, out))
    time = copy.microseconds(math.prod(shape) * source.dtype.itemsize, plan.gpu)
    plan.launch(
        "fold", kernel, {**arguments, "pitch": fold.pitch}, time, "partial results join in a fixed order"
    )


def fused(
    plan: Builder,
    problem: Problem,
    outputs: Sequence[Output],
    best_for: Callable[[Problem], Candidate | None],
) -> dict[int, Partials] | None:
    """Has the tensor-core GEMM make the outputs, if it can and is among the fastest."""
    matrices = [x for x, output in zip(problem.outputs, outputs, strict=True) if not output.reduction]
    gemm = None
    if _can_fuse(problem, outputs, plan):
        like = matrices[0] if matrices else staged("out", dtypes.bfloat16, problem.result_shape).operand
        longest = max((x.function for x in outputs), key=lambda function: len(function.steps))
        single = replace(problem, outputs=(like,), function=longest)
        best = best_for(single)
        if best and (best.family, best.name) == ("tile", "gemm"):
            gemm = _plain(
                Operands(single, plan.gpu.target, best.knobs["swap"]).tiled(best.knobs),
                len(matrices) < len(outputs),
            )
    if gemm is None or best is None:
        return None
    spec, tiling, problem = gemm.spec, gemm.tiling, problem.with_batch_axis()
    slots = 1, ceildiv(problem.n, tiling.block_n)
    described = _Described(plan, problem, outputs, slots)
    arguments = {**gemm.emit_factors(plan), **block_scale_arguments(gemm.problem), **described.arguments}
    arguments |= {**epilogue_arguments(gemm.problem), "group_m": gemm.group_m}
    arguments["clusters"] = Resident(gemm.cluster_tiles, tiling.cluster_size)
    if spec.prefetches:
        arguments["prefetch_tiles"] = gemm.prefetch
    spec = replace(spec, store=Store(spec.store.route), schedule=replace(spec.schedule, overlaps=None))
    if not matrices:
        # `out` is never written, and only gives the kernel its sizes.
        unused = replace(described.partials[0].operand, dtype=like.dtype)
        arguments["out"] = Tensor(unused.name, problem.result_shape, (0,) * len(unused.strides), like.dtype)
        spec = replace(spec, store=Store("direct"), epilogue=replace(spec.epilogue, out=loose_spec(unused)))
    # A matrix with the spec of `out` takes its route, which may be TMA.
    specs = tuple(
        replace(x, matrix=loose_spec(operand)) if x.matrix and not suits_tma(operand) else x
        for x, operand in zip(described.specs, problem.outputs, strict=True)
    )
    kernel = Kernel("gemm.kernel", (spec, specs))
    plan.launch("gemm", kernel, arguments, best.microseconds, f"{gemm}, which make the outputs")
    if single.batch:
        return described.partials
    return {
        n: Partials(replace(x, batch_strides=()), shape[1:]) for n, (x, shape) in described.partials.items()
    }


def _can_fuse(problem: Problem, outputs: Sequence[Output], plan: Builder) -> bool:
    """Only under wgmma does a warp hold whole rows, and so reduce them with no shared memory.

    The tiling decides the order of a sum and depends on M, which batch invariance forbids.
    """
    is_plain = not (
        problem.ragged or problem.is_quantized or problem.is_structured or problem.batch_invariant
    )
    return (
        is_plain
        and (plan.gpu.target.tensor_core == "wgmma" or not any(x.reduction for x in outputs))
        and len(problem.batch) <= MOST_BATCH_AXES
        and problem.scalar_type is dtypes.float32
        and all(x.axis != -2 for x in outputs)
        and not any(
            x.dtype.is_complex
            for x, output in zip(problem.outputs, outputs, strict=True)
            if not output.reduction
        )
    )


def _plain(gemm: Gemm, reduces: bool) -> Gemm | None:
    """With its stores made at once, if it sums all of K in one block and stores rows."""
    if gemm.operands.swap or gemm.splits > 1 or gemm.tiling.cluster_k > 1 or gemm.spec.store.transposed:
        return None
    tiling, gemm = gemm.tiling, gemm.with_tiling(defer_store=False)
    is_crowded = tiling.consumer_rows > 64 or tiling.num_consumers > 2 or tiling.occupancy > 1
    if reduces and is_crowded and tiling.block_n > _WIDEST_CROWDED:
        gemm = gemm.with_tiling(block_n=_WIDEST_CROWDED, num_stages=tiling.num_stages + 1)
    try:
        return checked(gemm)
    except Rejected:
        return None
