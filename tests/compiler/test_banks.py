"""Copies and products use every bank of shared memory once, and whole sectors of global memory."""

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.ir import machine as machine_ir
from gemmsmith.ir import walk
from support.tile_kernels import assert_equal, integers, product, run

pytestmark = pytest.mark.targets("sm_80", "sm_90a")


def check(machine, kernel, inputs, expected):
    assert_equal(run(machine, kernel, *inputs), expected)
    if machine.simulated:
        assert machine.instructions["shared.bank_conflicts"] == 0


def distinct(shape, dtype):
    """As many different values as the type holds exactly."""
    return np.random.default_rng(0).integers(0, 127, shape).astype(integers((1,), dtype).dtype)


def tensor(shape, dtype):
    return T.Tensor(shape, dtype, alignment=16)


def directly(total, out):
    T.copy(total, out)


def through_shared(total, out):
    staged = T.alloc_shared(out.shape, out.dtype)
    T.copy(total, staged)
    T.copy(staged, out)


def through_tma(total, out):
    staged = T.alloc_shared(out.shape, out.dtype)
    T.copy(total, staged)
    T.tma_copy(staged, out)


@T.macro
def transposed_in_shared(total, out):
    rows, columns = total.shape
    staged = T.alloc_shared((columns, rows), out.dtype)
    for i, j in T.Parallel(rows, columns):
        staged[j, i] = total[i, j]
    for i, j in T.Parallel(rows, columns):
        out[i, j] = staged[j, i]


def gemm(dtype, total, result, n=64, k=32, flips=(False, True), write=through_shared, out_shape=None):
    a_shape, b_shape = (k, 64) if flips[0] else (64, k), (n, k) if flips[1] else (k, n)

    @T.prim_func
    def kernel(A: tensor(a_shape, dtype), B: tensor(b_shape, dtype), C: tensor(out_shape or (64, n), result)):
        with T.Kernel(1):
            a, b, c = (
                T.alloc_shared(a_shape, dtype),
                T.alloc_shared(b_shape, dtype),
                T.alloc_fragment((64, n), total),
            )
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, *flips, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
            write(c, C[0, 0] if out_shape else C)

    a, b = integers(a_shape, dtype), integers(b_shape, dtype, seed=1)
    return kernel, (a, b), product(a.T if flips[0] else a, b.T if flips[1] else b)


@pytest.mark.parametrize(
    ("result", "n"), [("float32", 64), ("float32", 48), ("float32", 40), ("float16", 96)]
)
def test_an_accumulator_goes_through_shared_memory(machine, result, n):
    check(machine, *gemm("float16", "float32", result, n))


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("result", ["float32", "bfloat16"])
def test_an_accumulator_goes_to_a_tile_for_tma(machine, result):
    check(machine, *gemm("float16", "float32", result, write=through_tma))


@pytest.mark.parametrize("result", ["float32", "float16"])
def test_an_accumulator_is_transposed(machine, result):
    check(machine, *gemm("float16", "float32", result, write=transposed_in_shared))
    if machine.simulated:
        assert bool(machine.instructions["stmatrix"]) == (result == "float16" and machine.target == "sm_90a")


@T.macro
def rotated_by_row(total, out):
    staged, turns = T.alloc_shared((64, 128), out.dtype), T.alloc_shared((8,), "int32")
    for row in T.Parallel(8):
        turns[row] = row
    for i, j in T.Parallel(64, 64):
        staged[i, j + 8 * turns[i % 8]] = total[i, j]
    for i, j in T.Parallel(64, 64):
        out[i, j] = staged[i, j + 8 * (i % 8)]


def test_lanes_that_look_up_their_own_addresses_store_their_own_values(machine):
    kernel, inputs, expected = gemm("float16", "float32", "float16", write=rotated_by_row)
    assert_equal(run(machine, kernel, *inputs), expected)


@pytest.mark.parametrize("flips", [(False, True), (True, False)])
@pytest.mark.parametrize(
    ("dtype", "total"),
    [
        ("bfloat16", "float32"),
        ("tfloat32", "float32"),
        ("float32", "float32"),
        ("float64", "float64"),
        ("int8", "int32"),
    ],
)
def test_products_read_their_operands(machine, dtype, total, flips):
    check(machine, *gemm(dtype, total, total, flips=flips))


@pytest.mark.parametrize("on_the_way_in", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float32", (32, 96)), ("float16", (64, 64)), ("int8", (128, 128)), ("float64", (32, 32))],
)
def test_transposes(machine, dtype, shape, on_the_way_in):
    @T.prim_func
    def kernel(x: tensor(shape, dtype), out: tensor(shape[::-1], dtype)):
        with T.Kernel(1):
            if on_the_way_in:
                staged = T.alloc_shared(shape[::-1], dtype)
                for i, j in T.Parallel(*shape):
                    staged[j, i] = x[i, j]
                T.copy(staged, out)
            else:
                staged = T.alloc_shared(shape, dtype)
                T.copy(x, staged)
                for i, j in T.Parallel(*shape):
                    out[j, i] = staged[i, j]

    x = distinct(shape, dtype)
    check(machine, kernel, [x], x.T)


@pytest.mark.parametrize(("n", "out_shape"), [(64, (64, 64)), (48, (64, 48)), (64, (51, 40))])
def test_a_16_bit_accumulator_is_written_16_bytes_at_a_time(machine, n, out_shape):
    kernel, inputs, expected = gemm("float16", "float32", "float16", n, write=directly, out_shape=out_shape)
    check(machine, kernel, inputs, expected[: out_shape[0], : out_shape[1]])
    statements = walk.statements(gs.compile(kernel, target=machine.target).lowered().body)
    stores = [s for s in statements if isinstance(s, machine_ir.Store) and s.space == "global"]
    assert {sum(value.dtype.itemsize for value in store.values) for store in stores} == {16}
