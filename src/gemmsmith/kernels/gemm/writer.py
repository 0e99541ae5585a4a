"""The third seam: takes a team's finished sums through the epilogue and out to global memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import gemmsmith.language as T
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm.config import Route, Tiling, chunks
from gemmsmith.kernels.gemm.schedule import Work

# Gives the fragment that holds a team's sums for a chunk, from its first column and its width.
Sums = Callable[[int, int], T.Buffer]
# The rows of unaligned results that are copied out at a time.
_STRIP = 16


class Writer(Protocol):
    """All but `allocate` are run by one team at a time."""

    @property
    def reads_matrices(self) -> bool:
        """Whether the epilogue has an input that changes along both axes, and so needs many registers."""

    def allocate(self, teams: int, rows: int, columns: int, buffers: int) -> None:
        """Called once inside the kernel, with the size of the tile that each team writes."""

    def expect(self, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        """In ping-pong, before the team waits for its turn to multiply this tile."""

    def write(self, sums: Sums, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        """The team's rows start `first_row` into the block's tile. Afterwards the sums may be overwritten."""

    def proceed(self, team: T.Scalar, step: T.Scalar, steps: T.Scalar) -> None:
        """A moment to spare, while step `step` of a later tile is being multiplied."""

    def finish(self, team: T.Scalar) -> None:
        """After the team's last tile."""


class TileWriter:
    def __init__(self, epilogue: Epilogue, route: Route) -> None:
        self._epilogue, self._route = epilogue, route

    @property
    def reads_matrices(self) -> bool:
        config = self._epilogue.config
        return any(form and not form.repeated for form in (config.c, *(x.form for x in config.extras)))

    def allocate(self, teams: int, rows: int, columns: int, buffers: int) -> None:
        dtype = self._epilogue.config.out.dtype
        self._rows, self._chunks = rows, chunks(columns, dtype)
        widths = [width for _, width in self._chunks]
        self._slots = [(width, n % buffers if width == widths[0] else 0) for n, width in enumerate(widths)]
        self._staging = {}
        for width in dict.fromkeys(widths) if self._route != "direct" else ():
            staging = T.alloc_shared((teams, min(widths.count(width), buffers), rows, width), dtype)
            self._staging[width] = staging

    def expect(self, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        """Nothing is read ahead."""

    def write(self, sums: Sums, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        epilogue, row = self._epilogue, work.row + first_row
        for number, (start, width) in enumerate(self._chunks):
            totals, column = sums(start, width), work.column + start
            if self._route == "direct":
                for i, j in T.Parallel(self._rows, width):
                    epilogue.store(totals[i, j], (*work.destination, row + i, column + j))
                continue
            staging = self._buffer(number, team, wait=not self._is_awaited_early(number))
            for i, j in T.Parallel(self._rows, width):
                staging[i, j] = epilogue.value(totals[i, j], (*work.destination, row + i, column + j))
            if self._is_awaited_early(number + 1):
                T.tma_store_wait(self._stores_since_last_use(number + 1) - 1)
            self._send(staging, (*work.destination, row, column))

    def proceed(self, team: T.Scalar, step: T.Scalar, steps: T.Scalar) -> None:
        """Nothing is ever left over."""

    def finish(self, team: T.Scalar) -> None:
        """Nothing is ever left over."""

    def _buffer(self, number: int, team: T.Scalar, wait: bool) -> Any:
        if wait and self._route == "tma":
            T.tma_store_wait(self._stores_since_last_use(number))
        width, slot = self._slots[number]
        return self._staging[width][team, slot]

    def _send(self, staging: T.Buffer, corner: Sequence[T.Scalar]) -> None:
        out, (*matrix, row, column) = self._epilogue.out, corner
        if self._route == "tma":
            T.tma_copy(staging, out[tuple(corner)])
        elif self._epilogue.config.out.alignment == 16:
            T.copy(staging, out[tuple(corner)])
        else:
            # Single elements take many instructions, whose addresses would spill if all were unrolled.
            for first in T.serial(0, T.min(self._rows, out.shape[-2] - row), _STRIP):
                T.copy(staging[first : first + _STRIP], out[(*matrix, row + first, column)])

    def _stores_since_last_use(self, number: int) -> int:
        """How many stores may still be reading when this chunk's buffer is written, counting round tiles."""
        earlier = (self._slots[number:] + self._slots[:number])[::-1]
        return earlier.index(self._slots[number])

    def _is_awaited_early(self, number: int) -> bool:
        """Waiting before the previous chunk is sent lets one barrier serve both."""
        return (
            self._route == "tma"
            and 0 < number < len(self._chunks)
            and self._stores_since_last_use(number) > 0
        )


class DeferringWriter(TileWriter):
    """Keeps a tile's narrow results in registers, and sends them a chunk at a time during the next tile.

    All blocks finish their tiles together, and tensor cores would idle while L2 takes that burst.
    """

    def allocate(self, teams: int, rows: int, columns: int, buffers: int) -> None:
        super().allocate(teams, rows, columns, buffers)
        self._held = [
            T.alloc_fragment((rows, width), self._epilogue.config.out.dtype) for _, width in self._chunks
        ]
        self._corner = T.alloc_local(len(self._epilogue.out.shape), "int32")
        self._sent = T.alloc_var("int32", init=len(self._chunks))

    @T.macro
    def write(self, sums: Sums, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        self.finish(team)
        row = work.row + first_row
        for held, (start, width) in zip(self._held, self._chunks, strict=True):
            totals = sums(start, width)
            for i, j in T.Parallel(self._rows, width):
                index = (*work.destination, row + i, work.column + start + j)
                held[i, j] = self._epilogue.value(totals[i, j], index)
        for axis, place in enumerate((*work.destination, row, work.column)):
            self._corner[axis] = place
        self._sent = 0

    @T.macro
    def proceed(self, team: T.Scalar, step: T.Scalar, steps: T.Scalar) -> None:
        if self._sent < len(self._chunks) and step >= self._sent * (steps // len(self._chunks)):
            self._send_next(team)

    @T.macro
    def finish(self, team: T.Scalar) -> None:
        while self._sent < len(self._chunks):
            self._send_next(team)

    @T.macro
    def _send_next(self, team: T.Scalar) -> None:
        # The maximum and the rounding change no value. They prove the corner aligned and not negative.
        *matrix, row, column = [T.max(self._corner[axis], 0) for axis in range(self._corner.shape[0])]
        unit = MAX_ALIGNMENT // self._epilogue.config.out.dtype.itemsize
        for number, (start, _) in enumerate(self._chunks):
            if self._sent == number:
                staging = self._buffer(number, team, wait=True)
                T.copy(self._held[number], staging)
                self._send(staging, (*matrix, row, column // unit * unit + start))
        self._sent += 1


def writer_for(epilogue: Epilogue, route: Route, tiling: Tiling) -> Writer:
    return (DeferringWriter if tiling.defer else TileWriter)(epilogue, route)
