"""Matrices of which only a part is stored, and the work that knowing so can save."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

Kind = Literal["symmetric", "hermitian", "triangular", "diagonal"]
Triangle = Literal["lower", "upper"]


def opposite(triangle: Triangle) -> Triangle:
    return "upper" if triangle == "lower" else "lower"


@dataclass(frozen=True, slots=True)
class Structure:
    """Says which elements of a square matrix count. The others may hold anything."""

    kind: Kind
    # The triangle that is stored, with the diagonal. A diagonal matrix is always "lower".
    uplo: Triangle = "lower"
    # Whether a triangular matrix has ones on its diagonal, whatever is stored there.
    unit: bool = False

    def transposed(self) -> Structure:
        return self if self.kind == "diagonal" else replace(self, uplo=opposite(self.uplo))

    def __str__(self) -> str:
        return self.kind if self.kind == "diagonal" else f"{'unit ' * self.unit}{self.uplo} {self.kind}"


@dataclass(frozen=True, slots=True)
class Pattern:
    """Facts about the values of a product's operands. A plan that ignores them is still right."""

    # The triangle outside which the operand holds real zeros.
    a: Triangle | None = None
    b: Triangle | None = None
    # Whether `b` is the conjugate transpose of `a`, so that the sums mirror each other. On the CPU it may
    # also be the plain transpose of a complex `a`.
    gram: bool = False

    def transposed(self) -> Pattern:
        return Pattern(self.b and opposite(self.b), self.a and opposite(self.a), self.gram)

    def __bool__(self) -> bool:
        return bool(self.a or self.b or self.gram)
