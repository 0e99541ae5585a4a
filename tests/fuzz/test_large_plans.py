"""Large products get tilings that small ones never do. They are too slow to simulate, so only built."""

import os
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.targets import TARGETS
from gemmsmith.runtime.simulated import SimulatedGpu
from support.fuzz.arena import Copy
from support.fuzz.cases import Case
from support.fuzz.judge import as_if_tuned
from support.fuzz.setups import SizeClass, draw_setup, pick

SIZES = {
    "large": SizeClass(4, 1, (1, 1), (2000, 4500), (2000, 4500), (500, 4500)),
    "heavy": SizeClass(2, 1, (1, 2), (300, 2000), (300, 2000), (50, 3000)),
    "thin": SizeClass(2, 1, (1, 1), (2, 200), (2000, 14000), (500, 2000)),
}


def assert_builds(target, function, *operands, **options):
    kernels, load = [], SimulatedGpu.load

    def recorded(*arguments):
        kernels.append(load(*arguments))
        return kernels[-1]

    with gs.simulate(target, multiprocessors=132), mock.patch.object(SimulatedGpu, "load", recorded):
        gs.plan(function, *operands, **options)
    assert max(kernel.signature.launch_shared_bytes for kernel in kernels) <= TARGETS[target].shared_limit


@pytest.mark.parametrize("seed", range(int(os.environ.get("GEMMSMITH_FUZZ_PLANS", 8))))
def test_a_random_large_product_builds(seed):
    rng, setup = np.random.default_rng(seed), draw_setup(seed, SIZES, {"tile": 1})
    case = Case(setup, rng)
    function, operands, given = case.call(Copy(case.memory, "cpu", "numpy"))
    print(case)
    with nullcontext() if setup.variant is None else as_if_tuned(setup.variant):
        assert_builds(pick(rng, list(TARGETS)), function, *operands, **given, **case.fixed)


@pytest.mark.parametrize(
    ("target", "dtype", "size", "options"),
    [
        ("sm_90a", "float16", 4096, {"out_dtype": "int8"}),
        ("sm_90a", "float16", 4096, {"out_dtype": "float8_e4m3fn"}),
        ("sm_86", "float32", 4094, {"precision": "tf32x3"}),
        ("sm_120", "float32", 4094, {"precision": "tf32x3"}),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_a_tight_case_builds(target, dtype, size, options):
    a = np.empty((size, size), dtype)
    assert_builds(target, gs.matmul, a, a, **options)
