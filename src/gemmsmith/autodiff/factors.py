"""The gradient of one factor of `alpha * a @ b`, for a canonical call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff import ragged
from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.autodiff.structure import dense, stored_part
from gemmsmith.call.call import Call, is_number
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import promote
from gemmsmith.epilogue.ops import conj

_OTHER = {"a": "b", "b": "a"}
_MANY_MATRICES, _SMALL_MATRIX = 4096, 64 * 64


def _conjugate(ops: Algebra, x: Any) -> Any:
    return x.conjugate() if is_number(x) else ops.conj(x)


def factor_gradient(
    ops: Algebra, call: Call, seed: Any, name: str, scalar: DType, is_final: bool = True
) -> Any:
    """It has the factor's shape. Its type is the factor's, or `scalar` if more is done to it."""
    own, structure = call.terms[name], call.structure(name)
    if structure is not None and structure.kind == "diagonal":
        return _diagonal_gradient(ops, call, seed, name, scalar)
    is_final = is_final and (
        structure is None and ops.dtype(own).is_complex == scalar.is_complex and ops.dtype(own).itemsize > 1
    )
    alpha = _conjugate(ops, call.terms.get("alpha", 1))
    template = Call(
        "matmul", {"alpha": alpha}, {}, call.options, None, ops.dtype(own) if is_final else scalar
    )
    if call.kind != "matmul":
        return ragged.factor_gradient(ops, call, seed, name, template)
    gradient = _dense_gradient(ops, call, seed, name, template)
    return gradient if structure is None else stored_part(ops, gradient, structure)


def _dense_gradient(ops: Algebra, call: Call, seed: Any, name: str, template: Call) -> Any:
    """`seed @ b^H` or `a^H @ seed`."""
    own, other, structure = call.terms[name], call.terms[_OTHER[name]], call.structure(_OTHER[name])
    rank = len(seed.shape)
    padded = (1,) * (rank - len(own.shape)) + tuple(own.shape)
    shared = [axis for axis in range(rank - 2) if padded[axis] == 1 and seed.shape[axis] != 1]
    codes = call.marks[_OTHER[name]] if call.quantization(_OTHER[name]) else None
    if shared and codes:
        # Its matrices cannot be joined, so the caller adds up their gradients.
        template = template._replace(out_dtype=promote(ops.dtype(seed), dtypes.float32))
    elif shared:
        # The batch axes that the factor was broadcast along join the sum, so that it is never expanded.
        other, structure = ops.with_rank(dense(ops, other, structure), rank), None
        if _is_long_and_thin([seed.shape[axis] for axis in shared], own.shape[-2:]):
            other = ops.sum(other, (), ops.nearest(promote(ops.dtype(other), dtypes.float64)))
        seed, other = (_merged(ops, x, shared, into_rows=name == "b") for x in (seed, other))
    # A gradient that is laid out like its array needs no copy, and is added to it fastest.
    flipped = ops.is_column_major(own)
    adjoint = Marks(structure, not flipped, conjugated=True)
    pair = [
        (seed, Marks(None, flipped)),
        (other, codes._replace(transposed=codes.transposed == flipped) if codes else adjoint),
    ]
    (a, a_marks), (b, b_marks) = pair if (name == "a") != flipped else pair[::-1]
    gradient = ops.product(template.with_terms({"a": a, "b": b})._replace(marks={"a": a_marks, "b": b_marks}))
    gradient = ops.swap(gradient) if flipped else gradient
    if shared and codes:
        return ops.sum_to(gradient, tuple(own.shape), ops.dtype(gradient))
    return gradient if len(gradient.shape) == len(own.shape) else ops.reshape(gradient, tuple(own.shape))


def _is_long_and_thin(batch: Sequence[int], matrix: Sequence[int]) -> bool:
    """Whether a sum over so many matrices needs float64, and they are so small that it costs little."""
    is_known = all(isinstance(size, int) for size in (*batch, *matrix))
    return is_known and math.prod(batch) > _MANY_MATRICES and math.prod(matrix) <= _SMALL_MATRIX


def _merged(ops: Algebra, x: Any, axes: Sequence[int], *, into_rows: bool) -> Any:
    *batch, rows, columns = range(len(x.shape))
    kept = [axis for axis in batch if axis not in axes]
    groups = ([*axes, rows], [columns]) if into_rows else ([rows], [*axes, columns])
    shape = (*(x.shape[axis] for axis in kept), *(math.prod(x.shape[axis] for axis in g) for g in groups))
    return ops.reshape(ops.permute(x, [*kept, *groups[0], *groups[1]]), shape)


def _diagonal_gradient(ops: Algebra, call: Call, seed: Any, name: str, scalar: DType) -> Any:
    other = dense(ops, call.terms[_OTHER[name]], call.structure(_OTHER[name]))
    if call.quantization(_OTHER[name]):
        # A product with the identity gives its values.
        ones = ops.ones(tuple(call.terms[name].shape[-1:]), scalar, seed)
        other = ops.product(Call("matmul", {"a": other, "b": other} | {name: ones}, call.marks, call.options))
    alpha = call.terms.get("alpha", 1)
    terms = ops.elementwise(lambda g, x, alpha: g * conj(alpha * x), seed, other, alpha, dtype=scalar)
    *batch, size, _ = operand_shape(call, name)
    line = (size, 1) if name == "a" else (1, size)
    return ops.reshape(ops.sum_to(terms, (*batch, *line), scalar), (*batch, size))
