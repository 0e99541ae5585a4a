"""Copies between strided host arrays and a GPU, in pieces, through pinned buffers on several threads.

The driver stages ordinary memory on one thread, which neither fills the link nor lets a kernel run meanwhile.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import weakref
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import driver, memory, streams

if TYPE_CHECKING:
    from numpy.typing import NDArray

PIECE_BYTES = 8 << 20
MOST_THREADS = 8
# The side of the squares in which a triangle is mirrored. Two of them fit in L2.
_SQUARE = 128


class _Lane:
    """A pinned buffer and a stream. Under the simulator both ends are host memory."""

    def __init__(self, device: Device) -> None:
        self._device = device
        if device == CPU:
            self._bytes = np.empty(PIECE_BYTES, np.uint8)
            return
        context, self._stream = driver.context(device.ordinal), streams.Stream(device)
        address = int(context.call("cuMemHostAlloc", PIECE_BYTES, 0))
        weakref.finalize(self, context.release, "cuMemFreeHost", address).atexit = False
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * PIECE_BYTES).from_address(address))

    def carry(self, piece: NDArray[Any], address: int, is_upload: bool) -> None:
        staged = self._bytes[: piece.nbytes].view(piece.dtype).reshape(piece.shape)
        if is_upload:
            np.copyto(staged, piece)
        ends = (address, staged.ctypes.data)[:: 1 if is_upload else -1]
        if self._device == CPU:
            ctypes.memmove(ends[0], ends[1], piece.nbytes)
        else:
            memory.copy(self._device, ends[0], ends[1], piece.nbytes, self._stream.handle)
            self._stream.synchronize()
        if not is_upload:
            np.copyto(piece, staged)


# Pinning memory takes longer than copying it, so lanes outlive their calls.
_idle: defaultdict[Device, list[_Lane]] = defaultdict(list)


class Transfers:
    """Its copies are not ordered with any stream or with each other: wait for them."""

    def __init__(self, device: Device, pool: ThreadPoolExecutor) -> None:
        self._device, self._pool = device, pool

    def start(self, array: NDArray[Any], address: int, *, is_upload: bool) -> list[Future[None]]:
        """On the GPU the array is row-major, with no gaps."""
        return [self._pool.submit(self._carry, *each, is_upload) for each in _pieces(array, address)]

    def mirror(self, matrices: NDArray[Any]) -> None:
        """Completes Hermitian matrices on the host from their lower triangles, and waits for that."""
        list(self._pool.map(functools.partial(_mirror_rows, matrices), range(0, matrices.shape[-1], _SQUARE)))

    def _carry(self, piece: NDArray[Any], address: int, is_upload: bool) -> None:
        idle = _idle[self._device]
        try:
            lane = idle.pop()
        except IndexError:
            lane = _Lane(self._device)
        lane.carry(piece, address, is_upload)
        if len(idle) < MOST_THREADS:
            idle.append(lane)


def _mirror_rows(matrices: NDArray[Any], first: int) -> None:
    rows = slice(first, first + _SQUARE)
    for start in range(0, first + 1, _SQUARE):
        columns = slice(start, start + _SQUARE)
        lower = matrices[..., rows, columns]
        is_above = start < first or ~np.tri(lower.shape[-1], dtype=bool)
        np.copyto(matrices[..., columns, rows], lower.mT.conj(), where=is_above)
    if matrices.dtype.kind == "c":
        np.einsum("...ii->...i", matrices[..., rows, rows]).imag = 0


def _pieces(array: NDArray[Any], address: int) -> Iterator[tuple[NDArray[Any], int]]:
    if array.nbytes <= PIECE_BYTES:
        yield from [(array, address)] * bool(array.size)
        return
    row = math.prod(array.shape[1:]) * array.itemsize
    count = max(PIECE_BYTES // row, 1)
    for first in range(0, len(array), count):
        yield from _pieces(
            array[first : first + count] if row <= PIECE_BYTES else array[first], address + first * row
        )


@contextmanager
def transferring(device: Device) -> Iterator[Transfers]:
    """When the block ends, for whatever reason, no copy is running."""
    pool = ThreadPoolExecutor(min(max(os.cpu_count() or 1, 2), MOST_THREADS), "gemmsmith-transfer")
    try:
        yield Transfers(device, pool)
    finally:
        pool.shutdown(cancel_futures=True)
