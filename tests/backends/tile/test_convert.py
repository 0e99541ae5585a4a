"""An 8-bit operand times a 16-bit one, which the tensor cores take after it is converted in registers."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.targets import TARGETS
from gemmsmith.kernels.gemm.spec import Convert
from gemmsmith.planner.steps import Plan
from support import products
from support.cubins import assert_clean_plan
from support.pinning import Pin, multiply
from support.planning import idle_gpu
from support.scales import powers_of_two, scaled_reference
from support.tensor_cores import assert_own_instruction, guarded, with_knobs

E4, E5 = "float8_e4m3fn", "float8_e5m2"
PAIRS = [("int8", "bfloat16"), ("float16", "uint8"), (E4, "float16"), ("bfloat16", E5)]
on_both = pytest.mark.targets("sm_80", "sm_90a")


def converts(steps):
    """Whether the GEMM is the first step, and widens its A itself."""
    return steps[0].name == "gemm" and isinstance(steps[0].operation.kernel.specs[0].transform, Convert)


def converting(machine, kinds, **knobs):
    """The narrow operand becomes the kernel's A. Blackwell has it copied instead."""

    def inspect(plan):
        assert converts(plan.steps) == (machine.target != "sm_100a")

    swap = products.dtype_of(kinds[1]).itemsize == 1
    return with_knobs(**{"block_k": 64, "swap": swap, **knobs})._replace(inspect=inspect)


def operands(kinds, sizes, layouts="nt"):
    """8-bit integers span their whole range, and every sum is still exact in float32."""
    rng, (m, n, k) = np.random.default_rng(0), sizes
    makers = (products.random_values if products.is_integer(x) else products.small_integers for x in kinds)
    each = zip(makers, ((m, k), (k, n)), kinds, layouts, strict=True)
    return [guarded(make(rng, shape, kind), layout) for make, shape, kind, layout in each]


def check(machine, kinds, knobs, sizes=(70, 40, 136), layouts="nt", result="float32"):
    a, b = operands(kinds, sizes, layouts)
    out = guarded(products.poisoned(sizes[:2], result), "n")
    multiply(machine, converting(machine, kinds, **knobs), a, b, out=out)
    products.assert_exact(out, products.reference(a, b))
    products.assert_surroundings_intact(out)
    assert_own_instruction(machine)


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_each_type_on_either_side(machine, kinds):
    check(machine, kinds, {})


@on_both
@pytest.mark.parametrize("wide", ["float16", "bfloat16"])
@pytest.mark.parametrize("narrow", ["int8", "uint8", E4, E5])
def test_every_byte_keeps_its_value(machine, narrow, wide):
    a = np.zeros((256, 16), np.uint8)
    a[:, 5] = range(256)
    a, b = a.view(products.dtype_of(narrow)), np.ones((16, 8), products.dtype_of(wide))
    pin = converting(machine, (narrow, wide))
    result = multiply(machine, pin, guarded(a, "n"), guarded(b, "t"), out_dtype="float32")
    products.assert_exact(result, products.widened(a[:, [5] * 8]))


@on_both
@pytest.mark.parametrize(("kinds", "layouts"), [(PAIRS[0], "nn"), (PAIRS[1], "tt")], ids=str)
def test_the_wide_operand_may_lie_across_k(machine, kinds, layouts):
    check(machine, kinds, {"block_m": 128, "teams": 2}, layouts=layouts)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(
    "knobs", [{"teams": 2, "ping_pong": True}, {"cluster_m": 2}, {"defer": True}, {"block_k": 128}], ids=str
)
def test_hoppers_other_schedules(machine, knobs):
    check(machine, PAIRS[0], knobs, (136, 72, 136), result="bfloat16")


@on_both
@pytest.mark.parametrize(("kinds", "splits"), [(PAIRS[0], 1), (PAIRS[1], 3)], ids=str)
def test_an_epilogue_with_and_without_split_k(machine, kinds, splits):
    rng, (a, b) = np.random.default_rng(1), operands(kinds, (30, 40, 330))
    c, bias = (products.small_integers(rng, shape, "float32") for shape in ((30, 40), (40,)))
    scale, out = powers_of_two(rng, (1, 40)), products.poisoned((30, 40), "float32")
    options = {"alpha": 2, "beta": -3, "scale_b": scale, "bias": bias, "epilogue": "relu", "out": out}
    multiply(machine, converting(machine, kinds, parts=splits), a, b, c, **options)
    products.assert_exact(out, np.maximum(2 * products.reference(a, b) * scale - 3 * c + bias, 0))


@on_both
def test_block_scales(machine):
    kinds = ("bfloat16", "int8")
    (a, b), scale = operands(kinds, (9, 70, 300)), powers_of_two(np.random.default_rng(1), (3, 70))
    result = multiply(machine, converting(machine, kinds), a, b, scale_b=scale, out_dtype="float32")
    products.assert_exact(result, scaled_reference(a, b, None, scale))


@on_both
def test_the_untuned_knobs_on_a_narrow_operand_that_needs_a_copy(machine):
    a, b = operands(PAIRS[1], (20, 70, 100), "nn")
    products.assert_exact(multiply(machine, Pin("gemm"), a, b, out_dtype="float32"), products.reference(a, b))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    ("kinds", "m", "options"),
    [
        (("int8", "bfloat16"), 4096, {}),
        (("float16", E4), 4096, {"epilogue": "gelu_tanh"}),
        (("bfloat16", "uint8"), 16, {}),
    ],
    ids=str,
)
def test_large_products_choose_it_and_do_not_spill(target, kinds, m, options):
    a, b = (np.empty((rows, 4096), products.dtype_of(x)) for rows, x in zip((m, 4096), kinds, strict=True))
    with idle_gpu(target):
        steps = gs.plan(a, b.T, impl="tile", **options).steps
    assert converts(steps)
    assert_clean_plan(Plan(steps), TARGETS[target])
