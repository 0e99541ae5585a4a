"""Checks and times any contenders on one product.

bench = Workbench(Device("cuda"))
mine = Contender(lambda a, b, out: kernel(a, b, out, stream=bench.stream))
bench.compare(Case.parse("4096", layout="nt"), {"mine": mine, "cuBLAS": contenders.cublas(bench)})
"""

from __future__ import annotations

import functools
import math
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gemmsmith.bench import check
from gemmsmith.bench.arena import Arena, CardArena, HostArena
from gemmsmith.bench.case import Case
from gemmsmith.bench.pool import pool_of
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import Error
from gemmsmith.core.view import Device
from gemmsmith.runtime import streams
from gemmsmith.runtime.streams import Stream
from gemmsmith.runtime.timing import (
    DEFAULT_SECONDS,
    ROTATED_BYTES,
    SPIN_SECONDS,
    Clock,
    GraphClock,
    HostClock,
    Stopwatch,
    race,
)

_MOST_SETS = 128
# In elements: each operand is aligned as if it had an allocation of its own.
_ALIGNMENT = 256


@dataclass(frozen=True)
class Contender:
    # Called as `multiply(a, b, out)`. On a card it must work on the workbench's stream.
    multiply: Callable[..., object]
    # Applied beforehand to each of the three: a `gs.Array` on a card, and a NumPy array on the CPU.
    convert: Callable[[Any], Any] = lambda array: array
    # False where `convert` copies, which leaves the result where the workbench cannot see it.
    checked: bool = True


class Outcome(NamedTuple):
    """A contender that raised, or left some of its result unwritten, has no time."""

    seconds: float | None
    fault: str | None = None


class Checked(Protocol):
    """What contenders race on."""

    @property
    def sets(self) -> Sequence[tuple[Any, ...]]: ...

    def poison(self) -> None:
        """Fills the first set's result with what no product gives."""

    def fault(self) -> str | None:
        """How the first set's result is inaccurate, if it is. Raises if some of it was never written."""


def count_sets(set_bytes: int, rotated_bytes: int) -> int:
    return min(max(math.ceil(rotated_bytes / set_bytes), 1), _MOST_SETS)


class Operands:
    """Sets of `(a, b, out)` to rotate over, and the means to check the first set's result."""

    def __init__(self, case: Case, allocate: Callable[[DType, int], Arena], rotated_bytes: int) -> None:
        block = pool_of(case.dtype).block
        a, b, out = case.operands
        a_size, b_size, out_size = (math.ceil(x.size / _ALIGNMENT) * _ALIGNMENT for x in (a, b, out))
        count = count_sets(case.nbytes, rotated_bytes)
        inputs = allocate(case.dtype, count * (a_size + b_size))
        inputs.repeat(block)
        self._out, self._results = out, allocate(case.dtype, count * out_size)
        self._results.fill(check.POISON, count * out_size)
        self._reference = check.Reference(case, 0, count * a_size)
        self.sets = [
            (
                inputs.array(i * a_size, a),
                inputs.array(count * a_size + i * b_size, b),
                self._results.array(i * out_size, out),
            )
            for i in range(count)
        ]

    def poison(self) -> None:
        self._results.fill(check.POISON, self._out.size)

    def fault(self) -> str | None:
        result = self._results.read(self._out.size).reshape(self._out.shape)
        check.require_written(result)
        return self._reference.first_error(result)


class Workbench:
    def __init__(self, device: Device, rotated_bytes: int = ROTATED_BYTES) -> None:
        self.device = device
        self.rotated_bytes = rotated_bytes
        self._clock: Clock = HostClock(settle=functools.partial(time.sleep, SPIN_SECONDS))
        self.allocate: Callable[[DType, int], Arena] = HostArena
        # The raw handle of the stream that contenders work on.
        self.stream: int | None = None
        if device.kind == "cuda":
            stream = Stream(device)
            self.stream, self._clock = stream.handle, GraphClock(stream)
            self.allocate = functools.partial(CardArena, stream=stream)

    def operands(self, case: Case) -> Operands:
        return Operands(case, self.allocate, self.rotated_bytes)

    def compare(
        self, case: Case | Checked, contenders: Mapping[str, Contender], seconds: float = DEFAULT_SECONDS
    ) -> dict[str, Outcome]:
        """Checks each contender, then races them. One that fails does not stop the others."""
        operands = self.operands(case) if isinstance(case, Case) else case
        if self.stream is not None:
            # The contenders' stream waits for no other on which an operand was made.
            streams.synchronize(self.device)
        stopwatches: dict[str, Stopwatch] = {}
        faults: dict[str, str | None] = {}
        for name, contender in contenders.items():
            try:
                stopwatch = self._prepare(contender, operands)
                faults[name] = _fault_of(stopwatch, operands) if contender.checked else None
                stopwatches[name] = stopwatch
            except Exception as error:
                faults[name] = describe(error)
        times = race(stopwatches, seconds)
        return {name: Outcome(times.get(name), faults[name]) for name in contenders}

    def _prepare(self, contender: Contender, operands: Checked) -> Stopwatch:
        return self._clock.prepare(
            [
                functools.partial(contender.multiply, *map(contender.convert, arrays))
                for arrays in operands.sets
            ]
        )


def _fault_of(stopwatch: Stopwatch, operands: Checked) -> str | None:
    """Checks the very calls that are about to be timed."""
    operands.poison()
    stopwatch(0)
    return operands.fault()


def describe(error: Exception) -> str:
    """Our own errors explain themselves. Any other is named, with the line that raised it."""
    if isinstance(error, Error):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
