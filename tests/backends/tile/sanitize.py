"""Runs small, awkward cases of every tile kernel family, for NVIDIA's compute-sanitizer to watch.

    python tests/backends/tile/sanitize.py    # fills the kernel cache
    compute-sanitizer --tool memcheck --error-exitcode 1 python tests/backends/tile/sanitize.py

It loads no array library but NumPy, and exits with 1 if a result is wrong or a family never ran.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.api.array import parse_device
from gemmsmith.backends.tile.algorithms import DENSE
from gemmsmith.backends.tile.gemm import KNOBS
from gemmsmith.core.problem import Problem
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning import progress, workers
from gemmsmith.planner.algorithm import Candidate, pinned
from gemmsmith.runtime.gpu import Gpu, gpu_for, lowered_to

# A plan takes these again with each call.
_ARRAY_OPTIONS = ("bias", "epilogue_args", "scale_a", "scale_b")


class Call(NamedTuple):
    operands: Sequence[Any]
    expected: np.ndarray
    options: Mapping[str, Any] = {}
    product: Callable[..., Any] = gs.matmul

    def gave(self, result: gs.Array) -> bool:
        return np.array_equal(result.numpy(), self.expected.astype(result.dtype))


class Maker:
    """Makes calls on small integers, whose sums are exact in any order."""

    def __init__(self, case: Case, gpu: Gpu) -> None:
        self._case, self._device, self._rng = case, str(gpu.device), np.random.default_rng(0)
        *batch, self._m, self._n, self._k = case.sizes
        # The simulator has few multiprocessors, and is slow.
        self._batch = [min(size, 2) for size in batch] if gpu.simulated else batch
        self._a, self._a_values = self._matrix(self._m, self._k, case.order[0])
        self._b, self._b_values = self._matrix(self._k, self._n, case.order[1])

    def plain(self) -> Call:
        return Call((self._a, self._b), self._a_values @ self._b_values)

    def update(self) -> Call:
        c, values = self._matrix(self._m, self._n)
        return Call((self._a, self._b, c), self.plain().expected + values)

    def three_products(self) -> Call:
        return self.plain()._replace(options={"precision": "tf32x3"})

    def gated(self) -> Call:
        (gate, gates), (bias, biases) = self._matrix(self._m, self._n), self._matrix(1, self._n)
        options = {"bias": bias, "epilogue": lambda total, gate: total * gate, "epilogue_args": [gate]}
        return Call((self._a, self._b), (self.plain().expected + biases) * gates, options)

    def mixed(self) -> Call:
        return self.plain()._replace(operands=(gs.array(self._a_values, "int8", self._device), self._b))

    def int4(self) -> Call:
        scales = np.full((self._n, -(-self._k // 128)), 2, np.float16)
        weight = gs.Quantized.from_codes(self._b_values.T.astype(np.int8), scales, "int4", group=128)
        return Call((self._a, weight.to(self._device).T), 2 * self.plain().expected)

    def block_scaled(self) -> Call:
        steps, strips = -(-self._k // 128), -(-self._n // 128)
        scales = {"scale_a": np.full((self._m, steps), 2.0), "scale_b": np.full((steps, strips), 0.25)}
        options = {name: gs.array(scale, "float32", self._device) for name, scale in scales.items()}
        return Call((self._a, self._b), self.plain().expected / 2, options | {"out_dtype": "bfloat16"})

    def block_scaled_on_one_side(self) -> Call:
        call, columns = self.block_scaled(), gs.array(np.full(self._n, 0.25), "float32", self._device)
        return call._replace(options={**call.options, "scale_b": columns})

    def triangular(self) -> Call:
        return Call((gs.triangular(self._a), self._b), np.tril(self._a_values) @ self._b_values)

    def symmetric(self) -> Call:
        whole = np.tril(self._a_values) + np.tril(self._a_values, -1).T
        return Call((gs.symmetric(self._a), self._b), whole @ self._b_values)

    def diagonal(self) -> Call:
        values = self._a_values[0]
        diagonal = gs.diagonal(gs.array(values, self._case.dtype, self._device))
        return Call((diagonal, self._b), values[:, None] * self._b_values)

    def gram(self) -> Call:
        return Call((self._a,), self._a_values @ self._a_values.T, product=gs.gram)

    def ragged_rows(self) -> Call:
        (x, values), (ends, groups) = self._matrix(self._m, self._k, batch=()), self._groups(self._m)
        expected = np.zeros((self._m, self._n))
        for rows, weights in zip(groups, self._b_values, strict=True):
            expected[rows] = values[rows] @ weights
        return Call((x, self._b, ends), expected, product=gs.ragged_matmul)

    def ragged_outer(self) -> Call:
        (x, left), (y, right) = (self._matrix(self._k, size, batch=()) for size in (self._m, self._n))
        ends, groups = self._groups(self._k)
        expected = np.stack([left[rows].T @ right[rows] for rows in groups])
        return Call((x, y, ends), expected, product=gs.ragged_outer)

    def _groups(self, length: int) -> tuple[gs.Array, list[slice]]:
        ends = np.sort(self._rng.integers(0, length, self._batch))
        return gs.array(ends, "int32", self._device), list(map(slice, [0, *ends], ends))

    def _matrix(
        self, rows: int, columns: int, letter: str = "n", batch: Sequence[int] | None = None
    ) -> tuple[gs.Array, np.ndarray]:
        shape = (*(self._batch if batch is None else batch), *(rows, columns)[:: 1 if letter == "n" else -1])
        real, imaginary = self._rng.integers(-3, 4, (2, *shape))
        values = real + 1j * imaginary if "complex" in self._case.dtype else real.astype(float)
        array = gs.array(values, self._case.dtype, self._device)
        return (array, values) if letter == "n" else (array.mT, values.swapaxes(-1, -2))


class Case(NamedTuple):
    """`knobs` are changes to the untuned ones. A generation that refuses them skips the case."""

    name: str
    # Any batch, then M, N and K.
    sizes: tuple[int, ...]
    dtype: str = "bfloat16"
    order: str = "nt"
    make: Callable[[Maker], Call] = Maker.plain
    knobs: Mapping[str, Any] = {}


def _tiling(block_m: int, block_n: int, teams: int, **more: Any) -> dict[str, Any]:
    """Every knob, so that the untuned ones cannot make it invalid."""
    sizes = {"block_m": block_m, "block_n": block_n, "block_k": 32, "stages": 3, "teams": teams}
    return {name: knob.default for name, knob in KNOBS.items()} | sizes | more


# Its tiles outnumber a card's multiprocessors, so that persistent blocks take several.
_MANY = (70, 136, 72, 136)
CASES = (
    Case("gemm", (136, 264, 200)),
    Case("gemm", (77, 131, 93), "float16", "nn", Maker.update),
    Case("gemm", (9, 200, 1040), knobs=_tiling(64, 16, 1, swap=True, parts=3)),
    Case("gemm", _MANY, order="tn", knobs=_tiling(64, 32, 1)),
    Case("gemm", _MANY, knobs=_tiling(128, 64, 2, cluster_m=2)),
    Case("gemm", _MANY, knobs=_tiling(64, 32, 2, ping_pong=True, cluster_m=2, cluster_n=2)),
    Case("gemm", _MANY, make=Maker.update, knobs=_tiling(128, 48, 2, defer=True)),
    Case("gemm", _MANY, make=Maker.gated, knobs=_tiling(64, 64, 2, ping_pong=True)),
    Case("gemm", (77, 131, 93), "int8", "nn"),
    Case("gemm", (77, 136, 400), "float8_e4m3fn", make=Maker.block_scaled),
    Case("gemm", (77, 136, 400), "float8_e4m3fn", make=Maker.block_scaled_on_one_side),
    Case("decode", (77, 136, 400), make=Maker.mixed),
    Case("decode", (5, 200, 1040), make=Maker.int4),
    Case("decode", (77, 136, 400), "float16", make=Maker.int4),
    Case("gemm", (300, 72, 300), make=Maker.triangular),
    Case("gemm", (131, 72, 131), make=Maker.symmetric),
    Case("gemm", (264, 264, 72), make=Maker.gram, knobs=_tiling(64, 64, 1)),
    Case("stored", (328, 72, 328), make=Maker.triangular),
    Case("stored", (328, 72, 328), make=Maker.symmetric),
    Case("diagonal", (77, 131, 77), "float32", "nn", Maker.diagonal),
    Case("split", (131, 77, 520), "float32", "nn"),
    Case("split", (132, 76, 100), "float32", "tn", knobs={"fused": "both"}),
    Case("split", (131, 77, 200), "float32", make=Maker.three_products, knobs={"scheme": "f16x3"}),
    Case("split", (70, 45, 260), "complex64", make=Maker.update),
    Case("ragged", (7, 300, 72, 136), make=Maker.ragged_rows),
    Case("ragged", (7, 72, 40, 300), make=Maker.ragged_outer),
    Case("ragged plain", (7, 77, 19, 23), "float64", make=Maker.ragged_rows),
    Case("small", (21, 16, 32, 32), "float16"),
    Case("small", (5, 13, 27, 33), "float64", "tn", Maker.update),
    Case("tiny", (301, 3, 3, 3), "float32", "nn"),
    Case("tiny", (37, 2, 5, 7), "float16", "tn", Maker.update),
    Case("vector", (1, 203, 1040)),
    Case("vector", (3, 75, 4099), "float32", "nn", Maker.update),
    Case("plain", (45, 67, 33), "float32", "nn"),
    Case("plain", (19, 23, 17), "complex128", "tn", Maker.update),
)


class Trial(NamedTuple):
    call: Call
    problem: Problem
    candidate: Candidate

    def is_right(self) -> bool:
        product, operands, options = self.call.product, self.call.operands, self.call.options
        pin = {"kernel": self.candidate.name, "knobs": self.candidate.knobs}
        plan = gs.plan(product, *operands, impl="tile", **options, **pin)
        arrays = {name: options[name] for name in _ARRAY_OPTIONS if name in options}
        return self.call.gave(plan(*operands, **arrays))


def prepare(case: Case, gpu: Gpu) -> Trial | None:
    call = case.make(Maker(case, gpu))
    problem = gs.explain(call.product, *call.operands, impl="tile", **call.options).problem
    (algorithm,) = (each for each in families.algorithms("tile", problem) if each.name == case.name)
    offer = pinned(algorithm, problem, gpu, case.knobs)
    if not isinstance(offer, Candidate):
        print(f"skipped {case.name} {problem}: {offer.reason}")
        return None
    return Trial(call, problem, offer)


_ALIGNED_SIZES = ((72, 40, 72), (8, 136, 200), (136, 24, 8))
# One for each kernel that a list can take: one layout, mixed ones, single elements, and no tensor cores.
LISTS = (
    [Case("list", sizes) for sizes in _ALIGNED_SIZES],
    [Case("list", sizes, order=order) for sizes in _ALIGNED_SIZES for order in ("nt", "tn")],
    [Case("list", (77, 41, 73), order=order) for order in ("nt", "tn")],
    [Case("list", sizes, "float32") for sizes in _ALIGNED_SIZES],
)


def is_list_right(cases: Sequence[Case], gpu: Gpu) -> bool:
    """A list of products is one launch, which no candidate stands for."""
    calls = [Maker(case, gpu).plain() for case in cases]
    results = gs.grouped_matmul(*zip(*(call.operands for call in calls), strict=True), impl="tile")
    return all(call.gave(result) for call, result in zip(calls, results, strict=True))


def faults(gpu: Gpu) -> Iterator[str]:
    trials = [trial for case in CASES if (trial := prepare(case, gpu))]
    workers.fill_cache(gpu, [trial.candidate for trial in trials], progress.silent)
    for trial in trials:
        title = f"{trial.candidate.name} {trial.problem}: {trial.candidate.reason}"
        print(title, flush=True)
        if not trial.is_right():
            yield f"wrong: {title}"
    yield from (f"wrong: the list {cases}" for cases in LISTS if not is_list_right(cases, gpu))
    names = {algorithm.name for algorithm in DENSE}
    yield from (f"no case runs {name}" for name in names - {trial.candidate.name for trial in trials})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", help="run an older generation's instructions on the card, such as sm_80")
    parser.add_argument("--simulate", metavar="TARGET", help="run in the simulator instead")
    given = parser.parse_args()
    on_card = lowered_to(given.target) if given.target else nullcontext()
    with gs.simulate(given.simulate) if given.simulate else on_card:
        found = list(faults(gpu_for(parse_device("cpu" if given.simulate else "cuda"))))
    print(*found or ["every result is right"], sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
