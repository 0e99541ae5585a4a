"""What the plans of products, contractions and layers share: their steps, their copies and their checks."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol, Self

from gemmsmith.call.call import SCALARS, Call
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, Error
from gemmsmith.core.view import View
from gemmsmith.planner.steps import Step
from gemmsmith.runtime.gpu import Setting, using

# The combinations of strides, alignments and scalars that one plan remembers.
CAPACITY = 64
FIXED_OPTIONS = ("epilogue", "out_dtype", "precision", "batch_invariant", "impl", "device")


class Ready(Protocol):
    """Whatever runs a plan's calls."""

    @property
    def steps(self) -> tuple[Step, ...]: ...

    @property
    def scratch_bytes(self) -> int: ...


class Summary(NamedTuple):
    """`Ready`, for a plan that has no single runner."""

    steps: tuple[Step, ...] = ()
    scratch_bytes: int = 0


class BasePlan(ABC):
    """Copies share what has been planned. A deep one has its own defaults, which may be arrays."""

    _setting: Setting | None
    _stream: Any
    # For whatever a call leaves out.
    _defaults: dict[str, Any]
    # None after unpickling, until it is wanted.
    _prepared: Ready | None

    @property
    def steps(self) -> tuple[Step, ...]:
        """What a call with the planned strides runs. Each has a `name` and estimated `microseconds`."""
        return self._as_planned().steps

    @property
    def scratch_bytes(self) -> int:
        """The temporary memory that such a call borrows. For a layer, the most that one product does."""
        return self._as_planned().scratch_bytes

    @abstractmethod
    def _prepare(self) -> Ready:
        """The planned call, without any arrays."""

    def _as_planned(self) -> Ready:
        if self._prepared is None:
            with using(self._setting):
                self._prepared = self._prepare()
        return self._prepared

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        twin = self.__copy__()
        twin._defaults = copy.deepcopy(self._defaults, copies)
        return twin

    def _check_picklable(self) -> None:
        if self._stream is not None or (self._setting and self._setting.simulation):
            raise ArgumentTypeError(
                "a plan that was made with a stream or under gs.simulate cannot be pickled, since those "
                "exist only in this process"
            )


def check_format(state: Mapping[str, Any], current: int) -> None:
    if state["format"] != current:
        raise ArgumentError(f"this plan was pickled in format {state['format']}, by a newer gemmsmith")


def check_not_fixed(keywords: Mapping[str, Any], *also: str) -> None:
    for name in sorted(keywords.keys() & (*FIXED_OPTIONS, *also)):
        raise ArgumentTypeError(f"{name} is fixed when a plan is made")


def check_fits(planned: Call, result: View | None, given: Call, factors: Collection[str]) -> None:
    """Raises unless the shapes and types of an adopted call are as planned. It may add or leave out `out`."""
    terms = {**planned.terms, "out": result}
    for name in {**planned.without("out").terms, **given.terms}:
        there, here = terms.get(name), given.terms.get(name)
        # Among the others, a number and a 0-d array may stand for each other.
        is_array = name in (*factors, "c", "out") or any(
            x is None or getattr(x, "shape", ()) for x in (there, here)
        )
        if is_array and name not in SCALARS and in_words(there) != in_words(here):
            raise mismatch(name, there, here)


def mismatch(name: str, there: object, here: object) -> Error:
    """Each of the two is a view, a number or None."""
    is_retyped = isinstance(there, View) and isinstance(here, View) and there.dtype is not here.dtype
    kind = ArgumentTypeError if is_retyped else ArgumentError
    return kind(f"in this plan {name} is {in_words(there)}, but here it is {in_words(here)}")


def in_words(value: object) -> str:
    if isinstance(value, View):
        kind: object = f"{value.structure} {value.dtype}" if value.structure else value.dtype
        kind = value.quantization or kind
        return f"{kind} of shape {value.shape} on {value.device}"
    return "absent" if value is None else "a number"
