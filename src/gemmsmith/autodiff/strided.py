"""The algebra of libraries that bring none: views of memory, and products for all the arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import window
from gemmsmith.arrays.registry import to_view
from gemmsmith.arrays.storage import OWN, Storage, borrowing_from
from gemmsmith.autodiff.algebra import Algebra, joint_shape, sum_type
from gemmsmith.autodiff.running import run, run_outputs
from gemmsmith.call import rounding, shapes
from gemmsmith.call.call import Call, Options, Shape, is_number
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula, Outputs
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import CPU, Device, View, dense_strides, permuted
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

_EXACT = Options("native")
# The terms in one sum of a tree: NumPy's number if they have no wider type, and else enough to need few ones.
_SHORT_CHAIN, _LONG_CHAIN = 16, 1 << 16


class Strided(Algebra):
    """Works on `Storage`, in the order of one stream."""

    def __init__(self, device: Device, stream: int, library: Library = OWN) -> None:
        self._device, self._stream = device, None if device == CPU else stream
        self._library = library

    def dtype(self, x: Storage) -> DType:
        return x.view.dtype

    def product(self, call: Call, out: Storage | None = None) -> Storage:
        with borrowing_from(self._library):
            result: Storage = run(call, out=out, stream=self._stream)
        return result

    def update(self, call: Call) -> Storage:
        self.product(call, total := call.terms["c"])
        return total  # type: ignore[no-any-return]

    def outputs(self, call: Call) -> Sequence[Storage]:
        with borrowing_from(self._library):
            return run_outputs(call, stream=self._stream)

    def rounder(self, x: Storage) -> Callable[[Outputs, Sequence[Any]], Sequence[Any]] | None:
        def rounded(outputs: Outputs, sources: Sequence[Storage]) -> Sequence[Storage]:
            with borrowing_from(self._library):
                return rounding.rounded(outputs, sources, self._stream)

        return rounded if rounding.serves(self._device) else None

    def arange(self, size: int, like: Any = None) -> Storage:
        """Each step adds to a copy of those before, so nothing comes from the host."""
        numbers, done = self.full((size,), dtypes.int64, 0), 1
        while done < size:
            count = min(done, size - done)
            call = self.zero((count,), dtypes.int64).with_terms(
                {"c": self.rows(numbers, 0, count), "bias": done}
            )
            self.product(call, self.rows(numbers, done, done + count))
            done += count
        return numbers

    def empty(self, shape: Shape, dtype: DType) -> Storage:
        with borrowing_from(self._library):
            return OWN.empty(shape, dtype, self._device, self._stream)[0]

    def concatenate(self, pieces: Sequence[Storage]) -> Storage:
        first, ends = pieces[0].view, [0, *itertools.accumulate(x.shape[0] for x in pieces)]
        whole = self.empty((ends[-1], *first.shape[1:]), first.dtype)
        for piece, (start, stop) in zip(pieces, itertools.pairwise(ends), strict=True):
            self.copy(piece, out=self.rows(whole, start, stop))
        return whole

    def rows(self, x: Storage, start: int, stop: int) -> Storage:
        address = x.view.address + start * x.view.strides[0] * x.view.dtype.itemsize
        return _changed(x, address=address, shape=(stop - start, *x.shape[1:]))

    def permute(self, x: Storage, axes: Sequence[int]) -> Storage:
        return Storage(permuted(x.view, axes), x.stream)

    def reshape(self, x: Storage, shape: Shape) -> Storage:
        try:
            steps = window(x.view).reshape(shape, copy=False).strides
        except ValueError:
            return _changed(self.copy(x), shape=shape, strides=dense_strides(shape))
        return _changed(x, shape=shape, strides=tuple(step // x.view.dtype.itemsize for step in steps))

    def broadcast(self, x: Storage, shape: Shape) -> Storage:
        view = shapes.broadcast(x.view, shape)
        assert view is not None
        return Storage(view, x.stream)

    def diagonal(self, x: Storage, first: int, second: int) -> Storage:
        others = [axis for axis in range(len(x.shape)) if axis not in (first, second)]
        *_, step = (view := permuted(x.view, [*others, first])).strides
        return _changed(x, shape=view.shape, strides=(*view.strides[:-1], step + x.view.strides[second]))

    def corner(self, x: Storage, rows: int, columns: int) -> Storage:
        return _changed(x, shape=(*x.shape[:-2], rows, columns))

    def conj(self, x: Storage) -> Storage:
        return _changed(x, conjugated=not x.view.conjugated) if x.view.dtype.is_complex else x

    def real(self, x: Storage) -> Storage:
        strides = tuple(2 * step for step in x.view.strides)
        return _changed(x, dtype=real_part(x.view.dtype), strides=strides, conjugated=False)

    def ones(self, shape: Shape, dtype: DType, like: Any = None) -> Storage:
        return self.full(shape, dtype, 1)

    def sum(self, x: Storage, axes: Sequence[int], dtype: DType) -> Storage:
        if not axes:
            return self.copy(x, dtype)
        wide = sum_type(x.view.dtype)
        # One axis at a time needs no copy whatever the strides are. The longest leaves the least behind.
        *earlier, last = sorted(axes, key=lambda axis: -x.shape[axis])
        for axis in earlier:
            x = self._sum_along(x, axis, wide)
        return self._sum_along(x, last, dtype)

    def _sum_along(self, x: Storage, axis: int, dtype: DType) -> Storage:
        """A tree of products with ones, in the widest type."""
        wide, size = sum_type(x.view.dtype), x.shape[axis]
        chain = _SHORT_CHAIN if x.view.dtype is wide and not wide.is_integer else _LONG_CHAIN
        ones = self.ones((min(size, chain),), wide)

        def sums(x: Storage, start: int, count: int, terms: int, dtype: DType, c: Storage | None) -> Storage:
            """`count` sums along the axis, each of `terms` elements that lie `count` apart, plus `c`."""
            step, shape = x.view.strides[axis], (*x.shape[:axis], count, *x.shape[axis + 1 :], terms)
            address = x.view.address + start * step * x.view.dtype.itemsize
            a = _changed(x, address=address, shape=shape, strides=(*x.view.strides, count * step))
            given = {"a": a, "b": _changed(ones, shape=(terms,)), **({} if c is None else {"c": c})}
            return self.product(Call("matmul", given, {}, _EXACT, None, dtype))

        rest = None
        while size > chain:
            size, left_over = divmod(size, chain)
            if left_over:
                rest = sums(x, size * chain, 1, left_over, wide, rest)
            x = sums(x, 0, size, chain, wide, None)
        return sums(x, 0, 1, size, dtype, rest)

    def evaluate(self, formula: Formula, inputs: Sequence[Any], working: DType, dtype: DType) -> Storage:
        shape = joint_shape(*(x.shape for x in inputs if not is_number(x)))
        function = trace(lambda zero, *arguments: as_function(formula)(*arguments), len(inputs))
        return self.product(
            self.zero(shape, working)._replace(out_dtype=dtype).with_epilogue(function, *inputs)
        )

    def is_column_major(self, x: Storage) -> bool:
        down, across = x.view.strides[-2:]
        return down == 1 and across > 1 and min(x.shape[-2:]) > 1

    def full(self, shape: Shape, dtype: DType, value: complex, out: Storage | None = None) -> Storage:
        return self.product(self.zero(shape, dtype).with_terms({"bias": value} if value else {}), out)

    def copy(self, x: Storage, dtype: DType | None = None, out: Storage | None = None) -> Storage:
        """Row-major, unless it goes to `out`."""
        dtype = (dtype or x.view.dtype) if out is None else out.view.dtype
        call = self.zero(x.shape, x.view.dtype)._replace(out_dtype=dtype)
        return self.product(call.with_terms({"c": x}), out)

    def add_into(self, total: Storage, x: Storage) -> None:
        call = self.zero(total.shape, total.view.dtype)
        self.product(call.with_terms({"c": total, "bias": x}), total)

    def zero(self, shape: Shape, dtype: DType, like: Any = None) -> Call:
        """Its factors need no memory."""
        a, b = (
            Storage(View(0, each, (0,) * len(each), dtype, self._device))
            for each in ((*shape[:-1], 0), (0, *shape[-1:]))
        )
        return Call("matmul", {"a": a, "b": b}, {}, _EXACT, None, dtype)


def algebra_for(library: Library, view: View, stream: int | None = None) -> Strided:
    """On `stream`, or else on the library's current one."""
    if stream is None:
        stream = 0 if view.device == CPU else library.current_stream(view.device)
    return Strided(view.device, stream, library)


def bare(array: Any, name: str, stream: int | None = None) -> Storage:
    """The same memory, as an array that nothing watches."""
    return Storage(to_view(array, name, stream))


def unwatched(call: Call, stream: int | None = None) -> Call:
    return call.with_terms({name: bare(x, name, stream) for name, x in call.arrays.items()})


def _changed(x: Storage, **fields: Any) -> Storage:
    return Storage(x.view._replace(**fields), x.stream)
