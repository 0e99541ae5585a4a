"""Batches of tiny matrices."""

from __future__ import annotations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from support import products
from support.pinning import LAYOUTS, Pin, check, multiply, with_knobs, with_variant

pytestmark = pytest.mark.targets("sm_90a")
layouts = st.sampled_from(["dense", "dense", "transposed", *LAYOUTS])


@pytest.mark.targets("sm_80", "sm_90a", "sm_100a")
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [(((301,), 2, 3, 4), "float32"), (((259,), 3, 3, 3), "float32"), (((19,), 8, 8, 8), "float64")],
)
def test_whole_blocks_of_packed_matrices_arrive_by_asynchronous_copies(machine, sizes, dtype):
    check(machine, Pin("tiny"), sizes, dtype)
    if machine.simulated:
        assert machine.instructions["cp.async"]


@pytest.mark.parametrize("number", range(1, 10, 2))
def test_each_variant(machine, number):
    check(machine, with_variant("tiny", number), ((203,), 3, 6, 5), "float32", c="dense")


@pytest.mark.parametrize("count", [63, 64, 65, 129])
def test_a_count_around_the_size_of_a_block(machine, count):
    check(
        machine, with_knobs("tiny", matrices=64), ((count,), 3, 3, 3), "float16", ("dense", "dense", "padded")
    )


def test_more_matrices_than_a_short_grid_axis_holds(machine):
    check(machine, with_knobs("tiny", matrices=4096), ((65537,), 1, 1, 2), "float16")


@pytest.mark.parametrize("batches", [((), (5, 7)), ((5, 7), ()), ((5, 1), (1, 7)), ((7,), (5, 7))])
def test_broadcasts(machine, batches):
    check(machine, Pin("tiny"), ((5, 7), 4, 3, 2), "float32", batches=batches)


@pytest.mark.parametrize("sizes", [((), 1001, 3, 3), ((), 3, 1001, 4), ((3,), 70, 4, 4)])
def test_one_matrix_applied_to_many_points(machine, sizes):
    check(machine, Pin("tiny"), sizes, "float32", c="dense")


@pytest.mark.parametrize("shifted", range(4))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_operand_may_be_unaligned(machine, dtype, shifted):
    *others, c = ("shifted" if place == shifted else "dense" for place in range(4))
    check(machine, Pin("tiny"), ((41,), 3, 2, 3), dtype, tuple(others), c=c)


@pytest.mark.targets("sm_80", "sm_90a")
@pytest.mark.parametrize(
    ("sizes", "dtype", "how"),
    [
        (((5,), 16, 16, 16), "complex64", ("dense", "dense", "dense")),
        (((), 301, 4, 4), "complex64", ("dense", "dense", "dense")),
        (((47,), 3, 3, 3), "complex128", ("transposed", "dense", "dense")),
        (((23,), 5, 7, 2), "complex64", ("padded", "transposed", "padded")),
    ],
)
def test_complex_numbers(machine, sizes, dtype, how):
    check(machine, Pin("tiny"), sizes, dtype, how, c="dense")


@pytest.mark.parametrize("staged", [0, 1])
@pytest.mark.parametrize("types", [("complex64",) * 2, ("float32", "complex64"), ("complex64", "float64")])
def test_complex_factors_may_be_conjugated_or_meet_real_ones(machine, types, staged):
    rng = np.random.default_rng(0)
    a, b = (products.small_integers(rng, (9, *x), y) for x, y in zip(((3, 4), (4, 6)), types, strict=True))
    c = products.small_integers(rng, (9, 3, 6), np.result_type(a, b).name)
    expected, pin = (
        2j * a.conj() @ b.conj() + (1 - 1j) * c,
        with_knobs("tiny", stage_factors=staged, stage_results=staged),
    )
    a, b, c = map(machine.put, (a, b, c))
    pin.on()(gs.conj(a), gs.conj(b), c, alpha=2j, beta=1 - 1j, out=c)
    products.assert_exact(machine.get(c), expected)


def test_complex_numbers_may_be_aligned_only_to_their_parts():
    def shifted(values):
        moved = np.zeros(2 * values.size + 1, np.float32)[1:].view(np.complex64).reshape(values.shape)
        moved[...] = values
        return moved

    a, b, out = (
        shifted(products.small_integers(np.random.default_rng(x), (21, 4, 4), "complex64")) for x in range(3)
    )
    with gs.simulate("sm_90a"):
        Pin("tiny").on()(a, b, out=out)
    products.assert_exact(out, a @ b)


def test_a_real_product_may_have_a_complex_result(machine):
    a = products.small_integers(np.random.default_rng(0), (21, 3, 3), "float32")
    products.assert_exact(
        multiply(machine, Pin("tiny"), a, a, out_dtype="complex64"), (a @ a).astype(complex)
    )


@settings(max_examples=15)
@given(
    st.lists(st.integers(2, 9), min_size=1, max_size=2).map(tuple),
    st.tuples(*[st.integers(1, 17)] * 3),
    st.sampled_from(
        ["float64", "float32", "bfloat16", "float8_e4m3fn", "int8", "int64", "complex64", "complex128"]
    ),
    st.tuples(layouts, layouts, layouts),
    st.none() | layouts,
    st.integers(0, 11),
)
def test_any_sizes_types_and_layouts(machine, batch, sides, dtype, how, c, variant):
    check(machine, with_variant("tiny", variant), (batch, *sides), dtype, how, c=c)
