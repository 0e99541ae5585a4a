"""Checks that an adopted call's shapes and types agree, and works out its result and its `Problem`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmsmith.call import epilogue, ragged, routing
from gemmsmith.call.call import SCALARS, SCALES, Call
from gemmsmith.call.overlap import check_distinct
from gemmsmith.call.scalars import converter, kind_of, promoting_type
from gemmsmith.call.shapes import broadcast, factors
from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.normalise import normalise
from gemmsmith.core.precision import DOUBLE_TYPES, TYPES_WITH_MODES
from gemmsmith.core.problem import BLOCK_SCALE_ROLES, Problem
from gemmsmith.core.promotion import Types, resolve_types
from gemmsmith.core.quantization import factor_types
from gemmsmith.core.view import View, dense_strides
from gemmsmith.dispatch.families import misplaced
from gemmsmith.runtime.gpu import Gpu


class Description(NamedTuple):
    """What a call computes."""

    # `out`, or the layout of a new result.
    result: View
    # None if the result is empty, or the call is no product.
    problem: Problem | None
    # The scalars into which lazy negations leave a sign to fold.
    negated: tuple[str, ...]


def describe(call: Call, gpu: Gpu | None, keeps_batch: bool = False) -> Description:
    """Raises for anything wrong with the call. `keeps_batch` is that of `normalise`."""
    if call.kind in routing.KINDS:
        return Description(routing.result(call), None, ())
    if call.ragged is None:
        return _dense(call, gpu, keeps_batch)
    groups = ragged.Groups(call)
    result, problem, negated = _dense(groups.first, gpu)
    return Description(*groups.whole(result, problem), negated)


def _dense(call: Call, gpu: Gpu | None, keeps_batch: bool = False) -> Description:
    a, b, alpha, beta = call.terms["a"], call.terms["b"], call.terms.get("alpha", 1), call.terms.get("beta")
    pair, types, (mode, batch_invariant, impl, _) = factors(a, b), types_of(call), call.options
    shape, c = pair.result_shape, call.terms.get("c")
    target = f"the shape {shape} of a {a.shape} times b {b.shape}"
    if c is None and beta not in (None, 0):
        raise ArgumentError("beta scales c, but there is no c; to add to out, pass it as c too")
    if c is not None and (c := broadcast(c, shape)) is None:
        raise ArgumentError(f"c of shape {call.terms['c'].shape} does not broadcast to {target}")
    out = call.terms.get("out") or View(0, shape, dense_strides(shape), types.result, a.device)
    if out.shape != shape:
        raise ArgumentError(f"out has shape {out.shape}, not {target}")
    if out.read_only:
        raise ArgumentError("out is read-only")
    check_distinct(out)
    inputs, function = list(epilogue.inputs_of(call.epilogue_inputs, pair, types.scalar)), call.function
    epilogue.check_function(function, types.scalar)
    if function and any(step.operator == "mod" for step in function.steps) and sums_integers(call):
        function = epilogue.with_exact_remainders(function)
    kinds = [view.structure and view.structure.kind for view in (pair.a, pair.b)]
    if "diagonal" in kinds and any(each.role in BLOCK_SCALE_ROLES for each in inputs):
        raise ArgumentError("a product with a diagonal operand takes no scales for blocks of K")
    if inputs or function:
        # Its lazy signs cannot be folded into the scalars.
        function, out = epilogue.final_function(function, out), out._replace(conjugated=False, negated=False)

    signs = {"alpha": a.negated ^ b.negated ^ out.negated, "beta": c is not None and c.negated != out.negated}
    negated = tuple(name for name in SCALARS if signs[name])
    if 0 in shape:
        if impl is not None and (reason := misplaced(impl, gpu)):
            raise ArgumentError(f"impl={impl!r} cannot serve this call: {reason}")
        return Description(out, None, negated)
    problem = normalise(
        pair.a,
        pair.b,
        c and pair.as_matrices(c),
        pair.as_matrices(out),
        types,
        alpha=kind_of(alpha, signs["alpha"]),
        beta=kind_of(1 if beta is None else beta, signs["beta"]),
        out_is_c=c is not None and _same_elements(c, out),
        batch_invariant=bool(batch_invariant),
        inputs=inputs,
        function=function,
        keeps_batch=keeps_batch,
    )
    if mode == "float8":
        from gemmsmith.backends.quantized import float8

        problem = dataclasses.replace(problem, precision=float8.mode_for(problem))
    elif problem.product in TYPES_WITH_MODES:
        problem = dataclasses.replace(problem, precision=mode or "full")
    elif mode == "native" and problem.product in DOUBLE_TYPES:
        problem = dataclasses.replace(problem, precision=mode)
    return Description(out, problem, negated)


def types_of(call: Call) -> Types:
    a, b, c, alpha, beta, out = map(call.terms.get, ("a", "b", "c", "alpha", "beta", "out"))
    assert a is not None and b is not None
    if out is not None and call.out_dtype not in (None, out.dtype):
        raise ArgumentTypeError(f"out_dtype is {call.out_dtype}, but out holds {out.dtype}")
    terms = {
        "c": c and c.dtype,
        "alpha": promoting_type(alpha),
        "beta": c and promoting_type(beta),
        **dict(epilogue.promoting_types(call.epilogue_inputs, call.function)),
    }
    given = {name: dtype for name, dtype in terms.items() if dtype is not None}
    kinds = factor_types(a.quantization or a.dtype, b.quantization or b.dtype)
    types = resolve_types(*kinds, given, call.out_dtype if out is None else out.dtype, call.function)
    if call.function and sums_integers(call) and epilogue.tells_integers_apart(call.function):
        return types._replace(scalar=dtypes.float64)
    return types


def sums_integers(call: Call) -> bool:
    """Whether the value that the epilogue gets is made of integers alone."""
    terms = map(call.terms.get, ("a", "b", "c", *SCALARS, *SCALES, "bias"))
    return all(
        x.dtype.is_integer and not x.quantization if isinstance(x, View) else isinstance(x, int | None)
        for x in terms
    )


def _same_elements(c: View, out: View) -> bool:
    steps = zip(out.shape, c.strides, out.strides, strict=True)
    return (c.address, c.dtype, c.conjugated) == (out.address, out.dtype, out.conjugated) and all(
        size == 1 or x == y for size, x, y in steps
    )


class Frame:
    """The layout of a run's values: the address or number of each of the call's terms, and then of any scalar
    or result that the call leaves out and its plan needs. `outs` are the plan's names for the results.
    """

    def __init__(
        self, call: Call, description: Description, gpu: Gpu | None, outs: Sequence[str] = ("out",)
    ) -> None:
        result, problem, negated = description
        self.call, self.names = call, list(call.terms)
        self._implied: list[Any] = []
        self._converters: list[tuple[int, Callable[[Any], Any]]] = []
        # By their places, the device's scalars that must first be converted: as they are, and will be.
        self.unconverted: dict[int, tuple[View, View]] = {}
        if problem is not None:
            for name, kind in zip(SCALARS, (problem.alpha, problem.beta), strict=True):
                if kind == "device":
                    given = call.terms[name]
                    flags = given.negated != (name in negated), given.conjugated != result.conjugated
                    if any(flags) or given.dtype is not problem.scalar_type:
                        view = given._replace(negated=flags[0], conjugated=flags[1])
                        wanted = View(0, (), (), problem.scalar_type, result.device)
                        self.unconverted[self.names.index(name)] = view, wanted
                elif kind == "host":
                    self._convert(
                        name, converter(name, problem.scalar_type, name in negated, result.conjugated)
                    )
            for name in [each.name for each in problem.epilogue_inputs if each.is_number]:
                self._convert(name, epilogue.number_converter(name, problem.function, problem.scalar_type))
            if problem.ragged and gpu is None:
                self._convert("ends", ragged.host_check(call))
        converts = self._converters or self.unconverted or self._implied
        # The products within a plan for several outputs may name "out" without using it.
        for name in dict.fromkeys((*outs, "out")):
            if name not in call.terms:
                self.names.append(name)
                self._implied.append(0)
        # The places of the results, which lie together.
        self.outs = range(first := self.names.index(outs[0]), first + len(outs))
        # Whether a run's values are those of the call's terms, which end with `out` or lack only that.
        self.is_as_given = not converts and first == len(self.names) - 1

    def _convert(self, name: str, convert: Callable[[Any], Any]) -> None:
        if name in self.names:
            self._converters.append((self.names.index(name), convert))
        else:
            self.names.append(name)
            self._implied.append(convert(1))

    def numbers(self, values: list[Any]) -> dict[str, Any]:
        """Of `filled`, the values that are neither the call's arrays nor its results."""
        arrays = {*self.call.views, *(self.names[place] for place in self.outs)}
        return {
            name: x for name, x in zip(self.names, self.filled(values), strict=True) if name not in arrays
        }

    def filled(self, values: list[Any]) -> list[Any]:
        """From the values of the call's terms. It refuses a number that is out of range."""
        frame = values + self._implied
        for place, convert in self._converters:
            frame[place] = convert(frame[place])
        return frame
