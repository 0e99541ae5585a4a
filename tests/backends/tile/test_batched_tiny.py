"""Batches of tiny matrices."""

from __future__ import annotations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.pinning import LAYOUTS, Pin, check, with_knobs, with_variant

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


@settings(max_examples=15)
@given(
    st.lists(st.integers(2, 9), min_size=1, max_size=2).map(tuple),
    st.tuples(*[st.integers(1, 17)] * 3),
    st.sampled_from(["float64", "float32", "bfloat16", "float8_e4m3fn", "int8", "int64"]),
    st.tuples(layouts, layouts, layouts),
    st.none() | layouts,
    st.integers(0, 11),
)
def test_any_sizes_types_and_layouts(machine, batch, sides, dtype, how, c, variant):
    check(machine, with_variant("tiny", variant), (batch, *sides), dtype, how, c=c)
