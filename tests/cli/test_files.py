"""No command destroys records or half reads a file, and each takes the usual spellings."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest

from gemmsmith.dispatch.tuning import store
from gemmsmith.runtime import files

RECORDS = (
    (Path(__file__).parents[1] / "stored/13f9fe6/records.jsonl").read_text().splitlines(keepends=True)[:3]
)
SAVED_ACCURACY = Path(__file__).parents[2] / "docs" / "accuracy.json"
BENCH = "bench 8 --dtype float32 --device cpu --seconds 0.001 --save"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def backup(tmp_path):
    (file := tmp_path / "backup.jsonl").write_text("".join(RECORDS))
    return file


@pytest.mark.parametrize("own", [0, 2])
def test_an_export_does_not_drop_records_that_only_its_file_has(run, tmp_path, backup, own):
    (some := tmp_path / "some.jsonl").write_text("".join(RECORDS[:own]))
    run("tune --import", some)
    assert f"not among yours ({3 - own})" in run("tune --export", backup, status=2).err
    assert backup.read_text() == "".join(RECORDS)
    assert "Exported 3 records" in run("tune --import", backup, "--export", backup).out


@pytest.mark.parametrize("content", ['{"format": 99}\n', "notes\n"])
def test_an_empty_export_replaces_nothing(run, tmp_path, content):
    (file := tmp_path / "file").write_text(content)
    run("tune --export", file, status=2)
    assert file.read_text() == content


@pytest.mark.parametrize("command", ["tune --list --save", BENCH, f"accuracy --load {SAVED_ACCURACY} --plot"])
def test_no_report_goes_onto_records_under_any_name(run, tmp_path, backup, command):
    (link := tmp_path / "link.png").symlink_to(store.path())
    assert "record file itself" in run(command, link, status=2).err
    run("tune --import", backup)
    before = store.path().read_bytes()
    os.link(store.path(), twin := tmp_path / "twin.png")
    for name in (link, twin, backup.rename(tmp_path / "backup.png")):
        assert "record" in run(command, name, status=2).err
        assert name.read_bytes().strip() == before.strip()


def test_a_report_does_not_share_the_file_of_an_export(run, tmp_path):
    assert "both name" in run("tune --save", tmp_path / "new", "--export", tmp_path / "new", status=2).err


@pytest.mark.parametrize(
    "command", ["tune --export", "tune --list --save", BENCH, f"accuracy --load {SAVED_ACCURACY} --plot"]
)
def test_a_full_disk_leaves_the_old_file_whole(run, tmp_path, backup, command):
    run("tune --import", backup)
    (folder := tmp_path / "out").mkdir()
    (file := folder / "old.png").write_text("old")
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")):
        assert "No space left" in run(command, file, status=2).err
    assert (file.read_text(), os.listdir(folder)) == ("old", ["old.png"])


def test_a_run_that_ends_before_its_first_row_keeps_the_last_report(run, tmp_path):
    (file := tmp_path / "report.json").write_text("old")
    with mock.patch(
        "gemmsmith.bench.runner.run",
        return_value=mock.MagicMock(__next__=mock.Mock(side_effect=KeyboardInterrupt)),
    ):
        run(BENCH, file, status=130)
    assert file.read_text() == "old"


def test_a_replaced_file_keeps_its_links_and_its_mode(tmp_path):
    (file := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(file)
    files.write(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (True, b"new", 0o600)
    reader, writer = os.pipe()
    with open(reader, "rb") as source:
        with open(writer, "wb"):
            files.write(Path(f"/dev/fd/{writer}"), b"piped")
        assert source.read() == b"piped"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("command", ["tune --import", "bench --load", "accuracy --load"])
def test_a_file_in_another_encoding_is_refused_whole(run, backup, command, encoding):
    text = "".join(RECORDS) if "tune" in command else SAVED_ACCURACY.read_text()
    backup.write_text(text.replace("sm_90a", "sm_90a" + "\N{REGISTERED SIGN}" * ("cp" in encoding)), encoding)
    assert "UTF-8" in run(command, backup, status=2).err
    assert not store.own()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_utf8_is_read_as_any_editor_saves_it(run, backup, newline):
    backup.write_text("".join(RECORDS), "utf-8-sig", newline=newline)
    assert json.loads(run("tune --json --import", backup).out) == {"imported": 3, "skipped": []}
    backup.write_text(SAVED_ACCURACY.read_text(), "utf-8-sig", newline=newline)
    assert "gemmsmith" in run("accuracy --load", backup).out


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("64x32x16 --dtype bf16 --layout NT", "bfloat16 nt 64,32,16"),
        ("64X32X16 --dtype FP16 --impl Tile", "float16 nn 64,32,16"),
        (
            "64\N{MULTIPLICATION SIGN}32\N{MULTIPLICATION SIGN}16 --dtype Float32 --precision TF32",
            "float32 tf32 nn 64,32,16",
        ),
        ("64*32*16 --dtype TF32", "float32 tf32 nn 64,32,16"),
        ("64 --dtype e5m2", "float8_e5m2 nn 64,64,64"),
        ("64 --dtype F", "complex64 nn 64,64,64"),
    ],
)
def test_usual_spellings(run, arguments, problem):
    report = json.loads(run(f"explain {arguments} --simulate SM90 --json").out)
    assert (report["problem"], report["device"]) == (problem, "sm_90a")


def test_separators_of_thousands_are_not_taken_for_sizes(run):
    assert "give sizes as" in run("explain 1,024x512 --device CPU", status=2).err
