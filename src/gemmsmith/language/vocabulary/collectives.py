"""What threads compute together: reductions and scans of tiles, and exchanges within a warp."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal

from gemmsmith.core import dtypes
from gemmsmith.core.targets import WARP
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr, Var, working_type
from gemmsmith.language.tracing import buffers
from gemmsmith.language.tracing.buffers import Buffer, Element
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Scalar, Value, condition, int32, operand, resolve, static
from gemmsmith.language.vocabulary import loops, memory, scalars
from gemmsmith.language.vocabulary.hints import Annotations, check_annotations
from gemmsmith.language.vocabulary.launch import get_lane_idx

# Reductions along an axis of a tile.

_Operator = Literal["sum", "max", "min", "absmax"]
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "max": scalars.maximum,
    "min": scalars.minimum,
    "absmax": scalars.maximum,
}


def reduce_sum(
    buffer: Buffer,
    out: Buffer,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    annotations: Annotations = None,
) -> None:
    """Sums along `dim`. Without `clear`, what `out` holds takes part. `batch` is a hint."""
    _reduce("sum", buffer, out, dim, clear, annotations)


def reduce_max(
    buffer: Buffer,
    out: Buffer,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    *,
    annotations: Annotations = None,
) -> None:
    _reduce("max", buffer, out, dim, clear, annotations)


def reduce_min(
    buffer: Buffer,
    out: Buffer,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    *,
    annotations: Annotations = None,
) -> None:
    _reduce("min", buffer, out, dim, clear, annotations)


def reduce_absmax(
    buffer: Buffer,
    out: Buffer,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    *,
    annotations: Annotations = None,
) -> None:
    _reduce("absmax", buffer, out, dim, clear, annotations)


def _reduce(
    kind: _Operator, buffer: Buffer, out: Buffer, dim: int, clear: bool, annotations: Annotations
) -> None:
    check_annotations(annotations)
    operation, builder = f"T.reduce_{kind}", current()
    buffers.box(buffer, f"the source of {operation}", ["fragment", "shared", "local"])
    is_local = buffer.node.scope == "local"
    if not is_local:
        builder.together(operation)
    buffers.box(out, f"the result of {operation}", ["local"] if is_local else ["fragment", "shared"])
    source, destination = buffers.region(buffer), buffers.region(out)
    kept = [number for number, axis in enumerate(buffer.axes) if axis.kept]
    axis = kept[_axis(buffer, dim)]
    rest = tuple(source.extents[number] for number in source.axes if number != axis)
    if rest != destination.shape:
        raise error(
            f"{operation} of {buffer!r} along dim {dim} does not fit {out!r}",
            f"give the result the shape {rest or (1,)}",
            (f"`{out.name}` is allocated here:", out.node.location),
        )
    if is_local:
        _reduce_in_each_thread(kind, buffer, buffers.squeezed(out), _axis(buffer, dim), clear)
    else:
        builder.emit(tile.Reduce(kind, source, destination, axis, bool(clear), location=here()))


def _axis(buffer: Buffer, dim: int) -> int:
    rank = len(buffer.shape)
    return static(dim, f"dim, for `{buffer.name}`,", -rank, rank - 1) % rank


def _reduce_in_each_thread(kind: _Operator, source: Buffer, result: Buffer, axis: int, clear: bool) -> None:
    # An extreme is picked before it is converted, since a conversion may wrap.
    dtype = working_type((result if kind == "sum" else source).node.dtype)
    others = [*source.shape[:axis], *source.shape[axis + 1 :]]
    is_signed_size = kind == "absmax" and source.dtype in ("int32", "int64")
    totals = memory.alloc_local(others or 1, f"u{dtype}" if is_signed_size else dtype)
    for at in loops.nested(others, unrolled=True):

        def term(step: Scalar, at: tuple[Value, ...] = at) -> Any:
            value = source[(*at[:axis], step, *at[axis:])].astype(dtype)
            return (abs(value) if kind == "absmax" else value).astype(totals.dtype)

        totals[at or 0] = term(0)
        for step in loops.unroll(1, source.shape[axis]):
            totals[at or 0] = _FOLDS[kind](totals[at or 0], term(step))
    for total, element in memory.each_element("a reduction", totals, result):
        element.store(total if clear else _FOLDS[kind](element, total))


# Reducers. Each loop that updates one folds its terms in as it ends, so a reducer is always up to date.


def reducer_init(reducer: Buffer, init: Scalar | None = None) -> None:
    """Starts a reducer from `init`, or from what leaves every term as it is."""
    kind, dtype = _kind_of(reducer), reducer.dtype
    if init is None and kind == "sum":
        init = 0
    elif init is None and resolve(dtype).is_float:
        init = -scalars.infinity(dtype) if kind == "max" else scalars.infinity(dtype)
    elif init is None:
        init = scalars.min_value(dtype) if kind == "max" else scalars.max_value(dtype)
    memory.fill(reducer, init)


def reducer_update(target: Element, value: Scalar) -> None:
    """Folds `value` into one element of a reducer."""
    target.store(_FOLDS[_kind_of(target)](target, value))


def finalize_reducer(
    reducer: Buffer, dst: Buffer | None = None, batch: int = 1, annotations: Annotations = None
) -> None:
    """Makes the result readable: in `dst`, or else in the reducer itself."""
    check_annotations(annotations)
    _kind_of(reducer)
    current().together("T.finalize_reducer")
    if dst is not None:
        memory.copy(reducer, dst)


def _kind_of(reducer: object) -> str:
    if not isinstance(reducer, Buffer | Element) or reducer.node.reducer is None:
        raise error(f"{reducer!r} is not a reducer", "make one with T.alloc_reducer")
    return reducer.node.reducer


# Scans.


def cumsum(
    src: Buffer,
    dst: Buffer | None = None,
    dim: int = 0,
    reverse: bool = False,
    annotations: Annotations = None,
) -> None:
    """Running sums along `dim`, each with its own element, into `dst` or in place."""
    check_annotations(annotations)
    _scan("T.cumsum", operator.add, src, src if dst is None else dst, dim, reverse)


def cummax(
    src: Buffer,
    dst: Buffer | None = None,
    dim: int = 0,
    reverse: bool = False,
    annotations: Annotations = None,
) -> None:
    """Running maxima, as for `T.cumsum`."""
    check_annotations(annotations)
    _scan("T.cummax", scalars.maximum, src, src if dst is None else dst, dim, reverse)


def _scan(
    operation: str, fold: Callable[[Any, Any], Any], src: Buffer, dst: Buffer, dim: int, reverse: bool
) -> None:
    """Hillis and Steele's: in each round, an element takes in the one that is twice as far as in the last."""
    current().together(operation)
    for side, name in ((src, "source"), (dst, "result")):
        buffers.region(buffers.box(side, f"the {name} of {operation}", ["fragment", "shared", "global"]))
    buffers.pair(src, dst, operation)
    shape, axis = src.shape, _axis(src, dim)
    dtype = working_type((dst if fold is operator.add else src).node.dtype)
    earlier, later = memory.alloc_scratch(shape, dtype, "scan"), memory.alloc_fragment(shape, dtype)
    memory.copy(src, earlier)
    for power in range((shape[axis] - 1).bit_length()):
        for at in loops.parallel(shape):
            other = at[axis] + (1 << power if reverse else -(1 << power))
            exists = other < shape[axis] if reverse else other >= 0
            joined = fold(earlier[(*at[:axis], other, *at[axis + 1 :])], earlier[at])
            later[at] = scalars.if_then_else(exists, joined, earlier[at])
        memory.copy(later, earlier)
    memory.copy(earlier, dst)


# Exchanges within a warp. `width` cuts it into runs of lanes, and `mask` names the lanes that take part.

_ALL_LANES = 0xFFFFFFFF


def shfl_sync(value: Scalar, srcLane: Scalar, width: int = WARP, mask: int = _ALL_LANES) -> Value:
    """The value of lane `srcLane` of this lane's run."""
    lane = get_lane_idx()
    return _shuffle(value, "idx", lane // _width(width) * width + srcLane % width, mask)


def shfl_xor(value: Scalar, delta: Scalar, width: int = WARP, mask: int = _ALL_LANES) -> Value:
    """The value of lane `own ^ delta`, or the lane's own if that is in a later run."""
    lane, distance = get_lane_idx(), Value(int32(delta, "delta")) % WARP
    stays = (lane ^ distance) // _width(width) > lane // width
    return _shuffle(value, "bfly", scalars.if_then_else(stays, 0, distance), mask)


def shfl_up(value: Scalar, delta: Scalar, width: int = WARP, mask: int = _ALL_LANES) -> Value:
    """The value of the lane `delta` below, or the lane's own if that is outside its run."""
    return _shifted(value, -(Value(int32(delta, "delta", low=0)) % WARP), width, mask)


def shfl_down(value: Scalar, delta: Scalar, width: int = WARP, mask: int = _ALL_LANES) -> Value:
    """The value of the lane `delta` above, or the lane's own if that is outside its run."""
    return _shifted(value, Value(int32(delta, "delta", low=0)) % WARP, width, mask)


def tvm_warp_shuffle(mask: int, value: Scalar, warp_id: Scalar, width: int, warp_size: int) -> Value:
    """TileLang's older spelling of `T.shfl_sync`."""
    static(warp_size, "warp_size", WARP, WARP)
    return shfl_sync(value, warp_id, width, mask)


def _shifted(value: Scalar, distance: Value, width: int, mask: int) -> Value:
    lane = get_lane_idx()
    is_inside = (lane + distance) // _width(width) == lane // width
    return _shuffle(value, "idx", scalars.if_then_else(is_inside, lane + distance, lane), mask)


def _width(width: int) -> int:
    if WARP % static(width, "width", high=WARP):
        raise error(f"the width is {width}", "make it a power of two")
    return width


def _mask(mask: int) -> int:
    return static(mask, "the mask of lanes", -1, _ALL_LANES) & _ALL_LANES


def _shuffle(value: Scalar, mode: Literal["idx", "bfly"], source: Scalar, mask: int) -> Value:
    builder = current()
    builder.together("a shuffle")
    given = Value(arith.as_expr(operand(value))).named("sent").expr
    lane = Value(int32(source, "a lane")).named("lane").expr
    dtype = given.dtype
    bits = dtypes.named(f"uint{dtype.bits}")
    whole = arith.cast(given, bits) if dtype is dtypes.bool_ else arith.bitcast(given, bits)
    received: Expr = arith.const(0, bits)
    for shift in range(0, dtype.bits, 32):
        word, sent = builder.define(Var("received", dtype=dtypes.uint32)), arith.apply("shr", whole, shift)
        builder.emit(
            tile.Shuffle(word, arith.cast(sent, word.dtype), mode, lane, _mask(mask), location=here())
        )
        part = arith.cast(word, bits)
        received = arith.apply("or", received, arith.apply("shl", part, shift) if shift else part)
    return Value(arith.cast(received, dtype) if dtype is dtypes.bool_ else arith.bitcast(received, dtype))


def warp_reduce_sum(value: Scalar) -> Any:
    """The sum over a whole warp, in each of its lanes."""
    return _across_the_warp("sum", value)


def warp_reduce_max(value: Scalar) -> Any:
    return _across_the_warp("max", value)


def warp_reduce_min(value: Scalar) -> Any:
    return _across_the_warp("min", value)


def _across_the_warp(kind: str, value: Scalar) -> Value:
    total = Value(arith.as_expr(operand(value))).named("total")
    for distance in (16, 8, 4, 2, 1):
        total = _FOLDS[kind](total, shfl_xor(total, distance)).named("total")
    # Every lane has it already. This tells the compiler so.
    return shfl_sync(total, 0)


def ballot_sync(predicate: object, mask: int = _ALL_LANES) -> Value:
    """A uint64 with a bit for each lane where `predicate` holds."""
    builder = current()
    builder.together("a vote")
    test, result = condition(predicate), builder.define(Var("votes", dtype=dtypes.uint32))
    builder.emit(tile.Vote(result, test, _mask(mask), location=here()))
    return Value(result).astype(dtypes.uint64)


def any_sync(predicate: object, mask: int = _ALL_LANES) -> Any:
    """1 if `predicate` holds in any lane, and otherwise 0."""
    return (ballot_sync(predicate, mask) != 0).astype(dtypes.int32)


def all_sync(predicate: object, mask: int = _ALL_LANES) -> Any:
    """1 if `predicate` holds in every lane, and otherwise 0."""
    return 1 - any_sync(Value(arith.not_(condition(predicate))), mask)
