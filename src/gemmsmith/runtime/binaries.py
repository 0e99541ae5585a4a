"""Cubins with their signatures: from the disk cache, or else printed, built and stored there."""

from __future__ import annotations

import functools
import hashlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gemmsmith.core import forks
from gemmsmith.core.errors import CompileError
from gemmsmith.core.version import __version__
from gemmsmith.ir.signature import Signature
from gemmsmith.runtime import cache, nvrtc, serialise

if TYPE_CHECKING:
    from gemmsmith.ir import machine

_LOGGER = logging.getLogger("gemmsmith")
# Of an entry's content. Releases that share a folder must not read each other's layouts.
_FORMAT = 1


class Binary(NamedTuple):
    # A digest of everything that went into it.
    name: str
    symbol: str
    spill_bytes: int
    signature: Signature
    cubin: bytes


def obtain(key: str | None, build: Callable[[], machine.Kernel], target: str, architecture: str) -> Binary:
    """The kernel lowered for `target`, as a cubin for `architecture`.

    With a key, a hit neither calls `build` nor imports the compiler. Without, the printed source is the key.
    """
    if key is not None:
        name = _digest(architecture, _package_digest(), target, key)
        with _lock(name):
            return _stored(name) or _compile(name, *_printed(build()), architecture)
    kernel, source = _printed(build())
    name = _digest(architecture, source, serialise.to_json(kernel.signature))
    with _lock(name):
        return _stored(name) or _compile(name, kernel, source, architecture)


@functools.lru_cache(maxsize=1024)
def _lock(name: str) -> threading.Lock:
    """Lets threads that want the same kernel wait for one build."""
    return forks.lock()


def _digest(*parts: str) -> str:
    return hashlib.sha256(ascii((_FORMAT, nvrtc.version(), nvrtc.OPTIONS, parts)).encode()).hexdigest()[:40]


@functools.cache
def _package_digest() -> str:
    """Stands for the library's kernels and its compiler, so that no edit or upgrade meets a stale entry.

    A zipped or frozen package has no sources to read, and only its version tells it apart.
    """
    root, digest = Path(__file__).parents[1], hashlib.sha256(__version__.encode())
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()


def _stored(name: str) -> Binary | None:
    content = cache.read(name)
    if content is None:
        return None
    try:
        symbol, spill_bytes, signature, cubin = content.split(b"\n", 3)
        return Binary(name, symbol.decode(), int(spill_bytes), serialise.from_json(signature), cubin)
    except ValueError:
        return None


def _printed(kernel: machine.Kernel) -> tuple[machine.Kernel, str]:
    from gemmsmith.compiler.cuda.printer import print_kernel

    return kernel, print_kernel(kernel)


def _compile(name: str, kernel: machine.Kernel, source: str, architecture: str) -> Binary:
    from gemmsmith.compiler.cuda.names import symbol

    signature = kernel.signature
    try:
        built = nvrtc.build(source, architecture)
        nvrtc.check_registers(signature, built)
    except CompileError as error:
        error.location = kernel.location
        raise
    _LOGGER.debug(
        "built %s for %s: %d registers, %d bytes spilled",
        *(signature.name, architecture, built.registers, built.spill_bytes),
    )
    for line in built.serialised:
        _LOGGER.warning("%s will run slowly: %s", signature.name, line)
    binary = Binary(name, symbol(signature.name), built.spill_bytes, signature, built.cubin)
    header = f"{binary.symbol}\n{binary.spill_bytes}\n{serialise.to_json(signature)}\n"
    cache.write(name, header.encode() + built.cubin)
    return binary
