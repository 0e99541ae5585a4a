"""8-bit products and their scales, on every path."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from support.paths import on_paths
from support.products import (
    assert_exact,
    dtype_of,
    laid_out,
    random_values,
    reference,
    small_integers,
    widened,
)
from support.scales import powers_of_two, scaled_reference

M, N, K = 5, 130, 260
SHAPES_OF_A = {"none": None, "tensor": (), "line": (M, 1), "strip": (M, 3), "block": (1, 3)}
SHAPES_OF_B = {"none": None, "tensor": (1, 1), "line": (N,), "strip": (3, N), "block": (3, 2)}
PATHS = ("cpu", "sm_90a", "fake-cublas", "card-default")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check_scales(path, rng, dtype, shape_a, shape_b, batch=()):
    a, b = small_integers(rng, (*batch, M, K), dtype), small_integers(rng, (K, N), dtype)
    scale_a, scale_b = (None if x is None else powers_of_two(rng, x) for x in (shape_a, shape_b))
    found = path.matmul(a, b, scale_a=scale_a, scale_b=scale_b, alpha=0.5, bias=1, out_dtype="float32")
    assert_exact(found, 0.5 * scaled_reference(a, b, scale_a, scale_b) + 1)


@on_paths("cpu")
@pytest.mark.parametrize("kind_a", SHAPES_OF_A)
@pytest.mark.parametrize("kind_b", SHAPES_OF_B)
def test_every_pair_of_scales(path, rng, kind_a, kind_b):
    check_scales(path, rng, "float8_e4m3fn", SHAPES_OF_A[kind_a], SHAPES_OF_B[kind_b])


@on_paths(*PATHS)
def test_scales_of_rows_and_columns_follow_the_batch(path, rng):
    check_scales(path, rng, "float8_e5m2", (2, M, 1), (1, N), batch=(2,))


@on_paths("cpu", "sm_90a")
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_block_scales_follow_the_batch(path, rng, dtype):
    check_scales(path, rng, dtype, (2, M, 3), (3, 2), batch=(2,))


def far_apart(rng, shape, exponent):
    return np.ldexp(rng.choice(np.float32([-1.25, 1, 1.5]), shape), exponent + rng.integers(-1, 2, shape))


@pytest.mark.sweep
@on_paths("cpu", "sm_90a", "card-tile", "card-cublas")
@pytest.mark.parametrize(
    ("dtype", "size", "kinds"),
    [
        ("float8_e5m2", 2.0**12, "line line"),
        ("float8_e5m2", 2.0**-14, "tensor line"),
        ("float8_e4m3fn", 32, "line tensor"),
        ("float8_e5m2", 2.0**12, "strip line"),
        ("float8_e5m2", 2.0**-14, "line block"),
        ("bfloat16", 2.0**50, "line line"),
        ("float32", 2.0**-50, "tensor strip"),
    ],
)
def test_a_huge_scale_meets_a_tiny_one(path, rng, dtype, size, kinds):
    if "cublas" in path.name and ("strip" in kinds or "block" in kinds):
        kinds = "line line"
    (left, right), n, k = kinds.split(), 8, 144
    shape_a = {"tensor": (), "line": (M, 1), "strip": (M, 2)}[left]
    shape_b = {"tensor": (), "line": (n,), "strip": (2, n), "block": (2, 1)}[right]
    a, b = ((size * rng.integers(-1, 2, x)).astype(dtype_of(dtype)) for x in ((M, k), (n, k)))
    a[2], b = 0, b.T
    for exponent in (124, -124):
        scales = {"scale_a": far_apart(rng, shape_a, exponent), "scale_b": far_apart(rng, shape_b, -exponent)}
        expected = scaled_reference(a, b, *scales.values())
        assert_exact(path.matmul(a, b, **scales, out_dtype="float32"), expected)
        assert (gs.error_bound(a, b, **scales, out_dtype="float32") < 0.1 * k * size**2).all()


@on_paths("cpu", "sm_90a", "card-tile")
@pytest.mark.parametrize("swap", [False, True])
def test_scales_whose_product_is_out_of_range(path, swap):
    """Rows and columns of every size meet, and some of their sums are zero."""
    exponents = np.array([-149, -127, -100, -64, -63, -20, 0, 63, 64, 65, 100, 126])
    scale_a, scale_b = np.ldexp(np.float32(1), exponents)[:, None], np.ldexp(np.float32(1.5), exponents[1:])
    for size in (0, 2.0**-16, 2.0**15):
        a, b = (np.full((lines, 16), size, dtype_of("float8_e5m2")) for lines in (12, 11))
        options = {"scale_a": scale_a, "scale_b": scale_b, "out_dtype": "float32"}
        pin = {} if path.name == "cpu" else {"kernel": "gemm", "knobs": {"swap": swap}}

        def call(a, b, out_dtype, pin=pin, **scales):
            return gs.plan(a, b, **scales, out_dtype=out_dtype, **pin)(a, b, **scales)

        with np.errstate(over="ignore"):
            expected = scaled_reference(a, b.T, scale_a, scale_b).astype(np.float32)
        np.testing.assert_allclose(path.matmul(a, b.T, call=call, **options), expected, 0, 2.0**-148)


@pytest.mark.sweep
@on_paths("cpu", "sm_90a", "card-tile")
@pytest.mark.parametrize("groups", [(None, None), (128, None)])
def test_a_huge_quantised_operand_meets_a_tiny_one(path, rng, groups):
    for exponent in (124, -110):
        x, w = (rng.choice(np.float32([-1.75, 0, 1.75]), (lines, 144)) for lines in (M, 8))
        a = gs.quantize(np.ldexp(x, exponent), "float8_e4m3fn", group=groups[0])
        b = gs.quantize(np.ldexp(w, -exponent // 8 * 7), "float8_e4m3fn", group=groups[1])
        expected = 2.0**-100 * widened(a.dequantize()) @ widened(b.dequantize()).T * 2.0**90
        assert_exact(path.matmul(a, b.T, scale_a=2.0**-100, scale_b=2.0**90), expected)


@on_paths("fake-cublas")
def test_cublas_says_that_it_has_no_block_scales(path, rng):
    with pytest.raises(ValueError, match="no block scales"):
        check_scales(path, rng, "float8_e4m3fn", (M, 3), (3, 2))


@on_paths(*PATHS)
def test_an_integer_bias_keeps_a_sum_exact_and_a_scale_makes_it_float32(path):
    a, bias = np.full((4, 1100), 127, np.int8), np.int32([1, 2, 3, 2**31 - 1])
    exact = np.full((4, 4), 1100 * 127**2, np.int32)
    assert_exact(path.matmul(a, a.T, bias=bias), exact + bias, "int32")
    assert_exact(path.matmul(a, a.T, scale_a=2), 2 * exact.astype(np.float32), "float32")


@on_paths(*PATHS)
@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("int8", [0, 2, 2, -128, 127, 127, 0]),
        ("uint8", [0, 2, 2, 0, 255, 255, 0]),
        ("float8_e4m3fn", [0.5, 1.5, 2.5, -448, 448, 448, np.nan]),
    ],
)
def test_requantised_results_round_and_saturate(path, result, expected):
    a, scales = (
        np.ones((40, 4), np.int8),
        np.resize(np.float32([0.5, 1.5, 2.5, -1e3, 1e9, np.inf, np.nan]), 64),
    )
    found = path.matmul(a, np.ones((4, 64), np.int8), scale_a=0.25, scale_b=scales, out_dtype=result)
    assert_exact(found, np.broadcast_to(np.resize(expected, 64), (40, 64)), result)


@pytest.mark.parametrize(("left", "right"), [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8")])
@pytest.mark.parametrize("side", [3, 70])
def test_long_sums_of_bytes_are_exact_on_the_cpu(rng, left, right, side):
    k = 140_001 if side == 3 else 2500
    a, b = random_values(rng, (side, k), left), laid_out(random_values(rng, (k, side), right), "transposed")
    a[0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).max
    assert_exact(gs.matmul(a, b), reference(a, b).astype(np.int64).astype(np.int32), "int32")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_a": np.ones(M)}, r"scale_a has shape \(5,\).*\(5, 1\) for each row, \(5, 3\) for each 128"),
        ({"scale_b": np.ones((N, 1))}, r"\(1, 130\) for each column.*\(3, 2\) for each 128x128 block"),
        ({"scale_a": np.ones((2, M, 1))}, "batch axes that broadcast"),
        ({"scale_a": 2.0, "out_dtype": "int32"}, "finished in float32"),
    ],
)
def test_a_scale_that_does_not_fit_is_refused(options, message):
    with pytest.raises(gs.Error, match=message):
        gs.matmul(np.ones((M, K), np.int8), np.ones((K, N), np.int8), **options)


@on_paths("cpu", "sm_90a", "card-tile")
@pytest.mark.parametrize("shapes", [((4, 1), (1, N)), ((4, 3), (3, 2))])
def test_the_error_bound_covers_float8s_short_sums(path, rng, shapes):
    """The first row is the worst case: one large term, beside which each of the others is just cut off."""
    a, b = random_values(rng, (4, K), "float8_e4m3fn"), random_values(rng, (K, N), "float8_e4m3fn")
    a[0], a[0, ::128], b[:, 0], b[::128, 0] = 1.875, 256, 0.5, 32
    scale_a, scale_b = (rng.uniform(0.5, 2, shape).astype(np.float32) for shape in shapes)
    options = {"scale_a": scale_a, "scale_b": scale_b, "bias": 0.1}
    error = np.abs(path.matmul(a, b, **options) - (scaled_reference(a, b, scale_a, scale_b) + 0.1))
    bound = gs.error_bound(a, b, **options)
    assert (error <= bound).all()
    assert (bound < 0.02 * scaled_reference(np.abs(a), np.abs(b), scale_a, scale_b)).all()


@pytest.mark.parametrize("shapes", [((K,), (K, N)), ((2, M, K), (K,))])
def test_the_error_bound_covers_scaled_integers_and_vectors(rng, shapes):
    a, b = (random_values(rng, shape, "int8") for shape in shapes)
    options = {"scale_a": 0.1, "scale_b": np.float64([0.3]), "bias": np.float64([1 / 3])}
    error, bound = (
        np.abs(gs.matmul(a, b, **options) - (0.03 * reference(a, b) + 1 / 3)),
        gs.error_bound(a, b, **options),
    )
    assert error.any()
    assert (error <= bound).all()
    assert (bound < 1).all()


E8M0 = ml_dtypes.float8_e8m0fnu


@on_paths("cpu", "sm_90a", "card-tile", "card-sm_80-tile", "card-default")
@pytest.mark.parametrize(("kind_a", "kind_b"), [("tensor", "line"), ("line", "tensor"), ("strip", "block")])
def test_scales_that_are_only_an_exponent(path, rng, kind_a, kind_b):
    a, b = (small_integers(rng, shape, "float8_e4m3fn") for shape in ((M, K), (K, N)))
    scale_a, scale_b = (np.array(powers_of_two(rng, x)) for x in (SHAPES_OF_A[kind_a], SHAPES_OF_B[kind_b]))
    scale_a, scale_b = np.abs(scale_a), np.abs(scale_b)
    narrow = {"scale_a": np.array(scale_a, E8M0), "scale_b": np.array(scale_b, E8M0)}
    assert_exact(path.matmul(a, b, **narrow), scaled_reference(a, b, scale_a, scale_b))
    assert (gs.error_bound(a, b, **narrow) == gs.error_bound(a, b, scale_a=scale_a, scale_b=scale_b)).all()


@on_paths("cpu", "sm_80", "sm_90a", "fake-cublas", "card-tile", "card-cublas")
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float64"])
@pytest.mark.sweep
def test_every_exponent_and_nan(path, dtype):
    codes, expected = np.arange(256, dtype=np.uint8), np.append(2.0 ** np.arange(-127, 128), np.nan)
    a, b = (np.zeros(shape).astype(dtype) for shape in ((256, 144), (144, 16)))
    a[:, 0] = b[0] = 1
    by_rows = codes.view(E8M0)[:, None]
    by_strips = np.stack([codes, np.full_like(codes, 127)], 1).view(E8M0)
    for scale in [by_rows] if path.impl == "cublas" else [by_rows, by_strips]:
        np.testing.assert_array_equal(path.matmul(a, b, scale_a=scale)[:, 3], expected)


@pytest.mark.parametrize("target", [None, "sm_90a"])
def test_pytorchs_exponents_scale_a_product_and_its_gradient(target):
    torch = pytest.importorskip("torch")
    a, scale = torch.ones(2, 3, requires_grad=True), torch.tensor([[0.5], [4]]).to(torch.float8_e8m0fnu)
    with gs.simulate(target) if target else contextlib.nullcontext():
        assert gs.matmul(a.detach(), a.detach().T, scale_b=scale[1, 0]).tolist() == [[12, 12]] * 2
    found = gs.matmul(a, torch.ones(3, 1), scale_a=scale)
    found.sum().backward()
    assert found.tolist() == [[1.5], [12]] and a.grad.tolist() == [[0.5] * 3, [4] * 3]
    with pytest.raises(gs.ArgumentTypeError, match="cannot hold a gradient"):
        gs.matmul(a, torch.ones(3, 1), scale_a=scale.requires_grad_()).sum().backward()


def test_jaxs_exponents_scale_a_product():
    jax = pytest.importorskip("jax")
    a, scale = jax.numpy.ones((2, 3)), jax.numpy.array([[0.5], [4]], E8M0)

    def scaled(a, scale):
        return gs.matmul(a, a[0], scale_a=scale)

    assert scaled(a, scale).tolist() == jax.jit(scaled)(a, scale).tolist() == [1.5, 12]


@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "out", "out_dtype"])
def test_exponents_are_refused_as_operands_and_results(name):
    ones = np.ones((2, 2), np.float32)
    given = {"a": ones, "b": ones, name: E8M0 if name == "out_dtype" else ones.astype(E8M0)}
    with pytest.raises(gs.ArgumentTypeError, match="float8_e8m0fnu, which has no sign and no zero"):
        gs.matmul(given.pop("a"), given.pop("b"), **given)
