"""Batches of small matrices on tensor cores."""

from __future__ import annotations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.pinning import LAYOUTS, Pin, check, with_variant

pytestmark = pytest.mark.targets("sm_90a")
layouts = st.sampled_from(["dense", "padded", "transposed", *LAYOUTS])
sides = st.integers(1, 70) | st.sampled_from([8, 16, 40, 64])


@pytest.mark.targets("sm_80", "sm_90a", "sm_100a")
@pytest.mark.parametrize("a", ["dense", "transposed"])
@pytest.mark.parametrize("b", ["dense", "transposed"])
def test_aligned_matrices_reach_tensor_cores_without_conflicts(machine, a, b):
    check(machine, Pin("small"), ((7,), 16, 32, 32), "float16", (a, b, "dense"))
    if machine.simulated:
        assert machine.instructions["mma.sync"]
        assert not machine.instructions["ld.global"]
        assert not machine.instructions["shared.bank_conflicts"]


@pytest.mark.parametrize("number", range(1, 10, 2))
def test_each_variant(machine, number):
    check(machine, with_variant("small", number), ((9,), 16, 24, 40), "bfloat16", c="dense")


@pytest.mark.targets("sm_80", "sm_90a")
@pytest.mark.parametrize("sizes", [((3,), 13, 27, 33), ((2,), 64, 64, 65), ((2,), 100, 72, 16)])
def test_edges_within_aligned_rows(machine, sizes):
    check(machine, Pin("small"), sizes, "float16", ("padded", "padded", "padded"), c="padded")


@pytest.mark.parametrize("batches", [((), (2, 3)), ((2, 1), (1, 3)), ((2, 3), (3,))])
def test_broadcasts(machine, batches):
    check(machine, Pin("small"), ((2, 3), 16, 16, 16), "float16", batches=batches)


@settings(max_examples=8)
@given(
    st.lists(st.integers(2, 3), max_size=2).map(tuple),
    st.tuples(sides, sides, sides),
    st.sampled_from(["float16", "bfloat16", "float64"]),
    st.tuples(layouts, layouts, layouts),
    st.none() | layouts,
    st.integers(0, 11),
)
def test_any_sizes_types_and_layouts(machine, batch, sizes, dtype, how, c, variant):
    check(machine, with_variant("small", variant), (batch, *sizes), dtype, how, c=c)
