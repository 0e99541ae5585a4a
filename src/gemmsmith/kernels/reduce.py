"""The second kernel of split-K: adds up the partial sums in a fixed order, and applies the epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterator

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.ragged import Bounds, takes
from gemmsmith.kernels.spec import EpilogueSpec, RaggedSpec, TensorSpec
from gemmsmith.kernels.tensors import (
    MOST_BLOCKS,
    Index,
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
    lanes: int = 1,
) -> T.PrimFunc:
    """For the tensor-core GEMM. `partial` is (splits, *batch, M, N).

    Its N is rounded up to a multiple of `RUN`. Splits are added in the type `adder`, or else in their own.
    With `ragged` the batch is the groups, and it also declares `bounds`. Without, each element's splits may
    be dealt out to `lanes` threads.
    """
    # Neighbouring columns of a ragged N may lie in different groups.
    width = 1 if ragged is not None and ragged.axis == "n" else RUN

    @T.prim_func
    def splitk_reduce() -> None:
        splits, m, n = T.dynamic("splits, M, N")
        batch, padded = batch_sizes("batch", batch_axes), T.dynamic("padded", multiple_of=RUN)
        partial = declare("partial", TensorSpec(accumulator, -1, 16), (splits, *batch, m, padded))
        groups = None if ragged is None else _Groups(ragged)
        whole = Epilogue(spec, (*batch, m, n))
        runs = (*(batch if ragged is None or ragged.axis == "k" else ()), m, padded // width)
        with T.Kernel(T.ceildiv(math.prod(runs), THREADS // lanes), threads=THREADS) as block:
            terms = T.alloc_local((SPLITS_AT_ONCE, width), accumulator)
            acc = T.alloc_local(width, adder or accumulator)
            lane, seat = divmod(T.get_thread_binding(), THREADS // lanes)
            *place, run = unravel(block * (THREADS // lanes) + seat, runs)
            T.clear(acc)
            T.pdl_sync()
            T.pdl_trigger()
            for row, epilogue in [(place, whole)] if groups is None else groups.find(place, run, whole):
                for first in T.serial(0, splits, lanes * SPLITS_AT_ONCE):
                    for split in T.unroll(SPLITS_AT_ONCE):
                        for j in T.vectorized(width):
                            terms[split, j] = partial[(first + split * lanes + lane, *row, run * width + j)]
                    for split in T.unroll(SPLITS_AT_ONCE):
                        for j in T.unroll(width):
                            acc[j] += terms[split, j]
                _add_lanes(acc, lanes, THREADS)
                if lane == 0:
                    for j in T.vectorized(width):
                        epilogue.store(acc[j], (*row, run * width + j))

    return splitk_reduce


@T.macro
def _add_lanes(acc: T.Buffer, lanes: int, threads: int) -> None:
    """The block's threads form `lanes` rows. The first row adds the others' sums to its own, in order."""
    if lanes > 1:
        lane, seat = divmod(T.get_thread_binding(), threads // lanes)
        shares = T.alloc_shared((acc.shape[0], lanes, threads // lanes), acc.dtype)
        for j in list(range(acc.shape[0])):
            shares[j, lane, seat] = acc[j]
        T.sync_threads()
        if lane == 0:
            for other in T.serial(1, lanes):
                for j in list(range(acc.shape[0])):
                    acc[j] += shares[j, other, seat]
        T.sync_threads()


class _Groups:
    """The groups of a ragged product, as its reduction sees them."""

    def __init__(self, ragged: RaggedSpec) -> None:
        self._ragged, self._bounds = ragged, Bounds()

    @T.macro
    def find(self, row: Index, column: T.Scalar, epilogue: Epilogue) -> Iterator[tuple[Index, Epilogue]]:
        """Yields the element's group and row, and its epilogue, if the GEMM has written its partial sums."""
        if self._ragged.axis == "k":
            _, size = self._bounds.span(row[0])
            if takes(self._ragged, size):
                yield row, epilogue.emptied(size == 0)
        else:
            group = self._bounds.group_of(row[0] if self._ragged.axis == "m" else column)
            if group < self._bounds.bounds.shape[0] - 1:
                yield (group, *row), epilogue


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
            T.pdl_sync()
            T.pdl_trigger()
            for chunk in T.serial(T.int64(block), chunks, T.max(blocks, 1)):
                element = chunk * elements + place
                T.clear(total)
                for first in T.serial(0, splits, lanes * SPLITS_AT_ONCE):
                    for turn in T.unroll(SPLITS_AT_ONCE):
                        for c, term in enumerate(partial.read((first + turn * lanes + lane, element))):
                            total[c] += T.cast(term, adder)
                _add_lanes(total, lanes, _SIMT_THREADS)
                if lane == 0 and element < count:
                    number = converted([total[c] for c in components], real_part(dtype))
                    epilogue.store(number, unravel(element, shape))

    return simt_reduce
