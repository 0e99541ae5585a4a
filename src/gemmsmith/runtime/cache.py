"""The folder of compiled kernels, which any number of processes may share.

An entry appears whole, by a rename, and carries a checksum. Whatever goes wrong costs only a rebuild.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
import stat
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

LIMIT_BYTES = 512 << 20
# Without it nothing is read or written.
enabled = True

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_warned: dict[Path, object] = {}


class Entry(NamedTuple):
    name: str
    size: int
    # When it was last written or read, in seconds since the epoch.
    used: float


def folder() -> Path:
    """Where gemmsmith keeps files from one run to the next."""
    chosen = os.environ.get("GEMMSMITH_CACHE_DIR")
    if chosen:
        return Path(os.path.expanduser(chosen))
    if (platformdirs := _platformdirs()) is not None:
        return Path(platformdirs.user_cache_dir("gemmsmith", appauthor=False))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gemmsmith"


@functools.cache
def _platformdirs() -> ModuleType | None:
    """Each new shape asks for the folder, and a failed import searches the whole path again."""
    try:
        return importlib.import_module("platformdirs")
    except ImportError:
        return None


def read(name: str) -> bytes | None:
    if not enabled:
        return None
    path = _kernels() / f"{name}{_SUFFIX}"
    try:
        _check_private(path.parent.stat())
        with path.open("rb") as file:
            # The folder may have been open to others once.
            _check_private(os.fstat(file.fileno()))
            stored = file.read()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(name, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def write(name: str, content: bytes) -> None:
    """Stores an entry. If the folder cannot take it, warns once for that folder."""
    if not enabled:
        return
    kernels, mine = _kernels(), object()
    try:
        _publish(kernels, name, content)
        _evict()
    except OSError as error:
        if _warned.setdefault(kernels, mine) is mine:
            warnings.warn(
                f"gemmsmith cannot keep compiled kernels in {kernels} ({error.strerror or error}), so each "
                "process builds them again: set GEMMSMITH_CACHE_DIR to a writable folder of your own",
                RuntimeWarning,
                stacklevel=2,
            )


def entries() -> list[Entry]:
    """Least recently used first. What a killed writer left behind is listed, so that it ages out too."""
    found = []
    with suppress(OSError), os.scandir(_kernels()) as files:
        for file in files:
            with suppress(OSError):
                if file.name.endswith(_SUFFIX):
                    status = file.stat()
                    found.append(Entry(file.name.removesuffix(_SUFFIX), status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def clear() -> int:
    """Deletes every compiled kernel and nothing else. Gives how many were deleted."""
    return sum(map(_remove, entries()))


def _kernels() -> Path:
    return folder() / "kernels"


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _check_private(status: os.stat_result) -> None:
    """Whoever can write entries can run code on this user's GPU."""
    if os.name == "posix" and (
        status.st_uid not in (os.geteuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError("another user can write to it")


def _publish(kernels: Path, name: str, content: bytes) -> None:
    kernels.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    kernels.mkdir(mode=0o700, exist_ok=True)
    _check_private(kernels.stat())
    draft = kernels / f"draft-{os.urandom(8).hex()}{_SUFFIX}"
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(_checksum(name, content) + content)
        # The draft is gone if another process has just cleared the cache.
        with suppress(FileNotFoundError):
            draft.replace(kernels / f"{name}{_SUFFIX}")
    finally:
        draft.unlink(missing_ok=True)


def _evict() -> None:
    present = entries()
    excess = sum(entry.size for entry in present) - LIMIT_BYTES
    for entry in present:
        if excess <= 0:
            break
        _remove(entry)
        excess -= entry.size


def _remove(entry: Entry) -> bool:
    try:
        (_kernels() / f"{entry.name}{_SUFFIX}").unlink()
    except OSError:
        return False
    return True
