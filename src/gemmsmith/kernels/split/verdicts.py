"""Judges each band of rows of `a`, or columns of `b`, by how many of its blocks float16 pieces cannot hold.

A few such blocks are summed natively. A band with more is left to a second product, of bfloat16 pieces. The
verdict depends on the band alone, so a result's bits are the same when it is computed in panels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.gemm.schedule import Schedule, Work
from gemmsmith.kernels.split.config import BAND, BLOCK
from gemmsmith.kernels.tensors import batch_sizes, broadcast, declare, unravel

THREADS = 128
# A native block takes about this many times the time that bfloat16 pieces would add to it.
_NATIVE_COST = 16


def kernel(batch_axes: int) -> T.PrimFunc:
    """`scales` is (*batch, lines, blocks along K). A band that is left sets its verdict and the `alarm`."""

    @T.prim_func
    def judge() -> None:
        batch, (lines, depth) = batch_sizes("batch", batch_axes), T.dynamic("lines, depth")
        scales = declare("scales", TensorForm(dtypes.float32, None, 4), (*batch, lines, depth))
        verdicts, alarm = _declare_verdicts("verdicts", batch), declare_alarm()
        with T.Kernel(math.prod(verdicts.shape), threads=THREADS) as block:
            *matrix, band = unravel(block, verdicts.shape)
            count, total = T.alloc_fragment(THREADS, T.int32), T.alloc_fragment(1, T.int32)
            T.clear(count)
            T.pdl_sync()
            T.pdl_trigger()
            for first in T.serial(0, depth, THREADS):
                for i in T.Parallel(THREADS):
                    for line in list(range(BAND // BLOCK)):
                        scale = scales[(*matrix, band * (BAND // BLOCK) + line, first + i)]
                        count[i] += T.int32(scale == T.infinity(T.float32))
            T.reduce_sum(count, total)
            is_left = total[0] > T.max(BAND // BLOCK * depth // _NATIVE_COST, 1)
            if T.get_thread_binding() == 0:
                verdicts[(*matrix, band)] = T.int32(is_left)
                if is_left:
                    T.atomic_max(alarm[0], 1)

    return judge


def declare_alarm() -> Any:
    """Whether any band is left to bfloat16 pieces."""
    return T.parameter("alarm", T.Tensor((1,), T.int32))


def _declare_verdicts(name: str, batch: Sequence[T.Scalar]) -> T.Buffer:
    return declare(name, TensorForm(dtypes.int32, -1, 4), (*batch, T.dynamic(f"{name}_bands")))


class JudgedSchedule:
    """The tiles that lie in a band that was left, or else the others.

    Declares `a_verdicts`, `b_verdicts` and `alarm`.
    """

    def __init__(
        self, whole: Schedule, a_batch: Sequence[T.Scalar], b_batch: Sequence[T.Scalar], takes_left: bool
    ) -> None:
        self._whole, self._takes_left = whole, takes_left
        self._a, self._b = _declare_verdicts("a_verdicts", a_batch), _declare_verdicts("b_verdicts", b_batch)
        self._alarm = declare_alarm()

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        T.pdl_sync()
        is_any_left = self._alarm[0] != 0
        if is_any_left or not self._takes_left:
            for work in self._whole.tiles(cluster, clusters, rank):
                is_left = T.alloc_var(T.int32)
                if is_any_left:
                    is_left = clamped(self._a, (*work.batch, work.row // BAND)) | clamped(
                        self._b, (*work.batch, work.column // BAND)
                    )
                if is_left == int(self._takes_left):
                    yield work


def clamped(tensor: T.Buffer, index: Sequence[T.Scalar]) -> Any:
    """An axis of length one is broadcast, and a tile beyond the result's edge takes the last entry."""
    return tensor[broadcast(index, tensor.shape)]
