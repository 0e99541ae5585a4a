"""Programs for the native launcher: each step's C calls, with their arguments laid out in advance."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from gemmsmith.core.errors import ArgumentError, Error
from gemmsmith.runtime import driver

# (COPY, size, address, 0) fills the frame. (STORE, offset, source, addend) writes a word of it.
# (CALL, offset, function, number) takes its arguments from there.
COPY, STORE, CALL = range(3)
# The sources of a word, beside the places among the values and the `Register`s below.
ZERO, FRAME = -1, -2
# Calls that every program may make. Its own are numbered after them.
OTHER_CONTEXT, PUSH_CONTEXT, CREATE_HANDLE, FIRST_CALL = range(1, 5)

# All of the launcher's stack lies within a page, which needs no probe.
FRAME_BYTES, FRAME_ALIGNMENT = 3328, 128
# Every call passes this many words. In C's conventions a function ignores those that it does not declare.
MOST_ARGUMENTS = 24
# A pool is the function that creates a handle, and then for each handle a lock and the handle.
POOL_HANDLES = 64

# `struct`'s code for an address, or for any argument of a call. It is also that of a kernel's pointer, so an
# address needs one slot however it is used.
WORD = ctypes.c_int64._type_
_INSTRUCTION = struct.Struct("4q")
_DRIVER_FUNCTIONS = (
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuThreadExchangeStreamCaptureMode",
)

# Makes the error for a function's status.
Failure = Callable[[int], Error]


_Word = TypeVar("_Word")


class Header(NamedTuple, Generic[_Word]):
    instruction_bytes: _Word
    context: _Word
    ordinal: _Word
    # Zero if no step needs a handle.
    pool: _Word
    # The driver's functions.
    get_current: _Word
    get_device: _Word
    push: _Word
    pop: _Word
    exchange_capture_mode: _Word


class Late(NamedTuple):
    """One of the values that come with each run."""

    place: int
    offset: int = 0
    # "real" or "imag", for one part of a number.
    part: str = ""


class Register(NamedTuple):
    """A word that the launcher knows: the stream, a pool's handle, or an address in the frame."""

    source: int
    offset: int = 0


STREAM, HANDLE = Register(-3), Register(-4)
Number = int | float | complex


class Pool:
    """A library's handles in one card's primary context. The launcher creates and lends them."""

    def __init__(self, create: Any, failure: Failure) -> None:
        self.failure = failure
        self.words = (ctypes.c_uint64 * (1 + 2 * POOL_HANDLES))(_address(create))


class Frame:
    """One step's calls, and the bytes of their arguments. The functions take only integers and pointers."""

    def __init__(self, pool: Pool | None = None) -> None:
        self.pool, self.image = pool, bytearray()
        # By their offsets, which ascend within a cell, since every store writes a whole word.
        self.late: list[tuple[int, str, Late]] = []
        self.calls: list[tuple[int, Any, Failure]] = []
        self._registers: list[tuple[int, Register]] = []

    def data(self, content: bytes, alignment: int = 8) -> Register:
        """Adds bytes, and gives their address."""
        self.image += bytes(-len(self.image) % alignment)
        address = Register(FRAME, len(self.image))
        self.image += content + bytes(-len(content) % 8)
        return address

    def store(self, address: Register, offset: int, value: Late | Register, code: str = WORD) -> None:
        if isinstance(value, Late):
            self.late.append((address.offset + offset, code, value))
        else:
            self._registers.append((address.offset + offset, value))

    def words(self, *values: int | Late | Register) -> Register:
        """Adds an array of them, and gives its address."""
        address = self.data(struct.pack(f"{len(values)}q", *(x if isinstance(x, int) else 0 for x in values)))
        for place, value in enumerate(values):
            if not isinstance(value, int):
                self.store(address, 8 * place, value)
        return address

    def call(self, function: Any, arguments: Sequence[int | Late | Register], failure: Failure) -> None:
        assert len(arguments) <= MOST_ARGUMENTS
        self.calls.append((self.words(*arguments).offset, function, failure))

    @cached_property
    def opening(self) -> bytes:
        """The instructions that do not depend on which values the step is given."""
        self._content = ctypes.create_string_buffer(bytes(self.image))
        copy = _INSTRUCTION.pack(COPY, len(self.image), ctypes.addressof(self._content), 0)
        return copy + b"".join(_INSTRUCTION.pack(STORE, at, *x) for at, x in self._registers)


# Frames in order, each with what stands at the places of its late values, or None if they stay as they are.
Script = list[tuple[Frame, Sequence[Late | Number] | None]]


def given(script: Script, values: Sequence[Late | Number]) -> Script:
    """With `values` at the places of its late ones."""
    return [(frame, values if own is None else [_looked_up(x, values) for x in own]) for frame, own in script]


def _looked_up(late: Late | Number, values: Sequence[Late | Number] | None) -> Late | Number:
    if values is None or not isinstance(late, Late):
        return late
    value = values[late.place]
    if isinstance(value, Late):
        # The imaginary part of a part is zero, and its real part is itself.
        is_zero = value.part and late.part == "imag"
        return 0 if is_zero else Late(value.place, value.offset + late.offset, value.part or late.part)
    number: Number = getattr(value, late.part) if late.part else value
    # Adding zero would lose the sign of a zero.
    return number + late.offset if late.offset else number


class Program:
    """A script that the launcher can run, with a value for each of `buffers`."""

    def __init__(self, script: Script, buffers: Sequence[str], context: driver.Context) -> None:
        self.buffers, self._script, self._library = tuple(buffers), script, driver.library()
        self.pool = next((frame.pool for frame, _ in script if frame.pool), None)
        # Each value has its own slot. Another type or a part of one has a further slot.
        self._codes: list[str | None] = [None] * len(buffers)
        self._further: dict[tuple[int, str, str], int] = {}
        self._failures: dict[int, Failure] = {
            OTHER_CONTEXT: lambda _: ArgumentError("a program runs only in its card's primary context"),
            PUSH_CONTEXT: lambda status: driver.failure(status, f"using cuda:{context.ordinal}"),
            **({} if self.pool is None else {CREATE_HANDLE: self.pool.failure}),
        }
        calls = {frame: self._calls(frame) for frame in dict.fromkeys(frame for frame, _ in script)}
        instructions = b"".join(
            frame.opening
            + b"".join(self._store(at, code, _looked_up(late, values)) for at, code, late in frame.late)
            + calls[frame]
            for frame, values in script
        )
        header = Header(
            len(instructions),
            context.handle,
            context.ordinal,
            0 if self.pool is None else ctypes.addressof(self.pool.words),
            *(_address(getattr(self._library, name)) for name in _DRIVER_FUNCTIONS),
        )
        self._content = ctypes.create_string_buffer(struct.pack(f"{len(header)}Q", *header) + instructions)
        self.address = ctypes.addressof(self._content)

    @property
    def takes_plain_values(self) -> bool:
        """Whether the launcher reads only one word for each of `buffers`. Otherwise they need `packer`."""
        return not self._further

    def failure(self, status: int) -> Error:
        """The error for a status of the launcher."""
        return self._failures[status >> 32](status & 0xFFFFFFFF)

    def packer(self) -> Callable[..., bytes]:
        """What turns Python's values into the launcher's. It raises as `struct.pack` does."""
        # "?" takes any object.
        pack = struct.Struct("".join(_padded(code or "?") for code in self._codes)).pack
        further = [(place, part) for place, part, _ in self._further]
        if not further:
            return pack
        return lambda *x: pack(
            *x, *[getattr(x[place], part) if part else x[place] for place, part in further]
        )

    def _calls(self, frame: Frame) -> bytes:
        instructions = []
        for offset, function, failure in frame.calls:
            self._failures[number := FIRST_CALL + len(self._failures)] = failure
            instructions.append(_INSTRUCTION.pack(CALL, offset, _address(function), number))
        return b"".join(instructions)

    def _store(self, offset: int, code: str, value: Late | Number) -> bytes:
        if not isinstance(value, Late):
            (word,) = struct.unpack("q", struct.pack(_padded(code), value))
            return _INSTRUCTION.pack(STORE, offset, ZERO, word)
        slot = value.place
        if value.part or self._codes[slot] not in (None, code):
            slot = self._further.setdefault((slot, value.part, code), len(self._codes))
        self._codes[slot : slot + 1] = [code]
        return _INSTRUCTION.pack(STORE, offset, slot, value.offset)


def assemble(script: Script, buffers: Sequence[str], ordinal: int) -> Program | None:
    """None if a frame is too large for the launcher, or a constant for its type."""
    if any(len(frame.image) > FRAME_BYTES for frame, _ in script):
        return None
    try:
        return Program(script, buffers, driver.context(ordinal))
    except (struct.error, OverflowError):
        return None


def _padded(code: str) -> str:
    return f"{code}{8 - struct.calcsize(code)}x"


def _address(function: Any) -> int:
    return ctypes.c_uint64.from_address(ctypes.addressof(function)).value
