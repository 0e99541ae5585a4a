"""Warp-specialised pipelines: a TMA producer fills the stages, and the consumers drain them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.limits import even_share
from gemmsmith.compiler.pipelining.staging import StageCopy, stage_of, with_stages
from gemmsmith.core import dtypes
from gemmsmith.core.location import Location
from gemmsmith.core.targets import MAX_THREADS, WARP, WARPGROUP, Target
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr, Var

# Overlap through TMA: a producer fills a cycle of stages, and the author's threads consume them.
#
#     producer, for each use of the pipeline    consumers, for each use of the pipeline
#         wait(empty[stage])                        wait(full[stage])
#         arrive(full[stage]), expecting bytes      compute
#         tma(..., full[stage])                     arrive(empty[stage]), once for each warp
#
# Each side counts its own uses, and both follow the same control flow. So a skipped copy takes no stage, and
# the producer runs on into the next loop, or the next tile, while the consumers finish this one.


@dataclass(frozen=True)
class TmaPipeline:
    """Stages for buffers that are filled together and released together."""

    stages: int
    staged: dict[tile.Buffer, tile.Buffer]
    full: tile.Buffer
    empty: tile.Buffer
    # Each thread's count of uses, modulo two laps: enough to give both the stage and the parity.
    position: tile.Buffer

    @staticmethod
    def of(buffers: Sequence[tile.Buffer], stages: int, consumers: int, at: Location) -> TmaPipeline:
        name = "_".join(buffer.name for buffer in buffers)

        def barriers(role: str, arrivals: int) -> tile.Buffer:
            shape, counts = (arith.const(stages),), (arrivals,) * stages
            return tile.Buffer(f"{name}_{role}", "barrier", dtypes.uint64, shape, at, arrivals=counts)

        staged = {buffer: with_stages(buffer, stages) for buffer in buffers}
        full, empty = barriers("full", 1), barriers("empty", consumers // WARP)
        return TmaPipeline(stages, staged, full, empty, scalar(f"{name}_position", at))

    def start(self) -> tile.Statement:
        return tile.Store(self.position, (), arith.const(0), location=self.position.location)

    def advance(self, at: Location) -> tuple[tile.Body, Expr, Expr]:
        """Takes the next use: the statements that do so, its stage, and the parity of its lap."""
        use = Var("use", 0, 2 * self.stages - 1, dtype=dtypes.int32)
        following = arith.select(arith.eq(use, 2 * self.stages - 1), 0, arith.add(use, 1))
        statements = (
            tile.Let(use, value_of(self.position), location=at),
            tile.Store(self.position, (), following, location=at),
        )
        return statements, arith.mod(use, self.stages), arith.floordiv(use, self.stages)

    def fill(self, copies: Sequence[tile.Copy]) -> dict[tile.Statement, tile.Body]:
        """What the one producing thread does in place of each copy.

        Its first lap waits on the phase before the first, which passes.
        """
        at = copies[0].location
        advance, stage, parity = self.advance(at)
        full, size = value_of(self.full, stage), arith.const(sum(buffer.bytes for buffer in self.staged))
        opening: tile.Body = (
            *advance,
            tile.BarrierWait(value_of(self.empty, stage), arith.sub(1, parity), location=at),
            tile.BarrierArrive(full, expect_bytes=size, location=at),
        )
        work: dict[tile.Statement, tile.Body] = {}
        for copy in copies:
            destination = stage_of(self.staged[copy.destination.buffer], stage)
            load = tile.TmaCopy(copy.source, destination, full, announce=False, location=copy.location)
            work[copy] = (load,) if work else (*opening, load)
        return work

    def acquire(self, at: Location) -> tuple[tile.Body, Expr]:
        """Waits for the next stage to be full, and says which one that is."""
        advance, stage, parity = self.advance(at)
        return (*advance, tile.BarrierWait(value_of(self.full, stage), parity, location=at)), stage

    def release(self, stage: Expr, thread: Var, at: Location, *, read_by_lanes: bool) -> tile.Body:
        """One lane arrives for its warp, so it must come after the ordinary reads of the other lanes."""
        arrive = tile.BarrierArrive(value_of(self.empty, stage), location=at)
        by_one_lane = tile.If(arith.eq(arith.mod(thread, WARP), 0), (arrive,), location=at)
        if not read_by_lanes:
            return (by_one_lane,)
        warp = Var("warp", 0, self.empty.arrivals[0] - 1, dtype=dtypes.int32)
        meet = tile.Teams(warp, WARP, (tile.Sync("threads", location=at),), location=at)
        return (tile.Fence("proxy.async", location=at), meet, by_one_lane)


def scalar(name: str, at: Location) -> tile.Buffer:
    return tile.Buffer(name, "local", dtypes.int32, (), at)


def value_of(buffer: tile.Buffer, *indices: Expr) -> tile.Load:
    return tile.Load(buffer, indices, dtype=buffer.dtype)


# Rewrites a pipelined loop to take its operands from pipelines, instead of loading them.

IsWgmma = Callable[[tile.Gemm], bool]


class LoadGroup(NamedTuple):
    """Copies of one body that share a pipeline. All of them come before the first use of any."""

    pipeline: TmaPipeline
    members: Sequence[StageCopy]

    @property
    def copies(self) -> list[tile.Copy]:
        return [member.copy for member in self.members]

    @property
    def users(self) -> tile.Body:
        """The statements during which a stage is held."""
        first, last = min(m.first_use for m in self.members), max(m.last_use for m in self.members)
        return self.members[0].scope[first : last + 1]


class Consumers:
    """The author's side of every pipeline in a kernel."""

    def __init__(
        self, load_groups: dict[tile.For, list[LoadGroup]], thread: Var, is_wgmma: IsWgmma, run_on: bool
    ) -> None:
        self._thread = thread
        self._is_wgmma = is_wgmma
        self._before: dict[tile.Statement, tile.Body] = {}
        self._after: dict[tile.Statement, tile.Body] = {}
        self._removed: set[tile.Statement] = set()
        self._in_flight: set[tile.Statement] = set()
        self._stages: dict[tile.Statement, list[tuple[TmaPipeline, Expr]]] = {}
        for loop, loads in load_groups.items():
            for load_group in loads:
                self._plan(
                    loop,
                    load_group,
                    in_flight=run_on and len(loads) == 1 and self._may_run_on(loop, load_group),
                )

    def rewrite(self, body: tile.Body) -> Iterator[tile.Statement]:
        for old in body:
            new: tile.Body = () if old in self._removed else (walk.map_bodies(old, self.rewrite),)
            if isinstance(old, tile.Gemm) and old in self._in_flight:
                new = (dataclasses.replace(old, instruction="wgmma"),)
            for pipeline, stage in self._stages.get(old, ()):
                new = walk.replace_buffers(new, pipeline.staged, (stage,))
            yield from (*self._before.get(old, ()), *new, *self._after.get(old, ()))

    def _plan(self, loop: tile.For, load_group: LoadGroup, *, in_flight: bool) -> None:
        users = load_group.users
        acquire, stage = load_group.pipeline.acquire(users[0].location)
        self._removed.update(load_group.copies)
        for user in users:
            self._stages.setdefault(user, []).append((load_group.pipeline, stage))
        self._surround(users[0], before=acquire)
        if in_flight:
            self._release_one_late(loop, load_group, stage)
        else:
            self._surround(users[-1], after=self._release(load_group, stage))

    def _release_one_late(self, loop: tile.For, load_group: LoadGroup, stage: Expr) -> None:
        """Issues an iteration's products before the last one's have ended, so tensor cores never idle."""
        users, at = load_group.users, load_group.users[-1].location
        products = [user for user in users if isinstance(user, tile.Gemm)]
        self._in_flight.update(products)
        held = scalar("held_stage", at)

        def settle(pending: int) -> tile.Body:
            release = tile.If(
                arith.le(0, value_of(held)), self._release(load_group, value_of(held)), location=at
            )
            return (tile.Wait("wgmma", pending, location=at), release)

        self._surround(users[-1], after=(*settle(len(products)), tile.Store(held, (), stage, location=at)))
        self._surround(loop, before=(tile.Store(held, (), arith.const(-1), location=at),), after=settle(0))

    def _may_run_on(self, loop: tile.For, load_group: LoadGroup) -> bool:
        """Whether nothing in the loop could tell that its products end an iteration late."""
        users = load_group.users
        products = walk.find(loop.body, tile.Gemm)
        # With two stages, holding one for an extra iteration leaves none to load ahead into.
        if loop.stages < 3 or not products:
            return False
        if not all(
            gemm in users and gemm.instruction == "auto" and self._is_wgmma(gemm) for gemm in products
        ):
            return False
        accumulators = {gemm.c.buffer.storage for gemm in products}
        operands = {region.buffer.storage for gemm in products for region in (gemm.a, gemm.b)}
        if any(operand.scope != "shared" for operand in operands):
            return False
        for statement in walk.statements(loop.body):
            if isinstance(statement, tile.Wait | tile.BarrierArrive | tile.Sync):
                return False
            if statement in products or statement in load_group.copies:
                continue
            for access in effects.own_accesses(statement):
                if access.storage in accumulators or (access.writes and access.storage in operands):
                    return False
        return True

    def _release(self, load_group: LoadGroup, stage: Expr) -> tile.Body:
        users = load_group.users
        read_by_lanes = any(
            not (isinstance(statement, tile.Gemm) and statement in users and self._is_wgmma(statement))
            for statement in walk.statements(users)
            if any(access.storage in load_group.pipeline.staged for access in effects.own_accesses(statement))
        )
        return load_group.pipeline.release(
            stage, self._thread, users[-1].location, read_by_lanes=read_by_lanes
        )

    def _surround(self, statement: tile.Statement, before: tile.Body = (), after: tile.Body = ()) -> None:
        self._before[statement] = (*self._before.get(statement, ()), *before)
        self._after[statement] = (*self._after.get(statement, ()), *after)


# Adds a producer's threads to a block, after the author's, and shares out the registers.


# What a consumer needs beside its fragments. With mma.sync the operands pass through registers too.
OVERHEAD = 48
MMA_OPERANDS = 64
PRODUCER_REGISTERS = 32


def refusal(program: tile.Program, target: Target) -> str | None:
    """Why this block cannot take more threads."""
    if program.threads % WARP:
        return f"its {program.threads} threads are not whole warps"
    if program.threads + WARP > MAX_THREADS:
        return "the block has no room for another warp"
    before, after = (even_share(program.threads + added, program.min_resident_blocks) for added in (0, WARP))
    if after < min(before, _registers_needed(program, target)) and not _register_split(program, target):
        return f"another warp would leave each thread {after} registers instead of {before}"
    for statement in walk.statements(program.body):
        if isinstance(statement, tile.SetMaxRegisters):
            return f"line {statement.location.line} shares out the registers itself"
        if isinstance(statement, tile.Sync) and statement.scope != "threads":
            return f"line {statement.location.line} waits for every thread of the {statement.scope}"
    return None


def with_producer(program: tile.Program, producer: tile.Body, target: Target) -> tile.Program:
    """A block in which one further thread runs `producer`, while the others run the program's body."""
    at, first = program.location, program.threads
    split = _register_split(program, target)
    threads = first + (WARPGROUP if split else WARP)
    thread = dataclasses.replace(program.thread, high=threads - 1)
    producing: tile.Body = (tile.If(arith.eq(thread, first), producer, location=at),)
    consuming = walk.substitute(program.body, {program.thread: thread})
    if split:
        producing = (tile.SetMaxRegisters(split[0], increase=False, location=at), *producing)
        consuming = (tile.SetMaxRegisters(split[1], increase=True, location=at), *consuming)
    body = tile.If(arith.le(first, thread), producing, consuming, location=at)
    return dataclasses.replace(program, threads=threads, thread=thread, body=(body,))


def _register_split(program: tile.Program, target: Target) -> tuple[int, int] | None:
    """The producer's and the consumers' counts, if the consumers need more than an even share.

    Two consumer warpgroups and a producer start with 168 registers a thread, and end with 232 and 40. Only a
    whole warpgroup can give registers away, and doing so leaves no room for a second block.
    """
    groups, ragged = divmod(program.threads, WARPGROUP)
    if ragged or groups < 2 or not target.moves_registers or program.min_resident_blocks > 1:
        return None
    share = even_share(program.threads + WARPGROUP, 1)
    pool = share * (groups + 1)
    consumer = (pool - PRODUCER_REGISTERS) // groups // 8 * 8
    if _registers_needed(program, target) <= share or consumer <= share:
        return None
    return pool - groups * consumer, consumer


def _registers_needed(program: tile.Program, target: Target) -> int:
    """An estimate, which takes every fragment to be live at once."""
    fragments = {buffer.storage for buffer in effects.buffers(program.body) if buffer.scope == "fragment"}
    words = sum(buffer.bytes // 4 for buffer in fragments) // program.threads
    if not walk.find(program.body, tile.Gemm):
        return words + OVERHEAD
    return words + OVERHEAD + (0 if target.tensor_core == "wgmma" else MMA_OPERANDS)
