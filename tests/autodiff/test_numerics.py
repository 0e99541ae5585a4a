"""Long sums, narrow types and rows in no group, in every framework."""

import math
from contextlib import nullcontext
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.autodiff import float8
from support.frameworks import differentiate, on_frameworks
from support.planning import idle_gpu

TENTH = np.float32(0.1)
FLOAT8 = ml_dtypes.float8_e4m3fn
on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def assert_near(found, expected, roundings, dtype=np.float32):
    np.testing.assert_allclose(found, expected, rtol=roundings * float(ml_dtypes.finfo(dtype).eps) / 2)


@on_devices
@pytest.mark.parametrize("shape", [(10**7,), (10**6, 3), (3, 10**6)], ids=str)
def test_a_long_float32_sum_is_rounded_once(device, shape):
    total = gs.sum(gs.array(np.full(shape, TENTH), device=device)).numpy()
    assert total == np.float32(math.prod(shape) * float(TENTH)) and total.dtype == np.float32


@on_devices
@pytest.mark.parametrize("value", [0.1, 0.1 - 0.3j])
def test_a_long_sum_in_double_precision_is_pairwise(device, value):
    assert_near(gs.sum(gs.array(np.full(999_999, value), device=device)).numpy(), 999_999 * value, 16, float)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int16])
def test_sums_run_on_tile_kernels(machine, dtype):
    x = np.random.default_rng(0).integers(-3, 4, (3, 37)).astype(dtype) * dtype(
        1 + 9999 * (dtype is np.int16)
    )
    assert gs.sum(gs.array(x, device=str(machine.device))).numpy() == x.astype(np.int64).sum()


@pytest.mark.parametrize("seed", range(12))
def test_each_element_counts_once_whatever_the_strides(seed):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 2, 15, 16, 17, 33, 256, 275], 2)
    x = random.integers(-(2**30), 2**30, (3, *shape)).astype(float)
    x = x.transpose(random.permutation(3))[tuple(slice(None, None, s) for s in random.choice([1, -1, 2], 3))]
    assert gs.sum(x) == x.astype(np.int64).sum()


@pytest.mark.parametrize(
    "library", ["numpy", "torch", "torch-compiled", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_integers_are_summed_in_64_bits(library):
    total, convert = gs.sum, np.asarray
    if library == "cuda":
        total, convert = lambda x: gs.sum(x).numpy(), lambda x: gs.array(x, device="cuda")
    elif library != "numpy":
        torch = pytest.importorskip("torch")
        torch.compiler.reset()
        convert = torch.from_numpy
        total = torch.compile(gs.sum, fullgraph=True, backend="eager") if "compiled" in library else total
    for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"):
        value = min(np.iinfo(name).max, 2**54 + 1)
        result = np.asarray(total(convert(np.full((3, 100), value, name))))
        assert (int(result), result.dtype) == (300 * value, "uint64" if name == "uint64" else "int64")


def test_jax_sums_integers_in_the_widest_type_that_it_has():
    jax = pytest.importorskip("jax")
    x = jax.numpy.full(1001, 32767, "int16")
    assert int(gs.sum(x)) == int(jax.jit(gs.sum)(x)) == 1001 * 32767
    with pytest.raises(gs.ArgumentError, match="does not fit int32"):
        gs.sum(jax.numpy.full(3, 2**30, "int32"))


@on_frameworks()
def test_gradients_that_sum_many_rows(framework):
    def function(bias, c, alpha, beta, scale, shift, a, b):
        options = {"epilogue": lambda x, shift: x + shift, "epilogue_args": (shift,)}
        return gs.matmul(a, b, c, alpha=alpha, beta=beta, bias=bias, scale_b=scale, **options)

    rows, trained = 300_000, (ones(2), ones(1, 2), ones(), ones(), ones(1, 2), ones(2))
    _, *gradients = differentiate(framework, function, trained, (ones(rows, 1), ones(1, 2)), TENTH)
    for gradient in gradients:
        assert_near(gradient, 2 * rows * float(TENTH) / gradient.size, 16)


@on_frameworks()
def test_a_small_matrix_that_many_products_share(framework):
    count = 100_000
    with pytest.importorskip("jax").enable_x64() if framework == "jax" else nullcontext():
        _, gradient = differentiate(
            framework, lambda b, a: gs.matmul(a, b), [ones(2, 2)], [ones(count, 1, 2)], TENTH
        )
    assert_near(gradient, count * float(TENTH), 1)


@on_frameworks()
def test_an_experts_gradients_sum_many_rows_in_any_mode(framework):
    def function(bias, scale, x, w, ends):
        return gs.ragged_matmul(x, w, ends, bias=bias, scale_b=scale, precision="bf16")

    fixed = (ones(200_010, 1), ones(2, 1, 3), np.int32([200_000, 200_007]))
    _, *gradients = differentiate(framework, function, (ones(2, 3), ones(2, 1, 3)), fixed, TENTH)
    for gradient in gradients:
        assert_near(gradient.reshape(2, 3), np.full((3, 2), [200_000, 7]).T * float(TENTH), 2)


def gated(a, b, gate, **options):
    return gs.matmul(a, b, epilogue=lambda x, gate: x * gate, epilogue_args=(gate,), **options)


@on_frameworks("tape-sm_90a")
def test_a_wide_gate_on_float16_sums_gets_a_wide_gradient(framework):
    a, b = np.full((2, 10), 10, np.float16), np.full((10, 3), 10, np.float16)
    gate = np.full((2, 3), 1e-3, np.float32)
    _, gradient = differentiate(framework, lambda gate, a, b: gated(a, b, gate), [gate], (a, b), 128)
    assert (gradient == 128_000).all()


@on_frameworks()
@pytest.mark.parametrize("power", [10, -16])
def test_nothing_is_rounded_to_float16_behind_a_steep_or_flat_epilogue(framework, power):
    """Seed times gate is 2^20 or 2^-32, and the operands bring the gradients back into range."""
    size, steep = 2.0 ** (-10 if power > 0 else 14), 2.0**power
    a, b = np.full((2, 1), size * (power > 0), np.float16), np.full((1, 2), size, np.float16)

    def function(a, bias, b, gate):
        return gated(a, b, gate, bias=bias)

    trained, fixed = (a, np.zeros(2, np.float32)), (b, np.full(2, steep, np.float32))
    _, of_a, of_bias = differentiate(framework, function, trained, fixed, steep)
    assert (of_a == 2 * steep**2 * size).all() and (of_bias == 2 * steep**2).all()


@on_frameworks()
@pytest.mark.parametrize("epilogue", [None, "silu"])
def test_a_wide_bias_of_a_float16_product_gets_a_wide_gradient(framework, epilogue):
    def function(bias, a, b):
        return gs.matmul(a, b, bias=bias, epilogue=epilogue)

    fixed = (ones(1001, 1, dtype=np.float16), np.zeros((1, 2), np.float16))
    _, gradient = differentiate(framework, function, [ones(2)], fixed, 129)
    sigmoid = 1 / (1 + math.exp(-1))
    assert_near(gradient, 1001 * 129 * (sigmoid * (2 - sigmoid) if epilogue else 1), 16)


def test_a_wide_seed_is_not_rounded_first():
    a, b = np.full((1, 1), 2.0**-10, np.float16), np.full((1, 1), 2.0**-10, np.float16)
    assert gs.matmul_backward(a, b, None, np.float32([[2**20]]))[:2] == (1024, 1024)


def scaled(q, scale, w):
    return gs.matmul(q, w, scale_a=scale)


@on_frameworks()
@pytest.mark.parametrize("scales", [(1e-3, 1e-3), (100, 1e-3), (1e6, 1e6)], ids=str)
def test_a_gradient_that_float8_would_lose_is_refused(framework, scales):
    fixed = (np.float32(scales).reshape(2, 1), ones(4, 3, dtype=FLOAT8))
    # JAX wraps what a callback raises.
    with pytest.raises(
        Exception if framework == "jax" else gs.ArgumentError, match=r"would be lost.*wider type"
    ):
        differentiate(framework, scaled, [ones(2, 4, dtype=FLOAT8)], fixed, 0.01)


@on_frameworks("tape-sm_90a")
def test_of_a_large_float8_gradient_the_host_reads_one_number_for_each_row(framework, monkeypatch):
    read, real = [], float8.to_host
    monkeypatch.setattr(float8, "to_host", lambda view: read.append(view.shape) or real(view))
    scale, fixed = np.float32([[0.7], [30], [0], [2**-7]] * 18), ones(64, 3, dtype=FLOAT8)
    _, gradient = differentiate(framework, scaled, [ones(72, 64, dtype=FLOAT8)], (scale, fixed))
    assert (gradient == (3 * scale).astype(FLOAT8).astype(float)).all()
    assert read == [(72,)]
    scale[71] = 1e-3
    with pytest.raises(Exception if framework == "jax" else gs.ArgumentError, match="would be lost"):
        differentiate(framework, scaled, [ones(72, 64, dtype=FLOAT8)], (scale, fixed))


def test_the_gradients_of_float8_factors_take_one_product_of_16_bits_each(caplog):
    a = np.zeros((2048, 2048), FLOAT8)
    with (
        idle_gpu(),
        caplog.at_level("DEBUG", "gemmsmith"),
        mock.patch("gemmsmith.autodiff.running.check_range"),
    ):
        gs.matmul_backward(a, a, None, np.zeros(a.shape, np.float32), impl="tile")
    assert caplog.text.count("inputs rounded to bfloat16 and multiplied") == 2


@on_frameworks()
def test_so_is_that_of_a_sum_of_float8(framework):
    assert differentiate(framework, gs.sum, [ones(2, 3, dtype=FLOAT8)], seed=2)[1].tolist() == [[2] * 3] * 2
    with pytest.raises(Exception if framework == "jax" else gs.ArgumentError, match="would be lost"):
        differentiate(framework, gs.sum, [ones(2, 3, dtype=FLOAT8)], seed=1e-4)


@on_frameworks()
def test_exponents_scale_the_gradient_of_a_ragged_product(framework):
    def function(x, w, ends, rows, experts):
        return gs.ragged_matmul(x, w, ends, scale_a=rows, scale_b=experts)

    scales = [np.float32(x).astype(ml_dtypes.float8_e8m0fnu) for x in ([[1], [2], [4]], [8, 16])]
    _, gradient = differentiate(framework, function, [ones(3, 1)], (ones(2, 1, 1), np.int32([1, 2]), *scales))
    assert gradient.tolist() == [[8], [32], [0]]


@on_frameworks()
def test_a_gradient_that_float8_can_hold_is_rounded_once(framework):
    scale = np.float32([[0.7], [30]])
    _, gradient = differentiate(
        framework, scaled, [ones(2, 4, dtype=FLOAT8)], (scale, ones(4, 3, dtype=FLOAT8))
    )
    assert (gradient == (3 * scale).astype(FLOAT8).astype(float)).all()


@on_frameworks()
@pytest.mark.parametrize("has_epilogue", [False, True])
def test_rows_past_the_last_group_reach_no_gradient(framework, has_epilogue):
    def function(x, w, c, alpha, beta, bias, scale_a, scale_b, gate, shift, ends):
        options = {"alpha": alpha, "beta": beta, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
        if has_epilogue:
            options.update(
                epilogue=lambda y, gate, shift: gs.ops.log(y * gate * shift), epilogue_args=(gate, shift)
            )
        y = gs.ragged_matmul(x, w, ends, c=c, **options)
        return y if has_epilogue else gs.ragged_matmul(y, w, ends, c=gate, bias=shift)

    shapes = [(5, 2), (2, 2, 2), (5, 2), (), (), (2,), (5, 1), (), (5, 2), (2,)]
    random, ends = np.random.default_rng(0), [np.int32([1, 3])]
    clean = [np.asarray(random.uniform(1, 2, shape), np.float32) for shape in shapes]
    dirty, seed = [x.copy() for x in clean], ones(5, 2)
    for x in (*dirty, seed):
        if x.shape[:1] == (5,):
            x[3:] = np.nan
    expected = differentiate("tape", function, [x[:3] if x.shape[:1] == (5,) else x for x in clean], ends)
    for found, live in zip(differentiate(framework, function, dirty, ends, seed), expected, strict=True):
        if found.shape[:1] == (5,):
            assert (found[3:] == 0).all()
            found = found[:3]
        assert_near(found, live, 32)
