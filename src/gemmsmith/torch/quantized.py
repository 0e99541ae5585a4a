"""`Linear`, a layer with quantised weights, and the module that holds such weights."""

from __future__ import annotations

import copy
import functools
from typing import Any, Self

import torch
from torch import nn

from gemmsmith.api.quantized import Quantized, quantize
from gemmsmith.arrays.marked import Marks
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, Error
from gemmsmith.torch import policy
from gemmsmith.torch.deferred import Dequantized
from gemmsmith.torch.policy import Options
from gemmsmith.torch.products import product


class Weights(nn.Module):  # type: ignore[misc]
    """A `gs.Quantized` that moves with a model. Its `state_dict` and pickles have the versioned layout."""

    buffer: Any

    def __init__(self, shape: tuple[int, ...], dtype: Any, buffer: Any, marks: Marks | None = None) -> None:
        """Without `marks`, the buffer only stands for weights that are yet to be loaded."""
        super().__init__()
        self.shape, self.dtype, self.marks = tuple(shape), dtype, marks
        self.register_buffer("buffer", buffer, persistent=False)

    @classmethod
    def of(cls, matrix: Quantized, dtype: Any) -> Self:
        return cls(matrix.shape, dtype, matrix.array, matrix.marks)

    def matrix(self) -> Quantized:
        if self.marks is None:
            raise ArgumentError("this layer has no weights yet: load a state_dict into it")
        return Quantized(self._buffers["buffer"], self.marks)

    def fill(self, matrix: Quantized) -> None:
        """Keeps the device, unless that is "meta"."""
        if matrix.shape != self.shape:
            raise ArgumentError(
                f"the quantised weight has shape {matrix.shape}, not the layer's {self.shape}"
            )
        device = "cpu" if self.buffer.is_meta else self.buffer.device
        self.buffer, self.marks = torch.as_tensor(matrix.array).to(device), matrix.marks

    def extra_repr(self) -> str:
        return "" if self.marks is None else str(self.marks.quantization)

    def _apply(self, function: Any, recurse: bool = True) -> Any:
        buffer = self.buffer
        self.dtype = function(torch.empty(0, dtype=self.dtype, device=buffer.device)).dtype
        if function(buffer[..., :0]).dtype == buffer.dtype:
            return super()._apply(function, recurse)
        # `Module.type` would convert even the bytes.
        self.buffer = buffer.to(function(buffer[..., :0]).device)
        return self

    def _stored(self) -> dict[str, Any]:
        found = {} if self.marks is None else self.matrix().state_dict()
        return {name: torch.from_numpy(x) for name, x in found.items()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: x for name, x in self._stored().items()})

    def _load_from_state_dict(
        self, state: Any, prefix: str, _: Any, __: bool, missing: list[str], ___: Any, errors: list[str]
    ) -> None:
        own = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
        if not own:
            missing.append(prefix + "codes")
            return
        try:
            self.fill(Quantized.from_state_dict(own))
        except Error as error:
            errors.append(f"{prefix.rstrip('.')}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        # An empty tensor takes the device through `map_location`.
        buffers = {"buffer": self.buffer.new_empty(0)}
        return {**super().__getstate__(), "_buffers": buffers, "marks": None, "stored": self._stored()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("stored")
        super().__setstate__(state)
        if stored:
            self.fill(Quantized.from_state_dict(stored))

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        """On the device, without repacking."""
        other = copies[id(self)] = object.__new__(type(self))
        other.__dict__.update(copy.deepcopy(vars(self), copies))
        return other


class Linear(nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with quantised weights. Gradients reach its input and its bias.

    `from_float` makes one. One that is constructed like an `nn.Linear` waits for `load_state_dict`, which
    takes any format.
    """

    options: Options = policy.DEFAULTS

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)
        self.quantized = Weights(
            (out_features, in_features), zeros.dtype, zeros.new_empty(0, dtype=torch.uint8)
        )

    @classmethod
    def from_float(cls, layer: Any, format: str, *, group: Any = None, zero_point: bool = False) -> Self:
        """A new layer on `layer`'s device. The other arguments are those of `gs.quantize`."""
        if not isinstance(layer, nn.Linear):
            raise ArgumentTypeError(f"from_float takes a torch.nn.Linear, not {type(layer).__name__}")
        made: Self = cls(layer.in_features, layer.out_features, False).train(layer.training)
        weight = layer.weight.detach().contiguous()
        made.quantized = Weights.of(
            quantize(weight, format, group=group, zero_point=zero_point), weight.dtype
        )
        if layer.bias is not None:
            made.bias = nn.Parameter(layer.bias.detach().clone(), layer.bias.requires_grad)
        return made

    @classmethod
    def convert(cls, layer: Any, weights: Weights) -> None:
        """Changes a float layer in place, so that its hooks and all references to it still work."""
        del layer.weight
        layer.__class__ = cls
        (layer.out_features, layer.in_features), layer.quantized = weights.shape, weights

    @property
    def weight(self) -> Any:
        """For code that asks its shape, type or device. Reading its values dequantises it."""
        weights = self.quantized
        if torch.compiler.is_compiling():
            return _dequantized(weights)
        compute = functools.partial(_dequantized, weights)
        return Dequantized(compute, weights.shape, weights.dtype, weights.buffer.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise ArgumentError("a quantised weight cannot be replaced: replace the layer, as by from_float")
        super().__setattr__(name, value)

    def forward(self, input: Any) -> Any:
        matrix = self._modules["quantized"].matrix().T
        return product(input, matrix, self.options, bias=self.bias)

    def reset_parameters(self) -> None:
        raise ArgumentError("a quantised layer cannot be initialised: quantise an initialised one")


def _dequantized(weights: Weights) -> Any:
    return weights.matrix().dequantize(weights.dtype)
