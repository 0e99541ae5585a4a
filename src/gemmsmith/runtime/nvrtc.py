"""Builds CUDA source into a cubin. It needs no GPU, and threads build in parallel."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
from typing import TYPE_CHECKING, NamedTuple

from gemmsmith.core.errors import CompileError, DeviceError, UnavailableError
from gemmsmith.runtime import driver, libraries

if TYPE_CHECKING:
    from gemmsmith.ir.signature import Signature

# Without contraction a kernel rounds exactly where its Machine IR does, as it does in the simulator.
OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v", "--diag-suppress=68,177,186,549,550")

# Earlier ones serialise `wgmma` in some kernels, which are then right but slower.
PREFERRED_FROM = (12, 9)

_INVALID_OPTION = 5


class Build(NamedTuple):
    cubin: bytes
    log: str
    # For each thread, when the kernel starts.
    registers: int
    spill_bytes: int
    # The lines in which ptxas says that it repaired or serialised `wgmma`, or ignored `setmaxnreg`.
    serialised: tuple[str, ...]
    ptx: str = ""


def found() -> libraries.Found:
    """The NVRTC that builds our kernels."""
    if (best := _load()) is None:
        raise UnavailableError(f"building a kernel needs NVRTC: {driver.install('cuda')}")
    return best


@functools.cache
def _load() -> libraries.Found | None:
    """The search takes milliseconds, so a failure is remembered too."""
    seen = []
    for each in itertools.chain(
        libraries.from_wheels("nvrtc", _version_of), libraries.from_search("nvrtc", _version_of)
    ):
        if driver.supports(each.version[0]) and each.version >= PREFERRED_FROM:
            return each
        seen.append(each)
    return max(seen, key=lambda each: (driver.supports(each.version[0]), each.version), default=None)


def _version_of(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _call(function: str, *arguments: object) -> None:
    if status := getattr(found().library, function)(*arguments):
        raise DeviceError(f"{function} failed with NVRTC error {status}")


def version() -> tuple[int, int]:
    major, minor = found().version
    return major, minor


def build(source: str, target_name: str) -> Build:
    """A real cubin for an `sm_*` architecture, so that ptxas checks every instruction."""
    options = [option.encode() for option in (f"--gpu-architecture={target_name}", *OPTIONS)]
    if version() >= (12, 9):
        # The driver's own cache would start CUDA, and a hit in it has no log to count registers from.
        options.append(b"--no-cache")
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        array = (ctypes.c_char_p * len(options))(*options)
        status = found().library.nvrtcCompileProgram(program, len(options), array)
        log = _output(program, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        if status == _INVALID_OPTION:
            major, minor = version()
            raise UnavailableError(
                f"NVRTC {major}.{minor} cannot build for {target_name}: install a newer one"
            )
        if status:
            raise CompileError(
                f"NVRTC could not build the kernel for {target_name}:\n{log or f'error {status}'}"
            )
        cubin, ptx = _output(program, "nvrtcGetCUBIN"), _output(program, "nvrtcGetPTX")
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
    return Build(
        cubin,
        log,
        registers=max(map(int, re.findall(r"Used (\d+) registers", log)), default=0),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        serialised=tuple(re.findall(r"^.*\(C75\d\d\).*$", log, re.MULTILINE)),
        ptx=ptx.rstrip(b"\0").decode(),
    )


def _output(program: ctypes.c_void_p, function: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"{function}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(function, program, buffer)
    return buffer.raw


def check_registers(signature: Signature, built: Build) -> None:
    """Refuses a kernel whose `setmaxnreg` would wait for ever."""
    available = built.registers * signature.threads
    if signature.claimed_registers > available:
        raise CompileError(
            f"the roles of {signature.name} claim {signature.claimed_registers} registers, but its "
            f"{signature.threads} threads start with {built.registers} each, {available} in all",
            remedy="ask for fewer registers in some role",
        )
