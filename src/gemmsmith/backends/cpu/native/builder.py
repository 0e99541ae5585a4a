"""Writes one function as LLVM IR text. Mutable values live in stack slots, which become registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple


class Type(NamedTuple):
    element: str
    lanes: int | None = None

    def __str__(self) -> str:
        return self.element if self.lanes is None else f"<{self.lanes} x {self.element}>"

    def vector(self, lanes: int) -> Type:
        return Type(self.element, lanes)


BOOL, INT8, INT16, INT32, INDEX, POINTER = map(Type, ("i1", "i8", "i16", "i32", "i64", "ptr"))
HALF, FLOAT, DOUBLE = map(Type, ("half", "float", "double"))
REAL_OF_SIZE = {4: FLOAT, 8: DOUBLE}


class Value(NamedTuple):
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def zero(type: Type) -> Value:
    return Value(type, "zeroinitializer")


def _typed(value: Value | int, type: Type = INDEX) -> Value:
    return Value(type, str(value)) if isinstance(value, int) else value


class Variable(NamedTuple):
    code: Builder
    type: Type
    slot: Value

    def get(self) -> Value:
        return self.code.load(self.type, self.slot)

    def set(self, value: Value) -> None:
        self.code.store(value, self.slot)


class Builder:
    """The function `kernel`, which returns nothing. Offsets count bytes, and no access assumes alignment."""

    def __init__(self) -> None:
        self.parameters: list[Value] = []
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._numbers = itertools.count()

    def text(self) -> str:
        header = f"define void @kernel({', '.join(map(str, self.parameters))}) nounwind #0 {{"
        # Without the attribute, LLVM may split 512-bit vectors in two.
        attributes = 'attributes #0 = { "min-legal-vector-width"="512" }'
        body = [*self._slots, *self._lines, "ret void"]
        return "\n".join([*sorted(self._declarations), header, *body, "}", attributes])

    def parameter(self, type: Type) -> Value:
        self.parameters.append(self._fresh(type))
        return self.parameters[-1]

    def slot(self, type: Type) -> Value:
        pointer = self._fresh(POINTER)
        self._slots.append(f"{pointer.name} = alloca {type}")
        return pointer

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self, initial.type, self.slot(initial.type))
        variable.set(initial)
        return variable

    def offset(self, pointer: Value, count: Value | int, stride: Value | int = 1) -> Value:
        return self._emit(POINTER, f"getelementptr i8, {pointer}, {self.apply('mul', _typed(count), stride)}")

    def load(self, type: Type, pointer: Value) -> Value:
        return self._emit(type, f"load {type}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value) -> None:
        self._lines.append(f"store {value}, {pointer}, align 1")

    def apply(self, operation: str, left: Value, right: Value | int) -> Value:
        return self._emit(left.type, f"{operation} {left}, {_typed(right, left.type).name}")

    def compare(self, predicate: str, left: Value, right: Value | int) -> Value:
        return self._emit(BOOL, f"{predicate} {left}, {_typed(right, left.type).name}")

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        return self._emit(chosen.type, f"select {condition}, {chosen}, {otherwise}")

    def minimum(self, left: Value, right: Value | int) -> Value:
        return self.select(self.compare("icmp slt", left, right), left, _typed(right, left.type))

    def cast(self, operation: str, value: Value, type: Type) -> Value:
        return value if value.type == type else self._emit(type, f"{operation} {value} to {type}")

    def negate(self, value: Value) -> Value:
        return self._emit(value.type, f"fneg {value}")

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        """Of vectors. Fused wherever the processor can, alike in every lane."""
        type = left.type
        name = f"@llvm.fmuladd.v{type.lanes}f{32 if type.element == FLOAT.element else 64}"
        self._declarations.add(f"declare {type} {name}({type}, {type}, {type})")
        return self._emit(type, f"call {type} {name}({left}, {right}, {addend})")

    def vector(self, scalars: Sequence[Value]) -> Value:
        vector = zero(scalars[0].type.vector(len(scalars)))
        for lane, scalar in enumerate(scalars):
            vector = self._emit(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def lane(self, vector: Value, lane: int) -> Value:
        return self._emit(Type(vector.type.element), f"extractelement {vector}, i32 {lane}")

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Picks `lanes` out of the two vectors laid end to end."""
        mask = f"{INT32.vector(len(lanes))} <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self._emit(first.type.vector(len(lanes)), f"shufflevector {first}, {second}, {mask}")

    def splat(self, scalar: Value, lanes: int) -> Value:
        single = self.vector([scalar])
        return self.shuffle(single, single, [0] * lanes)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, end = self._label(), self._label()
        self._lines += [f"br {condition}, label %{body}, label %{end}", f"{body}:"]
        yield
        self._lines += [f"br label %{end}", f"{end}:"]

    @contextmanager
    def while_below(self, counter: Variable, stop: Value | int) -> Iterator[Value]:
        """Repeats the block, which must advance `counter`, and gives it the counter's value."""
        test = self._label()
        self._lines += [f"br label %{test}", f"{test}:"]
        value = counter.get()
        with self.when(self.compare("icmp slt", value, stop)):
            yield value
            self._lines += [f"br label %{test}", f"{self._label()}:"]

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for index in range(0, stop, step)`."""
        counter = self.variable(zero(INDEX))
        with self.while_below(counter, stop) as index:
            yield index
            counter.set(self.apply("add nsw", index, step))

    def _label(self) -> str:
        return f"block{next(self._numbers)}"

    def _fresh(self, type: Type) -> Value:
        return Value(type, f"%v{next(self._numbers)}")

    def _emit(self, type: Type, instruction: str) -> Value:
        value = self._fresh(type)
        self._lines.append(f"{value.name} = {instruction}")
        return value
