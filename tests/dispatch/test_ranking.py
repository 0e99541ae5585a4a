"""Which candidate runs, and what `gs.explain` and the logger say about it."""

import logging
from contextlib import contextmanager

import numpy as np
import pytest

import gemmsmith as gs
from support import fake_cublas
from support.tuning import Entrant, Rig

A = np.ones((4, 4), np.float32)


@contextmanager
def offering(**entrants):
    with pytest.MonkeyPatch.context() as patch:
        Rig(entrants, family="tile").install(patch)
        yield


def unbuilt(microseconds, error=AssertionError):
    return Entrant(microseconds, build_error=error("not built"))


UNFIT = Entrant(1, refusal="too odd")


def test_the_lowest_estimate_wins_and_the_first_wins_a_tie():
    offers = offering(slow=unbuilt(1e9), fast=unbuilt(1), twin=unbuilt(1), unfit=UNFIT)
    with gs.simulate("sm_90a"), fake_cublas.installed(), offers:
        explanation = gs.explain(A, A)
    assert (explanation.impl, explanation.precision) == ("tile", "full")
    assert [each.name for each in explanation.candidates[:4]] == ["fast", "twin", "gemm", "slow"]
    for line in (
        "fast: chosen: the lowest estimate",
        "slow: passed over: a higher",
        "unfit: cannot serve: too odd",
    ):
        assert f"tile {line}" in str(explanation)


@pytest.mark.parametrize("target", ["sm_80", "sm_100a"])
def test_the_vendor_is_the_default_where_nothing_was_measured(target):
    with gs.simulate(target), fake_cublas.installed(), offering(fast=unbuilt(0.1)):
        assert "cublas gemm: chosen: the vendor is the default" in str(gs.explain(A, A))
        assert gs.explain(A, A, batch_invariant=True).impl == "tile"
        assert "passed over: impl='tile' is forced" in str(gs.explain(A, A, impl="tile"))


def test_a_missing_library_passes_the_call_on_unless_it_is_forced():
    with gs.simulate("sm_90a"), fake_cublas.installed(), offering(fast=unbuilt(0.1, gs.UnavailableError)):
        assert (gs.matmul(A, A) == 4).all()
        with pytest.raises(gs.UnavailableError, match="not built"):
            gs.matmul(A, A, impl="tile")


def test_with_no_candidate_every_reason_is_given():
    with (
        gs.simulate("sm_90a"),
        offering(unfit=UNFIT),
        pytest.raises(gs.UnavailableError, match=r"too odd.*cannot run in the simulator"),
    ):
        gs.matmul(A, A)


def test_the_simulator_takes_over_host_arrays_only_within_its_block():
    assert gs.explain(A, A).impl == "blas"
    gs.matmul(A, A)
    with gs.simulate("sm_80") as simulation:
        gs.matmul(A, A)
    count = simulation.instructions.total()
    gs.matmul(A, A)
    assert simulation.instructions.total() == count > 0


@pytest.mark.parametrize("a", [A, A[:0]], ids=["full", "empty"])
@pytest.mark.parametrize("impl", ["tile", "cublas"])
def test_a_forced_family_never_falls_back(a, impl):
    with pytest.raises(gs.ArgumentError, match=f"impl='{impl}' cannot serve.*host memory"):
        gs.matmul(a, A, impl=impl)
    with gs.simulate("sm_80"), pytest.raises(gs.ArgumentError, match="stand for device arrays"):
        gs.matmul(a, A, impl="blas")


def test_the_logger_tells_the_choice_once_and_each_run(caplog):
    with gs.simulate("sm_80"), caplog.at_level(logging.DEBUG, "gemmsmith"):
        for alpha in (2, 3):
            gs.matmul(A, A, alpha=alpha)
    assert caplog.text.count("chose tile") == 1
    assert f"a={A.ctypes.data:#x}" in caplog.text
    assert "alpha=3.0" in caplog.text
