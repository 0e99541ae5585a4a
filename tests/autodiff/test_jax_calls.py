"""The custom call that serves JAX: its layouts, its memory, its native launches, and programs that travel."""

import contextvars
import ctypes
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.autodiff import running
from gemmsmith.runtime.native import launcher
from support import fake_driver
from support.machines import CARD, jax_card
from support.products import small_integers

jax = pytest.importorskip("jax")
pytest.importorskip("llvmlite")
jnp = jax.numpy

import gemmsmith.jax  # noqa: E402
from gemmsmith.autodiff.jax import custom_call, handler  # noqa: E402


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["cpu", pytest.param("card", marks=pytest.mark.gpu)])
def device(request):
    with jax.default_device(jax_card() if request.param == "card" else jax.devices("cpu")[0]):
        yield request.param


def integers(*shapes, dtype="float32"):
    return [small_integers(np.random.default_rng(n), shape, dtype) for n, shape in enumerate(shapes)]


def test_the_handler_has_the_places_of_jaxlibs_header():
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    functions = re.findall(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header)
    assert {name: functions.index(name) for name in handler.FUNCTIONS} == handler.FUNCTIONS
    assert f"XLA_FFI_ExecutionStage_EXECUTE = {handler.EXECUTE}," in header


def _layer(x, w):
    return gs.matmul(x, w.T, epilogue="relu")


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (_layer, [(24, 16), (40, 16)]),
        (lambda x, w: gs.matmul(x.mT, jnp.swapaxes(w, 1, 2)), [(2, 16, 24), (2, 40, 16)]),
        (lambda q, k: gs.matmul(q.transpose(1, 0, 2), k.transpose(1, 2, 0)), [(8, 2, 16), (24, 2, 16)]),
        (lambda x, w: gs.ragged_matmul(x, w.mT, jnp.array([5, 24], "i4")), [(24, 16), (2, 40, 16)]),
        (lambda x, w: jax.vjp(_layer, x, w)[1](_layer(x, w))[1], [(24, 16), (40, 16)]),
        (lambda x, w: jax.vjp(jax.jit(_layer), x, w)[1](_layer(x, w))[1], [(24, 16), (40, 16)]),
    ],
    ids=["weights", "both", "heads", "experts", "gradient", "gradient of jit"],
)
def test_a_transposed_factor_is_not_copied(function, shapes, device):
    arrays = integers(*shapes)
    program = jax.jit(function).lower(*arrays).compile()
    assert not re.search(r" (copy|transpose)\(", program.as_text())
    np.testing.assert_array_equal(program(*arrays), function(*map(jnp.asarray, arrays)), strict=True)


def test_a_product_under_jit_runs_in_the_simulator():
    function, (a, b) = jax.jit(lambda a, b: gs.matmul(a, b.T, impl="tile")), integers((3, 5), (4, 5))
    with gs.simulate("sm_90a") as simulation:
        assert (function(a, b) == a @ b.T).all() and simulation.instructions
    with pytest.raises(gs.ArgumentError, match="cannot serve"):
        function(a, b)


def test_another_tasks_simulation_does_not_reach_a_trace():
    task, block, (a, b) = contextvars.copy_context(), gs.simulate("sm_90a"), integers((3, 5), (5, 4))
    leave = block.__exit__
    simulation = task.run(block.__enter__)
    try:
        assert (jax.jit(gs.matmul)(a, b) == a @ b).all() and not simulation.instructions
    finally:
        task.run(leave, None, None, None)


def test_an_error_while_it_runs_reaches_the_user():
    x, w = integers((4, 2), (2, 2, 2))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ArgumentError: ends must not decrease"):
        jax.jit(gs.ragged_matmul)(x, w, np.array([3, 1], "i4")).block_until_ready()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_callback_that_never_starts_is_an_error():
    """As when Ctrl-C comes first."""
    (a,) = integers((2, 2))
    with (
        mock.patch.object(handler.Visit, "from_address", side_effect=KeyboardInterrupt),
        pytest.raises(jax.errors.JaxRuntimeError, match="interrupted"),
    ):
        jax.jit(lambda a: gs.matmul(a, a))(a).block_until_ready()


def test_without_llvmlite_a_product_is_a_callback(device):
    x, w = integers((3, 4), (2, 4))
    with mock.patch.object(custom_call, "register", lambda is_gpu: False):
        lowered = jax.jit(lambda x, w: _layer(x, w)).lower(x, w)
    assert "gemmsmith_" not in lowered.as_text()
    assert (lowered.compile()(x, w) == np.maximum(x @ w.T, 0)).all()


def _exported(function, *arguments, **options):
    export = jax.export.export(jax.jit(function), disabled_checks=gemmsmith.jax.EXPORT_CHECKS, **options)
    return export(*arguments)


def test_an_exported_program_takes_any_number_of_rows(device):
    (rows,), (w,) = jax.export.symbolic_shape("rows"), integers((8, 16))
    program = _exported(_layer, jax.ShapeDtypeStruct((rows, 16), "float32"), w, platforms=("cpu", "cuda"))
    for x in integers((1, 16), (37, 16)):
        assert (program.call(x, w) == np.maximum(x @ w.T, 0)).all()


def test_an_exported_program_may_have_sharded_arrays():
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), "i"), jax.P("i"))
    x, w = integers((8, 4), (8, 4))
    given = jax.device_put((x, w), sharding)
    assert (_exported(_layer, *given).call(*given) == np.maximum(x @ w.T, 0)).all()


_ANOTHER_PROCESS = """
import pathlib, sys, jax, numpy as np, gemmsmith as gs, gemmsmith.jax
x = np.arange(4, dtype="f4").reshape(2, 2)
print(jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes())).call(x, x).tolist())
print(jax.jit(gs.matmul).lower(x, x).as_text())
"""


def test_another_process_runs_an_exported_program_and_lowers_to_the_same_text(tmp_path):
    """JAX's compilation cache is keyed by that text."""
    pytest.importorskip("flatbuffers")
    x = np.eye(2, dtype="f4")
    (tmp_path / "program").write_bytes(_exported(_layer, x, x, platforms=["cpu"]).serialize())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", _ANOTHER_PROCESS, tmp_path / "program"]
    result, text = subprocess.check_output(command, env=environment, text=True).split("\n", 1)
    assert result == "[[1.0, 3.0], [3.0, 13.0]]"
    assert text.strip() == jax.jit(gs.matmul).lower(x, x).as_text().strip()


def test_sharded_calls_differ_in_more_than_an_address():
    """The compilation cache may be told to ignore that."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), "i"), jax.P("i"))
    a = jax.device_put(np.eye(4, dtype="f4"), sharding)
    texts = [jax.jit(lambda a, n=n: gs.matmul(a, a, alpha=n)).lower(a).as_text() for n in (2, 3, 2)]
    with mock.patch("gemmsmith.autodiff.jax.primitives.register") as register:
        jax.jit(lambda a: gs.matmul(a, a)).lower(a)
    # A program from the cache needs the target, though its parts are never lowered.
    assert register.called
    first, second, third = (re.sub(r'backend_config = "\d+"', "", text) for text in texts)
    assert first == third != second


@pytest.fixture
def fake(monkeypatch):
    """XLA's CPU stands for a card that only records its launches. `visits` counts the calls of Python."""
    monkeypatch.setattr(custom_call, "device_of", lambda is_gpu, ordinal: CARD)
    monkeypatch.setattr(custom_call, "ON_ONE_GPU", custom_call.TARGET)
    caller = custom_call._handlers(False)[custom_call.TARGET]
    monkeypatch.setattr(caller, "_serve", mock.Mock(wraps=caller._serve))
    with fake_driver.installed() as driver:
        driver.visits = caller._serve
        yield driver
    # The entries hold the fake's functions.
    buckets = handler._GLOBALS.from_address(caller.function(None)).buckets
    ctypes.memset(buckets, 0, ctypes.sizeof(buckets))
    custom_call._entered.clear()
    running._caller.forget()


def _addresses(launch):
    return {int.from_bytes(x, "little") for x in launch.parameters if len(x) == 8}


def test_a_known_call_is_launched_with_no_python(fake):
    function = jax.jit(lambda a, b, alpha: gs.matmul(a, b.T, alpha=alpha, impl="tile"))
    for turn, rows in enumerate((5, 6, 5, 6)):
        a, b = (jnp.ones(shape, "float32") for shape in ((rows, 7), (3, 7)))
        result = function(a, b, np.int8(2)).block_until_ready()
        assert {x.unsafe_buffer_pointer() for x in (a, b, result)} <= _addresses(fake.launches[-1])
        assert (len(fake.launches), fake.visits.call_count) == (turn + 1, min(turn + 1, 2))
    fake.failures["cuLaunchKernelEx"] = 700
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="DeviceError: launching"):
        function(a, b, np.int8(2)).block_until_ready()


@pytest.mark.parametrize("is_native", [True, False])
def test_scratch_is_xlas(fake, is_native):
    a, b = jnp.ones((2, 1 << 16), "int32"), jnp.ones((1 << 16, 2), "int32")
    with mock.patch.object(launcher, "load", launcher.load if is_native else lambda: None):
        program = jax.jit(lambda a, b: gs.matmul(a, b, impl="tile")).lower(a, b).compile()
        for _ in range(2):
            program(a, b).block_until_ready()
    assert program.memory_analysis().temp_size_in_bytes > 0 and not fake.called("cuMemAllocFromPoolAsync")
    assert len(fake.launches) == 4 and fake.visits.call_count == 2 - is_native


def _summed(a, b):
    return gs.matmul(a, b, epilogue=lambda x: (2 * x, gs.ops.reduce_sum(x, -1)))


@pytest.mark.parametrize(
    "function", [_summed, lambda a, b: gs.matmul(a, b, a, alpha=2, epilogue="relu", impl="tile")]
)
def test_the_handler_launches_what_python_does(fake, function):
    """These plans use an address both in a tensor map and as a parameter."""
    fake.device_attributes["MULTIPROCESSOR_COUNT"] = 132
    program, a = jax.jit(lambda a, b: function(a, b)), jnp.ones((128, 128), "bfloat16")
    runs = []
    for _ in range(2):
        del fake.launches[:]
        jax.block_until_ready(program(a, a))
        words = [int.from_bytes(x[:8], "little") for launch in fake.launches for x in launch.parameters]
        # XLA's buffers move, so each address counts by where it first appears.
        runs.append([words.index(x) if 1 << 32 <= x < 1 << 48 else x for x in words])
    assert fake.visits.call_count == 1 and runs[0] == runs[1] != []


def test_a_program_for_several_gpus_loads_its_kernels_first(fake):
    sharded = jax.shard_map(
        gs.matmul,
        mesh=jax.make_mesh((4,), ("i",), devices=jax.devices("cpu")[:4]),
        in_specs=jax.P(),
        out_specs=jax.P(),
    )
    assert (
        f"@{custom_call.ON_SEVERAL_GPUS}"
        in jax.jit(sharded).lower(*integers((2, 2), (2, 2), dtype="int32")).as_text()
    )


ON_A_CARD = {
    "tile": (lambda a, b: gs.matmul(a, b, impl="tile"), np.matmul),
    "cublas": (lambda a, b: gs.matmul(a, b, impl="cublas"), np.matmul),
    "repacked": (lambda a, b: gs.matmul(a[:, 1:], b[1:], impl="tile"), lambda a, b: a[:, 1:] @ b[1:]),
    "traced alpha": (lambda a, b: gs.matmul(a, b, alpha=a[0, 0]), lambda a, b: a[0, 0] * a @ b),
    "outputs": (lambda a, b: _summed(a, b)[1], lambda a, b: (a @ b).sum(1)),
    "quantised": (
        lambda a, b: gs.matmul(a, gs.quantize(jnp.sign(b.T), "nf4").T),
        lambda a, b: a @ np.sign(b),
    ),
    "gradient": (jax.grad(lambda a, b: gs.matmul(a, b.T).sum()), lambda a, b: np.ones_like(a) @ b),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_CARD)
def test_on_a_card_a_program_calls_no_python_and_may_become_a_graph(name, monkeypatch):
    ours, reference = ON_A_CARD[name]
    program = jax.jit(lambda a, b: [ours(a * n, b) for n in (1, -1, 2, -2, 4, -4)])
    for turn in range(4):
        a, b = np.random.default_rng(turn).integers(-1, 2, (2, 128, 128)).astype(np.float64)
        given = jax.device_put([x.astype(jnp.bfloat16) for x in (a, b)], jax_card())
        for n, found in zip((1, -1, 2, -2, 4, -4), program(*given), strict=True):
            np.testing.assert_array_equal(np.asarray(found, np.float64), reference(a * n, b))
        for each in custom_call._handlers(True).values():
            monkeypatch.setattr(each, "_serve", lambda *_: pytest.fail("Python was called"))
    assert f"@{custom_call.TARGET}" not in program.lower(*given).as_text()


_IDS = np.arange(256).reshape(128, 2) % 3
LAYERS = {
    "gated_mlp": lambda x, w: gs.gated_mlp(x, w, w[::-1], w.T),
    "loss": lambda x, w: gs.linear_cross_entropy(x, w, jnp.asarray(_IDS[:, 0])),
    "moe": lambda x, w: gs.moe(
        x, w.reshape(4, 32, 128), w[:64].reshape(4, 128, 16), jnp.asarray(_IDS), x[:, :2]
    ),
    "float8": lambda x, w: gs.matmul(x, w.T, precision="float8"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_on_a_card_a_layers_step_is_the_eager_one(name):
    step = jax.value_and_grad(lambda x, w: (LAYERS[name](x, w).astype("float32") ** 2).sum(), (0, 1))
    program = jax.jit(step)
    with jax.default_device(jax_card()):
        for turn in range(3):
            x, w = jnp.asarray(np.random.default_rng(turn).standard_normal((2, 128, 128)) / 4, "bfloat16")
            for found, expected in zip(*map(jax.tree.leaves, (program(x, w), step(x, w))), strict=True):
                found, expected = (np.asarray(each, np.float64) for each in (found, expected))
                # XLA fuses the steps between the products, and so rounds to bfloat16 less often.
                assert abs(found - expected).max() <= 2**-5 * abs(expected).max()
