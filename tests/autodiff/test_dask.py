"""Products of Dask's arrays: lazy, exact over any blocks, and within a cluster's memory."""

import os
import subprocess
import sys

import numpy as np
import pytest

import gemmsmith as gs
from support.contractions import draw, small_integers

dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
RANDOM = np.random.default_rng(0)
A, B, C = (small_integers(RANDOM, shape, "float32") for shape in ((2, 9, 11), (11, 7), (9, 7)))
LAZY_A, LAZY_B = da.from_array(A, (1, 4, 3)), da.from_array(B, (5, 4))


@pytest.fixture(autouse=True)
def on_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_lazily_equal(found, wanted):
    assert isinstance(found, da.Array) and (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_array_equal(found.compute(), wanted, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: gs.matmul(
            a, b, C, alpha=2, beta=-1, bias=b[0], epilogue=lambda x, y: abs(x) + y, epilogue_args=[3]
        ),
        lambda a, b: gs.matmul(a, B, scale_a=C[:, :1], scale_b=C[0], alpha=b[0, 0], out_dtype="float16"),
        lambda a, b: gs.matmul(a, b[:, 0], scale_b=2, scale_a=C[:, :1]),
        lambda a, b: gs.matmul(B[:, 1], b[:, 0]),
        lambda a, b: gs.matmul(a[:, None, :1], gs.conj(1j * a).T),
        lambda a, b: gs.matmul(a[..., :0], b[:0], bias=1),
        lambda a, b: gs.matmul(a.astype("int8"), b.astype("int8"), epilogue="relu", out_dtype="int8"),
        lambda a, b: gs.gram(a + 1j * a[::-1], C[:, :1], alpha=-1),
        lambda a, b: gs.tensordot(a, b, 1, epilogue="relu"),
        lambda a, b: gs.einsum("bij,jk,ik->kb", a, b, C, bias=1, epilogue="relu"),
    ],
)
def test_blocks_give_what_whole_arrays_do(call):
    assert_lazily_equal(call(LAZY_A, LAZY_B), call(A, B))


def test_random_subscripts_follow_numpy():
    for seed in range(15):
        case = draw([seed, 5], ("float32", "float64"))
        found = gs.einsum(case.subscripts, *(da.from_array(x, 3) for x in case.operands))
        assert_lazily_equal(found, case.exact().astype(np.result_type(*case.operands)))


def test_the_sum_is_rounded_once():
    ones = da.ones(2051, dtype="float16", chunks=2049)
    assert gs.matmul(ones, ones, bias=-2048).compute() == 3


def test_nothing_runs_before_compute_and_a_bad_call_is_refused_at_once():
    failing = da.from_delayed(dask.delayed(lambda: 1 / 0)(), (7, 7), float)
    assert gs.gram(gs.einsum("ij,jk", gs.matmul(failing, failing, alpha=failing[0, 0]), failing)).shape == (
        7,
        7,
    )
    for options in ({"c": A}, {"precision": "half"}, {"alpha": 1j}):
        with pytest.raises(gs.Error):
            gs.matmul(failing, failing, **options)


def test_gram_multiplies_only_the_lower_blocks(monkeypatch):
    from gemmsmith.autodiff import dask as binding

    runs, run = [], binding.run
    monkeypatch.setattr(binding, "run", lambda call: runs.append(call) or run(call))
    assert_lazily_equal(gs.gram(da.from_array(C, (3, 7))), C @ C.T)
    assert len(runs) == 6


def test_the_halves_of_a_gram_agree():
    x = RANDOM.standard_normal((21, 80)).view(complex)
    found = gs.gram(da.from_array(x, (11, 30)) + 1).compute()
    np.testing.assert_allclose(found, (x + 1) @ (x + 1).conj().T, atol=1e-12)
    assert (found == found.conj().T).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda row: gs.matmul(row, B, bias=B[0]),
        lambda row: gs.matmul(row.T, C[:1]),
        lambda row: gs.matmul(row[:, None], np.stack([B, B])),
        lambda row: gs.einsum("ij,ij->i", row, A[0]),
    ],
)
def test_a_filter_may_leave_one_row_among_empty_chunks(call):
    assert_lazily_equal(call(da.from_array(A[0, :1], ((0, 1, 0), 4))), call(A[0, :1]))


def test_chunks_of_unknown_size_are_computed():
    lazy, kept = LAZY_B[LAZY_B[:, 0] > 0], B[B[:, 0] > 0]
    for found in (gs.tensordot(lazy, lazy, (0, 0)), gs.einsum("ki,kj", lazy, kept), gs.gram(lazy.T)):
        np.testing.assert_array_equal(found, kept.T @ kept, strict=True)


def test_what_blocks_cannot_serve_is_computed():
    square = da.from_array(C[:7], 3)
    np.testing.assert_array_equal(gs.matmul(gs.triangular(square), C.T), np.tril(C[:7]) @ C.T, strict=True)
    np.testing.assert_array_equal(gs.matmul(LAZY_A, LAZY_B, out=np.empty((2, 9, 7), "f4")), A @ B)


CLUSTER = """
import dask.array as da, numpy as np, gemmsmith as gs
from dask.distributed import Client, LocalCluster

ROWS, BLOCKS, LIMIT = 1 << 15, 100, 400 << 20

def block(block_id=None):
    return np.broadcast_to(np.arange(16.0) + block_id[0] % 3, (ROWS, 16)).copy()

if __name__ == "__main__":
    x = da.map_blocks(block, chunks=((ROWS,) * BLOCKS, (16,)), meta=np.empty((0, 0)))
    y = x + 1
    assert x.nbytes >= LIMIT
    rows = np.arange(16.0) + np.arange(BLOCKS)[:, None] % 3
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": LIMIT, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        workers = set(client.nthreads())
        product = gs.matmul(x.T, y, bias=-1e8, epilogue="relu")
        found = da.compute(product, gs.gram(x.T), gs.einsum("ki,kj->ji", x, y))
        # One that passed its limit would have been replaced.
        assert set(client.nthreads()) == workers and len(workers) == 2
    exact = ROWS * rows.T @ (rows + 1)
    assert (found[0] == np.maximum(exact - 1e8, 0)).all() and (found[2] == exact.T).all()
    assert (found[1] == ROWS * rows.T @ rows).all()
"""


def test_two_worker_processes_with_less_memory_than_the_operands(tmp_path):
    pytest.importorskip("distributed")
    (script := tmp_path / "cluster.py").write_text(CLUSTER)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "DASK_TEMPORARY_DIRECTORY": str(tmp_path),
    }
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=240)
