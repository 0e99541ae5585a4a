"""Which GPU serves a call, a card or the simulator, and the blocks that change it."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from gemmsmith.core.blocks import Assignment, block
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.precision import Mode
from gemmsmith.core.targets import TARGETS, Target
from gemmsmith.core.view import Device
from gemmsmith.runtime.protocols import Gpu as Gpu


class Setting(NamedTuple):
    """Everything in the caller's context that changes how a call is served."""

    simulation: Gpu | None = None
    lowered_to: Target | None = None
    precision: Mode = "full"
    batch_invariant: bool = False


_SETTING: ContextVar[Setting | None] = ContextVar("gemmsmith.setting", default=None)

# None outside the blocks below. Whoever remembers a plan or a function puts this in its key.
setting = _SETTING.get


def simulation() -> Gpu | None:
    """The simulated GPU that host arrays stand on, if there is one."""
    current = setting()
    return None if current is None else current.simulation


def default_precision() -> Mode:
    """The mode of a call that names none."""
    current = setting()
    return "full" if current is None else current.precision


def default_batch_invariant() -> bool:
    """That of a call which does not say."""
    current = setting()
    return current is not None and current.batch_invariant


def gpu_for(device: Device) -> Gpu | None:
    """The GPU that runs kernels on this device's memory."""
    if device.kind == "cpu":
        return simulation()
    from gemmsmith.runtime.card import card

    return card(device.ordinal, (setting() or Setting()).lowered_to)


def target_named(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"unknown target {name!r}: use one of {', '.join(TARGETS)}")
    return TARGETS[name]


@block
def simulating(gpu: Gpu) -> Iterator[None]:
    """Makes `gpu` serve host memory in this thread or task."""
    with using((setting() or Setting())._replace(simulation=gpu)):
        yield


@block
def lowered_to(target: str) -> Iterator[None]:
    """Makes cards report an older target, so that its instructions can be tested and timed on them."""
    with using((setting() or Setting())._replace(lowered_to=target_named(target))):
        yield


@block
def defaulting_to(**defaults: Any) -> Iterator[None]:
    """Sets fields of the `Setting`, such as the `precision` of calls that name none."""
    with using((setting() or Setting())._replace(**defaults)):
        yield


def using(new: Setting | None) -> Assignment[Setting | None]:
    """Brings back what `setting` once gave."""
    return Assignment(_SETTING, new)
