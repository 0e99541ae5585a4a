"""Structured operands with poison wherever nothing may be read, and the dense matrices they stand for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import gemmsmith as gs
from support.paths import Path
from support.pinning import Pin
from support.products import is_integer, laid_out, poisoned, small_integers, widened

KINDS = ("general", "symmetric", "hermitian", "triangular", "unit", "diagonal")
TURNS = ("", "T", "H", "conj")


@dataclass(frozen=True)
class Factor:
    """`stored` is read as `kind`, and then turned."""

    stored: np.ndarray
    kind: str
    uplo: str = "lower"
    turn: str = ""

    def on(self, path: Path) -> Any:
        """As `gs.matmul` takes it there."""
        array = path.put(self.stored)
        if self.kind == "general":
            operand = gs.conj(gs.conj(array)) if self.turn else array
        elif self.kind == "diagonal":
            operand = gs.diagonal(array)
        elif self.kind == "unit":
            operand = gs.triangular(array, self.uplo, unit=True)
        else:
            operand = getattr(gs, self.kind)(array, self.uplo)
        return (
            gs.conj(operand) if self.turn == "conj" else getattr(operand, self.turn) if self.turn else operand
        )

    @property
    def dense(self) -> np.ndarray:
        values = widened(self.stored)
        if self.kind == "diagonal":
            values = np.where(np.eye(values.shape[-1], dtype=bool), values[..., None], 0)
        elif self.kind != "general":
            strict = np.tril(values, -1) if self.uplo == "lower" else np.triu(values, 1)
            other = {"symmetric": strict.mT, "hermitian": strict.mT.conj()}.get(self.kind, 0)
            middle = {"unit": 1, "hermitian": values.real}.get(self.kind, values)
            values = np.where(np.eye(values.shape[-1], dtype=bool), middle, strict + other)
        values = values.mT if self.turn in ("T", "H") else values
        return values.conj() if self.turn in ("H", "conj") else values


def factor(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    dtype: Any,
    kind: str,
    *,
    uplo: str = "lower",
    turn: str = "",
    layout: str = "dense",
) -> Factor:
    """Small integers, in `shape` once it is turned."""
    if turn in ("T", "H"):
        shape = (*shape[:-2], shape[-1], shape[-2])
    values = small_integers(rng, shape[:-1] if kind == "diagonal" else shape, dtype)
    if kind not in ("general", "diagonal"):
        used = np.tri(shape[-1], k=-(kind == "unit"), dtype=bool)
        values = np.where(used if uplo == "lower" else used.T, values, poisoned((), dtype))
    if kind == "hermitian" and not is_integer(dtype) and np.iscomplexobj(values):
        values.imag[..., np.eye(shape[-1], dtype=bool)] = np.nan
    return Factor(laid_out(values, layout), kind, uplo, turn)


def multiply(
    path: Path, a: Factor, b: Factor | None, c: Any = None, *, pin: Pin | None = None, **options: Any
) -> np.ndarray:
    """Without `b`, the gram product."""
    product, factors = gs.matmul if b else gs.gram, [each.on(path) for each in (a, b) if each]

    def call(addend: Any, **moved: Any) -> Any:
        return (pin.on(product) if pin else product)(*factors, addend, impl=path.impl, **moved)

    return path.matmul(c, call=call, **options)
