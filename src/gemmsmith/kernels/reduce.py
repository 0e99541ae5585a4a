"""The second kernel of split-K: adds up the partial sums in a fixed order, and applies the epilogue."""

from __future__ import annotations

import math

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.spec import (
    EpilogueSpec,
    RaggedSpec,
    TensorSpec,
)
from gemmsmith.kernels.tensors import (
    MOST_BLOCKS,
    Tensor,
    batch_sizes,
    converted,
    declare,
    part_count,
    sizes,
    unravel,
    working_type,
)

THREADS = 128
# The neighbouring columns that one thread sums, and the splits that it has in flight.
RUN = 4
SPLITS_AT_ONCE = 8

_SIMT_THREADS = 256


def splitk_reduce(
    spec: EpilogueSpec,
    accumulator: DType,
    batch_axes: int,
    adder: DType | None = None,
    ragged: RaggedSpec | None = None,
) -> T.PrimFunc:
    """For the tensor-core GEMM. `partial` is (splits, *batch, M, N).

    Its N is rounded up to a multiple of `RUN`. Splits are added in the type `adder`, or else in their own.
    """

    @T.prim_func
    def splitk_reduce() -> None:
        splits, m, n = T.dynamic("splits, M, N")
        batch, padded = batch_sizes("batch", batch_axes), T.dynamic("padded", multiple_of=RUN)
        partial = declare("partial", TensorSpec(accumulator, -1, 16), (splits, *batch, m, padded))
        epilogue = Epilogue(spec, (*batch, m, n))
        runs = (*batch, m, padded // RUN)
        with T.Kernel(T.ceildiv(math.prod(runs), THREADS), threads=THREADS) as block:
            terms, acc = (
                T.alloc_local((SPLITS_AT_ONCE, RUN), accumulator),
                T.alloc_local(RUN, adder or accumulator),
            )
            *row, run = unravel(block * THREADS + T.get_thread_binding(), runs)
            T.clear(acc)
            T.pdl_sync()
            T.pdl_trigger()
            for first in T.serial(0, splits, SPLITS_AT_ONCE):
                for split in T.unroll(SPLITS_AT_ONCE):
                    for j in T.vectorized(RUN):
                        terms[split, j] = partial[(first + split, *row, run * RUN + j)]
                for split in T.unroll(SPLITS_AT_ONCE):
                    for j in T.unroll(RUN):
                        acc[j] += terms[split, j]
            for j in T.vectorized(RUN):
                epilogue.store(acc[j], (*row, run * RUN + j))

    return splitk_reduce


def simt_reduce(spec: EpilogueSpec, dtype: DType, rank: int, lanes: int) -> T.PrimFunc:
    """For the SIMT product. `partial` is (splits, elements of the result).

    Each element's splits are dealt out to `lanes` threads. Floats are added in float64, so that the number of
    splits adds no error to a float32 sum.
    """
    adder = working_type(dtype) if dtype.is_integer else dtypes.float64
    elements, components = _SIMT_THREADS // lanes, range(part_count(dtype))

    @T.prim_func
    def simt_reduce() -> None:
        shape, (splits, count) = sizes("size", rank), T.dynamic("splits, count", "int64")
        partial = Tensor("partial", TensorSpec(dtype, -1, dtype.itemsize), (splits, count))
        epilogue = Epilogue(spec, shape)
        chunks = T.ceildiv(math.prod(shape), elements)
        blocks = T.min(chunks, MOST_BLOCKS)
        with T.Kernel(blocks, threads=_SIMT_THREADS) as block:
            lane, place = divmod(T.get_thread_binding(), elements)
            total = T.alloc_local(len(components), adder)
            shares = T.alloc_shared((len(components), lanes, elements), adder)
            T.pdl_sync()
            T.pdl_trigger()
            for chunk in T.serial(T.int64(block), chunks, T.max(blocks, 1)):
                element = chunk * elements + place
                T.clear(total)
                for first in T.serial(0, splits, lanes * SPLITS_AT_ONCE):
                    for turn in T.unroll(SPLITS_AT_ONCE):
                        for c, term in enumerate(partial.read((first + turn * lanes + lane, element))):
                            total[c] += T.cast(term, adder)
                if lanes > 1:
                    for c in list(components):
                        shares[c, lane, place] = total[c]
                    T.sync_threads()
                    if lane == 0:
                        for other in T.serial(1, lanes):
                            for c in list(components):
                                total[c] += shares[c, other, place]
                    T.sync_threads()
                if lane == 0 and element < count:
                    number = converted([total[c] for c in components], real_part(dtype))
                    epilogue.store(number, unravel(element, shape))

    return simt_reduce
