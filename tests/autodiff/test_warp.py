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


MATRICES, VECTORS = (
    np.random.default_rng(1).integers(-3, 4, (3, 3, 3)[:rank]).astype("f4") for rank in (3, 2)
)
# The types of the factors and of the result, and what Warp's kernels compute for them.
ELEMENTS = {
    "matrix by vector": (wp.mat33, wp.vec3, wp.vec3, "...ij,...j->...i"),
    "vector by matrix": (wp.vec3, wp.mat33, wp.vec3, "...i,...ij->...j"),
    "matrices": (wp.mat33, wp.mat33, wp.mat33, "...ij,...jk->...ik"),
    "vectors": (wp.vec3, wp.vec3, wp.float32, "...i,...i->..."),
}


def values_of(kind, count=3):
    return {wp.mat33: MATRICES, wp.vec3: VECTORS, wp.float32: VECTORS[0]}[kind][:count]


@pytest.mark.parametrize("counts", [(3, 3), (2, 2), (1, 3), (3, 1)])
@pytest.mark.parametrize("name", ELEMENTS)
def test_vectors_and_matrices_are_multiplied_element_by_element(name, counts):
    *kinds, formula = ELEMENTS[name]
    values = X, Y, Z = (
        values_of(kinds[0], counts[0]),
        values_of(kinds[1], counts[1]) + 1,
        values_of(kinds[2], max(counts)),
    )
    a, b, c = (wp.array(x, dtype=kind) for x, kind in zip(values, kinds, strict=True))
    out = wp.full_like(c, np.nan)
    for result in (
        gs.matmul(a, b, c),
        gs.matmul(gs.conj(a), b, bias=Z),
        gs.matmul(a, b, c, out=out),
        gs.plan(a, b, c)(a, b, c),
        gs.grouped_matmul([wp.array(A), a], [wp.array(A), b], [None, c])[1],
    ):
        assert (result.dtype, result.shape) == (c.dtype, c.shape)
        np.testing.assert_array_equal(result.numpy(), np.einsum(formula, X, Y) + Z)
    assert gs.error_bound(a, b).shape == c.shape
    assert gs.diagnose(a, b, gs.matmul(a, b)).bits == gs.diagnose(A, B, A @ B).bits


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("name", ELEMENTS)
def test_gradients_of_vectors_and_matrices_have_their_types(name, has_out):
    *kinds, formula = ELEMENTS[name]
    X, Y, S = values = [values_of(kind) + shift for shift, kind in enumerate(kinds)]
    a, b, c = arrays = [
        wp.array(x, dtype=kind, requires_grad=True) for x, kind in zip(values, kinds, strict=True)
    ]
    seed, (x, y, z) = wp.array(S, dtype=kinds[2]), formula.replace("->", ",").split(",")
    expected = np.einsum(f"{z},{y}->{x}", S, Y), np.einsum(f"{z},{x}->{y}", S, X), S
    with wp.Tape() as tape:
        d = gs.matmul(a, b, c, out=wp.zeros_like(c) if has_out else None)
    assert d.dtype == c.dtype
    tape.backward(grads={d: seed})
    for array, direct, wanted in zip(arrays, gs.matmul_backward(a, b, c, seed), expected, strict=True):
        assert direct.dtype == array.dtype
        np.testing.assert_array_equal(array.grad.numpy(), wanted, strict=True)
        np.testing.assert_array_equal(direct.numpy(), wanted, strict=True)
    tape.zero()
    assert not any(array.grad.numpy().any() for array in arrays)


def test_beside_numbers_components_are_further_axes():
    points, matrices = wp.array(VECTORS, dtype=wp.vec3), wp.array(MATRICES, dtype=wp.mat33)
    np.testing.assert_array_equal(gs.matmul(points, wp.array(A[:3])).numpy(), VECTORS @ A[:3])
    np.testing.assert_array_equal(gs.matmul(wp.array(A[:, :3]), points).numpy(), A[:, :3] @ VECTORS)
    np.testing.assert_array_equal(gs.matmul(matrices, VECTORS[0]).numpy(), MATRICES @ VECTORS[0])
    np.testing.assert_array_equal(gs.gram(points).numpy(), VECTORS @ VECTORS.T)
    np.testing.assert_array_equal(gs.matmul(gs.diagonal(points), points).numpy(), VECTORS**2)
    lower = gs.matmul(gs.triangular(matrices), points).numpy()
    np.testing.assert_array_equal(lower, np.einsum("nij,nj->ni", np.tril(MATRICES), VECTORS))


def test_elements_with_no_clear_product_are_refused():
    points, matrices = wp.array(VECTORS, dtype=wp.vec3), wp.array(MATRICES, dtype=wp.mat33)
    for words, operands in {
        "as many matrices of numbers": (wp.array(MATRICES), points),
        "elements are matrices": (matrices, matrices, points),
        "not that of matrices": [wp.array(A, dtype=wp.quat)] * 2,
    }.items():
        with pytest.raises(gs.ArgumentTypeError, match=words):
            gs.matmul(*operands)


@pytest.fixture
def warnings_of_warp(monkeypatch):
    heard = []
    monkeypatch.setattr(wp.config, "verify_autograd_array_access", True)
    monkeypatch.setattr("warp._src.types.log_warning", heard.append)
    return heard


def test_warps_check_sees_what_products_read(warnings_of_warp):
    # Warp finds a kernel's reads and writes when it builds it with the check on.
    @wp.kernel(module="unique")
    def verified_square(x: wp.array2d(dtype=float), y: wp.array2d(dtype=float)):
        i, j = wp.tid()
        y[i, j] = x[i, j] * x[i, j]

    (a, c, spare), plain = tracked(A, C, 0 * A), wp.array(B)
    for array, read in [
        (a, lambda: gs.matmul(a.transpose(), plain)),
        (plain, lambda: gs.matmul(a, plain)),
        (c, lambda: gs.sum(c)),
    ]:
        with wp.Tape() as tape:
            read()
            assert not warnings_of_warp
            wp.launch(verified_square, (4, 4), [spare, array])
        assert "already been read" in warnings_of_warp.pop()
        tape.reset()
        assert not (a._is_read or c._is_read or plain._is_read)


def test_warps_check_sees_what_products_write(warnings_of_warp):
    a, b, d = tracked(A, B, C)
    for _ in range(2):
        with wp.Tape() as tape:
            gs.matmul(a, a, d, out=d)
            gs.matmul(a, a, d, out=d)
            wp.copy(b, d)
            assert not warnings_of_warp
            gs.matmul(a, a, out=d)
        assert __file__ in warnings_of_warp.pop()
        tape.backward(grads={d: wp.ones_like(d)})


def test_a_step_that_the_loss_does_not_depend_on_has_no_effect():
    w = wp.array(np.full((1, 1), 2, np.float32), device="cpu", requires_grad=True)
    with wp.Tape() as tape:
        gs.sum(w, lambda v: gs.ops.sqrt(v - 2))
        gs.matmul(w, w, epilogue=lambda v: gs.ops.sqrt(v - 4))
        loss = gs.sum(w)
    tape.backward(loss)
    assert w.grad.numpy() == 1
