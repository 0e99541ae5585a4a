"""With something missing or broken, a product runs another way or fails with one sentence and its remedy."""

import os
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.cublas import library
from gemmsmith.core import dtypes
from gemmsmith.core.view import Device, View
from gemmsmith.runtime import cache, nvrtc
from support import fake_cublas, fake_driver


@pytest.fixture(autouse=True)
def no_cublas(monkeypatch):
    monkeypatch.setattr(library, "_load", lambda: "cuBLAS is not installed: pip install 'gemmsmith[cublas]'")


@pytest.fixture
def no_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "_load", lambda: None)


def matrix(ordinal=0):
    """The fake driver touches no memory."""
    return gs.Array(View(1 << 20, (3, 3), (3, 1), dtypes.float32, Device("cuda", ordinal)))


def square(ordinal=0, **options):
    """Through a plan, since `gs.matmul` would remember a driver that has gone."""
    a = matrix(ordinal)
    return gs.plan(a, a, **options)(a, a)


def test_without_cublas_our_kernels_serve():
    with fake_driver.installed() as driver:
        assert square().shape == (3, 3)
        assert len(driver.launches) == 1
        with pytest.raises(gs.ArgumentError, match=r"pip install 'gemmsmith\[cublas\]'"):
            square(impl="cublas")


@pytest.mark.parametrize("impl", [None, "tile"])
def test_without_nvrtc_the_extra_is_named(no_nvrtc, impl):
    with fake_driver.installed(), pytest.raises(gs.Error, match=r"pip install 'gemmsmith\[cuda\]'"):
        square(impl=impl)


def test_without_nvrtc_cublas_serves(no_nvrtc):
    # So many tiny matrices would otherwise go to our own kernel.
    a = gs.Array(View(1 << 20, (50_000, 3, 3), (9, 3, 1), dtypes.float32, Device("cuda", 0)))
    with (
        fake_driver.installed() as driver,
        mock.patch.object(
            fake_cublas, "_memory", lambda address, dtype, shape, strides: np.zeros(shape, dtype)
        ),
        fake_cublas.installed() as cublas,
    ):
        gs.plan(a, a)(a, a)
    assert (len(cublas.calls), len(driver.launches)) == (1, 0)


def test_an_old_driver_is_told_what_would_help():
    with (
        fake_driver.installed(version=12040),
        pytest.raises(gs.UnavailableError, match=r"cuda12\]") as raised,
    ):
        square()
    assert "\n" not in str(raised.value)


def test_each_device_runs_its_own_products_and_none_is_mixed():
    with fake_driver.installed() as driver:
        assert [square(ordinal).device for ordinal in (1, 0)] == ["cuda:1", "cuda:0"]
        assert [launch.context for launch in driver.launches] == [*map(fake_driver.context_of, (1, 0))]
        assert driver.thread.contexts == [0]
        with pytest.raises(gs.ArgumentError, match="a is on cuda:0 but out is on cuda:1"):
            square(out=matrix(1))


def test_a_plan_works_again_once_memory_is_free():
    with fake_driver.installed() as driver:
        plan = gs.plan(a := matrix(), a)
        driver.failures["cuMemAllocFromPoolAsync"] = fake_driver.OUT_OF_MEMORY
        with pytest.raises(gs.OutOfMemoryError, match="36 bytes"):
            plan(a, a)
        driver.failures.clear()
        plan(a, a)
        assert len(driver.launches) == 1


@pytest.mark.parametrize("given_out", [False, True])
def test_a_plan_from_before_a_fork_tells_the_child_to_spawn(monkeypatch, given_out):
    with fake_driver.installed() as driver:
        a = matrix()
        out = gs.Array(a.view._replace(address=1 << 21)) if given_out else None
        plan = gs.plan(a, a, out=out)
        plan(a, a, out=out)
        # The driver answers a forked child's every call with CUDA_ERROR_NOT_INITIALIZED.
        driver.failures |= dict.fromkeys(("cuMemAllocFromPoolAsync", "cuLaunchKernelEx"), 3)
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: -1)
            with pytest.raises(gs.UnavailableError, match=r'forked.*"spawn"'):
                plan(a, a, out=out)


@pytest.mark.parametrize("victim", ["gemmsmith.runtime.nvrtc.build", "pathlib.Path.replace"])
def test_an_interrupt_while_a_kernel_is_built_or_stored_leaves_nothing_behind(tmp_path, monkeypatch, victim):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    with fake_driver.installed() as driver:
        with mock.patch(victim, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            square()
        assert not cache.entries()
        square()
        assert (len(cache.entries()), len(driver.launches)) == (1, 1)
