"""Chooses the tiles for a list on tensor cores: those that suit a batch of its typical product."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from gemmsmith.backends.lists.entry import input_forms
from gemmsmith.backends.lists.member import SMALL_TILES, Member, tile_count
from gemmsmith.backends.tile.gemm import offers as dense
from gemmsmith.backends.tile.gemm.knobs import Choice
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.backends.tile.operands import packed
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.memo import Memo
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import TRANSPOSED_SQUARE, GemmSpec, MainLoop, Route, Tiling
from gemmsmith.kernels.spec import EpilogueSpec
from gemmsmith.runtime.gpu import Gpu

Chooser = Callable[[Sequence[Member], EpilogueSpec, Route, Gpu], GemmSpec]

_LARGE_TILES = Tiling(128, 128, 64, 2, 2, store_buffers=1)
_SHALLOW_TILES = dataclasses.replace(SMALL_TILES, block_k=32)
# As N and K, it makes a generation offer its usual tiles: every width divides it, and it is no short sum.
_ANY_SIZE = 768
# The most sums of a team in ping-pong that leave it the registers for a product's parameters.
_MOST_SUMS = 128 * 128

_chosen: Memo[object, GemmSpec] = Memo()


@dataclasses.dataclass(frozen=True)
class _ForAll(Recipe):
    """Leaves room in shared memory for the route that all products of the list can take."""

    common_route: Route = "direct"

    @functools.cached_property
    def route(self) -> Route:
        return self.common_route


def on_own_main_loop(members: Sequence[Member], epilogue: EpilogueSpec, route: Route, gpu: Gpu) -> GemmSpec:
    typical, is_crowded = _typical(members), _is_crowded(epilogue, gpu.target)
    key = (typical, route, is_crowded, gpu.name, gpu.target, gpu.multiprocessors)
    return _chosen.get(key) or _chosen.keep(key, _fastest(typical, route, is_crowded, gpu))


def on_loading_threads(members: Sequence[Member], epilogue: EpilogueSpec, route: Route, gpu: Gpu) -> GemmSpec:
    """Elements wait in registers, of which mma.sync and an epilogue's inputs each leave fewer.

    Large tiles pay if there are enough of them, and they are not mostly empty.
    """
    problems = [member.problem for member in members]
    large, small = (sum(tile_count(x, t.cluster_tile) for x in problems) for t in (_LARGE_TILES, SMALL_TILES))
    has_wgmma, is_bare = gpu.target.tensor_core == "wgmma", not (epilogue.c or epilogue.inputs)
    tiling = SMALL_TILES if has_wgmma or is_bare else _SHALLOW_TILES
    if has_wgmma and is_bare and gpu.multiprocessors <= large <= small / 3:
        tiling = _LARGE_TILES
    return Recipe(_typical(members), Choice(tiling), members[0].loaded_by_threads.target).config


def _is_crowded(epilogue: EpilogueSpec, target: Target) -> bool:
    """Whether its inputs would make a kernel with the most sums spill, as found by compiling."""
    forms = input_forms(epilogue).values()
    matrices = [form for form in forms if not form.repeated]
    is_unaligned = any(form.alignment < MAX_ALIGNMENT for form in matrices)
    return is_unaligned or len(forms) > 3 or len(matrices) > (0 if target.tensor_core == "mma" else 1)


def _fastest(typical: Problem, route: Route, is_crowded: bool, gpu: Gpu) -> GemmSpec:
    wide = Recipe(dataclasses.replace(typical, n=_ANY_SIZE, k=_ANY_SIZE), Choice(SMALL_TILES), gpu.target)
    tilings = _tilings(wide, is_crowded)
    recipes = (dense.fitted(_ForAll(typical, Choice(tiling), gpu.target, route)) for tiling in tilings)
    able = (recipe for recipe in recipes if dense.refusal(recipe) is None)
    return min(able, key=lambda recipe: dense.microseconds(recipe, gpu)).config


def _tilings(wide: Recipe, is_crowded: bool) -> Iterator[Tiling]:
    """Results are never deferred, since the next tile may be another product's."""
    for tiling in dense.GENERATIONS[wide.main_loop].tilings(wide, exhaustive=False):
        if (
            tiling.block_n % TRANSPOSED_SQUARE == 0
            and not tiling.defer_store
            and _fits(tiling, wide.main_loop, is_crowded)
        ):
            yield from dict.fromkeys([tiling, dataclasses.replace(tiling, cluster_m=1, cluster_n=1)])


def _fits(tiling: Tiling, main_loop: MainLoop, is_crowded: bool) -> bool:
    """Whether the sums leave enough registers for a product's parameters."""
    sums = tiling.consumer_rows * tiling.block_n
    if main_loop == "mma":
        return not is_crowded or sums < _MOST_SUMS
    if is_crowded:
        return not tiling.ping_pong and tiling.num_consumers < 3 and tiling.block_n <= 128
    return not tiling.ping_pong or sums <= _MOST_SUMS


def _typical(members: Sequence[Member]) -> Problem:
    """A batch of as much work as the list, whose sizes and layouts are those of most of that work.

    It has no addends or extras.
    """
    members = [member for member in members if member.flops] or members
    weights = [member.flops or 1 for member in members]
    work, first = sum(weights), members[0].problem

    def total(values: Iterable[int]) -> int:
        return sum(value * weight for value, weight in zip(values, weights, strict=True))

    m, n, k = (_rounded(total(getattr(x.problem, size) for x in members) // work) for size in "mnk")
    batch = (_rounded(ceildiv(work, 2 * m * n * k)),)

    def factor(name: str, given: Operand, extent: int) -> Operand:
        if 2 * total(member.side(name).k_major for member in members) >= work:
            return packed(given.dtype, batch, extent, k, 128)[0]
        return packed(given.dtype, batch, k, extent, 128)[0].transposed()

    a, b = factor("a", first.a, m), factor("b", first.b, n).transposed()
    out, _ = packed(first.out.dtype, batch, m, n, 128)
    types = first.product, first.accumulator, first.scalar_type
    return Problem(first.device, batch, m, n, k, a, b, None, out, *types, function=first.function)


def _rounded(size: int) -> int:
    """Up to three significant bits, so that similar lists share one choice."""
    return round_up(max(size, 1), 1 << max(size.bit_length() - 3, 0))
