"""Runs every CPU candidate on NumPy arrays, with poison around all that it may touch."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterator
from unittest import mock

import ml_dtypes
import numpy as np

import gemmsmith as gs
from gemmsmith.call import prepared
from gemmsmith.planner.steps import SCRATCH_ALIGNMENT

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


def at_the_end_of_memory(values):
    """A copy that the next page, which may not be touched, follows at once."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def random(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


class Product:
    """`out = alpha * a @ b + beta * c`. `conjugate` names operands, as in "ac"."""

    knobs = None

    def __init__(self, a, b, c=None, *, alpha=1, beta=1, out=None, conjugate="", **options):
        self._given = [
            gs.conj(x) if name in conjugate and x is not None else x
            for name, x in zip("abc", (a, b, c), strict=True)
        ]
        self._options = {"alpha": alpha, **({} if c is None else {"beta": beta}), **options}
        if out is None:
            batch = np.broadcast_shapes(*(x.shape[:-2] for x in (a, b, c) if x is not None))
            dtype = gs.explain(*self._given, **self._options).problem.out.dtype
            out = poisoned((*batch, a.shape[-2], b.shape[-1]), dtype.name)
        self.out, self.operands = out, (a, b, c, out)
        self.alpha, self.beta = alpha, 0 if c is None else beta
        told = gs.explain(*self._given, out=out, **self._options)
        self.problem, self.best = told.problem, told.candidates[0]
        self.verdicts = {each.name: each for each in told.candidates}
        self.candidates = [each.name for each in told.candidates if each.status != "cannot serve"]

    def run(self, kernel=None):
        plan = gs.plan(*self._given, out=self.out, kernel=kernel, knobs=self.knobs, **self._options)
        memory = poisoned([plan.scratch_bytes + 2 * SCRATCH_ALIGNMENT], np.uint8)
        scratch = memory[-memory.ctypes.data % SCRATCH_ALIGNMENT :]
        with mock.patch.object(prepared, "host_memory", lambda size: (None, scratch.ctypes.data)):
            plan(*self._given, out=self.out)
        assert (scratch[plan.scratch_bytes :] == POISON).all(), "wrote past the scratch"
        return self.out

    def results(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each candidate's name and result, every one from the same first contents of `out`."""
        before = self.out.copy()
        for name in self.candidates:
            self.out[...] = before
            yield name, self.run(name)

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
