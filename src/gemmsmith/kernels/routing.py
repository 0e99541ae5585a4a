"""The passes around an expert layer: a counting sort of the tokens' choices, and a sum of picked rows.

Neither has an atomic, so their results do not depend on the order in which blocks run.

The sort cuts the ids into chunks. A block takes one chunk, and each of its threads one expert. `count` finds
how many of a chunk's ids are at most that expert. In `place`, chunk c's first id of expert e then goes to

    sum(counts[:c, e]) + sum(counts[c:, e - 1])

An id that names no expert counts as one more expert, after the last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.spec import ROUTING_THREADS as THREADS
from gemmsmith.kernels.spec import CombineSpec
from gemmsmith.kernels.tensors import declare

# The ids that are read from shared memory at a time, and the counts from global memory.
_IDS_AT_ONCE, _COUNTS_AT_ONCE = 16, 32


class _Chunks:
    """Declares `ids`, `experts`, and `chunk`, which is the number of ids in one."""

    def __init__(self, dtype: DType) -> None:
        self._ids = T.parameter("ids", T.StridedTensor(T.dynamic("count, per_token"), (None, None), dtype))
        self._choices, self.per_token = math.prod(self._ids.shape), T.max(self._ids.shape[1], 1)
        self.experts, self._length = T.parameter("experts", T.int32), T.parameter("chunk", T.int32)
        T.assume(self.experts >= 0)
        T.assume(self._length >= 1)
        self.count = T.max(T.ceildiv(self._choices, self._length), 1)
        self.grid = self.count, self.experts // THREADS + 1

    def declare_counts(self) -> T.Buffer:
        counts: T.Buffer = T.parameter("counts", T.Tensor(T.dynamic("chunks, buckets"), T.int32))
        return counts

    @T.macro
    def pieces(self, chunk: T.Scalar) -> Iterator[_Piece]:
        """Puts the chunk's ids into shared memory, one for each thread at a time."""
        thread, experts = T.get_thread_binding(), T.alloc_shared(THREADS, T.int32)
        stop = chunk * self._length + T.min(self._length, self._choices - chunk * self._length)
        for first in T.serial(chunk * self._length, stop, THREADS):
            given = T.uint64(self._ids[divmod(first + thread, self.per_token)]).named("id")
            expert = T.int32(T.min(given, T.uint64(self.experts)))
            expert = T.if_then_else(first + thread < stop, expert, T.max_value(T.int32)).named("expert")
            T.sync_threads()
            experts[thread] = expert
            T.sync_threads()
            yield _Piece(experts, T.min(stop - first, THREADS), first + thread, expert)


class _Piece(NamedTuple):
    experts: T.Buffer
    length: T.Scalar
    # This thread's id.
    choice: T.Scalar
    expert: T.Scalar

    @T.macro
    def read(self) -> Iterator[tuple[T.Scalar, T.Scalar]]:
        """Gives every thread the place and the expert of each id, and then some padding that exceeds all."""
        held = T.alloc_local(_IDS_AT_ONCE, T.int32)
        for start in T.serial(0, self.length, _IDS_AT_ONCE):
            for step in T.vectorized(_IDS_AT_ONCE):
                held[step] = self.experts[start + step]
            for step in T.unroll(_IDS_AT_ONCE):
                yield start + step, held[step]


def count(dtype: DType) -> T.PrimFunc:
    @T.prim_func
    def route_count() -> None:
        chunks = _Chunks(dtype)
        counts = chunks.declare_counts()
        with T.Kernel(*chunks.grid, threads=THREADS) as (chunk, block):
            own, total = block * THREADS + T.get_thread_binding(), T.alloc_var("int32")
            T.pdl_sync()
            T.pdl_trigger()
            for piece in chunks.pieces(chunk):
                for _, expert in piece.read():
                    total += T.int32(expert <= own)
            counts[chunk, own] = total

    return route_count


def place(dtype: DType, is_counted: bool) -> T.PrimFunc:
    """Writes the sections of a `core.routing.Routing`. Unless they are counted, the ids are one chunk."""

    @T.prim_func
    def route() -> None:
        chunks = _Chunks(dtype)
        counts = chunks.declare_counts() if is_counted else None
        groups, choices = T.dynamic("groups, choices")
        ends = T.parameter("ends", T.Tensor((groups,), T.int32))
        tokens, order, places = (
            T.parameter(name, T.Tensor((choices,), T.int32)) for name in ("tokens", "order", "places")
        )
        with T.Kernel(*chunks.grid, threads=THREADS) as (chunk, block):
            thread = T.get_thread_binding()
            own = block * THREADS + thread
            slot, slots = T.alloc_var("int32"), T.alloc_shared(THREADS, T.int32)
            T.pdl_sync()
            T.pdl_trigger()
            if counts is None:
                for piece in chunks.pieces(chunk):
                    for _, expert in piece.read():
                        slot += T.int32(expert < own)
            else:
                held = T.alloc_local(_COUNTS_AT_ONCE, T.int32)
                for first in T.serial(0, chunks.count, _COUNTS_AT_ONCE):
                    for step in T.unroll(_COUNTS_AT_ONCE):
                        held[step] = counts[first + step, own - T.int32(first + step >= chunk)]
                    for step in T.unroll(_COUNTS_AT_ONCE):
                        slot += held[step]
            for piece in chunks.pieces(chunk):
                # An id goes to its expert's next slot, plus the number of equal ids before it in the piece.
                slots[thread], rank = slot, T.alloc_var("int32")
                for place, expert in piece.read():
                    rank += T.int32((expert == piece.expert) & (place < thread))
                    slot += T.int32(expert == own)
                T.sync_threads()
                if piece.expert // THREADS == block:
                    row = (slots[piece.expert % THREADS] + rank).named("row")
                    is_routed = piece.expert < chunks.experts
                    places[piece.choice] = T.if_then_else(is_routed, row, -1)
                    order[row] = T.if_then_else(is_routed, piece.choice, -1)
                    tokens[row] = T.if_then_else(is_routed, piece.choice // chunks.per_token, -1)
            # The last chunk's ids end where the expert's do.
            if chunk == chunks.count - 1:
                ends[own] = slot

    return route


def combine(spec: CombineSpec) -> T.PrimFunc:
    """`out[t]` is the sum over j of `weights[t, j] * rows[places[t, j]]`, in that order.

    A place outside `rows` adds nothing, whatever its weight is.
    """
    run, at_once = spec.run, spec.at_once

    @T.prim_func
    def combine() -> None:
        count, terms, length = T.dynamic("count, terms, length")
        width = T.dynamic("width", multiple_of=run)
        rows, out = declare("rows", spec.rows, (length, width)), declare("out", spec.out, (count, width))
        places = T.parameter("places", T.StridedTensor((count, terms), (None, None), T.int32))
        weights = None if spec.weights is None else declare("weights", spec.weights, (count, terms))
        pieces = T.max(T.ceildiv(width, spec.lanes * run), 1)
        with T.Kernel(T.ceildiv(count, THREADS // spec.lanes) * pieces, threads=THREADS) as block:
            seat, lane = divmod(T.get_thread_binding(), spec.lanes)
            row = block // pieces * (THREADS // spec.lanes) + seat
            column = (block % pieces * spec.lanes + lane) * run
            picked, factors = T.alloc_local(at_once, T.int32), T.alloc_local(at_once, spec.accumulator)
            held, total = T.alloc_local((at_once, run), rows.dtype), T.alloc_local(run, spec.accumulator)
            T.clear(total)
            T.pdl_sync()
            T.pdl_trigger()
            for first in T.serial(0, terms, at_once):
                for term in T.unroll(at_once):
                    picked[term] = T.if_then_else(first + term < terms, places[row, first + term], -1)
                    factors[term] = 1 if weights is None else weights[row, first + term]
                for term in T.unroll(at_once):
                    for j in T.vectorized(run):
                        held[term, j] = rows[picked[term], column + j]
                for term in T.unroll(at_once):
                    factor = T.if_then_else((picked[term] >= 0) & (picked[term] < length), factors[term], 0)
                    for j in T.unroll(run):
                        value = T.cast(held[term, j], spec.accumulator)
                        total[j] = T.fma(-factor if spec.negated else factor, value, total[j])
            for j in T.vectorized(run):
                out[row, column + j] = total[j]

    return combine
