"""`gs.explain`, `gs.plan` and `gs.precompile` of a layer's forward pass without gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.api.base_plan import BasePlan, Summary, check_fits, in_words
from gemmsmith.arrays.registry import detached, to_view
from gemmsmith.arrays.storage import OWN
from gemmsmith.arrays.wrappers import leaving_unread
from gemmsmith.autodiff import direct
from gemmsmith.autodiff.entry import settled
from gemmsmith.autodiff.layers.dry_run import DryRun
from gemmsmith.call import rounding, routing
from gemmsmith.call.adopt import Adopted
from gemmsmith.call.call import Call, is_number
from gemmsmith.call.outputs import has_outputs
from gemmsmith.call.precompile import Part, stretched
from gemmsmith.core.choices import Family
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import View
from gemmsmith.dispatch.explanation import Explanation, fields_of_slowest
from gemmsmith.runtime.gpu import default_batch_invariant, default_precision, setting, using

_TOKEN_AXES = {"x": -2, "ids": -2, "weights": -2, "labels": -1}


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
    return DryRun(call, device).calls


def parts(call: Call) -> list[Part]:
    """All that an outlined layer runs."""

    def part(x: Any) -> Part:
        if isinstance(x, Adopted):
            return Part.of(x.call, OWN, x.gpu)
        outputs, sources = x
        views = [each.view for each in sources]
        return Part(
            lambda: rounding.planned(outputs, views)[0], lambda: rounding.prepared(outputs, sources)[0]
        )

    return list(map(part, _rehearsed(call)))


def at_rows(call: Call) -> Callable[[int], list[Part]]:
    """`parts` for any length of the last axis but one of `x`."""
    if len(shape := call.terms["x"].shape) < 2 or not shape[-2]:
        raise ArgumentError(f"x needs an axis with a few rows to vary, but its shape is {shape}")
    # It raises for whatever is wrong with the call itself.
    _rehearsed(call)
    axes = {name: axis for name, axis in _TOKEN_AXES.items() if name in call.terms}
    return lambda rows: parts(
        call.with_terms({name: stretched(call.terms[name], axis, rows) for name, axis in axes.items()})
    )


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
    family: Family = "blas" if call.terms["x"].device.kind == "cpu" else "tile"
    return LayerExplanation(**fields_of_slowest(found, family), products=found)


class LayerPlan(BasePlan):
    """Call it with the layer's arrays, in the shapes, types and device that it was made for.

    Its kernels are built, and all options but `out` and `stream` are fixed.
    """

    def __init__(self, call: Call, stream: Any) -> None:
        self._call, self._setting, self._stream, self._defaults = call, setting(), stream, {}
        self._prepared = self._prepare()

    def _prepare(self) -> Summary:
        runners = [part.prepare() for part in parts(self._call)]
        steps = tuple(step for each in runners for step in each.steps)
        return Summary(steps, max((each.scratch_bytes for each in runners), default=0))

    def __call__(self, *arrays: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        planned = self._call
        given = dict(zip(planned.views, arrays, strict=False))
        if len(arrays) + len(named) != len(planned.views) or {*given, *named} != planned.views.keys():
            raise ArgumentTypeError(f"this plan takes the arrays {', '.join(planned.views)}")
        if out is not None and "labels" in planned.terms:
            raise ArgumentTypeError("gs.linear_cross_entropy has no option 'out'")
        call = planned._replace(marks={}).with_terms(given | named | ({} if out is None else {"out": out}))
        check_fits(_as_read(planned), None, _as_read(outlined(call.without("out"))), planned.views)
        with using(self._setting):
            return public(direct.layer(call._replace(stream=self._stream if stream is None else stream)))

    def __repr__(self) -> str:
        return f"<gemmsmith plan: {self._call.kind} of {in_words(self._call.terms['x'])}>"

    def __getstate__(self) -> dict[str, Any]:
        self._check_picklable()
        return {"call": self._call}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._call, self._setting, self._stream, self._prepared = state["call"], None, None, None
        self._defaults = {}


def _as_read(call: Call) -> Call:
    """With each view's encoding, which an outlined call has among its marks."""
    return call.with_terms(
        {name: x._replace(quantization=call.quantization(name)) for name, x in call.views.items()}
    )
