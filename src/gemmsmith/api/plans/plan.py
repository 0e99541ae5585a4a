"""Products that are checked, chosen and compiled ahead of their calls.

A plan only fills in what its call leaves out. From there on it takes the same way as the product itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.api.calls.options import Keywords
from gemmsmith.api.calls.structured import adjoint
from gemmsmith.api.plans.fixed import Outline, Place, mismatch
from gemmsmith.core.view import View
from gemmsmith.products.arguments import Arguments, gather
from gemmsmith.products.caller import Caller
from gemmsmith.products.fusion import Fusion, argument_name, fusion_of, in_groups
from gemmsmith.products.request import describe
from gemmsmith.runtime.gpu import setting, using


class _Planned:
    def __init__(self, arguments: Arguments, given: Keywords) -> None:
        request = arguments.request.without_owners()
        self._outline = Outline(request, describe(request, arguments.gpu).result)
        self._place = Place(setting(), given.stream)
        self._options = given._replace(out_dtype=self._outline.result.dtype).options
        self._alpha, self._beta, self._epilogue = given.alpha, given.beta, given.epilogue
        self._argument_names = [argument_name(place) for place in range(len(given.epilogue_args))]
        self._numbers = {name: x for name, x in request.extras.items() if not isinstance(x, View)}
        self._is_fused = arguments.fusion is not None
        self._caller = Caller(capacity=64, gather=self._gather)
        self._caller.prepare(arguments, self._options, None)

    def __repr__(self) -> str:
        return f"<gemmsmith plan: {self._outline}>"

    def _fusion(self, bias: Any, epilogue_args: Any, scale_a: Any, scale_b: Any) -> Fusion | None:
        numbers = self._numbers
        arguments = () if epilogue_args is None else epilogue_args
        if isinstance(arguments, tuple | list):
            arguments = (*arguments, *map(self._number, self._argument_names[len(arguments) :]))
        return fusion_of(
            numbers.get("bias") if bias is None else bias,
            self._epilogue,
            arguments,
            numbers.get("scale_a") if scale_a is None else scale_a,
            numbers.get("scale_b") if scale_b is None else scale_b,
        )

    def _number(self, name: str) -> Any:
        if name not in self._numbers:
            raise mismatch(name, self._outline.request.extras[name], None)
        return self._numbers[name]

    def _gather(self, *given: Any) -> Arguments:
        with using(self._place.setting):
            arguments = gather(*given)
        self._outline.check(arguments.request)
        return arguments


class Plan(_Planned):
    """Call it like `matmul`, on operands with the shapes, types and device that it was made for.

    `alpha`, `beta`, `stream` and any extra that was a number default to those given then, and the result
    always has the same type. Other strides or alignments are planned when they first appear.
    """

    def __call__(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        bias: Any = None,
        epilogue_args: Sequence[Any] | None = None,
        scale_a: Any = None,
        scale_b: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        alpha = self._alpha if alpha is None else alpha
        beta = self._beta if beta is None else beta
        stream = self._place.stream if stream is None else stream
        fusion = None
        if self._is_fused or not (bias is epilogue_args is scale_a is scale_b is None):
            fusion = self._fusion(bias, epilogue_args, scale_a, scale_b)
        result = self._caller.call(a, b, c, alpha, beta, out, stream, self._options, None, fusion)
        return public(result) if out is None else out


class GramPlan:
    """Call it like `gram`. It takes what a `Plan` takes."""

    def __init__(self, arguments: Arguments, given: Keywords) -> None:
        self._plan = Plan(arguments, given)

    def __call__(self, a: Any, c: Any = None, **anew: Any) -> Any:
        return self._plan(a, adjoint(a), c, **anew)

    def __repr__(self) -> str:
        return repr(self._plan)


class RaggedPlan(_Planned):
    """Call it like the product that it was made for. The values of the ends may change from call to call."""

    def __call__(
        self,
        x: Any,
        other: Any,
        ends: Any,
        /,
        *,
        c: Any = None,
        alpha: Any = None,
        beta: Any = None,
        bias: Any = None,
        epilogue_args: Sequence[Any] | None = None,
        scale_a: Any = None,
        scale_b: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        alpha = self._alpha if alpha is None else alpha
        beta = self._beta if beta is None else beta
        stream = self._place.stream if stream is None else stream
        axis = self._outline.request.ragged
        assert axis is not None
        fusion = in_groups(self._fusion(bias, epilogue_args, scale_a, scale_b), ends, axis)
        return public(self._caller.call(x, other, c, alpha, beta, out, stream, self._options, None, fusion))
