"""The translator from a kernel to the steps that its warps run, and its table of instruction models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.core.targets import TARGETS, Target
from gemmsmith.ir import machine, walk
from gemmsmith.simulator.expressions import OUTERMOST, Expressions, constant
from gemmsmith.simulator.memory.races import BACKGROUNDS, Background
from gemmsmith.simulator.memory.spaces import SharedBuffers
from gemmsmith.simulator.scheduler import Pauses
from gemmsmith.simulator.state import Step, Warp

# Ties each statement of Machine IR to its model. All that the simulator knows of one is at its `@models`.

# Whether a target has an instruction, in the form that this statement gives it.
Availability = Callable[[Any, Target], bool]
# Takes a statement and the `Translator`. It gives None if there is nothing to run.
Translation = Callable[[Any, Any], "Step | FusedSteps | None"]
_T = TypeVar("_T", bound=Translation)


class FusedSteps(ABC):
    """Consecutive statements that become one step, which is quicker."""

    @abstractmethod
    def take(self, statement: machine.Statement) -> bool:
        """Adds the statement if it can run at once with the others."""

    @abstractmethod
    def step(self) -> Step: ...


class InstructionModel(NamedTuple):
    translate: Translation
    is_available: Availability
    may_poll: bool


MODELS: dict[type[machine.Statement], InstructionModel] = {}


def anywhere(statement: machine.Statement, target: Target) -> bool:
    return True


def since_hopper(statement: machine.Statement, target: Target) -> bool:
    return target.has_tma


def with_tcgen05(statement: machine.Statement, target: Target) -> bool:
    return target.tensor_core == "tcgen05"


def models(
    kind: type[machine.Statement],
    *,
    on: Availability = anywhere,
    background: Background | None = None,
    may_poll: bool = False,
) -> Callable[[_T], _T]:
    """Marks what turns a statement of this kind into a step.

    A loop of statements that all `may_poll` repeats itself exactly, once registers and memory stop changing.
    """

    def register(translate: _T) -> _T:
        assert kind not in MODELS, f"{kind.__name__} has two models"
        MODELS[kind] = InstructionModel(translate, on, may_poll)
        BACKGROUNDS[kind] = background
        return translate

    return register


def model_of(statement: machine.Statement, target: Target) -> InstructionModel:
    name, model = type(statement).__name__, MODELS.get(type(statement))
    if model is None:
        raise SimulationError(f"the simulator does not model {name}")
    if not model.is_available(statement, target):
        form = ", ".join(str(value) for value in vars(statement).values() if _tells_the_form(value))
        raise SimulationError(f"{target.name} has no instruction {name}" + (f" ({form})" if form else ""))
    return model


def _tells_the_form(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_tells_the_form, value))
    return type(value) in (str, int, DType)


# Translates a kernel, once, into the steps that its warps run.

_MOST_UNROLLED = 2048

Body = Callable[[Warp], Pauses]


class Translator(Expressions):
    """The translator of one kernel's statements into steps."""

    def __init__(self, kernel: machine.Kernel) -> None:
        super().__init__(kernel.register_files)
        self.target = TARGETS[kernel.signature.target]
        self._pairing: set[bool] = set()

    @property
    def in_loop(self) -> bool:
        return self.depth > OUTERMOST

    def body(self, statements: machine.Body) -> Body:
        parts: list[tuple[machine.Statement, Step | FusedSteps]] = []
        with self.scope():
            self._extend(parts, statements)
        steps = [
            (statement, part.step() if isinstance(part, FusedSteps) else part) for statement, part in parts
        ]

        def run(warp: Warp) -> Pauses:
            warp.launch.budget.spend(warp, len(steps) or 1)
            for warp.statement, step in steps:
                pauses = step(warp)
                if pauses is not None:
                    yield from pauses
                    if not warp.mask:
                        return

        return run

    def _extend(
        self, parts: list[tuple[machine.Statement, Step | FusedSteps]], statements: machine.Body
    ) -> None:
        for statement in statements:
            try:
                last = parts[-1][1] if parts else None
                if isinstance(statement, machine.For) and (counter := self._unrolled(statement)):
                    for value in counter:
                        with self.scope():
                            self.alias(statement.var, constant(value, statement.var.dtype))
                            self._extend(parts, statement.body)
                elif not (isinstance(last, FusedSteps) and last.take(statement)):
                    part = model_of(statement, self.target).translate(statement, self)
                    parts += [] if part is None else [(statement, part)]
            except SimulationError as error:
                error.location = error.location or statement.location
                raise

    def _unrolled(self, loop: machine.For) -> range | None:
        """The values of a loop worth unrolling, which fixes its register indices and lets runs form."""
        bounds = [self.node(bound) for bound in (loop.start, loop.stop, loop.step)]
        if not loop.unroll or any(bound.operator != "constant" for bound in bounds) or bounds[2].detail <= 0:
            return None
        counter, inside = range(*(bound.detail for bound in bounds)), list(walk.statements(loop.body))
        leaves = any(isinstance(inner, machine.Break | machine.Continue) for inner in inside)
        return None if leaves or len(counter) * len(inside) > _MOST_UNROLLED else counter

    def agree_on_pairing(self, pair: bool) -> None:
        self._pairing.add(pair)
        if len(self._pairing) > 1:
            raise SimulationError("a kernel cannot mix tcgen05 instructions for one block and for a pair")


class TranslatedKernel:
    """A kernel ready to run. Launches share it, and do not change it."""

    def __init__(self, kernel: machine.Kernel) -> None:
        translator = Translator(kernel)
        given = (*kernel.signature.parameters, *kernel.hardware_variables)
        self.inputs = {var: translator.bind(var) for var in given}
        self.run = translator.body(kernel.body)
        self.scope_count = translator.deepest + 1
        self.layout = SharedBuffers(kernel.shared, kernel.signature.shared_bytes)


translate = lru_cache(maxsize=32)(TranslatedKernel)
