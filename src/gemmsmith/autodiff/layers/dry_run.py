"""Goes through a layer's forward pass on arrays that have no memory, and lists the calls that it makes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.storage import Storage, host_memory
from gemmsmith.autodiff.algebra import result_shape
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.layers.compounds import described
from gemmsmith.autodiff.strided import Strided
from gemmsmith.call import rounding
from gemmsmith.call.adopt import Adopted, adopt
from gemmsmith.call.call import Call, Shape
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Outputs
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.core.view import CPU, Device, View, dense_strides

# Arrays lie so far apart that none seems to overlap another.
_SPACING = 1 << 44


class DryRun(Strided):
    """`call` is a settled one, with views in place of its arrays."""

    def __init__(self, call: Call, device: Device) -> None:
        super().__init__(device, 0)
        self._arrays = 0
        # In their order: the adopted calls, and each pass that rounds to float8 with its sources.
        self.calls: list[Adopted | tuple[Outputs, Sequence[Storage]]] = []
        call = call.with_terms({name: self._placed(view) for name, view in call.views.items()})
        result = rule_for(call).forward(self, call, ())[0]
        if "labels" in call.terms:
            # A loss is then copied to an array of the user's library.
            self.copy(result, out=self.empty(result.shape, result.view.dtype))

    def empty(self, shape: Shape, dtype: DType) -> Storage:
        return self._placed(View(0, tuple(shape), dense_strides(tuple(shape)), dtype, self._device))

    def product(self, call: Call, out: Storage | None = None) -> Storage:
        self.calls.append(adopt(call.with_terms({} if out is None else {"out": out}).with_marked_terms()))
        return out or self.empty(result_shape(call), self.types(call).result)

    def outputs(self, call: Call) -> Sequence[Storage]:
        self.calls.append(adopt(call.with_marked_terms()))
        return [self.empty(x.shape, x.dtype) for x in described(self, call)]

    def rounder(self, x: Storage) -> Callable[[Outputs, Sequence[Any]], Sequence[Any]] | None:
        def rounded(outputs: Outputs, sources: Sequence[Storage]) -> Sequence[Storage]:
            self.calls.append((outputs, sources))
            return [self.empty(*each) for each in rounding.results(outputs, sources[0].shape)]

        return rounded if rounding.serves(self._device) else None

    def _placed(self, view: View) -> Storage:
        if self._device == CPU and math.prod(view.shape) == 1:
            # A call reads a number on the host at once.
            owner, address = host_memory(view.dtype.itemsize)
            view = view._replace(address=address, owner=owner, read_only=False)
            host_array(view)[...] = 2
            return Storage(view)
        self._arrays += 1
        return Storage(
            view._replace(address=self._arrays * _SPACING + view.address % MAX_ALIGNMENT, owner=None)
        )
