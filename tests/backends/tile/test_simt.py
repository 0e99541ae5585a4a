"""Each form of the SIMT kernel, whichever the estimates would choose."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.tile.simt import Simt
from gemmsmith.core import dtypes
from gemmsmith.core.targets import TARGETS
from gemmsmith.kernels.spec import EpilogueSpec, SimtSpec, TensorSpec
from gemmsmith.planner.algorithm import Refusal, offer, variants
from gemmsmith.planner.steps import Kernel
from support import pinning
from support.cubins import assert_clean_build
from support.planning import idle_gpu
from support.products import (
    assert_accurate,
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
)


@pytest.fixture
def multiply(machine):
    """Runs a product with the tile width that it is given, and perhaps with `parts` splits of K."""

    def run(width, *operands, parts=None, **options):
        knobs = {"width": width} if parts is None else {"width": width, "parts": parts}
        return pinning.multiply(machine, pinning.Pin("plain", knobs), *operands, **options)

    return run


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("width", "layouts"), [(64, ("padded", "transposed")), (128, ("transposed", "padded"))]
)
def test_tiles_cover_ragged_edges(multiply, width, layouts):
    rng, (m, n, k) = np.random.default_rng(0), (width + 3, width + 1, 19)
    a, b = (
        laid_out(small_integers(rng, s, "float16"), how)
        for s, how in zip([(m, k), (k, n)], layouts, strict=True)
    )
    c, out = small_integers(rng, (n,), "float32"), laid_out(poisoned((m, n), "float16"), "padded")
    assert_exact(multiply(width, a, b, c, alpha=2, beta=-1, out=out), reference(a, b, c, 2, -1))
    assert_surroundings_intact(out)


@pytest.mark.targets("sm_80")
@pytest.mark.parametrize(("left", "right"), [("complex64", "complex64"), ("float64", "complex128")])
def test_tiles_take_complex_batches_with_any_strides(multiply, left, right):
    rng = np.random.default_rng(1)
    a, b = (
        laid_out(random_values(rng, (2, 1, 7, 18), left), "reversed"),
        random_values(rng, (2, 18, 5), right),
    )
    alpha, out = np.array(0.5 - 2j, right), laid_out(poisoned((2, 2, 7, 5), right), "transposed")
    assert_accurate(multiply(64, a, laid_out(b, "stepped"), alpha=alpha, out=out), a, b, alpha=alpha)


@pytest.mark.targets("sm_80")
@pytest.mark.parametrize(("dtype", "width"), [("int16", 128), ("int64", 64)])
def test_tiles_wrap_integers(multiply, dtype, width):
    a = random_values(np.random.default_rng(2), (9, 17), dtype)
    np.testing.assert_array_equal(multiply(width, a, a.T), a @ a.T, strict=True)


@pytest.mark.targets("sm_90a")
def test_every_width_gives_the_same_bits(multiply):
    rng = np.random.default_rng(3)
    a, b = random_values(rng, (9, 24), "float32"), random_values(rng, (24, 11), "float32")
    # This element's sum underflows to -0, and a K of 24 is padded at one width only.
    a[0], b[:, 0] = -1e-30, 1e-30
    assert len({multiply(width, a, b, alpha=0.3).tobytes() for width in (1, 64, 128)}) == 1


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(
    ("dtype", "width", "parts"), [("complex64", 64, 3), ("int16", 1, 40), ("float64", 1, 2100)]
)
def test_the_parts_of_a_cut_k_add_up(multiply, dtype, width, parts):
    rng, k = np.random.default_rng(4), 16 * parts - 5
    a, b, c = (small_integers(rng, shape, dtype) for shape in [(2, 1, k), (2, k, 2), (2,)])
    out = laid_out(poisoned((2, 1, 2), dtype), "padded")
    assert_exact(multiply(width, a, b, c, alpha=2, out=out, parts=parts), reference(a, b, c, 2, 1))
    assert_surroundings_intact(out)


@pytest.mark.targets("sm_90a")
def test_k_is_cut_between_blocks_of_scales(multiply):
    rng = np.random.default_rng(5)
    a, b, scales = (small_integers(rng, shape, "float32") for shape in [(3, 300), (300, 2), (3, 3)])
    with idle_gpu() as gpu:
        problem = gs.explain(a, b, scale_a=scales).problem
    assert offer(Simt(), problem, gpu, {"width": 1, "parts": 9}).knobs["parts"] == 3
    found = multiply(1, a, b, scale_a=scales, parts=3)
    assert_exact(found, reference(a * scales.repeat(128, axis=1)[:, :300], b))


def chosen(m, n, k, dtype="complex128", **options):
    a, b = (np.broadcast_to(np.ones((), dtype), shape) for shape in [(m, k), (k, n)])
    with idle_gpu() as gpu:
        problem = gs.explain(a, b, **options).problem
    return problem, gpu, offer(Simt(), problem, gpu)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("side", "k"), [(1, 2**31), (64, 2**20)])
def test_a_long_sum_is_shared_out(side, k, batch_invariant):
    *_, candidate = chosen(side, side, k, batch_invariant=batch_invariant)
    assert candidate.knobs["parts"] >= 132


def test_batch_invariance_leaves_it_a_k_that_is_too_long_for_tensor_cores():
    assert isinstance(chosen(2, 2, 2**20, "float16", batch_invariant=True)[2], Refusal)
    assert not isinstance(chosen(2, 2, 2**31, "float16", batch_invariant=True)[2], Refusal)


def test_batch_invariance_fixes_the_cut_whatever_m_and_the_records_say():
    for m in (1, 100, 100_000):
        problem, gpu, candidate = chosen(m, 8, 5000, batch_invariant=True)
        assert (
            {each.knobs["parts"] for each in variants(Simt(), problem, gpu)}
            == {candidate.knobs["parts"]}
            == {4}
        )
        assert offer(Simt(), problem, gpu, {"width": 64}).knobs["parts"] == 4
        assert isinstance(offer(Simt(), problem, gpu, {"width": 64, "parts": 1}), Refusal)


@pytest.mark.targets("sm_90a")
def test_every_width_gives_the_same_bits_from_the_same_parts(multiply):
    rng = np.random.default_rng(6)
    a, b = random_values(rng, (3, 70), "float32"), random_values(rng, (70, 5), "float32")
    assert len({multiply(width, a, b, parts=3).tobytes() for width in (1, 64)}) == 1


@pytest.mark.parametrize(
    "knobs", [{}, {"width": 128}, {"width": 64.0}, {"width": 64, "stages": 2}, {"width": 1, "parts": 0}]
)
def test_knobs_that_do_not_fit_are_refused(knobs):
    a = np.ones((4, 4))
    with idle_gpu("sm_80") as gpu:
        problem = gs.explain(a, a).problem
    assert [each.knobs for each in variants(Simt(), problem, gpu)] == [{"width": 1}, {"width": 64}]
    assert isinstance(offer(Simt(), problem, gpu, knobs), Refusal)


@pytest.mark.parametrize(
    ("target", "dtype", "width", "depth"),
    [
        ("sm_80", "float32", 128, 8),
        ("sm_90a", "float32", 64, 16),
        ("sm_90a", "complex128", 64, 16),
        ("sm_100a", "int64", 1, 1),
    ],
)
def test_the_largest_forms_do_not_spill(target, dtype, width, depth):
    kind = dtypes.named(dtype)
    form = TensorSpec(kind, None, kind.itemsize)
    product = SimtSpec(
        form, form, kind, EpilogueSpec(form, kind, form, "device", "device"), 2, along_k=(True, True)
    )
    assert_clean_build(Kernel("simt", (product, width, depth)).lower(TARGETS[target]))
