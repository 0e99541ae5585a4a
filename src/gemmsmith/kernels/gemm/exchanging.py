"""A writer for epilogues that read a whole matrix, such as `c` or a gate."""

from __future__ import annotations

import gemmsmith.language as T
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.writer import Sums, TileWriter


class ExchangingWriter(TileWriter):
    """TMA brings a chunk of the input `name` into the buffer from which the results then leave.

    The first chunks arrive while the tile is multiplied. Loads by the threads would come late, and each would
    touch eight cache lines, on the path that also feeds the tensor cores.
    """

    def __init__(self, epilogue: Epilogue, name: str) -> None:
        super().__init__(epilogue, "tma")
        self._name = name

    def allocate(self, teams: int, rows: int, columns: int, buffers: int) -> None:
        super().allocate(teams, rows, columns, buffers)
        self._landed = T.alloc_barrier([1] * teams * len(self._chunks))
        self._parity = T.alloc_var("int32")

    def expect(self, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        T.tma_store_wait(0)
        for slot in dict.fromkeys(self._slots):
            self._request(self._slots.index(slot), work, team, first_row)

    @T.macro
    def write(self, sums: Sums, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        row = work.row + first_row
        for number, (start, width) in enumerate(self._chunks):
            totals, staging = sums(start, width), self._buffer(number, team, wait=False)
            T.mbarrier_wait_parity(self._landed[team * len(self._chunks) + number], self._parity)
            for i, j in T.Parallel(self._rows, width):
                index = (*work.destination, row + i, work.column + start + j)
                staging[i, j] = self._epilogue.value(totals[i, j], index, {self._name: staging[i, j]})
            self._send(staging, (*work.destination, row, work.column + start))
            if self._slots[number] in self._slots[number + 1 :]:
                T.tma_store_wait(0)
                self._request(self._slots.index(self._slots[number], number + 1), work, team, first_row)
        self._parity = self._parity ^ 1

    @T.macro
    def _request(self, number: int, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        landed = self._landed[team * len(self._chunks) + number]
        corner = (*work.destination, work.row + first_row, work.column + self._chunks[number][0])
        staging = self._buffer(number, team, wait=False)
        T.tma_copy(self._epilogue.tensors[self._name].buffer[corner], staging, barrier=landed)
        if T.shuffle_elect(128):
            T.mbarrier_arrive(landed)
