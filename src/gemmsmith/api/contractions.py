"""`gs.einsum`, `gs.tensordot` and `gs.transpose`, and the plans and explanations of contractions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmsmith.api.array import array, public
from gemmsmith.api.base_plan import CAPACITY, BasePlan, check_fits, check_format, check_not_fixed, in_words
from gemmsmith.arrays.library import WatchedError
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.numpy import LISTS
from gemmsmith.arrays.registry import detached, library_of, to_view
from gemmsmith.arrays.storage import OWN
from gemmsmith.arrays.wrappers import computed, computing_once, is_dask_array, leaving_unread
from gemmsmith.autodiff.entry import is_lazy, traced_as, with_binding
from gemmsmith.autodiff.tape.variable import Variable
from gemmsmith.call.adopt import Adopted
from gemmsmith.call.call import SCALARS, is_number
from gemmsmith.call.contraction import Way
from gemmsmith.call.einsum import (
    Einsum,
    EinsumCaller,
    PlannedEinsum,
    PreparedEinsum,
    adopt_einsum,
    parse_einsum,
)
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.subscripts import Subscripts, checked_axes, of_tensordot, parse, spelled
from gemmsmith.dispatch import explanation
from gemmsmith.dispatch.explanation import Explanation
from gemmsmith.dispatch.ranking import Pin
from gemmsmith.dispatch.tuning import store
from gemmsmith.planner.steps import Step
from gemmsmith.runtime.gpu import gpu_for, setting, using

# Of a pickled plan's state.
FORMAT = 1
_AUTO = "auto"
# The options that add no term to a call.
_PLAIN_OPTIONS = frozenset(("out_dtype", "precision", "batch_invariant", "impl"))


def _adopt_unless_diverted(given: Einsum) -> Adopted:
    """Raises `WatchedError` for Dask's arrays, and where autocast applies."""
    if ("out" not in given.call.terms and with_binding(given.call, None)[1]) or is_lazy(
        given.call, given.names
    ):
        raise WatchedError("a framework has to see it")
    return adopt_einsum(given)


_CALLER = EinsumCaller(4096, _adopt_unless_diverted)
store.watch(_CALLER.forget)


def _compiled_einsum(subscripts: Any, *operands: Any, optimize: Any = "auto", **options: Any) -> Any:
    from gemmsmith.autodiff.torch.compiling import compiled_einsum

    return compiled_einsum(subscripts, operands, optimize, options)


@traced_as(_compiled_einsum)
def einsum(subscripts: Any, *operands: Any, out: Any = None, optimize: Any = _AUTO, **options: Any) -> Any:
    """Contracts any number of arrays by the rules of `numpy.einsum`, as products of matrices.

    Args:
        subscripts: Such as "...ij,jk->...ik". Or the first operand, in the interleaved form
            `einsum(a, [0, 1], b, [1, 2], [0, 2])`.
        operands: Arrays of any library, on one device and with any strides, or `gs.conj` of them.
        out: Where to write the result. It may overlap any input.
        optimize: How to order three or more operands: a method of `opt_einsum`, a path, or False for
            left to right.
        **options: Those of `matmul`, and `c`. They apply once, to the whole sum.

    Returns:
        `out`, or a new array of the first operand's library. Its axes may lie in any order in memory.
    """
    if out is not None:
        options["out"] = out
    elif type(subscripts) is str and optimize is _AUTO and options.keys() <= _PLAIN_OPTIONS:
        return _served_bare(_parse_bare, (subscripts, *options.items()), operands)
    return _served(parse_einsum("einsum", *parse(subscripts, operands), optimize, options))


def _parse_bare(form: tuple[Any, ...], operands: Sequence[Any]) -> Einsum:
    return parse_einsum("einsum", *parse(form[0], operands), _AUTO, dict(form[1:]))


def _compiled_tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    from gemmsmith.autodiff.torch.compiling import compiled_tensordot

    return compiled_tensordot(a, b, axes, options)


@traced_as(_compiled_tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    """Sums products over the last `axes` axes of `a` and the first of `b`, or over a list of axes of each.

    It is `einsum` with `a` as operand 0, and takes the same options.
    """
    is_chunked = hasattr(type(a), "numblocks") or hasattr(type(b), "numblocks")
    if type(axes) in (int, tuple) and options.keys() <= _PLAIN_OPTIONS and not is_chunked:
        return _served_bare(_parse_bare_tensordot, (axes, *options.items()), (a, b))
    return _served(_parse_tensordot(a, b, axes, **options))


def _parse_bare_tensordot(form: tuple[Any, ...], operands: Sequence[Any]) -> Einsum:
    return _parse_tensordot(operands[0], operands[1], form[0], **dict(form[1:]))


def _parse_tensordot(a: Any, b: Any, axes: Any = 2, *, optimize: Any = "auto", **options: Any) -> Einsum:
    with computing_once():
        # Only its values tell the shape of an array whose chunks have unknown sizes.
        a, b = (computed(x) if _has_unknown_size(x) else x for x in (a, b))
    subscripts = of_tensordot([len(_shape(a, "a")), len(_shape(b, "b"))], axes)
    lengths: dict[Any, int] = dict(zip(subscripts.inputs[0], _shape(a, "a"), strict=True))
    for axis, (label, size) in enumerate(zip(subscripts.inputs[1], _shape(b, "b"), strict=True)):
        # Unlike einsum, it does not broadcast.
        if lengths.get(label, size) != size:
            raise ArgumentError(
                f"axis {label} of a has length {lengths[label]}, but axis {axis} of b has {size}"
            )
    return parse_einsum("tensordot", subscripts, (a, b), optimize, options)


def _has_unknown_size(x: Any) -> bool:
    return hasattr(type(x), "numblocks") and not is_dask_array(x)


def _shape(x: Any, name: str) -> Sequence[int]:
    if is_number(x) or (hasattr(x, "shape") and not hasattr(getattr(x, "dtype", None), "_shape_")):
        return getattr(x, "shape", ())
    return to_view(x, name, is_factor=True).shape


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """A view of `a` in its own library, with its axes in this order, or else reversed. Gradients pass."""
    if isinstance(a, Marked):
        if a.marks.structure or a.marks.quantization or a.marks.transposed:
            raise ArgumentTypeError("gs.transpose takes an array or gs.conj of one: other operands have .T")
        return type(a)(transpose(a.array, axes), a.marks)
    if not (hasattr(a, "permute") or is_dask_array(a) or isinstance(a, Variable)):
        if is_number(a) or library_of(a) is LISTS:
            a = np.asanyarray(a)
        elif not hasattr(a, "transpose"):
            a = array(a)
    rank = len(a.shape)
    try:
        order = list(range(rank))[::-1] if axes is None else [operator.index(axis) for axis in axes]
    except TypeError:
        raise ArgumentTypeError(f"axes must be a list of integers, not {axes!r}") from None
    if len(order) != rank:
        raise ArgumentError(f"axes has {len(order)} entries, but a has {rank} axes")
    order = checked_axes(order, rank, "a")
    if isinstance(a, Variable):
        return a._permuted(order)
    return a.permute(order) if hasattr(a, "permute") else a.transpose(tuple(order))


def _served(given: Einsum) -> Any:
    try:
        return public(_CALLER.run(given, setting()))
    except WatchedError:
        pass
    return _watched(given)


def _served_bare(
    parser: Callable[[Any, Sequence[Any]], Einsum], form: object, operands: Sequence[Any]
) -> Any:
    """`_served(parser(form, operands))`, which a known call does without parsing."""
    try:
        return public(_CALLER.bare(parser, form, operands, setting()))
    except WatchedError:
        pass
    return _watched(parser(form, operands))


def _watched(given: Einsum) -> Any:
    """Serves a call that raised `WatchedError`."""
    out, stream = given.call.terms.get("out"), given.call.stream
    if is_lazy(given.call, given.names):
        from gemmsmith.autodiff import dask

        return dask.einsum(given)
    call, binding = with_binding(given.call, out)
    if hasattr(binding, "apply_contraction"):
        return binding.apply_contraction(given.with_call(call), out, stream)
    if binding.is_recording():
        # Most programs need neither this module nor the rules that it imports.
        from gemmsmith.autodiff.tape.contractions import on_tape

        return public(on_tape(binding, given.with_call(call), out, stream))
    result = _CALLER.run(_detached(given), setting())
    if out is None:
        return public(result)
    library_of(out).mark_written(out)
    return out


def _detached(given: Einsum) -> Einsum:
    return given.with_call(given.call.with_terms({name: detached(x) for name, x in given.call.terms.items()}))


class Subject:
    """A contraction that has been adopted, and is not going to run."""

    def __init__(
        self, product: Any, arguments: Sequence[Any], options: dict[str, Any], pin: Pin | None
    ) -> None:
        self.is_tensordot, self.options = product is tensordot, options
        if not arguments or (self.is_tensordot and not 2 <= len(arguments) <= 3):
            raise ArgumentTypeError(
                f"gs.{product.__name__} does not take {len(arguments)} positional arguments"
            )
        if self.is_tensordot:
            given = _parse_tensordot(*arguments, **options)
        else:
            others = {name: x for name, x in options.items() if name != "optimize"}
            given = parse_einsum(
                "einsum", *parse(arguments[0], arguments[1:]), options.get("optimize", "auto"), others
            )
        self.given = _detached(given.with_call(given.call._replace(pin=pin)))
        with leaving_unread(scalars=False):
            self.adopted = adopt_einsum(self.given)

    def planned(self) -> PlannedEinsum:
        call, _, library, gpu = self.adopted
        return PlannedEinsum(self.given.with_call(call), library.has_strides, gpu)


@dataclass(frozen=True, repr=False)
class ContractionExplanation(Explanation):
    """The fields that a product has are those of the one that should take longest."""

    # For each stage, its subscripts and its steps, and how each of its products was chosen.
    stages: tuple[tuple[str, tuple[Step, ...], tuple[Explanation, ...]], ...] = ()

    def __repr__(self) -> str:
        lines = []
        for title, steps, products in self.stages:
            lines += [title, *(f"  {step}" for step in steps)]
            lines += [f"    {line}" for each in products for line in str(each).splitlines()]
        return "\n".join(lines) or "the result is empty, so nothing runs"


def explained(subject: Subject) -> Explanation:
    planned = subject.planned()
    gpu, (precision, _, impl, _), pin = planned.gpu, planned.einsum.call.options, planned.einsum.call.pin
    tensors = [*planned.operands, *(way.result for way in planned.ways)]

    def title(sources: Sequence[int], way: Way) -> str:
        *read, written = (
            spelled(x.in_order(x.strides)) for x in (*(tensors[n] for n in sources), way.result)
        )
        names = " and ".join(tensors[place].name for place in sources)
        return f"{','.join(read)}->{written} in the order of memory, of {names}"

    is_summed = len(planned.ways) == len(planned.stages) and not any(
        x.k == 0 for y in planned.ways for x in y.problems
    )
    stages = tuple(
        (
            title(stage.sources, way) if is_summed else "a sum of no terms",
            way.plan.steps,
            tuple(explanation.explain(each, gpu, impl, pin if is_summed else None) for each in way.problems),
        )
        for stage, way in zip(planned.stages, planned.ways, strict=False)
    )
    products = [each for *_, own in stages for each in own]
    known = explanation.fields_of_slowest(products, "blas" if gpu is None else "tile")
    return ContractionExplanation(**{**known, "precision": precision}, stages=stages)


class ContractionPlan(BasePlan):
    """Call it on operands with the shapes, types and device that it was made for.

    It takes the keywords that a `Plan` takes. The subscripts, or the axes of `tensordot`, may be left out.
    """

    def __init__(self, subject: Subject) -> None:
        given, options, adopted = subject.given, subject.options, subject.adopted
        self._is_tensordot, self._setting, self._stream = (
            subject.is_tensordot,
            setting(),
            options.get("stream"),
        )
        self._epilogue = options.get("epilogue")
        self._caller = EinsumCaller(CAPACITY, self._adopt)
        # Under the key that its own calls have, which name no type of result.
        stand_ins = adopted.stand_ins._replace(options=adopted.call.options, out_dtype=None)
        prepared = self._caller.prepare(given, adopted._replace(stand_ins=stand_ins), None)[0]
        self._prepared, self._outline, self._result = prepared, prepared.einsum, prepared.result
        numbers = {name: x for name, x in prepared.einsum.call.terms.items() if is_number(x)}
        self._defaults = numbers | {name: options[name] for name in SCALARS if name in options}

    def _prepare(self) -> PreparedEinsum:
        return PreparedEinsum(self._outline, OWN, gpu_for(self._result.device))

    def __call__(self, *arguments: Any, **anew: Any) -> Any:
        if (
            not (anew or self._defaults)
            and self._stream is self._epilogue is None
            and len(arguments) == len(self._outline.subscripts.inputs)
        ):
            return public(self._caller.bare(self._parse, None, arguments, None))
        check_not_fixed(anew, "optimize")
        operands = self._operands(arguments, anew)
        return public(self._caller.run(self._parse(anew, operands), None))

    def _parse(self, anew: Mapping[str, Any] | None, operands: Sequence[Any]) -> Einsum:
        subscripts, optimize, planned = self._outline
        options: dict[str, Any] = {"stream": self._stream, "epilogue": self._epilogue}
        options |= {name: x for name, x in self._defaults.items() if name not in planned.argument_names}
        options |= {name: x for name, x in (anew or {}).items() if x is not None}
        if isinstance(given := options.get("epilogue_args", ()), tuple | list):
            missing = [name for name in planned.argument_names[len(given) :] if name in self._defaults]
            options["epilogue_args"] = (*given, *map(self._defaults.__getitem__, missing))
        call = parse_einsum("plan", subscripts, operands, None, options).call
        return Einsum(subscripts, optimize, call._replace(options=planned.options, pin=planned.pin))

    def _operands(self, arguments: Sequence[Any], anew: dict[str, Any]) -> Sequence[Any]:
        """From the arguments of the function itself, or the operands alone."""
        subscripts: Subscripts | None = None
        if self._is_tensordot and len(arguments) + ("axes" in anew) == 3:
            *arguments, axes = (*arguments, anew.pop("axes")) if "axes" in anew else arguments
            subscripts = of_tensordot([len(labels) for labels in self._outline.subscripts.inputs], axes)
        elif not self._is_tensordot and len(arguments) > len(self._outline.names):
            subscripts, arguments = parse(arguments[0], arguments[1:])
        if subscripts not in (None, self._outline.subscripts):
            raise ArgumentError(f"this plan is for '{self._outline.subscripts}', not for '{subscripts}'")
        return arguments

    def _adopt(self, given: Einsum) -> Adopted:
        with using(self._setting):
            adopted = adopt_einsum(given)
        check_fits(self._outline.call, self._result, adopted.call, given.names)
        return adopted._replace(call=adopted.call._replace(out_dtype=self._result.dtype))

    def __repr__(self) -> str:
        terms = self._outline.call.terms
        operands = "; ".join(in_words(terms[name]) for name in self._outline.names)
        return f"<gemmsmith plan: '{self._outline.subscripts}' of {operands}>"

    def __getstate__(self) -> dict[str, Any]:
        self._check_picklable()
        kept = {name: x for name, x in vars(self).items() if name not in ("_caller", "_prepared", "_setting")}
        return {"format": FORMAT, **kept}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        check_format(state, FORMAT)
        vars(self).update({name: x for name, x in state.items() if name != "format"})
        self._setting, self._prepared, self._caller = None, None, EinsumCaller(CAPACITY, self._adopt)
