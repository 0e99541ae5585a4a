"""Writes a symmetric product from its lower half. Each side goes through the epilogue on its own."""

from __future__ import annotations

import gemmsmith.language as T
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm.config import Route
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.writer import Sums, TileWriter


class MirroringWriter(TileWriter):
    """The squares on the diagonal, whose side is `square`, are computed whole and need no mirror."""

    def __init__(self, epilogue: Epilogue, route: Route, square: int) -> None:
        super().__init__(epilogue, route)
        self._square = square

    @T.macro
    def write(self, sums: Sums, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        super().write(sums, work, team, first_row)
        if work.column // self._square < work.row // self._square:
            self._write_mirrored(sums, work, team, work.row + first_row)

    def _write_mirrored(self, sums: Sums, work: Work, team: T.Scalar, row: T.Scalar) -> None:
        """A chunk that is a stack of squares fits its buffer with each one transposed."""
        epilogue, side = self._epilogue, self._chunks[0][1]
        is_stack = self._rows % side == 0 and all(width == side for _, width in self._chunks)
        is_staged = is_stack and (self._route == "tma" or (self._route == "staged" and self._rows == side))
        for number, (start, width) in enumerate(self._chunks):
            totals, column = sums(start, width), work.column + start
            if not is_staged:
                for i, j in T.Parallel(self._rows, width):
                    epilogue.store(totals[i, j], (*work.destination, column + j, row + i))
                continue
            staging = self._buffer(number, team, wait=True)
            for i, j in T.Parallel(self._rows, width):
                index = (*work.destination, column + j, row + i)
                staging[i // side * side + j, i % side] = epilogue.value(totals[i, j], index)
            for first in range(0, self._rows, side):
                self._send(staging[first : first + side], (*work.destination, column, row + first))
