"""The algorithms that decode a quantised weight in generated code, with no expanded copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gemmsmith.backends.cpu import costs, fixed_order, generated, structured
from gemmsmith.backends.cpu.native import arithmetic as instructions
from gemmsmith.backends.cpu.native import blocked, narrow, product
from gemmsmith.backends.cpu.native.arithmetic import Arithmetic
from gemmsmith.backends.cpu.native.decode import Codes, Decode, DecodedDot
from gemmsmith.backends.cpu.native.pack import Pack
from gemmsmith.backends.cpu.native.product import Method
from gemmsmith.backends.quantized.expansion import general
from gemmsmith.backends.quantized.operands import in_stored_order, is_grouped_along_k, matrix_of
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import Problem
from gemmsmith.core.quantization import UNIT_COLUMNS, UNIT_ROWS
from gemmsmith.planner.algorithm import Algorithm, Knobs
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.compiler import Processor

_MOST_COLUMNS_IN_A_PASS = 4
# Sums that generated code cannot finish wait in scratch, if they are at most this many.
_MOST_WAITING_SUMS = 2**23
# Cycles for each weight: to decode it, and to scale and store it as well.
_DECODE, _EXPAND = 0.08, 0.25


class Decoding(Algorithm[Problem]):
    """`method` takes the problem with the weight as `a`."""

    family = "blas"

    def __init__(self, name: str, method: Callable[[Problem, Processor], Method]) -> None:
        self.name, self._method = name, method

    def reject(self, problem: Problem, gpu: Any) -> str | None:
        seen = _weight_first(in_stored_order(Builder(None), problem))
        weight, other = seen.a, seen.b
        if other.encoding or not is_grouped_along_k(weight) or matrix_of(weight).has_order:
            return "it takes one weight, with its groups in order along K, and plain activations"
        if problem.accumulator is not dtypes.float32 or problem.block_scales:
            return "it sums all of K in float32"
        if self._method is _streamed and problem.batch_invariant:
            return fixed_order.UNORDERED
        if self._method is _streamed and seen.n > generated.MOST_STREAMED_COLUMNS:
            return f"it takes at most {generated.MOST_STREAMED_COLUMNS} rows of activations"
        if not compiler.available():
            return generated.FASTER_WITH_EXTRA
        processor = compiler.processor()
        if not (
            Codes.of(matrix_of(weight)).can_decode(processor) and narrow.can_widen(other.dtype, processor)
        ):
            return "this processor lacks the instructions"
        is_large = problem.batch_invariant or problem.batch_count * problem.m * problem.n > _MOST_WAITING_SUMS
        if is_large and not product.can_finish(seen, processor):
            return "it cannot finish these sums itself"
        return None

    def avoid(self, problem: Problem, gpu: Any) -> str | None:
        return None if problem.batch_invariant else generated.too_small(problem)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        problem, processor = in_stored_order(plan, problem), compiler.processor()
        if product.can_finish(problem, processor):
            generated.emit_method(plan, self.name, self._method(_weight_first(problem), processor))
            return
        sums = plan.matrices(staged("sums", dtypes.float32, problem.result_shape))
        bare = replace(problem.summed_into(sums), scalar_type=dtypes.float32)
        generated.emit_method(plan, self.name, self._method(_weight_first(bare), processor))
        time = costs.GEMM.per_run + costs.passes(problem, ["out"])
        structured.finish(plan, problem, sums, time, copies=["finishes in a second pass"])


def _weight_first(problem: Problem) -> Problem:
    return problem if problem.a.quantization else problem.transposed()


def _arithmetic(problem: Problem, processor: Processor, may_be_bfloat16: bool) -> Arithmetic:
    weights = dtypes.bfloat16 if may_be_bfloat16 and not problem.batch_invariant else dtypes.float32
    return instructions.fastest(weights, problem.b.dtype, dtypes.float32, processor)


def _streamed(problem: Problem, processor: Processor) -> Method:
    codes, count = Codes.of(matrix_of(problem.a)), ceildiv(problem.n, _MOST_COLUMNS_IN_A_PASS)
    arithmetic = _arithmetic(problem, processor, codes.are_bfloat16)
    sweep = DecodedDot(codes, arithmetic, ceildiv(problem.n, count))
    each = _DECODE + 1.3 * sweep.columns * generated.multiply_add_cycles(arithmetic) / arithmetic.depth
    cycles = count * round_up(problem.m, UNIT_ROWS) * round_up(problem.k, UNIT_COLUMNS) * each
    method = generated.streaming(problem, arithmetic, sweep, (UNIT_ROWS, sweep.columns), cycles)
    return method._replace(
        pack_b=Pack(problem.b.dtype, arithmetic, "copy", order=sweep.order(processor)),
        description=f"{method.description}, and decodes it in registers",
    )


def _blocked(problem: Problem, processor: Processor) -> Method:
    arithmetic = _arithmetic(problem, processor, True)
    pack = Decode(
        Codes.of(matrix_of(problem.a)), dtypes.bfloat16 if arithmetic.flushes else dtypes.float32, True
    )
    decoding = pack, _EXPAND * arithmetic.depth
    methods = (
        generated.tiled(problem, arithmetic, vectors, decoding) for vectors in blocked.tiles(processor)
    )
    best = min(methods, key=lambda each: each.microseconds)
    return best._replace(description=f"{best.description}, which decodes {problem.a.name} as it packs")


STREAMED, BLOCKED = Decoding("decode_streamed", _streamed), Decoding("decode_blocked", _blocked)


def algorithms(
    problem: Problem, dense: Callable[[Problem], Sequence[Algorithm[Problem]]]
) -> Sequence[Algorithm[Problem]]:
    """These, and the dense ones on expanded weights."""
    if problem.ragged:
        return general(problem, dense)
    # With a choice, M could change the order of summation.
    if problem.batch_invariant and BLOCKED.reject(problem, None) is None:
        return [BLOCKED]
    return [STREAMED, BLOCKED, *general(problem, dense)]
