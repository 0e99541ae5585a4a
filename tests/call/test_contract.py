"""What `gs.matmul` computes, on every path."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from support.paths import DISTINCT_PATHS, on_paths
from support.products import (
    LAYOUTS,
    assert_accurate,
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
)

SHAPES = [
    ((5,), (5,)),
    ((5,), (5, 3)),
    ((4, 5), (5,)),
    ((4, 1), (1, 3)),
    ((5,), (2, 5, 3)),
    ((2, 4, 5), (5,)),
    ((2, 4, 5), (5, 3)),
    ((4, 5), (2, 5, 3)),
    ((2, 4, 5), (2, 5, 3)),
    ((2, 1, 4, 5), (3, 5, 3)),
    ((2, 1, 3, 1, 2, 3), (2, 3, 2, 3, 2)),
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@on_paths(*DISTINCT_PATHS)
def test_shapes_follow_numpy(path, rng):
    for shapes in SHAPES:
        a, b = (small_integers(rng, shape, "float32") for shape in shapes)
        assert_exact(path.matmul(a, b), reference(a, b), "float32")


@on_paths(*DISTINCT_PATHS)
def test_c_broadcasts_to_the_result(path, rng):
    a, b = small_integers(rng, (2, 4, 5), "float32"), small_integers(rng, (2, 5, 3), "float32")
    for shape in [(), (3,), (4, 1), (4, 3), (2, 1, 1), (2, 4, 3)]:
        c = small_integers(rng, shape, "float32")
        assert_exact(path.matmul(a, b, c, alpha=2, beta=-3), reference(a, b, c, 2, -3))
    for x, y, c in [(a, b[0, :, 0], a[0, :, 0]), (a[0, 0], b, b[:, :1, 0])]:
        assert_exact(path.matmul(x, y, c), reference(x, y, c))


@pytest.mark.sweep
@on_paths()
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_each_operand_takes_each_layout(path, rng, dtype):
    shapes = {"a": (2, 8, 16), "b": (2, 16, 8), "c": (2, 8, 8), "out": (2, 8, 8)}
    # Each combination may be a kernel of its own, so ours get all four operands in one layout at once.
    groups = [list(shapes)] if path.impl == "tile" else [[name] for name in shapes]
    for layout in LAYOUTS:
        for names in groups:
            given = {each: small_integers(rng, shape, dtype) for each, shape in shapes.items()}
            given["out"] = laid_out(poisoned(shapes["out"], dtype), "dense")
            given |= {name: laid_out(given[name], layout) for name in names}
            a, b, c, out = given.values()
            assert_exact(path.matmul(a, b, c, alpha=0.5, beta=2, out=out), reference(a, b, c, 0.5, 2))
            assert_surroundings_intact(out)


@on_paths(*DISTINCT_PATHS)
def test_rows_of_an_input_may_repeat_or_overlap(path, rng):
    line = small_integers(rng, (12,), "float32")
    windows, repeated = np.lib.stride_tricks.sliding_window_view(line, 5), np.broadcast_to(line[:5], (3, 5))
    assert_exact(path.matmul(windows, repeated.T), reference(windows, repeated.T))
    assert_exact(path.matmul(repeated, windows.T), reference(repeated, windows.T))


@pytest.mark.sweep
@on_paths()
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"])
def test_random_values_are_within_the_textbook_bound(path, rng, dtype):
    m, n, k = (13, 24, 40) if path.is_slow else (261, 136, 520)
    a, b, c = (random_values(rng, shape, dtype) for shape in [(m, k), (k, n), (m, n)])
    alpha, beta = (0.3 - 2j, 0.7j) if dtype.startswith("complex") else (0.3, -1.7)
    result = path.matmul(a, b, c, alpha=alpha, beta=beta)
    assert result.dtype == a.dtype
    assert_accurate(result, a, b, c, alpha, beta)


@on_paths(*DISTINCT_PATHS)
@pytest.mark.parametrize(
    ("dtype", "scalar_type"),
    [("float16", "float32"), ("float16", "float16"), ("float32", "int64"), ("complex64", "complex64")],
)
def test_scalars_may_be_arrays_on_the_device(path, rng, dtype, scalar_type):
    a, b, c = (small_integers(rng, shape, dtype) for shape in [(4, 8), (8, 8), (4, 8)])
    for values in [(2, -3), (-1, 1 + 2j if scalar_type == "complex64" else 1)]:
        alpha, beta = (np.array(value, scalar_type) for value in values)
        assert_exact(path.matmul(a, b, c, alpha=alpha, beta=beta), reference(a, b, c, alpha, beta), dtype)


@on_paths(*DISTINCT_PATHS)
def test_a_scalar_may_be_an_element_of_out(path, rng):
    a, out = small_integers(rng, (20, 20), "float32"), np.full((20, 20), 2, np.float32)
    assert_exact(path.matmul(a, a, alpha=out[0, 0, ...], out=out), reference(a, a, alpha=2))


@on_paths(*DISTINCT_PATHS)
def test_a_real_scalar_keeps_an_infinite_part_apart(path):
    c = np.array([[complex(np.inf, 1)]], np.complex64)
    nothing = np.zeros((1, 0), np.complex64)
    assert path.matmul(nothing, nothing.T, c)[0, 0] == complex(np.inf, 1)


@on_paths(*DISTINCT_PATHS)
@given(
    shapes=mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, min_side=1, max_side=5),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 4),
    dtype=st.sampled_from(["float16", "complex64"]),
    alpha=st.sampled_from([1, 0, -0.5]),
    beta=st.sampled_from([1, 0, 2]),
    in_place=st.booleans(),
)
def test_any_shapes_layouts_and_scalars(path, shapes, layouts, dtype, alpha, beta, in_place):
    rng = np.random.default_rng(0)
    sizes = (*shapes.input_shapes, shapes.result_shape, shapes.result_shape)
    a, b, c, out = (
        laid_out(small_integers(rng, size, dtype), how) for size, how in zip(sizes, layouts, strict=True)
    )
    expected, out = reference(a, b, c, alpha, beta), c if in_place else out
    assert_exact(path.matmul(a, b, c, alpha=alpha, beta=beta, out=out), expected)
    assert_surroundings_intact(out)
