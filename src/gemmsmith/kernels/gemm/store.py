"""Writers: take a consumer's finished accumulators through the epilogue and out to global memory.

A writer decides when each chunk of a tile leaves, and its `_Staging` how. Any writer may stop at the end of a
ragged group, and mirror its tiles.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.kernels.epilogue import Epilogue, Placement
from gemmsmith.kernels.gemm.exchange import Exchange
from gemmsmith.kernels.gemm.schedule import Sizes, Work
from gemmsmith.kernels.gemm.spec import GemmSpec, Promote, Store
from gemmsmith.kernels.ragged import Bounds
from gemmsmith.kernels.tensors import declare

# Gives the fragment that holds a consumer's accumulators for a chunk, from its first column and its width.
Accumulators = Callable[[int, int], T.Buffer]
# The rows of unaligned or clipped results that are copied out at a time.
_COPIED_ROWS = 16


class _Clip(NamedTuple):
    """The ragged axis of the result. Only a ragged M may take a route through shared memory."""

    axis: int
    bounds: Bounds


class _Mirror(NamedTuple):
    """A symmetric or Hermitian result. The squares on the diagonal are computed whole, and need no mirror."""

    kind: Literal["transpose", "conjugate"]
    square: int


class _Staging:
    """The shared memory that chunks of results pass through, and their way from there to `out`."""

    def __init__(
        self,
        spec: GemmSpec,
        out: T.Buffer,
        clip: _Clip | None,
        consumers: int,
        rows: int,
        buffers: int,
    ) -> None:
        self._out, self._spec, self._clip, self._rows = out, spec.epilogue.out, clip, rows
        self.route, self._transposed = spec.store.route, spec.store.transposed
        # Whether TMA also loads into the buffers, which no barrier is inserted for.
        self._is_refilled = bool(spec.store.prefetched)
        self._widths = widths = [width for _, width in spec.store.chunks(spec)]
        if self._transposed:
            # A narrower chunk takes the first rows of a buffer.
            widths = widths[:1] * len(widths)
        # Each chunk's buffer: its width, and which one of that width.
        self.slots = [(width, n % buffers if width == widths[0] else 0) for n, width in enumerate(widths)]
        self._buffers = {}
        for width in dict.fromkeys(widths) if self.route != "direct" else ():
            shape = (width, rows) if self._transposed else (rows, width)
            staging = T.alloc_shared((consumers, min(widths.count(width), buffers), *shape), self._spec.dtype)
            self._buffers[width] = staging

    def towards(self, out: T.Buffer) -> _Staging:
        """The same buffers, for another result of the same layout."""
        staging = copy.copy(self)
        staging._out = out
        return staging

    def finish(
        self,
        epilogue: Epilogue,
        acc: T.Buffer,
        place: Placement,
        buffer: T.Buffer,
        fetched: Mapping[str, T.Buffer] | None = None,
    ) -> None:
        """Takes a chunk of accumulators through the epilogue into its buffer."""
        if not self._transposed:
            epilogue.apply(acc, place, buffer, fetched)
            return
        for start, stop in _stmatrix_pieces(acc.shape[1]):
            moved = place._replace(column=place.column + start)
            pieces = {name: x[:, start:stop] for name, x in (fetched or {}).items()}
            epilogue.apply(acc[:, start:stop], moved, buffer[start:stop], pieces, transposed=True)

    def copy(self, results: T.Buffer, buffer: T.Buffer) -> None:
        """Moves a chunk of finished results into its buffer."""
        if not self._transposed:
            T.copy(results, buffer)
            return
        for start, stop in _stmatrix_pieces(results.shape[1]):
            for i, j in T.Parallel(self._rows, stop - start):
                buffer[start + j, i] = results[i, start + j]

    def buffer(self, number: int, consumer: T.Scalar, wait: bool) -> Any:
        """That of a chunk. With `wait`, no store is still reading it."""
        if wait and self.route == "tma":
            T.tma_store_wait(self.stores_since_last_use(number))
        width, slot = self.slots[number]
        buffer = self._buffers[width][consumer, slot]
        return buffer[: self._widths[number]] if self._transposed else buffer

    def stores_since_last_use(self, number: int) -> int:
        """How many stores may still be reading when this chunk's buffer is written, counting round tiles."""
        earlier = (self.slots[number:] + self.slots[:number])[::-1]
        return earlier.index(self.slots[number])

    def is_awaited_early(self, number: int) -> bool:
        """Waiting before the previous chunk is sent lets one barrier serve both."""
        return self.route == "tma" and 0 < number < len(self.slots) and self.stores_since_last_use(number) > 0

    def send(self, staging: T.Buffer, corner: Sequence[T.Scalar]) -> None:
        if self._clip is None:
            self._send_whole(staging, corner)
        else:
            self._send_clipped(staging, corner, self._clip.bounds)

    def _send_whole(self, staging: T.Buffer, corner: Sequence[T.Scalar]) -> None:
        out, (*matrix, row, column) = self._out, corner
        if self.route == "tma":
            T.tma_copy(staging, out[(*matrix, column, row) if self._transposed else tuple(corner)])
        elif self._spec.alignment == MAX_ALIGNMENT:
            T.copy(staging, out[tuple(corner)])
        else:
            # Single elements take many instructions, whose addresses would spill if all were unrolled.
            for first in T.serial(0, T.min(self._rows, out.shape[-2] - row), _COPIED_ROWS):
                T.copy(staging[first : first + _COPIED_ROWS], out[(*matrix, row + first, column)])

    @T.macro
    def _send_clipped(self, staging: T.Buffer, corner: Sequence[T.Scalar], bounds: Bounds) -> None:
        *matrix, row, column = corner
        rows = bounds.bound(matrix[-1] + 1) - row
        if self.route == "tma" and rows >= self._rows:
            self._send_whole(staging, corner)
        else:
            if self.route == "tma":
                # Later waits count on a store for every chunk.
                T.tma_store_wait(0)
            for first in T.serial(0, T.min(rows, self._rows), _COPIED_ROWS):
                for i, j in T.Parallel(_COPIED_ROWS, staging.shape[1]):
                    if first + i < rows:
                        self._out[*matrix, row + first + i, column + j] = staging[first + i, j]
            if self._is_refilled:
                T.fence_proxy_async()
                T.sync_threads()


def _stmatrix_pieces(columns: int) -> list[tuple[int, int]]:
    """stmatrix takes 16 columns at a time, so any 8 that are left go on their own."""
    whole = columns // 16 * 16
    return [(start, stop) for start, stop in ((0, whole), (whole, columns)) if start < stop]


class Writer:
    """Writes a tile as soon as it is finished. All but `allocate` are run by one consumer at a time.

    For transposed chunks it declares `out_transposed`: the result with its last two axes exchanged.
    """

    def __init__(
        self, spec: GemmSpec, epilogue: Epilogue, clip: _Clip | None, mirror: _Mirror | None
    ) -> None:
        self._spec, self.epilogue, self._clip, self._mirror = spec, epilogue, clip, mirror
        self._target = self._target_for(epilogue.out, "out")

    def _target_for(self, out: T.Buffer, name: str) -> T.Buffer:
        """What the chunks of a result with the layout of `out` are sent to."""
        if not self._spec.store.transposed:
            return out
        *matrices, rows, columns = out.shape
        layout = replace(self.epilogue.spec.out, unit_axis=-1)
        return declare(f"{name}_transposed", layout, (*matrices, columns, rows))

    @property
    def reads_matrices(self) -> bool:
        return self.epilogue.reads_matrices

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        """Called once inside the kernel, with the rows of the tile that each consumer writes."""
        self._rows, self._chunks = rows, self._spec.store.chunks(self._spec)
        self._staging = _Staging(self._spec, self._target, self._clip, consumers, rows, buffers)

    def prefetch(self, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        """Starts to load epilogue inputs, in ping-pong, before the consumer waits for its turn."""

    @T.macro
    def write(self, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        """The consumer's rows start `first_row` into the block's tile. Then `acc` may be overwritten."""
        epilogue, mirror = self._epilogue_of(work), self._mirror
        self._write(epilogue, acc, work, consumer, first_row)
        if mirror is not None:
            lanes = 2 if mirror.kind == "conjugate" else 1
            if work.column // lanes // mirror.square < work.row // mirror.square:
                self._write_mirrored(mirror, acc, work, consumer, work.row + first_row)

    def store_next_chunk(self, consumer: T.Scalar, k_tile: T.Scalar, k_tiles: T.Scalar) -> None:
        """Issues any deferred store of the previous tile that is due, while an MMA is in flight."""

    def finish(self, consumer: T.Scalar) -> None:
        """Issues all stores that are still deferred."""

    def _epilogue_of(self, work: Work) -> Epilogue:
        if self._clip is None:
            return self.epilogue.emptied(work.is_empty)
        return self.epilogue.clipped(self._clip.axis, self._clip.bounds.stop(work.batch[0]))

    def _write(
        self, epilogue: Epilogue, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar
    ) -> None:
        staging, row = self._staging, work.row + first_row
        for number, (start, width) in enumerate(self._chunks):
            fragment, column = acc(start, width), work.column + start
            place = Placement(work.destination, row, column)
            if staging.route == "direct":
                epilogue.apply(fragment, place)
                continue
            buffer = staging.buffer(number, consumer, wait=not staging.is_awaited_early(number))
            staging.finish(epilogue, fragment, place, buffer)
            if staging.is_awaited_early(number + 1):
                T.tma_store_wait(staging.stores_since_last_use(number + 1) - 1)
            staging.send(buffer, (*work.destination, row, column))

    def _write_mirrored(
        self, mirror: _Mirror, acc: Accumulators, work: Work, consumer: T.Scalar, row: T.Scalar
    ) -> None:
        """Each side goes through the epilogue on its own.

        A real chunk that is a stack of squares fits its buffer with each one transposed.
        """
        staging, side = self._staging, self._chunks[0][1]
        is_stack = self._rows % side == 0 and all(width == side for _, width in self._chunks)
        can_send = staging.route == "tma" or (staging.route == "staged" and self._rows == side)
        for number, (start, width) in enumerate(self._chunks):
            fragment, column = acc(start, width), work.column + start
            place = Placement(work.destination, row, column, mirror.kind)
            if not (mirror.kind == "transpose" and is_stack and can_send):
                self.epilogue.apply(fragment, place)
                continue
            buffer = staging.buffer(number, consumer, wait=True)
            self.epilogue.apply(fragment, place, into=buffer)
            for first in range(0, self._rows, side):
                staging.send(buffer[first : first + side], (*work.destination, column, row + first))


class HeldPlace:
    """The place of a tile whose stores are deferred, kept in registers during the next tile."""

    def __init__(self, spec: GemmSpec, out: T.Buffer) -> None:
        self._corner = T.alloc_local(len(out.shape), "int32")
        self._unit, self._transposed = (
            MAX_ALIGNMENT // spec.epilogue.out.dtype.itemsize,
            spec.store.transposed,
        )

    def keep(self, place: Placement) -> None:
        for axis, index in enumerate((*place.matrix, place.row, place.column)):
            self._corner[axis] = index

    def advance(self, columns: int) -> None:
        self._corner[self._corner.shape[0] - 1] += columns

    def recall(self) -> Placement:
        # The maximum and the rounding change no value. They prove the corner aligned and not negative.
        *matrix, row, column = [T.max(self._corner[axis], 0) for axis in range(self._corner.shape[0])]
        if self._transposed:
            return Placement(matrix, row // self._unit * self._unit, column)
        return Placement(matrix, row, column // self._unit * self._unit)


class _DeferringWriter(Writer):
    """Keeps a tile's narrow results in registers, and sends them a chunk at a time during the next tile.

    All blocks finish their tiles together, and tensor cores would idle while L2 takes that burst.
    """

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        super().allocate(consumers, rows, buffers)
        dtype = self.epilogue.spec.out.dtype
        self._held = [T.alloc_fragment((rows, width), dtype) for _, width in self._chunks]
        self._place = HeldPlace(self._spec, self.epilogue.out)
        self._sent = T.alloc_var("int32", init=len(self._chunks))

    @T.macro
    def _write(
        self, epilogue: Epilogue, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar
    ) -> None:
        self.finish(consumer)
        row = work.row + first_row
        for held, (start, width) in zip(self._held, self._chunks, strict=True):
            epilogue.apply(
                acc(start, width), Placement(work.destination, row, work.column + start), into=held
            )
        self._place.keep(Placement(work.destination, row, work.column))
        self._sent = 0

    @T.macro
    def store_next_chunk(self, consumer: T.Scalar, k_tile: T.Scalar, k_tiles: T.Scalar) -> None:
        if self._sent < len(self._chunks) and k_tile >= self._sent * (k_tiles // len(self._chunks)):
            self._send_next(consumer)

    @T.macro
    def finish(self, consumer: T.Scalar) -> None:
        while self._sent < len(self._chunks):
            self._send_next(consumer)

    @T.macro
    def _send_next(self, consumer: T.Scalar) -> None:
        matrix, row, column, _ = self._place.recall()
        for number, (start, _) in enumerate(self._chunks):
            if self._sent == number:
                buffer = self._staging.buffer(number, consumer, wait=True)
                self._staging.copy(self._held[number], buffer)
                self._staging.send(buffer, (*matrix, row, column + start))
        self._sent += 1


class _SummingWriter(Writer):
    """Adds up the tiles of a cluster's blocks along K, and writes the chunks that fall to this one."""

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        super().allocate(consumers, rows, buffers)
        is_promoted = isinstance(self._spec.accumulate, Promote)
        self._exchange = Exchange(self._spec, dtypes.float32 if is_promoted else self._spec.accumulator)

    @T.macro
    def _write(
        self, epilogue: Epilogue, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar
    ) -> None:
        staging, row = self._staging, work.row + first_row
        for number in self._exchange.own_chunks(acc, consumer):
            start, width = self._chunks[number]
            place = Placement(work.destination, row, work.column + start)
            if staging.route == "direct":
                epilogue.apply(acc(start, width), place)
            else:
                if staging.route == "tma":
                    # Which chunks were stored before is not known until run time.
                    T.tma_store_wait(0)
                buffer = staging.buffer(number, consumer, wait=False)
                staging.finish(epilogue, acc(start, width), place, buffer)
                staging.send(buffer, (*work.destination, row, place.column))


class _PrefetchingWriter(Writer):
    """Has TMA bring each chunk of an epilogue input into the buffer from which the results then leave.

    The first chunks arrive while the tile is multiplied. Loads by the threads would come late, and each would
    touch eight cache lines, on the path that also feeds the tensor cores.
    """

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        super().allocate(consumers, rows, buffers)
        (self._name,) = self._spec.store.prefetched
        self._landed = T.alloc_barrier([1] * consumers * len(self._chunks))
        self._parity = T.alloc_var("int32")

    def prefetch(self, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        T.tma_store_wait(0)
        for slot in dict.fromkeys(self._staging.slots):
            self._request(self._staging.slots.index(slot), work, consumer, first_row)

    @T.macro
    def _write(
        self, epilogue: Epilogue, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar
    ) -> None:
        row, slots = work.row + first_row, self._staging.slots
        for number, (start, width) in enumerate(self._chunks):
            fragment, buffer = acc(start, width), self._staging.buffer(number, consumer, wait=False)
            T.mbarrier_wait_parity(self._landed[consumer * len(self._chunks) + number], self._parity)
            place = Placement(work.destination, row, work.column + start)
            epilogue.apply(fragment, place, into=buffer, fetched={self._name: buffer})
            self._staging.send(buffer, (*work.destination, row, work.column + start))
            if slots[number] in slots[number + 1 :]:
                T.tma_store_wait(0)
                self._request(slots.index(slots[number], number + 1), work, consumer, first_row)
        self._parity = self._parity ^ 1

    @T.macro
    def _request(self, number: int, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        landed = self._landed[consumer * len(self._chunks) + number]
        corner = (*work.destination, work.row + first_row, work.column + self._chunks[number][0])
        buffer = self._staging.buffer(number, consumer, wait=False)
        T.tma_copy(self.epilogue.tensors[self._name].buffer[corner], buffer, barrier=landed)
        if T.shuffle_elect(128):
            T.mbarrier_arrive(landed)


def clip_of(spec: GemmSpec, bounds: Bounds | None) -> _Clip | None:
    axis = spec.schedule.ragged_axis
    return None if bounds is None or axis == "k" else _Clip(-2 if axis == "m" else -1, bounds)


@functools.singledispatch
def special_writer(store: Store, spec: GemmSpec, sizes: Sizes) -> Writer | None:
    """That of a subclass of `Store`, which declares its own epilogue if it has one."""
    return None


def writer_for(spec: GemmSpec, epilogue: Epilogue, bounds: Bounds | None) -> Writer:
    tiling, clip, mirror = spec.tiling, clip_of(spec, bounds), None
    if spec.schedule.pattern.gram and spec.is_complex:
        mirror = _Mirror("conjugate", tiling.in_complex_numbers().square)
    elif spec.schedule.pattern.gram:
        mirror = _Mirror("transpose", tiling.square)
    if tiling.cluster_k > 1:
        return _SummingWriter(spec, epilogue, clip, mirror)
    if spec.store.prefetched:
        return _PrefetchingWriter(spec, epilogue, clip, mirror)
    return (_DeferringWriter if tiling.defer_store else Writer)(spec, epilogue, clip, mirror)
