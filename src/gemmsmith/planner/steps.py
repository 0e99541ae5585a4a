"""A plan as a list of steps over named buffers. Nothing is compiled or loaded before `bind`."""

from __future__ import annotations

import functools
import importlib
import itertools
import logging
import math
import operator
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gemmsmith.arrays.library import Run as Run
from gemmsmith.core.memo import Memo, defined
from gemmsmith.core.targets import Target
from gemmsmith.runtime.native.program import OTHER_CONTEXT, Late, Number, Program, Script, assemble, given
from gemmsmith.runtime.protocols import Arguments, Entry, Function, Gpu, nearest_target

if TYPE_CHECKING:
    from gemmsmith.ir import machine
    from gemmsmith.runtime.card import CardFunction
    from gemmsmith.runtime.native import compiler

SCRATCH_ALIGNMENT = 256
# A longer loop is left to Python, since the native launcher has every turn written out.
MOST_UNROLLED = 1024

# Takes the stream, and then a value for each of its step's references.
Start = Callable[..., None]


class Ref(NamedTuple):
    """A value that changes from run to run: an address in a buffer, or a number."""

    # An argument of the call, or one of the plan's scratch buffers.
    name: str
    offset: int = 0
    # "real" or "imag", for one part of a number.
    part: str = ""


class Buffer(NamedTuple):
    """A named range of a plan's scratch, in bytes."""

    offset: int
    size: int


class Kernel(NamedTuple):
    """A library kernel: what a function under `gemmsmith.kernels` makes of some specs."""

    # "module", whose function is `kernel`, or "module:function".
    source: str
    specs: tuple[object, ...]

    @property
    def key(self) -> str:
        """Its name in the cache. `repr` must tell specs apart."""
        return f"{self.source}{self.specs!r}"

    def lower(self, target: Target) -> machine.Kernel:
        # Imported here, so that a call whose kernels are cached loads neither the language nor the compiler.
        from gemmsmith.compiler.driver import lower
        from gemmsmith.compiler.options import Options

        module, _, function = self.source.partition(":")
        make = getattr(importlib.import_module(f"gemmsmith.kernels.{module}"), function or "kernel")
        # Library kernels spell out their roles and their use of TMA.
        # Each algorithm refuses the sizes that would crowd its kernel's integers.
        options = Options(warp_specialise=False, tma=False, strict_overflow=True)
        return lower(make(*self.specs).program, target, options)

    def load(self, gpu: Gpu | None) -> Function:
        assert gpu is not None
        return gpu.load(self.key, lambda: self.lower(nearest_target(gpu)))


class Resident(NamedTuple):
    """The grid of a persistent kernel: the clusters that the GPU runs at once, but at most `most`."""

    most: int
    cluster_size: int


Constants = Mapping[str, int | float | Resident]


class Operation(ABC):
    """What a step does."""

    def kernels(self) -> Iterable[Kernel]:
        return ()

    @abstractmethod
    def load(self, gpu: Gpu | None) -> Start:
        """Compiles, loads and prepares whatever it needs."""

    def script(self, gpu: Gpu) -> Script | None:
        """The same for the native launcher, on a card. None if the step needs Python."""
        return None


@dataclass(frozen=True, eq=False)
class Launch(Operation):
    """One launch of a kernel."""

    kernel: Kernel
    # The parameters that the step's references set, in their order, each with an example of its value.
    late: Arguments
    constants: Constants

    def kernels(self) -> Iterable[Kernel]:
        return (self.kernel,)

    def load(self, gpu: Gpu | None) -> Start:
        function = self.kernel.load(gpu)
        return function.prepare({**self.late, **_resolved(self.constants, function)}, list(self.late))

    def script(self, gpu: Gpu) -> Script | None:
        function = cast("CardFunction", self.kernel.load(gpu))
        return function.script({**self.late, **_resolved(self.constants, function)}, list(self.late))


@dataclass(frozen=True, eq=False)
class EntryArguments:
    """One product's arguments in a grouped launch. Many launches may hold it, so its checks are kept."""

    late: Arguments
    constants: Mapping[str, int]
    checked: Memo[object, Entry] = field(default_factory=lambda: Memo(8))


@dataclass(frozen=True, eq=False)
class GroupedLaunch(Operation):
    """One launch of a kernel that takes a list of entries, all with the same late parameters."""

    kernel: Kernel
    # Each with the number of its first tile.
    entries: tuple[tuple[EntryArguments, int], ...]
    # Those that are the same in every entry.
    constants: Constants
    # Of its products in the caller's list.
    places: tuple[int, ...]

    def kernels(self) -> Iterable[Kernel]:
        return (self.kernel,)

    def load(self, gpu: Gpu | None) -> Start:
        function, late = self.kernel.load(gpu), list(self.entries[0][0].late)
        common = _resolved(self.constants, function)
        numbers = [{**common, "first_tile": first} for _, first in self.entries]
        key = (gpu, self.kernel.key)

        def checked(own: EntryArguments) -> Entry:
            return own.checked.keep(key, function.prepare_entry({**own.late, **own.constants, **numbers[0]}))

        entries = [own.checked.get(key) or checked(own) for own, _ in self.entries]
        launch = function.prepare_list(entries, numbers, late)
        return lambda stream, *values: launch(stream, list(zip(*[iter(values)] * len(late), strict=True)))


@dataclass(frozen=True, eq=False)
class Routine(Operation):
    """A call of a vendor's library, or code that runs on the host."""

    prepare: Callable[[], Start]
    write_script: Callable[[], Script | None] | None = None

    def load(self, gpu: Gpu | None) -> Start:
        return self.prepare()

    def script(self, gpu: Gpu) -> Script | None:
        return None if self.write_script is None else self.write_script()


@dataclass(frozen=True, eq=False)
class Loop(Operation):
    """Repeats steps for each index of some batch axes."""

    steps: tuple[Step, ...]
    counts: tuple[int, ...]
    # For each buffer that the steps use, the bytes from one index to the next. Those that stay have none.
    strides: Mapping[str, tuple[int, ...]]

    def kernels(self) -> Iterable[Kernel]:
        return Plan(self.steps).kernels()

    def load(self, gpu: Gpu | None) -> Start:
        run, strides = bind(Plan(self.steps), gpu, list(self.strides)), self.strides.values()

        def start(stream: int, *values: Any) -> None:
            for index in itertools.product(*map(range, self.counts)):
                pairs = zip(values, strides, strict=True)
                moved = [x + sum(map(operator.mul, index, steps)) if steps else x for x, steps in pairs]
                run(stream, [*moved, 0])

        return start

    def script(self, gpu: Gpu) -> Script | None:
        turn = _script(Plan(self.steps), gpu, list(self.strides), {})
        if turn is None or math.prod(self.counts) * len(turn) > MOST_UNROLLED:
            return None
        script: Script = []
        for index in itertools.product(*map(range, self.counts)):
            offsets = (sum(map(operator.mul, index, steps)) for steps in self.strides.values())
            script += given(turn, list(itertools.starmap(Late, enumerate(offsets))))
        return script


@dataclass(frozen=True, repr=False)
class Step:
    """A kernel or a vendor's call, with what it reads and writes and how long it should take."""

    name: str
    # An estimate, which depends only on the problem and the kind of device.
    microseconds: float
    operation: Operation
    # The operation's values, of which a number is the same in every run.
    refs: tuple[Ref | int, ...]
    # How it works, and what it copies, as phrases of `gs.explain`.
    note: str = ""
    copies: tuple[str, ...] = ()

    @property
    def buffers(self) -> list[str]:
        return list(dict.fromkeys(ref.name for ref in self.refs if isinstance(ref, Ref)))

    def __repr__(self) -> str:
        names = self.buffers
        shown = ", ".join(names if len(names) <= 12 else [*names[:8], "..."])
        words = "; ".join(filter(None, (self.note, *self.copies)))
        return f"{self.name}({shown}): {words}, about {self.microseconds:,.1f} us"


@dataclass(frozen=True)
class Plan:
    """Steps that run in order on one stream, and the scratch that they share."""

    steps: tuple[Step, ...]
    # Buffers that are never in use together may overlap.
    scratch: Mapping[str, Buffer] = field(default_factory=dict)

    @property
    def scratch_bytes(self) -> int:
        """The memory that each run borrows. It is aligned to SCRATCH_ALIGNMENT, and may hold anything."""
        return max((buffer.offset + buffer.size for buffer in self.scratch.values()), default=0)

    @property
    def microseconds(self) -> float:
        return sum(step.microseconds for step in self.steps)

    def kernels(self) -> Iterator[Kernel]:
        return (kernel for step in self.steps for kernel in step.operation.kernels())

    def renamed(self, names: Mapping[str, str]) -> Plan:
        """With other names for some of its arguments."""

        def moved(ref: Ref | int) -> Ref | int:
            if not isinstance(ref, Ref) or ref.name in self.scratch:
                return ref
            return ref._replace(name=names.get(ref.name, ref.name))

        return replace(self, steps=tuple(replace(x, refs=tuple(map(moved, x.refs))) for x in self.steps))

    def __str__(self) -> str:
        notes = dict.fromkeys(step.note for step in self.steps if step.note)
        copies = dict.fromkeys(copy for step in self.steps for copy in step.copies)
        return "; ".join([*notes, ", ".join(copies) or "no copies"])


def bind(plan: Plan, gpu: Gpu | None, names: Sequence[str]) -> Run:
    """Loads the plan's steps, and gives the hot path: it checks nothing, and neither allocates nor waits.

    Its values are an address or a number for each of `names`, and then the address of the scratch. A number
    is an int, a float or a complex, as the problem's scalar type is. Threads may run it at the same time.
    """
    if (native := program(plan, gpu, names, {})) is None or (entry := _launcher()) is None:
        return _bind_steps(plan, gpu, names)
    launch, address, pack = entry.call, native.address, native.packer()
    stepwise = functools.cache(lambda: _bind_steps(plan, gpu, names))
    # Only Python can log the arguments of a library's routine.
    is_logging = logging.getLogger("gemmsmith").isEnabledFor if native.pool else None

    def run(stream: int, values: Sequence[Any]) -> None:
        if is_logging is not None and is_logging(logging.DEBUG):
            return stepwise()(stream, values)
        try:
            status = launch(address, stream, pack(*values))
        except (struct.error, OverflowError):
            # A step's own checks round such a number, or say what is wrong with it.
            return stepwise()(stream, values)
        if status and status >> 32 != OTHER_CONTEXT:
            raise native.failure(status)
        return stepwise()(stream, values) if status else None

    return run


def program(
    plan: Plan, gpu: Gpu | None, names: Sequence[str], numbers: Mapping[str, Number]
) -> Program | None:
    """The plan for the native launcher, if that is there and can run it.

    Its values are those of `names` that `numbers` does not fix, and then the address of the scratch.
    """
    if gpu is None or gpu.simulated or _launcher() is None:
        return None
    late = [name for name in names if name not in numbers]
    script = _script(plan, gpu, late, numbers)
    return None if script is None else assemble(script, [*late, "scratch"], gpu.device.ordinal)


def _launcher() -> compiler.Kernel | None:
    # Imported here, since only a card needs it.
    from gemmsmith.runtime.native import launcher

    return launcher.load()


def _script(plan: Plan, gpu: Gpu, names: Sequence[str], numbers: Mapping[str, Number]) -> Script | None:
    scripts: dict[Operation, Script] = {}
    for operation in dict.fromkeys(step.operation for step in plan.steps):
        if (script := operation.script(gpu)) is None:
            return None
        scripts[operation] = script
    places = {name: place for place, name in enumerate(names)}

    def value(ref: Ref | int) -> Late | Number:
        if isinstance(ref, Ref) and ref.name in numbers and ref.name not in plan.scratch:
            return getattr(numbers[ref.name], ref.part) if ref.part else numbers[ref.name]
        return _located(plan, places, ref) if isinstance(ref, Ref) else ref

    return [x for step in plan.steps for x in given(scripts[step.operation], list(map(value, step.refs)))]


def _located(plan: Plan, places: Mapping[str, int], ref: Ref) -> Late:
    if buffer := plan.scratch.get(ref.name):
        return Late(len(places), buffer.offset + ref.offset, ref.part)
    return Late(places[ref.name], ref.offset, ref.part)


def _bind_steps(plan: Plan, gpu: Gpu | None, names: Sequence[str]) -> Run:
    """`bind`, with Python starting each step.

    The function is written out, as `start0(stream, values[0], values[4] + 256, 1)`, since gathering the
    arguments in a loop would take longer than a small product. Its text has only numbers of ours.
    """
    places = {name: place for place, name in enumerate(names)}

    def argument(ref: Ref | int) -> str:
        if not isinstance(ref, Ref):
            return repr(ref)
        place, offset, part = _located(plan, places, ref)
        return f"values[{place}]" + (f".{part}" if part else f" + {offset}" if offset else "")

    starts = {each: f"start{n}" for n, each in enumerate(dict.fromkeys(x.operation for x in plan.steps))}
    scope: dict[str, Any] = {name: operation.load(gpu) for operation, name in starts.items()}
    calls = [f"{starts[x.operation]}(stream, {', '.join(map(argument, x.refs))})" for x in plan.steps]
    return cast(Run, defined(f"def run(stream, values): {'; '.join(calls) or 'pass'}", scope))


def _resolved(constants: Constants, function: Function) -> dict[str, Any]:
    return {
        name: min(x.most, max(function.resident_blocks() // x.cluster_size, 1))
        if isinstance(x, Resident)
        else x
        for name, x in constants.items()
    }
