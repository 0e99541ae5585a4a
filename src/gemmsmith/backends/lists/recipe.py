"""Finds one kernel that serves every product of a list."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import cached_property

from gemmsmith.backends.lists import tiling
from gemmsmith.backends.lists.entry import PLAIN_WIDTH, ListConfig, input_forms
from gemmsmith.backends.lists.member import Member
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.backends.tile.operands import loose_form
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.ir.signature import PARAMETER_BYTES, TENSOR_MAP_BYTES
from gemmsmith.kernels.gemm.spec import GemmSpec, Route, Store, chunks
from gemmsmith.kernels.spec import EpilogueSpec, SimtSpec, TensorSpec
from gemmsmith.runtime.gpu import Gpu

_ROUTES_FROM_WEAKEST: tuple[Route, ...] = ("direct", "staged", "tma")
# An entry's sizes, and the numbers that place its tiles.
_FIXED_BYTES = 48


class ListRecipe:
    def __init__(self, members: Sequence[Member], gpu: Gpu) -> None:
        self.members, self.gpu = members, gpu
        self._batch_axes = max(len(member.problem.batch) for member in members)

    @cached_property
    def config(self) -> ListConfig:
        members = self.members
        # An empty sum loads nothing, so its layout has no say.
        multiplying = [member for member in members if member.problem.k]
        turning = tuple(name for name in "ab" if len({x.side(name).k_major for x in multiplying}) > 1)
        if all(x.is_aligned for x in members) and len({x.aligned_layout for x in multiplying}) == 1:
            product = self._for_all([member.dense for member in members], tiling.on_own_main_loop)
            return self._sized(product, turning=turning)
        if members[0].is_16_bit:
            product = self._for_all([x.loaded_by_threads for x in members], tiling.on_loading_threads)
            strided = (n for n in "ab" if n in turning or any(x.side(n).needs_copy for x in multiplying))
            return self._sized(product, tuple(strided), turning)
        first, epilogue = members[0].problem, _common_epilogue([member.loose_epilogue for member in members])
        a, b = loose_form(first.a), loose_form(first.b)
        return self._sized(SimtSpec(a, b, first.accumulator, epilogue, self._batch_axes))

    @property
    def tile(self) -> tuple[int, int]:
        """The results that are dealt out together."""
        product = self.config.product
        return product.tiling.cluster_tile if isinstance(product, GemmSpec) else (PLAIN_WIDTH, PLAIN_WIDTH)

    def __str__(self) -> str:
        config, product = self.config, self.config.product
        if isinstance(product, SimtSpec):
            return f"{PLAIN_WIDTH}x{PLAIN_WIDTH} tiles on {product.accumulator} multiply-adds; no copies"
        loads = f"; loads {' and '.join(config.strided)} by single elements" if config.strided else ""
        return f"{product.tiling.block_m}x{product.tiling.block_n} tiles on tensor cores{loads}; no copies"

    def _for_all(self, own: Sequence[Recipe], choose: tiling.Chooser) -> GemmSpec:
        """It makes only the promises that each product's own recipe also makes."""
        epilogue = _common_epilogue([recipe.epilogue for recipe in own])
        route = min((recipe.route for recipe in own), key=_ROUTES_FROM_WEAKEST.index)
        m, n, k = (math.gcd(*known) for known in zip(*(recipe.multiples for recipe in own), strict=True))
        return dataclasses.replace(
            choose(self.members, epilogue, route, self.gpu),
            epilogue=epilogue,
            store=Store(route),
            batch_axes=self._batch_axes,
            multiples=(m, n, k),
        )

    def _sized(
        self, product: GemmSpec | SimtSpec, strided: tuple[str, ...] = (), turning: tuple[str, ...] = ()
    ) -> ListConfig:
        epilogue, optional = product.epilogue, []
        if epilogue.c and not all(member.problem.c for member in self.members):
            optional.append("c")
        if any(len(member.problem.extras) < len(epilogue.inputs) for member in self.members):
            optional.append(f"input{len(epilogue.inputs) - 1}")
        capacity = PARAMETER_BYTES // _entry_bytes(product, strided)
        return ListConfig(product, capacity, strided, turning, tuple(optional))


def _common_epilogue(configs: Sequence[EpilogueSpec]) -> EpilogueSpec:
    """That of a product with every addend, in forms that fit all products."""
    configs = list(dict.fromkeys(configs))
    extras = []
    for column in itertools.zip_longest(*(config.inputs for config in configs)):
        form = _common_form([None if extra is None else extra.tensor for extra in column])
        extras.append(dataclasses.replace(next(filter(None, column)), tensor=form))
    out, c = _common_form([config.out for config in configs]), _common_form([config.c for config in configs])
    assert out is not None
    with_c = next((config for config in configs if config.c), configs[0])
    return dataclasses.replace(with_c, out=out, c=c, inputs=tuple(extras))


def _common_form(forms: Sequence[TensorSpec | None]) -> TensorSpec | None:
    """A form that all of these have, where None is a tensor with no rows."""
    first = next((form for form in forms if form is not None), None)
    if first is None or all(form == first for form in forms):
        return first
    unaligned = dataclasses.replace(first, alignment=first.dtype.itemsize)
    if all(form in (unaligned, dataclasses.replace(first, alignment=MAX_ALIGNMENT)) for form in forms):
        return unaligned
    return dataclasses.replace(unaligned, unit_axis=None, repeated=())


def _entry_bytes(product: GemmSpec | SimtSpec, strided: tuple[str, ...]) -> int:
    """An upper bound, which is known without compiling."""
    epilogue, axes = product.epilogue, product.batch_axes + 2
    factors = [
        x if isinstance(x, TensorSpec) else TensorSpec(x.dtype, -1, 16) for x in (product.a, product.b)
    ]
    forms = [*factors, epilogue.out, *input_forms(epilogue).values()]
    # Each has an address, strides, and perhaps sizes of its own.
    tensors = sum(8 + 8 * (axes - bool(form.unit_axis)) + 4 * axes for form in forms)
    numbers = sum(extra.tensor is None for extra in epilogue.inputs) * epilogue.scalar_type.itemsize
    for kind in filter(None, (epilogue.alpha, epilogue.beta)):
        numbers += max(epilogue.scalar_type.itemsize, 8 if kind == "device" else 0)
    maps = 0
    if isinstance(product, GemmSpec) and product.main_loop != "mma":
        # The results need one for each width of chunk that they leave in.
        widths = {width for _, width in chunks(product.tiling.block_n, epilogue.out.dtype)}
        maps = 2 + (len(widths) if product.store.route == "tma" else 0)
    return _FIXED_BYTES + tensors + 8 * len(strided) + numbers + maps * TENSOR_MAP_BYTES
