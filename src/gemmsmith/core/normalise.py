"""Reduces broadcast views to the simplest `Problem` that means the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.core.formula import Formula
from gemmsmith.core.problem import (
    BLOCK_SCALE_ROLES,
    MAX_ALIGNMENT,
    Operand,
    Problem,
    Role,
    ScalarKind,
    matrix_strides,
)
from gemmsmith.core.promotion import Types
from gemmsmith.core.structure import Pattern
from gemmsmith.core.view import View


class Axis(NamedTuple):
    """One loop over several arrays, with the stride that it has in each."""

    size: int
    strides: tuple[int, ...]


class Input(NamedTuple):
    """A scale, a bias or an argument of the epilogue."""

    name: str
    role: Role
    # None for a number.
    view: View | None
    span: int = 1


def _joined(outer: Axis, inner: Axis) -> Axis | None:
    """The single loop that visits what these two nested ones do, if there is one."""
    if inner.size == 1:
        return outer
    if all(far == inner.size * near for far, near in zip(outer.strides, inner.strides, strict=True)):
        return Axis(outer.size * inner.size, inner.strides)
    return None


def merge_axes(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest loops that visit the same elements, outermost first in the memory of the last array."""
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size != 1), key=lambda axis: -abs(axis.strides[-1])):
        joined = _joined(merged[-1], axis) if merged else None
        if joined is None:
            merged.append(axis)
        else:
            merged[-1] = joined
    return merged


def _absorb(batch: list[Axis], axis: Axis, shared: int) -> Axis:
    """Extends a matrix axis by each batch axis that continues it and that operand `shared` ignores."""
    for outer in batch[::-1]:
        joined = _joined(outer, axis) if outer.strides[shared] == 0 else None
        if joined is not None:
            batch.remove(outer)
            axis = joined
    return axis


def alignment_of(address: int) -> int:
    address |= MAX_ALIGNMENT
    return address & -address


def _unread(view: View, types: Types) -> View:
    dtype = types.product if view.quantization else view.dtype
    return view._replace(
        address=0, strides=(0,) * len(view.strides), dtype=dtype, structure=None, quantization=None
    )


def normalise(
    a: View,
    b: View,
    c: View | None,
    out: View,
    types: Types,
    *,
    alpha: ScalarKind,
    beta: ScalarKind,
    out_is_c: bool = False,
    batch_invariant: bool = False,
    inputs: Sequence[Input] = (),
    function: Formula | None = None,
    keeps_batch: bool = False,
) -> Problem:
    """The views are matrices with the same batch shape, and `out` is not empty.

    A conjugated `out` is served by conjugating the inputs; the caller does the same to the scalars, and folds
    any lazy negation into them. Addresses stay as they are. With `keeps_batch`, no batch axis joins M or N.
    """
    k = 0 if alpha == "zero" else a.shape[-1]
    if k == 0:
        alpha = "one"
        a, b = (_unread(view, types) for view in (a, b))
        inputs = [each for each in inputs if each.role in ("bias", "argument")]
    if beta == "zero":
        c = None
    inputs = sorted(inputs, key=lambda each: each.role not in BLOCK_SCALE_ROLES)
    views = (a, b, c or out, *(each.view or out for each in inputs), out)
    batch = merge_axes(
        [Axis(size, tuple(v.strides[i] for v in views)) for i, size in enumerate(out.shape[:-2])]
    )
    rows = Axis(out.shape[-2], (a.strides[-2], 0, *(view.strides[-2] for view in views[2:])))
    columns = Axis(out.shape[-1], (0, b.strides[-1], *(view.strides[-1] for view in views[2:])))
    has_blocks = any(each.role in BLOCK_SCALE_ROLES for each in inputs)
    is_gram = b.mirrors_a and k > 0 and rows.size > 1 and not (has_blocks or b.quantization)
    # Scales for the blocks of each single row go along with the rows.
    is_tied = any(x.role == "b_scales" or (x.role == "a_scales" and x.span > 1) for x in inputs)
    keeps_batch = keeps_batch or is_gram or is_tied
    if not (a.structure or a.quantization or keeps_batch):
        rows = _absorb(batch, rows, shared=1)
    if not (batch_invariant or b.structure or b.quantization or keeps_batch or has_blocks):
        # A kernel may choose its order of summation by N.
        columns = _absorb(batch, columns, shared=0)

    def strided(index: int, name: str, role: Role, down: int, across: int) -> Operand:
        view = views[index]
        conjugated = view.dtype.is_complex and view.conjugated != out.conjugated
        steps = tuple(axis.strides[index] for axis in batch)
        alignment = alignment_of(view.address)
        encoding = view.structure or view.quantization
        return Operand(view.dtype, steps, down, across, alignment, conjugated, encoding, name, role)

    def matrix(index: int, role: Role, height: int, width: int, down: int, across: int) -> Operand:
        if views[index].quantization:
            return strided(index, role, role, 0, 0)
        return strided(index, role, role, *matrix_strides(height, width, down, across, views[index].dtype))

    def further(index: int, name: str, role: Role, view: View | None, span: int) -> Operand:
        if view is None:
            return Operand(types.scalar, (0,) * len(batch), 0, 0, name=name, role=role, is_number=True)
        down = view.strides[-2] if role == "b_scales" else rows.strides[index]
        steps = down, view.strides[-1] if role in BLOCK_SCALE_ROLES else columns.strides[index]
        return replace(strided(index, name, role, *steps), negated=view.negated, span=span)

    m, n = rows.size, columns.size
    return Problem(
        out.device,
        tuple(axis.size for axis in batch),
        m,
        n,
        k,
        inputs=(
            matrix(0, "a", m, k, rows.strides[0], a.strides[-1]),
            matrix(1, "b", k, n, b.strides[-2], columns.strides[1]),
            *([] if c is None else [matrix(2, "c", m, n, rows.strides[2], columns.strides[2])]),
            *(further(index, *each) for index, each in enumerate(inputs, 3)),
        ),
        outputs=(matrix(-1, "out", m, n, rows.strides[-1], columns.strides[-1]),),
        product=types.product,
        accumulator=types.accumulator,
        scalar_type=types.scalar,
        alpha=alpha,
        beta="zero" if c is None else beta,
        out_is_c=out_is_c and c is not None,
        batch_invariant=batch_invariant,
        function=function,
        pattern=Pattern(gram=is_gram),
    )
