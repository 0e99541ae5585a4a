"""The files that users name: read as UTF-8, and replaced whole or not at all."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemmsmith.core.errors import ArgumentError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError(f"cannot read {path}: it must be UTF-8 text, so save it as that") from None
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None


def write(path: Path, content: bytes) -> None:
    """After a full disk, an interrupt or a crash, the file is either the old one or the new one."""
    with _writing(path):
        if is_stream(path):
            path.write_bytes(content)
            return
        with _draft(path) as (draft, target):
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)


def check_writable(path: Path) -> None:
    """Raises what `write` would, so that it is known before a long run. It changes nothing."""
    with _writing(path):
        if not is_stream(path):
            with _draft(path):
                pass


def is_same(first: Path, second: Path) -> bool:
    """Whether two names lead to one file, which need not exist yet."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which can be neither read back nor replaced."""
    if path.as_posix().startswith(("/dev/std", "/dev/fd/")):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """An empty file with the permissions of the one that it will replace, and that one, behind any link."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".gemmsmith-{os.urandom(8).hex()}")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
        yield draft, target
    finally:
        draft.unlink(missing_ok=True)
