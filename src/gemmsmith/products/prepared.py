"""A request made ready to run on the addresses of any arrays that look the same."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.storage import host_memory
from gemmsmith.backends.protocol import Family, Plan, Scalar, log
from gemmsmith.core.errors import OutOfMemoryError
from gemmsmith.core.problem import Problem, ScalarKind
from gemmsmith.core.ragged import ENDS
from gemmsmith.core.view import View, dense_strides
from gemmsmith.dispatch.panels import Panels
from gemmsmith.dispatch.ranking import choose
from gemmsmith.products.fusion import extra_number_converter
from gemmsmith.products.overlap import distances_in_reach, overlap
from gemmsmith.products.ragged import host_check
from gemmsmith.products.request import Request, describe
from gemmsmith.products.scalars import Number, converter
from gemmsmith.runtime.gpu import Gpu

# From the caller's number or address, and the stream, to what a plan takes and whatever owns its memory.
Feed = Callable[[Any, int | None], tuple[Scalar, object]]

# `run` for the addresses of `a`, `b` and `out` alone.
Shortcut = Callable[[int, int, int], Any]

_INPUTS = ("a", "b", "c", "alpha", "beta")
_LARGE_RESULT = 1 << 30


class _Hazard(NamedTuple):
    """An input that the plan may read after it has begun to write."""

    # Among `_INPUTS` and then the extras.
    place: int
    # It cannot overlap `out` unless `out`'s address less its own lies strictly between these.
    low: int
    high: int
    view: View


class Prepared:
    def __init__(self, request: Request, library: Library, gpu: Gpu | None) -> None:
        self._request = request = request.without_owners()
        self._result, problem, alpha_negated, beta_negated = describe(request, gpu)
        self.library, self.gpu, self.device = library, gpu, self._result.device
        self._on_card = self.device.kind == "cuda"
        self._layout = None if request.out else (self._result.shape, self._result.dtype, self.device)
        self._allocate = self._layout and library.allocator(*self._layout)
        self._plan: Plan | None = None
        self._hazards: list[_Hazard] = []
        if problem is None:
            return
        if self._layout is not None and not self._on_card and self._result.span[1] > _LARGE_RESULT:
            # A host plan grows with its result, so an impossible one must fail before it is planned.
            library.empty(*self._layout, None)
        self._candidate, self._plan = choose(problem, gpu, request.impl)
        self._problem = problem
        # The same candidate's plans under lower limits on scratch.
        self._thriftier: dict[int, Plan] = {}
        self._scratch_bytes = self._plan.scratch_bytes
        self._has_c = problem.c is not None
        self._alpha = self._feed(problem, "alpha", problem.alpha, request.alpha, alpha_negated)
        self._beta = self._feed(problem, "beta", problem.beta, request.beta, beta_negated)
        # Where the plan's extras lie among the caller's, and how each is converted.
        self._extras = [
            (list(request.extras).index(name), extra_converter(name, request, problem, gpu))
            for name in problem.extra_names
        ]
        if request.out is not None:
            self._hazards = [
                _Hazard((*_INPUTS, *request.extras).index(name), *distances_in_reach(view, request.out), view)
                for name, view in request.views().items()
                if _is_hazard(name, problem)
            ]

    def run(
        self,
        a: int,
        b: int,
        c: int,
        alpha: Any,
        beta: Any,
        out: int,
        stream: int | None,
        extras: Sequence[Any] = (),
    ) -> Any:
        """Gives the new result, or None if there is an `out`. No stream means the library's current one."""
        result = None
        if self._allocate is not None and stream is None:
            result, out = self._allocate()
        elif self._layout is not None:
            result, out = self.library.empty(*self._layout, stream)
        else:
            inputs = (a, b, c, alpha, beta, *extras)
            for index, low, high, view in self._hazards:
                if low < out - inputs[index] < high and self._overlaps(view, inputs[index], out):
                    return self._run_apart(inputs, out, stream)
        plan = self._plan
        if plan is None:
            return result
        # The owners are dropped after the launch, and their allocator keeps to the stream's order.
        alpha, _alpha_owner = self._alpha(alpha, stream)
        beta, _beta_owner = self._beta(beta, stream)
        extras = tuple([convert(extras[index]) for index, convert in self._extras]) if extras else ()
        plan, _owner, scratch = self._with_scratch(plan, stream) if self._scratch_bytes else (plan, None, 0)
        if stream is None:
            stream = self.library.current_stream(self.device) if self._on_card else 0
        if log.isEnabledFor(logging.DEBUG):
            message = "%s %s(a=%#x, b=%#x, c=%#x, out=%#x, alpha=%s, beta=%s, scratch=%#x, stream=%#x)"
            log.debug(
                message,
                self._candidate.family,
                self._candidate.name,
                a,
                b,
                c,
                out,
                alpha,
                beta,
                scratch,
                stream,
            )
        plan.run((a, b, c if self._has_c else 0, out, alpha, beta, scratch, stream, extras))
        return result

    @cached_property
    def shortcut(self) -> Shortcut:
        """For a request that is a bare `a @ b` on the current stream, with all else worked out beforehand."""
        general, plan = self.run, self._plan
        if plan is None or self._scratch_bytes:
            return lambda a, b, out: general(a, b, 0, 1, None, out, None)
        run, allocate, current_stream = plan.run, self._allocate, self.library.current_stream
        device, on_card, is_logging = self.device, self._on_card, log.isEnabledFor
        (alpha, _), (beta, _) = self._alpha(1, None), self._beta(None, None)
        (a_low, a_high), (b_low, b_high) = [(each.low, each.high) for each in self._hazards] or [(0, 0)] * 2

        def shortcut(a: int, b: int, out: int) -> Any:
            if a_low < out - a < a_high or b_low < out - b < b_high or is_logging(logging.DEBUG):
                return general(a, b, 0, 1, None, out, None)
            result = None
            if allocate is not None:
                result, out = allocate()
            run((a, b, 0, out, alpha, beta, 0, current_stream(device) if on_card else 0, ()))
            return result

        return shortcut

    def _with_scratch(self, plan: Plan, stream: int | None) -> tuple[Plan, object, int]:
        """That plan, or its smaller panels if memory is short, with its scratch's owner and address."""
        size = plan.scratch_bytes
        try:
            return plan, *self._borrow(size, stream)
        except OutOfMemoryError:
            # Only our own kernels give the same bits in panels as in one go.
            if self._candidate.family != "tile" or (plan := self._within(size // 2)).scratch_bytes >= size:
                raise
        return self._with_scratch(plan, stream)

    def _within(self, limit: int) -> Plan:
        assert self.gpu is not None
        if limit not in self._thriftier:
            self._thriftier[limit] = Panels(self._problem, self._candidate, self.gpu, limit).build()
        return self._thriftier[limit]

    def _borrow(self, size: int, stream: int | None) -> tuple[object, int]:
        if self._on_card:
            return self.library.scratch(size, self.device, stream)
        return host_memory(size)

    def _feed(
        self, problem: Problem, name: str, kind: ScalarKind, given: Number | View | None, negated: bool
    ) -> Feed:
        dtype = problem.scalar_type
        conjugated = self._result.conjugated
        convert = converter(name, dtype, negated and kind == "host", conjugated and kind == "host")
        if kind in ("zero", "one"):
            constant = convert(int(kind == "one")), None
            return lambda value, stream: constant
        if not isinstance(given, View):
            return lambda value, stream: (convert(1 if value is None else value), None)
        source = given._replace(negated=given.negated != negated, conjugated=given.conjugated != conjugated)
        if source.dtype is dtype and not (source.negated or source.conjugated):
            return lambda address, stream: (address, None)
        assignment = self._assignment(source, View(0, (), (), dtype, self.device))

        def stage(address: int, stream: int | None) -> tuple[int, object]:
            owner, staged = self._borrow(dtype.itemsize, stream)
            assignment.run(0, 0, address, 1, 1, staged, stream)
            return staged, owner

        return stage

    def _assignment(self, source: View, target: View) -> Prepared:
        return assignment(source, target, self.library, self.gpu, self._request.impl)

    def _overlaps(self, view: View, address: int, out: int) -> bool:
        return overlap(view._replace(address=address), self._result._replace(address=out))

    @cached_property
    def _apart(self) -> tuple[Prepared, Prepared, int]:
        """The product into a temporary array, the copy from there to `out`, and that array's bytes."""
        shape = self._result.shape
        temporary = View(0, shape, dense_strides(shape), self._result.dtype, self.device)
        product = Prepared(self._request._replace(out=temporary), self.library, self.gpu)
        return product, self._assignment(temporary, self._result), temporary.span[1]

    def _run_apart(self, inputs: tuple[Any, ...], out: int, stream: int | None) -> None:
        product, assignment, size = self._apart
        _owner, temporary = self._borrow(size, stream)
        a, b, c, alpha, beta, *extras = inputs
        product.run(a, b, c, alpha, beta, temporary, stream, extras)
        assignment.run(0, 0, temporary, 1, 1, out, stream)


def assignment(
    source: View, target: View, library: Library, gpu: Gpu | None, impl: Family | None
) -> Prepared:
    """Copies and converts between distinct arrays, as a product with K = 0 whose `c` is `source`."""
    a = View(0, (*target.shape[:-1], 0), (0,) * max(len(target.shape), 1), target.dtype, target.device)
    b = a._replace(shape=(0, *target.shape[-1:]), strides=(0,) * min(len(target.shape) + 1, 2))
    # Only the alignment of the addresses counts here, and equal ones would mean an update in place.
    request = Request(
        a,
        b,
        source._replace(address=source.address % 16),
        target._replace(address=target.address % 16 + 16),
        impl=impl,
    )
    return Prepared(request, library, gpu)


def extra_converter(
    name: str, request: Request, problem: Problem, gpu: Gpu | None
) -> Callable[[Any], Scalar]:
    if name == ENDS and gpu is None:
        return host_check(request)
    if isinstance(request.extras[name], View):
        return int
    return extra_number_converter(name, problem.function, problem.scalar_type)


def _is_hazard(name: str, problem: Problem) -> bool:
    return {
        "a": problem.k > 0,
        "b": problem.k > 0,
        "c": problem.c is not None and not problem.out_is_c,
        "alpha": problem.alpha == "device",
        "beta": problem.beta == "device",
    }.get(name, name != "out" and name in problem.operands())
