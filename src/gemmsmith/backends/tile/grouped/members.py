"""The problem of a grouped launch: its products, and what decides which of them may share one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from gemmsmith.backends.tile import simt, tensor_cores
from gemmsmith.backends.tile.arguments import Side, epilogue_spec, loose_spec
from gemmsmith.backends.tile.gemm import Gemm, Operands
from gemmsmith.backends.tile.slicing import Slicing, reject_problem
from gemmsmith.backends.tile.stage import Factor
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.memo import Memo
from gemmsmith.core.precision import SCHEMES, Scheme, permits
from gemmsmith.core.problem import Problem
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import Tiling
from gemmsmith.kernels.spec import EpilogueSpec
from gemmsmith.planner.builder import CACHE_LINE, KernelArguments, late_arguments, staged
from gemmsmith.planner.steps import EntryArguments, Ref

SMALL_TILES = Tiling(64, 64, 64, 2, 1, store_buffers=1)
# So that sizes, and the tiles of a whole launch, can be counted in 32 bits.
_LONGEST, _MOST_TILES = 1 << 30, 1 << 20
SIDES: tuple[Side, ...] = ("a", "b")
# What an entry takes for a tensor or a scalar that it never reads.
NOTHING = "nothing"

# Gives a kernel's arguments for one product.
MemberArguments = Callable[["Member"], KernelArguments]


def reject_member(problem: Problem, target: Target) -> str | None:
    """Why a product cannot join others."""
    if problem.is_quantized:
        return "it has a quantised operand"
    if len(problem.batch) > 1 or problem.is_structured or problem.block_scales:
        return "it has a structure, block scales, or batch axes that do not merge"
    if max(problem.m, problem.n, problem.k) > _LONGEST or tile_count(problem, (64, 64)) > _MOST_TILES:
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


def tile_count(problem: Problem, tile: tuple[int, int]) -> int:
    return problem.batch_count * ceildiv(problem.m, tile[0]) * ceildiv(problem.n, tile[1])


class Entry(NamedTuple):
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
        self.tile_depth = tile_count(given, SMALL_TILES.cluster_tile) * given.k
        self.is_16_bit = tensor_cores.is_native(given) and given.a.dtype.itemsize == 2
        # The kernel then computes the transpose, so that it writes the results by rows.
        self.problem = given.transposed() if self.is_16_bit and given.out.is_by_columns else given
        self._entries: Memo[object, Entry] = Memo(8)
        self._slicings: Memo[object, Slicing] = Memo(8)

    def _alone(self, target: Target) -> Gemm:
        """An empty sum fits any kernel for its types, as one whole K tile would."""
        return Gemm(
            Operands(replace(self.problem, k=self.problem.k or SMALL_TILES.block_k), target), SMALL_TILES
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
            key, Slicing(self.problem, scheme, self._target, k_major=k_major, has_ranges=False)
        )

    def factor(self, side: Side) -> Factor:
        return self.dense.operands.a if side == "a" else self.dense.operands.b

    @cached_property
    def schemes(self) -> list[Scheme]:
        """Those that its mode permits in a list, the cheapest first. Scaled slices would need a fallback."""
        mode = self.problem.precision
        return [x for x in reversed(SCHEMES.values()) if permits(mode, x.mode) and not x.is_scaled]

    @cached_property
    def reason_not_to_split(self) -> str | None:
        if reason := reject_problem(self.problem):
            return reason
        if self.problem.product.is_complex:
            return "it takes real products"
        return self.slicing(self.schemes[0], (self.factor("a").k_major, self.factor("b").k_major)).reject()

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

    def entry(self, key: str, arguments: MemberArguments) -> Entry:
        """Its entry for the kernel with that key. Only the first time does it call `arguments` on itself."""
        if (known := self._entries.get(key)) is not None:
            return known
        given = dict(arguments(self))
        # Every entry has the same late parameters, so even a known scalar comes with each run.
        scalars = {
            name: x for name, x in given.items() if name.startswith(("alpha", "beta")) and isinstance(x, int)
        }
        late, refs, constants = late_arguments(given | dict.fromkeys(scalars, Ref("")), self.problem.device)
        values = (
            scalars.get(name, 0 if ref.name == NOTHING else ref) for name, ref in zip(late, refs, strict=True)
        )
        return self._entries.keep(key, Entry(EntryArguments(late, constants), tuple(values)))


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
        a_k_major, b_k_major = (2 * total(x.factor(side).k_major for x in members) >= work for side in SIDES)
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
        return f"a list of {len(self.members)} product{'s' * (len(self.members) > 1)}"


def _rounded(size: int) -> int:
    """Up to three significant bits, so that similar lists share one choice."""
    return round_up(max(size, 1), 1 << max(size.bit_length() - 3, 0))
