"""gemv: a matrix times a few vectors. The matrix goes from global memory straight to registers, once.

Neighbouring threads follow the matrix's contiguous axis: they are the lanes of one group if that is K, and
the same lane of neighbouring groups if it is M. Every sum is made in an order that depends only on the
spec.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.simt import add_product, fetch, zeros
from gemmsmith.kernels.spec import EXACT_WIDTH, GemvSpec
from gemmsmith.kernels.tensors import batch_sizes, declare, unravel, working_type

# The second kernel's threads, and the partial sums that each has in flight.
_REDUCE_THREADS, _AT_ONCE = 128, 4


class _Shares:
    """Declares the sizes of the result, and shares its rows out among the groups of all blocks."""

    def __init__(self, spec: GemvSpec) -> None:
        self._spec = spec
        self.batch = batch_sizes("batch", spec.product.batch_axes)
        self.m = T.dynamic("M", multiple_of=spec.rows if spec.along_m else 1)
        self.n = spec.width if spec.width <= EXACT_WIDTH else T.dynamic("N")
        self._tasks = (*self.batch, T.ceildiv(self.m, spec.rows))
        self.blocks = T.ceildiv(math.prod(self._tasks), spec.groups)

    def first_row(self, block: T.Scalar, group: T.Scalar) -> tuple[T.Scalar, ...]:
        """The indices of a group's matrix, and then of its first row."""
        *matrix, number = unravel(block * self._spec.groups + group, self._tasks)
        return (*matrix, number * self._spec.rows)

    def epilogue(self) -> Epilogue:
        return Epilogue(self._spec.product.epilogue, (*self.batch, self.m, self.n))

    def store(self, epilogue: Epilogue, block: T.Scalar, totals: T.Buffer) -> None:
        spec = self._spec
        for result in T.Parallel(spec.results):
            group, row, column = unravel(result, (spec.groups, spec.rows, spec.width))
            *matrix, first = self.first_row(block, group)
            epilogue.store(T.cast(totals[result], spec.product.accumulator), (*matrix, first + row, column))


def _declare_partial(spec: GemvSpec) -> Any:
    shape = (*T.dynamic("splits, blocks"), spec.results)
    return T.parameter("partial", T.Tensor(shape, working_type(spec.product.accumulator), 16))


def _add_step(
    spec: GemvSpec,
    a: T.Buffer,
    b: T.Buffer,
    acc: T.Buffer,
    first_row: Sequence[T.Scalar],
    first: T.Scalar,
) -> None:
    """All of a step's loads are started before any is used."""
    product, (*matrix, row) = spec.product, first_row

    def fetch_chunk(start: T.Scalar) -> tuple[T.Buffer, T.Buffer]:
        x = fetch(product.a, spec.rows, spec.run, lambda i, k: a[*matrix, row + i, start + k])
        return x, fetch(product.b, spec.run, spec.width, lambda k, j: b[*matrix, start + k, j])

    for x, y in [fetch_chunk(first + chunk * spec.lanes * spec.run) for chunk in range(spec.chunks)]:
        add_product(x, y, acc)


def _across_lanes(spec: GemvSpec, acc: T.Buffer, group: T.Scalar, lane: T.Scalar) -> T.Buffer:
    """The block's results, as a fragment. Neighbouring threads write neighbouring words of shared memory."""
    each, totals = spec.rows * spec.width, T.alloc_fragment(spec.results, acc.dtype)
    if spec.along_m:
        terms = T.alloc_shared((spec.lanes, spec.results), acc.dtype)
        own = T.view(terms, (spec.lanes, spec.groups, each))[lane, group, :]
    else:
        terms = T.alloc_shared((spec.results, spec.lanes), acc.dtype)
        own = T.view(terms, (spec.groups, each, spec.lanes))[group, :, lane]
    for number in T.vectorized(each):
        own[number] = acc[divmod(number, spec.width)]
    if spec.along_m and spec.results >= spec.lanes:
        T.clear(totals)
        for result in T.Parallel(spec.results):
            for other in T.serial(spec.lanes):
                totals[result] += terms[other, result]
    else:
        T.reduce_sum(terms, totals, 0 if spec.along_m else 1)
    return totals


def _stream(spec: GemvSpec) -> T.PrimFunc:
    """Each block along the grid's second axis takes `steps` steps of K."""
    product = spec.product

    @T.prim_func
    def gemv() -> None:
        shares, k = _Shares(spec), T.dynamic("K", multiple_of=spec.run)
        a = declare("a", product.a, (*shares.batch, shares.m, k))
        b = declare("b", product.b, (*shares.batch, k, shares.n))
        target: Any = _declare_partial(spec) if spec.split_k else shares.epilogue()
        steps = T.parameter("steps", T.int32)
        T.assume(steps > 0)
        splits = target.shape[0] if spec.split_k else 1
        with T.Kernel(shares.blocks, splits, threads=spec.groups * spec.lanes) as (block, split):
            thread = T.get_thread_binding()
            group, lane = divmod(thread, spec.groups)[::-1] if spec.along_m else divmod(thread, spec.lanes)
            first_row = shares.first_row(block, group)
            acc = zeros(product.accumulator, spec.rows, spec.width)
            T.pdl_sync()
            T.pdl_trigger()
            for step in T.serial(steps):
                _add_step(spec, a, b, acc, first_row, (split * steps + step) * spec.step + lane * spec.run)
            totals = _across_lanes(spec, acc, group, lane)
            if spec.split_k:
                T.copy(totals, target[split, block, :])
            else:
                shares.store(target, block, totals)

    return gemv


def _reduce(spec: GemvSpec) -> T.PrimFunc:
    """Adds up the splits' sums. A few results may have hundreds of them, so threads share those out too."""
    lanes = max(_REDUCE_THREADS // spec.results, 1) * _AT_ONCE

    @T.prim_func
    def gemv_reduce() -> None:
        shares, partial = _Shares(spec), _declare_partial(spec)
        epilogue = shares.epilogue()
        with T.Kernel(shares.blocks, threads=_REDUCE_THREADS) as block:
            terms = T.alloc_fragment((lanes, spec.results), partial.dtype)
            totals = T.alloc_fragment(spec.results, partial.dtype)
            T.clear(terms)
            T.pdl_sync()
            T.pdl_trigger()
            for first in T.serial(0, partial.shape[0], lanes):
                for lane, result in T.Parallel(lanes, spec.results):
                    terms[lane, result] += partial[first + lane, block, result]
            T.reduce_sum(terms, totals, 0)
            shares.store(epilogue, block, totals)

    return gemv_reduce


def kernel(spec: GemvSpec, reduces: bool = False) -> T.PrimFunc:
    return _reduce(spec) if reduces else _stream(spec)
