"""Random calls of `gs.moe`. Their values are small integers, so results and gradients must be exact."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from support import machines
from support.frameworks import differentiate
from support.fuzz.cases import Wrong
from support.fuzz.judge import CASES_IN_A_SETUP, Machine
from support.fuzz.setups import pick
from support.products import LAYOUTS, assert_surroundings_intact, dtype_of, laid_out, poisoned, widened

ARRAYS = ("x", "gate_up", "down", "ids", "weights")
# Each with its slope, in NumPy.
ACTIVATIONS = {
    "relu": ("relu", lambda z: np.maximum(z, 0), lambda z: z > 0),
    "shift": (lambda z: 1 - z, lambda z: 1 - z, lambda z: -1),
}
# A setup draws one value of each.
OPTIONS = {
    "precision": {None: 4, "native": 1, "tf32x3": 1},
    "batch_invariant": {None: 4, True: 1},
    "out_dtype": {None: 5, "float32": 1},
    "activation": dict.fromkeys(ACTIVATIONS, 1),
}


class ExpertsSetup(NamedTuple):
    size_class: str
    # E, D, I and k.
    sizes: tuple[int, ...]
    dtypes: dict[str, str]
    layouts: dict[str, str]
    quantized: str | None
    options: dict[str, Any]


class ExpertsMachine(Machine):
    """Its setups and cases are those of the layer."""

    def setup(self, seed: int) -> Any:
        rng, most = np.random.default_rng([seed, 2]), (40, 700, 400) if self.name == "cuda" else (6, 140, 70)
        name = pick(rng, {"edge": 1, "medium": 5})
        experts, *sides = (int(rng.integers(1, 4 if name == "edge" else limit)) for limit in most)
        unit = pick(rng, {1: 1, 8: 2, 64: 1})
        sizes = experts, *(-(-side // unit) * unit for side in sides), pick(rng, [1, 2, 3, 8, 9])
        dtype = pick(rng, {"bfloat16": 4, "float16": 2, "float32": 2, "float64": 1})
        dtypes = dict.fromkeys(ARRAYS, dtype) | {"ids": pick(rng, ["int64", "int32", "int8", "uint16"])}
        dtypes["weights"] = pick(rng, [dtype, "float32"])
        layouts = {
            x: pick(rng, dict.fromkeys(LAYOUTS, 1) | {"dense": 9, "padded": 4}) for x in (*ARRAYS, "out")
        }
        options = {option: pick(rng, values) for option, values in OPTIONS.items()}
        return ExpertsSetup(name, sizes, dtypes, layouts, pick(rng, {None: 4, "int4": 1, "int8": 1}), options)

    def case(self, seed: int, setup: Any = None) -> Any:
        """With a number of tokens."""
        setup, rng = setup or self.setup(seed // CASES_IN_A_SETUP), np.random.default_rng([seed, 3])
        rows = 4 if setup.size_class == "edge" else 6000 if self.name == "cuda" else 300
        return setup, int((rows / setup.sizes[-1] + 1) ** rng.random())

    def check(self, case: Any, seed: int) -> bool:
        (setup, tokens), rng = case, np.random.default_rng([seed, 4])
        given, cotangent = _arguments(rng, setup, tokens, takes_any_id=self.name != "cpu")
        wanted = _reference(given, cotangent, *ACTIVATIONS[setup.options["activation"]][1:])
        options = {**setup.options, "activation": ACTIVATIONS[setup.options["activation"]][0]}
        with self._entered(seed), contextlib.ExitStack() as stack:
            is_card = self.name == "cuda"
            machine = (
                stack.enter_context(machines.opened("card")) if is_card else machines.SimulatedMachine("", {})
            )
            fixed = {name: codes_of(given[name], setup, machine) for name in ARRAYS[1:3] if setup.quantized}
            arrays = {name: machine.put(laid_out(x, setup.layouts[name])) for name, x in given.items()}
            dtype = dtype_of(options["out_dtype"] or setup.dtypes["x"])
            out = laid_out(poisoned(given["x"].shape, dtype), setup.layouts["out"])
            out.base[...] = machine.get_base(gs.moe(**arrays | fixed, **options, out=machine.put(out)))
            compare("the result", out, wanted["out"], dtype)
            assert_surroundings_intact(out)
            names = [x for x in ARRAYS if x != "ids" and x not in fixed and rng.random() < 0.8] or ["x"]
            others = [name for name in ARRAYS if name not in names and name not in fixed]

            def layer(*arrays: Any) -> Any:
                return gs.moe(**dict(zip(names + others, arrays, strict=True)), **fixed, **options)

            parts = ([given[name] for name in each] for each in (names, others))
            found = differentiate("tape-cuda" if is_card else "tape", layer, *parts, cotangent)
        for name, values in zip(["out", *names], found, strict=True):
            compare(f"on a tape, {name}", values, wanted[name], dtype if name == "out" else given[name].dtype)
        return True


def _arguments(rng: Any, setup: ExpertsSetup, tokens: int, takes_any_id: bool) -> tuple[Any, np.ndarray]:
    """A line of weights has about one value that is not zero, which keeps every sum within 8 bits."""
    experts, width, hidden, k = setup.sizes

    def signs(*shape: int, density: float = 1) -> np.ndarray:
        return rng.choice([-1, 1], shape) * (rng.random(shape) < density)

    shares = rng.dirichlet([pick(rng, [0.1, 1, 30])] * experts)
    ids = rng.choice(experts, (tokens, k), p=shares)
    unrouted = [experts, *[-1] * (setup.dtypes["ids"] != "uint16"), *[-2, experts + 1] * takes_any_id]
    strays = rng.choice(unrouted, ids.shape)
    density = 2 / (width + 2 * hidden)
    values = {
        "x": signs(tokens, width),
        "gate_up": signs(experts, 2 * hidden, width, density=density),
        "down": signs(experts, width, hidden, density=density),
        "ids": np.where(rng.random(ids.shape) < pick(rng, {0: 4, 0.3: 3, 1: 0.3}), strays, ids),
        "weights": rng.integers(-1, 3, ids.shape),
    }
    return {name: x.astype(dtype_of(setup.dtypes[name])) for name, x in values.items()}, signs(tokens, width)


def codes_of(values: np.ndarray, setup: Any, machine: Any) -> gs.Quantized:
    groups = (-(-values.shape[-1] // 128),) * (setup.quantized == "int4")
    scales, group = np.ones((*values.shape[:-1], *groups), np.float32), 128 if groups else None
    found = gs.Quantized.from_codes(values.astype(np.int8), scales, setup.quantized, group=group)
    return gs.Quantized(machine.put(found.array), found.marks)


def _reference(given: Any, cotangent: np.ndarray, activation: Any, slope: Any) -> dict[str, np.ndarray]:
    """The result as "out", and each array's gradient."""
    x, gate_up, down, ids, weights = (widened(given[name]) for name in ARRAYS)
    found = {name: np.zeros(each.shape) for name, each in {**given, "out": x}.items()}
    for expert in range(len(down)):
        token, _ = choices = np.nonzero(ids == expert)
        gate, up = np.split(x[token] @ gate_up[expert].T, 2, axis=1)
        hidden, weight, back = (
            activation(gate) * up,
            weights[choices][:, None],
            cotangent[token] @ down[expert],
        )
        change = weight * np.hstack([back * up * slope(gate), back * activation(gate)])
        np.add.at(found["out"], token, weight * (hidden @ down[expert].T))
        np.add.at(found["x"], token, change @ gate_up[expert])
        found["gate_up"][expert], found["down"][expert] = (
            change.T @ x[token],
            cotangent[token].T @ (weight * hidden),
        )
        found["weights"][choices] = (back * hidden).sum(1)
    return found


def compare(name: str, found: np.ndarray, wanted: np.ndarray, dtype: Any) -> None:
    if (wrong := np.argwhere(widened(found) != widened(wanted.astype(dtype)))).size:
        place = tuple(wrong[0])
        raise Wrong(f"{name} differs in {len(wrong)} places: {found[place]}, not {wanted[place]}, at {place}")
