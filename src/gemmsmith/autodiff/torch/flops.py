"""The FLOPs of our operators, for `torch.utils.flop_counter`."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import torch

from gemmsmith.arrays.libraries.torch_internals import update_flop_counters
from gemmsmith.autodiff import recipes
from gemmsmith.autodiff.algebra import operand_shape, result_shape
from gemmsmith.call import routing
from gemmsmith.call.call import Call
from gemmsmith.call.outputs import second_of


def register_flops() -> None:
    """If the program has imported the counter, which may already be counting. That import is slow."""
    if (counter := sys.modules.get("torch.utils.flop_counter")) is not None:
        update_flop_counters(_formulas(counter))


@functools.cache
def _formulas(counter: Any) -> dict[Any, Any]:
    operators = [torch.ops.gemmsmith.product, torch.ops.gemmsmith.outputs, torch.ops.gemmsmith.update]
    counter.register_flop_formula(operators, get_raw=True)(_operator_flops)
    return dict.fromkeys(operators, _operator_flops)


def _operator_flops(*arguments: Any, **_: Any) -> int:
    call = recipes.decode(*arguments[-3:])
    return (
        0 if call.kind in routing.KINDS else sum(_flops(x) for x in (call, second_of(call)) if x is not None)
    )


def _flops(call: Call) -> int:
    a, b = operand_shape(call, "a"), operand_shape(call, "b")
    return 2 * math.prod((*a, b[-1]) if call.ragged else (*result_shape(call), a[-1]))
