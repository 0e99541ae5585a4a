"""float64 and complex128 on their own tensor cores, which every generation reaches through mma.sync."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from gemmsmith.backends import roofline
from gemmsmith.backends.tile.arguments import by_rows, epilogue_arguments, epilogue_spec, tensor_spec
from gemmsmith.backends.tile.gemm import reject_sizes
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.precision import DOUBLE_TYPES
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.kernels.gemm.spec import (
    Fragments,
    GemmSpec,
    LoadFloat64,
    Schedule,
    Store,
    StoreComplex,
    Tiling,
)
from gemmsmith.kernels.residues.spec import REJECTED
from gemmsmith.kernels.spec import EpilogueSpec
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder, KernelArguments, Tensor, distinct_shape
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu

_KNOBS = {"block_m": (64, 128), "block_n": (16, 32, 64, 128), "block_k": (8, 16, 32), "stages": range(2, 7)}
# The rows and columns of a real tile, and its warpgroups, with the TFLOP/s that it reaches on Hopper.
_TERAFLOPS = {(64, 128, 1): 53.0, (128, 128, 2): 50.0, (64, 64, 1): 49.0}
_BLOCK_K, _MOST_STAGES, _GROUP_M = 16, 4, 8
# The float64 sums that a thread can hold.
_MOST_SUMS = 64
# A tile's start and its stores take as long as this much of K.
_TILE_COST = 32
# With fewer rows or columns, most of a tile would be empty.
_FEWEST_LINES = 33


def reject_problem(problem: Problem) -> str | None:
    if problem.product not in DOUBLE_TYPES or not problem.a.dtype is problem.b.dtype is problem.product:
        return f"it multiplies float64 or complex128, not {problem.a.dtype} by {problem.b.dtype}"
    if problem.k == 0:
        return "there is nothing to multiply"
    if problem.batch_invariant:
        return "it rounds otherwise than the plain kernel, and batch_invariant allows only one way"
    if problem.block_scales:
        return "it has no scales for blocks of K"
    if problem.product.is_complex and not all(1 in x.strides[-2:] for x in (problem.a, problem.b)):
        return "a complex operand needs contiguous rows or columns"
    if problem.product.is_complex and 2 * max(problem.m, problem.n, problem.k) > 1 << 30:
        return "a size is too large for its 32-bit indices"
    return reject_sizes(problem)


def paired_epilogue(problem: Problem) -> EpilogueSpec:
    """A complex128 result is stored in whole elements."""
    spec = epilogue_spec(problem)
    return replace(spec, out=replace(spec.out, paired=problem.out.dtype is dtypes.complex128))


def is_k_major(lines: Operand) -> bool:
    """For an `a`, or a transposed `b`."""
    return lines.column_stride == 1 or (lines.row_stride != 1 and not lines.is_by_columns)


@dataclass(frozen=True)
class Float64Gemm:
    """`problem` has a batch axis, and stores rows. A tiling counts complex numbers."""

    problem: Problem
    tiling: Tiling
    # Whether it takes only the tiles that the guard of `residues.py` has rejected.
    is_fallback: bool = False

    @cached_property
    def _factors(self) -> dict[str, tuple[Operand, tuple[int, ...], bool]]:
        """Each in the order of memory, with its shape, and whether it is K-major."""
        problem, found = self.problem, {}
        for side, lines, count in (("a", problem.a, problem.m), ("b", problem.b.transposed(), problem.n)):
            k_major = is_k_major(lines)
            shape = distinct_shape(lines, (*problem.batch, *(count, problem.k)[:: 1 if k_major else -1]))
            found[side] = lines if k_major else lines.transposed(), shape, k_major
        return found

    @cached_property
    def spec(self) -> GemmSpec:
        problem, is_complex = self.problem, self.problem.product.is_complex
        a, b = (LoadFloat64(x.dtype, k_major, tensor_spec(x)) for x, _, k_major in self._factors.values())
        m, n, k = (1 if size % 2 or is_complex else 2 for size in (problem.m, problem.n, problem.k))
        return GemmSpec(
            *("mma", self.tiling, a, b, dtypes.float64, paired_epilogue(problem)),
            store=(StoreComplex if is_complex else Store)("direct"),
            batch_axes=len(problem.batch),
            multiples=(1 if a.k_major else m, n, k),
            transform=Fragments(),
            schedule=Schedule(pattern=problem.pattern, only=REJECTED if self.is_fallback else None),
        )

    @property
    def tiles(self) -> int:
        problem, tiling = self.problem, self.tiling
        if problem.pattern.gram:
            return int(problem.batch_count * tiling.lower_tiles(ceildiv(problem.m, tiling.square)))
        return problem.batch_count * ceildiv(problem.m, tiling.block_m) * ceildiv(problem.n, tiling.block_n)

    def microseconds(self, gpu: Gpu) -> float:
        problem, tiling, parts = self.problem, self.tiling, 1 + self.problem.product.is_complex
        shape = tiling.block_m, parts * tiling.block_n, tiling.num_consumers
        longest = parts * problem.k + _TILE_COST
        average = longest * triangles_share(problem)
        terms = max(ceildiv(self.tiles, gpu.multiprocessors) * average, longest)
        flops = 2 * shape[0] * shape[1] * terms * gpu.multiprocessors
        arithmetic = roofline.arithmetic_microseconds(
            flops, _TERAFLOPS.get(shape, min(_TERAFLOPS.values())), gpu
        )
        memory = roofline.memory_microseconds(problem.bytes_moved, gpu)
        return roofline.LAUNCH_MICROSECONDS + roofline.slowest(arithmetic, memory)

    def emit(self, plan: Builder, name: str, more: KernelArguments, microseconds: float, note: str) -> None:
        """Each tile has its own block, so the GPU evens out their lengths and those that are left out."""
        factors = {side: _as_real(operand, shape) for side, (operand, shape, _) in self._factors.items()}
        launch = {"clusters": self.tiles, "group_m": _GROUP_M}
        arguments = {**factors, **epilogue_arguments(self.problem), **launch, **more}
        plan.launch(name, Kernel("gemm.kernel", (self.spec,)), arguments, microseconds, note)

    def __str__(self) -> str:
        pattern = self.problem.pattern
        return (
            f"float64 mma on {self.tiling.block_m}x{self.tiling.block_n} tiles"
            + ", skipping the zero tiles" * bool(pattern.a or pattern.b)
            + ", half of them mirrored" * pattern.gram
        )


def triangles_share(problem: Problem) -> float:
    """What triangular operands leave of the terms, at most."""
    a, b = problem.pattern.a, problem.pattern.b
    return 1 / 3 if a and b else 1 / 2 if a or b else 1


def _as_real(operand: Operand, shape: tuple[int, ...]) -> Tensor:
    if not operand.dtype.is_complex:
        return Tensor.of(operand, shape)
    strides = (*(2 * step for step in operand.strides[:-1]), 1)
    return Tensor(operand.name, (*shape[:-1], 2 * shape[-1]), strides, dtypes.float64)


def ranked_gemms(problem: Problem, gpu: Gpu) -> list[Float64Gemm]:
    """Those that fit, the fastest first. They all give the same bits."""
    parts, found = 1 + problem.product.is_complex, []
    for block_m, columns, warpgroups in _TERAFLOPS:
        tiling = Tiling(block_m, columns // parts, _BLOCK_K // parts, _MOST_STAGES, warpgroups)
        # A lone warpgroup shares its SM with another block.
        room = gpu.target.shared_limit * warpgroups // 2 - MAX_ALIGNMENT
        stages = min(Float64Gemm(problem, tiling).spec.stages_within(room), _MOST_STAGES)
        if stages >= 2:
            found.append(Float64Gemm(problem, replace(tiling, num_stages=stages)))
    return sorted(found, key=lambda gemm: gemm.microseconds(gpu))


class Float64Cores(Algorithm[Problem]):
    family, name = "tile", "float64"
    knobs = {name: Knob(int, values) for name, values in {**_KNOBS, "teams": (1, 2)}.items()}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        return reject_problem(problem)

    def avoid(self, problem: Problem, gpu: Gpu) -> str | None:
        return "most of a tile would be empty" if min(problem.m, problem.n) < _FEWEST_LINES else None

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        for gemm in ranked_gemms(by_rows(problem).with_batch_axis(), gpu):
            tiling = gemm.tiling
            values = tiling.block_m, tiling.block_n, tiling.block_k, tiling.num_stages, tiling.num_consumers
            yield dict(zip(self.knobs, values, strict=True))

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        tiling = Tiling(*(knobs[name] for name in self.knobs))
        gemm, parts = Float64Gemm(by_rows(problem).with_batch_axis(), tiling), 1 + problem.product.is_complex
        if parts * gemm.spec.tile_registers > _MOST_SUMS:
            raise Rejected("its sums do not fit in registers")
        if tiling.num_stages > gemm.spec.stages_within(plan.gpu.target.shared_limit):
            raise Rejected("so many such stages do not fit in shared memory")
        gemm.emit(plan, "gemm", {}, gemm.microseconds(plan.gpu), str(gemm))
