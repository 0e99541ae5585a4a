"""Explaining, planning and tuning ragged products, and the tilings that tuning may pick."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning.trial import Entrant, Trial, value_names
from support.paths import Path
from support.pinning import Pin
from support.products import assert_exact, assert_surroundings_intact, laid_out, poisoned, small_integers
from support.ragged import ragged_reference

X, W, ENDS = np.ones((6, 2)), np.arange(12.0).reshape(2, 2, 3), np.array([2, 5])


def test_explain_names_the_kernel_and_why_others_cannot_serve():
    x, w = np.ones((300, 64), np.float16), np.ones((2, 64, 64), np.float16)
    with gs.simulate("sm_90a"):
        narrow, wide = (gs.explain(gs.ragged_matmul, x.astype(t), w.astype(t), ENDS) for t in ("f2", "f4"))
        copied = gs.explain(gs.ragged_outer, np.asfortranarray(x), x, ENDS)
    assert "M in 2 groups" in str(narrow)
    assert "tile ragged: chosen" in str(narrow)
    assert "cuBLAS needs the sizes of the groups on the host" in str(narrow)
    assert "tile ragged plain: chosen" in str(wide)
    assert "copies a into aligned rows" in str(copied)
    assert gs.explain(gs.ragged_outer, X, X, ENDS).impl == "blas"


@pytest.mark.parametrize("rows", [1, 2, 4000])
def test_batch_invariance_leaves_one_way_to_sum(rows):
    x, w = np.ones((rows, 8), np.float16), np.ones((2, 8, 8), np.float16)
    with gs.simulate("sm_90a"):
        verdicts = gs.explain(gs.ragged_matmul, x, w, ENDS, batch_invariant=True).candidates
    assert [verdict.name for verdict in verdicts if verdict.status != "cannot serve"] == ["ragged"]


def test_a_plan_takes_new_ends_and_refuses_other_shapes():
    plan = gs.plan(gs.ragged_matmul, X, W, ENDS, alpha=2, bias=np.zeros((2, 3)))
    found = plan(X, W, np.array([1, 6]), bias=np.array([[1.0] * 3, [2.0] * 3]))
    assert found[:, 0].tolist() == [7] + [32] * 5
    with pytest.raises(gs.ArgumentError, match="in this plan ends is"):
        plan(X, W, ENDS[:1], bias=np.zeros((2, 3)))


@pytest.mark.parametrize("product", ["ragged_matmul", "ragged_outer"])
def test_tuning_stores_a_record_that_later_calls_use(product, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    call, operands = (
        getattr(gs, product),
        (X, W if product == "ragged_matmul" else X, ENDS[::-1].copy()[::-1]),
    )
    np.testing.assert_array_equal(gs.tune(call, *operands)(*operands), call(*operands))
    assert gs.explain(call, *operands).tuning[0].startswith("tuned")


def check(machine, product, **knobs):
    rng, ends = np.random.default_rng(0), np.array([71, 229, 290], np.int32)
    is_outer = product is gs.ragged_outer
    x, other = (small_integers(rng, s, "f2") for s in [(300, 72), (300, 136) if is_outer else (3, 72, 136)])
    expected = ragged_reference(product, x, other, ends)
    out = laid_out(poisoned(expected.shape, "float16"), "padded")
    tiling = {"block_m": 128, "block_n": 128, "block_k": 64, "stages": 3, "teams": 2}
    flags = {"ping_pong": False, "defer": False, "swap": False, "cluster_m": 1, "cluster_n": 1, "parts": 1}
    pin = Pin("ragged", tiling | flags | knobs)
    Path(machine.target, machine, "tile").matmul(x, other, ends, call=pin.on(product), out=out)
    assert_exact(out, expected)
    assert_surroundings_intact(out)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(
    "knobs",
    [
        {"cluster_n": 2, "defer": True},
        {"cluster_m": 2, "ping_pong": True},
        {"block_n": 32, "cluster_n": 2, "swap": True},
    ],
    ids=str,
)
def test_hoppers_writers_keep_to_their_groups(machine, knobs):
    check(machine, gs.ragged_matmul, **knobs)


@pytest.mark.targets("sm_90a", "sm_100a")
def test_a_cluster_shares_the_windows_of_an_outer_product(machine):
    check(machine, gs.ragged_outer, cluster_m=2)


@pytest.mark.targets("sm_100a")
def test_a_pair_of_blocks_keeps_to_its_group(machine):
    check(machine, gs.ragged_matmul, cluster_m=2)


@pytest.mark.parametrize("product", ["ragged_matmul", "ragged_outer"])
def test_the_tuner_rejects_a_plan_that_ignores_the_ends(product):
    problem = gs.explain(getattr(gs, product), X, W if product == "ragged_matmul" else X, ENDS).problem
    right = Entrant.of(families.offers("blas", problem, None)[0].plan, problem, None)
    place, all_in_the_first = value_names(problem).index("ends"), np.array([6, 6])

    def wrong(stream, values):
        right.run(stream, [*values[:place], all_in_the_first.ctypes.data, *values[place + 1 :]])

    assert Trial(problem, None).fault_of(right) is None
    assert "element" in Trial(problem, None).fault_of(right._replace(run=wrong))
