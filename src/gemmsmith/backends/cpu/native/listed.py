"""Lists of small products, each with sizes and strides of its own, in one call of generated code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gemmsmith.arrays.numpy import address_of
from gemmsmith.backends.cpu import threads
from gemmsmith.backends.cpu.memory import Array
from gemmsmith.backends.cpu.native import narrow
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import real_part
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.builder import DOUBLE, INDEX, INT32, POINTER, Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

# Beyond this side, BLAS is faster by more than a call of its own costs.
LARGEST_SIDE = 96
# A product's record has the address, rows, columns and two strides in bytes of `a`, `b`, `out` and `c`.
# Its last word says whether it is small: within that side, and with contiguous rows of `out` and `c`.
ARRAYS, FIELDS = 4, 5
RECORD_BYTES = 8 * (ARRAYS * FIELDS + 1)
_VECTORS = 2
_MICROSECONDS_PER_PRODUCT = 0.4
_PRODUCTS_PER_TASK = 128


def multiply(dtype: DType, records: Array, has_c: bool, alpha: float, beta: float) -> None:
    """The products that are small."""
    kernel, count, table = compiler.load(Listed(dtype, has_c)), len(records), address_of(records)
    length = count if threads.worth(count * _MICROSECONDS_PER_PRODUCT) == 1 else _PRODUCTS_PER_TASK
    threads.for_each(
        lambda start: kernel.call(table, start, min(start + length, count), alpha, beta),
        range(0, count, length),
    )


@dataclass(frozen=True)
class Listed:
    """Takes the records, a range of them, alpha and beta."""

    dtype: DType
    has_c: bool

    SIGNATURE: ClassVar[tuple[Type, ...]] = (POINTER, INDEX, INDEX, DOUBLE, DOUBLE)

    def write(self, code: Builder, processor: Processor) -> None:
        table, start, stop, *scalars = code.parameters
        product = _Product(code, self, processor, scalars)
        with code.loop(stop, 1, start) as index:
            record = table + index * RECORD_BYTES
            with code.when(code.load(INDEX, record + (RECORD_BYTES - 8)) > 0):
                parts = (record + 8 * FIELDS * place for place in range(3 + self.has_c))
                product.write(*([code.load(POINTER, x), *code.integers(x + 8, FIELDS - 1)] for x in parts))


class _Product:
    """A strip of `b` is copied to the stack, and passed by each few rows of `a`. Masks cut its edge."""

    def __init__(self, code: Builder, spec: Listed, processor: Processor, scalars: list[Value]) -> None:
        self.code, self.real, self.parts = (
            code,
            narrow.stored(real_part(spec.dtype)),
            1 + spec.dtype.is_complex,
        )
        self.size, self.lanes = spec.dtype.itemsize, processor.vector_bytes // self.real.size
        self.vector, self.height = self.real.vector(self.lanes), 4 // self.parts
        self.pitch = _VECTORS * self.vector.size
        self.strip = code.slot(LARGEST_SIDE * self.pitch)
        self.alpha, self.beta = (each.cast("fptrunc", self.real).splat(self.lanes) for each in scalars)

    def write(self, a: list[Value], b: list[Value], out: list[Value], c: list[Value] | None = None) -> None:
        code, (_, m, k, *_), n = self.code, a, b[2]
        with code.loop(n, self.pitch // self.size) as column:
            lanes = ((n - column) * self.parts).cast("trunc", INT32).splat(self.lanes)
            starts = range(0, _VECTORS * self.lanes, self.lanes)
            masks = [code.constant(lanes.type, list(range(x, x + self.lanes))) < lanes for x in starts]
            self._copy_strip(b, column, masks)
            with code.loop(m, self.height) as first:
                # The last row stands for any beyond it.
                rows = [code.minimum(first + i, m - 1) for i in range(self.height)]
                sums = self._sums([a[0] + row * a[3] for row in rows], a[4], k)
                results = {}
                for i, row in enumerate(rows):
                    for j, mask in enumerate(masks):
                        offset, total = column * self.size + j * self.vector.size, sums[i][j] * self.alpha
                        if c is not None:
                            total = total + self._load(c[0] + (row * c[3] + offset), mask) * self.beta
                        results[i, j] = total, out[0] + (row * out[3] + offset)
                # Only now, since `c` may be `out` and a row may come twice.
                for (_, j), (total, place) in results.items():
                    self._store(total, place, masks[j])

    def _copy_strip(self, b: list[Value], column: Value, masks: list[Value]) -> None:
        code, (address, k, n, row_stride, stride) = self.code, b
        start, is_dense = address + column * stride, stride.equals(self.size)
        with code.when(is_dense), code.loop(k) as row:
            for j, mask in enumerate(masks):
                words = self._load(start + (row * row_stride + j * self.vector.size), mask)
                code.store(words, self.strip + (row * self.pitch + j * self.vector.size))
        with code.when(~is_dense), code.loop(k) as row:
            # The last column stands for any beyond it.
            places = (code.minimum(n - column - 1, j) for j in range(self.pitch // self.size))
            for j, place in enumerate(places):
                element = code.load(self.real.vector(self.parts), start + (row * row_stride + place * stride))
                code.store(element, self.strip + (row * self.pitch + j * self.size))

    def _sums(self, rows: list[Value], stride: Value, k: Value) -> list[list[Value]]:
        code, zero = self.code, self.code.constant(self.vector, 0)
        totals = [[[code.variable(zero) for _ in range(self.parts)] for _ in range(_VECTORS)] for _ in rows]
        with code.loop(k) as index:
            start = self.strip + index * self.pitch
            terms = [code.load(self.vector, start + j * self.vector.size) for j in range(_VECTORS)]
            for row, own in zip(rows, totals, strict=True):
                for part in range(self.parts):
                    factor = code.load(self.real, row + (index * stride + part * self.real.size))
                    for term, total in zip(terms, own, strict=True):
                        total[part].set(code.multiply_add(factor.splat(self.lanes), term, total[part].get()))
        return [[self._combined([part.get() for part in each]) for each in own] for own in totals]

    def _combined(self, parts: list[Value]) -> Value:
        """The first, plus i times any second."""
        if len(parts) == 1:
            return parts[0]
        lanes = [lane - 1 if lane % 2 else self.lanes + lane + 1 for lane in range(self.lanes)]
        return parts[0] + parts[1].shuffled(lanes, -parts[1])

    def _load(self, place: Value, mask: Value) -> Value:
        code, name = self.code, f"llvm.masked.load.v{self.lanes}f{self.real.bits}.p0"
        return code.intrinsic(
            name, self.vector, place, code.constant(INT32, 1), mask, code.constant(self.vector, 0)
        )

    def _store(self, value: Value, place: Value, mask: Value) -> None:
        """AMD's masked stores are slow, so a whole vector and an empty one do without."""
        code, name = self.code, f"llvm.masked.store.v{self.lanes}f{self.real.bits}.p0"
        is_whole = mask.lane(self.lanes - 1)
        with code.when(is_whole):
            code.store(value, place)
        with code.when(~is_whole & mask.lane(0)):
            code.intrinsic(name, None, value, place, code.constant(INT32, 1), mask)
