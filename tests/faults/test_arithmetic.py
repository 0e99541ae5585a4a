"""Faults of precision, special values and order of summation that other libraries have shipped."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import CARD_PATHS, on_paths
from support.products import (
    assert_exact,
    dtype_of,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
)

# Where dispatch chooses. `test_every_kernel.py` has each kernel, and the other generations.
on_one_generation = on_paths("cpu", "sm_90a", "fake-cublas", *CARD_PATHS)


@on_one_generation
def test_float32_is_not_cut_to_tf32(path):
    size = 16 if path.is_slow else 256
    b = np.full((size, size), 1 + 2**-12, np.float32)
    assert_exact(path.matmul(np.eye(size, dtype=np.float32), b), b)


@on_one_generation
def test_the_running_sum_is_not_kept_in_16_bits(path):
    ones = np.ones((4, 1024), dtype_of("bfloat16"))
    assert_exact(path.matmul(ones, ones.T), np.full((4, 4), 1024))


@on_one_generation
def test_partial_sums_are_not_kept_in_16_bits(path):
    rows, k = (2, 1024) if path.is_slow else (16, 8192)
    a = np.repeat(np.array([[256, -256]] * rows, np.float16), k // 2, axis=1)
    assert_exact(path.matmul(a, np.ones((k, 16), np.float16)), np.zeros((rows, 16)))


@on_one_generation
def test_the_product_is_not_rounded_before_c_is_added(path):
    size = 16 if path.is_slow else 1024
    a, b = np.zeros((2, size, size), np.float16)
    # The product, 2049, lies between two float16 values.
    a[:, :2], b[:2] = (2048, 1), 1
    assert_exact(path.matmul(a, b, np.full((size, size), -2048, np.float16)), np.ones((size, size)))


@on_one_generation
def test_alpha_is_not_narrowed(path):
    a = np.full((16, 64), 256, np.float16)
    assert_exact(path.matmul(a, a.T, alpha=2**-26), np.full((16, 16), 0.0625))


@on_one_generation
@pytest.mark.parametrize("factor", [1.0001, 0.9999])
def test_infinity_stays_infinite_and_in_its_row(path, factor):
    size = 12 if path.is_slow else 512
    a = np.ones((size, size), np.float32)
    a[0, 0] = np.inf
    result = path.matmul(a, np.full((size, size), factor, np.float32))
    assert (result[0] == np.inf).all()
    np.testing.assert_allclose(result[1:], size * factor, rtol=1e-4)


@on_one_generation
def test_the_largest_float32_does_not_overflow_on_the_way(path):
    a = np.full((8, 8), np.finfo(np.float32).max)
    assert_exact(path.matmul(a, np.eye(8, dtype=np.float32) / 2), a / 2)


@on_one_generation
def test_a_nan_with_only_its_lowest_bit_set_stays_nan(path):
    a = np.ones((8, 8), np.float32)
    a.view(np.uint32)[0, 0] = 0x7F800001
    result = path.matmul(a, np.ones((8, 8), np.float32))
    assert np.isnan(result[0]).all()
    assert (result[1:] == 8).all()


@on_one_generation
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("zero", [0, np.zeros((), np.float32)], ids=["host", "device"])
def test_a_zero_scalar_drops_its_term(path, dtype, zero):
    size = 16 if path.is_slow else 256
    a, nan = small_integers(np.random.default_rng(0), (size, size), dtype), poisoned((size, size), dtype)
    assert_exact(path.matmul(a, a, nan, beta=zero), reference(a, a))
    assert_exact(path.matmul(nan, a, a, alpha=zero), a)
    assert_exact(path.matmul(nan, nan, nan, alpha=zero, beta=zero, out=nan), np.zeros((size, size)))


@on_one_generation
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_tail_of_k_reads_no_neighbour(path, dtype):
    rng, size = np.random.default_rng(0), 9 if path.is_slow else 257
    a, b = (laid_out(small_integers(rng, (size, 33), dtype), "padded") for _ in range(2))
    assert_exact(path.matmul(a, b.T), reference(a, b.T))
    a, b = (laid_out(small_integers(rng, (33, size), dtype), "padded") for _ in range(2))
    assert_exact(path.matmul(a.T, b), reference(a.T, b))


@pytest.mark.sweep
@on_paths(without="cublas")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_rows_bits_do_not_depend_on_the_other_rows(path, dtype):
    rng, (k, n) = np.random.default_rng(0), (40, 8) if path.is_slow else (1000, 264)
    a, b = random_values(rng, (257, k), dtype), random_values(rng, (k, n), dtype)
    wild = a.copy()
    wild[1], wild[2] = np.inf, 1e30
    stacks = [a[:1], a[:2], a[:17], a, wild[:17], np.asfortranarray(a[:17])]
    assert (
        len({path.matmul(x, b, out_dtype="float32", batch_invariant=True)[0].tobytes() for x in stacks}) == 1
    )


@on_one_generation
def test_int8_sums_do_not_wrap_at_8_bits(path):
    a = np.full((32, 64), 127, np.int8)
    assert_exact(path.matmul(a, a.T), np.full((32, 32), 1032256), "int32")


def _fresh_process(code, tmp_path, **variables):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GEMMSMITH_CACHE_DIR": str(tmp_path),
    }
    command = [sys.executable, "-c", f"import hashlib, numpy as np, gemmsmith as gs\n{code}"]
    return subprocess.run(
        command, env=environment | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_timing_does_not_pick_the_algorithm(device, tmp_path):
    code = (
        f"a = gs.array(np.random.default_rng(0).standard_normal((96, 3000)), 'float16', {device!r})\n"
        "print(hashlib.sha256(gs.matmul(a, a.T, out_dtype='float32').numpy().tobytes()).hexdigest())"
    )
    seeds = "0123456789" if device == "cuda" else "012"
    with ThreadPoolExecutor(5) as pool:
        hashes = set(pool.map(lambda seed: _fresh_process(code, tmp_path / seed, PYTHONHASHSEED=seed), seeds))
    assert len(hashes) == 1


@pytest.mark.gpu
def test_the_tf32_override_does_not_lower_precision(tmp_path):
    code = (
        "for dtype in ('float32', 'complex64'):\n"
        "    a, b = (gs.array(x, dtype, 'cuda') for x in (np.eye(1024), np.full((1024, 1024), 1 + 2**-12)))\n"
        "    print((gs.matmul(a, b, impl='cublas').numpy() == 1 + 2**-12).all())"
    )
    assert _fresh_process(code, tmp_path, NVIDIA_TF32_OVERRIDE="1").split() == ["True", "True"]


@on_paths(*CARD_PATHS)
def test_pytorchs_tf32_flag_does_not_lower_precision(path):
    torch = pytest.importorskip("torch")
    b, before = np.full((1024, 1024), 1 + 2**-12, np.float32), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        assert_exact(path.matmul(np.eye(1024, dtype=np.float32), b), b)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.targets("sm_80", "sm_90a", "sm_100a")
def test_a_rows_bits_do_not_depend_on_how_the_batch_is_broadcast(machine):
    rng = np.random.default_rng(0)
    a, b = random_values(rng, (2, 1, 2, 5, 33), "float16"), random_values(rng, (2, 1, 33, 24), "float16")

    def product(left, right):
        options = {"batch_invariant": True, "out_dtype": "float32"}
        return machine.get(gs.matmul(machine.put(left), machine.put(right), **options))

    whole = product(a, b)
    np.testing.assert_allclose(whole, reference(a, b), atol=1e-4)
    assert_exact(product(a[1, 0, 1, 3:], b[1, 0]), whole[1, 1, 1, 3:])
    assert_exact(product(np.broadcast_to(a[1, 0, 1, 3], (4, 33)), b[1, 0]), whole[1, 1, 1, [3] * 4])
