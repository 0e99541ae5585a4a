"""What a user may force in place of the planner's choice: a family of algorithms, or one with its knobs."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args

from gemmsmith.core.errors import ArgumentError

Family = Literal["tile", "cublas", "blas"]
FAMILIES: tuple[Family, ...] = get_args(Family)


class Pin(NamedTuple):
    """A user's own choice of algorithm and of some of its knobs."""

    # As `gs.explain` names it, with or without its family. None stands for the best that has those knobs.
    kernel: str | None
    knobs: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        given = (("kernel", self.kernel), ("knobs", dict(self.knobs)))
        return ", ".join(f"{name}={value!r}" for name, value in given if value)


def check_impl(impl: Any) -> Family | None:
    if impl is not None and not (isinstance(impl, str) and impl in FAMILIES):
        raise ArgumentError(f"impl must be None or one of {', '.join(map(repr, FAMILIES))}, not {impl!r}")
    return impl
