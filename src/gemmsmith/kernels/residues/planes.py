"""The passes that write an operand as K-major planes of int8: its residues, or its magnitudes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.kernels.residues.lines import Lines, reciprocal
from gemmsmith.kernels.residues.spec import (
    IN_DOUBT,
    PASSED,
    SQUARE,
    WORD,
    LinesSpec,
    Moduli,
    centred,
    moduli_for,
)
from gemmsmith.kernels.residues.verdicts import Verdicts
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import Number, declare, unravel
from gemmsmith.language import internal

_WARPS, _WARP = 8, 32
# A warp writes one cache line of each plane at a time.
_DEPTH = _WARP * WORD
# The float64 numbers of a block's tile.
_TILE = 4096
_SIGN_BITS = 0x8080808080808080
_LARGEST_MAGNITUDE = 127


def kernel(spec: LinesSpec, residues: bool, is_masked: bool) -> T.PrimFunc:
    """`planes` is (batch, plane, lines, words), for the part of the operand from `first_line` and `first_k`.

    Those two count squares. Of the stretches of K that fill a cache line, it takes one in `stride`. With
    `is_masked` it declares `Verdicts`, whose rows are its lines, and writes residues only for lines that meet
    a passed square, or magnitudes for those that meet one in doubt.
    """
    moduli = moduli_for(spec.tensor.dtype)
    height, parts = _TILE // _DEPTH // moduli.parts, list(range(moduli.parts))
    wanted = PASSED if residues else IN_DOUBT

    @T.prim_func
    def planes() -> None:
        lines, (count, words) = Lines(spec), T.dynamic("count, words")
        matrices = lines.batch, moduli.planes if residues else 1
        target = declare("planes", TensorSpec(dtypes.uint32, -1, WORD), (*matrices, count, words))
        first_line, first_k = (declare_offset(name) for name in ("first_line", "first_k"))
        stride, verdicts = T.parameter("stride", T.int32), Verdicts() if is_masked else None
        T.assume(stride >= 1)
        tiles = (lines.batch, T.ceildiv(count, height), T.ceildiv(words, _WARP))
        with T.Kernel(tiles[0] * tiles[1] * tiles[2], threads=_WARPS * _WARP, min_blocks=4) as block:
            matrix, y, x = (T.max(index, 0) for index in unravel(block, tiles))
            top, left = first_line + y * height, first_k + x * stride * _DEPTH
            # Through shared memory, so that reads and writes are whole cache lines in either layout.
            tile = [T.alloc_shared((height, _DEPTH), T.float64) for _ in parts]
            scaled = T.alloc_local((moduli.parts, WORD), T.float64)
            shape = (height, _DEPTH)[:: 1 if spec.k_major else -1]
            T.pdl_sync()
            T.pdl_trigger()
            if verdicts is None or verdicts.meets(wanted, matrix, lines.batch, top):
                for outer, inner in (T.Parallel if moduli.parts == 1 else _in_turn)(*shape):
                    i, k = lines.ordered(outer, inner)
                    for part, value in zip(tile, lines.read(matrix, top + i, left + k), strict=True):
                        part[i, k] = value
                warp, word = divmod(T.get_thread_binding(), _WARP)
                for line in T.serial(warp, T.min(height, count - y * height), _WARPS):
                    scale = (lines.quanta if residues else lines.steps)[matrix, top + line]
                    factor = reciprocal(scale) if residues else scale
                    for place in T.vectorized(WORD):
                        for number, part in enumerate(tile):
                            scaled[number, place] = part[line, word * WORD + place] * factor
                    numbers = [tuple(T.float64(scaled[x, j]) for x in parts) for j in list(range(WORD))]
                    found = _residues(numbers, moduli) if residues else [[*map(_magnitude, numbers)]]
                    for plane, values in enumerate(found):
                        target[matrix, plane, y * height + line, x * _WARP + word] = _packed(values)

    return planes


def _in_turn(rows: int, columns: int) -> Iterator[tuple[T.Value, T.Value]]:
    """Neighbouring threads take neighbouring elements. `T.Parallel` sees no order among complex ones."""
    for number in T.Parallel(rows * columns):
        yield divmod(number, columns)


def declare_offset(name: str) -> T.Value:
    """A parameter that counts squares, in elements."""
    squares = T.parameter(name, T.int32)
    T.assume(squares >= 0)
    offset: T.Value = squares * SQUARE
    return offset


def reduced(number: T.Value, modulus: T.Scalar, inverse: T.Scalar) -> Any:
    """A word whose lowest byte is the residue nearest to zero. The number is below 2**22."""
    # The quotient lands in the lowest bits. Those above them do not reach the product's lowest byte.
    quotient = T.reinterpret(T.fma(T.float32(number), inverse, 1.5 * 2.0**23), T.uint32)
    return T.uint32(number) - quotient * T.uint32(modulus)


def _packed(values: Sequence[T.Value]) -> T.Value:
    """The lowest byte of each."""
    low, high = (T.prmt(values[at], values[at + 1], 0x40) for at in (0, 2))
    return T.prmt(low, high, 0x5410)


def _magnitude(number: Number) -> T.Value:
    """Rounded down and clipped."""
    parts = [T.float32(part) for part in number]
    size = T.abs(parts[0]) if len(parts) == 1 else T.sqrt(parts[0] * parts[0] + parts[1] * parts[1])
    return T.int32(T.min(size, _LARGEST_MAGNITUDE))


def _residues(numbers: Sequence[Number], moduli: Moduli) -> Iterator[list[T.Value]]:
    """For each plane, those of the numbers' nearest integers."""
    digits = [[_digits(part) for part in number] for number in numbers]
    for modulus in moduli.values:
        if modulus == 256:
            yield [parts[0][0] for parts in digits]
            continue
        folded = [
            [*map(functools.partial(_folded, modulus), parts, moduli.units(modulus))] for parts in digits
        ]
        for sign in (1, -1)[: moduli.parts]:
            sums = (parts[0] + sign * sum(parts[1:]) for parts in folded)
            yield [reduced(x, modulus, 1 / modulus) for x in sums]


def _digits(value: T.Value) -> tuple[T.Value, T.Value]:
    """The nearest integer in base 256, with digits from -128 to 127, as two words."""
    # Adding and removing 2**52 rounds to an integer, and a larger number is one already.
    shift = T.if_then_else(value < 0, T.float64(-(2.0**52)), T.float64(2.0**52)).named("shift")
    rounded = T.if_then_else(T.abs(value) < 2.0**52, (value + shift) - shift, value)
    signs = T.uint64(_SIGN_BITS)
    digits = ((T.uint64(T.int64(rounded)) + signs) ^ signs).named("digits")
    return T.uint32(digits).named("low"), T.uint32(digits >> 32).named("high")


def _folded(modulus: int, digits: Sequence[T.Value], factor: int) -> T.Value:
    """A number below 2**17 that is congruent to the integer times `factor`."""
    total = T.int32(0)
    for number, word in enumerate(digits):
        weights = (centred(factor * 256 ** (WORD * number + place), modulus) for place in range(WORD))
        total = internal.dot_bytes(word, int.from_bytes(bytes(x % 256 for x in weights), "little"), total)
    return total.named("folded")
