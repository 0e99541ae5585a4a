"""`gs.quantize` and `gs.Quantized`."""

from __future__ import annotations

import copy
import functools
import importlib
import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import numpy as np

from gemmsmith.api.array import array as own_array
from gemmsmith.api.array import parse_device, public, uploaded
from gemmsmith.api.products import matmul
from gemmsmith.arrays.foreign import FOREIGN
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.marked import Marked, Marks
from gemmsmith.arrays.numpy import LISTS, NUMPY
from gemmsmith.arrays.registry import adopt, detached, library_of, maker_of, to_view
from gemmsmith.arrays.storage import OWN, to_host
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.autodiff.direct import converted
from gemmsmith.autodiff.entry import traced_as
from gemmsmith.call.conversion import Conversion
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.quantization import FLOATING, Quantization, chosen_encoding
from gemmsmith.core.view import CPU
from gemmsmith.quantization import checkpoints, packing, state
from gemmsmith.quantization.codes import Encoded, Named, encoded
from gemmsmith.quantization.packing import Array

_Kind = TypeVar("_Kind", bound="Quantized")


class Quantized(Marked):
    """Matrices as codes and scales, for either side of `gs.matmul` and `gs.ragged_matmul`.

    `gs.quantize` and the `from_` methods make one. Its `array` is the one buffer of bytes that holds it, of
    the library and on the device of what it was made from.
    """

    __slots__ = ()

    @property
    def _matrix(self) -> Quantization:
        assert self.marks.quantization is not None
        return self.marks.quantization

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self._matrix.rows, self._matrix.columns
        return (*self.array.shape[:-1], *((columns, rows) if self.marks.transposed else (rows, columns)))

    @property
    def ndim(self) -> int:
        return len(self.array.shape) + 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that was quantised, as NumPy names it."""
        return numpy_dtype(self._matrix.dtype)

    @property
    def device(self) -> str:
        return str(to_view(self.array, "the quantised array").device)

    @property
    def format(self) -> str:
        return self._matrix.format

    @property
    def group(self) -> int | tuple[int, int] | None:
        """The elements that share a scale: a number, a block's sides, or None for a whole row."""
        matrix = self._matrix
        return (matrix.group_rows, matrix.group) if matrix.group_rows > 1 else matrix.group or None

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.array.shape))

    @property
    def mT(self) -> Self:
        """With the last two axes exchanged, as `T` has them too."""
        return self.T

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __repr__(self) -> str:
        return f"<gemmsmith.Quantized: {self._matrix.dtype} of shape {self.shape}, as {self._matrix}>"

    def dequantize(self, dtype: Any = None) -> Any:
        """A new array of its values: computed in float32, and rounded to `dtype` or to its own type."""
        return _dequantize(self.array, self.marks, dtype)

    def to(self, device: Any) -> Self:
        """On "cpu", "cuda" or "cuda:N". A device of PyTorch's or JAX's gives the buffer to that library."""
        if type(device).__module__ == "torch" or library_of(self.array).name == "PyTorch":
            import torch

            place = str(parse_device(device))
            buffer = self.array if isinstance(self.array, torch.Tensor) else torch.from_dlpack(self.array)
            return type(self)(buffer.to(place), self.marks)
        if type(device).__module__.startswith("jax"):
            buffers = sys.modules["jax"].device_put(_on_host(self.array, "the quantised array"), device)
            return _made(type(self), buffers, self.marks)
        wanted, library = parse_device(device), maker_of(self)
        if str(wanted) == self.device:
            return self
        if library.name not in ("JAX", "Warp"):
            library = NUMPY if wanted == CPU else OWN
        return type(self)(uploaded(_on_host(self.array, "the quantised array"), library, wanted), self.marks)

    def state_dict(self) -> dict[str, Array]:
        """NumPy arrays of NumPy's own types, in a versioned layout that depends on no device."""
        matrix = self._matrix._replace(is_transposed=self.marks.transposed)
        buffers = _on_host(self.array, "the quantised array")
        Named("the quantised array", buffers).of_shape(
            (*buffers.shape[:-1], matrix.nbytes), f"it is {matrix}"
        ).of_type("uint8")
        return state.stored(matrix, packing.unpacked(matrix, buffers))

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> Self:
        """The inverse of `state_dict`. The arrays may be any library's."""
        found = state.restored(_all_on_host(state_dict, "state_dict"))
        return cls._imported(found, state_dict["codes"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.state_dict(), library_of(self.array).name == "PyTorch")

    def __copy__(self) -> Self:
        return type(self)(self.array, self.marks)

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self.array, copies), self.marks)

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        scales: Any,
        format: str,
        *,
        zeros: Any = None,
        global_scale: Any = None,
        group: int | None = None,
    ) -> Self:
        """From one code for each element, whose value is `(code - zero) * scale`. It also reads block float8.

        Args:
            codes: (..., N, K). Integers for "int4" and "int8", which are signed unless there are `zeros`;
                float8 for the float8 formats; the four bits of each code for the others.
            scales: (..., N, groups), (..., N), (..., N / 128, K / 128) for blocks, or one number.
            format: As for `gs.quantize`.
            zeros: Integers in the shape of `scales`, or one.
            global_scale: What multiplies the scales of "nvfp4": one float32 for each matrix.
            group: Without it the shapes decide, and 16, 32, 64 or 128 wins where one fits. A warning is
                logged if groups of one other size would fill the rows exactly.
        """
        optional = _optional("zeros", zeros), _optional("global_scale", global_scale)
        found = encoded(format, _named("codes", codes), _named("scales", scales), *optional, group=group)
        return cls._imported(found, codes)

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        bits: int = 4,
        version: int = 1,
        group: int | None = None,
    ) -> Self:
        """`version` is 2 for a `checkpoint_format` of "gptq_v2". The tensors do not tell which it is."""
        tensors = _named("qweight", qweight), _named("qzeros", qzeros), _named("scales", scales)
        return cls._imported(
            checkpoints.gptq(*tensors, _optional("g_idx", g_idx), bits, version, group), qweight
        )

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> Self:
        """From AWQ's "gemm" layout."""
        tensors = _named("qweight", qweight), _named("qzeros", qzeros), _named("scales", scales)
        return cls._imported(checkpoints.awq(*tensors, group), qweight)

    @classmethod
    def from_mxfp4(cls, blocks: Any, scales: Any) -> Self:
        """`blocks` is uint8 (..., N, K / 32, 16), and `scales` has an exponent for each block."""
        return cls._imported(checkpoints.mxfp4(_named("blocks", blocks), _named("scales", scales)), blocks)

    @classmethod
    def from_nvfp4(cls, weight: Any, weight_scale: Any, weight_scale_2: Any) -> Self:
        """From NVIDIA Model Optimizer's tensors, of which `weight_scale_2` multiplies."""
        scales = _named("weight_scale", weight_scale), _named("weight_scale_2", weight_scale_2)
        return cls._imported(checkpoints.nvfp4(_named("weight", weight), *scales), weight)

    @classmethod
    def from_gguf(cls, data: Any, kind: Any) -> Self:
        """`data` is uint8 (..., N, bytes of a row), and `kind` "Q4_0" or "Q8_0", or gguf's name for one."""
        return cls._imported(checkpoints.gguf(_named("data", data), str(getattr(kind, "name", kind))), data)

    @classmethod
    def from_compressed_tensors(cls, tensors: Mapping[str, Any], *, group: int | None = None) -> Self:
        """From one layer's tensors, by their names within it: "weight_packed", "weight_scale" and so on."""
        found = checkpoints.compressed_tensors(_all_on_host(tensors, "tensors", "weight"), group)
        return cls._imported(found, tensors["weight_scale"])

    @classmethod
    def from_bitsandbytes(cls, tensors: Mapping[str, Any]) -> Self:
        """From an NF4 layer's tensors, by their names within it: "weight", "weight.absmax" and so on."""
        found = checkpoints.bitsandbytes(_all_on_host(tensors, "tensors", "weight"))
        return cls._imported(found, tensors["weight"])

    @classmethod
    def _imported(cls, found: Encoded, like: Any) -> Self:
        library: Library = NUMPY
        device = CPU
        if not isinstance(like, np.ndarray | numbers.Number):
            library, _, view = adopt(detached(like), "the weight")
            library, device = NUMPY if library is LISTS else library.placed([view]), view.device
        matrix, parts = found
        marks = Marks(transposed=matrix.is_transposed, quantization=matrix._replace(is_transposed=False))
        return _made(cls, uploaded(packing.packed(matrix, parts), library, device), marks)


def _traced_quantize(w: Any, format: str, *, group: Any = None, zero_point: bool = False) -> Quantized:
    from gemmsmith.autodiff.torch.compiling import compiled_conversion, outline

    matrix = chosen_encoding(*outline(w), format, group, zero_point)
    return Quantized(
        compiled_conversion(Conversion(matrix, None), w), Marks(None, False, False, False, matrix)
    )


@traced_as(_traced_quantize)
def quantize(w: Any, format: str, *, group: Any = None, zero_point: bool = False) -> Quantized:
    """Rounds `w` to the nearest codes, under a scale for each group along its last axis.

    A group that holds NaN or Inf becomes NaN. No gradient flows into `w`.

    Args:
        w: Floating (..., N, K), of any library and on any device.
        format: "int8", "float8_e4m3fn", "float8_e5m2", "int4", "nf4", "mxfp4", "mxfp8" or "nvfp4".
        group: For the first three a whole row by default, or 32, 64, 128 or (128, 128). For "int4" 128 by
            default, or 32 or 64. The others have one size each. A last group may be short.
        zero_point: For "int4": fits each group's least and greatest elements, not only its largest size.
    """
    try:
        marks = _marks_for(w.shape, w.dtype, format, group, zero_point)
    except (AttributeError, TypeError):
        # A list, an option that has no hash, or an error that comes again here.
        if not (hasattr(w, "shape") and hasattr(w, "dtype")) or library_of(w) in (LISTS, FOREIGN):
            w = own_array(w) if to_view(w, "w").device != CPU else _on_host(w, "w")
        marks = _marks_for.__wrapped__(w.shape, w.dtype, format, group, zero_point)
    assert marks.quantization is not None
    return _made(Quantized, public(converted(Conversion(marks.quantization), w)), marks)


@functools.lru_cache(maxsize=1024, typed=True)
def _marks_for(shape: Any, dtype: Any, format: str, group: Any, zero_point: bool) -> Marks:
    return Marks(quantization=chosen_encoding(tuple(shape), as_dtype(dtype), format, group, zero_point))


def _expansion(marks: Marks, dtype: DType | None) -> Conversion:
    matrix = marks.quantization
    assert matrix is not None
    if dtype is not None and dtype.name not in [each.name for each in FLOATING]:
        raise ArgumentTypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype}")
    return Conversion(matrix, matrix.dtype if dtype is None else dtype)


def _traced_dequantize(buffers: Any, marks: Marks, dtype: Any) -> Any:
    from gemmsmith.autodiff.torch.compiling import compiled_conversion, traced_type

    result = compiled_conversion(_expansion(marks, None if dtype is None else traced_type(dtype)), buffers)
    return result.mT if marks.transposed else result


@traced_as(_traced_dequantize)
def _dequantize(buffers: Any, marks: Marks, dtype: Any) -> Any:
    result = public(converted(_expansion(marks, None if dtype is None else as_dtype(dtype)), buffers))
    if not marks.transposed:
        return result
    if hasattr(result, "mT"):
        return result.mT
    rank = len(result.shape)
    return result.transpose((*range(rank - 2), rank - 1, rank - 2))


def _made(kind: type[_Kind], buffers: Any, marks: Marks) -> _Kind:
    if "jax" in sys.modules:
        _tell_jax()
    return kind(buffers, marks)


@functools.cache
def _tell_jax() -> None:
    """As a tree of one array, it can be an argument of a jitted function."""
    importlib.import_module("jax.tree_util").register_pytree_node(
        Quantized, lambda x: ((x.array,), x.marks), lambda marks, arrays: Quantized(arrays[0], marks)
    )


def _unpickled(stored: Mapping[str, Array], is_tensor: bool) -> Quantized:
    """Pickles name it."""
    restored = Quantized.from_state_dict(stored)
    return restored.to(importlib.import_module("torch").device("cpu")) if is_tensor else restored


def _on_host(array: Any, name: str) -> Array:
    if type(array) in (int, float):
        return np.asarray(array, np.float32 if type(array) is float else None)
    if type(array) is np.ndarray and array.dtype.isnative:
        # It may have a type that products do not take.
        return array
    return to_host(to_view(detached(array), name))


def _named(name: str, array: Any) -> Named:
    return Named(name, _on_host(array, name))


def _optional(name: str, array: Any) -> Named | None:
    return None if array is None else _named(name, array)


def _all_on_host(arrays: Mapping[str, Any], name: str, prefix: str = "") -> dict[str, Array]:
    if not isinstance(arrays, Mapping):
        raise ArgumentTypeError(f"{name} must be a dictionary of arrays, not {type(arrays).__name__}")
    return {
        key: _on_host(x, key) for key, x in arrays.items() if str(key).startswith(prefix) and x is not None
    }
