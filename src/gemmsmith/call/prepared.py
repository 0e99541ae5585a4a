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

# `run` for the addresses of `a`, `b` and `out` alone.
Shortcut = Callable[[int, int, int], Any]

_LARGE_RESULT = 1 << 30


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
        # They are dropped after the launch, and their allocator keeps to the stream's order.
        owners = []
        for place, conversion in self._conversions:
            owner, converted = borrow(self.library, conversion.result.dtype.itemsize, self.device, stream)
            assign(conversion, frame[place], converted, stream)
            frame[place] = converted
            owners.append(owner)
        run, scratch = self._bound.run, 0
        if self.scratch_bytes:
            run, _owner, scratch = self._with_scratch(self.scratch_bytes, run, stream)
        frame.append(scratch)
        if stream is None:
            stream = self.library.current_stream(self.device) if self._on_gpu else 0
        if log.isEnabledFor(logging.DEBUG):
            self._log(frame, stream)
        run(stream, frame)
        return result

    def program(self, values: list[Any]) -> Program | None:
        """For the native launcher, with the numbers among `values` fixed. It neither allocates nor checks."""
        if self._frame.unconverted:
            return None
        plan = Plan(()) if self._bound is None else self._bound.plan
        return program(plan, self.gpu, self._frame.names, self._frame.numbers(self.call, values))

    @cached_property
    def shortcut(self) -> Shortcut:
        """For a bare `a @ b` on the current stream, with all else worked out beforehand."""
        general, count = self.run, len(self.call.terms)
        if self._bound is None or self.scratch_bytes:
            return lambda a, b, out: general([a, b, 1, out][:count], None)
        assert self._frame.names == ["a", "b", "alpha", "out"]
        run, allocate, current_stream = self._bound.run, self._allocate, self.library.current_stream
        device, on_gpu, is_logging = self.device, self._on_gpu, log.isEnabledFor
        alpha = self._frame.filled([0, 0, 1, 0][:count])[2]
        (a_low, a_high), (b_low, b_high) = [(each.low, each.high) for each in self._hazards] or [(0, 0)] * 2

        def shortcut(a: int, b: int, out: int) -> Any:
            if a_low < out - a < a_high or b_low < out - b < b_high or is_logging(logging.DEBUG):
                return general([a, b, 1, out][:count], None)
            result = None
            if allocate is not None:
                result, out = allocate()
            run(current_stream(device) if on_gpu else 0, (a, b, alpha, out, 0))
            return result

        return shortcut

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
