"""The last pass: the Chinese remainder theorem turns the planes' products into sums, for the epilogue."""

from __future__ import annotations

from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.residues.lines import declare_lines
from gemmsmith.kernels.residues.planes import declare_offset
from gemmsmith.kernels.residues.spec import PASSED, WORD, Moduli, limbs
from gemmsmith.kernels.residues.verdicts import Verdicts
from gemmsmith.kernels.spec import EpilogueSpec, TensorSpec
from gemmsmith.kernels.tensors import Number, clamped, declare, unravel

_THREADS, _WARP = 256, 32
_HEIGHT, _WORDS, _MIRRORED_WORDS = 32, 32, 8
# By the parts of a number: the elements that a thread works on at once, and the blocks on an SM.
_SHARES = {1: (2, 3), 2: (1, 2)}
# Adding and removing this rounds to an integer.
_ROUNDER = 1.5 * 2.0**52


def kernel(moduli: Moduli, spec: EpilogueSpec, n_multiple: int, mirrors: bool) -> T.PrimFunc:
    """`residues` is (batch, plane, rows, words), for the part of the result from `first_row`, `first_column`.

    Those two count squares. Rejected squares are left alone. With `mirrors`, only the lower triangle is read,
    and each sum also goes to its mirror image. The weights are parameters, since a multiply-add reads those
    for free, where a float64 constant takes two more instructions.
    """
    # A mirror image is written in whole sectors only if a warp has several rows.
    wide = _MIRRORED_WORDS if mirrors else _WARP
    tall, thread_rows = _WARP // wide, _THREADS // _WORDS
    run, min_blocks = _SHARES[moduli.parts]

    @T.prim_func
    def combine() -> None:
        batch, m, n = T.dynamic("batch"), T.dynamic("M"), T.dynamic("N", multiple_of=n_multiple)
        rows, words = T.dynamic("rows, words")
        residues = declare(
            "residues", TensorSpec(dtypes.uint32, -1, WORD), (batch, moduli.planes, rows, words)
        )
        a_quanta = declare_lines("a_quanta", dtypes.float64, T.dynamic("a_batch"), m)
        b_quanta = declare_lines("b_quanta", dtypes.float64, T.dynamic("b_batch"), n)
        first_row, first_column = (declare_offset(name) for name in ("first_row", "first_column"))
        verdicts, epilogue = Verdicts(), Epilogue(spec, (batch, m, n))
        weights = [T.parameter(name, T.float64) for name in moduli.weight_limbs]
        tiles = (batch, T.ceildiv(rows, _HEIGHT), T.ceildiv(words, _WORDS))
        with T.Kernel(tiles[0] * tiles[1] * tiles[2], threads=_THREADS, min_blocks=min_blocks) as block:
            matrix, y, x = (T.max(index, 0) for index in unravel(block, tiles))
            warp_y, warp_x, lane_y, lane_x = unravel(
                T.get_thread_binding(), (thread_rows // tall, _WORDS // wide, tall, wide)
            )
            word = x * _WORDS + warp_x * wide + lane_x
            column = first_column + word * WORD
            sums = T.alloc_local((moduli.parts, run), T.float64)
            T.pdl_sync()
            T.pdl_trigger()
            if word < words and verdicts.at(matrix, first_row + y * _HEIGHT, column) == PASSED:
                stop = T.min((y + 1) * _HEIGHT, rows)
                for line in T.serial(y * _HEIGHT + warp_y * tall + lane_y, stop, thread_rows):
                    row = first_row + line
                    if not mirrors or column <= row:
                        planes = list(range(moduli.planes))
                        loaded = [residues[matrix, plane, line, word].named("residues") for plane in planes]
                        quantum = clamped(a_quanta, (matrix, row))
                        for first in T.serial(0, WORD, run):
                            for j in list(range(run)):
                                scale = quantum * clamped(b_quanta, (matrix, column + first + j))
                                for part, value in enumerate(_integer(loaded, first + j, moduli, weights)):
                                    sums[part, j] = value * scale
                            _store(epilogue, sums, matrix, row, column + first, mirrors)

    return combine


@T.macro
def _store(
    epilogue: Epilogue, sums: T.Buffer, matrix: T.Scalar, row: T.Scalar, column: T.Scalar, mirrors: bool
) -> None:
    parts, run = list(range(sums.shape[0])), sums.shape[1]
    for j in (T.unroll if epilogue.spec.out.dtype.is_complex else T.vectorized)(run):
        if not mirrors or column + j <= row:
            epilogue.store(tuple(sums[part, j] for part in parts), (matrix, row, column + j))
    if mirrors:
        for j in T.unroll(run):
            if column + j < row:
                conjugate = tuple(-sums[part, j] if part else sums[part, j] for part in parts)
                epilogue.store(conjugate, (matrix, column + j, row))


def _integer(words: Sequence[T.Value], place: T.Scalar, moduli: Moduli, weights: Sequence[T.Value]) -> Number:
    """The one that has the residues in this byte of each plane's word."""
    # The byte, and three times its sign.
    selector = (T.uint32(place) * 0x1111 + 0x8880).named("selector")
    residues = [T.int32(T.prmt(word, 0, selector)).named("residue") for word in words]
    if moduli.parts == 1:
        return (_from_residues(residues, moduli, weights),)
    pairs = list(zip(residues[::2], residues[1::2], strict=True))
    real, imaginary = [x + y for x, y in pairs], [x - y for x, y in pairs]
    half = len(weights) // 2
    return _from_residues(real, moduli, weights[:half]), _from_residues(imaginary, moduli, weights[half:])


def _from_residues(residues: Sequence[T.Value], moduli: Moduli, weights: Sequence[T.Value]) -> T.Value:
    """The weighted sum modulo the moduli's product. Each limb's is exact, so only the end rounds."""
    sums: list[T.Value] = []
    for number, residue in enumerate(residues):
        wide, factors = T.float64(residue).named("residue"), weights[3 * number : 3 * number + 3]
        terms = [T.fma(wide, *x) for x in zip(factors, sums, strict=False)] or [wide * x for x in factors]
        sums = [term.named("sum") for term in terms]
    multiple = (T.fma(sums[0], 1 / moduli.product, _ROUNDER) - _ROUNDER).named("multiple")
    high, middle, low = (
        T.fma(multiple, -limb, total).named("limb")
        for limb, total in zip(limbs(moduli.product), sums, strict=True)
    )
    # Dekker's sum, which is exact since `high` is a multiple of the last place of `middle`.
    leading = (high + middle).named("leading")
    return T.float64(leading + ((middle - (leading - high)) + low))
