"""Reads and writes the elements of fragments and local buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gemmsmith.compiler.layouts.shared import flat_index
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr


def register(file: machine.RegisterFile, index: int | Expr) -> machine.Register:
    return machine.Register(file, arith.as_expr(index), dtype=file.dtype)


def read_slot(context: Context, fragment: tile.Buffer, slot: int) -> Expr:
    file = context.storage.file(fragment)
    if not context.storage.is_packed(fragment):
        return arith.cast(register(file, slot), fragment.dtype)
    word, place = divmod(slot, 4 // fragment.dtype.itemsize)
    return arith.unpack(register(file, word), fragment.dtype)[place]


def write_slots(context: Context, fragment: tile.Buffer, values: Mapping[int, Expr]) -> None:
    file = context.storage.file(fragment)
    if not context.storage.is_packed(fragment):
        for slot, value in values.items():
            context.emit(machine.Assign, register(file, slot), arith.cast(value, file.dtype))
        return
    each = 4 // fragment.dtype.itemsize
    words: dict[int, dict[int, Expr]] = defaultdict(dict)
    for slot, value in values.items():
        words[slot // each][slot % each] = value
    for word, parts in words.items():
        old = arith.unpack(register(file, word), fragment.dtype)
        if len(parts) < each:
            context.zeroed_files[file] = None
        context.emit(
            machine.Assign, register(file, word), arith.pack(parts.get(i, old[i]) for i in range(each))
        )


def as_words(values: Sequence[Expr]) -> list[Expr]:
    """Packed into 32-bit words. Wider values stay as they are."""
    each = 4 // values[0].dtype.itemsize
    if not each:
        return list(values)
    return [arith.pack(values[at : at + each]) for at in range(0, len(values), each)]


def local_register(context: Context, buffer: tile.Buffer, indices: Sequence[Expr]) -> machine.Register:
    if buffer.dtype.itemsize != buffer.storage.dtype.itemsize:
        raise CompileError(
            f"`{buffer.name}` views registers of {buffer.storage.dtype} as {buffer.dtype}, of another size",
            context.location,
            remedy="view a shared buffer instead, or convert each value with `T.reinterpret`",
        )
    narrow = [arith.cast(index, dtypes.int32) for index in indices]
    return register(context.storage.file(buffer), flat_index(buffer.extents, narrow))
