"""Checks a kernel against a reference and times it, always on private copies of what it writes."""

from __future__ import annotations

import functools
import inspect
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.api.tile import samples
from gemmsmith.api.tile.devices import present_gpu, torch_library
from gemmsmith.api.tile.interface import Interface
from gemmsmith.api.tile.samples import TensorSupplyType
from gemmsmith.arrays import registry
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import NUMPY
from gemmsmith.arrays.storage import OWN, Storage, to_host
from gemmsmith.core.errors import ArgumentError, Error, UnavailableError
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.ir.expr import Var
from gemmsmith.runtime import driver, memory, streams

if TYPE_CHECKING:
    from gemmsmith.api.tile.kernel import Kernel

Results = dict[str, NDArray[Any]]
_MOST_CALLS = 1000


class MismatchError(Error, AssertionError):
    """A kernel's result is not its reference's."""


class Trial:
    """One kernel with one set of arguments."""

    def __init__(self, interface: Interface, in_place: Kernel, inputs: Sequence[Any]) -> None:
        self._interface, self._kernel = interface, in_place
        self._given = dict(zip(interface.names, interface.ordered(inputs, {}), strict=True))
        self._inputs = {
            item.name: value if isinstance(item, Var) else registry.to_view(value, item.name)
            for item, value in zip(interface.inputs, self._given.values(), strict=True)
        }
        # Equal for trials on the very same arguments.
        self.identity = tuple(map(id, inputs))
        self.device = in_place.gpu_for(self._inputs).device
        self._everything = interface.with_outputs(self._inputs, self.device)[0]
        function = in_place.load([self._argument(name, copied=False) for name in in_place.interface.names])
        self._written = [tensor.name for tensor in function.signature.tensors if tensor.written]

    def results(self) -> Results:
        """What the kernel returns, or if it returns nothing, what it writes."""
        arguments = self._arguments()
        self._kernel(*arguments.values())
        return {name: to_host(arguments[name].view) for name in self._interface.returned or self._written}

    def expected(self, reference: Callable[..., Any]) -> list[NDArray[Any]]:
        """What `reference` returns, or if it returns nothing, the arrays that it changes in place."""
        *preferred, last = self._libraries()
        for library in preferred:
            try:
                return self._expected(reference, library)
            except (AttributeError, TypeError):
                # It was written for the arrays of the other library.
                continue
        return self._expected(reference, last)

    def milliseconds(self, function: Callable[..., Any] | None, warmup: float, rep: float) -> float:
        if self.device == CPU:
            raise UnavailableError(
                "the simulator has no notion of time: use do_bench on a GPU, or compare `sim.instructions`"
            )
        library = OWN if function is None else self._libraries()[0]
        arguments = self._arguments() if function is None else self._for_reference(function, library)
        call = functools.partial(function or self._kernel, *arguments.values())
        return _time(call, self.device, library.current_stream(self.device), warmup, rep)

    def _argument(self, name: str, copied: bool) -> Any:
        value = self._everything[name]
        if not isinstance(value, View):
            return value
        if not copied:
            return Storage(value._replace(read_only=False))
        return samples.private(value, self.device) if name in self._inputs else samples.poisoned(value)

    def _arguments(self) -> dict[str, Any]:
        if self.device != CPU:
            # The user's arrays may still be being filled on another stream.
            streams.synchronize(self.device)
        names = self._kernel.interface.names
        return {
            name: self._argument(name, name in self._written or name not in self._inputs) for name in names
        }

    def _libraries(self) -> list[Library]:
        """Whose arrays a reference may want: those of the user's own inputs, or else PyTorch's or NumPy's."""
        arrays = [value for name, value in self._given.items() if isinstance(self._inputs[name], View)]
        if arrays and type(arrays[0]) is not Storage:
            return [registry.maker_of(arrays[0])]
        torch = torch_library()
        return [NUMPY] if torch is None else [NUMPY, torch] if self.device == CPU else [torch, NUMPY]

    def _for_reference(self, reference: Callable[..., Any], library: Library) -> dict[str, Any]:
        names = self._interface.names
        read = [name for name in names if name not in self._written]
        if not _accepts(reference, len(names)) and _accepts(reference, len(read)):
            names = read
        return {
            name: samples.in_library(to_host(value), library, self.device)
            if isinstance(value, View)
            else value
            for name, value in self._inputs.items()
            if name in names
        }

    def _expected(self, reference: Callable[..., Any], library: Library) -> list[NDArray[Any]]:
        arguments = self._for_reference(reference, library)
        results = reference(*arguments.values())
        if results is None:
            results = [arguments[name] for name in self._written if name in arguments]
        listed = results if isinstance(results, tuple | list) else [results]
        return [to_host(registry.to_view(result, "the reference's result")) for result in listed]


class Profiler:
    def __init__(
        self, interface: Interface, in_place: Kernel, supply: TensorSupplyType, values: Mapping[str, Any]
    ) -> None:
        self._interface, self._kernel, self._supply, self._values = interface, in_place, supply, values

    def made_up_inputs(self) -> list[Any]:
        """Seeded random inputs, on the simulated or current device."""
        return samples.made_up(self._interface, self._supply, self._values, present_gpu().device)

    def trial(self, input_tensors: Sequence[Any] | None = None) -> Trial:
        inputs = self.made_up_inputs() if input_tensors is None else input_tensors
        return Trial(self._interface, self._kernel, inputs)

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
    ) -> None:
        """Raises `AssertionError` unless every element of every result is close to the reference's."""
        trial = self.trial(input_tensors)
        compare(trial.results(), trial.expected(reference_program), atol, rtol)

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        input_tensors: Sequence[Any] | None = None,
    ) -> float:
        """The median milliseconds of the kernel, or of `func` on the same inputs, with a cold L2 cache.

        It warms up for about `warmup` milliseconds, and measures for about `rep`.
        """
        return self.trial(input_tensors).milliseconds(func, warmup, rep)


def compare(results: Results, expected: Sequence[NDArray[Any]], atol: float, rtol: float) -> None:
    if not results or len(results) != len(expected):
        raise ArgumentError(f"the kernel has {len(results)} results, but the reference gave {len(expected)}")
    for (name, result), wanted in zip(results.items(), expected, strict=True):
        if result.shape != wanted.shape:
            raise MismatchError(f"{name} has the shape {result.shape}, but the reference's is {wanted.shape}")
        with np.errstate(invalid="ignore"):
            close = np.isclose(
                result.astype(np.float64), wanted.astype(np.float64), rtol, atol, equal_nan=True
            )
        if not close.all():
            first = tuple(map(int, np.argwhere(~close)[0]))
            raise MismatchError(
                f"{np.count_nonzero(~close)} of {close.size} elements of {name} differ from the reference "
                f"(atol={atol}, rtol={rtol}): the first, at {first}, is {result[first]}, not {wanted[first]}"
            )


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _time(call: Callable[[], object], device: Device, stream: int, warmup: float, rep: float) -> float:
    # Filling this evicts the inputs, and keeps the device busy while the host makes the next call.
    size = 4 * driver.context(device.ordinal).attribute("L2_CACHE_SIZE")
    flush = memory.Allocation(device, size, stream)

    def measure(count: int) -> tuple[list[float], float]:
        """Each call's milliseconds, and those of a whole round."""
        begin = streams.Event(device)
        pairs = [(streams.Event(device), streams.Event(device)) for _ in range(count)]
        begin.record(stream)
        for start, end in pairs:
            memory.fill(device, flush.address, 0, size, stream)
            start.record(stream)
            call()
            end.record(stream)
        lap = 1000 * pairs[-1][1].seconds_since(begin) / count
        return [1000 * end.seconds_since(start) for start, end in pairs], max(lap, 1e-3)

    call()
    lap = measure(3)[1]
    measure(min(max(math.ceil(warmup / lap), 1), _MOST_CALLS))
    return statistics.median(measure(min(max(math.ceil(rep / lap), 3), _MOST_CALLS))[0])
