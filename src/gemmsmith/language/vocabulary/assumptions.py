"""What a launch must ensure of its arguments, and what the compiler may learn from that."""

from __future__ import annotations

import dataclasses
import linecache
import math
from typing import Any

from gemmsmith.ir import arith
from gemmsmith.ir.evaluate import can_evaluate
from gemmsmith.ir.expr import Const, Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES, facts
from gemmsmith.ir.linear import linear
from gemmsmith.ir.signature import Requirement
from gemmsmith.language.tracing.builder import Builder, current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import condition


def assume(test: object) -> None:
    """A promise. One about sizes and integer parameters is checked at each launch, and compiled in."""
    known = condition(test)
    if known == arith.FALSE:
        raise error("this assumption is false", "change the sizes, or remove it")
    if not isinstance(known, Const):
        require(current(), known)


def require(builder: Builder, test: Expr) -> bool:
    """Has each launch check `test`. Says whether it can."""
    test = builder.expand(test)
    parameters = {var for var in arith.variables(test) if var not in builder.homes}
    if any(frame.kind != "block" for frame in builder.top.outwards()) or not can_evaluate(test, parameters):
        return False
    location = here()
    line = linecache.getline(location.file, location.line).strip()
    builder.requirements.append(Requirement(test, f"`{line}` ({location})"))
    _learn(builder, test)
    return True


def _learn(builder: Builder, test: Expr) -> None:
    """Records `v % c == 0`, and comparisons of one variable with a constant, as facts of the variable."""
    if not isinstance(test, Op):
        return
    if test.operator == "and":
        for part in test.arguments:
            _learn(builder, part)
    if test.operator not in ("lt", "le", "eq") or test.arguments[0].dtype not in INDEX_TYPES:
        return
    terms, offset = linear(arith.sub(test.arguments[1], test.arguments[0]))
    atom, weight = next(iter(terms.items()), (None, 0))
    if len(terms) != 1 or abs(weight) != 1:
        return
    if isinstance(atom, Var) and test.operator != "eq":
        bound = -weight * (offset - (test.operator == "lt"))
        known = facts(builder.refined.get(atom, atom))
        _refine(
            builder,
            atom,
            **({"low": max(known.low, bound)} if weight > 0 else {"high": min(known.high, bound)}),
        )
    if isinstance(atom, Op) and atom.operator == "mod" and test.operator == "eq" and not offset:
        var, factor = atom.arguments[0], arith.constant(atom.arguments[1])
        if isinstance(var, Var) and factor:
            _refine(builder, var, multiple=math.lcm(builder.refined.get(var, var).multiple, factor))


def _refine(builder: Builder, var: Var, **known: Any) -> None:
    builder.refined[var] = dataclasses.replace(builder.refined.get(var, var), **known)
