"""The rules' operations on tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries.torch import TORCH_DTYPES
from gemmsmith.arrays.libraries.torch_internals import is_transforming
from gemmsmith.autodiff import recipes
from gemmsmith.autodiff.algebra import Algebra, joint_shape, operator_table, sum_type
from gemmsmith.call import rounding
from gemmsmith.call.call import Call, Shape, is_number
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.formula import Formula, Outputs
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import CPU, Device

_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_OPERATORS = operator_table(
    torch,
    torch,
    imag=lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
    sigmoid=torch.sigmoid,
    normal_cdf=torch.special.ndtr,
    floordiv=lambda x, y: torch.div(x, y, rounding_mode="floor"),
)


class Tensors(Algebra):
    """It is given its products, since those may be autograd functions, operators or plain plans."""

    def __init__(
        self,
        product: Callable[[Call], Any],
        outputs: Callable[[Call], Sequence[Any]],
        update: Callable[[Call], Any],
    ) -> None:
        self._product, self._outputs, self._update = product, outputs, update

    def dtype(self, x: Any) -> DType:
        if x.dtype not in _DTYPES:
            raise ArgumentTypeError(f"{x.dtype} is not a supported element type")
        return _DTYPES[x.dtype]

    def product(self, call: Call) -> Any:
        return self._product(call)

    def outputs(self, call: Call) -> Sequence[Any]:
        return self._outputs(call)

    def rounder(self, x: Any) -> Callable[[Outputs, Sequence[Any]], Sequence[Any]] | None:
        """Its operator has no rule for `vmap` or for sharded tensors."""
        if is_transforming() or hasattr(x, "placements") or x.device.type not in ("cpu", "cuda"):
            return None
        return _rounded if rounding.serves(Device("cuda", x.device.index) if x.is_cuda else CPU) else None

    def update(self, call: Call) -> Any:
        return self._update(call)

    def arange(self, size: int, like: Any) -> Any:
        return torch.arange(size, device=like.device)

    def concatenate(self, pieces: Sequence[Any]) -> Any:
        return torch.cat(list(pieces))

    def permute(self, x: Any, axes: Sequence[int]) -> Any:
        return x.permute(tuple(axes))

    def swap(self, x: Any) -> Any:
        return x if x.ndim < 2 else x.mT

    def reshape(self, x: Any, shape: Shape) -> Any:
        return x.reshape(shape)

    def broadcast(self, x: Any, shape: Shape) -> Any:
        return x.expand(shape)

    def conj(self, x: Any) -> Any:
        return x.conj()

    def real(self, x: Any) -> Any:
        return x.real

    def ones(self, shape: Shape, dtype: DType, like: Any) -> Any:
        return like.new_ones(shape, dtype=TORCH_DTYPES[dtype])

    def sum(self, x: Any, axes: Sequence[int], dtype: DType) -> Any:
        wanted = TORCH_DTYPES[dtype]
        if axes:
            wide = TORCH_DTYPES[sum_type(self.dtype(x))]
            if x.is_cuda and not dtype.is_integer:
                # Sums are trees there, and a wider type would take a copy.
                wide = max(x.dtype, wanted, torch.float32, key=lambda kind: kind.itemsize)
            if wide is torch.uint64:
                # PyTorch cannot add them, and signed ones wrap alike.
                x, wide = x.view(torch.int64), torch.int64
            x = (x.to(wide) if x.dtype.itemsize == 1 else x).sum(tuple(axes), keepdim=True, dtype=wide)
        return x.to(wanted)

    def evaluate(self, formula: Formula, inputs: Sequence[Any], working: DType, dtype: DType) -> Any:
        tensors, kind = [x for x in inputs if not is_number(x)], TORCH_DTYPES[working]

        def typed(x: Any, kind: torch.dtype = kind) -> Any:
            return torch.full((), x, dtype=kind, device=tensors[0].device) if is_number(x) else x.to(kind)

        def real(x: Any) -> Any:
            return typed(x.real, TORCH_DTYPES[real_part(working)])

        result = formula.compute(
            inputs,
            lambda name, *xs: _OPERATORS[name](*xs),
            typed,
            lambda x: typed(x, torch.int64),
            real if working.is_complex else None,
        )
        return result.to(TORCH_DTYPES[dtype]).expand(joint_shape(*(x.shape for x in tensors)))

    def strides(self, x: Any) -> Sequence[int] | None:
        steps: Sequence[int] = x.stride()
        # Comparing symbolic ones would tie a graph to their order.
        return steps if all(type(step) is int for step in steps) else None

    def is_column_major(self, x: Any) -> bool:
        return bool(x.stride(-2) == 1 and x.stride(-1) > 1)


def _rounded(outputs: Outputs, sources: Sequence[Any]) -> Sequence[Any]:
    made: Sequence[Any] = torch.ops.gemmsmith.rounded.default(list(sources), _recipe(outputs))
    return made


@functools.lru_cache(maxsize=256)
def _recipe(outputs: Outputs) -> str:
    return json.dumps(recipes.formula_fields(outputs))


def loop(function: Callable[[list[Any]], Any], stacks: list[Any]) -> Any:
    return torch.stack([function(list(slices)) for slices in zip(*stacks, strict=True)])
