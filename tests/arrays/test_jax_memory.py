"""Eager calls on JAX's arrays: where results lie, who allocates them, and when inputs are given back."""

import gc

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.arrays import dlpack
from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.registry import library_of
from gemmsmith.arrays.storage import OWN, borrowing_from
from gemmsmith.core import dtypes
from gemmsmith.core.view import CPU
from gemmsmith.runtime import memory
from gemmsmith.runtime.streams import Stream
from support import fake_driver
from support.machines import CARD, jax_card

jax = pytest.importorskip("jax")
jnp = jax.numpy

A = np.arange(16, dtype=np.float32).reshape(4, 4) % 5
ENDS = np.array([4], np.int32)


@gs.jit(out_idx=[1])
def doubled():
    @T.prim_func
    def main(X: T.Tensor((4, 4), "float32"), Y: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(4, 4):
                Y[i, j] = 2 * X[i, j]

    return main


def _tile_kernel(a):
    if next(iter(a.devices())).platform != "cpu":
        return doubled()(a)
    with gs.simulate("sm_90a"):
        return doubled()(a)


# Each takes A, and comes with its result.
CALLS = {
    "matmul": (lambda a: gs.matmul(a, a, a, bias=a[0]), A @ A + A + A[0]),
    "structured": (lambda a: gs.matmul(gs.triangular(a), a), np.tril(A) @ A),
    "gram": (gs.gram, A @ A.T),
    "plan": (lambda a: gs.plan(a, a)(a, a), A @ A),
    "list": (lambda a: gs.grouped_matmul([a, a], [a, a], alpha=[1, 2])[1], 2 * A @ A),
    "ragged": (lambda a: gs.ragged_matmul(a, a[None], jax.device_put(ENDS, a.device)), A @ A),
    "empty": (lambda a: gs.matmul(a[:0], a), A[:0]),
    "sum": (gs.sum, A.sum()),
    "backward": (lambda a: gs.matmul_backward(a, a, None, a)[0], A @ A.T),
    "vmap": (lambda a: jax.vmap(lambda row: gs.matmul(A, row))(a), A @ A.T),
    "tile kernel": (_tile_kernel, 2 * A),
}

overwritten = jax.jit(lambda x: x * 0 - 7, donate_argnums=0)


@pytest.fixture(params=["second host device", pytest.param("card", marks=pytest.mark.gpu)])
def device(request):
    return jax_card() if request.param == "card" else jax.devices("cpu")[1]


@pytest.fixture
def card():
    with jax.default_device(jax_card()):
        yield jax_card()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", CALLS)
def test_a_result_lies_with_its_inputs_which_can_then_be_donated(name, device, no_collector):
    call, expected = CALLS[name]
    a = jnp.copy(jax.device_put(A, device))
    result = call(a)
    address = a.unsafe_buffer_pointer()
    assert overwritten(a).unsafe_buffer_pointer() == address and a.is_deleted()
    assert result.devices() == {device} and result.committed
    np.testing.assert_array_equal(result, expected)
    assert (overwritten(result) == -7).all()


def test_a_committed_array_decides_and_no_other_commits():
    _, second, third = jax.devices("cpu")[:3]
    with jax.default_device(second):
        loose = jnp.asarray(A)
    fixed = jax.device_put(A, third)
    for result, place in [
        (gs.matmul(loose, loose), (second, False)),
        (gs.matmul(loose, fixed), (third, True)),
        (gs.matmul(loose, A, bias=fixed), (third, True)),
        (gs.error_bound(fixed, A), (third, True)),
    ]:
        assert (result.device, result.committed) == place


def test_constants_are_multiplied_at_once_inside_any_trace(device):
    a, found = jax.device_put(A, device), []
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), "i")
    with jax.set_mesh(mesh):
        jax.jit(jax.shard_map(lambda: found.append(gs.matmul(a, a)), in_specs=(), out_specs=None)).trace()
    assert found[0].devices() == {device}
    np.testing.assert_array_equal(found[0], A @ A)


def test_jaxs_checks_do_not_see_memory_before_it_is_written(device):
    a = jax.device_put(A, device)
    gs.matmul(a, a, alpha=float("nan")).block_until_ready()
    with jax.debug_nans(True), jax.disable_jit():
        np.testing.assert_array_equal(gs.matmul(a, a), A @ A)


@pytest.fixture
def driver(monkeypatch):
    """A fake card, for which a host device of JAX has the memory. XLA's stream is 77."""
    from gemmsmith.arrays.libraries import jax as adapter

    read = dlpack.read
    monkeypatch.setattr(
        dlpack, "read", lambda array, device, stream: read(array, CPU, 0)._replace(device=device)
    )
    monkeypatch.setattr(adapter, "_compute_stream", lambda home: 77)
    monkeypatch.setattr(adapter.Jax, "_device_for", lambda self, device: jax.devices("cpu")[0])
    with fake_driver.installed() as driver:
        yield driver


def test_xla_takes_a_result_over_in_place_after_waiting_for_our_stream(driver):
    library = library_of(jnp.zeros(1))
    with jax.disable_jit(), jax.debug_nans(True):
        storage, address = library.empty((3,), dtypes.float32, CARD, 5)
        host_array(storage.view)[...] = [1, np.nan, 3]
        assert not driver.called("cuStreamWaitEvent")
        result = library.export(storage)
    assert [call[1] for call in driver.called("cuEventRecord")] == [5]
    assert [call[0] for call in driver.called("cuStreamWaitEvent")] == [77]
    assert result.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(result, [1, np.nan, 3])


def test_xla_waits_before_it_reuses_scratch(driver, no_collector):
    with borrowing_from(library_of(jnp.zeros(1))):
        owner, _ = OWN.scratch(1000, CARD, 5)
    assert not driver.called("cuMemAllocFromPoolAsync") and not driver.called("cuStreamWaitEvent")
    del owner
    assert [call[0] for call in driver.called("cuStreamWaitEvent")] == [77]
    OWN.scratch(1000, CARD, 5)
    assert driver.called("cuMemAllocFromPoolAsync")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float64", "complex64"])
def test_results_of_any_type_come_from_jaxs_pool(card, dtype):
    with jax.enable_x64(True):
        a = jnp.ones((1024, 16), dtype).block_until_ready()
        b = jnp.ones((16, 4096), dtype).block_until_ready()
        before = card.memory_stats()["bytes_in_use"]
        result = gs.matmul(a, b, out_dtype=dtype).block_until_ready()
        assert card.memory_stats()["bytes_in_use"] - before >= 0.9 * result.nbytes
        assert result.dtype == dtype and not result.committed and (np.asarray(result) == 16).all()


@pytest.mark.gpu
def test_scratch_and_intermediate_arrays_come_from_jaxs_pool_too(card, monkeypatch):
    a = jnp.ones((2048, 2048), jnp.float32)
    calls = [
        lambda: gs.matmul(a, a, precision="tf32x3", impl="tile"),
        lambda: gs.matmul_backward(a, a, None, a, epilogue="relu")[0],
        lambda: gs.sum(a, lambda x: x / 2048),
    ]
    for call in calls:
        call()
    monkeypatch.setattr(memory.Allocation, "__init__", lambda *_, **__: pytest.fail("our own pool was used"))
    for call in calls:
        assert (np.asarray(call()) == 2048).all()


@pytest.mark.gpu
def test_a_result_that_cannot_exist_is_refused(card):
    column = jnp.ones((2**27, 1), jnp.float32)
    with pytest.raises(gs.OutOfMemoryError):
        gs.matmul(column, column.T)


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_jax_waits_for_a_slow_product_and_the_product_for_jax(card, own_stream):
    stream, size = Stream(CARD), 6144
    options = {"precision": "native", "stream": stream.handle if own_stream else None}
    late = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: -x, x))
    for value in (1, 2, 3):
        a, b = (late(jnp.full((size, size), value, jnp.float32)) for _ in range(2))
        first, second = gs.matmul(a, b, **options), gs.matmul(a, b, **options)
        # One input is written in place, and the other's memory is used again.
        del b
        clutter = overwritten(a), jnp.zeros((size, size), jnp.float32)
        assert (np.asarray(second) == size * value**2).all()
        assert (first == size * value**2).all() and (clutter[0] == -7).all()
