"""The tile language's meaning in NumPy: one thread, float64 tiles, and no compiler."""

from __future__ import annotations

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np

MARGIN = 400


class Global:
    """A matrix, or a stack of them, inside a margin that reads as zero and is cut off afterwards."""

    def __init__(self, array: np.ndarray) -> None:
        self._padded = np.pad(array.astype(np.float64), [(0, 0)] * (array.ndim - 2) + [(MARGIN, MARGIN)] * 2)

    def __getitem__(self, key):
        return self._padded[self._moved(key)]

    def __setitem__(self, key, value):
        self._padded[self._moved(key)] = value

    def content(self) -> np.ndarray:
        return self._padded[..., MARGIN:-MARGIN, MARGIN:-MARGIN]

    @staticmethod
    def _moved(key):
        moved = (
            slice(k.start + MARGIN, k.stop + MARGIN) if isinstance(k, slice) else k + MARGIN for k in key[-2:]
        )
        return (*key[:-2], *moved)


class _AnyThread:
    """Meets every condition, so that each role runs in turn."""

    def __lt__(self, other):
        return True

    __ge__ = __lt__


def _copy(source, destination):
    destination[...] = source.reshape(destination.shape)


def _gemm(a, b, c, transpose_a, transpose_b, policy, clear_accum):
    c[...] = (a.T if transpose_a else a) @ (b.T if transpose_b else b) + (0 if clear_accum else c)


def _reduction(fold, prepare=np.asarray):
    def reduce(source, out, dim, clear):
        folded = fold.reduce(prepare(source), axis=dim)
        out[...] = folded if clear else fold(out, folded)

    return reduce


def _update(fold):
    return lambda destination, source: _copy(fold(destination, source), destination)


def _scan(fold):
    def scan(source, out, dim, reverse):
        flip = (lambda array: np.flip(array, dim)) if reverse else np.asarray
        out[...] = flip(fold.accumulate(flip(source), dim))

    return scan


def _shuffle(source_of):
    """Values come as a row for each warp. A lane whose source lies outside its group keeps its own."""

    def shuffle(values, distance, width):
        lane = np.arange(32)
        source = source_of(lane % width, distance)
        return np.where(
            (source >= 0) & (source < width), values[:, lane - lane % width + source % width], values
        )

    return shuffle


def _over_warp(fold):
    return lambda values: fold(values, axis=1, keepdims=True)


def _im2col(images, tile, row, column, kernel, stride, dilation, pad):
    padded, reach = np.pad(images, [(0, 0), (pad, pad), (pad, pad), (0, 0)]), (kernel - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (reach, reach), axis=(1, 2))
    taps = windows[:, ::stride, ::stride, :, ::dilation, ::dilation].transpose(0, 1, 2, 4, 5, 3)
    m, n = tile.shape
    matrix = Global(taps.reshape(-1, kernel * kernel * images.shape[-1]))
    tile[...] = matrix[row * m : row * m + m, column * n : column * n + n]


def _assert(condition):
    assert condition


def _parallel(*extents):
    return itertools.product(*map(range, extents)) if len(extents) > 1 else range(*extents)


def _nothing(*arguments, **options):
    return None


def language(block: int) -> SimpleNamespace:
    """What `T` is for one block."""
    return SimpleNamespace(
        **dict.fromkeys(
            ("Tensor", "dynamic", "int32", "alloc_barrier", "fence_proxy_async", "mbarrier_arrive"), _nothing
        ),
        **dict.fromkeys(
            ("alloc_shared", "alloc_fragment", "alloc_tmem"), lambda shape, dtype: np.full(shape, np.nan)
        ),
        mbarrier_wait_parity=_nothing,
        prim_func=lambda function: function,
        Kernel=lambda blocks, threads: contextlib.nullcontext(block),
        get_thread_binding=_AnyThread,
        serial=range,
        unroll=range,
        Pipelined=lambda stop, num_stages: range(stop),
        Parallel=_parallel,
        copy=_copy,
        fill=lambda tile, value: tile.fill(value),
        gemm=_gemm,
        reduce_sum=_reduction(np.add),
        reduce_max=_reduction(np.maximum),
        reduce_min=_reduction(np.minimum),
        reduce_absmax=_reduction(np.maximum, np.abs),
        atomic_add=_update(np.add),
        atomic_max=_update(np.maximum),
        atomic_min=_update(np.minimum),
        cast=lambda value, dtype: int(value),
        max=max,
        min=min,
        alloc_reducer=lambda shape, dtype, fold: np.full(shape, np.nan),
        cumsum=_scan(np.add),
        cummax=_scan(np.maximum),
        shfl_sync=_shuffle(lambda lane, source: 0 * lane + source),
        shfl_xor=_shuffle(np.bitwise_xor),
        shfl_up=_shuffle(np.subtract),
        shfl_down=_shuffle(np.add),
        warp_reduce_sum=_over_warp(np.sum),
        warp_reduce_max=_over_warp(np.max),
        warp_reduce_min=_over_warp(np.min),
        any_sync=_over_warp(np.any),
        all_sync=_over_warp(np.all),
        ballot_sync=lambda tests: (tests << np.arange(32)).sum(axis=1, keepdims=True),
        reshape=lambda tensor, shape: tensor.content().reshape(shape),
        im2col=_im2col,
        device_assert=_assert,
        if_then_else=lambda condition, a, b: a if condition else b,
    )
