"""Seeded random contractions, and their exact results."""

from __future__ import annotations

import math
import string
from typing import NamedTuple
from unittest import mock

import numpy as np

from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.backends.tile import contraction


class Drawn(NamedTuple):
    subscripts: str
    operands: list[np.ndarray]

    def exact(self) -> np.ndarray:
        wide = [x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in self.operands]
        return np.asarray(np.einsum(self.subscripts, *wide))

    def __str__(self) -> str:
        return f"{self.subscripts} of {[(str(x.dtype), x.shape, x.strides) for x in self.operands]}"


def small_integers(random, shape, dtype) -> np.ndarray:
    """Mostly zeros, so that even 16-bit sums stay exact."""
    dtype = numpy_dtype(as_dtype(dtype))
    parts = random.integers(0 if dtype.kind == "u" else -1, 2, (2, *shape)) * random.integers(
        0, 3, (2, *shape)
    )
    return np.asarray(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def laid_out(random, values: np.ndarray) -> np.ndarray:
    """The same values with their axes in any order, and some of them stepped, padded or reversed."""
    order = random.permutation(values.ndim) if random.random() < 0.4 else np.arange(values.ndim)
    steps = random.choice([1, 2, -1], values.ndim, p=[0.86, 0.07, 0.07])
    shape = [values.shape[axis] * abs(steps[axis]) + (random.random() < 0.07) for axis in order]
    room = np.full(shape, 77, values.dtype).transpose(np.argsort(order))
    view = room[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, values.shape), ...)]
    view[...] = values
    return view


def any_sharing(random):
    """Within the block, the direct pass is always taken, and shares out its work in a random way."""
    return mock.patch.object(contraction, "_microseconds", lambda *_: -1e3 * (1 + random.random()))


def draw(
    seed, dtypes=("float64",), counts=(1, 2, 2, 2, 3, 4), lengths=(1, 2, 2, 3, 3, 4, 5), most=None
) -> Drawn | None:
    """With diagonals, lone sums, ellipses, broadcasts and an implicit output among them.

    None if it would have more than `most` terms.
    """
    random = np.random.default_rng(seed)
    letters = list(random.choice(list(string.ascii_letters), random.integers(2, 7), replace=False))
    sizes = {x: 0 if random.random() < 0.01 else random.choice(lengths) for x in letters}
    batch = tuple(random.choice(lengths[:5], random.integers(0, 3))) if random.random() < 0.25 else None
    if most is not None and math.prod(max(int(x), 1) for x in (*sizes.values(), *(batch or ()))) > most:
        return None
    terms, operands = [], []
    for _ in range(random.choice(counts)):
        repeats = random.random() < 0.15
        own = list(random.choice(letters, random.integers(0, min(len(letters), 4) + 1), replace=repeats))
        is_broadcast = {x: random.random() < 0.05 for x in own}
        shape = [1 if is_broadcast[x] else sizes[x] for x in own]
        if batch is not None and random.random() < 0.8:
            at, unnamed = random.integers(0, len(own) + 1), batch[random.integers(0, len(batch) + 1) :]
            own[at:at], shape[at:at] = ["..."], [1 if random.random() < 0.2 else size for size in unnamed]
        terms.append("".join(own))
        operands.append(laid_out(random, small_integers(random, shape, str(random.choice(dtypes)))))
    output = [x for x in random.permutation(letters) if x in "".join(terms) and random.random() < 0.6]
    if batch is not None:
        output.insert(random.integers(0, len(output) + 1), "...")
    return Drawn(",".join(terms) + ("->" + "".join(output)) * (random.random() < 0.85), operands)
