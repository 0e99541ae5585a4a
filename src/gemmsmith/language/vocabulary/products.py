"""Matrix products of tiles, and Blackwell's block scales."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from typing import Any, Literal

from gemmsmith.core.targets import WARP
from gemmsmith.ir import arith, tile
from gemmsmith.ir.facts import is_multiple
from gemmsmith.language.tracing import buffers
from gemmsmith.language.tracing.buffers import Buffer
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.codes import Codes
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Scalar, Value, condition, int32, static
from gemmsmith.language.vocabulary.hints import Annotations, check_annotations
from gemmsmith.language.vocabulary.loops import parallel
from gemmsmith.language.vocabulary.memory import Tile, alloc_fragment, alloc_scratch, copy


class GemmWarpPolicy(enum.IntEnum):
    """How warps divide the result: into near-squares, or so that each holds whole rows, or whole columns."""

    Square = 0
    FullRow = 1
    FullCol = 2


_POLICIES: tuple[Literal["square", "full_row", "full_col"], ...] = ("square", "full_row", "full_col")
# Each product of a batch becomes a statement of its own.
_MOST_IN_A_BATCH = 1024
# The K of one block-scaled instruction, and the words that one copy moves.
_SCALED_STEP, _SCALES_IN_A_COPY = 32, 128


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
    annotations: Annotations = None,
) -> None:
    """`C += A @ B`, with the best instruction of the target. It has ended when the next line runs.

    A product into tensor memory signals `mbar`. `k_pack`, TileLang's hint for AMD, changes nothing.
    """
    check_annotations(annotations)
    _product(
        "auto", (_widened(A, B), _widened(B, A), C), (transpose_A, transpose_B), policy, clear_accum, mbar
    )


def _widened(operand: Buffer, other: Buffer) -> Buffer:
    """4-bit codes go through shared memory, in a type that tensor cores multiply by the other operand."""
    if not isinstance(operand, Codes) or operand.dtype.bits != 4:
        return operand
    dtype = {"int4": "int8", "uint4": "uint8"}.get(operand.dtype, "float16")
    if isinstance(other, Buffer) and other.node.dtype.is_float:
        # float8_e5m2 would round 9 to 8, and tensor cores mix the two kinds of float8.
        dtype = "float8_e4m3fn" if other.dtype == "float8_e5m2" else other.dtype
    wide = alloc_scratch(operand.shape, dtype, f"{operand.octets.name}_wide")
    copy(operand, wide)
    return wide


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
    annotations: Annotations = None,
) -> None:
    """Starts `C += A @ B` with Hopper's `wgmma`, as one group for `T.wait_wgmma`."""
    check_annotations(annotations)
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
    annotations: Annotations = None,
) -> None:
    """Starts `C += A @ B` with Blackwell's `tcgen05.mma`. Its end arrives at `mbar`, if there is one.

    With `use_2cta` each block of a pair holds half of A's rows, half of B's columns, and its own rows of C.
    """
    check_annotations(annotations)
    _product("tcgen05", (A, B, C), (transpose_A, transpose_B), policy, clear_accum, mbar, bool(use_2cta))


def tcgen05_gemm_blockscaled(
    A: Buffer,
    B: Buffer,
    C: Buffer,
    SFA_tmem: Buffer,
    SFB_tmem: Buffer,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: bool | Value = False,
    wg_wait: int = 0,
    mbar: Tile | None = None,
    *,
    k_start: Scalar,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
    annotations: Annotations = None,
) -> None:
    """`T.tcgen05_gemm` of float8 operands, with an e8m0 scale for each row of A and each column of B.

    A word holds four scales, lowest first. Element `k` takes number `(k_start + k) // granularity % 4`.
    """
    check_annotations(annotations)
    granularity = tuple(
        static(n, "the granularity of scales") for n in (sf_a_granularity_k, sf_b_granularity_k)
    )
    if any(n % _SCALED_STEP for n in granularity):
        raise error(f"the scales' granularities are {granularity}", f"make them multiples of {_SCALED_STEP}")
    scales = tuple(map(_held_scales, (SFA_tmem, SFB_tmem)))
    scaling: dict[str, Any] = {
        "scales": scales,
        "granularity": granularity,
        "k_start": int32(k_start, "k_start", low=0),
    }
    flips = transpose_A, transpose_B
    _product("tcgen05", (A, B, C), flips, GemmWarpPolicy.Square, clear_accum, mbar, bool(use_2cta), **scaling)


def tcgen05_sf_warp_transpose(smem_src: Buffer, annotations: Annotations = None) -> None:
    """Reorders each 128 words of scales for `T.tcgen05_cp_warpx4`: word `32 * i + j` moves to `4 * j + i`."""
    check_annotations(annotations)
    words = _shared_scales(smem_src, "T.tcgen05_sf_warp_transpose")
    shape = words.shape[0] // _SCALES_IN_A_COPY, WARP, _SCALES_IN_A_COPY // WARP
    held = alloc_fragment(shape, words.dtype)
    for run, j, i in parallel(shape, is_operation=True):
        held[run, j, i] = words[run * _SCALES_IN_A_COPY + i * WARP + j]
    for run, j, i in parallel(shape, is_operation=True):
        words[run * _SCALES_IN_A_COPY + j * shape[2] + i] = held[run, j, i]


def tcgen05_cp_warpx4(
    smem_src: Buffer,
    tmem_dst: Buffer,
    tmem_col_offset: Scalar = 0,
    *,
    use_2cta: bool = False,
    annotations: Annotations = None,
) -> None:
    """Starts a copy of reordered scales to tensor memory, 4 columns for each 128. Products follow it."""
    check_annotations(annotations)
    words = _shared_scales(smem_src, "T.tcgen05_cp_warpx4")
    columns = buffers.box(tmem_dst, "a tile of scales", ["tmem"])[
        ..., tmem_col_offset : tmem_col_offset + words.shape[0] // WARP
    ]
    source, destination = buffers.region(words), _held_scales(columns)
    if not all(is_multiple(region.origin[-1], 4) for region in (source, destination)):
        raise error(
            "these scales are not known to start on a multiple of 4 words", "slice them in such steps"
        )
    current().emit(tile.CopyScales(source, destination, bool(use_2cta), location=here()))


def _shared_scales(operand: Buffer, operation: str) -> Buffer:
    current().together(operation)
    words = buffers.squeezed(buffers.box(operand, f"the source of {operation}", ["shared"]))
    region = buffers.region(words)
    if (
        len(region.shape) != 1
        or region.extents[-1] % _SCALES_IN_A_COPY
        or words.dtype not in ("int32", "uint32")
    ):
        raise error(
            f"{operation} is given {operand!r} of {words.dtype}",
            f"pass one row of uint32 whose length is a multiple of {_SCALES_IN_A_COPY}",
        )
    return words


def _held_scales(operand: Buffer) -> tile.Region:
    region = buffers.region(buffers.box(operand, "a tile of scales", ["tmem"]))
    if operand.dtype not in ("int32", "uint32") or region.extents[-2] % _SCALES_IN_A_COPY or _batch(region):
        raise error(
            f"{operand!r} of {operand.dtype} cannot hold scales", "allocate one tile of 128 rows of uint32"
        )
    return region


def _product(
    instruction: Literal["auto", "wgmma", "tcgen05"],
    operands: tuple[Buffer, Buffer, Buffer],
    transposed: tuple[bool, bool],
    policy: GemmWarpPolicy,
    clear: object,
    mbar: Tile | None,
    pair: bool = False,
    by_warpgroups: bool = True,
    **scaling: Any,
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
        **scaling,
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
