"""A product of host arrays on a GPU: `device="cuda"`. The GPU holds only some panels of each at a time.

While one product of panels runs, the next one's inputs go up and the last one's result comes down. Where K is
cut, the sums stay on the GPU in the accumulator's type, and only the last product applies the epilogue.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.numpy import NUMPY, window
from gemmsmith.arrays.registry import library_of
from gemmsmith.arrays.storage import OWN
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.call.adopt import Adopted, copy_back, safe_to_write
from gemmsmith.call.call import FACTORS, SCALES, Call
from gemmsmith.call.describe import Frame, describe, types_of
from gemmsmith.call.overlap import overlap
from gemmsmith.call.prepared import Prepared, borrow
from gemmsmith.call.shapes import broadcast, factors
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.formula import Outputs
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.memo import Memo
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.core.view import CPU, Device, View, dense_strides, permuted
from gemmsmith.dispatch.tuning import store
from gemmsmith.planner.steps import Step
from gemmsmith.runtime import memory, streams
from gemmsmith.runtime.gpu import Gpu, gpu_for, simulation
from gemmsmith.runtime.transfers import Transfers, transferring

# What a call takes of a GPU, with its products' scratch, unless less than twice as much is free.
BUDGET = 4 << 30
# A panel's share of the budget. Each array has two panels or more, and a product's scratch is about four.
_PANELS_IN_BUDGET, _SPARE_PANELS = 16, 5
# Smaller products are cut too, down to panels of this size, so that their copies overlap something.
SMALLEST_PANEL, _FEWEST_PANELS = 32 << 20, 12
# M, N and K are cut at multiples of this, which keeps tiles and blocks of scales whole.
_GRAIN = SCALE_BLOCK
# Cutting K costs the reuse of panels, so it waits until it is this many times longer than the other side.
_K_WEIGHT = 4
_M, _N, _K = -3, -2, -1

NO_OUTPUTS = "a call with device takes no epilogue with several outputs or a reduction"

# The products of panels, by their calls.
_prepared: Memo[object, Prepared] = Memo(256)
store.watch(_prepared.clear)

Ranges = Sequence[range]


class _Term(NamedTuple):
    """A batch of matrices on the host."""

    view: View
    # For each of its axes, which of (*batch, m, n, k) it follows, and how many of those share an index.
    follows: tuple[tuple[int, int], ...]

    def panel(self, ranges: Ranges) -> View:
        shape, offset = [], 0
        for size, step, (axis, span) in zip(self.view.shape, self.view.strides, self.follows, strict=True):
            start, stop = (
                (0, 1) if size == 1 else (ranges[axis].start // span, ceildiv(ranges[axis].stop, span))
            )
            shape.append(stop - start)
            offset += start * step
        return self.view._replace(
            address=self.view.address + offset * self.view.dtype.itemsize, shape=tuple(shape)
        )


def _compacted(panel: View) -> tuple[View, tuple[int, ...]]:
    """A panel's distinct elements in the order of memory, and its strides once they lie so without gaps."""
    stored = panel.stored
    shape = tuple(
        size if step or not size else 1 for size, step in zip(stored.shape, stored.strides, strict=True)
    )
    order = sorted(range(len(shape)), key=lambda axis: -abs(stored.strides[axis]))
    elements = permuted(stored._replace(shape=shape), order)
    steps = dict(zip(order, dense_strides(elements.shape), strict=True))
    strides = tuple(steps[axis] * (stored.strides[axis] != 0) for axis in range(len(shape)))
    return elements, (*strides[:-1], 0, 0) if panel.quantization else strides


def _size(panel: View) -> int:
    return math.prod(_compacted(panel)[0].shape) * panel.dtype.itemsize


def _is_hermitian(call: Call) -> bool:
    """Whether it is a `gram` with nothing that could tell one half of the result from the other."""
    is_bare = not (call.function or call.without(*FACTORS, "alpha", "beta", "out").terms)
    alpha = call.terms.get("alpha", 1)
    is_complex = alpha.dtype.is_complex if isinstance(alpha, View) else bool(alpha.imag)
    return call.terms["b"].mirrors_a and is_bare and not is_complex


class Offload:
    """An adopted call on host arrays, cut into products of panels."""

    def __init__(self, call: Call, device: Device) -> None:
        if call.terms["a"].device != CPU or call.stream is not None:
            raise ArgumentError(
                f"device='{device}' takes host arrays and no stream, and a is on {call.terms['a'].device}"
            )
        if isinstance(call.function, Outputs):
            raise ArgumentError(NO_OUTPUTS)
        self.device = CPU if simulation() else device
        gpu = gpu_for(self.device)
        assert gpu is not None
        self.gpu: Gpu = gpu
        described = describe(call, gpu)
        # With an epilogue, the described result has lost the lazy signs that its panels need.
        self.result: View = call.terms.get("out") or described.result
        self.call, self.is_empty = call, described.problem is None
        # It refuses a number that is out of range, before anything is written.
        Frame(call, described, gpu).filled([0 if isinstance(x, View) else x for x in call.terms.values()])
        pair = self._pair = factors(call.terms["a"], call.terms["b"])
        *batch, m, k = pair.a.shape
        self.sizes = (*batch, m, pair.b.shape[-1], k)
        self.terms = self._terms(self.result)
        # Panels sum (i, j) and (j, i) in different orders, so the halves agree only if one is a copy.
        self._mirrors = _is_hermitian(call) and m > 1
        self.sum_type = types_of(call.before_epilogue(None).without("out", "bias")).scalar
        self.budget = (
            BUDGET if gpu.simulated else min(BUDGET, 1 << max(memory.free_bytes(device).bit_length() - 2, 0))
        )
        self.extents = self.sizes if self.is_empty else self._extents()

    def _terms(self, out: View) -> dict[str, _Term]:
        pair, batch = self._pair, self.sizes[:_M]
        terms = {}
        for name, view in {**self.call.views, "out": out}.items():
            axes = {"a": (_M, _K), "scale_a": (_M, _K), "b": (_K, _N), "scale_b": (_K, _N)}.get(
                name, (_M, _N)
            )
            if name in FACTORS:
                view = getattr(pair, name)._replace(mirrors_a=False)
            elif name in SCALES:
                view = broadcast(view, (*batch, *(1, 1, *view.shape)[-2:])) or view
            elif view.shape or name in ("c", "out"):
                view = pair.as_matrices(broadcast(view, pair.result_shape) or view)
            lengths = (1, 1, *view.shape)[-2:]
            spans = [
                SCALE_BLOCK if name in SCALES and size != self.sizes[x] else 1
                for size, x in zip(lengths, axes, strict=True)
            ]
            follows = (*((axis, 1) for axis in range(len(batch))), *zip(axes, spans, strict=True))
            terms[name] = _Term(view, follows[: len(view.shape)])
        return terms

    def _bytes(self, extents: Sequence[int]) -> dict[str, int]:
        ranges = [range(extent) for extent in extents]
        found = {name: _size(term.panel(ranges)) for name, term in self.terms.items()}
        return found | {
            "sums": math.prod(extents[:_K]) * self.sum_type.itemsize * (extents[_K] < self.sizes[_K])
        }

    def _extents(self) -> tuple[int, ...]:
        """Halves an axis of the largest panel until all fit. An encoded matrix stays whole."""
        extents, whole = list(self.sizes), set[int]()
        for name in FACTORS:
            if self.terms[name].view.structure or self.terms[name].view.quantization:
                whole |= {axis for axis, _ in self.terms[name].follows[-2:]}
        share = self.budget // max(_PANELS_IN_BUDGET, 2 * len(self.terms) + _SPARE_PANELS + 1)
        limit = min(share, max(sum(self._bytes(extents).values()) // _FEWEST_PANELS, SMALLEST_PANEL))
        if self.call.options.batch_invariant:
            # A row's sums must not depend on M, nor on the memory that is free.
            for axis in {_N, _K} - whole:
                extents[axis] = min(extents[axis], max(math.isqrt(BUDGET // 256) // _GRAIN, 1) * _GRAIN)
            whole |= {_N, _K}

        def cuts(name: str) -> list[int]:
            view, follows = self.terms.get(name, self.terms["out"])
            pairs = zip(follows, view.strides, strict=True)
            axes = [axis for (axis, _), step in pairs if step and axis not in whole]
            return [axis for axis in axes if extents[axis] > (1 if axis >= 0 else _GRAIN)]

        while large := {
            name: size for name, size in self._bytes(extents).items() if size > limit and cuts(name)
        }:
            axes = cuts(max(large, key=large.__getitem__))
            axis = (
                axes[0]
                if axes[0] >= 0
                else max(axes, key=lambda x: extents[x] / (_K_WEIGHT if x == _K else 1))
            )
            extents[axis] = round_up(ceildiv(extents[axis], 2), 1 if axis >= 0 else _GRAIN)
        return tuple(extents)

    @functools.cached_property
    def _cuts(self) -> list[list[range]]:
        """The panels along each axis."""
        return [
            [range(start, min(start + extent, size)) for start in range(0, max(size, 1), max(extent, 1))]
            for size, extent in zip(self.sizes, self.extents, strict=True)
        ]

    @functools.cached_property
    def slots(self) -> dict[str, int]:
        """How many panels of each array the GPU holds. What room is left lets those of `b` be used again."""
        sizes, counts = self._bytes(self.extents), list(map(len, self._cuts))
        slots = dict.fromkeys(self.terms, min(2, math.prod(counts))) | {"sums": 1}
        room = self.budget - sum(sizes[x] * slots[x] for x in slots) - _SPARE_PANELS * max(sizes.values())
        for name, wanted in (("a", counts[_K] + 1), ("b", counts[_K] * counts[_N])):
            more = min(max(wanted - slots[name], 0), max(room, 0) // max(sizes[name], 1))
            # A row of `a`'s panels helps only if all of it stays.
            more *= name == "b" or (slots[name] + more == wanted and counts[_N] > 1)
            slots[name], room = slots[name] + more, room - more * sizes[name]
        return slots

    @property
    def held_bytes(self) -> int:
        """The GPU's memory that the panels take."""
        return sum(size * self.slots[name] for name, size in self._bytes(self.extents).items())

    def _tasks(self) -> Iterator[Ranges]:
        """As many columns of panels as `b`'s slots hold go down all the rows together."""
        *batch, rows, columns, depths = self._cuts
        width = max(self.slots["b"] // len(depths), 1)
        for matrices, first in itertools.product(itertools.product(*batch), range(0, len(columns), width)):
            for place in itertools.product(rows, columns[first : first + width], depths):
                if self._is_needed(*place[:2]):
                    yield *matrices, *place

    def _is_needed(self, rows: range, columns: range) -> bool:
        return not self._mirrors or columns.start < rows.stop

    def _part(self, ranges: Ranges) -> tuple[Call, dict[str, View]]:
        """A product of panels, whose views have no addresses yet, and the host's panels for it."""
        call, is_first, is_last = self.call, ranges[_K].start == 0, ranges[_K].stop == self.sizes[_K]
        call = call if is_last else call.before_epilogue(None).without("bias", "out")
        call = call if is_first else call.without("c", "beta")
        panels = {
            name: x.panel(ranges)
            for name, x in self.terms.items()
            if name in call.terms or (name == "out" and is_last)
        }
        there = {"address": 0, "device": self.device, "owner": None, "read_only": False}
        views = {name: x._replace(strides=_compacted(x)[1], **there) for name, x in panels.items()}  # type: ignore[arg-type]
        shape = tuple(map(len, ranges[:_K]))
        sums = View(0, shape, dense_strides(shape), self.sum_type, self.device)
        views = {"out": sums, **views} if is_first else {"out": sums, **views, "c": sums}
        if "c" in panels or is_last:
            # Equal addresses would mean an update in place.
            views["out"] = views["out"]._replace(address=256)
        return call.with_terms(views)._replace(out_dtype=None), panels

    def first_part(self) -> Call:
        """The product that stands for all, but for those at the edges."""
        return self._part(next(self._tasks()))[0]

    def prepared(self, part: Call) -> Prepared:
        terms = tuple(
            (name, x if isinstance(x, View) else (type(x), x == 0, x == 1)) for name, x in part.terms.items()
        )
        key = terms, part.options, part.function, part.pin, self.gpu
        return _prepared.get(key) or _prepared.keep(key, Prepared(part, OWN, self.gpu))

    def build(self) -> None:
        """Prepares every kind of product: the first, a middle and the last along each axis."""
        for ranges in () if self.is_empty else itertools.product(*({*x[:2], x[-1]} for x in self._cuts)):
            self.prepared(self._part(ranges)[0])

    @property
    def steps(self) -> tuple[Step, ...]:
        """Those of one product of panels."""
        return () if self.is_empty else self.prepared(self.first_part()).steps

    @property
    def scratch_bytes(self) -> int:
        return 0 if self.is_empty else self.held_bytes + self.prepared(self.first_part()).scratch_bytes

    def __str__(self) -> str:
        (*_, m, n, k), (*batch, rows, columns, depths) = self.extents, self._cuts
        places = sum(itertools.starmap(self._is_needed, itertools.product(rows, columns)))
        count = places * math.prod(map(len, (*batch, depths)))
        return (
            f"from host memory, as {count} product{'s' * (count > 1)} of panels up to "
            f"(M={m}, N={n}, K={k}), which hold {self.held_bytes / 2**20:,.1f} MiB of the GPU"
        )

    def run(self, out: View) -> None:
        """`out` shares no element with an input, but it may be `c`."""
        self.terms = self._terms(out)
        # Compiling and refusing come before anything is written.
        self.build()
        stream = None if self.gpu.simulated else streams.Stream(self.device)
        handle = stream.handle if stream else 0
        buffers = {
            name: [_allocation(self.device, size, stream) for _ in range(self.slots[name])]
            for name, size in self._bytes(self.extents).items()
        }
        try:
            _wait(stream)
            with transferring(self.device) as transfers:
                self._stream_panels(
                    {name: _Slots(transfers, x) for name, x in buffers.items()}, handle, stream
                )
                if self._mirrors:
                    bits = window(out)
                    transfers.mirror(bits.view(numpy_dtype(out.dtype)) if out.dtype.is_complex else bits)
        finally:
            _wait(stream)

    def _stream_panels(self, slots: Mapping[str, _Slots], handle: int, stream: streams.Stream | None) -> None:
        def fetched(ranges: Ranges) -> tuple[Call, View | None, dict[str, _Slot]]:
            part, panels = self._part(ranges)
            return part, panels.pop("out", None), {name: slots[name].holding(x) for name, x in panels.items()}

        tasks = map(fetched, self._tasks())
        ahead = next(tasks, None)
        while ahead is not None:
            # The next product's uploads start before this one runs.
            (part, result, inputs), ahead = ahead, next(tasks, None)
            target = slots["sums" if result is None else "out"].oldest()
            used = {"c": slots["sums"].oldest(), **inputs, "out": target}
            for slot in used.values():
                slot.wait()
            values = [used[name].address if isinstance(x, View) else x for name, x in part.terms.items()]
            self.prepared(part).run(values, handle if stream else None)
            _wait(stream)
            if result is not None:
                slots["out"].send(target, result)
        slots["out"].drain()


def _wait(stream: streams.Stream | None) -> None:
    if stream is not None:
        stream.synchronize()


def _allocation(device: Device, size: int, stream: streams.Stream | None) -> tuple[object, int]:
    if stream is None:
        return borrow(NUMPY, size, device, None)
    allocation = memory.Allocation(device, size, stream.handle, stream_owner=stream)
    return allocation, allocation.address


class _Slot:
    """Room on the GPU for one panel."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.panel: object = None
        self.copies: list[Future[None]] = []

    def wait(self) -> None:
        while self.copies:
            self.copies.pop().result()


class _Slots:
    """Those of one array, from the one that was used longest ago."""

    def __init__(self, transfers: Transfers, buffers: Sequence[tuple[object, int]]) -> None:
        self._transfers, self._slots = transfers, [_Slot(address) for _, address in buffers]

    def oldest(self) -> _Slot:
        return self._used(self._slots[0])

    def _used(self, slot: _Slot) -> _Slot:
        self._slots.remove(slot)
        self._slots.append(slot)
        return slot

    def holding(self, panel: View) -> _Slot:
        """It starts an upload unless one has the panel already."""
        elements, _ = _compacted(panel)
        key = elements[:3]
        if (slot := next((each for each in self._slots if each.panel == key), None)) is not None:
            return self._used(slot)
        slot = self.oldest()
        slot.panel, slot.copies = key, self._transfers.start(window(elements), slot.address, is_upload=True)
        return slot

    def send(self, slot: _Slot, panel: View) -> None:
        slot.copies = self._transfers.start(window(_compacted(panel)[0]), slot.address, is_upload=False)

    def drain(self) -> None:
        for slot in self._slots:
            slot.wait()


def run_offloaded(adopted: Adopted, out: Any, device: Device) -> Any:
    """Gives `out`, or a new array in host memory."""
    given = adopted.stand_ins if out is None else adopted.stand_ins.with_terms({"out": out})
    call, _, library, _ = adopted = safe_to_write([given], [adopted])[0]
    offload = Offload(call, device)
    result, view = out, offload.result
    if out is None:
        result, address = library.empty(view.shape, view.dtype, CPU, None)
        view = view._replace(address=address)
    inputs = [x for name, x in call.without("out").views.items() if name != "c" or x[:4] != view[:4]]
    if not offload.is_empty and any(overlap(x, view) for x in inputs):
        owner, address = NUMPY.empty(view.shape, view.dtype, CPU, None)
        apart = view._replace(address=address, strides=dense_strides(view.shape), owner=owner)
        Offload(call.with_terms({"out": apart}), device).run(apart)
        np.copyto(window(view), window(apart))
    elif not offload.is_empty:
        offload.run(view)
    if out is None:
        return library.export(result)
    copy_back(given, adopted)
    library_of(out).mark_written(out)
    return out


class OffloadCaller:
    """What a plan with a `device` has in place of a `Caller`."""

    def __init__(self, device: Device, adopt: Callable[[Call], Adopted]) -> None:
        self._device, self._adopt = device, adopt

    def prepare(self, adopted: Adopted, context: object) -> tuple[Offload, list[Any]]:
        offload = Offload(adopted.call.without_owners(), self._device)
        offload.build()
        return offload, []

    def run(self, call: Call, context: object) -> Any:
        return run_offloaded(self._adopt(call), call.terms.get("out"), self._device)
