"""`jit`, `grad`, `jvp`, `vmap`, `shard_map` and `pmap`."""

import numpy as np
import pytest

import gemmsmith as gs
from support.derivatives import CASES, assert_close, modes_of_products
from support.machines import jax_card

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec


@pytest.fixture(autouse=True)
def on_the_cpu_in_double():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.sweep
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


def four_devices():
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), "i", axis_types=(jax.sharding.AxisType.Auto,))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_every_rule_under_shard_map_when_one_input_varies(name):
    """The gradients of the other inputs are sums over the devices."""
    case = CASES[name]
    function, inputs, seed = case.function(jnp.asarray), case.inputs(), case.seed().conj()
    place = len(name) % len(inputs)
    inputs[place] = np.stack([inputs[place] * factor for factor in (1, -2, 0.5, 3)])
    axes = tuple(0 if number == place else None for number in range(len(inputs)))
    sharded = jax.shard_map(
        lambda *arrays: function(
            *(x if axis is None else x[0] for x, axis in zip(arrays, axes, strict=True))
        )[None],
        mesh=four_devices(),
        in_specs=tuple(P() if axis is None else P("i") for axis in axes),
        out_specs=P("i"),
    )

    def pulled(function):
        result, pull = jax.vjp(function, *inputs)
        return result, *pull(jnp.stack([seed, 2 * seed, -seed, seed]))

    found, expected = jax.jit(lambda: (pulled(sharded), pulled(jax.vmap(function, axes))))()
    for each in zip(found, expected, strict=True):
        assert_close(*each)


def _sharded(function, **options):
    return jax.shard_map(function, mesh=four_devices(), in_specs=(P("i"), P()), out_specs=P("i"), **options)


def _two_axes(x, w):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("i", "j"))
    product = jax.shard_map(gs.matmul, mesh=mesh, in_specs=(P("i"), P(None, "j")), out_specs=P("i", "j"))
    return product(x, jnp.hstack([w, w]) / 2)


def _in_a_loop(x, w):
    return jax.lax.fori_loop(0, 1, lambda _, x: gs.matmul(x, w), x)


@pytest.mark.parametrize(
    "spread",
    [
        lambda x, w: _sharded(gs.matmul)(x, w),
        lambda x, w: jax.jit(_sharded(gs.matmul, check_vma=False))(x, w),
        lambda x, w: jax.jit(_sharded(jax.vmap(gs.matmul, (0, None))))(x, w),
        lambda x, w: jax.jit(_sharded(jax.vmap(lambda x, w: gs.matmul(w, w, alpha=x[0]) / w, (0, None))))(
            x, w
        ),
        lambda x, w: jax.jit(jax.vmap(_sharded(gs.matmul), (None, 0)))(x, w[None]),
        lambda x, w: jax.jit(_sharded(jax.checkpoint(gs.matmul)))(x, w),
        lambda x, w: jax.jit(_sharded(_in_a_loop))(x, w),
        lambda x, w: jax.pmap(gs.matmul, in_axes=(0, None), devices=jax.devices("cpu")[:4])(x, w),
        jax.jit(_two_axes),
    ],
    ids=[
        "eager",
        "unchecked",
        "vmap inside",
        "loop inside",
        "vmap outside",
        "remat",
        "carry",
        "pmap",
        "2 axes",
    ],
)
def test_a_shared_weight_gets_the_gradient_of_every_device(spread):
    x = np.arange(1.0, 5)[:, None]
    total, gradient = jax.value_and_grad(lambda w: spread(x, w).sum())(np.ones((1, 1)))
    assert total == 10 and gradient.tolist() == [[10]]


def test_a_backward_pass_by_hand_gives_each_device_its_own_gradient():
    backward = _sharded(lambda x, w: gs.matmul_backward(x, w, None, jnp.ones((1, 1)))[1])
    assert jax.jit(backward)(np.arange(1.0, 5)[:, None], np.ones((1, 1))).ravel().tolist() == [1, 2, 3, 4]


def test_a_result_that_varies_cannot_pass_for_one_that_does_not():
    product = jax.shard_map(gs.matmul, mesh=four_devices(), in_specs=(P(), P(None, "i")), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(product).trace(np.eye(4), np.eye(4))


def test_parts_of_a_sum_are_refused():
    product = _sharded(lambda x, w: gs.matmul(w, jax.lax.pcast(x, "i", to="unreduced"), epilogue="relu"))
    with pytest.raises(gs.ArgumentError, match="b is unreduced"):
        jax.jit(product).trace(np.ones((4, 1)), np.ones((1, 1)))


def test_a_ragged_product_takes_a_c_of_the_results_shape():
    x, w, ends = np.arange(1.0, 5)[:, None], np.full((1, 1, 1), 2.0), np.array([3])
    assert jax.jit(lambda c: gs.ragged_matmul(x, w, ends, c=c))(x).ravel().tolist() == [3, 6, 9, 0]
    assert jax.jit(lambda c: gs.ragged_outer(x, x, ends, c=c))(w).ravel().tolist() == [16]


@pytest.mark.parametrize("size", [2, 100])
def test_subnormal_numbers_survive_jit(size):
    a, twice = np.full((size, size), 2.0**-140, np.float32), 2 * np.eye(size, dtype=np.float32)
    np.testing.assert_array_equal(jax.jit(gs.matmul)(a, twice), 2 * a, strict=True)


def test_what_an_eager_call_takes_through_numpy_is_a_constant():
    a, big_endian = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([10, 20], ">f8")
    found = jax.jit(lambda a: gs.matmul(a, [[0, 1], [1, 0]], big_endian, bias=(0.5, 0.25)))(a)
    assert found.tolist() == [[12.5, 21.25], [14.5, 23.25]]
    with jax.enable_x64(False), pytest.raises(gs.ArgumentTypeError, match="narrow b to int32"):
        jax.jit(lambda a: gs.matmul(a, np.array([2**40, 1]), out_dtype="float32")).trace(a)
    with jax.enable_x64(False), pytest.raises(gs.ArgumentTypeError, match="narrow b to float32"):
        jax.jit(lambda a: gs.matmul(a, np.array([1e40, 1]), alpha=1e-30, out_dtype="float32")).trace(a)


@pytest.mark.parametrize("number", [3, 0.5, True])
@pytest.mark.parametrize("name", ["alpha", "beta", "bias"])
def test_a_number_has_the_same_effect_when_it_is_traced(name, number):
    def product(a, number):
        return gs.matmul(a, a, a, **{name: number}, batch_invariant=np.True_)

    a = np.array([[1, 2], [3, 4]], np.int16)
    np.testing.assert_array_equal(jax.jit(product)(a, number), product(a, number), strict=True)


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
        (lambda a: gs.matmul(a, np.ma.masked_array(np.eye(2))), "masked"),
        (lambda a: gs.matmul(a, a, impl="cublas"), "cannot serve"),
        (lambda a: gs.matmul(*[a.astype("float32")] * 2, alpha=1e40), "beyond the range"),
    ],
)
def test_mistakes_are_reported_before_anything_runs(function, words):
    with pytest.raises(gs.Error, match=words):
        jax.jit(function).lower(np.eye(2))


@pytest.mark.gpu
def test_on_a_card_products_keep_to_xlas_stream():
    card = jax_card()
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
