import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")
SCRIPT = str(Path(__file__).parents[2] / "examples" / "float8_training.py")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_loss_in_float8_tracks_that_in_bfloat16_for_200_steps(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--device", device])
    runpy.run_path(SCRIPT, run_name="__main__")
    wide, narrow = np.array(re.findall(r"^ *\d+-\d+ +(\S+) +(\S+)$", capsys.readouterr().out, re.M), float).T
    assert len(wide) == 10 and wide[-1] < 0.75 * wide[0]
    assert 0 < abs(narrow / wide - 1).max() < 0.02
