"""`call.rounding` as an operator, which only the layers' own passes call."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries.torch import TORCH_DTYPES
from gemmsmith.arrays.libraries.torch_internals import is_transforming
from gemmsmith.autodiff import recipes
from gemmsmith.call import rounding
from gemmsmith.core.formula import Outputs
from gemmsmith.core.view import CPU, Device


def rounder(x: Any) -> Callable[[Outputs, Sequence[Any]], Sequence[Any]] | None:
    """It has no rule for `vmap` or for sharded tensors."""
    if is_transforming() or hasattr(x, "placements") or x.device.type not in ("cpu", "cuda"):
        return None
    return _rounded if rounding.serves(Device("cuda", x.device.index) if x.is_cuda else CPU) else None


def _rounded(outputs: Outputs, sources: Sequence[Any]) -> Sequence[Any]:
    made: Sequence[Any] = torch.ops.gemmsmith.rounded.default(list(sources), _recipe(outputs))
    return made


@functools.lru_cache(maxsize=256)
def _recipe(outputs: Outputs) -> str:
    return json.dumps(recipes.formula_fields(outputs))


@functools.lru_cache(maxsize=256)
def _parsed(recipe: str) -> Any:
    return recipes.formula_from(json.loads(recipe))


def _run(sources: list[Any], recipe: str) -> list[Any]:
    return rounding.rounded(_parsed(recipe), [x.detach().contiguous() for x in sources])


def _describe(sources: list[Any], recipe: str) -> list[Any]:
    found = rounding.results(_parsed(recipe), tuple(sources[0].shape))
    return [sources[0].new_empty(shape, dtype=TORCH_DTYPES[dtype]) for shape, dtype in found]


_LIBRARY = torch.library.Library("gemmsmith", "FRAGMENT")
_LIBRARY.define("rounded(Tensor[] sources, str recipe) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
_LIBRARY.impl("rounded", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::rounded", _describe, lib=_LIBRARY)
