"""Words that only the library's own kernels use. They are not public, since `gs.jit` cannot pass a list."""

from __future__ import annotations

import dataclasses

from gemmsmith.ir import tile
from gemmsmith.language.tracing.buffers import Buffer
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import here
from gemmsmith.language.tracing.values import Scalar, int32, static


def take_list(capacity: int) -> None:
    """Makes a launch pass up to `capacity` entries, each with every parameter. The first gives the grid."""
    current().capacity = static(capacity, "the number of entries")


def enter(entry: Scalar) -> None:
    """Until the end of the enclosing loop or branch, parameters have the values that they have in `entry`.

    Whole warps pass the same entry. A parameter that is also used elsewhere must be the same in all entries.
    """
    builder = current()
    builder.together("a change of entry")
    builder.emit(tile.Enter(int32(entry, "an entry"), location=here()))


def transposed(tiles: Buffer) -> Buffer:
    """Shared tiles that are one line of squares, with rows of 128 bytes, as a line across the other axis.

    If TMA fills each square with its transpose, a tensor core finds the whole tile's transpose here. No
    barriers are inserted between uses of the two.
    """
    *stages, rows, columns = tiles.node.shape
    name = current().label(f"{tiles.node.name}_turned")
    return Buffer(
        dataclasses.replace(tiles.node, name=name, shape=(*stages, columns, rows), turns=tiles.node)
    )
