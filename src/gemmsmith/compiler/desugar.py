"""The desugaring pass: tile operations become `Parallel` loops, which one mechanism then lays out."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.transfers import same_bits
from gemmsmith.compiler.products import matrix_indices, operands, sum_type
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.core.targets import VECTOR_BYTES
from gemmsmith.ir import arith, linear, tile, walk
from gemmsmith.ir.expr import Expr, Op, Var, working_type
from gemmsmith.ir.facts import limits, var_like

FOLDS = {"sum": "add", "max": "max", "min": "min", "absmax": "max"}
# A fragment with this mark exists to hold one layout, so it is never moved to shared memory.
_TEMPORARY = "~"


def desugar(program: tile.Program) -> tile.Program:
    """Afterwards a `Copy` touches tensor memory, and a `Reduce` folds one whole temporary into another."""

    def rule(statement: tile.Statement) -> Sequence[tile.Statement]:
        match statement:
            case tile.Copy(a, b) if "tmem" not in (a.buffer.scope, b.buffer.scope):
                return _copy(statement)
            case tile.Reduce():
                return _reduce_through_temporaries(statement)
            case tile.Parallel():
                steps = _through_terms(statement)
                for loop in (step for step in steps if isinstance(step, tile.Parallel)):
                    _check_independent(loop)
                return steps
        return [statement]

    return dataclasses.replace(program, body=walk.rewrite(program.body, rule))


def temporary(like: tile.Buffer, dtype: DType, extents: Sequence[int]) -> tile.Buffer:
    return tile.Buffer(
        like.name + _TEMPORARY, "fragment", dtype, tuple(map(arith.const, extents)), like.location
    )


def is_temporary(buffer: tile.Buffer) -> bool:
    return buffer.name.endswith(_TEMPORARY)


def counters(extents: Sequence[int]) -> tuple[Var, ...]:
    return tuple(Var(f"i{axis}", 0, extent - 1, dtype=dtypes.int32) for axis, extent in enumerate(extents))


def indices_in(region: tile.Region, position: Sequence[Expr]) -> tuple[Expr, ...]:
    """The indices of the element at `position`, which has an entry for each axis of the region's `shape`."""
    offsets = dict(zip(region.axes, position, strict=True))
    return tuple(arith.add(start, offsets.get(axis, 0)) for axis, start in enumerate(region.origin))


def load(region: tile.Region, position: Sequence[Expr]) -> tile.Load:
    return tile.Load(region.buffer, indices_in(region, position), dtype=region.buffer.dtype)


def copy_loop(source: tile.Region, destination: tile.Region, location: Location) -> tile.Statement:
    dtype = destination.buffer.dtype
    convert = arith.bitcast if same_bits(source.buffer.dtype, dtype) else arith.cast
    return for_each(destination, lambda at: convert(load(source, at), dtype), location)


def multiply_plainly(gemm: tile.Gemm) -> tile.Statement:
    """A product by ordinary multiply-adds, in the order of K. The accumulator has its `sum_type` already."""
    a, b = operands(gemm)
    total, location = gemm.c.buffer.dtype, gemm.location
    row, column = counters((a.extent, b.extent))
    # Taking several steps of K at a time lets an operand that runs along K be read in vectors.
    depth = math.gcd(a.k, 4, VECTOR_BYTES // total.itemsize) if a.k_major or b.k_major else 1
    k = Var("k", 0, a.k - depth, depth, dtype=dtypes.int32)
    old = tile.Load(gemm.c.buffer, matrix_indices(gemm.c, row, column), dtype=total)
    new: Expr = old
    for step in range(depth):
        x, y = (arith.cast(side.load(at, arith.add(k, step)), total) for side, at in ((a, row), (b, column)))
        new = arith.apply("fma", x, y, new) if total.is_float else arith.add(arith.mul(x, y), new)
    clear = tile.Store(old.buffer, old.indices, arith.const(0, total), location=location)
    update = tile.Store(old.buffer, old.indices, new, location=location)
    body = (
        tile.If(gemm.clear, (clear,), location=location),
        tile.For(k, arith.const(0), arith.const(a.k), arith.const(depth), (update,), location=location),
    )
    return tile.Parallel(
        (row, column), (arith.const(a.extent), arith.const(b.extent)), body, location=location
    )


def accumulate_in_temporary(gemm: tile.Gemm) -> list[tile.Statement]:
    """For an accumulator that is not a fragment, or is too narrow to sum in."""
    total = effects.whole(temporary(gemm.c.buffer, sum_type(gemm), gemm.c.extents[-2:]))
    fetch = copy_loop(gemm.c, total, gemm.location)
    return [
        tile.If(arith.not_(gemm.clear), (fetch,), location=gemm.location),
        dataclasses.replace(gemm, c=total),
        copy_loop(total, gemm.c, gemm.location),
    ]


def for_each(
    region: tile.Region, value: Callable[[Sequence[Expr]], Expr], location: Location
) -> tile.Statement:
    """A loop that sets each element of the region to the `value` of its position."""
    position = counters(region.shape)
    store = tile.Store(region.buffer, indices_in(region, position), value(position), location=location)
    return tile.Parallel(position, tuple(map(arith.const, region.shape)), (store,), location=location)


def _copy(copy: tile.Copy) -> list[tile.Statement]:
    """A copy reads all that it needs, its origins included, before it writes."""
    at, written = copy.location, copy.destination.buffer.storage
    lets: list[tile.Statement] = []

    def read_once(index: Expr) -> Expr:
        if all(load.buffer.storage is not written for load in effects.loads(index)):
            return index
        var = var_like("origin", index)
        lets.append(tile.Let(var, index, location=at))
        return var

    copy = walk.map_expressions(copy, read_once)
    stops = [copy.source, copy.destination]
    if _may_overlap(*stops):
        stops.insert(
            1, effects.whole(temporary(written, copy.source.buffer.dtype, copy.source.shape or (1,)))
        )
    return [*lets, *(copy_loop(a, b, at) for a, b in itertools.pairwise(stops))]


def _may_overlap(a: tile.Region, b: tile.Region) -> bool:
    if a.buffer is not b.buffer:
        return a.buffer.storage is b.buffer.storage
    spans = zip(a.origin, a.extents, b.origin, b.extents, strict=True)
    return a != b and not any(
        arith.TRUE in (arith.le(arith.add(x, m), y), arith.le(arith.add(y, n), x)) for x, m, y, n in spans
    )


def _reduce_through_temporaries(reduce: tile.Reduce) -> list[tile.Statement]:
    source, destination, location = reduce.source, reduce.destination, reduce.location
    result = destination.buffer.dtype
    # An extreme is picked before it is converted, since a conversion may wrap.
    dtype = working_type(result if reduce.operator == "sum" else source.buffer.dtype)
    if reduce.operator == "absmax" and dtype.kind == "int" and source.buffer.dtype is dtype:
        # The most negative number has no absolute value in its own type.
        dtype = dtypes.named(f"u{dtype.name}")
    rest = [extent for axis, extent in enumerate(source.extents) if axis != reduce.axis]
    terms = effects.whole(temporary(source.buffer, dtype, source.extents))
    folded = effects.whole(temporary(destination.buffer, dtype, rest))

    def term(position: Sequence[Expr]) -> Expr:
        value: Expr = load(source, position)
        if reduce.operator == "absmax":
            value = arith.apply("abs", arith.cast(value, working_type(value.dtype)))
        return arith.cast(value, dtype)

    def outcome(position: Sequence[Expr]) -> Expr:
        value: Expr = load(folded, position)
        if not reduce.clear:
            both = (arith.cast(x, working_type(result)) for x in (load(destination, position), value))
            value = arith.apply(FOLDS[reduce.operator], *both)
        return arith.cast(value, result)

    return [
        for_each(terms, term, location),
        dataclasses.replace(reduce, source=terms, destination=folded, clear=True),
        for_each(destination, outcome, location),
    ]


def identity(operator: str, dtype: DType) -> Expr:
    """The value that "add", "max" or "min" starts from."""
    low, high = (-math.inf, math.inf) if dtype.is_float else limits(dtype)[:2]
    return arith.const({"add": 0, "max": low, "min": high}[operator], dtype)


def _through_terms(loop: tile.Parallel) -> list[tile.Statement]:
    """Gives each iteration that updates a reducer a term of its own, and then folds the terms."""
    for store in walk.find(loop.body, tile.Store):
        if (
            store.buffer.reducer
            and store.buffer in effects.read([loop])
            and not _has_own_element(loop, store)
        ):
            before, loop, after = _split_reducer(loop, store)
            return [before, *_through_terms(loop), *after]
    return [loop]


def _has_own_element(loop: tile.Parallel, store: tile.Store) -> bool:
    """Whether each variable of the loop has an index to itself, so that no two iterations meet."""
    inner = walk.bound_within([loop])
    varying = [
        [atom for atom in linear.linear(index).terms if not inner.isdisjoint(arith.variables(atom))]
        for index in store.indices
    ]
    return all([var] in varying for var in loop.vars)


def _split_reducer(
    loop: tile.Parallel, first: tile.Store
) -> tuple[tile.Statement, tile.Parallel, list[tile.Statement]]:
    reducer, at, extents = first.buffer, first.location, [arith.constant(n) or 0 for n in loop.extents]
    assert reducer.reducer is not None
    own, fold = tile.Load(reducer, first.indices, dtype=reducer.dtype), FOLDS[reducer.reducer]
    inner = walk.bound_within([loop])
    # For each axis of the reducer, the loop's variable that runs along it, and where it starts.
    along = [next((v for v in loop.vars if linear.linear(i).terms.get(v) == 1), None) for i in first.indices]
    origin = tuple(
        i if var is None else arith.sub(i, var) for i, var in zip(first.indices, along, strict=True)
    )
    kept = [var for var in along if var is not None]
    is_box = len(set(kept)) == len(kept) and all(inner.isdisjoint(arith.variables(i)) for i in origin)
    if not is_box or min(extents) <= 0 or not _only_folds(loop, own, fold):
        raise CompileError(
            f"this loop cannot update the reducer `{reducer.name}`",
            at,
            remedy=f"in a loop of constant extents, only fold terms into it by {reducer.reducer}, at one "
            "index made of the loop's own variables; or use `T.atomic_add` on shared memory",
        )
    order = [*kept, *(var for var in loop.vars if var not in kept)]
    sizes = [extents[loop.vars.index(var)] for var in order]
    terms = temporary(reducer, reducer.dtype, sizes)

    term = tile.Load(terms, tuple(order), dtype=terms.dtype)

    def in_terms(old: tile.Statement) -> list[tile.Statement]:
        new = walk.map_expressions(old, lambda expr: arith.transform(expr, lambda x: term if x == own else x))
        if isinstance(new, tile.Store) and new.buffer is reducer:
            return [tile.Store(terms, term.indices, new.value, location=new.location)]
        return [new]

    folds: list[tile.Statement] = []
    source = effects.whole(terms)
    for axis in reversed(range(len(kept), len(order))):
        box = tile.Region(
            reducer, origin, tuple(1 if var is None else sizes[kept.index(var)] for var in along)
        )
        result = (
            box
            if axis == len(kept)
            else effects.whole(temporary(reducer, working_type(terms.dtype), sizes[:axis]))
        )
        reduce = tile.Reduce(reducer.reducer, source, result, axis, result is not box, location=at)
        folds, source = [*folds, *_reduce_through_temporaries(reduce)], result
    start = for_each(effects.whole(terms), lambda _: identity(fold, terms.dtype), at)
    return start, dataclasses.replace(loop, body=walk.rewrite(loop.body, in_terms)), folds


def _only_folds(loop: tile.Parallel, own: tile.Load, fold: str) -> bool:
    """Whether every use of the reducer is an update of `own`, directly or through named values.

    `r[i] += f(x)` has such a name too: if the macro `f` stores anything, `r[i]` is read before it.
    """
    named: dict[Var, Expr] = {}
    for statement in walk.statements(loop.body):
        statement = walk.map_expressions(statement, lambda expr: arith.substitute(expr, named))
        if isinstance(statement, tile.Let) and own in effects.loads(statement.value):
            named[statement.var] = statement.value
        elif not _is_update(statement, own, fold):
            return False
    return True


def _is_update(statement: tile.Statement, own: tile.Load, fold: str) -> bool:
    """Whether the statement leaves the reducer alone, or only folds a term into its element `own`."""
    if all(access.storage is not own.buffer for access in effects.own_accesses(statement)):
        return True
    if not (isinstance(statement, tile.Store) and statement.buffer is own.buffer):
        return False

    def folds(value: Expr) -> bool:
        if not isinstance(value, Op):
            return value == own
        holders = [a for a in value.arguments if any(load.buffer is own.buffer for load in effects.loads(a))]
        subtracts = (value.operator, fold) == ("sub", "add") and holders == [value.arguments[0]]
        return len(holders) == 1 and (value.operator in (fold, "cast") or subtracts) and folds(holders[0])

    return statement.indices == own.indices and folds(statement.value)


def _check_independent(loop: tile.Parallel) -> None:
    """Refuses `total[i] += x[i, j]`, where the iterations over `j` would overwrite one another."""
    computed = walk.bound_within(loop.body)
    for store in loop.body:
        if not isinstance(store, tile.Store) or store.buffer.scope == "local":
            continue
        used = {var for index in store.indices for var in arith.variables(index)}
        own = tile.Load(store.buffer, store.indices, dtype=store.buffer.dtype)
        for var, extent in zip(loop.vars, loop.extents, strict=True):
            repeats = var not in used and arith.constant(extent) != 1 and used.isdisjoint(computed)
            if repeats and own in effects.loads(store.value):
                raise CompileError(
                    f"every iteration over `{var.name}` updates the same element of `{store.buffer.name}`, "
                    "but the iterations of `T.Parallel` run at once",
                    store.location,
                    remedy="use `T.reduce_sum`, `T.alloc_reducer` or `T.atomic_add`, or make that loop "
                    "`T.serial`",
                )
