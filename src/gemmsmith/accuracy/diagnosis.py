"""Judges anyone's result against the exact product, and looks for the arithmetic that explains it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.accuracy.bounds import format_of
from gemmsmith.accuracy.reference import Array, Matrices, Panel, Product, widened
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.call.shapes import Factors
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import View

# Guesses are tried on this many rows and columns, or on fewer if they would have more terms than this.
_SAMPLED_LINES, _SAMPLED_TERMS = 48, 1 << 22
# So many values show whether an array was rounded.
_SAMPLED_VALUES = 4096
# How far the worst element may lie above the typical error before something else must be at fault.
_SPREAD = 32
# No float32 arithmetic keeps so many bits.
_BEYOND_FLOAT32 = 28
# What to call an error that no guess explains, by the fewest bits that it leaves.
_LEVELS = (
    (14.0, "tf32x3", "split inputs, or a long sum that a tensor core truncated"),
    (9.5, "tf32", "arithmetic with about 11 bits"),
    (6.0, "bf16", "arithmetic with about 8 bits"),
)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `gs.diagnose` found."""

    # Minus the binary logarithm of the typical relative error, and at most what the result's type holds.
    bits: float
    # "full", "emulated", "float32", "tf32x3", "tf32", "bf16", "float8", "narrow sum", "inconclusive" or
    # "wrong".
    likely: str
    cause: str
    # What the inputs' own arithmetic would keep at least, on this data.
    expected_bits: float
    # The index of the element with the largest relative error, and its value and the exact one.
    worst: tuple[int, ...] = ()
    found: complex = 0.0
    exact: complex = 0.0

    def __repr__(self) -> str:
        lines = [f"{self.bits:.1f} bits kept, where full precision keeps {self.expected_bits:.1f} or more"]
        lines.append(f"likely {self.likely!r}: {self.cause}")
        if self.found != self.exact:
            style = ".17g" if self.bits > 24 else ".9g"
            lines.append(f"the worst element, {self.worst}, is {self.found:{style}} for {self.exact:{style}}")
        return "\n".join(lines)


class _Guess(NamedTuple):
    likely: str
    format: str
    bits: int
    truncates: bool

    def __str__(self) -> str:
        cut = "truncated" if self.truncates else "rounded"
        return f"the inputs were {cut} to {self.format} ({self.bits} bits)"

    def applied(self, values: Array) -> Array:
        if np.iscomplexobj(values):
            return self.applied(values.real) + 1j * self.applied(values.imag)
        fraction, exponent = np.frexp(values)
        kept = (np.trunc if self.truncates else np.rint)(np.ldexp(fraction, self.bits))
        return np.asarray(np.ldexp(kept, exponent - self.bits))


_GUESSES = (
    _Guess("float32", "float32", 24, truncates=False),
    _Guess("float8", "scaled float8", 4, truncates=False),
    *(_Guess(*x, cuts) for cuts in (False, True) for x in (("tf32", "TF32", 11), ("bf16", "bfloat16", 8))),
)


class _Comparison:
    """A result beside the exact one, as batches of matrices."""

    def __init__(self, product: Product, result: View, accumulator: DType) -> None:
        self.product, self._dtype, found = product, result.dtype, Matrices(result)
        wide = complex if result.dtype.is_complex else float
        self.found, self.exact, self.missed = (np.empty(product.shape, wide) for _ in range(3))
        # Where terms cancel, no arithmetic keeps the bits of the sum, so the error is set against the terms.
        self.scale = np.empty(product.shape)
        needs_more_bits = max(format_of(accumulator).bits, format_of(result.dtype).bits) > 32
        for panel in product.panels():
            self.found[panel] = found.piece(panel)
            exact, rest = product.exact(panel) if needs_more_bits else (self._summed(panel, np.matmul), 0)
            self.exact[panel], self.missed[panel] = exact, self.found[panel] - exact - rest
            if accumulator.is_integer and accumulator.itemsize == result.dtype.itemsize == 8:
                self._subtract_as_integers(panel, found)
            sizes = functools.reduce(np.hypot, self._each_stretch(panel, _size_of_terms))
            self.scale[panel] = np.maximum(
                np.maximum(np.abs(exact), sizes), format_of(result.dtype).smallest_normal
            )

    def errors(self) -> Array:
        """Relative ones: zero where both overflow or are NaN alike, and infinite where only one does."""
        stored = widened(self.exact.astype(numpy_dtype(self._dtype)))
        agree = ~np.isfinite(stored) & ((stored == self.found) | (np.isnan(stored) & np.isnan(self.found)))
        return np.where(agree, 0, np.nan_to_num(np.abs(self.missed) / self.scale, nan=np.inf, posinf=np.inf))

    def lost_to_printed_inputs(self) -> Array:
        """How far each element may be off if the inputs, too, were read back from print."""
        lost = np.empty(self.product.shape)
        for panel in self.product.panels():
            lost[panel] = self._summed(
                panel, lambda a, b: _last_digits(a) @ abs(b) + abs(a) @ _last_digits(b)
            )
        return lost / 2

    def _each_stretch(self, panel: Panel, multiply: Callable[..., Array], *convert: Any) -> Iterator[Array]:
        for stretch in self.product.stretches():
            yield self.product.shaped(multiply(*self.product.pieces(panel, stretch, *convert)))

    def _summed(self, panel: Panel, multiply: Callable[..., Array], *convert: Any) -> Array:
        return functools.reduce(np.add, self._each_stretch(panel, multiply, *convert))

    def _subtract_as_integers(self, panel: Panel, found: Matrices) -> None:
        """float64 cannot hold all 64-bit integers, but their difference modulo 2**64 is exact."""
        if self._dtype.is_integer:
            convert = functools.partial(np.array, dtype=np.int64)
            missed = found.piece(panel, convert) - self._summed(panel, np.matmul, convert)
            self.missed[panel] = np.where(np.abs(self.missed[panel]) < 2.0**62, missed, self.missed[panel])


class _Grid(NamedTuple):
    """The numbers that are left after some rounding."""

    cause: str
    # The distance between them near each of these magnitudes.
    step: Callable[[Array], Any]
    is_decimal: bool = True


def _grids(values: Array, unit: float) -> Iterator[_Grid]:
    """The coarsest of each kind on which the values lie, but for relative errors of `unit`."""
    parts = np.abs(np.ravel(values)[:: max(values.size // _SAMPLED_VALUES, 1)].copy().view(float))
    parts = parts[np.isfinite(parts) & (parts != 0)]
    if (parts == parts.astype(np.float32)).all():
        unit = max(unit, 2.0**-24)

    def fixed(places: int) -> _Grid:
        return _Grid(f"{places} decimals", lambda x: 10.0**-places)

    def digits(count: int) -> _Grid:
        return _Grid(f"{count} digits", lambda x: 10 ** (np.floor(np.log10(x)) + 1 - count))

    def bits(count: int) -> _Grid:
        return _Grid(f"{count} bits", lambda x: np.ldexp(x > 0, np.frexp(x)[1] - count, dtype=float), False)

    for kind in (
        (map(fixed, range(16)), map(digits, range(3, 16)), map(bits, (8, 11, 24))) if parts.size else ()
    ):
        for grid in kind:
            steps = parts / grid.step(parts)
            if (np.abs(steps - np.rint(steps)) <= 4 * unit * steps * grid.is_decimal).all():
                yield grid
                break


def _last_digits(values: Array) -> Array:
    """The value of the last digit of each, if all have only a few decimals. Round numbers count as exact."""
    steps = [grid.step(np.abs(values)) for grid in _grids(values, 2.0**-53) if grid.is_decimal]
    step = functools.reduce(np.maximum, steps, np.zeros(values.shape))
    return np.where(step <= np.abs(values).max(initial=0) / 100, step, 0)


def _rounding_of(comparison: _Comparison, errors: Array, usual: float, result: DType) -> str | None:
    """How the result was rounded after the product, if that alone would explain its errors."""
    if result.is_integer:
        return None
    for grid in _grids(comparison.found, format_of(result).unit):
        reach = grid.step(np.abs(comparison.found)) * (math.sqrt(2) if result.is_complex else 1)
        for inputs in (False, True)[: 1 + grid.is_decimal]:
            reach = reach + comparison.lost_to_printed_inputs() if inputs else reach
            excess = np.fmax(errors - np.nan_to_num(reach / comparison.scale), 0)
            if _typical(excess) <= usual and excess.max() <= _SPREAD / 2 * usual:
                return f"d was rounded to {grid.cause}" + ", and the inputs to a few digits" * inputs
    return None


class _Sample:
    """Some rows and columns of one matrix of the result, among them those of the worst element."""

    def __init__(self, comparison: _Comparison, worst: tuple[int, ...]) -> None:
        (*matrix, row, column), product = worst, comparison.product
        count = min(_SAMPLED_LINES, max(math.isqrt(_SAMPLED_TERMS // max(product.terms, 1)), 2))
        rows, columns = (
            np.unique([line, *np.linspace(0, size - 1, count, dtype=int)])
            for line, size in zip((row, column), product.shape[-2:], strict=True)
        )
        self.a, self.b = product.pieces((*(slice(i, i + 1) for i in matrix), rows, columns))
        self.d, self.exact, self.missed, self.scale = (
            x[tuple(matrix)][np.ix_(rows, columns)]
            for x in (comparison.found, comparison.exact, comparison.missed, comparison.scale)
        )

    def errors(self, values: Array) -> Array:
        values = values.reshape(self.d.shape)
        missed = np.where(values == self.d, self.missed, values - self.exact)
        return np.asarray(np.nan_to_num(missed / self.scale, nan=0, posinf=0, neginf=0))

    def error_of_a_plain_sum(self, dtype: DType) -> float:
        """Equal terms round the same way every time, which no estimate from K would allow for."""
        terms = (self.a[..., None, :] * self.b.mT[..., None, :, :]).astype(numpy_dtype(dtype))
        return _typical(self.errors(terms.cumsum(axis=-1)[..., -1])) if terms.size else 0.0

    def share_left_by(self, guess: _Guess, result: DType) -> float:
        """How much of the error the guess leaves unexplained."""
        guessed = widened((guess.applied(self.a) @ guess.applied(self.b)).astype(numpy_dtype(result)))
        pairs = [(self.errors(self.d), self.errors(guessed))]
        if self.d.size >= _SAMPLED_LINES:
            # A truncating sum shrinks every element alike, which can hide all else on same-sign data.
            along = np.nan_to_num(self.exact / self.scale)
            shares = (np.vdot(along, x) / max(np.vdot(along, along).real, 1e-300) for x in pairs[0])
            seen, made = (x - share * along for x, share in zip(pairs[0], shares, strict=True))
            pairs.append((seen, made))
        return min(_typical(seen - made) / _typical(seen) if seen.any() else 1.0 for seen, made in pairs)


def diagnose(pair: Factors, d: View, accumulator: DType) -> Diagnosis:
    """`d` is a batch of matrices, like the factors."""
    result, most = d.dtype, format_of(d.dtype).bits
    if 0 in d.shape:
        return Diagnosis(most, "full", "the result is empty", most)
    comparison = _Comparison(Product(pair), d, accumulator)
    errors = comparison.errors()
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    sample, typical, largest = _Sample(comparison, worst), _typical(errors), float(errors[worst])
    summing = format_of(accumulator).unit * (2 + math.sqrt(comparison.product.terms))
    plain = 0.0 if accumulator.is_integer else sample.error_of_a_plain_sum(accumulator)
    usual = max(summing, 2 * plain) + format_of(result).unit

    def verdict(likely: str, cause: str) -> Diagnosis:
        bits = [min(max(-math.log2(error), 0), most) if error else most for error in (typical, usual)]
        values = comparison.found[worst].item(), comparison.exact[worst].item()
        return Diagnosis(bits[0], likely, cause, bits[1], worst, *values)

    unchanged = sample.share_left_by(_Guess("full", "float64", 53, truncates=False), result)
    share, guess = min((sample.share_left_by(guess, result), guess) for guess in _GUESSES)
    is_full = typical <= usual and largest <= _SPREAD / 2 * usual
    rounding = None if is_full else _rounding_of(comparison, errors, usual, result)
    # A guess may match a rounded result's errors by chance, so it must then match them closely.
    matches = share < (0.1 if rounding else 0.5) * unchanged
    if matches and largest <= _SPREAD * (2.0**-guess.bits + usual):
        return verdict(guess.likely, str(guess))
    if rounding:
        return verdict("inconclusive", f"{rounding}, which hides the error of the arithmetic")
    if is_full:
        limit = f"storing it as {result}" if format_of(result).unit > summing else f"a {accumulator} sum"
        return verdict("full", f"the error is no more than that of {limit}")
    if not largest <= _SPREAD * max(usual, float(np.quantile(errors, 0.9, method="lower"))):
        count = int(np.count_nonzero(errors > _SPREAD / 2 * usual))
        return verdict("wrong", f"no rounding explains {count:,} of its {errors.size:,} elements")
    return verdict(*_level(-math.log2(typical), sample, accumulator))


def _level(bits: float, sample: _Sample, accumulator: DType) -> tuple[str, str]:
    if real_part(accumulator) is dtypes.float64 and bits >= _BEYOND_FLOAT32:
        return "emulated", "the error is that of float64 emulated with too few slices or moduli"
    if real_part(accumulator) is dtypes.float64 and bits >= 16:
        return "float32", "part of the work was done in a type narrower than float64"
    tf32 = _Guess("tf32", "TF32", 11, truncates=False)
    for least, likely, cause in _LEVELS:
        if bits < least:
            continue
        if all((tf32.applied(x) == x).all() for x in (sample.a, sample.b)):
            return "narrow sum", f"the sum was kept in fewer bits than {accumulator} has, or truncated"
        return likely, f"the error is that of {cause}"
    return "wrong", "it is too far from the product for any rounding"


def _size_of_terms(a: Array, b: Array) -> Array:
    """The root of the sum of their squares."""
    left = np.abs(a).max(axis=-1, keepdims=True, initial=1e-300)
    right = np.abs(b).max(axis=-2, keepdims=True, initial=1e-300)
    return np.asarray(np.sqrt(np.abs(a / left) ** 2 @ np.abs(b / right) ** 2) * left * right)


def _typical(errors: Array) -> float:
    return float(np.sqrt(np.mean(np.abs(errors) ** 2)))
