"""What `gs.plan` gives: products that are checked, chosen and compiled ahead of their calls.

A plan only fills in what its call leaves out. From there on it takes the same way as the product itself.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.array import public
from gemmsmith.api.base_plan import (
    CAPACITY,
    FIXED_OPTIONS,
    BasePlan,
    Ready,
    Summary,
    check_fits,
    check_format,
    check_not_fixed,
    in_words,
    mismatch,
)
from gemmsmith.api.lists import grouped_matmul
from gemmsmith.api.structured import adjoint
from gemmsmith.arrays.storage import OWN
from gemmsmith.call.adopt import Adopted, adopt
from gemmsmith.call.call import FACTORS, SCALARS, Call, Options, is_number, parse_call, split_list
from gemmsmith.call.caller import Caller, prepared_for
from gemmsmith.call.grouped import ListCaller, PreparedList, adopt_list, parse_list
from gemmsmith.call.offload import Offload, OffloadCaller
from gemmsmith.call.outputs import (
    has_outputs,
    out_names,
    outputs_of,
    separated,
)
from gemmsmith.call.sharing import Listed, naming
from gemmsmith.call.small_blocks import adopted_as_blocks, as_blocks
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import View
from gemmsmith.dispatch.ranking import Pin
from gemmsmith.runtime.gpu import Setting, gpu_for, setting, using

# Of a pickled plan's state. `api.stored` migrates that of format 1.
FORMAT = 2
_ONE = 1


class _Outline(NamedTuple):
    """One planned product. It keeps no array alive."""

    call: Call
    result: View

    def fitted(self, adopted: Adopted) -> Adopted:
        """With the planned type of result and pin. Raises unless its shapes and types are as planned."""
        given = adopted.call
        # A call with several outputs checks each `out` itself.
        checked = given.without(*out_names(given)) if has_outputs(given) else given
        check_fits(self.call, self.result, checked, FACTORS)
        # A zero drops the product, and with it the kernel that was pinned for it.
        is_dropped = given.terms["alpha"] == 0 and self.call.terms["alpha"] != 0
        pin = None if is_dropped else self.call.pin
        return adopted._replace(call=given._replace(out_dtype=self.result.dtype, pin=pin))


class _Planned(BasePlan):
    """What plans of every kind of product have in common."""

    def __init__(self, products: list[Adopted], options: Mapping[str, Any], pin: Pin | None) -> None:
        self._fixed = {name: options[name] for name in FIXED_OPTIONS if name in options}
        self._setting, self._stream, self._pin = setting(), options.get("stream"), pin
        self._start()
        self._prepared, self._defaults = None, {}
        self._outlines: list[_Outline] = []

    @abstractmethod
    def _start(self) -> None:
        """Makes its caller, which remembers nothing yet."""

    def __getstate__(self) -> dict[str, Any]:
        self._check_picklable()
        settled = (
            {"batch_invariant": self._outlines[0].call.options.batch_invariant} if self._outlines else {}
        )
        return {
            "format": FORMAT,
            "products": [
                (x.kind, dict(x.terms), x.options[:3], x.function, result) for x, result in self._outlines
            ],
            "fixed": self._fixed | settled,
            "defaults": self._defaults,
            "mode": self._setting and self._setting.precision,
            "pin": self._pin and tuple(self._pin),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, FORMAT)
        self._fixed, self._defaults = state["fixed"], state["defaults"]
        self._pin, self._stream, self._prepared = state["pin"] and Pin(*state["pin"]), None, None
        self._setting = state["mode"] and Setting(precision=state["mode"])
        self._outlines = [
            _Outline(
                Call(kind, terms, {}, Options(*options), function, result.dtype, None, self._pin), result
            )
            for kind, terms, options, function, result in state["products"]
        ]
        self._start()


class _Single(_Planned):
    """The plan of one product."""

    def __init__(self, products: list[Adopted], options: Mapping[str, Any], pin: Pin | None) -> None:
        super().__init__(products, options, pin)
        (adopted,) = products
        # Under the key that its own calls have, which name no type of result.
        adopted = adopted._replace(stand_ins=adopted.stand_ins._replace(out_dtype=None))
        self._prepared = prepared = (self._offloader or self._caller).prepare(adopted, None)[0]
        self._outlines = [_Outline(prepared.call, prepared.result)]
        self._defaults = {name: x for name, x in prepared.call.epilogue_inputs.items() if is_number(x)}
        self._defaults |= {"alpha": options.get("alpha", _ONE), "beta": options.get("beta")}
        self._note_form()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_form()

    def _note_form(self) -> None:
        """For `Caller.matmul`, if the plan adds nothing to the factors of a call."""
        added = [name for name, x in self._defaults.items() if x is not (_ONE if name == "alpha" else None)]
        is_bare = not added and self._stream is None and self._outlines[0].call.function is None
        self._bare_form = (self._options, None, None) if is_bare and not self._offloader else None

    def __repr__(self) -> str:
        terms = self._outlines[0].call.terms
        return f"<gemmsmith plan: {in_words(terms['a'])} times {in_words(terms['b'])}>"

    def _start(self) -> None:
        fixed, self._caller = self._fixed, Caller(CAPACITY, self._adopt)
        self._offloader = OffloadCaller(fixed["device"], self._adopt) if "device" in fixed else None
        self._options = fixed.get("precision"), fixed.get("batch_invariant"), fixed.get("impl"), None

    def _prepare(self) -> Ready:
        call, result = self._outlines[0]
        if "device" in self._fixed:
            return Offload(call, self._fixed["device"])
        return prepared_for(call, OWN, gpu_for(result.device))

    def _adopt(self, call: Call) -> Adopted:
        with using(self._setting):
            return self._outlines[0].fitted(adopt(call))

    def _run(self, operands: tuple[Any, Any, Any, Any], *anew: Any) -> Any:
        """`operands` are `a`, `b`, `c` and the ends, and `anew` a call's keywords in their order."""
        alpha, beta, bias, arguments, scale_a, scale_b, out, stream = anew
        default, planned = self._defaults.get, self._outlines[0].call
        arguments = () if arguments is None else arguments
        if planned.function is not None and isinstance(arguments, tuple | list):
            arguments = (*arguments, *map(self._number, planned.argument_names[len(arguments) :]))
        call = parse_call(
            planned.kind,
            *operands,
            default("alpha") if alpha is None else alpha,
            default("beta") if beta is None else beta,
            default("bias") if bias is None else bias,
            self._fixed.get("epilogue"),
            arguments,
            default("scale_a") if scale_a is None else scale_a,
            default("scale_b") if scale_b is None else scale_b,
            out,
            None,
            *self._options[:3],
            self._stream if stream is None else stream,
            takes_outputs := has_outputs(planned),
        )
        if not takes_outputs:
            return public((self._offloader or self._caller).run(call, None))
        if not has_outputs(call) or len(outputs_of(call).parts) != len(outputs_of(planned).parts):
            raise ArgumentError("the epilogue no longer returns the outputs that this plan was made for")
        call, outs = separated(call)
        results = tuple(map(public, self._caller.run_outputs(call._replace(out_dtype=None), outs, None)))
        return results if outputs_of(call).is_tuple else results[0]

    def _number(self, name: str) -> Any:
        if name not in self._defaults:
            raise mismatch(name, self._outlines[0].call.terms[name], None)
        return self._defaults[name]


class Plan(_Single):
    """Call it like `matmul`, on operands with the shapes, types and device that it was made for.

    `alpha`, `beta`, `stream` and whatever else was a number default to those given then, and the result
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
        is_bare = c is alpha is beta is bias is epilogue_args is scale_a is scale_b is stream is None
        if is_bare and self._bare_form is not None:
            result = self._caller.matmul(a, b, None, out, self._bare_form)
            return public(result) if out is None else out
        return self._run((a, b, c, None), alpha, beta, bias, epilogue_args, scale_a, scale_b, out, stream)


class GramPlan(Plan):
    """Call it like `gram`. It takes what a `Plan` takes."""

    def __call__(self, a: Any, c: Any = None, **anew: Any) -> Any:  # type: ignore[override]
        return super().__call__(a, adjoint(a), c, **anew)


class RaggedPlan(_Single):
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
        return self._run((x, other, c, ends), alpha, beta, bias, epilogue_args, scale_a, scale_b, out, stream)


class GroupedPlan(_Planned):
    """Call it like `grouped_matmul`, on lists of the same shapes and types. It takes what a `Plan` takes."""

    # The outline of a list of small blocks, if that is what was planned.
    _blocks: object = None

    def __init__(self, products: list[Adopted], options: Mapping[str, Any], pin: Pin | None) -> None:
        super().__init__(products, options, pin)
        self._defaults = {name: x for name, x in options.items() if _is_kept(name, x)}
        if products:
            blocks = adopted_as_blocks(products, options)
            self._blocks = blocks and blocks.outline
            self._prepared = prepared = self._caller.prepare(products, None)[0]
            self._outlines = [_Outline(product.call, product.result) for product in prepared.products]

    def __call__(
        self, a_list: Sequence[Any], b_list: Sequence[Any], c_list: Any = None, **anew: Any
    ) -> list[Any]:
        check_not_fixed(anew)
        given = {"stream": self._stream} | {name: value for name, value in anew.items() if value is not None}
        options = self._defaults | given | self._fixed
        blocks = as_blocks(a_list, b_list, c_list, options) if self._blocks else None
        if blocks and blocks.outline == self._blocks:
            return blocks.run(grouped_matmul)
        products = split_list(a_list, b_list, c_list, options)
        if len(products) != len(self._outlines):
            raise ArgumentError(
                f"this plan has {len(self._outlines)} products, but here there are {len(products)}"
            )
        return list(map(public, self._caller.run(parse_list(products), None)))

    def __repr__(self) -> str:
        return f"<gemmsmith plan: {len(self._outlines)} grouped products>"

    def _start(self) -> None:
        # A product's place decides its shapes and the type of its result, so none is reused elsewhere.
        self._caller = ListCaller(CAPACITY, self._adopt, recombines=False)

    def _prepare(self) -> Ready:
        products = [Listed(call, OWN, gpu_for(result.device)) for call, result in self._outlines]
        return PreparedList(products) if products else Summary()

    def _adopt(self, calls: Sequence[Call]) -> list[Adopted]:
        with using(self._setting):
            products = adopt_list(calls)
        for place, outline in enumerate(self._outlines):
            with naming(place):
                products[place] = outline.fitted(products[place])
        return products


def _is_kept(name: str, value: Any) -> bool:
    """A plan keeps its scalars, but no matrix."""

    def is_numbers(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_numbers, value))
        return value is None or isinstance(value, int | float | complex | np.number)

    return name in SCALARS or (name != "stream" and is_numbers(value))
