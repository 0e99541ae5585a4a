"""What each family offers for a ragged problem."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.backends.protocol import Candidate, Family, Knobs, Offer, Refusal
from gemmsmith.backends.tile.implementation import Implementation, offers, restore_named, worth_racing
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
        return offers(_implementations(), problem, gpu)

    def restore(self, problem: RaggedProblem, gpu: Gpu | None, name: str, knobs: Knobs) -> Offer:
        if gpu is None:
            from gemmsmith.backends.grouped import host

            return host.restore(problem, name, knobs)
        return self._refusal(problem) or restore_named(_implementations(), problem, gpu, name, knobs)

    def variants(self, problem: RaggedProblem, gpu: Gpu) -> list[Candidate]:
        return [] if self._refusal(problem) else worth_racing(_implementations(), problem, gpu)

    def _refusal(self, problem: RaggedProblem) -> Refusal | None:
        if self.family == "cublas":
            return Refusal("cublas", "gemm", "cuBLAS needs the sizes of the groups on the host")
        if max(problem.length, problem.groups) > _LONGEST:
            return Refusal("tile", "tile", f"there are more than {_LONGEST:,} rows or groups")
        return None


def _implementations() -> tuple[Implementation[RaggedProblem], ...]:
    """A product on the CPU imports nothing of the GPU's."""
    from gemmsmith.backends.grouped import plain, split, tensor_cores

    return tensor_cores, split, plain
