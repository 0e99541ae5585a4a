"""What `gs.explain` and `gs.plan` give for a layer. Both are about its forward pass without gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.arrays.registry import detached, to_view
from gemmsmith.arrays.storage import OWN
from gemmsmith.arrays.wrappers import leaving_unread
from gemmsmith.autodiff import direct
from gemmsmith.autodiff.entry import settled
from gemmsmith.autodiff.rehearsal import Rehearsal
from gemmsmith.call import rounding, routing
from gemmsmith.call.adopt import Adopted
from gemmsmith.call.call import Call, is_number
from gemmsmith.call.caller import prepared_for
from gemmsmith.call.outputs import has_outputs
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import View
from gemmsmith.dispatch.explanation import Explanation
from gemmsmith.planner.steps import Step
from gemmsmith.runtime.gpu import default_batch_invariant, default_precision, setting, using


def outlined(given: Call) -> Call:
    """A layer as a user called it, settled, and with views that keep no array alive."""
    call = settled(given, default_precision(), default_batch_invariant())
    if given.terms.get("out") is not None:
        call = call._replace(out_dtype=_view(given.terms["out"], "out").dtype)
    arrays = {name: x for name, x in call.terms.items() if name != "ignore_index"}
    return call.with_terms({name: _view(x, name) for name, x in arrays.items()})


def _view(x: Any, name: str) -> View:
    if is_number(x):
        raise ArgumentTypeError(f"{name} must be an array, not {type(x).__name__}")
    with leaving_unread(scalars=True):
        return to_view(detached(x), name)._replace(owner=None)


def _rehearsed(call: Call) -> list[Any]:
    device = call.terms["x"].device
    for name, view in call.views.items():
        if view.device != device:
            raise ArgumentError(f"x is on {device} but {name} is on {view.device}: move them to one device")
    return Rehearsal(call, device).calls


def products(call: Call) -> list[Adopted]:
    """Those of an outlined layer that multiply something."""
    adopted = (x for x in _rehearsed(call) if isinstance(x, Adopted) and x.call.kind not in routing.KINDS)
    # The loss adds up its tokens with products too.
    wanted = (x for x in adopted if "labels" not in call.terms or has_outputs(x.call))
    return [x for x in wanted if 0 not in x.call.terms["a"].shape]


@dataclass(frozen=True, repr=False)
class LayerExplanation(Explanation):
    """The fields that a product has are those of the one that should take longest."""

    products: tuple[Explanation, ...] = ()

    def __repr__(self) -> str:
        lines = []
        for number, each in enumerate(self.products, 1):
            lines += [
                f"product {number} of {len(self.products)}",
                *(f"  {x}" for x in str(each).splitlines()),
            ]
        return "\n".join(lines) or "there is nothing to multiply"


def explained(call: Call, explain: Callable[[Adopted], Explanation]) -> Explanation:
    found = tuple(map(explain, products(call)))
    served = [each for each in found if each.candidates]
    main = max(served, key=lambda each: each.candidates[0].microseconds or 0, default=None)
    main = main or Explanation("blas" if call.terms["x"].device.kind == "cpu" else "tile")
    return LayerExplanation(**{x.name: getattr(main, x.name) for x in fields(Explanation)}, products=found)


class LayerPlan:
    """Call it with the layer's arrays, in the shapes, types and device that it was made for.

    Its kernels are built, and all options but `out` and `stream` are fixed.
    """

    def __init__(self, call: Call, stream: Any) -> None:
        self._call, self._setting, self._stream = call, setting(), stream
        self._prepared: list[Any] | None = self._prepare()

    def _as_planned(self) -> list[Any]:
        self._prepared = self._prepared or self._prepare()
        return self._prepared

    def _prepare(self) -> list[Any]:
        def prepared(x: Any) -> Any:
            if not isinstance(x, Adopted):
                return rounding.prepared(*x)[0]
            return prepared_for(x.call, OWN, x.gpu)

        with using(self._setting):
            return list(map(prepared, _rehearsed(self._call)))

    @property
    def steps(self) -> tuple[Step, ...]:
        """What a call with the planned strides runs. Each has a `name` and estimated `microseconds`."""
        return tuple(step for each in self._as_planned() for step in each.steps)

    @property
    def scratch_bytes(self) -> int:
        """The most that one of its products borrows, beside the arrays that pass between them."""
        return max((each.scratch_bytes for each in self._as_planned()), default=0)

    def __call__(self, *arrays: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        planned = self._call
        given = dict(zip(planned.views, arrays, strict=False))
        if len(arrays) + len(named) != len(planned.views) or {*given, *named} != planned.views.keys():
            raise ArgumentTypeError(f"this plan takes the arrays {', '.join(planned.views)}")
        if out is not None and "labels" in planned.terms:
            raise ArgumentTypeError("gs.linear_cross_entropy has no option 'out'")
        call = planned._replace(marks={}).with_terms(given | named | ({} if out is None else {"out": out}))
        here = outlined(call.without("out"))
        for name in planned.views:
            if (wanted := _in_words(planned, name)) != (found := _in_words(here, name)):
                is_retyped = planned.terms[name].shape == here.terms[name].shape
                kind = ArgumentTypeError if is_retyped else ArgumentError
                raise kind(f"in this plan {name} is {wanted}, but here it is {found}")
        with using(self._setting):
            return public(direct.layer(call._replace(stream=self._stream if stream is None else stream)))

    def __repr__(self) -> str:
        return f"<gemmsmith plan: {self._call.kind} of {_in_words(self._call, 'x')}>"

    def __getstate__(self) -> dict[str, Any]:
        if self._stream is not None or (self._setting and self._setting.simulation):
            raise ArgumentTypeError(
                "a plan that was made with a stream or under gs.simulate cannot be pickled, since those "
                "exist only in this process"
            )
        return {"call": self._call}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._call, self._setting, self._stream, self._prepared = state["call"], None, None, None


def _in_words(call: Call, name: str) -> str:
    view = call.terms[name]
    return f"{call.quantization(name) or view.dtype} of shape {view.shape} on {view.device}"
