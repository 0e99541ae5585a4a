"""The tool that fits Hopper's cost model, on timings that known rates produce."""

from __future__ import annotations

import json
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest

from gemmsmith.backends.tile import sm90
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.core.view import CPU
from gemmsmith.planner.algorithm import variants
from support.planning import IdleGpu, algorithm_for

main = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "fit_costs.py"))["main"]
DEVICE = {"name": "NVIDIA H100", "target": "sm_90a", "multiprocessors": 132}


def tuned(m, n, k):
    """A problem as `gemmsmith tune --save` reports it, on a card that does just what the model says."""
    problem = problem_of(Case(m, n, k, layout="nt"), CPU)
    gpu = IdleGpu(name=DEVICE["name"])
    gemm = {"family": "tile", "name": "gemm"}
    candidates = [
        gemm | {"knobs": each.knobs, "screened": each.microseconds}
        for each in variants(algorithm_for(problem, "gemm"), problem, gpu)[::3]
    ]
    candidates += [
        candidates[0] | {"screened": None},
        {"family": "cublas", "name": "gemm", "knobs": {}, "screened": 1.0},
    ]
    case = {"dtype": "bfloat16", "layout": "nt", "batch": 1, "structure": "", "precision": "full"}
    return {"m": m, "n": n, "k": k, **case, "winner": {"device": DEVICE}, "candidates": candidates}


def saved(folder, problems):
    (path := folder / "times.json").write_text(json.dumps({"problems": problems}))
    return [str(path)]


def test_it_finds_a_changed_rate_and_leaves_those_that_no_timing_shows(tmp_path, capsys):
    present = sm90.RATES
    with mock.patch.object(sm90, "RATES", present._replace(tma_store=present.tma_store / 2)):
        problems = [tuned(8192, 8192, 64), tuned(2048, 2048, 512), tuned(4096, 4096, 4096)]
    main(saved(tmp_path, problems))
    fitted = {name: float(x) for name, x in re.findall(r"(\w+): float = (\S+)", capsys.readouterr().out)}
    assert fitted["tma_store"] == pytest.approx(present.tma_store / 2, rel=0.1)
    assert fitted["clock"] == pytest.approx(present.clock, rel=0.03)
    assert fitted["thread_store"] == present.thread_store
    assert sm90.RATES is present


def test_timings_from_another_card_are_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(saved(tmp_path, [{"winner": {"device": DEVICE | {"target": "sm_80"}}}, {"winner": None}]))
    assert "no timings" in capsys.readouterr().err
