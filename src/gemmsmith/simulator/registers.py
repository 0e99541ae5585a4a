"""One warp's copy of a register file, and what may be done to each register now.

A set of registers is one large integer with 32 bits, one for each lane, for each register.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmsmith.core.errors import RaceError, SimulationError
from gemmsmith.ir import machine
from gemmsmith.simulator import formats
from gemmsmith.simulator.lanes import ALL
from gemmsmith.simulator.memory.races import BACKGROUNDS


@lru_cache(maxsize=4096)
def span(start: int, count: int) -> int:
    return ((1 << 32 * count) - 1) << 32 * start


def first(registers: int) -> int:
    return ((registers & -registers).bit_length() - 1) // 32


class Claim(NamedTuple):
    """Registers that an asynchronous instruction still writes, or only reads."""

    registers: int
    writes: bool
    statement: machine.Statement


class Bank:
    """One warp's copy of a register file."""

    __slots__ = ("busy", "claims", "file", "last_use", "touched", "undefined", "values")

    def __init__(self, file: machine.RegisterFile) -> None:
        self.file = file
        # All ones is NaN in every float type.
        poison = np.full(
            (file.size, 32 * file.dtype.itemsize), 1 if file.dtype.kind == "bool" else 0xFF, "u1"
        )
        self.values = poison.view(formats.storage(file.dtype))
        self.undefined = span(0, file.size)
        # Read or written since the last wgmma fence.
        self.touched = 0
        self.last_use: machine.Statement | None = None
        self.busy = 0
        self.claims: list[Claim] = []

    def name(self, registers: int) -> str:
        return f"`{self.file.name}[{first(registers)}]`"

    def check_index(self, index: int) -> None:
        if not 0 <= index < self.file.size:
            raise SimulationError(
                f"out of bounds: index {index} of the {self.file.size} in `{self.file.name}`"
            )

    def check_defined(self, registers: int) -> None:
        if self.undefined & registers:
            raise SimulationError(
                f"uninitialised read: register {self.name(self.undefined & registers)} was never written",
                remedy="clear or fill it first",
            )

    def check_idle(self, registers: int, writing: bool) -> None:
        for claim in self.claims:
            if claim.registers & registers and (writing or claim.writes):
                background = BACKGROUNDS[type(claim.statement)]
                assert background is not None
                instruction = background.name
                raise RaceError(
                    f"register {self.name(claim.registers & registers)} is "
                    f"{'written' if writing else 'read'} while a {instruction} that "
                    f"{'writes' if claim.writes else 'reads'} it is in flight",
                    notes=[(f"the {instruction} was issued here:", claim.statement.location)],
                    remedy="call T.wait_wgmma first" if instruction == "wgmma" else "let T.copy end first",
                )

    def note_write(self, statement: machine.Statement, registers: int, lanes: int = ALL) -> None:
        if self.busy & registers:
            self.check_idle(registers, writing=True)
        self.touched |= registers
        self.last_use = statement
        if self.undefined:
            self.undefined &= ~(registers if lanes == ALL else registers // ALL * lanes)

    def claim(self, claim: Claim) -> None:
        self.claims.append(claim)
        self.busy |= claim.registers

    def release(self, claim: Claim) -> None:
        self.claims.remove(claim)
        self.busy = 0
        for other in self.claims:
            self.busy |= other.registers
