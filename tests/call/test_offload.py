"""`device="cuda"`: host arrays through a GPU in panels."""

from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.call import offload
from gemmsmith.core.view import Device
from gemmsmith.runtime import memory, transfers
from support import fake_cublas, working_driver
from support.contractions import laid_out, small_integers
from support.planning import idle_gpu

RANDOM = np.random.default_rng(0)
A, B, C = (small_integers(RANDOM, shape, "float32") for shape in ((2, 150, 1100), (1100, 260), (150, 260)))


@pytest.fixture(params=["host", pytest.param("card", marks=pytest.mark.gpu)])
def small_gpu(request, monkeypatch):
    """One with room for 128 x 512 panels. Without a card, the CPU runs their products."""
    monkeypatch.setattr(offload, "BUDGET", 16 * 128 * 512 * 4)
    monkeypatch.setattr(transfers, "PIECE_BYTES", 50_000)
    monkeypatch.setattr(transfers, "_idle", type(transfers._idle)(list))
    if request.param == "host":
        prepared = offload.Prepared
        monkeypatch.setattr(offload, "Prepared", lambda call, library, gpu: prepared(call, library, None))
        monkeypatch.setattr(offload, "_prepared", type(offload._prepared)())
        monkeypatch.setattr(offload, "simulation", lambda: True)
        monkeypatch.setattr(offload, "gpu_for", lambda device: mock.sentinel.gpu)
        mock.sentinel.gpu.simulated = True


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (A, B, {"c": C, "alpha": 2, "beta": -1, "bias": C[0], "epilogue": "relu", "out_dtype": "float16"}),
        (A[0, ::-1].astype(">f4"), np.asfortranarray(B), {"scale_a": C[:, :1], "scale_b": 2}),
        (A[0], B, {"scale_a": C[:, :9], "scale_b": C[:9, :3]}),
        (A[0, 0], B, {"epilogue": lambda x, y: x * y, "epilogue_args": [C[1]]}),
        (A.astype("int8"), B.astype("int8"), {"epilogue": lambda x: x % 3}),
        (A[0] + 1j * A[1], gs.conj(1j * B), {}),
        (gs.symmetric(A[0, :, :150]), C, {"c": C}),
        (A[0], gs.quantize(B.T, "int8").T, {"batch_invariant": True}),
        (np.broadcast_to(A[0, 0], (150, 1100)), B, {"batch_invariant": True}),
        (A[..., :0], B[:0], {"c": C}),
        (A[:, :0], B, {}),
    ],
)
def test_panels_give_what_the_whole_product_does(small_gpu, a, b, options):
    found, wanted = gs.matmul(a, b, **options, device="cuda"), gs.matmul(a, b, **options)
    assert type(found) is np.ndarray
    # Only decoded weights are not integers.
    np.testing.assert_allclose(found, wanted, atol=1e-4 * isinstance(b, gs.Quantized), rtol=0, strict=True)


def test_memory_maps_in_and_out(small_gpu, tmp_path):
    np.save(tmp_path / "a.npy", A[0])
    a = np.load(tmp_path / "a.npy", "r")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f4", (150, 150), fortran_order=True)
    out[...] = 1
    assert gs.gram(a, out, out=out, device="cuda") is out
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), A[0] @ A[0].T + 1)


def test_each_task_of_dask_streams_its_blocks(small_gpu):
    lazy = pytest.importorskip("dask.array").from_array(A, (1, 100, 600))
    found = gs.gram(lazy, epilogue="relu", device="cuda").compute(scheduler="threads")
    np.testing.assert_array_equal(found, np.maximum(A @ A.mT, 0))


@pytest.mark.parametrize(("dtype", "alpha"), [("float32", 3), ("complex64", 1), ("complex64", 1j)])
def test_the_halves_of_a_gram_agree(small_gpu, dtype, alpha):
    x = (
        RANDOM.standard_normal((2, 300, 1400)).view(complex) if dtype == "complex64" else B[:600].T / 7
    ).astype(dtype)
    out = np.full((*x.shape[:-1], x.shape[-2]), np.nan, dtype).mT
    gs.gram(x, alpha=alpha, out=out, device="cuda")
    np.testing.assert_allclose(out, alpha * x.astype(complex) @ x.conj().mT, atol=2e-2)
    assert (out == out.conj().mT).all() == (alpha != 1j)


def test_out_may_overlap_an_input(small_gpu):
    b = B.copy()
    gs.matmul(A[0], b, out=b[:150], device="cuda")
    np.testing.assert_array_equal(b, np.vstack([A[0] @ B, B[150:]]))


def test_the_simulator_stands_for_the_gpu(monkeypatch):
    monkeypatch.setattr(offload, "SMALLEST_PANEL", 1)
    a, b = A[0, :9, :200].astype("f2"), B[:200, :8].astype("f2")
    with gs.simulate("sm_90a") as simulation:
        plan = gs.plan(a, b, alpha=2, epilogue="relu", device="cuda")
        np.testing.assert_array_equal(plan(a, b), np.maximum(2 * a @ b, 0))
        assert simulation.instructions and "as 2 products" in str(gs.explain(a, b, device="cuda"))


@pytest.mark.parametrize(
    "sizes",
    [(1, 16384, 16384, 16384), (1, 300000, 300000, 300000), (9000, 700, 5, 90000), (1, 8, 8, 1 << 33)],
)
def test_what_the_gpu_holds_is_bounded_whatever_the_sizes(sizes):
    batch, m, n, k = sizes
    a, b, c = (
        np.lib.stride_tricks.as_strided(C, (batch, x, y), (4 * x * y, 4 * y, 4))
        for x, y in ((m, k), (k, n), (m, n))
    )
    with idle_gpu(), fake_cublas.installed():
        assert 0 < gs.plan(a, b, c, device="cuda").scratch_bytes <= offload.BUDGET


def test_copies_pass_through_pinned_memory(monkeypatch):
    monkeypatch.setattr(transfers, "PIECE_BYTES", 4096)
    monkeypatch.setattr(transfers, "_idle", type(transfers._idle)(list))
    device, back = Device("cuda"), np.full(A.shape[::-1], np.nan, "f4").T
    with working_driver.installed() as driver, transfers.transferring(device) as link:
        allocation = memory.Allocation(device, A.nbytes)
        for array, is_upload in ((laid_out(RANDOM, A), True), (back, False)):
            for copy in link.start(array, allocation.address, is_upload=is_upload):
                copy.result()
        assert 1 < len(driver.blocks) <= 1 + transfers.MOST_THREADS
        transfers._idle.clear()
    np.testing.assert_array_equal(back, A)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "gpu"}, "device must be"),
        ({"stream": 0}, "stream"),
        ({"alpha": 1e300}, "beyond the range"),
        ({"epilogue": lambda x: (x, x)}, "several outputs"),
        ({"c": gs.array(C, requires_grad=True)}, "needs a gradient"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(small_gpu, options, words):
    out = np.full(C.shape, np.nan, "f4")
    with pytest.raises(gs.Error, match=words):
        gs.matmul(A[0], B, **{"device": "cuda", **options}, out=out)
    assert np.isnan(out).all()


def test_the_arrays_own_device_changes_nothing():
    np.testing.assert_array_equal(gs.matmul(A, B, device="cpu"), A @ B)


@pytest.mark.gpu
def test_operands_larger_than_the_free_memory(monkeypatch):
    a, b = (np.ones((8192, 8192), np.float32) for _ in range(2))
    a[:, 0] = b[1] = np.arange(8192) % 7
    changes, count = [], memory._Pool.count
    monkeypatch.setattr(memory, "free_bytes", lambda device: a.nbytes)
    monkeypatch.setattr(memory._Pool, "count", lambda pool, size: changes.append(size) or count(pool, size))
    np.testing.assert_array_equal(gs.matmul(a, b, device="cuda"), 8190 + a[:, :1] + b[1])
    assert 0 < np.cumsum(changes).max() <= a.nbytes * 3 // 4
