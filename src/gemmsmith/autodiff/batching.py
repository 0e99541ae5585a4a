"""The rule for `vmap`: a mapped axis becomes one more batch axis of a single product."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gemmsmith.autodiff.algebra import Algebra, operand_shape, result_shape
from gemmsmith.autodiff.canonical import matrix_shape, term_shape
from gemmsmith.call.call import FACTORS, Call, Shape

# Calls a function on each slice of some arrays, which it takes as a list, and stacks the results.
Loop = Callable[[Callable[[list[Any]], Any], list[Any]], Any]


class _Slice:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape


def mapped(ops: Algebra, call: Call, axes: Mapping[str, int], loop: Loop) -> Any:
    """Runs `call` for each index along these axes of its arrays. The results are stacked along axis 0."""
    stacks = {name: _to_front(ops, call.terms[name], axis) for name, axis in axes.items()}
    single = call.with_terms({name: _Slice(tuple(x.shape[1:])) for name, x in stacks.items()})
    first = next(iter(stacks.values()))
    count = first.shape[0]
    if not _fits_one_product(single, axes):
        if count == 0:
            return ops.ones((0, *result_shape(single)), ops.types(call).result, first)

        def run(slices: list[Any]) -> Any:
            return ops.product(call.with_terms(dict(zip(stacks, slices, strict=True))))

        return loop(run, list(stacks.values()))

    rank = len(matrix_shape(single, result_shape(single)))
    if not any(name in stacks for name in FACTORS):
        stacks["a"] = ops.broadcast(call.terms["a"], (count, *call.terms["a"].shape))
    terms, marks = {}, dict(call.marks)
    for name, x in single.arrays.items():
        shape = term_shape(single, name, x.shape)
        if name in marks and len(operand_shape(single, name)) == 1:
            marks[name] = marks[name]._replace(transposed=False)
        if name in stacks:
            added = rank - max(len(shape), len(operand_shape(single, name)))
            terms[name] = ops.reshape(stacks[name], (count, *(1,) * added, *shape))
        elif len(shape) != len(x.shape):
            terms[name] = ops.reshape(x, shape)
    result = ops.product(call.with_terms(terms)._replace(marks=marks))
    return ops.reshape(result, (count, *result_shape(single)))


def _fits_one_product(call: Call, axes: Mapping[str, int]) -> bool:
    """Where it does not because the call is wrong, the loop's first product says why."""
    if call.kind != "matmul" or "alpha" in axes or "beta" in axes:
        return False
    if any(marks.transposed for name, marks in call.marks.items() if name not in FACTORS):
        return False
    rank = len(matrix_shape(call, result_shape(call)))
    fit = all(len(term_shape(call, name, x.shape)) <= rank for name, x in call.arrays.items())
    return fit and all(call.terms[name].shape for name in FACTORS)


def _to_front(ops: Algebra, x: Any, axis: int) -> Any:
    return ops.permute(x, [axis, *(other for other in range(len(x.shape)) if other != axis)])
