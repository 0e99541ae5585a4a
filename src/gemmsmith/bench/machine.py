"""The devices and libraries that are present."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import gemmsmith as gs
from gemmsmith.backends.cpu import library as blas
from gemmsmith.backends.cpu import threads
from gemmsmith.backends.cublas import library as cublas
from gemmsmith.core.errors import Error, UnavailableError
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch.tuning.keys import processor_name
from gemmsmith.runtime import driver, nvrtc
from gemmsmith.runtime.card import card
from gemmsmith.runtime.native import compiler


class Finding(NamedTuple):
    name: str
    found: bool
    # What was found, or else how to get it.
    detail: str


def devices() -> list[Finding]:
    cpu = _find("cpu", functools.partial(_device, CPU))
    if reason := driver.why_unavailable():
        return [cpu, Finding("cuda", False, reason)]
    cards = (Device("cuda", ordinal) for ordinal in range(driver.device_count()))
    return [cpu, *(_find(str(device), functools.partial(_device, device)) for device in cards)]


def libraries() -> list[Finding]:
    return [_find(name, probe) for name, probe in (_LIBRARIES | {"NVRTC": _nvrtc_in_full}).items()]


def describe(device: Device) -> dict[str, str]:
    """What a reader of the benchmark's figures needs to know about where they come from."""
    peers = (
        ("NumPy", "BLAS", "llvmlite", "PyTorch")
        if device == CPU
        else ("driver", "NVRTC", "cuBLAS", "PyTorch")
    )
    findings = [_find(str(device), functools.partial(_device, device))]
    findings += [_find(name, _LIBRARIES[name]) for name in ("gemmsmith", "Python", *peers)]
    # Without llvmlite the figures are far lower, so the report says what to do.
    return {
        x.name: x.detail if x.found else f"absent ({x.detail})" if x.name == "llvmlite" else "absent"
        for x in findings
    }


def _find(name: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, probe())
    except Error as error:
        return Finding(name, False, str(error))


def _device(device: Device) -> str:
    if device == CPU:
        return f"{processor_name()}{_generated_for()}, {threads.count()} thread{'s' * (threads.count() > 1)}"
    gpu = card(device.ordinal, None)
    try:
        kernels = gpu.target.name
    except UnavailableError as error:
        kernels = str(error)
    return f"{gpu.name}, {gpu.multiprocessors} SMs, {gpu.context.total_memory / 2**30:.0f} GiB, {kernels}"


def _generated_for() -> str:
    """A virtual machine's processor may have only a family name."""
    if not compiler.available():
        return ""
    processor = compiler.processor()
    used = [
        name
        for name in ("avx2", "avx512bw", "avxvnni", "avx512vnni", "avx512bf16")
        if name in processor.features
    ]
    return f" ({', '.join([processor.name, *used])})"


def _installed(*distributions: str, otherwise: str) -> str:
    """The version of the first that is installed. Importing one to ask could take seconds."""
    for name in distributions:
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    raise UnavailableError(otherwise)


def _nvrtc_in_full() -> str:
    """Several may be installed, so it says which one runs."""
    _, path, version = nvrtc.found()
    remark = ""
    if not driver.supports(version[0]):
        remark = f"; too new for the driver: {driver.install('cuda')}"
    elif version < nvrtc.PREFERRED_FROM:
        remedy = driver.install("cuda") if driver.supports(13) else "pip install -U nvidia-cuda-nvrtc-cu12"
        remark = f"; some kernels are faster from {_dotted(nvrtc.PREFERRED_FROM)} on: {remedy}"
    return f"{_dotted(version)}, {path}{remark}"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


_LIBRARIES: dict[str, Callable[[], str]] = {
    "gemmsmith": lambda: gs.__version__,
    "Python": platform.python_version,
    "NumPy": lambda: _installed("numpy", otherwise="pip install numpy"),
    "BLAS": lambda: blas.load().name,
    "llvmlite": lambda: _installed(
        "llvmlite",
        otherwise="narrow types, few rows and small blocks would be faster: pip install 'gemmsmith[cpu]'",
    ),
    "driver": lambda: f"CUDA {_dotted(driver.version())}",
    "NVRTC": lambda: _dotted(nvrtc.version()),
    "cuBLAS": lambda: _dotted(cublas.find().version),
    "PyTorch": lambda: _installed("torch", otherwise="optional: pip install torch"),
    "CuPy": lambda: _installed(
        "cupy-cuda13x", "cupy-cuda12x", "cupy", otherwise="optional: pip install cupy-cuda13x"
    ),
}
