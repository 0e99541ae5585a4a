"""`cp.async` pipelines: every thread loads for a later iteration, then computes for this one.

With three stages, and one group of copies for each iteration:

    load(0); commit; load(1); commit
    for i in range(trips):
        wait(pending=1)     # this thread's part of group i has landed
        sync                # so has everyone's, and everyone has finished with stage i - 1
        load(i + 2); commit # into that stage
        compute(i)
    wait(pending=0); sync   # the stages may be filled again

A load past the last iteration, or one whose condition is false, leaves its group empty, so the counts hold.
Beside float64 products one past the last loads the last one's tiles again instead. With no branch around the
loads, the assembler can spread their instructions between those slow products.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.pipelining.staging import Replay, stage_of
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr
from gemmsmith.ir.facts import limits, loop_var, term_facts, var_like


def overlap(
    loop: tile.For, copies: Sequence[tile.Copy], staged: Mapping[tile.Buffer, tile.Buffer], replay: Replay
) -> tile.Body:
    """What replaces `loop`. `replay` slices its body, and `staged` maps the destination of each copy."""
    at, lead = loop.location, loop.stages - 1
    setup, start, stop, step = _read_bounds_once(loop)
    zero, one = arith.const(0, start.dtype), arith.const(1, start.dtype)
    trips = _trip_count(start, stop, step)

    def enter(iteration: Expr, body: tile.Body) -> tile.Body:
        # A variable rather than an expression, since only the original knows its own range.
        var = dataclasses.replace(loop.var)
        value = arith.add(start, arith.mul(iteration, step))
        return (tile.Let(var, value, location=at), *walk.substitute(body, {loop.var: var}))

    def stage(iteration: Expr) -> Expr:
        return arith.cast(arith.mod(iteration, loop.stages), dtypes.int32)

    def load(iteration: Expr, is_unguarded: bool = False) -> tile.Body:
        issued: dict[tile.Statement, tile.Body] = {}
        for copy in copies:
            destination = stage_of(staged[copy.destination.buffer], stage(iteration))
            issued[copy] = (tile.AsyncCopy(copy.source, destination, location=copy.location),)
        if is_unguarded:
            last = arith.minimum(iteration, arith.sub(trips, 1))
            return (*enter(last, replay.of(issued)), tile.CommitCopies(location=at))
        guarded = tile.If(arith.lt(iteration, trips), enter(iteration, replay.of(issued)), location=at)
        return (guarded, tile.CommitCopies(location=at))

    def settle(pending: int) -> tile.Body:
        return (tile.Wait("copy", pending, location=at), tile.Sync("threads", location=at))

    filled = arith.const(lead, start.dtype)
    early, index = loop_var("early", zero, filled, one), loop_var("iteration", zero, trips, one)
    work = walk.rewrite(loop.body, lambda statement: () if statement in copies else (statement,))
    work = walk.replace_buffers(work, staged, (stage(index),))
    body = (*settle(lead - 1), *load(arith.add(index, lead), _multiplies_float64(work)), *enter(index, work))
    return (
        *setup,
        tile.For(early, zero, filled, one, load(early), location=at),
        tile.For(index, zero, trips, one, body, loop.unroll, location=at),
        *settle(0),
    )


def _multiplies_float64(body: tile.Body) -> bool:
    return any(gemm.a.buffer.dtype is dtypes.float64 for gemm in walk.find(body, tile.Gemm))


def _read_bounds_once(loop: tile.For) -> tuple[tile.Body, Expr, Expr, Expr]:
    """The loop may change what its bounds were read from."""
    setup: list[tile.Statement] = []

    def fixed(name: str, value: Expr) -> Expr:
        if not effects.loads(value):
            return value
        var = var_like(name, value)
        setup.append(tile.Let(var, value, location=loop.location))
        return var

    start, stop, step = fixed("start", loop.start), fixed("stop", loop.stop), fixed("step", loop.step)
    return tuple(setup), start, stop, step


def _trip_count(start: Expr, stop: Expr, step: Expr) -> Expr:
    """Zero or less for a loop that does not run."""
    if (stride := arith.constant(step)) is not None and stride < 0:
        start, stop, step = stop, start, arith.const(-stride, step.dtype)
    distance = arith.sub(stop, start)
    if term_facts(distance).low < limits(distance.dtype).low:
        distance = arith.sub(arith.maximum(stop, start), start)
    return arith.ceildiv(distance, step)
