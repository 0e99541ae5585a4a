import json
import subprocess
import sys

import pytest

import gemmsmith as gs
from gemmsmith.runtime import cache, driver


def test_the_module_runs():
    command = [sys.executable, "-m", "gemmsmith", "info", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["devices"][0]["name"] == "cpu"
    assert {"name": "gemmsmith", "found": True, "detail": gs.__version__} in report["libraries"]


def test_the_library_does_not_import_the_command_line():
    script = "import sys; from gemmsmith import *; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "gemmsmith.api.products" in modules.split()
    assert not {"gemmsmith.cli", "gemmsmith.bench", "rich", "typer"} & set(modules.split())


def test_info_says_how_to_get_what_is_missing(run, monkeypatch):
    monkeypatch.setattr(driver, "why_unavailable", lambda: "pip install 'gemmsmith[cuda]'")
    assert "missing (pip install 'gemmsmith[cuda]')" in run("info").out


@pytest.mark.gpu
def test_info_shows_the_card(run):
    report = json.loads(run("info --json").out)
    assert {"cuda:0", "driver", "NVRTC"} <= {
        row["name"] for rows in report.values() for row in rows if row["found"]
    }


def test_explain_needs_no_memory_for_the_problem(run):
    text = run("explain 100000,200000,300000 --dtype float32 --layout nt --batch 8 --device cpu").out
    assert "8 x (M=100000, N=200000, K=300000)" in text
    assert "b: float32, strides (60000000000, 1, 300000)" in text
    assert ": chosen: " in text


def test_explain_for_a_simulated_target(run):
    report = json.loads(run("explain 4096 --layout nt --simulate sm_90a --json").out)
    assert (report["problem"], report["device"], report["impl"]) == (
        "bfloat16 nt 4096,4096,4096",
        "sm_90a",
        "tile",
    )
    assert [row["family"] for row in report["candidates"] if row["status"] == "chosen"] == ["tile"]


def test_cache_is_shown_and_cleared(run, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    cache.write("one", bytes(1 << 20))
    assert run("cache show").out == f"{tmp_path}: 1 kernel, 1.0 of 512 MiB\n"
    assert json.loads(run("cache clear --json").out) == {"folder": str(tmp_path), "deleted": 1}
    assert json.loads(run("cache show --json").out)["kernels"] == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_measures_saves_and_shows_again(device, run, tmp_path):
    saved = tmp_path / "run.json"
    output = run(f"bench 64 5,6,7 --dtype float32 --seconds 0 --device {device} --json --save", saved)
    report = json.loads(output.out)
    assert report == json.loads(saved.read_text())
    assert [row["workload"] for row in report["results"]] == ["float32 nn 64,64,64", "float32 nn 5,6,7"]
    assert all(row["speedup"] > 0 for row in report["results"])
    assert output.err.startswith("custom: float32 nn 64,64,64")
    assert "| float32 nn 5,6,7 |" in run("bench --markdown --load", saved).out
    assert "float32 nn 5,6,7" in run("bench --load", saved).out


def test_bench_fails_if_a_row_does(run):
    output = run("bench 8 --dtype int8 --impl tile --device cpu", status=1)
    assert "failed: impl='tile' cannot serve" in output.out


def test_bench_takes_8_bit_types_and_no_time_limit_and_claims_no_target_on_the_cpu(run):
    output = run("bench 9,8,7 --dtype int8 --device cpu --seconds 0 --time-limit inf --target sm_80 --json")
    report = json.loads(output.out)
    assert "NumPy through float32" in report["results"][0]["measured"]["peers"]
    assert "target" not in report["machine"] and "no effect" in output.err


def test_the_version_is_shown(run):
    assert run("--version").out == f"gemmsmith {gs.__version__}\n"


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("explain 1,2", "give sizes as M,N,K"),
        ("explain 4,x,4", "give sizes as M,N,K"),
        ("explain 4,0,4", "must be at least 1"),
        ("explain 4 --batch 0", "must be at least 1"),
        ("explain 4 --layout nx", "unknown layout 'nx'"),
        ("explain 4 --dtype float17", "float17"),
        ("explain 4 --device tpu", "'tpu'"),
        ("explain 4 --device cuda:99", ""),
        ("explain 4 --simulate sm_1", "unknown target 'sm_1'"),
        ("explain 4 --simulate sm_80 --device cpu", "choose one"),
        ("explain 4 --device cpu --impl cublas", "cannot serve"),
        ("bench 4 --impl fastest", "impl must be"),
        ("bench 4 --target sm_1", "unknown target 'sm_1'"),
        ("bench 4 --dtype int8 --batch 2", "no batches of int8"),
        ("accuracy --load missing/run.json", "cannot read"),
        ("bench -g nothing", "no group 'nothing'"),
        ("bench --json --markdown", "choose one"),
        ("bench --load missing/run.json", "cannot read"),
        ("bench 4 --save missing/run.json", "cannot write"),
    ],
)
def test_a_mistake_is_one_sentence(command, complaint, run):
    output = run(command, status=2)
    (sentence,) = output.err.splitlines()
    assert sentence.startswith("gemmsmith: ")
    assert complaint in sentence
    assert output.out == ""
