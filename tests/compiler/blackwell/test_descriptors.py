"""The descriptors in compiled kernels equal those that CuTe and Triton build for the same tiles."""

import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.compiler.layouts.shared import SharedLayout
from gemmsmith.compiler.lowering.mma import fixed_bits
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.evaluate import can_evaluate, evaluate

VERSION = 1 << 46


def compiled(a_type, b_type, total, m, n, k, a_k_major=True, b_k_major=True, blocks=1):
    @T.prim_func
    def kernel():
        with T.ClusterKernel(blocks, cluster_dims=blocks):
            rows, columns = m // blocks, n // blocks
            a = T.alloc_shared((rows, k) if a_k_major else (k, rows), a_type)
            b = T.alloc_shared((columns, k) if b_k_major else (k, columns), b_type)
            c = T.alloc_tmem((rows, n), total)
            T.tcgen05_gemm(a, b, c, not a_k_major, b_k_major, mbar=None, use_2cta=blocks == 2)

    return gs.compile(kernel, target="sm_100a").lowered()


def products(kernel):
    return [
        statement for statement in walk.statements(kernel.body) if isinstance(statement, machine.Tcgen05Mma)
    ]


@pytest.mark.parametrize(
    ("types", "shape", "options", "expected"),
    [
        (("float16", "float16", "float32"), (128, 128), {}, 0x08200010),
        (("float16", "float16", "float32"), (128, 128), {"b_k_major": False}, 0x08210010),
        (("bfloat16", "bfloat16", "float32"), (128, 256), {}, 0x08400490),
        (("bfloat16", "bfloat16", "float32"), (256, 256), {"blocks": 2}, 0x10400490),
        (("bfloat16", "bfloat16", "float32"), (64, 64), {"a_k_major": False, "b_k_major": False}, 0x04118490),
        (("float16", "float16", "float16"), (128, 128), {}, 0x08200000),
        (("tfloat32", "tfloat32", "float32"), (128, 128), {}, 0x08200910),
        (("float8_e4m3fn", "float8_e5m2", "float32"), (128, 128), {}, 0x08200410),
        (("int8", "int8", "int32"), (128, 128), {}, 0x082004A0),
    ],
)
def test_instruction_descriptors(types, shape, options, expected):
    kernel = compiled(*types, *shape, 64, **options)
    assert {product.instruction_descriptor for product in products(kernel)} == {expected}


@pytest.mark.parametrize(
    ("dtype", "k_major", "rows", "k", "first", "steps"),
    [
        ("float16", True, 128, 64, 0x4000404000010000, [0, 2, 4, 6]),
        ("tfloat32", True, 128, 32, 0x4000404000010000, [0, 2, 4, 6]),
        ("int8", True, 128, 128, 0x4000404000010000, [0, 2, 4, 6]),
        ("float16", True, 128, 128, 0x4000404000010000, [0, 2, 4, 6, 1024, 1026, 1028, 1030]),
        ("float16", False, 128, 64, 0x4000404002000000, [0, 128, 256, 384]),
        ("int8", False, 256, 128, 0x4000404004000000, [0, 256, 512, 768]),
    ],
)
def test_shared_descriptors_of_a_kernel(dtype, k_major, rows, k, first, steps):
    kernel = compiled(dtype, dtype, "int32" if dtype == "int8" else "float32", 128, rows, k, True, k_major)
    (b,) = (allocation for allocation in kernel.shared if allocation.name == "b")
    values = {kernel.shared_base: 1024}
    for let in walk.statements(kernel.body):
        if isinstance(let, machine.Let) and can_evaluate(let.value, values):
            values[let.var] = evaluate(let.value, values)
    found = [evaluate(product.b, values) - (1024 + b.offset) // 16 for product in products(kernel)]
    assert found == [first + step for step in steps]


@pytest.mark.parametrize(
    ("k_major", "width", "first", "steps"),
    [
        (True, 64, 0x8000402000010000, [0, 2, 512, 514]),
        (True, 32, 0xC000401000010000, [0, 256, 512, 768]),
        (True, 16, 0x0000400800800000, [0, 256, 512, 768]),
        (False, 64, 0x8000402001000000, [0, 64, 128, 192]),
        (False, 32, 0xC000401000800000, [0, 32, 64, 96]),
        (False, 16, 0x0000404000080000, [0, 16, 32, 48]),
    ],
)
def test_narrower_panels_of_a_128_by_64_float16_tile(k_major, width, first, steps):
    extents = (128, 64) if k_major else (64, 128)
    buffer = tile.Buffer("tile", "shared", dtypes.float16, tuple(map(arith.const, extents)), None)
    layout = SharedLayout(extents[0], 2 * extents[1], width)
    origins = ([arith.const(0), arith.const(k)][:: 1 if k_major else -1] for k in range(0, 64, 16))
    assert fixed_bits(layout, k_major) | VERSION == first
    assert [arith.constant(layout.offset(buffer, at, swizzled=False)) // 16 for at in origins] == steps
