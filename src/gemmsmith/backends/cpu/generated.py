"""The algorithms that run generated products, and how they choose a method for a problem.

Either factor may take the place of `a`, which passes through once for each block of the other's columns. So
with few rows of activations the weights become `a`, and only the activations are packed as `b`.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from gemmsmith.arrays.numpy import address_of
from gemmsmith.arrays.types import as_dtype
from gemmsmith.backends.cpu import costs, engines, fixed_order, panels
from gemmsmith.backends.cpu.engines import Engine
from gemmsmith.backends.cpu.memory import Array, Scalar
from gemmsmith.backends.cpu.native import arithmetic as instructions
from gemmsmith.backends.cpu.native import blocked, narrow, product, streamed
from gemmsmith.backends.cpu.native.arithmetic import Arithmetic
from gemmsmith.backends.cpu.native.pack import Pack
from gemmsmith.backends.cpu.native.product import Method, Product
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import CPU
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder, scalar_ref
from gemmsmith.planner.steps import Ref
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.compiler import Processor

FASTER_WITH_EXTRA = f"generated code would be faster, but {compiler.MISSING}"
# A smaller product would never repay compiling. Each element that is read counts as several multiply-adds.
_LEAST_WORK, _WORK_PER_ELEMENT = 2**17, 16
# In BLAS's own types, generated code wins only where BLAS spends its time on packing a large factor.
_MOST_LINES_BESIDE_BLAS, _LEAST_ELEMENTS_BESIDE_BLAS, _LEAST_DEPTH_BESIDE_BLAS = 96, 2**18, 64
MOST_STREAMED_COLUMNS = 32
_TASK_ROWS = 11 * blocked.STRIP_ROWS
# The sums of an `Axpy` stay in the first-level cache.
_AXPY_SUMS_BYTES = 2**14

# Cycles for each word or element, on a core that multiplies and adds 16 words of 4 bytes in one.
_CYCLES_PER_MICROSECOND, _PER_RUN_MICROSECONDS, _PER_MATRIX_MICROSECONDS = 3200, 8, 0.2
_MULTIPLY_ADD = 1 / 16
_PACK = {"copy": 0.2, "interleave": 0.3, "transpose": 0.4}
_FINISH, _TURN, _LANE_SUM, _STRIDED = 0.2, 0.5, 3, 1.5
# For each line that ends within a vector, and for each tile.
_EDGE, _TILE = 25, 30


class Generated(Algorithm[Problem]):
    """One step of generated code, or where that cannot finish the sums, an engine on panels."""

    family = "blas"

    @abstractmethod
    def methods(self, problem: Problem, processor: Processor) -> Iterator[tuple[Knobs, Method]]:
        """Those that keep `a` in its place."""

    def reject(self, problem: Problem, gpu: Any) -> str | None:
        if problem.accumulator.is_integer and not engines.multiplies_bytes(problem):
            return f"it has no {problem.accumulator} product"
        if problem.accumulator.is_complex and not problem.batch_invariant:
            return "it takes complex products only for batch_invariant=True"
        if compiler.available():
            return None
        return self.avoid(problem, gpu) or FASTER_WITH_EXTRA

    def avoid(self, problem: Problem, gpu: Any) -> str | None:
        if fixed_order.is_needed(problem):
            return None
        m, n, k = problem.m, problem.n, problem.k
        if reason := too_small(problem):
            return reason
        is_thin = 1 < min(m, n) <= _MOST_LINES_BESIDE_BLAS and max(m, n) * k >= _LEAST_ELEMENTS_BESIDE_BLAS
        if problem.a.dtype is problem.b.dtype is problem.accumulator and not (
            is_thin and k >= _LEAST_DEPTH_BESIDE_BLAS
        ):
            return "BLAS is as fast in this type and shape"
        return None

    def configs(self, problem: Problem, gpu: Any, exhaustive: bool) -> Iterable[Knobs]:
        return [knobs for knobs, _ in self.ranked(_summed(problem), {})]

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        summed = _summed(problem)
        if not (ranked := self.ranked(summed, knobs)):
            raise Rejected("those knobs do not fit this processor or these strides")
        plan.knobs, method = dict(ranked[0][0]), ranked[0][1]
        if summed is problem:
            emit_method(plan, self.name, method)
            return
        multiply = functools.partial(_multiply, self, problem.batch_invariant, tuple(plan.knobs.items()))
        engine = Engine(
            method.description,
            fixed_order.for_type(multiply, problem.accumulator),
            problem.accumulator,
            ("rows", "any", "rows") if problem.accumulator.is_complex else ("any",) * 3,
            fixed_order.DEPTH if fixed_order.is_needed(problem) else None,
            None if problem.accumulator.is_complex else (summed.a.dtype, summed.b.dtype),
            lambda: Product(method),
        )
        copied, copies = panels.copies(problem, engine)
        time = method.microseconds + costs.GEMM.per_run + costs.passes(problem, copied)
        panels.emit(plan, self.name, problem, engine, time, engine.description, copies)

    def ranked(self, problem: Problem, knobs: Knobs) -> list[tuple[Knobs, Method]]:
        """The methods that agree with those knobs, best first."""
        found = [
            ({"transposed": seen is not problem, **own}, method)
            for seen in (problem, problem.transposed())
            for own, method in self.methods(seen, compiler.processor())
        ]
        fitting = (each for each in found if knobs.items() <= each[0].items())
        return sorted(fitting, key=lambda each: each[1].microseconds)


class Blocked(Generated):
    """Packs both factors, and multiplies them in tiles of registers."""

    name = "blocked"
    knobs = {"transposed": Knob(bool, (False, True), None), "vectors": Knob(int, range(1, 5), None)}  # noqa: RUF012

    def methods(self, problem: Problem, processor: Processor) -> Iterator[tuple[Knobs, Method]]:
        for vectors in blocked.tiles(processor):
            yield {"vectors": vectors}, tiled(problem, _arithmetic(problem, processor), vectors)


class Streamed(Generated):
    """Reads the larger factor once, where it lies."""

    name = "streamed"
    knobs = {"transposed": Knob(bool, (False, True), None)}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Any) -> str | None:
        if fixed_order.is_needed(problem):
            return fixed_order.UNORDERED
        if min(problem.m, problem.n) > MOST_STREAMED_COLUMNS:
            return f"M or N must be at most {MOST_STREAMED_COLUMNS}"
        return super().reject(problem, gpu)

    def methods(self, problem: Problem, processor: Processor) -> Iterator[tuple[Knobs, Method]]:
        if problem.n <= MOST_STREAMED_COLUMNS:
            is_dot = problem.a.column_stride == 1 and not (problem.k == 1 and problem.m > 1)
            yield {}, (_dot if is_dot else _axpy)(problem, processor)


class Gram(Blocked):
    """Sums the lower triangle, and finishes both halves of the result from it."""

    name = "gram"

    def reject(self, problem: Problem, gpu: Any) -> str | None:
        if problem.batch_invariant:
            return fixed_order.UNORDERED
        if reason := super().reject(problem, gpu):
            return reason
        return None if _summed(problem) is problem else "it cannot finish these sums itself"

    def avoid(self, problem: Problem, gpu: Any) -> str | None:
        return too_small(problem, 32 * _LEAST_WORK)

    def methods(self, problem: Problem, processor: Processor) -> Iterator[tuple[Knobs, Method]]:
        for vectors in blocked.tiles(processor):
            yield {"vectors": vectors}, tiled(problem, _arithmetic(problem, processor), vectors, mirrors=True)


def too_small(problem: Problem, least: int = _LEAST_WORK) -> str | None:
    m, n = problem.m, problem.n
    work = problem.batch_count * problem.k * (m * n + _WORK_PER_ELEMENT * (m + n))
    return "so small a product would not repay compiling" if work < least else None


def emit_method(plan: Builder, name: str, method: Method) -> None:
    problem = method.problem
    refs = [Ref(each.name, offset) for each, offset in product.arrays(problem)]
    scalars = scalar_ref(problem, "alpha"), scalar_ref(problem, "beta")
    plan.call(name, lambda: Product(method).run, [*refs, *scalars], method.microseconds, method.description)


def _summed(problem: Problem) -> Problem:
    """The problem itself if generated code can do all of it, or else one like the product of its panels."""
    processor, real = compiler.processor(), real_part(problem.accumulator)
    a, b = (x if narrow.can_widen(x.dtype, processor) else replace(x, dtype=real) for x in problem.inputs[:2])
    if (a, b) == problem.inputs[:2] and product.can_finish(problem, processor):
        return problem
    parts = 1 + problem.accumulator.is_complex
    bare = problem.summed_into(replace(problem.out, dtype=real))
    return bare.replacing(
        a=a, b=b, n=parts * problem.n, k=parts * problem.k, accumulator=real, scalar_type=real
    )


def _multiply(
    algorithm: Generated,
    is_invariant: bool,
    knobs: Any,
    a: Array,
    b: Array,
    out: Array,
    alpha: Scalar,
    beta: Scalar,
) -> None:
    layouts = ((x.dtype, x.shape, x.strides) for x in (a, b, out))
    made, names = _panel_product(algorithm, is_invariant, knobs, beta != 0, compiler.processor(), *layouts)
    addresses = {"a": address_of(a), "b": address_of(b), "out": address_of(out)}
    made.run(0, *map(addresses.get, names), alpha, beta)


@functools.lru_cache(maxsize=256)
def _panel_product(
    algorithm: Generated, is_invariant: bool, knobs: Any, adds: bool, processor: Processor, *layouts: Any
) -> tuple[Product, list[str]]:
    """With the names of its operands."""
    operands = []
    for name, (dtype, shape, strides) in zip(("a", "b", "out"), layouts, strict=True):
        steps = [step // dtype.itemsize for step in strides]
        batch = tuple(step * (size > 1) for size, step in zip(shape[:-2], steps, strict=False))
        rows, columns = (step if size > 1 else 1 for size, step in zip(shape[-2:], steps[-2:], strict=True))
        operands.append(Operand(as_dtype(dtype), batch, rows, columns, name=name))
    (a, b, out), sizes = operands, (*layouts[2][1], layouts[0][1][-1])
    problem = replace(Problem.bare(CPU, sizes, a, b, out, *[out.dtype] * 3), batch_invariant=is_invariant)
    if adds:
        problem = replace(problem, inputs=(*problem.inputs, replace(out, role="c")), beta="host")
    method = algorithm.ranked(problem, dict(knobs))[0][1]
    return Product(method), [each.name for each, _ in product.arrays(method.problem)]


def _arithmetic(problem: Problem, processor: Processor) -> Arithmetic:
    if fixed_order.is_needed(problem):
        return instructions.plainest(problem.accumulator, processor)
    return instructions.fastest(problem.a.dtype, problem.b.dtype, problem.accumulator, processor)


def _is_along_k(lines: Operand) -> bool:
    """Whether a matrix of lines by K is best read along K."""
    return lines.column_stride == 1 or not 0 < abs(lines.row_stride) < abs(lines.column_stride)


def _pack_cycles(pack: Pack, lines: Operand) -> float:
    """For each word."""
    stride = lines.row_stride if pack.method == "interleave" else lines.column_stride
    return (
        _PACK[pack.method] * pack.arithmetic.word.size / 4 + (stride != 1) * _STRIDED * pack.arithmetic.depth
    )


def tiled(
    problem: Problem,
    arithmetic: Arithmetic,
    vectors: int,
    decoding: tuple[compiler.Function, float] | None = None,
    mirrors: bool = False,
) -> Method:
    """The register-blocked method. `decoding` is a quantised `a`'s pack, with its cycles for each word."""
    processor, (m, n), a, b = compiler.processor(), (problem.m, problem.n), problem.a, problem.b.transposed()
    rows, in_strips = blocked.tiles(processor)[vectors], not (decoding or _is_along_k(a))
    width, words = vectors * arithmetic.lanes(processor), ceildiv(problem.k, arithmetic.depth)
    plain = Pack(a.dtype, arithmetic, "interleave" if in_strips else "copy", is_a=True)
    pack_a, a_cycles = decoding or (plain, _pack_cycles(plain, a) * (1 + in_strips))
    pack_b = Pack(b.dtype, arithmetic, "transpose" if _is_along_k(b) else "interleave")
    most_columns = product.block_bytes(processor) // (blocked.CHUNK * arithmetic.word.size) // width * width
    # A narrow tile loads more for each multiply-add.
    tile = multiply_add_cycles(arithmetic) * max(1, 0.5 + 0.75 * (rows + vectors) / (rows * vectors))
    # The sums, a row of `b`, a broadcast of `a` and any product of pairs must fit, or some of them spill.
    registers = (rows + 1) * vectors + 1 + (arithmetic.instruction == "pairs")
    tile *= 1.5 if registers > processor.vector_registers else 1
    packed_rows = round_up(m, blocked.STRIP_ROWS if in_strips else rows)
    cycles = words * (
        round_up(m, rows) * round_up(n, width) * tile
        + packed_rows * ceildiv(n, most_columns) * a_cycles
        + round_up(n, width) * ceildiv(m, _TASK_ROWS) * _pack_cycles(pack_b, b)
    )
    cycles += _EDGE * (m + n) * bool(words % arithmetic.lanes(processor))
    cycles += _TILE * ceildiv(m, rows) * ceildiv(n, width)
    cycles *= 0.5 + blocked.STRIP_ROWS / max(m, 2 * blocked.STRIP_ROWS) if mirrors else 1
    turned = 0.5 if mirrors else product.finishes_by_columns(problem)
    return Method(
        problem,
        arithmetic,
        blocked.Blocked(arithmetic, rows, vectors, in_strips),
        pack_a,
        pack_b,
        True,
        (blocked.STRIP_ROWS if in_strips else rows, width),
        (_TASK_ROWS, most_columns),
        # Only an `a` in lines is fetched while the tiles multiply.
        _microseconds(problem, cycles + m * n * (_FINISH + _TURN * turned), m >= n and not in_strips),
        f"generated code with {arithmetic}, on packed blocks in tiles of {rows}x{width}"
        + ", below the diagonal" * mirrors,
        mirrors,
    )


def _dot(problem: Problem, processor: Processor) -> Method:
    arithmetic, m, n = _arithmetic(problem, processor), problem.m, problem.n
    passes = ceildiv(n, streamed.most_columns(processor))
    sweep = streamed.Dot(problem.a.dtype, arithmetic, ceildiv(n, passes))
    columns, rows = passes * sweep.columns, sweep.rows(processor)
    words = round_up(ceildiv(problem.k, arithmetic.depth), 2 * arithmetic.lanes(processor))
    cycles = round_up(m, rows) * (
        words * (1.2 * columns + passes) * multiply_add_cycles(arithmetic)
        + columns * _LANE_SUM
        + _EDGE * (words * arithmetic.depth > problem.k)
    )
    return streaming(problem, arithmetic, sweep, (rows, sweep.columns), cycles)


def _axpy(problem: Problem, processor: Processor) -> Method:
    arithmetic, n = instructions.plainest(problem.accumulator, processor), problem.n
    rows, words = streamed.AXPY_VECTORS * arithmetic.lanes(processor), ceildiv(problem.k, arithmetic.depth)
    each = (1.5 * n + 1) * multiply_add_cycles(arithmetic) + _STRIDED * (problem.a.row_stride != 1)
    most = max(_AXPY_SUMS_BYTES // (n * arithmetic.word.size), 256)
    sweep = streamed.Axpy(problem.a.dtype, arithmetic)
    return streaming(problem, arithmetic, sweep, (rows, 1), round_up(problem.m, rows) * words * each, most)


def streaming(
    problem: Problem,
    arithmetic: Arithmetic,
    sweep: compiler.Function,
    grain: tuple[int, int],
    cycles: float,
    most_rows: int = _TASK_ROWS,
) -> Method:
    """The method of a sweep that reads `a` where it lies, and takes those cycles for each matrix."""
    b = problem.b.transposed()
    pack = Pack(b.dtype, arithmetic, "copy")
    cycles += problem.n * ceildiv(problem.k, arithmetic.depth) * _pack_cycles(pack, b)
    cycles += problem.m * problem.n * (_FINISH + _TURN * (not product.finishes_by_columns(problem)))
    description = f"generated code with {arithmetic}, which streams {problem.a.name} once"
    most, time = (most_rows, MOST_STREAMED_COLUMNS), _microseconds(problem, cycles, True)
    return Method(problem, arithmetic, sweep, None, pack, False, grain, most, time, description)


def multiply_add_cycles(arithmetic: Arithmetic) -> float:
    return _MULTIPLY_ADD * arithmetic.word.size / 4


def _microseconds(problem: Problem, cycles: float, overlaps_memory: bool) -> float:
    working = problem.batch_count * (cycles / _CYCLES_PER_MICROSECOND + _PER_MATRIX_MICROSECONDS)
    shorter, longer = sorted((working, costs.memory(problem)))
    return _PER_RUN_MICROSECONDS + longer + shorter * (0.2 if overlaps_memory else 1)
