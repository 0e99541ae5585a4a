"""Finishes a plain product whose K was cut: adds up the parts in a fixed order, and applies the epilogue."""

from __future__ import annotations

import math

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.config import EpilogueConfig, TensorForm
from gemmsmith.kernels.elements import MOST_BLOCKS, Tensor, converted, part_count, sizes, working_type
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.tensors import unravel

THREADS = 256
# The loads that a thread has in flight.
_AT_ONCE = 8


def kernel(config: EpilogueConfig, dtype: DType, rank: int, lanes: int) -> T.PrimFunc:
    """`partial` is (parts, elements of the result). Each element's parts are dealt out to `lanes` threads.

    Floats are added in float64, so that the number of parts adds no error to a float32 sum.
    """
    adder = working_type(dtype) if dtype.is_integer else dtypes.float64
    elements, components = THREADS // lanes, range(part_count(dtype))

    @T.prim_func
    def plain_gather() -> None:
        shape, (parts, count) = sizes("size", rank), T.dynamic("parts, count", "int64")
        partial = Tensor("partial", TensorForm(dtype, -1, dtype.itemsize), (parts, count))
        epilogue = Epilogue(config, shape)
        chunks = T.ceildiv(math.prod(shape), elements)
        blocks = T.min(chunks, MOST_BLOCKS)
        with T.Kernel(blocks, threads=THREADS) as block:
            lane, place = divmod(T.get_thread_binding(), elements)
            total = T.alloc_local(len(components), adder)
            shares = T.alloc_shared((len(components), lanes, elements), adder)
            T.pdl_sync()
            T.pdl_trigger()
            for chunk in T.serial(T.int64(block), chunks, T.max(blocks, 1)):
                element = chunk * elements + place
                T.clear(total)
                for first in T.serial(0, parts, lanes * _AT_ONCE):
                    for turn in T.unroll(_AT_ONCE):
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

    return plain_gather
