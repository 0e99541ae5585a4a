"""Runs every CPU candidate on NumPy arrays, with poison around all that it may touch."""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from gemmsmith.backends.cpu import backend
from gemmsmith.core import dtypes
from gemmsmith.core.normalise import normalise
from gemmsmith.core.promotion import resolve_types
from gemmsmith.core.view import CPU, View
from gemmsmith.planner.algorithm import SCRATCH_ALIGNMENT, Candidate

LAYOUTS = ("rows", "columns", "padded", "padded columns", "strided", "reversed")
POISON = 0xFF  # NaN in every floating type.


def poisoned(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full((*shape, dtype.itemsize), POISON, np.uint8).view(dtype)[..., 0]


def laid_out(values, layout):
    """A copy of `values` with poison in every gap."""
    if layout.endswith("columns"):
        return laid_out(values.mT, "rows" if layout == "columns" else "padded").mT
    *batch, m, n = values.shape
    shape, index = {
        "rows": ((m, n), np.s_[:, :]),
        "padded": ((m + 2, n + 3), np.s_[1:-1, 1:-2]),
        "strided": ((2 * m, 3 * n), np.s_[::2, ::3]),
        "reversed": ((m, n), np.s_[::-1, ::-1]),
    }[layout]
    view = poisoned((*batch, *shape), values.dtype)[..., *index]
    view[...] = values
    return view


def random(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def _view(array, shape, conjugated=False):
    array = np.broadcast_to(array, shape)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(array.ctypes.data, shape, strides, dtypes.named(array.dtype.name), CPU, conjugated)


class Product:
    """`out = alpha * a @ b + beta * c`. `conjugate` names operands, as in "ac"."""

    def __init__(
        self, a, b, c=None, *, alpha=1, beta=1, out=None, out_dtype=None, conjugate="", batch_invariant=False
    ):
        terms = {} if c is None else {"c": dtypes.named(c.dtype.name)}
        terms |= {name: dtypes.float64 for name, x in (("alpha", alpha), ("beta", beta)) if type(x) is float}
        wanted = out.dtype.name if out is not None else out_dtype
        inputs = dtypes.named(a.dtype.name), dtypes.named(b.dtype.name)
        types = resolve_types(*inputs, terms, wanted and dtypes.named(wanted))
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in (a, b, c) if x is not None))
        shape = (*batch, a.shape[-2], b.shape[-1])
        self.out = poisoned(shape, types.result.name) if out is None else out
        self.operands = a, b, c, self.out
        self.alpha, self.beta = alpha, 0 if c is None else beta
        self.problem = normalise(
            _view(a, (*batch, *a.shape[-2:]), "a" in conjugate),
            _view(b, (*batch, *b.shape[-2:]), "b" in conjugate),
            None if c is None else _view(c, shape, "c" in conjugate),
            _view(self.out, shape),
            types,
            alpha={0: "zero", 1: "one"}.get(self.alpha, "host"),
            beta={0: "zero", 1: "one"}.get(self.beta, "host"),
            out_is_c=out is not None and out is c,
            batch_invariant=batch_invariant,
        )
        offers = backend.candidates(self.problem)
        self.candidates = {offer.name: offer for offer in offers if isinstance(offer, Candidate)}
        self.best = min(self.candidates.values(), key=lambda candidate: candidate.microseconds)

    def run(self, candidate=None):
        plan = (candidate or self.best).build()
        memory = poisoned([plan.scratch_bytes + 2 * SCRATCH_ALIGNMENT], np.uint8)
        scratch = memory[-memory.ctypes.data % SCRATCH_ALIGNMENT :]
        addresses = (0 if array is None else array.ctypes.data for array in self.operands)
        plan.run((*addresses, self.alpha, self.beta, scratch.ctypes.data, 0, ()))
        assert (scratch[plan.scratch_bytes :] == POISON).all(), "wrote past the scratch"
        return self.out

    def results(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each candidate's name and result, every one from the same first contents of `out`."""
        before = self.out.copy()
        for name, candidate in self.candidates.items():
            self.out[...] = before
            yield name, self.run(candidate)

    def assert_gives(self, expected):
        for name, result in self.results():
            wanted = np.broadcast_to(expected, result.shape)
            np.testing.assert_array_equal(result.astype(wanted.dtype), wanted, err_msg=name)


def assert_close(product, conjugate=""):
    """Checks every candidate, element by element, against the bound of rounding in the accumulator."""
    a, b, c = (
        0 if x is None else x.astype(np.complex128).conj() if name in conjugate else x.astype(np.complex128)
        for name, x in zip("abc", product.operands, strict=False)
    )
    exact = product.alpha * (a @ b) + product.beta * c
    size = abs(product.alpha) * (abs(a) @ abs(b)) + abs(product.beta * c)
    summed, stored = ml_dtypes.finfo(product.problem.scalar_type.name), ml_dtypes.finfo(product.out.dtype)
    bound = (product.problem.k + 4) * 2 * float(summed.eps) * size
    bound += float(stored.eps) / 2 * (abs(exact) + bound) + float(stored.smallest_subnormal)
    for name, result in product.results():
        wrong = ~(abs(result.astype(np.complex128) - exact) <= bound)
        assert not wrong.any(), f"{name}: {wrong.sum()} wrong elements in {product.problem!r}"
