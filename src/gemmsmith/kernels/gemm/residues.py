"""The parts of the int8 products that stand for one of float64: their stores, and the tiles they take."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.structure import Pattern
from gemmsmith.kernels.epilogue import Epilogue, Placement
from gemmsmith.kernels.gemm.schedule import Scheduler, Sizes, Work
from gemmsmith.kernels.gemm.spec import GemmSpec
from gemmsmith.kernels.gemm.store import Accumulators, Writer, special_writer, writer_for
from gemmsmith.kernels.residues.lines import declare_lines
from gemmsmith.kernels.residues.planes import reduced
from gemmsmith.kernels.residues.spec import IN_DOUBT, REJECTED, Moduli, StoreResidues, StoreVerdicts
from gemmsmith.kernels.residues.verdicts import Verdicts
from gemmsmith.kernels.tensors import looked_up

_FRACTION_BITS = 23


class Selected:
    """The tiles in the squares that have one verdict. Declares `Verdicts`."""

    def __init__(self, inner: Scheduler, verdict: int) -> None:
        self._inner, self._verdict, self._verdicts = inner, verdict, Verdicts()

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        T.pdl_sync()
        is_mixed = self._verdicts.is_mixed(self._verdict)
        if self._verdicts.may_have(self._verdict):
            for work in self._inner.tiles(cluster, clusters, rank):
                verdict = T.alloc_var(T.int32, init=self._verdict)
                if is_mixed:
                    verdict = self._verdicts.at(work.batch[0], work.row, work.column)
                if verdict == self._verdict:
                    yield work


class _Reducing(Epilogue):
    """Ends with the residue, where another would round."""

    moduli: Moduli
    # The modulus, its inverse, and its multiple that is nearest to 2**16.
    _constants: list[T.Value]

    def apply(self, acc: T.Buffer, place: Placement, *how: Any, **more: Any) -> None:
        own, number = copy.copy(self), place.matrix[-1] // self.moduli.parts
        rows = ((T.int32(p), T.float32(1 / p), T.int32(round(2**16 / p) * p)) for p in self.moduli.values)
        own._constants = [looked_up(table, number).named("entry") for table in zip(*rows, strict=True)]
        Epilogue.apply(own, acc, place, *how, **more)

    def _rounded(self, part: T.Value) -> T.Value:
        (modulus, inverse, multiple), total = self._constants, T.int32(part)
        return T.extract(reduced(total - (total >> 16) * multiple, modulus, inverse), 0, T.int8)


@special_writer.register(StoreResidues)
def _residue_writer(store: StoreResidues, spec: GemmSpec, sizes: Sizes) -> Writer:
    epilogue = _Reducing(spec.epilogue, (*sizes.batch, sizes.m, sizes.n))
    epilogue.moduli = store.moduli
    return writer_for(replace(spec, schedule=replace(spec.schedule, pattern=Pattern())), epilogue, None)


@special_writer.register(StoreVerdicts)
class _VerdictWriter(Writer):
    """Tests sums of magnitudes as `residues/lines.py` says.

    A square that misses by less than a factor of 2**`doubt` is in doubt, and any other is rejected. Declares
    `doubt`, the `Verdicts` named "round" and "final", and the lines' terms, such as `a_errors` and `a_sizes`.
    """

    def __init__(self, store: StoreVerdicts, spec: GemmSpec, sizes: Sizes) -> None:
        self._spec, self._doubt = spec, T.parameter("doubt", T.int32)
        self._round, self._final = (Verdicts(name, sizes.batch) for name in ("round", "final"))
        self._a, self._b = (
            [
                declare_lines(f"{side}_{name}", dtypes.float32, T.dynamic(f"{side}_matrices"), count)
                for name in ("errors", "sizes")
            ]
            for side, count in (("a", sizes.m), ("b", sizes.n))
        )

    @property
    def reads_matrices(self) -> bool:
        return False

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        self._rows, self._columns = rows, self._spec.tiling.block_n
        # Read straight from global memory, all of them would wait in registers. Flat, so not swizzled.
        self._b_terms = [T.alloc_shared(consumers * self._columns, T.float32) for _ in self._b]

    @T.macro
    def write(self, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        # A difference of positive floats' bits has the sign of theirs, and is about the log of their ratio.
        (matrix,), shortfall = work.batch, T.alloc_local(1, T.int32)
        mirrors = self._spec.schedule.pattern.gram
        a_matrix, b_matrix = (T.min(matrix, terms[0].shape[0] - 1) for terms in (self._a, self._b))
        shortfall[0], first = 0, consumer * self._columns
        for j in T.Parallel(self._columns):
            for held, terms in zip(self._b_terms, self._b, strict=True):
                held[first + j] = terms[b_matrix, work.column + j]
        for start, width in self._spec.store.chunks(self._spec):
            sums = acc(start, width)
            for i, j in T.Parallel(self._rows, width):
                a_error, a_size = (x[a_matrix, work.row + first_row + i] for x in self._a)
                b_error, b_size = (x[first + start + j] for x in self._b_terms)
                # The minimum turns NaN, from an infinite error times zero, into a need that no sum meets.
                needed = T.min(T.fma(a_error, b_size, a_size * b_error), 2.0**32)
                sums[i, j] = T.reinterpret(needed, T.int32) - T.reinterpret(T.float32(sums[i, j]), T.int32)
            # In the loop above, this would keep the iterations from sharing their loads.
            for i, j in T.Parallel(self._rows, width):
                shortfall[0] = T.max(shortfall[0], sums[i, j])
        worst = T.warp_reduce_max(shortfall[0])
        if worst > 0 and T.get_lane_idx() == 0:
            is_rejected = worst >> _FRACTION_BITS >= self._doubt
            for row, column in [(work.row, work.column), (work.column, work.row)][: 1 + mirrors]:
                self._round.give(T.if_then_else(is_rejected, REJECTED, IN_DOUBT), matrix, row, column)
                if is_rejected:
                    self._final.give(REJECTED, matrix, row, column)
