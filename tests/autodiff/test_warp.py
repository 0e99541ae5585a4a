"""Products on Warp's tape, on the CPU."""

import numpy as np
import pytest

import gemmsmith as gs

wp = pytest.importorskip("warp")

A, B, C = np.random.default_rng(0).integers(-3, 4, (3, 4, 4)).astype(np.float32)
ONES = np.ones((4, 4))


@pytest.fixture(autouse=True, scope="module")
def on_the_cpu(tmp_path_factory):
    wp.config.kernel_cache_dir = str(tmp_path_factory.mktemp("warp"))
    with wp.ScopedDevice("cpu"):
        yield


def tracked(*values):
    return [wp.array(x, dtype=wp.float32, requires_grad=True) for x in values]


@wp.kernel
def square(x: wp.array2d(dtype=float), y: wp.array2d(dtype=float)):
    i, j = wp.tid()
    y[i, j] = x[i, j] * x[i, j]


def test_a_product_between_two_kernels_with_transposed_views():
    a, b, c, before, after = tracked(A, B, C, 0 * A, 0 * A)
    with wp.Tape() as tape:
        wp.launch(square, (4, 4), [a, before])
        d = gs.matmul(before.transpose(), b.transpose(), c, alpha=2, beta=3)
        wp.launch(square, (4, 4), [d, after])
        loss = gs.sum(after)
    tape.backward(loss)
    D = 2 * (A * A).T @ B.T + 3 * C
    assert loss.numpy().tolist() == [(D * D).sum()]
    for array, expected in ((a, (4 * D @ B).T * 2 * A), (b, 4 * (A * A @ D).T), (c, 6 * D)):
        np.testing.assert_array_equal(array.grad.numpy(), expected)
    tape.zero()
    assert not any(x.grad.numpy().any() for x in (a, b, c, d))


def test_out_is_written_in_place_and_recorded():
    a, b, c, d = tracked(np.stack([A, C]), B, C, np.zeros((2, 4, 4)))
    with wp.Tape() as tape:
        assert gs.matmul(a, b, c, out=d) is d
        gs.matmul(a, b, d, beta=2, out=d)
    tape.backward(grads={d: wp.ones_like(d)})
    np.testing.assert_array_equal(d.numpy()[0], 3 * A @ B + 2 * C)
    for array, expected in ((a, [3 * ONES @ B.T] * 2), (b, 3 * (A + C).T @ ONES), (c, 4 * ONES)):
        np.testing.assert_array_equal(array.grad.numpy(), expected)


def test_empty_arrays_are_recorded():
    a, b, c = tracked(A[:, :0], B[:0], C)
    with wp.Tape() as tape:
        loss = gs.sum(gs.matmul(a, b, c))
        gs.matmul(b, c)
    tape.backward(loss)
    np.testing.assert_array_equal(c.grad.numpy(), ONES)


def test_without_a_tape_nothing_is_recorded():
    a, b = tracked(A, B)
    assert not gs.matmul(a, b).requires_grad
    grad_a, _, _ = gs.matmul_backward(a, b, None, wp.ones_like(a))
    np.testing.assert_array_equal(grad_a.numpy(), ONES @ B.T)


def test_what_would_lose_a_gradient_is_refused():
    (a,), plain = tracked(A), wp.array(B)
    with wp.Tape() as tape:
        loss = gs.sum(gs.matmul(a, plain))
        with pytest.raises(gs.ArgumentError, match="out has none"):
            gs.matmul(a, a, out=plain)
        with pytest.raises(gs.ArgumentTypeError, match="between libraries"):
            gs.matmul(a, B)
        with pytest.raises(gs.ArgumentTypeError, match="Warp has no array of float8"):
            gs.matmul(a, a, out_dtype="float8_e5m2")
        gs.matmul(wp.array(A), wp.array(A), out=plain)
    with pytest.raises(gs.ArgumentError, match="overwritten"):
        tape.backward(loss)


def test_a_graph_on_the_cpu_cannot_hold_a_product():
    a = wp.array(A)
    with wp.ScopedCapture("cpu"), pytest.raises(gs.ArgumentError, match="capturing on the CPU"):
        gs.matmul(a, a)
