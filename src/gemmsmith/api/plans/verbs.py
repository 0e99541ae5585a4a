"""`gs.explain`, `gs.plan` and `gs.tune`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from gemmsmith.api.calls.grouped import grouped_matmul
from gemmsmith.api.calls.matmul import matmul
from gemmsmith.api.calls.ragged import ragged_matmul, ragged_outer
from gemmsmith.api.calls.structured import gram
from gemmsmith.api.plans import single
from gemmsmith.api.plans.grouped import about_grouped
from gemmsmith.arrays.wrappers import leaving_unread
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.dispatch.explanation import Explanation
from gemmsmith.products.arguments import Arguments

_Result = TypeVar("_Result")


class Subject(Protocol):
    """A call of a product that has been checked, and is not going to run."""

    def explain(self) -> Explanation: ...

    def plan(self) -> Any: ...

    def to_tune(self) -> list[Arguments]:
        """The products in it for which there is a choice to measure."""


# Each takes the name of the public function, for its messages, and then the product's own arguments.
_SUBJECTS: dict[Callable[..., Any], Callable[..., Subject]] = {
    matmul: single.about_matmul,
    gram: single.about_gram,
    ragged_matmul: single.about_ragged_matmul,
    ragged_outer: single.about_ragged_outer,
    grouped_matmul: about_grouped,
}


def _of_any_product(verb: Callable[[Subject], _Result]) -> Callable[..., _Result]:
    """The public function takes a product and its arguments, or those of `matmul` alone."""

    @functools.wraps(verb)
    def function(*arguments: Any, **options: Any) -> _Result:
        product, *operands = arguments if arguments and callable(arguments[0]) else (matmul, *arguments)
        about = next((about for known, about in _SUBJECTS.items() if known is product), None)
        if about is None:
            raise ArgumentTypeError(
                f"gs.{verb.__name__} takes an array or a product such as gs.matmul first, not {product!r}"
            )
        try:
            inspect.signature(about).bind(verb.__name__, *operands, **options)
        except TypeError as error:
            raise ArgumentTypeError(f"gs.{verb.__name__} of {product.__name__}: {error}") from None
        # A plan keeps its numbers.
        with leaving_unread(scalars=verb.__name__ == "explain"):
            subject = about(verb.__name__, *operands, **options)
        return verb(subject)

    # What `help` and `inspect.signature` show.
    usual = inspect.signature(functools.partial(single.about_matmul, verb.__name__))
    vars(function)["__signature__"] = usual.replace(return_annotation=verb.__annotations__["return"])
    return function


@_of_any_product
def explain(call: Subject) -> Explanation:
    """Says how `matmul` would serve these arguments, and why, without compiling or running anything.

    Another product may come first, as in `explain(gs.gram, a)`.
    """
    return call.explain()


@_of_any_product
def plan(call: Subject) -> Any:
    """Prepares `matmul(a, b, c, ...)` without running it. A plan keeps no matrix alive.

    Another product may come first, as in `plan(gs.ragged_matmul, x, w, ends)`.
    """
    return call.plan()


@_of_any_product
def tune(call: Subject) -> Any:
    """Measures every way to compute `matmul(a, b, c, ...)`, stores the fastest, and returns its plan.

    The arrays only describe the problem: they are neither read nor written. Later calls with the same or a
    nearly equal description use the winner, in this process and in new ones. Another product may come first.
    """
    # The tuner is slow to import.
    from gemmsmith.api.plans.measuring import measure

    for arguments in call.to_tune():
        measure(arguments)
    return call.plan()
