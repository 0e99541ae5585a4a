"""Names the axes of a product's arrays, and says along which of them devices may share it."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.autodiff.algebra import operand_shape, result_shape
from gemmsmith.autodiff.blocks import block_scales
from gemmsmith.autodiff.canonical import matrix_shape
from gemmsmith.call.call import FACTORS, RAGGED_AXES, SCALARS, SCALES, Call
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
