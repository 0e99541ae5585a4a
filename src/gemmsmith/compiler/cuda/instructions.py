"""A PTX instruction with Machine IR operands, and the call that runs it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gemmsmith.compiler.cuda.expressions import expression
from gemmsmith.compiler.cuda.helpers import Effects, Slot
from gemmsmith.compiler.cuda.scalars import type_name
from gemmsmith.compiler.cuda.source import Source
from gemmsmith.core import dtypes
from gemmsmith.ir.arith import cast
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.machine import Registers
from gemmsmith.ir.signature import TensorMap


@dataclass(frozen=True)
class Results:
    """Variables that the instruction binds. `zeroed` ones are 0 if it does not write them."""

    variables: Var | tuple[Var, ...]
    zeroed: bool = False


@dataclass(frozen=True)
class Written:
    """Registers that the instruction overwrites, or reads and overwrites."""

    registers: Registers
    also_read: bool = True


@dataclass(frozen=True)
class Predicate:
    condition: Expr


@dataclass(frozen=True)
class MapAddress:
    """Where a tensor map lies among the parameters: that of one entry, if the launch passes a list."""

    tensor_map: TensorMap
    entry: Expr | None = None


# Tuples and registers are vector operands: `$name` stands for them with their braces.
Operand = Expr | tuple[Expr, ...] | Registers | MapAddress | Results | Written | Predicate


@dataclass(frozen=True)
class Instruction:
    template: str
    operands: Mapping[str, Operand] = field(default_factory=dict)
    effects: Effects = "memory"
    # For the helper, where the template's last mnemonic does not describe it.
    name: str = ""


def ptx(template: str, **operands: Operand) -> Instruction:
    """An instruction that no memory access may move across."""
    return Instruction(template, operands)


def word(value: Expr) -> Expr:
    """An integer for a 32-bit register."""
    return value if value.dtype.itemsize == 4 else cast(value, dtypes.int32)


def emit(source: Source, instruction: Instruction) -> None:
    passed = [_pass(source, name, operand) for name, operand in instruction.operands.items()]
    slots = tuple(slot for slot, _ in passed)
    helper = source.helpers.instruction(instruction.template, slots, instruction.effects, instruction.name)
    source.line(f"{helper}({', '.join(text for _, text in passed)});")


def _pass(source: Source, name: str, operand: Operand) -> tuple[Slot, str]:
    """The helper's parameter for an operand, and the call's arguments for it."""
    match operand:
        case Expr():
            return Slot(name, operand.dtype), expression(source, operand)
        case tuple():
            values = ", ".join(expression(source, value) for value in operand)
            return Slot(name, operand[0].dtype, length=len(operand)), values
        case Predicate(condition):
            return Slot(name, dtypes.bool_, "predicate"), expression(source, condition)
        case MapAddress(tensor_map, entry):
            element = "" if entry is None else f".at[{expression(source, entry)}]"
            return Slot(name, dtypes.uint64), f"u64(&{source.name_of(tensor_map)}{element})"
        case Registers(file, start, count):
            return Slot(name, file.dtype, length=count, array=True), f"&{source.name_of(file)}[{start}]"
        case Written(registers, also_read):
            slot, text = _pass(source, name, registers)
            return slot._replace(access="update" if also_read else "write"), text
        case Results(variables, zeroed):
            each = (variables,) if isinstance(variables, Var) else variables
            names = [source.declare(var) for var in each]
            source.line(
                f"{type_name(each[0].dtype)} {', '.join(f'{n} = 0' if zeroed else n for n in names)};"
            )
            length = None if isinstance(variables, Var) else len(each)
            return Slot(name, each[0].dtype, "update" if zeroed else "write", length), ", ".join(names)
