"""A call made ready to run on the addresses of any arrays that look the same."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.storage import host_memory
from gemmsmith.call import routing
from gemmsmith.call.call import Call, Options
from gemmsmith.call.describe import Frame, describe
from gemmsmith.call.overlap import distances_in_reach, overlap
from gemmsmith.core.errors import OutOfMemoryError
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import Device, View, dense_strides
from gemmsmith.dispatch.ranking import Bound, choose
from gemmsmith.planner.algorithm import Family, log
from gemmsmith.planner.rewrites import Panels
from gemmsmith.planner.steps import Plan, Run, Step, bind, program
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.native.program import Program

_LARGE_RESULT = 1 << 30
_is_logging, _DEBUG = log.isEnabledFor, logging.DEBUG


class _Hazard(NamedTuple):
    """An input that the plan may read after it has begun to write."""

    place: int
    # It cannot overlap `out` unless `out`'s address less its own lies strictly between these.
    low: int
    high: int
    view: View


class Prepared:
    """An adopted call, with its plan chosen and bound. It keeps no array alive."""

    def __init__(self, call: Call, library: Library, gpu: Gpu | None) -> None:
        self.call = call = call.without_owners()
        described = describe(call, gpu)
        self.result, self._problem, self._frame = *described[:2], Frame(call, described, gpu)
        self.library, self.gpu, self.device = library, gpu, self.result.device
        self._on_gpu = self.device.kind == "cuda"
        self._layout = None if "out" in call.terms else (self.result.shape, self.result.dtype, self.device)
        self._allocate = self._layout and library.allocator(*self._layout)
        self._bound: Bound | None = None
        self._hazards: list[_Hazard] = []
        self.steps: tuple[Step, ...] = ()
        self.scratch_bytes = 0
        # `run` on the current stream. It may extend the list.
        self.repeat: Callable[[list[Any]], Any] = lambda values: self.run(values, None)
        if (problem := self._problem) is None and (call.kind not in routing.KINDS or 0 in self.result.shape):
            return
        if self._layout is not None and not self._on_gpu and self.result.span[1] > _LARGE_RESULT:
            # A host plan grows with its result, so an impossible one must fail before it is planned.
            library.empty(*self._layout, None)
        if problem is None:
            self._bound = routing.bound(call, gpu, self._frame.names)
        else:
            self._bound = choose(problem, gpu, call.options.impl, call.pin, self._frame.names)
        self.steps, self.scratch_bytes = self._bound.plan.steps, self._bound.plan.scratch_bytes
        self._launch = library.profiled(self._bound.run, call.kind, call.views)
        self._current_stream = library.stream_getter(self.device) if self._on_gpu else (0).__int__
        # The same candidate under lower limits on scratch.
        self._thriftier: dict[int, tuple[int, Run]] = {}
        scalar = View(0, (), (), problem.scalar_type if problem else self.result.dtype, self.device)
        self._conversions = [
            (place, self._assignment(x, scalar)) for place, x in self._frame.unconverted.items()
        ]
        if self._layout is None:
            self._hazards = [
                _Hazard(self._frame.names.index(name), *distances_in_reach(view, call.terms["out"]), view)
                for name, view in call.views.items()
                if name != "out" and (problem is None or _is_hazard(name, problem))
            ]
        if self._frame.is_as_given:
            self.repeat = self._repeater(self._bound.run)

    def run(self, values: list[Any], stream: int | None) -> Any:
        """Gives the new result, or None if there is an `out`. No stream means the library's current one.

        `values` has the address or number of each of the call's terms.
        """
        frame, out, result = self._frame.filled(values), self._frame.out, None
        if self._allocate is not None and stream is None:
            result, frame[out] = self._allocate()
        elif self._layout is not None:
            result, frame[out] = self.library.empty(*self._layout, stream)
        else:
            for place, low, high, view in self._hazards:
                if low < frame[out] - frame[place] < high and self._overlaps(view, frame[place], frame[out]):
                    return self._run_apart(values, stream)
        if self._bound is None:
            return result
        if self._conversions:
            # They are dropped after the launch, and their allocator keeps to the stream's order.
            _owners = [self._convert(frame, *each, stream) for each in self._conversions]
        run, scratch = self._launch, 0
        if self.scratch_bytes:
            run, _owner, scratch = self._with_scratch(self.scratch_bytes, run, stream)
        frame.append(scratch)
        if stream is None:
            stream = self._current_stream()
        if _is_logging(_DEBUG):
            self._log(frame, stream)
        run(stream, frame)
        return result

    def _repeater(self, run: Run) -> Callable[[list[Any]], Any]:
        """`repeat` for a call that converts nothing, with all else decided ahead."""
        general, allocate, current_stream = self.run, self._allocate, self._current_stream
        lend = lender(self.library, self.scratch_bytes, self.device) if self.scratch_bytes else None
        hazards, is_profiling = [x[:3] for x in self._hazards], self.library.is_profiling

        def repeat(values: list[Any]) -> Any:
            if _is_logging(_DEBUG) or is_profiling():
                return general(values, None)
            result, scratch = None, 0
            for place, low, high in hazards:
                if low < values[-1] - values[place] < high:
                    return general(values, None)
            if lend is not None:
                try:
                    _owner, scratch = lend()
                except OutOfMemoryError:
                    return general(values, None)
            if allocate is not None:
                result, out = allocate()
                values.append(out)
            values.append(scratch)
            run(current_stream(), values)
            return result

        return repeat

    def program(self, values: list[Any]) -> Program | None:
        """For the native launcher, with the numbers among `values` fixed. It neither allocates nor checks."""
        if self._frame.unconverted:
            return None
        plan = Plan(()) if self._bound is None else self._bound.plan
        return program(plan, self.gpu, self._frame.names, self._frame.numbers(self.call, values))

    def _convert(self, frame: list[Any], place: int, conversion: Prepared, stream: int | None) -> object:
        """Replaces a scalar on the device by one of the plan's type, and gives the owner of that."""
        owner, converted = borrow(self.library, conversion.result.dtype.itemsize, self.device, stream)
        assign(conversion, frame[place], converted, stream)
        frame[place] = converted
        return owner

    def _log(self, frame: list[Any], stream: int) -> None:
        assert self._bound is not None
        addresses = {*self.call.views, "out", "scratch", "stream"}
        pairs = zip([*self._frame.names, "scratch", "stream"], [*frame, stream], strict=True)
        shown = ", ".join(f"{name}={x:#x}" if name in addresses else f"{name}={x}" for name, x in pairs)
        log.debug("%s %s(%s)", self._bound.candidate.family, self._bound.candidate.name, shown)

    def _with_scratch(self, size: int, run: Run, stream: int | None) -> tuple[Run, object, int]:
        """That run, or one in smaller panels if memory is short, with its scratch's owner and address."""
        assert self._bound is not None
        try:
            return run, *borrow(self.library, size, self.device, stream)
        except OutOfMemoryError:
            # Only our own kernels give the same bits in panels as in one go.
            can_cut = self._problem is not None and self._bound.candidate.family == "tile"
            if not can_cut or (smaller := self._within(size // 2))[0] >= size:
                raise
        return self._with_scratch(*smaller, stream)

    def _within(self, limit: int) -> tuple[int, Run]:
        assert self._bound is not None and self._problem is not None
        if limit not in self._thriftier:
            plan = Panels(self._problem, self._bound.candidate, self.gpu, limit).plan
            self._thriftier[limit] = plan.scratch_bytes, bind(plan, self.gpu, self._frame.names)
        return self._thriftier[limit]

    def _assignment(self, source: View, target: View) -> Prepared:
        return assignment(source, target, self.library, self.gpu, self.call.options.impl)

    def _overlaps(self, view: View, address: int, out: int) -> bool:
        return overlap(view._replace(address=address), self.result._replace(address=out))

    @cached_property
    def _apart(self) -> tuple[Prepared, Prepared, int]:
        """The product into a temporary array, the copy from there to `out`, and that array's bytes."""
        shape = self.result.shape
        temporary = View(0, shape, dense_strides(shape), self.result.dtype, self.device)
        product = Prepared(self.call.with_terms({"out": temporary}), self.library, self.gpu)
        return product, self._assignment(temporary, self.result), temporary.span[1]

    def _run_apart(self, values: list[Any], stream: int | None) -> None:
        (product, copy, size), out = self._apart, self._frame.out
        _owner, temporary = borrow(self.library, size, self.device, stream)
        product.run([*values[:out], temporary, *values[out + 1 :]], stream)
        assign(copy, temporary, values[out], stream)


def borrow(library: Library, size: int, device: Device, stream: int | None) -> tuple[object, int]:
    """The owner and the address of some scratch."""
    return library.scratch(size, device, stream) if device.kind == "cuda" else host_memory(size)


def lender(library: Library, size: int, device: Device) -> Callable[[], tuple[object, int]]:
    """`borrow` on the current stream, for a caller that needs it often."""
    return library.lender(size, device) if device.kind == "cuda" else lambda: host_memory(size)


def assignment(
    source: View, target: View, library: Library, gpu: Gpu | None, impl: Family | None
) -> Prepared:
    """Copies and converts between distinct arrays, as a product with K = 0 whose `c` is `source`."""
    a = View(0, (*target.shape[:-1], 0), (0,) * max(len(target.shape), 1), target.dtype, target.device)
    b = a._replace(shape=(0, *target.shape[-1:]), strides=(0,) * min(len(target.shape) + 1, 2))
    # Only the alignment of the addresses counts here, and equal ones would mean an update in place.
    c, out = source._replace(address=source.address % 16), target._replace(address=target.address % 16 + 16)
    return Prepared(
        Call("matmul", {"a": a, "b": b, "c": c, "out": out}, {}, Options(impl=impl)), library, gpu
    )


def assign(assignment: Prepared, source: int, target: int, stream: int | None) -> None:
    assignment.run([0, 0, source, target], stream)


def _is_hazard(name: str, problem: Problem) -> bool:
    return {
        "a": problem.k > 0,
        "b": problem.k > 0,
        "c": problem.c is not None and not problem.out_is_c,
        "alpha": problem.alpha == "device",
        "beta": problem.beta == "device",
    }.get(name, name in problem.operands())
