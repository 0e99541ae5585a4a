"""Calls that quantise or dequantise a batch of matrices, on the device that holds them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.arrays import registry
from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.marked import Marked, Marks
from gemmsmith.arrays.numpy import LISTS, NUMPY
from gemmsmith.backends import passes_for
from gemmsmith.call.prepared import borrow
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.memo import Memo
from gemmsmith.core.normalise import alignment_of
from gemmsmith.core.problem import Operand
from gemmsmith.core.quantization import Quantization
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import bind, program
from gemmsmith.runtime.gpu import gpu_for, setting
from gemmsmith.runtime.native.program import Program

_BUFFERS = ("source", "out")


class Conversion(NamedTuple):
    """From stored matrices into buffers, or with a `dtype` from buffers into stored matrices of that type."""

    matrix: Quantization
    dtype: DType | None = None

    def result(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], DType]:
        """Its shape and type, for an array of this shape."""
        if self.dtype is None:
            return (*shape[:-2], self.matrix.nbytes), dtypes.uint8
        return (*shape[:-1], self.matrix.rows, self.matrix.columns), self.dtype


class _Prepared:
    """A conversion of any array that looks the same."""

    def __init__(self, conversion: Conversion, source: View, library: Library) -> None:
        self._library, self._device, gpu = library, source.device, gpu_for(source.device)
        self._shape, self._dtype = conversion.result(source.stored.shape)
        self._allocate = library.allocator(self._shape, self._dtype, self._device)
        plan, batch, matrix = Builder(gpu), source.shape[:-2], conversion.matrix
        passes = passes_for("quantized", gpu)
        steps, alignment = dense_strides(self._shape), alignment_of(source.address)
        *outer, down, across = source.strides
        given = Operand(source.dtype, tuple(outer), down, across, alignment, name="source")
        if 0 in source.shape:
            pass
        elif conversion.dtype is None:
            passes.quantize(
                plan, batch, given, Operand(self._dtype, steps[:-1], 0, 0, encoding=matrix, name="out")
            )
        else:
            target = Operand(self._dtype, steps[:-2], steps[-2], 1, name="out")
            stored = replace(given, encoding=matrix)
            passes.expand(plan, batch, stored, target, range(matrix.rows), range(matrix.columns))
        self._plan, self._gpu = plan.finish(), gpu
        self._run, self.scratch_bytes = bind(self._plan, gpu, _BUFFERS), self._plan.scratch_bytes

    def program(self) -> Program | None:
        """For the native launcher."""
        return program(self._plan, self._gpu, _BUFFERS, {})

    def run(self, source: int, stream: int | None = None, out: int | None = None) -> Any:
        library, device, result = self._library, self._device, None
        if out is None:
            result, out = self._allocate()
        _owner, scratch = (
            borrow(library, self.scratch_bytes, device, stream) if self.scratch_bytes else (0, 0)
        )
        if stream is None:
            stream = 0 if device == CPU else library.current_stream(device)
        self._run(stream, (source, out, scratch))
        return result


_known: Memo[object, _Prepared] = Memo(1024)


def _probe(conversion: Conversion, array: Any, library: Library | None = None) -> tuple[object, int]:
    own = registry.library_of(array)
    key, address = own.probe(array)
    return (conversion, key, library or own, setting()), address


def remembered(conversion: Conversion, array: Any) -> Callable[[], Any] | None:
    """What converts the array, if one like it has been converted before."""
    try:
        key, address = _probe(conversion, array)
        prepared = _known.get(key)
    except Exception:
        # The careful way says what is wrong.
        return None
    return None if prepared is None else lambda: prepared.run(address)


def convert(conversion: Conversion, array: Any, out: int | None = None, stream: int | None = None) -> Any:
    """A new row-major array of the same library, unless there is the address of an `out`."""
    prepared, library, view = prepare(conversion, array, stream)
    result = prepared.run(view.address, stream, out)
    hold_until_read([view], library, stream)
    return library.export(result) if out is None else None


def prepare(conversion: Conversion, array: Any, stream: int | None = None) -> tuple[_Prepared, Library, View]:
    """With the result's library, and the array's memory."""
    if conversion.dtype is None:
        library, adopted, view = registry.adopt(array, "the array", stream)
        if view.negated:
            raise ArgumentError("the array cannot be used: its negation is lazy, so call resolve_neg first")
    else:
        marked = Marked(array, Marks(quantization=conversion.matrix))
        library, marked, view = registry.adopt(marked, "the quantised array", stream, is_factor=True)
        adopted = marked.array
    library = NUMPY if library is LISTS else library.placed([view])
    key, _ = _probe(conversion, adopted, library)
    return _known.get(key) or _known.keep(key, _Prepared(conversion, view, library)), library, view
