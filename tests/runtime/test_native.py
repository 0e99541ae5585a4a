"""The native launcher makes the calls that Python would, and needs no Python between them."""

import ctypes
import gc
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.arrays.library import Library
from gemmsmith.backends.cublas import library
from gemmsmith.call.adopt import adopt
from gemmsmith.call.call import parse_call
from gemmsmith.call.caller import Caller
from gemmsmith.call.outputs import separated
from gemmsmith.core import dtypes
from gemmsmith.core.choices import Pin
from gemmsmith.core.view import Device, View, dense_strides
from gemmsmith.runtime import driver
from gemmsmith.runtime.native import compiler, launcher
from gemmsmith.runtime.native.builder import POINTER, Builder
from support import fake_cublas
from support.fake_driver import context_of
from support.products import assert_exact, reference, small_integers

pytest.importorskip("llvmlite")
CUDA = Device("cuda", 0)


def array(shape, dtype, place):
    return gs.Array(View((1 + place) << 36, shape, dense_strides(shape), dtypes.named(dtype), CUDA))


def on_host(values):
    """The fake cuBLAS computes on the host's memory."""
    strides = tuple(step // values.itemsize for step in values.strides)
    return gs.Array(View(values.ctypes.data, values.shape, strides, dtypes.named(values.dtype.name), CUDA))


def without_llvmlite():
    return mock.patch.object(compiler, "available", lambda: False)


@pytest.fixture
def cublas(fake):
    stand_in = fake_cublas.FakeCublas()
    session = library.Session(library.declare(stand_in), driver.context(0), fake.library.cuCtxGetCurrent)
    with mock.patch.object(library, "session_for", lambda gpu: session):
        yield stand_in


def launches(fake, shapes, dtype, pin, numbers):
    """Of three runs on changing addresses, numbers and streams."""
    plan = gs.plan(*(array(x, dtype, 0) for x in shapes[:2]), array(shapes[2], dtype, 1), **numbers, **pin)
    scratch = mock.patch("gemmsmith.call.prepared.borrow", lambda *given: (None, 1 << 44))
    del fake.launches[:]
    for turn in range(3):
        a, b, c, out = (array(x, dtype, 4 * turn + place) for place, x in enumerate([*shapes, shapes[2]]))
        with scratch:
            plan(a, b, c, out=out, stream=turn, **{name: x * (1 + turn) for name, x in numbers.items()})
    return len(plan.steps), list(fake.launches)


@pytest.mark.parametrize(
    ("shapes", "dtype", "pin", "numbers", "count"),
    [
        (
            [(16, 1027), (1027, 64), (16, 64)],
            "float16",
            {"kernel": "gemm", "knobs": {"parts": 2}},
            (2.5, -0.75),
            3,
        ),
        ([(5, 7), (7, 3), (5, 3)], "complex64", {"kernel": "plain"}, (2 - 1j, 0.5j), 1),
        ([(5, 7), (7, 3), (5, 3)], "int32", {"kernel": "plain"}, (-3, 7), 1),
        (
            [(2, 1, 2, 1, 2, 8, 8), (3, 1, 3, 1, 8, 8), (2, 3, 2, 3, 2, 8, 8)],
            "float16",
            {"kernel": "gemm"},
            (2, 3),
            4,
        ),
    ],
    ids=["repack and split K", "complex numbers", "integers", "batch loop"],
)
def test_it_launches_what_python_does(fake, shapes, dtype, pin, numbers, count):
    case = fake, shapes, dtype, pin, dict(zip(("alpha", "beta"), numbers, strict=True))
    with mock.patch("gemmsmith.planner.steps._bind_steps", side_effect=AssertionError):
        native = launches(*case)
    with without_llvmlite():
        assert launches(*case) == native
    assert len(native[1]) >= 3 * count
    assert fake.thread.contexts == [0]


def test_a_program_has_its_numbers_and_takes_only_addresses(fake):
    a, b, bias, out = (array(x, "int32", n) for n, x in enumerate([(5, 7), (7, 3), (3,), (5, 3)]))
    call = parse_call("matmul", a, b, alpha=-3, bias=bias, impl="tile")
    prepared, values = Caller(1).prepare(adopt(call), None)
    program = prepared.program(values)
    assert program.buffers == ("a", "b", "bias", "out", "scratch")
    assert (
        launcher.load().call(program.address, 9, (ctypes.c_uint64 * 5)(*(n << 36 for n in range(1, 6)))) == 0
    )
    gs.matmul(a, b, alpha=-3, bias=bias, out=out, stream=9, impl="tile")
    assert fake.launches[0] == fake.launches[1]
    with fake.own_context():
        status = launcher.load().call(program.address, 9, (ctypes.c_uint64 * 5)())
    assert "primary context" in str(program.failure(status))
    assert len(fake.launches) == 2


def test_an_address_in_a_tensor_map_needs_no_second_slot(fake):
    a, b, c = (array(x, "float16", n) for n, x in enumerate([(16, 1027), (1027, 64), (16, 64)]))
    call = parse_call("matmul", a, b, c, alpha=2.5, beta=2)._replace(pin=Pin("gemm", (("parts", 2),)))
    prepared, values = Caller(1).prepare(adopt(call), None)
    program = prepared.program(values)
    assert program.takes_plain_values
    assert (
        launcher.load().call(program.address, 0, (ctypes.c_uint64 * 5)(*(n << 36 for n in range(1, 6)))) == 0
    )
    assert {address >> 36 for (address,) in fake.called("cuTensorMapReplaceAddress")} <= {1, 2, 3, 4, 5}
    assert fake.called("cuTensorMapReplaceAddress")


def test_a_program_of_several_outputs(fake):
    def both(x):
        return x, -x

    a, b, *out = (array((8, 8), "float32", n) for n in range(4))
    call, _ = separated(parse_call("matmul", a, b, alpha=2, epilogue=both, impl="tile", takes_outputs=True))
    prepared, values = Caller(1).prepare(adopt(call), None)
    program = prepared.program(values)
    assert len(program.buffers) == 5
    assert (
        launcher.load().call(program.address, 0, (ctypes.c_uint64 * 5)(*(n << 36 for n in range(1, 6)))) == 0
    )
    first, fake.launches = fake.launches, []
    with mock.patch.object(Library, "scratch", lambda *given: (None, 5 << 36)):
        gs.matmul(a, b, alpha=2, epilogue=both, impl="tile", out=tuple(out))
    assert first == fake.launches != []


@pytest.mark.parametrize(
    ("dtype", "alpha", "beta"),
    [("float32", 2, -3), ("float64", 0.5, 1), ("complex64", 2 - 1j, 3j), ("complex128", 1j, -2)],
)
def test_cublas_is_called_natively(fake, cublas, dtype, alpha, beta):
    rng = np.random.default_rng(0)
    a, b, c = (small_integers(rng, shape, dtype) for shape in [(2, 1, 3, 4), (2, 5, 4, 3), (2, 5, 3, 3)])
    expected, out = reference(a, b, c, alpha, beta), on_host(c)
    with mock.patch("gemmsmith.planner.steps._bind_steps", side_effect=AssertionError):
        gs.plan(on_host(a), on_host(b), out, out=out, alpha=alpha, beta=beta, impl="cublas")(
            on_host(a), on_host(b), out, out=out
        )
    assert_exact(c, expected)
    assert [(x.batch, x.math_mode, x.workspace) for x in cublas.calls] == [(5, 16, (0, 0))] * 2
    assert (len(cublas.handles), fake.thread.capture_mode, fake.thread.contexts) == (1, 0, [0])


def test_threads_never_share_a_handle_and_a_failure_frees_it(fake, cublas):
    a, outs = np.eye(4, dtype=np.float32), np.full((3, 4, 4), np.nan, np.float32)
    plan = gs.plan(x := on_host(a), x, out=on_host(outs[0]), alpha=2, impl="cublas")
    cublas.status = 13
    with pytest.raises(gs.DeviceError, match=r"cublasGemmEx.*EXECUTION_FAILED"):
        plan(x, x, out=on_host(outs[0]))
    cublas.status, together, usual = 0, threading.Barrier(3), cublas._batched
    cublas._batched = lambda *arguments: (together.wait(30), usual(*arguments))[1]
    threads = [
        threading.Thread(target=plan, args=(x, x), kwargs={"alpha": 2 + n, "out": on_host(out)})
        for n, out in enumerate(outs)
    ]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert_exact(outs, np.stack([2 * a, 3 * a, 4 * a]).astype(np.float64))
    assert len({call.handle for call in cublas.calls}) == len(cublas.handles) == 3


def test_a_failure_names_its_kernel_and_stops_the_plan(fake):
    a, b = array((16, 1027), "float16", 0), array((1027, 64), "float16", 1)
    plan = gs.plan(
        a, b, c := array((16, 64), "float16", 2), alpha=2.5, beta=2, kernel="gemm", knobs={"parts": 2}
    )
    fake.failures["cuLaunchKernelEx"] = 719
    with driver.context(1), pytest.raises(gs.DeviceError, match=r"launching \w+ failed with .*LAUNCH_FAILED"):
        plan(a, b, c)
    assert [launch.context for launch in fake.launches] == [context_of(0)]
    assert fake.thread.contexts == [0]


@pytest.mark.parametrize("version", ["0.43.0", "0+unknown"])
def test_an_old_llvmlite_is_left_alone(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "llvmlite", mock.Mock(__version__=version))
    assert launcher._load.__wrapped__() is None


def test_a_call_keeps_its_code_when_another_threads_copy_is_the_cached_one(monkeypatch):
    engines, usual = [], compiler.Kernel
    monkeypatch.setattr(
        compiler, "Kernel", lambda x, *rest: engines.append(weakref.ref(x)) or usual(x, *rest)
    )
    call = compiler._load.__wrapped__(launcher.Launcher(), compiler.processor()).call
    gc.collect()
    assert engines[0]() is not None
    del call
    gc.collect()
    assert engines[0]() is None


def test_variables_have_the_untyped_pointers_that_every_llvmlite_writes_correctly():
    code = Builder([POINTER])
    code.variable(code.parameters[0]).get()
    assert "*" not in code.finish()
