"""The GPU generations that kernels are compiled for, what each one offers, and the models that we know."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Literal

# What every generation has: the threads of a warp, of a warpgroup and at most of a block, the most blocks
# along each axis of a grid, and the widest access of one thread.
WARP, WARPGROUP, MAX_THREADS = 32, 128, 1024
GRID_LIMITS = (2**31 - 1, 65535, 65535)
VECTOR_BYTES = 16


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    capability: int
    # The most shared memory that one block may ask for, in bytes.
    shared_limit: int
    # The newest tensor-core instruction. Every target also has mma.sync.
    tensor_core: Literal["mma", "wgmma", "tcgen05"]

    @property
    def has_tma(self) -> bool:
        """Also clusters, stmatrix, elect and dependent launches, which all arrived together."""
        return self.capability >= 90

    @property
    def has_float8(self) -> bool:
        """Whether float8 is converted and multiplied in hardware."""
        return self.capability >= 89

    @property
    def moves_registers(self) -> bool:
        """Whether `setmaxnreg` exists."""
        return self.name.endswith("a")


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 80, 166912, "mma"),
        Target("sm_86", 86, 101376, "mma"),
        Target("sm_89", 89, 101376, "mma"),
        Target("sm_90a", 90, 232448, "wgmma"),
        Target("sm_100a", 100, 232448, "tcgen05"),
        Target("sm_120", 120, 101376, "mma"),
    )
}


@dataclass(frozen=True, slots=True)
class Model:
    """The rates of one model of Hopper card. Cards with the same instructions can differ widely in them."""

    # What a kernel gets from memory, scaled to 132 multiprocessors.
    bytes_per_microsecond: float
    # The speed of one multiprocessor's tensor cores, beside an H100's.
    tensor_share: float = 1.0


H100 = Model(2.9e6)
_MODELS = {
    "H100": H100,
    "H200": Model(4.2e6),
    # These two are from data sheets. An H20 has 78 multiprocessors, 4 TB/s and 148 TFLOP/s.
    "H800": H100,
    "H20": Model(5.8e6, tensor_share=0.25),
}


@functools.cache
def model_named(name: str) -> Model | None:
    """For the driver's name of a card, such as "NVIDIA GH200 480GB" or "NVIDIA H20-3e"."""
    match = re.search(r"H\d+", name)
    return _MODELS.get(match[0]) if match else None
