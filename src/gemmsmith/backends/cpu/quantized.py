"""The CPU's passes around quantised operands."""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Sequence

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.cpu import elementwise, threads
from gemmsmith.backends.cpu.memory import Array, Layout
from gemmsmith.backends.cpu.native import narrow, product
from gemmsmith.backends.cpu.native.decode import Codes, Decode
from gemmsmith.backends.cpu.routines import batch_offsets
from gemmsmith.backends.quantized.operands import matrix_of
from gemmsmith.core.dtypes import float32
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.quantization import UNIT_ROWS, Quantization
from gemmsmith.planner.builder import Builder, Tensor
from gemmsmith.planner.steps import Ref, Start
from gemmsmith.quantization import packing, rounding
from gemmsmith.runtime.native import compiler

_PANEL_BYTES = 16 << 20
# NumPy's temporaries for so many elements stay in the second-level cache.
_PIECE_ELEMENTS = 1 << 17
_PASS_MICROSECONDS, _ELEMENTS_PER_MICROSECOND = 30, 300
_GENERATED_SPEEDUP, _TASK_ELEMENTS = 16, 1 << 20


def panel_bytes(problem: Problem) -> int:
    return _PANEL_BYTES


def _microseconds(elements: int) -> float:
    return _PASS_MICROSECONDS + elements / _ELEMENTS_PER_MICROSECOND


def _pieces(
    batch: Sequence[int], rows: range, columns: int, grain: int
) -> list[tuple[tuple[slice, ...], range]]:
    """Some matrices and some of their rows each, of about `_PIECE_ELEMENTS` in all."""
    height = round_up(ceildiv(_PIECE_ELEMENTS, max(columns, 1)), grain)
    count = ceildiv(_PIECE_ELEMENTS, max(len(rows) * columns, 1))
    steps = (*[1] * (len(batch) - 1), count)[: len(batch)]
    return [
        (
            tuple(slice(i * step, (i + 1) * step) for i, step in zip(index, steps, strict=True)),
            rows[first:][:height],
        )
        for index in np.ndindex(*map(ceildiv, batch, steps))
        for first in range(0, len(rows), height)
    ]


def _buffers(matrix: Quantization, batch: Sequence[int], operand: Operand) -> Layout:
    return Layout((*batch, matrix.nbytes), np.dtype(np.uint8), (*operand.batch_strides, 1))


def expand(
    plan: Builder, batch: Sequence[int], source: Operand, target: Operand, rows: range, columns: range
) -> None:
    matrix, shape = matrix_of(source), (*batch, len(rows), len(columns))
    stored, dense = _buffers(matrix, batch, source), Layout.of(target, shape)

    def run(stream: int, source: int, target: int) -> None:
        buffers, elements = stored.at(source), dense.at(target)

        def fill(piece: tuple[tuple[slice, ...], range]) -> None:
            matrices, own = piece
            part = elements[*matrices, own.start - rows.start : own.stop - rows.start]
            with np.errstate(all="ignore"):
                elementwise.convert(packing.values(matrix, buffers[matrices], own, columns), part)

        threads.for_each(fill, _pieces(batch, rows, len(columns), UNIT_ROWS))

    copies, count = [f"expands {source.name} to {target.dtype}"], math.prod(shape)
    refs = [Ref(source.name), Ref(target.name)]
    if _can_generate(matrix, target, count):
        prepare = functools.partial(_generated_expansion, batch, source, target, rows, columns)
        plan.call("dequantize", prepare, refs, _microseconds(count // _GENERATED_SPEEDUP), copies=copies)
    else:
        plan.call("dequantize", lambda: run, refs, _microseconds(count), copies=copies)


def _can_generate(matrix: Quantization, target: Operand, elements: int) -> bool:
    if elements < _PIECE_ELEMENTS or matrix.has_order or not compiler.available():
        return False
    processor = compiler.processor()
    return Codes.of(matrix).can_decode(processor) and narrow.can_round(float32, target.dtype, processor)


def _generated_expansion(
    batch: Sequence[int], source: Operand, target: Operand, rows: range, columns: range
) -> Start:
    kernel = compiler.load(Decode(Codes.of(matrix_of(source)), target.dtype, pads=False))
    *steps, pitch, _ = (step * target.dtype.itemsize for step in target.strides)
    height, parts = round_up(ceildiv(_TASK_ELEMENTS, len(columns)), UNIT_ROWS), product.sections(source)
    offsets = batch_offsets(batch, [source.batch_strides, steps])
    tasks = [(*each, first) for each in offsets for first in range(0, len(rows), height)]

    def run(stream: int, source: int, target: int) -> None:
        def fill(task: tuple[int, ...]) -> None:
            at_source, at_target, first = task
            table = array.array("q")
            for part, offset in parts:
                table.extend(
                    [source + at_source + offset, *(x * part.dtype.itemsize for x in part.strides[-2:])]
                )
            sizes = rows.start + first, columns.start, min(height, len(rows) - first), len(columns)
            kernel.call(table.buffer_info()[0], *sizes, target + at_target + first * pitch, 1, pitch)

        threads.for_each(fill, tasks)

    return run


def reorder(plan: Builder, shape: Sequence[int], source: Operand, target: Operand, order: Tensor) -> None:
    given, wanted = (Layout.of(each, tuple(shape)) for each in (source, target))
    indices = Layout(order.shape[-1:], numpy_dtype(order.dtype))

    def run(stream: int, source: int, target: int, order: int) -> None:
        wanted.at(target)[...] = given.at(source).take(indices.at(order), -1)

    refs = [Ref(each.name) for each in (source, target, order)]
    copies = [f"reorders the columns of {source.name}"]
    plan.call("reorder", lambda: run, refs, _microseconds(math.prod(shape)), copies=copies)


def quantize(plan: Builder, batch: Sequence[int], source: Operand, target: Operand) -> None:
    matrix = matrix_of(target)
    shape = (*batch, matrix.rows, matrix.columns)
    dense, stored = Layout.of(source, shape), _buffers(matrix, batch, target)
    pieces = _pieces(batch, range(matrix.rows), matrix.columns, max(matrix.group_rows, UNIT_ROWS))

    def run(stream: int, source: int, target: int) -> None:
        elements, buffers = dense.at(source), stored.at(target)
        buffers.fill(0)

        def read(matrices: tuple[slice, ...], rows: range) -> Array:
            return elements[*matrices, rows.start : rows.stop]

        largest = np.zeros(batch, np.float32) if matrix.format == "nvfp4" else None
        for matrices, rows in () if largest is None else pieces:
            assert largest is not None
            largest[matrices] = np.maximum(largest[matrices], rounding.largest_finite(read(matrices, rows)))

        def fill(piece: tuple[tuple[slice, ...], range]) -> None:
            matrices, rows = piece
            parts = rounding.rounded(matrix, read(*piece), None if largest is None else largest[matrices])
            packing.write(matrix, buffers[matrices], parts, rows.start)

        threads.for_each(fill, pieces)

    refs = [Ref(source.name), Ref(target.name)]
    plan.call("quantize", lambda: run, refs, _microseconds(math.prod(shape)))
