"""A made-up quantised operand, whose matrices repeat a small tile of codes and scales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.quantized import is_grouped_along_k
from gemmsmith.core.problem import Operand
from gemmsmith.core.quantization import BLOCK, Quantization
from gemmsmith.quantization import packing
from gemmsmith.quantization.packing import Array, Parts

# No tile of a kernel divides it.
_PERIOD = 3 * BLOCK


class Tiled:
    """`sequence` is one buffer, or for a batch two that alternate. Scales are powers of two, so few round."""

    def __init__(self, operand: Operand, matrix: Quantization) -> None:
        self._operand, self._matrix, generator = operand, matrix, np.random.default_rng(ord(operand.role[0]))
        height, width = min(matrix.rows, _PERIOD), min(matrix.columns, math.lcm(_PERIOD, matrix.group or 1))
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
