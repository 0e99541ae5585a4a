"""What is fixed when a plan is made: where it runs, and the shapes and types of its arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, Error
from gemmsmith.core.view import View
from gemmsmith.products.request import Request
from gemmsmith.runtime.gpu import Setting


@dataclass(frozen=True)
class Place:
    """A copy of a plan stays in the same simulation and on the same stream."""

    setting: Setting | None
    stream: Any

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> object:
        if self.stream is not None or (self.setting and self.setting.simulation):
            raise ArgumentTypeError(
                "a plan that was made with a stream or under gs.simulate cannot be pickled, since those "
                "exist only in this process"
            )
        return vars(self)


class Outline(NamedTuple):
    """One planned product. It keeps no array alive."""

    request: Request
    result: View

    def check(self, request: Request) -> None:
        """Raises unless the same arrays are there, with the planned shapes, types and device."""
        planned = self.request
        pairs: dict[str, tuple[object, object]] = {
            "a": (planned.a, request.a),
            "b": (planned.b, request.b),
            "c": (planned.c, request.c),
        }
        if request.out is not None:
            pairs["out"] = self.result, request.out
        for name in {**planned.extras, **request.extras}:
            pair = planned.extras.get(name), request.extras.get(name)
            # A number and a 0-d array may stand for each other.
            if any(extra is None or getattr(extra, "shape", ()) for extra in pair):
                pairs[name] = pair
        for name, (there, here) in pairs.items():
            if _in_words(there) != _in_words(here):
                raise mismatch(name, there, here)

    def __str__(self) -> str:
        return f"{_in_words(self.request.a)} times {_in_words(self.request.b)}"


def mismatch(name: str, there: object, here: object) -> Error:
    """Each of the two is a view, a number or None."""
    is_retyped = isinstance(there, View) and isinstance(here, View) and there.dtype is not here.dtype
    kind = ArgumentTypeError if is_retyped else ArgumentError
    return kind(f"in this plan {name} is {_in_words(there)}, but here it is {_in_words(here)}")


def _in_words(value: object) -> str:
    if isinstance(value, View):
        kind = f"{value.structure} {value.dtype}" if value.structure else value.dtype
        return f"{kind} of shape {value.shape} on {value.device}"
    return "absent" if value is None else "a number"
