"""Matrix products and reductions of tiles."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from typing import Literal

from gemmsmith.ir import arith, tile
from gemmsmith.language.tracing import buffers
from gemmsmith.language.tracing.buffers import Buffer
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Value, condition, static
from gemmsmith.language.vocabulary.memory import Tile

# Matrix products of tiles.


class GemmWarpPolicy(enum.IntEnum):
    """How warps divide the result: into near-squares, or so that each holds whole rows, or whole columns."""

    Square = 0
    FullRow = 1
    FullCol = 2


_POLICIES: tuple[Literal["square", "full_row", "full_col"], ...] = ("square", "full_row", "full_col")
# Each product of a batch becomes a statement of its own.
_MOST_IN_A_BATCH = 1024


def gemm(
    A: Buffer,
    B: Buffer,
    C: Buffer,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: bool | Value = False,
    k_pack: int = 1,
    mbar: Tile | None = None,
) -> None:
    """`C += A @ B`, with the best instruction of the target. It has ended when the next line runs.

    A product into tensor memory signals `mbar`. `k_pack`, TileLang's hint for AMD, changes nothing.
    """
    _product("auto", (A, B, C), (transpose_A, transpose_B), policy, clear_accum, mbar)


def warp_gemm(
    A: Buffer,
    B: Buffer,
    C: Buffer,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: bool | Value = False,
) -> None:
    """`gemm` by `mma.sync` even on Hopper, for the library's narrowest tiles."""
    policy = GemmWarpPolicy.FullRow
    _product("auto", (A, B, C), (transpose_A, transpose_B), policy, clear_accum, None, by_warpgroups=False)


def wgmma_gemm(
    A: Buffer,
    B: Buffer,
    C: Buffer,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: bool | Value = False,
) -> None:
    """Starts `C += A @ B` with Hopper's `wgmma`, as one group for `T.wait_wgmma`."""
    _product("wgmma", (A, B, C), (transpose_A, transpose_B), policy, clear_accum, None)


def tcgen05_gemm(
    A: Buffer,
    B: Buffer,
    C: Buffer,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: bool | Value = False,
    *,
    mbar: Tile | None,
    use_2cta: bool = False,
) -> None:
    """Starts `C += A @ B` with Blackwell's `tcgen05.mma`. Its end arrives at `mbar`, if there is one.

    With `use_2cta` each block of a pair holds half of A's rows, half of B's columns, and its own rows of C.
    """
    _product("tcgen05", (A, B, C), (transpose_A, transpose_B), policy, clear_accum, mbar, bool(use_2cta))


def _product(
    instruction: Literal["auto", "wgmma", "tcgen05"],
    operands: tuple[Buffer, Buffer, Buffer],
    transposed: tuple[bool, bool],
    policy: GemmWarpPolicy,
    clear: object,
    mbar: Tile | None,
    pair: bool = False,
    by_warpgroups: bool = True,
) -> None:
    operation = "T.gemm" if instruction == "auto" else f"T.{instruction}_gemm"
    builder = current()
    builder.together(operation)
    if policy not in list(GemmWarpPolicy):
        raise error(f"{operation} has policy {policy!r}", "use T.GemmWarpPolicy.Square, FullRow or FullCol")
    a, b, c = (
        _matrices(operand, f"{name} of {operation}") for operand, name in zip(operands, "ABC", strict=True)
    )
    flip_a, flip_b = map(bool, transposed)
    _check_shapes(operation, (a, b, c), (flip_a, flip_b), pair)
    barrier = None if mbar is None else buffers.barrier(mbar, operation)
    whole = tile.Gemm(
        a,
        b,
        c,
        flip_a,
        flip_b,
        _POLICIES[policy],
        condition(clear),
        instruction,
        barrier,
        pair,
        by_warpgroups,
        location=here(),
    )
    static(math.prod(_batch(c)), f"the number of matrices in a batch of {operation}", high=_MOST_IN_A_BATCH)
    *earlier, last = itertools.product(*map(range, _batch(c)))
    if c.buffer.scope == "tmem" and instruction == "auto":
        instruction = "tcgen05"
    # Only the last entry of a batch signals and waits, which covers those before it.
    for entry in earlier:
        builder.emit(dataclasses.replace(_entry_of(whole, entry), instruction=instruction, barrier=None))
    builder.emit(_entry_of(whole, last))


def _matrices(operand: object, what: str) -> tile.Region:
    value = buffers.box(operand, what)
    if len(value.axes) < 2 or not (value.axes[-1].kept and value.axes[-2].kept):
        raise error(
            f"{what} must be a matrix along the last two axes of `{value.name}`, but has shape {value.shape}",
            "index only leading axes, as in `S[stage, :, :]`",
        )
    return buffers.region(value)


def _batch(region: tile.Region) -> list[int]:
    return [extent for extent in region.extents[:-2] if extent != 1]


def _check_shapes(
    operation: str, operands: tuple[tile.Region, ...], transposed: tuple[bool, bool], pair: bool
) -> None:
    a, b, c = operands
    m, k = a.extents[-2:][:: -1 if transposed[0] else 1]
    depth, n = b.extents[-2:][:: -1 if transposed[1] else 1]
    notes = [(f"`{item.buffer.name}` comes from here:", item.buffer.location) for item in operands]
    # A pair without its cluster is the more basic mistake, which the compiler reports.
    lacks_cluster = pair and math.prod(current().kernel(operation).cluster) != 2
    if k != depth or ((m, 2 * n if pair else n) != c.extents[-2:] and not lacks_cluster):
        raise error(
            f"{operation} multiplies `{a.buffer.name}` ({m}x{k}) by `{b.buffer.name}` ({depth}x{n}) "
            f"into `{c.buffer.name}` ({c.extents[-2]}x{c.extents[-1]})",
            f"make them MxK, KxN and Mx{'2N, since use_2cta splits B' if pair else 'N'}; "
            "transpose_A and transpose_B say that an operand is stored the other way round",
            *notes,
        )
    if any(_batch(item) not in ([], _batch(c)) for item in (a, b)):
        raise error(
            f"{operation} has batches of {_batch(a)}, {_batch(b)} and {_batch(c)} matrices",
            "give A and B the leading sizes of C, or none; index a stage as in `S[stage, :, :]`",
            *notes,
        )


def _entry_of(product: tile.Gemm, entry: tuple[int, ...]) -> tile.Gemm:
    def one(region: tile.Region) -> tile.Region:
        steps = iter(entry)
        leading = zip(region.origin[:-2], region.extents[:-2], strict=True)
        origin = [start if extent == 1 else arith.add(start, next(steps)) for start, extent in leading]
        return tile.Region(
            region.buffer, (*origin, *region.origin[-2:]), (1,) * len(origin) + region.extents[-2:]
        )

    return dataclasses.replace(product, a=one(product.a), b=one(product.b), c=one(product.c))


# Reductions along an axis of a tile.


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
    source = buffers.region(buffers.box(buffer, f"the source of {operation}", ["fragment", "shared"]))
    destination = buffers.region(buffers.box(out, f"the result of {operation}", ["fragment", "shared"]))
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
