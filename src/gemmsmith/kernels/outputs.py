"""An epilogue's several outputs: tiles are reduced to partial results, which `fold` joins in a fixed order.

A partial result is two float64 numbers, and is stored as a complex128:

| Reduction | First | Second |
|---|---|---|
| `sum` | The real part | The imaginary part |
| `logsumexp` | The greatest value | The sum of `exp(value - greatest)`; an infinite greatest counts as 0 |
| The others | The greatest value: of the negatives for a least one, or of the magnitudes | Its first index |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.formula import INDICES, Reduction
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.epilogue import Epilogue, Placement
from gemmsmith.kernels.formulas import quick_exp
from gemmsmith.kernels.spec import OUTPUTS_TILE, EpilogueSpec, OutputSpec, TensorSpec
from gemmsmith.kernels.tensors import Index, Number, Tensor, batch_sizes, converted, part_count, unravel

THREADS = 256
_PAIRS = TensorSpec(dtypes.complex128, None, dtypes.complex128.itemsize)

# Gives the accumulator at a place in a piece of a tile.
Sums = Callable[[T.Value, T.Value], Number]


class Partials:
    """One reduction. It declares `name`, which is (*batch, slots, lines): each tile has a slot on a line."""

    def __init__(self, name: str, spec: OutputSpec, epilogue: Epilogue, shape: Index) -> None:
        assert spec.reduction is not None
        self._kind, self._axis, self._shape = spec.reduction, spec.axis, shape
        self.is_sum, self._epilogue = spec.reduction == "sum", epilogue.with_output(spec.function)
        self._dtype = real_part(epilogue.spec.scalar_type)
        lines = shape[-2 if spec.axis == -1 else -1]
        self._pairs = Tensor(name, _PAIRS, (*shape[:-2], T.dynamic(f"{name}_slots"), lines))

    def join(self, totals: Sequence[T.Buffer], more: Sequence[T.Buffer]) -> None:
        for i in T.Parallel(totals[0].shape[0]):
            pair = _joined(self._kind, *((x[i], y[i]) for x, y in (totals, more)))
            totals[0][i], totals[1][i] = (part.named("joined") for part in pair)

    def write(
        self, totals: Sequence[T.Buffer], place: Placement, slots: Index, stop: T.Scalar | None
    ) -> None:
        axis, lines = self._axis, self._pairs.buffer.shape[-2]
        origin, first_line = (place.column, place.row) if axis == -1 else (place.row, place.column)
        for line in T.Parallel(totals[0].shape[0]):
            first, second, *_ = converted([*(total[line] for total in totals), 0], dtypes.float64)
            pair = first, second + origin if self._kind in INDICES else second
            index = first_line + line
            index = index if stop is None else T.if_then_else(index < stop, index, lines)
            self._pairs.write((*place.matrix, slots[axis], index), pair)

    def term(self, acc: T.Value, index: Index, fetched: Mapping[str, Any]) -> Any:
        """What an element adds to a real sum."""
        value = self._epilogue.value((acc,), index, fetched)[0]
        return T.if_then_else(index[self._axis] < self._shape[self._axis], value, 0)

    def of_piece(
        self, sums: Sums, shape: Sequence[int], place: Placement, start: int, fetched: Mapping[str, T.Buffer]
    ) -> Sequence[T.Buffer]:
        """The partial results of the tile's columns from `start`. An index counts from the tile's corner."""
        kind, axis, dtype = self._kind, self._axis, self._dtype
        count = part_count(self._epilogue.spec.scalar_type) if kind == "sum" else 1
        parts = [T.alloc_fragment(shape, dtype) for _ in range(count)]
        for i, j in T.Parallel(*shape):
            index = place.element(i, start + j)
            value = self._epilogue.value(sums(i, j), index, {name: x[i, j] for name, x in fetched.items()})
            # Lines outside the result are never stored, so only the reduced axis needs a test.
            is_inside = index[axis] < self._shape[axis]
            for part, term in zip(parts, (*value, T.cast(0, dtype)), strict=False):
                term = -term if kind in ("min", "argmin") else T.abs(term) if kind == "absmax" else term
                part[i, j] = T.if_then_else(is_inside, term, 0 if kind == "sum" else -T.infinity(dtype))
        first = self._along(T.reduce_sum if kind == "sum" else T.reduce_max, parts[0])
        if kind == "logsumexp":
            return first, self._exponentials(parts[0], first)
        if count == 2:
            return first, self._along(T.reduce_sum, parts[1])
        second = T.alloc_fragment(first.shape, dtype)
        places = None if kind == "sum" else self._first(parts[0], first)
        for line in T.Parallel(first.shape[0]):
            if places is None:
                second[line] = 0
            else:
                is_nan = places[line] < 0
                first[line] = T.if_then_else(is_nan, T.cast(math.nan, dtype), first[line])
                second[line] = T.cast(start + places[line] + T.if_then_else(is_nan, shape[axis], 0), dtype)
        return first, second

    def _along(self, reduce: Callable[..., None], values: T.Buffer) -> T.Buffer:
        result: T.Buffer = T.alloc_fragment((values.shape[-2 if self._axis == -1 else -1],), values.dtype)
        reduce(values, result, dim=2 + self._axis)
        return result

    def _exponentials(self, values: T.Buffer, greatest: T.Buffer) -> T.Buffer:
        for i, j in T.Parallel(*values.shape):
            top = greatest[i if self._axis == -1 else j]
            below = values[i, j] - T.if_then_else(T.abs(top) < T.infinity(self._dtype), top, 0)
            values[i, j] = quick_exp(below)
        return self._along(T.reduce_sum, values)

    def _first(self, values: T.Buffer, greatest: T.Buffer) -> T.Buffer:
        """The place of the first greatest value, or that of the first NaN less the tile's length."""
        places, length = T.alloc_fragment(values.shape, T.int32), values.shape[self._axis]
        for i, j in T.Parallel(*values.shape):
            (line, own), value = (i, j)[:: 1 if self._axis == -1 else -1], values[i, j]
            found = T.if_then_else(value == greatest[line], own, length)
            places[i, j] = T.if_then_else(value != value, own - length, found)
        return self._along(T.reduce_min, places)


class Outputs:
    """Declares `output0` and so on. They share the inputs of `epilogue`."""

    def __init__(self, specs: Sequence[OutputSpec], epilogue: Epilogue, shape: Index) -> None:
        named = {f"output{number}": spec for number, spec in enumerate(specs)}
        self.matrices = {
            name: epilogue.with_output(x.function, name, x.matrix) for name, x in named.items() if x.matrix
        }
        self._reductions = [Partials(name, x, epilogue, shape) for name, x in named.items() if x.reduction]

    def take_sums(self) -> list[Partials]:
        """Leaves the sums to the caller, which adds up their terms beside its matrices."""
        sums = [x for x in self._reductions if x.is_sum]
        self._reductions = [x for x in self._reductions if not x.is_sum]
        return sums

    def add(
        self,
        totals: list[Sequence[T.Buffer]],
        sums: Sums,
        shape: Sequence[int],
        place: Placement,
        start: int,
        fetched: Mapping[str, T.Buffer],
    ) -> None:
        """Reduces the piece of a tile from the column `start` on into `totals`, which begin empty.

        All reductions take a piece before the next, since what they share would otherwise stay in registers.
        """
        for number, each in enumerate(self._reductions):
            found = each.of_piece(sums, shape, place, start, fetched)
            if start == 0:
                totals.append(found)
            else:
                each.join(totals[number], found)

    def write(
        self,
        totals: Sequence[Sequence[T.Buffer]],
        place: Placement,
        slots: Index,
        stop: T.Scalar | None = None,
    ) -> None:
        """`slots` has the tile's number along M and along N. Lines from `stop` on are another group's."""
        for each, found in zip(self._reductions, totals, strict=True):
            each.write(found, place, slots, stop)


def from_sums(spec: EpilogueSpec, specs: tuple[OutputSpec, ...], batch_axes: int) -> T.PrimFunc:
    """The pass after any product. The sums are in `out`, which is only read."""

    @T.prim_func
    def outputs() -> None:
        shape = (*batch_sizes("batch", batch_axes), *T.dynamic("M, N"))
        epilogue = Epilogue(spec, shape)
        results, (height, width) = Outputs(specs, epilogue, shape), OUTPUTS_TILE
        tiles = (*shape[:-2], T.ceildiv(shape[-2], height), T.ceildiv(shape[-1], width))
        with T.Kernel(math.prod(tiles), threads=THREADS) as block:
            *matrix, y, x = unravel(block, tiles)
            place = Placement(matrix, y * height, x * width)
            T.pdl_sync()
            T.pdl_trigger()

            def sums(i: T.Value, j: T.Value) -> Number:
                return epilogue.stored(place.element(i, j))

            for each in results.matrices.values():
                for i, j in T.Parallel(height, width):
                    each.store(sums(i, j), place.element(i, j))
            totals: list[Sequence[T.Buffer]] = []
            results.add(totals, sums, OUTPUTS_TILE, place, 0, {})
            results.write(totals, place, (y, x))

    return outputs


def _joined(kind: Reduction, x: Number, y: Number) -> Number:
    if kind == "sum":
        return x[0] + y[0], x[1] + y[1]
    if kind == "logsumexp":
        top = T.max(x[0], y[0]).named("top")
        left, right = (T.if_then_else(own == top, total, total * T.exp(own - top)) for own, total in (x, y))
        return top, left + right
    is_nan, other_is_nan = x[0] != x[0], y[0] != y[0]
    is_tie = (x[0] == y[0]) | (is_nan & other_is_nan)
    stays = T.if_then_else(is_tie, x[1] < y[1], is_nan | (x[0] > y[0])).named("stays")
    return tuple(T.if_then_else(stays, *pair) for pair in zip(x, y, strict=True))


def fold(kind: Reduction, batch_axes: int, lanes: int, out: TensorSpec | None) -> T.PrimFunc:
    """Joins the slots of each line of `partial`, which are dealt out to `lanes` threads.

    It writes the finished reduction to `out`, or else a partial result to `state`, which with `continues`
    takes part. Each index grows by `origin + line * pitch`.
    """
    seats, infinity = THREADS // lanes, math.inf
    neutral = (0.0, 0.0) if kind == "sum" else (-infinity, 0.0 if kind == "logsumexp" else infinity)

    @T.prim_func
    def fold() -> None:
        batch, (slots, lines) = batch_sizes("batch", batch_axes), T.dynamic("slots, lines")
        partial, shape = Tensor("partial", _PAIRS, (*batch, slots, lines)), (*batch, 1, lines)
        origin, pitch = T.parameter("origin", T.int64), T.parameter("pitch", T.int64)
        if out is None:
            state, continues = Tensor("state", _PAIRS, shape), T.parameter("continues", T.int32)
        else:
            wide = dtypes.complex128 if out.dtype.is_complex else dtypes.float64
            epilogue = Epilogue(EpilogueSpec(out, dtypes.int64 if kind in INDICES else wide), shape)
        blocks = (*batch, T.ceildiv(lines, seats))
        with T.Kernel(math.prod(blocks), threads=THREADS) as block:
            *matrix, group = unravel(block, blocks)
            lane, seat = divmod(T.get_thread_binding(), seats)
            line = group * seats + seat
            total, shares = T.alloc_local(2, T.float64), T.alloc_shared((2, lanes, seats), T.float64)

            def join(pair: Number) -> None:
                named = tuple(part.named("part") for part in pair)
                total[0], total[1] = (x.named("joined") for x in _joined(kind, (total[0], total[1]), named))

            total[0], total[1] = neutral
            T.pdl_sync()
            T.pdl_trigger()
            for slot in T.serial(lane, slots, lanes):
                join(partial.read((*matrix, slot, line)))
            shares[0, lane, seat], shares[1, lane, seat] = total[0], total[1]
            T.sync_threads()
            if lane == 0 and line < lines:
                for other in T.serial(1, T.min(lanes, slots)):
                    join((shares[0, other, seat], shares[1, other, seat]))
                if kind in INDICES:
                    total[1] += T.float64(origin + line * pitch)
                if out is None:
                    if continues != 0:
                        join(state.read((*matrix, 0, line)))
                    state.write((*matrix, 0, line), (total[0], total[1]))
                else:
                    result = _finished(kind, total[0], total[1])
                    epilogue.store(result[: part_count(out.dtype)], (*matrix, 0, line))

    return fold


def _finished(kind: Reduction, first: Any, second: Any) -> Number:
    if kind == "sum":
        return first, second
    if kind == "logsumexp":
        return (first + T.log(second),)
    return (second if kind in INDICES else -first if kind == "min" else first,)
