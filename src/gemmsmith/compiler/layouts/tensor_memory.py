"""Tensor-memory layouts: where each element lives, and which thread's register it moves through.

Tensor memory has 128 lanes of 512 columns of 32 bits. A row of a tile takes a lane. Each further 128 rows,
and each entry of the leading axes, takes the next columns: in a (3, 128, 64) float32 buffer, element (2, 9,
5) is in lane 9, column 133. A tile of 64 rows takes the first 16 lanes of every 32.

An accumulator has a column for each element. Narrow elements of any other buffer are packed, as A must be.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from gemmsmith.compiler.analysis import effects, transfers
from gemmsmith.compiler.analysis.groups import Group, Groups
from gemmsmith.compiler.layouts.fragment import Digit, FragmentLayout
from gemmsmith.compiler.layouts.shared import flat_index
from gemmsmith.compiler.products import is_paired
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.targets import WARP, WARPGROUP
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.expr import Expr, Var

LANES, COLUMNS = 128, 512
# Tiles start on multiples of this many columns, which is also the smallest allocation.
ALIGNMENT = 32
LANE_SHIFT = 16


class TensorMemoryLayout:
    """One allocation for the whole kernel, with its buffers side by side."""

    def __init__(self, program: tile.Program) -> None:
        gemms = walk.find(program.body, tile.Gemm)
        # Every tcgen05 instruction of a kernel must agree on this.
        self.is_paired = is_paired(program)
        self.base = Var("tensor_memory", 0, COLUMNS - ALIGNMENT, ALIGNMENT, dtype=dtypes.int32)
        self._accumulators = {gemm.c.buffer for gemm in gemms}
        self._spans: dict[tile.Buffer, machine.Allocation] = {}
        used = 0
        for buffer in effects.buffers(program.body):
            if buffer.scope == "tmem":
                size = math.prod(_tile_counts(buffer)) * self._tile_columns(buffer)
                self._spans[buffer] = machine.Allocation(buffer.name, used, size, buffer.location)
                used += size
        self.allocations = tuple(self._spans.values())
        self.columns = 1 << (used - 1).bit_length() if used else 0
        if used > COLUMNS:
            raise CompileError(
                f"the kernel needs {used} columns of tensor memory, and a block has {COLUMNS}",
                next(span.location for span in self.allocations if span.offset + span.size > COLUMNS),
                notes=[
                    (f"`{span.name}` takes {span.size} columns", span.location) for span in self.allocations
                ],
                remedy="use narrower tiles, or fewer of them",
            )

    def packing(self, buffer: tile.Buffer) -> int:
        """The elements in one column."""
        return 1 if buffer in self._accumulators else per_register(buffer)

    def column(self, buffer: tile.Buffer, indices: Sequence[Expr]) -> Expr:
        """Counted from `base`."""
        *leading, row, across = (arith.cast(index, dtypes.int32) for index in indices)
        number = flat_index(_tile_counts(buffer), [*leading, arith.floordiv(row, LANES)])
        inner = arith.floordiv(across, self.packing(buffer))
        return arith.add(arith.mul(number, self._tile_columns(buffer)), inner, self._spans[buffer].offset)

    def _tile_columns(self, buffer: tile.Buffer) -> int:
        return ceildiv(buffer.extents[-1], self.packing(buffer) * ALIGNMENT) * ALIGNMENT


def per_register(buffer: tile.Buffer) -> int:
    return 4 // buffer.dtype.itemsize


def move_shape(buffer: tile.Buffer) -> machine.TmemShape:
    """With "32x32b" a thread moves its own row. A tile of 64 rows needs a shape of 16 lanes."""
    return "32x32b" if buffer.extents[-2] % LANES == 0 else "16x256b"


def move_unit(buffer: tile.Buffer) -> int:
    """The fewest elements of a row that one instruction moves."""
    return per_register(buffer) * (1 if move_shape(buffer) == "32x32b" else 8)


def move_layout(region: tile.Region, threads: int) -> FragmentLayout:
    """Of the registers that a region moves through, in their order. Warpgroups share out its columns."""
    *leading, rows, columns = region.extents
    down, across = len(leading), len(leading) + 1
    each, unit = per_register(region.buffer), move_unit(region.buffer)
    parts = max(n for n in range(1, threads // WARPGROUP + 1) if columns % (n * unit) == 0)
    width = columns // parts
    digits: tuple[Digit, ...]
    if move_shape(region.buffer) == "32x32b":
        digits = (Digit(down, WARP, 1), Digit(down, 4, WARP))
        places = list(itertools.product(range(0, rows, LANES), range(width)))
    else:
        digits = (Digit(across, 4, 2 * each), Digit(down, 8, 1), Digit(down, 4, 16))
        steps = itertools.product(range(0, width, unit), (0, 8), range(2 * each))
        places = [(half, start + place) for start, half, place in steps]
    slots = ((*entry, *place) for entry in itertools.product(*map(range, leading)) for place in places)
    return FragmentLayout(region.extents, (*digits, Digit(across, parts, width)), tuple(slots))


def movers(copy: tile.Copy, groups: Groups) -> Group:
    group = groups.working(copy, "this copy")
    if not group.is_made_of(WARP) or group.size % WARPGROUP:
        raise CompileError(
            f"this copy is reached by {group}, but each warp reaches only a quarter of tensor memory's rows",
            copy.location,
            remedy="let four warps in a row reach it, or a multiple of four",
        )
    return group


def sides(copy: tile.Copy) -> tuple[tile.Region, tile.Region]:
    """The side in tensor memory, then the one in registers."""
    return transfers.sides(copy.source, copy.destination, "tmem")


def _tile_counts(buffer: tile.Buffer) -> tuple[int, ...]:
    return (*buffer.extents[:-2], ceildiv(buffer.extents[-2], LANES))
