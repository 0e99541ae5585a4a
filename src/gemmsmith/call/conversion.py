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
from gemmsmith.call.call import Call, Options
from gemmsmith.call.describe import Description, Frame
from gemmsmith.call.prepared import Runner
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.memo import Memo
from gemmsmith.core.normalise import alignment_of
from gemmsmith.core.problem import Operand
from gemmsmith.core.quantization import Quantization
from gemmsmith.core.view import View, dense_strides
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import bind
from gemmsmith.runtime.gpu import gpu_for, setting


class Conversion(NamedTuple):
    """From stored matrices into buffers, or with a `dtype` from buffers into stored matrices of that type."""

    matrix: Quantization
    dtype: DType | None = None

    def result(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], DType]:
        """Its shape and type, for an array of this shape."""
        if self.dtype is None:
            return (*shape[:-2], self.matrix.nbytes), dtypes.uint8
        return (*shape[:-1], self.matrix.rows, self.matrix.columns), self.dtype


def _runner(conversion: Conversion, source: View, library: Library, has_out: bool) -> Runner:
    """Plans a conversion. A run takes the addresses of the source and of any `out`, which lie apart."""
    gpu, (shape, dtype) = gpu_for(source.device), conversion.result(source.stored.shape)
    plan, batch, matrix, steps = Builder(gpu), source.shape[:-2], conversion.matrix, dense_strides(shape)
    passes = passes_for("quantized", gpu)
    *outer, down, across = source.strides
    given = Operand(source.dtype, tuple(outer), down, across, alignment_of(source.address), name="source")
    if 0 in source.shape:
        pass
    elif conversion.dtype is None:
        passes.quantize(plan, batch, given, Operand(dtype, steps[:-1], 0, 0, encoding=matrix, name="out"))
    else:
        stored, target = replace(given, encoding=matrix), Operand(dtype, steps[:-2], steps[-2], 1, name="out")
        passes.expand(plan, batch, stored, target, range(matrix.rows), range(matrix.columns))
    result = View(0, shape, steps, dtype, source.device)
    terms = {"source": source, "out": result} if has_out else {"source": source}
    call = Call("dequantize" if conversion.dtype else "quantize", terms, {}, Options()).without_owners()
    frame, made = Frame(call, Description(result, None, ()), gpu), plan.finish()
    return Runner(frame, result, made, bind(made, gpu, frame.names), library, gpu, unread=terms)


_known: Memo[object, Runner] = Memo(1024)


def _probe(
    conversion: Conversion, array: Any, library: Library | None = None, has_out: bool = False
) -> tuple[object, int]:
    own = registry.library_of(array)
    key, address = own.probe(array)
    return (conversion, key, library or own, has_out, setting()), address


def remembered(conversion: Conversion, array: Any) -> Callable[[], Any] | None:
    """What converts the array, if one like it has been converted before."""
    try:
        key, address = _probe(conversion, array)
        prepared = _known.get(key)
    except Exception:
        # The careful way says what is wrong.
        return None
    return None if prepared is None else lambda: prepared.repeat([address])


def convert(conversion: Conversion, array: Any, out: int | None = None, stream: int | None = None) -> Any:
    """A new row-major array of the same library, unless there is the address of an `out`."""
    prepared, view = prepare(conversion, array, stream, has_out=out is not None)
    result = prepared.run([view.address] if out is None else [view.address, out], stream)
    hold_until_read([view], prepared.library, stream)
    return prepared.library.export(result) if out is None else None


def prepare(
    conversion: Conversion, array: Any, stream: int | None = None, *, has_out: bool
) -> tuple[Runner, View]:
    """The runner of a conversion, and the array's memory."""
    if conversion.dtype is None:
        library, adopted, view = registry.adopt(array, "the array", stream)
        if view.negated:
            raise ArgumentError("the array cannot be used: its negation is lazy, so call resolve_neg first")
    else:
        marked = Marked(array, Marks(quantization=conversion.matrix))
        library, marked, view = registry.adopt(marked, "the quantised array", stream, is_factor=True)
        adopted = marked.array
    library = NUMPY if library is LISTS else library.placed([view])
    key, _ = _probe(conversion, adopted, library, has_out)
    return _known.get(key) or _known.keep(key, _runner(conversion, view, library, has_out)), view
