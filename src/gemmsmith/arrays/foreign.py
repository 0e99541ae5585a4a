"""Libraries that we reach through DLPack. Their results are computed in our storage and then handed over."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from gemmsmith.arrays import dlpack
from gemmsmith.arrays.library import Library, needs_gradient
from gemmsmith.arrays.storage import Own, Storage
from gemmsmith.core import forks
from gemmsmith.core.errors import ArgumentTypeError, Error
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.runtime import streams


class Foreign(Own):
    name = "DLPack"

    def adopt(self, array: Any, stream: int | None) -> Storage:
        if getattr(array, "requires_grad", False):
            raise needs_gradient()
        return self._borrowed(array, stream)

    def _borrowed(self, array: Any, stream: int | None) -> Storage:
        try:
            device = dlpack.device_of(array)
            if stream is None:
                stream = 0 if device == CPU else self.current_stream(device)
            reusing = None if device == CPU else self.reusing_stream(array, device, stream)
            return Storage(dlpack.read(array, device, stream, reusing), stream)
        except Error:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentTypeError(f"it cannot be exported through DLPack ({error})") from error

    def reusing_stream(self, array: Any, device: Device, stream: int) -> int | None:
        """One that may wait for `stream`, and behind whose work the producer reuses the array's memory."""
        return None

    def probe(self, array: Any) -> tuple[Hashable, int]:
        return object(), 0


FOREIGN = Foreign()

_held: deque[tuple[streams.Event, list[object]]] = deque()
_held_lock = forks.lock()


def hold_until_read(views: Sequence[View], library: Library, stream: int | None) -> None:
    """Keeps the producers of borrowed device memory from reusing it before the work now on `stream` ends.

    Each does so in the order of a stream of its own. Where that is known it is made to wait, and the loan
    ends with the call. Other loans are kept, and returned at later calls.
    """
    loans = [view.owner for view in views if isinstance(view.owner, dlpack.Loan)]
    device = views[0].device
    if device == CPU or not loans:
        return
    stream = library.current_stream(device) if stream is None else stream
    if streams.is_capturing(device, stream):
        return
    waiting = {loan.stream for loan in loans} - {stream}
    if not waiting:
        return
    event = streams.Event(device, timed=False)
    event.record(stream)
    for other in waiting:
        if other is not None:
            event.hold(other)
    with _held_lock:
        while _held and _held[0][0].done():
            _held.popleft()
        if None in waiting:
            _held.append((event, [loan for loan in loans if loan.stream is None]))
