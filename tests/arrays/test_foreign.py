"""Libraries that are reached through DLPack, and stream objects."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.arrays import dlpack
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.core.view import Device

A = np.arange(9, dtype=np.float32).reshape(3, 3)


class Producer:
    """One from before DLPack had versions."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


def test_any_producer_gives_an_array_of_ours_and_is_let_go():
    array = A.copy()
    alive = weakref.ref(array)
    result = gs.matmul(Producer(array), A)
    del array
    gc.collect()
    assert isinstance(result, gs.Array)
    np.testing.assert_array_equal(result.numpy(), A @ A)
    assert alive() is None


def test_a_producer_may_be_out():
    out = Producer(A.copy())
    for _ in range(2):
        gs.matmul(A, A)
        assert gs.matmul(A, A, out=out) is out
    np.testing.assert_array_equal(out.array, A @ A)


def test_a_list_of_producers_may_be_updated_in_place():
    array = Producer(A.copy())
    gs.grouped_matmul([array], [array], out=[array])
    np.testing.assert_array_equal(array.array, A @ A)


def test_a_negative_stride_that_was_divided_as_unsigned():
    class LikeCupy(Producer):
        def __dlpack__(self, stream=None):
            capsule = super().__dlpack__()
            dlpack._open(capsule)[0].strides[1] = ctypes.c_uint64(-4).value // 4
            return capsule

    np.testing.assert_array_equal(gs.matmul(A, LikeCupy(A[:, ::-1])), A @ A[:, ::-1])


def test_jax_arrays_give_a_jax_array_and_are_never_written():
    jax = pytest.importorskip("jax")
    a = jax.numpy.asarray(A, jax.numpy.bfloat16)
    result = gs.matmul(a, a, out_dtype=jax.numpy.float32)
    assert isinstance(result, jax.Array)
    assert result.devices() == a.devices()
    np.testing.assert_array_equal(result, A @ A)
    with pytest.raises(gs.ArgumentError, match="read-only"):
        gs.matmul(a, a, out=result)
    with pytest.raises(gs.ArgumentTypeError, match="jax_enable_x64"):
        gs.matmul(a, a, out_dtype="float64")
    np.testing.assert_array_equal(jax.jit(gs.matmul)(a, a), gs.matmul(a, a))


def test_the_error_bound_of_jax_arrays_is_rounded_up_to_float32():
    jax = pytest.importorskip("jax")
    bound, exact = gs.error_bound(jax.numpy.asarray(A), A), gs.error_bound(A, A)
    assert bound.dtype == np.float32
    assert ((exact <= np.asarray(bound)) & (np.asarray(bound) <= exact * (1 + 2.0**-22))).all()


def test_warp_arrays_give_a_warp_array():
    warp = pytest.importorskip("warp")
    a = warp.array(A, device="cpu")
    result = gs.matmul(a, a.transpose(), out_dtype=warp.float64)
    assert (type(result), result.dtype) == (warp.array, warp.float64)
    np.testing.assert_array_equal(result.numpy(), A @ A.T)


@pytest.mark.parametrize(
    "members",
    [
        {"cuda_stream": 77},
        {"ptr": 77},
        {"native_handle": 77},
        {"__int__": lambda self: 77},
        {"__cuda_stream__": lambda self: (0, 77)},
    ],
)
def test_each_librarys_stream_gives_its_handle(members):
    assert stream_handle(type("Stream", (), members)()) == 77


def test_a_stream_of_another_device_is_refused():
    with pytest.raises(gs.ArgumentError, match="belongs to cuda:1, but the arrays are on cuda:0"):
        stream_handle(SimpleNamespace(device_index=1), Device("cuda", 0))
