"""Offers each family's ways to compute a structured problem.

They have the names of its dense ways, or a routine's.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.backends.protocol import Backend, Candidate, Family, Knobs, Offer, Refusal
from gemmsmith.backends.structured import routines
from gemmsmith.backends.structured.expansion import Expansion
from gemmsmith.backends.structured.passes import Passes
from gemmsmith.backends.structured.table import kind_of
from gemmsmith.core import dtypes
from gemmsmith.core.problem import Problem
from gemmsmith.runtime.gpu import Gpu

_DIAGONAL = "diagonal"


class StructuredBackend:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._dense: Backend = importlib.import_module(f"gemmsmith.backends.{family}.backend")

    def candidates(self, problem: Problem, gpu: Gpu | None) -> list[Offer]:
        in_place = [_stored().candidate(problem, gpu)] if self._reads_halves(problem) else []
        expanded = self._through_dense(problem, gpu, lambda whole: self._dense.candidates(whole, gpu))
        return self._own(problem, gpu) + in_place + expanded

    def variants(self, problem: Problem, gpu: Gpu) -> list[Offer]:
        in_place: list[Offer] = _stored().variants(problem, gpu) if self._reads_halves(problem) else []
        return in_place + self._through_dense(problem, gpu, lambda whole: self._dense.variants(whole, gpu))

    def restore(self, problem: Problem, gpu: Gpu | None, name: str, knobs: Knobs) -> Offer:
        offers = [offer for offer in self._own(problem, gpu) if offer.name == name and not knobs]
        if self._reads_halves(problem) and name == _stored().NAME:
            offers = [_stored().restore(problem, gpu, knobs)]
        if not offers:
            offers = self._through_dense(
                problem, gpu, lambda whole: [self._dense.restore(whole, gpu, name, knobs)]
            )
        unknown = Refusal(self._family, name, "it would multiply the zeros of a diagonal operand")
        return next(iter(offers), unknown)

    def _reads_halves(self, problem: Problem) -> bool:
        return (
            self._family == "tile"
            and bool(problem.a.structure or problem.b.structure)
            and not _diagonals(problem)
        )

    def _own(self, problem: Problem, gpu: Gpu | None) -> list[Offer]:
        passes, vendor = _passes(gpu), _vendor(self._family, gpu)
        offers = [] if vendor is None else routines.offers(problem, vendor, passes)
        if _diagonals(problem) and self._family != "cublas":
            offers.append(self._diagonal(problem, passes))
        return offers

    def _diagonal(self, problem: Problem, passes: Passes) -> Offer:
        expansion = Expansion(problem, kept=_diagonals(problem))
        time = passes.microseconds(problem.bytes_moved)
        reason = "one pass that scales rows or columns; no copies"
        candidate = Candidate(
            self._family, _DIAGONAL, {}, time, reason, lambda: passes.scale(expansion.problem)
        )
        return expansion.around(candidate, passes)

    def _through_dense(
        self, problem: Problem, gpu: Gpu | None, ask: Callable[[Problem], Sequence[Offer]]
    ) -> list[Offer]:
        if _diagonals(problem):
            return []
        expansion, passes = Expansion(problem), _passes(gpu)
        mirror = _is_hermitian(problem) and not self._sums_alike(problem)
        return [expansion.around(offer, passes, mirror=mirror) for offer in ask(expansion.problem)]

    def _sums_alike(self, problem: Problem) -> bool:
        """Whether elements (i, j) and (j, i) of a gram product add the same terms in the same order."""
        return self._family == "tile" and not (
            problem.product.is_complex or problem.product is dtypes.float32
        )


def _diagonals(problem: Problem) -> list[str]:
    return [name for name, operand in (("a", problem.a), ("b", problem.b)) if kind_of(operand) == "diagonal"]


def _is_hermitian(problem: Problem) -> bool:
    """Whether the result is, so that its halves should agree to the last bit."""
    scales_evenly = problem.alpha == "one" or not problem.product.is_complex
    return problem.pattern.gram and scales_evenly and problem.c is None and not problem.is_fused


def _stored() -> Any:
    """A product on the CPU imports nothing of the GPU's."""
    return importlib.import_module("gemmsmith.backends.structured.stored")


def _passes(gpu: Gpu | None) -> Passes:
    if gpu is None:
        from gemmsmith.backends.structured.host import HostPasses

        return HostPasses()
    from gemmsmith.backends.structured.card import CardPasses

    return CardPasses(gpu)


def _vendor(family: Family, gpu: Gpu | None) -> routines.Vendor | None:
    if gpu is None:
        from gemmsmith.backends.structured.host import Blas

        return Blas()
    from gemmsmith.backends.structured.card import Cublas

    return Cublas(gpu) if family == "cublas" else None
