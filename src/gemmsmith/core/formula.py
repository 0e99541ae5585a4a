"""An elementwise function as a plain value, which can be hashed, printed and run on any kind of number.

| Operator | Meaning |
|---|---|
| `add sub mul div floordiv mod neg abs pow conj real imag` | as in NumPy |
| `exp exp2 log log2 sqrt rsqrt sigmoid tanh erf sin cos floor ceil` | as their names say |
| `normal_cdf` | the standard normal distribution's probability below the operand |
| `maximum minimum` | a NaN on either side wins |
| `lt le eq ne`, `and or not` | give 1 or 0, and take anything but 0 as true |
| `where` | the second operand where the first is true, and otherwise the third |
| `INTEGER_OPERATORS` | the same in int64, where `and or xor` are bitwise; no divisor is zero |

Each step converts its operands to its own type: int64, or the floating type that the formula is run in.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import and_, or_, xor
from typing import Any, Literal, NamedTuple, TypeVar

V = TypeVar("V")

INTEGER_OPERATORS = frozenset(
    f"int_{name}"
    for names in ("add sub mul floordiv mod maximum minimum", "lt le eq ne and or xor where")
    for name in names.split()
)
# Those that turn a complex number into a real one, and the others that take complex numbers.
REAL_MAKERS = frozenset({"real", "imag", "abs"})
COMPLEX_OPERATORS = frozenset({"add", "sub", "mul", "div", "neg", "conj", "exp"}) | INTEGER_OPERATORS


def integer_table(floating: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """The functions of `INTEGER_OPERATORS`, from a library's functions that take any type."""
    table = {**floating, "and": and_, "or": or_, "xor": xor}
    return {name: table[name.removeprefix("int_")] for name in INTEGER_OPERATORS}


class Step(NamedTuple):
    # "constant" has no operands.
    operator: str
    # The numbers of earlier values.
    operands: tuple[int, ...] = ()
    # As text, in which NaN equals itself and the two zeros differ.
    constant: str = ""

    @property
    def number(self) -> int | float | complex:
        if self.constant.lstrip("-").isdigit():
            return int(self.constant)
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

    def compute(
        self,
        inputs: Sequence[Any],
        apply: Callable[..., V],
        floating: Callable[[Any], V],
        integer: Callable[[Any], V],
        real: Callable[[Any], V] | None = None,
    ) -> V:
        """Runs it with the conversions of each step, which also get Python's numbers.

        If `floating` gives complex numbers, `real` is the conversion for the steps that have none.
        """
        are_real = self.are_real if real else ()
        steps = ((number, x) for number, x in enumerate(self.steps, self.inputs) if x.operands)

        def step(operator: str, *operands: Any) -> V:
            before = after = integer if operator in INTEGER_OPERATORS else floating
            if real is not None:
                number, own = next(steps)
                if are_real[number] and operator not in INTEGER_OPERATORS:
                    before, after = real if all(are_real[x] for x in own.operands) else floating, real
            return after(apply(operator, *[before(operand) for operand in operands]))

        exact = self.integer_inputs
        inputs = [x if number in exact else floating(x) for number, x in enumerate(inputs)]
        return floating(self.run(inputs, lambda number: number, step))

    @property
    def integer_inputs(self) -> set[int]:
        """Those that an integer step reads, and that must therefore not be rounded on the way here."""
        steps = [step for step in self.steps if step.operator in INTEGER_OPERATORS]
        return {number for step in steps for number in step.operands if number < self.inputs}

    @property
    def are_real(self) -> list[bool]:
        """For each value, whether it is real even if the inputs are complex."""
        found = [False] * self.inputs
        for operator, operands, constant in self.steps:
            takes_any = operator in REAL_MAKERS or operator in INTEGER_OPERATORS
            found.append(takes_any or ("j" not in constant and all(found[number] for number in operands)))
        return found

    @property
    def makes_real(self) -> bool:
        """Whether it turns complex inputs into a real result, by `real`, `imag` or `abs`."""
        return self.are_real[self.result] and any(x.operator in REAL_MAKERS for x in self.pruned().steps)

    def pruned(self) -> Formula:
        """Without the steps that the result does not use."""
        numbered = list(enumerate(self.steps, self.inputs))
        used = {self.result, *range(self.inputs)}
        for number, step in numbered[::-1]:
            if number in used:
                used.update(step.operands)
        renumbered = {old: new for new, old in enumerate(sorted(used))}
        steps = (
            step._replace(operands=tuple(renumbered[operand] for operand in step.operands))
            for number, step in numbered
            if number in used
        )
        return Formula(self.inputs, tuple(steps), renumbered[self.result])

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


ONE = Formula(1, (Step("constant", (), "1"),), 1)
SUM = Formula(2, (Step("add", (0, 1)),), 2)

Reduction = Literal["sum", "max", "min", "absmax", "logsumexp", "argmax", "argmin"]
INDICES = ("argmax", "argmin")
# The rows of a softmax's matrix are filled up to a multiple of this, so that any vocabulary is aligned.
ROW_PADDING = 64


class Output(NamedTuple):
    """One result of an epilogue: a matrix, or its reduction along the axis -1, -2, or with None both."""

    function: Formula
    reduction: Reduction | None = None
    axis: int | None = None


class Outputs(NamedTuple):
    """An epilogue that returns a tuple or a reduction. Its formulas all take the same `inputs`.

    The layers' calls may have a second product, whose sum is the last input. It is that of the terms `a2` and
    `b2`, or of one of them with the first product's other factor, and may be rounded to the result's type.

    They may also ask for the softmax of one matrix's rows, whose one argument is a column of labels. All
    parts then have a function of the sum alone, which gives a logit and never falls. The matrix may have a
    multiple of it, and is scaled alike. In their order:

    | Reduction | Output |
    |---|---|
    | `logsumexp` | That less the label's logit: the cross-entropy |
    | None, if wanted | Its derivative by each sum, with undefined columns up to a multiple of `ROW_PADDING` |
    | `sum`, if wanted | What each row of that derivative must still be divided by, which spares a pass |
    """

    inputs: int
    parts: tuple[Output, ...]
    is_tuple: bool = True
    # Whether the sums may be rounded to the first matrix's type before the formulas get them.
    may_round: bool = False
    is_softmax: bool = False
    # For a ragged M that is not empty: whether `b` is two matrices side by side, of which the second's sum is
    # the last input; and the function of a matrix that lies to the right of the first output, in its array.
    has_halves: bool = False
    beside: Formula | None = None
