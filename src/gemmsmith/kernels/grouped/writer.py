"""Finishes a group's tile, which may reach into the next group or have no terms at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.kernels.config import EpilogueConfig
from gemmsmith.kernels.elements import Number
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm.config import Route, Tiling
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.writer import DeferringWriter, Sums, TileWriter, Writer
from gemmsmith.kernels.grouped.layout import Layout

# The rows of a clipped chunk that are copied out at a time.
_STRIP = 16


class OuterEpilogue(Epilogue):
    """For a ragged K. An empty group's product is zero, also where its scale is infinite, as a mean's is."""

    is_empty: T.Value | bool = False

    def _scaling(self, factor: Number) -> Number:
        return tuple(T.if_then_else(self.is_empty, 0, part) for part in factor)


class ClippedEpilogue(Epilogue):
    """Moves an index past its group's end to outside the result, where it is neither read nor written."""

    def __init__(
        self, config: EpilogueConfig, shape: Sequence[T.Scalar], layout: Layout, axis: RaggedAxis
    ) -> None:
        super().__init__(config, shape)
        self.layout, self._axis = layout, 1 if axis == "m" else 2
        self._length = shape[self._axis]

    def enter(self, group: T.Scalar) -> None:
        self.stop = self.layout.bound(group + 1).named("stop")

    def value(
        self, total: T.Buffer, index: Sequence[T.Scalar], fetched: Mapping[str, Any] | None = None
    ) -> Any:
        return super().value(total, self._clipped(index), fetched)

    def store(self, total: T.Buffer, index: Sequence[T.Scalar]) -> None:
        super().store(total, self._clipped(index))

    def _clipped(self, index: Sequence[T.Scalar]) -> tuple[T.Scalar, ...]:
        place = index[self._axis]
        moved = T.if_then_else(place < self.stop, place, self._length)
        return (*index[: self._axis], moved, *index[self._axis + 1 :])


class _ClippingWriter(TileWriter):
    """Only a ragged M may take a route through shared memory."""

    _epilogue: ClippedEpilogue

    def write(self, sums: Sums, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        self._epilogue.enter(work.destination[0])
        super().write(sums, work, team, first_row)

    @T.macro
    def _send(self, staging: T.Buffer, corner: Sequence[T.Scalar]) -> None:
        group, row, column = corner
        rows = self._epilogue.layout.bound(group + 1) - row
        if self._route == "tma" and rows >= self._rows:
            super()._send(staging, corner)
        else:
            if self._route == "tma":
                # Later waits count on a store for every chunk.
                T.tma_store_wait(0)
            for first in T.serial(0, T.min(rows, self._rows), _STRIP):
                for i, j in T.Parallel(_STRIP, staging.shape[1]):
                    if first + i < rows:
                        self._epilogue.out[group, row + first + i, column + j] = staging[first + i, j]


class _DeferringClippingWriter(_ClippingWriter, DeferringWriter):
    pass


def clipping_writer(epilogue: ClippedEpilogue, route: Route, tiling: Tiling) -> Writer:
    return (_DeferringClippingWriter if tiling.defer else _ClippingWriter)(epilogue, route)
