"""The `blas` family: every way to compute a problem on the CPU, or why it cannot serve."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gemmsmith.backends.blas import costs, direct, engines, fixed_order, library, routines
from gemmsmith.backends.blas.engines import Engine
from gemmsmith.backends.blas.native import compiler, tiny
from gemmsmith.backends.blas.panels import PanelPlan, staged_types
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Refusal
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Problem

_UNORDERED = "its order of summation is not fixed, as batch_invariant=True asks"


def candidates(problem: Problem, gpu: None = None) -> list[Offer]:
    if problem.k == 0:
        engine = replace(engines.numpy(problem.scalar_type), description="no product: beta * c, elementwise")
        return [_in_panels("scale", problem, engine, costs.NUMPY)]
    return [offer(name, problem) for name, offer in _OFFERS.items()]


def restore(problem: Problem, gpu: None, name: str, knobs: Knobs) -> Offer:
    if knobs:
        return Refusal("blas", name, f"it has no knob {next(iter(knobs))!r}")
    unknown = Refusal("blas", name, "the CPU has no such implementation")
    return next((offer for offer in candidates(problem) if offer.name == name), unknown)


def _direct(name: str, problem: Problem) -> Offer:
    call = _UNORDERED if _needs_order(problem) else direct.match(problem)
    if isinstance(call, str):
        return Refusal("blas", name, call)
    copied = ["out"] if problem.c and not problem.out_is_c else []
    repeats = f" on each of {problem.batch_count} matrices" if problem.batch else ""
    copies = "copies c into out first" if copied else "no copies"
    reason = f"{call} of {library.load().name}{repeats}; {copies}"
    cost = costs.DIRECT_BATCH if problem.batch else costs.DIRECT
    time = costs.estimate(problem, cost, problem.scalar_type, copied)
    return Candidate("blas", name, {}, time, reason, lambda: direct.DirectPlan(problem, call))


def _gemm(name: str, problem: Problem) -> Offer:
    dtype = _working_type(problem)
    if _needs_order(problem):
        return Refusal("blas", name, _UNORDERED)
    if dtype.name not in routines.PREFIXES:
        return Refusal("blas", name, f"BLAS has no {dtype} product")
    return _in_panels(name, problem, engines.gemm(dtype), costs.GEMM)


def _numpy(name: str, problem: Problem) -> Offer:
    dtype = _working_type(problem)
    if _needs_order(problem):
        return Refusal("blas", name, _UNORDERED)
    cost = costs.NUMPY_INTEGERS if dtype.is_integer else costs.NUMPY
    scales = problem.alpha != "one" or problem.c is not None
    return _in_panels(name, problem, engines.numpy(dtype), cost, temporary=scales)


def _tiny(name: str, problem: Problem) -> Offer:
    dtype = _working_type(problem)
    if _needs_order(problem):
        return Refusal("blas", name, _UNORDERED)
    if dtype.is_integer:
        return Refusal("blas", name, f"it has no {dtype} product")
    if not tiny.fits(problem.m, problem.n, problem.k):
        return Refusal("blas", name, f"K, and one of M and N, must be at most {tiny.MOST_IN_REGISTERS}")
    if not compiler.available():
        return Refusal("blas", name, compiler.MISSING)
    return _in_panels(name, problem, engines.tiny(dtype), costs.TINY)


def _blocked(name: str, problem: Problem) -> Offer:
    if not _needs_order(problem):
        return Refusal("blas", name, "it is for floating products with batch_invariant=True")
    if not compiler.available():
        return Refusal("blas", name, compiler.MISSING)
    return _in_panels(name, problem, fixed_order.blocked(problem.accumulator), costs.BLOCKED)


def _pairwise(name: str, problem: Problem) -> Offer:
    # Offering both would let M, or a tuning record, choose between two orders.
    if not _needs_order(problem) or compiler.available():
        return Refusal("blas", name, "it stands in for `blocked` only where llvmlite is missing")
    return _in_panels(name, problem, fixed_order.pairwise(problem.accumulator), costs.PAIRWISE)


_OFFERS: dict[str, Callable[[str, Problem], Offer]] = {
    "direct": _direct,
    "gemm": _gemm,
    "numpy": _numpy,
    "tiny": _tiny,
    "blocked": _blocked,
    "pairwise": _pairwise,
}


def _in_panels(
    name: str, problem: Problem, engine: Engine, cost: costs.Cost, *, temporary: bool = False
) -> Offer:
    if problem.k and _multiplies_bytes(problem):
        engine = engines.exact(engine, problem)
    staged = {operand: dtype for operand, dtype in staged_types(problem, engine).items() if operand != "sum"}
    copies = [
        f"forms out in {dtype} panels" if operand == "out" else f"copies {operand} to {dtype} panels"
        for operand, dtype in staged.items()
    ]
    copies += ["scales the product in a temporary"] * temporary
    copies += ["copies c"] * (problem.c is not None and not problem.out_is_c)
    passes = [*staged, *["out"] * (temporary + (problem.c is not None and not problem.out_is_c))]
    time = costs.estimate(problem, cost, engine.dtype, passes)
    reason = f"{engine.description}; {', '.join(copies) or 'no copies'}"
    return Candidate("blas", name, {}, time, reason, lambda: PanelPlan(problem, engine))


def _needs_order(problem: Problem) -> bool:
    """An integer sum is the same in any order."""
    return problem.batch_invariant and not problem.accumulator.is_integer


def _multiplies_bytes(problem: Problem) -> bool:
    return all(x.dtype.is_integer and x.dtype.itemsize == 1 for x in (problem.a, problem.b))


def _working_type(problem: Problem) -> DType:
    return engines.exact_type(problem) if _multiplies_bytes(problem) else problem.accumulator
