"""Two MXFP8 operands on Blackwell, whose MMA applies their scales."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.tile.algorithms import MICROSCALED
from gemmsmith.core.targets import TARGETS
from gemmsmith.planner.steps import Plan
from support import products
from support.cubins import assert_clean_plan
from support.pinning import Pin
from support.planning import idle_gpu
from support.quantized import Kind, exact

pytestmark = pytest.mark.targets("sm_100a")
MX = Kind("mxfp8", 32)


def pinned(**changed):
    defaults = {name: knob.default for name, knob in MICROSCALED.knobs.items()}
    tile = {"block_m": 128, "block_n": 16, "block_k": 128, "stages": 2, "teams": 1}
    return Pin("microscale", defaults | tile | changed).on(gs.matmul)


def run(machine, matmul, p, q, shape, **options):
    out, device = machine.put(products.poisoned(shape, "float32")), str(machine.device)
    matmul(p.to(device), q.to(device).mT, out=out, impl="tile", **options)
    return machine.get(out)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "knobs"),
    [
        ((), 130, 200, 300, {"block_n": 192}),
        ((), 300, 70, 160, {"block_n": 64, "cluster_m": 2}),
        ((2,), 20, 9, 400, {"swap": True, "parts": 2}),
    ],
)
def test_each_group_takes_its_own_scale(machine, batch, m, n, k, knobs):
    rng = np.random.default_rng(0)
    (p, x), (q, w) = exact(rng, (*batch, m, k), MX), exact(rng, (n, k), MX)
    result = run(machine, pinned(**knobs), p, q, (*batch, m, n), bias=1)
    products.assert_exact(result, products.reference(x, w.T) + 1)


def test_extreme_scales_meet_and_nan_stays_in_its_row(machine):
    def operand(*exponents):
        scales = np.uint8(exponents)[:, None].view(products.dtype_of("float8_e8m0fnu"))
        return gs.Quantized.from_codes(
            np.ones((len(scales), 32), products.dtype_of("float8_e4m3fn")), scales, "mxfp8"
        )

    result = run(machine, pinned(), operand(0, 255, 127), operand(247), (3, 1))
    np.testing.assert_array_equal(result[:, 0], [2.0**-2, np.nan, 2.0**125])


@pytest.mark.parametrize(
    ("target", "dtype", "options", "expands"),
    [
        ("sm_100a", "bfloat16", {}, False),
        ("sm_100a", "bfloat16", {"batch_invariant": True}, True),
        ("sm_100a", "float32", {}, True),
        ("sm_90a", "bfloat16", {}, True),
    ],
)
def test_it_is_chosen_where_it_keeps_every_promise(target, dtype, options, expands):
    p, q = (gs.quantize(np.ones((rows, 1024), products.dtype_of(dtype)), "mxfp8") for rows in (512, 1024))
    with idle_gpu(target):
        plan = gs.plan(p, q.T, impl="tile", **options)
    assert any(step.name == "dequantize" for step in plan.steps) == expands
    if not expands:
        assert_clean_plan(Plan(plan.steps), TARGETS[target])
