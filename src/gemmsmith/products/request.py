"""A call whose arrays have become views: checks it, and works out its result and its problem."""

from __future__ import annotations

import dataclasses
from types import MappingProxyType
from typing import NamedTuple

from gemmsmith.backends.protocol import Family
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.normalise import normalise
from gemmsmith.core.precision import TYPES_WITH_MODES, Mode
from gemmsmith.core.problem import Problem
from gemmsmith.core.promotion import Types, resolve_types
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.core.view import View, dense_strides
from gemmsmith.dispatch.families import misplaced
from gemmsmith.products import fusion, ragged
from gemmsmith.products.overlap import check_distinct
from gemmsmith.products.scalars import Number, kind_of, promoting_type
from gemmsmith.products.shapes import broadcast, factors
from gemmsmith.runtime.gpu import Gpu


class Request(NamedTuple):
    a: View
    b: View
    c: View | None = None
    out: View | None = None
    alpha: Number | View = 1
    # None means 1 if there is a `c`.
    beta: Number | View | None = None
    out_dtype: DType | None = None
    batch_invariant: bool = False
    impl: Family | None = None
    precision: Mode = "full"
    extras: fusion.Extras = MappingProxyType({})
    function: Formula | None = None
    ragged: RaggedAxis | None = None

    def views(self) -> dict[str, View]:
        named = {**self._asdict(), **self.extras}
        return {name: value for name, value in named.items() if isinstance(value, View)}

    def without_owners(self) -> Request:
        """The same, but keeping no array alive."""
        bare = {name: view._replace(owner=None) for name, view in self.views().items()}
        extras = {name: bare.pop(name, value) for name, value in self.extras.items()}
        return self._replace(extras=extras, **bare)  # type: ignore[arg-type]


class Description(NamedTuple):
    # `out`, or the layout of a new result.
    result: View
    # None if the result is empty.
    problem: Problem | None
    # Whether lazy negations leave a sign to fold into each scalar.
    alpha_negated: bool
    beta_negated: bool


def check_devices(request: Request) -> None:
    home = request.a.device
    for name, view in request.views().items():
        if view.device != home:
            raise ArgumentError(f"a is on {home} but {name} is on {view.device}: move them to one device")


def describe(request: Request, gpu: Gpu | None) -> Description:
    """Raises for anything wrong with the call."""
    if request.ragged is not None:
        return ragged.describe(request, lambda group: describe(group, gpu))
    pair, types = factors(request.a, request.b), _types(request)
    shape, c = pair.result_shape, request.c
    target = f"the shape {shape} of a {request.a.shape} times b {request.b.shape}"
    if c is None and request.beta not in (None, 0):
        raise ArgumentError("beta scales c, but there is no c; to add to out, pass it as c too")
    if request.c is not None and (c := broadcast(request.c, shape)) is None:
        raise ArgumentError(f"c of shape {request.c.shape} does not broadcast to {target}")
    out = request.out or View(0, shape, dense_strides(shape), types.result, request.a.device)
    if out.shape != shape:
        raise ArgumentError(f"out has shape {out.shape}, not {target}")
    if out.read_only:
        raise ArgumentError("out is read-only")
    check_distinct(out)
    extras, function = list(fusion.extra_views(request.extras, pair, types.scalar)), request.function
    fusion.check_function(function, types.scalar)
    if function and any(step.operator == "mod" for step in function.steps) and _sums_integers(request):
        function = fusion.with_exact_remainders(function)
    kinds = [view.structure and view.structure.kind for view in (pair.a, pair.b)]
    if "diagonal" in kinds and any(extra.side for extra in extras):
        raise ArgumentError("a product with a diagonal operand takes no scales for blocks of K")
    if extras or function:
        # Its lazy signs cannot be folded into the scalars.
        function, out = fusion.final_function(function, out), out._replace(conjugated=False, negated=False)

    alpha_negated = request.a.negated ^ request.b.negated ^ out.negated
    beta_negated = c is not None and c.negated != out.negated
    if 0 in shape:
        if request.impl is not None and (reason := misplaced(request.impl, gpu)):
            raise ArgumentError(f"impl={request.impl!r} cannot serve this call: {reason}")
        return Description(out, None, alpha_negated, beta_negated)
    problem = normalise(
        pair.a,
        pair.b,
        c and pair.as_matrices(c),
        pair.as_matrices(out),
        types,
        alpha=kind_of(request.alpha, alpha_negated),
        beta=kind_of(1 if request.beta is None else request.beta, beta_negated),
        out_is_c=c is not None and _same_elements(c, out),
        batch_invariant=request.batch_invariant,
        extras=extras,
        function=function,
    )
    if problem.product in TYPES_WITH_MODES:
        problem = dataclasses.replace(problem, precision=request.precision)
    return Description(out, problem, alpha_negated, beta_negated)


def _types(request: Request) -> Types:
    out, wanted = request.out, request.out_dtype
    if out is not None and wanted not in (None, out.dtype):
        raise ArgumentTypeError(f"out_dtype is {wanted}, but out holds {out.dtype}")
    terms = {
        "c": request.c and request.c.dtype,
        "alpha": promoting_type(request.alpha),
        "beta": request.c and promoting_type(request.beta),
        **dict(fusion.promoting_types(request.extras, request.function)),
    }
    given = {name: dtype for name, dtype in terms.items() if dtype is not None}
    types = resolve_types(request.a.dtype, request.b.dtype, given, wanted if out is None else out.dtype)
    if request.function and _sums_integers(request) and fusion.tells_integers_apart(request.function):
        return types._replace(scalar=dtypes.float64)
    return types


def _sums_integers(request: Request) -> bool:
    """Whether the value that the epilogue gets is made of integers alone."""
    terms = [request.a, request.b, request.c, request.alpha, request.beta]
    terms += [request.extras.get(name) for name in ("scale_a", "scale_b", "bias")]
    return all(x.dtype.is_integer if isinstance(x, View) else isinstance(x, int | None) for x in terms)


def _same_elements(c: View, out: View) -> bool:
    steps = zip(out.shape, c.strides, out.strides, strict=True)
    return (c.address, c.dtype, c.conjugated) == (out.address, out.dtype, out.conjugated) and all(
        size == 1 or x == y for size, x, y in steps
    )
