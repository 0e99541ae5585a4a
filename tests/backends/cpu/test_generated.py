"""The generated products, on this processor and on models of others."""

import itertools
import os

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.cpu.native import arithmetic, blocked, streamed
from gemmsmith.core import dtypes
from gemmsmith.runtime.native import compiler
from support.cpu import LAYOUTS, Product, assert_close, at_the_end_of_memory, laid_out, random
from support.processors import PROCESSORS, on

pytestmark = pytest.mark.usefixtures("llvmlite")


def check(a, b, *arguments, kernel, knobs=None, **options):
    """Against float64, or exactly for integers."""
    each = Product(a, b, *arguments, **options)
    each.candidates, each.knobs = [kernel], knobs
    if each.problem.scalar_type.is_integer:
        each.assert_gives((a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32))
    else:
        assert_close(each)


@pytest.mark.usefixtures("small_blocks", "four_cores")
@pytest.mark.parametrize(
    ("processor", "left", "right"),
    [
        *(("host", x, x) for x in ("bfloat16", "float16", "int8", "float64")),
        ("host", "float8_e4m3fn", "float8_e5m2"),
        ("host", "int8", "bfloat16"),
        ("znver4", "bfloat16", "bfloat16"),
        ("znver4", "int8", "int8"),
        ("alderlake", "uint8", "int8"),
        ("alderlake", "uint8", "uint8"),
        ("neoverse-n1", "float16", "float16"),
        ("neoverse-n1", "int8", "uint8"),
        ("x86-64", "float16", "bfloat16"),
    ],
    indirect=["processor"],
)
@pytest.mark.sweep
def test_every_method_in_every_layout(processor, left, right):
    rng = np.random.default_rng(0)
    for number, layouts in enumerate(
        [*itertools.product(("padded", "padded columns"), repeat=2), LAYOUTS[-2:]]
    ):
        for kernel, m, n, k in (("blocked", 101, 71, 1101), ("streamed", 75, 7, 2301)):
            a, b = map(laid_out, (random(rng, (m, k), left), random(rng, (k, n), right)), layouts)
            check(a, b, kernel=kernel, knobs={"transposed": False})
            if left == right and number == 1:
                check(b.T, a.T, kernel=kernel, knobs={"transposed": True})


@on("host", "znver4")
def test_every_tile(processor):
    rng = np.random.default_rng(1)
    a, b = random(rng, (53, 70), "int8"), random(rng, (70, 67), "int8")
    for vectors in blocked.tiles(processor):
        check(a, b, kernel="blocked", knobs={"transposed": False, "vectors": vectors})
    for n in (1, 2, 32):
        check(a, b[:, :n], kernel="streamed", knobs={"transposed": False})


@pytest.mark.usefixtures("small_blocks", "four_cores")
def test_random_shapes_and_batches():
    rng = np.random.default_rng(2)
    for _ in range(60):
        m, n, k = (int(2 ** rng.uniform(0, top)) for top in (8, 8, 10))
        batches = [((), ()), ((3,), (3,)), ((2, 1), (3,)), ((2, 3), (2, 1))][rng.integers(4)]
        a, b = (
            laid_out(random(rng, (*batch, *shape), "bfloat16"), rng.choice(LAYOUTS))
            for batch, shape in zip(batches, ((m, k), (k, n)), strict=True)
        )
        check(a, b, kernel="blocked", knobs={"transposed": bool(rng.integers(2))})
        if min(m, n) <= 4:
            check(a, b, kernel="streamed")


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@on("host", "znver4")
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_nothing_past_an_operand_is_read(processor, dtype):
    rng = np.random.default_rng(3)
    for kernel, turn in itertools.product(("blocked", "streamed"), (np.asarray, np.transpose)):
        a, b = (turn(at_the_end_of_memory(turn(random(rng, x, dtype)))) for x in ((51, 131), (131, 7)))
        check(a, b, kernel=kernel, knobs={"transposed": False})


@on("host", "znver4")
@pytest.mark.parametrize("kernel", ["blocked", "streamed"])
@pytest.mark.parametrize(
    ("x", "y"), [(2.0**-130, 2.0**100), (2.0**100, -(2.0**-133)), (2.0**-70, 2.0**-70), (2.0**-126, 2.0**-20)]
)
def test_subnormals_count(processor, kernel, x, y):
    a, b = np.zeros((30, 700), "bfloat16"), np.zeros((7, 700), "bfloat16").T
    a[17, 601], b[601, 5] = x, y
    a[:, 3] = b[4] = 1
    expected = np.zeros((30, 7), np.float32)
    expected[17, 5] = x * y
    out = gs.plan(a, b, out_dtype="float32", kernel=kernel, knobs={"transposed": False})(a, b)
    np.testing.assert_array_equal(out, expected)


@on("host", "znver4")
def test_a_sum_that_cancels_to_a_subnormal_counts(processor):
    near = 2.0**-57 * (1 + 2.0**-7)
    a = np.array([[near, -(2.0**-57)]], "bfloat16")
    b = np.array([[near], [2.0**-57 * (1 + 2.0**-6)]], "bfloat16")
    plan = gs.plan(a, b, out_dtype="float32", kernel="blocked", knobs={"transposed": False})
    assert plan(a, b) == 2.0**-128


@on("host", "znver4")
@pytest.mark.parametrize("kernel", ["blocked", "streamed"])
def test_integer_sums_never_saturate_and_wrap_in_int32(processor, kernel):
    a, b = np.full((2, 140000), -128, np.int8), np.full((7, 140000), -128, np.int8).T
    a[1], b[:, 1] = 127, 127
    check(a, b, kernel=kernel, knobs={"transposed": False})


@on("host", "znver4")
@pytest.mark.parametrize("kernel", ["blocked", "streamed"])
def test_padding_spreads_no_infinity(processor, kernel):
    a, b = np.ones((13, 67), "bfloat16"), np.ones((7, 67), "bfloat16").T
    a[12, 66], b[66, 6], a[0, 0] = np.inf, -np.inf, np.nan
    expected = np.full((13, 7), 67.0)
    expected[12], expected[:, 6], expected[0] = np.inf, -np.inf, np.nan
    out = gs.plan(a, b, kernel=kernel, knobs={"transposed": False})(a, b)
    np.testing.assert_array_equal(out.astype(float), expected)


@pytest.mark.parametrize(("out_dtype", "layout"), [("bfloat16", "padded"), ("float32", "strided")])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_finish_has_the_bits_of_numpys(out_dtype, layout, transposed):
    rng = np.random.default_rng(4)
    a, b = random(rng, (2, 150, 40), "int8"), random(rng, (2, 40, 37), "int8")
    c = laid_out(random(rng, (150, 37), "float16"), "columns")
    scale_a, scale_b, bias = (random(rng, x, "float32") for x in ((150, 1), (1, 37), (37,)))
    options = {"alpha": 0.3, "beta": -1.7, "scale_a": scale_a, "scale_b": scale_b, "bias": bias}
    out = laid_out(np.zeros((2, 150, 37), out_dtype), layout)
    plan = gs.plan(a, b, c, out=out, kernel="blocked", knobs={"transposed": transposed}, **options)
    assert plan.scratch_bytes == 0
    sums = (a.astype(np.int32) @ b.astype(np.int32)).astype(np.float32)
    expected = sums * scale_a * scale_b * np.float32(0.3) + c.astype(np.float32) * np.float32(-1.7) + bias
    assert plan(a, b, c, out=out, **options).tobytes() == expected.astype(out_dtype).tobytes()


@pytest.mark.usefixtures("small_panels")
def test_an_epilogue_runs_on_panels_of_sums():
    rng = np.random.default_rng(5)
    a, b = (rng.integers(-3, 4, shape).astype("bfloat16") for shape in ((70, 300), (300, 90)))
    plan = gs.plan(a, b, epilogue="relu", out_dtype="float32", kernel="blocked")
    assert "copies" not in str(plan.steps[0])
    np.testing.assert_array_equal(plan(a, b), np.maximum(a.astype(float) @ b.astype(float), 0))


@pytest.mark.parametrize(
    ("m", "dtype", "name"),
    [
        (1024, "bfloat16", "blocked"),
        (1024, "int8", "blocked"),
        (1, "float16", "streamed"),
        (16, "float32", "blocked"),
        (1, "float32", "direct"),
        (1024, "float32", "direct"),
    ],
)
@on("haswell", "znver4")
def test_what_is_chosen(processor, m, dtype, name):
    assert gs.explain(np.empty((m, 2048), dtype), np.empty((2048, 2048), dtype).T).candidates[0].name == name


def test_explain_says_what_llvmlite_would_give(monkeypatch):
    monkeypatch.setattr(compiler, "available", lambda: False)
    x = np.ones((256, 256), ml_dtypes.bfloat16)
    assert "would be faster, but needs llvmlite: pip install 'gemmsmith[cpu]'" in str(gs.explain(x, x))
    assert (gs.plan(x, x)(x, x) == 256).all()


@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("znver4", "bfloat16", "vdpbf16ps"),
        ("znver4", "int8", "vpdpbusd"),
        ("alderlake", "int8", "vpdpbusd"),
        ("skylake-avx512", "int8", "vpmaddwd"),
        ("neoverse-n1", "float16", "fmla"),
    ],
)
def test_the_real_instructions_build(name, dtype, instruction):
    compiler._llvm().initialize_all_targets()
    compiler._llvm().initialize_all_asmprinters()
    target, dtype = PROCESSORS[name], dtypes.named(dtype)
    if target.triple[:3] != compiler.processor().triple[:3] and instruction == "vpmaddwd":
        pytest.skip("llvmlite has only this processor's assembly parser")
    chosen = arithmetic.fastest(dtype, dtype, dtypes.int32 if dtype.is_integer else dtypes.float32, target)
    vectors, rows = next(iter(blocked.tiles(target).items()))
    for function in (blocked.Blocked(chosen, rows, vectors, False), streamed.Dot(dtype, chosen, 1)):
        assert instruction in compiler.assembly(function, target)


def test_code_comes_from_the_disk_cache_unless_that_is_damaged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    x = np.ones((9, 9), "bfloat16")

    def compilations():
        compiler._load.cache_clear()
        caplog.clear()
        with caplog.at_level("DEBUG", "gemmsmith"):
            assert (gs.plan(x, x, kernel="streamed")(x, x) == 9).all()
        return caplog.text.count("compiling")

    built, entries = compilations(), list((tmp_path / "kernels").iterdir())
    assert built == len(entries) > 0
    assert compilations() == 0
    entries[0].write_bytes(entries[0].read_bytes()[:-1])
    assert compilations() == 1
