"""The gradient of one factor of `alpha * a @ b`, for a canonical call of any kind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff.algebra import Algebra, matrix_shape, operand_shape, result_shape, term_shape
from gemmsmith.call.call import SCALES, Call, Options, is_number
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.core.promotion import promote
from gemmsmith.core.structure import Structure
from gemmsmith.epilogue.ops import conj, where

_OTHER = {"a": "b", "b": "a"}
_MANY_MATRICES, _SMALL_MATRIX = 4096, 64 * 64


def _conjugate(ops: Algebra, x: Any) -> Any:
    return x.conjugate() if is_number(x) else ops.conj(x)


def factor_gradient(
    ops: Algebra, call: Call, cotangent: Any, name: str, scalar: DType, is_final: bool = True
) -> Any:
    """It has the factor's shape. Its type is the factor's, or `scalar` if more is done to it."""
    own, structure = call.terms[name], call.structure(name)
    if structure is not None and structure.kind == "diagonal":
        return _diagonal_gradient(ops, call, cotangent, name, scalar)
    is_final = is_final and (
        structure is None and ops.dtype(own).is_complex == scalar.is_complex and ops.dtype(own).itemsize > 1
    )
    alpha = _conjugate(ops, call.terms.get("alpha", 1))
    template = Call(
        "matmul", {"alpha": alpha}, {}, call.options, None, ops.dtype(own) if is_final else scalar
    )
    if call.kind != "matmul":
        return _ragged_gradient(ops, call, cotangent, name, template)
    gradient = _dense_gradient(ops, call, cotangent, name, template)
    return gradient if structure is None else stored_part(ops, gradient, structure)


def _dense_gradient(ops: Algebra, call: Call, cotangent: Any, name: str, template: Call) -> Any:
    """`cotangent @ b^H` or `a^H @ cotangent`."""
    own, other, structure = call.terms[name], call.terms[_OTHER[name]], call.structure(_OTHER[name])
    rank = len(cotangent.shape)
    padded = (1,) * (rank - len(own.shape)) + tuple(own.shape)
    shared = [axis for axis in range(rank - 2) if padded[axis] == 1 and cotangent.shape[axis] != 1]
    codes = call.marks[_OTHER[name]] if call.quantization(_OTHER[name]) else None
    if shared and codes:
        # Its matrices cannot be joined, so the caller adds up their gradients.
        template = template._replace(out_dtype=promote(ops.dtype(cotangent), dtypes.float32))
    elif shared:
        # The batch axes that the factor was broadcast along join the sum, so that it is never expanded.
        other, structure = ops.with_rank(dense(ops, other, structure), rank), None
        if _is_long_and_thin([cotangent.shape[axis] for axis in shared], own.shape[-2:]):
            other = ops.sum(other, (), ops.nearest(promote(ops.dtype(other), dtypes.float64)))
        cotangent, other = (_merged(ops, x, shared, into_rows=name == "b") for x in (cotangent, other))
    # A gradient that is laid out like its array needs no copy, and is added to it fastest.
    flipped = ops.is_column_major(own)
    adjoint = Marks(structure, not flipped, conjugated=True)
    pair = [
        (cotangent, Marks(None, flipped)),
        (other, codes._replace(transposed=codes.transposed == flipped) if codes else adjoint),
    ]
    (a, a_marks), (b, b_marks) = pair if (name == "a") != flipped else pair[::-1]
    gradient = ops.product(template.with_terms({"a": a, "b": b})._replace(marks={"a": a_marks, "b": b_marks}))
    gradient = ops.swap(gradient) if flipped else gradient
    if shared and codes:
        return ops.sum_to(gradient, tuple(own.shape), ops.dtype(gradient))
    return gradient if len(gradient.shape) == len(own.shape) else ops.reshape(gradient, tuple(own.shape))


def _ragged_gradient(ops: Algebra, call: Call, cotangent: Any, name: str, template: Call) -> Any:
    """Another ragged product."""
    other, is_outer = _OTHER[name], call.kind == "ragged_outer"
    factor, marks = ops.conj(call.terms[other]), call.marks.get(other)
    # The other factor is the adjoint's b only where it is the experts' weights.
    is_weight = name == "a" and not is_outer
    if is_weight and marks is not None:
        marks = marks._replace(transposed=not marks.transposed)
    elif is_weight:
        factor = ops.swap(factor)
    a, b = (cotangent, factor) if is_weight else (factor, ops.swap(cotangent) if name == "a" else cotangent)
    return ops.product(
        template.with_terms({"a": a, "b": b, "ends": call.terms["ends"]})._replace(
            kind="ragged_outer" if name == "b" and not is_outer else "ragged_matmul",
            marks={} if marks is None else {"b" if is_weight else "a": marks},
        )
    )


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


def _diagonal_gradient(ops: Algebra, call: Call, cotangent: Any, name: str, scalar: DType) -> Any:
    other = dense(ops, call.terms[_OTHER[name]], call.structure(_OTHER[name]))
    if call.quantization(_OTHER[name]):
        # A product with the identity gives its values.
        ones = ops.ones(tuple(call.terms[name].shape[-1:]), scalar, cotangent)
        other = ops.product(Call("matmul", {"a": other, "b": other} | {name: ones}, call.marks, call.options))
    alpha = call.terms.get("alpha", 1)
    terms = ops.elementwise(lambda g, x, alpha: g * conj(alpha * x), cotangent, other, alpha, dtype=scalar)
    *batch, size, _ = operand_shape(call, name)
    line = (size, 1) if name == "a" else (1, size)
    return ops.reshape(ops.sum_to(terms, (*batch, *line), scalar), (*batch, size))


def block_scales(call: Call) -> list[str]:
    """The scales that are not one number, or one for each row, column or expert."""
    if not any(name in call.terms for name in SCALES):
        return []
    # A tape asks before the shapes are checked.
    rows, columns = (1, 1, *matrix_shape(call, result_shape(call)))[-2:]
    has_experts = call.kind == "ragged_matmul"
    experts = math.prod(call.terms["ends"].shape) if has_experts else 1

    def is_per_line(name: str, line: tuple[int, int]) -> bool:
        shape = term_shape(call, name, getattr(call.terms.get(name), "shape", ()))
        fits = all(size in (1, full) for size, full in zip(shape[::-1], line[::-1], strict=False))
        return fits and not (has_experts and len(shape) > 2)

    lines = zip(SCALES, ((rows, 1), (experts, columns)), strict=True)
    return [name for name, line in lines if not is_per_line(name, line)]


def block_scaled_gradient(ops: Algebra, call: Call, cotangent: Any, name: str, scalar: DType) -> Any:
    """`factor_gradient` past scales for blocks of K. Any other scales are in the cotangent already."""
    other = _OTHER[name]
    scales = {each[-1]: _as_matrices(ops, call, each) for each in block_scales(call)}
    call = call.without(*SCALES)
    if name == "a" and "b" in scales and scales["b"].shape[-1] != call.terms["b"].shape[-1]:
        # Square blocks are blocks of the transpose too, so the weight is read as it is.
        is_final = "a" not in scales and ops.dtype(call.terms["a"]).itemsize > 1
        is_final = is_final and tuple(cotangent.shape[:-1]) == tuple(call.terms["a"].shape[:-1])
        terms = {"a": cotangent, "b": ops.swap(call.terms["b"]), "scale_b": ops.swap(scales["b"])}
        gradient = ops.product(
            call.bare(ops.dtype(call.terms["a"]) if is_final else scalar).with_terms(terms)
        )
    else:
        if other in scales:
            scaled = _scaled(ops, call.terms[other], scales[other], other, call, ops.dtype(cotangent))
            call = call.with_terms({other: scaled})
        if name in scales:
            # The scale may differ along batch axes that the factor is broadcast along.
            own, batch = call.terms[name], cotangent.shape[:-2]
            whole = ops.broadcast(own, (*batch, *own.shape[-2:])) if call.kind == "matmul" else own
            call = call.with_terms({name: whole})
        gradient = factor_gradient(ops, call, cotangent, name, scalar, is_final=name not in scales)
    return _scaled(ops, gradient, scales[name], name, call, scalar) if name in scales else gradient


def _as_matrices(ops: Algebra, call: Call, name: str) -> Any:
    """Those of experts get an axis for the experts, and one for the blocks of K if it was dropped."""
    scale = call.terms[name]
    if call.kind != "ragged_matmul" or name != "scale_b" or len(scale.shape) == 3:
        return scale
    lines, length = scale.shape
    return ops.reshape(
        scale, (lines, 1, length) if lines == call.terms["ends"].shape[0] else (1, lines, length)
    )


def _scaled(ops: Algebra, x: Any, scale: Any, side: str, call: Call, dtype: DType) -> Any:
    """`x`, which is like that factor, times the scale of each element."""
    *batch, rows, columns = scale.shape
    wanted = call.terms[side].shape[-2:]
    height, width = (
        1 if size == full else SCALE_BLOCK for size, full in zip((rows, columns), wanted, strict=True)
    )
    blocks = ops.broadcast(
        ops.reshape(scale, (*batch, rows, 1, columns, 1)), (*batch, rows, height, columns, width)
    )
    spread = ops.corner(ops.reshape(blocks, (*batch, rows * height, columns * width)), *wanted)
    return ops.elementwise(lambda x, scale: x * scale, x, spread, dtype=dtype)


def dense(ops: Algebra, x: Any, structure: Structure | None) -> Any:
    """The whole matrices that `x` stands for."""
    if structure is None:
        return x
    dtype = ops.dtype(x)
    terms = {"a": x, "b": ops.ones(tuple(x.shape[-1:]), dtype, x)}
    marks = {"a": Marks(structure), "b": Marks(Structure("diagonal"))}
    return ops.product(Call("matmul", terms, marks, Options("native"), out_dtype=dtype))


def stored_part(ops: Algebra, gradient: Any, structure: Structure) -> Any:
    """From the gradient of whole square matrices to that of their storage.

    It is zero where nothing is read.
    """
    ones = ops.ones(tuple(gradient.shape[-2:]), dtypes.float32, gradient)
    stored = dense(ops, ones, Structure("triangular", structure.uplo))
    is_complex = ops.dtype(gradient).is_complex

    def masked(x: Any, mask: Any) -> Any:
        """Multiplying lets Inf and NaN through, but complex formulas have no `where`."""
        return x * mask if is_complex else where(mask, x, 0)

    def folded(own: Any, mirrored: Any, is_stored: Any, is_mirror_stored: Any) -> Any:
        on_diagonal = is_stored * is_mirror_stored
        if structure.kind == "triangular":
            return masked(own, is_stored - on_diagonal if structure.unit else is_stored)
        mirrored = conj(mirrored) if structure.kind == "hermitian" else mirrored
        return masked((own + mirrored) * (1 - 0.5 * on_diagonal), is_stored)

    inputs = (gradient, ops.swap(gradient), stored, ops.swap(stored))
    return ops.elementwise(folded, *inputs, dtype=ops.dtype(gradient))
