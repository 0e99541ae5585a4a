"""The ways to multiply one panel. `panels` brings any problem into the form that an engine takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gemmsmith.backends.cpu import routines
from gemmsmith.backends.cpu.elementwise import combine
from gemmsmith.backends.cpu.memory import Array, Scalar, log_call
from gemmsmith.backends.cpu.native import tiny as tiny_kernel
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Problem

# `out = alpha * a @ b + beta * out`. The batch axes of `a` and `b` broadcast, and a zero beta reads nothing.
Multiply = Callable[[Array, Array, Array, Scalar, Scalar], None]
# The strides that an engine takes: any, those of a row- or column-major matrix, or contiguous rows.
Access = Literal["any", "blas", "rows"]

# With fewer outputs than this, a panel's overhead outweighs float64's slower arithmetic.
_FEW_OUTPUTS = 64 * 64


@dataclass(frozen=True, slots=True)
class Engine:
    description: str
    multiply: Multiply
    # The type that it multiplies in.
    dtype: DType
    # For `a`, `b` and `out`.
    access: tuple[Access, Access, Access]
    # Where K is always cut, if the engine needs that.
    depth: int | None = None
    # Those of `a` and `b`, if it widens them itself.
    factor_types: tuple[DType, DType] | None = None
    # Compiles ahead of the first panel.
    load: Callable[[], object] = lambda: None


def gemm(dtype: DType) -> Engine:
    return Engine(f"{routines.PREFIXES[dtype.name]}gemm on each matrix", _gemm, dtype, ("blas",) * 3)


def _gemm(a: Array, b: Array, out: Array, alpha: Scalar, beta: Scalar) -> None:
    arrays = a, b, out
    call = _call(out.dtype, *((x.shape[-2:], x.strides[-2:]) for x in arrays))
    addresses = [x.ctypes.data for x in arrays]
    strides = [[step * (size > 1) for size, step in zip(x.shape, x.strides, strict=True)] for x in arrays]
    for at_a, at_b, at_out in routines.batch_offsets(out.shape[:-2], strides):
        call(addresses[0] + at_a, addresses[1] + at_b, addresses[2] + at_out, alpha, beta)


@functools.lru_cache(maxsize=256)
def _call(dtype: np.dtype[np.generic], *layouts: tuple[tuple[int, int], tuple[int, int]]) -> routines.Call:
    size = dtype.itemsize
    matrices = (routines.Matrix(*shape, row // size, column // size) for shape, (row, column) in layouts)
    call = routines.match(dtype.name, *matrices)
    assert call is not None, "panels copies whatever BLAS cannot address"
    return call


def numpy(dtype: DType) -> Engine:
    access: Access = "any" if dtype.is_integer else "blas"
    return Engine(f"numpy.matmul in {dtype}", _numpy, dtype, (access,) * 3)


def _numpy(a: Array, b: Array, out: Array, alpha: Scalar, beta: Scalar) -> None:
    log_call("numpy.matmul", a, b, out, alpha, beta)
    if alpha == 1 and beta == 0:
        np.matmul(a, b, out=out)
    else:
        combine(np.matmul(a, b), out, alpha, beta)


def tiny(dtype: DType) -> Engine:
    description = f"generated {dtype} vector code for this size, on all cores"
    return Engine(description, tiny_kernel.multiply, dtype, ("any",) * 3)


def multiplies_bytes(problem: Problem) -> bool:
    return all(x.dtype.is_integer and x.dtype.itemsize == 1 for x in (problem.a, problem.b))


def exact_type(problem: Problem) -> DType:
    """The floating type in which to multiply 8-bit integers."""
    in_one_chunk = problem.k <= _exact_depth(problem, dtypes.float32)
    many_outputs = problem.batch_count * problem.m * problem.n >= _FEW_OUTPUTS
    return dtypes.float32 if in_one_chunk or many_outputs else dtypes.float64


def _exact_depth(problem: Problem, dtype: DType) -> int:
    """The longest sum whose every partial sum is exact in `dtype` and fits int32, in whatever order."""
    a, b = (128 if operand.dtype is dtypes.int8 else 256 for operand in (problem.a, problem.b))
    return (2**24 if dtype is dtypes.float32 else 2**30) // (a * b)


def exact(inner: Engine, problem: Problem) -> Engine:
    """Sums 8-bit integers in int32, from a floating engine's products over short stretches of K.

    For any other product, it is `inner` itself.
    """
    if not (problem.k and multiplies_bytes(problem)):
        return inner

    def multiply(a: Array, b: Array, out: Array, alpha: Scalar, beta: Scalar) -> None:
        product = np.empty(out.shape, a.dtype)
        inner.multiply(a, b, product, 1, 0)
        combine(product, out, alpha, beta)

    depth = _exact_depth(problem, inner.dtype)
    description = f"{inner.description}, exact over each {depth} of K and summed in int32"
    return replace(
        inner, description=description, multiply=multiply, access=(*inner.access[:2], "any"), depth=depth
    )
