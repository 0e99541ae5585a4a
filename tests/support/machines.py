"""One way to run a test in the simulator and on a card."""

from __future__ import annotations

import functools
import importlib.util
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

from gemmsmith.api.simulate import simulate
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import streams
from gemmsmith.runtime.gpu import gpu_for, lowered_to

SIMULATED = ("sm_80", "sm_90a", "sm_100a")
CARDS = ("card", "card-sm_80")
CARD = Device("cuda", 0)


@functools.cache
def card_target() -> str | None:
    try:
        return gpu_for(CARD).target.name
    except UnavailableError:
        return None


def jax_card() -> Any:
    """JAX's first GPU. A CUDA plugin that is installed but does not start is a failure."""
    jax = pytest.importorskip("jax")
    if importlib.util.find_spec("jax_plugins") is None:
        pytest.skip("JAX has no CUDA plugin")
    return jax.devices("gpu")[0]


def names_for(targets: Collection[str] | None) -> list[str]:
    """The machines that have one of `targets`. An absent card is listed, so that it shows as skipped."""
    if targets is None:
        return [*SIMULATED, *CARDS]
    cards = {"card": card_target() in (None, *targets), "card-sm_80": "sm_80" in targets}
    return [*targets, *(name for name, wanted in cards.items() if wanted)]


@contextmanager
def opened(name: str) -> Iterator[Machine]:
    if name not in CARDS:
        with simulate(name) as simulation:
            yield SimulatedMachine(name, simulation.instructions)
        return
    with nullcontext() if name == "card" else lowered_to(name.removeprefix("card-")):
        yield CardMachine(gpu_for(CARD).target.name)
    # A kernel's fault surfaces here, in the test that caused it.
    streams.synchronize(CARD)


def base_of(array: np.ndarray) -> np.ndarray:
    """The array that owns the memory of a view."""
    root = owner = array
    while (owner := getattr(owner, "base", None)) is not None:
        if isinstance(owner, np.ndarray):
            root = owner
    return root


@dataclass
class SimulatedMachine:
    target: str
    instructions: Counter[str]
    simulated = True
    device = CPU

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    def get(self, array: Any) -> np.ndarray:
        return np.asarray(array.numpy() if hasattr(array, "numpy") else array)

    def get_base(self, array: np.ndarray) -> np.ndarray:
        return base_of(array)


@dataclass
class _Mirror:
    """A host buffer, its bytes when they were last uploaded, and the tensor that they went to."""

    base: np.ndarray
    uploaded: bytes
    tensor: Any


class CardMachine:
    simulated = False
    device = CARD

    def __init__(self, target: str) -> None:
        self.target = target
        self._torch = pytest.importorskip("torch")
        self._mirrors: dict[int, _Mirror] = {}

    def put(self, array: np.ndarray) -> Any:
        """A device array with the same offset and strides in a copy of the whole base buffer.

        Views of one buffer share its copy, so they overlap as they do on the host.
        """
        mirror = self._mirror(base_of(array))
        offset = array.ctypes.data - mirror.base.ctypes.data if array.size else 0
        steps = (offset, *array.strides)
        if any(step < 0 or step % array.itemsize for step in steps):
            return self._cupy_view(mirror, array, offset)
        first, *strides = (step // array.itemsize for step in steps)
        typed = mirror.tensor.view(getattr(self._torch, array.dtype.name))
        return typed.as_strided(array.shape, strides, first)

    def get(self, array: Any) -> np.ndarray:
        streams.synchronize(CARD)
        if isinstance(array, self._torch.Tensor):
            return self._from_torch(array)
        return array.numpy() if hasattr(array, "numpy") else self._from_cupy(array)

    def get_base(self, array: Any) -> np.ndarray:
        """The whole buffer around an array from `put`, in the shape and type of its host base."""
        streams.synchronize(CARD)
        is_tensor = isinstance(array, self._torch.Tensor)
        start = array.untyped_storage().data_ptr() if is_tensor else array.data.mem.ptr
        (mirror,) = (mirror for mirror in self._mirrors.values() if mirror.tensor.data_ptr() == start)
        base = mirror.base
        return np.ndarray(base.shape, base.dtype, mirror.tensor.cpu().numpy(), strides=base.strides)

    def _mirror(self, base: np.ndarray) -> _Mirror:
        content = base.ravel(order="K").tobytes()
        if id(base) not in self._mirrors:
            # Whole 16-byte elements, so that it can be viewed as any type.
            tensor = self._torch.zeros(
                len(content) // 16 * 16 + 16, dtype=self._torch.uint8, device=str(CARD)
            )
            self._mirrors[id(base)] = _Mirror(base, b"", tensor)
        mirror = self._mirrors[id(base)]
        if mirror.uploaded != content:
            mirror.tensor[: len(content)] = self._torch.from_numpy(np.frombuffer(content, np.uint8).copy())
            mirror.uploaded = content
        streams.synchronize(CARD)
        return mirror

    def _cupy_view(self, mirror: _Mirror, array: np.ndarray, offset: int) -> Any:
        cupy = pytest.importorskip("cupy")
        memory = cupy.cuda.UnownedMemory(mirror.tensor.data_ptr(), mirror.tensor.numel(), mirror.tensor, 0)
        try:
            return cupy.ndarray(
                array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, offset), array.strides
            )
        except (TypeError, ValueError):
            if array.dtype.type.__module__ != "ml_dtypes":
                raise
            pytest.skip(f"only CuPy has these strides, and it has no {array.dtype}")

    def _from_torch(self, tensor: Any) -> np.ndarray:
        import ml_dtypes

        name = str(tensor.dtype).removeprefix("torch.")
        host = tensor.detach().resolve_conj().resolve_neg().cpu()
        if not hasattr(ml_dtypes, name):
            return host.numpy()
        bits = self._torch.int16 if tensor.element_size() == 2 else self._torch.int8
        return host.view(bits).numpy().view(getattr(ml_dtypes, name))

    def _from_cupy(self, array: Any) -> np.ndarray:
        # As integers, since CuPy cannot compile a strided copy of every narrow type.
        return array.view(f"u{array.itemsize}").get().view(array.dtype) if array.itemsize < 4 else array.get()


Machine = SimulatedMachine | CardMachine
