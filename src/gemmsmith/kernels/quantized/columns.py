"""Passes that quantise to 8 bits along the columns of a row-major matrix, and so transpose it.

A thread holds 16 rows of a few columns in registers. Eight lanes cover the 128 rows of a block, so they
find a column's largest size by shuffles, and each store of theirs is one whole cache line of codes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.formula import Formula, Outputs
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.core.quantization import BLOCK, Quantization
from gemmsmith.kernels import formulas
from gemmsmith.kernels.quantized.rows import Scaling, greatest_size, size_bits
from gemmsmith.kernels.quantized.sections import Sections, matrices
from gemmsmith.kernels.ragged import Bounds, spaced_start
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import bisect, declare, decoded, unravel

# The codes that a thread stores at once, and the lanes that share a block of them.
_RUN, _LANES = 16, 8
_THREADS, _SEARCH_THREADS, _OUTPUT_THREADS = 128, 256, 256


def _shares(batch: Sequence[T.Scalar]) -> T.Buffer:
    """Declares `largest`, which has the `size_bits` of each column's largest in each share of the rows."""
    shape = (*batch, T.dynamic("shares"), T.dynamic("padded", multiple_of=BLOCK))
    return declare("largest", TensorSpec(dtypes.int32, -1, MAX_ALIGNMENT), shape)


def largest(spec: TensorSpec, multiple: int, batch_axes: int, is_ragged: bool = False) -> T.PrimFunc:
    """Fills `largest`. It goes from the last rows to the first, which the next pass then finds in L2.

    If it `is_ragged`, the groups of one matrix's rows are the batch.
    """
    width, turns = MAX_ALIGNMENT // spec.dtype.itemsize, 8
    lines = _SEARCH_THREADS // _LANES

    @T.prim_func
    def largest() -> None:
        source = matrices("source", spec, multiple, batch_axes)
        *batch, rows, columns = source.shape
        bounds = Bounds() if is_ragged else None
        found = _shares([T.dynamic("groups")] if is_ragged else batch)
        blocks = (*found.shape[:-1], T.ceildiv(columns, _LANES * width))
        with T.Kernel(math.prod(blocks), threads=_SEARCH_THREADS) as block:
            *index, share, x = unravel(block, blocks)
            line, lane = divmod(T.get_thread_binding(), _LANES)
            elements, most = T.alloc_local((turns, width), spec.dtype), T.alloc_local(width, T.int32)
            of_lines = T.alloc_shared((lines, _LANES * width), T.int32)
            of_block = T.alloc_fragment(_LANES * width, T.int32)
            T.clear(most)
            T.pdl_sync()
            T.pdl_trigger()
            own = (
                _Rows(source, index, 0, rows) if bounds is None else _Rows(source, (), *bounds.span(index[0]))
            )
            chunks = T.ceildiv(own.size, turns * lines)
            for chunk in T.serial(share, chunks, T.max(found.shape[-2], 1)):
                top = T.max(chunks - 1 - chunk, 0) * (turns * lines) + line
                own.load(elements, top, lines, (x * _LANES + lane) * width)
                for turn in T.unroll(turns):
                    for j in T.unroll(width):
                        most[j] = T.max(most[j], size_bits(elements[turn, j]))
            for j in T.vectorized(width):
                of_lines[line, lane * width + j] = most[j]
            T.reduce_max(of_lines, of_block, dim=0)
            for j in T.Parallel(_LANES * width):
                found[*index, share, x * _LANES * width + j] = of_block[j]

    return largest


class _Rows(NamedTuple):
    """Some rows of one matrix. Those beyond them read as zeros."""

    source: T.Buffer
    matrix: Sequence[T.Scalar]
    start: T.Scalar
    size: T.Scalar

    @T.macro
    def load(self, elements: T.Buffer, top: T.Scalar, step: int, left: T.Scalar) -> None:
        beyond = self.source.shape[-2]
        for i in T.unroll(elements.shape[0]):
            own = top + i * step
            row = own if self.size is beyond else T.if_then_else(own < self.size, self.start + own, beyond)
            for j in T.vectorized(elements.shape[1]):
                elements[i, j] = self.source[*self.matrix, row, left + j]


def quantize_columns(matrix: Quantization, spec: TensorSpec, multiple: int, batch_axes: int) -> T.PrimFunc:
    """`quantization.rounding` of the transpose of `source`, in groups of 128 or whole columns.

    The latter take their scales from `largest`.
    """
    span = _THREADS // _LANES * MAX_ALIGNMENT // spec.dtype.itemsize

    @T.prim_func
    def quantize() -> None:
        source = matrices("source", spec, multiple, batch_axes)
        *batch, rows, columns = source.shape
        found, stored = None if matrix.group else _shares(batch), Sections(matrix, batch)
        tiles = (*batch, T.ceildiv(rows, BLOCK), T.ceildiv(columns, span))
        with T.Kernel(math.prod(tiles), threads=_THREADS, min_blocks=4) as block:
            *index, y, x = unravel(block, tiles)
            T.pdl_sync()
            T.pdl_trigger()
            own = _Rows(source, index, 0, rows)
            for column, scale in _columns(
                matrix, own, found, index, (y * BLOCK, x * span), stored.codes, y * BLOCK
            ):
                if matrix.group or y == 0:
                    stored.scales[*index, y if matrix.group else 0, column] = scale

    return quantize


def quantize_groups(matrix: Quantization, spec: TensorSpec, multiple: int) -> T.PrimFunc:
    """Quantises the whole columns of each group of rows. In `codes`, a group lies from its `spaced_start`."""
    span, code_type = _THREADS // _LANES * MAX_ALIGNMENT // spec.dtype.itemsize, matrix.kind.code_type
    assert code_type is not None

    @T.prim_func
    def quantize() -> None:
        source, bounds, groups = matrices("source", spec, multiple, 0), Bounds(), T.dynamic("groups")
        columns, length = source.shape[-1], T.dynamic("length", multiple_of=BLOCK)
        found, codes = _shares([groups]), declare("codes", TensorSpec(code_type, -1, _RUN), (columns, length))
        scales = declare("scales", TensorSpec(matrix.scale_type, -1, 1), (groups, columns))
        tiles = length // BLOCK, T.ceildiv(columns, span)
        with T.Kernel(math.prod(tiles), threads=_THREADS, min_blocks=4) as block:
            y, x = unravel(block, tiles)
            T.pdl_sync()
            T.pdl_trigger()
            group = T.max(bisect(groups, lambda g: spaced_start(bounds.bound(g), g) <= y * BLOCK), 0)
            own = _Rows(source, (), *bounds.span(group))
            top = y * BLOCK - spaced_start(own.start, group)
            if top < T.max(own.size, 1):
                for column, scale in _columns(
                    matrix, own, found, (group,), (top, x * span), codes, y * BLOCK
                ):
                    if top == 0:
                        scales[group, column] = scale

    return quantize


@T.macro
def _columns(
    matrix: Quantization,
    rows: _Rows,
    found: T.Buffer | None,
    index: Sequence[T.Scalar],
    corner: Sequence[T.Scalar],
    codes: T.Buffer,
    first: T.Scalar,
) -> Iterator[tuple[T.Scalar, T.Value]]:
    """Stores the codes of a block's tile from `first` on, and gives one thread each column and its scale."""
    (strip, lane), dtype = divmod(T.get_thread_binding(), _LANES), rows.source.dtype
    width = MAX_ALIGNMENT // dtype.itemsize
    left, elements = corner[1] + strip * width, T.alloc_local((_RUN, width), dtype)
    rows.load(elements, corner[0] + lane * _RUN, 1, left)
    sizes = None if found is None else _whole_sizes(found, index, lane, left, width)
    for j in list(range(width)):
        values = [elements[i, j] for i in list(range(_RUN))]
        among = values if sizes is None else [T.reinterpret(sizes[j], T.float32)]
        scaling = Scaling(matrix, greatest_size(among, _LANES))
        _store_codes(scaling, values, codes, (*rows.matrix, left + j), first + lane * _RUN)
        if lane == j:
            yield left + j, scaling.stored


def quantize_outputs(matrix: Quantization, outputs: Outputs, spec: TensorSpec, multiple: int) -> T.PrimFunc:
    """Quantises each output in groups of 128 along its axis, and reads `source0` and so on once.

    The outputs along rows are the batch of `row_codes` and `row_scales`. Those along columns wait in shared
    memory, as bfloat16, and leave transposed.
    """
    by_rows, by_columns = ([x.function for x in outputs.parts if x.axis == axis] for axis in (-1, -2))
    lines, vector = _OUTPUT_THREADS // _LANES, MAX_ALIGNMENT // spec.dtype.itemsize

    @T.macro
    def load(sources: Sequence[T.Buffer], row: T.Scalar, left: T.Scalar, given: T.Buffer) -> None:
        for (n, source), first in itertools.product(enumerate(sources), range(0, _RUN, vector)):
            for j in T.vectorized(vector):
                given[n, first + j] = source[row, left + first + j]

    @T.macro
    def evaluate(given: T.Buffer, inside: T.Value) -> dict[Formula, T.Buffer]:
        """Only so many of the values count. A function need not be zero at the zeros beyond the edge."""
        made = {each: T.alloc_local(_RUN, T.float32) for each in dict.fromkeys((*by_rows, *by_columns))}
        for j in T.unroll(_RUN):
            inputs = [(T.float32(given[n, j]),) for n in list(range(outputs.inputs))]
            for function, values in made.items():
                values[j] = formulas.evaluate(function, inputs, dtypes.float32)[0]
        if inside < _RUN:
            for values in made.values():
                for j in T.unroll(_RUN):
                    values[j] = T.if_then_else(j < inside, values[j], 0)
        return made

    @T.prim_func
    def quantize() -> None:
        sources = [matrices(f"source{n}", spec, multiple, 0) for n in list(range(outputs.inputs))]
        rows, columns = sources[0].shape
        along_rows = [_Blocks("row", matrix, len(by_rows), rows)] * len(by_rows) if by_rows else []
        along_columns = _Blocks("column", matrix, len(by_columns), columns) if by_columns else None
        tiles = T.ceildiv(rows, BLOCK), T.ceildiv(columns, BLOCK)
        with T.Kernel(math.prod(tiles), threads=_OUTPUT_THREADS, min_blocks=2) as block:
            y, x = unravel(block, tiles)
            line, lane = divmod(T.get_thread_binding(), _LANES)
            left, waiting = x * BLOCK + lane * _RUN, [_Tile() for _ in by_columns]
            given = T.alloc_local((len(sources), _RUN), spec.dtype)
            T.pdl_sync()
            T.pdl_trigger()
            for top in T.serial(0, BLOCK, lines):
                row = y * BLOCK + top + line
                load(sources, row, left, given)
                made = evaluate(given, T.if_then_else(row < rows, columns - left, 0).named("inside"))
                for n, (blocks, function) in enumerate(zip(along_rows, by_rows, strict=True)):
                    values = [made[function][j] for j in list(range(_RUN))]
                    blocks.write(values, _greatest(values), (n, row, x), lane)
                for tile, function in zip(waiting, by_columns, strict=True):
                    tile.put(made[function], top + line, lane * _RUN)
            if along_columns is not None:
                T.sync_threads()
                for n, tile in enumerate(waiting):
                    for j, values, size in tile.columns(lane, line):
                        along_columns.write(values, size, (n, x * BLOCK + j, y), lane)

    return quantize


def _greatest(values: Sequence[T.Value]) -> T.Value:
    """The largest size among the values of the lanes that share a block. A NaN shows in its own code."""
    most: T.Value = functools.reduce(T.max, map(T.abs, values)).named("most")
    for distance in (1, 2, 4):
        most = T.max(most, T.shfl_xor(most, distance)).named("most")
    return most


class _Tile:
    """A square of bfloat16 in shared memory, as pairs. The padding puts each lane's rows in other banks."""

    _ROW, _VECTOR = BLOCK // 2, 4
    _PITCH, _OWN = _RUN * _ROW + _VECTOR, _ROW * _LANES // _OUTPUT_THREADS

    def __init__(self) -> None:
        self._pairs = T.alloc_shared(_LANES * self._PITCH, T.bfloat16x2)

    @T.macro
    def put(self, values: T.Buffer, row: T.Scalar, column: T.Scalar) -> None:
        pairs = T.alloc_local(_RUN // 2, T.bfloat16x2)
        for j in T.unroll(_RUN // 2):
            pairs[j] = T.bfloat16x2(values[2 * j], values[2 * j + 1])
        start = row // _RUN * self._PITCH + row % _RUN * self._ROW + column // 2
        for first in (0, self._VECTOR):
            for j in T.vectorized(self._VECTOR):
                self._pairs[start + first + j] = pairs[first + j]

    @T.macro
    def columns(self, lane: T.Scalar, strip: T.Scalar) -> Iterator[tuple[T.Scalar, list[T.Value], T.Value]]:
        """Each column of that strip, with the lane's values in it and its largest size."""
        own = T.alloc_local((_RUN, self._OWN), T.bfloat16x2)
        for i in T.unroll(_RUN):
            for j in T.vectorized(self._OWN):
                own[i, j] = self._pairs[lane * self._PITCH + i * self._ROW + strip * self._OWN + j]
        for j in list(range(self._OWN)):
            pairs = [own[i, j] for i in list(range(_RUN))]
            sizes = _greatest(pairs)
            for half in (0, 1):
                values = [T.float32(T.extract(pair, half)) for pair in pairs]
                yield 2 * (strip * self._OWN + j) + half, values, T.extract(sizes, half)


class _Blocks:
    """Declares the codes of a batch of matrices with so many lines, and a float32 for each 128 of a line."""

    def __init__(self, name: str, matrix: Quantization, count: int, lines: T.Scalar) -> None:
        assert matrix.kind.code_type is not None
        pitch, groups = T.dynamic(f"{name}_pitch", multiple_of=_RUN), T.dynamic(f"{name}_groups")
        codes = TensorSpec(matrix.kind.code_type, -1, MAX_ALIGNMENT)
        self._matrix, self._codes = matrix, declare(f"{name}_codes", codes, (count, lines, pitch))
        self._scales = declare(f"{name}_scales", TensorSpec(dtypes.float32, -1, 4), (count, groups, lines))

    @T.macro
    def write(
        self, values: Sequence[T.Value], size: T.Value, block: Sequence[T.Scalar], lane: T.Scalar
    ) -> None:
        """`block` is the matrix, the line and the group."""
        (number, line, group), scaling = block, Scaling(self._matrix, size_bits(size))
        _store_codes(scaling, values, self._codes, (number, line), group * BLOCK + lane * _RUN)
        if lane == 0:
            self._scales[number, group, line] = decoded(scaling.stored, self._matrix.scale_type)


@T.macro
def _whole_sizes(
    found: T.Buffer, index: Sequence[T.Scalar], lane: T.Scalar, left: T.Scalar, width: int
) -> T.Buffer:
    """The largest of this lane's shares."""
    most, more = T.alloc_local(width, T.int32), T.alloc_local(width, T.int32)
    T.clear(most)
    for share in T.serial(lane, found.shape[-2], _LANES):
        for j in T.vectorized(width):
            more[j] = found[*index, share, left + j]
        for j in T.unroll(width):
            most[j] = T.max(most[j], more[j])
    return most


@T.macro
def _store_codes(
    scaling: Scaling, values: Sequence[T.Value], codes: T.Buffer, line: Sequence[T.Scalar], first: T.Scalar
) -> None:
    own = T.alloc_local(len(values), values[0].dtype)
    for i, value in enumerate(values):
        own[i] = value
    # Here the conversions go in pairs.
    for i in T.vectorized(len(values)):
        codes[*line, first + i] = scaling.code(own[i])
