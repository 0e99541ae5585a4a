"""What the two passes around an expert layer compute. A choice is one of a token's ids."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Operand


class Routing(NamedTuple):
    """A stable sort of the choices by their experts, into one table of int32 with these sections:

    | Section | For each | Holds |
    |---|---|---|
    | `ends` | Expert | Where its rows end, as a ragged product takes them |
    | `tokens` | Row | Its token |
    | `order` | Row | Its choice |
    | `places` | Choice | Its row |

    A choice that names no expert has the place -1, and the rows past the last end have -1 too.
    """

    experts: int
    # The shape of the ids.
    tokens: int
    per_token: int

    @property
    def choices(self) -> int:
        return self.tokens * self.per_token

    @property
    def sections(self) -> dict[str, tuple[int, int]]:
        """Where each starts and stops."""
        edges = [0, *(self.experts + number * self.choices for number in range(4))]
        return {
            name: (edges[n], edges[n + 1]) for n, name in enumerate(("ends", "tokens", "order", "places"))
        }

    @property
    def length(self) -> int:
        return self.experts + 3 * self.choices


class Combination(NamedTuple):
    """`out[t]` is the sum over j of `weights[t, j] * rows[places[t, j]]`, made in that order.

    A place outside `rows` adds nothing, whatever its weight is. With one term and no weights it is a gather.
    """

    # `out` is (height, width), `rows` (length, width), and `places` and `weights` (height, terms).
    height: int
    terms: int
    length: int
    width: int
    out: Operand
    rows: Operand
    places: Operand
    weights: Operand | None
    accumulator: DType
    negated: bool = False

    @property
    def bytes_moved(self) -> int:
        return self.height * self.width * (self.terms * self.rows.dtype.itemsize + self.out.dtype.itemsize)
