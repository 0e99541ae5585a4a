"""Finds NVRTC and cuBLAS, of which a process may see several versions.

Neither works with a driver for an earlier major version of CUDA. And whichever copy PyTorch has loaded would
win an ordinary search, however old it is.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.metadata
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gemmsmith.runtime import driver

Version = tuple[int, ...]

# For each library, its wheels by their major version of CUDA, newest first.
_WHEELS = {
    "nvrtc": {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12"},
    "cublas": {13: "nvidia-cublas", 12: "nvidia-cublas-cu12"},
}
_FAILURES = (ImportError, RuntimeError, OSError, AttributeError)


class Found(NamedTuple):
    library: ctypes.CDLL
    path: str
    version: Version


def from_wheels(name: str, version_of: Callable[[ctypes.CDLL], Version]) -> Iterator[Found]:
    """Loads, one by one, the installed wheels that suit the driver."""
    for major, wheel in _WHEELS[name].items():
        if driver.supports(major):
            with suppress(*_FAILURES):
                files = [file for file in importlib.metadata.files(wheel) or () if ".alt" not in file.name]
                for file in files:
                    # NVRTC opens this by its bare name, and would not look in the wheel.
                    if f"{name}-builtins" in file.name:
                        ctypes.CDLL(str(file.locate()))
                for file in files:
                    if re.fullmatch(rf"lib{name}\.so\.\d+|{name}64_[\d_]+\.dll", file.name):
                        yield _opened(str(file.locate()), version_of)


def from_search(name: str, version_of: Callable[[ctypes.CDLL], Version]) -> Iterator[Found]:
    """NVIDIA's own search: a copy that is loaded already, or else a wheel's, conda's or a toolkit's."""
    with suppress(*_FAILURES):
        path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path
        yield _opened(path, version_of)


def _opened(path: str, version_of: Callable[[ctypes.CDLL], Version]) -> Found:
    library = ctypes.CDLL(path)
    return Found(library, path, version_of(library))
