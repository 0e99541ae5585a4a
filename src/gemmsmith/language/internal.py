"""Words that only the library's own kernels use. They are not public, and check little."""

from __future__ import annotations

import dataclasses

from gemmsmith.core import dtypes
from gemmsmith.ir import arith, tile
from gemmsmith.language.tracing import buffers
from gemmsmith.language.tracing.buffers import Buffer, Element
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import here
from gemmsmith.language.tracing.values import Scalar, Value, int32, static, typed


def take_list(capacity: int) -> None:
    """Makes a launch pass up to `capacity` entries, each with every parameter. The first gives the grid."""
    current().capacity = static(capacity, "the number of entries")


def promise_to_drain() -> None:
    """Says that each block waits for all that others send to it, so the cluster need not meet at the end."""
    current().drains = True


def enter(entry: Scalar) -> None:
    """Until the end of the enclosing loop or branch, parameters have the values that they have in `entry`.

    Whole warps pass the same entry. A parameter that is also used elsewhere must be the same in all entries.
    """
    builder = current()
    builder.together("a change of entry")
    builder.emit(tile.Enter(int32(entry, "an entry"), location=here()))


def tma_prefetch(source: Buffer | Element, destination: Buffer) -> None:
    """Asks L2 for what `T.tma_copy(source, destination)` loads elsewhere in the kernel.

    L2 stays coherent, so this may come before `T.pdl_sync`.
    """
    builder = current()
    builder.together("a prefetch")
    regions = map(buffers.region, buffers.pair(source, destination, "a prefetch"))
    builder.emit(tile.TmaPrefetch(*regions, location=here()))


def store_remote(element: Element, value: Scalar, rank: Scalar, barrier: Element) -> None:
    """Starts to store a 32-bit shared element in another block, whose `barrier` must expect the bytes.

    `rank` and `barrier` are the same throughout an enclosing `T.Parallel`.
    """
    node, signal = element.node, buffers.barrier(barrier, "a remote store")
    stored, place = typed(value, node.dtype), element.place().indices
    current().emit(tile.RemoteStore(node, place, stored, int32(rank, "a rank"), signal, location=here()))


def dot_bytes(word: Value, other: int, total: Value) -> Value:
    """`T.dp4a` on values: an int32 plus the products of the four int8 in a uint32 and in a constant."""
    words = word.expr, arith.const(other, dtypes.uint32), arith.bitcast(total.expr, dtypes.uint32)
    return Value(arith.bitcast(arith.on_words("dp4a", *words), dtypes.int32))


def transposed(tiles: Buffer) -> Buffer:
    """Shared tiles that are one line of squares, with rows of 128 bytes, as a line across the other axis.

    If TMA fills each square with its transpose, a tensor core finds the whole tile's transpose here. No
    barriers are inserted between uses of the two.
    """
    *stages, rows, columns = tiles.node.shape
    name = current().label(f"{tiles.node.name}_transposed")
    return Buffer(
        dataclasses.replace(tiles.node, name=name, shape=(*stages, columns, rows), transpose_of=tiles.node)
    )
