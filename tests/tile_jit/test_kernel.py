"""`gs.compile`, and calls of the kernel that it gives."""

import contextvars
import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.machines import card_target
from support.tile_kernels import assert_equal, integers, plain_gemm, poisoned, product

one_target = pytest.mark.targets("sm_90a")
M, N, K = T.dynamic("M, N, K")


def scaler(source=None):
    @T.prim_func
    def scale(x: source or T.Tensor((M, N), "float16"), factor: T.float32, y: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, 32), T.ceildiv(M, 8), threads=32) as (bx, by):
            tile = T.alloc_fragment((8, 32), "float32")
            T.copy(x[by * 8, bx * 32], tile)
            for i, j in T.Parallel(8, 32):
                tile[i, j] *= factor
            T.copy(tile, y[by * 8, bx * 32])

    return scale


@one_target
@pytest.mark.parametrize("out_idx", [-1, [2]])
def test_results_are_allocated_for_each_call(machine, out_idx):
    kernel = gs.compile(scaler(), out_idx=out_idx)
    inputs = [
        integers(shape, "float16", seed) for seed, shape in enumerate([(9, 40), (9, 40), (3, 5), (0, 5)])
    ]
    results = [kernel(machine.put(x), factor=n + 2) for n, x in enumerate(inputs)]
    for n, (x, y) in enumerate(zip(inputs, results, strict=True)):
        assert_equal(machine.get(y), (n + 2) * x)


@one_target
def test_a_copied_kernel_takes_an_operand_whose_mark_changes_nothing(machine):
    kernel, x = copy.deepcopy(gs.compile(scaler(), out_idx=-1)), integers((9, 40), "float16")
    assert_equal(machine.get(kernel(gs.conj(machine.put(x)), 2)), 2 * x)


def test_an_empty_array_with_no_address_does_not_stand_for_later_ones():
    warp = pytest.importorskip("warp")
    kernel, x = gs.compile(scaler()), integers((9, 40), "float16")
    with gs.simulate("sm_80"):
        for rows in (0, 9):
            y = warp.zeros((rows, 40), warp.float16, device="cpu")
            kernel(warp.array(x[:rows], device="cpu"), 2, y)
    assert_equal(y.numpy(), 2 * x)


@one_target
def test_several_results_come_in_the_order_asked_for(machine):
    @T.prim_func
    def constants(first: T.Tensor(4, "int8"), second: T.Tensor((2, 2), "float64")):
        with T.Kernel(1, threads=32):
            T.fill(first, 1)
            T.fill(second, 2)

    second, first = gs.compile(constants, out_idx=[1, 0])()
    assert_equal(machine.get(first), np.ones(4))
    assert_equal(machine.get(second), np.full((2, 2), 2))


@one_target
def test_each_call_relies_only_on_what_its_arrays_offer(machine):
    kernel = gs.compile(scaler(T.StridedTensor((M, N), (None, None), "float16")), out_idx=-1)
    base = integers((40, 72), "float16")
    for x in (
        base[:8, :32],
        base[:8, 1:33],
        base[:8, :35],
        base[:8, :64:2],
        base.T[:8, :32],
        base[8:16, 8:40],
    ):
        assert_equal(machine.get(kernel(machine.put(x), 2)), 2 * x)


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_80", "cp.async"), ("sm_90a", "cp.async.bulk.tensor")]
)
def test_dynamic_shapes_keep_the_fast_copies_where_they_can(target, instruction):
    kernel = gs.compile(plain_gemm(M, N, K), out_idx=-1)
    for (m, n, k), is_aligned in (((65, 64, 72), True), ((65, 63, 71), False)):
        a, b = integers((m, k), "float16"), integers((k, n), "float16", seed=1)
        with gs.simulate(target) as simulation:
            assert_equal(kernel(a, b), product(a, b))
            assert instruction in kernel.get_kernel_source()
        assert any(name.startswith(instruction) for name in simulation.instructions) or not is_aligned


@pytest.mark.parametrize("library", ["numpy", "torch", "jax", "gemmsmith"])
def test_the_result_is_of_the_arguments_library(library):
    module = pytest.importorskip({"jax": "jax.numpy"}.get(library, library))
    x = integers((8, 32), "float16")
    given = gs.array(x) if library == "gemmsmith" else module.asarray(x)
    if library == "jax" and next(iter(given.devices())).platform != "cpu":
        pytest.skip("JAX keeps its arrays on the card")
    kernel = gs.compile(scaler(), out_idx=-1)
    with gs.simulate("sm_80"):
        for factor in (2, 3):
            result = kernel(given, factor)
            assert type(result) is type(given)
            assert_equal(np.from_dlpack(result), factor * x)


def test_pytorch_learns_of_a_write():
    torch = pytest.importorskip("torch")
    x, y = torch.ones(2, 8, 32, dtype=torch.float16).unbind()
    x, y = x.clone(), y.clone()
    with gs.simulate("sm_80"):
        gs.compile(scaler())(x, 2, y)
    assert (x._version, y._version) == (0, 1)


def read_only(array):
    array.flags.writeable = False
    return array


GOOD = integers((8, 32), "float16")


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"x": GOOD.astype(np.float32)}, TypeError, "x must hold float16"),
        ({"x": GOOD[0]}, ValueError, "x must have 2 axes"),
        ({"x": GOOD[:4]}, ValueError, "axis 0 of y"),
        ({"x": np.asfortranarray(GOOD)}, ValueError, "stride 0 of x"),
        ({"x": "text"}, TypeError, "x cannot be used"),
        ({"factor": None}, TypeError, "factor must be a number"),
        ({"y": read_only(GOOD.copy())}, ValueError, "y is read-only"),
        ({"z": 1}, TypeError, r"takes \(x, factor, y\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named_before_anything_is_written(change, kind, words):
    kernel, y = gs.compile(scaler()), poisoned((8, 32), "float16")
    with gs.simulate("sm_80"):
        kernel(GOOD, 1, y.copy())
        with pytest.raises(kind, match=words) as caught:
            kernel(**{"x": GOOD, "factor": 1, "y": y, **change})
    assert isinstance(caught.value, gs.Error)
    assert np.isnan(y).all()


def test_host_arrays_need_the_simulator():
    kernel = gs.compile(scaler(), out_idx=-1)
    with gs.simulate("sm_80"):
        kernel(GOOD, 1)
    with pytest.raises(gs.ArgumentError, match=r"x is on the cpu.*gs\.simulate"):
        kernel(GOOD, 1)


@pytest.mark.gpu
def test_arrays_on_two_devices_are_refused():
    with pytest.raises(gs.ArgumentError, match="y is on cpu"):
        gs.compile(scaler())(gs.array(GOOD, device="cuda"), 1, GOOD.copy())


@pytest.mark.gpu
def test_a_kernel_runs_on_the_stream_it_is_given():
    torch = pytest.importorskip("torch")
    x, stream = torch.asarray(GOOD, device="cuda"), torch.cuda.Stream()
    kernel, graph = gs.compile(scaler(), out_idx=-1, target="sm_80"), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    first = kernel(x, 2, stream=stream)
    stream.synchronize()
    with torch.cuda.graph(graph):
        second = kernel(x, 3)
    x += 1
    graph.replay()
    assert_equal(first.cpu().numpy(), 2 * GOOD)
    assert_equal(second.cpu().numpy(), 3 * (GOOD + 1))


@one_target
def test_assumptions_and_declared_alignment_are_checked_at_every_call(machine):
    @T.prim_func
    def mark(x: T.Tensor(N, "int32", alignment=64), place: T.int32):
        T.assume(place < N)
        with T.Kernel(1, threads=32):
            T.fill(x[place : place + 1], 1)

    memory = gs.array(np.zeros(32, np.int32), device=str(machine.device))
    first = memory.view.address + -memory.view.address % 64
    aligned, shifted = (gs.Array(memory.view._replace(address=first + at, shape=(8,))) for at in (0, 16))
    kernel = gs.compile(mark)
    kernel(aligned, 7)
    with pytest.raises(gs.ArgumentError, match="place < N"):
        kernel(aligned, 8)
    with pytest.raises(gs.ArgumentError, match="x must be aligned to 64"):
        kernel(shifted, 7)
    assert_equal(aligned.numpy(), np.arange(8) == 7)
    assert memory.numpy().sum() == 1


@one_target
def test_a_scalar_may_size_a_result(machine):
    @T.prim_func
    def counting():
        count = T.parameter("count", T.int32)
        result = T.empty(count, "int32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(count):
                result[i] = i
        return result

    kernel = gs.compile(counting)
    for count in (3, 40, 3):
        assert_equal(machine.get(kernel(count)), np.arange(count))


@one_target
def test_threads_share_a_kernel(machine):
    kernel, x = gs.compile(scaler(), out_idx=-1), machine.put(GOOD)
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(contextvars.copy_context().run, kernel, x, factor) for factor in range(12)]
    for factor, call in enumerate(calls):
        assert_equal(machine.get(call.result()), factor * GOOD)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120"])
def test_a_cubin_needs_no_gpu(target):
    kernel = gs.compile(scaler(), target=target)
    assert kernel.target == target
    assert kernel.cubin.startswith(b"\x7fELF")


def test_a_kernel_runs_on_newer_cards_but_not_on_older_ones():
    with gs.simulate("sm_90a"):
        assert_equal(gs.compile(scaler(), out_idx=-1, target="sm_80")(GOOD, 2), 2 * GOOD)
    with gs.simulate("sm_80"), pytest.raises(gs.ArgumentError, match="compiled for sm_90a"):
        gs.compile(scaler(), out_idx=-1, target="sm_90a")(GOOD, 2)


@pytest.mark.skipif(card_target() is not None, reason="there is a card")
def test_without_a_device_the_source_needs_a_target():
    with pytest.raises(gs.UnavailableError, match="compile with a target"):
        gs.compile(scaler()).get_kernel_source()


def test_spilling_warns_even_from_the_cache():
    @T.prim_func
    def hoard(x: T.Tensor((1024, 96), "float32")):
        with T.Kernel(1, threads=1024):
            tile = T.alloc_fragment(x.shape, x.dtype)
            T.copy(x, tile)
            T.threadfence()
            T.copy(tile, x)

    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"hoard spills \d+ bytes") as caught:
            assert gs.compile(hoard, target="sm_80").cubin
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"out_idx": 3}, "has 3 parameters"),
        ({"out_idx": [1]}, "factor, which is not a tensor"),
        ({"out_idx": [0, 2]}, "no input gives its size M"),
        ({"target": "sm_75"}, "unknown target"),
        ({"pass_configs": {"tl.fly": True}}, "unknown key"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(gs.ArgumentError, match=words):
        gs.compile(scaler(), **options)


def test_only_a_prim_func_compiles():
    with pytest.raises(gs.ArgumentTypeError, match="prim_func"):
        gs.compile(scaler)
