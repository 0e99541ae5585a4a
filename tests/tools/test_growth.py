"""The tool that shows how time and memory grow."""

import runpy
from pathlib import Path

from support.planning import idle_gpu

tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "growth.py"))


def test_it_sees_scratch_grow_with_the_job():
    make, sizes = tool["JOBS"]["float8"]
    with idle_gpu():
        usual, large = (tool["measured"](make, x, "idle") for x in (sizes, tool["grown"](sizes)["k"]))
    # A byte for each element of both operands, and their scales.
    for costs, k in ((usual, 4096), (large, 40960)):
        assert 1 <= costs.extra / (2 * 4096 * k) < 1.1


def test_only_what_outgrows_the_job_is_flagged():
    usual = tool["Costs"](arithmetic=1, arrays=100, planning=1, run=1, kernels=1, extra=200)
    large = usual._replace(arithmetic=10, arrays=700, planning=10, run=100, extra=20000)
    assert tool["row"]("job", usual, large).endswith("TOO FAST: run, extra")
