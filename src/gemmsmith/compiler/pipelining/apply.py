"""The pipelining driver: each copy runs ahead by a producer's TMA, by `cp.async`, or not at all."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator

from gemmsmith.compiler import products
from gemmsmith.compiler.analysis import effects, transfers
from gemmsmith.compiler.options import Options
from gemmsmith.compiler.pipelining import cp_async, producer_consumer, staging
from gemmsmith.compiler.pipelining.producer_consumer import Consumers, LoadGroup, TmaPipeline
from gemmsmith.compiler.pipelining.staging import Obstacle, Replay, StageCopy
from gemmsmith.core.targets import Target
from gemmsmith.ir import tile, walk

logger = logging.getLogger("gemmsmith")


def pipeline(program: tile.Program, target: Target, options: Options, *, run_on: bool = True) -> tile.Program:
    """The same program with no pipelined loops left. It may have more threads.

    With `run_on`, products may still be running when the next iteration begins.
    """
    loops = [loop for loop in walk.find(program.body, tile.For) if loop.stages]
    if not loops:
        return program
    for loop in loops:
        if not any(staging.loads_of(loop.body)):
            logger.info("%s: the loop runs serially, because it has no copy to shared memory", loop.location)
    wanted = target.has_tma and options.tma and options.warp_specialise
    load_groups = _load_groups(program, loops, target) if wanted else {}
    if not load_groups:
        return _prefetch(program)

    def is_wgmma(gemm: tile.Gemm) -> bool:
        return products.uses_wgmma(gemm, program.threads, target, options)

    loads = [load_group for in_loop in load_groups.values() for load_group in in_loop]
    pipelines = {load_group.pipeline.position: load_group.pipeline for load_group in loads}.values()
    work: dict[tile.Statement, tile.Body] = {wait: (wait,) for wait in _launch_waits(program)}
    for load_group in loads:
        work.update(load_group.pipeline.fill(load_group.copies))
    producer = (*(pipeline.start() for pipeline in pipelines), *_kernel_replay(program).of(work))
    consumers = Consumers(load_groups, program.thread, is_wgmma, run_on).rewrite(program.body)
    program = dataclasses.replace(program, body=(*(pipeline.start() for pipeline in pipelines), *consumers))
    return producer_consumer.with_producer(_prefetch(program), producer, target)


def _load_groups(
    program: tile.Program, loops: list[tile.For], target: Target
) -> dict[tile.For, list[LoadGroup]]:
    """The copies that a producer can take over, by loop. Loops over the same buffers share a pipeline."""
    replay = _kernel_replay(program)
    waits = _launch_waits(program)
    no_room = producer_consumer.refusal(program, target)

    def check(copy: tile.Copy, stages: int) -> None:
        destination = staging.any_stage(copy.destination.buffer, stages)
        if reason := no_room or transfers.tma_refusal(copy.source, destination):
            raise Obstacle(reason)
        replay.needs([copy, *waits])

    pipelines: dict[tuple[int, frozenset[tile.Buffer]], TmaPipeline] = {}
    load_groups: dict[tile.For, list[LoadGroup]] = {}
    for loop in loops:
        for members in _batches(_stage_copies(loop, program, check, "is not left to a producer")):
            buffers = [member.buffer for member in members]
            pipeline = TmaPipeline.of(buffers, loop.stages, program.threads, members[0].copy.location)
            pipeline = pipelines.setdefault((loop.stages, frozenset(buffers)), pipeline)
            load_groups.setdefault(loop, []).append(LoadGroup(pipeline, members))
    return load_groups


def _batches(copies: list[StageCopy]) -> list[list[StageCopy]]:
    """Runs of copies with no use between them. A GEMM's two are one run, and attention's K and V are two."""
    batches: list[list[StageCopy]] = []
    for copy in copies:
        place = copy.scope.index(copy.copy)
        if batches and all(other.scope is copy.scope and place < other.first_use for other in batches[-1]):
            batches[-1].append(copy)
        else:
            batches.append([copy])
    return batches


def _prefetch(program: tile.Program) -> tile.Program:
    """Hands the copies that are still in pipelined loops to `cp.async`."""
    changing = _written_globals(program)
    # Loops that load the same buffer share its stages: each leaves them free when it ends.
    shared: dict[tuple[int, tile.Buffer], tile.Buffer] = {}

    def visit(body: tile.Body) -> Iterator[tile.Statement]:
        for statement in body:
            if isinstance(statement, tile.For) and statement.stages:
                yield from overlap(statement)
            else:
                yield walk.map_bodies(statement, visit)

    def replay_of(loop: tile.For) -> Replay:
        return Replay(loop.body, program.thread, changing | effects.written(loop.body))

    def overlap(loop: tile.For) -> tile.Body:
        def check(copy: tile.Copy, stages: int) -> None:
            if stages == 1:
                raise Obstacle("the loop has one stage")
            if walk.find(loop.body, tile.GridDependency):
                raise Obstacle("the loop depends on another launch")
            destination = staging.any_stage(copy.destination.buffer, stages)
            if reason := transfers.async_copy_refusal(copy.source, destination):
                raise Obstacle(reason)
            replay_of(loop).needs([copy])

        found = _stage_copies(loop, program, check, "runs serially")
        inner = dataclasses.replace(loop, body=tuple(visit(loop.body)))
        if not found:
            return (dataclasses.replace(inner, stages=0),)
        staged = {
            buffer: shared.setdefault((loop.stages, buffer), staging.with_stages(buffer, loop.stages))
            for buffer in (member.buffer for member in found)
        }
        return cp_async.overlap(inner, [member.copy for member in found], staged, replay_of(inner))

    return dataclasses.replace(program, body=tuple(visit(program.body)))


def _stage_copies(
    loop: tile.For, program: tile.Program, check: Callable[[tile.Copy, int], None], otherwise: str
) -> list[StageCopy]:
    """The copies that can be staged and that pass `check`. Logs why each of the rest does not."""
    found = []
    for copy, scope in staging.loads_of(loop.body):
        try:
            member = staging.stage_copy(copy, scope, loop, program.body)
            check(copy, loop.stages)
        except Obstacle as obstacle:
            name = copy.destination.buffer.name
            logger.info("%s: the copy to `%s` %s, because %s", copy.location, name, otherwise, obstacle)
        else:
            found.append(member)
    return found


def _kernel_replay(program: tile.Program) -> Replay:
    return Replay(program.body, program.thread, _written_globals(program))


def _written_globals(program: tile.Program) -> set[tile.Buffer]:
    return {buffer for buffer in effects.written(program.body) if buffer.scope == "global"}


def _launch_waits(program: tile.Program) -> list[tile.Statement]:
    """The producer must make these too, or it would read what the previous launch has yet to write."""
    return [s for s in walk.find(program.body, tile.GridDependency) if s.action == "wait"]
