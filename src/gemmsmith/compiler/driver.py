"""The compiler's entry points: the passes in order, and specialisation on what is known of arguments."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from gemmsmith.compiler.barriers import insert_barriers
from gemmsmith.compiler.blackwell import expand
from gemmsmith.compiler.checks import check_indices, check_operations
from gemmsmith.compiler.desugar import desugar
from gemmsmith.compiler.fragments import InFlightError, settle_fragments
from gemmsmith.compiler.limits import check_limits
from gemmsmith.compiler.lowering.kernel import lower_program
from gemmsmith.compiler.lowering.storage import SharedOverflowError
from gemmsmith.compiler.multicast import mark_multicasts
from gemmsmith.compiler.options import Options
from gemmsmith.compiler.overlay import overlay
from gemmsmith.compiler.pipelining.apply import pipeline
from gemmsmith.compiler.simplify import simplify
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine, tile
from gemmsmith.ir.expr import Var
from gemmsmith.ir.verify import verify_kernel, verify_program
from gemmsmith.ir.walk import restated

INTERNAL_ERROR = "the compiler failed on this kernel, which is a fault of gemmsmith"
_DEFAULTS = Options()


def lower(program: tile.Program, target: Target, options: Options = _DEFAULTS) -> machine.Kernel:
    with reporting_failures(program):
        return _lower(program, target, options)


@contextmanager
def reporting_failures(program: tile.Program) -> Iterator[None]:
    """Turns what Python raises in a pass over `program` into a `CompileError`."""
    try:
        yield
    except RecursionError:
        raise CompileError(
            "an expression or a nest of statements is too deep to compile",
            program.location,
            remedy="sum long chains in a `T.alloc_var`, or in a `T.serial` loop",
        ) from None
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CompileError(
            f"{INTERNAL_ERROR}: {error!r}", program.location, remedy="report it with this kernel's source"
        ) from error


def _lower(program: tile.Program, target: Target, options: Options) -> machine.Kernel:
    verify_program(program)
    check_limits(program)
    check_indices(program)
    program = simplify(program)
    check_operations(program, target)
    program = mark_multicasts(program)
    try:
        return _fit(pipeline(program, target, options, run_on=True), target, options)
    except InFlightError:
        return _fit(pipeline(program, target, options, run_on=False), target, options)


def _fit(program: tile.Program, target: Target, options: Options) -> machine.Kernel:
    try:
        return _finish(program, {}, target, options)
    except SharedOverflowError:
        # Buffers share bytes only when they must, since that costs barriers.
        return _finish(*overlay(simplify(program)), target, options)


def _finish(
    program: tile.Program, overlaid: dict[tile.Buffer, int], target: Target, options: Options
) -> machine.Kernel:
    program, fragments = settle_fragments(simplify(desugar(expand(program))), target, options)
    kernel = lower_program(insert_barriers(program, fragments, options), fragments, target, overlaid, options)
    verify_kernel(kernel)
    return kernel


def specialise(program: tile.Program, facts: Mapping[Var, int]) -> tile.Program:
    """The program for launches where each of these variables is a multiple of its number."""
    known = {
        var: dataclasses.replace(var, multiple=math.lcm(var.multiple, factor))
        for var, factor in facts.items()
        if var.multiple % factor
    }
    return restated(program, known) if known else program
