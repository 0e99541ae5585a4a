"""The scales of `a` and `b`, applied so that only the result has to be in range.

One after the other, a huge scale and a tiny one would overflow or underflow on the way. So powers of two move
between them. That rounds nothing, and ordinary scales give the same bits either way.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.kernels.spec import BlockScaleSpec, TensorSpec
from gemmsmith.kernels.tensors import Index, Number, batch_sizes, declare, decoded, multiply_add, unravel

# A sum of 8-bit products lies within this many powers of two of one, or is zero.
_REACH_OF_BYTES = 63
# The blocks of K and the lines that a block of `normalise` takes at a time.
_NORMALISED_TILE, _THREADS = (64, 32), 256


class _Exponents:
    """Those of floats, as int32. Zero and subnormals have the least, Inf and NaN the greatest."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self._bits, self._fraction, self.bias = (
            (dtypes.int32, 23, 127) if dtype is dtypes.float32 else (dtypes.int64, 52, 1023)
        )

    def biased(self, x: T.Scalar) -> T.Value:
        return T.int32(T.reinterpret(x, self._bits) >> self._fraction) & 2 * self.bias + 1

    def power(self, exponent: T.Scalar) -> T.Value:
        """Two to that power, which must be a normal number."""
        return T.reinterpret(T.cast(exponent + self.bias, self._bits) << self._fraction, self._dtype)


def scaled(value: Number, scales: Sequence[Number], dtype: DType) -> Number:
    """`value` times all the scales, whose parts are of `dtype`.

    Each of n scales is a fraction times the nth power of a root. The fractions come first, and then the
    product of the roots n times, so that the value moves straight to where it ends.
    """
    count = len(scales)
    if count < 2:
        return multiply_add(scales[0], value) if scales else value
    exponents, roots = _Exponents(dtype), []
    most = (exponents.bias - 1) // count
    for scale in scales:
        biased = functools.reduce(T.max, map(exponents.biased, scale))
        share = T.clamp((biased + (count - 1) * exponents.bias) // count + 1 - exponents.bias, -most, most)
        value = multiply_add(tuple(part * exponents.power(-count * share) for part in scale), value)
        roots.append(exponents.power(share))
    root = functools.reduce(operator.mul, roots)
    for _ in scales:
        value = multiply_add((root,), value)
    return value


def scaled_sum_of_bytes(value: T.Value, first: T.Value, second: T.Value, splits_first: bool) -> T.Value:
    """`scaled` in three float32 products, for a sum of 8-bit products.

    One scale is split in two: what the sum is sure to have room for comes before the other scale, and the
    excess after it. Splitting takes a few instructions, so it should be the one that more elements share.
    """
    exponents = _Exponents(dtypes.float32)
    exponent = exponents.biased(first if splits_first else second) - exponents.bias
    early = T.clamp(exponent, -_REACH_OF_BYTES, _REACH_OF_BYTES)
    if splits_first:
        return (
            value * (first * exponents.power(early - exponent)) * second * exponents.power(exponent - early)
        )
    return value * exponents.power(early) * first * (second * exponents.power(-early))


class BlockScales:
    """The scales that change along K, and so cannot wait for the epilogue.

    Declares `block_scale0` and so on, which are read as `dtype`. Outside the product they are finite.
    """

    def __init__(self, specs: Sequence[BlockScaleSpec], batch: Index, dtype: DType) -> None:
        self.specs, self.dtype, self._tensors = specs, dtype, []
        for number, spec in enumerate(specs):
            name = f"block_scale{number}"
            shape = (*batch, *T.dynamic(f"{name}_lines, {name}_length"))
            self._tensors.append(declare(name, TensorSpec(spec.dtype, None, spec.dtype.itemsize), shape))

    def read(self, number: int, batch: Index, line: T.Scalar, k: T.Scalar) -> T.Value:
        """One tensor's scale at `k` in that row of A, or that column of B."""
        spec = self.specs[number]
        stored = self._tensors[number][*batch, line // spec.span, k // SCALE_BLOCK]
        scale = T.cast(decoded(stored, spec.dtype), self.dtype)
        return -scale if spec.negated else scale

    def apply(self, value: T.Value, index: Index, k: T.Scalar) -> T.Value:
        """`value` times the scales of the term `k` in one element's sum."""
        *batch, row, column = index
        lines = (row if spec.side == "a" else column for spec in self.specs)
        scales = [(self.read(n, batch, line, k).named("scale"),) for n, line in enumerate(lines)]
        return scaled((value,), scales, self.dtype)[0]


def normalise(spec: BlockScaleSpec, dtype: DType, batch_axes: int) -> T.PrimFunc:
    """Takes a power of two out of each line's block scales, which leaves the largest near one.

    The powers go to `line_scales`, which has one for each row of A or column of B. The rest go to `relative`.
    """
    exponents, (depth, width) = _Exponents(dtype), _NORMALISED_TILE

    @T.prim_func
    def normalise_scales() -> None:
        batch, (blocks, groups, lines) = batch_sizes("batch", batch_axes), T.dynamic("blocks, groups, lines")
        given = BlockScales([spec], batch, dtype)
        relative = declare("relative", TensorSpec(dtype, None, dtype.itemsize), (*batch, groups, blocks))
        line_scales = declare("line_scales", TensorSpec(dtype, -1, dtype.itemsize), (*batch, lines))
        tiles = (*batch, T.ceildiv(lines, width))
        with T.Kernel(math.prod(tiles), threads=_THREADS) as block:
            *index, x = unravel(block, tiles)
            found, greatest = T.alloc_fragment((depth, width), T.int32), T.alloc_fragment(width, T.int32)
            scales = T.alloc_fragment((depth, width), dtype)
            # Both the power and its inverse stay normal.
            T.fill(greatest, 1)
            T.pdl_sync()
            T.pdl_trigger()
            for first in T.serial(0, blocks, depth):
                for i, j in T.Parallel(depth, width):
                    scale = given.read(0, index, x * width + j, (first + i) * SCALE_BLOCK)
                    found[i, j] = T.min(exponents.biased(scale), 2 * exponents.bias - 1)
                T.reduce_max(found, greatest, dim=0, clear=False)
            for j in T.Parallel(width):
                line_scales[*index, x * width + j] = exponents.power(greatest[j] - exponents.bias)
            for first in T.serial(0, blocks, depth):
                for i, j in T.Parallel(depth, width):
                    scale = given.read(0, index, x * width + j, (first + i) * SCALE_BLOCK)
                    scales[i, j] = scale * exponents.power(exponents.bias - greatest[j])
                for i, j in T.Parallel(depth, width):
                    if (x * width + j) % spec.span == 0:
                        relative[*index, (x * width + j) // spec.span, first + i] = scales[i, j]

    return normalise_scales
