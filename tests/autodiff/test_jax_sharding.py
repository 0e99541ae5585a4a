"""Sharded arrays under JAX: they stay sharded, and the results are those of one device."""

import re
from contextlib import nullcontext

import numpy as np
import pytest

import gemmsmith as gs
from support.derivatives import CASES, assert_close
from support.products import small_integers

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec

KINDS = ("Auto", "Explicit")
ENDS = np.array([3, 3, 7], np.int32)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(kind):
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    return jax.sharding.Mesh(devices, ("i", "j"), axis_types=(jax.sharding.AxisType[kind],) * 2)


def placed(kind, arrays, specs):
    return [
        jax.device_put(x, jax.NamedSharding(mesh_of(kind), y)) for x, y in zip(arrays, specs, strict=True)
    ]


def integers(*shapes):
    return [
        small_integers(np.random.default_rng(seed), shape, "float32") for seed, shape in enumerate(shapes)
    ]


def compiled(function, arrays, **options):
    """The results, and the kinds of collective that gave them."""
    program = jax.jit(function, **options).lower(*arrays).compile()
    names = r" (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    return program(*arrays), set(re.findall(names, program.as_text()))


def is_sharded(x, kind, spec):
    return x.sharding.is_equivalent_to(jax.NamedSharding(mesh_of(kind), spec), x.ndim)


def _fused(a, b, c, bias, gate):
    return gs.matmul(a, b, c, beta=2, bias=bias, epilogue=lambda x, gate: abs(x) * gate, epilogue_args=[gate])


def _scaled(a, b, rows, columns):
    return gs.matmul(a, b, scale_a=rows, scale_b=columns, bias=1.5)


def _experts(x, w, bias):
    return gs.ragged_matmul(x, w, ENDS, bias=bias, epilogue="relu")


def _with_row_sums(a, b):
    matrix, sums = gs.matmul(a, b, epilogue=lambda x: (x, gs.ops.reduce_sum(x, -1)))
    return matrix + sums[:, None]


FUSED, SCALED = [(4, 8), (8, 6), (4, 6), (6,), (4, 1)], [(4, 8), (8, 6), (4, 1), (1, 6)]
# A function, its arrays' shapes and shardings, its result's sharding, and whether the devices add up sums.
STAYS = {
    "rows and columns": (gs.matmul, [(4, 8), (8, 6)], [P("i"), P(None, "j")], P("i", "j"), False),
    "two axes on one": (gs.matmul, [(4, 8), (8, 6)], [P(("j", "i")), P()], P(("j", "i")), False),
    "transposed": (lambda a, w: gs.matmul(a, w.T), [(4, 8), (6, 8)], [P("i"), P("j")], P("i", "j"), False),
    "batch": (gs.matmul, [(2, 1, 4, 8), (2, 8, 6)], [P("i"), P("j")], P("i", "j"), False),
    "vmap": (jax.vmap(gs.matmul, (0, None)), [(2, 4, 8), (8, 6)], [P("i", "j"), P()], P("i", "j"), False),
    "sum": (gs.matmul, [(4, 8), (8, 6)], [P("i", "j"), P("j")], P("i"), True),
    "vectors": (lambda a, b: gs.matmul(a, b, epilogue="relu"), [(8,), (8,)], [P("j"), P("j")], P(), True),
    "fused": (_fused, FUSED, [P("i"), P(None, "j"), P("i", "j"), P("j"), P("i")], P("i", "j"), False),
    "fused sum": (_fused, FUSED, [P("i", "j"), P("j"), P("i"), P(), P("i")], P("i"), True),
    "scaled sum": (_scaled, SCALED, [P(None, "j"), P("j", "i"), P(), P(None, "i")], P(None, "i"), True),
    "triangle": (
        lambda a, b: gs.matmul(gs.triangular(a), b),
        [(4, 4), (4, 6)],
        [P(), P(None, "j")],
        P(None, "j"),
        False,
    ),
    "gram": (gs.gram, [(2, 4, 8)], [P("i", None, "j")], P("i"), True),
    "experts": (
        _experts,
        [(8, 4), (3, 4, 6), (3, 6)],
        [P("i"), P(None, None, "j"), P(None, "j")],
        P("i", "j"),
        False,
    ),
    "experts' sum": (_experts, [(8, 4), (3, 4, 6), (3, 6)], [P("i", "j"), P(None, "j"), P()], P("i"), True),
    "outer": (
        lambda x, y: gs.ragged_outer(x, y, ENDS),
        [(8, 4), (8, 6)],
        [P("i", "j"), P("i")],
        P(None, "j"),
        True,
    ),
    "einsum": (
        lambda x, w: gs.einsum("bsd,dhk->bshk", x, w, optimize=[(0, 1)]),
        [(4, 3, 4), (4, 2, 3)],
        [P("i"), P(None, "j")],
        P("i", None, "j"),
        False,
    ),
    "outputs": (_with_row_sums, [(4, 8), (8, 6)], [P("i"), P()], P("i"), False),
    "quantised": (
        lambda x, w: gs.matmul(x, gs.quantize(w, "int8").mT),
        [(2, 4, 32), (2, 6, 32)],
        [P("i", "j"), P("i")],
        P("i", "j"),
        False,
    ),
    "layer": (
        lambda x, w: gs.gated_mlp(x, w, w, w.T, activation="relu"),
        [(2, 2, 4), (6, 4)],
        [P("i", "j"), P()],
        P("i", "j"),
        False,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", STAYS)
@pytest.mark.sweep
def test_sharded_arrays_stay_sharded(name, kind):
    function, shapes, specs, spec, is_summed = STAYS[name]
    arrays = integers(*shapes)
    with jax.set_mesh(mesh_of(kind)) if len(name) % 2 else nullcontext():
        found, collectives = compiled(function, placed(kind, arrays, specs))
    np.testing.assert_array_equal(found, jax.jit(function)(*arrays), strict=True)
    assert is_sharded(found, kind, spec) and collectives == ({"all-reduce"} if is_summed else set())


@pytest.mark.parametrize("kind", KINDS)
def test_a_data_parallel_step_only_adds_up_the_weights_gradient(kind):
    x, w = integers((8, 4), (6, 4))
    step = jax.grad(lambda x, w: gs.matmul(x, w.T, epilogue="relu").sum(), (0, 1))
    (dx, dw), collectives = compiled(step, placed(kind, [x, w], [P(("i", "j")), P()]))
    assert (dx == (x @ w.T > 0) @ w).all() and (dw == (x @ w.T > 0).T @ x).all()
    assert is_sharded(dx, kind, P(("i", "j"))) and collectives == {"all-reduce"}


IDS, LABELS = np.arange(16).reshape(8, 2) % 3, np.array([[0, 5], [-100, 2], [1, 1], [-100, -100]])
# A layer, and its arrays' shapes and shardings. The first array has the tokens.
LAYERS = {
    "gated_mlp": (gs.gated_mlp, [(4, 2, 4), (6, 4), (6, 4), (4, 6)], [P("i"), P("j"), P("j"), P(None, "j")]),
    "moe": (
        lambda x, up, down, shares: gs.moe(x, up, down, IDS, shares),
        [(8, 4), (3, 4, 4), (3, 4, 2), (8, 2)],
        [P(("i", "j")), P(), P(), P(("i", "j"))],
    ),
    "loss": (lambda x, w: gs.linear_cross_entropy(x, w, LABELS), [(4, 2, 4), (6, 4)], [P(("i", "j")), P()]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sweep
def test_a_layers_step_gathers_nothing(name, kind):
    layer, shapes, specs = LAYERS[name]
    arrays = [x / 4 for x in integers(*shapes)]
    step = jax.value_and_grad(lambda *arrays: (layer(*arrays) ** 2).sum(), range(len(arrays)))
    found, collectives = compiled(step, placed(kind, arrays, specs))
    for pair in zip(*map(jax.tree.leaves, (found, jax.jit(step)(*arrays))), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)
    assert is_sharded(found[1][0], kind, specs[0]) and collectives == {"all-reduce"}


def test_a_sum_is_scattered_where_the_result_is_wanted_in_parts():
    arrays, wanted = integers(*FUSED), jax.NamedSharding(mesh_of("Auto"), P(("i", "j")))
    given = placed("Auto", arrays, [P("i", "j"), P("j"), P("i"), P(), P(("i", "j"))])
    found, collectives = compiled(_fused, given, out_shardings=wanted)
    assert (found == _fused(*arrays)).all() and collectives == {"reduce-scatter"}


def test_the_devices_sums_are_not_rounded_before_they_are_added():
    a, b = np.array([[256, 1, -256, 0]], jnp.bfloat16), np.ones((4, 1), jnp.bfloat16)
    assert jax.jit(gs.matmul)(*placed("Auto", [a, b], [P(None, "j"), P("j")])).tolist() == [[1]]


def test_a_batch_invariant_product_never_cuts_its_sum():
    arrays = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    with gs.batch_invariant():
        found = jax.jit(gs.matmul)(*placed("Auto", arrays, [P("i", "j"), P("j")]))
        np.testing.assert_array_equal(found, gs.matmul(*arrays))


@pytest.mark.parametrize("kind", KINDS)
def test_an_eager_call_keeps_them_sharded_too(kind):
    arrays = integers((4, 8), (8, 6))
    a, b = placed(kind, arrays, [P("i"), P(None, "j")])
    found = gs.matmul(a, b)
    assert (found == np.matmul(*arrays)).all() and is_sharded(found, kind, P("i", "j"))
    gradient = gs.matmul_backward(a, b, None, found)[0]
    assert (gradient == np.asarray(found) @ arrays[1].T).all() and is_sharded(gradient, kind, P("i"))
    with pytest.raises(gs.ArgumentError, match="is sharded"):
        gs.plan(a, b)


def test_shardings_that_no_mesh_axis_describes():
    """Reshaping cuts along a part of an axis, and a constraint may not divide its size."""
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), "i")
    x, w = integers((8, 6), (6, 5))

    def function(x):
        uneven = jax.lax.with_sharding_constraint(w, jax.NamedSharding(mesh, P("i")))
        return gs.matmul(x.reshape(2, 4, 6), uneven)

    assert (
        jax.jit(function)(jax.device_put(x, jax.NamedSharding(mesh, P("i")))) == x.reshape(2, 4, 6) @ w
    ).all()


@pytest.mark.parametrize("name", list(CASES)[::2])
@pytest.mark.sweep
def test_derivatives_with_random_shardings(name):
    case, random = CASES[name], np.random.default_rng(len(name))

    def any_spec(x):
        names = random.permutation(["i", "j", *[""] * x.ndim])
        return P(
            *(
                str(each) if each and size % 2 == 0 else None
                for each, size in zip(names, x.shape, strict=False)
            )
        )

    def both(*inputs):
        result, pull = jax.vjp(case.function(jnp.asarray), *inputs)
        return result, pull(jnp.zeros_like(result) + case.seed().conj())

    with jax.enable_x64(True):
        inputs = case.inputs()
        result, gradients = jax.jit(both)(*placed(KINDS[len(name) % 2], inputs, map(any_spec, inputs)))
    assert_close(result, np.asarray(case.reference(*inputs)))
    for gradient, expected in zip(gradients, case.gradients(), strict=True):
        assert_close(gradient, expected.conj())
