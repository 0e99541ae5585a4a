"""The hardware's limit on a product: the longer of its arithmetic at the peak rate and its least traffic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.core.problem import Problem
from gemmsmith.core.targets import H100, model_named
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import driver
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.timing import HostClock, race

# What one SM does in a cycle, in operations on elements of 1, 2, 4 and 8 bytes, by compute capability.
# GeForce cards halve some of these, so their shares read low.
_OPERATIONS = {
    80: (4096, 2048, 128, 128),
    86: (2048, 1024, 256, 4),
    89: (2048, 1024, 256, 4),
    90: (8192, 4096, 256, 256),
    100: (16384, 8192, 256, 128),
    120: (2048, 1024, 256, 4),
}
_SIZES = (1, 2, 4, 8)
_PROBE_SIDE, _PROBE_SECONDS = 1024, 0.05


class Limits(NamedTuple):
    # By the bytes of a real element.
    flops_per_second: dict[int, float]
    bytes_per_second: float

    def seconds(self, problems: Sequence[Problem], flops: int) -> float:
        """For the unit that takes the type natively, so emulation on tensor cores can be faster."""
        first = problems[0]
        size = min(first.product.itemsize // (1 + first.product.is_complex), _SIZES[-1])
        rates = self.flops_per_second
        reduced = {"tf32": rates[2] / 2, "bf16": rates[2], "float8": rates[1]}
        rate = max(rates[size], reduced.get(first.precision, 0))
        return max(flops / rate, sum(each.bytes_moved for each in problems) / self.bytes_per_second)


@functools.cache
def limits_of(device: Device, streamed_bytes: int) -> Limits | None:
    """None for a GPU of a generation that we do not know. `streamed_bytes` overflow every cache."""
    return _measured_on_cpu(streamed_bytes) if device == CPU else _of_card(driver.context(device.ordinal))


def _of_card(context: driver.Context) -> Limits | None:
    """At the highest clock, which a card under load does not keep."""
    if context.capability not in _OPERATIONS:
        return None
    cycles = 1e3 * context.attribute("CLOCK_RATE") * context.attribute("MULTIPROCESSOR_COUNT")
    tensor_share = (model_named(context.name) or H100).tensor_share
    rates = zip(_SIZES, _OPERATIONS[context.capability], strict=True)
    # Memory makes two transfers in a cycle.
    bits = 2e3 * context.attribute("MEMORY_CLOCK_RATE") * context.attribute("GLOBAL_MEMORY_BUS_WIDTH")
    return Limits({size: cycles * x * (tensor_share if size <= 2 else 1) for size, x in rates}, bits / 8)


def _measured_on_cpu(streamed_bytes: int) -> Limits:
    """No processor states its clock under load, so NumPy's best rates stand in."""

    def seconds(call: Callable[[], object]) -> float:
        return race({"": HostClock().prepare([call])}, _PROBE_SECONDS)[""]

    square = np.ones((_PROBE_SIDE, _PROBE_SIDE), np.float32)
    tall = np.ones((max(streamed_bytes // square[0].nbytes, 1), _PROBE_SIDE), np.float32)
    rate = 2 * _PROBE_SIDE**3 / seconds(functools.partial(np.matmul, square, square.copy()))
    features = compiler.processor().features if compiler.available() else frozenset()
    bytewise = 4 if features & {"avxvnni", "avx512vnni"} else 2
    rates = {1: bytewise * rate, 2: (1 + ("avx512bf16" in features)) * rate, 4: rate, 8: rate / 2}
    return Limits(rates, tall.nbytes / seconds(lambda: tall @ square[0]))
