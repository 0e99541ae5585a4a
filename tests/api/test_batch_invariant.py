"""`with gs.batch_invariant():` reaches every way of making a product."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.call import prepared
from gemmsmith.dispatch.tuning import store

A = np.random.default_rng(0).standard_normal((6, 6), np.float32)


def is_invariant(**options):
    return gs.explain(A, A, **options).problem.batch_invariant


@pytest.fixture
def seen():
    """Whether each problem that is planned from now on is batch invariant."""
    store.announce_change()
    with mock.patch.object(prepared, "choose", wraps=prepared.choose) as choose:
        yield lambda: [call.args[0].batch_invariant for call in choose.call_args_list if call.args[0].k]


def test_it_is_the_default_of_its_block_and_thread():
    with gs.batch_invariant(), ThreadPoolExecutor(1) as pool:
        assert is_invariant() and not is_invariant(batch_invariant=False)
        assert not pool.submit(is_invariant).result()
        with gs.batch_invariant(False), gs.precision("tf32"):
            assert not is_invariant() and is_invariant(batch_invariant=True)
        with gs.precision("tf32"):
            assert is_invariant()
    assert not is_invariant()
    with pytest.raises(TypeError, match="True or False"):
        gs.batch_invariant("no")


@pytest.mark.parametrize(
    "call",
    [
        lambda: gs.matmul(A, A),
        lambda: gs.matmul(A, A, A),
        lambda: gs.array(A) @ gs.array(A),
        lambda: gs.gram(A),
        lambda: gs.ragged_matmul(A, A[None], np.array([6])),
        lambda: gs.grouped_matmul([A], [A]),
    ],
)
def test_a_remembered_call_is_planned_again(seen, call):
    for enabled in (False, True, False):
        with gs.batch_invariant(enabled):
            call(), call()
    assert seen() == [False, True]


def test_a_plan_and_its_pickle_keep_what_they_were_made_with(seen):
    with gs.batch_invariant():
        inside = pickle.dumps(gs.plan(A, A))
    outside = pickle.dumps(gs.plan(A, A))
    pickle.loads(inside)(A, A)
    with gs.batch_invariant():
        pickle.loads(outside)(A, A)
    assert seen() == [True, False] * 2


def test_a_backward_pass_follows_its_forward_call(seen):
    x = gs.array(A, requires_grad=True)
    with gs.Tape() as tape, gs.batch_invariant():
        y = x @ gs.array(A)
    tape.backward(grads={y: A})
    assert seen() == [True, True]


def test_torch_compiles_again(seen):
    torch = pytest.importorskip("torch")
    function = torch.compile(lambda a: gs.matmul(a, a), fullgraph=True, backend="eager")
    function(torch.eye(2))
    with gs.batch_invariant():
        function(torch.eye(2))
    assert seen() == [False, True]


def test_jax_traces_again(seen):
    jax = pytest.importorskip("jax")
    function = jax.jit(lambda a: gs.matmul(a, a))
    function(A).block_until_ready()
    with gs.batch_invariant():
        function(A).block_until_ready()
    assert seen() == [False, True]
