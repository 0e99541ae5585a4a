"""`gs.Tape`, with small integers, so that every result and gradient is exact."""

import copy
import threading

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.derivatives import modes_of_products

on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def integers(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(-1, 2, shape).astype(np.float64) for shape in shapes]


def tracked(*values, dtype=None, device=None):
    return [gs.array(np.array(x), dtype, device, requires_grad=True) for x in values]


def assert_gradients(arrays, *expected):
    for array, values in zip(arrays, expected, strict=True):
        assert (array.grad.shape, array.grad.dtype) == (array.shape, array.dtype)
        np.testing.assert_array_equal(array.grad.numpy(), values)


def check_product(shape, dtype, beta, device):
    A, B, C, G = integers(*[shape] * 4)
    a, b, c = arrays = tracked(A, B, C, dtype=dtype, device=device)
    seed = gs.array(G, dtype, device)
    with gs.Tape() as tape:
        d = gs.matmul(a, b, c, alpha=2, beta=beta)
    tape.backward(grads={d: seed})
    np.testing.assert_array_equal(d.numpy(), 2 * A @ B + beta * C)
    assert_gradients(arrays, 2 * G @ B.mT, 2 * A.mT @ G, beta * G)
    assert_gradients(arrays, *(x.numpy() for x in gs.matmul_backward(a, b, c, seed, alpha=2, beta=beta)))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("size", "batch"), [(64, 1), (64, 4), (128, 1), (128, 4), (512, 1), (512, 4)])
def test_all_three_gradients_are_exact(dtype, size, batch):
    for beta in (0, 1):
        check_product((batch, size, size), dtype, beta, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_all_three_gradients_are_exact_on_a_card(dtype):
    check_product((4, 128, 128), dtype, 1, "cuda")


@pytest.mark.targets("sm_90a")
def test_backward_runs_on_tile_kernels(machine):
    A, B, V = integers((2, 8, 16), (16, 8), (8,))
    a, b, v = arrays = tracked(A, B, V, dtype="float32", device=str(machine.device))
    with gs.Tape() as tape:
        loss = gs.sum(gs.matmul(a, b, bias=v, epilogue="relu", impl="tile"))
    tape.backward(loss)
    G = (A @ B + V > 0) * 1.0
    assert_gradients(arrays, G @ B.T, (A.mT @ G).sum(0), G.sum((0, 1)))


@pytest.mark.parametrize("flips", [(True, False), (False, True), (True, True)])
def test_gradients_reach_the_base_of_a_transposed_view(flips):
    A, B, G = integers((5, 7), (7, 3), (5, 3))
    arrays = tracked(*(x.T.copy() if flip else x for x, flip in zip((A, B), flips, strict=True)))
    a, b = (x.T if flip else x for x, flip in zip(arrays, flips, strict=True))
    with gs.Tape() as tape:
        d = a @ b
    tape.backward(grads={d.T: G.T})
    assert_gradients([a, b], G @ B.T, A.T @ G)
    assert_gradients(arrays, *(x.T if flip else x for x, flip in zip((G @ B.T, A.T @ G), flips, strict=True)))


def test_views_of_views_share_one_gradient():
    A, B = integers((2, 3, 4), (3, 2))
    (a,) = tracked(A)
    with gs.Tape() as tape:
        loss = gs.sum(a.T.mT @ gs.array(B))
    tape.backward(loss)
    assert_gradients([a], np.broadcast_to(B.sum(1)[:, None], A.shape))


def test_a_batch_beyond_a_grid_axis():
    A, B = integers((163837, 2, 3), (163837, 3, 4))
    a, b = arrays = tracked(A, B, dtype="float32")
    with gs.Tape() as tape:
        loss = gs.sum(a @ b)
    tape.backward(loss)
    assert loss.numpy() == (A @ B).sum()
    assert_gradients(arrays, np.ones((2, 4)) @ B.mT, A.mT @ np.ones((2, 4)))


def test_gradients_add_up_until_they_are_cleared():
    (a,) = tracked([[1.0, 2.0], [3.0, 4.0]])
    with gs.Tape() as tape:
        loss = gs.sum(a @ a)
    for passes in (1, 2):
        tape.backward(loss)
        assert_gradients([a], passes * np.array([[7, 11], [9, 13]]))
    tape.zero()
    tape.backward(loss)
    assert_gradients([a], [[7, 11], [9, 13]])
    tape.reset()
    for arguments in ((loss,), ()):
        with pytest.raises(gs.ArgumentError, match="reset"):
            tape.backward(*arguments)
    assert_gradients([a], np.zeros((2, 2)))


@pytest.mark.parametrize("in_place", [False, True])
def test_one_result_is_the_next_c(in_place):
    A, B, C = integers((4, 4), (4, 4), (4, 4))
    a, b, c = arrays = tracked(A, B, C)
    with gs.Tape() as tape:
        d = gs.matmul(a, b, c, beta=2)
        loss = gs.sum(gs.matmul(a, b, d, beta=3, out=d if in_place else None))
    tape.backward(loss)
    G = np.ones((4, 4))
    assert_gradients(arrays, 4 * G @ B.T, 4 * A.T @ G, 6 * G)


def test_out_starts_to_need_a_gradient_and_so_do_its_views():
    A, B = integers((3, 3), (3, 3))
    (a,), b, out = tracked(A), gs.array(B), gs.array(np.zeros((3, 3)))
    view = out.T
    for _ in range(3):
        view @ b
    with gs.Tape() as tape:
        gs.matmul(a, b, out=out)
        loss = gs.sum(view @ b)
    tape.backward(loss)
    assert_gradients([a], (np.ones((3, 3)) @ B.T).T @ B.T)


def test_a_call_that_overwrites_its_own_factor_keeps_a_copy():
    (a,) = tracked([[1.0, 2.0], [3.0, 4.0]])
    with gs.Tape() as tape:
        loss = gs.sum(gs.matmul(a, a, out=a))
    tape.backward(loss)
    assert_gradients([a], [[7, 11], [9, 13]])


@pytest.mark.parametrize("victim_is_tracked", [False, True])
def test_a_saved_input_that_is_overwritten_is_an_error(victim_is_tracked):
    (a,), other = tracked(np.eye(2)), gs.array(np.eye(2))
    c = gs.array(np.eye(2), requires_grad=victim_is_tracked)
    with gs.Tape() as tape:
        loss = gs.sum(a @ c)
        gs.matmul(other, other, c, out=c.T)
    with pytest.raises(gs.ArgumentError, match="b of a recorded call was overwritten"):
        tape.backward(loss)
    assert_gradients([a], np.zeros((2, 2)))


def test_backward_has_the_precision_of_the_forward_call():
    (a,) = tracked(np.eye(2, dtype=np.float32))
    with gs.precision("tf32"), gs.Tape() as tape:
        d = a @ a
    with gs.precision("bf16"), modes_of_products() as modes:
        tape.backward(grads={d: 1})
    assert modes == ["tf32", "tf32"]


@on_devices
def test_backward_keeps_every_bit_of_float32(device):
    value = np.float32(1 + 2.0**-12)
    a, b = tracked(np.eye(256), np.eye(256), dtype="float32", device=device)
    with gs.Tape() as tape:
        d = a @ b
    tape.backward(grads={d: gs.array(np.full((256, 256), value), device=device)})
    assert_gradients([a, b], *np.full((2, 256, 256), value))


def test_empty_groups_and_unused_rows_get_zero():
    for sizes in ([16, 0, 16, 0], [8, 0, 8, 0]):
        x, w = tracked(np.ones((32, 16)), np.ones((4, 16, 16)))
        with gs.Tape() as tape:
            loss = gs.sum(gs.ragged_matmul(x, w, gs.array(np.cumsum(sizes))))
        np.full((4, 16, 16), np.nan)
        tape.backward(loss)
        used = np.arange(32)[:, None] < sum(sizes)
        assert_gradients([x, w], 16 * used * np.ones(16), np.reshape(sizes, (4, 1, 1)) * np.ones((16, 16)))


@T.prim_func
def add_product(
    x: T.Tensor((4, 8), "float32"), y: T.Tensor((4, 8), "float32"), total: T.Tensor((4, 8), "float32")
):
    with T.Kernel(1, threads=32):
        for i, j in T.Parallel(4, 8):
            total[i, j] += x[i, j] * y[i, j]


def test_a_users_kernel_is_recorded_between_products():
    A, B = integers((4, 3), (3, 8))
    a, b, squares = tracked(A, B, np.zeros((4, 8)), dtype="float32")

    def launch(*arrays):
        with gs.simulate("sm_90a"):
            gs.compile(add_product)(*arrays)

    with gs.Tape() as tape:
        d = a @ b
        launch(d, d, squares)
        tape.record(lambda: [launch(d, squares.grad, d.grad) for _ in range(2)], [d, squares])
        loss = gs.sum(squares)
    tape.backward(loss)
    assert loss.numpy() == ((A @ B) ** 2).sum()
    assert_gradients([a, b], 2 * A @ B @ B.T, 2 * A.T @ A @ B)


def test_nothing_is_recorded_outside_the_block_or_on_other_threads():
    (a,), results = tracked(np.eye(2)), []
    with gs.Tape():
        thread = threading.Thread(target=lambda: results.append(a @ a))
        thread.start()
        thread.join()
        results.append(a.detach() @ a.detach())
    assert [(x.requires_grad, x.grad) for x in (*results, a @ a)] == [(False, None)] * 3
    assert type(a @ a) is gs.Array and copy.deepcopy(a).requires_grad


def test_misuse_is_refused():
    (a,), plain = tracked(np.eye(2)), gs.array(np.eye(2))
    plan = gs.plan(plain, plain)
    for _ in range(3):
        plan(plain, plain)
    with gs.Tape() as tape:
        d = a @ a
        for call, words in [
            (lambda: a @ np.eye(2), "cannot pass between libraries"),
            (lambda: gs.array(a, "float32"), "needs a gradient"),
            (lambda: plan(a, plain), "needs a gradient"),
            (lambda: gs.matmul_backward(a, a, None, plain), "cannot record matmul_backward"),
            (lambda: gs.grouped_matmul([a], [a], out=[plain]), "takes no out"),
            (gs.Tape().__enter__, "do not nest"),
            (lambda: tape.backward(d), "one real number"),
            (lambda: tape.backward(gs.sum(plain)), "loss has no gradient"),
            (lambda: tape.backward(grads={d: np.ones(3)}), r"shape \(3,\)"),
            (lambda: tape.record(print, [plain]), r"arrays\[0\] has no gradient"),
            (lambda: gs.array([1], requires_grad=True), "int64 cannot have a gradient"),
        ]:
            with pytest.raises(gs.Error, match=words):
                call()


def steep(v):
    return gs.ops.sqrt(v - 2)


@on_devices
@pytest.mark.parametrize("is_looked_at", [False, True])
def test_steps_that_the_loss_does_not_depend_on_have_no_effect(device, is_looked_at):
    (w,), infinite = tracked([[2.0]], device=device), gs.array([[np.inf]], device=device)
    with gs.Tape() as tape:
        logged = [gs.sum(w, steep), gs.matmul(w, w, alpha=0.5, epilogue=steep), gs.sum(w @ infinite)]
        replaced = w @ infinite
        gs.matmul(w, w, out=replaced)
        loss = gs.sum(replaced)
    for each in logged * is_looked_at:
        assert each.grad.numpy() == 0
    tape.backward(loss)
    assert_gradients([w], [[4]])
    tape.backward(logged[0])
    tape.zero()
    tape.backward(loss)
    assert_gradients([w], [[4]])


def test_a_dead_step_may_have_lost_its_inputs():
    (w,), scratch = tracked([[2.0]]), gs.array([[1.0]])
    with gs.Tape() as tape:
        w @ scratch
        gs.matmul(scratch, scratch, out=scratch)
        loss = gs.sum(w)
    tape.backward(loss)
    assert_gradients([w], [[1]])


@on_devices
def test_a_gradient_that_was_put_there_in_another_way_is_sent_on(device):
    (w,), one = tracked([[2.0]], device=device), gs.array([[1.0]], device=device)
    with gs.Tape() as first:
        assigned, written, shared = w @ w, w @ w, w @ w
    with gs.Tape() as second:
        loss = gs.sum(shared)
    assigned.grad = 10
    gs.matmul(one, one, alpha=100, out=written.grad)
    second.backward(loss)
    first.backward()
    assert_gradients([w], [[4 * 111]])
    with pytest.raises(gs.ArgumentError, match="recorded on another"):
        first.backward(loss)


@on_devices
def test_seeds_add_up(device):
    (G,), (w,) = integers((2, 2)), tracked(np.eye(2), device=device)
    with gs.Tape() as tape:
        y = w @ gs.array(np.eye(2), device=device)
        loss = gs.sum(y)
    tape.backward(loss, {y: 1, y.T: gs.array(G, device=device), loss: 2, w: 10})
    assert_gradients([w], 14 + G.T)
    tape.backward(grads={y: y.grad, w: 10})
    assert_gradients([w], 2 * (14 + G.T))


@on_devices
def test_a_gradient_that_arrives_between_two_passes_is_sent_on_once(device):
    (w,) = tracked([[2.0]], device=device)
    with gs.Tape() as first:
        h = w @ w
    with gs.Tape() as second:
        losses = gs.sum(h), gs.sum(h @ h)
    for loss, total in zip(losses, (4, 4 + 32), strict=True):
        second.backward(loss)
        first.backward()
        assert_gradients([w], [[total]])
    h.grad = 10
    for _ in range(2):
        first.backward()
        assert_gradients([w], [[36 + 40]])


def test_an_interrupted_pass_leaves_nothing_for_the_next():
    (w,), interrupts = tracked([[2.0]]), [KeyboardInterrupt]

    def interrupt_once():
        if interrupts:
            raise interrupts.pop()

    with gs.Tape() as tape:
        h = w @ w
        tape.record(interrupt_once, [h])
        loss = gs.sum(h)
    with pytest.raises(KeyboardInterrupt):
        tape.backward(loss)
    tape.backward(loss)
    assert_gradients([w], [[4]])


@on_devices
@pytest.mark.parametrize("seed", [0, 3])
def test_zeros_from_a_users_step_wake_no_dead_step(device, seed):
    w, logged = tracked([[2.0]], [[0.0]], device=device)
    with gs.Tape() as tape:
        # The slope is infinite only where no gradient comes.
        h = gs.matmul(w, w, alpha=0.75 if seed else 0.5, epilogue=steep)
        tape.record(lambda: setattr(h, "grad", logged.grad), [h, logged])
        loss = gs.sum(w)
    tape.backward(loss, {logged: seed})
    assert_gradients([w], [[1 + 1.5 * seed]])


def test_a_seed_is_taken_whole_or_refused():
    (w,) = tracked([[1.0]], dtype="float32")
    with gs.Tape() as tape:
        y, narrow = w @ w, gs.matmul(w, w, out_dtype="float8_e4m3fn")
    for array, number, words in [(y, 1j, "seed is complex"), (narrow, 1e-4, "lost"), (narrow, 1e4, "lost")]:
        for seed in (number, np.array([[number]])):
            with pytest.raises(gs.Error, match=words):
                tape.backward(grads={w: 1, array: seed})
    tape.backward(grads=[(y, 1), (y, 2), (narrow, 0.5)])
    assert_gradients([w], [[7]])
