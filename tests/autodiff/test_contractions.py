"""Gradients of `gs.einsum`, against the definition: it is linear in each operand."""

import numpy as np
import pytest

import gemmsmith as gs
from support.contractions import draw, small_integers
from support.frameworks import differentiate, on_frameworks

RANDOM = np.random.default_rng(0)
A, B, C = (small_integers(RANDOM, shape, "float32") for shape in ((3, 4, 5), (5, 4, 6), (6, 3)))


def linear_gradients(function, arrays, seed):
    """One unit vector at a time."""

    def slope(place, index):
        unit, zero = np.zeros(arrays[place].shape), np.zeros(arrays[place].shape)
        unit[(*index, ...)] = 1
        with_unit, without = (function(*arrays[:place], x, *arrays[place + 1 :]) for x in (unit, zero))
        return ((with_unit - without) * seed).sum()

    return [
        np.reshape([slope(n, x) for x in np.ndindex(each.shape)], each.shape) for n, each in enumerate(arrays)
    ]


def check(framework, ours, reference, arrays):
    wanted = reference(*(x.astype(float) for x in arrays))
    seed = small_integers(RANDOM, np.shape(wanted), "float32")
    found = differentiate(framework, ours, arrays, seed=seed)
    for x, y in zip(found, [wanted, *linear_gradients(reference, arrays, seed)], strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize(("framework", "count"), [("tape", 30), ("torch", 30), ("jax", 3)])
def test_random_subscripts(framework, count):
    for seed in range(count):
        subscripts, arrays = case = draw([seed, 7], ("float32",), lengths=(1, 2, 2, 2, 3))
        print(case)
        ours, reference = (lambda *x, f=f, text=subscripts: f(text, *x) for f in (gs.einsum, np.einsum))
        check(framework, ours, reference, [x.copy() for x in arrays])


@on_frameworks()
def test_the_other_terms_and_forms(framework):
    def ours(a, b, c, bias):
        first = gs.einsum("ijk,kjl->li", a, b, c=c, alpha=2, bias=bias, epilogue=lambda x: 3 * x)
        return gs.tensordot(gs.transpose(first), gs.einsum(c, [0, 1], [0]), 1)

    def reference(a, b, c, bias):
        return 3 * (2 * np.einsum("ijk,kjl->li", a, b) + c + bias).T @ C.sum(1)

    found = differentiate(framework, ours, [A, B, C, C[0]])
    slopes = linear_gradients(reference, [A, B, C, C[0]], 1)
    slopes[2] += 3 * (2 * np.einsum("ijk,kjl->li", A, B) + C + C[0]).sum(1, keepdims=True)
    for x, y in zip(found, [reference(A, B, C, C[0]), *slopes], strict=True):
        np.testing.assert_array_equal(x, y)


def test_pytorch_differentiates_twice_maps_and_casts():
    torch = pytest.importorskip("torch")
    a, b = (torch.randn(x, dtype=torch.complex128, requires_grad=True) for x in ((2, 2, 3), (3, 2)))
    assert torch.autograd.gradgradcheck(
        lambda a, b: gs.einsum("iik,kj->ji", gs.conj(a), b), (a, b), fast_mode=True
    )
    assert torch.autograd.gradgradcheck(
        lambda a, b: gs.einsum("ijk,kl->li", a, b).mul_(2), (a, b), fast_mode=True
    )
    a, b = torch.from_numpy(A), torch.from_numpy(B)
    assert torch.equal(torch.vmap(lambda x: gs.einsum("jk,kjl", x, b))(a), torch.einsum("ijk,kjl", a, b))
    with torch.autocast("cpu", torch.bfloat16):
        assert gs.einsum("ijk,kjl", a, b).dtype == torch.bfloat16
    with pytest.raises(gs.ArgumentError, match="letter 'j' has length 4 in operand 0"):
        gs.einsum("ijk,jkl", a.clone().requires_grad_(), b)


def test_one_compiled_graph_serves_any_length():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    b = torch.from_numpy(B)
    compiled = torch.compile(
        lambda a: gs.einsum("ijk,kjl->li", a, b), fullgraph=True, backend="aot_eager", dynamic=True
    )
    for rows, stance in [(7, "default"), (9, "fail_on_recompile")]:
        a = torch.from_numpy(small_integers(RANDOM, (rows, 4, 5), "float32"))
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(a), torch.einsum("ijk,kjl->li", a, b))


def test_pytorchs_counter_sees_the_products():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    a, b = torch.from_numpy(A), torch.from_numpy(B)
    gs.einsum("ijk,kjl", a, b)
    with FlopCounterMode(display=False) as counter:
        gs.einsum("ijk,kjl", a, b)
    assert counter.get_total_flops() == 2 * A.size * 6


@pytest.mark.parametrize("subscripts", ["ij->ij", "ij->ji", "ii->i"])
def test_a_watched_result_is_no_view_of_its_operand(subscripts):
    torch = pytest.importorskip("torch")
    tensor, variable = torch.ones(3, 3, requires_grad=True), gs.array(C[:3], requires_grad=True)
    gs.einsum(subscripts, tensor).mul_(2)
    assert (tensor == 1).all()
    with gs.Tape():
        result = gs.einsum(subscripts, variable)
    assert not np.shares_memory(result.numpy(), variable.numpy())


def test_a_tape_records_a_call_with_out():
    a, out = gs.array(A, requires_grad=True), gs.array(np.ones((6, 3), np.float32))
    with gs.Tape() as tape:
        assert gs.einsum("ijk,kjl->li", a, gs.array(B), out=out) is out
    tape.backward(grads={out: gs.array(C)})
    np.testing.assert_array_equal(out.numpy(), np.einsum("ijk,kjl->li", A, B))
    np.testing.assert_array_equal(a.grad.numpy(), np.einsum("li,kjl->ijk", C, B))
    assert not gs.einsum("ijk->", a).requires_grad


def test_warps_tape():
    wp = pytest.importorskip("warp")
    a, b = wp.array(A, requires_grad=True, device="cpu"), wp.array(B, device="cpu")
    with wp.Tape() as tape:
        loss = gs.einsum("ijk,kjl,ijk->", a, b, a)
    tape.backward(loss)
    np.testing.assert_array_equal(a.grad.numpy(), 2 * A * B.sum(2).T)
    np.testing.assert_array_equal(gs.einsum("ijk,kjl->li", a, b).numpy(), np.einsum("ijk,kjl->li", A, B))
