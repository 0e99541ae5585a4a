import io
import sys

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.view import View
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning import store
from gemmsmith.dispatch.tuning.search import search
from support import fake_cublas
from support.tuning import Entrant

RANDOM = np.random.default_rng(0)
A, B, C = (RANDOM.integers(-4, 5, shape).astype(np.float32) for shape in ((20, 12), (12, 24), (20, 24)))


def skips_a_tile(result, before, scratch):
    result[8:16, 16:] = before[8:16, 16:]


def trusts_its_scratch(result, before, scratch):
    result += scratch[0]


def passes_the_edge(result, before, scratch):
    np.lib.stride_tricks.as_strided(result, (20, 25))[-1, -1] = 0


def changes_a_last_bit(result, before, scratch):
    result.view(np.uint32)[3, 3] ^= 1


def raises(result, before, scratch):
    raise ZeroDivisionError("oops")


def test_the_fastest_is_stored_and_planned(rig):
    times = {"model": 100, "slow": 5000, **{f"middling {i}": 90 + i for i in range(6)}, "fast": 80}
    rig.entrants = {name: Entrant(rank, time) for rank, (name, time) in enumerate(times.items())}
    planned = gs.tune(A, B)
    assert rig.ran.count("slow") == 2 < rig.ran.count("middling 5") < rig.ran.count("fast")
    (record,) = store.own()
    assert (record.name, record.impl, record.microseconds) == ("fast", None, 80)
    rig.ran.clear()
    np.testing.assert_array_equal(planned(A, B), A @ B)
    gs.matmul(A, B)
    assert rig.ran == ["fast", "fast"]


def test_the_untuned_choice_survives_noise(rig):
    rig.entrants = {"model": Entrant(1, 100), "twin": Entrant(2, 99.8)}
    gs.tune(A, B)
    assert store.own()[0].name == "model"


@pytest.mark.parametrize("updates", [False, True])
@pytest.mark.parametrize(
    ("cheat", "complaint"),
    [
        (Entrant(2, 1, skips_a_tile), "element (8, 16) is "),
        (Entrant(2, 1, trusts_its_scratch), "element (0, 0) is nan"),
        (Entrant(2, 1, passes_the_edge), "it writes outside the result"),
        (Entrant(2, 1, raises), "ZeroDivisionError: oops"),
        (Entrant(2, 1, build_error=gs.CompileError("no room")), "no room"),
    ],
)
def test_a_wrong_candidate_is_rejected_and_the_users_arrays_are_untouched(
    rig, caplog, cheat, complaint, updates
):
    rig.entrants = {"model": Entrant(1, 100), "cheat": cheat, "fast": Entrant(3, 50)}
    a, b, c = A.copy(), B.copy(), C.copy()
    planned = gs.tune(a, b, c if updates else None, out=c)
    assert f"rejected blas cheat: {complaint}" in caplog.text
    assert store.own()[0].name == "fast"
    assert [x.tobytes() for x in (a, b, c)] == [x.tobytes() for x in (A, B, C)]
    np.testing.assert_array_equal(planned(a, b, c if updates else None, out=c), A @ B + C * updates)


def test_the_users_arrays_are_not_even_read(rig):
    rig.entrants = {"model": Entrant(1)}
    a, b = (gs.Array(View(256, *gs.array(x).view[1:5])) for x in (A, B))
    gs.tune(a, b)
    assert len(store.own()) == 1


def test_nothing_is_stored_if_nothing_passes_or_the_user_interrupts(rig):
    rig.entrants = {"cheat": Entrant(1, 1, skips_a_tile)}
    with pytest.raises(gs.Error, match=r"no candidate for .* passed its check.*cheat: element"):
        gs.tune(A, B)
    rig.entrants = {"model": Entrant(1), "interrupted": Entrant(2, build_error=KeyboardInterrupt())}
    with pytest.raises(KeyboardInterrupt):
        gs.tune(A, B)
    assert not store.path().exists()


@pytest.mark.parametrize(("batch_invariant", "winner"), [(False, "reordered"), (True, "same")])
def test_batch_invariance_bars_a_candidate_with_other_bits(rig, batch_invariant, winner):
    rig.entrants = {
        "model": Entrant(1),
        "reordered": Entrant(2, 10, changes_a_last_bit),
        "same": Entrant(3, 50),
    }
    gs.tune(A, B, batch_invariant=batch_invariant)
    assert store.own()[0].name == winner


def test_without_the_untuned_bits_no_candidate_is_invariant(rig):
    rig.entrants = {"model": Entrant(1, 1, raises), "other": Entrant(2)}
    assert search(gs.explain(A, B, batch_invariant=True).problem, None).records == []


def test_a_product_may_come_first(rig):
    rig.entrants = {"model": Entrant(1)}
    for function in (gs.tune, gs.plan):
        np.testing.assert_array_equal(function(gs.matmul, A, B, C, beta=2)(A, B, C), A @ B + 2 * C)
    assert gs.explain(gs.matmul, A, B, C) == gs.explain(A, B, C)
    with pytest.raises(
        gs.ArgumentTypeError, match=r"gs\.tune takes an array or a product such as gs\.matmul first"
    ):
        gs.tune(np.matmul, A, B)


def test_an_empty_product_has_nothing_to_tune():
    assert gs.tune(A[:0], B)(A[:0], B).shape == (0, 24)
    assert not store.own()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(rig, monkeypatch, is_terminal):
    rig.entrants = {"x": Entrant(1), "y": Entrant(2)}
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    gs.tune(A, B)
    assert "1/2 checking" in screen.getvalue() if is_terminal else screen.getvalue() == ""


def test_the_real_cpu_back_end():
    np.testing.assert_array_equal(gs.tune(A, B, C, alpha=2)(A, B, C), 2 * A @ B + C)
    assert store.own()[0].microseconds > 0
    assert "tuned: your tuning record" in str(gs.explain(A, B, C, alpha=3))


@pytest.mark.targets("sm_90a")
def test_real_kernels_pass_and_leave_c_untouched(machine, monkeypatch, caplog):
    if machine.simulated:
        every = families.variants
        monkeypatch.setattr(families, "variants", lambda *question: every(*question)[:2])
    a, b, c = (machine.put(x.astype(np.float16)) for x in (A, B, C))
    planned = gs.tune(a, b, c, out=c, impl="tile")
    assert "rejected" not in caplog.text
    np.testing.assert_array_equal(machine.get(c), C)
    np.testing.assert_array_equal(machine.get(planned(a, b, c, out=c)), A @ B + C)
    (record,) = store.own()
    assert (record.impl, record.microseconds is None) == ("tile", machine.simulated)
    assert gs.explain(a, b, c, out=c, impl="tile").candidates[0].knobs == record.knobs


def test_a_win_for_cublas_also_records_the_best_tile_kernel():
    a, b = A.astype(np.float64), B.astype(np.float64)
    with gs.simulate("sm_90a"), fake_cublas.installed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("gemmsmith.backends.cublas.costs.microseconds", lambda *_: 0.01)
        patch.setattr(families, "variants", lambda *_: [])
        gs.tune(a, b)
    assert [(each.impl, each.family) for each in store.own()] == [(None, "cublas"), ("tile", "tile")]
