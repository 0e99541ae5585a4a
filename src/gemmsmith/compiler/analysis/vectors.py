"""How many neighbouring elements one access can move."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.compiler.analysis import effects
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, linear, tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import is_multiple

VECTOR_BYTES = 16


def contiguous_axis(buffer: tile.Buffer) -> int | None:
    if buffer.scope != "global":
        return len(buffer.shape) - 1 if buffer.shape else None
    units = [axis for axis, stride in enumerate(buffer.strides) if arith.constant(stride) == 1]
    return units[-1] if units else None


def aligned_length(buffer: tile.Buffer, indices: Sequence[Expr]) -> int:
    """The longest vector, in elements, that may start at this element."""
    item = buffer.dtype.itemsize
    if buffer.address is None:
        counts = [indices[-1], *([buffer.shape[-1]] if len(indices) > 1 else [])]
    else:
        pairs = zip(indices, buffer.strides, strict=True)
        counts = [arith.mul(arith.cast(i, dtypes.int64), arith.cast(step, dtypes.int64)) for i, step in pairs]
    length = 1 if buffer.dtype is dtypes.bool_ else VECTOR_BYTES // item
    while length > 1 and not (
        all(is_multiple(count, length) for count in counts)
        and (buffer.address is None or is_multiple(buffer.address, length * item))
    ):
        length //= 2
    return length


def memory_accesses(loop: tile.Parallel) -> list[effects.Access]:
    """Those in global memory first, and writes before reads."""
    found = [a for a in effects.accesses(loop.body) if a.region.buffer.scope in ("global", "shared")]
    return sorted(found, key=lambda access: (access.region.buffer.scope != "global", not access.writes))


def run_of(loop: tile.Parallel) -> tuple[int, int]:
    """The axis of the loop that walks along memory, and how many iterations of it a thread should take.

    A thread takes no more than it can move at once, since the rest would spread a warp's accesses apart.
    """
    regions = [access.region for access in memory_accesses(loop)]
    for region in regions:
        for axis, var in enumerate(loop.vars):
            if _walks_along(region, var) and arith.constant(loop.extents[axis]) != 1:
                alike = (r for r in regions if r.buffer.scope == region.buffer.scope and _walks_along(r, var))
                return axis, min(_longest_run(other, var) for other in alike)
    return max(len(loop.vars) - 1, 0), 1 if regions else 4


def crossings(loop: tile.Parallel) -> dict[tile.Buffer, int]:
    """The shared buffers that the loop transposes, each with the loop's axis that walks along its rows."""
    walked = [
        (access.storage, axis)
        for access in effects.accesses(loop.body)
        for axis, var in enumerate(loop.vars)
        if _walks_along(access.region, var) and len(_varying(access.region, loop)) > 1
    ]
    if len({axis for _, axis in walked}) < 2:
        return {}
    return {buffer: axis for buffer, axis in walked if buffer.scope == "shared"}


def _varying(region: tile.Region, loop: tile.Parallel) -> set[Var]:
    return {var for index in region.origin for var in arith.variables(index)} & set(loop.vars)


def _walks_along(region: tile.Region, var: Var) -> bool:
    axis = contiguous_axis(region.buffer)
    if axis is None:
        return False
    index = region.origin[axis]
    terms = linear.linear(index).terms
    return 1 in (terms.get(var), terms.get(arith.cast(var, index.dtype)))


def _longest_run(region: tile.Region, var: Var) -> int:
    start = {var: arith.const(0, var.dtype)}
    return aligned_length(region.buffer, [arith.substitute(index, start) for index in region.origin])
