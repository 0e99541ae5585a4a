"""Calls made ready to run on the addresses of any arrays that look the same."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container
from functools import cached_property
from typing import Any, NamedTuple

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.storage import host_memory
from gemmsmith.call import routing
from gemmsmith.call.call import Call, Options
from gemmsmith.call.describe import Frame, describe
from gemmsmith.call.overlap import distances_in_reach, overlap, refuse_overlap
from gemmsmith.call.shapes import empty_factors
from gemmsmith.core.errors import OutOfMemoryError
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import Device, View, dense_strides
from gemmsmith.dispatch.ranking import choose
from gemmsmith.planner.algorithm import Family, log
from gemmsmith.planner.rewrites import Panels
from gemmsmith.planner.steps import Plan, Run, bind, program
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.native.program import Program

_LARGE_RESULT = 1 << 30
_is_logging, _DEBUG = log.isEnabledFor, logging.DEBUG


class _Hazard(NamedTuple):
    """An array that a result must not overlap, and that result, by their places among a run's values."""

    place: int
    out: int
    # They cannot overlap unless the result's address less the array's lies strictly between these.
    low: int
    high: int


class Runner:
    """A bound plan with all that surrounds a run: new results, overlap, converted scalars and scratch.

    Every kind of call but a list runs through one. It keeps no array alive.

    Args:
        results: The layout of the call's one result, or a list for a call that gives a list.
        run: The plan, bound to the frame's names. None if there is nothing to do.
        title: What the log calls a run.
        unread: The arrays that a result may overlap, since they are not read after it is written.
    """

    def __init__(
        self,
        frame: Frame,
        results: View | list[View],
        plan: Plan,
        run: Run | None,
        library: Library,
        gpu: Gpu | None,
        title: str = "",
        unread: Container[str] = (),
    ) -> None:
        call, outs = frame.call, frame.outs
        self._layouts = results if isinstance(results, list) else [results]
        self.library, self.gpu, self.device = library, gpu, self._layouts[0].device
        self.plan, self.steps, self.scratch_bytes = plan, plan.steps, plan.scratch_bytes
        self._frame, self._title, self._terms = frame, title or call.kind, list(call.terms.values())
        self._launch = run and library.profiled(run, call.kind, call.views)
        self._lend = lender(library, self.scratch_bytes, self.device) if self.scratch_bytes else None
        self._current_stream = library.stream_getter(self.device) if self.device.kind == "cuda" else int
        self._conversions = [(place, self._assignment(*x)) for place, x in frame.unconverted.items()]

        # It gives what the call returns, and the addresses for `frame[self._out]`.
        self._allocate: Callable[[], tuple[Any, Any]] | None = None
        self._out: Any = slice(outs.start, outs.stop) if isinstance(results, list) else outs.start
        self._hazards: list[_Hazard] = []
        if outs.start >= len(call.terms):
            self._allocate = self._allocator()
        elif run is not None:
            self._hazards = [
                _Hazard(place, out, *distances_in_reach(view, self._terms[out]))
                for out in outs
                for place, (name, view) in enumerate(call.terms.items())
                if isinstance(view, View) and name not in unread and not out <= place < outs.stop
            ]
        # `run` on the current stream. It may extend the list.
        self.repeat: Callable[[list[Any]], Any] = (
            self._repeater(run) if run and frame.is_as_given else self.run
        )

    def run(self, values: list[Any], stream: int | None = None) -> Any:
        """Gives what is new, or None if there is an `out`. No stream means the library's current one.

        `values` has the address or number of each of the call's terms.
        """
        frame, result = self._frame.filled(values), None
        if self._allocate is not None:
            result, frame[self._out] = self._allocate() if stream is None else self._allocate_on(stream)
        for place, out, low, high in self._hazards:
            if low < frame[out] - frame[place] < high and self._overlap(frame, place, out):
                return self._run_apart(values, stream)
        if (run := self._launch) is None:
            return result
        if self._conversions:
            # They are dropped after the launch, and their allocator keeps to the stream's order.
            _owners = [self._convert(frame, *each, stream) for each in self._conversions]
        scratch, size = 0, self.scratch_bytes
        if self._lend is not None:
            try:
                _owner, scratch = (
                    self._lend() if stream is None else borrow(self.library, size, self.device, stream)
                )
            except OutOfMemoryError as error:
                run, _owner, scratch = self._with_less_scratch(size, stream, error)
        frame.append(scratch)
        if stream is None:
            stream = self._current_stream()
        if _is_logging(_DEBUG):
            self._log(frame, stream)
        run(stream, frame)
        return result

    def _repeater(self, run: Run) -> Callable[[list[Any]], Any]:
        """`repeat` for a call with one result that converts nothing, with all else decided ahead."""
        general, allocate, current_stream, lend = self.run, self._allocate, self._current_stream, self._lend
        hazards, is_profiling = [(x.place, x.low, x.high) for x in self._hazards], self.library.is_profiling

        def repeat(values: list[Any]) -> Any:
            if _is_logging(_DEBUG) or is_profiling():
                return general(values)
            result, scratch = None, 0
            for place, low, high in hazards:
                if low < values[-1] - values[place] < high:
                    return general(values)
            if lend is not None:
                try:
                    _owner, scratch = lend()
                except OutOfMemoryError:
                    return general(values)
            if allocate is not None:
                result, out = allocate()
                values.append(out)
            values.append(scratch)
            run(current_stream(), values)
            return result

        return repeat

    def program(self, values: list[Any]) -> Program | None:
        """For the native launcher, with the numbers among `values` fixed. It neither allocates nor checks."""
        if self._conversions:
            return None
        return program(self.plan, self.gpu, self._frame.names, self._frame.numbers(values))

    def _allocator(self) -> Callable[[], tuple[Any, Any]]:
        each = [self.library.allocator(x.shape, x.dtype, self.device) for x in self._layouts]
        return each[0] if type(self._out) is int else lambda: _unzipped([allocate() for allocate in each])

    def _allocate_on(self, stream: int) -> tuple[Any, Any]:
        if type(self._out) is int:
            return self.library.empty(self._layouts[0].shape, self._layouts[0].dtype, self.device, stream)
        return _unzipped([self.library.empty(x.shape, x.dtype, self.device, stream) for x in self._layouts])

    def _convert(self, frame: list[Any], place: int, conversion: Prepared, stream: int | None) -> object:
        """Replaces a scalar on the device by one of the plan's type, and gives the owner of that."""
        owner, converted = borrow(self.library, conversion.result.dtype.itemsize, self.device, stream)
        assign(conversion, frame[place], converted, stream)
        frame[place] = converted
        return owner

    def _with_less_scratch(
        self, size: int, stream: int | None, error: OutOfMemoryError
    ) -> tuple[Run, object, int]:
        """A run that needs less than the `size` that was refused, with its scratch's owner and address."""
        raise error

    def _log(self, frame: list[Any], stream: int) -> None:
        addresses = {*self._frame.call.views, "out", "scratch", "stream"}
        pairs = zip([*self._frame.names, "scratch", "stream"], [*frame, stream], strict=True)
        shown = ", ".join(f"{name}={x:#x}" if name in addresses else f"{name}={x}" for name, x in pairs)
        log.debug("%s(%s)", self._title, shown)

    def _assignment(self, source: View, target: View) -> Prepared:
        return assignment(source, target, self.library, self.gpu, self._frame.call.options.impl)

    def _overlap(self, values: list[Any], *places: int) -> bool:
        return overlap(*(self._terms[place]._replace(address=values[place]) for place in places))

    def _redirected(self, outs: list[View]) -> Runner:
        """The same call with these in place of its `out`. Every kind that takes a user's `out` has this."""
        raise AssertionError(f"{self._title} writes only to arrays that nothing overlaps")

    @cached_property
    def _apart(self) -> tuple[Runner, list[tuple[int, Prepared]]]:
        """The call into temporary arrays, and for each of those its bytes and the copy to its `out`."""
        outs = [self._terms[place] for place in self._frame.outs]
        temporaries = [View(0, x.shape, dense_strides(x.shape), x.dtype, self.device) for x in outs]
        pairs = zip(temporaries, outs, strict=True)
        return self._redirected(temporaries), [(x.span[1] or 1, self._assignment(x, out)) for x, out in pairs]

    def _run_apart(self, values: list[Any], stream: int | None) -> None:
        outs = self._frame.outs
        placed = enumerate(self._terms[place]._replace(address=values[place]) for place in outs)
        refuse_overlap({number: view for number, view in placed if 0 not in view.shape})
        apart, copies = self._apart
        _owners, addresses = _unzipped(
            [borrow(self.library, size, self.device, stream) for size, _ in copies]
        )
        apart.run([*values[: outs.start], *addresses, *values[outs.stop :]], stream)
        for (_, copy), address, place in zip(copies, addresses, outs, strict=True):
            assign(copy, address, values[place], stream)


class Prepared(Runner):
    """An adopted call of one product, with its plan chosen and bound."""

    def __init__(self, call: Call, library: Library, gpu: Gpu | None) -> None:
        self.call = call = call.without_owners()
        described = describe(call, gpu)
        (result, problem, _), frame = described, Frame(call, described, gpu)
        self.result, self._problem = result, problem
        if 0 in result.shape:
            super().__init__(frame, result, Plan(()), None, library, gpu)
            return
        if "out" not in call.terms and result.device.kind == "cpu" and result.span[1] > _LARGE_RESULT:
            # A host plan grows with its result, so an impossible one must fail before it is planned.
            library.empty(result.shape, result.dtype, result.device, None)
        if problem is None:
            self._candidate = routing.candidate(call, gpu)
            plan, run = self._candidate.plan, bind(self._candidate.plan, gpu, frame.names)
        else:
            self._candidate, plan, run = choose(problem, gpu, call.options.impl, call.pin, frame.names)
        # The same candidate under lower limits on scratch.
        self._thriftier: dict[int, tuple[int, Run]] = {}
        unread = [name for name in call.views if problem and not _is_read(name, problem)]
        title = f"{self._candidate.family} {self._candidate.name}"
        super().__init__(frame, result, plan, run, library, gpu, title, unread)

    def _redirected(self, outs: list[View]) -> Prepared:
        return Prepared(self.call.with_terms({"out": outs[0]}), self.library, self.gpu)

    def _with_less_scratch(
        self, size: int, stream: int | None, error: OutOfMemoryError
    ) -> tuple[Run, object, int]:
        # Only our own kernels give the same bits in panels as in one go.
        if self._problem is None or self._candidate.family != "tile":
            raise error
        if (limit := size // 2) not in self._thriftier:
            plan = Panels(self._problem, self._candidate, self.gpu, limit).plan
            self._thriftier[limit] = plan.scratch_bytes, bind(plan, self.gpu, self._frame.names)
        smaller, run = self._thriftier[limit]
        if smaller >= size:
            raise error
        try:
            return run, *borrow(self.library, smaller, self.device, stream)
        except OutOfMemoryError as again:
            return self._with_less_scratch(smaller, stream, again)


def _unzipped(pairs: list[tuple[Any, int]]) -> tuple[list[Any], tuple[int, ...]]:
    arrays, addresses = zip(*pairs, strict=True)
    return list(arrays), addresses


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
    # Only the alignment of the addresses counts here, and equal ones would mean an update in place.
    c, out = source._replace(address=source.address % 16), target._replace(address=target.address % 16 + 16)
    return Prepared(
        Call(
            "matmul",
            {**empty_factors(target, target.dtype, target.dtype), "c": c, "out": out},
            {},
            Options(impl=impl),
        ),
        library,
        gpu,
    )


def assign(assignment: Prepared, source: int, target: int, stream: int | None) -> None:
    assignment.run([0, 0, source, target], stream)


def _is_read(name: str, problem: Problem) -> bool:
    """Whether the plan may read that array after it has begun to write."""
    return {
        "a": problem.k > 0,
        "b": problem.k > 0,
        "c": problem.c is not None and not problem.out_is_c,
        "alpha": problem.alpha == "device",
        "beta": problem.beta == "device",
    }.get(name, name in problem.operands())
