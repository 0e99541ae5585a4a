"""The contenders on a structured product, whose `a` holds the stored lower triangle."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.api.structured import adjoint
from gemmsmith.backends.cublas.algorithms import Cublas
from gemmsmith.backends.structured import table
from gemmsmith.backends.structured.vendor import fits
from gemmsmith.bench import check, contenders
from gemmsmith.bench.case import Case
from gemmsmith.bench.pool import pool_of
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.rows.fused import spread, summing_error
from gemmsmith.bench.workbench import Contender, Workbench, count_sets
from gemmsmith.runtime.card import card
from gemmsmith.runtime.memory import Allocation

_SAMPLED_ROWS = 32


@dataclasses.dataclass(frozen=True)
class UpdateCase(Case):
    """`c -= a @ a.T` in place, as in a blocked Cholesky factorisation."""

    def __str__(self) -> str:
        return f"{super().__str__()}, c -= a @ a.T"


class UpdateOperands:
    """Sets of `(a, b, c)` on the host, where `b` is a copy of `a.T`, and `c` is not symmetric."""

    def __init__(self, case: Case, rotated_bytes: int) -> None:
        block = pool_of(case.dtype).block
        a, self._c = np.resize(block, (case.m, case.k)), np.resize(block[::-1], (case.m, case.n))
        self.sets = [
            (a.copy(), a.copy().T, self._c.copy()) for _ in range(count_sets(case.nbytes, rotated_bytes))
        ]
        rows, wide = spread(case.m, _SAMPLED_ROWS), a.astype(np.float64)
        bound = summing_error(case.dtype, case.k) * (abs(self._c[rows]) + abs(wide[rows]) @ abs(wide.T))
        self._sample = check.Sample(rows, np.arange(case.n), self._c[rows] - wide[rows] @ wide.T, bound)

    def poison(self) -> None:
        self.sets[0][2][...] = self._c

    def fault(self) -> str | None:
        return self._sample.first_error(self.sets[0][2])


def _update(a: Any, b: Any, c: Any) -> None:
    gs.matmul(a, b, c, alpha=-1, out=c)


def factors(case: Case, a: Any, b: Any) -> tuple[Any, Any]:
    """What `gs.matmul` takes for the case."""
    if case.structure == "gram":
        return a, adjoint(a)
    return (getattr(gs, case.structure)(a) if case.structure else a), b


def ours(case: Case, dense: Contender) -> Contender:
    """Our contender for dense products, on the case's operands."""
    if not case.structure:
        return dense
    if isinstance(case, UpdateCase):
        dense = Contender(_update)
    return dataclasses.replace(dense, multiply=lambda a, b, out: dense.multiply(*factors(case, a, b), out))


def _dense(peer: Callable[[Workbench], Contender]) -> Callable[[Workbench, Case], Contender]:
    """Multiplies the two arrays whole, which is another product than the one that is checked."""
    return lambda bench, case: dataclasses.replace(peer(bench), checked=False)


def _cublas_routine(bench: Workbench, case: Case) -> Contender:
    """The bare call of symm, trmm or syrk. Its syrk writes only half of the result."""
    vendor, gpu, problem = Cublas(), card(bench.device.ordinal, None), problem_of(case, bench.device)
    fit = next(
        fit
        for routine in vendor.routines
        for side in table.sides(routine, problem)
        for fit in fits(routine, problem, side)
        if fit.sums is None
    )
    call, stream = vendor.call(problem, fit.name, fit.arguments, gpu), bench.stream or 0
    workspace = Allocation(bench.device, vendor.workspace_bytes(problem, gpu), stream, bench)

    def multiply(a: Any, b: Any, out: Any) -> None:
        addresses = {"a": a.view.address, "b": b.view.address, "c": out.view.address}
        call({**addresses, "alpha": 1, "beta": 0}, workspace.address, stream)

    return Contender(multiply, checked=case.structure != "gram")


PEERS: dict[str, Callable[[Workbench, Case], Contender]] = {
    "our dense": _dense(contenders.ours),
    "our dense update": lambda bench, case: Contender(_update),
    "cuBLAS dense": _dense(contenders.cublas),
    "NumPy dense": _dense(contenders.numpy),
    "cuBLAS routine": _cublas_routine,
}
