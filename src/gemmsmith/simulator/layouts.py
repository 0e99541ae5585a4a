"""The hardware's operand layouts: fragments in registers, and matrix descriptors for shared memory."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.simulator.lanes import Array

# Which lane and register hold which element, for each instruction that spreads a matrix over a warp.
#
# A map has the shape of the registers seen as elements: (register, lane x elements in a register). Each entry
# is the element's position in the row-major matrix.


def _grid(registers: int, packing: int) -> tuple[Array, Array, Array, Array]:
    """Register, the lane's group of four, its place in that group, and slot within the register."""
    register, lane, slot = np.indices((registers, 32, packing)).reshape(3, registers, -1)
    return register, lane // 4, lane % 4, slot


@cache
def a_operand(m: int, k: int, packing: int) -> Array:
    j, g, q, s = _grid(m * k // (32 * packing), packing)
    return (g + 8 * (j % 2)) * k + packing * (q + 4 * (j // 2)) + s


@cache
def b_operand(k: int, packing: int) -> Array:
    j, g, q, s = _grid(k // (4 * packing), packing)
    return (packing * (q + 4 * j) + s) * 8 + g


@cache
def accumulator(m: int, n: int, packing: int) -> Array:
    """Of mma.sync, and of one warp's 16 rows of wgmma."""
    j, g, q, s = _grid(m * n // (32 * packing), packing)
    i = j * packing + s
    return (g + 8 * (i // 2 % 2)) * n + 8 * (i // 4) + 2 * q + i % 2


@cache
def matrices(count: int, transposed: bool) -> Array:
    """Of ldmatrix and stmatrix, whose 8x8 matrices are stacked."""
    j, g, q, s = _grid(count, 2)
    return 64 * j + ((2 * q + s) * 8 + g if transposed else g * 8 + 2 * q + s)


def inverse(positions: Array, *shape: int) -> Array:
    """For each element of the matrix, its position among the registers."""
    return positions.ravel().argsort().reshape(shape)


@cache
def tensor_memory(shape: str, registers: int) -> tuple[Array, Array]:
    """The tensor-memory lane and column of each register of each thread in tcgen05.ld and tcgen05.st."""
    j, thread = np.indices((registers, 32))
    g, q = thread // 4, thread % 4
    return {
        "32x32b": (thread, j),
        "16x256b": (g + 8 * (j // 2 % 2), 8 * (j // 4) + 2 * q + j % 2),
    }[shape]


# Decodes the descriptors of wgmma and tcgen05.mma from their bits, as the hardware does.

# The bytes of K that one instruction covers.
K_BYTES = 32
# By bits 61-63: the swizzle's width and the size of the pieces that it moves, in bytes.
_MODES = {0: (16, 16), 6: (32, 16), 4: (64, 16), 2: (128, 16), 1: (128, 32)}
_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 7 << 61
_TCGEN05_VERSION = 1 << 46
_INPUT_TYPES = {
    "f16": {0: dtypes.float16, 1: dtypes.bfloat16},
    "tf32": {2: dtypes.tfloat32},
    "f8f6f4": {0: dtypes.float8_e4m3fn, 1: dtypes.float8_e5m2},
    "mxf8f6f4": {0: dtypes.float8_e4m3fn, 1: dtypes.float8_e5m2},
    "i8": {0: dtypes.uint8, 1: dtypes.int8},
}
_RESULT_TYPES = {
    "f16": {0: dtypes.float16, 1: dtypes.float32},
    "tf32": {1: dtypes.float32},
    "f8f6f4": {0: dtypes.float16, 1: dtypes.float32},
    "i8": {2: dtypes.int32},
    # Its bits 4 and 5 pick B's scales instead.
    "mxf8f6f4": {0: dtypes.float32},
}


def swizzle(addresses: Array, width: int, atom: int = 16) -> Array:
    return addresses ^ (addresses >> 7) % (width // atom) * atom


class DescribedOperand(NamedTuple):
    # The shared address of element (r, k), in units of one element.
    elements: Array
    # The addresses of the 16-byte chunks that hold them.
    chunks: Array


@lru_cache(maxsize=1024)
def operand(descriptor: int, rows: range, itemsize: int, mn_major: bool, tcgen05: bool) -> DescribedOperand:
    """What one instruction reads of `rows`, which count along M for A and along N for B."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, atom = _mode(descriptor, tcgen05, needs_wide_atoms=mn_major and itemsize == 4)
    r, k = np.array(rows)[:, None], np.arange(K_BYTES // itemsize)
    x = (r if mn_major else k) * itemsize
    if not mn_major:
        offsets = r // 8 * stride + r % 8 * width + (x if width > 16 else x // 16 * leading + x % 16)
    elif width == 16:
        offsets = x // 16 * stride + x % 16 + k // 8 * leading + k % 8 * 16
    else:
        depth = 8 if atom == 16 else 4
        offsets = x // width * leading + x % width + k // depth * stride + k % depth * width
    addresses = swizzle(start + offsets, width, atom)
    chunks = addresses[:: 16 // itemsize] if mn_major else addresses[:, :: 16 // itemsize]
    return DescribedOperand(addresses // itemsize, chunks.ravel())


def rows_of_16_bytes(descriptor: int, count: int) -> Array:
    """The addresses of the rows that `tcgen05.cp` reads."""
    if _mode(descriptor, tcgen05=True, needs_wide_atoms=False)[0] != 16:
        raise SimulationError(
            f"invalid descriptor: {descriptor:#018x} is swizzled, which is not modelled for a copy"
        )
    start, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 32))
    rows = np.arange(count)
    return start + rows // 8 * stride + rows % 8 * 16


def _mode(descriptor: int, tcgen05: bool, needs_wide_atoms: bool) -> tuple[int, int]:
    mode = _MODES.get(descriptor >> 61)
    if descriptor >> 49 & 7:
        problem = "has a base offset, which is not modelled: align the tile instead"
    elif descriptor & ~_FIELDS != tcgen05 * _TCGEN05_VERSION:
        problem = "must have bit 46 set and no reserved bit" if tcgen05 else "has reserved bits set"
    elif mode is None:
        problem = "has no valid swizzle mode"
    elif (mode[1] == 32) != needs_wide_atoms:
        problem = "must use 32-byte atoms if, and only if, the operand is MN-major tfloat32"
    else:
        return mode
    raise SimulationError(f"invalid descriptor: {descriptor:#018x} {problem}")


class InstructionDescriptor(NamedTuple):
    """A tcgen05 instruction descriptor."""

    m: int
    n: int
    d_type: DType
    a_type: DType
    b_type: DType
    a_mn_major: bool
    b_mn_major: bool
    negated: bool
    saturating: bool


def instruction(bits: int, kind: str, pair: bool, a_in_tmem: bool) -> InstructionDescriptor:
    def invalid(problem: str) -> SimulationError:
        return SimulationError(
            f"invalid descriptor: the kind::{kind} instruction descriptor {bits:#010x} {problem}"
        )

    d_type = _RESULT_TYPES[kind].get(bits >> 4 & 3)
    a_type, b_type = (_INPUT_TYPES[kind].get(bits >> shift & 7) for shift in (7, 10))
    if d_type is None or a_type is None or b_type is None:
        raise invalid("names a type that is invalid or not modelled")
    saturating, negate_a, negate_b, a_mn, b_mn = (bool(bits >> bit & 1) for bit in (3, 13, 14, 15, 16))
    m, n = (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3
    wide_steps = (
        (kind == "i8" and n != 8) or (b_mn and b_type.itemsize == 1) or (a_in_tmem and (pair or m == 128))
    )
    # Bit 23 says that its scales are e8m0.
    scaled = kind == "mxf8f6f4"
    n_step = (16 if wide_steps else 8) << pair
    rules = {
        "sets a reserved, sparsity or weight-stationary bit": bits & ~0x1F7FFFB8 != scaled << 23,
        "has block scales, but not 128 rows in each block": scaled and m != 128 << pair,
        "sets a flag that its kind lacks": (negate_a or negate_b) if kind == "i8" else saturating,
        "mixes float16 and bfloat16": kind == "f16" and a_type is not b_type,
        "accumulates bfloat16 in float16": a_type is dtypes.bfloat16 and d_type is dtypes.float16,
        "makes A MN-major in tensor memory": a_in_tmem and a_mn,
        f"has M = {m}, not {64 << pair} or {128 << pair}": m not in (64 << pair, 128 << pair),
        f"has N = {n}, not a multiple of {n_step} up to 256": n % n_step or not 0 < n <= 256,
    }
    for problem, broken in rules.items():
        if broken:
            raise invalid(problem)
    return InstructionDescriptor(m, n, d_type, a_type, b_type, a_mn, b_mn, negate_a != negate_b, saturating)
