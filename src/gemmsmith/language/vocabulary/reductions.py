"""Reductions along an axis of a tile."""

from __future__ import annotations

from typing import Literal

from gemmsmith.ir import tile
from gemmsmith.language.tracing import regions
from gemmsmith.language.tracing.buffers import Buffer
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import static


def reduce_sum(buffer: Buffer, out: Buffer, dim: int = -1, clear: bool = True) -> None:
    """Sums along `dim`. Without `clear`, what `out` holds takes part."""
    _reduce("sum", buffer, out, dim, clear)


def reduce_max(buffer: Buffer, out: Buffer, dim: int = -1, clear: bool = True) -> None:
    _reduce("max", buffer, out, dim, clear)


def reduce_min(buffer: Buffer, out: Buffer, dim: int = -1, clear: bool = True) -> None:
    _reduce("min", buffer, out, dim, clear)


def reduce_absmax(buffer: Buffer, out: Buffer, dim: int = -1, clear: bool = True) -> None:
    _reduce("absmax", buffer, out, dim, clear)


def _reduce(
    operator: Literal["sum", "max", "min", "absmax"], buffer: Buffer, out: Buffer, dim: int, clear: bool
) -> None:
    operation, builder = f"T.reduce_{operator}", current()
    builder.together(operation)
    source = regions.region(regions.box(buffer, f"the source of {operation}", ["fragment", "shared"]))
    destination = regions.region(regions.box(out, f"the result of {operation}", ["fragment", "shared"]))
    kept = [number for number, axis in enumerate(buffer.axes) if axis.kept]
    axis = kept[static(dim, f"dim, for `{buffer.name}`,", -len(kept), len(kept) - 1)]
    rest = tuple(source.extents[number] for number in source.axes if number != axis)
    if rest != destination.shape:
        raise error(
            f"{operation} of {buffer!r} along dim {dim} does not fit {out!r}",
            f"give the result the shape {rest or (1,)}",
            (f"`{out.name}` is allocated here:", out.node.location),
        )
    builder.emit(tile.Reduce(operator, source, destination, axis, bool(clear), location=here()))
