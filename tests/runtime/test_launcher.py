"""What reaches the driver, byte for byte."""

import gc
import struct
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gemmsmith.core import dtypes as t
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, DeviceError
from gemmsmith.core.view import Device, View
from gemmsmith.runtime.gpu import gpu_for
from support.fake_driver import Map, context_of
from support.handwritten import Skeleton, axpy, tma_copy

CUDA = Device("cuda", 0)
HIGH = 0x7F12_0000_0000


def floats(address, shape, strides=(1,), device=CUDA, **more):
    return View(address, shape, strides, t.float32, device, **more)


def prepare_axpy(late=(), n=100, device=CUDA):
    x, y = (floats(HIGH + offset, (n,), device=device) for offset in (0, 4096))
    return gpu_for(device).load("axpy", axpy).prepare({"x": x, "y": y, "alpha": 0.5}, late)


def prepare_copy(source, late=()):
    destination = floats(HIGH + 4096, (16, 40), (48, 1))
    return (
        gpu_for(CUDA).load("tma_copy", tma_copy).prepare({"source": source, "destination": destination}, late)
    )


def axpy_bytes(x, y, alpha, n=100):
    return [struct.pack("q", x), struct.pack("i", n), struct.pack("q", y), struct.pack("f", alpha)]


def test_a_launch_passes_its_shape_stream_and_parameters(fake):
    prepare_axpy()(HIGH + 1)
    expected = ((2, 1, 1), (64, 1, 1), 0, HIGH + 1, [], axpy_bytes(HIGH, HIGH + 4096, 0.5), context_of(0))
    assert fake.launches == [expected]


def test_late_values_go_to_their_own_parameters(fake):
    launch = prepare_axpy(late=("alpha", "y"))
    launch(0, 3.0, HIGH + 64)
    launch(0, 1e300, HIGH + 128)
    expected = [axpy_bytes(HIGH, HIGH + 64, 3), axpy_bytes(HIGH, HIGH + 128, np.inf)]
    assert [each.parameters for each in fake.launches] == expected


def test_bad_late_values_launch_nothing(fake):
    launch = prepare_axpy(late=("alpha",))
    with pytest.raises(ArgumentError, match=r"values for \['alpha'\], but got 2"):
        launch(0, 1.0, 2.0)
    with pytest.raises(ArgumentTypeError, match="alpha must be a number"):
        launch(0, "one")
    assert not fake.launches


SCALARS = [
    (t.bool_, True, b"\x01"),
    (t.float64, 0.1, struct.pack("d", 0.1)),
    (t.int8, -3, b"\xfd"),
    (t.uint16, 65535, b"\xff\xff"),
    (t.int64, -(2**40), struct.pack("q", -(2**40))),
    (t.uint32, 2**31, b"\0\0\0\x80"),
    (t.float16, -2.0, b"\x00\xc0"),
    (t.bfloat16, 1.0, b"\x80\x3f"),
    (t.float8_e4m3fn, 1e9, b"\x7e"),
    (t.tfloat32, 1 + 2**-11, struct.pack("f", 1 + 2**-10)),
]


@pytest.mark.parametrize("late_count", [0, 6, len(SCALARS)])
def test_scalars_of_every_type(fake, late_count):
    k = Skeleton()
    arguments = {k.scalar(dtype.name, dtype).name: value for dtype, value, _ in SCALARS}
    late = list(arguments)[:late_count]
    launch = (
        gpu_for(CUDA).load(None, lambda: k.kernel([])).prepare({**arguments, **dict.fromkeys(late, 0)}, late)
    )
    launch(0, *(arguments[name] for name in late))
    assert fake.launches[0].parameters == [expected for _, _, expected in SCALARS]


def test_a_late_scalar_that_sizes_the_grid_is_bound_again(fake):
    k = Skeleton()
    blocks = k.scalar("blocks")
    launch = (
        gpu_for(CUDA).load(None, lambda: k.kernel([], grid=(1, blocks))).prepare({"blocks": 0}, ["blocks"])
    )
    for count in (7, 0, 9):
        launch(0, count)
    with pytest.raises(ArgumentError, match="beyond the hardware's limit"):
        launch(0, 65536)
    assert [each.grid for each in fake.launches] == [(1, 7, 1), (1, 9, 1)]


def test_an_empty_grid_launches_nothing(fake):
    prepare_axpy(late=("x",), n=0)(0, HIGH)
    assert not fake.launches


def test_tensor_maps_come_first_and_describe_their_tensors(fake):
    prepare_copy(floats(HIGH, (9, 33), (36, 1)))(0)
    (launched,) = fake.launches
    assert Map.decode(launched.parameters[0]) == (HIGH, 7, 3, (33, 9), (144,), (32, 8))
    assert Map.decode(launched.parameters[1]) == (HIGH + 4096, 7, 3, (40, 16), (192,), (32, 8))
    assert (launched.grid, launched.shared_bytes, launched.attributes) == ((2, 2, 1), 1032 + 1024, [(6, 1)])


def test_a_tensor_map_is_refreshed_only_when_its_address_changes(fake):
    launch = prepare_copy(floats(HIGH, (9, 32), (32, 1)), late=("destination", "source"))
    sources = [HIGH, HIGH + 256, HIGH + 256, HIGH]
    for source in sources:
        launch(0, HIGH + 4096, source)
    assert [Map.decode(each.parameters[0]).address for each in fake.launches] == sources
    assert fake.called("cuTensorMapReplaceAddress") == [(HIGH + 256,), (HIGH,)]


def test_one_row_may_have_any_stride(fake):
    prepare_copy(floats(HIGH, (1, 33), (-7, 1)))(0)
    assert Map.decode(fake.launches[0].parameters[0]).strides == (144,)


def test_an_empty_tensor_is_described_as_one_zero(fake):
    prepare_copy(floats(0, (5, 0), (1, 1)), late=("source",))(0, 3)
    described = Map.decode(fake.launches[0].parameters[0])
    assert described.extents == (1, 1)
    assert fake.called("cuMemsetD8Async")[0][:2] == (described.address, 0)


def test_a_negative_stride_is_refused_by_name(fake):
    with pytest.raises(ArgumentError, match="strides of source to be non-negative"):
        prepare_copy(floats(HIGH, (9, 32), (-32, 1)))


@pytest.mark.parametrize("current", [0, context_of(0), context_of(1)])
def test_the_kernels_context_is_used_and_the_callers_restored(fake, current):
    fake.thread.contexts[-1] = current
    launch = prepare_axpy(device=Device("cuda", 1))
    launch(0)
    fake.failures["cuLaunchKernelEx"] = 700
    with pytest.raises(DeviceError, match="launching axpy failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        launch(0)
    assert fake.launches[0].context == context_of(1)
    assert fake.thread.contexts == [current]


def test_threads_never_see_each_others_values(fake):
    launch = prepare_copy(floats(HIGH, (9, 32), (32, 1)), late=("source",))
    together = threading.Barrier(6)

    def work(stream):
        together.wait()
        for turn in range(50):
            launch(stream, HIGH + (stream << 20) + 16 * turn)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert len(fake.launches) == 300
    for each in fake.launches:
        (address,) = struct.unpack("q", each.parameters[2])
        assert (address - HIGH >> 20, Map.decode(each.parameters[0]).address) == (each.stream, address)


def test_a_launch_keeps_only_the_memory_that_is_not_late(fake):
    owners = [np.empty(0), np.empty(0)]
    x, y = map(weakref.ref, owners)
    arguments = {name: floats(HIGH, (4,), owner=owners.pop(0)) for name in "xy"}
    launch = gpu_for(CUDA).load("axpy", axpy).prepare({**arguments, "alpha": 1}, ["y"])
    del arguments
    gc.collect()
    launch(0, HIGH)
    assert (x() is None, y() is None) == (False, True)


def test_an_interrupt_leaves_no_tensor_map_at_a_wrong_address(fake):
    replace, interrupts = fake.library.cuTensorMapReplaceAddress, [KeyboardInterrupt]

    def replace_and_be_interrupted(*arguments):
        status = replace(*arguments)
        if interrupts:
            raise interrupts.pop()
        return status

    fake.library.cuTensorMapReplaceAddress = replace_and_be_interrupted
    launch = prepare_copy(floats(HIGH, (16, 40), (48, 1)), late=["source"])
    with pytest.raises(KeyboardInterrupt):
        launch(0, HIGH + 8192)
    launch(0, HIGH)
    assert Map.decode(fake.launches[0].parameters[0]).address == HIGH
