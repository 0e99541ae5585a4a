"""Kernels that take a list of argument sets in one launch. Only the library's kernels use this.

Every parameter then has a value in each entry of the list. Those of the first entry give the grid.
"""

from __future__ import annotations

from gemmsmith.ir import tile
from gemmsmith.language.builder import current
from gemmsmith.language.source import here
from gemmsmith.language.values import Scalar, int32, static


def allow(capacity: int) -> None:
    """Makes this such a kernel, with room for `capacity` entries."""
    current().capacity = static(capacity, "the number of entries")


def enter(entry: Scalar) -> None:
    """Until the end of the enclosing loop or branch, parameters have the values that they have in `entry`.

    Whole warps pass the same entry. A parameter that is also used elsewhere must be the same in all entries.
    """
    builder = current()
    builder.together("a change of entry")
    builder.emit(tile.Enter(int32(entry, "an entry"), location=here()))
