"""TileLang's small tools: sizes, questions to the device, timing, inputs, the cache and the log."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmsmith import language
from gemmsmith.arrays.storage import to_host
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import Device
from gemmsmith.ir import arith
from gemmsmith.runtime import cache
from gemmsmith.runtime.gpu import Gpu, gpu_for, simulation
from gemmsmith.tile_jit import profiler
from gemmsmith.tile_jit.interface import default_library, present_gpu, torch_library
from gemmsmith.tile_jit.profiler import TensorSupplyType

cdiv = language.ceildiv


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(operator.index(x) - 1, 0).bit_length()


def _gpu(ordinal: int | None) -> Gpu:
    return (None if ordinal is None or simulation() else gpu_for(Device("cuda", ordinal))) or present_gpu()


def get_num_sms(device_id: int | None = None) -> int:
    """The multiprocessors of the simulated GPU, or else of that or the current one."""
    return _gpu(device_id).multiprocessors


def get_target_compute_version() -> str:
    """That of the simulated or current GPU's target, such as "9.0"."""
    return "{}.{}".format(*divmod(present_gpu().target.capability, 10))


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def determine_fp8_type(fp8_format: str = "e4m3") -> language.Dtype:
    if fp8_format not in ("e4m3", "e5m2"):
        raise ArgumentError(f'the float8 format is {fp8_format!r}: use "e4m3" or "e5m2"')
    return language.Dtype(f"float8_{fp8_format}")


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return determine_fp8_type(fp8_format).as_torch()


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn()` takes on the current stream, with a cold L2 cache.

    Every `backend` is timed by events. The flush keeps the GPU busy while the host makes the call.
    """
    device = present_gpu().device
    profiler.require_clock(device)
    stream = default_library(device).current_stream(device)
    effort = profiler.Effort(warmup, rep, _n_warmup, _n_repeat)
    return profiler.summary(profiler.time_calls(fn, device, stream, effort), quantiles, return_mode)


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer,
) -> Callable[[language.Buffer], Any]:
    """Makes an array for each tensor that a `supply_prog` is given."""
    random = np.random.default_rng(0)

    def supply(param: language.Buffer) -> Any:
        if None in map(arith.constant, param.node.shape):
            raise ArgumentError(f"{param.name} has a dynamic size, so its array cannot be made up")
        device = present_gpu().device
        values = to_host(profiler.made_up_tensor(param.node, {}, supply_type, random, device).view)
        return profiler.in_library(values, torch_library() or default_library(device), device)

    return supply


def disable_cache() -> None:
    """From now on, this process neither reads nor writes compiled kernels on disk."""
    cache.enabled = False


def enable_cache() -> None:
    cache.enabled = True


def set_log_level(level: str | int) -> None:
    logging.getLogger("gemmsmith").setLevel(level.upper() if isinstance(level, str) else level)
