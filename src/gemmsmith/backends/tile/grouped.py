"""One launch for a list of products, each with its own sizes, strides and scalars.

The kernel is the dense one with a value of every parameter for each product, so its spec may promise only
what holds for all of them. Its tiling is the one that suits a batch of the list's typical product.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from gemmsmith.backends.tile import emulate, simt, tensor_cores
from gemmsmith.backends.tile.arguments import epilogue_arguments, epilogue_spec, loose_spec
from gemmsmith.backends.tile.emulate import Slicing
from gemmsmith.backends.tile.gemm import Gemm, Operands
from gemmsmith.backends.tile.stage import Factor, Side
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.memo import Memo
from gemmsmith.core.precision import SCHEMES, Scheme, permits
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.targets import Target
from gemmsmith.ir.signature import PARAMETER_BYTES, TENSOR_MAP_BYTES
from gemmsmith.kernels.gemm.spec import (
    TRANSPOSED_SQUARE,
    GemmSpec,
    Load,
    LoadMixed,
    LoadSlices,
    MainLoop,
    Route,
    Schedule,
    Store,
    Tiling,
    chunks,
)
from gemmsmith.kernels.slices.spec import BLOCK, RUN, SourceSpec
from gemmsmith.kernels.spec import EpilogueSpec, SimtSpec, TensorSpec
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import (
    CACHE_LINE,
    Builder,
    KernelArguments,
    Tensor,
    distinct_shape,
    late_arguments,
    staged,
)
from gemmsmith.planner.rewrites import scratch_limit
from gemmsmith.planner.steps import Constants, EntryArguments, GroupedLaunch, Kernel, Ref, Resident
from gemmsmith.runtime.gpu import Gpu

_SMALL_TILES = Tiling(64, 64, 64, 2, 1, store_buffers=1)
_LARGE_TILES = Tiling(128, 128, 64, 2, 2, store_buffers=1)
_SHALLOW_TILES = replace(_SMALL_TILES, block_k=32)
_SIMT_WIDTH = 64
# The rows of a tile of the pass that splits an operand.
_SPLIT_ROWS = 32
# The operands that one such pass takes. Its entries are under 256 bytes.
_SPLIT_CAPACITY = PARAMETER_BYTES // 256
# The host's time for one more launch of a list, which is longer than a small pass's.
_LAUNCH_MICROSECONDS = 8.0
# So that sizes, and the tiles of a whole launch, can be counted in 32 bits.
_LONGEST, _MOST_TILES = 1 << 30, 1 << 20
# As N and K, it makes a generation offer its usual tiles: every width divides it, and it is no short sum.
_ANY_SIZE = 768
# The most accumulators of a consumer in ping-pong that leave it the registers for a product's parameters.
_MOST_ACCUMULATORS = 128 * 128
_GROUP_M = 8
_ROUTES_FROM_WEAKEST: tuple[Route, ...] = ("direct", "staged", "tma")
# An entry's sizes, and the numbers that place its tiles.
_FIXED_BYTES = 48
_SIDES: tuple[Side, ...] = ("a", "b")
# What an entry takes for a tensor or a scalar that it never reads.
_NOTHING = "nothing"

_chosen: Memo[object, tuple[Gemm, float]] = Memo()


def reject_member(problem: Problem, target: Target) -> str | None:
    """Why a product cannot join others."""
    if len(problem.batch) > 1 or problem.is_structured or problem.block_scales:
        return "it has a structure, block scales, or batch axes that do not merge"
    if max(problem.m, problem.n, problem.k) > _LONGEST or _tile_count(problem, (64, 64)) > _MOST_TILES:
        return "it is too large"
    if problem.batch_invariant and not _sums_alike(problem, target):
        return "batch_invariant fixes an order of summation that a shared launch does not have"
    return None


def _sums_alike(problem: Problem, target: Target) -> bool:
    """Whether any launch that it may join gives it the bits of an ordinary batch-invariant call."""
    if problem.k == 0 or problem.accumulator.is_integer:
        return True
    if not tensor_cores.is_native(problem):
        return simt.invariant_splits(problem) == 1
    # Beside unaligned products, float8 leaves the tensor cores, and 16-bit types go to mma.sync. That rounds
    # as wgmma does, which is not known of tcgen05.
    return problem.a.dtype.itemsize == 2 and target.tensor_core != "tcgen05"


def _tile_count(problem: Problem, tile: tuple[int, int]) -> int:
    return problem.batch_count * ceildiv(problem.m, tile[0]) * ceildiv(problem.n, tile[1])


class _Entry(NamedTuple):
    arguments: EntryArguments
    # By the names that the product alone would use.
    refs: tuple[Ref | int, ...]


class Member:
    """One product of a list. It remembers what it works out, since it is often part of many lists."""

    def __init__(self, given: Problem, target: Target) -> None:
        self._target, self.flops, self.bytes_moved = target, given.flops, given.bytes_moved
        # With the bias last, the epilogue's other inputs have the same places in products that lack one.
        given = replace(given, inputs=tuple(sorted(given.inputs, key=lambda each: each.role == "bias")))
        # The sums of all its tiles, end to end.
        self.tile_depth = _tile_count(given, _SMALL_TILES.cluster_tile) * given.k
        self.is_16_bit = tensor_cores.is_native(given) and given.a.dtype.itemsize == 2
        # The kernel then computes the transpose, so that it writes the results by rows.
        self.problem = given.transposed() if self.is_16_bit and given.out.is_by_columns else given
        self._entries: Memo[object, _Entry] = Memo(8)
        self._slicings: Memo[object, Slicing] = Memo(8)

    def _alone(self, target: Target) -> Gemm:
        """An empty sum fits any kernel for its types, as one whole K tile would."""
        return Gemm(
            Operands(replace(self.problem, k=self.problem.k or _SMALL_TILES.block_k), target), _SMALL_TILES
        )

    @cached_property
    def dense(self) -> Gemm:
        """How it would run by itself on the generation's own main loop."""
        return self._alone(self._target)

    @cached_property
    def loaded_by_threads(self) -> Gemm:
        """How it would run on the main loop of mma.sync, which needs no TMA."""
        return self._alone(replace(self._target, tensor_core="mma"))

    def slicing(self, scheme: Scheme, k_major: tuple[bool, bool]) -> Slicing:
        key = scheme, k_major
        return self._slicings.get(key) or self._slicings.keep(
            key, Slicing(self.problem, scheme, self._target, k_major=k_major)
        )

    def factor(self, side: Side) -> Factor:
        return self.dense.operands.a if side == "a" else self.dense.operands.b

    @cached_property
    def reason_not_to_split(self) -> str | None:
        return emulate.reject_problem(self.problem) or (
            "it takes real products" if self.problem.product.is_complex else None
        )

    @cached_property
    def is_aligned(self) -> bool:
        """Whether the generation's own main loop can take it as it lies."""
        if not tensor_cores.is_native(self.problem):
            return False
        if self.problem.k == 0:
            return self.factor("a").dtype is self.problem.a.dtype
        return not (self.factor("a").copy or self.factor("b").copy)

    @property
    def aligned_layout(self) -> Hashable:
        """Aligned products that agree in this keep their speed in one launch."""
        return (
            ()
            if self._target.tensor_core == "wgmma"
            else (self.factor("a").k_major, self.factor("b").k_major)
        )

    @cached_property
    def loose_epilogue(self) -> EpilogueSpec:
        return epilogue_spec(self.problem, loose=True)

    @cached_property
    def kind(self) -> str:
        """Products share a launch only if they agree in this, and in the `addends` that they have."""
        problem, epilogue = self.problem, self.loose_epilogue
        # Adding a stand-in would turn -0 into +0, so batch invariance allows none.
        if not problem.batch_invariant:
            inputs = tuple(each for each in epilogue.inputs if each.role != "bias")
            # A missing `c` is given a `beta` of zero from the host.
            beta = epilogue.beta if problem.beta == "device" else None
            epilogue = replace(epilogue, c=None, beta=beta, inputs=inputs)
        return repr((loose_spec(problem.a), loose_spec(problem.b), problem.accumulator, epilogue))

    @cached_property
    def addends(self) -> dict[str, object]:
        """The types of its `c` and its bias. Zeros stand in for either where only other products have it."""
        bias = next((each for each in self.loose_epilogue.inputs if each.role == "bias"), None)
        return {name: spec for name, spec in (("c", self.loose_epilogue.c), ("bias", bias)) if spec}

    def entry(self, key: str, arguments: Any) -> _Entry:
        """Its entry for the kernel with that key. Only the first time does it call `arguments` on itself."""
        if (known := self._entries.get(key)) is not None:
            return known
        given = dict(arguments(self))
        # Every entry has the same late parameters, so even a known scalar comes with each run.
        scalars = {
            x: given[x] for x in given if x.startswith(("alpha", "beta")) and isinstance(given[x], int)
        }
        late, refs, constants = late_arguments(given | dict.fromkeys(scalars, Ref("")), self.problem.device)
        values = (
            scalars.get(name, 0 if ref.name == _NOTHING else ref)
            for name, ref in zip(late, refs, strict=True)
        )
        return self._entries.keep(key, _Entry(EntryArguments(late, constants), tuple(values)))


class Group:
    """The problem of a grouped launch: products of one kind, by their places in the caller's list.

    Its buffers are those of each product, with the place after the name, as in "a[3]".
    """

    def __init__(self, members: Mapping[int, Member]) -> None:
        self.by_place, self.members = members, list(members.values())
        self.batch_axes = max(len(member.problem.batch) for member in self.members)

    @property
    def bytes_moved(self) -> int:
        return sum(member.bytes_moved for member in self.members)

    @cached_property
    def typical(self) -> Problem:
        """A bare batch of as much work as the list, with the sizes and layouts of most of that work."""
        members = [member for member in self.members if member.flops] or self.members
        weights = [member.flops or 1 for member in members]
        work, first = sum(weights), members[0].problem

        def total(values: Iterable[int]) -> int:
            return sum(value * weight for value, weight in zip(values, weights, strict=True))

        m, n, k = (_rounded(total(getattr(x.problem, size) for x in members) // work) for size in "mnk")
        count = _rounded(ceildiv(work, 2 * m * n * k))
        a_k_major, b_k_major = (2 * total(x.factor(side).k_major for x in members) >= work for side in _SIDES)
        a, b, out = (
            staged(
                like.role, like.dtype, (count, *shape), by_columns=by_columns, row_bytes=CACHE_LINE
            ).operand
            for like, shape, by_columns in (
                (first.a, (m, k), not a_k_major),
                (first.b, (k, n), b_k_major),
                (first.out, (m, n), False),
            )
        )
        bare = Problem.bare(
            first.device, (count, m, n, k), a, b, out, first.product, first.accumulator, first.scalar_type
        )
        return replace(bare, function=first.function, precision=first.precision)

    def __str__(self) -> str:
        return f"a list of {len(self.members)} products"


def _rounded(size: int) -> int:
    """Up to three significant bits, so that similar lists share one choice."""
    return round_up(max(size, 1), 1 << max(size.bit_length() - 3, 0))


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
        common = _Common.of(own)
        gemm, time = (_on_loading_threads if loads_by_threads else _on_own_main_loop)(problem, common, gpu)

        def load(side: Side, usual: Load) -> Load:
            transposing = len({member.factor(side).k_major for member in multiplying}) > 1
            strided = loads_by_threads and (transposing or any(x.factor(side).copy for x in multiplying))
            plain = Load(usual.dtype, usual.k_major)
            return (
                LoadMixed(usual.dtype, usual.k_major, strided, transposing)
                if strided or transposing
                else plain
            )

        a, b = load("a", gemm.spec.a), load("b", gemm.spec.b)
        spec = common.spec(replace(gemm.spec, a=a, b=b), problem.batch_axes)
        strided = [
            side
            for side, each in zip(_SIDES, (a, b), strict=True)
            if isinstance(each, LoadMixed) and each.strided
        ]
        note = f"{spec.tiling.block_m}x{spec.tiling.block_n} tiles on tensor cores"
        note += f"; loads {' and '.join(strided)} by single elements" * bool(strided)
        _emit_gemm(plan, problem, spec, lambda member: _tile_arguments(member, spec), {}, time, note)


class GroupedEmulated(Algorithm[Group]):
    """Splits every float32 operand into bfloat16 slices, in a launch for each layout, and multiplies those.

    Scaled slices would need a fallback for each product, so a mode that permits them gets a stricter scheme.
    """

    family, name = "tile", "grouped split"
    knobs = {"scheme": Knob(str, tuple(name for name, x in SCHEMES.items() if not x.is_scaled))}  # noqa: RUF012

    def reject(self, problem: Group, gpu: Gpu) -> str | None:
        return next(filter(None, (member.reason_not_to_split for member in problem.members)), None)

    def configs(self, problem: Group, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        mode, schemes = problem.members[0].problem.precision, reversed(SCHEMES.values())
        return [{"scheme": x.name} for x in schemes if permits(mode, x.mode) and not x.is_scaled]

    def emit(self, plan: Builder, problem: Group, knobs: Knobs) -> None:
        scheme, typical, gpu = SCHEMES[knobs["scheme"]], problem.typical, plan.gpu
        k_major = not typical.a.is_by_columns, typical.b.is_by_columns
        slicings = {place: member.slicing(scheme, k_major) for place, member in problem.by_place.items()}
        if reason := next(filter(None, (slicing.reject() for slicing in slicings.values())), None):
            raise Rejected(reason)
        if sum(slicing.scratch_bytes for slicing in slicings.values()) > scratch_limit(problem.bytes_moved):
            raise Rejected("the slices of all its products would take too much memory")
        common = _Common.of([Gemm(slicing.operands, _SMALL_TILES) for slicing in slicings.values()])
        gemm, time = _on_slices(Slicing(typical, scheme, gpu.target, k_major=k_major), common.route, gpu)
        loads = []
        for side, usual in zip(_SIDES, (gemm.spec.a, gemm.spec.b), strict=True):
            _emit_slices(plan, problem, slicings, side)
            # Only the guard's native sum reads the operand itself.
            source = SourceSpec(loose_spec(getattr(typical, side)), usual.k_major)
            loads.append(LoadSlices(usual.dtype, usual.k_major, scheme, source))
        spec = common.spec(replace(gemm.spec, a=loads[0], b=loads[1]), batch_axes=1)

        def arguments(member: Member) -> KernelArguments:
            a, b = member.slicing(scheme, k_major).factors.values()
            return {**a.arguments(), **b.arguments(), **_epilogue_arguments(member, spec)}

        fold = emulate.guard_arguments(scheme, emulate.usual_fold(typical))
        note = (
            f"{emulate.describe(scheme)} on {spec.tiling.block_m}x{spec.tiling.block_n} tiles on tensor cores"
        )
        plan.arithmetic = scheme.name
        _emit_gemm(plan, problem, spec, arguments, fold, time, note)


GROUPED = (Grouped(), GroupedEmulated())


class _Common(NamedTuple):
    """What each product's own kernel would also promise."""

    epilogue: EpilogueSpec
    route: Route
    multiples: tuple[int, int, int]

    @staticmethod
    def of(own: Sequence[Gemm]) -> _Common:
        specs = [gemm.spec for gemm in own]
        m, n, k = (math.gcd(*known) for known in zip(*(spec.multiples for spec in specs), strict=True))
        route = min((spec.store.route for spec in specs), key=_ROUTES_FROM_WEAKEST.index)
        return _Common(_common_epilogue([spec.epilogue for spec in specs]), route, (m, n, k))

    def spec(self, typical: GemmSpec, batch_axes: int) -> GemmSpec:
        spec = replace(
            typical,
            epilogue=self.epilogue,
            store=Store(self.route),
            batch_axes=batch_axes,
            multiples=self.multiples,
        )
        return replace(spec, schedule=Schedule(capacity=_capacity(spec)))


def _common_epilogue(specs: Sequence[EpilogueSpec]) -> EpilogueSpec:
    """That of a product with every addend, in tensors that fit all products."""
    specs, inputs = list(dict.fromkeys(specs)), []
    for column in itertools.zip_longest(*(spec.inputs for spec in specs)):
        tensor = _common_tensor([None if each is None else each.tensor for each in column])
        inputs.append(replace(next(filter(None, column)), tensor=tensor))
    out, c = _common_tensor([spec.out for spec in specs]), _common_tensor([spec.c for spec in specs])
    assert out is not None
    optional = ["c"] * bool(c and not all(spec.c for spec in specs))
    optional += [f"input{len(inputs) - 1}"] * any(len(spec.inputs) < len(inputs) for spec in specs)
    with_c = next((spec for spec in specs if spec.c), specs[0])
    return replace(with_c, out=out, c=c, inputs=tuple(inputs), optional=tuple(optional))


def _common_tensor(tensors: Sequence[TensorSpec | None]) -> TensorSpec | None:
    """A spec that all of these meet, where None is a tensor with no rows."""
    first = next((tensor for tensor in tensors if tensor is not None), None)
    if first is None or all(tensor == first for tensor in tensors):
        return first
    unaligned = replace(first, alignment=first.dtype.itemsize)
    if all(tensor in (unaligned, replace(first, alignment=MAX_ALIGNMENT)) for tensor in tensors):
        return unaligned
    return replace(unaligned, unit_axis=None, repeated=())


def _input_tensors(epilogue: EpilogueSpec) -> dict[str, TensorSpec]:
    """The arrays that it reads, by the names of their parameters."""
    tensors = {"c": epilogue.c} | {f"input{n}": each.tensor for n, each in enumerate(epilogue.inputs)}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _capacity(spec: GemmSpec | SimtSpec) -> int:
    """The entries that fit a launch's parameters, from an upper bound on one's bytes."""
    epilogue, axes = spec.epilogue, spec.batch_axes + 2

    def tensor_bytes(has_unit_axis: bool, axes: int = axes) -> int:
        """An address, strides, and perhaps sizes of its own."""
        return 8 + 8 * (axes - has_unit_axis) + 4 * axes

    size = _FIXED_BYTES + sum(
        tensor_bytes(bool(x.unit_axis)) for x in (epilogue.out, *_input_tensors(epilogue).values())
    )
    size += sum(each.tensor is None for each in epilogue.inputs) * epilogue.scalar_type.itemsize
    for kind in filter(None, (epilogue.alpha, epilogue.beta)):
        size += max(epilogue.scalar_type.itemsize, 8 if kind == "device" else 0)
    if isinstance(spec, SimtSpec):
        return PARAMETER_BYTES // (size + 2 * tensor_bytes(False))
    for load in (spec.a, spec.b):
        size += tensor_bytes(not (isinstance(load, LoadMixed) and load.strided))
        size += tensor_bytes(False, axes + 1) * isinstance(load, LoadSlices)
    if spec.main_loop != "mma":
        # The results need a tensor map for each width of chunk that they leave in.
        widths = {width for _, width in chunks(spec.tiling.block_n, epilogue.out.dtype)}
        size += TENSOR_MAP_BYTES * (2 + len(widths) * (spec.store.route == "tma"))
    return PARAMETER_BYTES // size


def _on_own_main_loop(group: Group, common: _Common, gpu: Gpu) -> tuple[Gemm, float]:
    typical, is_crowded = group.typical, _is_crowded(common.epilogue, gpu.target)
    key = (typical, common.route, is_crowded, gpu.name, gpu.target, gpu.multiprocessors)
    if (known := _chosen.get(key)) is None:
        wide, operands = (
            Operands(replace(typical, n=_ANY_SIZE, k=_ANY_SIZE), gpu.target),
            Operands(typical, gpu.target),
        )
        gemms = (Gemm(operands, tiling, common_route=common.route) for tiling in _tilings(wide, is_crowded))
        best = tensor_cores.ranked(gemms, gpu)[0]
        known = _chosen.keep(key, (best, tensor_cores.microseconds(best, gpu)))
    return known


def _on_loading_threads(group: Group, common: _Common, gpu: Gpu) -> tuple[Gemm, float]:
    """Elements wait in registers, of which mma.sync and an epilogue's inputs each leave fewer.

    Large tiles pay if there are enough of them, and they are not mostly empty.
    """
    problems = [member.problem for member in group.members]
    large, small = (
        sum(_tile_count(x, t.cluster_tile) for x in problems) for t in (_LARGE_TILES, _SMALL_TILES)
    )
    has_wgmma, is_bare = gpu.target.tensor_core == "wgmma", not (common.epilogue.c or common.epilogue.inputs)
    tiling = _SMALL_TILES if has_wgmma or is_bare else _SHALLOW_TILES
    if has_wgmma and is_bare and gpu.multiprocessors <= large <= small / 3:
        tiling = _LARGE_TILES
    key = (group.typical, tiling, gpu.name, gpu.target, gpu.multiprocessors)
    if (known := _chosen.get(key)) is None:
        gemm = Gemm(Operands(group.typical, replace(gpu.target, tensor_core="mma")), tiling)
        known = _chosen.keep(key, (gemm, tensor_cores.microseconds(gemm, gpu)))
    return known


def _on_slices(typical: Slicing, route: Route, gpu: Gpu) -> tuple[Gemm, float]:
    key = (typical.given, typical.scheme, route, gpu.name, gpu.target, gpu.multiprocessors)
    if (known := _chosen.get(key)) is None:
        tilings = (x for x in emulate.tilings(typical.scheme, gpu.target.tensor_core) if x.cluster_size == 1)
        gemms = emulate.valid(
            typical, (Gemm(typical.operands, tiling, common_route=route) for tiling in tilings)
        )
        timed = [(gemm, emulate.cost(typical, gemm, gpu).product) for gemm in gemms]
        if not timed:
            raise Rejected("no tiling fits")
        known = _chosen.keep(key, min(timed, key=lambda pair: pair[1]))
    return known


def _is_crowded(epilogue: EpilogueSpec, target: Target) -> bool:
    """Whether its inputs would make a kernel with the most accumulators spill, as found by compiling."""
    tensors = _input_tensors(epilogue).values()
    matrices = [tensor for tensor in tensors if not tensor.repeated]
    is_unaligned = any(tensor.alignment < MAX_ALIGNMENT for tensor in matrices)
    return is_unaligned or len(tensors) > 3 or len(matrices) > (0 if target.tensor_core == "mma" else 1)


def _tilings(wide: Operands, is_crowded: bool) -> Iterator[Tiling]:
    """Stores are never deferred, since the next tile may be another product's."""
    for tiling in tensor_cores.GENERATIONS[wide.main_loop].tilings(
        Gemm(wide, _SMALL_TILES), exhaustive=False
    ):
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
    epilogue = _common_epilogue([member.loose_epilogue for member in group.members])
    spec = SimtSpec(loose_spec(first.a), loose_spec(first.b), first.accumulator, epilogue, group.batch_axes)
    spec = replace(spec, capacity=_capacity(spec))

    def arguments(member: Member) -> KernelArguments:
        problem = _completed(member, spec)
        found: dict[str, Tensor] = {}
        for side, operand in zip(_SIDES, (problem.a, problem.b), strict=True):
            found[side] = _unless_empty(problem, Tensor.of(operand, problem.shape_of(operand)))
        along_k = {"a_along_k": int(not problem.a.is_by_columns), "b_along_k": int(problem.b.is_by_columns)}
        return {**found, **along_k, **_epilogue_arguments(member, spec)}

    # The widest sums leave fewer registers for the elements on their way.
    kernel = Kernel("simt", (spec, _SIMT_WIDTH, 8 if spec.accumulator.itemsize > 8 else 16))
    time = simt.microseconds(group.typical, plan.gpu, _SIMT_WIDTH)
    note = f"{_SIMT_WIDTH}x{_SIMT_WIDTH} tiles on {spec.accumulator} multiply-adds"
    for tiles in _launches(_longest_first(group, (_SIMT_WIDTH, _SIMT_WIDTH)), spec.capacity):
        _launch(
            plan, "simt", kernel, group, tiles, arguments, {}, time * len(tiles) / len(group.members), note
        )


def _emit_gemm(
    plan: Builder, group: Group, spec: GemmSpec, arguments: Any, constants: Constants, time: float, note: str
) -> None:
    kernel = Kernel("gemm.kernel", (spec,))
    for tiles in _launches(_longest_first(group, spec.tiling.cluster_tile), spec.schedule.capacity):
        count = sum(tiles.values())
        # Blocks that load for themselves have nothing to gain from staying.
        clusters = count if spec.main_loop == "mma" else Resident(count, spec.tiling.cluster_size)
        grid = {**constants, "clusters": clusters, "group_m": _GROUP_M}
        _launch(
            plan, "gemm", kernel, group, tiles, arguments, grid, time * len(tiles) / len(group.members), note
        )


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
        for tiles in _launches(places, _SPLIT_CAPACITY):
            time = emulate.slicing_microseconds(
                sum(slicings[x].factors[side].size for x in tiles), scheme, plan.gpu
            )
            _launch(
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


def _longest_first(group: Group, tile: tuple[int, int]) -> dict[int, int]:
    """Each product's count of tiles. The longest sums start first, so that the short ones fill the end."""
    problems = {place: member.problem for place, member in group.by_place.items()}
    return {
        place: _tile_count(problems[place], tile) for place in sorted(problems, key=lambda x: -problems[x].k)
    }


def _launches(tiles: Mapping[int, int], capacity: int) -> Iterator[dict[int, int]]:
    """One, unless the list is too long for the parameters of a launch. Then it is cut evenly."""
    length = ceildiv(len(tiles), ceildiv(len(tiles), capacity))
    launch_of = {place: rank // length for rank, place in enumerate(sorted(tiles))}
    launches: list[dict[int, int]] = [{} for _ in range(ceildiv(len(tiles), length))]
    for place, count in tiles.items():
        launches[launch_of[place]][place] = count
    return iter(launches)


def _launch(
    plan: Builder,
    name: str,
    kernel: Kernel,
    group: Group,
    tiles: Mapping[int, int],
    arguments: Any,
    constants: Constants,
    *about: Any,
    **more: Any,
) -> None:
    """`tiles` has the products' places, in the order of their entries, each with its count of tiles."""
    key, entries = f"{name}: {kernel.key}", []
    refs: list[Ref | int] = []
    *firsts, count = itertools.accumulate(tiles.values(), initial=0)
    for place, first in zip(tiles, firsts, strict=True):
        entry = group.by_place[place].entry(key, arguments)
        entries.append((entry.arguments, first))
        refs += [x if isinstance(x, int) else Ref(f"{x.name}[{place}]", 0, x.part) for x in entry.refs]
    operation = GroupedLaunch(
        kernel,
        tuple(entries),
        {**constants, "products": len(tiles), "tile_count": count},
        tuple(sorted(tiles)),
    )
    plan.add(f"grouped {name}", operation, refs, *about, **more)


def _tile_arguments(member: Member, spec: GemmSpec) -> KernelArguments:
    problem = _completed(member, spec)
    found: dict[str, Tensor | int] = {}
    for side, load, operand in zip(_SIDES, (spec.a, spec.b), (problem.a, problem.b), strict=True):
        k_major = load.k_major
        if isinstance(load, LoadMixed) and load.transposing:
            lies_k_major = member.factor(side).k_major
            found |= {f"{side}_transposed": int(lies_k_major != k_major), "K": problem.k}
            # TMA takes a matrix in the order of memory, and threads in that of the tile.
            k_major = k_major if load.strided else lies_k_major
        *batch, rows, columns = distinct_shape(operand, problem.shape_of(operand))
        if k_major != (side == "a"):
            operand, rows, columns = operand.transposed(), columns, rows
        found[side] = _unless_empty(problem, Tensor.of(operand, (*batch, rows, columns)))
    return {**found, **_epilogue_arguments(member, spec)}


def _unless_empty(problem: Problem, factor: Tensor) -> Tensor:
    """An empty sum's factors may have any address, even one that a tensor map refuses."""
    return factor if problem.k else factor._replace(name=_NOTHING)


def _completed(member: Member, spec: GemmSpec | SimtSpec) -> Problem:
    """With the batch axis and the addends that the kernel has."""
    problem, epilogue = member.problem, spec.epilogue
    nothing = Operand(problem.scalar_type, (0,) * len(problem.batch), 0, 0, name=_NOTHING)
    if epilogue.c is not None and problem.c is None:
        c = replace(nothing, dtype=epilogue.c.dtype, role="c")
        problem = replace(problem, inputs=(problem.a, problem.b, c, *problem.inputs[2:]), beta="host")
    if len(problem.epilogue_inputs) < len(epilogue.inputs):
        tensor = epilogue.inputs[-1].tensor
        bias = (
            replace(nothing, role="bias", is_number=True)
            if tensor is None
            else replace(nothing, role="bias", dtype=tensor.dtype)
        )
        problem = replace(problem, inputs=(*problem.inputs, bias))
    return problem.with_batch_axis() if spec.batch_axes else problem


def _epilogue_arguments(member: Member, spec: GemmSpec | SimtSpec) -> KernelArguments:
    """An addend that the product lacks has no rows, and so reads as zeros."""
    problem = _completed(member, spec)
    arguments = epilogue_arguments(problem, loose=True)
    for name, tensor in _input_tensors(spec.epilogue).items():
        given = arguments[name]
        assert isinstance(given, Tensor)
        *batch, rows, columns = tensor.collapsed(given.shape, 1)
        arguments[name] = given._replace(shape=(*batch, 0 if given.name == _NOTHING else rows, columns))
    if member.problem.c is None:
        arguments |= {name: 0 for name in arguments if name.startswith("beta")}
    return arguments
