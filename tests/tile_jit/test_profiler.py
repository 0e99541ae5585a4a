"""The profiler and `gs.autotune`."""

import logging
import threading

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import assert_equal, integers, plain_gemm

pytestmark = pytest.mark.targets("sm_90a")
SIZE = 512


def doubler(size=SIZE, block=64, skipped=0, wrong_at=-1):
    @T.prim_func
    def double(x: T.Tensor(size, "float32"), y: T.Tensor(size, "float32")):
        T.assume(size % block == 0)
        with T.Kernel(size // block - skipped, threads=32) as part:
            for i in T.Parallel(block):
                place = part * block + i
                y[place] = 2 * x[place] + (place == wrong_at)

    return double


@pytest.mark.parametrize("out_idx", [None, -1])
def test_one_wrong_or_unwritten_element_fails(machine, out_idx):
    def check(**flaw):
        gs.compile(doubler(**flaw), out_idx=out_idx).get_profiler().assert_allclose(lambda x: 2 * x)

    check()
    with pytest.raises(AssertionError, match=r"1 of 512 elements of y .* at \(77,\)"):
        check(wrong_at=77)
    with pytest.raises(AssertionError, match="elements of y"):
        check(skipped=1)


def test_an_unwritten_result_fails_even_where_zero_is_right(machine):
    profiler = gs.compile(doubler(skipped=1), out_idx=-1).get_profiler(gs.TensorSupplyType.Zero)
    with pytest.raises(AssertionError, match="64 of 512"):
        profiler.assert_allclose(lambda x: x)


def test_a_reference_may_be_written_for_numpy_or_pytorch(machine):
    pytest.importorskip("torch")
    profiler = gs.compile(plain_gemm(64, 64, 32, "bfloat16"), out_idx=-1).get_profiler()
    profiler.assert_allclose(lambda a, b: a.astype(np.float64) @ b.astype(np.float64), atol=1e-5, rtol=0)
    profiler.assert_allclose(lambda a, b: a.double() @ b.double(), atol=1e-5, rtol=0)


def test_dynamic_sizes_come_from_keywords_or_arrays(machine):
    kernel = gs.compile(doubler(T.dynamic("n")), out_idx=-1)
    kernel.get_profiler(n=128).assert_allclose(lambda x: 2 * x)
    kernel.get_profiler().assert_allclose(lambda x: 2 * x, [machine.put(integers((64,)))])
    with pytest.raises(gs.ArgumentError, match=r"get_profiler\(n=\.\.\.\)"):
        kernel.get_profiler().assert_allclose(lambda x: 2 * x)


def test_a_reference_of_the_wrong_shape_is_not_broadcast(machine):
    with pytest.raises(AssertionError, match="shape"):
        gs.compile(doubler(), out_idx=-1).get_profiler(gs.TensorSupplyType.One).assert_allclose(
            lambda x: 2 * x[:1]
        )


def test_the_simulator_refuses_to_time():
    with gs.simulate("sm_80"), pytest.raises(gs.UnavailableError, match="no notion of time"):
        gs.compile(doubler(), out_idx=-1).get_profiler().do_bench()


@pytest.mark.gpu
def test_a_card_times_kernels_and_references():
    pytest.importorskip("torch")
    profiler = gs.compile(doubler(), out_idx=-1).get_profiler()
    assert profiler.do_bench(warmup=1, rep=2) > 0
    assert profiler.do_bench(lambda x: 2 * x, warmup=1, rep=2) > 0


def tuned(configs, **options):
    @gs.autotune(configs=configs, warmup=1, rep=2, **options)
    @gs.jit(out_idx=-1)
    def double(size, block=None, skipped=0, wrong_at=-1):
        return doubler(size, block, skipped, wrong_at)

    return double


def test_tuning_skips_what_fails_to_compile_is_wrong_or_leaves_gaps(machine):
    flawed = [{"block": 100}, {"block": 256, "skipped": 1}, {"block": 512, "wrong_at": 3}]
    function = tuned([*flawed, {"block": 32}], ref_prog=lambda x: 2 * x)
    kernel, x = function(SIZE), integers((SIZE,))
    assert kernel.config == {"block": 32}
    assert (kernel.latency is None) == machine.simulated
    assert function(SIZE) is kernel
    assert_equal(machine.get(kernel(machine.put(x))), 2 * x)


def test_gaps_lose_even_without_a_reference(machine):
    assert tuned([{"block": 256, "skipped": 1}, {"block": 32}])(SIZE).config == {"block": 32}


def test_the_simulator_ranks_by_instructions_and_says_so(caplog):
    function = tuned(lambda size: [{"block": size // parts} for parts in (16, 1, 4)])
    with gs.simulate("sm_80") as simulation, caplog.at_level(logging.WARNING, "gemmsmith"):
        assert function(SIZE).config == {"block": SIZE}
    assert "instruction counts" in caplog.text
    assert not simulation.instructions


def test_arguments_that_the_caller_gives_are_not_tuned(machine):
    assert tuned([{"block": 32}, {"block": 64}])(SIZE, block=128).config is None


def test_supplied_inputs_give_dynamic_sizes(machine):
    def supply(tensors):
        assert threading.current_thread() is threading.main_thread()
        return [machine.put(integers((192,), tensor.dtype)) for tensor in tensors]

    assert tuned([{"block": 128}, {"block": 64}], supply_prog=supply)(T.dynamic("n")).config == {"block": 64}


def test_tuning_leaves_the_users_arrays_alone(machine):
    def reference(x, total):
        total += x

    @gs.autotune(configs=[{"threads": 32}, {"threads": 64}], ref_prog=reference, warmup=1, rep=2)
    @gs.jit
    def accumulate(x, total, threads):
        n = T.const("n")
        x: T.Tensor(n, "float32")
        total: T.Tensor(n, "float32")
        with T.Kernel(1, threads=threads):
            T.atomic_add(total, x)

    x = integers((100,))
    total = machine.put(np.ones_like(x))
    for calls in (1, 2):
        accumulate(machine.put(x), total)
        assert_equal(machine.get(total), 1 + calls * x)
    assert accumulate.compile(n=8).config["threads"] in (32, 64)


def test_when_nothing_works_the_first_cause_is_raised(machine):
    with pytest.raises(gs.CompileError, match="assumption is false"):
        tuned([{"block": 100}, {"block": 200}])(SIZE)
    with pytest.raises(gs.ArgumentError, match="not a dictionary of parameters"):
        tuned([{"tile": 1}])(SIZE)
    with pytest.raises(gs.ArgumentTypeError, match=r"above @gs\.jit"):
        gs.autotune(configs=[{}])(doubler)
