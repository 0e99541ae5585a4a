"""Lists of float32 products on tensor cores."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.tile.grouped import algorithms
from support.cubins import assert_clean_build
from support.machines import base_of
from support.paths import on_paths
from support.planning import idle_gpu
from support.precision import ONE_TILE_PATH, TILE_PATHS, any_bits
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
)

SCHEME_OF = {"full": "bf16x6", "tf32x3": "bf16x6", "tf32": "bf16x6", "bf16": "bf16"}
# M, N and K, and the layouts of a, b and out.
MIXED = [
    ((66, 9, 257), ("dense", "transposed", "padded")),
    ((3, 30, 300), ("transposed", "stepped", "transposed")),
    ((1, 1, 256), ("shifted", "padded", "shifted")),
]
ALIGNED = [((8, 72, 256), ("padded",) * 3), ((72, 8, 264), ("padded",) * 3)]


def run(path, *lists, out, launches=1, **options):
    """Gives `out`, with all of its buffers moved back."""
    lists = [path.put(tuple(each)) for each in lists]
    anew = {name: path.put(tuple(x)) for name, x in (options | {"out": out}).items() if isinstance(x, list)}
    plan = gs.plan(gs.grouped_matmul, *lists, **options | anew, kernel="grouped split")
    assert [step.name for step in plan.steps].count("grouped gemm") == launches
    for each, result in zip(out, plan(*lists, **anew), strict=True):
        base_of(each)[...] = path.machine.get_base(result)
        assert_surroundings_intact(each)
    return out


def drawn(cases, values):
    rng = np.random.default_rng(0)
    products = [
        (
            laid_out(values(rng, (m, k), "float32"), x),
            laid_out(values(rng, (k, n), "float32"), y),
            laid_out(poisoned((m, n), "float32"), z),
        )
        for (m, n, k), (x, y, z) in cases
    ]
    return map(list, zip(*products, strict=True))


def assert_within_bound(results, a, b, precision):
    for found, x, y in zip(results, a, b, strict=True):
        with np.errstate(all="ignore"):
            expected = reference(x, y)
        finite, bound = np.isfinite(expected), gs.error_bound(x, y, precision=precision)
        np.testing.assert_array_equal(found[~finite], expected[~finite])
        assert np.isfinite(bound[finite]).all()
        assert (np.abs(found[finite] - expected[finite]) <= bound[finite]).all()


@on_paths(*TILE_PATHS)
@pytest.mark.sweep
def test_mixed_sizes_and_layouts_are_within_the_bound(path):
    check_list(path, MIXED)


@on_paths(*ONE_TILE_PATH)
def test_aligned_matrices_are_within_the_bound(path):
    check_list(path, ALIGNED)


def check_list(path, cases):
    if not path.is_slow:
        cases = [((9 * m, 9 * n, 2 * k), layouts) for (m, n, k), layouts in cases] * 5
    a, b, out = drawn(cases, random_values)
    assert_within_bound(run(path, a, b, out=out), a, b, "full")


@on_paths(*ONE_TILE_PATH)
@pytest.mark.parametrize("precision", SCHEME_OF)
@pytest.mark.sweep
def test_every_mode_with_values_at_the_ends_of_the_range(path, precision):
    a, b, out = drawn([((61, 9, 257), MIXED[0][1]), MIXED[1]], random_values)
    a[0][2, 5], a[0][60, 256], b[0][7, 3] = np.inf, np.nan, -np.inf
    a[1][...] *= np.float32(2.0**-130)
    b[1][...] *= np.float32(2.0**100)
    assert_within_bound(run(path, a, b, out=out, precision=precision), a, b, precision)


@on_paths(*ONE_TILE_PATH)
def test_every_bit_of_an_input_counts(path):
    rng = np.random.default_rng(1)
    a = [any_bits(rng, (5, 256), -60, 60), any_bits(rng, (256, 9)).T]
    b = [np.eye(256, 24, -shift, np.float32) for shift in (0, 100)]
    out = [laid_out(poisoned((len(x), 24), "float32"), "padded") for x in a]
    first, second = run(path, a, b, out=out)
    assert_exact(first, a[0][:, :24])
    assert_exact(second, a[1][:, 100:124])


@on_paths(*ONE_TILE_PATH)
def test_only_some_products_have_a_batch_a_c_or_a_bias(path):
    rng, (a, b, out) = np.random.default_rng(2), drawn(MIXED, small_integers)
    a[2], out[2] = small_integers(rng, (2, 1, 256), "f4"), laid_out(poisoned((2, 1, 1), "f4"), "padded")
    b[2] = small_integers(rng, (2, 256, 1), "f4")
    c, bias = small_integers(rng, out[0].shape, "f4"), small_integers(rng, (30,), "f4")
    options = {"alpha": [2, -1, 1], "beta": [3, None, None], "bias": [None, bias, None], "epilogue": "relu"}
    run(path, a, b, [c, None, None], out=out, **options)
    sums = [reference(x, y) for x, y in zip(a, b, strict=True)]
    for found, expected in zip(out, (2 * sums[0] + 3 * c, bias - sums[1], sums[2]), strict=True):
        assert_exact(found, np.maximum(expected, 0))


@on_paths(*ONE_TILE_PATH)
def test_products_take_turns_where_their_slices_outgrow_the_limit(path, monkeypatch):
    monkeypatch.setattr(algorithms, "scratch_limit", lambda bytes_moved: 40_000)
    a, b, out = drawn([((8, 8, 256), ("padded",) * 3)] * 2, small_integers)
    for found, x, y in zip(run(path, a, b, out=out, launches=2), a, b, strict=True):
        assert_exact(found, reference(x, y))


def squares(*sides):
    return [[np.empty((side, side), np.float32) for side in sides]] * 2


@pytest.mark.parametrize(
    ("options", "arithmetic"),
    [
        *(({"precision": mode}, scheme) for mode, scheme in SCHEME_OF.items()),
        ({"precision": "native"}, "native"),
        ({"batch_invariant": True}, "native"),
    ],
)
def test_much_work_is_split_where_the_mode_permits(options, arithmetic):
    with idle_gpu():
        assert gs.explain(gs.grouped_matmul, *squares(*[500, 768] * 16), **options).arithmetic == arithmetic


def test_a_huge_list_stays_on_tensor_cores_within_the_limit_on_scratch():
    with idle_gpu():
        plan = gs.plan(gs.grouped_matmul, *squares(*[1000] * 200))
    assert {step.name for step in plan.steps} == {"grouped split a", "grouped split b", "grouped gemm"}
    assert plan.scratch_bytes <= 2 << 30


def test_a_short_sum_does_not_keep_the_others_off_the_tensor_cores():
    with idle_gpu():
        told = gs.explain(gs.grouped_matmul, *squares(*[768] * 8, 60))
    assert [(places, "tensor cores" in how) for places, how in told.launches] == [
        (tuple(range(8)), True),
        ((8,), False),
    ]


def test_a_large_product_that_cannot_be_split_in_a_list_runs_on_its_own():
    with idle_gpu("sm_89"):
        told = gs.explain(gs.grouped_matmul, *squares(768, 60))
    assert [place for place, *_ in told.alone] == [0]


@pytest.mark.parametrize(
    ("side", "options", "words"),
    [
        (60, {}, "below K = 64"),
        (256, {"precision": "native"}, "rules out tensor cores"),
        (256, {"knobs": {"scheme": "bf16"}}, "too few bits"),
    ],
)
def test_a_pin_cannot_break_a_modes_promise(side, options, words):
    with idle_gpu(), pytest.raises(gs.ArgumentError, match=words):
        gs.plan(gs.grouped_matmul, *squares(256, side), kernel="grouped split", **options)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_the_kernels_build_without_spills(target):
    with idle_gpu(target) as gpu:
        steps = gs.plan(gs.grouped_matmul, *squares(*[768] * 32), kernel="grouped split").steps
    for kernel in {kernel for step in steps for kernel in step.operation.kernels()}:
        assert_clean_build(kernel.lower(gpu.target))
