"""`gemmsmith.jax.as_op`."""

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.machines import jax_card

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec

from gemmsmith.jax import as_op  # noqa: E402

X = np.arange(32, dtype=np.float32).reshape(4, 8)


@gs.jit
def scaled(X, factor: T.float32):
    rows, columns = T.const("rows, columns")
    X: T.Tensor((rows, columns), "float32")
    Y = T.empty((rows, columns), "float32")
    with T.Kernel(rows, threads=32) as row:
        for column in T.Parallel(columns):
            Y[row, column] = factor * X[row, column]
    return Y


@gs.jit
def column_sums(columns):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: T.Tensor((rows, columns), "float32"), Total: T.Tensor((columns,), "float32")):
        with T.Kernel(rows, threads=32) as row:
            for column in T.Parallel(columns):
                T.atomic_add(Total[column], X[row, column])

    return main


@pytest.fixture(params=["simulator", pytest.param("card", marks=pytest.mark.gpu)])
def anywhere(request):
    if request.param == "card":
        with jax.default_device(jax_card()):
            yield
    else:
        with jax.default_device(jax.devices("cpu")[0]), gs.simulate("sm_90a"):
            yield


def test_it_composes_with_jit_vmap_and_a_gradient_of_ones_own(anywhere):
    operation = as_op(scaled)
    tripled = jax.custom_vjp(lambda x: operation(x, 3.0))
    tripled.defvjp(lambda x: (tripled(x), None), lambda _, seed: (tripled(seed),))
    assert (operation(X, factor=2) == 2 * X).all()
    assert (jax.jit(lambda x: operation(x.T + 1, -1.0))(X) == -X.T - 1).all()
    assert (jax.vmap(tripled)(np.stack([X, -X])) == np.stack([3 * X, -3 * X])).all()
    assert (jax.jit(jax.grad(lambda x: (tripled(x) * X).sum()))(X) == 3 * X).all()


def test_an_argument_that_it_writes_comes_back_as_a_new_array(anywhere):
    add, ones = as_op(column_sums)(8), jnp.ones(8)
    twice = jax.jit(lambda x, total: (add(x, total), add(x[:1], total)))
    for _ in range(2):
        first, second = twice(X, ones)
        assert (first == 1 + X.sum(0)).all() and (second == 1 + X[0]).all() and (ones == 1).all()


def test_sharded_arrays():
    mesh, operation = jax.make_mesh((4,), ("i",), devices=jax.devices("cpu")[:4]), as_op(scaled)
    with gs.simulate("sm_90a"), jax.set_mesh(mesh):
        x = jax.device_put(X, P("i"))
        assert (jax.jit(jax.shard_map(lambda x: operation(x, 2.0), out_specs=P("i")))(x) == 2 * X).all()
        assert (operation(x, 2.0) == 2 * X).all()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: as_op(scaled)(x, x[0, 0]), "factor is traced"),
        (lambda x: as_op(column_sums(4))(x, x[0, :4]), "X"),
        (jax.grad(lambda x: as_op(scaled)(x, 1.0).sum()), "custom_vjp"),
        (lambda x: as_op(abs), "takes a @gs.jit function"),
    ],
)
def test_mistakes_are_reported_while_tracing(function, words):
    with gs.simulate("sm_90a"), pytest.raises(gs.Error, match=words):
        jax.jit(function).trace(X)


def test_the_cpu_runs_no_kernel():
    x = jax.device_put(X, jax.devices("cpu")[0])
    with pytest.raises(gs.Error, match="simulate"):
        as_op(scaled)(x, 1.0)
