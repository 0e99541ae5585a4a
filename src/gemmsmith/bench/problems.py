"""The problem that dispatch would see for a case, made without allocating its arrays."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.arrays.marked import Marks
from gemmsmith.bench.case import Case, problem_in
from gemmsmith.bench.rows.fused import FusedCase
from gemmsmith.call.call import parse_call
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Gathered, Problem
from gemmsmith.core.structure import Structure
from gemmsmith.core.view import Device, View


def problem_of(
    case: Case,
    device: Device,
    *,
    out_dtype: DType | None = None,
    updates: bool = False,
    device_scalars: bool = False,
    misaligned: bool = False,
    batch_invariant: bool = False,
    gathered: bool = False,
) -> Problem:
    """With `updates` it is `c = alpha * a @ b + beta * c`. `misaligned` shifts each operand by an element."""
    if isinstance(case, FusedCase):
        return _with_gathered_a(case.problem(device)) if gathered else case.problem(device)
    address = case.dtype.itemsize * misaligned
    a, b, c = (View(address, x.shape, x.strides, case.dtype, device) for x in case.operands)
    if case.structure == "gram":
        b = Marks(transposed=True, conjugated=True, mirrors_a=True).applied(a)
    elif case.structure:
        a = Marks(Structure(case.structure)).applied(a)
    call = parse_call(
        "matmul", a, b, out_dtype=out_dtype, batch_invariant=batch_invariant, precision=case.precision
    )
    if updates:
        scalar = View(0, (), (), dtypes.float32, device) if device_scalars else 0.5
        call = call.with_terms({"c": c, "alpha": scalar, "beta": scalar, "out": c})
    return problem_in(call)


def _with_gathered_a(problem: Problem) -> Problem:
    encoding = Gathered(problem.ragged_length, "a_rows")
    return problem.map_operands(lambda x: replace(x, encoding=encoding) if x.role == "a" else x)
