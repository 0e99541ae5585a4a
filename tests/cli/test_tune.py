"""`gemmsmith tune` and `gemmsmith selftest`, whose work runs in another process."""

import json
import os
from contextlib import closing

import pytest

from gemmsmith.bench import selftest, tuning
from gemmsmith.bench.isolation import BrokenError, Place, Worker
from gemmsmith.bench.selftest import Check
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch import validation
from gemmsmith.dispatch.tuning import store
from gemmsmith.runtime.gpu import gpu_for
from support import fake_driver, mishaps
from support.tuning import use_empty_cache

SMALL = "20,24,12 --dtype float32 --device cpu --seconds 0"


@pytest.fixture(autouse=True)
def no_records(tmp_path, monkeypatch):
    use_empty_cache(tmp_path / "cache", monkeypatch)
    yield
    store.announce_change()


def test_tune_reports_every_candidate_and_records_travel(run, tmp_path, monkeypatch):
    saved, exported = tmp_path / "report.json", tmp_path / "records.jsonl"
    report = json.loads(run(f"tune {SMALL} --json --save", saved, "--export", exported).out)
    assert json.loads(saved.read_text()) == report
    (problem,) = report["problems"]
    assert (problem["case"], problem["m"], report["exported"]) == ("float32 nn 20,24,12", 20, 1)
    assert {"direct", "gemm", "numpy"} <= {each["name"] for each in problem["candidates"]}
    assert all(each["estimate"] > 0 < each["screened"] for each in problem["candidates"])

    use_empty_cache(tmp_path / "elsewhere", monkeypatch)
    text = run("tune --list --import", exported).out
    assert "Imported 1 record" in text and "float32 @ float32 -> float32 nn 20,24,12 on " in text
    run("cache clear")
    assert json.loads(run("tune --list --json").out)["records"] == [problem["winner"]]
    assert "tuned: your tuning record" in run("explain 20,24,12 --dtype float32 --device cpu").out


def test_tune_steps_over_a_candidate_that_crashes_its_process(run, monkeypatch):
    monkeypatch.setattr(tuning, "search", mishaps.search_in_which_the_second_crashes)
    text = run(f"tune {SMALL}").out
    assert text.count("rejected blas ") == text.count(": its process ended with status 7") == 1
    assert len(store.own()) == 1


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("tune", "give a problem"),
        ("tune 1,2", "give sizes as M,N,K"),
        ("tune --group nothing --device cpu", "has no group 'nothing'"),
        ("tune --import absent.jsonl", "cannot read absent.jsonl"),
        ("selftest --simulate sm_1", "unknown target"),
        ("selftest --simulate sm_80 --device cpu", "choose one of"),
    ],
)
def test_bad_arguments(run, command, complaint):
    assert complaint in run(command, status=2).err


def test_selftest_in_the_simulator_vouches_for_no_card(run, monkeypatch):
    monkeypatch.setattr(selftest, "SMALL", selftest.SMALL[:1])
    report = json.loads(run("selftest --simulate sm_100a --json").out)
    statuses = {(each["family"], each["name"]): each["status"] for each in report["checks"]}
    assert statuses["tile", "gemm"] == statuses["tile", "plain"] == statuses["blas", "numpy"] == "passed"
    assert statuses["cublas", "gemm"] == "skipped"
    assert report["passed"] and {"gemmsmith", "Python", "cpu"} <= set(report["machine"])
    assert not (store.path().parent / "selftest").exists()


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_the_selftests_problems_reach_every_tile_implementation(target):
    place = Place(CPU, target)
    with place.entered() as gpu:
        idle = [each.name for each in selftest._survey(place, gpu)[1] if each.family != "cublas"]
    assert idle == ([] if target == "sm_90a" else ["gather"]), "only Hopper's loop gathers rows"


def test_selftest_goes_on_after_a_crash_and_fails(run, monkeypatch):
    monkeypatch.setattr(selftest, "SMALL", selftest.SMALL[:1])
    monkeypatch.setattr(selftest, "_fault_of", mishaps.check_in_which_gemm_crashes)
    text = run("selftest --device cpu", status=1).out
    assert "blas gemm: 1 failed" in text and "status 7" in text and "blas numpy: 1 passed" in text


def test_selftest_stores_its_verdict_on_a_card_that_we_have_not_run_on(run, monkeypatch):
    def ends(status):
        monkeypatch.setattr(selftest, "run", lambda *_: [Check("tile", "gemm", {}, "case", status, "why")])
        return run("selftest", status=int(status == "failed")).out

    with fake_driver.installed(capability=100):
        gpu = gpu_for(Device("cuda"))
        assert "cannot run on this card" in ends("skipped") and not validation.is_trusted(gpu)
        assert "now compete with cuBLAS" in ends("passed") and validation.is_trusted(gpu)
        assert "cuBLAS stays the default" in ends("failed") and not validation.is_trusted(gpu)


@pytest.mark.gpu
def test_selftest_passes_on_a_card(run):
    report = json.loads(run("selftest --json").out)
    assert {each["family"] for each in report["checks"] if each["status"] == "passed"} == {
        "tile",
        "cublas",
        "blas",
    }


def test_a_worker_survives_an_error_and_is_replaced_after_a_hang():
    with closing(Worker(Place(CPU), time_limit=60)) as worker:
        first = worker.call(mishaps.process_id)
        with pytest.raises(ArgumentError, match="refused"):
            worker.call(mishaps.refuse)
        assert worker.call(mishaps.process_id) == first != os.getpid()
        worker._time_limit = 0.1
        with pytest.raises(BrokenError, match=r"did not finish in 0\.1 s"):
            worker.call(mishaps.hang)
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
