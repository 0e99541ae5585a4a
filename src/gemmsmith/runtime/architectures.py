"""Which targets' kernels run on which cards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemmsmith.core.errors import ArgumentError, UnavailableError
from gemmsmith.core.targets import TARGETS, Target

if TYPE_CHECKING:
    from gemmsmith.ir.signature import Signature


def runs_on(target: Target, capability: int) -> bool:
    """Whether a card has every instruction of `target`, once the kernel is built for that card."""
    if target.tensor_core != "mma":
        return capability == target.capability
    # A target without wgmma or tcgen05 uses nothing newer than TMA.
    return capability >= min(target.capability, 90)


def best_target(capability: int, shared_limit: int) -> Target:
    """The newest target whose instructions and shared memory a card has."""
    usable = [t for t in TARGETS.values() if runs_on(t, capability) and t.shared_limit <= shared_limit]
    if not usable:
        raise UnavailableError(
            f"this needs a GPU of compute capability 8.0 or newer, and this one has {capability / 10}"
        )
    return max(usable, key=lambda t: (t.capability == capability, t.has_tma, t.has_float8, t.shared_limit))


def architecture(capability: int) -> str:
    """NVRTC's name for a card."""
    return next((t.name for t in TARGETS.values() if t.capability == capability), f"sm_{capability}")


def check_runs_on(signature: Signature, capability: int, gpu_name: str) -> None:
    # Below sm_80 it is for NVRTC to say which kernels can do without the newer instructions.
    if not runs_on(TARGETS[signature.target], max(capability, 80)):
        raise ArgumentError(
            f"{signature.name} was compiled for {signature.target}, whose instructions {gpu_name} lacks: "
            f"compile it for {architecture(capability)}"
        )
