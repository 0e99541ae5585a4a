"""Runs small, awkward cases of every tile kernel family, for NVIDIA's compute-sanitizer to watch.

    python tests/backends/tile/sanitize.py --part 0/6    # fills the kernel cache
    compute-sanitizer --padding 256 --error-exitcode 1 python tests/backends/tile/sanitize.py --part 0/6

Every array is an allocation of its own, outside any pool. It loads no array library but NumPy, and exits with
1 if a result differs from the CPU's, or if a whole run on Hopper leaves out a kernel or a part of the GEMM.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import gemmsmith as gs
from gemmsmith.api.array import parse_device
from gemmsmith.autodiff.layers import cross_entropy, gated_mlp
from gemmsmith.backends.tile import contraction
from gemmsmith.backends.tile.gemm import KNOBS
from gemmsmith.kernels.gemm.spec import GemmSpec, Part, Tiling
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime import memory
from gemmsmith.runtime.gpu import gpu_for, lowered_to
from support import contractions
from support.fuzz.judge import favouring
from support.products import dtype_of, widened
from support.quantized import DISTINCT, Kind, exact, reordered

E4M3 = "float8_e4m3fn"
INT4 = Kind("int4", 128)
ONLY_ON_BLACKWELL = {"gemm.microscale:words", "LoadMicroscaled", "Microscale"}
# A plan takes these again with each call.
_ARRAY_OPTIONS = ("bias", "epilogue_args", "scale_a", "scale_b")


class Maker:
    """Makes a case's calls on small integers, whose sums are exact in any order. Each gives its results."""

    def __init__(self, case: Case, device: str, is_reference: bool, is_slow: bool) -> None:
        self._case, self._device, self._rng = case, device, np.random.default_rng(0)
        self._impl = {} if is_reference else {"impl": "tile"}
        self._pin = {} if is_reference or not case.name else {"kernel": case.name, "knobs": case.knobs}
        *batch, self._m, self._n, self._k = case.sizes
        self._batch = [min(size, 2) for size in batch] if is_slow else batch
        self._a = self._matrix(self._m, self._k, case.order[0])
        self._b = self._matrix(self._k, self._n, case.order[1])

    def plain(self, **options: Any) -> Any:
        return self._call(self._a, self._b, **options)

    def update(self) -> Any:
        return self._call(self._a, self._b, self._matrix(self._m, self._n))

    def gated(self) -> Any:
        gate, bias = self._matrix(self._m, self._n), self._matrix(1, self._n)
        return self.plain(bias=bias, epilogue=lambda total, gate: total * gate, epilogue_args=[gate])

    def outputs(self, reductions: Sequence[tuple[str, int | None]] = (), matrices: int = 1) -> Any:
        def epilogue(total: Any) -> tuple[Any, ...]:
            reduced = (getattr(gs.ops, f"reduce_{name}")(total, axis) for name, axis in reductions)
            return *(total * (n + 1) for n in range(matrices)), *reduced

        return self.plain(epilogue=epilogue)

    def mixed(self) -> Any:
        return self._call(gs.array(self._a.numpy(), "int8", self._device), self._b)

    def weight(self, kind: Kind = INT4) -> Any:
        return self._call(self._a, self._codes(self._n, self._k, kind).mT)

    def both_quantized(self, kind: Kind) -> Any:
        return self._call(self._codes(self._m, self._k, kind), self._codes(self._n, self._k, kind).mT)

    def sorted_weight(self) -> Any:
        weight = reordered(self._rng, (self._n, self._k))[0].to(self._device)
        return self._call(self._a, weight.T), weight.dequantize()

    def round_trip(self, kind: Kind) -> Any:
        return kind.of(self._a).dequantize()

    def block_scaled(self, is_one_sided: bool = False) -> Any:
        steps, strips = -(-self._k // 128), -(-self._n // 128)
        of_b = self._n if is_one_sided else (steps, strips)
        scales = {"scale_a": np.full((self._m, steps), 2.0), "scale_b": np.full(of_b, 0.25)}
        return self.plain(**{x: self._put(y, "float32") for x, y in scales.items()}, out_dtype="bfloat16")

    def triangular(self) -> Any:
        return self._call(gs.triangular(self._a), self._b)

    def symmetric(self) -> Any:
        return self._call(gs.symmetric(self._a), self._b)

    def diagonal(self) -> Any:
        return self._call(gs.diagonal(self._put(self._a.numpy()[0].copy())), self._b)

    def gram(self) -> Any:
        return self._call(self._a, product=gs.gram)

    def ragged_rows(self, kind: Kind | None = None, **options: Any) -> Any:
        x, w = self._matrix(self._m, self._k, batch=()), kind and self._codes(self._n, self._k, kind).mT
        return self._call(
            x, self._b if w is None else w, self._ends(self._m), product=gs.ragged_matmul, **options
        )

    def ragged_outer(self, **options: Any) -> Any:
        x, y = (self._matrix(self._k, size, batch=()) for size in (self._m, self._n))
        return self._call(x, y, self._ends(self._k), product=gs.ragged_outer, **options)

    def listed(self, orders: Sequence[str] = ("nt",)) -> Any:
        sizes = [(self._m, self._n, self._k), (8, self._n + 96, self._k + 128), (self._m + 64, 24, 8)]
        pairs = [(self._matrix(m, k, x), self._matrix(k, n, y)) for m, n, k in sizes for x, y in orders]
        return gs.grouped_matmul(*zip(*pairs, strict=True), **self._impl)

    def einsum(self, subscripts: str, is_direct: bool = False) -> Any:
        sizes = {"m": self._m, "n": self._n, "k": self._k, "x": 3, "y": 5}
        terms = subscripts.partition("->")[0].split(",")
        operands = [self._put(self._rng.integers(-1, 2, [sizes[x] for x in term])) for term in terms]
        indirect = mock.patch.object(contraction, "_microseconds", lambda *_: 1e9)
        with contractions.any_sharing(np.random.default_rng(self._k)) if is_direct else indirect:
            return gs.einsum(subscripts, *operands, **self._impl)

    def mlp(self, **options: Any) -> Any:
        gate, up = (self._matrix(self._n, self._k) for _ in range(2))
        trained = [self._a, gate, up, self._matrix(self._k, self._n)]
        with mock.patch.object(gated_mlp, "SHORTEST_SIDE", 1):
            return self._trained(partial(gs.gated_mlp, activation="relu", **options), trained)

    def experts(self, kind: Kind | None = None) -> Any:
        make = partial(self._codes, kind=kind) if kind else self._matrix
        gate_up, down = make(2 * self._n, self._k), make(self._k, self._n)
        x, weights = (self._matrix(self._m, size, batch=()) for size in (self._k, 3))
        ids = self._put(self._rng.integers(-1, self._batch[0] + 1, (self._m, 3)), "int32")

        def layer(x: Any, weights: Any, gate_up: Any = gate_up, down: Any = down, **options: Any) -> Any:
            return gs.moe(x, gate_up, down, ids, weights, activation="relu", **options)

        return self._trained(layer, [x, weights, *([] if kind else [gate_up, down])])

    def loss(self, **options: Any) -> Any:
        labels = self._put(self._rng.integers(self._n, size=self._m), "int64")

        def layer(x: Any, w: Any, bias: Any, **more: Any) -> Any:
            return gs.linear_cross_entropy(x, w, labels, bias=bias, temperature=32, **options, **more)

        trained = [self._a, self._matrix(self._n, self._k), self._put(np.ones(self._n))]
        with mock.patch.multiple(cross_entropy, FEWEST_LOGITS=1, FEWEST_TOKENS=1):
            return self._trained(layer, trained)

    def _trained(self, layer: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        """The result without gradients and with them, and those."""
        leaves = [gs.array(x, requires_grad=True) for x in arrays]
        with gs.Tape() as tape:
            result = layer(*leaves, **self._impl)
        tape.backward(grads={result: self._put(np.ones(result.shape), result.dtype)})
        return layer(*arrays, **self._impl), result, *(x.grad for x in leaves)

    def _call(self, *operands: Any, product: Any = gs.matmul, **options: Any) -> Any:
        plan = gs.plan(product, *operands, **options, **self._impl, **self._pin)
        return plan(*operands, **{name: options[name] for name in _ARRAY_OPTIONS if name in options})

    def _put(self, values: np.ndarray, dtype: Any = None) -> gs.Array:
        return gs.array(values.astype(dtype_of(dtype or self._case.dtype)), device=self._device)

    def _ends(self, length: int) -> gs.Array:
        return self._put(np.sort(self._rng.integers(0, length, self._batch)), "int32")

    def _codes(self, rows: int, columns: int, kind: Kind) -> gs.Quantized:
        shape, name = (*self._batch, rows, columns), self._case.dtype
        return exact(self._rng, shape, kind, name, nf4_codes=(0, 7, 15), counts_as=name)[0].to(self._device)

    def _matrix(self, rows: int, columns: int, letter: str = "n", batch: Any = None) -> gs.Array:
        shape = (*(self._batch if batch is None else batch), *(rows, columns)[:: 1 if letter == "n" else -1])
        real, imaginary = self._rng.integers(-3, 4, (2, *shape))
        array = self._put(real + 1j * imaginary if "complex" in self._case.dtype else real)
        return array if letter == "n" else array.mT


class Case(NamedTuple):
    """`knobs` are changes to the untuned ones. A generation that refuses them skips the case."""

    # The algorithm that is pinned, if one is.
    name: str | None
    # Any batch, then M, N and K.
    sizes: tuple[int, ...]
    dtype: str = "bfloat16"
    order: str = "nt"
    make: Callable[[Maker], Any] = Maker.plain
    knobs: Mapping[str, Any] = {}
    # Where the CPU rounds at other steps: how far a result may be from its own, as a share of the largest.
    slack: float = 0
    favoured: str | None = None

    def __str__(self) -> str:
        make = self.make if isinstance(self.make, partial) else partial(self.make)
        words = (self.name, make.func.__name__, make.keywords, self.sizes, self.dtype, self.order)
        return " ".join(str(word) for word in words if word)


def _tiling(block_m: int, block_n: int, teams: int, **more: Any) -> dict[str, Any]:
    """Every knob, so that the untuned ones cannot make it invalid."""
    sizes = {"block_m": block_m, "block_n": block_n, "block_k": 32, "stages": 3, "teams": teams}
    return {name: knob.default for name, knob in KNOBS.items()} | sizes | more


# Its tiles outnumber a card's multiprocessors, so that persistent blocks take several.
_MANY = (70, 136, 72, 136)
_ROWS, _EVERY = (
    (("argmax", -1), ("logsumexp", -1), ("sum", -1)),
    (("absmax", -2), ("argmin", None), ("sum", -1)),
)
_FLOAT8 = partial(Maker.plain, precision="float8")
# A few roundings to 16 bits, and to float8.
_ROUNDED, _COARSE = 2**-5, 2**-2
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
    Case("gemm", (77, 136, 400), E4M3, make=partial(Maker.block_scaled, is_one_sided=True)),
    Case("decode", (77, 136, 400), make=Maker.mixed),
    Case("decode", (5, 200, 1040), make=Maker.weight),
    Case("decode", (77, 136, 400), "float16", make=Maker.weight),
    Case("gemm", (300, 72, 300), make=Maker.triangular),
    Case("gemm", (131, 72, 131), make=Maker.symmetric),
    Case("gemm", (264, 264, 72), make=Maker.gram, knobs=_tiling(64, 64, 1)),
    Case("stored", (328, 72, 328), make=Maker.triangular),
    Case("stored", (328, 72, 328), make=Maker.symmetric),
    Case("diagonal", (77, 131, 77), "float32", "nn", Maker.diagonal),
    Case("split", (131, 77, 520), "float32", "nn"),
    Case("split", (132, 76, 100), "float32", "tn", knobs={"fused": "both"}),
    Case(
        "split",
        (131, 77, 200),
        "float32",
        make=partial(Maker.plain, precision="tf32x3"),
        knobs={"scheme": "f16x3"},
    ),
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
    Case("plain", (19, 23, 1100), "float32", knobs={"parts": 4}),
    Case("vector", (2, 19, 9000), knobs={"parts": 4}),
    Case("gemm", (9, 200, 1040), knobs=_tiling(64, 16, 1, swap=True, cluster_k=3)),
    Case("gemm", (200, 72, 1040), make=Maker.update, knobs=_tiling(64, 64, 1, cluster_k=4, occupancy=2)),
    Case("gemm", (264, 136, 72), knobs=_tiling(64, 64, 1, swap=True, store_buffers=1, prefetch=2)),
    Case("split", (131, 77, 1100), "float32", knobs={"fused": "none", "scheme": "bf16x6"}),
    Case("split", (131, 77, 300), "float32", knobs={"fused": "none", "scheme": "bf16x6", "fold": 16}),
    Case("ragged split", (7, 300, 72, 136), "float32", make=Maker.ragged_rows),
    Case(None, (1030, 1024, 0), make=Maker.update),
    # Lists of one layout, of mixed ones, of single elements, and of wider types.
    Case(None, (72, 40, 72), make=Maker.listed),
    Case(None, (72, 40, 72), make=partial(Maker.listed, orders=("nt", "tn"))),
    Case(None, (77, 41, 73), make=partial(Maker.listed, orders=("nt", "tn"))),
    Case(None, (72, 40, 72), "float32", make=Maker.listed),
    Case(None, (520, 392, 520), "float32", make=Maker.listed),
    # Quantised operands.
    *(Case("decode", (m, 203, 432), make=partial(Maker.weight, kind=x)) for x in DISTINCT for m in (5, 77)),
    *(Case(None, (2, 131, 203), "float16", "nn", partial(Maker.round_trip, kind=x)) for x in DISTINCT),
    *(
        Case(None, (131, 203, 300), make=partial(Maker.round_trip, kind=Kind(E4M3, x)), order="tn")
        for x in (None, 128)
    ),
    Case(None, (3, 1, 16500), make=partial(Maker.round_trip, kind=Kind("int8", None))),
    Case("decode", (7, 300, 72, 200), make=partial(Maker.ragged_rows, kind=INT4)),
    Case(None, (9, 72, 200), "float16", make=Maker.sorted_weight),
    Case(None, (45, 77, 200), "float32", make=Maker.weight),
    Case(None, (77, 136, 400), make=partial(Maker.both_quantized, kind=Kind(E4M3, 128))),
    Case("microscale", (77, 136, 416), make=partial(Maker.both_quantized, kind=Kind("mxfp8", 32))),
    # precision="float8".
    Case("float8", (77, 131, 200), make=_FLOAT8),
    Case("float8", (77, 136, 300), "float16", "tn", _FLOAT8, {"blocks": "a"}),
    Case("float8", (7, 300, 72, 136), make=partial(Maker.ragged_rows, precision="float8")),
    Case("float8", (7, 72, 40, 300), make=partial(Maker.ragged_outer, precision="float8")),
    # float64, natively and through int8.
    Case("float64", (77, 131, 93), "float64", make=Maker.update),
    Case("float64", (2, 45, 67, 33), "complex128", "tn"),
    Case("residues", (300, 131, 530), "float64", make=Maker.update),
    Case("residues", (77, 131, 93), "complex128", "tn"),
    Case("residues", (300, 300, 93), "float64", make=Maker.gram),
    # Several outputs, from registers and through scratch.
    Case(None, (300, 264, 136), make=partial(Maker.outputs, matrices=2), favoured="gemm"),
    Case(None, (300, 520, 136), make=partial(Maker.outputs, reductions=_ROWS), slack=1e-5, favoured="gemm"),
    Case(None, (77, 131, 93), make=partial(Maker.outputs, reductions=_ROWS, matrices=0), slack=1e-5),
    Case(None, (2, 77, 1131, 23), "float32", make=partial(Maker.outputs, reductions=_EVERY)),
    Case(
        None,
        (7, 300, 72, 136),
        make=partial(Maker.ragged_rows, epilogue=lambda x: (x, gs.ops.reduce_max(x, -1))),
    ),
    # Layers, with their gradients.
    Case(None, (300, 200, 136), make=Maker.mlp, slack=_ROUNDED, favoured="gemm"),
    Case(None, (45, 67, 21), "float16", make=Maker.mlp, slack=_ROUNDED),
    Case(
        None, (300, 200, 136), make=partial(Maker.mlp, precision="float8"), slack=_COARSE, favoured="float8"
    ),
    Case(None, (5, 700, 72, 136), make=Maker.experts, slack=_ROUNDED, favoured="gather"),
    Case(None, (5, 9, 72, 136), make=partial(Maker.experts, kind=INT4), slack=_ROUNDED),
    Case(None, (3, 45, 19, 23), "float32", make=Maker.experts, slack=1e-5),
    Case(None, (600, 1003, 72), make=Maker.loss, slack=_ROUNDED, favoured="gemm"),
    Case(
        None, (77, 520, 136), "float16", make=partial(Maker.loss, softcap=5), slack=_ROUNDED, favoured="gemm"
    ),
    Case(None, (77, 131, 23), "float32", make=partial(Maker.loss, reduction="none"), slack=1e-4),
    # The passes of contractions.
    Case(None, (77, 41, 73), make=partial(Maker.einsum, subscripts="mxky,ynkx->nm")),
    Case(None, (77, 41, 73), "float32", make=partial(Maker.einsum, subscripts="mkx,kn->xnm", is_direct=True)),
    Case(None, (77, 41, 1030), "complex64", make=partial(Maker.einsum, subscripts="mmk,k->", is_direct=True)),
)


def results_of(case: Case, device: str, is_reference: bool, is_slow: bool) -> list[np.ndarray]:
    with favouring(case.favoured) if case.favoured else nullcontext():
        found = case.make(Maker(case, device, is_reference, is_slow))
    return [widened(gs.array(x).numpy()) for x in (found if isinstance(found, tuple | list) else [found])]


def results_on_gpu(case: Case, device: str, is_slow: bool = False) -> list[np.ndarray] | None:
    try:
        return results_of(case, device, False, is_slow)
    except gs.ArgumentError as error:
        if not case.name or "cannot serve" not in str(error):
            raise
        print(f"    skipped: {error}")
        return None


def _settings(part: Any) -> Iterator[str]:
    """Of a class, all its fields that have a default. Of an instance, those that differ from it."""
    kind = part if isinstance(part, type) else type(part)
    for field in dataclasses.fields(kind):
        if field.default is not dataclasses.MISSING and (
            part is kind or getattr(part, field.name) != field.default
        ):
            owner = [each for each in kind.__mro__ if field.name in getattr(each, "__annotations__", ())][-1]
            yield f"{owner.__name__}.{field.name}"


def families() -> set[str]:
    """Every function that makes a library kernel, every part of the GEMM, and each of their settings."""
    folder, found = Path(gs.__file__).parent / "kernels", set()
    for path in folder.rglob("*.py"):
        module = ".".join(path.relative_to(folder).with_suffix("").parts)
        if path.stem == "spec":
            importlib.import_module(f"gemmsmith.kernels.{module}")
        for node in ast.parse(path.read_text()).body:
            returns = ast.unparse(node.returns) if getattr(node, "returns", None) else ""
            if returns.endswith("PrimFunc") and not node.name.startswith("_"):
                found.add(f"{module}:{node.name}")
    parts = Part.__subclasses__()
    for part in parts:
        parts += part.__subclasses__()
    return (
        found
        | {"outputs", "softmax"}
        | {x for part in (Tiling, *parts) for x in (part.__name__, *_settings(part))}
    )


@contextmanager
def noting(reached: set[str]) -> Iterator[None]:
    """Adds the `families` of the kernels that are loaded."""
    load = Kernel.load

    def noted(kernel: Kernel, gpu: Any) -> Any:
        reached.add(kernel.source if ":" in kernel.source else f"{kernel.source}:kernel")
        gemm, *more = kernel.specs or (None,)
        if isinstance(gemm, GemmSpec):
            reached.update(
                x for part in (gemm.tiling, *gemm.parts) for x in (type(part).__name__, *_settings(part))
            )
            reached.update("outputs" if type(each) is tuple else "softmax" for each in more if each)
        return load(kernel, gpu)

    with mock.patch.object(Kernel, "load", noted):
        yield


def faults(
    cases: Sequence[Case], gpu: Callable[[], AbstractContextManager[Any]], device: str
) -> Iterator[str]:
    reached, is_slow = set[str](), device == "cpu"
    for case in cases:
        print(case, flush=True)
        with gpu(), noting(reached):
            found, target = results_on_gpu(case, device, is_slow), gpu_for(parse_device(device)).target.name
        pairs = zip(found, results_of(case, "cpu", True, is_slow), strict=True) if found else ()
        for place, (ours, wanted) in enumerate(pairs):
            if not (abs(ours - wanted) <= case.slack * abs(wanted).max()).all():
                yield f"wrong: result {place} of {case}"
    print("reached:", *sorted(reached))
    if len(cases) == len(CASES) and target == "sm_90a" and not is_slow:
        yield from (f"no case runs {name}" for name in sorted(families() - reached - ONLY_ON_BLACKWELL))


def unpooled() -> Any:
    """As on a driver without pools. Within one, a stray access may land in memory that is mapped."""
    return mock.patch.object(memory, "_pool", lambda ordinal: None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", help="run an older generation's instructions on the card, such as sm_80")
    parser.add_argument("--simulate", metavar="TARGET", help="run in the simulator instead")
    parser.add_argument("--part", default="0/1", metavar="I/N", help="run every Nth case, from number I")
    given = parser.parse_args()
    first, step = map(int, given.part.split("/"))
    gpu = partial(lowered_to, given.target) if given.target else nullcontext
    gpu = partial(gs.simulate, given.simulate) if given.simulate else gpu
    with unpooled():
        found = list(faults(CASES[first::step], gpu, "cpu" if given.simulate else "cuda"))
    print(*found or ["every result is right"], sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
