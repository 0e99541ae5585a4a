"""Expression builders, which fold constants and simplify index arithmetic on the way.

Operands must have one type already, except that a Python number takes the type of the other operand and int32
widens to int64. Floating-point arithmetic is never rearranged.
"""

from __future__ import annotations

import dataclasses
import math
import operator as python
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from typing import Any

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir import linear
from gemmsmith.ir.expr import COMPARISONS, DIVISIONS, STORAGE_TYPES, Const, Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES, facts, is_sum, limits, term_facts, wrapped

Operand = Expr | int | float

TRUE = Const(True, dtype=dtypes.bool_)
FALSE = Const(False, dtype=dtypes.bool_)

_UNSIGNED = {dtypes.int32: dtypes.uint32, dtypes.int64: dtypes.uint64}
# The least number that rounds to float16's infinity.
_FLOAT16_OVERFLOW = 65520


def _distance(number: int) -> int:
    """A shift by this many places empties every type, and a negative distance counts as a huge one."""
    return number if 0 <= number < 64 else 64


# What each operator does to Python's integers, before the result wraps.
INTEGER_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": python.add,
    "sub": python.sub,
    "mul": python.mul,
    "floordiv": lambda a, b: a // (b + (b == 0)) * (b != 0),
    "ceildiv": lambda a, b: -(-a // (b + (b == 0))) * (b != 0),
    "mod": lambda a, b: a % (b + (b == 0)),
    "neg": python.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "and": python.and_,
    "or": python.or_,
    "xor": python.xor,
    "shl": lambda a, b: a << _distance(b),
    "shr": lambda a, b: a >> _distance(b),
    "lt": python.lt,
    "le": python.le,
    "eq": python.eq,
    "ne": python.ne,
}


def const(value: int | float, dtype: DType = dtypes.int32) -> Expr:
    """`value` as `dtype`, rounded once as by a cast, except that float8_e5m2 keeps an infinity."""
    if dtype is dtypes.bool_:
        return TRUE if value else FALSE
    if dtype.is_integer:
        if isinstance(value, float):
            value = 0 if math.isnan(value) else min(max(value, limits(dtype).low), limits(dtype).high)
        return _integer(int(value), dtype)
    if dtype.is_pair:
        return bitcast(const(_half_bits(value, dtypes.HALVES[dtype]) * 0x10001, dtypes.uint32), dtype)
    if dtype is dtypes.float8_e5m2 and abs(value) == math.inf:
        return bitcast(const(0x7C if value > 0 else 0xFC, dtypes.uint8), dtype)
    if dtype in STORAGE_TYPES:
        return Op("cast", (const(before_narrowing(value), dtypes.float32),), dtype=dtype)
    number = to_float32(value) if dtype is dtypes.float32 else _to_float64(value)
    if number == 0 and math.copysign(1, number) < 0:
        # -0.0 == 0.0 in Python, and equal nodes may stand in for one another.
        return Op("neg", (Const(0.0, dtype=dtype),), dtype=dtype)
    return Const(number, dtype=dtype)


def _half_bits(value: int | float, dtype: DType) -> int:
    number = before_narrowing(value)
    if math.isnan(number):
        return 0x7FFF
    if dtype is dtypes.float16:
        rounded = math.copysign(math.inf, number) if abs(number) >= _FLOAT16_OVERFLOW else number
        return int.from_bytes(struct.pack("<e", rounded), "little")
    bits = int.from_bytes(struct.pack("<f", number), "little")
    return bits + 0x7FFF + (bits >> 16 & 1) >> 16


@lru_cache(maxsize=4096)
def _integer(value: int, dtype: DType) -> Const:
    return Const(wrapped(value, dtype), dtype=dtype)


def as_expr(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool):
        return const(value, dtypes.bool_)
    if isinstance(value, float):
        return const(value, dtypes.float32)
    return const(value, dtypes.int32 if -(1 << 31) <= value < 1 << 31 else dtypes.int64)


def constant(expr: Expr) -> int | None:
    """The value of an integer or bool constant, and otherwise None."""
    return int(expr.value) if isinstance(expr, Const) and not expr.dtype.is_float else None


def apply(operator: str, *operands: Operand) -> Expr:
    """Any operator whose operands share a type: all but `select`, the casts, and those of words."""
    arguments = _unify(operands)
    dtype = arguments[0].dtype
    if dtype in STORAGE_TYPES:
        result = apply(operator, *(cast(argument, dtypes.float32) for argument in arguments))
        return result if operator in COMPARISONS else cast(result, dtype)
    if dtype.is_float or dtype.is_pair:
        return Op(operator, arguments, dtype=dtypes.bool_ if operator in COMPARISONS else dtype)
    return _apply_to_integers(operator, arguments)


# Unrolled code repeats most of its index arithmetic.
@lru_cache(maxsize=8192)
def _apply_to_integers(operator: str, arguments: tuple[Expr, ...]) -> Expr:
    if (simpler := _simplify(operator, arguments)) is not None:
        return simpler
    result = Op(operator, arguments, dtype=dtypes.bool_ if operator in COMPARISONS else arguments[0].dtype)
    if result.dtype.is_integer and facts(result).low == facts(result).high:
        return const(facts(result).low, result.dtype)
    return result


def _operator(name: str) -> Callable[[Operand, Operand], Expr]:
    return lambda a, b: apply(name, a, b)


sub, mul, floordiv, ceildiv, mod = map(_operator, ("sub", "mul", "floordiv", "ceildiv", "mod"))
minimum, maximum, xor = map(_operator, ("min", "max", "xor"))
lt, le, eq, ne = map(_operator, ("lt", "le", "eq", "ne"))


def add(*terms: Operand) -> Expr:
    return as_expr(reduce(lambda a, b: apply("add", a, b), terms)) if terms else const(0)


def unsigned(index: Expr) -> Expr:
    """An int32 or int64 in the type of its size whose arithmetic wraps."""
    return cast(index, _UNSIGNED[index.dtype])


def not_(a: Expr) -> Expr:
    return apply("not", a)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def select(condition: Expr, a: Operand, b: Operand) -> Expr:
    then, otherwise = _unify((a, b))
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return then if then == otherwise else Op("select", (condition, then, otherwise), dtype=then.dtype)


def cast(value: Operand, dtype: DType) -> Expr:
    if not isinstance(value, Expr):
        return const(value, dtype)
    if value.dtype is dtype:
        return value
    if dtype.is_pair or value.dtype.is_pair:
        return _to_pair(value, dtype)
    if isinstance(value, Const) and not value.dtype.is_float and dtype not in STORAGE_TYPES:
        return const(value.value, dtype)
    if value.dtype is dtypes.int32 and dtype is dtypes.int64 and not linear.is_opaque(value):
        terms, offset = linear.linear(value)
        return linear.build(linear.Linear({cast(atom, dtype): n for atom, n in terms.items()}, offset), dtype)
    return Op("cast", (value,), dtype=dtype)


def _to_pair(value: Expr, dtype: DType) -> Expr:
    """A pair converts each half, and any other value fills both."""
    if not dtype.is_pair:
        raise TypeError(f"a {value.dtype} is two numbers, and cannot become one {dtype}")
    if value.dtype.is_pair:
        halves = unpack(bitcast(value, dtypes.uint32), dtypes.HALVES[value.dtype])
        return bitcast(pack(cast(half, dtypes.HALVES[dtype]) for half in halves), dtype)
    return bitcast(pack([cast(value, dtypes.HALVES[dtype])] * 2), dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    if isinstance(value, Op) and value.operator == "bitcast":
        value = value.arguments[0]
    return value if value.dtype is dtype else Op("bitcast", (value,), dtype=dtype)


def pack(values: Iterable[Expr]) -> Expr:
    """One uint32 from values that fill 32 bits."""
    parts = tuple(values)
    if len(parts) == 1:
        return bitcast(parts[0], dtypes.uint32)
    first = parts[0]
    if (
        isinstance(first, Op)
        and first.operator == "extract"
        and parts == unpack(first.arguments[0], first.dtype)
    ):
        return first.arguments[0]
    return Op("pack", parts, dtype=dtypes.uint32)


def unpack(word: Expr, dtype: DType) -> tuple[Expr, ...]:
    """The values of `dtype` that a uint32 holds."""
    if dtype.itemsize == 4:
        return (bitcast(word, dtype),)
    return tuple(Op("extract", (word, const(place)), dtype=dtype) for place in range(4 // dtype.itemsize))


def extract(word: Expr, place: Expr, dtype: DType) -> Expr:
    """One of the values that `unpack` gives."""
    parts = word.arguments if isinstance(word, Op) and word.operator == "pack" else ()
    if parts and parts[0].dtype is dtype and (number := constant(place)) is not None:
        return parts[number]
    return Op("extract", (word, place), dtype=dtype)


def on_words(operator: str, *words: Expr) -> Expr:
    """`lop3`, `prmt` or `dp4a`."""
    return Op(operator, words, dtype=dtypes.uint32)


def rebuild(node: Expr, operands: tuple[Expr, ...]) -> Expr:
    """`node` with other operands, simplified again."""
    if all(new is old for new, old in zip(operands, node.operands, strict=True)):
        return node
    if not isinstance(node, Op):
        # An element of a buffer or of a register file.
        changes: dict[str, Any] = (
            {"indices": operands} if hasattr(node, "indices") else {"index": operands[0]}
        )
        return dataclasses.replace(node, **changes)
    if is_sum(node) and all(isinstance(operand, Const) for operand in operands):
        # It may be a part of a longer sum, which must stay exact.
        return Const(INTEGER_OPERATORS[node.operator](*map(constant, operands)), dtype=node.dtype)
    match node.operator:
        case "select":
            return select(*operands)
        case "cast":
            return cast(operands[0], node.dtype)
        case "bitcast":
            return bitcast(operands[0], node.dtype)
        case "pack":
            return pack(operands)
        case "extract":
            return extract(operands[0], operands[1], node.dtype)
        case "lop3" | "prmt" | "dp4a":
            return on_words(node.operator, *operands)
    return apply(node.operator, *operands)


def transform(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Rebuilds an expression from the leaves up, passing each node through `rule`."""
    done: dict[int, Expr] = {}

    def visit(node: Expr) -> Expr:
        result = done.get(id(node))
        if result is None:
            result = done[id(node)] = rule(rebuild(node, tuple(map(visit, node.operands))))
        return result

    return visit(expr)


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return transform(expr, lambda node: values.get(node, node) if isinstance(node, Var) else node)


def variables(expr: Expr) -> list[Var]:
    return [node for node in expr.walk() if isinstance(node, Var)]


def _to_float64(value: int | float) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def to_float32(value: int | float) -> float:
    if isinstance(value, int) and (excess := value.bit_length() - 53) > 0:
        # The last bit that float64 keeps records the rest, so that the number is rounded only once.
        value = (value >> excess | (value % (1 << excess) != 0)) << excess
    number = _to_float64(value)
    try:
        return float(struct.unpack("=f", struct.pack("=f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def before_narrowing(value: int | float) -> float:
    """A float32 that rounds to each of `STORAGE_TYPES` as `value` itself would."""
    nearest = to_float32(value)
    (bits,) = struct.unpack("=I", struct.pack("=f", nearest))
    # Their ties have at least 12 zeros at the end. Rounding must not make one.
    if bits & 0xFFF or nearest == value or not math.isfinite(nearest):
        return nearest
    return float(struct.unpack("=f", struct.pack("=I", bits + (1 if abs(value) > abs(nearest) else -1)))[0])


def _unify(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    types = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if types <= INDEX_TYPES:
        exprs = tuple(map(as_expr, operands))
        if len(types := {expr.dtype for expr in exprs}) == 1:
            return exprs
    if types == INDEX_TYPES:
        types = {dtypes.int64}
    if len(types) != 1:
        raise TypeError(f"operands of different types: {sorted(dtype.name for dtype in types)}")
    dtype = types.pop()
    return tuple(cast(operand, dtype) for operand in operands)


def _simplify(operator: str, arguments: tuple[Expr, ...]) -> Expr | None:
    a, b = arguments[0], arguments[-1]
    left, right = constant(a), constant(b)
    if operator == "not":
        if left is not None:
            return const(not left if a.dtype is dtypes.bool_ else ~left, a.dtype)
        return a.arguments[0] if isinstance(a, Op) and a.operator == "not" else None
    if left is not None and right is not None:
        if operator in DIVISIONS and not right:
            return None
        value = INTEGER_OPERATORS[operator](*(left, right)[: len(arguments)])
        return const(value, dtypes.bool_ if operator in COMPARISONS else a.dtype)
    if operator in ("and", "or", "xor"):
        if left is not None:
            a, b, right = b, a, left
        if right == 0:
            return b if operator == "and" else a
        if right and a.dtype is dtypes.bool_ and operator != "xor":
            return a if operator == "and" else b
        if a == b and operator != "xor":
            return a
        if operator == "and" and right and right > 0 and right & (right + 1) == 0 and a.dtype in INDEX_TYPES:
            return mod(a, right + 1) if right + 1 <= limits(a.dtype).high else None
    return _simplify_index(operator, a, b) if a.dtype in INDEX_TYPES else None


def _simplify_index(operator: str, a: Expr, b: Expr) -> Expr | None:
    left, right = constant(a), constant(b)
    match operator:
        case "add" | "sub":
            return linear.combine(a, b, 1 if operator == "add" else -1)
        case "neg":
            return linear.scale(a, -1)
        case "mul" if right is not None:
            return linear.scale(a, right)
        case "mul" if left is not None:
            return linear.scale(b, left)
        case "floordiv" | "mod" if right is not None and right > 0:
            return linear.divide(a, right)[operator == "mod"]
        case "ceildiv" if facts(b).low > 0:
            return _rounded_up(a, b)
        case "shr" if right is not None and 0 <= right < a.dtype.bits - 1:
            return linear.divide(a, 1 << right)[0]
        case "min" | "max":
            low, high = _gap(a, b)
            if low >= 0 or high <= 0:
                return a if (low >= 0) == (operator == "min") else b
        case "lt" | "le":
            low, high = _gap(a, b)
            threshold = 1 if operator == "lt" else 0
            if low >= threshold or high < threshold:
                return TRUE if low >= threshold else FALSE
        case "eq" | "ne":
            low, high = _gap(a, b)
            if low > 0 or high < 0 or low == high:
                return TRUE if (low == high == 0) == (operator == "eq") else FALSE
    return None


def _rounded_up(a: Expr, b: Expr) -> Expr | None:
    """`(a + b - 1) // b`, if that sum cannot overflow. A factor that both have makes room for it."""
    shared = math.gcd(facts(a).multiple, constant(b) or 1)
    if facts(a).high // shared + facts(b).high // shared - 1 > limits(a.dtype).high:
        return None
    a, b = floordiv(a, shared), floordiv(b, shared)
    return floordiv(add(a, b, -1), b)


def _gap(a: Expr, b: Expr) -> tuple[int, int]:
    """Bounds of `b - a` over the integers, where the subtraction cannot overflow."""
    return term_facts(linear.combine(b, a, -1))[:2]
