"""Run-time loops. Each is an iterable that opens a body, yields its variables once, and closes the body."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, cast

from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import facts, limits, loop_var
from gemmsmith.ir.linear import linear
from gemmsmith.language.tracing.buffers import Variable
from gemmsmith.language.tracing.builder import TraceBuilder, current, reads_memory
from gemmsmith.language.tracing.source import error, here, names_bound_at
from gemmsmith.language.tracing.values import Scalar, Value, int32, integer, operate, plain, static
from gemmsmith.language.vocabulary import scalars
from gemmsmith.language.vocabulary.hints import Annotations, check_annotations

P = ParamSpec("P")


class _Loop:
    def __init__(self, trace: Callable[[], Iterator[Any]]) -> None:
        self._trace = trace

    def __iter__(self) -> Iterator[Any]:
        return self._trace()


def _reusable(function: Callable[P, Iterator[Any]]) -> Callable[P, Iterable[Any]]:
    """Like a `range`, a loop may be kept and run again. A spent generator would silently skip the body."""

    @functools.wraps(function)
    def make(*arguments: P.args, **options: P.kwargs) -> Iterable[Any]:
        check_annotations(cast("Annotations", options.get("annotations")))
        return _Loop(lambda: function(*arguments, **options))

    return make


@_reusable
def serial(
    start: Scalar, stop: Scalar | None = None, step: Scalar | None = None, *, annotations: Annotations = None
) -> Iterator[Any]:
    """Python's `range`, run by each thread. If the step is zero when the kernel runs, it is empty."""
    return _counted(start, stop, step)


@_reusable
def unroll(
    start: Scalar,
    stop: Scalar | None = None,
    step: Scalar | None = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Annotations = None,
) -> Iterator[Any]:
    """A serial loop that is unrolled if its length is a constant. TileLang's hints change nothing."""
    return _counted(start, stop, step, unrolled=True)


@_reusable
def vectorized(
    start: Scalar, stop: Scalar | None = None, *, annotations: Annotations = None
) -> Iterator[Any]:
    """A short loop of one thread over neighbouring elements."""
    return _counted(start, stop, None, unrolled=True)


@_reusable
def Pipelined(
    start: Scalar,
    stop: Scalar | None = None,
    num_stages: int = 0,
    order: object = None,
    stage: object = None,
    group: object = None,
    *,
    sync: object = None,
    annotations: Annotations = None,
) -> Iterator[Any]:
    """A serial loop whose copies into shared memory run up to `num_stages` iterations ahead.

    The compiler finds the schedule, so TileLang's other arguments change nothing.
    """
    current().together("T.Pipelined")
    return _counted(start, stop, None, stages=static(num_stages, "num_stages", low=0))


@_reusable
def grid(*extents: Scalar) -> Iterator[Any]:
    """Nested serial loops, the last innermost."""
    return _over("T.grid", extents, nested)


def _over(
    name: str, extents: Sequence[Scalar], loop: Callable[[Sequence[Scalar]], Iterator[tuple[Value, ...]]]
) -> Iterator[Any]:
    """The indices as a `for` statement takes them: a single one is not in a tuple."""
    if not extents:
        raise error(f"{name} has no extent", f"give one for each index, as in `for i, j in {name}(M, N)`")
    for indices in loop(extents):
        yield indices if len(indices) > 1 else indices[0]


def nested(extents: Sequence[Scalar], unrolled: bool = False) -> Iterator[tuple[Value, ...]]:
    if not extents:
        yield ()
        return
    for outer in nested(extents[:-1], unrolled):
        for index in _counted(extents[-1], None, None, unrolled, position=len(outer)):
            yield (*outer, index)


@_reusable
def Parallel(
    *extents: Scalar,
    coalesced_width: int | None = None,
    loop_layout: object = None,
    prefer_async: bool | None = None,
    annotations: Annotations = None,
) -> Iterator[Any]:
    """Independent iterations, shared out among the threads. TileLang's hints change nothing."""
    return _over("T.Parallel", extents, parallel)


@_reusable
def parallel_range(
    start: Scalar, stop: Scalar | None = None, *, annotations: Annotations = None
) -> Iterator[Any]:
    """`T.Parallel` over one range."""
    first, last = (0, start) if stop is None else (start, stop)
    return (first + index for (index,) in parallel([last - first]))


def parallel(extents: Sequence[Scalar], is_operation: bool = False) -> Iterator[tuple[Value, ...]]:
    builder = current()
    builder.kernel("T.Parallel")
    sizes = tuple(_fixed(builder, int32(extent, "an extent of T.Parallel")) for extent in extents)
    frame = builder.open("parallel")
    zero, one = arith.const(0), arith.const(1)
    indices = tuple(builder.define(loop_var(_name(n), zero, size, one)) for n, size in enumerate(sizes))
    yield tuple(map(Value, indices))
    builder.close(frame)
    loop = _flattened(tile.Parallel(indices, sizes, frame.body(), is_operation, location=frame.location))
    fewest = math.prod(max(facts(size).low, 0) for size in loop.extents)
    static(fewest, "the number of iterations that the threads share", low=0)
    if builder.top.kind != "parallel" and any(around.kind == "parallel" for around in builder.top.outwards()):
        raise _badly_nested(loop)
    builder.emit(loop)


def _flattened(loop: tile.Parallel) -> tile.Parallel:
    """Merges a loop with the one that is its whole body, but for names given to indices."""
    inner = next((statement for statement in loop.body if isinstance(statement, tile.Parallel)), None)
    if inner is None:
        return loop
    names = [item for item in loop.body[:-1] if isinstance(item, tile.Let) and not reads_memory(item.value)]
    bound = {*loop.vars, *(name.var for name in names)}
    varies = any(var in bound for extent in inner.extents for var in arith.variables(extent))
    if varies or len(names) < len(loop.body) - 1:
        raise _badly_nested(inner)
    return tile.Parallel(
        loop.vars + inner.vars, loop.extents + inner.extents, (*names, *inner.body), location=loop.location
    )


def _badly_nested(inner: tile.Statement) -> CompileError:
    return CompileError(
        "this runs on many threads, but is inside T.Parallel, whose iterations each belong to one thread",
        inner.location,
        remedy="write one loop, as in `for i, j in T.Parallel(M, N)`, or make the inner loop T.serial",
    )


@_reusable
def Persistent(
    domain: Sequence[Scalar], wave_size: Scalar, index: Scalar, group_size: Scalar = 8
) -> Iterator[Any]:
    """The tiles of `domain` that fall to worker `index` of `wave_size`.

    Tiles are numbered in panels that are `group_size` wide along the last axis, so a wave shares inputs.
    """
    builder = current()
    if not domain:
        raise error("T.Persistent has an empty domain", "give the number of tiles along each axis")
    int32(group_size, "group_size", low=1)
    *leading, columns = sizes = [
        plain(int32(size, "a size of T.Persistent's domain", low=0)) for size in domain
    ]
    count = math.prod(sizes)
    # An empty domain has no tiles, but its body is still traced, and must not divide by zero.
    leading = [size if isinstance(size, Value) else size or 1 for size in leading]
    rows = math.prod(leading)
    for number in _counted(index, count, wave_size, position=len(sizes)):
        first = (number // (rows * group_size) * group_size).named("first_column")
        is_even = arith.constant(int32(columns % group_size, "group_size")) == 0
        width = group_size if is_even else operate("min", columns - first, group_size)
        within = (number % (rows * group_size)).named("within_panel")
        row, coordinates = within // width, [first + within % width]
        for size in reversed(leading[1:]):
            row, coordinates = row // size, [row % size, *coordinates]
        coordinates = [row, *coordinates][-len(sizes) :]
        results = [_below(builder, n, *pair) for n, pair in enumerate(zip(coordinates, sizes, strict=True))]
        yield tuple(results) if len(results) > 1 else results[0]


def _below(builder: TraceBuilder, position: int, value: Value, size: Scalar) -> Value:
    high = max(facts(int32(size, "a size")).high - 1, 0)
    var = builder.define(Var(_name(position), 0, high, dtype=dtypes.int32))
    builder.emit(tile.Let(var, int32(value, "a coordinate"), location=here()))
    return Value(var)


class PersistentTileScheduler:
    """Deals the tiles of a matrix to the persistent blocks or clusters of a grid. Each role may have its own.

    `m_idx` counts clusters of `cluster_size` rows. It moves fastest if `column_major`, across panels that are
    `swizzle_size` tiles wide. There are as many workers as clusters in the grid, unless `num_workers` says.
    """

    def __init__(
        self,
        num_m_tiles: Scalar,
        num_n_tiles: Scalar,
        num_workers: Scalar | None = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        self.cluster_size, self.swizzle_size = (
            static(cluster_size, "cluster_size"),
            static(swizzle_size, "swizzle_size"),
        )
        self._sizes = (num_m_tiles + (cluster_size - 1)) // cluster_size, num_n_tiles
        self._order, self._workers = 1 if column_major else -1, num_workers
        self._state: dict[str, Variable] = {}
        for part in ("linear_idx", "current_iter", "m_idx", "n_idx") if stateful else ():
            node = tile.Buffer(current().label(f"{name or 'tile'}_{part}"), "local", dtypes.int32, (), here())
            self._state[part] = Variable(node)

    @property
    def num_workers(self) -> Any:
        if self._workers is not None:
            return self._workers
        return math.prod(map(plain, current().kernel("a tile scheduler").grid)) // self.cluster_size

    linear_idx = property(lambda self: self._variable("linear_idx").read())
    current_iter = property(lambda self: self._variable("current_iter").read())
    m_idx = property(lambda self: self._variable("m_idx").read())
    n_idx = property(lambda self: self._variable("n_idx").read())

    def coord(self, tile_id: Any) -> tuple[Any, ...]:
        """The `m_idx` and `n_idx` of the tile with this number."""
        length, breadth = self._sizes[:: self._order]
        panel, within = divmod(tile_id, scalars.maximum(length, 1) * self.swizzle_size)
        first = panel * self.swizzle_size
        along, across = divmod(within, scalars.clamp(breadth - first, 1, self.swizzle_size))
        return (along, first + across)[:: self._order]

    def init(self, worker_id: Scalar) -> None:
        self._go_to(worker_id, 0)

    def next_tile(self) -> None:
        self._go_to(self.linear_idx + self.num_workers, self.current_iter + 1)

    def valid(self) -> Any:
        return self.linear_idx < math.prod(self._sizes)

    def _go_to(self, number: Scalar, count: Scalar) -> None:
        self._variable("linear_idx").store(number)
        self._variable("current_iter").store(count)
        for part, index in zip(("m_idx", "n_idx"), self.coord(self.linear_idx), strict=True):
            self._variable(part).store(index)

    def _variable(self, part: str) -> Variable:
        if part not in self._state:
            raise error("this scheduler keeps no state", "use its `coord`, or leave `stateful=False` out")
        return self._state[part]


def _counted(
    start: Scalar,
    stop: Scalar | None,
    step: Scalar | None,
    unrolled: bool = False,
    stages: int = 0,
    position: int = 0,
) -> Iterator[Value]:
    builder = current()
    builder.kernel("a run-time loop")
    given = (0, start) if stop is None else (start, stop)
    bounds = [integer(bound, "a loop's bound") for bound in (*given, 1 if step is None else step)]
    dtype = max((bound.dtype for bound in bounds), key=lambda dtype: dtype.itemsize)
    first, last, stride = (_fixed(builder, arith.cast(bound, dtype)) for bound in bounds)
    if arith.constant(stride) == 0:
        raise error("this loop's step is zero", "use a positive or a negative step")
    counted, zero, one = (first, last, stride), arith.const(0, dtypes.int64), arith.const(1, dtypes.int64)
    if is_numbered := arith.constant(stride) is None and not _is_positive(builder, stride):
        # A `For` must know its direction, so this one counts the iterations.
        counted = zero, builder.bind("trips", _trips(first, last, stride)), one
    frame = builder.open("loop")
    var = counter = builder.define(loop_var("trip" if is_numbered else _name(position), *counted))
    if is_numbered:
        ends = (*facts(first)[:2], *facts(last)[:2])
        var = builder.define(Var(_name(position), min(ends), max(ends), dtype=dtype))
        distance = arith.mul(arith.unsigned(arith.cast(counter, dtype)), arith.unsigned(stride))
        value = arith.cast(arith.add(arith.unsigned(first), distance), dtype)
        builder.emit(tile.Let(var, value, location=frame.location))
    yield Value(var)
    builder.close(frame)
    builder.emit(tile.For(counter, *counted, frame.body(), unrolled, stages, location=frame.location))


def _is_positive(builder: TraceBuilder, step: Expr) -> bool:
    """By its facts, or as a multiple or a part of the number of blocks, since a kernel that runs has some."""
    if facts(arith.substitute(step, builder.refined)).low > 0:
        return True

    def unscaled(expr: Expr) -> Expr:
        expr = builder.expand(expr)
        terms, offset = linear(arith.cast(expr, dtypes.int64))
        return next(iter(terms)) if len(terms) == 1 and not offset and min(terms.values()) > 0 else expr

    return unscaled(step) in map(unscaled, builder.kernel("a run-time loop").grid)


def _trips(start: Expr, stop: Expr, step: Expr) -> Expr:
    """`len(range(start, stop, step))` as an int64, or zero if the step is."""
    rises = arith.lt(0, step)
    low, high = arith.select(rises, start, stop), arith.select(rises, stop, start)
    distance = arith.sub(arith.unsigned(high), arith.unsigned(low))
    trips = arith.add(arith.floordiv(arith.sub(distance, 1), arith.unsigned(arith.apply("abs", step))), 1)
    trips = arith.minimum(arith.cast(trips, dtypes.uint64), limits(dtypes.int64).high)
    return arith.select(
        arith.all_of([arith.lt(low, high), arith.ne(step, 0)]), arith.cast(trips, dtypes.int64), 0
    )


def _fixed(builder: TraceBuilder, bound: Expr) -> Expr:
    """A bound is read once, whatever the body then writes."""
    return builder.bind("bound", bound) if reads_memory(bound) else bound


def _name(position: int) -> str:
    names = names_bound_at(here())
    return names[position] if position < len(names) else "ijklmn"[position % 6]
