"""The trace builder: collects the statements of the kernel that is being traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from gemmsmith.core.blocks import Assignment, block
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import var_like
from gemmsmith.ir.signature import Requirement
from gemmsmith.language.tracing.source import allocated_at, error, here

# A "block" runs exactly once. A "branch" may not run, and the other two may run many times.
Kind = Literal["block", "branch", "loop", "parallel"]
MOST_STATEMENTS = 1 << 15


@dataclass(eq=False)
class Frame:
    """A body under construction."""

    kind: Kind
    location: Location
    parent: Frame | None = None
    condition: Expr | None = None
    # The `else` of this branch, once it has begun.
    alternative: Frame | None = None
    # The number of the team, in the body of `T.teams`.
    team: Var | None = None
    statements: list[tile.Statement] = field(default_factory=list)
    # Reads of memory that were used only later, by the index of the statement that they precede.
    reads: dict[int, list[tile.Let]] = field(default_factory=dict)
    is_open: bool = True
    effects_at_close: int = 0

    @property
    def repeats(self) -> bool:
        return self.kind in ("loop", "parallel")

    def outwards(self, stop: Frame | None = None) -> Iterator[Frame]:
        """This frame and those around it, as far as `stop`, which is left out."""
        frame: Frame | None = self
        while frame is not None and frame is not stop:
            yield frame
            frame = frame.parent

    def body(self) -> tile.Body:
        result: list[tile.Statement] = []
        for position, statement in enumerate(self.statements):
            result += [*self.reads.get(position, ()), statement]
            if isinstance(statement, tile.Break | tile.Continue):
                return tuple(result)
        return (*result, *self.reads.get(len(self.statements), ()))


@dataclass
class LaunchConfig:
    """The launch that `T.Kernel` describes, and the variables that it binds."""

    grid: tuple[Expr, Expr, Expr]
    threads: tuple[int, int, int]
    cluster: tuple[int, int, int]
    min_blocks: int
    thread: Var
    block: tuple[Var, Var, Var]
    cluster_rank: Var
    frame: Frame
    block_order: tile.BlockOrder | None = None
    # For a tensor with a layout: the place of the element with these indices.
    layouts: dict[tile.Buffer, Callable[[tuple[Expr, ...]], tile.Load]] = field(default_factory=dict)
    # The tensors that have been accessed as they lie.
    accessed: set[tile.Buffer] = field(default_factory=set)


class TraceBuilder:
    """The trace in progress: its open frames and their statements."""

    def __init__(self, location: Location) -> None:
        self.top = Frame("block", location)
        # Each `T.Kernel` so far.
        self.launches: list[LaunchConfig] = []
        self.parameters: dict[str, tile.Buffer | Var] = {}
        self.results: list[tile.Buffer] = []
        self.workspaces: list[tile.Buffer] = []
        self.requirements: list[Requirement] = []
        # Parameters and sizes, each with a variable that also holds what has been assumed of it.
        self.refined: dict[Var, Var] = {}
        self.constants: dict[str, int] = {}
        self.constants_read: set[str] = set()
        # The `T.const` sizes without a value, during the trace that finds out which arrays give them.
        self.sought: list[str] | None = None
        self.undeclared: set[str] = set()
        self.strides: dict[str, Var] = {}
        self.capacity = 0
        self.drains = False
        # False until the function's body begins.
        self.is_running = False
        # Counts the statements that may change memory. A read stays good for as long as `clock` stands still.
        self.effects = 0
        self.clock = 0
        # The frame that binds each variable, and the definitions of those that read no memory.
        self.homes: dict[Var, Frame] = {}
        self.definitions: dict[Var, Expr] = {}
        # Python objects whose attributes or items the kernel has touched, by their `id`.
        self.objects: dict[int, Any] = {}
        self._statements = 0
        self._labels: Counter[str] = Counter()
        self._labelled: Counter[Location] = Counter()

    @property
    def in_kernel(self) -> bool:
        return bool(self.launches) and self.launches[-1].frame.is_open

    @property
    def in_parallel(self) -> bool:
        return any(frame.kind == "parallel" for frame in self.top.outwards())

    def kernel(self, what: str) -> LaunchConfig:
        if not self.in_kernel:
            raise error(f"{what} is outside T.Kernel", "move it into the `with T.Kernel(...)` block")
        return self.launches[-1]

    def emit(self, statement: tile.Statement) -> None:
        if not self.in_kernel:
            raise CompileError(
                "this runs on the device, but is outside T.Kernel",
                statement.location,
                remedy="move it into the `with T.Kernel(...)` block",
            )
        self._statements += 1
        if self._statements > MOST_STATEMENTS:
            raise CompileError(
                f"the kernel has more than {MOST_STATEMENTS} statements, which is the limit",
                statement.location,
                remedy="Python unrolls loops over lists and tuples: loop over `range` or `T.serial` instead",
            )
        self.top.statements.append(statement)
        if not isinstance(statement, tile.Let):
            self.clock += 1
            self.effects += not isinstance(statement, tile.If | tile.For | tile.Loop)

    def together(self, operation: str) -> None:
        """Checks that an operation of many threads may stand here."""
        self.kernel(operation)
        for frame in self.top.outwards():
            if frame.kind == "parallel":
                raise error(
                    f"{operation} is inside T.Parallel, whose iterations each belong to one thread",
                    "move it out of the loop, or make the loop T.serial",
                    ("the loop is here:", frame.location),
                )

    def bind(self, name: str, value: Expr) -> Var:
        var = self.define(var_like(name, arith.substitute(value, self.refined)))
        if not reads_memory(value):
            self.definitions[var] = self.expand(value)
        self.emit(tile.Let(var, value, location=here()))
        return var

    def define(self, var: Var) -> Var:
        self.homes[var] = self.top
        return var

    def expand(self, expr: Expr) -> Expr:
        """`expr` with names replaced by their definitions, so that terms can cancel."""
        return arith.substitute(expr, self.definitions)

    def open(self, kind: Kind, condition: Expr | None = None) -> Frame:
        self.top = Frame(kind, here(), self.top, condition)
        self.clock += kind != "branch"
        return self.top

    def close(self, frame: Frame) -> None:
        if frame is not self.top:
            raise CompileError(
                "Python left this run-time loop or branch before its end",
                self.top.location,
                remedy="mark the function @T.macro, so that its `break` and `return` are part of the kernel",
            )
        assert frame.parent is not None
        frame.is_open, frame.effects_at_close = False, self.effects
        self.top = frame.parent

    def label(self, fallback: str) -> str:
        """A distinct name for a new buffer: the one that the present line assigns it to, if any."""
        location = here()
        names = allocated_at(location) or [fallback]
        name = names[self._labelled[location] % len(names)]
        self._labelled[location] += 1
        while name in self.parameters or self._labels[name]:
            self._labels[name] += 1
            name = f"{name}_{self._labels[name]}"
        self._labels[name] = 1
        return name


def reads_memory(expr: Expr) -> bool:
    return any(isinstance(node, tile.Load) for node in expr.walk())


_active: ContextVar[TraceBuilder | None] = ContextVar("gemmsmith builder", default=None)
active = _active.get


def current() -> TraceBuilder:
    builder = _active.get()
    if builder is None:
        raise error("this belongs in a kernel", "use it in a function marked @T.prim_func or @gs.jit")
    return builder


@block
def building(builder: TraceBuilder) -> Iterator[TraceBuilder]:
    with Assignment(_active, builder):
        yield builder
