"""`gs.Array`, on the host and on a card."""

import copy
import functools
import gc

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.arrays import dlpack
from support.products import assert_exact, reference, small_integers

on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
VALUES = small_integers(np.random.default_rng(0), (2, 3, 4), "float32")


@on_devices
@pytest.mark.parametrize("dtype", ["bfloat16", "complex128", "int8", "float8_e5m2"])
def test_values_survive_the_trip_and_views_share_them(device, dtype):
    x = gs.array(VALUES[:, ::-1], dtype, device)
    assert (x.shape, x.dtype.name, x.device) == ((2, 3, 4), dtype, device)
    for view, expected in [(x, VALUES[:, ::-1]), (x.T, VALUES[:, ::-1].T), (x.mT, VALUES[:, ::-1].mT)]:
        assert_exact(view.numpy(), expected, dtype)
    assert_exact(copy.deepcopy(x).numpy(), VALUES[:, ::-1])


@on_devices
def test_the_operator_multiplies(device):
    x = gs.array(VALUES, device=device)
    for _ in range(2):
        result = x @ x.mT
        assert (type(result), result.device) == (gs.Array, device)
        assert_exact(result.numpy(), reference(VALUES, VALUES.mT))
    vector, empty = gs.array([1.0, 2.0], device=device), gs.array(np.ones((0, 2)), device=device)
    assert_exact((vector @ vector).numpy(), 5)
    assert (empty @ vector).numpy().shape == (0,)


def test_numpy_on_the_left_keeps_its_library():
    assert type(VALUES @ gs.array(VALUES).mT) is np.ndarray


def test_memory_is_shared_unless_something_changes():
    assert np.shares_memory(np.asarray(gs.array(VALUES)), VALUES)
    assert not np.shares_memory(gs.array(VALUES, "float64").numpy(), VALUES)


@on_devices
@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "float8_e4m3fn"])
def test_an_export_outlives_the_array(device, dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.from_dlpack(gs.array(VALUES, dtype, device).mT)
    gc.collect()
    gs.array(VALUES * 0, dtype, device)
    assert (tensor.dtype, str(tensor.device)) == (getattr(torch, dtype), device)
    assert_exact(gs.array(tensor).numpy(), VALUES.mT, dtype)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gs.array([1], device="tpu"), "device must be"),
        (lambda: gs.array([1j], "float32"), "imaginary part"),
        (lambda: gs.array([1]).mT, "needs two axes"),
    ],
)
def test_bad_requests_are_refused(call, words):
    with pytest.raises(gs.Error, match=words):
        call()


def _exported(array, **options):
    """What a consumer finds in the capsule."""
    capsule = array.__dlpack__(max_version=(1, 0), **options)
    tensor, flags = dlpack._open(capsule)
    return tensor.data, (tensor.device_type, tensor.device_id), flags


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bool", "complex128"])
def test_dlpack_copies_when_asked_or_when_it_must(device, dtype):
    values = np.array([[np.nan, -0.0, 2], [3, 4, 0]]).astype(dtype)
    for array, expected in [
        (gs.array(values, device=device), values),
        (gs.array(values, device=device).T, values.T),
    ]:
        home, address = array.__dlpack_device__(), array.view.address
        assert _exported(array) == _exported(array, copy=False, dl_device=home) == (address, home, 0)
        copy_address, *rest = _exported(array, copy=True)
        assert copy_address != address and rest == [home, 2]

        class Copying:
            __dlpack__ = functools.partial(array.__dlpack__, copy=True)
            __dlpack_device__ = array.__dlpack_device__

        assert gs.array(Copying()).numpy().tobytes() == expected.tobytes()
        on_host = np.from_dlpack(array, device="cpu", copy=True)
        assert on_host.tobytes() == expected.tobytes()
        on_host[...] = 1
        assert np.from_dlpack(array, device="cpu").tobytes() == expected.tobytes()
        with pytest.raises(BufferError, match="without a copy"):
            array.__dlpack__(dl_device=(2, 0) if device == "cpu" else (1, 0), copy=False)
        with pytest.raises(BufferError, match="device type 8"):
            array.__dlpack__(dl_device=(8, 0))


@pytest.mark.gpu
def test_dlpack_uploads_when_asked():
    assert _exported(gs.array(np.ones(3)), dl_device=(2, 0))[1:] == ((2, 0), 2)


def test_dlpack_copies_what_a_capsule_cannot_describe():
    torch = pytest.importorskip("torch")
    conjugated = gs.array(torch.tensor([1j, 2]).conj())
    assert np.from_dlpack(conjugated).tolist() == [-1j, 2]
    with pytest.raises(BufferError, match="lazily conjugated"):
        np.from_dlpack(conjugated, copy=False)
    repeated = gs.array(np.broadcast_to(np.arange(2.0), (2, 2)))
    assert not np.from_dlpack(repeated).flags.writeable
    assert torch.from_dlpack(repeated.__dlpack__()).tolist() == [[0, 1], [0, 1]]
