"""The numbers that a case multiplies."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

import gemmsmith as gs
from support.fuzz.setups import IMPORTED, REORDERED, SMOOTH, Setup, pick
from support.products import dtype_of, is_integer
from support.quantized import Kind, exact, reordered


class Values:
    """Their `kind` is "exact" in any order of summation, "special" with Inf and NaN too, or "random"."""

    def __init__(self, setup: Setup, rng: np.random.Generator) -> None:
        self._setup, self._rng = setup, rng
        # Wide integers would outgrow the reference, and no bound covers an epilogue.
        is_bounded = not setup.epilogue and (
            setup.number is not int or dtype_of(setup.types[0]).itemsize == 1
        )
        # A triangle's zeros may or may not meet an Inf, and a saturated NaN is anything.
        takes_specials = (
            all(how.kind in ("general", "symmetric", "hermitian") for how in setup.readings)
            and dtype_of(setup.result_type).itemsize > 1
            and setup.epilogue not in SMOOTH
            # It may make NaN of a whole line that has an Inf.
            and setup.options.get("precision") != "float8"
        )
        if any(setup.quantized):
            # `gs.error_bound` takes whole operands, and a zero code may or may not meet an Inf.
            is_bounded, takes_specials = is_bounded and not setup.product.startswith("ragged"), False
        # Only Inf or NaN can show that a term with a zero scalar was read.
        special = takes_specials * (10 if "zero" in setup.terms.values() else 1)
        self.kind = pick(rng, {"exact": 3, "special": special, "random": 2 * is_bounded})

    def number(self, may_be_zero: bool) -> Any:
        kind = self._setup.number
        number = pick(self._rng, {0: 0.5 * may_be_zero, 1: 1, -1: 1, 2: 1, 3: 1, 0.5: kind is not int})
        if self.kind == "random" and kind is not int and number:
            number = float(np.float32(self._rng.standard_normal()))
        return kind(number) * (1 - 2j if kind is complex and number != 1 else 1)

    def scales(self, shape: tuple[int, ...]) -> np.ndarray:
        exponents = (self._rng.uniform if self.kind == "random" else self._rng.integers)(-1, 2, shape)
        return np.asarray(2.0**exponents, np.float32)

    def array(self, shape: tuple[int, ...], name: str) -> np.ndarray:
        dtype = dtype_of(name)
        if dtype.kind != "c":
            return self._random(shape, dtype) if self.kind == "random" else self._exact(shape, dtype)
        values = np.empty(shape, dtype)
        values.real, values.imag = (self.array(shape, values.real.dtype.name) for _ in range(2))
        return values

    def quantized(self, shape: tuple[int, ...], kind: Kind, name: str) -> tuple[gs.Quantized, np.ndarray]:
        """With its float32 values."""
        name = "float32" if "complex" in name else name
        if kind == REORDERED:
            if len(shape) == 2 and all(shape):
                return reordered(self._rng, shape)
            kind = kind._replace(group=32)
        if self.kind == "random" and kind not in IMPORTED:
            operand = kind.of(self.array(shape, name))
            return operand, operand.dequantize("float32")
        # Only these of nf4's values are exact.
        return exact(self._rng, shape, kind, name, nf4_codes=(0, 7, 15), counts_as=name)

    def _random(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        rng = self._rng
        if is_integer(dtype):
            low = 0 if dtype.kind == "u" else -128
            return np.asarray(rng.integers(low, low + 256, shape), dtype)
        wide = rng.standard_normal(shape, np.float64 if dtype.itemsize == 8 else np.float32)
        # From subnormal numbers to those whose products nearly overflow.
        reach = min(ml_dtypes.finfo(dtype).maxexp, 128)
        exponent = int(rng.integers(-reach - 4, reach // 2)) if rng.random() < 0.3 else 0
        return np.asarray(wide * 2.0**exponent).astype(dtype)

    def _exact(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        rng, table = self._rng, (np.arange(7) - 3 * (dtype.kind != "u")).astype(dtype)
        values = np.asarray(table[rng.integers(0, 7, shape, np.uint8)])
        if self.kind == "special" and values.size and not is_integer(dtype):
            specials = np.array([np.nan, np.inf, -np.inf, -0.0, np.inf]).astype(dtype)
            if dtype.itemsize > 1:
                # The NaN that has only its lowest bit set.
                specials.view(f"u{dtype.itemsize}")[-1] += 1
            for which in rng.integers(len(specials), size=rng.integers(3)):
                values.flat[pick(rng, (0, -1, rng.integers(values.size)))] = specials[which]
        return values
