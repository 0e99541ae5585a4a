"""How DTensor may cut a product along one axis of a device mesh. Importing this module registers it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from gemmsmith.arrays.libraries.torch_internals import key_sharding_by_every_argument, require
from gemmsmith.autodiff import recipes
from gemmsmith.autodiff.algebra import operand_shape, result_shape
from gemmsmith.call.call import FACTORS, SCALES, Call

# A label for each axis of an array: "m", "n", "k", a batch axis counted from the right, or None.
Labels = list[str | int | None]


def _placements(tensors: list[Any], numbers: list[Any], recipe: str) -> list[tuple[list[Any], list[Any]]]:
    # Earlier versions cannot shard an operator that takes a list of tensors.
    require("a product of DTensors", (2, 9))
    call = recipes.decode(tensors, numbers, recipe)
    choices = [(Replicate(), [Replicate()] * len(tensors)), *_cuts(call)]
    return [([result], inputs) for result, inputs in choices]


def _cuts(call: Call) -> Iterator[tuple[Any, list[Any]]]:
    """The result's placement and those of the arrays, for each axis that can be cut."""
    if call.kind != "matmul" or any(name in call.arrays and call.terms[name].shape for name in SCALES):
        return
    shape = result_shape(call)
    labels = {name: _labels(call, name) for name in call.arrays}
    # A structured or quantised matrix is cut only between whole matrices.
    encoded = [name for name in FACTORS if call.structure(name) or call.quantization(name)]
    whole = {axis for name in encoded for axis in ("m" if name == "a" else "n", "k")}
    if any(marks.mirrors_a for marks in call.marks.values()):
        whole |= {"m", "n"}

    def cut(label: str | int | None) -> list[Any]:
        return [Shard(axes.index(label)) if label in axes else Replicate() for axes in labels.values()]

    for axis, label in enumerate(_result_labels(call)):
        if label not in whole and shape[axis] > 1:
            yield Shard(axis), cut(label)
    # Parts of the sum can be added up later only if nothing else happens to them.
    is_linear = call.function is None and not {"c", "bias"} & call.terms.keys()
    saturates = call.out_dtype is not None and call.out_dtype.itemsize == 1
    if is_linear and not saturates and "k" not in whole and "k" in labels["a"]:
        yield Partial(), cut("k")


def _result_labels(call: Call) -> Labels:
    lines = [label for name, label in zip(FACTORS, "mn", strict=True) if len(operand_shape(call, name)) > 1]
    return [*range(len(lines) - len(result_shape(call)), 0), *lines]


def _labels(call: Call, name: str) -> Labels:
    """An axis of length one is broadcast, so it has none."""
    shape = operand_shape(call, name)
    labels: Labels = _result_labels(call)[::-1][: len(shape)][::-1]
    if name in FACTORS:
        labels = [*range(2 - len(shape), 0), *("mk" if name == "a" else "kn")] if len(shape) > 1 else ["k"]
    if name in call.marks and call.marks[name].transposed:
        labels[-2:] = labels[-2:][::-1]
    return [None if size == 1 else label for size, label in zip(call.terms[name].shape, labels, strict=False)]


_OPERATOR = torch.ops.gemmsmith.product.default
register_sharding(_OPERATOR)(_placements)
key_sharding_by_every_argument(_OPERATOR)
