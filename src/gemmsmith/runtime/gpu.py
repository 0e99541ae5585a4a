"""What the layers above see of a GPU, whether it is a card or the simulator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gemmsmith.core.blocks import Assignment, block
from gemmsmith.core.errors import ArgumentError, UnavailableError
from gemmsmith.core.precision import Mode
from gemmsmith.core.targets import TARGETS, Target
from gemmsmith.core.view import Device, View

if TYPE_CHECKING:
    from gemmsmith.ir import machine
    from gemmsmith.ir.signature import Signature
    from gemmsmith.runtime.tensor_maps import Encoded

Arguments = Mapping[str, View | int | float]


class Launch(Protocol):
    def __call__(self, stream: int, /, *late_values: int | float) -> None:
        """Starts the kernel. For each late name, in order, pass a tensor's address or a scalar's value.

        A late address is trusted to be as well aligned as the kernel requires.
        """


class Entry(NamedTuple):
    """One checked set of arguments for a kernel that takes a list."""

    # In the order of the signature's parameters.
    values: tuple[int | float, ...]
    # Only a card has these.
    tensor_maps: tuple[Encoded, ...] = ()


class ListLaunch(Protocol):
    def __call__(self, stream: int, late_values: Sequence[Sequence[int | float]], /) -> None:
        """Like `Launch`, with the late values of each entry. They are trusted to fit their parameters."""


class Function(Protocol):
    """A kernel that is ready to run on one GPU."""

    @property
    def signature(self) -> Signature: ...

    @property
    def spill_bytes(self) -> int:
        """What each thread spills from registers to memory. The simulator has no such limit."""

    def resident_blocks(self) -> int:
        """How many blocks the whole device runs at once, in whole clusters."""

    def prepare(self, arguments: Arguments, late: Sequence[str] = ()) -> Launch:
        """Checks the arguments, which include the late ones, and does all the work that launches share.

        The launch keeps alive the memory of every view that is not late.
        """

    def prepare_entry(self, arguments: Arguments) -> Entry:
        """Checks one entry for a kernel that takes a list. Many lists may hold it."""

    def prepare_list(
        self, entries: Sequence[Entry], numbers: Sequence[Mapping[str, int]], late: Sequence[str]
    ) -> ListLaunch:
        """`numbers` replace scalars of each entry, on which only the grid may depend.

        All tensors are late.
        """


class Gpu(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def target(self) -> Target: ...

    @property
    def multiprocessors(self) -> int: ...

    @property
    def device(self) -> Device: ...

    @property
    def simulated(self) -> bool: ...

    def load(self, key: str | None, build: Callable[[], machine.Kernel]) -> Function:
        """The kernel that `build` makes. `key` names its whole configuration: a hit never calls `build`."""


class Setting(NamedTuple):
    """Everything in the caller's context that changes how a call is served."""

    simulation: Gpu | None = None
    lowered_to: Target | None = None
    precision: Mode = "full"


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


def gpu_for(device: Device) -> Gpu | None:
    """The GPU that runs kernels on this device's memory."""
    if device.kind == "cpu":
        return simulation()
    from gemmsmith.runtime.card import card

    return card(device.ordinal, (setting() or Setting()).lowered_to)


def nearest_target(gpu: Gpu) -> Target:
    """Its target, or the oldest for a card that is older still.

    The passes around cuBLAS's routines need few of that target's instructions, and NVRTC checks each one.
    """
    try:
        return gpu.target
    except UnavailableError:
        return TARGETS["sm_80"]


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
def defaulting_to(precision: Mode) -> Iterator[None]:
    with using((setting() or Setting())._replace(precision=precision)):
        yield


def using(new: Setting | None) -> Assignment[Setting | None]:
    """Brings back what `setting` once gave."""
    return Assignment(_SETTING, new)
