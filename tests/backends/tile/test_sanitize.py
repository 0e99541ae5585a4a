"""The script for compute-sanitizer must keep up with the kernels."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from support.planning import idle_gpu

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("sanitize.py"))))


def test_every_kernel_and_every_part_of_the_gemm_has_a_case():
    reached = set()
    with script.noting(reached), script.unpooled(), np.errstate(invalid="ignore"):
        for case in script.CASES:
            with idle_gpu("sm_100a" if case.name == "microscale" else "sm_90a"):
                assert script.results_on_gpu(case, "cpu") is not None
    assert reached == script.families()
