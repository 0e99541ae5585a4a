"""Rewrites a call so that the rules see only matrices, with no marks but their structure or quantisation."""

from __future__ import annotations

from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.call.call import FACTORS, MULTIPLIERS, Call, Shape


def viewed(ops: Algebra, x: Any, marks: Marks | None) -> Any:
    """Transposed and conjugated as the marks say. This is its own adjoint."""
    if marks is None or marks.quantization is not None:
        return x
    if marks.transposed and not (marks.structure and marks.structure.kind == "diagonal"):
        x = ops.swap(x)
    return ops.conj(x) if marks.conjugated else x


def matrix_shape(call: Call, shape: Shape) -> Shape:
    """The shape of something that broadcasts to the result, with the axes that vectors dropped put back."""
    shape = tuple(shape)
    if len(operand_shape(call, "b")) == 1:
        shape = (*shape, 1)
    if len(operand_shape(call, "a")) == 1:
        shape = (*shape[:-1], 1, *shape[-1:])
    return shape


def term_shape(call: Call, name: str, shape: Shape) -> Shape:
    """The shape that a term of this shape has once vectors have become matrices.

    The scales of experts become (G, N) or (G, 1), like their biases.
    """
    if call.kind == "ragged_matmul" and name == "scale_b":
        if tuple(shape) == tuple(call.terms["ends"].shape):
            return (*shape, 1)
        return (shape[0], shape[2]) if len(shape) == 3 and shape[1] == 1 else tuple(shape)
    if name in FACTORS and len(operand_shape(call, name)) == 1:
        return (1, *shape) if name == "a" else (*shape, 1)
    return (
        matrix_shape(call, shape) if shape and name not in (*FACTORS, *MULTIPLIERS, "ends") else tuple(shape)
    )


def canonical(ops: Algebra, call: Call) -> Call:
    terms = {}
    for name, x in call.arrays.items():
        x = viewed(ops, x, call.marks.get(name))
        shape = term_shape(call, name, x.shape)
        terms[name] = x if len(shape) == len(x.shape) else ops.reshape(x, shape)
    structures = {
        name: Marks(marks.structure.transposed() if marks.transposed else marks.structure)
        for name, marks in call.marks.items()
        if marks.structure is not None
    }
    quantized = {name: marks for name, marks in call.marks.items() if marks.quantization is not None}
    return call.with_terms(terms)._replace(marks=structures | quantized)
