"""Random calls of `gs.gated_mlp`, whose small integers must give exact results, and of the loss."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np
import scipy.special

import gemmsmith as gs
from support import machines
from support.frameworks import differentiate
from support.fuzz.cases import Wrong
from support.fuzz.experts import ACTIVATIONS, OPTIONS, codes_of, compare
from support.fuzz.judge import CASES_IN_A_SETUP, Machine
from support.fuzz.setups import pick
from support.products import LAYOUTS, dtype_of, laid_out, widened

# A setup of the loss draws one value of each.
LOSS_OPTIONS = {
    "precision": OPTIONS["precision"],
    "reduction": {"mean": 2, "sum": 1, "none": 1},
    "ignore_index": {-100: 2, 0: 1},
    "softcap": {None: 3, 5.0: 1},
    "temperature": {1: 3, 0.5: 1},
}
# What one rounding of the logits' gradient, or its arithmetic, may cost.
_ERRORS = {"bfloat16": 2**-8, "float16": 2**-10, "float32": 2**-18, "float64": 2**-44}


class LayerSetup(NamedTuple):
    size_class: str
    is_loss: bool
    # D, and I or V.
    sizes: tuple[int, int]
    dtype: str
    layouts: tuple[str, ...]
    quantized: str | None
    options: dict[str, Any]


class LayersMachine(Machine):
    """Its setups and cases are those of the layers."""

    def setup(self, seed: int) -> Any:
        rng, most = np.random.default_rng([seed, 5]), (600, 5000) if self.name == "cuda" else (80, 600)
        name, unit, is_loss = (
            pick(rng, {"edge": 1, "medium": 5}),
            pick(rng, {1: 1, 8: 2, 64: 1}),
            seed % 2 == 1,
        )
        width, other = (-(-int(rng.integers(1, 4 if name == "edge" else x)) // unit) * unit for x in most)
        dtype = pick(rng, {"bfloat16": 5, "float16": 2, "float32": 2, "float64": 1})
        layouts = tuple(pick(rng, dict.fromkeys(LAYOUTS, 1) | {"dense": 20, "padded": 4}) for _ in range(4))
        options = {option: pick(rng, x) for option, x in (LOSS_OPTIONS if is_loss else OPTIONS).items()}
        quantized = pick(rng, {None: 6, "int4": 1, "int8": 1})
        return LayerSetup(name, is_loss, (width, other), dtype, layouts, quantized, options)

    def case(self, seed: int, setup: Any = None) -> Any:
        """With the shape of the tokens."""
        setup, rng = setup or self.setup(seed // CASES_IN_A_SETUP), np.random.default_rng([seed, 6])
        most = 4 if setup.size_class == "edge" else 200 if self.is_simulated else 6000
        return setup, (*pick(rng, {(): 3, (2,): 1}), int(most ** rng.random() ** 0.5))

    def check(self, case: Any, seed: int) -> bool:
        (setup, tokens), rng, is_card = case, np.random.default_rng([seed, 7]), self.name == "cuda"
        problem = (_Loss if setup.is_loss else _Mlp)(rng, setup, tokens)
        with self._entered(seed), contextlib.ExitStack() as stack:
            machine = (
                stack.enter_context(machines.opened("card")) if is_card else machines.SimulatedMachine("", {})
            )
            given = problem.given
            fixed = {x: codes_of(given[x], setup, machine) for x in problem.weights if setup.quantized}
            pairs = zip(given.items(), setup.layouts, strict=False)
            arrays = {name: machine.put(laid_out(x, layout)) for (name, x), layout in pairs}
            problem.check("out", machine.get(problem.layer(**arrays | fixed)))
            names = [x for x in given if x != "labels" and x not in fixed and rng.random() < 0.8] or ["x"]
            others = [name for name in given if name not in names and name not in fixed]

            def layer(*arrays: Any) -> Any:
                return problem.layer(**dict(zip(names + others, arrays, strict=True)), **fixed)

            parts = ([given[name] for name in each] for each in (names, others))
            found = differentiate("tape-cuda" if is_card else "tape", layer, *parts, problem.cotangent)
        for name, values in zip(["out", *names], found, strict=True):
            problem.check(name, values)
        return True


def _signs(rng: Any, dtype: str, *shape: int, density: float = 1) -> np.ndarray:
    return (rng.choice([-1, 1], shape) * (rng.random(shape) < density)).astype(dtype_of(dtype))


class _Mlp:
    """A line of weights has about one value that is not zero, which keeps every sum within 8 bits."""

    weights = ("gate", "up", "down")

    def __init__(self, rng: Any, setup: LayerSetup, tokens: tuple[int, ...]) -> None:
        (width, hidden), self._options = setup.sizes, setup.options
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        self.given = {"x": _signs(rng, setup.dtype, *tokens, width)}
        self.given |= {
            x: _signs(rng, setup.dtype, *y, density=2 / (width + hidden)) for x, y in shapes.items()
        }
        self.cotangent = _signs(rng, setup.options["out_dtype"] or setup.dtype, *tokens, width)
        _, activation, slope = ACTIVATIONS[setup.options["activation"]]
        x, gate, up, down, seed = (
            widened(each).reshape(-1, each.shape[-1]) for each in (*self.given.values(), self.cotangent)
        )
        g, u, back = x @ gate.T, x @ up.T, seed @ down
        to_gate, to_up, opened = back * u * slope(g), back * activation(g), activation(g) * u
        self._wanted = {"out": opened @ down.T, "x": to_gate @ gate + to_up @ up, "down": seed.T @ opened}
        self._wanted |= {"gate": to_gate.T @ x, "up": to_up.T @ x}

    def layer(self, **arrays: Any) -> Any:
        activation = ACTIVATIONS[self._options["activation"]][0]
        return gs.gated_mlp(**arrays, **self._options | {"activation": activation})

    def check(self, name: str, found: np.ndarray) -> None:
        like = self.cotangent if name == "out" else self.given[name]
        compare(name, found, self._wanted[name].reshape(like.shape), like.dtype)


class _Loss:
    """The logits are exact, and for some tokens far beyond what `exp` can take."""

    weights = ("w",)

    def __init__(self, rng: Any, setup: LayerSetup, tokens: tuple[int, ...]) -> None:
        (width, words), self._options, dtype = setup.sizes, setup.options, setup.dtype
        reduction, ignored, cap, heat = list(setup.options.values())[1:]
        x = _signs(rng, dtype, *tokens, width) * rng.choice([1, 1, 1, 32], (*tokens, 1)).astype(
            dtype_of(dtype)
        )
        labels = np.where(rng.random(tokens) < pick(rng, [0, 0.3]), ignored, rng.integers(words, size=tokens))
        self.given = {"x": x, "w": _signs(rng, dtype, words, width, density=min(4 / width, 1))}
        self.given |= {"labels": labels.astype(pick(rng, [np.int32, np.int64]))}
        self.given |= {"bias": _signs(rng, dtype, words)} if rng.random() < 0.4 else {}
        shape, scalar = (
            tokens if reduction == "none" else (),
            np.float64 if dtype == "float64" else np.float32,
        )
        self.cotangent = rng.choice([-1, 0.25, 3], shape).astype(scalar)
        x, w, labels = widened(x).reshape(-1, width), widened(self.given["w"]), labels.reshape(-1, 1)
        sums, counts = x @ w.T + widened(self.given.get("bias", np.zeros(1))), labels != ignored
        capped, slope = (
            (sums, 1) if cap is None else (cap * np.tanh(sums / cap), 1 - np.tanh(sums / cap) ** 2)
        )
        logs, is_own = scipy.special.log_softmax(capped / heat, -1), labels == np.arange(words)
        losses, count = -(logs * is_own * counts).sum(-1), counts.sum() if reduction == "mean" else 1
        weights = self.cotangent.reshape(-1, 1) * counts / max(count, 1) / heat
        change = weights * (np.exp(logs) - is_own) * slope
        # Each with the sizes of its terms. A cap's slope is good only to a rounding of one.
        size = abs(change) + abs(weights) * (np.exp(logs) + is_own) * 2**-21 / _ERRORS[dtype] * (
            dtype != "float64"
        )
        with np.errstate(invalid="ignore"):
            total = losses.reshape(tokens) if reduction == "none" else losses.sum() / np.float64(count)
        self._error = _ERRORS[dtype] + 2**-19 * (setup.options["precision"] == "tf32x3")
        self._wanted = {
            "out": (total, 0),
            "x": (change @ w, size @ abs(w)),
            "w": (change.T @ x, size.T @ abs(x)),
        }
        self._wanted["bias"] = change.sum(0), size.sum(0)

    def layer(self, **arrays: Any) -> Any:
        return gs.linear_cross_entropy(**arrays, **self._options)

    def check(self, name: str, found: np.ndarray) -> None:
        like, (wanted, size) = self.cotangent if name == "out" else self.given[name], self._wanted[name]
        if found.shape != like.shape or (name == "out" and found.dtype != like.dtype):
            raise Wrong(f"{name} is {found.dtype}{found.shape}, not {like.dtype}{like.shape}")
        found, wanted = widened(found).reshape(np.shape(wanted)), np.asarray(wanted)
        tiny = {"float16": 2**-24, "float64": 1e-14}.get(like.dtype.name, 1e-30)
        bound = 1e-5 * (1 + abs(wanted)) if name == "out" else 6 * self._error * size + tiny * (1 + size)
        is_right = (abs(found - wanted) <= bound) | (np.isnan(found) & np.isnan(wanted))
        if not is_right.all():
            place = tuple(np.argwhere(~is_right)[0])
            raise Wrong(f"{name} is {found[place]}, not {wanted[place]}, at {place}")
