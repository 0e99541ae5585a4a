"""Made-up operands whose whole product is known in float64, at a cost that does not grow with K.

Each operand's memory repeats a short sequence of random numbers, of prime length. Whatever the strides, a row
of `a` is then decided by where in its sequence it starts, and so is a column of `b`. One small table of their
sums holds every element of the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.cpu import threads
from gemmsmith.backends.quantized.operands import is_grouped_along_k
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.precision import INPUT_BITS
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.promotion import integer_range
from gemmsmith.core.quantization import BLOCK, Quantization
from gemmsmith.core.structure import Structure
from gemmsmith.epilogue.evaluation import evaluate
from gemmsmith.quantization import packing
from gemmsmith.quantization.packing import Parts

Array = NDArray[Any]

_PRIMES = (251, 257, 263, 269, 271, 277, 281, 283, 293, 307, 311, 313)
_ELEMENTS_AT_ONCE = 1 << 16
# Tensor cores may sum float8 products with about 14 bits between moves to float32.
_FLOAT8_SUMMING = 2.0**-10
# The sizes of ragged groups then spread by about half of their mean.
_EVENNESS = 4
# Of a quantised operand's tile. No tile of a kernel divides it.
_TILE_SIDE = 3 * BLOCK


class Reference:
    """Element `e` from an operand's origin holds `sequences[name][e % len(sequences[name])]`."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        inputs = {name: operand for name, (operand, _) in problem.operands().items() if name != "out"}
        self.sequences = _sequences(inputs)
        self._tiled: dict[str, Tiled] = {
            x.role: Tiled(x, x.quantization) for x in (problem.a, problem.b) if x.quantization
        }
        self.sequences |= {name: each.sequence for name, each in self._tiled.items()}
        if problem.pattern.gram:
            self.sequences["b"] = self.sequences["a"]
        alpha, beta = _scalars(problem.scalar_type)
        self.alpha = 1 if problem.alpha == "one" else alpha
        self.beta = {"zero": 0, "one": 1}.get(problem.beta, beta)
        # The value of every input that is a number.
        self.number = numpy_dtype(problem.scalar_type).type(alpha).item()
        self._products, self._errors = self._table(*self._factors())
        for scale in problem.block_scales:
            # Only with one value throughout are the sums still those of the table.
            self.sequences[scale.name][:] = 2
            self._products, self._errors = self._products * (-2 if scale.negated else 2), self._errors * 2
        if problem.c is None and not problem.is_fused:
            self._products, self._errors = _stored(self._products, self._errors, problem)

    def first_error(self, result: Array) -> str | None:
        """Describes an element that is outside its bound, if there is one. Every element is compared."""
        batched = result if self._problem.batch else result[None]
        pieces = list(_pieces_of(batched.shape))
        with ThreadPoolExecutor(min(len(pieces), threads.cores())) as pool:
            return next(filter(None, pool.map(lambda piece: self._compare(batched, piece), pieces)), None)

    def _factors(self) -> tuple[Array, Array]:
        return self._terms(0, self._problem.k)

    def _terms(self, first: int, k: int) -> tuple[Array, Array]:
        """The distinct rows of `a` and columns of `b`, over `k` terms from the one numbered `first`."""
        problem = self._problem
        if self._tiled:
            terms = np.arange(first, first + k)
            rows, columns = (
                self._tiled[name].lines(terms)
                if name in self._tiled
                else _lines(self._values(name), terms, step)
                for name, step in (("a", problem.a.column_stride), ("b", problem.b.row_stride))
            )
            return rows, columns.T
        a, b = self._values("a"), self._values("b")
        # The terms of a sum repeat as well.
        laps, rest = divmod(k, len(a) * len(b))
        steps = np.arange(min(k, len(a) * len(b)))
        rows = _lines(a, first + steps, problem.a.column_stride) * (laps + (steps < rest))
        return rows, _lines(b, first + steps, problem.b.row_stride).T

    def _entries(self, batch: list[Array], row: Array, column: Array) -> Array:
        """Where these elements of the result lie in the table."""
        in_a, in_b = self._starts("a", [*batch, row, 0]), self._starts("b", [*batch, 0, column])
        return np.asarray(in_a * self._products.shape[1] + in_b)

    def _table(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """`alpha * a @ b` and the error that its sum may have, by where the row and the column start."""
        problem = self._problem
        sums = rows @ columns
        if problem.accumulator.is_integer and not problem.block_scales:
            wrapped = sums.astype(np.int64).astype(numpy_dtype(problem.accumulator))
            products = self.alpha * wrapped.astype(np.float64)
            return products, 4 * _epsilon(problem.scalar_type) * np.abs(products)
        # The worst case grows with K and would pass almost anything. Terms of random sign give sqrt(K).
        relative = (math.sqrt(problem.k) + 4) * _epsilon(problem.scalar_type)
        if INPUT_BITS[problem.precision] < INPUT_BITS["full"]:
            relative += 2.0 ** (1 - INPUT_BITS[problem.precision]) * min(1, 4 / math.sqrt(problem.k or 1))
        if "nf4" in (problem.a.type_name, problem.b.type_name):
            relative += _epsilon(problem.product) * min(1, 4 / math.sqrt(problem.k))
        relative += _FLOAT8_SUMMING * (problem.a.dtype.itemsize == problem.b.dtype.itemsize == 1)
        return self.alpha * sums, 2 * abs(self.alpha) * relative * (np.abs(rows) @ np.abs(columns))

    def _values(self, name: str) -> Array:
        operand = self._problem.operands()[name][0]
        values = _widened(self.sequences[name])
        return values.conj() if operand.conjugated else values

    def _starts(self, name: str, indices: list[Array | int]) -> Any:
        """Where in an operand's sequence these elements lie."""
        if name in self._tiled:
            return self._tiled[name].line_numbers(indices[:-2], indices[-2 if name == "a" else -1])
        strides, period = self._problem.operands()[name][0].strides, len(self.sequences[name])
        return (
            sum(i * (step % period) for i, step in zip(indices[-len(strides) :], strides, strict=True))
            % period
        )

    def _finished(self, exact: Array, bound: Array, index: list[Array | int]) -> tuple[Array, Array]:
        """Takes the scaled sums and their bounds through the rest of the epilogue."""
        problem, rounding = self._problem, 4 * _epsilon(self._problem.scalar_type)

        def read(name: str) -> Any:
            return (
                self._values(name).take(self._starts(name, index)) if name in self.sequences else self.number
            )

        def inputs(role: str) -> list[Any]:
            return [read(x.name) * (-1 if x.negated else 1) for x in problem.inputs if x.role == role]

        for scale in inputs("scale"):
            exact, bound = exact * scale, (bound + rounding * np.abs(exact)) * np.abs(scale)
        for addend in (*([self.beta * read("c")] if problem.c else []), *inputs("bias")):
            exact, bound = exact + addend, bound + rounding * np.abs(addend)
        if problem.function is None:
            return exact, bound
        # The function's swing over the bound, and what its own steps lose in the scalar type.
        arguments, wide = inputs("argument"), np.result_type(exact)
        result, *ends = (
            evaluate(problem.function, [exact + bound * s, *arguments], wide) for s in (0, 1, -1)
        )
        ends.append(evaluate(problem.function, [exact, *arguments], numpy_dtype(problem.scalar_type)))
        with np.errstate(invalid="ignore"):
            swing = 2 * sum(np.abs(end - result) for end in ends)
        return result, swing + 16 * rounding * (1 + np.abs(result))

    def _compare(self, result: Array, piece: tuple[slice, ...]) -> str | None:
        problem = self._problem
        *batch, row, column = np.ogrid[piece]
        entries = self._entries(batch, row, column)
        exact, bound = self._products.take(entries), self._errors.take(entries)
        if problem.c is not None or problem.is_fused:
            exact, bound = _stored(*self._finished(exact, bound, [*batch, row, column]), problem)
        found = _widened(result[piece])
        right = np.abs(_clipped(found, problem.out.dtype) - exact) <= bound
        if problem.function is not None:
            right |= ~np.isfinite(bound)
        if right.all():
            return None
        at = tuple(np.argwhere(~right)[0])
        index = tuple(int(i) + cut.start for i, cut in zip(at, piece, strict=True))[
            -len(problem.out.strides) :
        ]
        exact, bound = (np.broadcast_to(values, right.shape)[at] for values in (exact, bound))
        return f"element {index} is {found[at]:.7g}, not within {bound:.2g} of {exact:.7g}"


class StructuredReference(Reference):
    """For structured operands, whose rows do not repeat as their memory does: its table is the product."""

    def _factors(self) -> tuple[Array, Array]:
        return self._matrices("a"), self._matrices("b")

    def _matrices(self, name: str) -> Array:
        operand, shape = self._problem.operands()[name]
        if name in self._tiled:
            *batch, row, column = np.ogrid[tuple(map(slice, shape))]
            lines = self._tiled[name].lines(np.arange(self._problem.k))
            return np.asarray(
                lines[self._starts(name, [*batch, row, column]), column if name == "a" else row]
            )
        stored = self._values(name).take(self._starts(name, list(np.ogrid[tuple(map(slice, shape))])))
        return _written_out(stored, operand.structure)

    def _entries(self, batch: list[Array], row: Array, column: Array) -> Array:
        shape = self._products.shape
        return np.asarray(np.ravel_multi_index((*batch, row, column)[-len(shape) :], shape))


def uneven_ends(length: int, groups: int) -> Array:
    """Seeded ends of groups that cover all of `length`."""
    generator = np.random.default_rng(0)
    ends: Array = np.cumsum(generator.multinomial(length, generator.dirichlet([_EVENNESS] * groups)))
    return ends


class RaggedReference(Reference):
    """With uneven groups."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        groups, dtype, (stride,) = problem.batch_count, problem.ends.dtype, problem.ends.batch_strides
        ends = uneven_ends(min(problem.ragged_length, integer_range(dtype)[-1]), groups)
        sequence = np.zeros(groups * abs(stride) or 1, numpy_dtype(dtype))
        places = np.arange(groups) * stride % len(sequence)
        sequence[places] = ends
        self.sequences[problem.ends.name] = sequence
        self._bounds = [0, *sequence[places].tolist()]

    def first_error(self, result: Array) -> str | None:
        problem = self._problem
        for group, (start, stop) in enumerate(itertools.pairwise(self._bounds)):
            if problem.ragged == "k":
                self._products, self._errors = self._table(*self._terms(start, stop - start))
                if problem.c is None and not problem.is_fused:
                    self._products, self._errors = _stored(self._products, self._errors, problem)
                start, stop = 0, problem.m
            for rows, columns in _pieces_of((stop - start, problem.n)) if stop > start else ():
                piece = slice(group, group + 1), slice(start + rows.start, start + rows.stop), columns
                if error := self._compare(result, piece):
                    return error
        if problem.ragged == "m" and result[0, self._bounds[-1] :].any():
            return "a row past the last end is not zero"
        return None


def reference_for(problem: Problem) -> Reference:
    if problem.ragged:
        return RaggedReference(problem)
    return (StructuredReference if problem.a.structure or problem.b.structure else Reference)(problem)


class Tiled:
    """A quantised operand whose matrices repeat a small tile of codes and scales.

    `sequence` is one buffer, or for a batch two that alternate. Scales are powers of two, so few round.
    """

    def __init__(self, operand: Operand, matrix: Quantization) -> None:
        self._operand, self._matrix, generator = operand, matrix, np.random.default_rng(ord(operand.role[0]))
        height, width = (
            min(matrix.rows, _TILE_SIDE),
            min(matrix.columns, math.lcm(_TILE_SIDE, matrix.group or 1)),
        )
        tile = matrix._replace(rows=height, columns=width, has_order=False)
        self._count = 1 + any(operand.batch_strides)
        table, kind = packing.code_values(matrix.format), matrix.kind
        usable = np.flatnonzero((np.abs(table) >= 1) & (np.abs(table) <= 127))
        codes = generator.choice(usable if kind.code_type else 16, (self._count, height, width)).astype(
            np.uint8
        )
        scaled = (self._count, *tile.sections["scales"].shape[::-1])
        exponents = generator.integers(3, size=scaled) - int(min(kind.largest, 127)).bit_length()
        parts = Parts(
            codes,
            np.exp2(exponents).astype(numpy_dtype(matrix.scale_type)),
            generator.integers(16, size=scaled, dtype=np.uint8) if matrix.has_zeros else None,
            np.full(self._count, 0.5, np.float32) if matrix.format == "nvfp4" else None,
        )
        self._values = packing.values(tile, packing.packed(tile, parts)).astype(np.float64)
        order = generator.permutation(matrix.columns) if matrix.has_order else np.arange(matrix.columns)
        # The tile's column for each of the matrix's.
        self._columns = np.argsort(order) % width
        shape = (matrix.rows, matrix.columns), matrix.sections["scales"].shape[::-1]
        whole = Parts(
            _repeated(parts.codes, shape[0]),
            _repeated(parts.scales, shape[1]),
            None if parts.zeros is None else _repeated(parts.zeros, shape[1]),
            parts.global_scale,
            order if matrix.has_order else None,
        )
        self.sequence = packing.packed(matrix, whole).ravel()

    def lines(self, terms: Array) -> Array:
        """Its distinct rows if it is `a`, or columns if it is `b`, at those places along K."""
        if is_grouped_along_k(self._operand):
            return np.concatenate(self._values[..., self._columns[terms]])
        return np.concatenate(self._values[:, terms % self._values.shape[1]].mT)

    def line_numbers(self, batch: Sequence[Any], line: Any) -> Any:
        """Which of `lines` these are."""
        steps = zip(batch[::-1], self._operand.batch_strides[::-1], strict=False)
        buffer = sum(index * (step // self._matrix.nbytes) for index, step in steps) % self._count
        _, height, width = self._values.shape
        return (
            buffer * height + line % height
            if is_grouped_along_k(self._operand)
            else buffer * width + self._columns[line]
        )


def _repeated(tiles: Array, shape: Sequence[int]) -> Array:
    return tiles.take(np.arange(shape[1]), -1, mode="wrap").take(np.arange(shape[0]), -2, mode="wrap")


def _sequences(operands: dict[str, Operand]) -> dict[str, Array]:
    generator, primes, sequences = np.random.default_rng(0), list(_PRIMES), {}
    for name, operand in operands.items():
        # A period that divides a stride would make that axis constant.
        period = min(primes, key=lambda prime: sum(step % prime == 0 for step in operand.strides if step))
        primes = [prime for prime in primes if prime != period] or list(_PRIMES)
        dtype = operand.dtype
        if not (dtype.is_float or dtype.is_complex):
            count = 2 if dtype.kind == "bool" else 256
            values: Array = generator.integers(count, size=period) - 128 * (dtype.kind == "int")
        else:
            real, imaginary = generator.standard_normal((2, period))
            values = real + 1j * imaginary if dtype.is_complex else real
            values = np.abs(values) if dtype is dtypes.float8_e8m0fnu else values
        sequences[name] = values.astype(numpy_dtype(dtype))
    return sequences


def _scalars(dtype: DType) -> tuple[Any, Any]:
    """An `alpha` and a `beta` that the type holds exactly."""
    if dtype.is_complex:
        return 0.75 - 0.25j, 0.5j
    return (3, 2) if dtype.is_integer else (0.75, -0.5)


def _lines(values: Array, steps: Array, stride: int) -> Array:
    """The line from each start in a sequence."""
    period = len(values)
    lines: Array = np.tile(values, 2).take(np.arange(period)[:, None] + steps * (stride % period) % period)
    return lines


def _pieces_of(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Boxes that cover a shape, small enough to stay in the processor's cache."""
    room, extents = _ELEMENTS_AT_ONCE, []
    for size in reversed(shape):
        extents.append(min(size, room))
        room //= extents[-1]
    cuts = list(zip(shape, reversed(extents), strict=True))
    for box in np.ndindex(*(math.ceil(size / extent) for size, extent in cuts)):
        yield tuple(
            slice(i * extent, min((i + 1) * extent, size))
            for i, (size, extent) in zip(box, cuts, strict=True)
        )


def _widened(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call, unused-ignore]


def _epsilon(dtype: DType) -> float:
    return 0 if dtype.is_integer else float(_limits(dtype).eps)


def _clipped(values: Array, dtype: DType) -> Array:
    """Makes saturating and overflowing the same."""
    if dtype.is_integer:
        span = integer_range(dtype)
        return values.clip(span[0], span[-1]) if dtype.itemsize == 1 else values
    if dtype.itemsize > 2:
        return values
    largest = float(_limits(dtype).max)
    return values.clip(-largest, largest)


def _stored(exact: Array, bound: Array, problem: Problem) -> tuple[Array, Array]:
    """The values and their bounds after the one conversion to the result's type."""
    scalar, out = problem.scalar_type, problem.out.dtype
    if scalar.is_integer:
        exact = exact.astype(np.int64).astype(numpy_dtype(scalar))
        exact = _widened(exact.astype(numpy_dtype(out)) if out.is_integer and out.itemsize > 1 else exact)
    exact = _clipped(exact, out)
    if out.is_integer:
        return exact, bound + 0.5 * (not scalar.is_integer)
    smallest = float(_limits(out).smallest_subnormal)
    return exact, bound + _epsilon(out) / 2 * (np.abs(exact) + bound) + smallest


def _written_out(stored: NDArray[Any], structure: Structure | None) -> NDArray[Any]:
    """The dense matrices that structured ones stand for."""
    if structure is None:
        return stored
    strict = np.tril(stored, -1) if structure.uplo == "lower" else np.triu(stored, 1)
    middle = 1 if structure.unit else stored.real if structure.kind == "hermitian" else stored
    if structure.kind in ("symmetric", "hermitian"):
        strict += strict.mT.conj() if structure.kind == "hermitian" else strict.mT
    return np.where(
        np.eye(stored.shape[-1], dtype=bool), middle, 0 if structure.kind == "diagonal" else strict
    )
