"""Where a kernel runs, and whose arrays it makes, when no argument says."""

from __future__ import annotations

import sys

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import NUMPY
from gemmsmith.arrays.registry import library_for
from gemmsmith.arrays.storage import OWN
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import driver
from gemmsmith.runtime.gpu import Gpu, gpu_for, simulation


def present_gpu() -> Gpu:
    """The simulated GPU, or else the current card."""
    try:
        gpu = simulation() or gpu_for(Device("cuda", driver.current_ordinal()))
    except UnavailableError as error:
        raise UnavailableError(
            f'{error}. Without a GPU, compile with a target such as "sm_90a", or use `with gs.simulate(...)`'
        ) from None
    assert gpu is not None
    return gpu


def torch_library() -> Library | None:
    """PyTorch's adapter, if the user has imported PyTorch."""
    return library_for(sys.modules["torch"].Tensor) if "torch" in sys.modules else None


def default_library(device: Device) -> Library:
    return NUMPY if device == CPU else torch_library() or OWN
