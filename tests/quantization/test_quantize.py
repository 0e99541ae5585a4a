"""`gs.quantize` and `dequantize`: against each format's definition on the CPU, and bit for bit on a GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gemmsmith as gs
from support import machines
from support.paths import on_paths
from support.products import dtype_of, laid_out
from support.quantized import DISTINCT, E2M1, EVERY, NF4, Kind, exact, reordered


def levels_of(format):
    if format in ("int4", "int8"):
        return np.arange(-128, 128.0) if format == "int8" else np.arange(-8, 8.0)
    if format in ("nf4", "mxfp4", "nvfp4"):
        return NF4 if format == "nf4" else E2M1
    codes = np.arange(256, dtype=np.uint8).view(dtype_of(format.replace("mxfp8", "float8_e4m3fn")))
    with np.errstate(invalid="ignore"):
        return codes[np.isfinite(codes)].astype(np.float64)


def weights(shape, dtype, seed=0):
    """Rows and stretches of very different sizes."""
    rng = np.random.default_rng(seed)
    sizes = np.exp2(rng.integers(-3, 3, (*shape[:-1], 1)) + np.arange(shape[-1]) // 48 % 3)
    return (rng.standard_normal(shape) * sizes).astype(dtype_of(dtype))


def by_group(kind, values, pick):
    height, width = kind.group if isinstance(kind.group, tuple) else (1, kind.group or values.shape[-1])
    for axis, step in ((-2, height), (-1, width)):
        values = pick.reduceat(values, range(0, values.shape[axis], step), axis)
    return values


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", EVERY, ids=str)
def test_each_element_gets_the_nearest_code_under_the_formats_scale(kind, dtype):
    w = weights((2, 131, 141) if isinstance(kind.group, tuple) else (2, 19, 141), dtype)
    q, wide = kind.of(w), w.astype(np.float64)
    assert (q.shape, q.dtype, q.format, q.group, q.device) == (w.shape, w.dtype, *kind[:2], "cpu")
    state, levels = q.state_dict(), levels_of(kind.format)
    scales = state["scales"].view(dtype_of(state["scale_type"].tobytes().decode()))[..., 0].astype(np.float64)
    scales *= state.get("global_scale", np.ones(2))[:, None, None]
    wanted, zeros = by_group(kind, np.abs(wide), np.maximum) / levels.max(), 0
    if kind.zero_point:
        high, low = (pick(by_group(kind, wide, pick), 0) for pick in (np.maximum, np.minimum))
        wanted, zeros = (high - low) / 15, kind.spread(state["zeros"], w.shape)[..., None] - 8.0
    if kind.format == "mxfp4":
        np.testing.assert_array_equal(scales, np.exp2(np.floor(np.log2(6 * wanted)) - 2))
    elif kind.format == "mxfp8":
        np.testing.assert_array_equal(scales, np.exp2(np.ceil(np.log2(wanted))))
    else:
        unit = 2**-4 if kind.format == "nvfp4" else 2**-8 if dtype != "float32" else 2**-22
        np.testing.assert_allclose(scales, wanted, rtol=unit)
    steps = kind.spread(scales, w.shape)
    nearest = np.abs((levels - zeros) * steps[..., None] - wide[..., None]).min(-1)
    found = q.dequantize("float32")
    assert (np.abs(found - wide) <= nearest + 2**-21 * np.abs(wide)).all()
    np.testing.assert_array_equal(q.dequantize(), found.astype(w.dtype), strict=True)
    np.testing.assert_array_equal(q.T.dequantize("float64"), found.mT.astype(np.float64), strict=True)


def awkward(shape, dtype):
    """With groups of NaN, Inf, zeros, and the type's least and greatest numbers."""
    import ml_dtypes

    w, limits = weights(shape, dtype), ml_dtypes.finfo(dtype_of(dtype))
    w[..., 1, 5], w[..., 2, -1], w[..., 3, :], w[..., 4, :] = np.nan, -np.inf, -0.0, limits.smallest_subnormal
    w[..., 5, 3], w[..., 6, :] = limits.max, w[..., 6, :] * limits.smallest_normal * 4
    return w


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", DISTINCT, ids=str)
def test_only_a_group_with_nan_or_inf_becomes_nan_and_nothing_overflows(kind, dtype):
    w = awkward((135, 140), dtype)
    found = kind.of(w).dequantize().astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_spoilt = kind.spread(by_group(kind, ~np.isfinite(w), np.logical_or), w.shape)
    np.testing.assert_array_equal(np.isnan(found), is_spoilt)
    assert not np.isinf(found).any() and not found[3][~is_spoilt[3]].any()


def assert_same_state(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    scale_type = dtype_of(expected["scale_type"].tobytes().decode())
    for state in (found, expected):
        with np.errstate(invalid="ignore"):
            state["scales"] = state["scales"].view(scale_type).astype(np.float32)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


KERNEL_CASES = [
    (Kind("float8_e5m2", None), "float16", (2, 19, 300), "transposed"),
    (Kind("int8", 128), "bfloat16", (136, 141), "transposed"),
    *((kind, "bfloat16", (19, 136), "dense") for kind in DISTINCT if kind.group not in (128, 16, (128, 128))),
    (Kind("int8", (128, 128)), "float32", (131, 13), "transposed"),
    (Kind("int4", 64), "float16", (2, 9, 77), "shifted"),
    (Kind("int4", 128), "bfloat16", (35, 264), "dense"),
    (Kind("nvfp4", 16), "float32", (2, 35, 130), "dense"),
    (Kind("float8_e4m3fn", None), "float16", (7, 2056), "dense"),
    (Kind("float8_e4m3fn", 128), "float64", (9, 130), "stepped"),
]


def check_kernels(name, kind, w):
    expected = kind.of(w)
    values = expected.dequantize()
    with machines.opened(name) as machine:
        found = kind.of(machine.put(w))
        assert_same_state(found, expected)
        codes = machine.get(found.array)[..., : expected.marks.quantization.sections["codes"].end]
        np.testing.assert_array_equal(codes, expected.array[..., : codes.shape[-1]], err_msg="the padding")
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(
                *(x.astype(float) for x in (machine.get(found.dequantize()), values))
            )


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["sm_90a", pytest.param("card", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "dtype", "shape", "layout"), KERNEL_CASES, ids=str)
def test_the_kernels_give_the_bits_of_the_cpu(name, kind, dtype, shape, layout):
    w = weights(shape, dtype) if kind.group == (128, 128) or dtype == "float64" else awkward(shape, dtype)
    if kind.format == "nvfp4":
        w[..., 5, 3] = 1
    if kind.format in ("mxfp4", "int4"):
        # Under a scale of one, these have every tie.
        w[..., 7, :64] = np.where(np.arange(64) % 32, np.arange(-28, 36).clip(max=28) / 4, 7)
        w[..., 7, 64:] = 0
    check_kernels(name, kind, laid_out(w, layout))


@pytest.mark.parametrize("name", ["sm_80", pytest.param("card", marks=pytest.mark.gpu)])
def test_a_row_that_registers_cannot_hold_is_read_twice(name):
    w = weights((1, 16400), "bfloat16")
    w[0, -3] = 500
    check_kernels(name, Kind("int8", None), w)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", DISTINCT, ids=str)
def test_the_kernels_on_a_large_matrix(kind):
    check_kernels("card", kind, weights((1000, 5120), "bfloat16"))


@given(
    st.sampled_from(EVERY),
    st.integers(0, 40),
    st.integers(0, 300),
    st.sampled_from([(), (2,), (0,), (2, 1)]),
)
def test_any_shape_survives_a_second_rounding(kind, rows, columns, batch):
    q = kind.of(weights((*batch, rows, columns), "float32"))
    once = q.dequantize()
    assert once.shape == q.shape == (*batch, rows, columns)
    # A zero point may move a group's ends by half a step.
    np.testing.assert_allclose(kind.of(once).dequantize(), once, rtol=1e-6, atol=8 * kind.zero_point)


@on_paths("cpu", "sm_90a", "card-tile")
def test_codes_come_back_as_their_values(path):
    rng = np.random.default_rng(0)
    pairs = [exact(rng, (2, 21, 70), Kind("int8", 16, True), "float32"), reordered(rng, (21, 72))]
    for q, values in pairs:
        np.testing.assert_array_equal(path.machine.get(path.put(q).dequantize("float32")), values)


@pytest.mark.parametrize("kind", EVERY, ids=str)
def test_a_layer_takes_little_more_than_its_codes_and_scales(kind):
    q = kind.of(np.zeros((192, 576), dtype_of("bfloat16")))
    state = q.state_dict()
    assert (
        q.nbytes
        == q.array.nbytes
        <= 1.01 * sum(state[x].nbytes for x in ("codes", "scales", "zeros") if x in state)
    )


W = np.ones((4, 64), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gs.quantize(W, "int3"), ValueError, "format must be one of 'int8', .* not 'int3'"),
        (lambda: gs.quantize(W, ["int4"]), ValueError, "format must be"),
        (
            lambda: gs.quantize(W, "int4", group=48),
            ValueError,
            "group must be 128 or 32 or 64 for int4, not 48",
        ),
        (lambda: gs.quantize(W, "int8", group=0), ValueError, "group must be None or 32"),
        (lambda: gs.quantize(W, "mxfp4", group=64), ValueError, "group must be 32 for mxfp4"),
        (lambda: gs.quantize(W, "nf4", zero_point=True), ValueError, "only int4 has zero points"),
        (lambda: gs.quantize(W, "int4", zero_point="no"), TypeError, "zero_point must be True or False"),
        (lambda: gs.quantize(W[0], "int4"), ValueError, r"w must be \(N, K\)"),
        (lambda: gs.quantize(W.astype(np.int8), "int4"), TypeError, "w must be float16, .* not int8"),
        (lambda: gs.quantize(W + 0j, "int4"), TypeError, "not complex64"),
        (lambda: gs.quantize("w", "int4"), TypeError, "its type is str"),
        (lambda: gs.quantize(gs.quantize(W, "int8"), "int4"), TypeError, "it is quantised"),
        (lambda: gs.quantize(gs.symmetric(W[:, :4]), "int4"), TypeError, "it is symmetric"),
        (lambda: gs.quantize(W, "int4").dequantize("int8"), TypeError, "dtype must be float16"),
        (lambda: gs.quantize(W, "int4").to("tpu"), ValueError, "device must be"),
        (
            lambda: gs.matmul(W, W.T, gs.quantize(W[:, :4], "int4")),
            TypeError,
            "c cannot be used: it is quantised",
        ),
        (lambda: gs.matmul(W, gs.quantize(W, "int4")), ValueError, "a has 64 columns but b has 4 rows"),
        (lambda: gs.triangular(gs.quantize(W, "int4")), ValueError, "cannot also be triangular"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call()
    assert isinstance(caught.value, gs.Error)


def test_lists_and_our_own_arrays():
    expected = gs.quantize(np.array([[1.0, -7.0]]), "int4")
    assert_same_state(gs.quantize([[1.0, -7.0]], "int4"), expected)
    ours = gs.quantize(gs.array([[1.0, -7.0]], requires_grad=True), "int4").T.dequantize()
    assert isinstance(ours, gs.Array) and ours.numpy().tolist() == [[1], [-7]]
