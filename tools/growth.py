"""Shows whether time and memory grow faster than the job, when one size is ten times the usual.

    python tools/growth.py cuda           # on a card, with PyTorch to make the arrays
    python tools/growth.py cpu moe loss   # at smaller sizes, and only these jobs
    python tools/growth.py idle           # planning and memory for an H100, with no GPU and no run

A job's own ratio is that of its arithmetic or of its arrays, whichever is larger. It exits with 1 if a row
is flagged.
"""

from __future__ import annotations

import argparse
import importlib
import math
import sys
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gemmsmith as gs
from gemmsmith.api.array import parse_device
from gemmsmith.dispatch.tuning import progress, workers
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime import memory
from gemmsmith.runtime.gpu import gpu_for
from support.planning import idle_gpu
from support.products import dtype_of

FACTOR = 10
# Caches and a card's power limit favour the smaller job by up to this much.
SLACK = 1.5
# Shorter times count as this long, since they are mostly noise.
LEAST_PLANNING, LEAST_RUN = 5e-3, 2e-5
# Twice a card's clock.
_SPIN_CYCLES_A_SECOND = 4e9
# On the CPU, sizes from this one up are divided by the next.
_LONG, _CPU_DIVISOR = 256, 8
# These sizes add weights, but no arithmetic.
_SHARED_OUT = ("groups", "experts")


class Arrays:
    """Makes a job's operands. For "idle" they are never touched, so they take no memory."""

    def __init__(self, machine: str) -> None:
        self._machine, self._rng = machine, np.random.default_rng(0)

    def __call__(self, *shape: int, dtype: str = "bfloat16") -> gs.Array:
        if self._machine == "cuda":
            torch = importlib.import_module("torch")
            return gs.array(torch.randn(shape, dtype=getattr(torch, dtype), device="cuda"))
        if self._machine == "idle":
            return gs.array(np.empty(shape, dtype_of(dtype)))
        return gs.array(self._rng.standard_normal(shape, np.float32).astype(dtype_of(dtype)))

    def on_host(self, *shape: int) -> np.ndarray:
        return self(*shape, dtype="float32").numpy()

    def integers(self, below: int, *shape: int, is_sorted: bool = False) -> gs.Array:
        values = self._rng.integers(below, size=shape, dtype=np.int32)
        return gs.array(
            np.sort(values) if is_sorted else values, device="cuda" if self._machine == "cuda" else None
        )


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any] = {}  # noqa: RUF012


def product(new: Arrays, m: int, n: int, k: int, dtype: str = "bfloat16", **options: Any) -> Call:
    return Call(gs.matmul, (new(m, k, dtype=dtype), new(n, k, dtype=dtype).mT), options)


def quantised(new: Arrays, m: int, n: int, k: int, weight: str, activation: str | None = None) -> Call:
    x = gs.quantize(new(m, k), activation) if activation else new(m, k)
    return Call(gs.matmul, (x, gs.quantize(new(n, k), weight).T))


def quantising(new: Arrays, n: int, k: int, name: str) -> Call:
    return Call(gs.quantize, (new(n, k), name))


def ragged(new: Arrays, groups: int, m: int, n: int, k: int) -> Call:
    return Call(gs.ragged_matmul, (new(m, k), new(groups, n, k).mT, new.integers(m, groups, is_sorted=True)))


def ragged_outer(new: Arrays, groups: int, m: int, n: int, k: int) -> Call:
    return Call(gs.ragged_outer, (new(k, m), new(k, n), new.integers(k, groups, is_sorted=True)))


def listed(new: Arrays, count: int, m: int, k: int) -> Call:
    rows = [m - 8 * (place % 20) % (m // 2) for place in range(count)]
    return Call(gs.grouped_matmul, ([new(x, k) for x in rows], [new(512, k).mT for _ in rows]))


def gated_mlp(new: Arrays, tokens: int, width: int, hidden: int, **options: Any) -> Call:
    weights = new(hidden, width), new(hidden, width), new(width, hidden)
    return Call(gs.gated_mlp, (new(tokens, width), *weights), options)


def moe(new: Arrays, tokens: int, experts: int, width: int, hidden: int) -> Call:
    weights = new(experts, 2 * hidden, width), new(experts, width, hidden)
    return Call(gs.moe, (new(tokens, width), *weights, new.integers(experts, tokens, 4), new(tokens, 4)))


def loss(new: Arrays, tokens: int, words: int, width: int) -> Call:
    return Call(gs.linear_cross_entropy, (new(tokens, width), new(words, width), new.integers(words, tokens)))


def einsum(new: Arrays, subscripts: str, **sizes: int) -> Call:
    terms = subscripts.partition("->")[0].split(",")
    return Call(gs.einsum, (subscripts, *(new(*(sizes[x] for x in term), dtype="float32") for term in terms)))


def offloaded(new: Arrays, m: int, n: int, k: int) -> Call:
    return Call(gs.matmul, (new.on_host(m, k), new.on_host(n, k).T), {"device": "cuda"})


def _two_matrices(total: Any) -> Any:
    return total, gs.ops.gelu(total)


def _reductions(total: Any) -> Any:
    return gs.ops.reduce_argmax(total, -1), gs.ops.reduce_logsumexp(total, -1), gs.ops.reduce_sum(total, -2)


_CUBE, _HALF = dict.fromkeys("mnk", 4096), dict.fromkeys("mnk", 2048)
_DECODING, _MLP = _CUBE | {"m": 16}, {"tokens": 2048, "width": 1024, "hidden": 4096}
# Each with its usual sizes. Layers run forward and backward.
JOBS: dict[str, tuple[Callable[..., Call], dict[str, int]]] = {
    "dense": (product, _CUBE),
    "float32": (partial(product, dtype="float32"), _HALF),
    "float64": (partial(product, dtype="float64"), _HALF),
    "float8": (partial(product, precision="float8"), _CUBE),
    "batch_invariant": (partial(product, batch_invariant=True), _DECODING),
    **{
        name: (partial(quantised, weight=name), _DECODING)
        for name in ("int8", "int4", "nf4", "mxfp4", "nvfp4")
    },
    "codes": (partial(quantised, weight="float8_e4m3fn", activation="float8_e4m3fn"), _CUBE),
    "expanded": (partial(quantised, weight="mxfp8", activation="mxfp8"), _CUBE),
    **{f"to_{x}": (partial(quantising, name=x), {"n": 4096, "k": 4096}) for x in ("int8", "int4", "nvfp4")},
    "outputs": (partial(product, epilogue=_two_matrices), _HALF),
    "reductions": (partial(product, epilogue=_reductions), _CUBE | {"k": 256}),
    "ragged": (ragged, {"groups": 16, "m": 8192, "n": 1024, "k": 1024}),
    "ragged_outer": (ragged_outer, {"groups": 16, "m": 1024, "n": 1024, "k": 8192}),
    "list": (listed, {"count": 40, "m": 512, "k": 512}),
    "gated_mlp": (gated_mlp, _MLP),
    "float8_mlp": (partial(gated_mlp, precision="float8"), _MLP),
    "moe": (moe, {"tokens": 2048, "experts": 16, "width": 1024, "hidden": 512}),
    "loss": (loss, {"tokens": 2048, "words": 32000, "width": 1024}),
    "einsum": (
        partial(einsum, subscripts="imae,mbej->ijab"),
        dict(zip("imaebj", (16, 16, 48, 48, 48, 16), strict=True)),
    ),
    "chain": (partial(einsum, subscripts="ij,jk,kl->il"), dict.fromkeys("ijkl", 1024)),
    "device": (offloaded, _HALF),
}
_LAYERS = (gs.gated_mlp, gs.moe, gs.linear_cross_entropy)


def runner(call: Call, new: Arrays) -> Callable[[], Any]:
    function, arguments, options = call
    if function not in _LAYERS:
        return partial(function, *arguments, **options)
    leaves = [gs.array(x, requires_grad=not x.view.dtype.is_integer) for x in arguments]
    seed = 1 if function is gs.linear_cross_entropy else new(*arguments[0].shape)

    def step() -> Any:
        with gs.Tape() as tape:
            result = function(*leaves, **options)
        tape.backward(grads={result: seed})
        return result

    return step


def bytes_of(x: Any) -> int:
    if isinstance(x, tuple | list):
        return sum(map(bytes_of, x))
    if isinstance(x, gs.Array):
        return math.prod(x.shape) * x.view.dtype.itemsize
    return getattr(x, "nbytes", 0)


@contextmanager
def watching_memory(machine: str) -> Iterator[Callable[[], int]]:
    """Gives the most that has been allocated within the block, and not yet freed."""
    if machine != "cuda":
        tracemalloc.start()
        yield lambda: tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return
    count, used = memory._Pool.count, [0]

    def counted(pool: Any, change: int) -> None:
        used.append(used[-1] + change)
        count(pool, change)

    with mock.patch.object(memory._Pool, "count", counted):
        yield lambda: max(used)


class Costs(NamedTuple):
    arithmetic: int
    arrays: int
    planning: float
    run: float
    # On a card, the part of a run that the host does not hold up.
    kernels: float
    extra: int


def measured(make: Callable[..., Call], sizes: dict[str, int], machine: str) -> Costs:
    call = make(new := Arrays(machine), **sizes)
    wait = importlib.import_module("torch").cuda.synchronize if machine == "cuda" else lambda: None
    clock = time.perf_counter if machine == "cuda" else time.process_time

    def timed(function: Callable[[], Any]) -> float:
        wait()
        # It turns the garbage collector off, whose pauses depend on all else that the process holds.
        return timeit.timeit(lambda: (function(), wait()), timer=clock, number=1)

    explain, run = partial(gs.explain, call.function, *call.arguments, **call.options), runner(call, new)
    planning = 0 if call.function is gs.quantize else timed(explain)
    with watching_memory(machine) as peak:
        results = bytes_of(run())
        extra = peak() - results * ("device" not in call.options or machine != "cuda")
    seconds = 0 if machine == "idle" else min(timed(run) for _ in range(3))
    kernels = min(on_device(run, seconds) for _ in range(2)) if machine == "cuda" else 0
    arithmetic = math.prod(size for name, size in sizes.items() if name not in _SHARED_OUT)
    return Costs(arithmetic, bytes_of(call.arguments) + results, planning, seconds, kernels, max(extra, 0))


def on_device(run: Callable[[], Any], seconds: float) -> float:
    """The card first spins for longer than the whole run took, so that it finds all its work queued."""
    cuda = importlib.import_module("torch").cuda
    start, end = (cuda.Event(enable_timing=True) for _ in range(2))
    cuda._sleep(int(seconds * _SPIN_CYCLES_A_SECOND))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def grown(sizes: dict[str, int]) -> dict[str, dict[str, int]]:
    return {name: sizes | {name: FACTOR * size} for name, size in sizes.items()}


def row(title: str, usual: Costs, large: Costs) -> str:
    """Extra memory counts as no less than the usual job's arrays, since a copy of those may come or go."""
    own = max(large.arithmetic / usual.arithmetic, large.arrays / usual.arrays)
    ratios = {
        "planning": large.planning / max(usual.planning, LEAST_PLANNING),
        "run": large.run / max(usual.run, LEAST_RUN),
        "kernels": large.kernels / max(usual.kernels, LEAST_RUN),
        "extra": large.extra / max(usual.extra, usual.arrays),
    }
    units = {"planning": 1e-3, "run": 1e-3, "kernels": 1e-3, "extra": 2**20}
    cells = (
        f"{getattr(usual, x) / unit:9.2f}{getattr(large, x) / unit:9.2f}{ratios[x]:6.1f}"
        for x, unit in units.items()
    )
    flagged = [name for name, ratio in ratios.items() if ratio > SLACK * own]
    return f"{title:<22}{own:5.1f} |" + " |".join(cells) + f"  TOO FAST: {', '.join(flagged)}" * bool(flagged)


def build(names: list[str]) -> None:
    """Finds the jobs' kernels on an idle GPU like the card, and compiles them in parallel."""
    card, kernels, load = gpu_for(parse_device("cuda")), [], Kernel.load

    def noted(kernel: Kernel, gpu: Any) -> Any:
        kernels.append(kernel)
        return load(kernel, gpu)

    like = idle_gpu(card.target.name, multiprocessors=card.multiprocessors, name=card.name)
    with like, mock.patch.object(Kernel, "load", noted):
        for make, sizes in map(JOBS.get, names):
            for each in (sizes, *grown(sizes).values()):
                call = make(new := Arrays("idle"), **each)
                # Its run would copy the panels.
                if "device" in call.options:
                    gs.plan(*call.arguments, **call.options)
                else:
                    runner(call, new)()
    workers.compile_kernels(card, kernels, progress.silent)


def rows_of(name: str, machine: str) -> Iterator[str]:
    make, sizes = JOBS[name]
    if machine == "cpu":
        sizes = {x: size // _CPU_DIVISOR if size >= _LONG else size for x, size in sizes.items()}
    # The first plan of its kind imports modules.
    function, arguments, options = make(Arrays(machine), **dict.fromkeys(sizes, 8))
    if function is not gs.quantize:
        gs.explain(function, *arguments, **options)
    usual = measured(make, sizes, machine)
    for size, each in grown(sizes).items():
        yield row(f"{name} {size}", usual, measured(make, each, machine))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("machine", choices=("cuda", "cpu", "idle"))
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}")
    given = parser.parse_args(arguments)
    known = [name for name in JOBS if (name, given.machine) != ("device", "cpu")]
    if unknown := set(given.jobs) - set(known):
        parser.error(f"no job is named {', '.join(unknown)}")
    if given.machine == "cuda":
        build(given.jobs or known)
    titles = (f"{x:>18} ratio" for x in ("planning, ms", "run, ms", "kernels alone, ms", "extra memory, MiB"))
    print(f"{'ten times the':<22}  job |" + " |".join(titles))
    flagged = 0
    with idle_gpu() if given.machine == "idle" else nullcontext(), np.errstate(all="ignore"):
        for line in (line for name in given.jobs or known for line in rows_of(name, given.machine)):
            print(line, flush=True)
            flagged += "TOO FAST" in line
    print(f"{flagged} rows are flagged")
    return int(flagged > 0)


if __name__ == "__main__":
    sys.exit(main())
