"""How DTensor may cut a product along one axis of a device mesh. Importing this module registers it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from gemmsmith.arrays.libraries.torch_internals import key_sharding_by_every_argument, require
from gemmsmith.autodiff import recipes
from gemmsmith.autodiff.algebra import result_shape
from gemmsmith.autodiff.axes import Label, axes_of
from gemmsmith.call.call import SCALES, Call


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
    labels, result = axes_of(call)

    def cut(label: Label) -> list[Any]:
        return [Shard(axes.index(label)) if label in axes else Replicate() for axes in labels.values()]

    for axis, (label, size) in enumerate(zip(result, result_shape(call), strict=True)):
        if label is not None and size > 1:
            yield Shard(axis), cut(label)
    # Parts of the sum can be added up later only if nothing else happens to them.
    is_linear = call.function is None and not {"c", "bias"} & call.terms.keys()
    saturates = call.out_dtype is not None and call.out_dtype.itemsize == 1
    if is_linear and not saturates and "k" in labels["a"]:
        yield Partial(), cut("k")


_OPERATOR = torch.ops.gemmsmith.product.default
register_sharding(_OPERATOR)(_placements)
key_sharding_by_every_argument(_OPERATOR)
