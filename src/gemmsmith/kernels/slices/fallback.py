"""The fallback mask: the strips of rows of `a`, or columns of `b`, that float16 slices cannot hold.

A few blocks without a scale are summed natively. A strip with more is left to a second product, of bfloat16
slices. That depends on the strip alone, so a result's bits are the same when it is computed in panels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.kernels.slices.spec import BLOCK, STRIP
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import batch_sizes, declare, unravel

THREADS = 128
# A native block takes about this many times the time that bfloat16 slices would add to it.
_NATIVE_COST = 16


def kernel(batch_axes: int) -> T.PrimFunc:
    """`scales` is (*batch, lines, blocks along K). A strip that is left sets the mask and the flag."""

    @T.prim_func
    def fallback_mask() -> None:
        batch, (lines, depth) = batch_sizes("batch", batch_axes), T.dynamic("lines, depth")
        scales = declare("scales", TensorSpec(dtypes.float32, None, 4), (*batch, lines, depth))
        mask, flag = declare_mask("fallback_mask", batch), declare_flag()
        with T.Kernel(math.prod(mask.shape), threads=THREADS) as block:
            *matrix, strip = unravel(block, mask.shape)
            count, total = T.alloc_fragment(THREADS, T.int32), T.alloc_fragment(1, T.int32)
            T.clear(count)
            T.pdl_sync()
            T.pdl_trigger()
            for first in T.serial(0, depth, THREADS):
                for i in T.Parallel(THREADS):
                    for line in list(range(STRIP // BLOCK)):
                        scale = scales[(*matrix, strip * (STRIP // BLOCK) + line, first + i)]
                        count[i] += T.int32(scale == T.infinity(T.float32))
            T.reduce_sum(count, total)
            is_left = total[0] > T.max(STRIP // BLOCK * depth // _NATIVE_COST, 1)
            if T.get_thread_binding() == 0:
                mask[(*matrix, strip)] = T.int32(is_left)
                if is_left:
                    T.atomic_max(flag[0], 1)

    return fallback_mask


def declare_flag() -> Any:
    """Whether any strip is left to bfloat16 slices."""
    return T.parameter("fallback_flag", T.Tensor((1,), T.int32))


def declare_mask(name: str, batch: Sequence[T.Scalar]) -> T.Buffer:
    return declare(name, TensorSpec(dtypes.int32, -1, 4), (*batch, T.dynamic(f"{name}_strips")))
