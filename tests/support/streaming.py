"""Runs products through one tile implementation, with the knobs that a test picks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import gemmsmith as gs
from gemmsmith.backends.tile import backend
from gemmsmith.core import dtypes
from gemmsmith.core.normalise import normalise
from gemmsmith.core.problem import Problem
from gemmsmith.core.promotion import resolve_types
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.planner.algorithm import Knobs, Offer
from gemmsmith.runtime.gpu import Gpu
from support import products
from support.machines import Machine
from support.paths import Path

Offering = Callable[[Problem, Gpu], Offer]
LAYOUTS = tuple(layout for layout in products.LAYOUTS if layout != "reversed")
# The batch, M, N and K.
Sizes = tuple[tuple[int, ...], int, int, int]
_GIVEN_ANEW = ("out", "bias", "epilogue_args", "scale_a", "scale_b")


def with_knobs(implementation: Any, **changed: int) -> Offering:
    """The untuned knobs, but for these."""

    def offer(problem: Problem, gpu: Gpu) -> Offer:
        usual = implementation.candidate(problem, gpu)
        return implementation.restore(problem, gpu, {**usual.knobs, **changed}) if changed else usual

    return offer


def with_variant(implementation: Any, number: int) -> Offering:
    def offer(problem: Problem, gpu: Gpu) -> Offer:
        variants: list[Knobs] = implementation.variants(problem, gpu)
        return implementation.restore(problem, gpu, variants[number % len(variants)])

    return offer


def multiply(machine: Machine, offering: Offering, *operands: Any, **options: Any) -> np.ndarray:
    def call(*arrays: Any, **moved: Any) -> Any:
        with mock.patch.object(backend, "candidates", lambda problem, gpu: [offering(problem, gpu)]):
            plan = gs.plan(*arrays, impl="tile", **moved)
        return plan(*arrays, **{name: moved.get(name) for name in _GIVEN_ANEW})

    return Path(machine.target, machine, "tile").matmul(*operands, call=call, **options)


def check(
    machine: Machine,
    offering: Offering,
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
    multiply(machine, offering, *terms, out=out, **scalars)
    products.assert_exact(out, products.reference(*terms, **scalars))
    products.assert_surroundings_intact(out)


def problem_of(sizes: Sizes, dtype: str, order: str = "nn", **options: Any) -> Problem:
    """Dense operands with no memory behind them. A "t" in `order` transposes that one."""
    (batch, m, n, k), element = sizes, dtypes.named(dtype)
    types = resolve_types(element, element, {}, None)

    def view(rows: int, columns: int, letter: str, kind: dtypes.DType) -> View:
        *outer, down, across = dense_strides((*batch, rows, columns))
        strides = (*outer, down, across) if letter == "n" else (*outer, 1, rows)
        return View(0, (*batch, rows, columns), strides, kind, CPU)

    a, b, out = view(m, k, order[0], element), view(k, n, order[1], element), view(m, n, "n", types.result)
    return normalise(a, b, None, out, types, alpha="one", beta="zero", **options)
