"""What a call costs the host, apart from the arithmetic."""

from __future__ import annotations

import functools
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.bench.contenders import served_by, torch_with_cuda
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.rows import lists
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import UNDER_JIT, Workload
from gemmsmith.core.errors import Error, UnavailableError
from gemmsmith.runtime.timing import Call, HostClock, race

# So small that the card keeps up with the host, and no call waits for room in its queue.
_SMALL_ON_A_CARD = (64, 64)
_SMALL_ON_THE_CPU = (8, 8)
_LISTED, _CHAINED, _JITTED = 32, 16, 32

_IMPORT = """
import time, numpy
start = time.perf_counter()
from gemmsmith import matmul
print(time.perf_counter() - start)
"""
# The first kernel pays for loading the driver and the compiler, so it is the second that is timed.
_FIRST_CALL = """
import sys, time, numpy, gemmsmith as gs
for dtype in "float16", "bfloat16":
    a, out = (gs.array(numpy.ones((2048, 2048), "float32"), dtype, sys.argv[1]) for _ in range(2))
    start = time.perf_counter()
    gs.matmul(a, a.T, out=out, impl="tile")
    seconds = time.perf_counter() - start
print(seconds)
"""


def repeated_numpy_call(bench: Workbench, workload: Workload) -> Measurement:
    a, b = np.random.default_rng(0).standard_normal((2, *_SMALL_ON_THE_CPU), np.float32)
    impl = workload.impl
    calls = {"ours": lambda: gs.matmul(a, b, impl=impl), "NumPy": lambda: a @ b}
    return _race(calls, HostClock(), workload.seconds, served_by(a, b, impl=impl))


def repeated_call(bench: Workbench, workload: Workload) -> Measurement:
    torch, a, b = _small_tensors(bench)
    impl = workload.impl
    calls = {"ours": lambda: gs.matmul(a, b, impl=impl), "PyTorch": lambda: torch.mm(a, b)}
    return _race(calls, HostClock(torch.cuda.synchronize), workload.seconds, served_by(a, b, impl=impl))


def planned_call(bench: Workbench, workload: Workload) -> Measurement:
    torch, a, b = _small_tensors(bench)
    out = torch.empty_like(a)
    plan = gs.plan(a, b, out=out, impl=workload.impl)
    calls = {"ours": lambda: plan(a, b, out=out), "PyTorch": lambda: torch.mm(a, b, out=out)}
    return _race(
        calls, HostClock(torch.cuda.synchronize), workload.seconds, served_by(a, b, impl=workload.impl)
    )


def repeated_list_call(bench: Workbench, workload: Workload) -> Measurement:
    torch, a, b = _small_tensors(bench)
    a_list, b_list = [a[: 1 + i].clone() for i in range(_LISTED)], [b.clone() for _ in range(_LISTED)]
    calls = {
        "ours": lambda: gs.grouped_matmul(a_list, b_list, impl=workload.impl),
        "torch.mm loop": lambda: list(map(torch.mm, a_list, b_list)),
    }
    impl = lists.served_by(a_list, b_list, workload.impl)
    return _race(calls, HostClock(torch.cuda.synchronize), workload.seconds, impl)


def call_on_a_parameter(bench: Workbench, workload: Workload) -> Measurement:
    torch, x, b = _small_tensors(bench)
    w, impl, linear = torch.nn.Parameter(b), workload.impl, torch.nn.functional.linear
    calls = {"ours": lambda: gs.matmul(x, w.T, impl=impl), "F.linear": lambda: linear(x, w)}
    with torch.no_grad():
        return _race(calls, HostClock(torch.cuda.synchronize), workload.seconds, served_by(x, b.T, impl=impl))


def forward_and_backward(bench: Workbench, workload: Workload) -> Measurement:
    torch, a, b = _small_tensors(bench)
    x, w, seed, impl = a.clone().requires_grad_(), torch.nn.Parameter(b), a, workload.impl
    gradients, linear = torch.autograd.grad, torch.nn.functional.linear
    calls = {
        "ours": lambda: gradients(gs.matmul(x, w.T, impl=impl), (x, w), seed),
        "F.linear": lambda: gradients(linear(x, w), (x, w), seed),
    }
    return _race(calls, HostClock(torch.cuda.synchronize), workload.seconds, served_by(a, b.T, impl=impl))


def compiled_chain(bench: Workbench, workload: Workload) -> Measurement:
    torch, x, b = _small_tensors(bench)
    weights, impl = [torch.nn.Parameter(torch.randn_like(b) / 8) for _ in range(_CHAINED)], workload.impl

    def ours(x: Any, weights: list[Any]) -> Any:
        for w in weights:
            x = gs.matmul(x, w.T, impl=impl)
        return x

    def theirs(x: Any, weights: list[Any]) -> Any:
        for w in weights:
            x = torch.nn.functional.linear(x, w)
        return x

    chains = {"ours": ours, "F.linear": theirs}
    calls = {
        name: functools.partial(torch.compile(chain, fullgraph=True), x, weights)
        for name, chain in chains.items()
    }
    with torch.no_grad():
        name = served_by(x, b.T, impl=impl)
        return _race(calls, HostClock(torch.cuda.synchronize), workload.seconds, name, _CHAINED)


def chain_under_jit(bench: Workbench, workload: Workload) -> Measurement:
    """The time until the result is ready, since XLA may launch from another thread or from a graph."""
    jax, device = _jax_on(bench)
    random, size = np.random.default_rng(0), _SMALL_ON_A_CARD[0]
    # Permutations keep every value, so the result can be checked exactly.
    turns = [np.eye(size)[random.permutation(size)] for _ in range(_JITTED)]
    first = random.integers(-99, 100, _SMALL_ON_A_CARD)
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
    return _race(calls, HostClock(), workload.seconds, served_by(x, weights[0], impl=workload.impl), _JITTED)


def quantized_call(bench: Workbench, workload: Workload) -> Measurement:
    torch, _, b = _small_tensors(bench)
    x, w = b.new_ones(1, 1, 256), b.repeat(4, 4)
    codes, impl, linear = gs.quantize(w, "int4").T, workload.impl, torch.nn.functional.linear
    calls = {"ours": lambda: gs.matmul(x, codes, impl=impl), "F.linear": lambda: linear(x, w)}
    return _race(calls, HostClock(torch.cuda.synchronize), workload.seconds, served_by(x, codes, impl=impl))


def gated_mlp_call(bench: Workbench, workload: Workload) -> Measurement:
    torch, a, b = _small_tensors(bench)
    x, (gate, up, down) = a[None, :1], (torch.nn.Parameter(torch.randn_like(b)) for _ in range(3))
    impl, linear, silu = workload.impl, torch.nn.functional.linear, torch.nn.functional.silu
    calls = {
        "ours": lambda: gs.gated_mlp(x, gate, up, down, impl=impl),
        "F.linear": lambda: linear(silu(linear(x, gate)) * linear(x, up), down),
    }
    with torch.no_grad():
        return _race(calls, HostClock(torch.cuda.synchronize), workload.seconds, served_by(x, b.T, impl=impl))


def first_compile(bench: Workbench, workload: Workload) -> Measurement:
    with tempfile.TemporaryDirectory() as empty:
        return Measurement(_in_new_process(_FIRST_CALL, str(bench.device), GEMMSMITH_CACHE_DIR=empty))


def disk_load(bench: Workbench, workload: Workload) -> Measurement:
    # The first process makes sure that the kernel is in the cache.
    _in_new_process(_FIRST_CALL, str(bench.device))
    return Measurement(_in_new_process(_FIRST_CALL, str(bench.device)))


def import_time(bench: Workbench, workload: Workload) -> Measurement:
    return Measurement(statistics.median(_in_new_process(_IMPORT) for _ in range(3)))


PROBES: dict[str, Callable[[Workbench, Workload], Measurement]] = {
    "repeated NumPy call": repeated_numpy_call,
    "repeated call": repeated_call,
    "planned call": planned_call,
    "repeated list call": repeated_list_call,
    "call on a Parameter": call_on_a_parameter,
    "forward and backward": forward_and_backward,
    "each of 16 products under torch.compile": compiled_chain,
    UNDER_JIT: chain_under_jit,
    "call on int4 weights": quantized_call,
    "gated_mlp call": gated_mlp_call,
    "first compile": first_compile,
    "load from the disk cache": disk_load,
    "import": import_time,
}


def _small_tensors(bench: Workbench) -> tuple[Any, Any, Any]:
    torch = torch_with_cuda()
    torch.cuda.set_device(bench.device.ordinal)
    a, b = (torch.randn(_SMALL_ON_A_CARD, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    return torch, a, b


def _jax_on(bench: Workbench) -> tuple[Any, Any]:
    # It would take three quarters of the GPU from the rows that follow.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        jax = importlib.import_module("jax")
        return jax, jax.devices(bench.device.kind)[bench.device.ordinal]
    except (ImportError, RuntimeError):
        raise UnavailableError("this row needs JAX, with its CUDA plugin") from None


def _race(
    calls: Mapping[str, Call], clock: HostClock, seconds: float, impl: str, count: int = 1
) -> Measurement:
    """The time of each of the `count` products in a call."""
    for call in calls.values():
        call()
    times = race({name: clock.prepare([call]) for name, call in calls.items()}, seconds)
    return Measurement.of(times, impl, count)


def _in_new_process(script: str, *arguments: str, **environment: str) -> float:
    command = [sys.executable, "-c", script, *arguments]
    # It must find this copy of the package, installed or not.
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        last_words = process.stderr.strip().rpartition("\n")[2]
        raise Error(f"the measuring process ended with status {process.returncode}: {last_words}")
    return float(process.stdout)
