"""Batches with more axes than the tensor-core kernels take in one launch."""

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import on_paths
from support.products import assert_exact, poisoned, reference, small_integers


@on_paths("sm_90a", "card-default")
def test_batch_invariance_takes_any_number_of_batch_axes(path):
    rng = np.random.default_rng(0)
    # Broadcasts keep the axes from merging, and the bias's odd length leaves its later turns unaligned.
    a, b = (
        small_integers(rng, (2, 1, 3, 1, 2, 8), "bfloat16"),
        small_integers(rng, (2, 2, 1, 2, 8, 3), "bfloat16"),
    )
    c, bias = (
        small_integers(rng, (2, 1, 1, 2, 2, 3), "float32"),
        small_integers(rng, (2, 3, 2, 1, 3), "float32"),
    )
    out = poisoned((2, 2, 3, 2, 2, 3), "float32")
    assert len(gs.explain(a, b, c, bias=bias, batch_invariant=True).problem.batch) == 4
    path.matmul(a, b, c, bias=bias, scale_a=2.0, out=out, batch_invariant=True)
    assert_exact(out, reference(a, b, c, 2, 1) + bias)


@pytest.mark.parametrize(("dtype", "name"), [("float16", "gemm"), ("float32", "split")])
def test_large_matrices_stay_on_tensor_cores(dtype, name):
    a, b = np.empty((2, 1, 3, 1024, 1024), dtype), np.empty((1, 4, 3, 1024, 1024), dtype)
    with gs.simulate("sm_90a", multiprocessors=132):
        explained = str(gs.explain(a, b))
    assert f"tile {name}: chosen" in explained
    assert "for each of 2 parts of the batch" in explained
