"""Index arithmetic as sums of multiples, so that terms cancel and divisions split.

With `0 <= lane < 32`, `(32 * warp + lane + 64) // 32` becomes `warp + 2`. That is what turns a layout's
digits into constant offsets, and what proves that a vector is contiguous or that an index is in range.

A form is exact over the integers. Its terms are multiplied out and reordered, so a part of the sum may leave
the type although the program's own steps do not: `(x - 100000) * 30000` is `x * 30000 - 3000000000`. Sums
therefore wrap, which gives the right total. A part is divided or compared only if it surely fits.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.core.dtypes import DType
from gemmsmith.ir.expr import Const, Expr, Op
from gemmsmith.ir.facts import Facts, facts, fits, is_multiple, limits, term_facts


class Linear(NamedTuple):
    terms: dict[Expr, int]
    constant: int


def linear(expr: Expr) -> Linear:
    if isinstance(expr, Const):
        return Linear({}, int(expr.value))
    form: Linear | None = expr.memo.get("linear")
    return form or Linear({expr: 1}, 0)


def build(form: Linear, dtype: DType) -> Expr:
    terms = tuple(term for term in form.terms.items() if term[1])
    if not terms:
        return Const(form.constant, dtype=dtype)
    result = _sum(terms, dtype)
    if form.constant:
        offset = Const(abs(form.constant), dtype=dtype)
        result = Op("add" if form.constant > 0 else "sub", (result, offset), dtype=dtype)
        result.memo["linear"] = Linear(dict(terms), form.constant)
    return result


@lru_cache(maxsize=4096)
def _sum(terms: tuple[tuple[Expr, int], ...], dtype: DType) -> Expr:
    """Sums that start alike share their nodes, and what is known about them."""
    atom, factor = terms[-1]
    if len(terms) > 1:
        parts = _sum(terms[:-1], dtype), _sum(((atom, abs(factor)),), dtype)
        result = Op("add" if factor > 0 else "sub", parts, dtype=dtype)
    elif factor == 1:
        return atom
    else:
        result = Op("mul", (atom, Const(factor, dtype=dtype)), dtype=dtype)
    result.memo["linear"] = Linear(dict(terms), 0)
    return result


def combine(a: Expr, b: Expr, factor: int) -> Expr:
    """`a + factor * b`."""
    left, right = linear(a), linear(b)
    terms = dict(left.terms)
    for atom, weight in right.terms.items():
        terms[atom] = terms.get(atom, 0) + factor * weight
    return build(Linear(terms, left.constant + factor * right.constant), a.dtype)


def scale(a: Expr, factor: int) -> Expr:
    return combine(Const(0, dtype=a.dtype), a, factor)


def divide(a: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Floor quotient and remainder by a positive constant."""
    dtype = a.dtype
    whole, rest = _split(a, divisor)
    low, high, _ = _bounds(rest, a, whole, divisor)
    if low // divisor == high // divisor:
        carry = Const(low // divisor, dtype=dtype)
        return combine(whole, carry, 1), combine(rest, carry, -divisor)
    if not fits(Facts(low, high), dtype):
        whole, rest = Const(0, dtype=dtype), a
    # A part below some common factor of the rest cannot carry: (8x + y) // 32 is x // 4 if 0 <= y < 8.
    factors = {
        math.gcd(weight * facts(atom).multiple, divisor) for atom, weight in linear(rest).terms.items()
    }
    for factor in sorted(factors - {1, divisor}, reverse=True):
        coarse, fine = _split(rest, factor)
        if term_facts(fine).low >= 0 and term_facts(fine).high < factor and not is_opaque(rest):
            quotient, remainder = divide(coarse, divisor // factor)
            return combine(whole, quotient, 1), combine(fine, remainder, factor)
    remainder = Op("mod", (rest, Const(divisor, dtype=dtype)), dtype=dtype)
    return combine(whole, _quotient(rest, divisor), 1), remainder


def separate(expr: Expr) -> tuple[Expr, int]:
    """The part that varies, which need not fit the type, and the constant that is added to it."""
    terms, constant = linear(expr)
    return build(Linear(terms, 0), expr.dtype) if constant else expr, constant


def is_opaque(expr: Expr) -> bool:
    """Whether the expression is a single term that cannot be taken apart."""
    form = linear(expr)
    return not form.constant and list(form.terms.values()) == [1]


def _bounds(rest: Expr, total: Expr, whole: Expr, divisor: int) -> Facts:
    """Those of `rest`, by its own terms and because `total`, which is `divisor * whole + rest`, fits."""
    own, others, room = term_facts(rest), term_facts(whole), limits(total.dtype)
    if fits(own, total.dtype):
        return own
    return Facts(
        max(own.low, room.low - divisor * others.high), min(own.high, room.high - divisor * others.low)
    )


def _split(a: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` with `a == divisor * whole + rest`, where `whole` takes every term that divides."""
    form = linear(a)
    whole: dict[Expr, int] = {}
    rest: dict[Expr, int] = {}
    for atom, weight in form.terms.items():
        shared = math.gcd(weight, divisor)
        if is_multiple(atom, divisor // shared):
            part = _quotient(atom, divisor // shared)
            whole[part] = whole.get(part, 0) + weight // shared
        else:
            rest[atom] = weight
    quotient, remainder = divmod(form.constant, divisor)
    return build(Linear(whole, quotient), a.dtype), build(Linear(rest, remainder), a.dtype)


def _quotient(a: Expr, divisor: int) -> Expr:
    if divisor == 1:
        return a
    if isinstance(a, Op) and a.operator == "floordiv":
        inner, first = a.arguments
        if isinstance(first, Const) and first.value > 0 and first.value * divisor < 1 << 31:
            a, divisor = inner, int(first.value) * divisor
    return Op("floordiv", (a, Const(divisor, dtype=a.dtype)), dtype=a.dtype)
