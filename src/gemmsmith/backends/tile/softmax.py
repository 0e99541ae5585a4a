"""The GPU's steps for a softmax. See `backends/softmax.py`."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.backends.outputs import Chooser
from gemmsmith.backends.softmax import Softmax, moved
from gemmsmith.backends.tile import copy, outputs
from gemmsmith.backends.tile.arguments import tensor_spec
from gemmsmith.core import dtypes
from gemmsmith.core.formula import ROW_PADDING, Output
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.kernels.spec import OUTPUTS_TILE, EpilogueSpec, SoftmaxSpec
from gemmsmith.planner.builder import Builder, Tensor, staged
from gemmsmith.planner.steps import Kernel


class Rows:
    """Adds the steps, for tiles of that width."""

    def __init__(
        self, plan: Builder, problem: Problem, softmax: Softmax, width: int = OUTPUTS_TILE[1]
    ) -> None:
        self._plan, self._problem, self._softmax, self._width = plan, problem, softmax, width
        self._slots, dtype = ceildiv(problem.n, width), problem.scalar_type
        self._picked = plan.matrices(staged("picked", dtype, (problem.m, 1), row_bytes=dtype.itemsize))
        self._partials = plan.matrices(staged("partials", dtype, (problem.m, 2 * self._slots)))
        matrix = tensor_spec(softmax.matrix) if softmax.matrix else None
        self.spec = SoftmaxSpec(
            softmax.logit, softmax.slope, softmax.labels.dtype, matrix, softmax.unshifted, ROW_PADDING
        )

    def arguments(self, height: int, width: int, row: int = 0, column: int = 0) -> dict[str, Tensor | int]:
        """For the panel that starts there."""
        plan, softmax = self._plan, self._softmax
        labels, picked, partials = (
            moved(plan, x, row) for x in (softmax.labels, self._picked, self._partials)
        )
        pairs = Tensor(partials.name, (height, self._slots, 2), (partials.row_stride, 2, 1), partials.dtype)
        found = {"labels": _vector(labels, height), "picked": _vector(picked, height), "partials": pairs}
        if softmax.matrix:
            shape = height, round_up(width, ROW_PADDING)
            found["output0"] = Tensor.of(moved(plan, softmax.matrix, row, column), shape)
        return dict(found)

    def exponentiate(self, sums: Operand, height: int, width: int, row: int, column: int) -> None:
        arguments = self.arguments(height, width, row, column)
        arguments |= {"out": Tensor.of(sums, (height, width)), "first_column": column}
        kernel = Kernel("softmax:from_sums", (EpilogueSpec(tensor_spec(sums), sums.dtype), self.spec))
        time = copy.microseconds(2 * height * width * sums.dtype.itemsize, self._plan.gpu)
        self._plan.launch("softmax", kernel, arguments, time, "one pass makes the softmax's terms")

    def finish(self) -> None:
        problem, softmax = self._problem, self._softmax
        vectors = {"losses": softmax.losses, "totals": softmax.totals}
        arguments = self.arguments(problem.m, problem.n) | {"N": problem.n}
        arguments |= {name: _vector(x, problem.m) for name, x in vectors.items() if x}
        kernel = Kernel("softmax:finish", (self.spec, problem.scalar_type, self._width, not softmax.totals))
        time = copy.microseconds(8 * problem.m * self._slots, self._plan.gpu)
        self._plan.launch("softmax_finish", kernel, arguments, time, "each row's tiles join in a fixed order")


def _vector(operand: Operand, rows: int) -> Tensor:
    return Tensor(operand.name, (rows,), (operand.row_stride,), operand.dtype)


def fused(plan: Builder, problem: Problem, softmax: Softmax, chooser: Chooser) -> bool:
    """Has the tensor-core GEMM make the terms, if it can."""
    padded = replace(problem, n=round_up(problem.n, ROW_PADDING))
    like = softmax.matrix or staged("out", dtypes.bfloat16, padded.result_shape).operand
    if not outputs.can_fuse(replace(problem, outputs=(like,)), [Output(softmax.logit, "sum", -1)], plan):
        return False
    choice = outputs.for_softmax(
        replace(problem, outputs=(like,)), padded.n, len(softmax.logit.steps) > 2, plan.gpu, chooser
    )
    if choice is None:
        return False
    gemm, microseconds = choice
    rows, spec = Rows(plan, problem, softmax, gemm.tiling.block_n), gemm.spec
    arguments = (
        outputs.main_arguments(plan, gemm) | rows.arguments(problem.m, problem.n) | {"first_column": 0}
    )
    if isinstance(matrix := arguments.get("output0"), Tensor):
        arguments["output0"] = matrix._replace(shape=(1, *matrix.shape), strides=(0, *matrix.strides))
    arguments["out"] = Tensor(softmax.losses.name, gemm.problem.result_shape, (0, 0, 0), like.dtype)
    is_whole = softmax.matrix and like.dtype.itemsize == 2 and gemm.tiling.block_n % 16 == 0
    spec = outputs.without_out(spec, "tma" if is_whole else "direct")
    spec, arguments = outputs.without_alpha(spec, arguments, problem)
    kernel = Kernel("gemm.kernel", (spec, rows.spec))
    plan.launch("gemm", kernel, arguments, microseconds, f"{gemm}, which make the softmax's terms")
    rows.finish()
    return True
