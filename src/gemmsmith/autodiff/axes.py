"""The axes of a product: those along which devices may shard it, and the one that `vmap` adds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gemmsmith.autodiff.algebra import Algebra, matrix_shape, operand_shape, result_shape, term_shape
from gemmsmith.autodiff.factors import block_scales
from gemmsmith.call.call import FACTORS, RAGGED_AXES, SCALARS, SCALES, Call, Shape
from gemmsmith.call.outputs import SECOND, second_of

# "m", "n", "k", or a batch axis counted from the right. An axis that is never cut has None.
Label = str | int | None
Labels = list[Label]


class Axes(NamedTuple):
    """A label for each axis. Cutting every axis of one label gives products of the same kind.

    Those along "k" are parts of a sum. Where the ragged axis is cut, `ends` has to follow.
    """

    arrays: dict[str, Labels]
    result: Labels

    def without(self, *whole: Label) -> Axes:
        def kept(labels: Labels) -> Labels:
            return [None if label in whole else label for label in labels]

        return Axes({name: kept(labels) for name, labels in self.arrays.items()}, kept(self.result))

    def whole(self) -> Axes:
        return self.without("k", *self.result)


def axes_of(call: Call) -> Axes:
    shape, second = result_shape(call), second_of(call)
    first = call if second is None else call.without(*SECOND)
    known = (*FACTORS, *SCALARS, *SCALES, "c", "bias", "ends", *call.argument_names)
    is_known = call.kind in ("matmul", *RAGGED_AXES) and all(name in known for name in first.arrays)
    if not is_known or (second and any(operand_shape(second, x) != operand_shape(call, x) for x in FACTORS)):
        return Axes({name: [None] * len(x.shape) for name, x in call.arrays.items()}, [None] * len(shape))
    result = _result_labels(call)
    arrays = {
        name: _labels(second, name[0], result) if second and name in SECOND else _labels(call, name, result)
        for name in call.arrays
    }
    return Axes(arrays, _unless_one(shape, result)).without(*_whole(call), *_whole(second or call))


def _whole(call: Call) -> set[Label]:
    # A structured or quantised matrix is cut only between whole matrices.
    encoded = [name for name in FACTORS if call.structure(name) or call.quantization(name)]
    whole: set[Label] = {axis for name in encoded for axis in ("m" if name == "a" else "n", "k")}
    if any(marks.mirrors_a for marks in call.marks.values()):
        whole |= {"m", "n"}
    rows, columns = (1, 1, *matrix_shape(call, result_shape(call)))[-2:]
    for name in block_scales(call):
        line, axis, size = ("m", -2, rows) if name == "scale_a" else ("n", -1, columns)
        whole |= {"k"} if (1, 1, *operand_shape(call, name))[axis] == size else {"k", line}
    if call.kind == "ragged_matmul" and len(getattr(call.terms.get("scale_b"), "shape", ())) == 1:
        # A part of one scale for each column could pass for one for each group.
        whole |= set() if _is_for_each_group(call, "scale_b") else {"n"}
    return whole


def _result_labels(call: Call) -> Labels:
    if call.ragged:
        return ["m", "n"] if call.kind == "ragged_matmul" else [None, "m", "n"]
    lines = [label for name, label in zip(FACTORS, "mn", strict=True) if len(operand_shape(call, name)) > 1]
    return [*range(len(lines) - len(result_shape(call)), 0), *lines]


def _labels(call: Call, name: str, result: Labels) -> Labels:
    rank, stored = len(operand_shape(call, name)), call.terms[name].shape
    batch = [label for label in result if label not in ("m", "n")]
    labels: Labels = result
    if name in FACTORS and call.ragged:
        labels = [None, "k", "n"] if name == "b" else ["k", "m"] if call.ragged == "k" else ["m", "k"]
    elif name in FACTORS:
        labels = [*batch, *("mk" if name == "a" else "kn")] if rank > 1 else ["k"]
    elif name in (*SCALARS, "ends") or (rank == 1 and _is_for_each_group(call, name)):
        labels = []
    elif name in SCALES:
        labels = [*batch, "m", None] if name == "scale_a" else [*batch, None, "n"]
    elif name == "bias" and call.kind == "ragged_matmul":
        labels = ["n"]
    labels = [*[None] * rank, *labels][len(labels) :]
    if name in call.marks and call.marks[name].transposed:
        labels[-2:] = labels[-2:][::-1]
    return _unless_one(stored, labels)


def _is_for_each_group(call: Call, name: str) -> bool:
    is_of_weights = call.kind == "ragged_matmul" and name == "scale_b"
    return is_of_weights and tuple(call.terms[name].shape) == tuple(call.terms["ends"].shape)


def _unless_one(shape: tuple[int, ...], labels: Labels) -> Labels:
    """An axis of length one is broadcast."""
    return [None if size == 1 else label for size, label in zip(shape, labels, strict=False)]


# Calls a function on each slice of some arrays, which it takes as a list, and stacks the results.
Loop = Callable[[Callable[[list[Any]], Any], list[Any]], Any]


class _Slice(NamedTuple):
    shape: Shape


def mapped(ops: Algebra, call: Call, axes: Mapping[str, int], loop: Loop) -> Any:
    """The rule for `vmap`: runs `call` for each index along these axes, and stacks the results on axis 0.

    Wherever it can, the mapped axis becomes one more batch axis of a single product.
    """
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
