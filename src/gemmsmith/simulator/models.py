"""Ties each statement of Machine IR to its model. All that the simulator knows of one is at its `@models`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine

if TYPE_CHECKING:
    from gemmsmith.simulator.state import Step

# Whether a target has an instruction, in the form that this statement gives it.
Availability = Callable[[Any, Target], bool]
# Takes a statement and the `Translator`. It gives None if there is nothing to run.
Translation = Callable[[Any, Any], "Step | Run | None"]
_T = TypeVar("_T", bound=Translation)


class Run(ABC):
    """Consecutive statements that become one step, which is quicker."""

    @abstractmethod
    def take(self, statement: machine.Statement) -> bool:
        """Adds the statement if it can run at once with the others."""

    @abstractmethod
    def step(self) -> Step: ...


class Background(NamedTuple):
    """An instruction whose accesses last until something waits for them, as race reports describe it."""

    name: str
    remedy: str
    # Whether it sees ordinary writes only after `fence.proxy.async`.
    async_proxy: bool = False


class Model(NamedTuple):
    translate: Translation
    is_available: Availability
    background: Background | None
    may_poll: bool


MODELS: dict[type[machine.Statement], Model] = {}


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
        MODELS[kind] = Model(translate, on, background, may_poll)
        return translate

    return register


def model_of(statement: machine.Statement, target: Target) -> Model:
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
