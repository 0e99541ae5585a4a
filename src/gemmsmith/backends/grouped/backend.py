"""What each family offers for a ragged problem."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gemmsmith.backends.protocol import Candidate, Family, Knobs, Offer, Refusal
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.runtime.gpu import Gpu

_LONGEST = 1 << 30


@dataclass(frozen=True)
class RaggedBackend:
    family: Family

    def candidates(self, problem: RaggedProblem, gpu: Gpu | None = None) -> list[Offer]:
        if gpu is None:
            from gemmsmith.backends.grouped import host

            return host.candidates(problem)
        if refusal := self._refusal(problem):
            return [refusal]
        return [each.candidate(problem, gpu) for each in _implementations().values()]

    def restore(self, problem: RaggedProblem, gpu: Gpu | None, name: str, knobs: Knobs) -> Offer:
        if gpu is None:
            from gemmsmith.backends.grouped import host

            return host.restore(problem, name, knobs)
        return self._refusal(problem) or _restore(problem, gpu, name, knobs)

    def variants(self, problem: RaggedProblem, gpu: Gpu) -> list[Candidate]:
        """Implementations that are far slower by their estimates are left out."""
        offers = (
            self.restore(problem, gpu, name, knobs)
            for name, each in _implementations().items()
            for knobs in each.variants(problem, gpu)
        )
        able = [offer for offer in offers if isinstance(offer, Candidate)]
        return [each for each in able if all(each.microseconds <= 4 * other.microseconds for other in able)]

    def _refusal(self, problem: RaggedProblem) -> Refusal | None:
        if self.family == "cublas":
            return Refusal("cublas", "gemm", "cuBLAS needs the sizes of the groups on the host")
        if max(problem.length, problem.groups) > _LONGEST:
            return Refusal("tile", "tile", f"there are more than {_LONGEST:,} rows or groups")
        return None


def _implementations() -> dict[str, Any]:
    from gemmsmith.backends.grouped import plain, tensor_cores

    return {each.NAME: each for each in (tensor_cores, plain)}


def _restore(problem: RaggedProblem, gpu: Gpu, name: str, knobs: Knobs) -> Offer:
    if name not in _implementations():
        return Refusal("tile", name, "no ragged implementation has that name")
    offer: Offer = _implementations()[name].restore(problem, gpu, knobs)
    return offer
