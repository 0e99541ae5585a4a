import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.core import dtypes
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import CPU
from gemmsmith.dispatch.tuning import store
from gemmsmith.dispatch.tuning.keys import problem_key
from gemmsmith.dispatch.tuning.records import in_force, parse, serialise
from gemmsmith.runtime import cache
from support.tuning import record_for, use_empty_cache

# Written by the first release. Never edit it: every later version must still read it.
FROZEN = Path(__file__).with_name("format-1.jsonl")
A, B = np.ones((40, 16), ml_dtypes.bfloat16), np.ones((24, 16), ml_dtypes.bfloat16).T


def record(m, name="numpy"):
    return record_for(problem_of(Case(m, 8, 8, dtypes.float32), CPU), name)


def test_the_frozen_file_opens_whole_and_still_applies():
    records, skipped = parse(FROZEN.read_bytes())
    assert skipped == ()
    assert [each.to_json() for each in records] == list(map(json.loads, FROZEN.read_text().split("\n\n")))
    options = {"updates": True, "misaligned": True, "batch_invariant": True}
    assert records[1].problem == problem_key(
        problem_of(Case(5, 6, 7, dtypes.complex64, batch=3), CPU, **options)
    )
    store.import_from(FROZEN)
    with gs.simulate("sm_90a"):
        chosen = gs.explain(A, B, impl="tile").candidates[0]
    assert (chosen.name, chosen.knobs) == ("plain", {"width": 128})


def test_a_feature_of_a_problem_changes_no_key_until_it_is_used():
    problem = problem_of(Case(8, 8, 8), CPU)
    later = dataclasses.make_dataclass("Later", [("novelty", str, "none")], bases=(Problem,), frozen=True)
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    assert problem_key(later(**fields)) == problem_key(problem)
    assert problem_key(dataclasses.replace(problem, precision="tf32")) == problem_key(problem) | {
        "precision": "tf32"
    }
    assert "precision" not in problem_key(problem)


def test_no_field_of_a_problem_is_forgotten_by_its_key():
    """A new field needs its place in `problem_key`, or unlike problems would share a record."""
    problem, unkeyed = problem_of(Case(8, 8, 8), CPU), {"device", "origin"}
    renamed = {"inputs", "outputs", "ragged"}
    optional = {"alpha", "beta", "out_is_c", "batch_invariant", "function", "precision", "pattern"}
    fields = {field.name for field in dataclasses.fields(problem)}
    assert fields - problem_key(problem).keys() == unkeyed | renamed | optional


def test_damaged_and_future_lines_are_reported_once_and_never_erased():
    future = json.dumps(record(3).to_json() | {"format": 2}).encode()
    original = serialise([record(1)]) + b"\xff\x00 noise\n" + future + b"\n" + serialise([record(2)])[:90]
    store.path().parent.mkdir()
    store.path().write_bytes(original)
    store.add([record(4)])
    cache.clear()
    with pytest.warns(
        RuntimeWarning, match="line 2 is damaged.*line 3 has format 2.*newer.*line 4 is damaged"
    ):
        assert store.own() == (record(1), record(4))
    assert store.own() == (record(1), record(4))
    assert store.path().read_bytes().startswith(original)


def test_a_writer_killed_at_any_byte_costs_no_other_record():
    whole = b"\n" + serialise([record(2)])
    store.add([record(1)])
    before = store.path().read_bytes()
    for length in range(0, len(whole) - 1, 7):
        store.path().write_bytes(before + whole[:length])
        store.add([record(3)])
        assert parse(store.path().read_bytes()).records == (record(1), record(3))


def test_concurrent_writers_lose_nothing():
    script = (
        "import sys; from gemmsmith.dispatch.tuning import records, store; print(flush=True)\n"
        "for each in records.parse(sys.stdin.buffer.read()).records: store.add([each])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(4)]
    for index, writer in enumerate(writers):
        writer.stdout.readline()
        writer.stdin.write(serialise(record(m) for m in range(1 + index, 201, 4)))
    for writer in writers:
        writer.stdin.close()
    for writer in writers:
        with writer:
            assert writer.wait() == 0
    assert sorted(each.problem["m"] for each in store.own()) == list(range(1, 201))
    assert store.path().stat().st_mode & 0o077 == 0


def test_a_folder_that_cannot_be_written_warns_once_and_the_records_still_serve(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    use_empty_cache(tmp_path / "file" / "cache", monkeypatch)
    with pytest.warns(RuntimeWarning, match="cannot keep tuning records.*GEMMSMITH_CACHE_DIR"):
        store.add([record(1)])
    store.add([record(2)])
    assert store.own() == (record(1), record(2))
    with pytest.raises(gs.ArgumentError, match="cannot write"):
        store.import_from(FROZEN)


def test_export_and_import(tmp_path, monkeypatch):
    file = tmp_path / "exported.jsonl"
    store.add([record(1, "gemm"), record(2), record(1, "direct")])
    assert store.export_to(file) == 2
    with pytest.raises(gs.ArgumentError, match="the record file itself"):
        store.export_to(store.path())
    use_empty_cache(tmp_path / "elsewhere", monkeypatch)
    store.add([record(1), record(3)])
    file.write_bytes(file.read_bytes() + b"{")
    assert store.import_from(file) == (
        (record(2), record(1, "direct")),
        ("line 3 is damaged: it is not JSON",),
    )
    assert store.import_from(file).records == ()
    assert in_force(store.own()) == [record(3), record(2), record(1, "direct")]


def test_importing_what_is_no_record_file_is_refused(tmp_path):
    with pytest.raises(gs.ArgumentError, match="cannot read"):
        store.import_from(tmp_path / "absent")
    with pytest.raises(gs.ArgumentError, match="holds no usable tuning record: line 1 is damaged"):
        store.import_from(Path(__file__))
