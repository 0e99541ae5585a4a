"""The contenders on a structured product, whose `a` holds the stored lower triangle."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import gemmsmith as gs
from gemmsmith.api.structured import adjoint
from gemmsmith.backends.cublas.routines import Cublas
from gemmsmith.backends.structured import table
from gemmsmith.backends.structured.vendor import fits
from gemmsmith.bench import contenders
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.runtime.card import card
from gemmsmith.runtime.memory import Allocation


def factors(case: Case, a: Any, b: Any) -> tuple[Any, Any]:
    """What `gs.matmul` takes for the case."""
    if case.structure == "gram":
        return a, adjoint(a)
    return (getattr(gs, case.structure)(a) if case.structure else a), b


def ours(case: Case, dense: Contender) -> Contender:
    """Our contender for dense products, on the case's operands."""
    if not case.structure:
        return dense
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
    "cuBLAS dense": _dense(contenders.cublas),
    "NumPy dense": _dense(contenders.numpy),
    "cuBLAS routine": _cublas_routine,
}
