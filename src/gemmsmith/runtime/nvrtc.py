"""Builds CUDA source into a cubin. It needs no GPU, and threads build in parallel."""

from __future__ import annotations

import functools
import importlib
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from gemmsmith.core.errors import CompileError, DeviceError, UnavailableError

if TYPE_CHECKING:
    from gemmsmith.ir.signature import Signature

# Without contraction a kernel rounds exactly where its Machine IR does, as it does in the simulator.
OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v", "--diag-suppress=68,177,186,549,550")

_MISSING = "building a kernel needs NVRTC: pip install 'gemmsmith[cuda]'"
_INVALID_OPTION = 5


class Build(NamedTuple):
    cubin: bytes
    log: str
    # For each thread, when the kernel starts.
    registers: int
    spill_bytes: int
    # The lines in which ptxas says that it repaired or serialised `wgmma`, or ignored `setmaxnreg`.
    serialised: tuple[str, ...]


def _bindings() -> Any:
    if (module := _load()) is None:
        raise UnavailableError(_MISSING)
    return module


@functools.cache
def _load() -> Any:
    """The search takes milliseconds, so a failure is remembered too."""
    try:
        module = importlib.import_module("cuda.bindings.nvrtc")
        module.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return module


def _call(function: str, *arguments: object) -> list[Any]:
    status, *results = getattr(_bindings(), function)(*arguments)
    if int(status):
        raise DeviceError(f"{function} failed with {status.name}")
    return list(results)


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return int(major), int(minor)


def build(source: str, target_name: str) -> Build:
    """A real cubin for an `sm_*` architecture, so that ptxas checks every instruction."""
    options = [option.encode() for option in (f"--gpu-architecture={target_name}", *OPTIONS)]
    if version() >= (12, 9):
        # The driver's own cache would start CUDA, and a hit in it has no log to count registers from.
        options.append(b"--no-cache")
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _bindings().nvrtcCompileProgram(program, len(options), options)
        log = _output(program, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        if int(status) == _INVALID_OPTION:
            major, minor = version()
            raise UnavailableError(
                f"NVRTC {major}.{minor} cannot build for {target_name}: install a newer one"
            )
        if int(status):
            raise CompileError(f"NVRTC could not build the kernel for {target_name}:\n{log or status.name}")
        cubin = _output(program, "nvrtcGetCUBIN")
    finally:
        _call("nvrtcDestroyProgram", program)
    return Build(
        cubin,
        log,
        registers=max(map(int, re.findall(r"Used (\d+) registers", log)), default=0),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        serialised=tuple(re.findall(r"^.*\(C75\d\d\).*$", log, re.MULTILINE)),
    )


def _output(program: Any, function: str) -> bytes:
    (size,) = _call(f"{function}Size", program)
    buffer = bytearray(size)
    _call(function, program, buffer)
    return bytes(buffer)


def check_registers(signature: Signature, built: Build) -> None:
    """Refuses a kernel whose `setmaxnreg` would wait for ever."""
    available = built.registers * signature.threads
    if signature.claimed_registers > available:
        raise CompileError(
            f"the roles of {signature.name} claim {signature.claimed_registers} registers, but its "
            f"{signature.threads} threads start with {built.registers} each, {available} in all",
            remedy="ask for fewer registers in some role",
        )
