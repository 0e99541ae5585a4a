import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
SCRIPT = str(Path(__file__).parents[2] / "examples" / "experts.py")


@pytest.mark.parametrize(
    ("device", "limit"), [("cpu", 1e-5), pytest.param("cuda", 0.02, marks=pytest.mark.gpu)]
)
def test_the_script_agrees_with_float64(device, limit, monkeypatch, capsys):
    sizes = ["--tokens=200", "--experts=5", "--width=32", "--hidden=48"]
    monkeypatch.setattr(sys, "argv", [SCRIPT, f"--device={device}", *sizes])
    runpy.run_path(SCRIPT, run_name="__main__")
    ours, theirs = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (ours[0], theirs[0]) == ("gemmsmith:", "PyTorch:")
    assert float(ours[-3]) < limit
