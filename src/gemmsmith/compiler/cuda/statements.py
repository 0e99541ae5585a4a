"""Statements as C++: control flow here, and each instruction from the module that spells it."""

from __future__ import annotations

from gemmsmith.compiler.cuda import memory, mma, synchronisation, tcgen05, wgmma
from gemmsmith.compiler.cuda.expressions import expression
from gemmsmith.compiler.cuda.instructions import emit
from gemmsmith.compiler.cuda.scalars import UNSIGNED, type_name
from gemmsmith.compiler.cuda.source import Source
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import machine as m
from gemmsmith.ir import walk
from gemmsmith.ir.expr import Const, Expr
from gemmsmith.ir.facts import facts, limits

_SPELLERS = (memory.spell, synchronisation.spell, mma.spell, wgmma.spell, tcgen05.spell)
# A step of a 64-bit counter, which stops at the end of its range.
_ADVANCE = """
    s64 $name(s64 counter, s64 stop, s64 step) {
      const u64 left = u64(stop) - u64(counter);
      return (step > 0 ? left > u64(step) : left < u64(step)) ? counter + step : stop;
    }"""


def write_body(source: Source, body: m.Body) -> None:
    for statement in body:
        source.locate(statement.location)
        try:
            _write(source, statement)
        except CompileError as error:
            error.location = error.location or statement.location
            raise


def _write(source: Source, statement: m.Statement) -> None:
    match statement:
        case m.Let(var, value):
            text = expression(source, value)
            source.line(f"const {type_name(var.dtype)} {source.declare(var)} = {text};")
        case m.ReadParameter(var, position, entry):
            field = f"entries.at[{expression(source, entry)}].{source.fields[position]}"
            source.line(f"const {type_name(var.dtype)} {source.declare(var)} = {field};")
        case m.Assign(target, value):
            source.line(f"{expression(source, target)} = {expression(source, value)};")
        case m.If(condition, (m.Store() as store,), ()) if not _indexes_registers(store):
            # NVRTC would branch round the instruction, at several times the cost.
            emit(source, memory.guarded_store(store, condition))
        case m.If(condition, then, otherwise):
            _nest(source, f"if ({expression(source, condition)}) {{", then)
            if otherwise:
                _nest(source, "} else {", otherwise)
            source.line("}")
        case m.For():
            _write_for(source, statement)
        case m.Loop(body):
            _nest(source, "while (true) {", body)
            source.line("}")
        case m.Break():
            source.line("break;")
        case m.Continue():
            source.line("continue;")
        case m.Atomic() if not memory.has_instruction(statement, source.target):
            memory.compare_and_swap_loop(source, statement)
        case _:
            _write_instruction(source, statement)


def _indexes_registers(statement: m.Statement) -> bool:
    """Such an index may be in range only where the statement runs."""
    nodes = (node for expr in walk.expressions(statement) for node in expr.walk())
    return any(isinstance(node, m.Register) and not isinstance(node.index, Const) for node in nodes)


def _write_instruction(source: Source, statement: m.Statement) -> None:
    for spell in _SPELLERS:
        instruction = spell(statement, source.target)
        if instruction is not None:
            emit(source, instruction)
            return
    raise CompileError(f"{type(statement).__name__} has no spelling in CUDA")


def _nest(source: Source, opening: str, body: m.Body) -> None:
    source.line(opening)
    with source.indented():
        write_body(source, body)


def _write_for(source: Source, loop: m.For) -> None:
    start = expression(source, loop.start)
    stop, step = _read_once(source, "stop", loop.stop), _read_once(source, "step", loop.step)
    if loop.unroll is not None:
        source.line("#pragma unroll" if loop.unroll else "#pragma unroll 1")
    wider = loop.var.dtype if source.strict_overflow and loop.var.dtype.itemsize == 8 else _counter_type(loop)
    dtype = wider or loop.var.dtype
    with source.names.scope():
        name = source.declare(loop.var)
        counter = name if dtype is loop.var.dtype else source.names.fresh(f"{name}_counter")
        test, advance = ">" if facts(loop.step).high < 0 else "<", f"{counter} += {step}"
        if wider is None:
            advance = f"{counter} = {source.helpers.function('advance', _ADVANCE)}({counter}, {stop}, {step})"
        source.line(f"for ({type_name(dtype)} {counter} = {start}; {counter} {test} {stop}; {advance}) {{")
        with source.indented():
            if counter != name:
                source.line(f"const {type_name(loop.var.dtype)} {name} = {counter};")
            write_body(source, loop.body)
    source.line("}")


def _read_once(source: Source, name: str, bound: Expr) -> str:
    text = expression(source, bound)
    return source.bind(name, bound.dtype, text) if bound.operands else text


def _counter_type(loop: m.For) -> DType | None:
    """A type in which the step past the end cannot overflow, if there is one."""
    start, stop, step, whole = facts(loop.start), facts(loop.stop), facts(loop.step), limits(loop.var.dtype)
    fits = stop.low + 1 + step.low >= whole.low if step.high < 0 else stop.high - 1 + step.high <= whole.high
    if fits:
        return loop.var.dtype
    if loop.var.dtype.kind == "int" and min(start.low, stop.low, step.high) >= 0:
        return UNSIGNED[loop.var.dtype.itemsize]
    return dtypes.int64 if loop.var.dtype.itemsize < 8 else None
