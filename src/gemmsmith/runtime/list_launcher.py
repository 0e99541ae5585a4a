"""Launches a kernel that takes a list of entries: an array for each tensor map, and one of all the rest."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gemmsmith.core.view import Device
from gemmsmith.ir.signature import TENSOR_MAP_BYTES
from gemmsmith.runtime import binding, driver, launcher, tensor_maps
from gemmsmith.runtime.gpu import Arguments, ListLaunch


@dataclass(slots=True)
class _MovingMap:
    """A tensor map over a late tensor, and the place of that tensor's address among all entries' values."""

    place: int
    address: int | None
    descriptor: ctypes.c_void_p


def prepare(function: launcher.Loaded, entries: Sequence[Arguments], late: Sequence[str]) -> ListLaunch:
    bound = binding.bind_list(function.signature, entries, Device("cuda", function.context.ordinal))
    return _Parameters(function, bound, late).launch


class _Parameters:
    def __init__(
        self, function: launcher.Loaded, bound: Sequence[binding.Binding], late: Sequence[str]
    ) -> None:
        self._function, signature = function, function.signature
        fields = signature.entry_fields
        named = binding.named_parameters(signature)
        self._late, self._width = [fields.index(named[name]) for name in late], len(fields)
        self._values = [each.values[var] for each in bound for var in fields]
        # With no elements, the last code adds only the padding that ends a C struct.
        codes = [launcher.C_TYPES[var.dtype]._type_ for var in fields]
        self._layout = struct.Struct(f"{''.join(codes)}0{codes[0]}" * len(bound))
        self._table = ctypes.create_string_buffer(self._layout.size // len(bound) * signature.capacity)
        self._maps, self._moving = [], []
        for tensor_map in signature.tensor_maps:
            encoded = [tensor_maps.encode(function.context, signature, tensor_map, x.values) for x in bound]
            content = b"".join(each.content for each in encoded)
            array = tensor_maps.Descriptor(content.ljust(signature.capacity * TENSOR_MAP_BYTES, b"\0")).words
            self._maps.append(array)
            for number, each in enumerate(encoded):
                place = number * self._width + fields.index(tensor_map.address)
                descriptor = ctypes.c_void_p(ctypes.addressof(array) + number * TENSOR_MAP_BYTES)
                if each.follows_address:
                    self._moving.append(_MovingMap(place, int(self._values[place]), descriptor))
        cells: list[ctypes.Array[Any]] = [*self._maps, self._table]
        self._pointers = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
        self._config = launcher.configuration(signature, bound[0].grid)
        # The driver reads the parameters without the interpreter's lock.
        self._lock = threading.Lock()

    def launch(self, stream: int, late_values: Sequence[Sequence[int | float]], /) -> None:
        cuda, values, name = driver.library(), self._values, self._function.signature.name
        with self._lock, self._function.context:
            for place, column in zip(self._late, zip(*late_values, strict=True), strict=True):
                values[place :: self._width] = column
            self._layout.pack_into(self._table, 0, *values)
            for each in self._moving:
                if (address := int(values[each.place])) != each.address:
                    # After an interrupt in between, the map must not pass for its old self.
                    each.address = None
                    if status := cuda.cuTensorMapReplaceAddress(each.descriptor, ctypes.c_void_p(address)):
                        raise driver.failure(status, f"pointing a tensor map of {name} at a new address")
                    each.address = address
            self._config.stream = stream
            handle = ctypes.c_void_p(self._function.handle)
            if status := cuda.cuLaunchKernelEx(ctypes.byref(self._config), handle, self._pointers, None):
                raise driver.failure(status, f"launching {name}")
