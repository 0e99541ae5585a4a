"""The modules around TileLang's language."""

import importlib
import logging

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith import compat
from gemmsmith.autotuner import AutoTuner, autotune, set_autotune_inputs
from gemmsmith.carver.arch import driver
from gemmsmith.profiler import do_bench
from gemmsmith.runtime import cache
from gemmsmith.utils.tensor import get_tensor_supply, torch_assert_close


@pytest.mark.parametrize("module", compat.MODULES)
def test_every_name_resolves(module):
    imported = importlib.import_module(f"gemmsmith.{module}".rstrip("."))
    assert all(
        callable(getattr(imported, name))
        for names in compat.MODULES[module].values()
        for name in names.split()
    )
    with pytest.raises(AttributeError, match="has no attribute 'absent'"):
        imported.absent  # noqa: B018


def test_small_tools(monkeypatch):
    assert [gs.math.next_power_of_2(n) for n in (0, 1, 2, 3, 64, 65)] == [1, 1, 2, 4, 64, 128]
    assert (gs.cdiv(9, 4), gs.DataType("bfloat16").bits, T.fp8.determine_fp8_type()) == (
        3,
        16,
        "float8_e4m3fn",
    )
    with gs.simulate("sm_100a", multiprocessors=6):
        assert (driver.get_num_sms(), gs.contrib.nvcc.get_target_compute_version()) == (6, "10.0")
        marks = [
            gs.testing.requires_cuda_compute_version_ge(9),
            gs.testing.requires_cuda_compute_version_eq(9),
        ]
        assert [mark.args for mark in marks] == [(False,), (True,)]
        with pytest.raises(gs.UnavailableError, match="no notion of time"):
            do_bench(lambda: None)
    monkeypatch.setattr(logging.getLogger("gemmsmith"), "level", logging.NOTSET)
    gs.set_log_level("error")
    assert logging.getLogger("gemmsmith").level == logging.ERROR


def test_the_cache_can_be_switched_off(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "enabled", True)
    cache.write("old", b"1")
    gs.disable_cache()
    cache.write("new", b"2")
    assert cache.read("old") is None
    gs.enable_cache()
    assert (cache.read("old"), cache.read("new")) == (b"1", None)


def test_closeness_allows_a_share_of_mismatches():
    a, b = np.zeros(100, np.float32), np.eye(100, dtype=np.float32)[0]
    torch_assert_close(a, b, max_mismatched_ratio=0.01)
    torch_assert_close(np.uint64([2**63, 5]), np.uint64([2**63 + 1, 4]), rtol=0, atol=1)
    for arguments, options in [
        ((a, b), {}),
        ((a, a.astype("f2")), {}),
        ((a * np.nan,) * 2, {"equal_nan": False}),
        ((a + 1j, a - 1j), {}),
        ((np.array(2**60), np.array(2**60 + 1)), {"rtol": 0, "atol": 0}),
    ]:
        with pytest.raises(AssertionError):
            torch_assert_close(*arguments, **options)


def shift(by, threads=32):
    @T.prim_func
    def kernel(A: T.Tensor((8, 8), T.float32), B: T.Tensor((8, 8), T.float32)):
        with T.Kernel(1, threads=threads):
            for i, j in T.Parallel(8, 8):
                B[i, j] = A[j, i] + by

    return kernel


def test_the_tuner_class_keeps_the_configuration_that_is_right():
    supply, switches = (
        get_tensor_supply(gs.TensorSupplyType.Normal),
        {gs.PassConfigKey.TL_DISABLE_WGMMA: True},
    )
    tuner = AutoTuner.from_kernel(shift, [{"by": 1}, {"by": 2, "pass_configs": switches}]).set_compile_args(
        [-1], target="auto"
    )
    tuner.set_profile_args(ref_prog=lambda a: a.T + 2, supply_prog=lambda tensors: list(map(supply, tensors)))
    with gs.simulate("sm_80"):
        result = tuner.run(early_stop=True)
        assert (result.config, result.latency) == ({"by": 2, "pass_configs": switches}, None)
        assert isinstance(result.kernel, gs.JITKernel)
        assert (gs.JITKernel(shift(3), [1])(np.ones((8, 8), np.float32)) == 4).all()


def test_tuning_takes_the_inputs_and_the_check_that_it_is_given():
    def check(results, expected):
        assert (results[0] - expected[0] == 1).all()

    tuned = autotune(configs=[{"by": 5}, {"by": 6}], ref_prog=lambda a: a * 2, manual_check_prog=check)
    with gs.simulate("sm_80"), set_autotune_inputs(np.full((8, 8), 5, np.float32)):
        assert tuned(gs.jit(out_idx=1)(shift))().config == {"by": 6}


def test_a_reference_gets_the_arrays_that_it_was_written_for():
    torch = pytest.importorskip("torch")
    with gs.simulate("sm_80"):
        kernel = gs.compile(shift(0), out_idx=1)
        for reference in (
            lambda x: x.transpose(0, 1),
            lambda x: np.copy(x.transpose(1, 0)),
            lambda x: x.T.astype("f4"),
        ):
            kernel.get_profiler().assert_allclose(reference)
        with pytest.raises(AssertionError):
            kernel.get_profiler().assert_allclose(lambda x: x.transpose(1, 1))
        weight = torch.nn.Parameter(torch.arange(64.0).reshape(8, 8))
        for _ in range(2):
            assert torch.equal(kernel(weight), weight.T)


@pytest.mark.gpu
def test_timing():
    kernel, a = gs.compile(shift(0), out_idx=1), gs.array(np.ones((8, 8), np.float32), device="cuda")
    low, high = do_bench(lambda: kernel(a), _n_warmup=2, _n_repeat=9, quantiles=[0, 1])
    assert 0 < low <= high
    assert kernel.get_profiler().do_bench(n_repeat=3, backend="cupti", return_mode="min") > 0
