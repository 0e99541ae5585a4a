"""The decoder against descriptors that CuTe and Triton produce for known tiles."""

import numpy as np
import pytest

from gemmsmith.core.dtypes import bfloat16, float16, float32, int8, int32, tfloat32
from gemmsmith.core.dtypes import float8_e4m3fn as e4m3
from gemmsmith.core.dtypes import float8_e5m2 as e5m2
from gemmsmith.core.errors import SimulationError
from gemmsmith.simulator import layouts

# Element size, whether MN-major, swizzle width, rows, the descriptor, and what each step along K adds to it.
TILES = [
    (2, False, 128, 128, 0x4000404000010000, (0, 2, 4, 6, 1024, 1026, 1028, 1030)),
    (4, False, 128, 128, 0x4000404000010000, (0, 2, 4, 6)),
    (1, False, 128, 128, 0x4000404000010000, (0, 2, 4, 6)),
    (2, False, 64, 128, 0x8000402000010000, (0, 2, 512, 514)),
    (2, False, 32, 128, 0xC000401000010000, (0, 256, 512, 768)),
    (2, False, 16, 128, 0x0000400800800000, (0, 256, 512, 768)),
    (2, True, 128, 128, 0x4000404002000000, (0, 128, 256, 384)),
    (2, True, 64, 128, 0x8000402001000000, (0, 64, 128, 192)),
    (2, True, 32, 128, 0xC000401000800000, (0, 32, 64, 96)),
    (2, True, 16, 128, 0x0000404000080000, (0, 16, 32, 48)),
    (1, True, 128, 256, 0x4000404004000000, (0, 256, 512, 768)),
    (4, True, 128, 128, 0x2000402001000000, (0, 64, 128, 192)),
]


def test_swizzles():
    modes = ((16, 16), (32, 16), (64, 16), (128, 16), (128, 32))
    assert [layouts.swizzle(0x3F0, *mode) for mode in modes] == [0x3F0, 0x3E0, 0x3C0, 0x380, 0x390]


@pytest.mark.parametrize(("itemsize", "mn_major", "width", "rows", "descriptor", "steps"), TILES)
def test_a_descriptor_walks_its_tile(itemsize, mn_major, width, rows, descriptor, steps):
    depth = len(steps) * 32 // itemsize
    # The tile is panels `width` bytes wide, cut along its contiguous axis and stored one after another.
    outer, inner = (depth, rows) if mn_major else (rows, depth)
    panels = np.arange(0, rows * depth * itemsize, itemsize).reshape(-1, outer, width // itemsize)
    dense = panels.transpose(1, 0, 2).reshape(outer, inner)
    expected = layouts.swizzle(
        dense.T if mn_major else dense, width, 32 if mn_major and itemsize == 4 else 16
    )
    for tcgen05 in (True, False) if itemsize == 2 or not mn_major else (True,):
        bits = descriptor if tcgen05 else descriptor & ~(1 << 46)
        parts = [layouts.operand(bits + step, range(rows), itemsize, mn_major, tcgen05) for step in steps]
        np.testing.assert_array_equal(np.hstack([part.elements for part in parts]) * itemsize, expected)
        assert sorted(np.concatenate([part.chunks for part in parts])) == list(
            range(0, dense.size * itemsize, 16)
        )


@pytest.mark.parametrize(
    ("descriptor", "tcgen05", "pattern"),
    [
        (0x4000404000010000, False, "reserved bits"),
        (0x4000004000010000, True, "bit 46"),
        (0x4000004000014000, False, "reserved bits"),
        (0x4002004000010000, False, "base offset"),
        (0x6000404000010000, True, "no valid swizzle"),
        (0x2000404000010000, True, "32-byte atoms"),
    ],
)
def test_invalid_matrix_descriptors(descriptor, tcgen05, pattern):
    with pytest.raises(SimulationError, match=pattern):
        layouts.operand(descriptor, range(64), 2, False, tcgen05)


@pytest.mark.parametrize(
    ("bits", "kind", "expected"),
    [
        (0x08200010, "f16", (128, 128, float32, float16, float16, False, False)),
        (0x08210010, "f16", (128, 128, float32, float16, float16, False, True)),
        (0x08400490, "f16", (128, 256, float32, bfloat16, bfloat16, False, False)),
        (0x10400490, "f16", (256, 256, float32, bfloat16, bfloat16, False, False)),
        (0x04118490, "f16", (64, 64, float32, bfloat16, bfloat16, True, True)),
        (0x08200000, "f16", (128, 128, float16, float16, float16, False, False)),
        (0x08200910, "tf32", (128, 128, float32, tfloat32, tfloat32, False, False)),
        (0x08200410, "f8f6f4", (128, 128, float32, e4m3, e5m2, False, False)),
        (0x082004A0, "i8", (128, 128, int32, int8, int8, False, False)),
    ],
)
def test_instruction_descriptors(bits, kind, expected):
    assert layouts.instruction(bits, kind, expected[0] == 256, False) == (*expected, False, False)


@pytest.mark.parametrize(
    ("bits", "kind", "pair", "pattern"),
    [
        (0x08200014, "f16", False, "reserved"),
        (0x08200018, "f16", False, "flag that its kind lacks"),
        (0x08200090, "f16", False, "mixes"),
        (0x08200480, "f16", False, "bfloat16 in float16"),
        (0x08200010, "tf32", False, "type"),
        (0x10400490, "f16", False, "M = 256"),
        (0x10060490, "f16", True, "N = 24, not a multiple of 16"),
        (0x080A04A0, "i8", False, "N = 40, not a multiple of 16"),
        (0x08420490, "f16", False, "N = 264"),
    ],
)
def test_invalid_instruction_descriptors(bits, kind, pair, pattern):
    with pytest.raises(SimulationError, match=pattern):
        layouts.instruction(bits, kind, pair, False)
