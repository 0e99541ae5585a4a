"""The algorithms for a list of products, and the tilings that they choose."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from gemmsmith.backends.tile import emulate, simt, slicing_costs, tensor_cores
from gemmsmith.backends.tile.arguments import Side, loose_spec
from gemmsmith.backends.tile.gemm import Gemm, Operands
from gemmsmith.backends.tile.grouped.entries import (
    Common,
    add_launch,
    common_epilogue,
    completed,
    entry_capacity,
    entry_epilogue_arguments,
    input_tensors,
    longest_first,
    split_into_launches,
    tile_arguments,
    unless_empty,
)
from gemmsmith.backends.tile.grouped.members import (
    SIDES,
    SMALL_TILES,
    Group,
    Member,
    MemberArguments,
    tile_count,
)
from gemmsmith.backends.tile.slicing import Slicing
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.memo import Memo
from gemmsmith.core.precision import SCHEMES
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.core.targets import Target
from gemmsmith.ir.signature import PARAMETER_BYTES
from gemmsmith.kernels.gemm.spec import (
    TRANSPOSED_SQUARE,
    GemmSpec,
    Load,
    LoadMixed,
    LoadSlices,
    MainLoop,
    Route,
    Tiling,
)
from gemmsmith.kernels.slices.spec import BLOCK, RUN, SourceSpec
from gemmsmith.kernels.spec import EpilogueSpec, SimtSpec
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder, KernelArguments, Tensor
from gemmsmith.planner.rewrites import scratch_limit
from gemmsmith.planner.steps import Constants, Kernel, Resident
from gemmsmith.runtime.gpu import Gpu

_LARGE_TILES = Tiling(128, 128, 64, 2, 2, store_buffers=1)
_SHALLOW_TILES = replace(SMALL_TILES, block_k=32)
_SIMT_WIDTH = 64
# The rows of a tile of the pass that splits an operand.
_SPLIT_ROWS = 32
# The operands that one such pass takes. Its entries are under 256 bytes.
_SPLIT_CAPACITY = PARAMETER_BYTES // 256
# The host's time for one more launch of a list, which is longer than a small pass's.
_LAUNCH_MICROSECONDS = 8.0
# As N and K, it makes a generation offer its usual tiles: every width divides it, and it is no short sum.
_ANY_SIZE = 768
# The most accumulators of a consumer in ping-pong that leave it the registers for a product's parameters.
_MOST_ACCUMULATORS = 128 * 128
_GROUP_M = 8

_chosen: Memo[object, tuple[Gemm, float]] = Memo()


class Grouped(Algorithm[Group]):
    """Multiplies the operands where they lie: on tensor cores if their types allow, and else by SIMT."""

    family, name = "tile", "grouped"

    def emit(self, plan: Builder, problem: Group, knobs: Knobs) -> None:
        members, gpu = problem.members, plan.gpu
        # An empty sum loads nothing, so its layout has no say.
        multiplying = [member for member in members if member.problem.k]
        if all(x.is_aligned for x in members) and len({x.aligned_layout for x in multiplying}) == 1:
            own, loads_by_threads = [member.dense for member in members], False
        elif members[0].is_16_bit:
            own, loads_by_threads = [member.loaded_by_threads for member in members], True
        else:
            _emit_simt(plan, problem)
            return
        common = Common.of(own)
        gemm, time = (_on_loading_threads if loads_by_threads else _on_own_main_loop)(problem, common, gpu)

        def load(side: Side, usual: Load) -> Load:
            transposing = len({member.factor(side).k_major for member in multiplying}) > 1
            strided = loads_by_threads and (transposing or any(x.factor(side).copy for x in multiplying))
            if strided or transposing:
                return LoadMixed(usual.dtype, usual.k_major, strided, transposing)
            return Load(usual.dtype, usual.k_major)

        a, b = load("a", gemm.spec.a), load("b", gemm.spec.b)
        spec = common.spec(replace(gemm.spec, a=a, b=b), problem.batch_axes)
        strided = [
            side
            for side, each in zip(SIDES, (a, b), strict=True)
            if isinstance(each, LoadMixed) and each.strided
        ]
        note = f"{spec.tiling.block_m}x{spec.tiling.block_n} tiles on tensor cores"
        note += f"; loads {' and '.join(strided)} by single elements" * bool(strided)
        _emit_gemm(plan, problem, spec, lambda member: tile_arguments(member, spec), {}, time, note)


class GroupedEmulated(Algorithm[Group]):
    """Splits every float32 operand into bfloat16 slices, in a launch for each layout, and multiplies those.

    Scaled slices would need a fallback for each product, so a mode that permits them gets a stricter scheme.
    """

    family, name = "tile", "grouped split"
    knobs = {"scheme": Knob(str, tuple(name for name, x in SCHEMES.items() if not x.is_scaled))}  # noqa: RUF012

    def reject(self, problem: Group, gpu: Gpu) -> str | None:
        return next(filter(None, (member.reason_not_to_split for member in problem.members)), None)

    def configs(self, problem: Group, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        return [{"scheme": scheme.name} for scheme in problem.members[0].schemes]

    def emit(self, plan: Builder, problem: Group, knobs: Knobs) -> None:
        scheme, typical, gpu = SCHEMES[knobs["scheme"]], problem.typical, plan.gpu
        k_major = not typical.a.is_by_columns, typical.b.is_by_columns
        slicings = {place: member.slicing(scheme, k_major) for place, member in problem.by_place.items()}
        if reason := next(filter(None, (slicing.reject() for slicing in slicings.values())), None):
            raise Rejected(reason)
        common = Common.of([Gemm(slicing.operands, SMALL_TILES) for slicing in slicings.values()])
        usual_slicing = Slicing(typical, scheme, gpu.target, k_major=k_major, has_ranges=False)
        gemm, time = _on_slices(usual_slicing, common.route, gpu)
        loads = []
        for side, usual in zip(SIDES, (gemm.spec.a, gemm.spec.b), strict=True):
            # Only the guard's native sum reads the operand itself.
            source = SourceSpec(loose_spec(getattr(typical, side)), usual.k_major)
            loads.append(LoadSlices(usual.dtype, usual.k_major, scheme, source))
        spec = common.spec(replace(gemm.spec, a=loads[0], b=loads[1]), batch_axes=1)

        def arguments(member: Member) -> KernelArguments:
            a, b = member.slicing(scheme, k_major).factors.values()
            return {**a.arguments(), **b.arguments(), **entry_epilogue_arguments(member, spec)}

        fold = usual_slicing.guard_arguments
        note = (
            f"{emulate.describe(scheme)} on {spec.tiling.block_m}x{spec.tiling.block_n} tiles on tensor cores"
        )
        plan.arithmetic = scheme.name
        for batch in _within(scratch_limit(problem.bytes_moved), slicings):
            part = Group({place: problem.by_place[place] for place in batch})
            with plan.temporarily():
                for side in SIDES:
                    _emit_slices(plan, part, batch, side)
                _emit_gemm(plan, part, spec, arguments, fold, time * len(batch) / len(slicings), note)


GROUPED = (Grouped(), GroupedEmulated())


def _remembered(gpu: Gpu, key: object, choose: Callable[[], tuple[Gemm, float]]) -> tuple[Gemm, float]:
    """Lists of many sizes have the same typical product, so its tiling and its time are kept."""
    key = key, gpu.name, gpu.target, gpu.multiprocessors
    return _chosen.get(key) or _chosen.keep(key, choose())


def _on_own_main_loop(group: Group, common: Common, gpu: Gpu) -> tuple[Gemm, float]:
    typical, is_crowded = group.typical, _is_crowded(common.epilogue, gpu.target)

    def choose() -> tuple[Gemm, float]:
        wide = Operands(replace(typical, n=_ANY_SIZE, k=_ANY_SIZE), gpu.target)
        operands = Operands(typical, gpu.target)
        gemms = (Gemm(operands, tiling, common_route=common.route) for tiling in _tilings(wide, is_crowded))
        best = tensor_cores.ranked(gemms, gpu)[0]
        return best, tensor_cores.microseconds(best, gpu)

    return _remembered(gpu, (typical, common.route, is_crowded), choose)


def _on_loading_threads(group: Group, common: Common, gpu: Gpu) -> tuple[Gemm, float]:
    """Elements wait in registers, of which mma.sync and an epilogue's inputs each leave fewer.

    Large tiles pay if there are enough of them, and they are not mostly empty.
    """
    problems = [member.problem for member in group.members]
    large, small = (sum(tile_count(x, t.cluster_tile) for x in problems) for t in (_LARGE_TILES, SMALL_TILES))
    has_wgmma, is_bare = gpu.target.tensor_core == "wgmma", not (common.epilogue.c or common.epilogue.inputs)
    tiling = SMALL_TILES if has_wgmma or is_bare else _SHALLOW_TILES
    if has_wgmma and is_bare and gpu.multiprocessors <= large <= small / 3:
        tiling = _LARGE_TILES

    def choose() -> tuple[Gemm, float]:
        gemm = Gemm(Operands(group.typical, replace(gpu.target, tensor_core="mma")), tiling)
        return gemm, tensor_cores.microseconds(gemm, gpu)

    return _remembered(gpu, (group.typical, tiling), choose)


def _on_slices(typical: Slicing, route: Route, gpu: Gpu) -> tuple[Gemm, float]:
    def choose() -> tuple[Gemm, float]:
        tilings = (x for x in emulate.tilings(typical.scheme, gpu.target.tensor_core) if x.cluster_size == 1)
        gemms = emulate.valid(typical, (Gemm(typical.operands, x, common_route=route) for x in tilings))
        timed = [(gemm, slicing_costs.cost(typical, gemm, gpu).product) for gemm in gemms]
        if not timed:
            raise Rejected("no tiling fits")
        return min(timed, key=lambda pair: pair[1])

    return _remembered(gpu, (typical.given, typical.scheme, route), choose)


def _is_crowded(epilogue: EpilogueSpec, target: Target) -> bool:
    """Whether its inputs would make a kernel with the most accumulators spill, as found by compiling."""
    tensors = input_tensors(epilogue).values()
    matrices = [tensor for tensor in tensors if not tensor.repeated]
    is_unaligned = any(tensor.alignment < MAX_ALIGNMENT for tensor in matrices)
    return is_unaligned or len(tensors) > 3 or len(matrices) > (0 if target.tensor_core == "mma" else 1)


def _tilings(wide: Operands, is_crowded: bool) -> Iterator[Tiling]:
    """Stores are never deferred, since the next tile may be another product's."""
    for tiling in tensor_cores.GENERATIONS[wide.main_loop].tilings(Gemm(wide, SMALL_TILES), exhaustive=False):
        is_whole = tiling.block_n % TRANSPOSED_SQUARE == 0
        if is_whole and not tiling.defer_store and _fits(tiling, wide.main_loop, is_crowded):
            yield from dict.fromkeys([tiling, replace(tiling, cluster_m=1, cluster_n=1)])


def _fits(tiling: Tiling, main_loop: MainLoop, is_crowded: bool) -> bool:
    """Whether the accumulators leave enough registers for a product's parameters."""
    accumulators = tiling.consumer_rows * tiling.block_n
    if main_loop == "mma":
        return not is_crowded or accumulators < _MOST_ACCUMULATORS
    if is_crowded:
        return not tiling.ping_pong and tiling.num_consumers < 3 and tiling.block_n <= 128
    return not tiling.ping_pong or accumulators <= _MOST_ACCUMULATORS


def _emit_simt(plan: Builder, group: Group) -> None:
    first = group.members[0].problem
    epilogue = common_epilogue([member.loose_epilogue for member in group.members])
    spec = SimtSpec(loose_spec(first.a), loose_spec(first.b), first.accumulator, epilogue, group.batch_axes)
    spec = replace(spec, capacity=entry_capacity(spec))

    def arguments(member: Member) -> KernelArguments:
        problem = completed(member, spec)
        found: dict[str, Tensor] = {}
        for side, operand in zip(SIDES, (problem.a, problem.b), strict=True):
            found[side] = unless_empty(problem, Tensor.of(operand, problem.shape_of(operand)))
        along_k = {"a_along_k": int(not problem.a.is_by_columns), "b_along_k": int(problem.b.is_by_columns)}
        return {**found, **along_k, **entry_epilogue_arguments(member, spec)}

    # The widest sums leave fewer registers for the elements on their way.
    kernel = Kernel("simt", (spec, _SIMT_WIDTH, 8 if spec.accumulator.itemsize > 8 else 16))
    time = simt.microseconds(group.typical, plan.gpu, _SIMT_WIDTH)
    note = f"{_SIMT_WIDTH}x{_SIMT_WIDTH} tiles on {spec.accumulator} multiply-adds"
    for tiles in split_into_launches(longest_first(group, (_SIMT_WIDTH, _SIMT_WIDTH)), spec.capacity):
        add_launch(
            plan, "simt", kernel, group, tiles, arguments, {}, time * len(tiles) / len(group.members), note
        )


def _emit_gemm(
    plan: Builder,
    group: Group,
    spec: GemmSpec,
    arguments: MemberArguments,
    constants: Constants,
    time: float,
    note: str,
) -> None:
    kernel = Kernel("gemm.kernel", (spec,))
    for tiles in split_into_launches(longest_first(group, spec.tiling.cluster_tile), spec.schedule.capacity):
        count = sum(tiles.values())
        # Blocks that load for themselves have nothing to gain from staying.
        clusters = count if spec.main_loop == "mma" else Resident(count, spec.tiling.cluster_size)
        grid = {**constants, "clusters": clusters, "group_m": _GROUP_M}
        add_launch(
            plan, "gemm", kernel, group, tiles, arguments, grid, time * len(tiles) / len(group.members), note
        )


def _within(limit: int, slicings: Mapping[int, Slicing]) -> list[dict[int, Slicing]]:
    """Runs of products whose slices fit that many bytes together."""
    batches: list[dict[int, Slicing]] = []
    room = 0
    for place, slicing in slicings.items():
        if slicing.scratch_bytes > limit:
            raise Rejected("the slices of one product would take too much memory")
        if slicing.scratch_bytes > room:
            batches.append({})
            room = limit
        batches[-1][place] = slicing
        room -= slicing.scratch_bytes
    return batches


def _emit_slices(plan: Builder, group: Group, slicings: Mapping[int, Slicing], side: Side) -> None:
    """Products whose operands on that side lie alike share a launch."""
    by_source: dict[SourceSpec, dict[int, int]] = {}
    for place, slicing in slicings.items():
        factor = slicing.factors[side]
        plan.scratch(f"{factor.given.name}[{place}]", factor.size)
        *batch, rows, columns = factor.shape
        count = math.prod(batch) * ceildiv(rows, _SPLIT_ROWS) * ceildiv(columns, BLOCK)
        by_source.setdefault(factor.source_spec, {})[place] = count
    first = next(iter(slicings.values()))
    scheme, k_major = first.scheme, (first.factors["a"].k_major, first.factors["b"].k_major)

    def arguments(member: Member) -> KernelArguments:
        factor = member.slicing(scheme, k_major).factors[side]
        return {**factor.source_arguments("source"), "slices": factor.slices(RUN)}

    for source, places in by_source.items():
        kernel = Kernel("slices.split", (scheme, source, 1, False, _SPLIT_CAPACITY))
        for tiles in split_into_launches(places, _SPLIT_CAPACITY):
            time = slicing_costs.slicing_microseconds(
                sum(slicings[x].factors[side].size for x in tiles), scheme, plan.gpu
            )
            add_launch(
                plan,
                f"split {side}",
                kernel,
                group,
                tiles,
                arguments,
                {},
                max(time, _LAUNCH_MICROSECONDS),
                copies=[f"splits each {side} into slices"],
            )
