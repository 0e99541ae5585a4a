"""The examples of the tile language, on every generation that each supports."""

import importlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from support import machines
from support.cubins import assert_clean_build

FOLDER = Path(__file__).parents[2] / "examples" / "language"
EXAMPLES = sorted(path.stem for path in FOLDER.glob("[0-9]*.py"))
TARGETS = {
    **dict.fromkeys(EXAMPLES, ("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120")),
    "07_float8_block_scales": ("sm_89", "sm_90a", "sm_100a", "sm_120"),
    "08_warp_specialised": ("sm_90a",),
    **dict.fromkeys(EXAMPLES[9:13], ("sm_90a",)),
    **dict.fromkeys(EXAMPLES[13:], ("sm_100a",)),
}
# The decoder's 16 rows are too few for `wgmma`.
PRODUCTS = {"12_split_decoder": "mma.sync", **dict.fromkeys(EXAMPLES[13:], "tcgen05.mma")}
# Ampere and Ada get the same source, so only the older of them is built.
BUILDS = [
    (example, name)
    for example, names in TARGETS.items()
    for name in names
    if name != "sm_89" or "sm_80" not in names
]


@pytest.fixture(autouse=True)
def harness(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    module = importlib.import_module("harness")
    monkeypatch.setattr(module, "random", np.random.default_rng(0))
    return module


def on_each_machine():
    for example, targets in TARGETS.items():
        for name in machines.names_for(targets):
            yield pytest.param(example, name, marks=[pytest.mark.gpu] if name in machines.CARDS else [])


@pytest.mark.parametrize(("example", "name"), list(on_each_machine()))
@pytest.mark.sweep
def test_the_result_matches_float64(harness, example, name):
    with machines.opened(name) as machine:
        result, expected = importlib.import_module(example).demo(machine.put)
        harness.check(machine.get(result), expected)
    if machine.simulated:
        by_tma = machine.instructions["cp.async.bulk.tensor"]
        assert by_tma or (machine.instructions["cp.async"] and machine.target not in ("sm_90a", "sm_100a"))
        product = "wgmma.mma_async" if machine.target == "sm_90a" else "mma.sync"
        assert machine.instructions[PRODUCTS.get(example, product)]


@pytest.mark.parametrize(("example", "target"), BUILDS)
@pytest.mark.sweep
def test_a_full_size_build_is_clean(example, target):
    tutorial = importlib.import_module("tutorial")
    _, sizes = tutorial.EXAMPLES[example]
    kernel = tutorial.kernel_of(example, target=target).compile(**sizes)
    for launch in range(len(kernel.cubins)):
        assert_clean_build(kernel.lowered(launch))


@pytest.mark.sweep
@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("number", range(9))
def test_each_step_of_the_tutorial_is_right(machine, harness, number):
    step = list(importlib.import_module("tutorial").steps(multiprocessors=2).values())[number]
    a, b, c = harness.normal(136, 328), harness.normal(120, 328), machine.put(harness.unwritten(136, 120))
    step(machine.put(a), machine.put(b), c)
    harness.check(machine.get(c), harness.exact(a) @ harness.exact(b).T)


@pytest.mark.parametrize("error", [0.05, np.nan])
def test_the_check_rejects_one_wrong_element(harness, error):
    expected = np.ones((4, 64))
    result = expected.copy()
    result[2, 5] += error
    with pytest.raises(AssertionError, match=r"\[2 5\]"):
        harness.check(result, expected)


@pytest.mark.parametrize("arguments", [[], ["sm_80"]])
def test_an_example_runs_as_a_script(monkeypatch, capsys, arguments):
    script = str(FOLDER / "03_split_k.py")
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(script, run_name="__main__")
    assert f"Right on {''.join(arguments)}" in capsys.readouterr().out
