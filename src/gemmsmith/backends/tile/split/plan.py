"""Loads the kernels of a split product and prepares their launches."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

from gemmsmith.backends.protocol import RunValues, Scalar, log
from gemmsmith.backends.relayout import whole_finish
from gemmsmith.backends.tile.gemm.plan import prepare_combine
from gemmsmith.backends.tile.loading import load
from gemmsmith.backends.tile.operands import epilogue_arguments, view_of
from gemmsmith.backends.tile.split.recipe import PieceRecipe
from gemmsmith.backends.tile.split.splitting import Side
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.view import View, dense_strides
from gemmsmith.kernels.slices.spec import RUN
from gemmsmith.runtime.gpu import Function, Gpu, Launch

# What an address is counted from: the start of `a`, of `b` or of the scratch.
_A, _B, _SCRATCH = range(3)


class _Placed(NamedTuple):
    view: View
    base: int
    offset: int = 0


class _Step(NamedTuple):
    launch: Launch
    # The base and the offset of each tensor that it takes first.
    places: tuple[tuple[int, int], ...]
    # Whether the arguments of the result follow them.
    multiplies: bool


class SplitPlan:
    def __init__(self, recipe: PieceRecipe, gpu: Gpu) -> None:
        splitting = recipe.splitting
        self.scratch_bytes = recipe.scratch_bytes
        self._recipe, self._swap, self._has_c = recipe, splitting.swap, recipe.problem.c is not None
        self._is_complex, self._offsets = splitting.problem.product.is_complex, splitting.offsets
        self._steps = _Builder(recipe, recipe, gpu).steps()
        if recipe.fallback is not None:
            self._steps += _Builder(recipe.fallback, recipe, gpu).steps()
        # Adding many parts in float32 would make more error than all the rest.
        self._combine = prepare_combine(recipe, gpu, dtypes.float64) if recipe.parts > 1 else None
        self._finish = splitting.sums and whole_finish(splitting.problem, splitting.sums[0]).build(gpu)

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        if log.isEnabledFor(logging.DEBUG):
            text = "split(%s, a=%#x, b=%#x, c=%#x, out=%#x, alpha=%s, beta=%s, %s)"
            log.debug(text, self._recipe.splitting.given, a, b, c, out, alpha, beta, self._recipe.knobs())
        bases = (b, a, scratch) if self._swap else (a, b, scratch)
        sums, partial = scratch + self._offsets.sums, scratch + self._offsets.end
        if self._is_complex:
            result: tuple[Scalar, ...] = (sums if self._finish else out, 1.0)
        else:
            result = (out, alpha, c, beta, *extras) if self._has_c else (out, alpha, *extras)
        written = result if self._combine is None else (partial,)
        for launch, places, multiplies in self._steps:
            launch(
                stream, *[bases[base] + offset for base, offset in places], *(written if multiplies else ())
            )
        if self._combine is not None:
            self._combine(stream, partial, *result)
        if self._finish is not None:
            self._finish.run((sums, 0, c, out, alpha, beta, 0, stream, extras))


class _Builder:
    """Prepares the steps of one scheme: that of the `first` recipe, or its fallback."""

    def __init__(self, recipe: PieceRecipe, first: PieceRecipe, gpu: Gpu) -> None:
        self._recipe, self._gpu, self._is_fallback = recipe, gpu, recipe is not first
        splitting, offsets = recipe.splitting, first.splitting.offsets
        self._sides = {_A: splitting.a, _B: splitting.b}
        self._starts = {_A: 0, _B: 0 if splitting.shares_pieces else splitting.a.scratch_bytes}
        self._verdict_starts = dict(zip((_A, _B), offsets.verdicts, strict=True))
        self._alarm = (
            {"fallback_flag": self._dense((1,), dtypes.int32, offsets.alarm)} if first.fallback else {}
        )

    def steps(self) -> list[_Step]:
        splitting = self._recipe.splitting
        bases = (_A,) if splitting.shares_pieces else (_A, _B)
        judged = bases if splitting.scheme.is_scaled else ()
        return [*map(self._split, bases), *map(self._judge, judged), self._multiply()]

    def _split(self, base: int) -> _Step:
        side = self._sides[base]
        function = _splitter(side, self._gpu, self._is_fallback)
        tensors = {"source": self._source(base), "slices": self._pieces(base, RUN), **self._alarm}
        if side.scheme.is_scaled:
            tensors["scales"] = self._scales(base)
        return _step(function, tensors, _sign("source", side))

    def _judge(self, base: int) -> _Step:
        side, scales = self._sides[base], self._scales(base)
        if not side.k_major:
            shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (scales.view.shape, scales.view.strides))
            scales = scales._replace(view=scales.view._replace(shape=shape, strides=strides))
        function = load(self._gpu, "slices.fallback", len(side.shape) - 2)
        return _step(function, {"scales": scales, "fallback_mask": self._verdicts(base), **self._alarm}, {})

    def _multiply(self) -> _Step:
        recipe, gpu = self._recipe, self._gpu
        function = load(gpu, "gemm.kernel", recipe.split_config)
        resident = max(function.resident_blocks() // recipe.choice.tiling.cluster_size, 1)
        fixed: dict[str, float] = {
            "clusters": min(recipe.cluster_tiles, resident),
            "group_m": recipe.choice.band,
            **recipe.guard_arguments,
        }
        tensors = dict(self._alarm)
        for name, (base, side) in zip("ab", self._sides.items(), strict=True):
            tensors |= {f"{name}_source": self._source(base), name: self._pieces(base)}
            fixed |= _sign(f"{name}_source", side)
            if side.scheme.is_scaled:
                tensors[f"{name}_scales"] = self._scales(base)
            if self._alarm:
                tensors[f"{name}_fallback_mask"] = self._verdicts(base)
        if recipe.parts == 1:
            return _step(function, tensors, fixed, epilogue_arguments(recipe.problem))
        fixed["split_tiles"] = recipe.part_steps
        return _step(function, tensors, fixed, {"out": view_of(*recipe.partial[:2], gpu.device)})

    def _source(self, base: int) -> _Placed:
        return _Placed(self._sides[base].source_view(self._gpu.device), base)

    def _pieces(self, base: int, unit: int = 1) -> _Placed:
        return _Placed(self._sides[base].pieces_view(self._gpu.device, unit), _SCRATCH, self._starts[base])

    def _scales(self, base: int) -> _Placed:
        side = self._sides[base]
        return self._dense(side.scales_shape, dtypes.float32, self._starts[base] + side.pieces[1])

    def _verdicts(self, base: int) -> _Placed:
        return self._dense(self._sides[base].verdicts_shape, dtypes.int32, self._verdict_starts[base])

    def _dense(self, shape: tuple[int, ...], dtype: DType, offset: int) -> _Placed:
        view = self._source(_A).view._replace(shape=shape, strides=dense_strides(shape), dtype=dtype)
        return _Placed(view, _SCRATCH, offset)


def splitting_pass(side: Side, gpu: Gpu) -> Launch:
    """For a real input and a scheme without scales. It takes the input, and then its pieces."""
    views = {"source": side.source_view(gpu.device), "slices": side.pieces_view(gpu.device, RUN)}
    return _splitter(side, gpu, is_fallback=False).prepare(views, list(views))


def _splitter(side: Side, gpu: Gpu, is_fallback: bool) -> Function:
    return load(gpu, "slices.split", side.scheme, side.form, len(side.shape) - 2, is_fallback)


def _sign(name: str, side: Side) -> dict[str, float]:
    return {f"{name}_sign": -1.0 if side.given.conjugated else 1.0} if side.complex_as else {}


def _step(
    function: Function,
    tensors: Mapping[str, _Placed],
    fixed: Mapping[str, float],
    result: Mapping[str, View | int | float] | None = None,
) -> _Step:
    late = {**{name: placed.view for name, placed in tensors.items()}, **(result or {})}
    places = tuple((placed.base, placed.offset) for placed in tensors.values())
    return _Step(function.prepare({**late, **fixed}, list(late)), places, result is not None)
