"""Runs a job inside an XLA program, as one custom call on XLA's buffers and stream.

The call's attribute describes the job in full, so a program that another process exported or cached runs
here. On a GPU the job is planned while it is lowered, and its scratch becomes one more result.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import hashlib
import json
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from gemmsmith.arrays import dlpack
from gemmsmith.arrays.storage import Own, Storage, borrowing_from
from gemmsmith.arrays.types import as_dtype
from gemmsmith.autodiff.jax import handler
from gemmsmith.core import dtypes, forks
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.integers import round_up
from gemmsmith.core.memo import Memo
from gemmsmith.core.view import CPU, Device, View, dense_strides, permuted
from gemmsmith.planner.steps import SCRATCH_ALIGNMENT
from gemmsmith.runtime.gpu import Setting, target_named, using
from gemmsmith.runtime.native import launcher
from gemmsmith.runtime.native.program import OTHER_CONTEXT
from gemmsmith.runtime.simulated import SimulatedGpu

# Exported programs store this name, and descriptions of this format.
TARGET, FORMAT = "gemmsmith_call", 1
# For calls that need no Python, and so may join XLA's command buffers.
ON_ONE_GPU, ON_SEVERAL_GPUS = "gemmsmith_launch", "gemmsmith_mesh_launch"
# For a call whose GPU or sizes are not known yet. A plan that needs more takes it from our own pool.
_GUESSED_SCRATCH = 64 << 20

# An array's axes from the one with the longest steps in memory to the one with the shortest.
Order = tuple[int, ...]


class Planned(NamedTuple):
    """A job that is ready for one GPU and one set of shapes."""

    scratch_bytes: int
    # For the native launcher, with the buffers in XLA's order. None where a step needs Python.
    program: Any
    # Tells this plan from one that tuning may choose later.
    fingerprint: str = ""


class Job(ABC):
    """What a custom call does. A subclass is a dataclass of values that JSON can hold."""

    kinds: ClassVar[dict[str, type[Job]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        Job.kinds[cls.kind] = cls

    @abstractmethod
    def plan(self, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> Planned:
        """For aligned arrays on a GPU, which have no memory yet."""

    @abstractmethod
    def run(self, inputs: Sequence[Storage], outputs: Sequence[Storage], stream: int | None) -> None:
        """In Python, on any device."""


class Site(NamedTuple):
    """What a call is lowered for."""

    platform: str
    simulated: SimulatedGpu | None
    is_exported: bool
    is_on_one_device: bool


class _Description(NamedTuple):
    """All of a call but its shapes. Its buffers are the inputs, the outputs, and then any scratch."""

    format: int
    kind: str
    job: Sequence[Any]
    types: Sequence[str]
    # Of each input.
    orders: Sequence[Sequence[int]]
    # The target, the seed, the number of SMs and an identity.
    simulated: Sequence[Any] | None
    fingerprint: str = ""


def custom_call(
    job: Job,
    site: Site,
    arrays: Sequence[Any],
    results: Sequence[Any],
    orders: Sequence[Order] | None = None,
    aliases: Mapping[int, int] | None = None,
) -> list[Any]:
    """The results, of those shapes and types. `aliases` names the outputs that take inputs over."""
    orders = orders or [tuple(range(x.ndim)) for x in arrays]
    # XLA cancels these against the transpositions that the orders stand for.
    arrays = [jnp.transpose(x, order) for x, order in zip(arrays, orders, strict=True)]
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    types = [as_dtype(x.dtype).name for x in (*arrays, *results)]
    simulated = _simulation_fields(site.simulated) if site.platform == "cpu" else None
    described = _Description(FORMAT, job.kind, astuple(job), types, orders, simulated)  # type: ignore[call-overload]
    shapes, device = [x.shape for x in (*arrays, *results)], first_device(site.platform)
    planned = Planned(0, None)
    if device is None or (device != CPU and any(map(jax.export.is_symbolic_dim, sum(shapes, ())))):
        planned = Planned(_GUESSED_SCRATCH, None)
    elif device != CPU:
        planned = _Ready(described, shapes, device).planned
    scratch = [jax.ShapeDtypeStruct((_room(planned),), np.uint8)] if planned.scratch_bytes else []
    text = json.dumps(described._replace(fingerprint=digest_of(planned.fingerprint)), default=str)
    if register(site.platform != "cpu"):
        # An exported call may need another plan where it runs, and that plan may need Python.
        is_native = planned.program is not None and not site.is_exported
        target = TARGET if not is_native else ON_ONE_GPU if site.is_on_one_device else ON_SEVERAL_GPUS
        run = jax.ffi.ffi_call(target, [*results, *scratch], input_output_aliases=dict(aliases or {}))
        return list(run(*arrays, call=text, digest=digest_of(text)))[: len(results)]

    def serve(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        buffers = [*inputs, *outputs]
        device = dlpack.device_of(buffers[0])
        addresses = [dlpack.address_in(x.__dlpack__()) for x in buffers]
        ready = _Ready(_parsed(text), [tuple(x.shape) for x in buffers], device)
        ready.run(addresses, 0 if device == CPU else context.stream)

    run = buffer_callback(serve, [*results, *scratch], input_output_aliases=dict(aliases or {}))
    return list(run(*arrays))[: len(results)]


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[: 8 * handler.DIGEST_WORDS]


def _room(planned: Planned) -> int:
    """With enough to align it, and to convert `alpha` and `beta` before it."""
    return planned.scratch_bytes + 4 * SCRATCH_ALIGNMENT


def _parsed(text: str) -> _Description:
    format, *fields = json.loads(text)
    if format != FORMAT:
        raise ArgumentError("this program was exported with a later gemmsmith: upgrade, or export it again")
    return _Description(format, *fields)


def first_device(platform: str) -> Device | None:
    """None if the program is for another machine."""
    try:
        return device_of(platform != "cpu", jax.local_devices(backend=platform)[0].local_hardware_id)
    except RuntimeError:
        return None


def device_of(is_gpu: bool, ordinal: int) -> Device:
    return Device("cuda", ordinal) if is_gpu else CPU


_simulations: weakref.WeakValueDictionary[tuple[Any, ...], SimulatedGpu] = weakref.WeakValueDictionary()


def _simulation_fields(gpu: SimulatedGpu | None) -> tuple[Any, ...] | None:
    if gpu is None:
        return None
    fields = gpu.target.name, gpu.seed, gpu.multiprocessors, id(gpu)
    _simulations[fields] = gpu
    return fields


def _simulation(fields: Sequence[Any] | None) -> SimulatedGpu | None:
    """The same one if it still exists, so that it counts the instructions."""
    if fields is None:
        return None
    return _simulations.get(tuple(fields)) or SimulatedGpu(target_named(fields[0]), *fields[1:3])


class _Scratch(Own):
    """Lends a call's scratch buffer, and beyond it our own memory."""

    def __init__(self, address: int, size: int) -> None:
        self._next, self._end = round_up(address, SCRATCH_ALIGNMENT), address + size

    def scratch(self, size: int, device: Device, stream: int | None) -> tuple[object, int]:
        if (address := self._next) + size > self._end:
            return super().scratch(size, device, stream)
        self._next = round_up(address + size, SCRATCH_ALIGNMENT)
        return None, address


class _Ready:
    """A call on one device, with its shapes known."""

    def __init__(self, described: _Description, shapes: Sequence[tuple[int, ...]], device: Device) -> None:
        if described.kind not in Job.kinds:
            raise ArgumentError(f"this program has a {described.kind}: import gemmsmith.jax before it runs")
        self._job, self._device = Job.kinds[described.kind](*described.job), device
        self._setting = described.simulated and Setting(simulation=_simulation(described.simulated))
        self._inputs = len(described.orders)
        self._views = [
            View(0, shape, dense_strides(shape), dtypes.named(name), device)
            for name, shape in zip(described.types, shapes, strict=False)
        ]
        for place, order in enumerate(described.orders):
            self._views[place] = permuted(self._views[place], np.argsort(order).tolist())
        self.scratch_place = len(self._views)
        self.room = shapes[-1][0] if len(shapes) > len(self._views) else 0
        # A handler's table has only its address, so it is kept alive here.
        self.launcher = None if device == CPU else launcher.load()
        self.planned = Planned(0, None)
        if device != CPU:
            # Addresses that are apart, since equal ones would mean an update in place.
            apart = [place << 48 for place in range(1, len(self._views) + 1)]
            self.planned = contextvars.Context().run(self._job.plan, *self._arrays(apart))
        if self.planned.program is not None and not self.planned.program.takes_plain_values:
            self.planned = self.planned._replace(program=None)

    def _arrays(self, addresses: Sequence[int]) -> tuple[list[Storage], list[Storage]]:
        arrays = [Storage(view._replace(address=x)) for view, x in zip(self._views, addresses, strict=False)]
        return arrays[: self._inputs], arrays[self._inputs :]

    def run(self, addresses: Sequence[int], stream: int) -> None:
        # XLA calls from its own threads or from the user's, and the result must not depend on which.
        with _keeping_subnormals():
            contextvars.Context().run(self._run, addresses, stream)

    def _run(self, addresses: Sequence[int], stream: int) -> None:
        # The handler may have aligned the address already.
        lender = _Scratch(addresses[self.scratch_place] if self.room else 0, self.room - SCRATCH_ALIGNMENT)
        with using(self._setting or None), borrowing_from(lender):
            self._job.run(*self._arrays(addresses), None if self._device == CPU else stream)


def _floating_point_state() -> Any:
    """This thread's `fenv_t`, in more bytes than any system's has."""
    state = (ctypes.c_uint64 * 32)()
    _C_LIBRARY.fegetenv(state)
    return state


_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_USERS_STATE = _floating_point_state()


@contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """XLA has the CPU flush them to zero. So would any thread that a product started from there, for good."""
    xlas_state = _floating_point_state()
    _C_LIBRARY.fesetenv(_USERS_STATE)
    try:
        yield
    finally:
        _C_LIBRARY.fesetenv(xlas_state)


_ready: Memo[object, _Ready] = Memo(4096)
# Those on a GPU, which have an entry in a handler's table.
_entered: dict[object, _Ready] = {}


def _serve(caller: handler.Handler, visit: Any) -> None:
    """A call that the handler does not know or cannot launch."""
    words = handler.words_of(visit)
    key = caller, words
    ready = _entered.get(key) or _ready.get(key) or _first_visit(caller, visit, words)
    if visit.status and visit.status >> 32 != OTHER_CONTEXT:
        raise ready.planned.program.failure(visit.status)
    if visit.stage == handler.EXECUTE:
        ready.run(handler.integers(visit.addresses, ready.scratch_place + 1), visit.stream)


def _first_visit(caller: handler.Handler, visit: Any, words: tuple[int, ...]) -> _Ready:
    device = device_of(caller.has_stream, words[handler.DIGEST_WORDS])
    rest, shapes = iter(words[handler.DIGEST_WORDS + 1 :]), []
    for rank in rest:
        shapes.append(tuple([next(rest) for _ in range(rank)]))
    with _keeping_subnormals():
        ready = _Ready(_parsed(ctypes.string_at(visit.text, visit.text_size).decode()), shapes, device)
    if device == CPU:
        return _ready.keep((caller, words), ready)
    fits = not ready.planned.scratch_bytes or _room(ready.planned) <= ready.room
    program, code = ready.planned.program if fits else None, ready.launcher
    _entered[caller, words] = ready
    caller.remember(visit, code.address if code else 0, program, ready.scratch_place)
    return ready


def register(is_gpu: bool) -> bool:
    """Tells XLA of the targets. Without llvmlite it gives False, and a call is a callback to Python."""
    with _registering:
        return bool(_handlers(is_gpu))


_registering = forks.lock()


@functools.cache
def _handlers(is_gpu: bool) -> dict[str, handler.Handler]:
    if launcher.load() is None:
        return {}
    made = {
        target: handler.Handler(_serve, has_stream=is_gpu, is_capturable=target != TARGET)
        for target in ((TARGET, ON_ONE_GPU, ON_SEVERAL_GPUS) if is_gpu else (TARGET,))
    }
    for target, each in made.items():
        # Loading a kernel while a collective waits can deadlock, so that is done in an earlier stage. But XLA
        # runs the stage for every call of every run, even of a graph.
        stages = ("initialize", "execute") if is_gpu and target != ON_ONE_GPU else ("execute",)
        functions = dict.fromkeys(stages, jax.ffi.pycapsule(each.function))
        jax.ffi.register_ffi_target(target, functions, "CUDA" if is_gpu else "cpu")
    return made
