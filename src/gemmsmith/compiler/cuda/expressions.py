"""Expressions as C++.

C++ leaves signed overflow, long shifts and some divisions undefined. Where the facts do not rule those out,
the text spells out what `gemmsmith.ir.expr` defines.
"""

from __future__ import annotations

from collections import Counter
from enum import IntEnum
from typing import NamedTuple

from gemmsmith.compiler.cuda.conversions import Conversions, bitcast
from gemmsmith.compiler.cuda.helpers import Slot
from gemmsmith.compiler.cuda.scalars import UNSIGNED, literal, type_name
from gemmsmith.compiler.cuda.source import Source
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith
from gemmsmith.ir.arith import constant
from gemmsmith.ir.expr import FAST_OPERATORS, MATH_OPERATORS, Const, Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES, facts, fits, is_sum, limits, span, term_facts
from gemmsmith.ir.machine import Register


class _Binding(IntEnum):
    """How loosely an expression holds together. It is coarser than C++, where parentheses help a reader."""

    ATOM = 0
    UNARY = 1
    PRODUCT = 2
    SUM = 3
    OTHER = 4


class _Code(NamedTuple):
    text: str
    binding: _Binding = _Binding.ATOM

    def within(self, loosest: int) -> str:
        return self.text if self.binding <= loosest else f"({self.text})"


# Each symbol's own binding, and the loosest that its left and its right operand may have.
_INFIX = {
    **dict.fromkeys(("*", "/", "%"), (_Binding.PRODUCT, _Binding.PRODUCT, _Binding.UNARY)),
    **dict.fromkeys(("+", "-"), (_Binding.SUM, _Binding.SUM, _Binding.PRODUCT)),
    **dict.fromkeys(("<", "<=", "==", "!=", "&&", "||"), (_Binding.OTHER, _Binding.SUM, _Binding.SUM)),
    **dict.fromkeys(("&", "|", "^", "<<", ">>"), (_Binding.OTHER, _Binding.UNARY, _Binding.UNARY)),
}
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip
_LOGICAL_SYMBOLS = {"and": "&&", "or": "||", "xor": "!="}
_FLOAT_FUNCTIONS = {
    "abs": "fabs",
    "min": "fmin",
    "max": "fmax",
    "fma": "fma",
    **{f: f for f in MATH_OPERATORS},
}

_FLOOR_DIVISION = {
    "floordiv": """
        {type} $name({type} a, {type} b) {{
          return b == 0 ? 0 : {negation}a / b - (a % b != 0 && (a < 0) != (b < 0));
        }}""",
    "mod": """
        {type} $name({type} a, {type} b) {{
          const {type} rest = b == 0 ? 0 : {nothing}a % b;
          return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
        }}""",
}
_QUOTIENT = """
    {type} $name({type} a, {type} b) {{
      return b == 0 ? 0 : a / b;
    }}"""
_ABSOLUTE = """
    {type} $name({type} a) {{
      return a < 0 ? {type}(-{unsigned}(a)) : a;
    }}"""


def expression(source: Source, root: Expr) -> str:
    """`root` as C++. A part that it uses more than once is first bound to a name, on a line of its own."""
    return _Printer(source, root).code(root).text


def _infix(left: _Code, symbol: str, right: _Code) -> _Code:
    binding, loosest_left, loosest_right = _INFIX[symbol]
    return _Code(f"{left.within(loosest_left)} {symbol} {right.within(loosest_right)}", binding)


def _call(function: str, *arguments: _Code) -> _Code:
    return _Code(f"{function}({', '.join(argument.text for argument in arguments)})")


def _number(value: int | float, dtype: DType = dtypes.int32) -> _Code:
    text = literal(value, dtype)
    return _Code(text, _Binding.UNARY if text.startswith("-") else _Binding.ATOM)


def _converted(value: _Code, source: DType, result: DType) -> _Code:
    return value if source is result else _call(type_name(result), value)


def _may_overflow(node: Expr) -> bool:
    """Whether this is a signed sum or product that may leave its type, or take a part that has left it."""
    if not (isinstance(node, Op) and node.dtype in INDEX_TYPES and node.operator in ("add", "sub", "mul")):
        return False
    parts = map(term_facts, node.arguments) if is_sum(node) else ()
    return not all(fits(known, node.dtype) for known in (span(node), *parts))


class _Printer:
    def __init__(self, source: Source, root: Expr) -> None:
        self._source = source
        self._conversions = Conversions(source.helpers, source.target)
        self._uses = Counter(id(operand) for node in root.walk() for operand in node.operands)
        self._named: dict[int, _Code] = {}

    def code(self, node: Expr) -> _Code:
        match node:
            case Const():
                return _number(node.value, node.dtype)
            case Var():
                return _Code(self._source.name_of(node))
            case Register():
                return _Code(f"{self._source.name_of(node.file)}[{self.code(node.index).text}]")
            case Op() if self._uses[id(node)] <= 1:
                return self._operation(node)
            case Op():
                if id(node) not in self._named:
                    self._named[id(node)] = _Code(
                        self._source.bind("t", node.dtype, self._operation(node).text)
                    )
                return self._named[id(node)]
        raise CompileError(f"{type(node).__name__} is not an expression of Machine IR")

    def _operation(self, node: Op) -> _Code:
        if node.operator == "pack":
            return self._pack(node.arguments)
        if node.operator == "ceildiv":
            return self.code(self._without_ceildiv(*node.arguments))
        if _may_overflow(node) and not self._source.strict_overflow:
            return _call(type_name(node.dtype), self._wrapping(node))
        operands, source = [self.code(argument) for argument in node.arguments], node.arguments[0].dtype
        match node.operator:
            case "select":
                condition, then, otherwise = (operand.within(_Binding.SUM) for operand in operands)
                return _Code(f"{condition} ? {then} : {otherwise}", _Binding.OTHER)
            case "cast":
                return _Code(self._conversions.cast(operands[0].text, source, node.dtype))
            case "bitcast":
                return _Code(bitcast(operands[0].text, source, node.dtype))
            case "extract":
                shift = node.dtype.bits * (constant(node.arguments[1]) or 0)
                word = _infix(operands[0], ">>", _number(shift)) if shift else operands[0]
                return _call(type_name(node.dtype), _converted(word, source, UNSIGNED[node.dtype.itemsize]))
        if source.is_float:
            return self._floating(node.operator, operands, source)
        if source is dtypes.bool_:
            return self._logical(node.operator, operands)
        if source.itemsize >= 4:
            return self._integer(node, operands, source)
        # C++ would promote these to int, in which two 16-bit factors can overflow.
        wide = dtypes.uint32 if source.kind == "uint" else dtypes.int32
        widened = [_converted(operand, source, wide) for operand in operands]
        return _call(type_name(node.dtype), self._integer(node, widened, wide))

    def _without_ceildiv(self, a: Expr, b: Expr) -> Expr:
        if self._source.strict_overflow and a.dtype in INDEX_TYPES:
            return arith.floordiv(arith.add(a, b, -1), b)
        if a.dtype in INDEX_TYPES and facts(a).low >= 0 and facts(b).low > 0:
            # The sign bit has room for the carry.
            top, bottom = arith.unsigned(a), arith.unsigned(b)
            return arith.cast(arith.floordiv(arith.add(top, arith.sub(bottom, 1)), bottom), a.dtype)
        return arith.add(arith.floordiv(a, b), arith.cast(arith.ne(arith.mod(a, b), 0), a.dtype))

    def _wrapping(self, node: Op) -> _Code:
        """The operation in the unsigned type of its size."""
        unsigned = UNSIGNED[node.dtype.itemsize]

        def operand(part: Expr) -> _Code:
            if isinstance(part, Const):
                return _number(part.value, unsigned)
            if isinstance(part, Op) and _may_overflow(part) and self._uses[id(part)] <= 1:
                return self._wrapping(part)
            return _converted(self.code(part), part.dtype, unsigned)

        left, right = map(operand, node.arguments)
        return _infix(left, _SYMBOLS[node.operator], right)

    def _floating(self, operator: str, operands: list[_Code], dtype: DType) -> _Code:
        if operator == "neg":
            return _Code(f"-{operands[0].within(_Binding.ATOM)}", _Binding.UNARY)
        if operator in FAST_OPERATORS:
            return _Code(self._conversions.approximate(operator, operands[0].text))
        if operator in _FLOAT_FUNCTIONS:
            return _call(f"::{_FLOAT_FUNCTIONS[operator]}{'f' if dtype.itemsize == 4 else ''}", *operands)
        return _infix(operands[0], _SYMBOLS[operator], operands[1])

    def _logical(self, operator: str, operands: list[_Code]) -> _Code:
        if operator == "not":
            return _Code(f"!{operands[0].within(_Binding.ATOM)}", _Binding.UNARY)
        return _infix(operands[0], _LOGICAL_SYMBOLS.get(operator) or _SYMBOLS[operator], operands[1])

    def _integer(self, node: Op, operands: list[_Code], dtype: DType) -> _Code:
        match node.operator:
            case "neg" | "not":
                symbol = "-" if node.operator == "neg" else "~"
                return _Code(f"{symbol}{operands[0].within(_Binding.ATOM)}", _Binding.UNARY)
            case "abs" if dtype.kind == "uint":
                return operands[0]
            case "abs" if facts(node.arguments[0]).low == limits(dtype).low:
                name = type_name(dtype)
                text = _ABSOLUTE.format(type=name, unsigned=type_name(UNSIGNED[dtype.itemsize]))
                return _call(self._source.helpers.function(f"abs_{name}", text), *operands)
            case "abs":
                return _call("::llabs" if dtype.itemsize == 8 else "::abs", *operands)
            case "shl" | "shr":
                return self._shift(node, operands[0], operands[1], dtype)
            case "min" | "max":
                return _call(f"::{node.operator}", *operands)
            case "floordiv" | "mod":
                return self._division(node, operands[0], operands[1], dtype)
        return _infix(operands[0], _SYMBOLS[node.operator], operands[1])

    def _shift(self, node: Op, a: _Code, distance: _Code, dtype: DType) -> _Code:
        above, places, unsigned = facts(node.arguments[0]), facts(node.arguments[1]), UNSIGNED[dtype.itemsize]
        if places.low < 0 or places.high >= dtype.bits:
            # PTX clamps the distance, which it takes as 32 bits without a sign.
            if dtype.itemsize == 8:
                distance = _call("::min", _converted(distance, dtype, unsigned), _number(64, unsigned))
            kind = f"b{dtype.bits}" if node.operator == "shl" else type_name(dtype)
            slots = Slot("d", dtype, "return"), Slot("a", dtype), Slot("places", dtypes.uint32)
            template = f"{node.operator}.{kind} $d, $a, $places;"
            return _call(self._source.helpers.instruction(template, slots, "pure"), a, _call("u32", distance))
        if node.operator == "shl" and (above.low < 0 or above.high << places.high > limits(dtype).high):
            return _converted(_infix(_converted(a, dtype, unsigned), "<<", distance), unsigned, dtype)
        return _infix(a, _SYMBOLS[node.operator], distance)

    def _division(self, node: Op, a: _Code, b: _Code, dtype: DType) -> _Code:
        quotient, divisor = node.operator == "floordiv", constant(node.arguments[1])
        if divisor is not None and divisor > 0 and divisor & (divisor - 1) == 0:
            if quotient:
                return _infix(a, ">>", _number(divisor.bit_length() - 1))
            return _infix(a, "&", _number(divisor - 1, dtype))
        above, below = map(facts, node.arguments)
        is_careful = not self._source.strict_overflow
        if above.low < 0 or below.low < 0:
            name, cases = type_name(dtype), {"negation": "", "nothing": ""}
            if is_careful and above.low == limits(dtype).low and below.low < 0:
                negated = f"{name}(-{type_name(UNSIGNED[dtype.itemsize])}(a))"
                cases = {"negation": f"b == -1 ? {negated} : ", "nothing": "b == -1 ? 0 : "}
            definition = _FLOOR_DIVISION[node.operator].format(type=name, **cases)
            return _call(self._source.helpers.function(f"{node.operator}_{name}", definition), a, b)
        unsigned = dtypes.uint32 if max(above.high, below.high) < 1 << 32 else dtypes.uint64
        a, b = _converted(a, dtype, unsigned), _converted(b, dtype, unsigned)
        if below.low == 0 and quotient and is_careful:
            name = type_name(unsigned)
            helper = self._source.helpers.function(f"floordiv_{name}", _QUOTIENT.format(type=name))
            return _converted(_call(helper, a, b), unsigned, dtype)
        if below.low == 0:
            # C++ could infer from a division that its divisor is not zero.
            b = _call("::max", b, _number(1, unsigned))
        return _converted(_infix(a, "/" if quotient else "%", b), unsigned, dtype)

    def _pack(self, parts: tuple[Expr, ...]) -> _Code:
        if len(parts) == 2:
            paired = self._narrowed_pair(*parts)
            return _Code(paired or self._conversions.join_halves(*(self.code(part).text for part in parts)))
        halves = [self._narrowed_pair(*pair) or self._byte_pair(*pair) for pair in (parts[:2], parts[2:])]
        return _Code(self._conversions.join_halves(*halves))

    def _narrowed_pair(self, low: Expr, high: Expr) -> str | None:
        """Both values from one conversion instruction, if they are casts that nothing else uses."""
        casts = [isinstance(p, Op) and p.operator == "cast" and self._uses[id(p)] == 1 for p in (low, high)]
        if not (all(casts) and low.dtype is high.dtype and self._conversions.narrows_pairs(low.dtype)):
            return None
        first, second = (
            self._conversions.before_narrowing(self.code(value).text, value.dtype)
            for value in (*low.operands, *high.operands)
        )
        return self._conversions.narrow_pair(first, second, low.dtype)

    def _byte_pair(self, low: Expr, high: Expr) -> str:
        first, second = (_converted(self.code(part), part.dtype, dtypes.uint8) for part in (low, high))
        return _infix(first, "|", _infix(second, "<<", _number(8))).text
