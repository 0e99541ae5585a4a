"""Lists of small NumPy matrices, which share one call of generated code."""

import gc
import sys
import weakref

import numpy as np
import pytest

import gemmsmith as gs
from support.cpu import LAYOUTS, POISON, at_the_end_of_memory, laid_out, poisoned
from support.processors import emulating

pytest.importorskip("llvmlite")


def blocks(dtype="float64", count=40, layouts=("rows",)):
    """`a`, `b` and `c`, whose products are exact."""
    rng = np.random.default_rng(0)

    def one(*shape):
        values = rng.integers(-3, 4, (2, *shape))
        values = (values[0] + 1j * values[1] if "complex" in dtype else values[0]).astype(dtype)
        return laid_out(values, rng.choice(layouts))

    sizes = [*rng.integers(1, 40, (count - 1, 3)), (96, 96, 96)]
    return [
        list(each) for each in zip(*((one(m, k), one(k, n), one(m, n)) for m, n, k in sizes), strict=True)
    ]


def shared(*lists, **options):
    return [
        place for places, _ in gs.explain(gs.grouped_matmul, *lists, **options).launches for place in places
    ]


def assert_all_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize(
    ("processor", "dtype"),
    [
        *(("host", x) for x in ("float32", "float64", "complex64", "complex128")),
        ("neoverse-n1", "complex128"),
    ],
)
def test_any_sizes_and_strides(processor, dtype):
    a, b, _ = blocks(dtype, 400, LAYOUTS)
    b[0] = at_the_end_of_memory(b[0])
    with emulating(processor):
        assert shared(a, b) == list(range(400))
        assert_all_equal(gs.grouped_matmul(a, b), list(map(np.matmul, a, b)))


def test_updates_in_place_beside_large_and_empty_products():
    a, b, c = blocks(layouts=("padded",))
    for m, n, k in ((97, 3, 4), (2, 3, 0), (0, 3, 2)):
        a.append(np.ones((m, k))), b.append(np.ones((k, n))), c.append(laid_out(np.ones((m, n)), "padded"))
    assert shared(a, b, c, alpha=2, beta=-0.5, out=c) == list(range(40))
    expected = [2 * x @ y - z / 2 for x, y, z in zip(a, b, c, strict=True)]
    results = gs.grouped_matmul(a, b, c, alpha=2, beta=-0.5, out=c)
    assert all(x is y for x, y in zip(results, c, strict=True))
    assert_all_equal(c, expected)
    assert all((x.base.view(np.uint8) == POISON).sum() >= x.base.nbytes - x.nbytes for x in c)


def test_results_are_ordinary_arrays_and_nothing_is_kept():
    a, b, _ = blocks()
    references = sys.getrefcount(a[0])
    result = gs.grouped_matmul(a, b)[0]
    assert result.flags.owndata and result.flags.c_contiguous and result.flags.writeable
    watcher = weakref.ref(result)
    del result
    gc.collect()
    assert watcher() is None
    after = sys.getrefcount(a[0])
    assert after == references


def test_a_result_that_is_another_products_input_waits_for_it():
    a = [np.full((4, 4), float(i)) for i in range(10)]
    assert not shared(a, a, out=a[::-1])
    gs.grouped_matmul(a, a, out=a[::-1])
    assert [x[0, 0] for x in a[::-1]] == [4 * i * i for i in range(10)]


@pytest.mark.parametrize(
    "odd", [lambda x: x.astype("float32"), lambda x: x.astype(">f8"), lambda x: x[None], np.ndarray.tolist]
)
def test_one_unusual_entry_sends_the_list_the_general_way(odd):
    a, b, _ = blocks(count=9)
    b[5] = odd(b[5])
    assert_all_equal(gs.grouped_matmul(a, b), list(map(np.matmul, a, b)))


def test_a_wrong_list_is_refused_before_anything_is_written():
    a, b, c = blocks(count=9)
    out, frozen = [poisoned(x.shape, x.dtype) for x in c], np.broadcast_to(c[8].copy(), c[8].shape)
    for lists, outs, message in (
        ((a, [*b[:8], b[8][1:]]), out, "product 8"),
        ((a, b), [*out[:8], out[8][1:]], "product 8: out has shape"),
        ((a, b), [*out[:8], frozen], "product 8: out is read-only"),
        (([a[0]] * 9, [b[0]] * 9), [out[0]] * 9, "overlaps"),
        ((a, b[:8]), out, "8 entries"),
        ((a, [*b[:8], np.ma.masked_array(b[8])]), out, "masked"),
    ):
        with pytest.raises(gs.Error, match=message):
            gs.grouped_matmul(*lists, out=outs)
    assert all(np.isnan(x).all() for x in out)


def test_a_plan_has_the_same_bits_and_keeps_to_its_shapes():
    a, b, _ = blocks()
    a = [x / 3 for x in a]
    plan = gs.plan(gs.grouped_matmul, a, b, alpha=0.1)
    assert_all_equal(plan(a, b), gs.grouped_matmul(a, b, alpha=0.1))
    with pytest.raises(gs.ArgumentError, match="product 0"):
        plan(a[::-1], b[::-1])
