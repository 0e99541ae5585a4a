"""Where records live: the user's file, which is only ever appended to."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gemmsmith.core.errors import ArgumentError
from gemmsmith.dispatch.tuning.records import Contents, Record, in_force, parse, serialise
from gemmsmith.runtime import cache, files

_MOST_LINES_NAMED = 3
# Records that a file could not take. They serve until the process ends.
_unsaved: dict[Path, list[Record]] = {}
_watchers: list[Callable[[], None]] = []
_warned: set[str] = set()


def path() -> Path:
    return cache.folder() / "tuning.jsonl"


def own() -> Sequence[Record]:
    """The user's records, oldest first. What cannot be read is reported once."""
    file = path()
    try:
        status = file.stat()
        saved, skipped = _read(file, status.st_mtime_ns, status.st_size)
    except (FileNotFoundError, NotADirectoryError):
        saved, skipped = Contents()
    except OSError as error:
        saved, skipped = Contents()
        _warn(f"gemmsmith cannot read the tuning records in {file}: {error.strerror or error}")
    if skipped:
        _warn(f"gemmsmith skips, but keeps, some tuning records in {file}: {_summary(skipped)}")
    return (*saved, *_unsaved.get(file, ()))


def add(records: Sequence[Record]) -> None:
    """Stores records. If the folder cannot take them, warns and keeps them for this process."""
    file = path()
    try:
        _append(file, serialise([*_unsaved.get(file, ()), *records]))
        _unsaved.pop(file, None)
    except OSError as error:
        _unsaved.setdefault(file, []).extend(records)
        _warn(
            f"gemmsmith cannot keep tuning records in {file} ({error.strerror or error}), so they end with "
            "this process: set GEMMSMITH_CACHE_DIR to a writable folder of your own"
        )
    finally:
        announce_change()


def export_to(file: Path) -> int:
    """Writes the user's records that are in force, and gives their number."""
    records = in_force(own())
    check_export(file)
    there, answered = _held_by(file), {record.question for record in records}
    if lost := sum(record.question not in answered for record in in_force(there.records)) + there.newer:
        raise ArgumentError(
            f"{file} holds tuning records that are not among yours ({lost}), and the export would destroy "
            "them: import it first, delete it, or export to another file"
        )
    if there.skipped and not records:
        raise ArgumentError(f"there are no records to export, so {file} stays as it is")
    files.write(file, serialise(records))
    return len(records)


def check_export(file: Path) -> None:
    if files.is_same(file, path()):
        raise ArgumentError(f"{file} is the record file itself: name another")
    files.check_writable(file)


def check_report(file: Path) -> None:
    """Raises unless a report or a picture can be written there at no cost in records."""
    check_export(file)
    if (there := _held_by(file)).records or there.newer:
        raise ArgumentError(f"{file} holds tuning records, which a report would destroy: name another file")


def _held_by(file: Path) -> Contents:
    try:
        return Contents() if files.is_stream(file) else parse(file.read_bytes())
    except OSError:
        return Contents()


def import_from(file: Path) -> Contents:
    """Puts a file's records in force. Gives those that were new, and the lines that were skipped."""
    records, skipped = parse(files.read_text(file).encode())
    if skipped and not records:
        raise ArgumentError(
            f"{file} holds no usable tuning record: {_summary(skipped)}. It must be JSON lines in UTF-8"
        )
    present = in_force(own())
    new = tuple(record for record in in_force(records) if record not in present)
    if new:
        try:
            _append(path(), serialise(new))
        except OSError as error:
            raise ArgumentError(f"cannot write {path()}: {error.strerror or error}") from None
        announce_change()
    return Contents(new, skipped)


def watch(forget: Callable[[], None]) -> None:
    """Calls `forget` whenever this process changes what dispatch would choose."""
    _watchers.append(forget)


def announce_change() -> None:
    for forget in _watchers:
        forget()


@functools.lru_cache(maxsize=4)
def _read(file: Path, *state: int) -> Contents:
    return parse(file.read_bytes())


def _append(file: Path, text: bytes) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(file, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        # A local file system already keeps appends apart. A networked one needs the lock.
        _lock(stream, "LOCK_EX")
        try:
            # The first newline ends any line that a killed writer left unfinished.
            stream.write(b"\n" + text)
            stream.flush()
        finally:
            # Closing would not unlock it while a child forked meanwhile has it open.
            _lock(stream, "LOCK_UN")


def _lock(stream: object, operation: str) -> None:
    with suppress(ImportError, OSError):
        fcntl = importlib.import_module("fcntl")
        fcntl.flock(stream, getattr(fcntl, operation))


def _summary(skipped: Sequence[str]) -> str:
    more = len(skipped) - _MOST_LINES_NAMED
    return "; ".join(skipped[:_MOST_LINES_NAMED]) + (f"; and {more} more" if more > 0 else "")


def _warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
