"""Buffers as a kernel's author holds them, and the regions that tile operations take from them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error, here, literals_in_subscript
from gemmsmith.language.tracing.tensors import TensorType, tensor_type
from gemmsmith.language.tracing.values import Dtype, Scalar, Value, int32, integer, plain, static, typed

# Buffers as the kernel's author holds them: whole, sliced, one element, or a mutable scalar.


class SlicedAxis(NamedTuple):
    """The part of one axis that a slice covers. One that was indexed is not `kept`, and has extent one."""

    origin: Any
    extent: Any
    kept: bool = True
    # If the index was written as a negative number: that number, and the origin if it counts from the start.
    negative: tuple[int, Any] | None = None


class Data(NamedTuple):
    """A buffer's bytes, of which `T.Tensor` makes a view."""

    buffer: Buffer


class Buffer:
    """A buffer, or a box inside one. Indexing gives an element, or a smaller box.

    `Buffer(shape, dtype)` is TileLang's older spelling of `T.Tensor(shape, dtype)`.
    """

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        if not (arguments or named) or (arguments and isinstance(arguments[0], tile.Buffer)):
            return super().__new__(cls)
        return _declared(*arguments, **named)

    def __init__(self, node: tile.Buffer, axes: Sequence[SlicedAxis] | None = None) -> None:
        self.node = node
        self.is_whole = axes is None
        self.axes = tuple(SlicedAxis(0, plain(size)) for size in node.shape) if axes is None else tuple(axes)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def dtype(self) -> Dtype:
        return Dtype(self.node.dtype)

    @property
    def data(self) -> Data:
        return Data(self)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(axis.extent for axis in self.axes if axis.kept)

    @property
    def strides(self) -> tuple[Any, ...]:
        """In elements. Only global tensors have them: the compiler lays out the rest."""
        if self.node.scope != "global":
            raise error(f"{self!r} has no strides", "index it by its axes: the compiler chooses its layout")
        return tuple(
            plain(step) for step, axis in zip(self.node.strides, self.axes, strict=True) if axis.kept
        )

    def __repr__(self) -> str:
        return f"{self.node.scope} buffer `{self.name}` of shape {self.shape}"

    def __iter__(self) -> Iterator[Any]:
        raise error(f"{self!r} cannot be iterated", "loop over its indices with T.Parallel or T.serial")

    def _as_number(self, *_: object) -> NoReturn:
        raise error(
            f"{self!r} is used as one number",
            "give an index for each axis, in a T.Parallel loop to cover a tile",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _as_number
    __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _as_number
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self._as_number() if isinstance(other, Value | numbers.Real) else self is other

    def __bool__(self) -> bool:
        # `if bias:` asks whether there is a tensor, but `if mask[row]:` lacks an index.
        return self.is_whole or self._as_number()

    def __getitem__(self, key: Any) -> Any:
        keys = iter(self._one_for_each_axis(_with_literals_marked(key)))
        axes = [self._narrow(axis, next(keys)) if axis.kept else axis for axis in self.axes]
        check_bounds(self.node, axes)
        if any(axis.kept for axis in axes):
            return Buffer(self.node, axes)
        return Element(self.node, [axis.origin for axis in axes], axes)

    def __setitem__(self, key: Any, value: Any) -> None:
        target = self[key]
        if not isinstance(target, Element):
            raise error(
                f"a tile of `{self.name}` is assigned to, where only one element can be",
                f"give all {len(self.shape)} indices, or use T.copy or T.fill",
            )
        target.store(value)

    def _one_for_each_axis(self, key: Any) -> list[Any]:
        keys = list(key) if isinstance(key, tuple | list) else [key]
        gap = next((place for place, item in enumerate(keys) if item is Ellipsis), len(keys))
        given = len(keys) - (gap < len(keys))
        if given > len(self.shape):
            raise error(f"{self!r} is given {given} indices", f"give at most {len(self.shape)}")
        return [*keys[:gap], *[slice(None)] * (len(self.shape) - given), *keys[gap + 1 :]]

    def _narrow(self, axis: SlicedAxis, key: Any) -> SlicedAxis:
        if isinstance(key, _FromTheEnd):
            return SlicedAxis(
                axis.origin + axis.extent + key.position, 1, False, (key.position, axis.origin + key.position)
            )
        if not isinstance(key, slice):
            return SlicedAxis(axis.origin + self._position(key), 1, kept=False)
        if key.step is not None and arith.constant(integer(key.step, "a slice's step")) != 1:
            raise error(
                f"`{self.name}` is sliced with a step, but a tile must be a solid box",
                "pick the elements in a T.Parallel loop, as in `D[i, j] = S[i, 2 * j]`",
            )
        start = 0 if key.start is None else self._position(key.start)
        stop = axis.extent if key.stop is None else self._position(key.stop)
        extent = plain(current().expand(integer(stop - start, "a slice's length")))
        if isinstance(extent, int) and extent <= 0:
            raise error(
                f"a slice of `{self.name}` has length {extent}",
                "make its end greater than its start; in a slice, negative indices do not count from the end",
            )
        return SlicedAxis(axis.origin + start, extent if isinstance(extent, int) else stop - start)

    def _position(self, index: object) -> Any:
        return plain(integer(index, f"an index into `{self.name}`"))


def _declared(shape: Any, dtype: object = "float32") -> TensorType:
    return tensor_type(shape, None, dtype, None)


class _FromTheEnd(NamedTuple):
    position: int


def _with_literals_marked(key: Any) -> Any:
    """An index that is written as a negative number counts from the end. One that is computed does not."""
    keys = list(key) if isinstance(key, tuple | list) else [key]
    written = literals_in_subscript() if any(type(item) is int and item < 0 for item in keys) else []
    if len(written) != len(keys):
        return key
    return [
        _FromTheEnd(item) if type(item) is int and item == literal and item < 0 else item
        for item, literal in zip(keys, written, strict=True)
    ]


class Element(Value):
    """One element: its value, and also the place that atomics, barriers and tile origins need."""

    def __init__(self, node: tile.Buffer, indices: Sequence[Scalar], axes: Sequence[SlicedAxis] = ()) -> None:
        current().kernel(f"an element of `{node.name}`")
        self._negatives = {number: axis.negative for number, axis in enumerate(axes) if axis.negative}
        self.node, self.indices = node, tuple(indices)
        super().__init__(self.place())

    def origin(self, number: int, extent: int) -> Scalar:
        """Where a tile starts along an axis. One that would run past the end overhangs the start instead."""
        index, from_start = self._negatives.get(number, (-extent, 0))
        origin: Scalar = from_start if extent > -index else self.indices[number]
        return origin

    def place(self) -> tile.Load:
        indices = index_exprs(self.node, self.indices)
        if self.node.scope == "global":
            launch = current().kernel(f"an element of `{self.node.name}`")
            if self.node in launch.layouts:
                return launch.layouts[self.node](indices)
            _access_as_it_lies(self.node)
        return tile.Load(self.node, indices, dtype=self.node.dtype)

    @property
    def expr(self) -> Expr:
        self._check_addressable()
        return super().expr

    def named(self, name: str) -> Value:
        # The read is put in on first use, since the name may only ever stand for the place.
        self._name = self._name or name
        return self

    def store(self, value: object) -> None:
        self._check_addressable()
        stored = typed(value, self.node.dtype)
        place = self.place()
        current().emit(tile.Store(place.buffer, place.indices, stored, location=here()))

    def _check_addressable(self) -> None:
        if self.node.scope == "tmem":
            raise error(
                f"`{self.node.name}` is in tensor memory, whose elements cannot be used one at a time",
                "T.copy it to or from a fragment",
            )
        if self.node.scope == "barrier":
            raise error(
                f"`{self.node.name}` is a barrier, not a number",
                "use T.mbarrier_arrive and T.mbarrier_wait_parity",
            )


class Reading(Element):
    """What a variable held at one line. It still leads to the variable, for `T.Ref` and for `v[0]`."""

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable.node, variable.indices)
        self.variable = variable

    def __getitem__(self, key: Any) -> Value:
        return self.variable[key]

    def __setitem__(self, key: Any, value: object) -> None:
        self.variable[key] = value

    def __iter__(self) -> NoReturn:
        self.variable.__iter__()


def _in_place(operator: str) -> Any:
    def update(self: Variable, other: object) -> Variable:
        self.store(getattr(self.read(), operator)(other))
        return self

    return update


class Variable(Value):
    """A mutable scalar of each thread. Where code is not rewritten, `v[0] = x` and `v += x` assign to it."""

    def __init__(self, node: tile.Buffer, indices: Sequence[Scalar] = ()) -> None:
        # Only an element that is passed as a `T.Ref` has indices.
        self.node, self.indices = node, tuple(indices)
        super().__init__(self.expr)

    @property
    def expr(self) -> Expr:
        return self.read().expr

    def named(self, name: str) -> Value:
        return self

    def read(self) -> Reading:
        return Reading(self)

    def store(self, value: object) -> None:
        self.read().store(value)

    def __getitem__(self, key: Any) -> Reading:
        if key not in (0, ()):
            raise error(f"`{self.node.name}` is a single variable", "use T.alloc_local for an array")
        return self.read()

    def __setitem__(self, key: Any, value: object) -> None:
        self[key].store(value)

    def __iter__(self) -> NoReturn:
        raise error(
            f"`{self.node.name}` is a single variable, and cannot be iterated", "loop over range(...)"
        )

    __iadd__, __isub__, __imul__ = map(_in_place, ("__add__", "__sub__", "__mul__"))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, ("__truediv__", "__floordiv__", "__mod__"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("__and__", "__or__", "__xor__"))
    __ilshift__, __irshift__, __ipow__ = map(_in_place, ("__lshift__", "__rshift__", "__pow__"))


def _access_as_it_lies(node: tile.Buffer) -> None:
    launch = current().kernel(f"a use of `{node.name}`")
    for other in launch.layouts:
        if other.storage is node.storage:
            raise error(
                f"`{other.name}` has a layout, which only its own elements, T.copy and atomics follow",
                "use those, or leave it out of T.annotate_layout",
            )
    launch.accessed.add(node.storage)


def index_exprs(node: tile.Buffer, indices: Sequence[object]) -> tuple[Expr, ...]:
    convert = integer if node.scope == "global" else int32
    return tuple(convert(index, f"an index into `{node.name}`") for index in indices)


def check_bounds(node: tile.Buffer, axes: Sequence[SlicedAxis]) -> None:
    """Refuses a box that is certain to leave its buffer. Only global memory gives that a meaning."""
    if node.scope == "global":
        return
    for number, (axis, size) in enumerate(zip(axes, node.extents, strict=True)):
        known = axis.origin if isinstance(axis.origin, int) else None
        extent = axis.extent if isinstance(axis.extent, int) else 1
        if (known or 0) < 0 or (known or 0) + extent > size:
            span = f"index {known}" if extent == 1 else f"{known}:{(known or 0) + extent}"
            raise error(
                f"{f'a length of {extent}' if known is None else span} is out of range for axis {number} "
                f"of `{node.name}`, whose shape is {node.extents}",
                f"stay within 0:{size}; only an index that is written as a negative number counts from "
                "the end",
                (f"`{node.name}` is allocated here:", node.location),
            )


# Turns the operands of tile operations into regions and barrier elements.

_ALLOCATORS = {
    "global": "a tensor parameter",
    "shared": "T.alloc_shared",
    "fragment": "T.alloc_fragment",
    "local": "T.alloc_local",
    "tmem": "T.alloc_tmem",
}
DATA = tuple(_ALLOCATORS)


def box(value: object, what: str, scopes: Collection[str] = DATA) -> Buffer:
    """A whole buffer or a slice, in one of `scopes`."""
    if not isinstance(value, Buffer):
        found = f"one element of `{value.node.name}`" if isinstance(value, Element) else repr(value)
        raise error(
            f"{what} must be a tile, not {found}", "pass a whole buffer or a slice such as `S[k, :, :]`"
        )
    check_scope(value.node, what, scopes)
    return value


def check_scope(node: tile.Buffer, what: str, scopes: Collection[str]) -> None:
    if node.scope not in scopes:
        raise error(
            f"{what} cannot be the {node.scope} buffer `{node.name}`",
            f"use {' or '.join(_ALLOCATORS[scope] for scope in scopes)}",
            (f"`{node.name}` comes from here:", node.location),
        )


def region(value: Buffer) -> tile.Region:
    """The operand of a tile operation."""
    if value.node.scope == "global":
        _access_as_it_lies(value.node)
    return _covered(value)


def _covered(value: Buffer) -> tile.Region:
    if not all(isinstance(axis.extent, int) for axis in value.axes):
        raise error(
            f"the size of this tile of `{value.name}` is known only when the kernel runs",
            "give slices constant lengths, as in `A[k * 32 : (k + 1) * 32]`, or give only the tile's origin",
        )
    extents = tuple(axis.extent for axis in value.axes)
    static(math.prod(extents), f"the number of elements in this tile of `{value.name}`", low=0)
    return tile.Region(value.node, index_exprs(value.node, [axis.origin for axis in value.axes]), extents)


def pair(source: object, destination: object, operation: str) -> tuple[Buffer, Buffer]:
    """The two sides of a copy, with equal shapes but for axes of one. An element is a tile's origin."""
    for side, name in ((source, "source"), (destination, "destination")):
        if isinstance(side, Element):
            check_scope(side.node, f"the {name} of {operation}", DATA)
        else:
            box(side, f"the {name} of {operation}")
    first, second = _sized(source, destination), _sized(destination, source)
    if _covered(first).shape != _covered(second).shape:
        raise error(
            f"{operation} from `{first.name}` to `{second.name}` has unequal shapes, "
            f"{first.shape} and {second.shape}",
            "slice the larger side, or give only its origin, as in `A[i, j]`",
        )
    return first, second


def _sized(side: object, other: object) -> Buffer:
    if isinstance(side, Buffer):
        return side
    assert isinstance(side, Element)
    rank = len(side.indices)
    extents: Sequence[int] = ()
    if isinstance(other, Buffer):
        choices = (_covered(other).extents, other.shape, _covered(other).shape)
        extents = next((choice for choice in choices if len(choice) <= rank), choices[-1])
        if len(extents) > rank:
            raise error(
                f"`{side.node.name}` has too few axes for a tile of shape {other.shape}",
                "slice the other side, or use T.reshape",
            )
    padded = [1] * (rank - len(extents)) + list(extents)
    axes = [
        SlicedAxis(side.origin(number, extent), extent, extent != 1) for number, extent in enumerate(padded)
    ]
    check_bounds(side.node, axes)
    return Buffer(side.node, axes)


def run(start: object, length: int, operation: str) -> Buffer:
    """Neighbours along the last axis, from an element on or from the start of a row."""
    if isinstance(start, Buffer) and len(squeezed(start).shape) == 1:
        row: Buffer = squeezed(start)[:length]
        return row
    if not isinstance(start, Element) or not start.indices:
        raise error(
            f"{operation} needs {length} neighbouring elements, not {start!r}", "index the first of them"
        )
    *leading, first = start.indices
    axes = [*(SlicedAxis(index, 1, kept=False) for index in leading), SlicedAxis(first, length)]
    check_bounds(start.node, axes)
    return Buffer(start.node, axes)


def squeezed(value: Buffer) -> Buffer:
    """The same box, indexed only by its axes longer than one."""
    return Buffer(value.node, [axis._replace(kept=not _is_one(axis.extent)) for axis in value.axes])


def _is_one(extent: object) -> bool:
    return isinstance(extent, int) and extent == 1


def barrier(value: object, operation: str) -> tile.Load:
    if not isinstance(value, Buffer | Element) or value.node.scope != "barrier":
        found = f"`{value.node.name}`" if isinstance(value, Buffer | Element) else repr(value)
        raise error(f"{operation} needs a barrier, not {found}", "make one with T.alloc_barrier")
    if isinstance(value, Element):
        return value.place()
    if value.shape != (1,):
        raise error(
            f"{operation} needs one barrier, but `{value.name}` holds {value.shape[0]}",
            f"index it, as in `{value.name}[stage]`",
        )
    return barrier(value[0], operation)
