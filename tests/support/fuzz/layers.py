"""Random calls of `gs.gated_mlp`, `gs.moe` and `gs.linear_cross_entropy`, with their gradients.

Their values are small integers. With a piecewise linear activation, results and gradients must be exact.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy import special

import gemmsmith as gs
from gemmsmith.autodiff.layers import cross_entropy, gated_mlp
from support.fuzz.arena import AWKWARD, Arena, Copy, Layout
from support.fuzz.cases import EPILOGUES, Wrong
from support.fuzz.judge import CASES_IN_A_SETUP, Machine, pulled_back, written
from support.fuzz.setups import SizeClass, draw_sizes, pick, pick_codes, pick_favoured
from support.products import dtype_of, widened
from support.quantized import E2M1, NF4, Kind


class Activation(NamedTuple):
    given: Any
    # In NumPy.
    value: Callable[[Any], Any]
    slope: Callable[[Any], Any]
    is_exact: bool = False


ACTIVATIONS = {
    "relu": Activation(*EPILOGUES["relu"], lambda z: z > 0, True),
    "shift": Activation(lambda z: 1 - z, lambda z: 1 - z, lambda z: -np.ones_like(z), True),
    "silu": Activation(*EPILOGUES["silu"], lambda z: special.expit(z) * (1 + z * special.expit(-z))),
    "gelu": Activation(
        *EPILOGUES["gelu"], lambda z: special.ndtr(z) + z * np.exp(-z * z / 2) / math.tau**0.5
    ),
}
# The batch is the number of experts. M counts tokens, N hidden units or words, and K is the width.
_CARD_SIZES = {
    "edge": SizeClass(1, 0.3, (1, 3), (1, 3), (1, 3), (1, 3)),
    "thin": SizeClass(2, 1, (2, 12), (1, 32), (16, 400), (16, 300)),
    "medium": SizeClass(6, 1, (1, 9), (33, 300), (16, 300), (16, 200)),
    "heavy": SizeClass(1, 0.04, (8, 40), (500, 1500), (200, 1200), (100, 300)),
}
_SMALL_SIZES = {"edge": _CARD_SIZES["edge"], "medium": SizeClass(5, 1, (1, 5), (1, 150), (8, 140), (8, 80))}
_TYPES = {"bfloat16": 5, "float16": 2, "float32": 2, "float64": 1}
_MODES = {None: 6, "float8": 3, "native": 1, "tf32x3": 1, "tf32": 0.5, "bf16": 0.5}
# What one rounding, or the arithmetic of a smooth function, may cost. A result may be off by six of them.
_ERRORS = {"bfloat16": 2**-8, "float16": 2**-10, "float32": 2**-18, "float64": 2**-44}
# Six of float8's cover one rounding to it, and the short sums of Hopper's tensor cores.
_MODE_ERRORS = {"tf32x3": 2**-19, "tf32": 2**-10, "bf16": 2**-8, "float8": 2**-6}


class LayerSetup(NamedTuple):
    size_class: str
    # The experts, the most tokens, the hidden units or words, and the width.
    sizes: tuple[int, int, int, int]
    # The axes of `x` before its tokens, or the experts that each token chooses.
    extra: Any
    # Of each array that is given, by its name.
    dtypes: dict[str, str]
    layouts: dict[str, Layout]
    quantized: dict[str, Kind]
    options: dict[str, Any]
    trained: tuple[str, ...]
    library: str
    favoured: str | None
    # Whether it takes the ways of a large layer: pieces of tokens, or float8 codes between the products.
    as_if_large: bool


class _Layer(ABC):
    """One call: its arrays in an arena, and what its result and gradients must be."""

    function: Callable[..., Any]
    weights: tuple[str, ...]
    # A setup draws one value of each.
    OPTIONS: dict[str, dict[Any, float]]
    EXTRAS: Any = ((), (), (), (2,))

    def __init__(self, setup: LayerSetup, rng: np.random.Generator, is_on_gpu: bool) -> None:
        self.setup, self._rng, self._is_on_gpu, arena = setup, rng, is_on_gpu, Arena(rng)
        self.tokens = setup.sizes[1] - 16 * int(rng.integers(setup.sizes[1] // 64 + 1))
        self.given = {name: x.astype(dtype_of(setup.dtypes[name])) for name, x in self._drawn().items()}
        self._slots, self._marks = {}, {}
        for name, values in self.given.items():
            if kind := setup.quantized.get(name):
                operand = _as_codes(rng, values, kind)
                self._slots[name], self._marks[name] = arena.place(operand.array, Layout()), operand.marks
            else:
                self._slots[name] = arena.place(values, setup.layouts[name])
        seed, layout = self.given["seed"], setup.layouts.get("out")
        self.out = layout and arena.reserve(seed.shape, seed.dtype, layout)
        self.memory = arena.filled()
        mode = None if setup.dtypes["x"] == "float64" else setup.options["precision"]
        self._error = _ERRORS[setup.dtypes["x"]] + _MODE_ERRORS.get(mode, 0)

    @classmethod
    def types(cls, rng: np.random.Generator, dtype: str, options: dict[str, Any]) -> dict[str, str]:
        """Of its arrays, and of "seed", the result's gradient."""
        return dict.fromkeys(("x", *cls.weights), dtype) | {"seed": options.get("out_dtype") or dtype}

    def __str__(self) -> str:
        return f"gs.{self.function.__name__} of {self.tokens} tokens: {self.setup}"

    @property
    def options(self) -> dict[str, Any]:
        return self.setup.options

    def arrays(self, copy: Copy) -> dict[str, Any]:
        arrays = {name: copy.put(slot) for name, slot in self._slots.items()}
        return arrays | {name: gs.Quantized(arrays[name], marks) for name, marks in self._marks.items()}

    @abstractmethod
    def _drawn(self) -> dict[str, np.ndarray]:
        """Its arrays, by name."""

    @abstractmethod
    def expected(self) -> dict[str, tuple[np.ndarray, Any]]:
        """The result as "out", and each gradient: in double precision, with a bound or None if exact."""

    def _signs(self, *shape: int, density: float = 1) -> np.ndarray:
        draws = self._rng.random(shape, np.float32)
        return (draws < density / 2).astype(np.float32) - (draws >= 1 - density / 2)

    def compare(self, name: str, found: np.ndarray, wanted: np.ndarray, bound: Any) -> None:
        like = self.given["seed" if name == "out" else name]
        if (found.shape, found.dtype) != (like.shape, like.dtype):
            raise Wrong(f"{name} is {found.dtype} {found.shape}, not {like.dtype} {like.shape}")
        found, wanted = widened(found).reshape(np.shape(wanted)), np.asarray(wanted)
        if bound is None:
            is_right = found == widened(wanted.astype(like.dtype))
        else:
            is_right = (abs(found - wanted) <= bound) | (np.isnan(found) & np.isnan(wanted))
        if not is_right.all():
            place = tuple(map(int, (wrong := np.argwhere(~is_right))[0]))
            raise Wrong(
                f"{name} is wrong in {len(wrong)} places: {found[place]}, not {wanted[place]}, at {place}"
            )


class Mlp(_Layer):
    function, weights = staticmethod(gs.gated_mlp), ("gate", "up", "down")
    OPTIONS = {  # noqa: RUF012
        "batch_invariant": {None: 4, True: 1},
        "out_dtype": {None: 5, "float32": 1},
        "activation": {"relu": 2, "shift": 2, "silu": 2, "gelu": 1},
    }

    @property
    def options(self) -> dict[str, Any]:
        return self.setup.options | {"activation": ACTIVATIONS[self.setup.options["activation"]].given}

    def _drawn(self) -> dict[str, np.ndarray]:
        _, _, hidden, width = self.setup.sizes
        drawn = {name: self._signs(*self.setup.extra, self.tokens, width) for name in ("x", "seed")}
        gate, up, down = (self._weight(hidden, width) for _ in range(3))
        return drawn | {"gate": gate, "up": up, "down": down.T}

    def _weight(self, rows: int, columns: int) -> np.ndarray:
        """A line has about one value that is not zero, so that sums fit 8 bits. For float8, at most one."""
        if self.setup.options["precision"] != "float8":
            return self._signs(rows, columns, density=2 / (rows + columns))
        weight, count = np.zeros((rows, columns), np.float32), min(rows, columns)
        weight[tuple(self._rng.permutation(size)[:count] for size in weight.shape)] = self._signs(count)
        return weight

    def expected(self) -> dict[str, tuple[np.ndarray, Any]]:
        activation = ACTIVATIONS[self.setup.options["activation"]]
        given = {name: widened(x) for name, x in self.given.items()}
        wanted = self._reference(given, activation, lambda x: x)
        if activation.is_exact:
            return {name: (x, None) for name, x in wanted.items()}
        # The same sums over the sizes of their terms. An approximation has an absolute error too.
        padded = Activation(None, *(lambda z, f=f: abs(f(z)) + 1 / 8 for f in activation[1:3]))
        sizes, narrowest = self._reference(given, padded, abs), max(map(_ERRORS.get, self._float_types()))
        return {name: (x, 6 * max(self._error, narrowest) * sizes[name]) for name, x in wanted.items()}

    def _float_types(self) -> list[str]:
        return [name for name in self.setup.dtypes.values() if name in _ERRORS]

    def _reference(self, given: Any, activation: Activation, measure: Any) -> dict[str, np.ndarray]:
        x, seed = (given[name].reshape(-1, given[name].shape[-1]) for name in ("x", "seed"))
        return _gated(x, *(given[name] for name in self.weights), seed, activation, measure)


def _gated(x: Any, gate: Any, up: Any, down: Any, seed: Any, activation: Activation, measure: Any) -> Any:
    """`measure` is `abs` for the sizes of the terms."""
    g, u, back = x @ gate.T, measure(x @ up.T), measure(seed @ down)
    x, gate, up, down, seed = map(measure, (x, gate, up, down, seed))
    opened = activation.value(g)
    to_gate, to_up, hidden = back * u * activation.slope(g), back * opened, opened * u
    gradients = {"gate": to_gate.T @ x, "up": to_up.T @ x, "down": seed.T @ hidden}
    return {"out": hidden @ down.T, "x": to_gate @ gate + to_up @ up, **gradients}


class Experts(Mlp):
    function, weights, EXTRAS = staticmethod(gs.moe), ("gate_up", "down"), (1, 2, 2, 3, 8, 9)

    @classmethod
    def types(cls, rng: np.random.Generator, dtype: str, options: dict[str, Any]) -> dict[str, str]:
        own = {
            "ids": pick(rng, ("int64", "int32", "int8", "uint16")),
            "weights": pick(rng, (dtype, "float32")),
        }
        return super().types(rng, dtype, options) | own

    def _drawn(self) -> dict[str, np.ndarray]:
        (experts, _, hidden, width), rng = self.setup.sizes, self._rng
        # Each choice is a row of the products.
        self.tokens -= self.tokens * (self.setup.extra > 3) * 3 // 64 * 16
        shares = rng.dirichlet([pick(rng, [0.1, 1, 30])] * experts)
        ids = rng.choice(experts, (self.tokens, self.setup.extra), p=shares)
        unrouted = [experts, *[-1] * (self.setup.dtypes["ids"] != "uint16"), *[-2, 99] * self._is_on_gpu]
        is_stray = rng.random(ids.shape) < pick(rng, {0: 4, 0.3: 3, 1: 0.3})
        halves = np.stack([self._weight(hidden, width) for _ in range(2 * experts)])
        return {name: self._signs(self.tokens, width) for name in ("x", "seed")} | {
            "gate_up": halves.reshape(experts, 2 * hidden, width),
            "down": np.stack([self._weight(width, hidden) for _ in range(experts)]),
            "ids": np.where(is_stray, rng.choice(unrouted, ids.shape), ids),
            "weights": rng.integers(-1, 3, ids.shape),
        }

    def _reference(self, given: Any, activation: Activation, measure: Any) -> dict[str, np.ndarray]:
        x, seed = given["x"], given["seed"]
        found = {name: np.zeros(each.shape) for name, each in {**given, "out": x}.items()}
        for expert, (both, down) in enumerate(zip(given["gate_up"], given["down"], strict=True)):
            tokens, _ = choices = np.nonzero(given["ids"] == expert)
            weight = given["weights"][choices][:, None]
            own = _gated(x[tokens], *np.split(both, 2), down, weight * seed[tokens], activation, measure)
            np.add.at(found["out"], tokens, measure(weight) * own["out"])
            np.add.at(found["x"], tokens, own["x"])
            found["gate_up"][expert], found["down"][expert] = np.vstack([own["gate"], own["up"]]), own["down"]
            found["weights"][choices] = (measure(seed[tokens]) * own["out"]).sum(1)
        return found


class Loss(_Layer):
    """The logits are exact, and for some tokens far beyond what `exp` can take."""

    function, weights = staticmethod(gs.linear_cross_entropy), ("w",)
    OPTIONS = {  # noqa: RUF012
        "reduction": {"mean": 2, "sum": 1, "none": 1},
        "ignore_index": {-100: 2, 0: 1},
        "softcap": {None: 3, 5.0: 1},
        "temperature": {1: 3, 0.5: 1},
    }

    @classmethod
    def types(cls, rng: np.random.Generator, dtype: str, options: dict[str, Any]) -> dict[str, str]:
        own = {"labels": pick(rng, ("int32", "int64")), "seed": dtype if dtype == "float64" else "float32"}
        return super().types(rng, dtype, options) | own | ({"bias": dtype} if rng.random() < 0.4 else {})

    def _drawn(self) -> dict[str, np.ndarray]:
        (_, _, words, width), rng, options = self.setup.sizes, self._rng, self.setup.options
        tokens = (*self.setup.extra, self.tokens)
        is_ignored = rng.random(tokens) < pick(rng, [0, 0.3])
        return {
            "x": self._signs(*tokens, width) * rng.choice([1, 1, 1, 32], (*tokens, 1)),
            "w": self._signs(words, width, density=min(4 / width, 1)),
            "labels": np.where(is_ignored, options["ignore_index"], rng.integers(words, size=tokens)),
            "seed": np.asarray(rng.choice([-1, 0.25, 3], tokens if options["reduction"] == "none" else ())),
        } | ({"bias": self._signs(words)} if "bias" in self.setup.dtypes else {})

    def expected(self) -> dict[str, tuple[np.ndarray, Any]]:
        given, dtype = {name: widened(x) for name, x in self.given.items()}, self.setup.dtypes["x"]
        reduction, ignored, cap, heat = (self.setup.options[name] for name in self.OPTIONS)
        x, w, labels = given["x"].reshape(-1, given["w"].shape[1]), given["w"], given["labels"].reshape(-1, 1)
        sums, counts = x @ w.T + given.get("bias", 0), labels != ignored
        capped = sums if cap is None else cap * np.tanh(sums / cap)
        logs, is_own = special.log_softmax(capped / heat, -1), labels == np.arange(len(w))
        losses, count = -(logs * is_own * counts).sum(-1), counts.sum() if reduction == "mean" else 1
        weights, shares = given["seed"].reshape(-1, 1) * counts / max(count, 1) / heat, np.exp(logs)
        change = weights * (shares - is_own) * (1 if cap is None else 1 - (capped / cap) ** 2)
        # A cap's slope is good only to a rounding of one.
        errors = self._error * abs(change) + abs(weights) * (shares + is_own) * 2**-21 * (dtype != "float64")
        if self.setup.options["precision"] == "float8" and dtype != "float64":
            # Its range ends there, below the largest of a line.
            errors += 2**-17 / 6 * np.maximum(abs(change).max(0), abs(change).max(1, keepdims=True))
        with np.errstate(invalid="ignore"):
            total = losses if reduction == "none" else losses.sum() / np.float64(count)
        tiny = {"float16": 2**-24, "float64": 1e-14}.get(dtype, 1e-30)
        sums = {
            "x": (change @ w, errors @ abs(w)),
            "w": (change.T @ x, errors.T @ abs(x)),
            "bias": (change.sum(0), errors.sum(0)),
        }
        gradients = {
            name: (x, 6 * error + tiny * (1 + error / self._error)) for name, (x, error) in sums.items()
        }
        return {"out": (total, 1e-5 * (1 + abs(total))), **gradients}


def _as_codes(rng: np.random.Generator, values: np.ndarray, kind: Kind) -> gs.Quantized:
    """A quantised operand that holds -1, 0 and 1 exactly."""
    name, shape, options = kind.format, kind.scales_shape(values.shape), {}
    scales = np.exp2(-rng.integers(1 if name == "nf4" else 2, size=shape))
    codes = (widened(values) / kind.spread(scales, values.shape)).astype(np.int8)
    if kind.zero_point:
        options["zeros"] = rng.integers(-6, 6, shape, np.int8)
        codes += kind.spread(options["zeros"], values.shape)
    if name in ("nf4", "mxfp4", "nvfp4"):
        nearest = abs(np.arange(-2, 3)[:, None] - (NF4 if name == "nf4" else E2M1)).argmin(1)
        codes = nearest.astype(np.uint8)[codes + 2]
    elif "int" not in name:
        codes = codes.astype(dtype_of("float8_e4m3fn" if name == "mxfp8" else name))
    if name == "nvfp4":
        options["global_scale"] = np.ones(shape[:-2], np.float32)
    stored = "float8_e8m0fnu" if "mx" in name else "float8_e4m3fn" if name == "nvfp4" else values.dtype
    group = kind.group if isinstance(kind.group, int) else None
    return gs.Quantized.from_codes(codes, scales.astype(dtype_of(stored)), name, group=group, **options)


class _LayerMachine(Machine):
    layer: type[_Layer]

    @property
    def size_classes(self) -> dict[str, SizeClass]:
        return _CARD_SIZES if self.is_like_card else _SMALL_SIZES

    def setup(self, seed: int) -> Any:
        rng, layer = np.random.default_rng([seed, 5]), self.layer
        size_class = pick(rng, {name: each.weight for name, each in self.size_classes.items()})
        experts, tokens, *sides = draw_sizes(rng, self.size_classes[size_class])
        unit, dtype = pick(rng, {1: 2, 8: 3, 64: 1}), pick(rng, _TYPES)
        options = {name: pick(rng, values) for name, values in layer.OPTIONS.items()}
        # cuBLAS refuses most layers.
        impls = {name: weight / (4 if name == "cublas" else 1) for name, weight in self.impls.items()}
        options |= {"precision": pick(rng, _MODES), "impl": pick(rng, impls)}
        if options["precision"] == "float8" and "activation" in options:
            options["activation"] = pick(rng, [name for name, x in ACTIVATIONS.items() if x.is_exact])
        dtypes, library = layer.types(rng, dtype, options), pick(rng, ("gemmsmith", "torch"))
        # PyTorch has no negative strides.
        kinds = [x for x in AWKWARD if x != "repeated" and (x, library) != ("reversed", "torch")]
        awkward, has_out = pick(rng, (0, 0, 0.2, 0.6)), "out_dtype" in options and rng.random() < 0.6
        layouts = {
            name: Layout(pick(rng, kinds), rng.random() < 0.4)
            if rng.random() < awkward
            else Layout(pick(rng, {"dense": 5, "aligned": 1}), rng.random() < awkward)
            for name in (*dtypes, *["out"] * has_out)
        }
        usual, share = pick_codes(rng), pick(rng, {0: 5, 0.6: 1, 1: 2})
        quantized = {
            name: usual if share == 1 else pick_codes(rng) for name in layer.weights if rng.random() < share
        }
        floating = [name for name, x in dtypes.items() if x in _TYPES and name not in ("seed", *quantized)]
        return LayerSetup(
            size_class,
            (experts, tokens, *(-(-side // unit) * unit for side in sides)),
            pick(rng, layer.EXTRAS),
            *(dtypes, layouts, quantized, options),
            tuple(name for name in floating if rng.random() < 0.8) or ("x",),
            library,
            pick_favoured(rng, dtype, options["precision"]),
            rng.random() < 0.6,
        )

    def case(self, seed: int, setup: Any = None) -> Any:
        setup = setup or self.setup(seed // CASES_IN_A_SETUP)
        return self.layer(setup, np.random.default_rng([seed, 6]), self.name != "cpu")

    def _check(self, case: Any, seed: int) -> None:
        setup, expected, copy = case.setup, case.expected(), self._copy(case, case.setup.library)
        arrays = case.arrays(copy)
        cotangent, out = arrays.pop("seed"), {"out": copy.put(case.out)} if case.out else {}

        def layer(arrays: dict[str, Any], **more: Any) -> Any:
            return case.function(**arrays, **case.options, **more)

        with ExitStack() as stack:
            if setup.as_if_large:
                stack.enter_context(mock.patch.object(gated_mlp, "SHORTEST_SIDE", 1))
                stack.enter_context(mock.patch.multiple(cross_entropy, FEWEST_LOGITS=1, FEWEST_TOKENS=1))
            if seed % 8 == 7:
                returned = gs.plan(case.function, **arrays, **case.options)(**arrays, **out)
            else:
                returned = layer(arrays, **out)
            result = gs.array(returned).numpy().copy()
            case.compare("out", result, *expected["out"])
            if setup.options.get("batch_invariant"):
                self._check_one_token_alone(arrays, layer, result)
            for name, found in pulled_back(setup.library, layer, arrays, setup.trained, cotangent).items():
                case.compare(name, found, *expected[name])
        for found in written(copy, case.memory, [case.out] if case.out else []):
            case.compare("out", found, *expected["out"])

    def _check_one_token_alone(self, arrays: dict[str, Any], layer: Any, result: np.ndarray) -> None:
        rows = {x: gs.array(arrays[x]).numpy()[..., :1, :] for x in ("x", "ids", "weights") if x in arrays}
        alone = layer(arrays | {name: gs.array(x.copy(), device=self._device) for name, x in rows.items()})
        if not np.array_equal(widened(gs.array(alone).numpy()), widened(result[..., :1, :])):
            raise Wrong("the first token alone has other bits")


class MlpMachine(_LayerMachine):
    layer = Mlp


class ExpertsMachine(_LayerMachine):
    layer = Experts


class LossMachine(_LayerMachine):
    layer = Loss
