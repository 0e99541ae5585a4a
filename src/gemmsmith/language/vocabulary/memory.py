"""Allocates buffers, and sees them in other shapes and types."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr
from gemmsmith.language.tracing.buffers import Buffer, Variable
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.promotion import resolve
from gemmsmith.language.tracing.regions import box
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Scalar, integer, static
from gemmsmith.language.vocabulary.assumptions import require
from gemmsmith.language.vocabulary.parameters import as_shape, row_major

Shape = Scalar | Sequence[Scalar]
# An mbarrier counts arrivals in 20 bits.
_MOST_ARRIVALS = (1 << 20) - 1


def _allocate(scope: tile.Scope, shape: Shape, dtype: object) -> tile.Buffer:
    builder = current()
    builder.kernel("an allocation")
    extents = _extents(shape, f"a size of a {scope} buffer")
    return tile.Buffer(builder.label(scope), scope, resolve(dtype), extents, here())


def _extents(shape: Shape, what: str) -> tuple[Expr, ...]:
    return tuple(arith.const(static(size, what)) for size in as_shape(shape))


def alloc_shared(shape: Shape, dtype: object, scope: str = "shared") -> Buffer:
    """A tile in the block's shared memory. The compiler chooses its layout."""
    if scope not in ("shared", "shared.dyn"):
        raise error(f"T.alloc_shared has scope {scope!r}", "leave the scope out")
    return Buffer(_allocate("shared", shape, dtype))


def alloc_fragment(shape: Shape, dtype: object, scope: str = "local.fragment") -> Buffer:
    """A tile spread over the registers of the threads that use it."""
    if scope not in ("local.fragment", "local"):
        raise error(f"T.alloc_fragment has scope {scope!r}", "leave the scope out")
    return Buffer(_allocate("local" if scope == "local" else "fragment", shape, dtype))


def alloc_local(shape: Shape, dtype: object) -> Buffer:
    """An array of which each thread has its own."""
    return Buffer(_allocate("local", shape, dtype))


def alloc_var(dtype: object, init: Scalar | None = None) -> Any:
    """A scalar of each thread that assignment changes. It starts as `init`, or zero."""
    variable = Variable(_allocate("local", (), dtype))
    variable.store(0 if init is None else init)
    return variable


def alloc_tmem(shape: Shape, dtype: object) -> Buffer:
    """A tile in tensor memory, which the compiler allocates and frees."""
    if len(as_shape(shape)) < 2:
        raise error("a tile in tensor memory needs rows and columns", "give a shape such as (128, 128)")
    return Buffer(_allocate("tmem", shape, dtype))


def alloc_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """Barriers, each of whose phases ends after that many arrivals. A list gives one for each count."""
    arrivals = tuple(
        static(count, "an arrival count", high=_MOST_ARRIVALS) for count in as_shape(arrive_count)
    )
    return Buffer(dataclasses.replace(_allocate("barrier", len(arrivals), dtypes.uint64), arrivals=arrivals))


def alloc_cluster_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """Barriers at which the other blocks of the cluster also arrive."""
    return Buffer(dataclasses.replace(alloc_barrier(arrive_count).node, cluster_wide=True))


def view(src: Buffer, shape: Shape | None = None, dtype: object = None) -> Buffer:
    """The same bytes, in row-major order, as another shape or type."""
    node = box(src, "the source of a view").node
    if not src.is_whole or (node.scope == "global" and not _is_row_major(node)):
        raise error(
            f"a view needs all of a row-major buffer, which this part of `{node.name}` is not",
            "view the whole buffer, and slice the view",
        )
    element = node.dtype if dtype is None else resolve(dtype)
    sizes: tuple[Expr, ...]
    if shape is None:
        last = [
            arith.floordiv(arith.mul(size, node.dtype.itemsize), element.itemsize) for size in node.shape[-1:]
        ]
        sizes = (*node.shape[:-1], *last)
    elif node.scope == "global":
        sizes = tuple(current().expand(integer(size, "a size of a view")) for size in as_shape(shape))
    else:
        sizes = _extents(shape, "a size of a view")
    _check_bytes(node, sizes, element)
    strides = row_major(sizes) if node.scope == "global" else ()
    name = current().label(f"{node.name}_view")
    return Buffer(
        tile.Buffer(name, node.scope, element, sizes, here(), node.address, strides, base=node.storage)
    )


def reshape(src: Buffer, shape: Shape) -> Buffer:
    """The same elements, in row-major order, as another shape."""
    return view(src, shape)


def _is_row_major(node: tile.Buffer) -> bool:
    return all(
        arith.eq(*pair) == arith.TRUE for pair in zip(node.strides, row_major(node.shape), strict=True)
    )


def _check_bytes(node: tile.Buffer, sizes: Sequence[Expr], element: DType) -> None:
    def count(shape: Sequence[Expr], dtype: DType) -> Expr:
        return functools.reduce(arith.mul, shape, arith.const(dtype.itemsize, dtypes.int64))

    builder, equal = current(), arith.eq(count(sizes, element), count(node.shape, node.dtype))
    if node.address is not None:
        equal = arith.all_of([equal, arith.eq(arith.mod(node.address, element.itemsize), 0)])
    if equal == arith.FALSE or (equal != arith.TRUE and not require(builder, equal)):
        raise error(
            f"this view does not have as many bytes as `{node.name}`",
            "make the product of its sizes and its item size the same",
            (f"`{node.name}` comes from here:", node.location),
        )
