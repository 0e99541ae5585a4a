"""The stand-ins that an elementwise function is called with, which write down what it does to them.

An operator means what it does on NumPy arrays, so it depends on whether they hold bools, integers or floats.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from gemmsmith.core.formula import INTEGER_OPERATORS, Reduction, Step
from gemmsmith.epilogue.evaluation import OPERATORS

# Higher powers would take more multiplications than `pow` takes time.
_HIGHEST_UNROLLED_POWER = 64
_INT64_END = 1 << 63
_NUMBERS = (int, float, complex, np.generic)

# What a value holds, in the order of promotion. SMALL integers come from bools and single numbers, and are
# computed as floats. INTEGER ones come from arrays and are computed in int64, which cannot hold UINT64 ones.
BOOL, SMALL, INTEGER, UINT64, FLOAT = range(5)

_COMPARISONS = ("lt", "le", "eq", "ne")
_BITWISE = ("and", "or", "xor")
_LOGIC = frozenset({*_COMPARISONS, *_BITWISE, "not", "where"})
_DIVISIONS = ("floordiv", "mod")
_KEEPING_BOOLS = ("mul", "maximum", "minimum")
_KEEPING_INTEGERS = ("add", "sub", *_KEEPING_BOOLS, *_DIVISIONS, *_BITWISE, *_COMPARISONS)
_BITS_REMEDY = "compare first, as in `(x != 0) & (y != 0)`; for a float's low bits use `%` and `//`"
_USES_A_REDUCTION = ("it computes with a reduction", "return the reduction, and pass it to a second call")


class UntraceableError(Exception):
    """Its arguments are what the function did wrong, and the remedy if there is just one."""


class Reduced:
    """A traced reduction. It can only be returned."""

    __slots__ = ("axis", "reduction", "value")

    def __init__(self, value: Any, reduction: Reduction, axis: int | None) -> None:
        self.value, self.reduction, self.axis = value, reduction, axis

    def _refuse(self, *others: Any) -> NoReturn:
        raise UntraceableError(*_USES_A_REDUCTION)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __abs__ = __pow__ = __lt__ = __gt__ = __le__ = __ge__ = __bool__ = _refuse


class Recording:
    """`arguments` are what the last inputs stand for. The others are arrays of floats."""

    def __init__(self, inputs: int, arguments: Sequence[Any] = ()) -> None:
        self.inputs, self._arguments = inputs, arguments
        # Each with the number of its value. A repeated step is recorded once.
        self.steps: dict[Step, int] = {}

    def stand_ins(self) -> list[Value]:
        first = self.inputs - len(self._arguments)
        return [Value(self, number) for number in range(first)] + [
            Value(self, first + place, _kind(x), not isinstance(x, _NUMBERS))
            for place, x in enumerate(self._arguments)
        ]

    def record(self, step: Step) -> int:
        return self.steps.setdefault(step, self.inputs + len(self.steps))

    def number_of(self, operand: Any, as_integer: bool = False) -> int:
        if not isinstance(operand, Value):
            number = _as_number(operand)
            return self.record(Step("constant", (), repr(int(operand) if as_integer else number)))
        if operand.recording is not self:
            raise UntraceableError("it uses a value that was kept from another call", "keep no values")
        if operand.is_overwritten:
            raise UntraceableError(
                "it uses a value that it changed in place under another name",
                "write `y = y + z`, not `y += z`",
            )
        return operand.number


def _as_number(operand: Any) -> float | complex:
    if isinstance(operand, (np.generic, np.ndarray)) and not operand.shape:
        operand = operand.item()
    if isinstance(operand, numbers.Real):
        return float(operand)
    if isinstance(operand, numbers.Complex):
        return complex(operand)
    if isinstance(operand, Reduced):
        raise UntraceableError(*_USES_A_REDUCTION)
    remedy = "pass arrays in `epilogue_args`" if hasattr(operand, "shape") else "give one number"
    raise UntraceableError(f"it has {type(operand).__name__!r} where a number is needed", remedy)


def _kind(operand: Any) -> int:
    """Of a stand-in, a number, or an array of any library."""
    if isinstance(operand, Value):
        return operand.kind
    if isinstance(operand, (np.generic, np.ndarray)) and not operand.shape:
        operand = operand.item()
    if isinstance(operand, int):
        return BOOL if isinstance(operand, bool) else SMALL if -_INT64_END <= operand < _INT64_END else FLOAT
    if isinstance(operand, (float, complex)):
        return FLOAT
    dtype = getattr(operand, "dtype", "")
    # NumPy is slow to name a type.
    if isinstance(dtype, np.dtype) and dtype.kind not in "biu":
        return FLOAT
    name = str(dtype)
    return BOOL if "bool" in name else UINT64 if "uint64" in name else INTEGER if "int" in name else FLOAT


def apply(operator: str, *operands: Any, kind: int = FLOAT) -> Any:
    """Records one step of a formula, or if no operand is a stand-in, carries it out with NumPy."""
    recording, is_array = None, False
    for operand in operands:
        if isinstance(operand, Value):
            recording, is_array = operand.recording, is_array or operand.is_array
    if recording is None:
        if any(isinstance(operand, Reduced) for operand in operands):
            raise UntraceableError(*_USES_A_REDUCTION)
        with np.errstate(all="ignore"):
            return OPERATORS[operator](*operands)
    as_integer = operator in INTEGER_OPERATORS
    step = Step(operator, tuple([recording.number_of(operand, as_integer) for operand in operands]))
    return Value(recording, recording.record(step), kind, is_array)


def operate(operator: str, *operands: Any) -> Any:
    """The function that NumPy has under this name, in the steps that its operands' kinds call for."""
    kinds = [operand.kind for operand in operands if isinstance(operand, Value)]
    if not kinds or (FLOAT in kinds and operator not in _LOGIC):
        return apply(operator, *operands)
    if operator == "where":
        return _where(*operands)
    if len(operands) == 1:
        return _unary(operator, operands[0])
    if operator in _COMPARISONS or operator in _DIVISIONS:
        operands = (_whole(operands[0], operands[1]), _whole(operands[1], operands[0]))
    return _binary(operator, *operands)


def _whole(operand: Any, other: Any) -> Any:
    """A whole float beside an array of integers is an integer, so that the array is not rounded."""
    is_whole = isinstance(operand, float) and _kind(other) == INTEGER and operand != 0 and operand % 1 == 0
    return int(operand) if is_whole else operand


def _unary(operator: str, x: Value) -> Any:
    if operator == "not" and x.kind != BOOL:
        raise UntraceableError("it applies `~` to a number, not to a test or a mask", _BITS_REMEDY)
    if operator == "not":
        return apply(operator, x, kind=BOOL)
    if operator not in ("neg", "abs", "floor", "ceil", "conj", "real"):
        return apply(operator, x)
    if operator == "neg":
        return 0 - x
    return _binary("maximum", x, -x) if operator == "abs" and x.kind in (SMALL, INTEGER) else +x


def _binary(operator: str, x: Any, y: Any) -> Any:
    kind = max(_kind(x), _kind(y))
    if kind == FLOAT and operator in _BITWISE:
        raise UntraceableError("it applies `&`, `|` or `^` to the sum or to a float", _BITS_REMEDY)
    if kind == UINT64 and (operator in _COMPARISONS or operator in _DIVISIONS or operator in _BITWISE):
        raise UntraceableError("it needs exact values of a uint64 argument", "pass that array as int64")
    if operator in _COMPARISONS:
        return apply(f"int_{operator}" if kind == INTEGER else operator, x, y, kind=BOOL)
    if kind == FLOAT or operator not in _KEEPING_INTEGERS:
        return apply(operator, x, y)
    if kind == BOOL and (operator in _BITWISE or operator in _KEEPING_BOOLS or operator == "add"):
        return apply({"add": "int_or", "xor": "ne"}.get(operator, operator), x, y, kind=BOOL)
    if operator in _DIVISIONS and (isinstance(y, Value) or y == 0):
        # NumPy's result for a divisor of zero is zero.
        is_zero = y == 0
        return _where(is_zero, 0, apply(f"int_{operator}", x, y + is_zero, kind=INTEGER))
    if kind == INTEGER or operator in _DIVISIONS or operator in _BITWISE or _is_large(x) or _is_large(y):
        return apply(f"int_{operator}", x, y, kind=INTEGER) if kind != UINT64 else apply(operator, x, y)
    result = apply(operator, x, y, kind=max(kind, SMALL))
    # An integer has no negative zero.
    may_be_negative_zero = operator == "mul" and not (_is_unsigned(x) and _is_unsigned(y))
    return apply("add", result, 0, kind=result.kind) if may_be_negative_zero else result


def _is_large(operand: Any) -> bool:
    """Whether it is a constant of which float32 might not hold the square."""
    return not isinstance(operand, Value) and abs(_as_number(operand)) > 1 << 12


def _is_unsigned(operand: Any) -> bool:
    return operand.kind == BOOL if isinstance(operand, Value) else bool(operand >= 0)


def _where(condition: Any, x: Any, y: Any) -> Any:
    kind = max(_kind(x), _kind(y))
    if kind == INTEGER:
        return apply("int_where", condition if _kind(condition) == BOOL else condition != 0, x, y, kind=kind)
    return apply("where", condition, x, y, kind=kind)


def _forward(operator: str) -> Callable[..., Any]:
    return lambda *operands: operate(operator, *operands)


def _operators(operator: str) -> tuple[Callable[[Value, Any], Any], ...]:
    """The plain method, the reflected one, and the one that works in place."""
    return _forward(operator), _reflected(operator), lambda x, y: x.replaced_by(operate(operator, x, y))


def _reflected(operator: str) -> Callable[[Value, Any], Any]:
    return lambda right, left: operate(operator, left, right)


def _refusing(cause: str, *remedy: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UntraceableError(cause, *remedy)

    return refuse


class Value:
    """A traced value, which stands for every element at once."""

    __slots__ = ("is_array", "is_overwritten", "kind", "number", "recording")
    # NumPy's scalars then leave their operators to this class, and its ufuncs refuse.
    __array_ufunc__ = None

    def __init__(self, recording: Recording, number: int, kind: int = FLOAT, is_array: bool = True) -> None:
        self.recording, self.number, self.kind = recording, number, kind
        self.is_array, self.is_overwritten = is_array, False

    def replaced_by(self, result: Any) -> Any:
        """After `+=`, an array's other names have the new value in NumPy, but the old one in JAX."""
        self.is_overwritten = self.is_array
        return result

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lt__, __gt__ = _forward("lt"), _reflected("lt")
    __le__, __ge__ = _forward("le"), _reflected("le")
    __eq__, __ne__ = _forward("eq"), _forward("ne")
    __neg__, __abs__, __invert__ = _forward("neg"), _forward("abs"), _forward("not")
    __rpow__ = _reflected("pow")

    __bool__ = _refusing("it branches on a value", "use `gs.ops.where(condition, x, y)`, and `&`, `|`, `~`")
    __float__ = __int__ = __index__ = __complex__ = _refusing("it hands a value to a function of numbers")
    __array__ = __array_function__ = _refusing("it hands a value to a function of arrays")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refusing(
        "it shifts bits", "use `x * 2**n` for `x << n`, and `x // 2**n` for `x >> n`"
    )

    def __pos__(self) -> Value:
        return Value(self.recording, self.recording.number_of(self), self.kind, self.is_array)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __ipow__(self, exponent: Any) -> Any:
        return self.replaced_by(self**exponent)

    def __pow__(self, exponent: Any) -> Any:
        is_number = isinstance(exponent, numbers.Real)
        if is_number and exponent == 0.5:
            # NumPy's too is a square root, which differs from `pow` at -0 and -Inf.
            return apply("sqrt", self)
        if not (is_number and 0 < abs(exponent) <= _HIGHEST_UNROLLED_POWER and exponent == int(exponent)):
            return apply("pow", self, exponent)
        base = +self
        base.kind = max(self.kind, SMALL, _kind(exponent)) if exponent > 0 else FLOAT
        return _power(base, int(exponent)) if exponent > 0 else 1 / _power(base, -int(exponent))


def _power(base: Value, exponent: int) -> Any:
    if exponent == 1:
        return base
    root = _power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root
