"""Drivers for CUDA 12, several copies of NVRTC, and cards other than those that we measure."""

import ctypes
import itertools
from types import SimpleNamespace

import pytest

import gemmsmith as gs
from gemmsmith.backends import roofline
from gemmsmith.backends.cublas import library
from gemmsmith.bench import machine
from gemmsmith.core import dtypes
from gemmsmith.core.view import Device, View, dense_strides
from gemmsmith.dispatch import validation
from gemmsmith.runtime import driver, libraries, nvrtc
from gemmsmith.runtime.gpu import gpu_for
from support import fake_driver

CUDA = Device("cuda", 0)
_addresses = itertools.count(1 << 32, 1 << 32)


def placeholder(dtype, *shape):
    return gs.Array(View(next(_addresses), shape, dense_strides(shape), dtypes.named(dtype), CUDA))


@pytest.fixture
def idle_cublas(monkeypatch):
    """A cuBLAS that only lists the routines that are called."""
    called = []
    functions = {
        name: ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *_, name=name: called.append(name) or 0)
        for name, types in library.PROTOTYPES.items()
    }
    monkeypatch.setattr(library, "_load", lambda: functions)
    monkeypatch.setattr(library, "_session", library._session.__wrapped__)
    return called


def have(monkeypatch, supported, wheels, searched):
    def copies(kind, versions):
        return (libraries.Found(None, kind, version) for version in versions)

    monkeypatch.setattr(driver, "installed_version", lambda: supported)
    usable = [version for version in wheels if driver.supports(version[0])]
    monkeypatch.setattr(libraries, "from_wheels", lambda *_: copies("wheel", usable))
    monkeypatch.setattr(libraries, "from_search", lambda *_: copies("search", searched))
    monkeypatch.setattr(nvrtc, "_load", nvrtc._load.__wrapped__)


@pytest.mark.parametrize(
    ("supported", "wheels", "searched", "report"),
    [
        ((13, 0), [(13, 0), (12, 8)], [(12, 8)], "13.0, wheel"),
        (None, [(13, 0), (12, 8)], [(12, 8)], "13.0, wheel"),
        ((13, 0), [(12, 8)], [(13, 1)], "13.1, search"),
        ((12, 4), [(13, 0), (12, 9)], [(13, 0)], "12.9, wheel"),
        (
            (12, 4),
            [(13, 0), (12, 8)],
            [(13, 0)],
            "12.8, wheel; some kernels are faster from 12.9 on: pip install -U nvidia-cuda-nvrtc-cu12",
        ),
        (
            (12, 4),
            [(13, 0)],
            [(13, 0)],
            "13.0, search; too new for the driver: pip install 'gemmsmith[cuda12]'",
        ),
        ((12, 4), [], [], "building a kernel needs NVRTC: pip install 'gemmsmith[cuda12]'"),
    ],
)
def test_the_best_nvrtc_for_the_driver_runs_and_info_names_it(
    monkeypatch, supported, wheels, searched, report
):
    have(monkeypatch, supported, wheels, searched)
    assert next(each.detail for each in machine.libraries() if each.name == "NVRTC") == report


def test_a_wheel_is_opened_only_if_it_suits_the_driver(monkeypatch):
    monkeypatch.setattr(driver, "installed_version", lambda: (12, 4))
    assert all(each.version[0] == 12 for each in libraries.from_wheels("nvrtc", nvrtc._version_of))


def test_cublas_must_suit_the_driver(monkeypatch):
    have(monkeypatch, (12, 4), [(13, 1, 0), (12, 8, 4)], [(13, 1, 0)])
    assert library.find().version == (12, 8, 4)
    monkeypatch.setattr(libraries, "from_wheels", lambda *_: iter(()))
    with pytest.raises(gs.UnavailableError, match=r"cuBLAS 13 is too new.*gemmsmith\[cublas12\]"):
        library.find()


def test_a_t4_finishes_cublas_products_with_our_simple_kernels(idle_cublas):
    with fake_driver.installed(capability=75, shared_limit=65536, name="Tesla T4") as fake:
        a, small = placeholder("float16", 256, 256), placeholder("int8", 256, 256)
        for function, operands, options in [
            (gs.matmul, (a, a), {"bias": placeholder("float16", 256), "epilogue": "relu"}),
            (gs.matmul, (a, a, a), {}),
            (gs.matmul, (small, small), {}),
        ]:
            idle_cublas.clear(), fake.launches.clear()
            gs.plan(function, *operands, **options)(
                *operands, **{k: v for k, v in options.items() if k == "bias"}
            )
            assert idle_cublas.count("cublasGemmEx") == 1 and fake.launches
        gs.plan(gs.gram, a)
        gs.plan(gs.diagonal(placeholder("float16", 256)), a)
        assert all(b"-arch sm_75 " in cubin for cubin in fake.cubins)
        brain = placeholder("bfloat16", 256, 256)
        with pytest.raises(gs.UnavailableError, match=r"bf16.* Tesla T4 has 7\.5: convert .* to float16"):
            gs.plan(brain, brain, brain)


@pytest.mark.parametrize(
    ("name", "multiprocessors", "is_known", "arithmetic"),
    [
        ("NVIDIA H100 80GB HBM3", 132, True, "bf16x6"),
        ("NVIDIA GH200 480GB", 132, True, "bf16x6"),
        ("NVIDIA H20", 78, True, "native"),
        ("NVIDIA H20-3e", 78, True, "native"),
        ("NVIDIA H2000", 132, False, "native"),
    ],
)
def test_float32_is_split_only_on_models_where_that_pays(
    idle_cublas, name, multiprocessors, is_known, arithmetic
):
    with fake_driver.installed(name=name) as fake:
        fake.device_attributes["MULTIPROCESSOR_COUNT"] = multiprocessors
        a, b = (placeholder("float32", 4096, 4096) for _ in range(2))
        assert validation.is_trusted(gpu_for(CUDA)) == is_known
        assert gs.explain(a, b).arithmetic == arithmetic


def test_an_unknown_model_competes_once_it_has_passed_the_self_test(idle_cublas, empty_cache):
    with fake_driver.installed(name="NVIDIA H2000") as fake:
        fake.device_attributes["MULTIPROCESSOR_COUNT"] = 132
        # Rows that are not aligned, at which cuBLAS is slow.
        a, b = (placeholder("bfloat16", 4095, 4095) for _ in range(2))
        assert gs.explain(a, b).impl == "cublas"
        validation.store_verdict(gpu_for(CUDA), passed=True)
        assert gs.explain(a, b).impl == "tile"


def test_an_h20_has_its_data_sheets_tensor_rate_and_an_h100_no_delay():
    h20, h100 = (
        SimpleNamespace(name="NVIDIA H20", multiprocessors=78),
        SimpleNamespace(name="NVIDIA H100", multiprocessors=132),
    )
    time = roofline.arithmetic_microseconds(1e12, 989, h20) + roofline.tensor_delay(1e12, 2, h20)
    assert 1e6 / time == pytest.approx(148, rel=0.02)
    assert roofline.tensor_delay(1e12, 2, h100) == 0
