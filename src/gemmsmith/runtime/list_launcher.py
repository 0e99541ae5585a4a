"""Launches a kernel that takes a list of entries: an array for each tensor map, and one of all the rest."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from gemmsmith.core import forks
from gemmsmith.core.view import Device
from gemmsmith.ir.signature import TENSOR_MAP_BYTES
from gemmsmith.runtime import binding, driver, launcher, tensor_maps
from gemmsmith.runtime.protocols import Arguments, Encoded, Entry


def entry(function: launcher.Loaded, arguments: Arguments) -> Entry:
    context, signature = function.context, function.signature
    values = binding.bind(signature, arguments, Device("cuda", context.ordinal)).values
    maps = (tensor_maps.encode(context, signature, each, values) for each in signature.tensor_maps)
    return Entry(tuple(values[var] for var in signature.parameters), tuple(maps))


class Parameters:
    def __init__(
        self,
        function: launcher.Loaded,
        entries: Sequence[Entry],
        numbers: Sequence[Mapping[str, int]],
        late: Sequence[str],
    ) -> None:
        self._function, signature = function, function.signature
        rows, grid = binding.bind_list(signature, entries, numbers)
        fields, named = signature.entry_fields, binding.named_parameters(signature)
        self._late, self._width = [fields.index(named[name]) for name in late], len(fields)
        order = [signature.parameters.index(var) for var in fields]
        self._values = [row[position] for row in rows for position in order]
        # With no elements, the last code adds only the padding that ends a C struct.
        codes = [launcher.C_TYPES[var.dtype]._type_ for var in fields]
        self._layout = struct.Struct(f"{''.join(codes)}0{codes[0]}" * len(rows))
        self._table = ctypes.create_string_buffer(self._layout.size // len(rows) * signature.capacity)
        self._moving: list[tensor_maps.MovingMap] = []
        self._maps = [
            self._map_array([each.tensor_maps[number] for each in entries], fields.index(tensor_map.address))
            for number, tensor_map in enumerate(signature.tensor_maps)
        ]
        cells: list[ctypes.Array[Any]] = [*self._maps, self._table]
        self._pointers = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
        self._config = launcher.configuration(signature, grid)
        # The driver reads the parameters without the interpreter's lock.
        self._lock = forks.lock()

    def launch(self, stream: int, late_values: Sequence[Sequence[int | float]], /) -> None:
        cuda, values, name = driver.library(), self._values, self._function.signature.name
        context = self._function.context.serving(stream)
        handle = ctypes.c_void_p(self._function.handle_in(context))
        with self._lock, context:
            for place, column in zip(self._late, zip(*late_values, strict=True), strict=True):
                values[place :: self._width] = column
            self._layout.pack_into(self._table, 0, *values)
            for each in self._moving:
                if (address := int(values[each.place])) != each.address:
                    each.move(address, name)
            self._config.stream = stream
            if status := cuda.cuLaunchKernelEx(ctypes.byref(self._config), handle, self._pointers, None):
                raise driver.failure(status, f"launching {name}")

    def _map_array(self, encoded: Sequence[Encoded], address_field: int) -> ctypes.Array[Any]:
        size = self._function.signature.capacity * TENSOR_MAP_BYTES
        array = tensor_maps.Descriptor(b"".join(each.content for each in encoded).ljust(size, b"\0")).words
        for number, each in enumerate(encoded):
            if each.follows_address:
                place = number * self._width + address_field
                descriptor = ctypes.addressof(array) + number * TENSOR_MAP_BYTES
                self._moving.append(tensor_maps.MovingMap(descriptor, place, int(self._values[place])))
        return array
