"""The text of one kernel, as it is being written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from gemmsmith.compiler.cuda.helpers import Helpers
from gemmsmith.compiler.cuda.names import Names, identifier
from gemmsmith.compiler.cuda.scalars import type_name
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.core.targets import Target
from gemmsmith.ir.expr import Var
from gemmsmith.ir.machine import RegisterFile
from gemmsmith.ir.signature import TensorMap

Named = Var | RegisterFile | TensorMap


class Source:
    def __init__(self, target: Target, strict_overflow: bool) -> None:
        self.target, self.strict_overflow = target, strict_overflow
        self.helpers = Helpers()
        self.names = Names()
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
