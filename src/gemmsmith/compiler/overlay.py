"""The overlay pass: shared buffers that are never live at the same time share their bytes.

A buffer lives over a run of statements of one body. Two buffers may overlap if one run ends before the other
starts, and all the threads concerned can meet at a barrier in between. So a GEMM's result tile can take the
place of its stages, unless a producer is already filling them for the next tile.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Groups
from gemmsmith.core.integers import round_up
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.signature import SHARED_ALIGNMENT

# The statements that lead to one, outermost first and ending with itself.
_Path = tuple[tile.Statement, ...]
_LOOPS = (tile.For, tile.Loop)


class _Life(NamedTuple):
    """From the start of one statement to the end of another of the same body."""

    first: _Path
    last: _Path
    # TMA may fill it at any time before, from another role or another block.
    starts_early: bool


def overlay(program: tile.Program) -> tuple[tile.Program, dict[tile.Buffer, int]]:
    """The program with the barriers that this needs, and an offset for each shared buffer."""
    lives = _Lives(program)
    buffers = dict.fromkeys(b.storage for b in effects.buffers(program.body) if b.scope == "shared")
    offsets: dict[tile.Buffer, int] = {}
    for buffer in sorted(buffers, key=lambda buffer: -buffer.bytes):
        taken = [(at, at + b.bytes) for b, at in offsets.items() if lives.handovers(buffer, b) is None]
        offsets[buffer] = _lowest_gap(buffer.bytes, taken)
    handovers = {
        statement
        for a, b in itertools.combinations(offsets, 2)
        if offsets[a] < offsets[b] + b.bytes and offsets[b] < offsets[a] + a.bytes
        for statement in lives.handovers(a, b) or ()
    }

    def with_barriers(body: tile.Body) -> Iterator[tile.Statement]:
        for statement in body:
            if statement in handovers:
                yield tile.Fence("proxy.async", location=statement.location)
                yield tile.Sync("threads", location=statement.location)
            yield walk.map_bodies(statement, with_barriers)

    return dataclasses.replace(program, body=tuple(with_barriers(program.body))), offsets


def _lowest_gap(size: int, taken: list[tuple[int, int]]) -> int:
    # No layout repeats over more bytes than its buffer has.
    alignment, offset = min(max(1 << size.bit_length() - 1, 128), SHARED_ALIGNMENT), 0
    for start, end in sorted(taken):
        if offset + size > start:
            offset = max(offset, round_up(end, alignment))
    return offset


class _Lives:
    def __init__(self, program: tile.Program) -> None:
        self._groups, self._signals = Groups(program), effects.signals(program.body)
        self._paths: dict[tile.Statement, _Path] = {}
        self._bodies: dict[tile.Statement, tile.Body] = {}
        self._index(program.body, ())
        self._order = {statement: number for number, statement in enumerate(self._paths)}
        self._lives: dict[tile.Buffer, _Life | None] = {}

    def handovers(self, a: tile.Buffer, b: tile.Buffer) -> list[tile.Statement] | None:
        """The statements that need a barrier before them if the two overlap, or None if they must not."""
        if self._follows_products(a, b) or self._follows_products(b, a):
            return []
        lives = [life for life in map(self._life, (a, b)) if life is not None]
        if len(lives) < 2:
            return None
        earlier, later = sorted(lives, key=lambda life: self._order[life.first[-1]])
        depth = self._shared_depth([earlier.last, later.first])
        start, end, restart = earlier.first[depth], earlier.last[depth], later.first[depth]
        if later.starts_early or self._order[end] >= self._order[restart] or not self._can_meet(restart):
            return None
        repeats = any(isinstance(statement, _LOOPS) for statement in later.first[:depth])
        return [start, restart] if repeats else [restart]

    def _users(self, buffer: tile.Buffer) -> list[tile.Statement]:
        return [s for s in self._paths if any(access.storage is buffer for access in effects.own_accesses(s))]

    def _follows_products(self, stages: tile.Buffer, later: tile.Buffer) -> bool:
        """Whether each use of `later` comes after a wait for the last tcgen05 product that reads `stages`.

        Whatever fills a stage precedes a product, so that wait ends the stages' life in every role.
        """
        readers = [
            s
            for s in self._users(stages)
            if any(not a.writes and a.storage is stages for a in effects.own_accesses(s))
        ]
        if not readers or not all(isinstance(s, tile.Gemm) and s.instruction == "tcgen05" for s in readers):
            return False
        ends = self._last_barriers(readers)
        writers = [s for s in self._users(stages) if s not in readers]

        def is_after_the_end(use: tile.Statement) -> bool:
            before = (
                s for step in self._paths[use] for s in self._bodies[step][: self._bodies[step].index(step)]
            )
            waits = (s for s in before if isinstance(s, tile.BarrierWait) and s.parity == arith.const(0))
            return any(wait.barrier in ends and not self._may_precede(wait, writers) for wait in waits)

        users = self._users(later)
        is_remote = any(isinstance(s, tile.TmaCopy) and s.cluster_mask is not None for s in users)
        return not is_remote and all(map(is_after_the_end, users))

    def _may_precede(self, wait: tile.Statement, others: Sequence[tile.Statement]) -> bool:
        """Whether some thread may run one of `others` after the wait."""
        repeats = {step for step in self._paths[wait] if isinstance(step, _LOOPS)}
        return wait not in self._groups or any(
            (self._order[other] > self._order[wait] or repeats.intersection(self._paths[other]))
            and self._groups[other].members & self._groups[wait].members
            for other in others
            if other in self._groups
        )

    def _last_barriers(self, products: Sequence[tile.Statement]) -> set[tile.Load]:
        """The barriers whose only signal is one arrival, by the issuer of these products, after them all."""
        found = set()
        for arrive in (s for s in self._paths if isinstance(s, tile.AsyncArrive) and s.work == "tcgen05"):
            barrier = arrive.barrier
            signals = self._signals[barrier.buffer]
            runs_once = signals == [arrive] and not any(isinstance(s, _LOOPS) for s in self._paths[arrive])
            if (
                runs_once
                and arrive in self._groups
                and all(
                    self._order[product] < self._order[arrive]
                    and product in self._groups
                    and [team[0] for team in self._groups[product].teams] == [self._groups[arrive].first]
                    for product in products
                )
            ):
                found.add(barrier)
        return found

    def _index(self, body: tile.Body, outer: _Path) -> None:
        for statement in body:
            self._paths[statement], self._bodies[statement] = (*outer, statement), body
            for inner in walk.bodies(statement):
                self._index(inner, self._paths[statement])

    def _shared_depth(self, paths: Sequence[_Path]) -> int:
        """That of the innermost body that all these paths pass through."""
        depth = 0
        while all(len(path) > depth + 1 for path in paths):
            if any(self._bodies[path[depth + 1]] is not self._bodies[paths[0][depth + 1]] for path in paths):
                break
            depth += 1
        return depth

    def _can_meet(self, statement: tile.Statement) -> bool:
        """Roles that wait for one another run at the same time, whatever their order in the text."""
        if statement not in self._groups:
            return False
        group = self._groups[statement]
        waits = walk.find(self._bodies[statement], tile.BarrierWait, tile.Loop)
        in_step = all(self._groups[wait].members == group.members for wait in waits if wait in self._groups)
        return in_step and group.can_synchronise and len(group.teams) == 1

    def _life(self, buffer: tile.Buffer) -> _Life | None:
        if buffer not in self._lives:
            self._lives[buffer] = self._find_life(buffer)
        return self._lives[buffer]

    def _find_life(self, buffer: tile.Buffer) -> _Life | None:
        users = self._users(buffer)
        loads = [s for s in users if isinstance(s, tile.TmaCopy) and s.destination.buffer.storage is buffer]
        full = {load.barrier.buffer for load in loads if load.barrier is not None}
        # What ends a load is the wait for it.
        uses = [user for user in users if user not in loads]
        uses += [s for s in self._paths if isinstance(s, tile.BarrierWait) and s.barrier.buffer in full]
        ends = [self._end_of(use) for use in uses]
        if not uses or None in ends or any(isinstance(use, tile.RemoteStore) for use in uses):
            return None
        paths = sorted((self._paths[s] for s in (*uses, *ends) if s), key=lambda path: self._order[path[-1]])
        depth = self._shared_depth(paths)
        if not (effects.overwrites(paths[0][depth], buffer) and not loads):
            # What it holds may pass from one iteration to the next.
            around = (at for at, s in enumerate(paths[0][:depth]) if isinstance(s, (*_LOOPS, tile.Parallel)))
            depth = next(around, depth)
        return _Life(paths[0][: depth + 1], paths[-1][: depth + 1], starts_early=bool(loads))

    def _end_of(self, use: tile.Statement) -> tile.Statement | None:
        """The statement that is sure to wait for it."""
        if not effects.runs_in_background(use):
            return use
        for enclosing in reversed(self._paths[use]):
            body = self._bodies[enclosing]
            for later in body[body.index(enclosing) + 1 :]:
                if effects.awaits(later, use):
                    return later
        return None
