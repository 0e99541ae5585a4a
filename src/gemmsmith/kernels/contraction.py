"""Kernels for tensors with any number of axes: a permuting copy, and a contraction off the tensor cores."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.spec import CONTRACTION_THREADS, DirectSpec, PermuteSpec, TensorSpec
from gemmsmith.kernels.tensors import (
    Index,
    Number,
    Tensor,
    add,
    converted,
    multiply_add,
    part_count,
    unravel,
    working_type,
)

_WARP = 32
_NOT_NEGATIVE = (1 << 30) - 1


class _Side:
    """One side of a permutation's tiles: axes that count as one, with each line's offsets in a table.

    Declares `<name>_size0` and so on, and for each axis its stride in the source and in the target.
    """

    def __init__(self, name: str, axes: int, extent: int, index_type: T.Dtype) -> None:
        self._extent, self._type = extent, index_type
        self._sizes, *self._strides = (
            [T.parameter(f"{name}_{what}{axis}", index_type) for axis in range(axes)]
            for what in ("size", "source", "target")
        )
        self.tiles = T.ceildiv(math.prod(self._sizes), extent)

    @T.macro
    def tabulate(self, tile: T.Value, origins: Sequence[T.Scalar]) -> T.Buffer:
        """A line past the end gets an offset so far below zero that every access with it is dropped."""
        table = T.alloc_shared((2, self._extent), self._type)
        for line in T.Parallel(self._extent):
            index = unravel(T.cast(tile, self._type) * self._extent + line, self._sizes)
            is_inside = index[0] < self._sizes[0]
            for which, (origin, strides) in enumerate(zip(origins, self._strides, strict=True)):
                offset = origin + sum(
                    T.min(i, size) * x for i, size, x in zip(index, self._sizes, strides, strict=True)
                )
                table[which, line] = T.if_then_else(is_inside, offset, -(1 << self._type.bits - 2))
        return table


def permute(spec: PermuteSpec) -> T.PrimFunc:
    """Copies units of `words` words between any two layouts. Offsets count units from the lowest address.

    A tile's columns follow the target's innermost axes, and its rows the source's. Only a table's entries
    take divisions, so the number of axes costs an element nothing.
    """
    (height, width), words = spec.tile, spec.words
    turns, index_type = height * width // CONTRACTION_THREADS, T.int64 if spec.is_wide else T.int32

    def declared(name: str) -> Any:
        units = T.dynamic(f"{name}_units", index_type)
        return T.parameter(name, T.Tensor((units, words), spec.word, words * spec.word.itemsize))

    @T.prim_func
    def permute() -> None:
        source, target = declared("source"), declared("target")
        origins = [T.parameter(f"{name}_origin", index_type) for name in ("source", "target")]
        rows = _Side("row", spec.axes[0], height, index_type)
        columns = _Side("column", spec.axes[1], width, index_type)
        with T.Kernel(T.int32(rows.tiles * columns.tiles), threads=CONTRACTION_THREADS) as block:
            y, x = unravel(block, (rows.tiles, columns.tiles))
            down, across = rows.tabulate(y, origins), columns.tabulate(x, (0, 0))
            held = T.alloc_local((turns, words), spec.word)
            places = [turn * CONTRACTION_THREADS + T.get_thread_binding() for turn in list(range(turns))]
            written = [divmod(place, width) for place in places]
            read = [divmod(place, height)[::-1] for place in places] if spec.transposes else written
            T.sync_threads()
            T.pdl_sync()
            T.pdl_trigger()
            for turn, (i, j) in enumerate(read):
                offset = down[0, i] + across[0, j]
                for word in T.vectorized(words):
                    held[turn, word] = source[offset, word]
            if spec.transposes:
                # One more bank to a row keeps a column's units in different banks.
                padding = max(4 // (words * spec.word.itemsize), 1)
                tile = T.alloc_shared((width, height + padding, words), spec.word)
                for turn, (i, j) in enumerate(read):
                    for word in T.vectorized(words):
                        tile[j, i, word] = held[turn, word]
                T.sync_threads()
                for turn, (i, j) in enumerate(written):
                    for word in T.vectorized(words):
                        held[turn, word] = tile[j, i, word]
            for turn, (i, j) in enumerate(written):
                offset = down[1, i] + across[1, j]
                for word in T.vectorized(words):
                    target[offset, word] = held[turn, word]

    return permute


class _Runs:
    """Axes of which one is dealt out in runs: of neighbours if they are vectors, and else evenly spaced.

    With 32-bit indices it divides by multiplying (Granlund and Montgomery, 1994), and for each axis but the
    first declares `<name>_multiplier1` and `<name>_shift1`, and so on.
    """

    def __init__(self, name: str, axes: int, run: int, spec: DirectSpec) -> None:
        self._run, self._is_vector, self._axis = run, spec.is_vector, spec.run_axis % max(axes, 1)
        multiples = [*[1] * (axes - 1), run if spec.is_vector else 1][:axes]
        self.shape = [
            T.dynamic(f"{name}{axis}", "int64" if spec.is_wide else "int32", multiple_of=multiple)
            for axis, multiple in enumerate(multiples)
        ]
        self._counts = [
            T.ceildiv(size, run) if axis == self._axis else size for axis, size in enumerate(self.shape)
        ]
        self.count = math.prod(self._counts)
        self._reciprocals = [
            (T.parameter(f"{name}_multiplier{axis}", T.uint32), T.parameter(f"{name}_shift{axis}", T.uint32))
            for axis in range(1, 0 if spec.is_wide else axes)
        ]

    def place(self, number: Any) -> Index:
        """Past the last run it lies outside the tensor, where every element reads as zero."""
        index = self._unravelled(number)
        if self._axis == 0 and self._run > 1 and not self._is_vector:
            return [T.if_then_else(number < self.count, index[0], self.shape[0]).named("index"), *index[1:]]
        return index

    def _unravelled(self, number: Any) -> Index:
        if not self._reciprocals:
            return [index.named("index") for index in unravel(number, self._counts)]
        inner: list[T.Scalar] = []
        for count, (multiplier, shift) in zip(self._counts[:0:-1], self._reciprocals[::-1], strict=True):
            high = T.uint32(T.uint64(T.uint32(number) * 2) * T.uint64(multiplier) >> 32)
            quotient = T.int32(high >> (shift & 31)).named("quotient")
            # The mask changes nothing, and spares a test for each access.
            inner.insert(0, ((number - quotient * count) & _NOT_NEGATIVE).named("index"))
            number = quotient
        return [(number & _NOT_NEGATIVE).named("index"), *inner]

    def element(self, place: Index, j: T.Scalar) -> Index:
        if self._run == 1:
            return place
        axis = self._axis
        along = place[axis] * self._run + j if self._is_vector else place[axis] + j * self._counts[axis]
        return *place[:axis], along, *place[axis + 1 :]


def direct(spec: DirectSpec) -> T.PrimFunc:
    """Sums products of up to two tensors where they lie. With none, each result is one.

    `lanes` threads share each result's terms, and a block along the grid's second axis takes `steps` steps of
    them. With `is_split` those blocks' sums are the result, whose first axis tells them apart.
    """
    run, lanes, groups = spec.run, spec.lanes, CONTRACTION_THREADS // spec.lanes
    working, results = working_type(spec.accumulator), 1 if spec.along_sum else run

    @T.prim_func
    def direct() -> None:
        kept = _Runs("size", spec.axes[0], results, spec)
        summed = _Runs("length", spec.axes[1], run // results, spec)

        def ordered(outer: Index, inner: Index) -> Index:
            return (*outer, *inner) if spec.along_sum else (*inner, *outer)

        shape = ordered(kept.shape, summed.shape)
        factors = [(Tensor(name, each, shape), each) for name, each in zip("ab", spec.factors, strict=False)]
        parts = [T.dynamic("parts")] if spec.is_split else []
        epilogue = Epilogue(spec.epilogue, (*parts, *kept.shape))
        steps = T.parameter("steps", T.int32) if summed.shape else 1
        wide = T.int64 if spec.is_wide else T.int32

        def fetched(factor: Tensor, each: TensorSpec, place: Index, term: Index) -> list[Number]:
            """A run of it. Both parts of a complex number come in one load."""
            values = T.alloc_local((run, part_count(factor.dtype)), real_part(factor.dtype))

            def index(j: T.Scalar) -> Index:
                return each.collapsed(ordered(kept.element(place, j), summed.element(term, j)), 0)

            if factor.dtype.is_complex:
                for j in list(range(run)):
                    for component in T.vectorized(2):
                        values[j, component] = factor.buffer[*index(j), component]
            else:
                for j in T.vectorized(run):
                    values[j, 0] = factor.buffer[tuple(index(j))]
            found = [number(values, j) for j in list(range(run))]
            return [(x[0], -x[1]) for x in found] if each.conjugated else found

        def number(values: T.Buffer, j: T.Scalar) -> Number:
            return converted([values[j, component] for component in list(range(values.shape[1]))], working)

        def take(acc: T.Buffer, loaded: Sequence[Sequence[Number]]) -> None:
            for j in list(range(run)):
                *others, last = [values[j] for values in loaded] or [converted([1], working)]
                total = number(acc, j % results) if summed.shape else ()
                total = multiply_add(others[0], last, total) if others else add(last, total)
                for component, value in enumerate([part.named("total") for part in total]):
                    acc[j % results, component] = value

        blocks = T.int32(T.ceildiv(kept.count, groups))
        with T.Kernel(blocks, functools.reduce(T.max, parts, 1), threads=CONTRACTION_THREADS) as (
            block,
            part,
        ):
            thread = T.get_thread_binding()
            group, lane = divmod(thread, lanes) if spec.along_sum else divmod(thread, groups)[::-1]
            place = kept.place(wide(block) * groups + group)
            acc = T.alloc_local((results, part_count(spec.accumulator)), working)
            T.clear(acc)
            T.pdl_sync()
            T.pdl_trigger()
            for step in T.serial(steps):
                first = (wide(part) * steps + step) * spec.depth * lanes + lane
                # All of a step's loads start before any is used. Terms past the end read as zeros.
                terms = [summed.place(first + turn * lanes) for turn in list(range(spec.depth))]
                for loaded in [[fetched(*x, place, term) for x in factors] for term in terms]:
                    take(acc, loaded)
            _add_lanes(acc, lane, lanes, 1 if spec.along_sum else groups)
            if lane == 0:
                for j in T.vectorized(results):
                    index = (*[part] * len(parts), *kept.element(place, j))
                    epilogue.store(converted(number(acc, j), real_part(spec.accumulator)), index)

    return direct


@T.macro
def _add_lanes(acc: T.Buffer, lane: T.Value, lanes: int, spacing: int) -> None:
    """Gives lane 0 the sum of all, in a fixed order. Lanes are `spacing` threads apart."""
    cells = [divmod(cell, acc.shape[1]) for cell in list(range(math.prod(acc.shape)))]
    for distance in [1 << bit for bit in list(range(5)) if spacing <= 1 << bit < spacing * lanes]:
        for cell in cells:
            acc[cell] += T.shfl_xor(acc[cell], distance)
    stride = max(spacing, _WARP)
    if spacing * lanes > stride:
        shares, thread = T.alloc_shared((len(cells), CONTRACTION_THREADS), acc.dtype), T.get_thread_binding()
        for number, cell in enumerate(cells):
            shares[number, thread] = acc[cell]
        T.sync_threads()
        if lane == 0:
            for other in list(range(stride, spacing * lanes, stride)):
                for number, cell in enumerate(cells):
                    acc[cell] += shares[number, thread + other]
