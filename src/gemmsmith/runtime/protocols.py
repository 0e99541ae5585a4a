"""What a card and the simulator both implement: a GPU, its kernels and their launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.targets import TARGETS, Target
from gemmsmith.core.view import Device, View

if TYPE_CHECKING:
    from gemmsmith.ir import machine
    from gemmsmith.ir.signature import Signature

Arguments = Mapping[str, View | int | float]


class Launch(Protocol):
    def __call__(self, stream: int, /, *late_values: int | float) -> None:
        """Starts the kernel. For each late name, in order, pass a tensor's address or a scalar's value.

        A late address is trusted to be as well aligned as the kernel requires.
        """


class Encoded(NamedTuple):
    """The bytes of one TMA descriptor."""

    content: bytes
    # False for an empty tensor, whose descriptor points at a stand-in.
    follows_address: bool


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


def nearest_target(gpu: Gpu) -> Target:
    """Its target, or the oldest for a card that is older still.

    The passes around cuBLAS's routines need few of that target's instructions, and NVRTC checks each one.
    """
    try:
        return gpu.target
    except UnavailableError:
        return TARGETS["sm_80"]
