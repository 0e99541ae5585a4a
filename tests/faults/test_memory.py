"""Faults of addressing, aliasing and allocation that other libraries have shipped."""

import contextvars
import mmap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import CARD_PATHS, DISTINCT_PATHS, on_paths
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    reference,
    small_integers,
)

# Where dispatch chooses. `test_every_kernel.py` has each kernel, and the other generations.
on_one_generation = on_paths("cpu", "sm_90a", "fake-cublas", *CARD_PATHS)


@pytest.fixture
def rng():
    return np.random.default_rng(2)


class Producer:
    """Shows nothing of an array but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __dlpack__(self):
        """Lets the class be recognised. Each instance has the array's own."""


@on_one_generation
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_store_does_not_pass_the_edge(path, rng, dtype):
    rows = 9 if path.is_slow else 300
    a, b = small_integers(rng, (rows, 16), dtype), laid_out(small_integers(rng, (16, 13), dtype), "padded")
    out = laid_out(poisoned((rows, 13), dtype), "padded")
    assert_exact(path.matmul(a, b, out=out), reference(a, b))
    assert_surroundings_intact(out)


@on_one_generation
def test_empty_sizes(path):
    a, b, c = np.ones((3, 0), np.float16), np.ones((0, 8), np.float16), np.arange(8, dtype=np.float16)
    assert_exact(path.matmul(a, b, alpha=np.inf, out=poisoned((3, 8), "float16")), np.zeros((3, 8)))
    assert_exact(path.matmul(a, b, c, beta=2), np.tile(2 * c, (3, 1)))
    for shapes in [
        ((0, 4), (4, 2)),
        ((3, 4), (4, 0)),
        ((0, 3, 4), (4, 2)),
        ((0, 3, 4), (1, 4, 2)),
        ((0,), (0,)),
    ]:
        a, b = (np.ones(shape, np.float16) for shape in shapes)
        assert_exact(path.matmul(a, b), a @ b, "float16")


@on_paths(*DISTINCT_PATHS)
def test_negative_strides_come_through_dlpack(path, rng):
    a, b = small_integers(rng, (6, 8), "float32")[:, ::-1], small_integers(rng, (8, 4), "float32")
    assert_exact(path.matmul(Producer(path.put(a)), b), reference(a, b))


def test_a_broadcast_is_not_expanded_on_the_host():
    a, b = np.ones((3, 64, 64), np.float32), np.ones((4096, 3, 64, 1), np.float32)
    gs.matmul(a, b)
    tracemalloc.start()
    result = gs.matmul(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result == 64).all()
    assert peak < 7 << 20


@on_paths(*CARD_PATHS)
def test_a_broadcast_is_not_expanded_on_the_card(path):
    torch = pytest.importorskip("torch")
    a, b = torch.ones(3, 64, 64, device="cuda"), torch.ones(4096, 3, 64, 1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = gs.matmul(a, b, impl=path.impl)
    assert torch.cuda.max_memory_allocated() - before < 7 << 20
    assert (result == 64).all()


@on_one_generation
@pytest.mark.parametrize("planned", [False, True])
def test_alignment_is_not_assumed_from_an_earlier_call(path, rng, planned):
    size = 16 if path.is_slow else 256
    aligned = [small_integers(rng, (size, size), "float16") for _ in range(4)]
    call = gs.plan(*map(path.put, aligned[:3]), out=path.put(aligned[3]), impl=path.impl) if planned else None
    for shifted in (None, 0, 1, 2, 3):
        a, b, c, out = (laid_out(x, "shifted" if i == shifted else "dense") for i, x in enumerate(aligned))
        assert_exact(path.matmul(a, b, c, out=out, call=call), reference(a, b, c))


@on_paths(*DISTINCT_PATHS)
def test_a_plan_does_not_assume_that_its_bias_stays_aligned(path, rng):
    size = 16 if path.is_slow else 256
    a, bias = small_integers(rng, (size, size), "float16"), small_integers(rng, (size,), "float16")
    plan = gs.plan(path.put(a), path.put(a), bias=path.put(bias), impl=path.impl)
    for layout in ("dense", "shifted"):
        assert_exact(path.matmul(a, a, bias=laid_out(bias, layout), call=plan), reference(a, a, bias))


@on_one_generation
def test_out_may_be_an_input(path, rng):
    a = np.array([[1, 2], [3, 4]], np.float32)
    assert_exact(path.matmul(a, a, out=a), [[7, 10], [15, 22]])
    a = small_integers(rng, (19, 19) if path.is_slow else (999, 999), "float32")
    expected = reference(a, a)
    assert_exact(path.matmul(a, a, out=a), expected)


@on_paths(*DISTINCT_PATHS)
def test_out_may_overlap_an_input_in_part(path, rng):
    b = small_integers(rng, (24, 24), "float32")
    # The first call overlaps nothing, and leaves a plan that the others find.
    for first_row in (24, 23, 1):
        rows = small_integers(rng, (48, 24), "float32")
        a, out = rows[:24], rows[first_row : first_row + 24]
        expected = reference(a, b)
        assert_exact(path.matmul(a, b, out=out), expected)
    for c_of in (np.transpose, lambda out: out[0]):
        out = small_integers(rng, (24, 24), "float32")
        expected = reference(b, b, c_of(out))
        assert_exact(path.matmul(b, b, c_of(out), out=out), expected)


@on_one_generation
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_an_update_in_place_reaches_the_callers_array(path, rng, layout):
    size = 16 if path.is_slow else 256
    a, c = (laid_out(small_integers(rng, (size, size), "float16"), layout) for _ in range(2))
    expected = reference(a, a, c)
    path.matmul(a, a, c, out=c)
    assert_exact(c, expected)


@on_paths("cpu", "sm_90a", "fake-cublas")
def test_offsets_do_not_wrap_on_the_host(path, rng):
    # Only the pages that are touched take memory.
    a = np.ndarray((3, 64), np.int8, mmap.mmap(-1, 2**31 + 64), strides=(2**30, 1))
    a[...] = small_integers(rng, (3, 64), "int8")
    b = small_integers(rng, (64, 8), "int8")
    assert_exact(path.matmul(a, b), reference(a, b))


@on_paths(without="card")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_offsets_in_c_and_out_do_not_wrap_on_the_host(path, rng, dtype, tmp_path):
    step = 2**30 * np.dtype(dtype).itemsize
    # The file is nearly all holes.
    memory = np.memmap(tmp_path / "holes", np.uint8, "w+", shape=2 * step + 4096)
    (tmp_path / "holes").unlink()
    a, c = (np.ndarray((3, 3, 64), dtype, memory, at, (step, 256, step >> 30)) for at in (0, 2048))
    a[...], c[...] = (small_integers(rng, a.shape, dtype) for _ in range(2))
    b = small_integers(rng, (64, 64), dtype)
    # The long stride is that of the batch, and then that of the rows.
    for x, y in ((a, c), (a[:, 0], c[:, 0])):
        expected = reference(x, b, y)
        assert_exact(gs.matmul(x, b, y, out=y, impl=path.impl), expected)


@on_paths(*CARD_PATHS)
def test_offsets_do_not_wrap_on_the_card(path, rng):
    torch = pytest.importorskip("torch")
    values, b = small_integers(rng, (3, 64), "int8"), small_integers(rng, (64, 8), "int8")
    a = torch.empty(2**31 + 64, dtype=torch.int8, device="cuda").as_strided((3, 64), (2**30, 1))
    assert_exact(path.matmul(a.copy_(path.put(values)), b), reference(values, b))

    tall, wide = small_integers(rng, (65544, 8), "float16"), small_integers(rng, (8, 32768), "float16")
    out = torch.full((65544, 32768), torch.nan, dtype=torch.float16, device="cuda")
    gs.matmul(path.put(tall), path.put(wide), out=out, impl=path.impl)
    assert not out.isnan().any()
    assert_exact(out[-9:].cpu().numpy(), reference(tall[-9:], wide))


@on_paths("cpu", "fake-cublas", *CARD_PATHS)
@pytest.mark.parametrize("count", [65535, 65536, 163837])
def test_a_batch_is_not_limited_by_a_grid_axis(path, rng, count):
    a, b = small_integers(rng, (count, 2, 4), "float32"), small_integers(rng, (count, 4, 3), "float32")
    assert_exact(path.matmul(a, b, out=poisoned((count, 2, 3), "float32")), reference(a, b))


@on_paths(*DISTINCT_PATHS, "card-default")
def test_threads_share_no_scratch(path):
    rounds, size = (2, 5) if path.is_slow else (50, 72)

    def work(value):
        # Mixed types and an overlapping `out` both need scratch.
        for _ in range(rounds):
            a = gs.array(np.full((size, size), value, np.float32), device=path.machine.device)
            b = gs.array(np.ones((size, size), np.float16), device=path.machine.device)
            assert (gs.matmul(a, b, alpha=value, out=a, impl=path.impl).numpy() == size * value**2).all()

    with ThreadPoolExecutor(12) as pool:
        for job in [pool.submit(contextvars.copy_context().run, work, value) for value in range(2, 14)]:
            job.result()
