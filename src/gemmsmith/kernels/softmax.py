"""The softmax of a product's rows against a label for each, with no pass over the matrix.

As in an online softmax (Milakov and Gimelshein), each tile stores `exp(logit - shift)`, with its greatest
logit and the sum of its terms. The shift is 0 unless that would overflow or underflow, so all tiles of a row
usually agree, and `finish` has only the label's term to write. It rescales the tiles that do not agree.
The label's term stays out of every sum, so a confident row loses nothing to cancellation.
"""

from __future__ import annotations

import math
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import ONE, Formula
from gemmsmith.kernels import formulas
from gemmsmith.kernels.epilogue import Epilogue, Placement
from gemmsmith.kernels.spec import OUTPUTS_TILE, EpilogueSpec, SoftmaxSpec, TensorSpec
from gemmsmith.kernels.tensors import Index, Tensor, declare, unravel

THREADS = 256
# The terms that a thread rescales at a time. No tile ends among them.
_RUN = 8


def _loose(name: str, dtype: DType, *shape: T.Scalar) -> T.Buffer:
    return declare(name, TensorSpec(dtype, None, dtype.itemsize), shape)


def _declare_rows(spec: SoftmaxSpec, dtype: DType, rows: T.Scalar) -> tuple[T.Buffer, T.Buffer, T.Buffer]:
    """`labels`; `picked`, the sum at each label; and `partials`, a greatest logit and a sum for each tile."""
    pairs = TensorSpec(dtype, -1, 2 * dtype.itemsize)
    partials = declare("partials", pairs, (rows, T.dynamic("slots"), 2))
    return _loose("labels", spec.labels, rows), _loose("picked", dtype, rows), partials


def _of(function: Formula, total: T.Value) -> Any:
    dtype = dtypes.float32 if total.dtype == T.float32 else dtypes.float64
    return formulas.evaluate(function, [(total,)], dtype)[0]


def _shift(spec: SoftmaxSpec, top: T.Value) -> Any:
    return T.if_then_else(T.abs(top) <= spec.unshifted, 0, top)


def _log1p(x: T.Value) -> Any:
    """Kahan's: the quotient undoes the rounding of `1 + x`."""
    rounded = (1 + x).named("rounded")
    return T.if_then_else(rounded == 1, x, T.log(rounded) * x / (rounded - 1))


class Softmax:
    """The tiles of one matrix. Declares what `_declare_rows` does, any `output0`, and `first_column`.

    That is where the product starts in the whole row. `output0` may have more columns, which become zeros.
    """

    def __init__(self, spec: SoftmaxSpec, epilogue: Epilogue, shape: Index) -> None:
        self._spec, self._columns, self._dtype = spec, shape[-1], epilogue.spec.scalar_type
        self._epilogue = epilogue.with_output(None)
        self._labels, self._picked, self._partials = _declare_rows(spec, self._dtype, shape[-2])
        self._first_column = T.parameter("first_column", T.int32)
        padded = (*shape[:-1], T.dynamic("padded", multiple_of=spec.multiple))
        self.matrix = spec.matrix and epilogue.bare("output0", spec.matrix, padded)

    @T.macro
    def start(self, tile: T.Buffer, place: Placement, width: int) -> None:
        """Finds each row's shift. It will take the tile's sums `width` columns at a time.

        Columns are compared by their distances from such a piece's start, which spares a register for each.
        """
        (rows, columns), dtype = tile.shape, self._dtype
        self._tile, self._place, self._width, self._inside = tile, place, width, self._columns - place.column
        self._origin = origin = self._first_column + place.column
        self._top, self._shift = top, shift = [T.alloc_fragment(rows, dtype) for _ in range(2)]
        self._own = own = T.alloc_fragment(rows, T.int32)
        tops, self._terms, self._chosen = (T.alloc_fragment((rows, width), dtype) for _ in range(3))
        self._to_label, self._to_edge = (T.alloc_fragment((rows, width), T.int32) for _ in range(2))
        for i in T.Parallel(rows):
            own[i] = T.int32(T.clamp(T.int64(self._labels[place.row + i]) - origin, -1, columns))
        for i, j in T.Parallel(rows, width):
            self._to_label[i, j], self._to_edge[i, j] = own[i] - j, self._inside - j
            tops[i, j], self._terms[i, j], self._chosen[i, j] = -T.infinity(dtype), 0, 0
        if self._inside < columns:
            self._raise(tops, is_at_edge=True)
        else:
            self._raise(tops, is_at_edge=False)
        T.reduce_max(tops, top, dim=1)
        for i in T.Parallel(rows):
            top[i] = _of(self._spec.logit, top[i])
            shift[i] = T.if_then_else(top[i] == -T.infinity(dtype), 0, _shift(self._spec, top[i]))

    def _raise(self, tops: T.Buffer, is_at_edge: bool) -> None:
        for start in range(0, self._tile.shape[1], self._width):
            for i, j in T.Parallel(*tops.shape):
                higher = T.max(tops[i, j], self._total(start, i, j))
                is_inside = not is_at_edge or self._to_edge[i, j] > start
                tops[i, j] = T.if_then_else(is_inside, higher, tops[i, j])

    def _total(self, start: int, i: T.Value, j: T.Value) -> T.Value:
        sums = self._tile[:, start : start + self._width]
        return self._epilogue.value((sums[i, j],), self._place.element(i, start + j))[0]

    def terms(self, first: int, count: int) -> T.Buffer:
        """The terms of so many columns, times their slopes. Each column is asked for once."""
        spec, found = self._spec, T.alloc_fragment((self._tile.shape[0], count), self._dtype)
        for start in range(first, first + count, self._width):
            piece = found[:, start - first : start - first + self._width]
            for i, j in T.Parallel(*piece.shape):
                total, is_own = self._total(start, i, j).named("total"), self._to_label[i, j] == start
                term = formulas.quick_exp(_of(spec.logit, total) - self._shift[i])
                term = T.if_then_else(is_own | (self._to_edge[i, j] <= start), 0, term).named("term")
                self._terms[i, j] += term
                self._chosen[i, j] = T.if_then_else(is_own, total, self._chosen[i, j])
                piece[i, j] = term if spec.slope == ONE else term * _of(spec.slope, total)
        return found

    @T.macro
    def end(self) -> None:
        """Writes what `finish` needs of the tile."""
        (rows, columns), row, own = self._tile.shape, self._place.row, self._own
        rest, picked = (T.alloc_fragment(rows, self._dtype) for _ in range(2))
        T.reduce_sum(self._terms, rest, dim=1)
        T.reduce_sum(self._chosen, picked, dim=1)
        # A tile that lies wholly outside would take another panel's slot.
        if self._inside > 0:
            for i in T.Parallel(rows):
                for part in T.vectorized(2):
                    value = T.if_then_else(part == 0, self._top[i], rest[i])
                    self._partials[row + i, self._origin // columns, part] = value
                if own[i] >= 0 and own[i] < T.min(self._inside, columns):
                    self._picked[row + i] = picked[i]


def from_sums(epilogue_spec: EpilogueSpec, spec: SoftmaxSpec) -> T.PrimFunc:
    """The pass after any product. The sums are in `out`, which is only read."""

    @T.prim_func
    def softmax() -> None:
        shape, (height, width) = T.dynamic("M, N"), OUTPUTS_TILE
        epilogue = Epilogue(epilogue_spec, shape)
        softmax = Softmax(spec, epilogue, shape)
        tiles = T.ceildiv(shape[0], height), T.ceildiv(shape[1], width)
        with T.Kernel(math.prod(tiles), threads=THREADS) as block:
            y, x = unravel(block, tiles)
            place = Placement((), y * height, x * width)
            tile = T.alloc_fragment(OUTPUTS_TILE, epilogue.out.dtype)
            T.pdl_sync()
            T.pdl_trigger()
            for i, j in T.Parallel(height, width):
                tile[i, j] = epilogue.stored(place.element(i, j))[0]
            softmax.start(tile, place, width)
            terms = softmax.terms(0, width)
            softmax.end()
            if softmax.matrix:
                softmax.matrix.apply(terms, place)

    return softmax


def finish(spec: SoftmaxSpec, dtype: DType, width: int, normalises: bool) -> T.PrimFunc:
    """A block takes a row, whose tiles are `width` wide. It writes `losses`, and any `totals` and terms."""

    @T.prim_func
    def softmax_finish() -> None:
        rows, columns = T.dynamic("M"), T.parameter("N", T.int32)
        labels, picked, partials = _declare_rows(spec, dtype, rows)
        losses, slots = _loose("losses", dtype, rows), partials.shape[1]
        if spec.matrix:
            padded = T.dynamic("padded", multiple_of=spec.multiple)
            matrix = Tensor("output0", spec.matrix, (rows, padded)).buffer
            if not normalises:
                totals = _loose("totals", dtype, rows)
        with T.Kernel(rows, threads=THREADS) as row:
            shares, joined = T.alloc_fragment(THREADS, dtype), T.alloc_fragment(1, dtype)
            strays, any_stray = T.alloc_fragment(THREADS, T.int32), T.alloc_fragment(1, T.int32)
            T.pdl_sync()
            T.pdl_trigger()
            for lane in T.Parallel(THREADS):
                shares[lane] = -T.infinity(dtype)
                for slot in T.serial(lane, slots, THREADS):
                    shares[lane] = T.max(shares[lane], partials[row, slot, 0])
            T.reduce_max(shares, joined, dim=0)
            shift = _shift(spec, joined[0]).named("shift")
            for lane in T.Parallel(THREADS):
                shares[lane], strays[lane] = 0, 0
                for slot in T.serial(lane, slots, THREADS):
                    gap = _shift(spec, partials[row, slot, 0]) - shift
                    shares[lane] += partials[row, slot, 1] * T.exp(gap)
                    strays[lane] = T.max(strays[lane], T.int32(gap != 0 and partials[row, slot, 1] != 0))
            T.reduce_sum(shares, joined, dim=0)
            T.reduce_max(strays, any_stray, dim=0)
            label = T.int32(T.clamp(T.int64(labels[row]), -1, columns))
            has_label, rest = label >= 0 and label < columns, joined[0].named("rest")
            below = T.if_then_else(has_label, _of(spec.logit, picked[row]) - shift, -T.infinity(dtype))
            term = T.exp(below)
            total = rest + term
            if spec.matrix:
                scale = 1 / total if normalises else T.cast(1, dtype)
                if normalises or any_stray[0] != 0:
                    for first in T.serial(0, padded, _RUN * THREADS):
                        for lane, j in T.Parallel(THREADS, _RUN):
                            start = first + lane * _RUN
                            factor = (
                                formulas.quick_exp(_shift(spec, partials[row, start // width, 0]) - shift)
                                * scale
                            )
                            matrix[row, start + j] = T.cast(matrix[row, start + j], dtype) * factor
                    T.sync_threads()
            if T.get_thread_binding() == 0:
                losses[row] = T.if_then_else(term >= rest, _log1p(rest / term), T.log(total) - below)
                if spec.matrix:
                    if has_label:
                        matrix[row, label] = -rest * scale * _of(spec.slope, picked[row])
                    if not normalises:
                        totals[row] = total

    return softmax_finish
