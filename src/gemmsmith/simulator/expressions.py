"""Operators and expressions, as closures over the lanes of a warp."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.ir import machine
from gemmsmith.ir.expr import COMPARISONS, STORAGE_TYPES, Const, Expr, Op, Var
from gemmsmith.simulator import formats, lanes, registers
from gemmsmith.simulator.lanes import ALL, Array, Value
from gemmsmith.simulator.state import Warp

# Each operator of `ir.expr` as a function of values across lanes.

Function = Callable[..., Value]


def _either(on_scalars: Function, on_arrays: Function) -> Function:
    return lambda a, b: (
        on_arrays(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else on_scalars(a, b)
    )


def _in_float64(function: Function) -> Function:
    return lambda *values: function(*(value.astype(np.float64) for value in values)).astype(values[0].dtype)


def _flushing(function: Function) -> Function:
    return lambda value: formats.flushed(function(formats.flushed(value)))


def _extreme(pick: Function, join_bits: Function) -> Function:
    """Zero is greater than minus zero on a GPU, where NumPy may give either."""

    def extreme(a: Array, b: Array) -> Value:
        bits = f"u{a.itemsize}"
        return np.where(a == b, join_bits(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return extreme


_COMMON: dict[str, Function] = {name: getattr(python, name) for name in ("add", "sub", "mul", "neg", "abs")}
_COMMON |= {name: getattr(python, name) for name in COMPARISONS}
_INTEGER: dict[str, Function] = _COMMON | {
    "and": python.and_,
    "or": python.or_,
    "xor": python.xor,
    "not": python.invert,
    "floordiv": _either(lambda a, b: a // b if b else 0, python.floordiv),
    "ceildiv": _either(lambda a, b: -(-a // b) if b else 0, lambda a, b: a // b + (a % b != 0)),
    "mod": _either(lambda a, b: a % (b or 1), python.mod),
    # NumPy too shifts everything out if the distance is negative or too long.
    "shl": _either(lambda a, b: a << (b if 0 <= b < 64 else 64), python.lshift),
    "shr": _either(lambda a, b: a >> (b if 0 <= b < 64 else 64), python.rshift),
    "min": _either(min, np.minimum),
    "max": _either(max, np.maximum),
}
_FLOAT: dict[str, Function] = _COMMON | {
    "div": python.truediv,
    "min": _extreme(np.fmin, np.bitwise_or),
    "max": _extreme(np.fmax, np.bitwise_and),
    "fma": formats.fma,
    "sqrt": np.sqrt,
    "fmod": np.fmod,
    "floor": np.floor,
    "ceil": np.ceil,
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "erf": _in_float64(np.vectorize(math.erf)),
    "fast_exp2": _flushing(_in_float64(np.exp2)),
    "fast_reciprocal": _flushing(np.reciprocal),
    "pow": _in_float64(np.power),
    **{name: _in_float64(getattr(np, name)) for name in ("exp", "exp2", "log", "log2", "tanh", "sin", "cos")},
}

# On the halves of pairs as float64, in which their products are exact.
_PAIR: dict[str, Function] = {
    **{name: _FLOAT[name] for name in ("mul", "neg", "abs", "min", "max")},
    "add": formats.sum_to_odd,
    "sub": lambda a, b: formats.sum_to_odd(a, -b),
    "fma": lambda a, b, c: formats.sum_to_odd(a * b, c),
}


def _on_halves(function: Function, half: DType) -> Function:
    def halves(words: Array) -> Array:
        bits = np.ascontiguousarray(words)[..., None].view(formats.storage(half))
        return formats.widen(bits, half).astype(np.float64)

    def on_words(*words: Array) -> Array:
        rounded = formats.cast(function(*map(halves, words)), dtypes.float64, half)
        return np.ascontiguousarray(rounded).view(np.uint32)[..., 0]

    return on_words


def _lop3(a: Array, b: Array, c: Array, table: Array) -> Value:
    """The union of the table's minterms."""
    result = a & 0
    for term in range(8):
        minterm = (a if term & 4 else ~a) & (b if term & 2 else ~b) & (c if term & 1 else ~c)
        result = result | minterm * (table >> term & 1)
    return result


def _dp4a(a: Array, b: Array, total: Array) -> Value:
    for shift in range(0, 32, 8):
        x, y = ((word >> shift).astype(np.int8).astype(np.int32) for word in (a, b))
        total = total + (x * y).astype(np.uint32)
    return total


def _prmt(a: Array, b: Array, selector: Array) -> Value:
    result = a & 0
    for place in range(4):
        nibble = selector >> 4 * place
        byte = np.where(nibble & 4, b, a) >> 8 * (nibble & 3) & 0xFF
        result = result | np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def host_constant(value: int | float, dtype: DType) -> Value:
    """A number from the host as a value that every lane holds."""
    if dtype in STORAGE_TYPES:
        return formats.cast(np.array([value], np.float64), dtypes.float64, dtype)
    if dtype.is_float:
        return np.array([value], formats.storage(dtype))
    return bool(value) if dtype is dtypes.bool_ else _wrapping(int, dtype)(value)


@cache
def function_for(operator: str, result: DType, source: DType) -> Function:
    """The function for `operator`, whose first operand has type `source`."""
    held = formats.storage(result)
    match operator:
        case "select":
            return lambda test, a, b: (
                np.where(test, np.asarray(a, held), np.asarray(b, held))
                if isinstance(test, np.ndarray)
                else (a if test else b)
            )
        case "cast" if source.is_integer and result.is_integer:
            return _wrapping(lambda a: a.astype(held) if isinstance(a, np.ndarray) else a, result)
        case "cast":
            return _on_arrays(lambda a: formats.cast(a, source, result), result, source)
        case "bitcast" if source.itemsize == result.itemsize:
            return _on_arrays(lambda a: a.view(held), result, source)
        case "pack":
            return _on_arrays(_pack, result, source)
        case "extract":
            return _on_arrays(
                lambda word, place: (word >> place * result.bits).astype(f"u{held.itemsize}").view(held),
                result,
                source,
            )
        case "not" if source is dtypes.bool_:
            return lambda a: a ^ True
        case "lop3" | "prmt" | "dp4a":
            on_words: dict[str, Function] = {"lop3": _lop3, "prmt": _prmt, "dp4a": _dp4a}
            return _on_arrays(on_words[operator], result, source)
        case _ if source.is_pair and operator in _PAIR:
            return _on_arrays(_on_halves(_PAIR[operator], dtypes.HALVES[source]), result, source)
    table = _FLOAT if source.is_float else _INTEGER
    if operator not in table or source in STORAGE_TYPES or source.is_pair:
        raise SimulationError(f"there is no operator `{operator}` from {source} to {result}")
    if source.is_float:
        return _on_arrays(table[operator], result, source) if operator in COMPARISONS else table[operator]
    return _wrapping(table[operator], result) if result.is_integer else table[operator]


def _wrapping(exact: Function, dtype: DType) -> Function:
    """Makes Python's integers overflow as NumPy's and the hardware's do."""
    span = 1 << dtype.bits
    low = -span // 2 if dtype.kind == "int" else 0

    def wrapped(*values: Value) -> Value:
        result = exact(*values)
        return (result - low) % span + low if type(result) is int else result

    return wrapped


def _on_arrays(compute: Function, result: DType, source: DType) -> Function:
    """Lets a function of arrays take and give scalars."""
    held, stays_array = formats.storage(source), result.is_float

    def lifted(*values: Value) -> Value:
        array = compute(*[v if isinstance(v, np.ndarray) else np.array([v], held) for v in values])
        return array if stays_array or array.shape != (1,) else array.item()

    return lifted


def _pack(*parts: Array) -> Array:
    bits = 32 // len(parts)
    unsigned = np.uint16 if bits == 16 else np.uint8
    word = parts[0].view(unsigned).astype(np.uint32)
    for place in range(1, len(parts)):
        word = word | parts[place].view(unsigned).astype(np.uint32) << place * bits
    return word


# Turns expressions into closures over a warp.
#
# A warp keeps values in one dictionary for each depth of loop, emptied at each iteration. An operation is
# remembered at the depth of its deepest variable, so address arithmetic that a loop does not change runs
# once.

Evaluate = Callable[[Warp], Value]

# The depth of values that depend on registers, which last for one statement, and of the kernel's body.
VOLATILE, OUTERMOST = 0, 1


@dataclass(eq=False, slots=True)
class Node:
    operator: str
    dtype: DType
    evaluate: Evaluate = field(init=False)
    operands: tuple[Node, ...] = ()
    depth: int = OUTERMOST
    # The registers that it may read, by bank.
    reads: dict[int, int] = field(default_factory=dict)
    # Whether it comes from registers, perhaps through variables, and so may be undefined.
    from_registers: bool = False
    # A constant's value, or a register's bank.
    detail: Value = None
    height: int = 0


class Expressions:
    """The variables in scope while one kernel is translated, and the nodes made so far."""

    def __init__(self, files: Sequence[machine.RegisterFile]) -> None:
        self.depth = self.deepest = OUTERMOST
        self._banks = {file: number for number, file in enumerate(files)}
        self._variables: dict[Var, Node] = {}
        self._by_identity: dict[int, Node] = {}
        self._by_structure: dict[object, Node] = {}

    @contextmanager
    def scope(self, loop: bool = False) -> Iterator[None]:
        count = len(self._variables)
        self.depth += loop
        self.deepest = max(self.deepest, self.depth)
        yield
        self.depth -= loop
        if len(self._variables) > count:
            self._by_identity.clear()
        while len(self._variables) > count:
            self._variables.popitem()

    def bind(self, var: Var, from_registers: bool = False) -> Node:
        """A new variable. The statement that binds it sets `warp.scopes[node.depth][node]`."""
        depth = self.depth
        node = Node("variable", var.dtype, depth=depth, from_registers=from_registers)
        node.evaluate = lambda warp: warp.scopes[depth][node]
        self.alias(var, node)
        return node

    def alias(self, var: Var, node: Node) -> None:
        if var in self._variables:
            raise SimulationError(f"the variable `{var.name}` is bound twice")
        if var.dtype is not node.dtype:
            raise SimulationError(f"`{var.name}` holds {var.dtype}, but is given {node.dtype}")
        self._variables[var] = node

    def bank(self, file: machine.RegisterFile) -> int:
        if file not in self._banks:
            raise SimulationError(f"the kernel does not declare the register file `{file.name}`")
        return self._banks[file]

    def vector(self, vector: machine.Registers, count: int, itemsize: int = 4) -> tuple[int, slice, int]:
        """The bank, rows and set of an instruction's operand, which must be `count` registers."""
        file, stop = vector.file, vector.start + vector.count
        if (
            vector.count != count
            or file.dtype.itemsize != itemsize
            or not 0 <= vector.start < stop <= file.size
        ):
            raise SimulationError(
                f"the instruction takes {count} registers of {itemsize} bytes, not `{file.name}"
                f"[{vector.start}:{stop}]` of {file.size} {file.dtype}"
            )
        return self.bank(file), slice(vector.start, stop), registers.span(vector.start, count)

    def operand(self, expr: Expr) -> Evaluate:
        """Evaluates a value that reaches memory or control flow, and so must be defined."""
        node = self.node(expr)
        return _defined([node], node.evaluate)

    def operands(self, exprs: Sequence[Expr]) -> Evaluate:
        return vector_operand([self.node(expr) for expr in exprs])

    def node(self, expr: Expr) -> Node:
        node = self._by_identity.get(id(expr))
        if node is None:
            node = self._by_identity[id(expr)] = self._translate(expr)
        return node

    def _translate(self, expr: Expr) -> Node:
        if isinstance(expr, Var):
            if expr not in self._variables:
                raise SimulationError(f"the variable `{expr.name}` is used outside its scope")
            return self._variables[expr]
        operands = tuple(map(self.node, expr.operands))
        key: object
        if isinstance(expr, Op):
            key = (expr.operator, expr.dtype, operands)
        elif isinstance(expr, Const):
            key = (repr(expr.value), expr.dtype)
        elif isinstance(expr, machine.Register):
            key = (expr.file, operands)
        else:
            raise SimulationError(f"{type(expr).__name__} is not an expression of Machine IR")
        node = self._by_structure.get(key)
        if node is None:
            if isinstance(expr, Op):
                node = _operation(expr.operator, expr.dtype, operands)
            elif isinstance(expr, Const):
                node = constant(host_constant(expr.value, expr.dtype), expr.dtype)
            else:
                node = _register(expr.file, self.bank(expr.file), operands[0])
            self._by_structure[key] = node
        return node


def vector_operand(nodes: Sequence[Node]) -> Evaluate:
    """Evaluates values of one type, which must be defined, as an array with a row of 32 for each."""
    if any(node.dtype is not nodes[0].dtype for node in nodes):
        raise SimulationError("the values of one vector operand have different types")
    compute, shape, held = rows(nodes), (len(nodes), 32), formats.storage(nodes[0].dtype)

    def evaluate(warp: Warp) -> Value:
        values = compute(warp)
        return values if getattr(values, "shape", None) == shape else np.full(shape, values, held)

    return _defined(nodes, evaluate)


def constant(value: Value, dtype: DType) -> Node:
    node = Node("constant", dtype, detail=value)
    node.evaluate = lambda warp: value
    return node


def _register(file: machine.RegisterFile, bank: int, index: Node) -> Node:
    fixed = index.operator == "constant" and 0 <= index.detail < file.size
    read = registers.span(index.detail, 1) if fixed else registers.span(0, file.size)
    reads = union([index]) | {bank: read}
    node = Node("register" if fixed else "indexed", file.dtype, (index,), VOLATILE, reads, True, bank)
    # Counters and flags are worth turning into scalars; packed operands are not.
    counts = file.dtype.kind in ("int", "bool")

    def evaluate(warp: Warp) -> Value:
        source = warp.banks[bank]
        if fixed:
            row = source.values[index.detail].copy()
        else:
            row = source.values[0].copy()
            for position, holders in lanes.groups(index.evaluate(warp), warp.mask).items():
                source.check_index(position)
                np.copyto(row, source.values[position], where=lanes.flags(holders))
        return lanes.simplest(row, warp.mask) if counts else row

    node.evaluate = evaluate
    return node


def _operation(operator: str, dtype: DType, operands: tuple[Node, ...]) -> Node:
    function = function_for(operator, dtype, operands[0].dtype)
    if all(operand.operator == "constant" for operand in operands):
        return constant(function(*(operand.detail for operand in operands)), dtype)
    reads = union(operands)
    depth = VOLATILE if reads else max(operand.depth for operand in operands)
    node = Node(operator, dtype, operands, depth, reads, any(operand.from_registers for operand in operands))
    node.height = 1 + max(operand.height for operand in operands)
    node.evaluate = _remembered(function, [operand.evaluate for operand in operands], depth)
    return node


def _remembered(function: Function, operands: list[Evaluate], depth: int) -> Evaluate:
    first, last, count = operands[0], operands[-1], len(operands)

    def evaluate(warp: Warp) -> Value:
        scope = warp.scopes[depth]
        value = scope.get(evaluate)
        if value is None:
            if count == 2:
                value = function(first(warp), last(warp))
            else:
                value = function(*[operand(warp) for operand in operands])
            scope[evaluate] = value
        return value

    return evaluate


def union(nodes: Sequence[Node]) -> dict[int, int]:
    reads: dict[int, int] = {}
    for node in nodes:
        for bank, read in node.reads.items():
            reads[bank] = reads[bank] | read if bank in reads else read
    return reads


def rows(nodes: Sequence[Node], done: dict[tuple[Node, ...], Evaluate] | None = None) -> Evaluate:
    """Evaluates nodes of one type together, into something that broadcasts to a row for each.

    Unrolled code repeats one formula on many registers, and NumPy does those at the price of one.
    """
    done = {} if done is None else done
    key = tuple(nodes)
    if key not in done:
        done[key] = _rows(key, done)
    return done[key]


def _rows(nodes: tuple[Node, ...], done: dict[tuple[Node, ...], Evaluate]) -> Evaluate:
    first, held = nodes[0], formats.storage(nodes[0].dtype)
    distinct = {node: place for place, node in enumerate(dict.fromkeys(nodes))}
    if len(distinct) == 1:
        return first.evaluate
    alike = all(node.operator == first.operator for node in distinct)
    if alike and first.operator == "constant":
        column = np.array([node.detail for node in nodes], held).reshape(-1, 1)
        return lambda warp: column
    if alike and first.operator == "register" and all(node.detail == first.detail for node in distinct):
        bank, indices = first.detail, np.array([node.operands[0].detail for node in nodes])
        return lambda warp: warp.banks[bank].values.take(indices, axis=0)
    if len(distinct) < len(nodes):
        compute, places = rows(list(distinct), done), np.array([distinct[node] for node in nodes])
        return lambda warp: _repeat(compute(warp), places)
    signature = [operand.dtype for operand in first.operands]
    if (
        alike
        and first.operator not in ("variable", "register", "indexed")
        and all([operand.dtype for operand in node.operands] == signature for node in nodes)
    ):
        columns = [rows(column, done) for column in zip(*(node.operands for node in nodes), strict=True)]
        depth = VOLATILE if union(nodes) else max(node.depth for node in nodes)
        return _remembered(function_for(first.operator, first.dtype, signature[0]), columns, depth)

    def stack(warp: Warp) -> Array:
        values = np.empty((len(nodes), 32), held)
        for place, node in enumerate(nodes):
            values[place] = node.evaluate(warp)
        return values

    return stack


def _repeat(values: Value, places: Array) -> Value:
    return values.take(places, axis=0) if np.ndim(values) == 2 else values


def inspector(nodes: Sequence[Node]) -> Callable[[Warp], bool]:
    """Starts a statement that reads `nodes`. Tells whether a register of theirs is undefined or in flight."""
    reads = tuple(union(nodes).items())

    def inspect(warp: Warp) -> bool:
        warp.scopes[VOLATILE].clear()
        suspect = bool(warp.undefined_variables)
        for number, read in reads:
            bank = warp.banks[number]
            bank.touched |= read
            bank.last_use = warp.statement
            if bank.undefined & read or bank.busy & read:
                suspect = True
        return suspect

    return inspect


def undefined_lanes(node: Node, warp: Warp, done: dict[Node, int]) -> int:
    """The lanes in which a value depends on a register that was never written."""
    if not node.from_registers:
        return 0
    if node in done:
        return done[node]
    parts = [undefined_lanes(operand, warp, done) for operand in node.operands]
    result = 0
    if node.operator == "variable":
        result, origin = warp.undefined_variables.get(node, (0, ""))
        warp.last_undefined = origin if result else warp.last_undefined
    elif node.operator in ("register", "indexed"):
        result = _undefined_register(node, warp)
    elif node.operator == "select":
        taken = lanes.mask_of(node.operands[0].evaluate(warp))
        parts = [parts[0], parts[1] & taken, parts[2] & ~taken]
    elif node.operator in ("and", "or") and node.dtype.kind == "bool":
        flip = 0 if node.operator == "and" else ALL
        a, b = (lanes.mask_of(operand.evaluate(warp)) ^ flip for operand in node.operands)
        parts = [parts[0] & (b | parts[1]), parts[1] & (a | parts[0])]
    for part in parts:
        result |= part
    done[node] = result
    return result


def _undefined_register(node: Node, warp: Warp) -> int:
    bank, result = warp.banks[node.detail], 0
    for position, holders in lanes.groups(node.operands[0].evaluate(warp), warp.mask).items():
        bank.check_index(position)
        register = registers.span(position, 1)
        bank.check_idle(register, writing=False)
        if missing := bank.undefined >> 32 * position & holders:
            warp.last_undefined = bank.name(register)
            result |= missing
    return result


def _defined(nodes: Sequence[Node], evaluate: Evaluate) -> Evaluate:
    if not any(node.from_registers for node in nodes):
        return evaluate
    inspect = inspector(nodes)

    def checked(warp: Warp) -> Value:
        if inspect(warp):
            for node in nodes:
                if missing := undefined_lanes(node, warp, {}) & warp.mask:
                    raise SimulationError(
                        f"uninitialised read: a value used here comes from register {warp.last_undefined}, "
                        f"which is undefined in {lanes.describe(missing)}",
                        remedy="clear or fill it first",
                    )
        return evaluate(warp)

    return checked
