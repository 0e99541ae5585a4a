"""Finds one kernel that serves every product of a list."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from gemmsmith.backends.lists.member import SMALL_TILES, Member, tile_count
from gemmsmith.backends.tile.gemm import offers as dense
from gemmsmith.backends.tile.gemm.knobs import Choice
from gemmsmith.backends.tile.gemm.recipe import Recipe, with_batch_axis
from gemmsmith.backends.tile.operands import epilogue_config, loose_form, packed
from gemmsmith.core.problem import MAX_ALIGNMENT, Problem
from gemmsmith.ir.signature import PARAMETER_BYTES, TENSOR_MAP_BYTES
from gemmsmith.kernels.config import EpilogueConfig, ExtraForm, PlainConfig, TensorForm
from gemmsmith.kernels.gemm.config import TURNED, GemmConfig, Route, Tiling
from gemmsmith.kernels.lists.config import PLAIN_WIDTH, ListConfig
from gemmsmith.runtime.gpu import Gpu

_LARGE_TILES = Tiling(128, 128, 64, 2, 2, store_buffers=1)
# An N that every width of tile divides, for which a generation therefore offers its widest.
_ANY_WIDTH = 768
# The sums of one team that leave it the registers for a product's parameters.
_MOST_SUMS = 64 * 256
_ROUTES_FROM_WEAKEST: tuple[Route, ...] = ("direct", "staged", "tma")
# A launch copies all of its parameters, used or not, so a short list gets a kernel with fewer.
_FEW_BYTES = 4096
# An entry's sizes, and the numbers that place its tiles.
_FIXED_BYTES = 48


@dataclasses.dataclass(frozen=True)
class _Typical(Recipe):
    """Stands for the whole list, and so leaves room for the route that all of its products can take."""

    common_route: Route = "direct"

    @cached_property
    def route(self) -> Route:
        return self.common_route


class ListRecipe:
    def __init__(self, members: Sequence[Member], gpu: Gpu) -> None:
        self.members, self.gpu = members, gpu
        self._multiplying = [member for member in members if member.problem.k]
        self._batch_axes = max(len(member.problem.batch) for member in members)

    @cached_property
    def config(self) -> ListConfig:
        first = self.members[0]
        turning = tuple(name for name in "ab" if len({x.side(name).k_major for x in self._multiplying}) > 1)
        if (
            all(x.is_aligned for x in self.members)
            and len({x.aligned_layout for x in self._multiplying}) == 1
        ):
            return self._sized(self._on_own_main_loop(), (), turning)
        if first.is_16_bit:
            unaligned = (n for n in "ab" if any(x.side(n).needs_copy for x in self._multiplying))
            return self._sized(self._on_loading_threads(), tuple(sorted({*unaligned, *turning})), turning)
        a, b, accumulator = (
            loose_form(first.problem.a),
            loose_form(first.problem.b),
            first.problem.accumulator,
        )
        return self._sized(
            PlainConfig(a, b, accumulator, self._epilogue(loose=True), self._batch_axes), (), ()
        )

    @property
    def tile(self) -> tuple[int, int]:
        """The results that are dealt out together."""
        product = self.config.product
        return product.tiling.cluster_tile if isinstance(product, GemmConfig) else (PLAIN_WIDTH, PLAIN_WIDTH)

    def __str__(self) -> str:
        config, product = self.config, self.config.product
        if isinstance(product, PlainConfig):
            return f"{PLAIN_WIDTH}x{PLAIN_WIDTH} tiles on {product.accumulator} multiply-adds; no copies"
        loads = f"; loads {' and '.join(config.strided)} by single elements" if config.strided else ""
        return f"{product.tiling.block_m}x{product.tiling.block_n} tiles on tensor cores{loads}; no copies"

    def _on_own_main_loop(self) -> GemmConfig:
        """The tiling is the best for a batch of typical products."""
        typical, target, own = self._typical(), self.gpu.target, [member.dense for member in self.members]
        wide = Recipe(dataclasses.replace(typical, n=_ANY_WIDTH), Choice(SMALL_TILES), target)
        route = _common_route(own)
        recipes = (
            dense.fitted(_Typical(typical, Choice(tiling), target, route)) for tiling in _tilings(wide)
        )
        able = (recipe for recipe in recipes if dense.refusal(recipe) is None)
        best = min(able, key=lambda recipe: dense.microseconds(recipe, self.gpu))
        return self._for_all(best.config, own)

    def _on_loading_threads(self) -> GemmConfig:
        """TMA cannot describe every matrix, so on any generation the main loop is that of mma.sync.

        Large tiles fit in registers only beside wgmma and a bare epilogue. They pay if there are enough of
        them, and they are not mostly empty.
        """
        tilings = (_LARGE_TILES, SMALL_TILES)
        large, small = (sum(tile_count(x.problem, t.cluster_tile) for x in self.members) for t in tilings)
        fits = self.gpu.target.tensor_core == "wgmma" and not any(
            x.problem.c or x.problem.extras for x in self.members
        )
        is_large = fits and self.gpu.multiprocessors <= large <= small / 3
        target, choice = (
            dataclasses.replace(self.gpu.target, tensor_core="mma"),
            Choice(tilings[not is_large]),
        )
        recipes = [dataclasses.replace(member.dense, target=target) for member in self.members]
        return self._for_all(Recipe(self._typical(), choice, target).config, recipes)

    def _for_all(self, config: GemmConfig, recipes: Sequence[Recipe]) -> GemmConfig:
        """Keeps of `config` only the promises that hold for every product."""
        m, n, k = (math.gcd(*known) for known in zip(*(recipe.multiples for recipe in recipes), strict=True))
        return dataclasses.replace(
            config,
            epilogue=self._epilogue(loose=False),
            route=_common_route(recipes),
            batch_axes=self._batch_axes,
            multiples=(m, n, k),
            exchanged=None,
        )

    def _typical(self) -> Problem:
        """A batch of as much work as the list, whose sizes and layouts are those of most of that work."""
        weights = [member.problem.flops or 1 / len(self.members) for member in self.members]

        def mean(values: Iterable[int]) -> float:
            return sum(x * weight for x, weight in zip(values, weights, strict=True)) / sum(weights)

        m, n, k = (max(round(mean(getattr(x.problem, size) for x in self.members)), 1) for size in "mnk")
        batch = (math.ceil(sum(weights) / (2 * m * n * k)),)
        first = with_batch_axis(self.members[0].problem)
        a, b = (
            packed(dtype, batch, extent, k, 128)[0]
            if mean(member.side(name).k_major for member in self.members) >= 0.5
            else packed(dtype, batch, k, extent, 128)[0].transposed()
            for name, dtype, extent in (("a", first.a.dtype, m), ("b", first.b.dtype, n))
        )
        out = packed(first.out.dtype, batch, m, n, 128)[0]
        return dataclasses.replace(first, batch=batch, m=m, n=n, k=k, a=a, b=b.transposed(), out=out)

    def _epilogue(self, loose: bool) -> EpilogueConfig:
        """That of a product with every addend, in forms that fit all products."""
        configs = [epilogue_config(member.problem, loose=loose) for member in self.members]
        with_c = next((config for config in configs if config.c), configs[0])
        longest = max((config.extras for config in configs), key=len)
        bias = next((place for place, extra in enumerate(longest) if extra.role == "bias"), 0)
        padded: list[Sequence[ExtraForm | None]] = [
            [*x.extras[:bias], *[None] * (len(longest) - len(x.extras)), *x.extras[bias:]] for x in configs
        ]
        extras = tuple(
            dataclasses.replace(extra, form=_common([each and each.form for each in column]))
            for extra, column in zip(longest, zip(*padded, strict=True), strict=True)
        )
        out, c = _common([config.out for config in configs]), _common([config.c for config in configs])
        assert out is not None
        return dataclasses.replace(with_c, out=out, c=c, extras=extras)

    def _sized(
        self, product: GemmConfig | PlainConfig, strided: tuple[str, ...], turning: tuple[str, ...]
    ) -> ListConfig:
        epilogue, optional = product.epilogue, []
        if epilogue.c and not all(member.problem.c for member in self.members):
            optional.append("c")
        if not all(len(member.problem.extras) == len(epilogue.extras) for member in self.members):
            optional += [f"extra{n}" for n, x in enumerate(epilogue.extras) if x.role == "bias" and x.form]
        size = _entry_bytes(product, strided)
        room = _FEW_BYTES if len(self.members) * size <= _FEW_BYTES else PARAMETER_BYTES
        return ListConfig(product, room // size, strided, turning, tuple(optional))


def _tilings(wide: Recipe) -> Iterator[Tiling]:
    """Results are never deferred, since the next tile may be another product's."""
    for tiling in dense.GENERATIONS[wide.main_loop].tilings(wide, exhaustive=False):
        fits = not tiling.ping_pong or tiling.team_rows * tiling.block_n <= _MOST_SUMS
        if tiling.block_n % TURNED == 0 and not tiling.defer and fits:
            yield from {tiling: None, dataclasses.replace(tiling, cluster_m=1, cluster_n=1): None}


def _common_route(recipes: Sequence[Recipe]) -> Route:
    return min((recipe.route for recipe in recipes), key=_ROUTES_FROM_WEAKEST.index)


def _common(forms: Sequence[TensorForm | None]) -> TensorForm | None:
    """A form that all of these have, where None is a tensor with no rows."""
    first = next((form for form in forms if form is not None), None)
    if first is None or all(form == first for form in forms):
        return first
    unaligned = dataclasses.replace(first, alignment=first.dtype.itemsize)
    if all(form in (unaligned, dataclasses.replace(first, alignment=MAX_ALIGNMENT)) for form in forms):
        return unaligned
    return dataclasses.replace(unaligned, unit_axis=None, repeated=())


def _entry_bytes(product: GemmConfig | PlainConfig, strided: tuple[str, ...]) -> int:
    """An upper bound, which is known without compiling."""
    epilogue, axes = product.epilogue, product.batch_axes + 2
    forms = [product.a, product.b, epilogue.out, epilogue.c, *(extra.form for extra in epilogue.extras)]
    # Each has an address, strides, and perhaps sizes of its own.
    tensors = sum(8 + 8 * (axes - bool(form.unit_axis)) + 4 * axes for form in forms if form) + 8 * len(
        strided
    )
    numbers = sum(extra.form is None for extra in epilogue.extras) * epilogue.scalar_type.itemsize
    for kind in filter(None, (epilogue.alpha, epilogue.beta)):
        numbers += max(epilogue.scalar_type.itemsize, 8 if kind == "device" else 0)
    maps = 0
    if isinstance(product, GemmConfig) and product.main_loop != "mma":
        maps = 2 + (product.route == "tma")
    return _FIXED_BYTES + tensors + numbers + maps * TENSOR_MAP_BYTES
