"""What a small product costs inside a program of `jax.jit`."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.bench.contenders import served_by
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import UNDER_JIT, Workload
from gemmsmith.core.errors import UnavailableError
from gemmsmith.runtime.timing import HostClock, race

_PRODUCTS, _SIZE = 32, 64


def chain_under_jit(bench: Workbench, workload: Workload) -> Measurement:
    """The time until the result is ready, since XLA may launch from another thread or from a graph."""
    jax, device = _jax_on(bench)
    random = np.random.default_rng(0)
    # Permutations keep every value, so the result can be checked exactly.
    turns = [np.eye(_SIZE)[random.permutation(_SIZE)] for _ in range(_PRODUCTS)]
    first = random.integers(-99, 100, (_SIZE, _SIZE))
    x, *weights = (jax.device_put(each.astype(jax.numpy.bfloat16), device) for each in (first, *turns))

    def program(product: Callable[..., Any]) -> Callable[[], Any]:
        chain = jax.jit(lambda x, weights: functools.reduce(product, weights, x))
        return lambda: chain(x, weights).block_until_ready()

    calls = {
        "ours": program(functools.partial(gs.matmul, impl=workload.impl)),
        "JAX": program(jax.numpy.matmul),
    }
    results = {name: np.asarray(call(), np.float64) for name, call in calls.items()}
    if not np.array_equal(results["ours"], functools.reduce(np.matmul, turns, first)):
        return Measurement(error="the result is wrong")
    clock = HostClock()
    times = race({name: clock.prepare([call]) for name, call in calls.items()}, workload.seconds)
    each = {name: seconds / _PRODUCTS for name, seconds in times.items()}
    return Measurement(each.pop("ours"), each, served_by(x, weights[0], impl=workload.impl))


def _jax_on(bench: Workbench) -> tuple[Any, Any]:
    # It would take three quarters of the GPU from the rows that follow.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        jax = importlib.import_module("jax")
        return jax, jax.devices(bench.device.kind)[bench.device.ordinal]
    except (ImportError, RuntimeError):
        raise UnavailableError("this row needs JAX, with its CUDA plugin") from None


PROBES = {UNDER_JIT: chain_under_jit}
