"""The GPU's steps for an epilogue with several outputs. See `backends/outputs.py`.

`from_sums` and `fold` are passes. `fused`, `paired`, `fused_ragged` and `for_softmax` have the tensor-core
GEMM make the outputs: each asks the ordinary ranking for the product that is most like its own, may exchange
that tiling for one that hides the epilogue, and declines if another algorithm ranks first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.backends import gathered
from gemmsmith.backends.outputs import Chooser, Fold, Partials, partials
from gemmsmith.backends.tile import copy, ragged
from gemmsmith.backends.tile.arguments import (
    epilogue_arguments,
    epilogue_spec,
    loose_spec,
    tensor_spec,
)
from gemmsmith.backends.tile.gemm import MOST_BATCH_AXES, Gemm, Operands
from gemmsmith.backends.tile.scales import needs_normalising
from gemmsmith.backends.tile.stage import suits_tma
from gemmsmith.backends.tile.tensor_cores import checked, ragged_group_m
from gemmsmith.core import dtypes
from gemmsmith.core.formula import SUM, Output
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import CHUNK_BYTES, GemmSpec, LoadBeside, LoadJoined, Route, Store, Tiling
from gemmsmith.kernels.spec import OUTPUTS_TILE, OutputSpec
from gemmsmith.planner.algorithm import Candidate, Rejected
from gemmsmith.planner.builder import Builder, KernelArguments, Tensor, staged
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu

# The threads that share a line's slots, where there are many lines and where there is one.
_LANES, _ALL_LANES = 8, 256
# With wider tiles, a consumer of many rows or few registers has none left for a reduction.
_WIDEST_CROWDED = 128
# One launch for two products is taken unless another algorithm is faster than ours by more than this.
_WORTH_OF_A_PAIR = 1.1
_DEFERRING = Tiling(128, 256, 64, 4, 2, cluster_m=2, defer_store=True)
_PING_PONG = Tiling(128, 128, 64, 8, 2, ping_pong=True, cluster_m=2)
_PROMOTED = Tiling(128, 192, 128, 8, 2, cluster_m=2)
_WIDE_PING_PONG = Tiling(128, 192, 64, 8, 2, ping_pong=True, cluster_m=2)
# The tilings that hide an epilogue behind MMAs, each with its time for a column.
_HIDING = {_WIDE_PING_PONG: 1.0, _DEFERRING: 1.01, _PING_PONG: 1.05}
_NEARLY_A_WAVE, _LAST_READING = 0.7, 0.5
_SMALL = Tiling(64, 128, 64, 8, 1)
# Where a bare ragged product would take two consumers, these hide a long epilogue behind the next tile.
_RAGGED_DEFERRING, _RAGGED_PING_PONG = (replace(x, cluster_m=1) for x in (_DEFERRING, _PING_PONG))
# The time of a column in tiles of each width. Beside the widest, an epilogue with inputs lacks registers.
_COLUMN_TIMES = {192: 1.0, 256: 1.15}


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


class Choice(NamedTuple):
    gemm: Gemm
    microseconds: float


def fused(
    plan: Builder, problem: Problem, outputs: Sequence[Output], chooser: Chooser
) -> dict[int, Partials] | None:
    """Has the tensor-core GEMM make the outputs, if it can and is the fastest."""
    if not can_fuse(problem, outputs, plan):
        return None
    single, reduces = _with_one_output(problem, outputs), any(x.reduction for x in outputs)
    defers = chooser.may_round and _can_defer(problem, outputs, plan.gpu.target)
    # A deferred epilogue costs next to nothing, so the choice is that of a bare product.
    best = _ours(chooser.ranked(single.summed_into(single.out) if defers else single), defers)
    if best is None or (reduces and best.knobs["swap"]):
        return None
    gemm = Operands(single, plan.gpu.target, best.knobs["swap"]).tiled(best.knobs)
    if not _sums_all_of_k(gemm):
        return None
    if defers and not chooser.is_pinned and (gemm.matrices or not _hides_epilogue(gemm, plan.gpu)):
        gemm = _hiding(Operands(single, plan.gpu.target), plan.gpu) or gemm
    tiling = gemm.tiling
    gemm = _deferring(gemm, defers)
    is_crowded = tiling.consumer_rows > 64 or tiling.num_consumers > 2 or tiling.occupancy > 1
    if reduces and is_crowded and tiling.block_n > _WIDEST_CROWDED:
        gemm = gemm.with_tiling(block_n=_WIDEST_CROWDED, num_stages=tiling.num_stages + 1)
    with suppress(Rejected):
        return _emit_fused(plan, Choice(checked(gemm), best.microseconds), problem, outputs)
    return None


def paired(
    plan: Builder, problem: Problem, second: Problem, outputs: Sequence[Output], chooser: Chooser
) -> bool:
    """Has one launch make both products, if it can. The second's sums are `problem`'s last input."""
    sides = [side for side in "ab" if getattr(problem, side).name != getattr(second, side).name]
    is_twin = (problem.batch, problem.m, problem.n, problem.k) == (second.batch, second.m, second.n, second.k)
    is_twin = is_twin and all(
        x == replace(y, name=x.name) for x, y in zip(problem.inputs[:2], second.inputs[:2], strict=True)
    )
    if not (is_twin and can_fuse(problem, outputs, plan) and _is_bare(problem)):
        return False
    if len(problem.inputs) > 3 or any(x.reduction for x in outputs):
        return False
    with suppress(Rejected):
        if len(sides) == 2:
            return list(outputs) == [Output(SUM)] and _joined(plan, problem, second, chooser)
        problem = replace(problem, inputs=(*problem.inputs[:2], _twin_sums(problem)))
        return _beside(plan, problem, getattr(second, sides[0]), outputs, chooser)
    return False


def _twin_sums(problem: Problem) -> Operand:
    """Stands among the epilogue's inputs for a second product's sums, which never leave the registers."""
    return Operand(problem.scalar_type, (0,) * len(problem.batch), 0, 0, role="argument", is_number=True)


def _twin_unit(operands: Operands) -> int:
    """What the width of a tile is a multiple of, where B and its twin each load half of it."""
    return 32 if operands.b.k_major else 128


def _beside(
    plan: Builder, problem: Problem, twin: Operand, outputs: Sequence[Output], chooser: Chooser
) -> bool:
    """Two products that share a factor, side by side in each tile. The one with a twin is the kernel's B."""
    swap, single = twin.role == "a", _with_one_output(problem, outputs)
    operands = Operands(single, plan.gpu.target, swap)
    doubled = _doubled(single, "m" if swap else "n")
    best = _ours(chooser.ranked(doubled), True)
    if best is None or operands.b.copy is not None or operands.main_loop != "wgmma":
        return False
    gemm, unit = operands.tiled(best.knobs), _twin_unit(operands)
    if not _sums_all_of_k(gemm):
        return False
    is_valid = best.knobs["swap"] == swap and gemm.tiling.block_n % unit == 0
    if not (is_valid and (chooser.is_pinned or _hides_epilogue(gemm, plan.gpu, sides=2))):
        tilings = [x for x in _HIDING if x.block_n % unit == 0]
        # A product with few rows is better off in the orientation that it chose.
        other = _hiding(operands, plan.gpu, tilings, sides=2) if gemm.tiling.block_m > 64 else None
        # Apart, products with an epilogue between them also pass one's sums through memory.
        slack = _WORTH_OF_A_PAIR ** (1 + any(x.function.steps for x in outputs))
        own = Operands(doubled, plan.gpu.target, best.knobs["swap"]).tiled(best.knobs)
        if other and _area(other, plan.gpu, sides=2) > slack * _area(own, plan.gpu):
            other = None
        if not (other or is_valid):
            return False
        gemm = other or gemm
    defers = chooser.may_round and _can_defer(problem, outputs, plan.gpu.target)
    gemm = checked(_deferring(gemm, defers, sides=2))
    _emit_fused(plan, Choice(gemm, best.microseconds), problem, outputs, twin)
    return True


def _joined(plan: Builder, problem: Problem, second: Problem, chooser: Chooser) -> bool:
    """The sum of two products, as one whose K runs through both."""
    single = problem.summed_into(problem.out)
    best = _ours(chooser.ranked(_doubled(single, "k")), True)
    if best is None or best.knobs["parts"] > 1 or plan.gpu.target.tensor_core == "mma":
        return False
    operands = Operands(single, plan.gpu.target, best.knobs["swap"])
    if operands.a.copy is not None or operands.b.copy is not None:
        return False
    gemm = checked(operands.tiled(best.knobs))
    spec, arguments = gemm.spec, main_arguments(plan, gemm)
    for side, twin in zip("ab", second.inputs[:2][:: -1 if operands.swap else 1], strict=True):
        arguments[f"{side}_second"] = arguments[side]._replace(name=twin.name)
    a, b = (LoadJoined(x.dtype, x.k_major) for x in (spec.a, spec.b))
    kernel = Kernel("gemm.kernel", (replace(spec, a=a, b=b),))
    plan.launch("gemm", kernel, arguments, best.microseconds, f"{gemm}, through the K of both products")
    return True


def fused_ragged(
    whole: Builder, problem: Problem, outputs: Sequence[Output], chooser: Chooser, twin: Operand | None = None
) -> bool:
    """Has the GEMM of a ragged M make the outputs, if it can. The pass before clears the rows in no group.

    A `twin` of `b` lies to its right, and gives the last input.
    """
    if whole.gpu.target.tensor_core != "wgmma" or not _can_fuse_ragged(whole, problem, outputs):
        return False
    like = staged("out", problem.out.dtype, (1, problem.m, columns := problem.n * (1 + bool(twin))))
    bare = replace(problem, n=columns).summed_into(like.operand)
    best = next(iter(chooser.ranked(bare)), None)
    if best is None or best.name not in ("gather", "ragged") or best.knobs["swap"] or best.knobs["parts"] > 1:
        return False
    plan = Builder(whole.gpu)
    problem = replace(problem if best.name == "gather" else gathered.copied(plan, problem), precision="full")
    if twin:
        problem = replace(problem, inputs=(*problem.inputs[:-1], _twin_sums(problem), problem.ends))

    def may_defer(gemm: Gemm) -> bool:
        return chooser.may_round and _can_defer_ragged(gemm, outputs, problem)

    operands = Operands(_with_one_output(problem, outputs), plan.gpu.target)
    gemm = operands.tiled(best.knobs)
    if gemm.tiling.num_consumers > 1 and not chooser.is_pinned and (twin or operands.matrices):
        width = min(_COLUMN_TIMES, key=lambda width: round_up(bare.n, width) * _COLUMN_TIMES[width])
        gemm = Gemm(operands, _RAGGED_DEFERRING if twin else replace(_RAGGED_DEFERRING, block_n=width))
        if not (twin or may_defer(gemm)):
            gemm = Gemm(operands, _RAGGED_PING_PONG)
        gemm = replace(gemm, group_m=ragged_group_m(Operands(bare, plan.gpu.target), gemm.tiling, plan.gpu))
    if gemm.tiling.cluster_k > 1 or (
        twin and (gemm.tiling.block_n % _twin_unit(operands) or operands.b.copy)
    ):
        return False
    try:
        gemm = checked(_deferring(gemm, may_defer(gemm), 1 + bool(twin)))
    except Rejected:
        return False
    _emit_ragged(plan, Choice(gemm, best.microseconds), problem, outputs, twin)
    whole.include(plan.finish(), {}, "")
    return True


def _emit_ragged(
    plan: Builder, choice: Choice, problem: Problem, outputs: Sequence[Output], twin: Operand | None
) -> None:
    first, height = len(plan.steps), choice.gemm.ragged_height
    tables = ragged.reserve_tables(plan, problem, height)
    partials = _emit_fused(plan, choice, problem, outputs, twin, tables)
    # The partial sums exist only now, but their rows too are cleared ahead of the product.
    product, plan.steps[first:] = plan.steps[first:], []
    cleared = [(x, problem.n) for number, x in enumerate(problem.outputs) if number not in partials]
    cleared += [(x.transposed(), shape[-2]) for x, shape in partials.values()]
    ragged.fill_tables(plan, problem, height, tables, cleared)
    plan.steps += product
    for number, (source, shape) in partials.items():
        source, target = (
            replace(x, batch_strides=()) for x in (source, problem.outputs[number].transposed())
        )
        fold(plan, Fold("sum", Partials(source, shape[1:]), target, is_final=True))


def _can_fuse_ragged(plan: Builder, problem: Problem, outputs: Sequence[Output]) -> bool:
    """Rows in no group have their partial results cleared, which is right only for a sum."""
    are_sums = all(x.reduction is None or (x.reduction, x.axis) == ("sum", -1) for x in outputs)
    are_rows = not outputs[0].reduction and all(x.column_stride in (0, 1) for x in problem.outputs)
    return are_sums and are_rows and can_fuse(replace(problem, ragged=None), outputs, plan)


def _can_defer_ragged(gemm: Gemm, outputs: Sequence[Output], problem: Problem) -> bool:
    """A sum is deferred only by the writer that prefetches."""
    matrices = {x: output for x, output in zip(problem.outputs, outputs, strict=True) if not output.reduction}
    inputs = tuple(x for x in problem.inputs if x.role != "ends")
    own = replace(problem, inputs=inputs, outputs=tuple(matrices))
    has_room = len(matrices) == len(outputs) or bool(_prefetches(gemm, len(matrices)))
    return has_room and _can_defer(own, list(matrices.values()), gemm.operands.target)


def for_softmax(
    problem: Problem, columns: int, is_crowded: bool, gpu: Gpu, chooser: Chooser
) -> Choice | None:
    """The GEMM that makes a softmax's terms, if one can. `problem.out` has room for so many columns."""
    best = _ours(chooser.ranked(replace(problem, n=columns).summed_into(problem.out)), True)
    if best is None:
        return None
    gemm = Operands(problem, gpu.target).tiled(best.knobs)
    if not chooser.is_pinned:
        # A bias or a cap takes registers.
        tilings = (_PING_PONG,) if is_crowded or problem.epilogue_inputs else (_WIDE_PING_PONG, _PING_PONG)
        tilings = (_PROMOTED,) if gemm.operands.is_promoted else tilings
        gemm = _hiding(gemm.operands, gpu, tilings) or Gemm(gemm.operands, _SMALL)
    # The limits are those of the padded matrix.
    with suppress(Rejected):
        tiling = checked(replace(gemm, operands=Operands(replace(problem, n=columns), gpu.target))).tiling
        return Choice(replace(gemm, tiling=tiling), best.microseconds) if _sums_all_of_k(gemm) else None
    return None


def _emit_fused(
    plan: Builder,
    choice: Choice,
    problem: Problem,
    outputs: Sequence[Output],
    twin: Operand | None = None,
    tables: KernelArguments | None = None,
) -> dict[int, Partials]:
    """Launches a GEMM that makes the outputs of `problem`. Its `twin` of B takes half of each tile."""
    gemm, tiling = choice.gemm, choice.gemm.tiling
    narrow = _one_side(gemm, 1 + bool(twin))
    own = (problem.transposed() if gemm.operands.swap else problem).with_batch_axis()
    described = _Described(plan, own, outputs, (1, ceildiv(own.n, narrow.tiling.block_n)))
    spec, arguments = narrow.spec, {**main_arguments(plan, narrow), **described.arguments, **(tables or {})}
    store = replace(
        spec.store,
        prefetched=_prefetches(narrow, sum(x.matrix == spec.epilogue.out for x in described.specs)),
    )
    spec = replace(spec, tiling=tiling, store=store, schedule=replace(spec.schedule, overlaps=None))
    spec, arguments = without_alpha(spec, arguments, problem)
    if twin:
        spec = replace(spec, b=LoadBeside(spec.b.dtype, spec.b.k_major))
        arguments["b_second"] = arguments["b"]._replace(name=twin.name)
        arguments[f"input{len(spec.epilogue.inputs) - 1}"] = 0
    if len(described.partials) == len(outputs):
        unused = described.partials[0].operand
        arguments["out"] = Tensor(
            unused.name, own.result_shape, (0,) * len(unused.strides), gemm.problem.out.dtype
        )
        spec = without_out(spec, "direct")
    # A matrix with the spec of `out` takes its route, which may be TMA.
    specs = tuple(
        replace(x, matrix=loose_spec(operand)) if x.matrix and not suits_tma(operand) else x
        for x, operand in zip(described.specs, own.outputs, strict=True)
    )
    if store.transposed:
        staged_ones = [f"output{n}" for n, x in enumerate(specs) if x.matrix == spec.epilogue.out]
        arguments |= {f"{name}_transposed": arguments[name].transposed() for name in staged_ones}
    note = f"{gemm}{', two products side by side' * bool(twin)}, which make the outputs"
    plan.launch("gemm", Kernel("gemm.kernel", (spec, specs)), arguments, choice.microseconds, note)
    if problem.batch:
        return described.partials
    return {
        n: Partials(replace(x, batch_strides=()), shape[1:]) for n, (x, shape) in described.partials.items()
    }


def main_arguments(plan: Builder, gemm: Gemm) -> dict[str, Any]:
    """Adds the steps that stage the factors, and gives the arguments of the GEMM with one output."""
    return {**gemm.emit_factors(plan), **gemm.arguments()}


def without_alpha(
    spec: GemmSpec, arguments: dict[str, Any], problem: Problem
) -> tuple[GemmSpec, dict[str, Any]]:
    """A product by one is worth leaving out of a heavy epilogue."""
    if problem.alpha != "one":
        return spec, arguments
    others = {name: x for name, x in arguments.items() if name != "alpha"}
    return replace(spec, epilogue=replace(spec.epilogue, alpha=None)), others


def without_out(spec: GemmSpec, route: Route) -> GemmSpec:
    """For a kernel that never writes `out`, which then only gives it its sizes."""
    out = replace(spec.epilogue.out, unit_axis=None, alignment=spec.epilogue.out.dtype.itemsize)
    epilogue, schedule = replace(spec.epilogue, out=out), replace(spec.schedule, overlaps=None)
    tiling = replace(spec.tiling, defer_store=spec.tiling.defer_store and route == "tma")
    return replace(spec, tiling=tiling, store=Store(route), epilogue=epilogue, schedule=schedule)


def _with_one_output(problem: Problem, outputs: Sequence[Output]) -> Problem:
    """The ordinary product that is most like it."""
    matrices = [x for x, output in zip(problem.outputs, outputs, strict=True) if not output.reduction]
    like = matrices[0] if matrices else staged("out", dtypes.bfloat16, problem.result_shape).operand
    longest = max((x.function for x in outputs), key=lambda function: len(function.steps))
    return replace(problem, outputs=(like,), function=longest)


def _doubled(problem: Problem, axis: str) -> Problem:
    """The bare product that is twice as long along that axis. It is only estimated, and never run."""

    def widened(operand: Operand) -> Operand:
        *batch, down, across = (step if step == 1 else 2 * step for step in operand.strides)
        return replace(operand, batch_strides=tuple(batch), row_stride=down, column_stride=across)

    return problem.summed_into(problem.out).map_operands(widened, **{axis: 2 * getattr(problem, axis)})


def _ours(ranked: Sequence[Candidate], is_favoured: bool) -> Candidate | None:
    """The tensor-core GEMM, if it is the best, or with `is_favoured` nearly so."""
    found = next((x for x in ranked if (x.family, x.name) == ("tile", "gemm")), None)
    is_near = (
        found
        and is_favoured
        and ranked[0].microseconds * _WORTH_OF_A_PAIR >= found.microseconds >= ranked[0].microseconds
    )
    return found if found and (found is ranked[0] or is_near) else None


def _one_side(gemm: Gemm, sides: int) -> Gemm:
    """The GEMM of one of so many products that share its tiles side by side."""
    return gemm if sides == 1 else gemm.with_tiling(block_n=gemm.tiling.block_n // sides)


def _deferring(gemm: Gemm, may: bool, sides: int = 1) -> Gemm:
    """Keeps a GEMM's deferred stores only if it `may`, and its chunks are whole and go by TMA."""
    narrow = _one_side(gemm, sides)
    store = narrow.spec.store
    is_even = store.route == "tma" and len({width for _, width in store.chunks(narrow.spec)}) == 1
    return gemm.with_tiling(
        defer_store=may and is_even and gemm.tiling.defer_store and not gemm.tiling.ping_pong
    )


def _sums_all_of_k(gemm: Gemm) -> bool:
    return gemm.splits == gemm.tiling.cluster_k == 1


def _waves(gemm: Gemm, gpu: Gpu, sides: int = 1) -> float:
    """The tiles for each SM, with so many products side by side."""
    return _one_side(gemm, sides).cluster_tiles * gemm.tiling.cluster_size / gpu.multiprocessors


def _area(gemm: Gemm, gpu: Gpu, sides: int = 1) -> int:
    """The sums that the busiest SM makes."""
    return math.ceil(_waves(gemm, gpu, sides)) * gemm.tiling.block_m * gemm.tiling.block_n


def _hides_epilogue(gemm: Gemm, gpu: Gpu, sides: int = 1) -> bool:
    """Whether MMAs run during it, as far as a block has another tile."""
    is_deferred = _deferring(gemm, True, sides).tiling.defer_store
    return gemm.tiling.ping_pong or is_deferred or _waves(gemm, gpu, sides) <= 1


def _hiding(operands: Operands, gpu: Gpu, tilings: Iterable[Tiling] = _HIDING, sides: int = 1) -> Gemm | None:
    """The fastest of those tilings that about fill the GPU."""
    found = []
    for tiling in tilings:
        # A pair of blocks shares its loads of B, unless too many of the pairs would be half empty.
        rows = ceildiv(operands.problem.m, tiling.block_m)
        size, depth = 2 if rows % 2 == 0 or rows > 10 else 1, CHUNK_BYTES // operands.mma_type.itemsize
        gemm = Gemm(operands, replace(tiling, cluster_m=size, block_k=depth), group_m=16 // size)
        if _waves(gemm, gpu, sides) > _NEARLY_A_WAVE:
            # Only a ping-pong consumer has its first inputs by the end of its last tile.
            waits = _LAST_READING * bool(operands.matrices and not tiling.ping_pong)
            area = _area(gemm, gpu, sides) + waits * tiling.block_m * tiling.block_n
            found.append((area * _HIDING.get(tiling, 1), gemm))
    return min(found, key=lambda each: each[0])[1] if found else None


def _is_bare(problem: Problem) -> bool:
    """Whether 16-bit operands' sums go straight to the formulas."""
    is_narrow = problem.a.dtype is problem.b.dtype and problem.a.dtype.itemsize == 2
    has_terms = problem.alpha != "one" or any(x.role != "argument" for x in problem.inputs[2:])
    return is_narrow and not has_terms and problem.precision == "full"


def _can_defer(problem: Problem, outputs: Sequence[Output], target: Target) -> bool:
    """Whether all of the epilogue can wait for the next tile. At most one result then waits in registers."""
    first, layouts = problem.outputs[0], {tensor_spec(x) for x in problem.outputs}
    is_uniform = len(layouts) == 1 and first.dtype is problem.a.dtype and all(map(suits_tma, problem.outputs))
    is_few = len(outputs) <= 3 and not any(x.reduction for x in outputs)
    return target.tensor_core == "wgmma" and _is_bare(problem) and is_uniform and is_few


def _prefetches(gemm: Gemm, results: int) -> tuple[str, ...]:
    """The epilogue's matrices that can come through the buffers of so many results."""
    tiling, store = gemm.tiling, gemm.spec.store
    chunks, rest = divmod(tiling.block_n, CHUNK_BYTES // 2)
    buffers = min(chunks, tiling.store_buffers)
    if store.route != "tma" or store.transposed or rest or gemm.epilogue.out.dtype.itemsize != 2:
        return ()
    has_room = tiling.ping_pong or (tiling.defer_store and results <= buffers + 1)
    return gemm.prefetchable[:buffers] if results and has_room else ()


def can_fuse(problem: Problem, outputs: Sequence[Output], plan: Builder) -> bool:
    """Whether the GEMM can make such outputs.

    Only under wgmma does a warp hold whole rows, and so reduce them with no shared memory. The tiling
    decides the order of a sum and depends on M, which batch invariance forbids.
    """
    is_plain = not (
        problem.ragged or problem.is_quantized or problem.is_structured or problem.batch_invariant
    )
    return (
        is_plain
        and not needs_normalising(problem)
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
