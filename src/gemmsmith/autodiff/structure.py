"""Between a structured matrix and the part of it that is stored."""

from __future__ import annotations

from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.call.call import Call, Options
from gemmsmith.core import dtypes
from gemmsmith.core.structure import Structure
from gemmsmith.epilogue.ops import conj, where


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
