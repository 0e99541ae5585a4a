"""An elementwise function as a plain value, which can be hashed, printed and run on any kind of number.

| Operator | Meaning |
|---|---|
| `add sub mul div neg abs pow conj` | as in Python |
| `exp exp2 log log2 sqrt rsqrt sigmoid tanh erf sin cos floor ceil` | as their names say |
| `normal_cdf` | the standard normal distribution's probability below the operand |
| `maximum minimum` | a NaN on either side wins |
| `lt le eq ne`, `and or not` | give 1 or 0, and take anything but 0 as true |
| `where` | the second operand where the first is true, and otherwise the third |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

V = TypeVar("V")

# Those that mean something for complex numbers.
COMPLEX_OPERATORS = frozenset({"add", "sub", "mul", "div", "neg", "conj", "exp"})


class Step(NamedTuple):
    # "constant" has no operands.
    operator: str
    # The numbers of earlier values.
    operands: tuple[int, ...] = ()
    # As text, in which NaN equals itself and the two zeros differ.
    constant: str = ""

    @property
    def number(self) -> float | complex:
        return complex(self.constant) if "j" in self.constant else float(self.constant)


class Formula(NamedTuple):
    """Values are numbered: first the inputs, and then one for each step."""

    inputs: int = 1
    steps: tuple[Step, ...] = ()
    result: int = 0

    def values(
        self, inputs: Sequence[V], constant: Callable[[float | complex], V], apply: Callable[..., V]
    ) -> list[V]:
        """Every value, by its number. `apply` takes an operator's name and its operands."""
        values = list(inputs)
        for step in self.steps:
            operands = [values[number] for number in step.operands]
            values.append(apply(step.operator, *operands) if operands else constant(step.number))
        return values

    def run(
        self, inputs: Sequence[V], constant: Callable[[float | complex], V], apply: Callable[..., V]
    ) -> V:
        return self.values(inputs, constant, apply)[self.result]

    def then(self, operator: str) -> Formula:
        """With one more operation on the result."""
        steps = (*self.steps, Step(operator, (self.result,)))
        return Formula(self.inputs, steps, self.inputs + len(self.steps))

    def __repr__(self) -> str:
        """Equal just when the formulas are, in any process: `(x0) -> x2; x1 = 0.0; x2 = maximum(x0, x1)`."""

        def listed(numbers: Sequence[int]) -> str:
            return f"({', '.join(f'x{number}' for number in numbers)})"

        lines = (
            f"x{number} = {step.constant or step.operator + listed(step.operands)}"
            for number, step in enumerate(self.steps, self.inputs)
        )
        return "; ".join([f"{listed(range(self.inputs))} -> x{self.result}", *lines])
