"""The source text of one kernel: its inline-PTX helpers and its lines."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Literal, NamedTuple

from gemmsmith.compiler.cuda.names import Identifiers, identifier
from gemmsmith.compiler.cuda.scalars import SCALARS, type_name
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.core.targets import Target
from gemmsmith.ir.expr import Var
from gemmsmith.ir.machine import RegisterFile
from gemmsmith.ir.signature import TensorMap

# The small functions that head a kernel's source: one for each PTX instruction that it uses.

NAMESPACE = "gs"

# What the C++ compiler must assume. It may move or drop "pure" code, keeps "ordered" code in order, and also
# moves no memory access across "memory" code.
Effects = Literal["pure", "ordered", "memory"]

_WIDTH = 110
_NOISE = re.compile(r"\.(sync\.aligned|aligned|row\.col|shared::cta|mbarrier::[\w:]+)")


class Slot(NamedTuple):
    """A helper's parameter, which the instruction's template refers to as `$name`."""

    name: str
    dtype: DType
    access: Literal["read", "write", "update", "predicate", "return"] = "read"
    # A vector operand's length. Its elements are separate parameters, unless it is an `array`.
    length: int | None = None
    array: bool = False

    @property
    def elements(self) -> list[str]:
        if self.length is None:
            return [self.name]
        return [f"{self.name}[{i}]" if self.array else f"{self.name}{i}" for i in range(self.length)]

    @property
    def is_output(self) -> bool:
        return self.access in ("write", "update", "return")


class Helpers:
    """The helper functions that one kernel's source needs."""

    def __init__(self) -> None:
        self._names = Identifiers()
        self._known: dict[object, str] = {}
        self._definitions: list[str] = []

    def function(self, name: str, definition: str) -> str:
        """The qualified name of a C++ function, whose `definition` calls it `$name`."""
        if definition not in self._known:
            self._add(definition, name, textwrap.dedent(definition).strip())
        return self._known[definition]

    def instruction(self, template: str, slots: tuple[Slot, ...], effects: Effects, name: str = "") -> str:
        """The qualified name of a function that runs this PTX. It is named after the last line's mnemonic."""
        key = (template, slots, effects)
        if key not in self._known:
            self._add(key, name or _name_for(template), _definition(template, slots, effects))
        return self._known[key]

    def text(self) -> list[str]:
        if not self._definitions:
            return []
        return [f"namespace {NAMESPACE} {{", *self._definitions, f"}}  // namespace {NAMESPACE}"]

    def _add(self, key: object, name: str, definition: str) -> None:
        name = self._names.fresh(name)
        self._known[key] = f"{NAMESPACE}::{name}"
        self._definitions.append("__device__ __forceinline__ " + definition.replace("$name", name))


def _name_for(template: str) -> str:
    mnemonic, *operands = (
        re.sub(r"^@\S+ ", "", template.splitlines()[-1]).rstrip(";").replace(",", "").split()
    )
    return " ".join([_NOISE.sub("", mnemonic), *(operand for operand in operands if operand.isdigit())])


def _definition(template: str, slots: tuple[Slot, ...], effects: Effects) -> str:
    result = next((slot for slot in slots if slot.access == "return"), None)
    parameters = ", ".join(text for slot in slots if slot is not result for text in _parameters(slot))
    # Bytes travel in 16-bit registers.
    widened = [e for slot in slots if slot.is_output and slot.dtype.itemsize == 1 for e in slot.elements]
    body = [
        *([f"{type_name(result.dtype)} {result.name};"] if result else []),
        *(f"u16 {element}_wide = 0;" for element in widened),
        *_assembly(template, slots, effects),
        *(f"{element} = {element}_wide;" for element in widened),
        *([f"return {result.name};"] if result else []),
    ]
    head = _wrapped(f"{type_name(result.dtype) if result else 'void'} $name({parameters}) {{", _WIDTH - 30)
    return "\n".join([*head, *(f"  {line}" for line in body), "}"])


def _parameters(slot: Slot) -> list[str]:
    kind = type_name(slot.dtype)
    if slot.array:
        return [f"{'' if slot.is_output else 'const '}{kind}* {slot.name}"]
    return [f"{kind}{'&' if slot.is_output else ''} {element}" for element in slot.elements]


def _assembly(template: str, slots: Sequence[Slot], effects: Effects) -> list[str]:
    outputs = [slot for slot in slots if slot.is_output]
    inputs = [slot for slot in slots if not slot.is_output]
    sections = [", ".join(text for slot in side for text in _constraints(slot)) for side in (outputs, inputs)]
    if effects == "memory":
        sections.append('"memory"')
    opening = "asm(" if effects == "pure" else "asm volatile("
    ptx = _numbered(template, [*outputs, *inputs])
    whole = (
        " ".join([f'{opening}"{" ".join(ptx)}"', *(f": {section}".strip() for section in sections)]) + ");"
    )
    if len(whole) <= _WIDTH - 2:
        return [whole]
    lines = [f'"{piece} "' for line in ptx for piece in _wrapped(line, _WIDTH - 10)] or ['""']
    lines += [piece for section in sections for piece in _wrapped(f": {section}", _WIDTH - 6)]
    return [opening, *(f"    {line}" for line in lines[:-1]), f"    {lines[-1]});"]


def _numbered(template: str, slots: Sequence[Slot]) -> list[str]:
    """The lines of PTX, with `%0`, `%1`, ... for the slots. Several lines get a scope of their own."""
    spelling, prologue, position = {}, [], 0
    for slot in slots:
        registers = ", ".join(f"%{position + i}" for i in range(len(slot.elements)))
        position += len(slot.elements)
        spelling[slot.name] = registers if slot.length is None else f"{{{registers}}}"
        if slot.access == "predicate":
            prologue.append(f".reg .pred {slot.name}; setp.ne.b32 {slot.name}, {registers}, 0;")
            spelling[slot.name] = slot.name
    lines = [*prologue, *re.sub(r"\$(\w+)", lambda match: spelling[match[1]], template).splitlines()]
    return ["{", *lines, "}"] if len(lines) > 1 else lines


def _constraints(slot: Slot) -> list[str]:
    if slot.access == "predicate":
        return [f'"r"(s32({slot.name}))']
    mode = {"read": "", "update": "+"}.get(slot.access, "=")
    form = "{}" if slot.dtype.itemsize > 1 else "{}_wide" if slot.is_output else "u16({})"
    return [f'"{mode}{SCALARS[slot.dtype].constraint}"({form.format(element)})' for element in slot.elements]


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


Named = Var | RegisterFile | TensorMap


class CudaSource:
    """The text of one kernel, as it is being written."""

    def __init__(self, target: Target, strict_overflow: bool) -> None:
        self.target, self.strict_overflow = target, strict_overflow
        self.helpers = Helpers()
        self.names = Identifiers()
        self.lines: list[str] = []
        self.used: set[Named] = set()
        # The names of the parameters, in the signature's order.
        self.fields: list[str] = []
        self._depth = 1
        self._location: Location | None = None

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def locate(self, location: Location) -> None:
        """Says which line of the author's source the next lines come from."""
        if location != self._location:
            self._location = location
            self.line(f"// {identifier(PurePath(location.file).stem)}.py:{location.line}")

    @contextmanager
    def indented(self) -> Iterator[None]:
        """A C++ scope, whose braces are the caller's to write."""
        self._depth += 1
        with self.names.scope():
            yield
        self._depth -= 1

    def declare(self, thing: Named) -> str:
        return self.names.declare(thing, thing.name)

    def name_of(self, thing: Named) -> str:
        name = self.names.find(thing)
        if name is None:
            raise CompileError(f"{thing.name} is used where it is not defined")
        self.used.add(thing)
        return name

    def bind(self, name: str, dtype: DType, value: str) -> str:
        """Writes a constant of the printer's own, and gives its identifier."""
        name = self.names.fresh(name)
        self.line(f"const {type_name(dtype)} {name} = {value};")
        return name
