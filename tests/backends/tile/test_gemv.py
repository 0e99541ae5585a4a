"""A matrix times a few vectors."""

from __future__ import annotations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import products
from support.pinning import LAYOUTS, Pin, check, multiply, with_knobs, with_variant

pytestmark = pytest.mark.targets("sm_90a")
layouts = st.sampled_from(["dense", "dense", "transposed", *LAYOUTS])
both_orders = pytest.mark.parametrize("matrix", ["dense", "transposed"])


@pytest.mark.targets("sm_80", "sm_90a", "sm_100a")
@pytest.mark.parametrize(("matrix", "parts"), [("dense", 3), ("transposed", 1)])
def test_k_whole_and_cut(machine, matrix, parts):
    pin = with_knobs("vector", groups=8, lanes=16, chunks=2, parts=parts)
    check(machine, pin, ((), 1, 72, 1032), "bfloat16", ("dense", matrix, "padded"), c="dense")


@both_orders
@pytest.mark.parametrize("number", [1, 5, 9])
def test_variants(machine, matrix, number):
    check(machine, with_variant("vector", number), ((), 2, 24, 516), "float32", ("dense", matrix, "dense"))


@both_orders
@pytest.mark.parametrize("width", [3, 5])
def test_several_vectors_of_an_odd_length(machine, matrix, width):
    check(machine, Pin("vector"), ((), 21, width, 77), "float16", (matrix, "padded", "padded"))


def test_a_long_dot_product_has_more_parts_than_gatherers_take_at_once(machine):
    pin = with_knobs("vector", lanes=64, chunks=1, parts=600)
    check(machine, pin, ((), 1, 1, 64 * 520 + 1), "float64")


def test_many_short_dot_products_share_blocks(machine):
    check(machine, Pin("vector"), ((333,), 1, 1, 40), "float32")


@pytest.mark.parametrize("batches", [((), (2, 3)), ((2, 1), (1, 3))])
def test_broadcasts(machine, batches):
    check(machine, with_knobs("vector", parts=2), ((2, 3), 10, 1, 2100), "float32", batches=batches)


def test_partial_sums_stay_in_the_accumulator(machine):
    a = np.repeat(np.array([[256, -256]], np.float16), 4096, axis=1)
    result = multiply(machine, with_knobs("vector", parts=4), a, np.ones((8192, 4), np.float16))
    products.assert_exact(result, np.zeros((1, 4)))


@settings(max_examples=10)
@given(
    st.lists(st.integers(2, 3), max_size=1).map(tuple),
    st.tuples(st.integers(1, 8), st.integers(1, 50) | st.sampled_from([16, 48])).flatmap(st.permutations),
    st.integers(1, 300) | st.sampled_from([64, 272]),
    st.sampled_from(["float64", "float32", "bfloat16", "float8_e4m3fn", "int8"]),
    st.tuples(layouts, layouts, layouts),
    st.none() | layouts,
    st.integers(0, 11),
)
def test_any_sizes_types_and_layouts(machine, batch, sides, k, dtype, how, c, variant):
    check(machine, with_variant("vector", variant), (batch, *sides, k), dtype, how, c=c)
