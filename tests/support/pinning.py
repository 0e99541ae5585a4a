"""Runs products through the algorithm and the knobs that a test pins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.core.problem import Problem
from gemmsmith.planner.algorithm import Knobs, variants
from gemmsmith.runtime.gpu import Gpu, gpu_for
from support import products
from support.machines import Machine
from support.paths import Path
from support.planning import Sizes, algorithm_for

LAYOUTS = tuple(layout for layout in products.LAYOUTS if layout != "reversed")
_FIXED = ("epilogue", "out_dtype", "precision", "batch_invariant", "impl")


class Pin(NamedTuple):
    """The `kernel` and `knobs` of `gs.plan`. The knobs may depend on the problem."""

    kernel: str | None
    knobs: Knobs | Callable[[Problem, Gpu], Knobs] | None = None
    # It is shown each plan, to assert something of it.
    inspect: Callable[[Any], None] = lambda plan: None

    def plan(self, product: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        knobs = self.knobs
        if callable(knobs):
            problem = gs.explain(product, *operands, **options).problem
            knobs = knobs(problem, gpu_for(problem.device))
        plan = gs.plan(product, *operands, **options, kernel=self.kernel, knobs=knobs)
        self.inspect(plan)
        return plan

    def on(self, product: Callable[..., Any] = gs.matmul) -> Callable[..., Any]:
        """A function that is called like `product`, and plans each call anew."""

        def call(*operands: Any, **options: Any) -> Any:
            anew = {name: value for name, value in options.items() if name not in _FIXED}
            return self.plan(product, *operands, **options)(*operands, **anew)

        return call


def with_knobs(kernel: str, **knobs: Any) -> Pin:
    return Pin(kernel, knobs)


def with_variant(kernel: str, number: int) -> Pin:
    """One of the settings that a tuner would try."""

    def knobs(problem: Problem, gpu: Gpu) -> Knobs:
        found = variants(algorithm_for(problem, kernel), problem, gpu)
        return found[number % len(found)].knobs

    return Pin(kernel, knobs)


def multiply(machine: Machine, pin: Pin, *operands: Any, **options: Any) -> np.ndarray:
    return Path(machine.target, machine, "tile").matmul(*operands, call=pin.on(), impl="tile", **options)


def check(
    machine: Machine,
    pin: Pin,
    sizes: Sizes,
    dtype: str,
    layouts: tuple[str, str, str] = ("dense", "dense", "dense"),
    *,
    c: str | None = None,
    batches: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
) -> None:
    """An exact product among poisoned surroundings. `c` is a layout; `batches` are those of `a` and `b`."""
    rng, (batch, m, n, k) = np.random.default_rng(0), sizes
    shapes = zip(batches or (batch, batch), ((m, k), (k, n)), layouts, strict=False)
    a, b = (products.laid_out(products.small_integers(rng, (*s, *t), dtype), how) for s, t, how in shapes)
    result = {"int8": "int32", "float8_e4m3fn": "float32"}.get(dtype, dtype)
    out = products.laid_out(products.poisoned((*batch, m, n), result), layouts[2])
    terms, scalars = [a, b], {}
    if c is not None:
        terms.append(products.laid_out(products.small_integers(rng, out.shape, result), c))
        scalars = {"alpha": 2, "beta": -3}
    multiply(machine, pin, *terms, out=out, **scalars)
    products.assert_exact(out, products.reference(*terms, **scalars))
    products.assert_surroundings_intact(out)
