"""Random calls of `gs.einsum` and `gs.tensordot`. Their values are small integers, so results are exact."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from support import contractions
from support.fuzz.arena import AWKWARD, Arena, Layout, Slot
from support.fuzz.cases import Wrong
from support.fuzz.judge import CASES_IN_A_SETUP, LIBRARIES, Machine, pulled_back, written
from support.fuzz.setups import pick, pick_favoured
from support.products import widened

TYPES = [
    ("float32",),
    ("float32",),
    ("float64",),
    ("bfloat16",),
    ("float16",),
    ("float16", "float32"),
    ("complex64", "float32"),
    ("complex128",),
    ("int8",),
]
# A setup draws one value of each.
OPTIONS = {
    "alpha": {1: 3, -2: 1, 0: 0.1},
    "beta": {1: 2, -1: 1},
    "epilogue": {None: 3, "negate": 1},
    "batch_invariant": {None: 5, True: 1},
}
_ORDERS = {"auto": 3, "greedy": 1, False: 1}
_MODES = {None: 4, "native": 1, "tf32x3": 1}
# These would round an intermediate, which `gs.tensordot` never has.
_ROUNDING_MODES = {"float8": 3, "bf16": 1, "tf32": 1}
# Beyond these, NumPy's reference is slow.
_MOST_TERMS = 1 << 20


class ContractionSetup(NamedTuple):
    subscripts: str
    # For `gs.tensordot`, its argument.
    axes: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    conjugated: tuple[bool, ...]
    # Of the operands by their places, and of any `c`, `bias` and `out`. Each with a seed for its axes' order.
    layouts: dict[Any, tuple[Layout, int | None]]
    options: dict[str, Any]
    # A seed for how the direct pass shares out its work, if that is always taken.
    sharing: int | None
    trained: int | None
    favoured: str | None
    size_class: str = "medium"


class Contraction:
    """One call. Its longest axes are shorter than the setup's by a multiple of 16."""

    def __init__(self, setup: ContractionSetup, rng: np.random.Generator) -> None:
        self.setup, self._rng, arena = setup, rng, Arena(rng)
        longest = max((size for shape in setup.shapes for size in shape), default=0)
        shorter = longest - 16 * int(rng.integers(longest // 48 + 1))
        self.values = {
            place: contractions.small_integers(rng, [shorter if x == longest else x for x in shape], dtype)
            for place, (shape, dtype) in enumerate(zip(setup.shapes, setup.dtypes, strict=True))
        }
        self.sums = self.contracted({})
        shapes = {"c": self.sums.shape, "bias": self.sums.shape[-1:]}
        self.values |= {
            name: contractions.small_integers(rng, shape, "int8")
            for name, shape in shapes.items()
            if name in setup.layouts
        }
        # Intermediates are as wide as the result, so that they are exact too.
        is_whole = setup.dtypes[0] == "int8" and not setup.options["epilogue"]
        wide = [name for name in setup.dtypes if name in ("float64", "complex64", "complex128")]
        self.dtype = np.dtype("int32") if is_whole else np.result_type("f4", *wide)
        out = {"out": np.full(self.sums.shape, 99, self.dtype)} if "out" in setup.layouts else {}
        self.slots = {
            name: _placed(arena, x, *setup.layouts[name]) for name, x in (self.values | out).items()
        }
        self.memory = arena.filled()

    def __str__(self) -> str:
        return f"{[self.values[place].shape for place in range(len(self.setup.shapes))]}: {self.setup}"

    def contracted(self, replaced: dict[int, np.ndarray]) -> np.ndarray:
        setup, values = self.setup, self.values | replaced
        operands = [
            widened(values[n]).conj() if x else widened(values[n]) for n, x in enumerate(setup.conjugated)
        ]
        return np.asarray(
            np.tensordot(*operands, setup.axes) if setup.axes else np.einsum(setup.subscripts, *operands)
        )

    def expected(self) -> np.ndarray:
        options = self.setup.options
        total = (
            options["alpha"] * self.sums
            + options["beta"] * self.values.get("c", 0)
            + self.values.get("bias", 0)
        )
        return -total if options["epilogue"] else total

    def call(self, arrays: dict[Any, Any], is_planned: bool = False) -> Any:
        setup, named = self.setup, {name: x for name, x in arrays.items() if isinstance(name, str)}
        operands = [gs.conj(arrays[n]) if x else arrays[n] for n, x in enumerate(setup.conjugated)]
        fixed = setup.options | {"epilogue": setup.options["epilogue"] and _negated, "out_dtype": self.dtype}
        named |= {name: fixed.pop(name) for name in ("alpha", "beta")}
        if "c" not in named:
            del named["beta"]
        function = gs.tensordot if setup.axes else gs.einsum
        arguments = (*operands, setup.axes) if setup.axes else (setup.subscripts, *operands)
        if is_planned:
            return gs.plan(function, *arguments, **named, **fixed)(*operands, **named)
        return function(*arguments, **named, **fixed)


def _negated(x: Any) -> Any:
    return -x


def _placed(arena: Arena, values: np.ndarray, layout: Layout, seed: int | None) -> Slot:
    order = np.arange(values.ndim) if seed is None else np.random.default_rng(seed).permutation(values.ndim)
    slot, back = arena.place(values.transpose(order), layout), np.argsort(order)
    return slot._replace(shape=values.shape, strides=tuple(slot.strides[axis] for axis in back))


class ContractionsMachine(Machine):
    def setup(self, seed: int) -> Any:
        rng = np.random.default_rng([seed, 5])
        types, options = pick(rng, TYPES), {name: pick(rng, values) for name, values in OPTIONS.items()}
        is_small = self.is_simulated and not self.is_like_card
        lengths = (1, 2, 3, 4, 8, 11) if is_small else (1, 2, 3, 5, 8, 16, 24, 33, 64, 130)
        if rng.random() < 0.35:
            subscripts, (axes, shapes) = "", _pair(rng, lengths)
            options["precision"] = pick(rng, _MODES | _ROUNDING_MODES)
        else:
            draws = (contractions.draw([seed, n], lengths=lengths, most=_MOST_TERMS) for n in range(99))
            subscripts, operands = next(filter(None, draws))
            axes, shapes = None, tuple(x.shape for x in operands)
            options |= {"precision": pick(rng, _MODES), "optimize": pick(rng, _ORDERS)}
        options["impl"] = pick(rng, self.impls)
        dtypes = tuple(pick(rng, types) for _ in shapes)
        names = [*range(len(shapes)), *(name for name in ("c", "bias", "out") if rng.random() < 0.3)]
        kinds = {"dense": 15, "aligned": 2} | {name: 1 for name in AWKWARD if name != "repeated"}
        layouts = {x: (Layout(pick(rng, kinds)), pick(rng, (None, int(rng.integers(99))))) for x in names}
        is_real = set(dtypes) <= {"float32", "float64"} and options["precision"] not in _ROUNDING_MODES
        favoured = pick_favoured(rng, dtypes[0], options["precision"])
        return ContractionSetup(
            *(subscripts, axes, shapes, dtypes),
            tuple("complex" in name and rng.random() < 0.3 for name in dtypes),
            *(layouts, options),
            seed if rng.random() < 0.4 and not favoured else None,
            int(rng.integers(len(shapes))) if is_real and rng.random() < 0.5 else None,
            favoured,
        )

    def case(self, seed: int, setup: Any = None) -> Any:
        return Contraction(setup or self.setup(seed // CASES_IN_A_SETUP), np.random.default_rng([seed, 6]))

    def _check(self, case: Any, seed: int) -> None:
        setup, copy = case.setup, self._copy(case, LIBRARIES[seed % len(LIBRARIES)])
        arrays = {name: copy.put(slot) for name, slot in case.slots.items()}
        sharing = None if setup.sharing is None else np.random.default_rng(setup.sharing)
        with contractions.any_sharing(sharing) if sharing else nullcontext():
            results = [gs.array(case.call(arrays, is_planned=seed % 8 == 7)).numpy().copy()]
            results += written(copy, case.memory, [case.slots["out"]] if "out" in arrays else [])
            for found in results:
                if found.dtype != case.dtype or not np.array_equal(found, case.expected()):
                    raise Wrong(f"the result, {found.dtype} {found.shape}, differs from NumPy's")
            if setup.trained is not None:
                self._check_gradient(case, np.random.default_rng([seed, 7]))

    def _check_gradient(self, case: Contraction, rng: np.random.Generator) -> None:
        """A contraction is linear in each operand, so any direction with no zeros shows a wrong element."""
        setup, copy = case.setup, self._copy(case)
        arrays = {name: copy.put(slot) for name, slot in case.slots.items() if name != "out"}
        seed = contractions.small_integers(rng, case.sums.shape, case.dtype)
        found = pulled_back(
            "gemmsmith", case.call, arrays, [setup.trained], gs.array(seed, device=self._device)
        )
        direction = rng.integers(1, 100, case.values[setup.trained].shape)
        factor = setup.options["alpha"] * (-1 if setup.options["epilogue"] else 1)
        wanted = factor * np.sum(seed * case.contracted({setup.trained: direction}))
        if np.sum(widened(found[setup.trained]) * direction) != wanted:
            raise Wrong(f"the gradient of operand {setup.trained} is wrong")


def _pair(rng: np.random.Generator, lengths: tuple[int, ...]) -> tuple[Any, Any]:
    """The axes and the shapes of a call of `gs.tensordot`."""
    while True:
        summed, *kept = ([int(x) for x in rng.choice(lengths, rng.integers(3))] for _ in range(3))
        if max(math.prod(x + y) for x, y in ((summed, kept[0]), (summed, kept[1]), kept)) < _MOST_TERMS // 8:
            break
    orders = [rng.permutation(len(summed + own)).tolist() for own in kept]
    shapes = tuple(tuple((summed + own)[x] for x in order) for own, order in zip(kept, orders, strict=True))
    return tuple([order.index(axis) for axis in range(len(summed))] for order in orders), shapes
