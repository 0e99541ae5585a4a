"""`gs.plan`: a product that is checked, chosen and compiled ahead of its calls."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.api.calls.options import Keywords, gather_call
from gemmsmith.api.plans.product_first import product_first
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import View
from gemmsmith.epilogue.tracing import trace
from gemmsmith.products.arguments import Arguments, gather
from gemmsmith.products.caller import Caller
from gemmsmith.products.fusion import Fusion, named_extras
from gemmsmith.products.request import Request, describe


def outline(view: object) -> str:
    if isinstance(view, View):
        kind = f"{view.structure} {view.dtype}" if view.structure else view.dtype
        return f"{kind} of shape {view.shape} on {view.device}"
    return "absent" if view is None else "a number"


def check_like(planned: Request, result: View, request: Request) -> None:
    """Raises unless the arrays have the shapes, types and device that a plan was made for."""
    pairs: dict[str, tuple[object, object]] = dict(
        zip("abc", zip(planned[:3], request[:3], strict=True), strict=True)
    )
    if request.out is not None:
        pairs["out"] = (result, request.out)
    for name, extra in request.extras.items():
        if getattr(extra, "shape", ()) or getattr(planned.extras[name], "shape", ()):
            pairs[name] = (planned.extras[name], extra)
    for name, (there, view) in pairs.items():
        if outline(there) != outline(view):
            retyped = isinstance(there, View) and isinstance(view, View) and there.dtype is not view.dtype
            error = ArgumentTypeError if retyped else ArgumentError
            raise error(f"in this plan {name} is {outline(there)}, but here it is {outline(view)}")


class Plan:
    """Call it like `matmul`, on operands with the shapes, types and device that it was made for.

    `alpha`, `beta`, `stream` and any extra that was a number default to those given then, and the result
    always has the same type. Other strides or alignments are planned when they first appear.
    """

    def __init__(self, arguments: Arguments, given: Keywords) -> None:
        self._request: Request = arguments.request.without_owners()
        self._result = describe(self._request, arguments.gpu).result
        self._options = (self._result.dtype, *given.options[1:])
        self._alpha, self._beta, self._stream = given.alpha, given.beta, given.stream
        self._epilogue, extras = given.epilogue, self._request.extras
        self._numbers = {name: value for name, value in extras.items() if not isinstance(value, View)}
        self._is_fused = given.epilogue is not None or bool(extras)
        self._context = contextvars.copy_context()
        self._caller = Caller(capacity=64, gather=self._gather)
        self._caller.prepare(arguments, (self._options, None))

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
        stream = self._stream if stream is None else stream
        fusion = None
        if self._is_fused or not (bias is epilogue_args is scale_a is scale_b is None):
            fusion = self._fusion(bias, epilogue_args, scale_a, scale_b)
        return public(self._caller.call(a, b, c, alpha, beta, out, stream, self._options, None, fusion))

    def __repr__(self) -> str:
        return f"<gemmsmith plan: {outline(self._request.a)} times {outline(self._request.b)}>"

    def _fusion(
        self, bias: Any, epilogue_args: Sequence[Any] | None, scale_a: Any, scale_b: Any, **more: Any
    ) -> Fusion | None:
        planned = self._request.extras
        extras = (
            self._numbers
            | more
            | named_extras(bias, () if epilogue_args is None else epilogue_args, scale_a, scale_b)
        )
        for name in sorted(extras.keys() ^ planned.keys()):
            there, here = outline(planned.get(name)), "given" if name in extras else "absent"
            raise ArgumentError(f"in this plan {name} is {there}, but here it is {here}")
        # Scales are applied in this order, so it decides the last bit.
        extras = {name: extras[name] for name in planned}
        if self._request.function is None:
            return Fusion(None, extras, self._request.ragged) if extras else None
        return Fusion(trace(self._epilogue, self._request.function.inputs - 1), extras, self._request.ragged)

    def _gather(self, *given: Any) -> Arguments:
        arguments: Arguments = self._context.copy().run(gather, *given)
        check_like(self._request, self._result, arguments.request)
        return arguments


@product_first
def plan(a: Any, b: Any, c: Any = None, **options: Any) -> Plan:
    """Prepares `matmul(a, b, c, ...)` without running it. A plan keeps no matrix alive."""
    return Plan(*gather_call("plan", a, b, c, options))
