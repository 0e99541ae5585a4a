"""One poisoned buffer that holds every array of a call, so that any stray read or write shows."""

from __future__ import annotations

import importlib
import math
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.arrays.registry import to_view
from support.products import dtype_of

# Bytes of all ones are NaN in every floating type.
POISON = 0xFF
GUARD = 512
FRIENDLY = ("dense", "aligned")
AWKWARD = ("odd", "shifted", "stepped", "reversed", "interleaved", "repeated")


class Layout(NamedTuple):
    kind: str = "dense"
    transposed: bool = False

    def __repr__(self) -> str:
        return self.kind + ".T" * self.transposed

    def strides(self, rng: np.random.Generator, shape: tuple[int, ...], item: int) -> list[int]:
        """In elements."""
        finest_first = list(range(len(shape)))[::-1]
        if self.transposed:
            finest_first[:2] = finest_first[:2][::-1]
        if self.kind == "interleaved":
            finest_first = finest_first[2:] + finest_first[:2]
        strides, step = [0] * len(shape), 2 if self.kind == "stepped" else 1
        for axis in finest_first:
            strides[axis], step = step, step * max(shape[axis], 1)
            if self.kind in ("aligned", "shifted"):
                unit = 16 // item
                step = (step // unit + int(rng.integers(1, 3))) * unit
            elif self.kind == "odd":
                step = (step + 1) | 1
        if shape and self.kind in ("reversed", "repeated"):
            strides[-1 - (self.transposed and len(shape) > 1)] *= -1 if self.kind == "reversed" else 0
        return strides


class Slot(NamedTuple):
    """Where an array lies in the arena, in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def within(self, memory: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)


class Arena:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._size = rng, GUARD
        self._contents: list[tuple[Slot, np.ndarray]] = []

    def reserve(self, shape: tuple[int, ...], dtype: Any, layout: Layout, over: Slot | None = None) -> Slot:
        """Room after all the others, or room that begins where the last one, `over`, does."""
        item = dtype_of(dtype).itemsize
        strides = tuple(step * item for step in layout.strides(self._rng, shape, item))
        reaches = [step * max(size - 1, 0) for step, size in zip(strides, shape, strict=True)]
        before, after = -sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0) + item
        start = self._size if over is None else over.offset
        # Only what the layout promises: 16 bytes, and no more.
        offset = 16 * math.ceil((start + before) / 16) + item * (layout.kind == "shifted")
        self._size = max(self._size, offset + after + GUARD)
        return Slot(offset, shape, strides, dtype_of(dtype))

    def place(self, values: np.ndarray, layout: Layout) -> Slot:
        slot = self.reserve(values.shape, values.dtype, layout)
        self._contents.append((slot, values))
        return slot

    def filled(self) -> np.ndarray:
        memory = aligned_bytes(16 * math.ceil(self._size / 16))
        memory[...] = POISON
        for slot, values in self._contents:
            slot.within(memory)[...] = values
        return memory


def aligned_bytes(size: int) -> np.ndarray:
    room = np.empty(size + 256, np.uint8)
    return room[-room.ctypes.data % 256 :][:size]


class Copy:
    """An arena's bytes on a device, for one call."""

    def __init__(self, memory: np.ndarray, device: str, library: str) -> None:
        self._host = aligned_bytes(memory.size)
        self._host[...] = memory
        self._whole, self._library = gs.array(self._host, device=device), library

    def put(self, slot: Slot) -> Any:
        """An array of the library, "numpy" or "torch", if it can be one, and otherwise a `gs.Array`."""
        array, item = slot.within(self._host), slot.dtype.itemsize
        if self._library == "numpy" and self._whole.device == "cpu":
            return array
        if self._library == "torch" and min(slot.strides, default=0) >= 0 and find_spec("torch"):
            torch = importlib.import_module("torch")
            typed = torch.from_dlpack(self._whole).view(getattr(torch, slot.dtype.name))
            return typed.as_strided(slot.shape, [step // item for step in slot.strides], slot.offset // item)
        whole = to_view(self._whole, "the arena")
        view = to_view(array, "an operand")
        return gs.Array(
            view._replace(address=whole.address + slot.offset, device=whole.device, owner=self._whole)
        )

    def read(self) -> np.ndarray:
        return self._whole.numpy()
