"""Builds real cubins, which needs NVRTC but no GPU."""

from __future__ import annotations

from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine
from gemmsmith.planner.steps import Plan
from gemmsmith.runtime import nvrtc

_clean: set[tuple[str, str]] = set()


def assert_clean_build(kernel: machine.Kernel) -> nvrtc.Build:
    """The kernel builds with no spills, no repaired `wgmma` and enough registers for its roles."""
    build = nvrtc.build(print_kernel(kernel), kernel.signature.target)
    nvrtc.check_registers(kernel.signature, build)
    assert not build.serialised, build.serialised
    assert build.spill_bytes == 0, build.log
    return build


def assert_clean_plan(plan: Plan, target: Target) -> None:
    """Each of its kernels fits the target's shared memory, and builds cleanly."""
    kernels = list(plan.kernels())
    assert kernels
    for kernel in kernels:
        if (kernel.key, target.name) not in _clean:
            lowered = kernel.lower(target)
            assert lowered.signature.shared_bytes <= target.shared_limit
            assert_clean_build(lowered)
            _clean.add((kernel.key, target.name))
