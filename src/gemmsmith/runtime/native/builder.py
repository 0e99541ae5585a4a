"""Writes one function with `llvmlite.ir`, through Python's operators and `with` blocks.

Mutable values live in stack slots, which LLVM turns into registers. Offsets count bytes, and no access
assumes alignment.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

ENTRY = "kernel"


class Type(NamedTuple):
    """A scalar, or with `lanes` a vector. `kind` is "i", "f" or "p", for a pointer."""

    kind: str
    bits: int
    lanes: int | None = None

    @property
    def size(self) -> int:
        return self.bits * (self.lanes or 1) // 8

    def vector(self, lanes: int | None) -> Type:
        return Type(self.kind, self.bits, lanes)


BOOL, INT8, INT16, INT32, INDEX = (Type("i", bits) for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE = (Type("f", bits) for bits in (16, 32, 64))
POINTER = Type("p", 64)
REAL_OF_SIZE = {4: FLOAT, 8: DOUBLE}


class Value:
    """A value of the function. Integers compare as signed, and divide and shift as unsigned."""

    __slots__ = ("code", "node", "type")

    def __init__(self, code: Builder, type: Type, node: Any) -> None:
        self.code, self.type, self.node = code, type, node

    def __add__(self, other: Operand) -> Value:
        if self.type != POINTER:
            return self._arithmetic("add", other)
        code = self.code
        offset = [code.typed(other, INDEX).node]
        return Value(code, POINTER, code.ir.gep(self.node, offset, source_etype=code.lowered(INT8)))

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", other)

    def __neg__(self) -> Value:
        return Value(self.code, self.type, self._instruction("neg")(self.node))

    def __floordiv__(self, other: Operand) -> Value:
        return self.apply("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self.apply("urem", other)

    def __and__(self, other: Operand) -> Value:
        return self.apply("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("or_", other)

    def __xor__(self, other: Operand) -> Value:
        return self.apply("xor", other)

    def __invert__(self) -> Value:
        return Value(self.code, self.type, self.code.ir.not_(self.node))

    def __lshift__(self, other: Operand) -> Value:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.apply("lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __bool__(self) -> bool:
        raise TypeError("a generated value is known only when the code runs")

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def apply(self, operation: str, other: Operand) -> Value:
        """A binary instruction, by its name in `llvmlite.ir.IRBuilder`."""
        code = self.code
        return Value(
            code, self.type, getattr(code.ir, operation)(self.node, code.typed(other, self.type).node)
        )

    def cast(self, operation: str, element: Type) -> Value:
        """Converts each lane."""
        code, type = self.code, element.vector(self.type.lanes)
        if type == self.type:
            return self
        return Value(code, type, getattr(code.ir, operation)(self.node, code.lowered(type)))

    def viewed(self, element: Type) -> Value:
        """The same bits, as a vector of other elements."""
        code, type = self.code, element.vector(self.type.size // element.size)
        return Value(code, type, code.ir.bitcast(self.node, code.lowered(type)))

    def lane(self, index: int) -> Value:
        code = self.code
        node = code.ir.extract_element(self.node, code.constant(INT32, index).node)
        return Value(code, self.type.vector(None), node)

    def shuffled(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Picks `lanes` out of this vector and the second, laid end to end."""
        code, other = self.code, self if second is None else second
        mask = code.constant(INT32.vector(len(lanes)), list(lanes))
        node = code.ir.shuffle_vector(self.node, other.node, mask.node)
        return Value(code, self.type.vector(len(lanes)), node)

    def splat(self, lanes: int) -> Value:
        return self.code.vector([self]).shuffled([0] * lanes)

    def pinned(self) -> Value:
        """The same value, which LLVM must compute here and may assume nothing about. A vector needs x86."""
        code, type = self.code, self.code.function_type(self.type, [self.type])
        registers = "=v,0" if self.type.lanes else "=r,0"
        return Value(code, self.type, code.ir.asm(type, "", registers, [self.node], True))

    def round_up(self, multiple: Operand) -> Value:
        return (self + multiple - 1) // multiple * multiple

    def _instruction(self, name: str) -> Any:
        return getattr(self.code.ir, "f" * (self.type.kind == "f") + name)

    def _arithmetic(self, name: str, other: Operand) -> Value:
        code = self.code
        return Value(code, self.type, self._instruction(name)(self.node, code.typed(other, self.type).node))

    def _compare(self, relation: str, other: Operand) -> Value:
        code = self.code
        compare = code.ir.fcmp_ordered if self.type.kind == "f" else code.ir.icmp_signed
        node = compare(relation, self.node, code.typed(other, self.type).node)
        return Value(code, BOOL.vector(self.type.lanes), node)


# A number takes the type of the value beside it.
Operand = Value | int | float


class Variable(NamedTuple):
    type: Type
    slot: Value

    def get(self) -> Value:
        return self.slot.code.load(self.type, self.slot)

    def set(self, value: Value) -> None:
        self.slot.code.store(value, self.slot)


class Builder:
    """The function `ENTRY` of a new module. It returns the integer in `result`, which starts as zero."""

    def __init__(self, signature: Sequence[Type]) -> None:
        from llvmlite import ir

        self._llvm, self.module = ir, ir.Module()
        function = ir.Function(self.module, self.function_type(INDEX, signature), ENTRY)
        # Without the second, LLVM may split 512-bit vectors in two. llvmlite admits no quoted attribute.
        set.update(function.attributes, ["nounwind", '"min-legal-vector-width"="512"'])
        self._slots = ir.IRBuilder(function.append_basic_block())
        self._first = function.append_basic_block()
        self.ir = ir.IRBuilder(self._first)
        self.parameters = [Value(self, *pair) for pair in zip(signature, function.args, strict=True)]
        self.result = self.variable(self.index(0))

    def finish(self) -> str:
        """The module's assembly."""
        self.ir.ret(self.result.get().node)
        self._slots.branch(self._first)
        return str(self.module)

    def lowered(self, type: Type) -> Any:
        ir = self._llvm
        if type.kind == "f":
            element = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}[type.bits]()
        else:
            element = ir.PointerType() if type.kind == "p" else ir.IntType(type.bits)
        return element if type.lanes is None else ir.VectorType(element, type.lanes)

    def constant(self, type: Type, value: float | Sequence[float]) -> Value:
        return Value(self, type, self._llvm.Constant(self.lowered(type), value or None))

    def index(self, value: int) -> Value:
        return self.constant(INDEX, value)

    def typed(self, value: Operand, type: Type) -> Value:
        return value if isinstance(value, Value) else self.constant(type, value)

    def slot(self, size: int, alignment: int = 64) -> Value:
        """Bytes on the stack."""
        node = self._slots.alloca(self._llvm.ArrayType(self.lowered(INT8), size))
        node.align, node.type = alignment, self.lowered(POINTER)
        return Value(self, POINTER, node)

    def variable(self, initial: Value) -> Variable:
        node = self._slots.alloca(self.lowered(initial.type))
        # llvmlite 0.45 would write a pointer to a pointer as `ptr*`, which LLVM refuses.
        node.type = self.lowered(POINTER)
        variable = Variable(initial.type, Value(self, POINTER, node))
        variable.set(initial)
        return variable

    def load(self, type: Type, pointer: Value) -> Value:
        return Value(self, type, self.ir.load(pointer.node, align=1, typ=self.lowered(type)))

    def store(self, value: Value, pointer: Value) -> None:
        self.ir.store(value.node, pointer.node, align=1)

    def integers(self, pointer: Value, count: int) -> list[Value]:
        """The first entries of a table of 64-bit integers."""
        return [self.load(INDEX, pointer + 8 * entry) for entry in range(count)]

    def gather(self, type: Type, pointer: Value, stride: Value | int) -> Value:
        element = type.vector(None)
        return self.vector([self.load(element, pointer + stride * lane) for lane in range(type.lanes or 1)])

    def take_next(self, counter: Value) -> Value:
        """Increments a counter that threads share, and gives its earlier value."""
        return Value(self, INDEX, self.ir.atomic_rmw("add", counter.node, self.index(1).node, "monotonic"))

    def prefetch(self, pointer: Value, level: int = 1) -> None:
        """Into that level of cache. Any address is allowed."""
        flags = (self.constant(INT32, flag) for flag in (0, 4 - level, 1))
        self.intrinsic("llvm.prefetch.p0", None, pointer, *flags)

    def copy(self, source: Value, target: Value, size: Value) -> None:
        self.intrinsic("llvm.memcpy.p0.p0.i64", None, target, source, size, self.constant(BOOL, 0))

    def clear(self, target: Value, size: Value | int) -> None:
        arguments = self.constant(INT8, 0), self.typed(size, INDEX), self.constant(BOOL, 0)
        self.intrinsic("llvm.memset.p0.i64", None, target, *arguments)

    def select(self, condition: Value, chosen: Value, otherwise: Operand) -> Value:
        node = self.ir.select(condition.node, chosen.node, self.typed(otherwise, chosen.type).node)
        return Value(self, chosen.type, node)

    def minimum(self, left: Value, right: Operand) -> Value:
        return self.select(left < right, left, right)

    def maximum(self, left: Value, right: Operand) -> Value:
        return self.select(left > right, left, right)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        """Of vectors. Fused wherever the processor can, alike in every lane."""
        if left.type.kind != "f":
            return left * right + addend
        return self.overloaded("fmuladd", left, right, addend)

    def vector(self, scalars: Sequence[Value]) -> Value:
        type = scalars[0].type.vector(len(scalars))
        node = self.constant(type, 0).node
        for lane, scalar in enumerate(scalars):
            node = self.ir.insert_element(node, scalar.node, self.constant(INT32, lane).node)
        return Value(self, type, node)

    def overloaded(self, name: str, *arguments: Value) -> Value:
        """One of LLVM's portable intrinsics on vectors of one type."""
        type = arguments[0].type
        return self.intrinsic(f"llvm.{name}.v{type.lanes}{type.kind}{type.bits}", type, *arguments)

    def intrinsic(self, name: str, result: Type | None, *arguments: Value) -> Value:
        declared = self.module.globals.get(name) or self._llvm.Function(
            self.module, self.function_type(result, [each.type for each in arguments]), name
        )
        return Value(self, result or BOOL, self.ir.call(declared, [each.node for each in arguments]))

    def call(self, address: Value, *arguments: Value | int) -> Value:
        """Another generated function."""
        values = [self.typed(each, INDEX) for each in arguments]
        type = self.function_type(INDEX, [each.type for each in values])
        function = self.ir.inttoptr(address.node, type.as_pointer())
        return Value(self, INDEX, self.ir.call(function, [each.node for each in values]))

    @contextmanager
    def when(self, condition: Value, *, likely: bool | None = None) -> Iterator[None]:
        with self.ir.if_then(condition.node, likely):
            yield

    @contextmanager
    def while_below(self, counter: Variable, stop: Value | int) -> Iterator[Value]:
        """Repeats the block, which must advance `counter`, and gives it the counter's value."""
        test, body, end = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        value = counter.get()
        self.ir.cbranch((value < stop).node, body, end)
        self.ir.position_at_end(body)
        yield value
        self.ir.branch(test)
        self.ir.position_at_end(end)

    @contextmanager
    def loop(self, stop: Value | int, step: Value | int = 1, start: Value | int = 0) -> Iterator[Value]:
        """`for index in range(start, stop, step)`."""
        counter = self.variable(self.typed(start, INDEX))
        with self.while_below(counter, stop) as index:
            yield index
            following = self.ir.add(index.node, self.typed(step, INDEX).node, flags=["nsw"])
            counter.set(Value(self, INDEX, following))

    def function_type(self, result: Type | None, parameters: Sequence[Type]) -> Any:
        returned = self._llvm.VoidType() if result is None else self.lowered(result)
        return self._llvm.FunctionType(returned, [self.lowered(each) for each in parameters])
