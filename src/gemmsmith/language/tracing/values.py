"""Run-time scalars, their operators and their type promotion."""

from __future__ import annotations

import importlib
import math
import numbers
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, tile
from gemmsmith.ir.arith import Operand
from gemmsmith.ir.expr import COMPARISONS, DIVISIONS, PAIR_OPERATORS, Const, Expr, Var
from gemmsmith.ir.facts import INDEX_TYPES, fits, limits, var_like
from gemmsmith.language.tracing.builder import TraceBuilder, active, reads_memory
from gemmsmith.language.tracing.source import error, here

# Reads the names of element types, and finds the type in which mixed operands meet.

TYPES = {
    name: dtype
    for name, dtype in (dtypes.BY_NAME | dtypes.PAIRS_BY_NAME).items()
    if not dtype.is_complex and dtype is not dtypes.float8_e8m0fnu
}
# Types that only memory holds, with their bits.
_CODE_TYPES = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "float8_e8m0fnu": 8}
_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "bool_": "bool",
    "float8_e4m3": "float8_e4m3fn",
}
# The least and greatest magnitudes of the floating types whose range is far short of float32's.
NARROW_RANGES = {
    dtypes.float8_e4m3fn: (2.0**-9, 448.0),
    dtypes.float8_e5m2: (2.0**-16, 57344.0),
    dtypes.float16: (2.0**-24, 65504.0),
}


def _name_of(dtype: object) -> str:
    return (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")


def code_type(dtype: object) -> Dtype | None:
    return Dtype(dtype) if _name_of(dtype) in _CODE_TYPES else None


def resolve(dtype: object) -> DType:
    """The type that a string, or a type object of ours, NumPy's or PyTorch's, names."""
    if (name := _name_of(dtype)) in _CODE_TYPES:
        raise error(
            f"no scalar is of {name}: only buffers, T.cast and T.extract take that type",
            "use int8 or a floating type here",
        )
    found = TYPES.get(_ALIASES.get(name, name))
    if found is None:
        raise error(
            f"{dtype!r} is not an element type of the tile language", f"use one of {', '.join(TYPES)}"
        )
    return found


def common_type(operands: Sequence[Operand]) -> DType:
    """A Python number takes the type of the other operands, unless that cannot hold it."""
    typed = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    if pair := next((dtype for dtype in typed if dtype.is_pair), None):
        return _paired(pair, operands)
    result = reduce(_wider, typed) if typed else dtypes.bool_
    for operand in operands:
        if not isinstance(operand, Expr) and not _holds(result, operand):
            result = _widened(result, operand)
    if not typed and not all(
        _holds(result, operand) for operand in operands if not isinstance(operand, Expr)
    ):
        raise error(f"no integer type can hold all of {list(operands)}", "convert them with T.cast")
    return result


def _paired(pair: DType, operands: Sequence[Operand]) -> DType:
    """A pair never widens. It meets its own type, or one value for both of its halves."""
    half = dtypes.HALVES[pair]
    for other in operands:
        if not (other.dtype in (pair, half) if isinstance(other, Expr) else _holds(half, other)):
            found = other.dtype if isinstance(other, Expr) else other
            raise error(f"{pair} is combined with {found}", f"convert that with T.{pair}, which rounds it")
    return pair


def arithmetic_type(operands: Sequence[Operand]) -> DType:
    """As `common_type`, but bool counts as int32, and formats made only for storage as float32."""
    dtype = common_type(operands)
    if dtype is dtypes.tfloat32 or (dtype.is_float and dtype.itemsize == 1):
        return dtypes.float32
    return dtypes.int32 if dtype is dtypes.bool_ else dtype


def float_type(operands: Sequence[Operand]) -> DType:
    dtype = arithmetic_type(operands)
    return dtype if dtype.is_float or dtype.is_pair else dtypes.float32


def _holds(dtype: DType, number: int | float) -> bool:
    if dtype in NARROW_RANGES and 0 < abs(number) < math.inf:
        least, greatest = NARROW_RANGES[dtype]
        return least <= abs(number) <= greatest
    if dtype.is_float or isinstance(number, bool):
        return True
    return isinstance(number, int) and dtype.is_integer and limits(dtype).low <= number <= limits(dtype).high


def _widened(dtype: DType, number: int | float) -> DType:
    if dtype.is_float or isinstance(number, float):
        return dtypes.float32
    for wider in (_wider(dtype, dtypes.int32), dtypes.int64, dtypes.uint64):
        if _holds(wider, number):
            return wider
    raise error(f"no integer type can hold {number}", "keep integers within 64 bits, or write it as a float")


def _wider(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if a.is_float and b.is_float and a.itemsize == b.itemsize:
        return dtypes.float32
    return max(
        a, b, key=lambda dtype: (dtype.is_float, dtype.itemsize, dtype.is_integer, dtype.kind == "uint")
    )


# Numbers that are known only when the kernel runs, and the operators on them.

_BITWISE = ("and", "or", "xor", "not", "shl", "shr")
INT32, _INT64 = limits(dtypes.int32), limits(dtypes.int64)
# No expression this deep fits Python's stack when it is compiled, and each further term takes longer to
# trace.
_MOST_DEPTH = 1000
_INFINITIES = arith.const(math.inf, dtypes.float8_e5m2), arith.const(-math.inf, dtypes.float8_e5m2)


class Dtype(str):
    """An element type. It is its own name, and calling it converts a value."""

    __slots__ = ()

    def __new__(cls, name: object) -> Dtype:
        return super().__new__(cls, _name_of(name) if _name_of(name) in _CODE_TYPES else resolve(name).name)

    def __call__(self, value: Scalar, second: Scalar | None = None) -> Value:
        """A pair's type also takes a value for each half."""
        dtype = resolve(self)
        if second is None:
            return Value(typed(value, dtype))
        if not dtype.is_pair:
            raise error(f"T.{self} is given two values", "only T.float16x2 and T.bfloat16x2 take two")
        halves = [typed(half, dtypes.HALVES[dtype]) for half in (value, second)]
        return Value(arith.bitcast(arith.pack(halves), dtype))

    @property
    def itemsize(self) -> int:
        return resolve(self).itemsize

    @property
    def bits(self) -> int:
        return _CODE_TYPES.get(self) or resolve(self).bits

    def as_torch(self) -> Any:
        return getattr(importlib.import_module("torch"), "float32" if self == "tfloat32" else self)


def _operators(name: str) -> tuple[Callable[[Value, Scalar], Value], Callable[[Value, Scalar], Value]]:
    return (lambda a, b: operate(name, a, b)), (lambda a, b: operate(name, b, a))


class Derivation(NamedTuple):
    """How a float came from Python numbers and integers, so that it can be made again in float64."""

    make: Callable[..., Expr]
    operands: tuple[Scalar, ...]
    # The Python numbers that it picks among, with no arithmetic after.
    choices: tuple[int | float, ...] = ()

    def matters_to(self, dtype: DType) -> bool:
        """Whether the way to `dtype` through float32 could change the value."""
        rounded = (arith.to_float32(number) for number in self.choices)
        pairs = zip(self.choices, rounded, strict=True)
        return dtype is dtypes.float64 or any(
            abs(a) > 0 and arith.const(a, dtype) != arith.const(b, dtype) for a, b in pairs
        )


class Value:
    """A run-time scalar. If it reads memory, it holds what was there at the line that made it."""

    # Makes NumPy scalars leave mixed arithmetic to this class.
    __array_ufunc__ = None
    # Set for a float32 whose type no operand asked for.
    derivation: Derivation | None = None

    def __init__(self, expr: Expr) -> None:
        self._expr = expr
        self._name: str | None = None
        self._builder = builder = active()
        if builder is not None:
            self._frame, self._position = builder.top, len(builder.top.statements)
            self._clock, self._location = builder.clock, here()

    @property
    def expr(self) -> Expr:
        """An expression that has this value at the present point of the kernel."""
        builder = self._builder
        if builder is None or isinstance(self._expr, Const):
            return self._expr
        if reads_memory(self._expr):
            if not self._frame.is_open:
                raise self._escaped()
            if self._name or builder.clock != self._clock:
                self._read_where_written(builder)
        for var in arith.variables(self._expr):
            if var in builder.homes and not builder.homes[var].is_open:
                raise self._escaped()
        return self._expr

    def named(self, name: str) -> Value:
        """This value, computed once and kept under `name`."""
        builder, expr = active(), self.expr
        if builder is None or not builder.in_kernel or isinstance(expr, Var | Const) or expr in _INFINITIES:
            return self
        result = Value(builder.bind(name, expr))
        result.derivation = self.derivation
        return result

    def _read_where_written(self, builder: TraceBuilder) -> None:
        var = var_like(self._name or "value", self._expr)
        builder.homes[var] = self._frame
        read = tile.Let(var, self._expr, location=self._location)
        self._frame.reads.setdefault(self._position, []).append(read)
        self._expr = var

    def _escaped(self) -> CompileError:
        return error(
            "a value is used outside the run-time loop or branch that computed it",
            "use T.alloc_var before that loop or branch, and assign to it inside",
            ("it was computed here:", self._location),
        )

    @property
    def dtype(self) -> Dtype:
        return Dtype(self._expr.dtype)

    def astype(self, dtype: object) -> Value:
        return Value(typed(self, resolve(dtype)))

    def __bool__(self) -> bool:
        if isinstance(self._expr, Const):
            return bool(self._expr.value)
        raise error(
            "Python needs this condition now, but it is known only when the kernel runs",
            "in a helper, add @T.macro, which makes `if`, `while`, `and` and `or` part of the kernel; for "
            "`any`, `all`, `match` or an option, use `&`, `|`, T.if_then_else or an `if` statement",
        )

    def __index__(self) -> int:
        number = arith.constant(self._expr)
        if number is None:
            raise error(
                "Python needs a number here, but this value is known only when the kernel runs",
                "convert it with T.cast and compute with T.* functions; to index a Python list, "
                "loop over a list or tuple, as in `for i in list(range(n))`",
            )
        return number

    def __repr__(self) -> str:
        if isinstance(self._expr, Var | Const):
            return self._expr.name if isinstance(self._expr, Var) else repr(self._expr.value)
        return f"<run-time {self.dtype}>"

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _operators("pow")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("shl")
    __rshift__, __rrshift__ = _operators("shr")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return operate("eq", self, other) if isinstance(other, Value | numbers.Real) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return operate("ne", self, other) if isinstance(other, Value | numbers.Real) else NotImplemented

    def __divmod__(self, other: Scalar) -> tuple[Value, Value]:
        return self // other, self % other

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        if self._expr in _INFINITIES:
            # It would saturate on its way back from float32.
            return Value(_INFINITIES[self._expr == _INFINITIES[0]])
        return operate("neg", self)

    def __abs__(self) -> Value:
        return Value(_INFINITIES[0]) if self._expr in _INFINITIES else operate("abs", self)

    def __invert__(self) -> Value:
        return operate("not", self)


Scalar = Value | int | float


def operand(value: object, what: str = "here") -> Operand:
    """The expression of a run-time value, or a plain Python number."""
    if isinstance(value, Value):
        return value.expr
    if isinstance(value, bool | int | float):
        return value
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return operand(value.item(), what)
    raise error(
        f"a number is needed {what}, not {value!r}",
        "pass one Python number or run-time value; index a buffer with one index for each axis",
    )


def typed(value: object, dtype: DType) -> Expr:
    given = operand(value)
    if isinstance(given, Expr) and given.dtype.is_pair and not dtype.is_pair:
        raise _not_one_number(given.dtype, f"converted to {dtype}")
    if isinstance(value, Value) and value.derivation is not None and value.derivation.matters_to(dtype):
        given = _in_float64(value, {})
    return arith.cast(given, dtype)


def _not_one_number(pair: DType, use: str) -> CompileError:
    return error(f"a {pair} is two numbers, and cannot be {use}", "take each half out with T.extract")


def condition(value: object) -> Expr:
    """Python's truth of a value, which is a constant unless it is known only at run time."""
    if not isinstance(value, Value):
        return arith.const(bool(value), dtypes.bool_)
    expr = value.expr if value.derivation is None else typed(value, dtypes.float64)
    if expr.dtype.is_pair:
        raise _not_one_number(expr.dtype, "a condition")
    if isinstance(expr, Const):
        return arith.const(expr.value, dtypes.bool_)
    return expr if expr.dtype is dtypes.bool_ else arith.ne(expr, arith.const(0, expr.dtype))


def integer(value: object, what: str, low: int = _INT64.low, high: int = _INT64.high) -> Expr:
    """An int32, or an int64 if that is needed to hold the value. A constant must lie within the bounds."""
    given = operand(value, f"for {what}")
    number = arith.constant(given) if isinstance(given, Expr) else given
    if isinstance(number, int) and not low <= number <= high:
        allowed = f"at least {low}" if number < low and high >= INT32.high else f"from {low} to {high}"
        raise error(f"{what} is {number}", f"make it {allowed}")
    expr = arith.as_expr(given)
    if expr.dtype.is_float or expr.dtype.is_pair:
        raise error(
            f"{what} must be an integer, not {expr.dtype}", "divide with `//`, or convert it with T.cast"
        )
    if expr.dtype in INDEX_TYPES:
        return expr
    return arith.cast(expr, dtypes.int32 if expr.dtype.itemsize < 4 else dtypes.int64)


def int32(value: object, what: str, low: int = INT32.low, high: int = INT32.high) -> Expr:
    return arith.cast(integer(value, what, low, high), dtypes.int32)


def static(value: object, what: str, low: int = 1, high: int = INT32.high) -> int:
    """An integer that must be known when the kernel is compiled."""
    number = arith.constant(integer(value, what, low, high))
    if number is None:
        raise error(
            f"{what} must be known when the kernel is compiled",
            "use a Python number or a T.const size, not a T.dynamic size or a run-time value",
        )
    return number


def plain(expr: Expr) -> Any:
    """A Python integer where the expression is one, and otherwise a run-time value."""
    number = arith.constant(expr)
    return Value(expr) if number is None else number


def operate(operator: str, *values: object) -> Value:
    operands = [operand(value) for value in values]
    dtype = _operating_type(operator, operands)
    if dtype.is_pair and operator not in PAIR_OPERATORS:
        raise _not_one_number(dtype, f"an operand of `{operator}`")
    if (exact := _against_literal(operator, operands, dtype)) is not None:
        return Value(exact)
    if operator in ("shl", "shr") and dtype.bits >= 32:
        integer(values[1], f"the distance of a shift of {dtype}", 0)
    if operator == "pow" and isinstance(power := operands[1], int) and 1 <= power <= 4:
        base = _computed(lambda x: x, values[:1], arithmetic_type(operands))
        return base if power == 1 else base ** (power - 1) * base
    return _computed(lambda *arguments: _applied(operator, arguments), values, dtype)


def selected(test: Expr, then: object, otherwise: object) -> Value:
    dtype, held = common_type([operand(then), operand(otherwise)]), Value(test)
    result = _computed(lambda a, b: arith.select(held.expr, a, b), (then, otherwise), dtype)
    result.derivation = result.derivation and result.derivation._replace(
        choices=choices_of(then) + choices_of(otherwise)
    )
    return result


def choices_of(value: object) -> tuple[int | float, ...]:
    """The Python numbers that a value may be."""
    if isinstance(value, Value):
        return value.derivation.choices if value.derivation else ()
    number = operand(value)
    return () if isinstance(number, Expr) else (number,)


def _is_default_float(values: Sequence[object], dtype: DType) -> bool:
    """Whether these meet in float32 only because none of them has a floating type of its own."""
    return dtype is dtypes.float32 and not any(
        isinstance(value, Value) and resolve(value.dtype).is_float and value.derivation is None
        for value in values
    )


def _computed(make: Callable[..., Expr], values: Sequence[object], dtype: DType) -> Value:
    result = Value(make(*(typed(value, dtype) for value in values)))
    if result.dtype == "float32" and _is_default_float(values, dtype):
        result.derivation = Derivation(make, tuple(map(_held, values)))
    return result


def _held(value: object) -> Scalar:
    """What the value is at this line, whatever is stored later."""
    given = operand(value)
    if not isinstance(given, Expr):
        return given
    held = Value(given)
    held.derivation = value.derivation if isinstance(value, Value) else None
    return held


def _in_float64(value: object, done: dict[int, Expr]) -> Expr:
    if not isinstance(value, Value) or value.derivation is None:
        return arith.cast(operand(value), dtypes.float64)
    if id(value.derivation) not in done:
        done[id(value.derivation)] = value.derivation.make(
            *(_in_float64(x, done) for x in value.derivation.operands)
        )
    return done[id(value.derivation)]


def _applied(operator: str, arguments: Sequence[Expr]) -> Expr:
    first, dtype = arguments[0], arguments[0].dtype
    if operator in ("floordiv", "mod") and dtype.is_float:
        return typed(_float_divmod(*arguments)[operator == "mod"], dtype)
    if operator in DIVISIONS and arith.constant(arguments[1]) == 0:
        raise error("integer division by zero", "check the divisor, which is the constant 0")
    if operator == "neg" and isinstance(first, Const):
        return arith.const(-first.value, dtype)
    result = arith.apply(operator, *arguments)
    if result.depth > _MOST_DEPTH:
        raise error(
            f"this expression is more than {_MOST_DEPTH} operations deep",
            "sum long chains in a T.alloc_var, or in a T.serial loop",
        )
    return result


def _against_literal(operator: str, operands: list[Operand], dtype: DType) -> Expr | None:
    """Compares or divides an integer and a Python number exactly, where `dtype` would not hold them both."""
    exprs = [item for item in operands if isinstance(item, Expr) and item.dtype.is_integer]
    numbers = [item for item in operands if not isinstance(item, Expr)]
    if operator not in (*COMPARISONS, *DIVISIONS, "min", "max") or not (exprs and numbers):
        return None
    (expr,), (number,) = exprs, numbers
    whole, is_left = limits(expr.dtype), operands[0] is expr
    if dtype.is_integer and fits(whole, dtype):
        return None
    if dtype.is_float and operator not in COMPARISONS:
        return None
    if operator in DIVISIONS:
        return _divided_by_size(operator, expr, int(number)) if is_left else None
    if operator in ("min", "max"):
        return expr if (number > 0) == (operator == "min") else arith.const(number, dtype)
    if not whole.low <= number <= whole.high or (operator in ("eq", "ne") and number % 1):
        return arith.const(
            arith.INTEGER_OPERATORS[operator](*(0, number)[:: 1 if is_left else -1]), dtypes.bool_
        )
    bound = arith.const((math.ceil if is_left == (operator == "lt") else math.floor)(number), expr.dtype)
    return arith.apply(operator, *(expr, bound)[:: 1 if is_left else -1])


def _divided_by_size(operator: str, dividend: Expr, divisor: int) -> Expr:
    """A uint64 by a negative number, or an int64 by one that only uint64 holds."""
    size = arith.cast(arith.apply("abs", dividend), dtypes.uint64)
    down, up, rest = (arith.apply(name, size, abs(divisor)) for name in ("floordiv", "ceildiv", "mod"))
    signs_differ = arith.TRUE if divisor < 0 else arith.lt(dividend, 0)
    if operator == "mod":
        rest = arith.select(
            arith.all_of([signs_differ, arith.ne(rest, 0)]), arith.sub(abs(divisor), rest), rest
        )
        return rest if divisor > 0 else arith.cast(arith.apply("neg", rest), dtypes.int64)
    alike, unlike = (down, up) if operator == "floordiv" else (up, down)
    return arith.cast(arith.select(signs_differ, arith.apply("neg", unlike), alike), dtypes.int64)


def _float_divmod(dividend: Expr, divisor: Expr) -> tuple[Value, Value]:
    """NumPy's `divmod`, from C's `fmod`, which is exact but has the dividend's sign."""
    dtype = dtypes.float64 if dividend.dtype is dtypes.float64 else dtypes.float32
    a, b = (Value(arith.cast(x, dtype)) for x in (dividend, divisor))

    def choose(test: Value, then: Scalar, otherwise: Scalar) -> Value:
        return Value(arith.select(test.expr, typed(then, dtype), typed(otherwise, dtype)))

    rest = operate("fmod", a, b)
    crosses = (rest != 0) & ((rest < 0) != (b < 0))
    # This is a whole number but for the division's rounding.
    near = (a - rest) / b - choose(crosses, 1.0, 0.0)
    whole = operate("floor", near)
    quotient = choose(near == 0, a / b * 0.0, choose(near - whole > 0.5, whole + 1.0, whole))
    remainder = choose(rest == 0, choose(b < 0, -0.0, 0.0), choose(crosses, rest + b, rest))
    return choose(b == 0, a / b, quotient), remainder


def _operating_type(operator: str, operands: list[Operand]) -> DType:
    if operator in _BITWISE:
        dtype = arithmetic_type(operands) if operator in ("shl", "shr") else common_type(operands)
        if dtype.is_float:
            raise error(f"a bit operator is applied to {dtype}", "use T.reinterpret to get a float's bits")
        return dtype
    return arithmetic_type(operands) if operator in arith.INTEGER_OPERATORS else float_type(operands)
