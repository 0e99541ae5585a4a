"""A compiled kernel's calling interface: its inputs and outputs, and its default GPU and array library."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import NUMPY
from gemmsmith.arrays.registry import library_for, to_view
from gemmsmith.arrays.storage import OWN
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, UnavailableError
from gemmsmith.core.view import CPU, Device, View, dense_strides
from gemmsmith.ir import arith, tile
from gemmsmith.ir.evaluate import evaluate
from gemmsmith.ir.expr import Var
from gemmsmith.ir.signature import Signature
from gemmsmith.language import PrimFunc
from gemmsmith.runtime import binding, driver
from gemmsmith.runtime.gpu import gpu_for, simulation
from gemmsmith.runtime.protocols import Arguments, Gpu

# Which of a kernel's parameters a call passes, and which it allocates and returns.

Parameter = tile.Buffer | Var
OutIndex = int | Sequence[int] | None


class Interface:
    def __init__(self, function: PrimFunc, out_idx: OutIndex) -> None:
        self.name, self.parameters = function.program.name, function.program.parameters
        declared = len(self.parameters) - function.workspaces
        chosen = self._positions(out_idx, declared)
        if chosen and (function.allocated or function.returned is not None):
            raise ArgumentError(f"{self.name} returns its own results, so it takes no out_idx")
        allocated = sorted({*chosen, *function.allocated, *range(declared, len(self.parameters))})
        self.inputs = [item for place, item in enumerate(self.parameters) if place not in allocated]
        self.outputs = [
            item for place in allocated if isinstance(item := self.parameters[place], tile.Buffer)
        ]
        self.names = [item.name for item in self.inputs]
        returned = (chosen[0] if len(chosen) == 1 else tuple(chosen)) if chosen else function.returned
        self.returns_one = isinstance(returned, int)
        places = (returned,) if isinstance(returned, int) else returned or ()
        self.returned = [self.parameters[place].name for place in places]
        self._check_sizes()

    def ordered(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = self.names[len(arguments) :]
        if len(arguments) > len(self.names) or set(named) != set(rest):
            given = [f"{len(arguments)} by position", *named]
            raise ArgumentTypeError(
                f"{self.name} takes ({', '.join(self.names)}), but got {', '.join(given)}"
            )
        return (*arguments, *(named[name] for name in rest))

    def with_outputs(self, inputs: Arguments, device: Device) -> tuple[Arguments, binding.Values]:
        """Checks the inputs. Adds a view of each output, whose address is left zero, and gives every size."""
        sizes = self._bind(self.inputs, inputs, device)
        arguments = dict(inputs)
        for tensor in self.outputs:
            shape = tuple(int(evaluate(size, sizes)) for size in tensor.shape)
            if min(shape, default=0) < 0:
                raise ArgumentError(f"{self.name}: {tensor.name} would have the shape {shape}")
            arguments[tensor.name] = View(
                0, shape, dense_strides(shape), binding.array_type(tensor.dtype), device
            )
        return arguments, self._bind(self.parameters, arguments, device)

    def _bind(self, parameters: Sequence[Parameter], arguments: Arguments, device: Device) -> binding.Values:
        tensors = tuple(
            item.as_parameter(written=False) for item in parameters if isinstance(item, tile.Buffer)
        )
        scalars = tuple(item for item in parameters if isinstance(item, Var))
        one = arith.const(1)
        signature = Signature(self.name, "", scalars, tensors, (), (), (one, one, one), 1, (1, 1, 1), 0)
        return binding.bind(signature, arguments, device).values

    def _positions(self, out_idx: OutIndex, count: int) -> list[int]:
        given = list(out_idx) if isinstance(out_idx, Sequence) else [] if out_idx is None else [out_idx]
        for place in given:
            if not isinstance(place, Integral) or not -count <= place < count:
                raise ArgumentError(f"out_idx has {place!r}, but {self.name} has {count} parameters")
            if isinstance(self.parameters[place % count], Var):
                raise ArgumentError(
                    f"out_idx names {self.parameters[place % count].name}, which is not a tensor"
                )
        return [place % count for place in given]

    def _check_sizes(self) -> None:
        known = {var for item in self.inputs for var in variables_of(item)}
        for tensor in self.outputs:
            for var in (var for size in tensor.shape for var in arith.variables(size) if var not in known):
                raise ArgumentError(
                    f"{self.name} cannot allocate {tensor.name}, since no input gives its size {var.name}"
                )


def view_of(array: Any, name: str, stream: int | None = None) -> View:
    """The memory of an argument. Autograd does not follow a kernel, so it may be a model's parameter."""
    wants_gradient = getattr(array, "requires_grad", None) is True and hasattr(array, "detach")
    return to_view(array.detach() if wants_gradient else array, name, stream)


def variables_of(parameter: Parameter) -> list[Var]:
    if isinstance(parameter, Var):
        return [parameter]
    return [var for size in (*parameter.shape, *parameter.strides) for var in arith.variables(size)]


# Where a kernel runs, and whose arrays it makes, when no argument says.


def present_gpu() -> Gpu:
    """The simulated GPU, or else the current GPU."""
    try:
        gpu = simulation() or gpu_for(Device("cuda", driver.current_ordinal()))
    except UnavailableError as error:
        raise UnavailableError(
            f'{error}. Without a GPU, compile with a target such as "sm_90a", or use `with gs.simulate(...)`'
        ) from None
    assert gpu is not None
    return gpu


def torch_library() -> Library | None:
    """PyTorch's adapter, if the user has imported PyTorch."""
    return library_for(sys.modules["torch"].Tensor) if "torch" in sys.modules else None


def default_library(device: Device) -> Library:
    return NUMPY if device == CPU else torch_library() or OWN
