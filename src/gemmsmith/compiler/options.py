"""Switches that a kernel's author may set."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    # These govern what the compiler picks by itself. Explicit operations are never replaced.
    warp_specialise: bool = True
    tma: bool = True
    wgmma: bool = True
    # Without it the author orders what single threads do, and no kernel is refused for want of a barrier.
    orders_threads: bool = True
    # A promise that no int32 or int64 comes near its limits, even in a reordered sum, that `ceildiv` has
    # positive divisors, and that no quotient by zero is used. The code then takes no care of those cases.
    strict_overflow: bool = False
