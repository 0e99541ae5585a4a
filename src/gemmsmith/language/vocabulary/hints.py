"""Layouts, and TileLang's hints. A hint has no effect only where no program could tell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gemmsmith.core import dtypes
from gemmsmith.ir import arith, linear, tile
from gemmsmith.ir.expr import Expr, Op, Var
from gemmsmith.ir.facts import facts
from gemmsmith.language.tracing.buffers import Buffer, box
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.tensors import as_shape
from gemmsmith.language.tracing.values import Value, integer, plain
from gemmsmith.language.vocabulary.parameters import view

Annotations = Mapping[str, Any] | None
# Under these keys TileLang passes on arguments that change a result.
_ARGUMENTS = {"barrier", "cluster_mask", "dst_block", "memory_order", "nan_propagate", "use_2cta"}


def check_annotations(annotations: Annotations) -> None:
    for key in sorted(_ARGUMENTS.intersection(annotations or ())):
        raise error(
            f"the annotation {key!r} is more than a hint", "leave it out, and use the argument of that name"
        )


def no_set_max_nreg() -> None:
    """A hint. The compiler moves registers to the author's threads only where they would otherwise spill."""
    current()


def annotate_consumer_reg_alloc(reg_count: int = 240) -> None:
    """A hint. `T.set_max_nreg` is the order."""
    current()


@dataclass(frozen=True)
class Layout:
    """Where each element of a buffer lies: `forward_fn` gives its indices in a row-major array."""

    shape: Sequence[Any]
    # None leaves the choice to the compiler.
    forward_fn: Callable[..., Any] | None


def make_swizzled_layout(buffer: Buffer, k_major: bool = True, allow_pad: bool = True) -> Layout:
    """The compiler's own layout of a shared tile, which is swizzled to suit its uses."""
    return Layout(box(buffer, "a swizzled buffer", ["shared"]).shape, None)


def annotate_layout(layout_map: Mapping[Buffer, Layout | Callable[..., Any]]) -> None:
    """Gives tensors these layouts in this kernel. Of other buffers no program can see the layout."""
    launch = current().kernel("T.annotate_layout")
    for buffer, layout in layout_map.items():
        node = box(buffer, "a key of T.annotate_layout").node
        if not isinstance(layout, Layout) and not callable(layout):
            raise error(
                f"`{node.name}` is given {layout!r}", "give it a T.Layout, or a function of its indices"
            )
        forward = layout.forward_fn if isinstance(layout, Layout) else layout
        if node.scope != "global":
            continue
        if forward is None or (isinstance(layout, Layout) and not _has_shape(node, layout.shape)):
            raise error(f"this layout is not one of {buffer!r}", "make one with T.Layout and that shape")
        if node.storage in launch.accessed or node in launch.layouts:
            raise error(f"`{node.name}` gets a layout after its first use", "put T.annotate_layout first")
        if (place := _placing(Buffer(node), forward)) is not None:
            launch.layouts[node] = place


def _has_shape(node: tile.Buffer, shape: Sequence[Any]) -> bool:
    sizes = [current().expand(integer(size, "a size of a layout")) for size in as_shape(shape)]
    return len(sizes) == len(node.shape) and all(
        test == arith.TRUE for test in map(arith.eq, sizes, node.shape)
    )


def _placing(tensor: Buffer, forward: Callable[..., Any]) -> Callable[[tuple[Expr, ...]], tile.Load] | None:
    """What finds an element of the tensor, or None if each lies where it always did."""
    sizes = tensor.node.shape
    indices = [Var("index", 0, max(facts(size).high - 1, 0), dtype=dtypes.int64) for size in sizes]
    places = [
        current().expand(integer(place, "an index of a layout"))
        for place in as_shape(forward(*map(Value, indices)))
    ]
    if places == indices:
        return None
    last = {index: arith.sub(size, 1) for index, size in zip(indices, sizes, strict=True)}
    unknown = {index for index, size in zip(indices, sizes, strict=True) if arith.constant(size) is None}
    extents = [_extent(place, last, unknown) for place in places]
    stored = view(tensor, list(map(plain, extents))).node

    def place(given: tuple[Expr, ...]) -> tile.Load:
        values: dict[Var, Expr] = {
            var: arith.cast(i, var.dtype) for var, i in zip(indices, given, strict=True)
        }
        inside = arith.all_of(
            t for i, n in zip(given, sizes, strict=True) for t in (arith.le(0, i), arith.lt(i, n))
        )
        first, *rest = (arith.substitute(each, values) for each in places)
        return tile.Load(stored, (arith.select(inside, first, -1), *rest), dtype=stored.dtype)

    return place


def _extent(place: Expr, last: Mapping[Var, Expr], unknown: set[Var]) -> Expr:
    """One more than the largest value of an index of a layout."""

    def largest(atom: Expr, weight: int) -> Expr:
        rising = atom.arguments[0] if isinstance(atom, Op) and atom.operator == "floordiv" else atom
        if weight > 0 and isinstance(rising, Var) and rising in unknown:
            return arith.mul(arith.substitute(atom, last), weight)
        return arith.const(max(weight * end for end in facts(atom)[:2]), dtypes.int64)

    terms, offset = linear.linear(place)
    return functools.reduce(arith.add, (largest(*term) for term in terms.items()), arith.as_expr(offset + 1))
