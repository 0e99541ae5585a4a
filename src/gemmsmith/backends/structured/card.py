"""The GPU's passes, which are kernels of ours, and its structured routines, from cuBLAS."""

from __future__ import annotations

import dataclasses
import logging
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gemmsmith.backends import roofline
from gemmsmith.backends.cublas import backend as cublas
from gemmsmith.backends.cublas import costs, library
from gemmsmith.backends.cublas.gemm import is_overridden
from gemmsmith.backends.protocol import Family, Plan, log
from gemmsmith.backends.relayout import Relayout, whole_finish
from gemmsmith.backends.structured import table
from gemmsmith.backends.structured.passes import Pass, elementwise_factors
from gemmsmith.backends.structured.routines import Call
from gemmsmith.backends.tile import operands
from gemmsmith.backends.tile.direct import DirectPlan
from gemmsmith.backends.tile.loading import load
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.kernels.spec import DIAGONAL_BLOCK, DiagonalSpec, ExpandSpec
from gemmsmith.runtime.gpu import Gpu

# cuBLAS's enumerations, by the letters that BLAS has for them.
_CODES = {"side": "LR", "uplo": "LU", "trans": "NTC", "diag": "NU"}
_TILE_ELEMENTS = 4096
# The share of gemm's speed that these routines reach in float64. In float32 it is lower still.
_EFFICIENCY = 0.9


@dataclass(frozen=True)
class CardPasses:
    gpu: Gpu

    def microseconds(self, size: float) -> float:
        return roofline.LAUNCH_MICROSECONDS + roofline.memory_microseconds(size, self.gpu)

    def expand(
        self, shape: tuple[int, ...], source: Operand, target: Operand | None, *, band: bool = False
    ) -> Pass:
        named = {"target": source} if target is None else {"target": target, "source": source}
        if named["target"].is_by_columns:
            source, named = source.transposed(), {name: each.transposed() for name, each in named.items()}
        assert source.structure is not None
        forms = {
            name: operands.form_of(dataclasses.replace(each, conjugated=False))
            for name, each in named.items()
        }
        n, dtype = shape[-1], source.dtype
        side = 16 if n <= 32 else 64 if dtype.itemsize <= 4 else 32
        config = ExpandSpec(
            source.structure,
            forms.get("source"),
            forms["target"],
            len(shape) - 2,
            _multiple(n, dtype),
            side,
            band,
        )
        views = {name: operands.view_of(each, shape, self.gpu.device) for name, each in named.items()}
        if band:
            views["target"] = views["target"]._replace(shape=(*shape[:-1], DIAGONAL_BLOCK))
        launch = load(self.gpu, "structured:expand", config).prepare(views, list(views))
        if target is None:
            return lambda stream, source, target: launch(stream, target)
        return lambda stream, source, target: launch(stream, target, source)

    def copy(self, shape: tuple[int, ...], source: Operand, target: Operand, through: DType) -> Pass:
        plan = Relayout(shape, source, None, target, through).build(self.gpu)
        return lambda stream, source, target: plan.run((source, 0, 0, target, 1, 0, 0, stream, ()))

    def finish(self, problem: Problem, sums: Operand) -> Plan:
        return whole_finish(problem, sums).build(self.gpu)

    def scale(self, problem: Problem) -> Plan:
        swap = problem.out.is_by_columns
        problem = problem.transposed() if swap else problem
        shape, factors = (*problem.batch, problem.m, problem.n), elementwise_factors(problem)
        a, b = map(operands.input_form, factors)
        width = 1024 if problem.m <= 8 else 16 if problem.n <= 16 else 64
        narrowest = min(problem.a.dtype, problem.b.dtype, problem.out.dtype, key=lambda dtype: dtype.itemsize)
        config = DiagonalSpec(
            *(a, b, problem.accumulator, operands.epilogue_config(problem), len(problem.batch)),
            n_multiple=_multiple(problem.n, narrowest),
            tile=(_TILE_ELEMENTS // width, width),
            is_diagonal=bool(problem.a.structure and problem.b.structure),
        )
        views = {
            name: operands.view_of(factor, form.collapsed(shape, 1), problem.device)
            for name, factor, form in zip("ab", factors, (a, b), strict=True)
        }
        launch = operands.finishing(load(self.gpu, "structured:diagonal", config), problem, views)
        return DirectPlan("diagonal", problem, {}, swap, launch)


def _multiple(size: int, dtype: DType) -> int:
    unit = MAX_ALIGNMENT // dtype.itemsize
    return 1 if size % unit or dtype.is_complex else unit


class Cublas:
    family: Family = "cublas"
    routines: Sequence[table.Routine] = table.CUBLAS

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._session = gpu, library.session_for(gpu)

    def obstacle(self, problem: Problem) -> str | None:
        return "an environment variable could make it round its inputs" if is_overridden() else None

    def title(self, name: str) -> str:
        return f"cublas{name.capitalize()}"

    def microseconds(self, problem: Problem, work: float) -> float:
        return costs.one_by_one(problem, work / _EFFICIENCY, self._gpu)

    def workspace_bytes(self, problem: Problem) -> int:
        return cublas.workspace_bytes(problem, self._session.context.capability)

    def call(self, problem: Problem, name: str, arguments: dict[str, str | int | None]) -> Call:
        title, session, size = self.title(name), self._session, self.workspace_bytes(problem)
        function = session.functions[title if name.endswith("dgmm") else f"{title}_v2"]
        fixed = {key: _CODES[key].index(x) if isinstance(x, str) else x for key, x in arguments.items()}
        pack = struct.Struct("=ff8xff" if name[0] in "sc" else "=dddd").pack_into
        lender = library.Lender(session)

        def issue(handle: library.Handle, late: dict[str, Any], workspace: int, stream: int) -> None:
            handle.bind(stream, workspace if size else 0, size)
            alpha, beta = late["alpha"], late["beta"]
            pack(handle.scalars, handle.offset, alpha.real, alpha.imag, beta.real, beta.imag)
            values = fixed | late | {"alpha": handle.alpha, "beta": handle.beta}
            if log.isEnabledFor(logging.DEBUG):
                log.debug("%s(%s)", title, {key: late.get(key, value) for key, value in arguments.items()})
            if status := function(handle.pointer, *[values[key] for key in arguments]):
                raise library.failure(status, f"{title}({arguments})")

        return lambda *given: lender.run(issue, *given)
