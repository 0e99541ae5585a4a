"""Recognises an epilogue in a record of the first release, which traced every operation as one on floats."""

from __future__ import annotations

from typing import Any

from gemmsmith.core.formula import Formula, Step
from gemmsmith.dispatch.tuning.keys import Key


def respelt(key: Key, stored: Key) -> Key:
    """`key` with the stored function, if that is the same epilogue in the older spelling."""
    if "function" not in key or key["function"] == stored.get("function"):
        return key
    terms = _Terms()
    try:
        is_same = terms.of(key["function"]) == terms.of(stored["function"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        # It comes from a file.
        return key
    # An integer sum may now be finished in float64, which keeps its remainders exact.
    is_widened = key["scalar_type"] == "float64" and "int" in key["accumulator"]
    names = ("function", "scalar_type") if is_widened else ("function",)
    return key | {name: stored.get(name) for name in names} if is_same else key


class _Terms:
    """Numbers the values of formulas, alike where they differ only in what keeps integers exact."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._terms: list[tuple[Any, ...]] = []
        # The tests that keep a divisor from being zero.
        self._guards: set[int] = set()

    def of(self, function: Any) -> tuple[int, int]:
        """The count of inputs, and the number of the result."""
        inputs, steps, result = function
        # No call has so many, and a damaged count must not fill the memory.
        given = [self._number("input", place) for place in range(min(inputs, 1024))]
        formula = Formula(inputs, tuple(Step(*step) for step in steps), result)
        return inputs, formula.run(given, self._constant, self._apply)

    def _number(self, *term: Any) -> int:
        if term not in self._numbers:
            self._numbers[term] = len(self._terms)
            self._terms.append(term)
        return self._numbers[term]

    def _constant(self, number: float | complex) -> int:
        return self._number("constant", repr(complex(number)))

    def _apply(self, operator: str, *operands: int) -> Any:
        apply, zero = self._apply, self._constant(0)
        term: list[Any] = [operator.removeprefix("int_"), *operands]
        match term:
            case "floordiv", x, y:
                return apply("floor", apply("div", x, y))
            case "mod", x, y:
                return apply("sub", x, apply("mul", apply("floordiv", x, y), y))
            case "sqrt", x:
                return apply("pow", x, self._constant(0.5))
            case "neg", x:
                return apply("sub", zero, x)
            case "abs", x:
                return apply("maximum", x, apply("neg", x))
            case "add", x, y if y == zero:
                return x
            case "add", x, y if self._terms[y] == ("eq", x, zero):
                self._guards.add(y)
                return x
            case "where", test, x, y if test in self._guards and x == zero:
                return y
            case "where", test, x, y if self._terms[test][::2] == ("ne", zero):
                return apply("where", self._terms[test][1], x, y)
            case "where", test, x, _ if self._terms[test][::2] == ("lt", self._constant(2**53)):
                return x
        return self._number(*term)
