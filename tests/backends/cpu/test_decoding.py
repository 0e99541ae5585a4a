"""Quantised weights that generated code decodes."""

import numpy as np
import pytest

import gemmsmith as gs
from support.cpu import laid_out, poisoned
from support.processors import on
from support.quantized import DISTINCT, Kind, exact, reordered

pytestmark = pytest.mark.usefixtures("llvmlite")

KERNELS = ("decode_streamed", "decode_blocked")
INT4, NF4, NVFP4 = Kind("int4", 128), Kind("nf4", 64), Kind("nvfp4", 16)


def check(x, q, w, kernel, **options):
    """Exactly, unless the weights have more bits than bfloat16."""
    out = poisoned((*np.broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-2]), "float32")
    gs.plan(x, q.mT, out=out, kernel=kernel, **options)(x, q.mT, out=out)
    x, w = x.astype(float), w.astype(float).mT
    expected = np.maximum(x @ w, 0) if options.get("epilogue") else x @ w
    bound = (q.format == "nf4") * 2.0 ** (-8 if kernel == KERNELS[1] else -20) * (abs(x) @ abs(w))
    assert (abs(out - expected) <= bound).all(), kernel


@pytest.mark.sweep
@pytest.mark.usefixtures("small_blocks", "four_cores")
@pytest.mark.parametrize(
    ("processor", "kind"),
    [
        *(("host", kind) for kind in DISTINCT),
        *(("znver4", kind) for kind in (INT4, Kind("int4", 32, True), NF4, NVFP4, Kind("mxfp8", 32))),
        ("neoverse-n1", NVFP4),
    ],
    indirect=["processor"],
    ids=str,
)
def test_every_format(processor, kind):
    rng = np.random.default_rng(0)
    for n, k in ((139, 4177), (5, 7)):
        x = laid_out(rng.integers(-3, 4, (7, k)).astype("bfloat16"), "padded")
        for kernel in KERNELS:
            check(x, *exact(rng, (n, k), kind), kernel)


@pytest.mark.parametrize("kernel", KERNELS)
def test_batches_epilogues_and_reordered_columns(kernel):
    rng = np.random.default_rng(1)
    x = rng.integers(-3, 4, (3, 1, 1, 192)).astype("float16")
    check(x, *exact(rng, (2, 40, 192), Kind("int4", 32, True), "float16"), kernel, epilogue="relu")
    check(x[0, 0], *reordered(rng, (40, 192)), kernel)


@on("host", "znver4")
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("size", "scale"), [(2.0**127, 2.0**-20), (2.0**-131, 2.0**20), (2.0**20, 2.0**-130)]
)
def test_neither_codes_nor_scales_overflow_or_underflow_alone(processor, kernel, size, scale):
    codes, x = np.full((20, 128), 7, np.int8), np.full((7, 128), size, "bfloat16")
    q = gs.Quantized.from_codes(codes, np.full((20, 1), scale, "bfloat16"), "int4")
    check(x, q, codes * scale, kernel)


def test_the_extreme_scales_of_mxfp4():
    scales = np.uint8([[0], [254], [255]]).view("float8_e8m0fnu")
    q, x = (
        gs.Quantized.from_codes(np.full((3, 32), 2, np.uint8), scales, "mxfp4"),
        np.eye(7, 32, dtype="bfloat16"),
    )
    for kernel in KERNELS:
        out = gs.plan(x, q.T, out_dtype="float32", kernel=kernel)(x, q.T)
        np.testing.assert_array_equal(out, [[2.0**-127, 2.0**127, np.nan]] * 7)


def test_a_row_is_the_same_in_any_company():
    rng = np.random.default_rng(2)
    q, x = exact(rng, (70, 700), NF4)[0], rng.standard_normal((40, 700), np.float32)
    whole = gs.matmul(x, q.T, batch_invariant=True)
    for count in (1, 9):
        assert gs.matmul(x[:count], q.T, batch_invariant=True).tobytes() == whole[:count].tobytes()


@pytest.mark.parametrize(("kind", "dtype"), [(NVFP4, "float16"), (Kind("int8", None), "float32")], ids=str)
def test_generated_code_expands_weights_for_the_backward_product(kind, dtype):
    rng = np.random.default_rng(3)
    (q, w), x = exact(rng, (2, 300, 333), kind), rng.integers(-3, 4, (2, 5, 300)).astype(dtype)
    np.testing.assert_array_equal(gs.matmul(x, q, out_dtype="float32"), x.astype(float) @ w)
    assert gs.plan(x, q).steps[0].microseconds < w.size / 1000


@pytest.mark.parametrize(("m", "kernel"), [(1, KERNELS[0]), (64, KERNELS[1])])
def test_what_is_chosen(m, kernel):
    q = exact(np.random.default_rng(4), (512, 512), INT4)[0]
    assert gs.explain(np.empty((m, 512), "bfloat16"), q.T).candidates[0].name == kernel
