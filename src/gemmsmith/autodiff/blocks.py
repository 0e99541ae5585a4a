"""Gradients past scales for blocks of K, which have none themselves."""

from __future__ import annotations

import math
from typing import Any

from gemmsmith.autodiff import factors
from gemmsmith.autodiff.algebra import Algebra, result_shape
from gemmsmith.autodiff.canonical import matrix_shape, term_shape
from gemmsmith.call.call import SCALES, Call
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import SCALE_BLOCK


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


def factor_gradient(ops: Algebra, call: Call, seed: Any, name: str, scalar: DType) -> Any:
    """As `factors.factor_gradient`, for a canonical call whose other scales are in the seed already."""
    other = "b" if name == "a" else "a"
    scales = {each[-1]: _as_matrices(ops, call, each) for each in block_scales(call)}
    call = call.without(*SCALES)
    if name == "a" and "b" in scales and scales["b"].shape[-1] != call.terms["b"].shape[-1]:
        # Square blocks are blocks of the transpose too, so the weight is read as it is.
        is_final = "a" not in scales and ops.dtype(call.terms["a"]).itemsize > 1
        is_final = is_final and tuple(seed.shape[:-1]) == tuple(call.terms["a"].shape[:-1])
        terms = {"a": seed, "b": ops.swap(call.terms["b"]), "scale_b": ops.swap(scales["b"])}
        gradient = ops.product(
            call.bare(ops.dtype(call.terms["a"]) if is_final else scalar).with_terms(terms)
        )
    else:
        if other in scales:
            scaled = _scaled(ops, call.terms[other], scales[other], other, call, ops.dtype(seed))
            call = call.with_terms({other: scaled})
        if name in scales:
            # The scale may differ along batch axes that the factor is broadcast along.
            own, batch = call.terms[name], seed.shape[:-2]
            whole = ops.broadcast(own, (*batch, *own.shape[-2:])) if call.kind == "matmul" else own
            call = call.with_terms({name: whole})
        gradient = factors.factor_gradient(ops, call, seed, name, scalar, is_final=name not in scales)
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
