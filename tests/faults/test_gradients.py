"""Faults of backward passes that other libraries have shipped."""

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import DISTINCT_PATHS, on_paths
from support.products import assert_exact, poisoned


def tracked(path, values, dtype):
    return gs.array(np.array(values), dtype, str(path.machine.device), requires_grad=True)


@on_paths(*DISTINCT_PATHS)
def test_backward_is_not_cut_to_tf32(path):
    size = 8 if path.is_slow else 512
    a, b = (tracked(path, np.eye(size), "float32") for _ in range(2))
    seed = np.full((size, size), 1 + 2**-12, np.float32)
    with gs.Tape() as tape:
        d = gs.matmul(a, b, impl=path.impl)
    tape.backward(grads={d: gs.array(seed, device=d.device)})
    assert_exact(a.grad.numpy(), seed)
    assert_exact(b.grad.numpy(), seed)


@on_paths(*DISTINCT_PATHS)
def test_the_gradients_of_an_array_that_is_used_twice_add_up(path):
    a = tracked(path, [[1, 2], [3, 4]], "float32")
    with gs.Tape() as tape:
        d = gs.matmul(a, a, impl=path.impl)
    tape.backward(grads={d: 1})
    assert_exact(a.grad.numpy(), [[7, 11], [9, 13]])


@on_paths("cpu", "sm_90a", "card-tile", "card-sm_80-tile")
@pytest.mark.parametrize("sizes", [[16, 0, 16, 0], [8, 0, 8, 0]], ids=str)
def test_empty_groups_and_unused_rows_get_a_zero_gradient(path, sizes):
    x, w = tracked(path, np.ones((32, 16)), "bfloat16"), tracked(path, np.ones((4, 16, 16)), "bfloat16")
    with gs.Tape() as tape:
        y = gs.ragged_matmul(x, w, gs.array(np.cumsum(sizes), device=x.device), impl=path.impl)
    # The allocator gets back memory that is full of NaN.
    dirt = [gs.array(poisoned(each.shape, each.dtype), device=x.device) for each in (x, w) * 4]
    del dirt
    tape.backward(grads={y: 1})
    assert_exact(x.grad.numpy(), np.full(x.shape, 16) * (np.arange(32) < sum(sizes))[:, None])
    assert_exact(w.grad.numpy(), np.ones(w.shape) * np.reshape(sizes, (4, 1, 1)))
