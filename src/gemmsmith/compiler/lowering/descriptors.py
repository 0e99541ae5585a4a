"""The 64-bit descriptors through which wgmma and tcgen05 read a tile in shared memory.

Bits 0-13 hold the address, 16-29 the leading offset and 32-45 the stride offset, each in units of 16 bytes,
and bits 62-63 the swizzle. For a K-major tile with 128-byte panels the stride offset is 1024, the distance
between groups of eight rows, and the leading offset is unused.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gemmsmith.compiler.layouts.shared import PIECE, Demand, SharedLayout
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.products import Operand
from gemmsmith.core import dtypes
from gemmsmith.core.location import Location
from gemmsmith.ir import arith
from gemmsmith.ir.expr import Expr
from gemmsmith.ir.facts import facts

_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}
_FIELD_LIMIT = 1 << 14


def demands(a: Operand, b: Operand, rows: int, columns: int, location: Location) -> Iterator[Demand]:
    """For a product whose instructions each make `rows` by `columns` sums.

    An MN-major tile is entered only at the start of a panel.
    """
    for operand, part in ((a, rows), (b, columns)):
        if operand.buffer.scope == "shared":
            starts = math.gcd(facts(operand.region.origin[-1]).multiple, part if part < operand.extent else 0)
            yield Demand(operand.buffer, 0 if operand.k_major else starts * operand.dtype.itemsize, location)


def fixed_bits(layout: SharedLayout, k_major: bool) -> int:
    """A descriptor of the tile at address zero."""
    panel, eight_rows = layout.rows * layout.width, 8 * layout.width
    if layout.swizzle:
        leading, stride = (PIECE if k_major else panel), eight_rows
    else:
        leading, stride = (panel, eight_rows) if k_major else (eight_rows, panel)
    assert max(leading, stride) // PIECE < _FIELD_LIMIT, "a tile that fits in shared memory can be described"
    return leading // PIECE << 16 | stride // PIECE << 32 | _SWIZZLE_CODES[layout.width] << 62


def descriptor(context: Context, operand: Operand, outer: Expr | int, k: int, extra_bits: int = 0) -> Expr:
    """For the part of the operand from row or column `outer` and from `k`. Its origin is lowered already."""
    storage = context.storage
    offset = storage.shared_offset(operand.buffer, operand.indices(outer, k), swizzled=False)
    # In a cluster, the bits of a shared address above the field carry the block's rank.
    base = arith.mod(arith.floordiv(storage.shared_base, PIECE), _FIELD_LIMIT)
    high, low = divmod(
        fixed_bits(storage.layouts[operand.buffer.storage], operand.k_major) | extra_bits, 1 << 32
    )
    word = arith.cast(arith.add(base, arith.floordiv(offset, PIECE), low), dtypes.uint32)
    return arith.apply("or", arith.cast(word, dtypes.uint64), arith.const(high << 32, dtypes.uint64))
