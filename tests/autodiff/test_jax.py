"""`jit`, `grad`, `jvp` and `vmap`."""

import os

import numpy as np
import pytest

import gemmsmith as gs
from support.derivatives import CASES, assert_close, modes_of_products

# Otherwise JAX takes most of a card for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def on_the_cpu_in_double():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("name", CASES)
def test_every_rule_under_jit(name):
    case = CASES[name]
    function, inputs, directions = case.function(jnp.asarray), case.inputs(), case.inputs(seed=2)

    @jax.jit
    def everything(inputs, directions, seed):
        result, pull = jax.vjp(function, *inputs)
        stacks = map(jnp.stack, zip(inputs, directions, strict=True))
        return result, pull(seed), jax.jvp(function, inputs, directions)[1], jax.vmap(function)(*stacks)

    result, gradients, slope, mapped = everything(inputs, directions, case.seed().conj())
    assert_close(result, np.asarray(case.reference(*inputs)))
    assert_close(slope, np.asarray(case.slope(directions)))
    assert_close(mapped, np.stack([case.reference(*inputs), case.reference(*directions)]))
    for gradient, expected in zip(gradients, case.gradients(), strict=True):
        assert_close(gradient, expected.conj())


def test_gradients_need_no_jit_and_can_be_taken_twice():
    a = np.array([[1.0, 2.0], [3.0, 4.0]])
    assert jax.grad(lambda a: gs.sum(gs.matmul(a, a)))(a).tolist() == [[7, 11], [9, 13]]
    ours = jax.jit(jax.hessian(lambda x: gs.matmul(x, x, bias=a, epilogue="gelu").sum()))
    theirs = jax.jit(jax.hessian(lambda x: jax.nn.gelu(x @ x + a, approximate=False).sum()))
    assert_close(ours(a / 9), theirs(a / 9))


def test_a_narrow_product_has_a_narrow_backward_pass():
    a = jnp.ones((4, 4), jnp.bfloat16)
    gradient = jax.grad(lambda a: gs.matmul(a, a, bias=a[0]).sum())
    products = [eqn for eqn in jax.make_jaxpr(gradient)(a).eqns if eqn.primitive.name == "gemmsmith_product"]
    assert {str(x.aval.dtype) for eqn in products for x in eqn.invars} == {"bfloat16"}
    assert jax.jit(gradient)(a)[1].tolist() == [8] * 4


def test_numpy_arrays_in_a_backward_pass_take_jaxs_types():
    a = np.eye(2)
    with jax.enable_x64(False):
        gradient = jax.jit(lambda seed: gs.matmul_backward(a, a, None, seed)[0])(a)
    assert gradient.dtype == np.float32 and (gradient == a).all()


def test_jit_does_not_reuse_code_of_another_precision():
    function, a = jax.jit(lambda a: gs.matmul(a, a)), jnp.eye(2, dtype=jnp.float32)
    with modes_of_products() as modes:
        for mode in ("full", "tf32", "full"):
            with gs.precision(mode):
                function(a).block_until_ready()
    assert modes == ["full", "tf32", "full"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a: gs.matmul(a, a[:1]), "cannot multiply"),
        (lambda a: gs.matmul(a, a, out=a), "no out"),
        (lambda a: gs.matmul(a, a, stream=0), "no stream"),
        (lambda a: gs.matmul(a, gs.array(np.eye(2))), "convert it"),
        (lambda a: gs.plan(a, a), "being traced"),
    ],
)
def test_mistakes_are_reported_while_tracing(function, words):
    with pytest.raises(gs.Error, match=words):
        jax.jit(function).trace(np.eye(2))


@pytest.mark.gpu
def test_on_a_card_products_keep_to_xlas_stream():
    try:
        card = jax.devices("gpu")[0]
    except RuntimeError:
        pytest.skip("JAX has no CUDA plugin")
    A, B = np.random.default_rng(0).integers(-1, 2, (2, 4, 128, 128)).astype(np.float32)

    def loss(a, b):
        late = jax.lax.fori_loop(0, 200, lambda _, x: -x, a)
        return jax.vmap(gs.matmul)(late, b).sum()

    with jax.default_device(card):
        a, b = jax.device_put((A, B), card)
        total, gradient = jax.jit(jax.value_and_grad(loss))(a, b)
        assert gradient.devices() == {card} and total == (A @ B).sum()
        for found in (gradient, jax.grad(lambda a: gs.matmul(a, b).sum())(a)):
            np.testing.assert_array_equal(found, np.ones((128, 128)) @ B.mT)
