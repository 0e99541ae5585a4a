"""Which products of a list share a launch, and that the kernels for them build cleanly."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.tile import tensor_cores
from support import fake_cublas
from support.cubins import assert_clean_build
from support.planning import idle_gpu

SMALL, LARGE = [(40, 24, 16), (8, 64, 32)], [(2048, 1024, 1536), (1024, 3072, 1024)] * 2


def lists(sizes, layouts=("nt",), dtype="float16"):
    """The products take their layouts in turn. No element is ever touched."""

    def matrix(rows, columns, layout):
        return np.empty((rows, columns), dtype, order="C" if layout == "n" else "F")

    taken = [layouts[place % len(layouts)] for place in range(len(sizes))]
    pairs = [(matrix(m, k, x), matrix(k, n, y)) for (m, n, k), (x, y) in zip(sizes, taken, strict=True)]
    return [list(side) for side in zip(*pairs, strict=True)]


def launches(target, *arguments, **options):
    with idle_gpu(target):
        explanation = gs.explain(gs.grouped_matmul, *arguments, **options)
    return [list(places) for places, _ in explanation.launches], [place for place, *_ in explanation.alone]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128", "int8"])
def test_any_shapes_layouts_and_addends_are_one_launch(target, dtype):
    a, b = lists([*SMALL, (7, 5, 3), (3, 2, 0), (300, 1, 129)], ("nt", "tn", "nn", "tt"), dtype)
    c, bias = ([np.ones(1, dtype) if place == own else None for place in range(5)] for own in (1, 2))
    a[0] = np.empty((3, *a[0].shape), dtype)
    assert launches(target, a, b, c, bias=bias, alpha=[1, 2, 0, 3, 4]) == ([[0, 1, 2, 3, 4]], [])


def test_large_aligned_products_of_any_layout_stay_in_the_launch():
    assert launches("sm_90a", *lists(LARGE + SMALL, ("nt", "tn", "nn", "tt"))) == ([[0, 1, 2, 3, 4, 5]], [])


@pytest.mark.parametrize(
    ("target", "arguments", "expected"),
    [
        ("sm_90a", lists([*LARGE[:2], (7, 5, 3)]), ([[0, 1], [2]], [])),
        ("sm_90a", lists([*SMALL, (2047, 1023, 1021)]), ([[0, 1]], [2])),
        ("sm_90a", lists([*SMALL, LARGE[0]], dtype="float32"), ([[0, 1]], [2])),
        ("sm_90a", lists([(8, 8, 1 << 16), *SMALL]), ([[1, 2]], [0])),
        ("sm_90a", lists([(8, 8, 1 << 16)] * 32), ([list(range(32))], [])),
        ("sm_90a", lists([(512, 512, 512), (7, 5, 3)], dtype="int8"), ([[0], [1]], [])),
        ("sm_100a", lists(LARGE, ("nt", "nn")), ([[0, 2], [1, 3]], [])),
    ],
)
def test_much_work_leaves_a_slow_launch_unless_that_is_forced(target, arguments, expected):
    assert launches(target, *arguments) == expected
    assert launches(target, *arguments, impl="tile") == ([list(range(len(arguments[0])))], [])


@pytest.mark.parametrize(("size", "most"), [((8, 8, 8), 64), ((7, 7, 7), 200)])
def test_a_list_is_cut_evenly_only_when_it_outgrows_a_launch(size, most):
    assert launches("sm_90a", *lists([size] * most)) == ([list(range(most))], [])
    halves = [list(range(most)), list(range(most, 2 * most))]
    assert launches("sm_90a", *lists([size] * 2 * most)) == (halves, [])


def test_an_untested_generation_leaves_to_the_vendor_what_it_can_serve():
    a, b = lists(SMALL)
    assert launches("sm_80", a, b) == ([[0, 1]], [])
    with fake_cublas.installed():
        assert launches("sm_80", a, b) == ([], [0, 1])


def test_batch_invariance_shares_a_launch_only_where_all_main_loops_round_alike():
    assert launches("sm_90a", *lists(SMALL), batch_invariant=True) == ([[0, 1]], [])
    assert launches("sm_100a", *lists(SMALL), batch_invariant=True) == ([], [0, 1])


def test_similar_lists_share_one_choice_of_tiles():
    launches("sm_90a", *lists([(1000, 1000, 1000)] * 3))
    with mock.patch.object(tensor_cores, "ranked") as search:
        launches("sm_90a", *lists([(1000, 1000, 1000)] * 3))
    search.assert_not_called()


def test_short_sums_are_offered_the_usual_tiles():
    with idle_gpu("sm_90a"):
        assert "128x128 tiles" in str(gs.explain(gs.grouped_matmul, *lists([(1024, 384, 128)] * 32)))


ODD = [(1001, 1023, 1021)] * 4
MIXED = ("nt", "tn", "nn", "tt")


def kernel_for(target, *arguments, **options):
    with idle_gpu(target) as gpu:
        steps = gs.plan(gs.grouped_matmul, *arguments, impl="tile", **options).steps
    (kernel,) = {kernel for step in steps for kernel in step.operation.kernels()}
    return kernel.lower(gpu.target)


@pytest.mark.parametrize(
    ("target", "arguments", "has_addends"),
    [
        ("sm_90a", lists(SMALL * 32), False),
        ("sm_90a", lists(LARGE), False),
        ("sm_90a", lists(LARGE * 3, MIXED), True),
        ("sm_90a", lists(LARGE, dtype="int8"), False),
        ("sm_90a", lists(ODD), False),
        ("sm_90a", lists(ODD * 8, MIXED), True),
        ("sm_90a", lists(SMALL * 16, MIXED, "complex128"), True),
        ("sm_80", lists(LARGE), False),
        ("sm_80", lists(LARGE), True),
        ("sm_80", lists(ODD, MIXED), True),
        ("sm_100a", lists(LARGE * 3), True),
    ],
)
@pytest.mark.sweep
def test_the_kernels_build_without_spills(target, arguments, has_addends):
    (a, b), options = arguments, {}
    if has_addends:
        c = [np.empty((len(x), y.shape[1]), x.dtype) for x, y in zip(a, b, strict=True)]
        options = {"c_list": [None, *c[1:]], "bias": [each[0] for each in c]}
    assert_clean_build(kernel_for(target, a, b, **options))


def test_the_parameters_hold_a_tensor_map_for_each_width_of_chunk():
    arguments = lists([(16384, 192, 4096)] * 4, dtype=ml_dtypes.float8_e4m3fn)
    kernel = kernel_for("sm_90a", *arguments, out_dtype="float8_e4m3fn")
    assert [each.tensor for each in kernel.signature.tensor_maps].count("out") == 2
