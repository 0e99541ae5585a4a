"""cuBLAS's routines for structured operands."""

from __future__ import annotations

import logging
import struct
from typing import Any

from gemmsmith.backends.cublas import costs, library
from gemmsmith.backends.cublas.calls import is_overridden
from gemmsmith.backends.structured import table
from gemmsmith.core.problem import Problem
from gemmsmith.planner.algorithm import Family, log
from gemmsmith.runtime.gpu import Gpu

# cuBLAS's enumerations, by the letters that BLAS has for them.
_CODES = {"side": "LR", "uplo": "LU", "trans": "NTC", "diag": "NU"}
# The share of gemm's speed that these routines reach in float64. In float32 it is lower still.
_EFFICIENCY = 0.9


class Cublas:
    family: Family = "cublas"
    routines: tuple[table.Routine, ...] = table.CUBLAS

    def reject(self, gpu: Gpu) -> str | None:
        # It raises if the library is missing.
        library.session_for(gpu)
        return "an environment variable could make it round its inputs" if is_overridden() else None

    def title(self, name: str) -> str:
        return f"cublas{name.capitalize()}"

    def microseconds(self, problem: Problem, work: float, gpu: Gpu) -> float:
        return costs.one_by_one(problem, work / _EFFICIENCY, gpu)

    def workspace_bytes(self, problem: Problem, gpu: Gpu) -> int:
        return costs.workspace_bytes(problem, library.session_for(gpu).context.capability)

    def call(
        self, problem: Problem, name: str, arguments: dict[str, str | int | None], gpu: Gpu
    ) -> table.Call:
        title, session, size = self.title(name), library.session_for(gpu), self.workspace_bytes(problem, gpu)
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
