"""The choices that make one tensor-core plan, as tuning records store them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from gemmsmith.backends.protocol import Knobs
from gemmsmith.kernels.gemm.spec import Tiling

# No knob is anywhere near this, and it keeps a damaged record from costing time or memory.
_LARGEST = 4096
# The fields of a tiling whose knobs have other names.
_KNOBS = {"num_stages": "stages", "num_consumers": "teams", "defer_store": "defer"}


@dataclass(frozen=True)
class Choice:
    tiling: Tiling
    # Computes the transposed product, so that a short M can lie along the instruction's adjustable side.
    swap: bool = False
    # The parts that K is cut into.
    parts: int = 1
    # The rows of clusters that the schedule visits together.
    band: int = 8

    def knobs(self) -> Knobs:
        tiling = {_KNOBS.get(name, name): value for name, value in vars(self.tiling).items()}
        return {**tiling, "swap": self.swap, "parts": self.parts, "band": self.band}


def parse(knobs: Knobs) -> Choice | str:
    """The choice, or what is wrong with the knobs. One that has a default may be left out."""
    fields = {
        _KNOBS.get(f.name, f.name): f
        for kind in (Tiling, Choice)
        for f in dataclasses.fields(kind)
        if f.name != "tiling"
    }
    for name, value in knobs.items():
        if name not in fields:
            return f"it has no knob {name!r}"
        kind = bool if isinstance(fields[name].default, bool) else int
        if type(value) is not kind or (kind is int and not 1 <= value <= _LARGEST):
            return f"{value!r} is no value for its knob {name!r}"
    missing = [
        name for name, field in fields.items() if field.default is dataclasses.MISSING and name not in knobs
    ]
    if missing:
        return f"the knobs lack {', '.join(missing)}"
    own = {name: knobs[name] for name in ("swap", "parts", "band") if name in knobs}
    return Choice(
        Tiling(**{fields[name].name: value for name, value in knobs.items() if name not in own}), **own
    )
