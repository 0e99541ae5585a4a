"""Batches of tiny matrices, and one tiny matrix applied to many rows or columns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import memory_bound
from gemmsmith.backends.tile.arguments import (
    epilogue_arguments,
    epilogue_arrays,
    epilogue_spec,
    factor_arguments,
)
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import MAX_ALIGNMENT, RESULT_ROLES, Operand, Problem
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import dense_strides
from gemmsmith.kernels.spec import TensorSpec, TinySpec
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu

# From one instruction of a thread to its next, when few warps are there to fill the gap.
_INSTRUCTION_MICROSECONDS = 0.005
# Strided operands are fetched one element at a time, each trip waiting for memory.
_STRIDED_TRIP_MICROSECONDS = 0.06

_LONGEST_SIDE = 32
_CHOICES = {
    "threads": (64, 128, 256),
    "matrices": range(1, 8193),
    "rows": range(1, 5),
    "columns": range(1, 9),
    "stage_factors": (0, 1),
    "stage_results": (0, 1),
}
# Eight or more such blocks keep an SM's share of memory busy.
_BLOCK_BYTES = 10 << 10
# With less for each thread, a full SM has too few bytes on their way.
_THREAD_BYTES = 48
_MOST_TURNS = 8
_SECTOR = 32
_MOST_SUM_BYTES = 128


class TinyBatch(Algorithm[Problem]):
    family, name = "tile", "tiny"
    knobs = {name: Knob(int, values) for name, values in _CHOICES.items()}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        # The longer of M and N may become a batch.
        if max(min(problem.m, problem.n), problem.k) > _LONGEST_SIDE:
            return f"it takes matrices of at most {_LONGEST_SIDE} a side"
        return memory_bound.reject(problem)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        problem = _as_batch(problem)
        yield _knobs(problem)
        if not exhaustive:
            return
        yield from (_knobs(problem, size) for size in (_BLOCK_BYTES // 2, 2 * _BLOCK_BYTES))
        run = math.gcd(problem.n, 4, MAX_ALIGNMENT // problem.out.dtype.itemsize)
        for rows, factors in itertools.product((1, 2, 4), (1, 0)):
            yield _knobs(
                problem, stage_factors=factors, stage_results=0, rows=_evenly(problem.m, rows), columns=run
            )
        for rows in (1, 4) if _has_flat_results(problem) else ():
            yield _knobs(
                problem, rows=_evenly(problem.m, rows), columns=_evenly(problem.n, 4), stage_results=1
            )

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        problem = _as_batch(problem)
        spec = _spec(problem, knobs)
        if (reason := _reject_spec(spec)) is not None:
            raise Rejected(reason)
        factors = factor_arguments(problem)
        for name in factors.keys() & spec.flat:
            whole, part = factors[name], real_part(factors[name].dtype)
            size = math.prod(whole.shape) * whole.dtype.itemsize // part.itemsize
            factors[name] = whole._replace(shape=(size,), strides=(1,), dtype=part)
        result = epilogue_arguments(_as_row(problem) if "out" in spec.flat else problem)
        plan.launch(
            "tiny",
            Kernel("batched:tiny", (spec,)),
            {**factors, **result, "count": problem.batch_count},
            _microseconds(problem, spec, plan.gpu),
            f"{spec.matrices} products a block, {'in shared memory' if spec.flat else 'read in place'}",
        )


def _as_batch(problem: Problem) -> Problem:
    """The problem as the kernel sees it. A long side, or one with no batch, becomes a batch of rows."""
    if problem.batch and max(problem.m, problem.n) <= _LONGEST_SIDE:
        swap = problem.n == 1 or (problem.m > 1 and problem.out.is_by_columns)
        return problem.transposed() if swap else problem
    whole = problem.transposed() if problem.n > problem.m else problem

    def by_rows(operand: Operand) -> Operand:
        step = 0 if operand.role == "b" else operand.row_stride
        return replace(operand, batch_strides=(*operand.batch_strides, step))

    return whole.map_operands(by_rows, batch=(*whole.batch, whole.m), m=1)


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return all(size == 1 or step == dense for size, step, dense in axes)


def _flat_spec(operand: Operand, shape: tuple[int, ...]) -> TensorSpec | None:
    """None unless the matrices follow one another with no gaps."""
    alignment = MAX_ALIGNMENT if operand.alignment == MAX_ALIGNMENT else real_part(operand.dtype).itemsize
    if _is_dense(shape, operand.strides):
        return TensorSpec(operand.dtype, -1, alignment, conjugated=operand.conjugated)
    if _is_dense((*shape[:-2], shape[-1], shape[-2]), operand.transposed().strides):
        return TensorSpec(operand.dtype, -2, alignment, conjugated=operand.conjugated)
    return None


def _paired(spec: TensorSpec, operand: Operand) -> TensorSpec:
    return replace(spec, paired=operand.dtype.is_complex and operand.alignment >= operand.dtype.itemsize)


def _has_flat_results(problem: Problem) -> bool:
    results = (problem.out, *epilogue_arrays(problem).values())
    return all(_is_dense(problem.result_shape, operand.strides) for operand in results)


def _as_row(problem: Problem) -> Problem:
    """What the epilogue sees if the results are flat: one long row."""

    def row(operand: Operand) -> Operand:
        return replace(operand, batch_strides=(), row_stride=MAX_ALIGNMENT, column_stride=1)

    size = problem.batch_count * problem.m * problem.n
    return problem.map_operands(row, RESULT_ROLES, batch=(), m=1, n=size)


def _spec(problem: Problem, knobs: Knobs) -> TinySpec:
    product, tensors = memory_bound.product_spec(problem), {}
    for name in "ab" if knobs["stage_factors"] else "":
        if (tensor := _flat_spec(*problem.operands()[name])) is not None:
            tensors[name] = tensor
    flat = list(tensors)
    a, b = (tensors.get(x.role) or _paired(y, x) for x, y in ((problem.a, product.a), (problem.b, product.b)))
    epilogue = product.epilogue
    if knobs["stage_results"] and _has_flat_results(problem):
        epilogue = epilogue_spec(_as_row(problem))
        flat.append("out")
    product = replace(product, a=a, b=b, epilogue=replace(epilogue, out=_paired(epilogue.out, problem.out)))
    shares = {name: knobs[name] for name in ("threads", "matrices", "rows", "columns")}
    return TinySpec(product, problem.m, problem.n, problem.k, flat=tuple(flat), **shares)


def _flat_sizes(spec: TinySpec) -> tuple[int, int]:
    """A product's shared bytes, and the fewest products that make whole vectors of every flat operand."""
    product, (m, n, k) = spec.product, (spec.m, spec.n, spec.k)
    sizes = {"a": m * k * product.a.dtype.itemsize, "b": k * n * product.b.dtype.itemsize}
    shared = {**sizes, "out": m * n * product.accumulator.itemsize}
    far = {**sizes, "out": m * n * product.epilogue.out.dtype.itemsize}
    unit = MAX_ALIGNMENT // math.gcd(MAX_ALIGNMENT, *(far[name] for name in spec.flat))
    return sum(shared[name] for name in spec.flat), unit


def _reject_spec(spec: TinySpec) -> str | None:
    shared, unit = _flat_sizes(spec)
    if spec.rows > spec.m or spec.columns > spec.n:
        return "a thread's share is larger than the result"
    if spec.rows * spec.columns * spec.product.accumulator.itemsize > _MOST_SUM_BYTES:
        return "a thread's sums do not fit its registers"
    if spec.matrices % unit:
        return f"{spec.matrices} matrices do not end on a multiple of {MAX_ALIGNMENT} bytes"
    if spec.matrices * shared > memory_bound.SHARED_LIMIT:
        return f"{spec.matrices} products do not fit in shared memory"
    return None


def _evenly(size: int, most: int) -> int:
    """The length of the fewest equal pieces."""
    return ceildiv(size, ceildiv(size, most))


def _share(problem: Problem) -> dict[str, int]:
    """A thread's part of a product. The longer K is, the more each loaded element has to be reused."""
    m, n, k, out = problem.m, problem.n, problem.k, problem.out
    rows, run = (
        _evenly(m, 1 if k <= 4 else 2 if k <= 8 else 4),
        math.gcd(n, 4, MAX_ALIGNMENT // out.dtype.itemsize),
    )
    if abs(out.batch_strides[-1]) < abs(out.column_stride):
        # Here neighbours in memory belong to different products.
        return {"rows": 1, "columns": _evenly(n, 8), "stage_results": 0}
    if problem.accumulator.is_complex:
        return _complex_share(problem)
    if run * out.dtype.itemsize == MAX_ALIGNMENT:
        return {"rows": rows, "columns": run, "stage_results": 0}
    if _has_flat_results(problem):
        # More threads overlap their phases better, where each still has bytes enough to pay for its indices.
        rows = 1 if k <= 4 <= problem.a.dtype.itemsize else _evenly(m, 4)
        return {"rows": rows, "columns": _evenly(n, 4), "stage_results": 1}
    return {"rows": rows, "columns": run if k <= 8 else _evenly(n, 4), "stage_results": 0}


def _complex_share(problem: Problem) -> dict[str, int]:
    """Threads store their own results if together they fill whole sectors of a row."""
    sums = _MOST_SUM_BYTES // 2 // problem.accumulator.itemsize
    columns = _evenly(problem.n, 2 if problem.m > 1 else 4)
    run = ceildiv(problem.n, columns) * problem.out.dtype.itemsize
    is_staged = _has_flat_results(problem) and run % _SECTOR != 0
    rows = _evenly(problem.m, min(max(problem.k // 2, 1), sums // columns))
    return {"rows": rows, "columns": columns, "stage_results": int(is_staged)}


def _knobs(problem: Problem, block_bytes: int = _BLOCK_BYTES, **chosen: int) -> Knobs:
    """Fits a block around the knobs that are `chosen`."""
    knobs = {"threads": 256, "matrices": 1, "stage_factors": 1, **_share(problem), **chosen}
    spec = _spec(problem, knobs)
    (shared, unit), each = _flat_sizes(spec), math.prod(spec.shares)
    if unit * shared > memory_bound.SHARED_LIMIT:
        return _knobs(problem, **{**chosen, "stage_factors": 0, "stage_results": 0})
    if not shared:
        return {**knobs, "matrices": max(256 // each, 1), "stage_factors": 0}
    # Whole turns of the block's threads, as near to the wanted bytes as they come.
    wanted = min(block_bytes / shared * each, _MOST_TURNS * 256)
    threads = 256 if wanted >= 192 else 128 if wanted >= 96 else 64
    turns = max(round(wanted / threads), min(ceildiv(_THREAD_BYTES * each, shared), _MOST_TURNS))
    matrices = min(turns * threads // each, memory_bound.SHARED_LIMIT // shared)
    return {**knobs, "threads": threads, "matrices": max(matrices // unit, 1) * unit}


def _microseconds(problem: Problem, spec: TinySpec, gpu: Gpu) -> float:
    rows, columns, count = spec.rows, spec.columns, problem.batch_count
    weight = max(problem.accumulator.itemsize // 4, 1)
    # A load takes the slots of about four multiply-adds, and vectors save half of the loads.
    loads = (rows + columns) * (2 if problem.k % 2 == 0 == problem.n % 2 else 4)
    conversions = (rows + columns) * (problem.a.dtype is not problem.accumulator)
    # A complex term takes four multiply-adds, of which its weight counts two.
    terms = rows * columns * (2 if problem.accumulator.is_complex else 1)
    each = 30 + 4 * terms + problem.k * weight * max(terms + conversions + loads / 4, loads)
    issue = memory_bound.issue_microseconds(count * math.prod(spec.shares) * each, gpu)
    is_wide = spec.flat and min(spec.product.a.alignment, spec.product.b.alignment) >= 4
    memory = roofline.memory_microseconds(problem.bytes_moved, gpu) * (1 if is_wide else 1.15)
    # However idle the GPU is, a block works through its matrices at the pace of one SM.
    turns = ceildiv(spec.matrices * math.prod(spec.shares), spec.threads)
    lone_block = turns * (
        each * _INSTRUCTION_MICROSECONDS + (not spec.flat) * problem.k * _STRIDED_TRIP_MICROSECONDS
    )
    return memory_bound.overlapped(gpu, ceildiv(count, spec.matrices), memory, issue, lone_block)
