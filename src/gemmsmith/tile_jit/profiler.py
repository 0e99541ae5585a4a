"""The profiler of a user's kernel, and the sample arrays that it runs on."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import inspect
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gemmsmith.api.array import public
from gemmsmith.arrays import registry
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import NUMPY, address_of, host_array
from gemmsmith.arrays.storage import ALIGNMENT, OWN, Storage, to_host
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, Error, UnavailableError
from gemmsmith.core.view import CPU, Device, View, dense_strides
from gemmsmith.ir import arith, tile
from gemmsmith.ir.evaluate import can_evaluate, evaluate
from gemmsmith.ir.expr import Var
from gemmsmith.runtime import driver, memory, streams
from gemmsmith.runtime.binding import array_type
from gemmsmith.runtime.protocols import Gpu
from gemmsmith.tile_jit.interface import Interface, present_gpu, torch_library, view_of

# Arrays for trial runs: made-up inputs, private copies of the user's, and poisoned outputs.


class TensorSupplyType(enum.Enum):
    """The values of made-up inputs. `Auto` is `Uniform`, in [-1, 1), for floats and `Integer` otherwise."""

    Auto = enum.auto()
    Integer = enum.auto()
    Uniform = enum.auto()
    Normal = enum.auto()
    Randn = Normal
    Zero = enum.auto()
    One = enum.auto()


def made_up(
    interface: Interface, supply: TensorSupplyType, values: Mapping[str, Any], device: Device
) -> list[Any]:
    """An argument for each input. `values` holds the scalars and the dynamic sizes."""
    tensors = [item for item in interface.inputs if isinstance(item, tile.Buffer)]
    needed = [item for item in interface.inputs if isinstance(item, Var)]
    needed += [var for tensor in tensors for size in tensor.shape for var in arith.variables(size)]
    missing = sorted({var.name for var in needed} - set(values))
    if missing:
        raise ArgumentError(
            f"inputs for {interface.name} cannot be made up without {', '.join(missing)}: pass arrays, or "
            f"call get_profiler({missing[0]}=...)"
        )
    sizes, random = {var: values[var.name] for var in needed}, np.random.default_rng(0)
    return [
        sizes[item] if isinstance(item, Var) else made_up_tensor(item, sizes, supply, random, device)
        for item in interface.inputs
    ]


def made_up_tensor(
    tensor: tile.Buffer,
    sizes: Mapping[Var, Any],
    supply: TensorSupplyType,
    random: np.random.Generator,
    device: Device,
) -> Storage:
    shape = tuple(int(evaluate(size, sizes)) for size in tensor.shape)
    column_major = len(shape) > 1 and arith.constant(tensor.strides[0]) == 1
    dense = dense_strides(shape[::-1])[::-1] if column_major else dense_strides(shape)
    strides = tuple(
        int(evaluate(step, sizes)) if can_evaluate(step, sizes) else default
        for step, default in zip(tensor.strides, dense, strict=True)
    )
    view = _like(View(0, shape, strides, array_type(tensor.dtype), CPU), CPU)
    host_array(view)[...] = _draw(shape, view.dtype, supply, random).astype(numpy_dtype(view.dtype))
    return private(view, device)


def _draw(
    shape: Sequence[int], dtype: DType, supply: TensorSupplyType, random: np.random.Generator
) -> NDArray[Any]:
    if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
        return np.full(shape, supply is TensorSupplyType.One, np.float32)
    if supply is TensorSupplyType.Integer or not dtype.is_float:
        low, high = (0, 2) if dtype is dtypes.bool_ else (0, 3) if dtype.kind == "uint" else (-2, 3)
        return np.asarray(random.integers(low, high, shape, np.int8))
    if supply is TensorSupplyType.Normal:
        return np.asarray(random.standard_normal(shape, np.float32))
    return np.asarray(2 * random.random(shape, np.float32) - 1)


def _like(view: View, device: Device) -> View:
    """New memory with the strides and the alignment of `view`."""
    low, high = view.span
    owner, start = OWN.empty((high - low + ALIGNMENT,), dtypes.uint8, device, None)
    address = start + (view.address + low) % ALIGNMENT - low
    return view._replace(address=address, device=device, read_only=False, owner=owner)


def _copy(destination: int, source: int, size: int, devices: Sequence[Device]) -> None:
    gpu = next((device for device in devices if device != CPU), None)
    if gpu is None:
        ctypes.memmove(destination, source, size)
        return
    # The user's work may be on any stream.
    streams.synchronize(gpu)
    memory.copy(gpu, destination, source, size)
    streams.synchronize(gpu)


def private(view: View, device: Device) -> Storage:
    """A copy that takes the same path through a kernel as `view` does."""
    copy, (low, high) = _like(view, device), view.span
    _copy(copy.address + low, view.address + low, high - low, (view.device, device))
    return Storage(copy)


def poison_byte(dtype: DType) -> int:
    """NaN in every floating type, and an unlikely integer."""
    return 0xFF if dtype.is_float else 0x5B


def poisoned(view: View) -> Storage:
    copy = _like(view, CPU)
    ctypes.memset(copy.address, poison_byte(view.dtype), view.span[1])
    return private(copy, view.device)


def in_library(values: NDArray[Any], library: Library, device: Device) -> Any:
    """A row-major array of `library` with these values. NumPy's is on the host."""
    dense, device = np.asarray(values, order="C"), CPU if library is NUMPY else device
    array, address = library.empty(dense.shape, NUMPY.view(dense).dtype, device, None)
    _copy(address, address_of(dense), dense.nbytes, (device,))
    return public(library.export(array))


# Checks a kernel against a reference and times it, always on private copies of what it writes.

Results = dict[str, NDArray[Any]]
_MOST_CALLS = 1000


class MismatchError(Error, AssertionError):
    """A kernel's result is not its reference's."""


class Launchable(Protocol):
    """The part of `kernel.Kernel` that a trial needs."""

    @property
    def interface(self) -> Interface: ...

    def __call__(self, *arguments: Any) -> Any: ...

    def gpu_for(self, inputs: Mapping[str, Any], /) -> Gpu: ...

    def written(self, arguments: Sequence[Any], /) -> set[str]: ...


class KernelTrial:
    """One kernel with one set of arguments."""

    def __init__(self, interface: Interface, in_place: Launchable, inputs: Sequence[Any]) -> None:
        self._interface, self._kernel = interface, in_place
        self._given = dict(zip(interface.names, interface.ordered(inputs, {}), strict=True))
        self._inputs = {
            item.name: value if isinstance(item, Var) else view_of(value, item.name)
            for item, value in zip(interface.inputs, self._given.values(), strict=True)
        }
        # Equal for trials on the very same arguments.
        self.identity = tuple(map(id, inputs))
        self.device = in_place.gpu_for(self._inputs).device
        self._everything = interface.with_outputs(self._inputs, self.device)[0]
        names = in_place.interface.names
        written = in_place.written([self._argument(name, copied=False) for name in names])
        self._written = [name for name in names if name in written]

    def results(self) -> Results:
        """What the kernel returns, or if it returns nothing, what it writes."""
        arguments = self._arguments()
        self._kernel(*arguments.values())
        return {name: to_host(arguments[name].view) for name in self._interface.returned or self._written}

    def expected(self, reference: Callable[..., Any]) -> list[NDArray[Any]]:
        """What `reference` returns, or if it returns nothing, the arrays that it changes in place."""
        *preferred, last = self._libraries(reference)
        for library in preferred:
            # If it fails, it was written for the arrays of the other library.
            with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
                expected = self._expected(reference, library)
                if len(expected) == len(self._interface.returned or self._written):
                    return expected
        return self._expected(reference, last)

    def in_library_of(self, reference: Callable[..., Any], results: Iterable[NDArray[Any]]) -> list[Any]:
        """Results as arrays of the kind that `reference` gets."""
        return [in_library(result, self._libraries(reference)[0], self.device) for result in results]

    def milliseconds(self, function: Callable[..., Any] | None, warmup: float, rep: float) -> float:
        return statistics.median(self.timings(function, Effort(warmup, rep)))

    def timings(self, function: Callable[..., Any] | None, effort: Effort) -> list[float]:
        require_clock(self.device)
        library = OWN if function is None else self._libraries(function)[0]
        arguments = self._arguments() if function is None else self._for_reference(function, library)
        call = functools.partial(function or self._kernel, *arguments.values())
        return time_calls(call, self.device, library.current_stream(self.device), effort)

    def _argument(self, name: str, copied: bool) -> Any:
        value = self._everything[name]
        if not isinstance(value, View):
            return value
        if not copied:
            return Storage(value._replace(read_only=False))
        return private(value, self.device) if name in self._inputs else poisoned(value)

    def _arguments(self) -> dict[str, Any]:
        if self.device != CPU:
            # The user's arrays may still be being filled on another stream.
            streams.synchronize(self.device)
        names = self._kernel.interface.names
        return {
            name: self._argument(name, name in self._written or name not in self._inputs) for name in names
        }

    def _libraries(self, reference: Callable[..., Any]) -> list[Library]:
        """Whose arrays a reference may want: those of the user's own inputs, or else PyTorch's or NumPy's."""
        arrays = [value for name, value in self._given.items() if isinstance(self._inputs[name], View)]
        if arrays and type(arrays[0]) is not Storage:
            return [registry.maker_of(arrays[0])]
        if (torch := torch_library()) is None:
            return [NUMPY]
        # `x.transpose(0, 1)` means something to both, so PyTorch goes first unless the code names only NumPy.
        return [NUMPY, torch] if _modules_named(reference) == {"numpy"} else [torch, NUMPY]

    def _for_reference(self, reference: Callable[..., Any], library: Library) -> dict[str, Any]:
        names = self._interface.names
        read = [name for name in names if name not in self._written]
        if not _accepts(reference, len(names)) and _accepts(reference, len(read)):
            names = read
        return {
            name: in_library(to_host(value), library, self.device) if isinstance(value, View) else value
            for name, value in self._inputs.items()
            if name in names
        }

    def _expected(self, reference: Callable[..., Any], library: Library) -> list[NDArray[Any]]:
        arguments = self._for_reference(reference, library)
        results = reference(*arguments.values())
        if results is None:
            results = [arguments[name] for name in self._written if name in arguments]
        listed = results if isinstance(results, tuple | list) else [results]
        return [to_host(view_of(result, "the reference's result")) for result in listed]


class Profiler:
    def __init__(
        self, func: Launchable, in_place: Launchable, supply: TensorSupplyType, values: Mapping[str, Any]
    ) -> None:
        self.func = func
        self._interface, self._kernel, self._supply, self._values = func.interface, in_place, supply, values

    def made_up_inputs(self) -> list[Any]:
        """Seeded random inputs, on the simulated or current device."""
        return made_up(self._interface, self._supply, self._values, present_gpu().device)

    def trial(self, input_tensors: Sequence[Any] | None = None) -> KernelTrial:
        inputs = self.made_up_inputs() if input_tensors is None else input_tensors
        return KernelTrial(self._interface, self._kernel, inputs)

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0,
    ) -> None:
        """Raises `AssertionError` unless every element of every result, but for that share, is close."""
        trial = self.trial(input_tensors)
        compare(trial.results(), trial.expected(reference_program), atol, rtol, max_mismatched_ratio)

    def run_once(self) -> None:
        self.trial().results()

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        input_tensors: Sequence[Any] | None = None,
        *,
        n_warmup: int = 0,
        n_repeat: int = 0,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "median",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
    ) -> Any:
        """The median milliseconds of the kernel, or of `func` on the same inputs, with a cold L2 cache.

        It warms up for about `warmup` milliseconds, and measures for about `rep`, unless `n_warmup` and
        `n_repeat` count the calls. Every `backend` is timed by events. The constraints give dynamic sizes.
        """
        values = {**self._values, **(dynamic_symbolic_constraints or {})}
        trial = Profiler(self.func, self._kernel, self._supply, values).trial(input_tensors)
        return summary(trial.timings(func, Effort(warmup, rep, n_warmup, n_repeat)), quantiles, return_mode)


def compare(
    results: Results,
    expected: Sequence[NDArray[Any]],
    atol: float,
    rtol: float,
    share: float = 0,
    equal_nan: bool = True,
) -> None:
    if not results or len(results) != len(expected):
        raise ArgumentError(f"the kernel has {len(results)} results, but the reference gave {len(expected)}")
    for (name, result), wanted in zip(results.items(), expected, strict=True):
        if result.shape != wanted.shape:
            raise MismatchError(f"{name} has the shape {result.shape}, but the reference's is {wanted.shape}")
        close = _is_close(result, wanted, atol, rtol, equal_nan)
        if np.count_nonzero(~close) > share * close.size:
            first = tuple(map(int, np.argwhere(~close)[0]))
            raise MismatchError(
                f"{np.count_nonzero(~close)} of {close.size} elements of {name} differ from the reference "
                f"(atol={atol}, rtol={rtol}): the first, at {first}, is {result[first]}, not {wanted[first]}"
            )


def _is_close(
    result: NDArray[Any], wanted: NDArray[Any], atol: float, rtol: float, equal_nan: bool
) -> NDArray[np.bool_]:
    kinds = {result.dtype.kind, wanted.dtype.kind}
    wide = np.complex128 if "c" in kinds else np.float64
    with np.errstate(invalid="ignore"):
        close = np.asarray(np.isclose(result.astype(wide), wanted.astype(wide), rtol, atol, equal_nan))
    if kinds <= {"i", "u"}:
        # float64 cannot tell neighbouring 64-bit integers apart.
        doubtful = close & (result != wanted)
        a, b = (side[doubtful].astype(object) for side in (result, wanted))
        close[doubtful] = abs(a - b) <= atol + rtol * abs(b)
    return close


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _modules_named(function: Callable[..., Any]) -> set[str]:
    """Which of NumPy and PyTorch the function's own code reads."""
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return set()
    scope = inspect.getclosurevars(function)
    values = (*scope.globals.values(), *scope.nonlocals.values())
    packages = {value.__name__.partition(".")[0] for value in values if inspect.ismodule(value)}
    return packages & {"numpy", "torch"}


# Timing.


class Effort(NamedTuple):
    """Milliseconds to warm up and to measure. A count of calls that is not 0 stands in for either."""

    warmup: float
    rep: float
    warmup_calls: int = 0
    calls: int = 0


def require_clock(device: Device) -> None:
    if device == CPU:
        raise UnavailableError(
            "the simulator has no notion of time: use do_bench on a GPU, or compare `sim.instructions`"
        )


def summary(timings: Sequence[float], quantiles: Sequence[float] | None, mode: str) -> Any:
    if quantiles is not None:
        found = np.quantile(timings, quantiles).tolist()
        return found if len(found) > 1 else found[0]
    if mode not in ("min", "max", "mean", "median"):
        raise ArgumentError(f'return_mode is {mode!r}: use "min", "max", "mean" or "median"')
    return float(getattr(np, mode)(timings))


def time_calls(call: Callable[[], object], device: Device, stream: int, effort: Effort) -> list[float]:
    """The milliseconds of each of many calls, with a cold L2 cache."""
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
    measure(effort.warmup_calls or min(max(math.ceil(effort.warmup / lap), 1), _MOST_CALLS))
    return measure(effort.calls or min(max(math.ceil(effort.rep / lap), 3), _MOST_CALLS))[0]
