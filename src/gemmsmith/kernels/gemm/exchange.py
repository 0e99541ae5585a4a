"""Split-K within a cluster: the blocks along K add up their tiles through distributed shared memory.

It is a reduce-scatter. Each chunk of a consumer's tile is finished by one block, and the others send theirs
from registers into its inbox. The sum goes in the order of K, whichever block takes it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.gemm.spec import WARPGROUP, GemmSpec
from gemmsmith.language import internal

_WARPS = WARPGROUP // 32


class Exchange:
    """The inboxes and their barriers. It is made inside the kernel, and each consumer runs it on its own.

    A consumer's inbox is `full` when all that it finishes has landed, and it may send when all are `empty`.
    """

    def __init__(self, spec: GemmSpec, dtype: DType) -> None:
        self._tiling, self._blocks = spec.tiling, spec.tiling.cluster_k
        self._chunks, self._shape = spec.store.chunks(spec), spec.store.inbox_shape(spec)
        # Flat, so that it is not swizzled.
        self._inbox = T.alloc_shared(math.prod(self._shape), dtype)
        self._full = T.alloc_barrier([_WARPS] * self._shape[0])
        self._empty = T.alloc_barrier([_WARPS * min(self._blocks, len(self._chunks))] * self._shape[0])
        self._tiles = T.alloc_var("int32")

    @T.macro
    def own_chunks(self, acc: Callable[[int, int], T.Buffer], consumer: T.Scalar) -> Iterator[int]:
        """The numbers of the chunks that this block finishes, each once `acc` holds its whole sum."""
        split, place = divmod(T.block_rank_in_cluster(), self._tiling.cluster_tiles)
        lane, owners = (
            T.get_thread_binding() % 32,
            [(consumer + n) % self._blocks for n in range(len(self._chunks))],
        )
        columns = sum(
            T.int32(owner == split) * width for owner, (_, width) in zip(owners, self._chunks, strict=True)
        )
        if lane == 0:
            share = 4 * (self._blocks - 1) * self._tiling.consumer_rows // _WARPS
            T.mbarrier_arrive_expect_tx(self._full[consumer], columns * share)
        if self._tiles > 0:
            # Not sooner, since after the last tile the others may have gone. A block that finishes nothing
            # could run a whole tile ahead, so it takes no part.
            if lane < self._blocks and columns > 0:
                T.mbarrier_arrive(self._empty[consumer], lane * self._tiling.cluster_tiles + place)
            T.mbarrier_wait_parity(self._empty[consumer], (self._tiles & 1) ^ 1)
        for number, owner in enumerate(owners):
            if owner != split:
                self._send(
                    acc(*self._chunks[number]), number, consumer, self._sender(split, owner), owner, place
                )
        T.mbarrier_wait_parity(self._full[consumer], self._tiles & 1)
        for number, owner in enumerate(owners):
            if owner == split:
                self._add(acc(*self._chunks[number]), number, consumer, split)
                yield number
        T.sync_threads()
        self._tiles += 1

    def _send(
        self,
        chunk: T.Buffer,
        number: int,
        consumer: T.Scalar,
        sender: T.Scalar,
        owner: T.Scalar,
        place: T.Scalar,
    ) -> None:
        rank = owner * self._tiling.cluster_tiles + place
        for i, j in T.Parallel(*chunk.shape):
            slot = self._inbox[self._index(consumer, number, sender, i, j)]
            internal.store_remote(slot, chunk[i, j], rank, self._full[consumer])

    def _add(self, chunk: T.Buffer, number: int, consumer: T.Scalar, own: T.Scalar) -> None:
        for i, j in T.Parallel(*chunk.shape):
            others = [
                self._inbox[self._index(consumer, number, sender, i, j)].named("partial")
                for sender in range(self._blocks - 1)
            ]
            chunk[i, j] = functools.reduce(operator.add, self._in_order(chunk[i, j], others, own))

    def _in_order(self, mine: Any, others: list[Any], own: T.Scalar) -> list[Any]:
        """With this block's term in its place. The first two commute."""
        terms = [others[0]]
        for split in range(1, self._blocks):
            term = others[split] if split < len(others) else mine
            if split < len(others):
                term = T.if_then_else(own <= split, mine, term)
            terms.append(term if split == 1 else T.if_then_else(own < split, others[split - 1], term))
        return terms

    def _sender(self, split: T.Scalar, owner: T.Scalar) -> Any:
        """The owner has no place in its own inbox."""
        return split - T.int32(split > owner)

    def _index(self, consumer: T.Scalar, number: int, sender: T.Scalar, i: T.Value, j: T.Value) -> Any:
        """In the order of wgmma's accumulators, so that a warp moves 512 consecutive bytes at a time."""
        _, slots, senders, size = self._shape
        start = ((consumer * slots + number // self._blocks) * senders + sender) * size
        piece = j // 8 * (self._tiling.consumer_rows // 64) + i // 64
        thread = i % 64 // 16 * 32 + i % 8 * 4 + j % 8 // 2
        return start + (piece * WARPGROUP + thread) * 4 + i % 16 // 8 * 2 + j % 2
