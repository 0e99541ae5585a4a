"""`gemmsmith accuracy`, and the isolation of its entrants."""

import json
import math

import numpy as np
import pytest

from gemmsmith.bench.accuracy import contest, data, entrants, picture
from gemmsmith.bench.accuracy.contest import Row
from gemmsmith.bench.case import Case
from gemmsmith.bench.plot import new_figure
from gemmsmith.cli.app import main
from gemmsmith.core.errors import Error
from gemmsmith.core.precision import MODES
from gemmsmith.core.view import CPU

TASK = contest.Task(Case.parse("8,8,300", "float32"), "same-sign", CPU, 0.001)


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["accuracy", "--device", "cpu", "--seconds", "0.001", *arguments])
    return stop.value.code, *capsys.readouterr()


def test_the_report_has_every_mode_and_the_peer_and_loads_again(capsys, tmp_path):
    status, out, _ = run(capsys, "24,20,300", "--json")
    rows = json.loads(out)["rows"]
    assert status == 0
    assert [(row["library"], row["mode"]) for row in rows] == [
        *(("gemmsmith", x) for x in MODES),
        ("NumPy", "native"),
    ]
    assert all(1e-8 < row["error"] < 1e-6 and row["microseconds"] > 0 for row in rows)
    (saved := tmp_path / "run.json").write_text(out)
    assert run(capsys, "--load", str(saved), "--json")[1] == out
    assert run(capsys, "--load", str(saved))[1].startswith("float32 24 x 20 x 300, normal data, ")
    saved.write_text(out.replace("teraflops", "speed"))
    assert "does not hold results" in run(capsys, "--load", str(saved))[2]


def test_the_errors_by_data_cover_every_kind_and_load_again(capsys, tmp_path):
    status, out, _ = run(capsys, "24,20,300", "--by-data", "--json")
    rows = json.loads(out)["rows"]
    assert status == 0 and [row["data"] for row in rows] == list(data.KINDS)
    assert all(1e-9 < row["full"] < 1 and 0 < row["share_of_bound"] < 1 for row in rows)
    (saved := tmp_path / "run.json").write_text(out)
    assert run(capsys, "--by-data", "--load", str(saved), "--json")[1] == out
    assert "large-pair" in run(capsys, "--by-data", "--load", str(saved))[1]
    assert run(capsys, "1,1,2", "--by-data")[0] == 0
    assert run(capsys, "--by-data", "--data", "spread")[0] == 2


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_double_precision_is_judged_against_more_bits_than_its_own(capsys, dtype):
    status, out, _ = run(capsys, "24,20,300", "--dtype", dtype, "--by-data", "--json")
    rows = {row["data"]: row for row in json.loads(out)["rows"]}
    assert status == 0 and list(rows) == list(data.ALL_KINDS)
    assert 5e-17 < rows["normal"]["full"] < 2e-15 and all(x["share_of_bound"] < 1 for x in rows.values())
    assert "float64 or complex128" in run(capsys, "--dtype", "int8")[2]


def test_the_table_and_the_picture(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    status, out, _ = run(capsys, "1", "--data", "spread", "--plot", str(tmp_path / "speed.svg"))
    assert status == 0 and "spread data" in out and "tf32x3" in out
    assert "NumPy native" in (tmp_path / "speed.svg").read_text()


def test_the_picture_leaves_out_a_result_that_is_not_finite(tmp_path):
    pytest.importorskip("matplotlib")
    rows, path = (
        [Row("JAX", x, 1, 1, e) for x, e in (("exact", 0), ("broken", math.nan))],
        tmp_path / "p.svg",
    )
    picture.draw(new_figure(path), rows, "title", path)
    assert "JAX exact" in path.read_text() and "broken" not in path.read_text()


@pytest.mark.parametrize(
    "arguments",
    [("--data", "odd"), ("0",), ("--plot", "absent/p.png"), ("--plot", "p.doc"), ("--time-limit", "0")],
)
def test_bad_arguments_are_refused_before_anything_runs(capsys, monkeypatch, arguments):
    monkeypatch.setattr(contest, "Worker", None)
    status, out, error = run(capsys, *arguments)
    assert (status, out) == (2, "") and error.startswith("gemmsmith: ")


def test_a_mode_that_raises_is_left_out_alone(monkeypatch):
    def library(a, b, device):
        return entrants.Entrants({"bad": lambda: 1 / 0, "good": lambda: a @ b}, id, np.asarray)

    monkeypatch.setitem(entrants.LIBRARIES, "flawed", library)
    assert "flawed bad is left out: ZeroDivisionError" in contest._prepare(TASK, "flawed").notes[0]
    assert [row.mode for row in contest._measure(TASK, "flawed").rows] == ["good"]


def test_a_library_that_stalls_does_not_stop_the_others(monkeypatch):
    class InProcess:
        """A worker's own time limit is tested with the tuner."""

        def __init__(self, place, time_limit):
            self.close = lambda: None

        def call(self, work):
            if work.args[1] == "JAX":
                raise Error("it did not finish in 5 s")
            return work()

    monkeypatch.setattr(contest, "Worker", InProcess)
    standings = contest.hold(TASK, ["JAX", "NumPy"], 5)
    assert [row.library for row in standings.rows] == ["NumPy"]
    assert standings.notes == ["JAX is left out: it did not finish in 5 s."]
