"""Range and divisibility analysis: what is known about an integer expression without running it."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple, TypeVar

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir.expr import Const, Expr, Op, Var

E = TypeVar("E", bound=Expr)

# Overflow of these is undefined, so they obey the algebra of the integers.
INDEX_TYPES = frozenset({dtypes.int32, dtypes.int64})


class Facts(NamedTuple):
    """`low <= value <= high`, and the value is a multiple of `multiple` (0 for the constant zero)."""

    low: int
    high: int
    multiple: int = 1


@cache
def limits(dtype: DType) -> Facts:
    if dtype.kind == "int":
        return Facts(-(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1)
    return Facts(0, 1 if dtype is dtypes.bool_ else (1 << dtype.bits) - 1)


def wrapped(value: int, dtype: DType) -> int:
    low = limits(dtype).low
    return (value - low) % (1 << dtype.bits) + low


def facts(expr: Expr) -> Facts:
    known: Facts | None = expr.memo.get("facts")
    if known is None:
        known, whole = span(expr), limits(expr.dtype)
        if not fits(known, expr.dtype):
            clipped = Facts(max(known.low, whole.low), min(known.high, whole.high), known.multiple)
            known = clipped if expr.dtype in INDEX_TYPES else whole
        expr.memo["facts"] = known
    return known


def span(expr: Expr) -> Facts:
    """The facts of the exact result, which may not fit its type. They hold for a part of a sum too."""
    known: Facts | None = expr.memo.get("span")
    if known is None:
        known = expr.memo["span"] = _derive(expr) or limits(expr.dtype)
    return known


def fits(known: Facts, dtype: DType) -> bool:
    whole = limits(dtype)
    return whole.low <= known.low and known.high <= whole.high


def is_sum(expr: Expr) -> bool:
    """Whether this is a node of a sum of multiples, which `linear` has arranged."""
    return "linear" in expr.memo or "is_sum" in expr.memo


def term_facts(expr: Expr) -> Facts:
    """What is known of a term or a part of a sum. Only the whole sum is sure to fit its type."""
    return span(expr) if isinstance(expr, Const) or is_sum(expr) else facts(expr)


def standing_for(original: Expr, new: E) -> E:
    """`new`, which has the value of `original`, with what is known of it if it is a sum."""
    if is_sum(original):
        new.memo.update(is_sum=True, span=span(original), facts=facts(original))
    return new


def is_multiple(expr: Expr, factor: int) -> bool:
    return facts(expr).multiple % factor == 0


def var_like(name: str, value: Expr) -> Var:
    """A variable to bind `value` to, which keeps what is known about it."""
    if not value.dtype.is_integer:
        return Var(name, dtype=value.dtype)
    low, high, multiple = facts(value)
    return Var(name, low, high, multiple or 1, dtype=value.dtype)


def loop_var(name: str, start: Expr, stop: Expr, step: Expr) -> Var:
    """The variable of a loop over `range(start, stop, step)`."""
    first, last = facts(start), facts(stop)
    multiple = math.gcd(first.multiple, facts(step).multiple)
    if isinstance(step, Const) and step.value < 0:
        return Var(name, min(last.low + 1, first.high), first.high, multiple, dtype=start.dtype)
    high = max(last.high - 1, first.low)
    return Var(name, first.low, high - high % multiple, multiple, dtype=start.dtype)


def _derive(expr: Expr) -> Facts | None:
    if not expr.dtype.is_integer:
        return None
    if isinstance(expr, Const):
        return Facts(int(expr.value), int(expr.value), abs(int(expr.value)))
    if isinstance(expr, Var):
        whole = limits(expr.dtype)
        low = whole.low if expr.low is None else expr.low
        high = whole.high if expr.high is None else expr.high
        return Facts(low, high, expr.multiple)
    if not isinstance(expr, Op):
        return None
    if expr.operator == "cast":
        source = expr.arguments[0]
        if source.dtype.is_float:
            return None
        return facts(source) if fits(facts(source), expr.dtype) else None
    if expr.operator == "select":
        a, b = map(facts, expr.arguments[1:])
        return Facts(min(a.low, b.low), max(a.high, b.high), math.gcd(a.multiple, b.multiple))
    if expr.operator == "abs":
        a = facts(expr.arguments[0])
        # The most negative number is its own absolute value.
        return Facts(0, max(-a.low, a.high), a.multiple) if -a.low <= limits(expr.dtype).high else None
    if len(expr.arguments) == 2 and expr.operator not in ("pack", "extract"):
        return _binary(expr.operator, *map(term_facts if is_sum(expr) else facts, expr.arguments))
    return None


def _binary(operator: str, a: Facts, b: Facts) -> Facts | None:
    common = math.gcd(a.multiple, b.multiple)
    match operator:
        case "add":
            return Facts(a.low + b.low, a.high + b.high, common)
        case "sub":
            return Facts(a.low - b.high, a.high - b.low, common)
        case "mul":
            corners = [x * y for x in a[:2] for y in b[:2]]
            return Facts(min(corners), max(corners), a.multiple * b.multiple)
        case "min":
            return Facts(min(a.low, b.low), min(a.high, b.high), common)
        case "max":
            return Facts(max(a.low, b.low), max(a.high, b.high), common)
        case "floordiv" | "ceildiv" if b.low >= 0 and b.high > 0:
            sign = 1 if operator == "floordiv" else -1
            corners = [sign * (sign * x // max(y, 1)) for x in a[:2] for y in b[:2]] + [0] * (b.low == 0)
            exact = b.low == b.high and a.multiple % b.low == 0
            return Facts(min(corners), max(corners), a.multiple // b.low if exact else 1)
        case "mod" if b.low >= 0 and b.high > 0:
            high = min(a.high, b.high - 1) if a.low >= 0 else b.high - 1
            return Facts(0, high - high % common, common)
        case "shr" if a.low >= 0:
            return Facts(0, a.high)
        case "and" if a.low >= 0 or b.low >= 0:
            high = min(side.high for side in (a, b) if side.low >= 0)
            return Facts(0, high, max(side.multiple & -side.multiple for side in (a, b)))
        case "or" | "xor" if a.low >= 0 and b.low >= 0:
            step = common & -common or 1
            return Facts(0, max((1 << max(a.high, b.high).bit_length()) - step, 0), step)
    return None
