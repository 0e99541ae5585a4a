"""`gemmsmith.jax.dot_general` against JAX's own, alone and in a Flax model."""

import numpy as np
import pytest

import gemmsmith as gs
from support.derivatives import modes_of_products
from support.machines import jax_card
from support.products import small_integers

jax = pytest.importorskip("jax")
jnp, lax, P = jax.numpy, jax.lax, jax.sharding.PartitionSpec

from gemmsmith.jax import dot_general  # noqa: E402

PLAIN = (((1,), (0,)), ((), ()))


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def any_contraction(random):
    """Up to two axes of each kind, in any order. Some are empty."""
    batch, summed, rows, columns = (
        [(kind, n) for n in range(random.integers(3))] for kind in ("batch", "summed", "row", "column")
    )
    sizes = {axis: random.choice(4, p=[0.03, 0.17, 0.4, 0.4]) for axis in (*batch, *summed, *rows, *columns)}
    sides = [[*batch, *summed, *own] for own in (rows, columns)]
    sides = [[side[n] for n in random.permutation(len(side))] for side in sides]
    numbers = [[[side.index(axis) for axis in group] for side in sides] for group in (summed, batch)]
    return [small_integers(random, [sizes[axis] for axis in side], "float32") for side in sides], numbers


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.sweep
def test_any_axes_with_gradients(seed):
    arrays, numbers = any_contraction(np.random.default_rng(seed))

    def everything(product, *arrays):
        result, pull = jax.vjp(lambda a, b: product(a, b, numbers), *arrays)
        return result, *pull(result)

    found, expected = jax.jit(lambda *x: [everything(f, *x) for f in (dot_general, lax.dot_general)])(*arrays)
    for pair in zip((*found, dot_general(*arrays, numbers)), (*expected, expected[0]), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize(
    ("dtype", "preferred", "value"),
    [
        ("bfloat16", None, 129),
        ("bfloat16", "float32", 129),
        ("float32", "float64", 2**20 + 1),
        ("float32", "complex64", 3),
        ("float8_e4m3fn", None, 3),
        ("float8_e4m3fn", "bfloat16", 3),
        ("int8", None, 100),
        ("int8", "int32", 100),
        ("int8", "float32", 100),
        ("int16", "int32", 1000),
        ("int32", "int64", 2**20),
        ("int32", "float32", 2**20),
    ],
)
def test_the_result_has_jaxs_type_and_sums_no_narrower(dtype, preferred, value):
    a = np.full((2, 3), value, jnp.dtype(dtype))
    with jax.enable_x64(True):
        found = dot_general(a, a.T, PLAIN, preferred_element_type=preferred and jnp.dtype(preferred))
    np.testing.assert_array_equal(
        found, np.full((2, 2), 3 * value**2).astype(preferred or dtype), strict=True
    )


@pytest.mark.parametrize(
    ("precision", "mode"),
    [
        (None, "tf32x3"),
        (lax.Precision.DEFAULT, "tf32x3"),
        (lax.Precision.HIGH, "tf32"),
        ("highest", "full"),
        ((lax.Precision.HIGH, lax.Precision.HIGHEST), "full"),
        (lax.DotAlgorithmPreset.BF16_BF16_F32, "bf16"),
        ("native", "native"),
    ],
)
def test_precisions(precision, mode):
    a = jnp.eye(2)
    with gs.precision("tf32x3"), modes_of_products() as modes:
        jax.jit(lambda a: dot_general(a, a, PLAIN, precision))(a).block_until_ready()
    assert modes == [mode]


def test_mistakes():
    a = jnp.eye(2)
    with pytest.raises(gs.ArgumentError, match="precision must be"):
        dot_general(a, a, PLAIN, lax.DotAlgorithmPreset.F64_F64_F64)
    with pytest.raises(TypeError, match="contracting dimensions"):
        dot_general(a, a[:1], PLAIN)


def _mesh(kind):
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    return jax.sharding.Mesh(devices, ("data", "model"), axis_types=(jax.sharding.AxisType[kind],) * 2)


def test_explicit_shardings_follow_jaxs_rules():
    x, w = (small_integers(np.random.default_rng(0), shape, "float32") for shape in ((2, 4, 6), (6, 2, 3)))
    numbers = (((2,), (0,)), ((), ()))
    with jax.set_mesh(_mesh("Explicit")):
        for specs, wanted in [
            ((P("data"), P(None, "model")), None),
            ((P(None, None, "model"), P("model")), P("data")),
        ]:
            given = jax.device_put((x, w), specs)
            found, expected = (
                f(*given, numbers, out_sharding=wanted) for f in (dot_general, lax.dot_general)
            )
            assert jax.typeof(found) == jax.typeof(expected) and (found == expected).all()


def _block(product):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            attention = nn.MultiHeadDotProductAttention(2, qkv_dot_general=product, out_dot_general=product)
            x = x + attention(x)
            return nn.Dense(x.shape[-1], dot_general=product)(nn.gelu(nn.Dense(24, dot_general=product)(x)))

    return Block()


@pytest.mark.parametrize("where", ["mesh", pytest.param("card", marks=pytest.mark.gpu)])
def test_a_flax_model_trains_as_with_jaxs_own(where):
    ours, theirs, random = _block(dot_general), _block(None), np.random.default_rng(0)
    x = random.standard_normal((4, 6, 16), np.float32)
    outline = jax.eval_shape(ours.init, jax.random.key(0), x)
    weights = jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32) / 4, outline)

    def step(model):
        return jax.jit(jax.value_and_grad(lambda weights, x: (model.apply(weights, x) ** 2).mean()))

    expected = step(theirs)(weights, x)
    x = jax.device_put(x, jax_card() if where == "card" else jax.NamedSharding(_mesh("Auto"), P("data")))
    program = step(ours).lower(weights, x).compile()
    for pair in zip(*map(jax.tree.leaves, (program(weights, x), expected)), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)
    # Six layers have a product and a weight's gradient each, and three pass a gradient on.
    assert (
        program.as_text().count('custom_call_target="gemmsmith_') == 15
        and "all-gather" not in program.as_text()
    )


def test_a_layer_of_flax_nnx():
    nnx = pytest.importorskip("flax.nnx")
    layer, x = nnx.Linear(4, 3, dot_general=dot_general, rngs=nnx.Rngs(0)), np.eye(4, dtype="f4")
    np.testing.assert_array_equal(layer(x), layer.kernel[...])
