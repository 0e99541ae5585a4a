"""`gs.grouped_matmul` against float64, on small integers, whose sums are exact in any order."""

from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.tile.grouped import algorithms as list_tiling
from gemmsmith.core.memo import Memo
from gemmsmith.kernels.gemm.spec import Tiling
from gemmsmith.simulator import launch
from support.machines import base_of
from support.paths import on_paths
from support.products import (
    LAYOUTS,
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    reference,
    small_integers,
    widened,
)

GPUS = ("sm_80", "sm_90a", "sm_100a", "card-tile", "card-sm_80-tile")


def run(path, *lists, **options):
    """Moves the lists to the machine, and the results back, with all of their buffers."""
    moved = {name: path.put(tuple(x) if isinstance(x, list) else x) for name, x in options.items()}
    results = gs.grouped_matmul(*(path.put(tuple(each)) for each in lists), impl=path.impl, **moved)
    if "out" not in options:
        return [path.machine.get(result) for result in results]
    for out, result in zip(options["out"], results, strict=True):
        base_of(out)[...] = path.machine.get_base(result)
    return options["out"]


def check_drawn_list(path, rng, dtype, layouts, sizes):
    def draw(*shape):
        return laid_out(small_integers(rng, shape, dtype), rng.choice(layouts))

    a, b, c, out = zip(*((draw(m, k), draw(k, n), draw(m, n), draw(m, n)) for m, n, k in sizes), strict=True)
    unit = 1j if dtype == "complex64" else 1
    alpha = [[2 * unit, 1, -1, 0][i % 4] for i in range(len(a))]
    beta = [[0, -2 * unit, 1][i % 3] for i in range(len(a))]
    expected = list(map(reference, a, b, c, alpha, beta))
    for i in range(len(a)):
        for unread in [c[i]] * (beta[i] == 0) + [a[i], b[i]] * (alpha[i] == 0):
            unread[...] = poisoned(unread.shape, dtype)
    for found, wanted in zip(run(path, a, b, c, alpha=alpha, beta=beta, out=out), expected, strict=True):
        assert_exact(found, wanted)
        assert_surroundings_intact(found)


def layouts_on(path):
    # PyTorch has no negative strides.
    return [each for each in LAYOUTS if each != "reversed" or path.machine.simulated]


@on_paths("cpu", *GPUS)
def test_any_sizes_layouts_and_scalars(path):
    rng = np.random.default_rng(len(path.name))
    sizes = [
        (66, 9, 70),
        (1, 1, 1),
        (3, 4, 0),
        *rng.integers(1, 20 if path.is_slow else 200, (3, 3)).tolist(),
    ]
    check_drawn_list(path, rng, "bfloat16", layouts_on(path), sizes)


@pytest.mark.sweep
@on_paths(*GPUS)
@pytest.mark.parametrize("layouts", [["padded"], ["transposed"], ["padded", "transposed"]], ids="+".join)
def test_aligned_matrices(path, layouts):
    sizes = [(72, 16, 136), (8, 136, 8), (16, 8, 24)]
    if not path.is_slow:
        sizes = [(1000, 1016, 136), (520, 2776, 72), (2056, 1024, 1096)] * 4
    check_drawn_list(path, np.random.default_rng(0), "float16", layouts, sizes * (1 + path.is_slow))


@on_paths("sm_90a", "card-tile")
@pytest.mark.parametrize(
    "tiling",
    [Tiling(128, 256, 64, 3, 2, cluster_m=2), Tiling(128, 128, 64, 3, 2, ping_pong=True)],
    ids=["cluster", "ping-pong"],
)
def test_every_layout_in_the_large_tiles(path, tiling, monkeypatch):
    monkeypatch.setattr(list_tiling, "_tilings", lambda *_: [tiling])
    monkeypatch.setattr(list_tiling, "_chosen", Memo())
    rng = np.random.default_rng(0)
    a, b = (
        [laid_out(small_integers(rng, shape, "bfloat16"), layout) for layout in layouts]
        for shape, layouts in (
            ((136 + 8 * tiling.ping_pong, 72), ["padded", "transposed"] * 2),
            ((72, 200), ["padded"] * 2 + ["transposed"] * 2),
        )
    )
    for found, x, y in zip(run(path, a, b), a, b, strict=True):
        assert_exact(found, reference(x, y))
    assert not path.is_slow or path.machine.instructions["cp.async.bulk.tensor"]


@on_paths(*GPUS)
@pytest.mark.parametrize(("dtype", "result"), [("int8", "int32"), ("float8_e4m3fn", "float32")])
def test_bytes_along_k(path, dtype, result):
    rng, sizes = np.random.default_rng(0), [(70, 24, 144), (3, 72, 16)]
    a = [small_integers(rng, (m, k), dtype) for m, _, k in sizes]
    b = [small_integers(rng, (n, k), dtype).T for _, n, k in sizes]
    for found, x, y in zip(run(path, a, b), a, b, strict=True):
        assert_exact(found, reference(x, y), result)


@pytest.mark.sweep
@on_paths("sm_80", "sm_90a", "card-tile")
@pytest.mark.parametrize(("dtype", "k"), [("float16", 16), ("float16", 7), ("float32", 7)])
def test_only_some_products_have_a_batch_a_c_or_a_bias(path, dtype, k):
    rng = np.random.default_rng(0)
    shapes = [
        [(2, 5, k), (k, 8), None, (8,)],
        [(9, k), (3, k, 16), (9, 16), None],
        [(3, k), (k, 8), None, None],
    ]
    a, b, c, bias = zip(
        *([x and small_integers(rng, x, dtype) for x in each] for each in shapes), strict=True
    )
    gate = [small_integers(rng, (y.shape[-1],), dtype) for y in b]
    found = run(path, a, b, c, bias=bias, epilogue=lambda v, g: v * g, epilogue_args=(tuple(gate),))
    for i in range(3):
        addends = sum(widened(x) for x in (c[i], bias[i]) if x is not None)
        assert_exact(found[i], (reference(a[i], b[i]) + addends) * gate[i])


@on_paths("sm_80", "sm_90a", "sm_100a", "card-tile")
def test_batch_invariance_holds_whatever_else_is_in_the_list(path):
    rng = np.random.default_rng(0)
    rows, k, n = (16, 136, 16) if path.is_slow else (4096, 2056, 2048)
    a, b, odd = (rng.standard_normal(shape).astype("float16") for shape in ((rows, k), (k, n), (3, 3)))
    options = {"batch_invariant": True, "out_dtype": "float32"}
    lists = [([a[:1]], [b]), ([a, a[:8]], [b, b]), ([a[:5], odd], [b, odd])]
    assert len({run(path, *each, **options)[0][0].tobytes() for each in lists}) == 1


@pytest.mark.sweep
@on_paths("sm_90a", "card-tile")
@pytest.mark.parametrize(
    ("dtype", "k"), [("float32", 72), ("float32", 2056), ("float8_e4m3fn", 144), ("float16", 135)]
)
def test_batch_invariance_gives_the_bits_of_an_ordinary_call(path, dtype, k):
    rng, options = np.random.default_rng(0), {"batch_invariant": True, "out_dtype": "float32"}
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in ((2, k), (k, 3)))
    assert run(path, [a], [b], **options)[0].tobytes() == path.matmul(a, b, **options).tobytes()


@on_paths("sm_90a", "card-tile")
def test_batch_invariance_keeps_the_sign_of_zero_beside_a_product_with_addends(path):
    zeros = [np.zeros((8, 8), np.float16)] * 3
    c, bias = ([zeros[0] if place == own else None for place in range(3)] for own in (1, 2))
    assert np.signbit(run(path, zeros, zeros, c, bias=bias, alpha=-1, batch_invariant=True)[0]).all()


@on_paths("sm_90a", "card-tile")
def test_empty_sums_have_no_say_in_the_layout(path):
    rng = np.random.default_rng(0)
    a, b = (laid_out(small_integers(rng, (2, n), "float16"), "padded") for n in (2, 1))
    first, *others = run(path, [a.T] * 10, [b] * 10, alpha=[1] + [0] * 9)
    assert_exact(first, reference(a.T, b))
    assert not np.any(others)


@on_paths("sm_90a", "card-tile")
@pytest.mark.parametrize("dtype", ["float64", "complex64", "int32"])
def test_other_types(path, dtype):
    check_drawn_list(path, np.random.default_rng(0), dtype, layouts_on(path), [(5, 9, 18), (3, 1, 2)])


@on_paths("cpu", "sm_90a", "card-tile")
def test_each_product_has_its_own_extras(path):
    rng, sizes = np.random.default_rng(0), [(5, 8, 16), (9, 16, 8)]
    shapes = [[(m, k), (k, n), (n,), (m, 1), (m, n)] for m, n, k in sizes]
    a, b, bias, scale, gate = zip(
        *([small_integers(rng, x, "f2") for x in each] for each in shapes), strict=True
    )
    alpha = [np.array(2, np.float32), np.array(-1, np.float32)]
    options = {"bias": bias, "scale_a": scale, "scale_b": [0.5, 2.0], "epilogue_args": (gate, 3.0)}
    found = run(path, a, b, alpha=alpha, epilogue=lambda v, g, s: v * g + s, out_dtype="float32", **options)
    for i, factor in enumerate([1, -2]):
        assert_exact(found[i], (reference(a[i], b[i], alpha=factor) * scale[i] + bias[i]) * gate[i] + 3, "f4")


@on_paths("sm_90a", "card-tile")
def test_float8_products_with_two_scales_keep_their_own_alphas(path):
    rng, alphas = np.random.default_rng(0), [1, -2]
    a, b = ([small_integers(rng, (16, 32), "float8_e4m3fn") for _ in alphas] for _ in "ab")
    scales = {
        "scale_a": [np.full((16, 1), 4, np.float32)] * 2,
        "scale_b": [np.full((1, 16), 0.5, np.float32)] * 2,
    }
    results = run(path, a, [x.T for x in b], alpha=alphas, out_dtype="float32", **scales)
    for found, x, y, alpha in zip(results, a, b, alphas, strict=True):
        assert_exact(found, reference(x, y.T, alpha=2 * alpha), "f4")


@on_paths("sm_90a", "card-tile")
def test_a_long_list_is_one_launch(path):
    rng = np.random.default_rng(0)
    a, b = ([small_integers(rng, (8, 8), "float16") for _ in range(36)] for _ in "ab")
    with mock.patch.object(launch, "run", wraps=launch.run) as simulated:
        results = run(path, a, b)
    assert simulated.call_count == path.is_slow
    for found, x, y in zip(results, a, b, strict=True):
        assert_exact(found, reference(x, y))


@on_paths("cpu", "sm_90a", "card-tile")
def test_known_products_may_come_again_in_any_combination(path):
    rng = np.random.default_rng(0)
    pairs = [[small_integers(rng, x, "float16") for x in ((m, 16), (16, 8))] for m in (3, 70, 9)]
    for places in ([0, 1, 2], [2, 0], [1, 1, 0, 2]):
        a, b = zip(*(pairs[place] for place in places), strict=True)
        alpha = [float(2 + place) for place in range(len(a))]
        for found, *given, factor in zip(run(path, a, b, alpha=alpha), a, b, alpha, strict=True):
            assert_exact(found, reference(*given, alpha=factor))


def test_an_empty_list_checks_its_options():
    with pytest.raises(gs.ArgumentError, match="impl"):
        gs.grouped_matmul([], [], impl="nope")


@on_paths("cpu", "sm_80")
def test_vectors_batches_and_mixed_types_may_share_a_list(path):
    rng = np.random.default_rng(0)
    cases = [((8,), (8, 8), "f2"), ((2, 3, 3), (2, 3, 3), "f4"), ((0, 3), (3, 2), "f4"), ((3,), (3,), "f8")]
    a, b = ([small_integers(rng, case[side], case[2]) for case in cases] for side in (0, 1))
    for found, x, y in zip(run(path, a, b), a, b, strict=True):
        assert_exact(found, reference(x, y), x.dtype)
    assert gs.grouped_matmul([], []) == []


@on_paths("cpu", "sm_90a")
def test_all_inputs_are_read_before_any_result_is_written(path):
    x, y = (small_integers(np.random.default_rng(seed), (8, 8), "float16") for seed in (0, 1))
    expected = reference(x, x), reference(y, y)
    # First apart, so that the second call has the same kind of arrays at other addresses.
    for out in ([x.copy(), y.copy()], [y, x]):
        run(path, [x, y], [x, y], out=out)
        np.testing.assert_array_equal(widened(out), expected)


def test_results_may_interleave():
    x, whole = np.ones((4, 2)), np.zeros((4, 4))
    gs.grouped_matmul([x, x], [x[:2], x[:2]], alpha=[1, 2], out=[whole[:, :2], whole[:, 2:]])
    assert (whole == [2, 2, 4, 4]).all()


A, OUT = [np.ones((2, 2), np.float32)] * 2, poisoned((3, 2), "float32")


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"a_list": A[0]}, TypeError, "a_list must be a list"),
        ({"b_list": A[:1]}, ValueError, "b_list has 1 entries, but a_list has 2"),
        ({"b_list": [A[0], OUT]}, ValueError, "product 1: cannot multiply"),
        ({"alpha": [1, 2, 3]}, ValueError, "alpha has 3 entries"),
        ({"alpha": [2.0, 1e39]}, ValueError, "product 1: alpha=.* is beyond the range"),
        ({"epilogue_args": A[0]}, TypeError, "epilogue_args must be a tuple"),
        ({"out": [np.zeros((2, 2), ">f4")] * 2}, ValueError, r"out\[0\] overlaps out\[1\]"),
        ({"beta": 2}, ValueError, "there is no c"),
        ({"out": [OUT[:2], OUT[1:]]}, ValueError, r"out\[0\] overlaps out\[1\]"),
        ({"out": [OUT[:2], None]}, TypeError, "an array for every product"),
        ({"c": A}, TypeError, "pass c_list"),
        ({"impl": "tile"}, ValueError, "product 0: impl='tile' cannot serve"),
    ],
)
def test_refusals_come_before_any_write(changes, error, words):
    with pytest.raises(error, match=words) as caught:
        gs.grouped_matmul(**{"a_list": A, "b_list": A, "out": [OUT[:2], A[0].copy()]} | changes)
    assert isinstance(caught.value, gs.Error)
    assert np.isnan(OUT).all()


def test_explain_says_which_products_run_on_their_own():
    small, large = np.ones((8, 8), np.float32), np.empty((2048, 2048), np.float32)
    with gs.simulate("sm_90a"):
        text = str(gs.explain(gs.grouped_matmul, *[[small, large, small]] * 2))
    assert "products 0, 2: one launch" in text
    assert "product 1: on its own, since it is large" in text


@pytest.mark.parametrize("make", ["plan", "tune"])
def test_a_plan_keeps_its_scalars_and_refuses_other_lists(make, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    plan = getattr(gs, make)(gs.grouped_matmul, A, A, alpha=[2, -3], epilogue="relu")
    assert [x[0, 0] for x in plan(A, A)] == [4, 0]
    assert [x[0, 0] for x in plan(A, A, alpha=5)] == [10, 10]
    with pytest.raises(gs.ArgumentError, match="has 2 products"):
        plan(A[:1], A[:1], alpha=1)
    with pytest.raises(gs.ArgumentError, match="product 1: in this plan a is"):
        plan([A[0], OUT], A)
    with pytest.raises(gs.ArgumentError, match="in this plan bias is absent"):
        plan(A, A, bias=1.0)
    with pytest.raises(gs.ArgumentTypeError, match="epilogue is fixed"):
        plan(A, A, epilogue="gelu")


def test_a_plan_keeps_the_type_of_each_result():
    plan = gs.plan(gs.grouped_matmul, A, A, out=[np.empty((2, 2), dtype) for dtype in ("f8", "f2")])
    assert [result.dtype for result in plan(A, A)] == ["f8", "f2"]
