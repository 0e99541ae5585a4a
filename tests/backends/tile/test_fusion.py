"""Epilogues, 8-bit operands and block scales in each tile kernel, with the knobs that reach each branch."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.targets import TARGETS
from gemmsmith.planner.steps import Plan
from support import pinning, products, tensor_cores
from support.cubins import assert_clean_plan
from support.planning import idle_gpu
from support.scales import powers_of_two, scaled_reference
from support.tensor_cores import guarded, with_knobs

E4, E5 = "float8_e4m3fn", "float8_e5m2"


def check_epilogue(machine, pin, sizes, dtype="bfloat16", layout="n"):
    rng, (batch, m, n, k) = np.random.default_rng(0), sizes
    shapes = ((*batch, m, k), (*batch, k, n), (n,), (m, 1), (*batch, m, n))
    a, b, bias, row, gate = (products.small_integers(rng, shape, dtype) for shape in shapes)
    out = guarded(products.poisoned((*batch, m, n), dtype), layout)
    options = {"scale_a": row, "bias": bias, "epilogue_args": (guarded(gate, layout), 3), "out": out}
    pinning.multiply(machine, pin, a, b, epilogue=lambda x, g, s: gs.ops.relu(x) * g + s, **options)
    bias, row, gate = map(products.widened, (bias, row, gate))
    products.assert_exact(out, np.maximum(products.reference(a, b) * row + bias, 0) * gate + 3)
    products.assert_surroundings_intact(out)


def test_the_tensor_cores_apply_it(machine):
    check_epilogue(machine, with_knobs(), ((2,), 70, 40, 24))


@pytest.mark.targets("sm_90a")
def test_it_comes_after_the_sum_of_the_parts(machine):
    check_epilogue(machine, with_knobs(parts=2, swap=True), ((), 30, 40, 72), layout="t")


@pytest.mark.targets("sm_90a")
def test_a_gate_comes_through_the_results_buffers(machine):
    check_epilogue(machine, with_knobs(teams=2, block_n=208, ping_pong=True), ((9,), 8, 208, 16))


@pytest.mark.targets("sm_80")
@pytest.mark.parametrize(
    ("kernel", "knobs", "sizes", "dtype"),
    [
        ("small", {}, ((3,), 20, 24, 16), "float16"),
        ("tiny", {}, ((37,), 3, 3, 3), "float32"),
        ("tiny", {}, ((), 50, 3, 4), "float32"),
        ("vector", {"parts": 2}, ((), 2, 9, 4100), "float32"),
        ("plain", {"width": 64}, ((), 66, 9, 7), "float64"),
    ],
)
def test_the_other_kernels_apply_it(machine, kernel, knobs, sizes, dtype):
    check_epilogue(machine, pinning.with_knobs(kernel, **knobs), sizes, dtype, "dense")


def check_bytes(machine, knobs, kinds, layouts="nt", sizes=(70, 48, 300), shapes=(None, None), pin=None):
    rng, (m, n, k) = np.random.default_rng(0), sizes
    make = products.random_values if "int8" in kinds and shapes == (None, None) else products.small_integers
    a, b = (
        guarded(make(rng, x, kind), how)
        for x, kind, how in zip(((m, k), (k, n)), kinds, layouts, strict=True)
    )
    scale_a, scale_b = (None if shape is None else powers_of_two(rng, shape) for shape in shapes)
    out = guarded(products.poisoned((m, n), "int32" if make is products.random_values else "float32"), "n")
    step = 64 if machine.target == "sm_80" else 128
    chosen = pin or with_knobs(**{"block_k": step, **knobs})
    pinning.multiply(machine, chosen, a, b, scale_a=scale_a, scale_b=scale_b, out=out)
    products.assert_exact(out, scaled_reference(a, b, scale_a, scale_b))
    products.assert_surroundings_intact(out)
    if pin is None:
        tensor_cores.assert_own_instruction(machine)


def test_mixed_bytes_multiply_exactly(machine):
    check_bytes(machine, {}, ("int8", "uint8"))


@pytest.mark.targets("sm_90a")
def test_bytes_of_other_layouts_are_repacked(machine):
    check_bytes(machine, {"parts": 2}, ("uint8", "int8"), ("t", "stepped"))


def test_each_stretch_of_k_gets_its_block_scales(machine):
    check_bytes(machine, {"block_n": 48}, (E5, E4), sizes=(30, 140, 200), shapes=((30, 2), (2, 2)))


@pytest.mark.targets("sm_90a")
def test_block_scales_of_integers_follow_a_swap_and_a_cut(machine):
    knobs = {"swap": True, "parts": 2}
    check_bytes(machine, knobs, ("int8", "int8"), sizes=(30, 140, 450), shapes=((30, 4), (4, 2)))


@pytest.mark.targets("sm_90a")
def test_the_tables_of_scales_are_refilled(machine):
    knobs = {"block_m": 128, "teams": 2, "block_n": 16}
    check_bytes(machine, knobs, (E4, E4), sizes=(70, 16, 2200), shapes=((70, 18), (18, 1)))


@pytest.mark.targets("sm_80")
def test_the_plain_kernel_takes_block_scales(machine):
    pin = pinning.with_knobs("plain", width=64)
    check_bytes(machine, {}, ("int8", E4), sizes=(3, 5, 140), shapes=((3, 2), (2, 5)), pin=pin)


@pytest.mark.targets("sm_90a")
def test_small_float8_terms_survive_beside_a_large_sum(machine):
    """An accumulator of 14 bits that ran on would drop every term after the first 128."""
    a, b = np.ones((8, 1024), products.dtype_of(E4)), np.ones((1024, 8), products.dtype_of(E4))
    a[:, :128], b[:128] = 256, 4
    found = pinning.multiply(machine, with_knobs(block_k=64), a, b)
    products.assert_exact(found, np.full((8, 8), 128 * 1024 + 896))


def large(dtype, k, epilogue=None, gate=False, **inputs):
    """The untuned knobs and the steps on a Hopper GPU. No page of these arrays is ever touched."""

    def array(kind, *shape):
        return np.empty(shape, products.dtype_of(kind))

    options = {name: array(*described) for name, described in inputs.items()}
    options |= {"epilogue": epilogue, "epilogue_args": [array("bfloat16", 8192, 3072)] * gate}
    operands, options["out_dtype"] = (array(dtype, 8192, k), array(dtype, 3072, k).T), "bfloat16"
    with idle_gpu():
        chosen = gs.explain(*operands, **options, kernel="gemm").candidates[0]
        return chosen.knobs, gs.plan(*operands, **options, kernel="gemm").steps


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "k": 768, "epilogue": "gelu_tanh", "bias": ("bfloat16", 3072)},
        {
            "dtype": "bfloat16",
            "k": 768,
            "epilogue": lambda x, g: gs.ops.silu(x) * g,
            "gate": True,
        },
        {"dtype": "bfloat16", "k": 768, "epilogue": lambda x: x / (1 + gs.ops.exp(-x))},
        {"dtype": E4, "k": 4096, "scale_a": ("float32", 8192, 32), "scale_b": ("float32", 32, 24)},
    ],
)
def test_the_largest_kernels_do_not_spill(options):
    knobs, steps = large(**options)
    assert knobs["ping_pong"] or "epilogue" not in options
    assert_clean_plan(Plan(steps), TARGETS["sm_90a"])
