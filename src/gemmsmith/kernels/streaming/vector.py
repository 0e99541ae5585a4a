"""A matrix times a few vectors. The matrix goes from global memory straight to registers, once.

Neighbouring threads follow the matrix's contiguous axis: they are the lanes of one group if that is K, and
the same lane of neighbouring groups if it is M. Every sum is made in an order that depends only on the
configuration.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.elements import working_type
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.streaming.config import EXACT_WIDTH, VectorConfig
from gemmsmith.kernels.streaming.registers import add_product, fetch, zeros
from gemmsmith.kernels.tensors import batch_sizes, declare, unravel

# The second kernel's threads, and the partial sums that each has in flight.
_GATHERERS, _AT_ONCE = 128, 4


class _Shares:
    """Declares the sizes of the result, and shares its rows out among the groups of all blocks."""

    def __init__(self, config: VectorConfig) -> None:
        self._config = config
        self.batch = batch_sizes("batch", config.product.batch_axes)
        self.m = T.dynamic("M", multiple_of=config.rows if config.along_m else 1)
        self.n = config.width if config.width <= EXACT_WIDTH else T.dynamic("N")
        self._tasks = (*self.batch, T.ceildiv(self.m, config.rows))
        self.blocks = T.ceildiv(math.prod(self._tasks), config.groups)

    def first_row(self, block: T.Scalar, group: T.Scalar) -> tuple[T.Scalar, ...]:
        """The indices of a group's matrix, and then of its first row."""
        *matrix, number = unravel(block * self._config.groups + group, self._tasks)
        return (*matrix, number * self._config.rows)

    def epilogue(self) -> Epilogue:
        return Epilogue(self._config.product.epilogue, (*self.batch, self.m, self.n))

    def store(self, epilogue: Epilogue, block: T.Scalar, totals: T.Buffer) -> None:
        config = self._config
        for result in T.Parallel(config.results):
            group, row, column = unravel(result, (config.groups, config.rows, config.width))
            *matrix, first = self.first_row(block, group)
            epilogue.store(T.cast(totals[result], config.product.accumulator), (*matrix, first + row, column))


def _declare_partial(config: VectorConfig) -> Any:
    shape = (*T.dynamic("parts, blocks"), config.results)
    return T.parameter("partial", T.Tensor(shape, working_type(config.product.accumulator), 16))


def _add_step(
    config: VectorConfig,
    a: T.Buffer,
    b: T.Buffer,
    sums: T.Buffer,
    first_row: Sequence[T.Scalar],
    first: T.Scalar,
) -> None:
    """All of a step's loads are started before any is used."""
    product, (*matrix, row) = config.product, first_row

    def fetch_chunk(start: T.Scalar) -> tuple[T.Buffer, T.Buffer]:
        x = fetch(product.a, config.rows, config.run, lambda i, k: a[*matrix, row + i, start + k])
        return x, fetch(product.b, config.run, config.width, lambda k, j: b[*matrix, start + k, j])

    for x, y in [fetch_chunk(first + chunk * config.lanes * config.run) for chunk in range(config.chunks)]:
        add_product(x, y, sums)


def _across_lanes(config: VectorConfig, sums: T.Buffer, group: T.Scalar, lane: T.Scalar) -> T.Buffer:
    """The block's results, as a fragment. Neighbouring threads write neighbouring words of shared memory."""
    each, totals = config.rows * config.width, T.alloc_fragment(config.results, sums.dtype)
    if config.along_m:
        terms = T.alloc_shared((config.lanes, config.results), sums.dtype)
        own = T.view(terms, (config.lanes, config.groups, each))[lane, group, :]
    else:
        terms = T.alloc_shared((config.results, config.lanes), sums.dtype)
        own = T.view(terms, (config.groups, each, config.lanes))[group, :, lane]
    for number in T.vectorized(each):
        own[number] = sums[divmod(number, config.width)]
    if config.along_m and config.results >= config.lanes:
        T.clear(totals)
        for result in T.Parallel(config.results):
            for other in T.serial(config.lanes):
                totals[result] += terms[other, result]
    else:
        T.reduce_sum(terms, totals, 0 if config.along_m else 1)
    return totals


def _stream(config: VectorConfig) -> T.PrimFunc:
    """Each block along the grid's second axis takes `steps` steps of K."""
    product = config.product

    @T.prim_func
    def vector() -> None:
        shares, k = _Shares(config), T.dynamic("K", multiple_of=config.run)
        a = declare("a", product.a, (*shares.batch, shares.m, k))
        b = declare("b", product.b, (*shares.batch, k, shares.n))
        target: Any = _declare_partial(config) if config.split else shares.epilogue()
        steps = T.parameter("steps", T.int32)
        T.assume(steps > 0)
        parts = target.shape[0] if config.split else 1
        with T.Kernel(shares.blocks, parts, threads=config.groups * config.lanes) as (block, part):
            thread = T.get_thread_binding()
            group, lane = (
                divmod(thread, config.groups)[::-1] if config.along_m else divmod(thread, config.lanes)
            )
            first_row = shares.first_row(block, group)
            sums = zeros(product.accumulator, config.rows, config.width)
            T.pdl_sync()
            T.pdl_trigger()
            for step in T.serial(steps):
                _add_step(
                    config, a, b, sums, first_row, (part * steps + step) * config.step + lane * config.run
                )
            totals = _across_lanes(config, sums, group, lane)
            if config.split:
                T.copy(totals, target[part, block, :])
            else:
                shares.store(target, block, totals)

    return vector


def _gather(config: VectorConfig) -> T.PrimFunc:
    """Adds up the parts' sums. A few results may have hundreds of them, so threads share those out too."""
    lanes = max(_GATHERERS // config.results, 1) * _AT_ONCE

    @T.prim_func
    def vector_gather() -> None:
        shares, partial = _Shares(config), _declare_partial(config)
        epilogue = shares.epilogue()
        with T.Kernel(shares.blocks, threads=_GATHERERS) as block:
            terms = T.alloc_fragment((lanes, config.results), partial.dtype)
            totals = T.alloc_fragment(config.results, partial.dtype)
            T.clear(terms)
            T.pdl_sync()
            T.pdl_trigger()
            for first in T.serial(0, partial.shape[0], lanes):
                for lane, result in T.Parallel(lanes, config.results):
                    terms[lane, result] += partial[first + lane, block, result]
            T.reduce_sum(terms, totals, 0)
            shares.store(epilogue, block, totals)

    return vector_gather


def kernel(config: VectorConfig, gathers: bool = False) -> T.PrimFunc:
    return _gather(config) if gathers else _stream(config)
