"""Offers the tensor-core product on stored halves where they lie, with only their diagonal squares copied."""

from __future__ import annotations

import dataclasses

from gemmsmith.backends.protocol import SCRATCH_ALIGNMENT, Knobs, Offer, Plan, Refusal, RunValues
from gemmsmith.backends.structured.card import CardPasses
from gemmsmith.backends.tile.gemm import halves
from gemmsmith.backends.tile.gemm import offers as gemm
from gemmsmith.backends.tile.gemm.knobs import Choice, parse
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.core.integers import round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.structure import Triangle
from gemmsmith.kernels.spec import DIAGONAL_BLOCK
from gemmsmith.runtime.gpu import Gpu

NAME = "stored"


def candidate(problem: Problem, gpu: Gpu) -> Offer:
    return _offer(problem, gpu, None)


def restore(problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
    return _offer(problem, gpu, knobs)


def variants(problem: Problem, gpu: Gpu) -> list[Offer]:
    choices = [] if _refusal(problem, gpu) else gemm.variants(_oriented(problem), gpu)
    return [restore(problem, gpu, knobs) for knobs in choices]


def _refusal(problem: Problem, gpu: Gpu) -> str | None:
    if not gpu.target.has_tma or gpu.target.tensor_core == "mma":
        return "it needs the main loop of Hopper or Blackwell"
    if problem.product.itemsize != 2 or problem.block_scales:
        return "it takes 16-bit types, with no scales for blocks of K"
    return (
        f"up to a side of {DIAGONAL_BLOCK}, the squares on the diagonal are the whole matrix"
        if problem.k <= DIAGONAL_BLOCK
        else None
    )


def _oriented(problem: Problem) -> Problem:
    """With its zeros in the pattern.

    A symmetric operand is its own transpose, so K can be its contiguous axis.
    """

    def along_k(operand: Operand) -> Operand:
        is_symmetric = operand.structure and operand.structure.kind != "triangular"
        return operand.transposed() if is_symmetric and operand.row_stride == 1 else operand

    def zeros(operand: Operand) -> Triangle | None:
        structure = operand.structure
        return structure.uplo if structure and structure.kind == "triangular" else None

    pattern = dataclasses.replace(problem.pattern, a=zeros(problem.a), b=zeros(problem.b))
    return dataclasses.replace(
        problem, a=along_k(problem.a), b=along_k(problem.b.transposed()).transposed(), pattern=pattern
    )


def _offer(problem: Problem, gpu: Gpu, knobs: Knobs | None) -> Offer:
    if (reason := _refusal(problem, gpu)) is not None:
        return Refusal("tile", NAME, reason)
    problem = _oriented(problem)
    inner = gemm.candidate(problem, gpu) if knobs is None else gemm.restore(problem, gpu, knobs)
    if isinstance(inner, Refusal):
        return dataclasses.replace(inner, name=NAME)
    choice = parse(inner.knobs)
    assert isinstance(choice, Choice)
    recipe, passes = Recipe(problem, choice, gpu.target), CardPasses(gpu)
    bands = halves.bands(recipe).values()
    names = " and ".join(name for name in "ab" if problem.operands()[name][0].structure)
    return dataclasses.replace(
        inner,
        name=NAME,
        microseconds=inner.microseconds + sum(passes.microseconds(2 * band.size) for band in bands),
        reason=f"{inner.reason.removesuffix('; no copies')}; copies only the squares on the diagonal of "
        f"{names}",
        build=lambda: _Plan(recipe, inner.build(), passes),
    )


class _Plan:
    def __init__(self, recipe: Recipe, inner: Plan, passes: CardPasses) -> None:
        self._inner, self._own_bytes, self._bands = inner, 0, []
        for name, band in halves.bands(recipe).items():
            launch = passes.expand(band.side.shape, band.side.given, band.operand, band=True)
            self._bands.append((launch, (name == "a") != recipe.choice.swap, self._own_bytes))
            self._own_bytes += round_up(band.size, SCRATCH_ALIGNMENT)
        self.scratch_bytes = self._own_bytes + inner.scratch_bytes

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        for launch, is_of_a, offset in self._bands:
            launch(stream, a if is_of_a else b, scratch + offset)
        bands = [scratch + offset for _, _, offset in self._bands]
        self._inner.run((a, b, c, out, alpha, beta, scratch + self._own_bytes, stream, (*bands, *extras)))
