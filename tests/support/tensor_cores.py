"""Runs the tensor-core product with the knobs that a test picks, inside guard bands."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.backends.tile.gemm import KNOBS
from gemmsmith.core.targets import TARGETS
from support import products
from support.machines import Machine
from support.pinning import Pin, multiply
from support.planning import Sizes

# Valid on every generation, and quick to compile and to simulate.
SMALL = {"block_m": 64, "block_n": 32, "block_k": 32, "stages": 2, "teams": 1}
# Several tiles for each of the simulator's blocks, more steps than stages, and a ragged edge on every axis.
RAGGED: Sizes = ((), 150, 104, 88)
_INSTRUCTIONS = {"mma": "mma.sync", "wgmma": "wgmma.mma_async", "tcgen05": "tcgen05.mma"}


def with_knobs(kernel: str = "gemm", **changed: Any) -> Pin:
    """Every knob is pinned, so that no estimate changes what a test covers."""
    defaults = {name: knob.default for name, knob in KNOBS.items()}
    return Pin(kernel, defaults | SMALL | changed)


def guarded(values: np.ndarray, layout: str) -> np.ndarray:
    """With "n" rows and with "t" columns are contiguous and aligned, and poison lies on all four sides.

    Any other layout is one of `products.LAYOUTS`.
    """
    if layout == "t":
        return guarded(values.swapaxes(-1, -2), "n").swapaxes(-1, -2)
    if layout != "n":
        return products.laid_out(values, layout)
    *batch, rows, columns = values.shape
    room = products.poisoned((*batch, rows + 2, (columns // 16 + 3) * 16), values.dtype)
    view = room[..., 1:-1, 16 : 16 + columns]
    view[...] = values
    return view


def check(
    machine: Machine,
    pin: Pin,
    sizes: Sizes = RAGGED,
    layouts: Any = "ntn",
    *,
    dtype: str = "bfloat16",
    result: str | None = None,
    batches: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
    **scalars: Any,
) -> None:
    """An exact product, made by the generation's own instruction and no other.

    `layouts` are those of `a`, `b`, `out` and, if there is a fourth, `c`. `batches` are those of `a` and `b`.
    """
    rng, (batch, m, n, k) = np.random.default_rng(0), sizes
    a_batch, b_batch = batches or (batch, batch)
    out = guarded(products.poisoned((*batch, m, n), result or dtype), layouts[2])
    shapes = ((*a_batch, m, k), (*b_batch, k, n), out.shape)
    terms = [
        guarded(products.small_integers(rng, shape, dtype), layout)
        for shape, layout in zip(shapes, (*layouts[:2], *layouts[3:]), strict=False)
    ]
    multiply(machine, pin, *terms, out=out, **scalars)
    products.assert_exact(out, products.reference(*terms, **scalars))
    products.assert_surroundings_intact(out)
    assert_own_instruction(machine)


def assert_own_instruction(machine: Machine) -> None:
    if machine.simulated:
        used = [name for name in _INSTRUCTIONS.values() if machine.instructions[name]]
        assert used == [_INSTRUCTIONS[TARGETS[machine.target].tensor_core]]
