"""The arguments that reach cuBLAS, as a fake one sees them. The tests of products check their results."""

import logging
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.cublas import library
from gemmsmith.core.view import CPU
from gemmsmith.dispatch.families import restore
from gemmsmith.planner.algorithm import Candidate, Refusal
from gemmsmith.runtime.gpu import gpu_for
from support import fake_cublas
from support.products import assert_exact, laid_out, reference, small_integers


@pytest.fixture
def fake():
    with gs.simulate("sm_90a") as simulation, fake_cublas.installed() as cublas:
        cublas.instructions = simulation.instructions
        yield cublas


def numbers(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [small_integers(rng, shape, dtype) for shape in shapes]


def estimate(a, b):
    return gs.explain(a, b, impl="cublas").candidates[0].microseconds


@pytest.mark.parametrize("layouts", list(np.ndindex(2, 2, 2)), ids=str)
def test_transposed_views_are_never_copied(fake, layouts):
    values = [*numbers((3, 5), (5, 7), dtype="bfloat16"), *numbers((3, 7))]
    a, b, c = (laid_out(x, ("padded", "transposed")[how]) for x, how in zip(values, layouts, strict=True))
    assert_exact(gs.matmul(a, b, c, alpha=2, beta=3, out=c, impl="cublas"), reference(*values, 2, 3))
    (call,) = fake.calls
    assert sorted(call.addresses) == sorted(x.ctypes.data for x in (a, b, c))
    assert not fake.instructions


def test_a_conjugate_is_copied_only_if_it_is_not_also_transposed(fake):
    torch = pytest.importorskip("torch")
    a, b = numbers((4, 4), (4, 4), dtype="complex64")
    assert_exact(gs.matmul(a, torch.from_numpy(b).mH, impl="cublas"), reference(a, b.conj().T))
    assert (fake.calls[0].operations, fake.instructions) == ("CN", {})
    assert_exact(gs.matmul(a, torch.from_numpy(b).conj(), impl="cublas"), reference(a, b.conj()))
    assert "repacks b" in str(gs.explain(a, torch.from_numpy(b).conj(), impl="cublas"))


def test_the_longest_batch_axis_is_one_call_and_broadcasts_are_zero_strides(fake):
    a, b = numbers((2, 1, 3, 4), (2, 5, 4, 3))
    assert_exact(gs.matmul(a, b, impl="cublas"), reference(a, b))
    assert [call.batch for call in fake.calls] == [5, 5]
    assert not fake.instructions


def test_math_is_never_narrowed(fake, monkeypatch):
    (a,) = numbers((4, 4))
    gs.plan(a, a, impl="cublas")(a, a)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    for x in (a, a.astype(np.float16)):
        gs.plan(x, x, impl="cublas")(x, x)
    assert [(call.compute, call.math_mode) for call in fake.calls] == [(68, 16), (69, 16), (68, 16)]


def test_every_call_has_our_workspace_and_one_handle_serves_them_all(fake):
    small, long = numbers((4, 4), (4, 512))
    for a in (small, long, small):
        assert_exact(gs.matmul(a[:, ::-1], a.T, impl="cublas"), reference(a[:, ::-1], a.T))
    assert [call.workspace[1] for call in fake.calls] == [0, 4 << 20, 0]
    assert len(fake.handles) == 1


def test_a_new_stream_gets_the_workspace_again(fake):
    handle = library.Handle(library.declare(fake))
    for stream in (0, 7):
        handle.bind(stream, 512, 64)
        assert fake.handles[0].workspace == (512, 64)


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (13, gs.DeviceError, "EXECUTION_FAILED"),
        (3, gs.OutOfMemoryError, "allocate"),
        (1, gs.UnavailableError, "update the NVIDIA driver"),
    ],
)
def test_a_failure_is_reported(fake, status, error, words):
    fake.status = status
    with pytest.raises(error, match=f"cublasGemmEx.*{words}"):
        gs.matmul(*numbers((2, 2), (2, 2)), impl="cublas")


@pytest.mark.parametrize(
    ("dtype", "k", "options", "words"),
    [
        ("int32", 4, {}, "only int8 by int8"),
        ("int8", 5, {}, "multiples of 4"),
        ("int8", 2**17, {}, "below 2\\^17"),
        ("float32", 4, {"batch_invariant": True}, "not batch invariant"),
    ],
)
def test_what_it_cannot_serve_is_refused(fake, dtype, k, options, words):
    with pytest.raises(gs.ArgumentError, match=words):
        gs.matmul(np.ones((4, k), dtype), np.ones((k, 4), dtype), impl="cublas", **options)


@pytest.mark.parametrize(
    ("routine", "other"), [("cublasSetStream_v2", (6, 256, 32)), ("cublasSetWorkspace_v2", (5, 512, 32))]
)
def test_a_handle_is_bound_again_after_an_interrupt(routine, other):
    functions = defaultdict(lambda: mock.Mock(return_value=0))
    handle = library.Handle(functions)
    handle.bind(5, 256, 32)
    first, functions[routine].side_effect = functions[routine].call_args, [KeyboardInterrupt, 0]
    with pytest.raises(KeyboardInterrupt):
        handle.bind(*other)
    handle.bind(5, 256, 32)
    assert functions[routine].call_args == first


def test_the_routine_and_its_arguments_are_logged(fake, caplog):
    with caplog.at_level(logging.DEBUG, "gemmsmith"):
        gs.matmul(*numbers((3, 5), (5, 7)), alpha=2, impl="cublas")
    assert "cublasGemmEx(0, 0, 7, 3, 5, " in caplog.text


def test_it_is_restored_only_by_its_own_name_and_knobs(fake):
    problem, gpu = gs.explain(*numbers((2, 2), (2, 2))).problem, gpu_for(CPU)
    assert isinstance(restore("cublas", problem, gpu, "gemm", {}), Candidate)
    assert isinstance(restore("cublas", problem, gpu, "gemm", {"algorithm": 3}), Refusal)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "dtype", "measured"),
    [
        ((), 4096, 4096, 4096, "float16", 206),
        ((), 1, 14336, 4096, "float16", 43),
        ((), 4095, 4097, 4093, "float16", 969),
        ((), 4096, 4096, 4096, "float32", 2638),
        ((30000,), 16, 32, 32, "float16", 93.8),
        ((163837,), 2, 3, 4, "float32", 306),
    ],
)
def test_estimates_are_near_an_h100s_times(batch, m, n, k, dtype, measured):
    with gs.simulate("sm_90a", multiprocessors=132), fake_cublas.installed():
        a, b = np.empty((*batch, m, k), dtype), np.empty((*batch, n, k), dtype)
        assert estimate(a, b.mT) == pytest.approx(measured, rel=0.15)
