"""Expressions and type conversions as CUDA C++."""

from __future__ import annotations

from collections import Counter
from enum import IntEnum
from typing import NamedTuple

from gemmsmith.compiler.cuda.scalars import UNSIGNED, literal, type_name
from gemmsmith.compiler.cuda.source import CudaSource, Helpers, Slot
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith
from gemmsmith.ir.arith import constant
from gemmsmith.ir.expr import FAST_OPERATORS, MATH_OPERATORS, STORAGE_TYPES, Const, Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES, facts, fits, is_sum, limits, span, term_facts
from gemmsmith.ir.machine import Register

# Casts, bit casts and packing. Every cast rounds once, as `gemmsmith.ir.expr` defines it.

# The last bit records whether anything was cut off, so that rounding to a narrower type rounds only once.
_ROUND_TO_ODD = """
    f32 $name({source} x) {{
      const f32 cut = {truncate}(x);
      return __uint_as_float(__float_as_uint(cut) | ({source}(cut) != x));
    }}"""
_TRUNCATE = {
    dtypes.float64: "__double2float_rz",
    dtypes.int32: "__int2float_rz",
    dtypes.uint32: "__uint2float_rz",
    dtypes.int64: "__ll2float_rz",
    dtypes.uint64: "__ull2float_rz",
}

# Masking alone would turn a NaN with a small payload into an infinity.
_TO_TFLOAT32 = """
    tf32 $name(f32 x) {
      return __uint_as_float((x != x ? 0x7fffffffu : __float_as_uint(x) + 0x1000u) & 0xffffe000u);
    }"""

_TO_FLOAT8 = """
    u8 $name(f32 x) {{
      const u32 sign = __float_as_uint(x) >> 24 & 0x80u;
      const f32 size = fminf(fabsf(x), {largest}.0f);
      const u32 bits = __float_as_uint(size);
      const u32 normal = ((bits + {half}u + (bits >> {cut} & 1u)) >> {cut}) - {rebias}u;
      const u32 subnormal = __float2uint_rn(size * {per_step}.0f);
      return x != x ? 0x7fu : sign | (size < {smallest_normal}f ? subnormal : normal);
    }}"""
# The mantissa's bits, the exponent's bias and the largest value.
_FLOAT8_FORMATS = {dtypes.float8_e4m3fn: (3, 7, 448), dtypes.float8_e5m2: (2, 15, 57344)}

# The same bits as a float16 are 256 times too small.
_FROM_E4M3 = """
    f32 $name(e4m3 x) {{
      return 256.0f * {from_half}((x & 0x7f) == 0x7f ? 0x7fff : (x & 0x80) << 8 | (x & 0x7f) << 7);
    }}"""

_NAN_TO_ZERO = """
    {result} $name({source} x) {{
      return x != x ? 0 : {convert}(x);
    }}"""

# Before sm_90, bfloat16 has only the fused operation. The constants are pairs of 1, -1 and -0.
_AS_MULTIPLY_ADD = {
    "add": ("{0}", "0x3f803f80u", "{1}"),
    "sub": ("{1}", "0xbf80bf80u", "{0}"),
    "mul": ("{0}", "{1}", "0x80008000u"),
}

_AS_BITS = {"f32": "__float_as_uint", "tf32": "__float_as_uint", "f64": "__double_as_longlong"}
_FROM_BITS = {"f32": "__uint_as_float", "tf32": "__uint_as_float", "f64": "__longlong_as_double"}


def bitcast(value: str, source: DType, result: DType) -> str:
    if type_name(source) in _AS_BITS:
        value = f"{_AS_BITS[type_name(source)]}({value})"
    return f"{_FROM_BITS.get(type_name(result), type_name(result))}({value})"


class Conversions:
    """The printer of casts. Each method takes C++ expressions and gives one that needs no parentheses."""

    def __init__(self, helpers: Helpers, target: Target) -> None:
        self._helpers, self._target = helpers, target

    def cast(self, value: str, source: DType, result: DType) -> str:
        if result in STORAGE_TYPES:
            return self._narrow(self.before_narrowing(value, source), result)
        if source in STORAGE_TYPES:
            value, source = self._widen(value, source), dtypes.float32
            if result is source:
                return value
        if source.is_float and result.is_integer:
            return self._to_integer(value, source, result)
        return f"{type_name(result)}({value})"

    def before_narrowing(self, value: str, source: DType) -> str:
        """A float32 that rounds to any storage type as `value` itself would."""
        if source in _TRUNCATE:
            definition = _ROUND_TO_ODD.format(source=type_name(source), truncate=_TRUNCATE[source])
            return f"{self._helpers.function(f'round_to_odd_{type_name(source)}', definition)}({value})"
        return value if source is dtypes.float32 else self.cast(value, source, dtypes.float32)

    def narrows_pairs(self, result: DType) -> bool:
        return result in STORAGE_TYPES and (result.itemsize == 2 or self._target.has_float8)

    def narrow_pair(self, low: str, high: str, result: DType) -> str:
        """Two float32 values, rounded and packed by one instruction."""
        saturate = ".satfinite" if result.itemsize == 1 else ""
        template = f"cvt.rn{saturate}.{type_name(result)}x2.f32 $d, $high, $low;"
        pair = UNSIGNED[2 * result.itemsize]
        packed = f"{self._pure(template, pair, low=dtypes.float32, high=dtypes.float32)}({low}, {high})"
        if result is dtypes.float16 and self._target.capability == 80:
            # Older GPUs get this target's simple kernels, and round one value at a time.
            apart = self.join_halves(self._narrow(low, result), self._narrow(high, result))
            return f"(__CUDA_ARCH__ >= 800 ? {packed} : {apart})"
        return packed

    def approximate(self, operator: str, value: str) -> str:
        """One of `FAST_OPERATORS`."""
        mnemonic = {"fast_exp2": "ex2", "fast_reciprocal": "rcp"}[operator]
        return (
            f"{self._pure(f'{mnemonic}.approx.ftz.f32 $d, $x;', dtypes.float32, x=dtypes.float32)}({value})"
        )

    def on_pairs(self, operator: str, dtype: DType, operands: list[str]) -> str:
        """One of `PAIR_OPERATORS`, in one instruction."""
        if dtype is dtypes.bfloat16x2 and self._target.capability < 90 and operator in _AS_MULTIPLY_ADD:
            operator, operands = "fma", [term.format(*operands) for term in _AS_MULTIPLY_ADD[operator]]
        # With its rounding named, ptxas never fuses a product with a sum.
        rounding = ".rn" * (operator in (*_AS_MULTIPLY_ADD, "fma"))
        return self.on_words(f"{operator}{rounding}.{type_name(dtype)}", dtype, operands)

    def on_words(self, mnemonic: str, dtype: DType, operands: list[str], immediate: str = "") -> str:
        inputs = dict.fromkeys("abc"[: len(operands)], dtype)
        template = f"{mnemonic} $d, {', '.join(f'${name}' for name in inputs)}{immediate};"
        return f"{self._pure(template, dtype, **inputs)}({', '.join(operands)})"

    def join_halves(self, low: str, high: str) -> str:
        join = self._pure("mov.b32 $d, {$low, $high};", dtypes.uint32, low=dtypes.uint16, high=dtypes.uint16)
        return f"{join}({low}, {high})"

    def _widen(self, value: str, source: DType) -> str:
        if source is dtypes.tfloat32:
            return f"f32({value})"
        if source is dtypes.bfloat16:
            return f"__uint_as_float(u32({value}) << 16)"
        from_half = self._pure("cvt.f32.f16 $d, $x;", dtypes.float32, x=dtypes.float16)
        if source is dtypes.float16:
            return f"{from_half}({value})"
        if source is dtypes.float8_e5m2:
            return f"{from_half}(u32({value}) << 8)"
        if self._target.has_float8:
            to_halves = self._pure("cvt.rn.f16x2.e4m3x2 $d, $x;", dtypes.uint32, x=dtypes.uint16)
            return f"{from_half}(f16({to_halves}({value})))"
        return f"{self._helpers.function('from_e4m3', _FROM_E4M3.format(from_half=from_half))}({value})"

    def _narrow(self, value: str, result: DType) -> str:
        name = type_name(result)
        if result is dtypes.tfloat32:
            return f"{self._helpers.function('to_tf32', _TO_TFLOAT32)}({value})"
        if result.itemsize == 2:
            return f"{self._pure(f'cvt.rn.{name}.f32 $d, $x;', result, x=dtypes.float32)}({value})"
        if self._target.has_float8:
            return f"{name}({self.narrow_pair(value, '0.0f', result)})"
        mantissa, bias, largest = _FLOAT8_FORMATS[result]
        definition = _TO_FLOAT8.format(
            largest=largest,
            cut=23 - mantissa,
            half=(1 << 22 - mantissa) - 1,
            rebias=127 - bias << mantissa,
            per_step=1 << bias - 1 + mantissa,
            smallest_normal=2.0 ** (1 - bias),
        )
        return f"{self._helpers.function(f'to_{name}', definition)}({value})"

    def _to_integer(self, value: str, source: DType, result: DType) -> str:
        if result.itemsize < 4:
            low, high = (literal(limit, dtypes.int32) for limit in limits(result)[:2])
            whole = self._to_integer(value, source, dtypes.int32)
            return f"{type_name(result)}(::min(::max({whole}, {low}), {high}))"
        names = {"result": type_name(result), "source": type_name(source)}
        convert = self._pure("cvt.rzi.{result}.{source} $d, $x;".format(**names), result, x=source)
        if 8 in (source.itemsize, result.itemsize):
            # Only the 32-bit instruction turns NaN into zero.
            definition = _NAN_TO_ZERO.format(convert=convert, **names)
            convert = self._helpers.function("{source}_to_{result}".format(**names), definition)
        return f"{convert}({value})"

    def _pure(self, template: str, result: DType, **inputs: DType) -> str:
        slots = (Slot("d", result, "return"), *(Slot(name, dtype) for name, dtype in inputs.items()))
        return self._helpers.instruction(template, slots, "pure")


# Expressions as C++.
#
# C++ leaves signed overflow, long shifts and some divisions undefined. Where the facts do not rule those out,
# the text spells out what `gemmsmith.ir.expr` defines.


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


def expression(source: CudaSource, root: Expr) -> str:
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
    def __init__(self, source: CudaSource, root: Expr) -> None:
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
            case "cast" if source.is_integer and node.dtype.is_integer:
                return self._resized(
                    operands[0], source, node.dtype, fits(facts(node.arguments[0]), node.dtype)
                )
            case "cast":
                return _Code(self._conversions.cast(operands[0].text, source, node.dtype))
            case "bitcast":
                return _Code(bitcast(operands[0].text, source, node.dtype))
            case "extract":
                shift = arith.mul(node.arguments[1], node.dtype.bits)
                word = operands[0] if constant(shift) == 0 else _infix(operands[0], ">>", self.code(shift))
                return _call(type_name(node.dtype), _converted(word, source, UNSIGNED[node.dtype.itemsize]))
            case "dp4a":
                return _Code(self._conversions.on_words("dp4a.s32.s32", source, [x.text for x in operands]))
            case "lop3" | "prmt":
                words = [operand.text for operand in operands[:3]]
                table = "".join(f", {constant(entries)}" for entries in node.arguments[3:])
                return _Code(self._conversions.on_words(f"{node.operator}.b32", source, words, table))
        if source.is_pair:
            return _Code(self._conversions.on_pairs(node.operator, source, [each.text for each in operands]))
        if source.is_float:
            return self._floating(node.operator, operands, source)
        if source is dtypes.bool_:
            return self._logical(node.operator, operands)
        if source.itemsize >= 4:
            return self._integer(node, operands, source)
        # C++ would promote these to int, in which two 16-bit factors can overflow.
        wide = dtypes.uint32 if source.kind == "uint" else dtypes.int32
        widened = [self._resized(operand, source, wide, True) for operand in operands]
        return self._resized(self._integer(node, widened, wide), wide, node.dtype, False)

    def _resized(self, value: _Code, source: DType, result: DType, does_fit: bool) -> _Code:
        """An integer in another type, by an instruction of its own wherever 16 bits could wrap.

        NVRTC would otherwise negate in 16 bits, and ptxas 13.0 widens `neg.s16` of -32768 to +32768.
        """
        if source.itemsize > 2 == result.itemsize and not does_fit:
            template, source, value = "cvt.u16.u32 $d, $a;", dtypes.uint32, _call("u32", value)
        elif source is dtypes.int16 and result.itemsize > 2:
            template = f"cvt.s{result.bits}.s16 $d, $a;"
        else:
            return _call(type_name(result), value)
        slots = Slot("d", result, "return"), Slot("a", source)
        return _call(self._source.helpers.instruction(template, slots, "pure"), value)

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
