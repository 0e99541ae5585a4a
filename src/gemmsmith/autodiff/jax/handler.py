"""The handler that XLA's FFI calls, as generated code: it finds a call's program and launches it.

A call is known by its words: the digest of its description, its GPU, and the rank and sizes of each buffer.
The handler looks them up in a hash table, and hands whatever it cannot launch to Python, which may add an
entry. The structures are those of `xla/ffi/api/c_api.h` in jaxlib.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_int32, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, ClassVar

from gemmsmith.core import forks
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.planner.steps import SCRATCH_ALIGNMENT
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.builder import INDEX, INT8, INT32, POINTER, Builder, Type, Value

# The oldest version that has all that is used here. XLA refuses a handler whose version it has dropped.
API_VERSION = (0, 1)
DIGEST_WORDS = 4
EXECUTE = 3
_METADATA, _COMMAND_BUFFER_COMPATIBLE, _UNKNOWN_ERROR = 1, 1, 2
_BUCKETS, _MESSAGE_BYTES = 1024, 4096
_INTERRUPTED = b"gemmsmith was interrupted\0"


def _structure(*wide: str, **others: Any) -> Any:
    """A C structure. The fields that are only named are pointers or 64-bit integers."""
    fields = [*((name, c_int64) for name in wide), *others.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


_HEAD = ("struct_size", "extension_start")
_VERSION = _structure(*_HEAD, major_version=c_int32, minor_version=c_int32)
_ARGS, _RETS = (_structure(*_HEAD, "size", "types", name) for name in ("args", "rets"))
_ATTRS = _structure(*_HEAD, "size", "types", "names", "attrs")
_FRAME = _structure(*_HEAD, "api", "ctx", stage=c_int32, args=_ARGS, rets=_RETS, attrs=_ATTRS)
_BUFFER = _structure(*_HEAD, dtype=c_int32, data=c_int64, rank=c_int64, dims=c_int64)
_SPAN = _structure("ptr", "len")
_EXTENSION = _structure("struct_size", type=c_int32, next=c_int64, metadata=c_int64)
_ABOUT = _structure("struct_size", api_version=_VERSION, traits=c_int32)
# The places of functions in `XLA_FFI_Api`, after its version and one pointer.
FUNCTIONS = {"Error_Create": 0, "Stream_Get": 4, "DeviceOrdinal_Get": 17}
_API = _structure(*_HEAD, api_version=_VERSION, internal_api=c_int64, functions=c_int64)

# What Python is shown of a call. `status` is that of a launch which failed. Python sets `is_served`, or else
# writes a message.
Visit = _structure(
    *("text", "text_size", "words", "word_count", "addresses", "stream", "stage", "bucket", "status"),
    "is_served",
    message=ctypes.c_char * _MESSAGE_BYTES,
)
# Its words follow it. With no program, Python serves the call. `scratch` is that address's place.
_ENTRY = _structure("next", "launch", "program", "scratch", "word_count")
_GLOBALS = _structure("python", buckets=c_int64 * _BUCKETS)
_CALLBACK = ctypes.CFUNCTYPE(None, c_void_p)


def _get(structure: Any, pointer: Value, path: str, type: Type = INDEX) -> Value:
    return pointer.code.load(type, pointer + _offset(structure, path))


def _set(structure: Any, pointer: Value, path: str, value: Value) -> None:
    pointer.code.store(value, pointer + _offset(structure, path))


def _offset(structure: Any, path: str) -> int:
    name, _, rest = path.partition(".")
    inner = _offset(dict(structure._fields_)[name], rest) if rest else 0
    return int(getattr(structure, name).offset + inner)


@dataclass(frozen=True)
class _Handler:
    """`XLA_FFI_Handler`. With no frame it gives the address of its globals."""

    SIGNATURE: ClassVar[tuple[Type, ...]] = (POINTER,)
    has_stream: bool
    is_capturable: bool

    def write(self, code: Builder, processor: compiler.Processor) -> None:
        (frame,), shared = code.parameters, _zeroed_global(code, ctypes.sizeof(_GLOBALS))
        with code.when(_integer(frame).equals(0)):
            _leave(_integer(shared))
        extension = _get(_FRAME, frame, "extension_start", POINTER)
        with (
            code.when(~_integer(extension).equals(0)),
            code.when(_get(_EXTENSION, extension, "type", INT32).equals(_METADATA)),
        ):
            self._describe(_get(_EXTENSION, extension, "metadata", POINTER))
            _leave(code.index(0))

        stream = ordinal = code.index(0)
        if self.has_stream:
            stream, ordinal = _ask(frame, "Stream_Get", INDEX), _ask(frame, "DeviceOrdinal_Get", INT32)
        # The attributes are in the order of their names: "call" and "digest".
        attributes = _get(_FRAME, frame, "attrs.attrs", POINTER)
        text, digest = (code.load(POINTER, attributes + 8 * place) for place in range(2))
        words, count, addresses, low_bits = _decoded(frame, _get(_SPAN, digest, "ptr", POINTER), ordinal)
        bucket = shared + _GLOBALS.buckets.offset + _hash(words, count) % _BUCKETS * 8
        entry, stage = _found(bucket, words, count), _get(_FRAME, frame, "stage", INT32).cast("sext", INDEX)
        status = code.variable(code.index(0))
        with code.when(~_integer(entry).equals(0)):
            with code.when(~stage.equals(EXECUTE)):
                _leave(code.index(0))
            program = _get(_ENTRY, entry, "program")
            with code.when(~program.equals(0) & low_bits.equals(0)):
                scratch = addresses + _get(_ENTRY, entry, "scratch") * 8
                code.store(code.load(INDEX, scratch).round_up(SCRATCH_ALIGNMENT), scratch)
                status.set(code.call(_get(_ENTRY, entry, "launch"), program, stream, addresses))
                with code.when(status.get().equals(0)):
                    _leave(code.index(0))

        shown = {"text": _get(_SPAN, text, "ptr"), "text_size": _get(_SPAN, text, "len"), "words": words}
        shown |= {"word_count": count, "addresses": addresses, "stream": stream, "stage": stage}
        _visit(frame, _get(_GLOBALS, shared, "python"), shown | {"bucket": bucket, "status": status.get()})

    def _describe(self, metadata: Value) -> None:
        code = metadata.code
        _set(_ABOUT, metadata, "api_version.struct_size", code.index(ctypes.sizeof(_VERSION)))
        _set(_ABOUT, metadata, "api_version.extension_start", code.index(0))
        for name, number in zip(("major", "minor"), API_VERSION, strict=True):
            _set(_ABOUT, metadata, f"api_version.{name}_version", code.constant(INT32, number))
        traits = _COMMAND_BUFFER_COMPATIBLE * self.is_capturable
        _set(_ABOUT, metadata, "traits", code.constant(INT32, traits))


def _decoded(frame: Value, digest: Value, ordinal: Value) -> tuple[Value, Value, Value, Value]:
    """The call's words and their count, its addresses and then a zero, and their misaligned bits."""
    code, inputs = frame.code, _get(_FRAME, frame, "args.size")
    buffers = inputs + _get(_FRAME, frame, "rets.size")

    def buffer(place: Value) -> Value:
        args, rets = (_get(_FRAME, frame, path, POINTER) for path in ("args.args", "rets.rets"))
        return code.load(POINTER, code.select(place < inputs, args + place * 8, rets + (place - inputs) * 8))

    count = code.variable(buffers + DIGEST_WORDS + 1)
    with code.loop(buffers) as place:
        count.set(count.get() + _get(_BUFFER, buffer(place), "rank"))
    words, addresses = _stack(count.get()), _stack(buffers + 1)
    code.copy(digest, words, code.index(8 * DIGEST_WORDS))
    code.store(ordinal, words + 8 * DIGEST_WORDS)
    cursor, bits = code.variable(words + 8 * (DIGEST_WORDS + 1)), code.variable(code.index(0))
    with code.loop(buffers) as place:
        rank, address = (_get(_BUFFER, buffer(place), name) for name in ("rank", "data"))
        code.store(address, addresses + place * 8)
        bits.set(bits.get() | address)
        code.store(rank, cursor.get())
        code.copy(_get(_BUFFER, buffer(place), "dims", POINTER), cursor.get() + 8, rank * 8)
        cursor.set(cursor.get() + (rank + 1) * 8)
    code.store(code.index(0), addresses + buffers * 8)
    return words, count.get(), addresses, bits.get() % MAX_ALIGNMENT


def _hash(words: Value, count: Value) -> Value:
    """FNV-1a's step, a word at a time."""
    code = words.code
    mixed = code.variable(code.index(0))
    with code.loop(count) as place:
        mixed.set((mixed.get() ^ code.load(INDEX, words + place * 8)) * 0x100000001B3)
    return mixed.get() ^ (mixed.get() >> 40)


def _found(bucket: Value, words: Value, count: Value) -> Value:
    """The entry with those words, or null."""
    code = words.code
    entry, is_done = code.variable(code.load(POINTER, bucket)), code.variable(code.index(0))
    with code.while_below(is_done, 1):
        current, differences = entry.get(), code.variable(code.index(0))
        with code.when(~_integer(current).equals(0)):
            differences.set(_get(_ENTRY, current, "word_count") ^ count)
            with code.when(differences.get().equals(0)), code.loop(count) as place:
                theirs = code.load(INDEX, current + ctypes.sizeof(_ENTRY) + place * 8)
                differences.set(differences.get() | theirs ^ code.load(INDEX, words + place * 8))
            with code.when(~differences.get().equals(0)):
                entry.set(_get(_ENTRY, current, "next", POINTER))
        is_done.set(differences.get().equals(0).cast("zext", INDEX))
    return entry.get()


def _visit(frame: Value, python: Value, shown: dict[str, Value]) -> None:
    """Ctrl-C can end the callback before its first line, so a call fails unless Python says otherwise."""
    code = frame.code
    visit = code.slot(ctypes.sizeof(Visit))
    for name, value in {**shown, "is_served": code.index(0)}.items():
        _set(Visit, visit, name, value)
    _set(Visit, visit, "message", code.constant(INT8.vector(len(_INTERRUPTED)), list(_INTERRUPTED)))
    code.call(python, visit)
    with code.when(_get(Visit, visit, "is_served").equals(0)):
        error = code.constant(INT32, _UNKNOWN_ERROR)
        code.result.set(_call(frame, "Error_Create", visit + Visit.message.offset, error)[0])


def _call(frame: Value, function: str, first: Value, second: Value) -> tuple[Value, Value]:
    """One of XLA's functions that take two fields. It gives their error, and the second's address."""
    code, api = frame.code, _get(_FRAME, frame, "api", POINTER)
    arguments = code.slot(32)
    for place, value in enumerate((code.index(24 + second.type.size), code.index(0), first, second)):
        code.store(value, arguments + 8 * place)
    address = code.load(INDEX, api + _API.functions.offset + 8 * FUNCTIONS[function])
    return code.call(address, arguments), arguments + 24


def _ask(frame: Value, function: str, type: Type) -> Value:
    code = frame.code
    error, answer = _call(frame, function, _get(_FRAME, frame, "ctx"), code.constant(type, 0))
    with code.when(~error.equals(0)):
        _leave(error)
    return code.load(type, answer).cast("sext", INDEX)


def _integer(pointer: Value) -> Value:
    return pointer.cast("ptrtoint", INDEX)


def _leave(result: Value) -> None:
    """Returns from inside a `when`."""
    result.code.ir.ret(result.node)


def _stack(words: Value) -> Value:
    code = words.code
    node = code.ir.alloca(code.lowered(INDEX), words.node)
    node.type = code.lowered(POINTER)
    return Value(code, POINTER, node)


def _zeroed_global(code: Builder, size: int) -> Value:
    from llvmlite import ir

    array = ir.ArrayType(code.lowered(INT8), size)
    node = ir.GlobalVariable(code.module, array, "globals")
    node.initializer, node.align, node.type = ir.Constant(array, None), 8, code.lowered(POINTER)
    return Value(code, POINTER, node)


class Handler:
    """One loaded handler. It is never unloaded, nor is an entry freed, since XLA may call it at any time."""

    def __init__(
        self, serve: Callable[[Handler, Any], None], *, has_stream: bool, is_capturable: bool
    ) -> None:
        self.has_stream, self._serve = has_stream, serve
        self._code = compiler.load(_Handler(has_stream, is_capturable))
        self._callback = _CALLBACK(self._visited)
        self._kept: list[object] = []
        self._lock = forks.lock()
        self.function = self._code.call
        _GLOBALS.from_address(self.function(None)).python = ctypes.cast(self._callback, c_void_p).value

    def _visited(self, address: int) -> None:
        visit = Visit.from_address(address)
        try:
            self._serve(self, visit)
            visit.is_served = 1
        except BaseException as error:
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            visit.message = message[: _MESSAGE_BYTES - 1].decode(errors="ignore").encode()

    def remember(self, visit: Any, launch: int, program: Any, scratch: int) -> None:
        """Later calls with the same words go to `launch(program.address, stream, addresses)`."""
        fields = 0, launch, 0 if program is None else program.address, scratch, visit.word_count
        entry, head = (c_int64 * (len(fields) + visit.word_count))(*fields, *words_of(visit)), visit.bucket
        with self._lock:
            self._kept.append((entry, program))
            entry[0] = c_int64.from_address(head).value
            # The handler takes no lock: it sees the list with the whole entry or without it.
            c_int64.from_address(head).value = ctypes.addressof(entry)


def words_of(visit: Any) -> tuple[int, ...]:
    return integers(visit.words, visit.word_count)


def integers(address: int, count: int) -> tuple[int, ...]:
    return tuple((c_int64 * count).from_address(address))
