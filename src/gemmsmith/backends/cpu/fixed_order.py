"""Engines whose order of summation depends on K and the type alone, for `batch_invariant=True`."""

from __future__ import annotations

import functools
import math

import numpy as np

from gemmsmith.backends.cpu.elementwise import combine
from gemmsmith.backends.cpu.engines import Engine, Multiply
from gemmsmith.backends.cpu.memory import Array, Scalar, halve, log_call, pieces
from gemmsmith.backends.cpu.native.blocked import CHUNK
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Problem

UNORDERED = "its order of summation is not fixed, as batch_invariant=True asks"
# Fixed, because panels sized to the problem would cut K at places that depend on M.
DEPTH = 4 * CHUNK
_TERMS_IN_CACHE = 2**17


def is_needed(problem: Problem) -> bool:
    """An integer sum is the same in any order."""
    return problem.batch_invariant and not problem.accumulator.is_integer


def pairwise(dtype: DType) -> Engine:
    description = f"elementwise NumPy in {dtype}, summing each {DEPTH} of K in a fixed tree"
    return Engine(description, for_type(_pairwise, dtype), dtype, ("rows",) * 3, DEPTH)


def for_type(real: Multiply, dtype: DType) -> Multiply:
    return functools.partial(_complex, real) if dtype.is_complex else real


def _complex(real: Multiply, a: Array, b: Array, out: Array, alpha: Scalar, beta: Scalar) -> None:
    """One real product twice as wide and deep: (x, y) @ [[u, v], [-v, u]] is (x + iy)(u + iv)."""
    *batch, k, n = b.shape
    part = b.real.dtype
    rows = np.empty((*batch, k, 2, n), b.dtype)
    rows[..., 0, :] = b
    np.negative(rows[..., 0, :].imag, out=rows[..., 1, :].real)
    rows[..., 1, :].imag[...] = rows[..., 0, :].real
    widened = rows.reshape(*batch, 2 * k, n).view(part)
    if alpha.imag == beta.imag == 0:
        real(a.view(part), widened, out.view(part), alpha.real, beta.real)
    else:
        product = np.empty(out.shape, out.dtype)
        real(a.view(part), widened, product.view(part), 1, 0)
        combine(product, out, alpha, beta)


def _pairwise(a: Array, b: Array, out: Array, alpha: Scalar, beta: Scalar) -> None:
    log_call("pairwise", a, b, out, alpha, beta)
    batch, k = out.shape[:-2], a.shape[-1]
    a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    extents = list(out.shape)
    for axis in range(out.ndim):
        while math.prod(extents) * k > _TERMS_IN_CACHE and extents[axis] > 1:
            halve(extents, axis)
    for *matrices, rows, columns in pieces(out.shape, extents):
        terms = a[*matrices, rows, :, None] * b[*matrices, None, :, columns]
        length = k
        while length > 1:
            folded, length = length // 2, length - length // 2
            terms[..., :folded, :] += terms[..., length : length + folded, :]
        combine(terms[..., 0, :], out[*matrices, rows, columns], alpha, beta)
