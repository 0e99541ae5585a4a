"""float32 that the product's own kernel splits: its layouts, its bits, and when it is chosen."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.core.targets import TARGETS
from gemmsmith.planner.algorithm import offer, pinned
from gemmsmith.runtime import nvrtc
from support.paths import on_paths
from support.pinning import with_knobs
from support.planning import IdleGpu, algorithm_for, problem_of
from support.precision import ONE_TILE_PATH
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
)

TWO_CONSUMERS = {"block_m": 128, "block_n": 32, "teams": 2, "occupancy": 1}


def _exact_operands(m, n, k, batch=()):
    """Some elements of each need all three slices, in different places along K."""
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (*batch, m, k), "float32"), small_integers(rng, (k, n), "float32")
    a[..., -1] *= 132109
    b[0] *= 132109
    return a, b


@pytest.mark.sweep
@on_paths("sm_80", "sm_90a", "card-tile", "card-sm_80-tile")
@pytest.mark.parametrize(
    ("knobs", "by_columns"),
    [({"fused": "a", "swap": True}, (False, False)), ({"fused": "both", "swap": False}, (True, True))],
)
def test_partial_tiles_of_either_layout_in_a_broadcast_batch(path, knobs, by_columns):
    a, b = _exact_operands(*((28, 20, 68) if path.is_slow else (412, 300, 1028)), batch=(2,))
    a, b = (x.mT.copy().mT if turned else x for x, turned in zip((a, b), by_columns, strict=True))
    out = laid_out(poisoned(reference(a, b).shape, "float32"), "padded")
    assert_exact(path.matmul(a, b, out=out, call=with_knobs("split", **knobs).on()), reference(a, b))
    assert_surroundings_intact(out)


@on_paths(*ONE_TILE_PATH)
def test_split_k_and_an_epilogue(path):
    a, b = _exact_operands(100, 24, 260)
    call = with_knobs("split", fused="both", parts=2, **TWO_CONSUMERS).on()
    result = path.matmul(a, b, bias=b[1], epilogue="relu", call=call)
    assert_exact(result, np.maximum(reference(a, b, b[1]), 0))


@on_paths(*ONE_TILE_PATH)
def test_many_splits_of_a_small_result(path):
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (4224, 12), "float32").T, small_integers(rng, (4224, 4), "float32")
    assert_exact(path.matmul(a, b, call=with_knobs("split", fused="both", parts=33).on()), reference(a, b))


@on_paths(*ONE_TILE_PATH)
def test_where_the_slices_are_made_changes_no_bit(path):
    rng = np.random.default_rng(0)
    a, b = random_values(rng, (128, 96), "float32"), random_values(rng, (96, 32), "float32")
    # Only the second consumer has to split its second K tile again.
    a[70, 40] = 1e30
    first, *others = (
        path.matmul(a, b, call=with_knobs("split", fused=fused, swap=False, **TWO_CONSUMERS).on())
        for fused in ("none", "a", "both")
    )
    assert (np.abs(first - reference(a, b)) <= gs.error_bound(a, b)).all()
    for other in others:
        assert_exact(other, first)


def _offered(sizes, order, target="sm_90a", knobs=None, dtype="float32"):
    problem, gpu = problem_of(sizes, dtype, order), IdleGpu(TARGETS[target])
    algorithm = algorithm_for(problem, "split")
    return offer(algorithm, problem, gpu) if knobs is None else pinned(algorithm, problem, gpu, knobs)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    ("sizes", "order", "large"),
    [
        (((), 40, 6000, 7000), "nt", "b"),
        (((), 24, 48, 900000), "tn", "ab"),
        (((700,), 96, 96, 160), "nn", "ab"),
    ],
)
def test_an_operand_that_few_tiles_read_is_not_copied(target, sizes, order, large):
    copies = [copy for step in _offered(sizes, order, target).plan.steps for copy in step.copies]
    assert not [name for name in large if f"splits {name} into slices" in copies]


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        (((), 256, 256, 257), {}, "aligned rows"),
        (((), 256, 256, 256), {"target": "sm_100a"}, "mma or wgmma"),
        (((), 256, 256, 256), {"dtype": "complex64"}, "must be float32"),
    ],
)
def test_what_the_kernel_cannot_split_is_refused(sizes, options, reason):
    assert reason in _offered(sizes, "nn", knobs={"fused": "both"}, **options).reason


def test_the_kernel_that_needs_most_registers_keeps_its_sums_in_them():
    knobs = {"fused": "both", "block_m": 128, "block_n": 128, "parts": 1}
    (kernel,) = _offered(((), 2048, 2048, 2048), "tn", knobs=knobs).plan.kernels()
    build = nvrtc.build(print_kernel(kernel.lower(TARGETS["sm_90a"])), "sm_90a")
    # A few values of the loop over tiles may be spilled.
    assert not build.serialised and build.spill_bytes <= 32
