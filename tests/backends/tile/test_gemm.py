"""What the tensor-core product does on every generation."""

from __future__ import annotations

import numpy as np
import pytest

import gemmsmith as gs
from support import products
from support.paths import Path
from support.pinning import Pin, multiply
from support.tensor_cores import assert_own_instruction, check, guarded, with_knobs

# For what lies outside the main loops.
on_hopper = pytest.mark.targets("sm_90a")
# The same edges on fewer tiles, for what the number of tiles does not change.
FEW = ((), 70, 40, 72)


def operands(make=products.small_integers, dtype="bfloat16", sizes=FEW):
    """`a`, `b` and `c`, laid out as most tests here have them, so that they share kernels."""
    rng, (_, m, n, k) = np.random.default_rng(1), sizes
    return [
        guarded(make(rng, shape, dtype), how)
        for shape, how in zip(((m, k), (k, n), (m, n)), "ntn", strict=True)
    ]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("order", "dtype"), [("nt", "bfloat16"), ("nn", "float16"), ("tn", "bfloat16"), ("tt", "float16")]
)
def test_each_order_is_read_in_place(machine, order, dtype):
    def inspect(plan):
        assert plan.scratch_bytes == 0

    check(machine, with_knobs()._replace(inspect=inspect), ((), 150, 104, 83), order + "n", dtype=dtype)


@pytest.mark.parametrize(
    "sizes", [(1, 8, 1), (64, 32, 32), (65, 40, 33), (3, 200, 200), (330, 8, 7)], ids=str
)
def test_sizes_around_a_tile(machine, sizes):
    check(machine, with_knobs(), ((), *sizes))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("layout", "columns", "result", "by_tma"),
    [
        ("n", 104, "bfloat16", True),
        ("n", 100, "float32", True),
        ("n", 101, "bfloat16", False),
        ("n", 101, "float32", False),
        ("shifted", 104, "float16", False),
        ("t", 104, "bfloat16", False),
    ],
)
def test_each_route_of_the_results(machine, layout, columns, result, by_tma):
    check(machine, with_knobs(), ((), 70, columns, 40), ("n", "t", layout), result=result)
    if machine.simulated:
        assert bool(machine.instructions["st.global"]) == (not by_tma or machine.target == "sm_80")


def test_chunks_reuse_their_buffers_and_the_last_is_narrower(machine):
    check(machine, with_knobs(block_n=112), ((), 300, 120, 16), result="float32")


@pytest.mark.parametrize("layouts", ["ntt", "ntn"])
def test_the_transposed_product(machine, layouts):
    check(machine, with_knobs(swap=True), FEW, layouts)


@pytest.mark.sweep
@pytest.mark.parametrize(("parts", "k"), [(2, 128), (3, 200), (4, 150), (9, 40)])
def test_split_k(machine, parts, k):
    """150 is five steps, which fill only three parts of two."""
    check(machine, with_knobs(parts=parts), ((2,), 70, 21, k), "ntnn", alpha=2, beta=-3)


@on_hopper
@pytest.mark.parametrize("band", [1, 2, 3, 100])
def test_bands_visit_each_tile_once(machine, band):
    """The update is in place, so a second visit would add the product twice."""
    a, b, c = operands(sizes=((), 300, 72, 16))
    expected = products.reference(a, b, c)
    products.assert_exact(multiply(machine, with_knobs(band=band), a, b, c, out=c), expected)
    products.assert_surroundings_intact(c)


@pytest.mark.targets("sm_90a", "sm_100a")
@pytest.mark.parametrize("batches", [((2, 3), (2, 1)), ((2, 1), (1, 3)), ((3,), (2, 3))], ids=str)
def test_two_batch_axes_broadcast(machine, batches):
    check(machine, with_knobs(), ((2, 3), 70, 40, 40), batches=batches)


@pytest.mark.parametrize("batches", [((3,), (3,)), ((), (3,))], ids=str)
def test_a_batch_does_not_leak_across_ragged_edges(machine, batches):
    check(machine, with_knobs(), ((3,), 70, 40, 40), batches=batches)


@on_hopper
@pytest.mark.parametrize("layouts", [("shifted", "t"), ("n", "transposed"), ("stepped", "reversed")], ids=str)
def test_unaligned_operands_are_repacked(machine, layouts):
    def inspect(plan):
        copied = [name for name, layout in zip("ab", layouts, strict=True) if layout not in ("n", "t")]
        assert [step.buffers for step in plan.steps[:-1]] == [[name, f"{name}_aligned"] for name in copied]

    check(machine, with_knobs()._replace(inspect=inspect), ((), 70, 40, 73), (*layouts, "n"))


def test_host_scalars_and_c(machine):
    check(machine, with_knobs(), FEW, "ntnn", alpha=2, beta=-3)


@on_hopper
@pytest.mark.parametrize("c", ["t", "shifted"])
def test_c_has_a_layout_of_its_own(machine, c):
    check(machine, with_knobs(), FEW, ("n", "t", "n", c), alpha=2, beta=-3)


def test_c_broadcasts(machine):
    a, b, c = operands()
    products.assert_exact(multiply(machine, with_knobs(), a, b, c[0]), products.reference(a, b, c[0]))


@pytest.mark.parametrize(("alpha", "beta"), [(2, -3), (0, 2), (2, 0)])
def test_device_scalars_and_a_zero_drops_its_term(machine, alpha, beta):
    a, b, c = operands()
    expected = products.reference(a, b, c, alpha, beta)
    for term in [a] * (alpha == 0) + [c] * (beta == 0):
        term[3, 5] = np.nan
    scalars = {"alpha": np.full((), alpha, np.float32), "beta": np.full((), beta, np.float32)}
    products.assert_exact(multiply(machine, with_knobs(), a, b, c, **scalars), expected)


def test_nan_and_inf_reach_only_their_row_and_column(machine):
    a, b, _ = operands()
    a[69, 71], b[0, 39] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,kj->ij", products.widened(a), products.widened(b))
    products.assert_exact(multiply(machine, with_knobs(), a, b), expected)


@pytest.mark.parametrize("parts", [1, 3])
def test_random_values_are_within_the_bound(machine, parts):
    a, b, c = operands(products.random_values, sizes=((), 70, 40, 600))
    result = multiply(machine, with_knobs(parts=parts), a, b, c, alpha=0.3, beta=1.7)
    products.assert_accurate(result, a, b, c, 0.3, 1.7)


@on_hopper
def test_eight_bit_results(machine):
    check(machine, with_knobs(), ((), 70, 48, 16), result="float8_e4m3fn")


def test_the_public_call_chooses_it(machine):
    m, n, k = 131, 200, 264
    rng, path = np.random.default_rng(2), Path(machine.target, machine, "tile")
    a, b = (products.small_integers(rng, shape, "float16") for shape in ((m, k), (n, k)))
    verdicts = gs.explain(path.put(a), path.put(b.T), impl="tile").candidates
    products.assert_exact(path.matmul(a, b.T), products.reference(a, b.T), "float16")
    # On a real card so small a product may be quicker without tensor cores.
    if machine.simulated:
        assert [verdict.name for verdict in verdicts if verdict.status == "chosen"] == ["gemm"]
        assert_own_instruction(machine)


@pytest.mark.targets("sm_90a", "sm_100a")
def test_a_rows_bits_do_not_depend_on_the_other_rows(machine):
    a, b, _ = operands(products.random_values, sizes=((), 130, 40, 1100))
    many, few = (
        multiply(machine, Pin("gemm"), rows, b, out_dtype="float32", batch_invariant=True)
        for rows in (a, a[:9])
    )
    np.testing.assert_array_equal(many[:9], few)
