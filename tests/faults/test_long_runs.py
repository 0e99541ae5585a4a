"""A process that keeps meeting new shapes neither keeps compiling nor keeps growing, and stays right."""

import gc
import sys
from contextlib import nullcontext

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.autodiff import entry
from support.planning import idle_gpu
from support.products import assert_exact, dtype_of, small_integers


@pytest.mark.parametrize(
    ("dtype", "n", "k"), [("int8", 4096, 4096), ("float16", 50257, 768), ("float8_e4m3fn", 768, 3072)]
)
def test_ever_new_m_needs_few_kernels(dtype, n, k):
    """Those of the ladder. Learnt tilings follow M more closely."""
    # No page of these is touched.
    x, w = (np.empty((rows, k), dtype_of(dtype)) for rows in (16384, n))
    with idle_gpu() as gpu:
        for m in np.unique(np.geomspace(9, 16384, 60).astype(int)):
            gs.plan(x[:m], w.T, impl="tile")
        assert 2 <= len(gpu.keys) <= 10
        # A matrix-vector kernel keeps its few rows in registers, so their number is compiled in.
        for m in range(1, 9):
            gs.plan(x[:m], w.T, impl="tile")
        assert len(gpu.keys) <= 18


def test_a_layer_needs_a_bounded_number_of_learnt_kernels():
    x, w = (np.empty((rows, 4096), dtype_of("bfloat16")) for rows in (16384, 4096))
    with idle_gpu() as gpu:
        for m in np.unique(np.geomspace(1, 16384, 600).astype(int)):
            gs.plan(x[:m], w.T, impl="tile")
    assert 10 <= len(gpu.keys) <= 100


def live_blocks():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.parametrize(("where", "count"), [(nullcontext, 600), (idle_gpu, 200)])
def test_ever_new_shapes_leave_nothing_on_the_host(monkeypatch, where, count):
    monkeypatch.setattr(entry.CALLER._known, "capacity", 16)
    entry.CALLER.forget()
    a, b = np.ones((2 * count + 100, 40), np.float16), np.ones((40, 40), np.float16)
    with where():
        for m in range(100, 2 * count + 100):
            if m == count + 100:
                before = live_blocks()
            gs.matmul(a[:m], b)
        # One remembered plan is about a hundred blocks.
        assert live_blocks() - before < 2 * count


@pytest.mark.gpu
def test_100000_calls_of_changing_shapes_leave_nothing_on_the_card_or_the_host():
    torch = pytest.importorskip("torch")
    # The odd K needs scratch for aligned copies.
    x, w = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in ((400, 1001), (1001, 264)))
    stacks = [x[:m] for m in range(200, 400)]

    def usage_after(rounds):
        for _ in range(rounds):
            for stack in stacks:
                result = gs.matmul(stack, w, impl="tile")
        assert (result == 1001).all()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), live_blocks()

    (*card_before, host_before), (*card, host) = usage_after(3), usage_after(500)
    assert card == card_before
    assert host - host_before < 1000


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "batch", "m", "k"),
    [
        ("bfloat16", (), 1024, 1024),
        ("float16", (), 300, 999),
        ("float16", (), 24, 4096),
        ("bfloat16", (), 1, 2048),
        ("float32", (), 1024, 1024),
        ("float16", (3000,), 32, 32),
        ("float32", (100_000,), 3, 3),
    ],
)
def test_each_product_of_a_queued_chain_sees_the_one_before(dtype, batch, m, k):
    """Kernels may start before their predecessors end, and here each overwrites what that one reads."""
    values, links = small_integers(np.random.default_rng(0), (*batch, m, k), dtype), 200
    x, y, shift = (gs.array(each, dtype, "cuda") for each in (values, -values, np.roll(np.eye(k), 1, 1)))
    large = gs.array(np.ones((4096, 4096), np.float32), device="cuda")
    for a, b in ((x, shift), (large, large)):
        gs.matmul(a, b, impl="tile", precision="native" if a is large else None)
    # These keep the card busy until the whole chain waits behind them.
    for _ in range(8):
        gs.matmul(large, large, impl="tile", precision="native")
    for _ in range(links):
        x, y = gs.matmul(x, shift, out=y, impl="tile"), x
    assert_exact(x.numpy(), np.roll(values, links, -1))
