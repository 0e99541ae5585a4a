"""Random scalar arithmetic near the limits of every type, with its values in Python's own integers.

Each thread takes one row of the inputs. A value is None in the rows where an int32 or int64 overflows, which
the language leaves undefined. Literals are drawn near the values that they meet, so many rows only just fit.
"""

from __future__ import annotations

import math
import operator
import random
from fractions import Fraction
from typing import NamedTuple

import numpy as np

ROWS = 64
TYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
# Those that the simplifier rearranges.
INDEX_TYPES = ("int32", "int64")
# Each format's width, significant bits, least normal exponent and largest value.
FORMATS = {
    "float8_e4m3fn": (8, 4, -6, 448),
    "float8_e5m2": (8, 3, -14, 57344),
    "float16": (16, 11, -14, 65504),
    "bfloat16": (16, 8, -126, (2**8 - 1) << 120),
    "tfloat32": (32, 11, -126, (2**11 - 1) << 117),
    "float32": (32, 24, -126, (2**24 - 1) << 104),
    "float64": (64, 53, -1022, (2**53 - 1) << 971),
}


def limits(dtype: str) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def wrapped(value: int, dtype: str) -> int:
    low, high = limits(dtype)
    return (value - low) % (high - low + 1) + low


def rounded(value: float, dtype: str) -> float:
    """A finite number as the format holds it, by exact arithmetic."""
    _, digits, least, largest = FORMATS[dtype]
    size = Fraction(abs(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, least) - digits + 1)
    size = (math.floor(size / unit + Fraction(1, 2)) if dtype == "tfloat32" else round(size / unit)) * unit
    beyond = largest if dtype.startswith("float8") else math.inf
    return math.copysign(size if size <= largest else beyond, value)


def truncated(value: float, dtype: str) -> int:
    low, high = limits(dtype)
    return 0 if math.isnan(value) else int(min(max(value, low), high))


def _bits_of(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def _places(distance: int) -> int:
    return distance if 0 <= distance < 64 else 64


# These may overflow. A quotient or remainder by zero is zero.
_ARITHMETIC = {
    "({} + {})": operator.add,
    "({} - {})": operator.sub,
    "({} * {})": operator.mul,
    "({} // {})": lambda a, b: b and a // b,
    "({} % {})": lambda a, b: b and a % b,
    "T.ceildiv({}, {})": lambda a, b: b and math.ceil(Fraction(a, b)),
    "T.min({}, {})": min,
    "T.max({}, {})": max,
    "({} & {})": operator.and_,
    "({} | {})": operator.or_,
    "({} ^ {})": operator.xor,
}
_SHIFTS = {"({} << {})": lambda a, b: a << _places(b), "({} >> {})": lambda a, b: a >> _places(b)}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, "==": operator.eq, "!=": operator.ne}


class Number(NamedTuple):
    text: str
    dtype: str
    values: list[int | None]

    @property
    def defined(self) -> list[int]:
        return [value for value in self.values if value is not None]


class Sheet:
    """A kernel that stores `results`, one to each row of its last parameter, which is an int64 matrix."""

    def __init__(self, seed: int, count: int = 40) -> None:
        self._random = random.Random(seed)
        self._pick = self._random.choice
        self.arrays: list[np.ndarray] = []
        self._lines: list[str] = []
        self._inputs = {dtype: [self._input(dtype, self._column(dtype)) for _ in "ab"] for dtype in TYPES}
        self._table = [self._random.randrange(1, 100) for _ in range(self._pick((5, 64, 100)))]
        self.results = [self._loop() for _ in range(2)]
        self.results += [self._number(self._type(), self._pick((1, 2, 3, 3, 4))) for _ in range(count)]
        self.arrays.append(np.array(self._table, np.int64))

    def source(self) -> str:
        tensors = [f"x{n}: T.Tensor({ROWS}, '{array.dtype}')" for n, array in enumerate(self.arrays[:-1])]
        length = "T.dynamic('n')" if len(self._table) % 2 else len(self._table)
        tensors += [
            f"table: T.Tensor({length}, 'int64')",
            f"out: T.Tensor(({len(self.results)}, {ROWS}), 'int64')",
        ]
        stores = [f"out[{n}, row] = {result.text}" for n, result in enumerate(self.results)]
        body = ["row = T.get_thread_binding()", *self._lines, *stores]
        head = f"@T.prim_func\ndef kernel({', '.join(tensors)}):\n    with T.Kernel(1, threads={ROWS}):\n"
        return head + "".join(f"        {line}\n" for line in body)

    def _type(self) -> str:
        return self._pick(TYPES + INDEX_TYPES * 3 + ("int32",) * 4)

    def _edge(self, dtype: str) -> int:
        low, high = limits(dtype)
        power = self._pick((1, -1)) << self._random.randrange(high.bit_length())
        anywhere = self._random.randint(low, high) >> self._random.randrange(high.bit_length())
        near = self._pick((0, 0, low, high, high, power, anywhere, anywhere)) + self._pick(
            (0, 0, 1, -1, 2, -7)
        )
        return min(max(near, low), high)

    def _column(self, dtype: str) -> list[int]:
        """Half of the rows lie close together, so that one literal can cancel them all."""
        (low, high), centre = limits(dtype), self._edge(dtype)
        close = [min(max(centre + self._random.randint(-20, 20), low), high) for _ in range(ROWS // 2)]
        return close + [self._edge(dtype) for _ in range(ROWS // 2)]

    def _input(self, dtype: str, values: list) -> Number:
        self.arrays.append(np.array(values, dtype))
        return Number(f"x{len(self.arrays) - 1}[row]", dtype, values)

    def _literal(self, dtype: str, beside: Number) -> Number:
        (low, high), met = limits(dtype), self._pick(beside.defined)
        small = self._pick((1, 2, 3, 7, 8, 16, 100, 128, 30000, -1, -3, -8))
        options = (small, small, self._edge(dtype), met, -met, high - met, low - met, high // (met or 1))
        value = min(max(self._pick(options) + self._pick((0, 0, 0, 1, -1)), low), high) or 1
        text = self._pick(("{}", "{}", "{}", f"T.{dtype}({{}})", f"np.{dtype}({{}})")).format(value)
        return Number(f"({text})", dtype, [value] * ROWS)

    def _number(self, dtype: str, depth: int) -> Number:
        if depth == 0:
            return self._leaf(dtype)
        kinds = (*[self._arithmetic] * 10, self._shift, self._unary, self._cast, self._select, self._other)
        while len((number := self._pick(kinds)(self._number(dtype, depth - 1), depth)).defined) < 4:
            pass
        if self._random.random() < 0.1:
            self._lines.append(f"v{len(self._lines)} = {number.text}")
            return number._replace(text=f"v{len(self._lines) - 1}")
        return number

    def _leaf(self, dtype: str) -> Number:
        if self._random.random() < 0.15:
            return self._converted(Number("row", "int32", list(range(ROWS))), dtype)
        source = self._pick(self._inputs[dtype if self._random.random() < 0.8 else self._pick(TYPES)])
        return self._converted(source, dtype)

    def _converted(self, a: Number, dtype: str) -> Number:
        return a if a.dtype == dtype else _each(f"T.{dtype}({{}})", dtype, int, a, wraps=True)

    def _partner(self, a: Number, depth: int) -> Number:
        is_literal = self._random.random() < 0.65
        return self._literal(a.dtype, a) if is_literal else self._number(a.dtype, self._pick(range(depth)))

    def _arithmetic(self, a: Number, depth: int) -> Number:
        text = self._pick(list(_ARITHMETIC)[:6] * 3 + list(_ARITHMETIC))
        x, y = (a, self._partner(a, depth))[:: self._pick((1, 1, 1, -1))]
        # A divisor that is known to be zero is refused.
        return _each(text, a.dtype, _ARITHMETIC[text], x, y) if any(y.defined) else a

    def _shift(self, a: Number, depth: int) -> Number:
        text = self._pick(list(_SHIFTS))
        places = self._pick((0, 1, 7, 8, 15, 16, 30, 31, 32, 33, 63, 64, 100))
        by_row = Number(f"T.{a.dtype}(row * 2)", a.dtype, list(range(0, 2 * ROWS, 2)))
        distances = (Number(str(places), a.dtype, [places] * ROWS), by_row, self._pick(self._inputs[a.dtype]))
        return _each(text, a.dtype, _SHIFTS[text], a, self._pick(distances), wraps=True)

    def _unary(self, a: Number, depth: int) -> Number:
        text, function = self._pick((("(-{})", operator.neg), ("(~{})", operator.invert), ("T.abs({})", abs)))
        return _each(text, a.dtype, function, a, wraps=function is abs)

    def _cast(self, a: Number, depth: int) -> Number:
        return self._converted(self._number(self._type(), depth - 1), a.dtype)

    def _select(self, a: Number, depth: int) -> Number:
        symbol, left = self._pick(list(_COMPARISONS)), self._number(self._type(), depth - 1)
        right = self._partner(left, depth)
        if self._random.random() < 0.3:
            # A literal that its type does not hold.
            met, (low, high) = self._pick(left.defined), limits(left.dtype)
            odd = self._pick((float(met), met + 0.5, max(low - 1, -(2**63)), min(high + 1, 2**64 - 1)))
            right = Number(repr(odd), left.dtype, [odd] * ROWS)
        text = self._pick(("T.if_then_else({} ? {}, {}, {})", "({2} if {0} ? {1} else {3})")).replace(
            "?", symbol
        )
        other = self._number(a.dtype, self._pick(range(depth)))
        return _each(
            text, a.dtype, lambda p, q, x, y: x if _COMPARISONS[symbol](p, q) else y, left, right, a, other
        )

    def _other(self, a: Number, depth: int) -> Number:
        match self._pick(("fma", "clamp", "index", "index", "from float", "constant", "constant")):
            case "fma":
                b, c = self._partner(a, depth), self._partner(a, depth)
                return _each("T.fma({}, {}, {})", a.dtype, lambda x, y, z: x * y + z, a, b, c)
            case "clamp":
                b, c = self._partner(a, depth), self._partner(a, depth)
                return _each("T.clamp({}, {}, {})", a.dtype, lambda x, y, z: min(max(x, y), z), a, b, c)
            case "index" if None not in a.values:
                found = dict(enumerate(self._table))
                return self._converted(_each("table[{}]", "int64", lambda at: found.get(at, 0), a), a.dtype)
            case "from float":
                source = self._pick(("float32", "float64"))
                special = [math.nan, math.inf, -math.inf, -0.0, -0.75, 0.75, 1e30, -1e30]
                values = [
                    rounded(self._edge(self._pick((a.dtype, "int64"))), source) for _ in range(ROWS - 8)
                ]
                column = self._input(source, values + special)
                return _each(f"T.{a.dtype}({{}})", a.dtype, lambda x: truncated(x, a.dtype), column)
        return self._converted(self._constant(), a.dtype) if a.dtype[-2:] == "64" else a

    def _constant(self) -> Number:
        """The bits of a float64 that holds a constant, which a second rounding would change."""
        dtype = self._pick(list(FORMATS))
        _, digits, least, largest = FORMATS[dtype]
        exponent = self._pick((0, -3, 5, least, least - 2, largest.bit_length() - 1, 60))
        tie = 2 * self._random.randrange(1 << digits - 1, 1 << digits) + 1
        nudged = Fraction(tie, 1 << digits) + Fraction(self._pick((0, 1, -1)), 1 << self._pick((30, 50, 58)))
        exact = nudged * Fraction(2) ** min(exponent, 1000) * self._pick((1, -1))
        literal = int(exact) if exponent == 60 else self._pick((float(exact), float(exact), -0.0, 0.1))
        text, values = f"T.cast({literal!r}, '{dtype}')", [rounded(literal, dtype)] * ROWS
        if self._random.random() < 0.4:
            choices = (
                "T.if_then_else(row % 2, {}, 0.1)",
                "({} if row % 2 else 0.1)",
                "(row % 2 and {} or 0.1)",
            )
            text = self._pick(choices).format(float(exact))
            values = [0.1, float(exact)] * (ROWS // 2)
        return Number(f"T.reinterpret(T.float64({text}), 'int64')", "int64", list(map(_bits_of, values)))

    def _loop(self) -> Number:
        """A hash of the values that a loop takes, whose bounds lie anywhere and whose step has any sign."""
        dtype = self._pick(("int32", "int32", "int64", "int64", "int8", "uint32"))
        (low, high), fixed = limits(dtype), self._pick((None, None, 1, -1, self._edge(dtype) or 5))
        starts = [self._edge(dtype) for _ in range(ROWS)]
        steps = [fixed or self._edge(dtype) for _ in starts]
        ends = (
            a + s * self._random.randint(-1, 4) + self._pick((0, 1, -1))
            for a, s in zip(starts, steps, strict=True)
        )
        stops = [min(max(end, low), high) for end in ends]
        bounds = [self._input(dtype, column).text for column in (starts, stops)]
        bounds.append(str(fixed) if fixed else self._input(dtype, steps).text)
        name = f"v{len(self._lines)}"
        self._lines += [
            f"{name} = T.alloc_var('uint64')",
            f"for i in T.serial({', '.join(bounds)}):",
            f"    {name} = {name} * 31 + T.uint64(i) + 1",
        ]
        runs = [range(*row)[::-1] if row[2] else () for row in zip(starts, stops, steps, strict=True)]
        hashes = [sum((i + 1) * 31**age for age, i in enumerate(run)) % 2**64 for run in runs]
        return Number(name, "uint64", hashes)


def _each(text: str, dtype: str, function, *operands: Number, wraps: bool = False) -> Number:
    def value(row: tuple) -> int | None:
        if None in row:
            return None
        held = wrapped(exact := function(*row), dtype)
        return held if wraps or held == exact or dtype not in INDEX_TYPES else None

    rows = zip(*(operand.values for operand in operands), strict=True)
    return Number(text.format(*(operand.text for operand in operands)), dtype, list(map(value, rows)))
