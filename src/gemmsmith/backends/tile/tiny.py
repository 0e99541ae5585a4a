"""Plans batches of tiny matrices, and one tiny matrix applied to many rows or columns."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math

from gemmsmith.backends import roofline
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Refusal
from gemmsmith.backends.tile import streaming
from gemmsmith.backends.tile.direct import DirectPlan
from gemmsmith.backends.tile.loading import load
from gemmsmith.backends.tile.operands import epilogue_config, factor_views, finishing
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.view import dense_strides
from gemmsmith.kernels.spec import TensorSpec, TinySpec
from gemmsmith.runtime.gpu import Gpu

NAME = "tiny"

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
# Eight or more such blocks keep a multiprocessor's share of memory busy.
_BLOCK_BYTES = 10 << 10
# With less for each thread, a full multiprocessor has too few bytes on their way.
_THREAD_BYTES = 48
_MOST_TURNS = 8
_MOST_SUM_BYTES = 128


def candidate(problem: Problem, gpu: Gpu) -> Offer:
    if (reason := _problem_refusal(problem)) is not None:
        return Refusal("tile", NAME, reason)
    return restore(problem, gpu, _knobs(problem))


def restore(problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
    if (reason := _problem_refusal(problem) or streaming.knob_refusal(knobs, _CHOICES)) is not None:
        return Refusal("tile", NAME, reason)
    seen, swap = _as_batch(problem)
    config = _config(seen, knobs)
    if (reason := _config_refusal(config)) is not None:
        return Refusal("tile", NAME, reason)

    def build() -> DirectPlan:
        views = factor_views(seen)
        for name in views.keys() & config.flat:
            views[name] = views[name]._replace(shape=(math.prod(views[name].shape),), strides=(1,))
        function, results = (
            load(gpu, "batched:tiny", config),
            _as_row(seen) if "out" in config.flat else seen,
        )
        launch = finishing(function, results, views, count=seen.batch_count)
        return DirectPlan(NAME, problem, knobs, swap, launch)

    how = "through shared memory" if config.flat else "read where they lie"
    reason = f"{config.matrices} products a block, {how}; no copies"
    return Candidate("tile", NAME, dict(knobs), _microseconds(seen, config, gpu), reason, build)


def variants(problem: Problem, gpu: Gpu) -> list[Knobs]:
    if _problem_refusal(problem) is not None:
        return []
    seen = _as_batch(problem)[0]
    options = [_knobs(problem, size) for size in (_BLOCK_BYTES, _BLOCK_BYTES // 2, 2 * _BLOCK_BYTES)]
    run = math.gcd(seen.n, 4, MAX_ALIGNMENT // seen.out.dtype.itemsize)
    for rows, factors in itertools.product((1, 2, 4), (1, 0)):
        share = {"rows": _evenly(seen.m, rows), "columns": run}
        options.append(_knobs(problem, stage_factors=factors, stage_results=0, **share))
    for rows in (1, 4) if _has_flat_results(seen) else ():
        options.append(
            _knobs(problem, rows=_evenly(seen.m, rows), columns=_evenly(seen.n, 4), stage_results=1)
        )
    return streaming.usable(options, functools.partial(restore, problem, gpu))


def _problem_refusal(problem: Problem) -> str | None:
    # The longer of M and N may become a batch.
    if max(min(problem.m, problem.n), problem.k) > _LONGEST_SIDE:
        return f"it takes matrices of at most {_LONGEST_SIDE} a side"
    return streaming.common_refusal(problem)


def _as_batch(problem: Problem) -> tuple[Problem, bool]:
    """The problem as the kernel sees it, and whether that is transposed.

    A side that is long, or has no batch around it, becomes a batch of single rows.
    """
    if problem.batch and max(problem.m, problem.n) <= _LONGEST_SIDE:
        swap = problem.n == 1 or (problem.m > 1 and problem.out.is_by_columns)
        return problem.transposed() if swap else problem, swap
    swap = problem.n > problem.m
    whole = problem.transposed() if swap else problem

    def split(operand: Operand, step: int) -> Operand:
        return dataclasses.replace(operand, batch_strides=(*operand.batch_strides, step))

    rows = whole.with_results(lambda operand: split(operand, operand.row_stride))
    a, b = split(whole.a, whole.a.row_stride), split(whole.b, 0)
    return dataclasses.replace(rows, batch=(*whole.batch, whole.m), m=1, a=a, b=b), swap


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return all(size == 1 or step == dense for size, step, dense in axes)


def _flat_form(operand: Operand, shape: tuple[int, ...]) -> TensorSpec | None:
    """None unless the matrices follow one another with no gaps."""
    alignment = MAX_ALIGNMENT if operand.alignment == MAX_ALIGNMENT else operand.dtype.itemsize
    if _is_dense(shape, operand.strides):
        return TensorSpec(operand.dtype, -1, alignment)
    if _is_dense((*shape[:-2], shape[-1], shape[-2]), operand.transposed().strides):
        return TensorSpec(operand.dtype, -2, alignment)
    return None


def _has_flat_results(problem: Problem) -> bool:
    results = (pair for name, pair in problem.operands().items() if name not in ("a", "b"))
    return all(_is_dense(shape, operand.strides) for operand, shape in results)


def _as_row(problem: Problem) -> Problem:
    """What the epilogue sees if the results are flat: one long row."""

    def row(operand: Operand) -> Operand:
        return Operand(operand.dtype, (), MAX_ALIGNMENT, 1, operand.alignment)

    size = problem.batch_count * problem.m * problem.n
    return dataclasses.replace(problem.with_results(row), batch=(), m=1, n=size)


def _config(problem: Problem, knobs: Knobs) -> TinySpec:
    product, forms = streaming.product_of(problem), {}
    for name in "ab" if knobs["stage_factors"] else "":
        if (form := _flat_form(*problem.operands()[name])) is not None:
            forms[name] = form
    flat = list(forms)
    product = dataclasses.replace(product, a=forms.get("a", product.a), b=forms.get("b", product.b))
    if knobs["stage_results"] and _has_flat_results(problem):
        product = dataclasses.replace(product, epilogue=epilogue_config(_as_row(problem)))
        flat.append("out")
    shares = {name: knobs[name] for name in ("threads", "matrices", "rows", "columns")}
    return TinySpec(product, problem.m, problem.n, problem.k, flat=tuple(flat), **shares)


def _flat_sizes(config: TinySpec) -> tuple[int, int]:
    """A product's shared bytes, and the fewest products that make whole vectors of every flat operand."""
    product, (m, n, k) = config.product, (config.m, config.n, config.k)
    sizes = {"a": m * k * product.a.dtype.itemsize, "b": k * n * product.b.dtype.itemsize}
    shared = {**sizes, "out": m * n * product.accumulator.itemsize}
    far = {**sizes, "out": m * n * product.epilogue.out.dtype.itemsize}
    unit = MAX_ALIGNMENT // math.gcd(MAX_ALIGNMENT, *(far[name] for name in config.flat))
    return sum(shared[name] for name in config.flat), unit


def _config_refusal(config: TinySpec) -> str | None:
    shared, unit = _flat_sizes(config)
    if config.rows > config.m or config.columns > config.n:
        return "a thread's share is larger than the result"
    if config.rows * config.columns * config.product.accumulator.itemsize > _MOST_SUM_BYTES:
        return "a thread's sums do not fit its registers"
    if config.matrices % unit:
        return f"{config.matrices} matrices do not end on a multiple of {MAX_ALIGNMENT} bytes"
    if config.matrices * shared > streaming.SHARED_LIMIT:
        return f"{config.matrices} products do not fit in shared memory"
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
    if run * out.dtype.itemsize == MAX_ALIGNMENT:
        return {"rows": rows, "columns": run, "stage_results": 0}
    if _has_flat_results(problem):
        # More threads overlap their phases better, where each still has bytes enough to pay for its indices.
        rows = 1 if k <= 4 <= problem.a.dtype.itemsize else _evenly(m, 4)
        return {"rows": rows, "columns": _evenly(n, 4), "stage_results": 1}
    return {"rows": rows, "columns": run if k <= 8 else _evenly(n, 4), "stage_results": 0}


def _knobs(problem: Problem, block_bytes: int = _BLOCK_BYTES, **chosen: int) -> Knobs:
    """Fits a block around the knobs that are `chosen`."""
    seen = _as_batch(problem)[0]
    knobs = {"threads": 256, "matrices": 1, "stage_factors": 1, **_share(seen), **chosen}
    config = _config(seen, knobs)
    (shared, unit), each = _flat_sizes(config), math.prod(config.shares)
    if unit * shared > streaming.SHARED_LIMIT:
        return _knobs(problem, **{**chosen, "stage_factors": 0, "stage_results": 0})
    if not shared:
        return {**knobs, "matrices": max(256 // each, 1), "stage_factors": 0}
    # Whole turns of the block's threads, as near to the wanted bytes as they come.
    wanted = min(block_bytes / shared * each, _MOST_TURNS * 256)
    threads = 256 if wanted >= 192 else 128 if wanted >= 96 else 64
    turns = max(round(wanted / threads), min(ceildiv(_THREAD_BYTES * each, shared), _MOST_TURNS))
    matrices = min(turns * threads // each, streaming.SHARED_LIMIT // shared)
    return {**knobs, "threads": threads, "matrices": max(matrices // unit, 1) * unit}


def _microseconds(problem: Problem, config: TinySpec, gpu: Gpu) -> float:
    rows, columns, count = config.rows, config.columns, problem.batch_count
    weight = max(problem.accumulator.itemsize // 4, 1)
    # A load takes the slots of about four multiply-adds, and vectors save half of the loads.
    loads = (rows + columns) * (2 if problem.k % 2 == 0 == problem.n % 2 else 4)
    conversions = (rows + columns) * (problem.a.dtype is not problem.accumulator)
    each = 30 + 4 * rows * columns + problem.k * weight * max(rows * columns + conversions + loads / 4, loads)
    issue = streaming.issue_microseconds(count * math.prod(config.shares) * each, gpu)
    is_wide = config.flat and min(config.product.a.alignment, config.product.b.alignment) >= 4
    memory = roofline.memory_microseconds(problem.bytes_moved, gpu) * (1 if is_wide else 1.15)
    # However idle the card is, a block works through its matrices at the pace of one multiprocessor.
    turns = ceildiv(config.matrices * math.prod(config.shares), config.threads)
    lone_block = turns * (
        each * _INSTRUCTION_MICROSECONDS + (not config.flat) * problem.k * _STRIDED_TRIP_MICROSECONDS
    )
    return streaming.overlapped(gpu, ceildiv(count, config.matrices), memory, issue, lone_block)
