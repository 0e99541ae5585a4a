import dataclasses
import os
import time
from typing import get_args

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench import runner, workbench, workloads
from gemmsmith.bench.case import Case
from gemmsmith.bench.measure import measure, measure_rows
from gemmsmith.bench.results import Goal
from gemmsmith.bench.rows.extremes import Data, ExtremeCase
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.bench.workloads import Workload
from gemmsmith.core import dtypes
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.view import CPU

CASE = Case(5, 6, 7, dtypes.float32, "nt", batch=3)


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(workbench, "SPIN_SECONDS", 0)
    return Workbench(CPU, rotated_bytes=3 * CASE.nbytes)


def row(subject=CASE, **options):
    return Workload("test", subject, Goal(), seconds=0, **options)


def doubled(a, b, out, **options):
    np.matmul(2 * a, b, out=out)


def absent(*arguments, **options):
    raise UnavailableError("it is not here")


def test_sets_are_distinct_and_together_large_enough(bench):
    arrays = [array for one_set in bench.operands(CASE).sets for array in one_set]
    assert [array.shape for array in arrays] == [(3, 5, 7), (3, 7, 6), (3, 5, 6)] * 3
    assert arrays[0].flags.c_contiguous
    assert arrays[1].mT.flags.c_contiguous
    assert not any(np.shares_memory(x, y) for i, x in enumerate(arrays) for y in arrays[:i])


def test_each_contender_is_judged_on_its_own_result(bench):
    field = {
        "right": Contender(np.matmul),
        "idle": Contender(lambda a, b, out: None),
        "short": Contender(lambda a, b, out: np.matmul(a, b[..., :5], out=out[..., :5])),
        "raises": Contender(lambda a, b, out: 1 / 0),
        "wrong": Contender(doubled),
    }
    outcomes = bench.compare(CASE, field, seconds=0)
    assert [name for name, outcome in outcomes.items() if outcome.seconds] == ["right", "wrong"]
    assert outcomes["right"].fault is None
    assert outcomes["idle"].fault == "90 of 90 elements were never written"
    assert outcomes["short"].fault == "15 of 90 elements were never written"
    assert outcomes["raises"].fault.startswith(f"ZeroDivisionError: division by zero ({__file__}:")
    assert outcomes["wrong"].fault.startswith("element (0, 0, 0) is ")


@pytest.mark.parametrize(
    ("workload", "peers"),
    [
        (row(peers=("NumPy",)), {"NumPy"}),
        (row(Case(9, 8, 7), peers=("NumPy float32",)), {"NumPy float32"}),
        (row("repeated NumPy call"), {"NumPy"}),
        (row("import"), set()),
    ],
    ids=["float32", "bfloat16", "repeated call", "import"],
)
def test_rows_are_measured(bench, workload, peers):
    measured = measure(bench, workload)
    assert (measured.error, measured.notes, set(measured.peers)) == (None, [], peers)
    assert measured.seconds > 0


@pytest.mark.parametrize("group", ["narrow", "few-rows", "blocks"])
def test_the_cpu_rows_are_checked_and_meet_all_their_peers(bench, group):
    pytest.importorskip("torch")
    for workload in workloads.select(CPU, [group]):
        case = workload.subject
        if group == "blocks" and not isinstance(case, Case):
            case = dataclasses.replace(case, products=case.products[:9])
        else:
            case = dataclasses.replace(case, **{x: min(getattr(case, x), 40) for x in "mnk"})
        measured = measure(bench, dataclasses.replace(workload, subject=case, seconds=0))
        assert (measured.error, measured.notes, tuple(measured.peers)) == (None, [], workload.peers)


def test_our_kernels_pass_the_check_in_the_simulator(bench):
    with gs.simulate("sm_90a"):
        measured = measure(bench, row(Case(24, 40, 72, layout="nt"), impl="tile", peers=()))
    assert measured.error is None
    assert measured.impl.startswith("tile")


def test_the_default_and_our_kernels_share_one_race(bench):
    with gs.simulate("sm_90a"):
        default, tile = measure_rows(bench, row(Case(8, 8, 8, dtypes.float32), tile_goal=Goal(0.9)))
    assert default.seconds != tile.seconds and default.peers == tile.peers != {}
    assert (default.error, tile.error) == (None, None)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("data", get_args(Data))
def test_extreme_values_are_checked(bench, data, monkeypatch):
    workload = row(ExtremeCase(6, 5, 7, dtypes.float32, data=data))
    measured = measure(bench, workload)
    assert measured.error is None and all(note.endswith("is not installed.") for note in measured.notes)
    monkeypatch.setattr(
        gs, "matmul", lambda a, b, out, **_: np.matmul(np.nan_to_num(a).clip(-9, 9), b, out=out)
    )
    assert "not within" in measure(bench, workload).error


def test_a_wrong_result_of_ours_gets_no_time(bench, monkeypatch):
    monkeypatch.setattr(gs, "matmul", doubled)
    measured = measure(bench, row())
    assert measured.seconds is None
    assert "not within" in measured.error


def test_an_inaccurate_peer_counts_and_an_absent_one_is_named(bench, monkeypatch):
    monkeypatch.setattr(
        "gemmsmith.bench.measure.PEERS", {"rough": lambda bench: Contender(doubled), "gone": absent}
    )
    measured = measure(bench, row(peers=("rough", "gone")))
    assert list(measured.peers) == ["rough"]
    assert measured.notes[0] == "gone is left out: it is not here."
    assert measured.notes[1].startswith(f"rough is less accurate on {CASE}: element")


def test_a_row_that_needs_something_absent_is_skipped(bench, monkeypatch):
    monkeypatch.setattr(gs, "explain", absent)
    measured = measure(bench, row())
    assert (measured.seconds, measured.error, measured.notes) == (None, None, ["Skipped: it is not here."])


class Runs(str):
    """A group's name that calls a function in the process that receives it."""

    def __new__(cls, function, *arguments):
        name = super().__new__(cls, "test")
        name.call = function, arguments
        return name

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    ("group", "time_limit", "error"),
    [
        (Runs(os._exit, 7), 200, "its process ended with status 7"),
        (Runs(time.sleep, 200), 0.1, "did not finish"),
    ],
    ids=["crash", "hang"],
)
def test_a_lost_process_fails_its_row(group, time_limit, error):
    (result,) = runner.run(CPU, [Workload(group, CASE, Goal())], time_limit=time_limit)
    assert error in result.measured.error


def test_rows_after_a_lost_process_or_an_error_are_measured():
    rows = [Workload(Runs(os._exit, 7), CASE, Goal()), row(impl="cublas"), row()]
    results = list(runner.run(CPU, rows))
    assert [result.verdict for result in results] == ["failed", "failed", "measured"]
    assert "impl='cublas' cannot serve" in results[1].measured.error
    assert (results[2].workload, results[2].flops) == ("float32 nt 3 x 5,6,7", 2 * 3 * 5 * 6 * 7)
