"""Batches of tiny matrices: straight-line vector code for one size and layout, run on every core.

A row of the result is one vector. The rows of `b` stay in registers while each element of `a` is spread over
a vector and multiplied in. A complex row is its real and imaginary parts in turn.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from gemmsmith.backends.cpu import threads
from gemmsmith.backends.cpu.memory import Array, log_call
from gemmsmith.backends.cpu.native.walk import SPAN, Walk, merged_axes, walk
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.builder import DOUBLE, INDEX, POINTER, REAL_OF_SIZE, Builder, Type, Value

# Beyond this, `b` overflows the registers and BLAS catches up.
MOST_IN_REGISTERS = 16
# From this height on, the odd rows are too few to be worth a kernel of their own.
_NEGLIGIBLE_REST = 128
_UNROLLED_PRODUCTS = 64
_BYTES_PER_TASK = 2**21


@dataclass(frozen=True)
class Tiny:
    """Takes `a`, `b` and `out`, their strides, and the parts of alpha and beta."""

    m: int
    n: int
    k: int
    part_size: int
    parts: int
    # In bytes, those of the rows and columns of `a`, `b` and `out`. None is a long one, which comes with each
    # call because it may grow with the batch.
    strides: tuple[int | None, ...]
    alpha_parts: int  # 0 where alpha is 1
    beta_parts: int  # 0 where beta is 0

    SIGNATURE: ClassVar[tuple[Type, ...]] = (*SPAN, *[POINTER] * 3, *[INDEX] * 6, *[DOUBLE] * 4)

    def write(self, code: Builder, processor: compiler.Processor) -> None:
        with walk(code, 3) as pointers:
            _Product(code, self).write(*pointers)


def fits(m: int, n: int, k: int) -> bool:
    return max(k, min(m, n)) <= MOST_IN_REGISTERS


def multiply(a: Array, b: Array, out: Array, alpha: complex, beta: complex) -> None:
    log_call("tiny", a, b, out, alpha, beta)
    if out.shape[-1] > MOST_IN_REGISTERS:
        a, b, out = b.mT, a.mT, out.mT
    m = out.shape[-2]
    if m <= MOST_IN_REGISTERS:
        _run(a, b, out, alpha, beta)
        return
    # A tall matrix is a batch of short ones that share `b`, so few kernels serve every height.
    whole = m - m % MOST_IN_REGISTERS
    rest = m - whole if m < _NEGLIGIBLE_REST else 1
    for rows, height in ((slice(whole), MOST_IN_REGISTERS), (slice(whole, m), rest)):
        if rows.start != m:
            short_a, short_out = (_split(x[..., rows, :], height) for x in (a, out))
            _run(short_a, b[..., None, :, :], short_out, alpha, beta)


def _split(tall: Array, height: int) -> Array:
    """Always a view: splitting an axis never needs a copy."""
    return tall.reshape(*tall.shape[:-2], -1, height, tall.shape[-1])


def _run(a: Array, b: Array, out: Array, alpha: complex, beta: complex) -> None:
    size = out.itemsize
    row_stride, column_stride = _strides(out)
    # Columns make the better vectors where they are contiguous: those of `a`, if the result has only one.
    if (row_stride if column_stride else _strides(a)[0]) == size != column_stride:
        a, b, out = b.mT, a.mT, out.mT
    parts = 2 if out.dtype.kind == "c" else 1
    (m, n), k = out.shape[-2:], a.shape[-1]
    strides = *_strides(a), *_strides(b), *_strides(out)
    known = tuple(stride if abs(stride) <= MOST_IN_REGISTERS * size else None for stride in strides)
    kernel = compiler.load(Tiny(m, n, k, size // parts, parts, known, _parts(alpha, 1), _parts(beta, 0)))
    batch = Walk((a, b, out), merged_axes((a, b, out), out.shape[:-2]))
    length = _BYTES_PER_TASK // (size * (m * k + k * n + m * n))
    arguments = *batch.addresses, *strides, alpha.real, alpha.imag, beta.real, beta.imag
    threads.for_each(
        lambda start: kernel.call(*batch.span(start, length), *arguments), range(0, batch.count, length)
    )


def _strides(array: Array) -> tuple[int, ...]:
    return tuple(array.strides[axis] if array.shape[axis] > 1 else 0 for axis in (-2, -1))


def _parts(scalar: complex, neutral: int) -> int:
    return 0 if scalar == neutral else 2 if scalar.imag else 1


class _Product:
    """Writes the code for one matrix of the batch."""

    def __init__(self, code: Builder, spec: Tiny) -> None:
        self.code, self.spec = code, spec
        self.real = REAL_OF_SIZE[spec.part_size]
        self.lanes = spec.n * spec.parts
        late = code.parameters[-10:-4]
        self.strides = [
            value if known is None else known for known, value in zip(spec.strides, late, strict=True)
        ]
        scalars = [each.cast("fptrunc", self.real) for each in code.parameters[-4:]]
        self.alpha, self.beta = scalars[: spec.alpha_parts], scalars[2:][: spec.beta_parts]

    def write(self, a: Value, b: Value, out: Value) -> None:
        code, spec = self.code, self.spec
        a_row_stride, a_column_stride, b_row_stride, b_column_stride, out_row_stride, out_column_stride = (
            self.strides
        )
        b_rows = [self._load(b + b_row_stride * k, b_column_stride) for k in range(spec.k)]

        def write_row(row: Value) -> None:
            a_row, out_row = a + row * a_row_stride, out + row * out_row_stride
            total = code.constant(self.real.vector(self.lanes), 0)
            for k, b_row in enumerate(b_rows):
                total = self._add_multiple(
                    total, self._scalars(self._pointers(a_row, [k], a_column_stride)), b_row
                )
            if self.alpha:
                total = self._add_multiple(code.constant(total.type, 0), self.alpha, total)
            if self.beta:
                total = self._add_multiple(total, self.beta, self._load(out_row, out_column_stride))
            self._store(total, out_row, out_column_stride)

        if spec.m * spec.k <= _UNROLLED_PRODUCTS:
            for row in range(spec.m):
                write_row(code.index(row))
        else:
            with code.loop(spec.m) as index:
                write_row(index)

    def _add_multiple(self, total: Value, factor: list[Value], row: Value) -> Value:
        """`total + factor * row`, where `factor` is a real part and perhaps an imaginary one."""
        for part, scalar in enumerate(factor):
            term = self._times_i(row) if part else row
            total = self.code.multiply_add(scalar.splat(self.lanes), term, total)
        return total

    def _times_i(self, row: Value) -> Value:
        lanes = [lane - 1 if lane % 2 else self.lanes + lane + 1 for lane in range(self.lanes)]
        return row.shuffled(lanes, -row)

    def _pointers(self, row: Value, columns: Iterable[int], stride: Value | int) -> list[Value]:
        """Pointers to the real numbers that make up these elements of a row."""
        spec = self.spec
        elements = [row + stride * column for column in columns]
        return [element + part * spec.part_size for element in elements for part in range(spec.parts)]

    def _scalars(self, pointers: list[Value]) -> list[Value]:
        return [self.code.load(self.real, pointer) for pointer in pointers]

    def _load(self, row: Value, stride: Value | int) -> Value:
        if stride == self.spec.part_size * self.spec.parts:
            return self.code.load(self.real.vector(self.lanes), row)
        return self.code.vector(self._scalars(self._pointers(row, range(self.spec.n), stride)))

    def _store(self, value: Value, row: Value, stride: Value | int) -> None:
        if stride == self.spec.part_size * self.spec.parts:
            self.code.store(value, row)
            return
        for lane, pointer in enumerate(self._pointers(row, range(self.spec.n), stride)):
            self.code.store(value.lane(lane), pointer)
