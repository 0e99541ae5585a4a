import re
import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("script", "arguments", "limit"),
    [
        ("gaussian_process.py", "--samples 1500 --inducing 150", 0.35),
        ("integral_transformation.py", "--atoms 10", 1e-13),
    ],
)
def test_both_contenders_solve_the_problem(script, arguments, limit, device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--device", device, *arguments.split()])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    errors = dict(re.findall(r"^(\w+): .* error (\S+)", capsys.readouterr().out, re.MULTILINE))
    assert list(errors) == ["gemmsmith", "PyTorch"]
    assert all(float(error) < limit for error in errors.values())
