"""Rewrites the uses of tensor memory that look synchronous as steps that each have an instruction."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gemmsmith.compiler import desugar
from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Group, Groups
from gemmsmith.compiler.blackwell.checks import reading_refusal
from gemmsmith.compiler.products import Operand, is_paired, operands
from gemmsmith.core import dtypes
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, tile, walk

# The parities of a buffer of barriers are the bits of one int32.
_MOST_PARITIES = 31


def expand(program: tile.Program) -> tile.Program:
    """Afterwards tensor memory is copied only to and from whole temporaries, and no product into it waits."""
    if all(buffer.scope != "tmem" for buffer in effects.buffers(program.body)):
        return program
    waits, leaders = _Waits(program), _barriers_of_the_leader(program)

    def rule(statement: tile.Statement) -> Sequence[tile.Statement]:
        match statement:
            case tile.Copy():
                return _through_registers(statement)
            case tile.Gemm(instruction="auto") if (
                statement in waits.groups and statement.c.buffer.scope == "tmem"
            ):
                copies, gemm = _with_readable_operands(statement)
                return [*copies, *waits.around(gemm, waits.groups.working(statement, "this product"))]
            case tile.TmaCopy(barrier=tile.Load(buffer)) if buffer in leaders:
                return [dataclasses.replace(statement, pair=True)]
        return [statement]

    body = walk.rewrite(program.body, rule)
    return dataclasses.replace(program, body=(*waits.start(), *body))


def _through_registers(copy: tile.Copy) -> list[tile.Statement]:
    """The temporaries take the instruction's layout, and pass it on to a fragment that has none."""

    def registers(region: tile.Region) -> tile.Region:
        if region.buffer.scope != "tmem":
            return region
        return effects.whole(desugar.temporary(region.buffer, region.buffer.dtype, region.extents))

    stops = dict.fromkeys([registers(copy.source), registers(copy.destination)])
    if copy.source in stops and copy.destination in stops:
        return [copy]
    path = [
        copy.source,
        *(stop for stop in stops if stop not in (copy.source, copy.destination)),
        copy.destination,
    ]
    return [tile.Copy(a, b, location=copy.location) for a, b in itertools.pairwise(path)]


def _with_readable_operands(gemm: tile.Gemm) -> tuple[list[tile.Statement], tile.Gemm]:
    """Copies any operand that tcgen05 cannot read to a shared tile with K along its rows."""
    a, b = operands(gemm)
    copies: list[tile.Statement] = []
    if a.buffer.scope != "tmem" and reading_refusal(a) is not None:
        gemm = dataclasses.replace(gemm, a=_restage(a, copies, gemm.location), transpose_a=False)
    if reading_refusal(b) is not None:
        gemm = dataclasses.replace(gemm, b=_restage(b, copies, gemm.location), transpose_b=True)
    return copies, gemm


def _restage(operand: Operand, copies: list[tile.Statement], location: Location) -> tile.Region:
    shape = (arith.const(operand.extent), arith.const(operand.k))
    staged = effects.whole(
        tile.Buffer(f"{operand.buffer.name}_staged", "shared", operand.dtype, shape, location)
    )
    copies.append(desugar.for_each(staged, lambda position: operand.load(*position), location))
    return staged


class _Waits:
    """Makes `T.gemm` wait for its own product.

    Each thread keeps the parity of the barriers that it waits at.
    """

    def __init__(self, program: tile.Program) -> None:
        self.groups = Groups(program)
        self._thread = program.thread
        self._parities: dict[tile.Buffer, tile.Buffer] = {}
        self._private: dict[Group, tile.Buffer] = {}
        self._signals = _signals(program)

    def start(self) -> Iterator[tile.Statement]:
        for parities in self._parities.values():
            yield tile.Store(parities, (), arith.const(0), location=parities.location)

    def around(self, gemm: tile.Gemm, group: Group) -> Iterator[tile.Statement]:
        at, barrier = gemm.location, gemm.barrier
        if barrier is not None and self._can_follow(barrier.buffer, group):
            yield dataclasses.replace(gemm, instruction="tcgen05")
        else:
            barrier = self._private_barrier(group, at)
            yield dataclasses.replace(gemm, instruction="tcgen05", barrier=gemm.barrier or barrier)
            if gemm.barrier is not None:
                yield tile.AsyncArrive("tcgen05", barrier, location=at)
        fresh = tile.Buffer(f"{barrier.buffer.name}_parity", "local", dtypes.int32, (), at)
        parities = self._parities.setdefault(barrier.buffer, fresh)
        bits, place = (
            tile.Load(parities, (), dtype=dtypes.int32),
            arith.cast(barrier.indices[0], dtypes.int32),
        )
        yield tile.BarrierWait(barrier, arith.mod(arith.apply("shr", bits, place), 2), location=at)
        yield tile.Store(parities, (), arith.xor(bits, arith.apply("shl", 1, place)), location=at)

    def _can_follow(self, barriers: tile.Buffer, group: Group) -> bool:
        """Whether each phase of the author's barrier is one product, which all of this group waits for."""
        return (
            set(barriers.arrivals) == {1}
            and barriers.size <= _MOST_PARITIES
            and all(
                isinstance(signal, tile.Gemm)
                and signal.instruction == "auto"
                and self.groups[signal] == group
                for signal in self._signals[barriers]
                if signal in self.groups
            )
        )

    def _private_barrier(self, group: Group, at: Location) -> tile.Load:
        team, count = group.team_of(self._thread), group.team_count
        fresh = tile.Buffer(
            "product", "barrier", dtypes.uint64, (arith.const(count),), at, arrivals=(1,) * count
        )
        return tile.Load(self._private.setdefault(group, fresh), (team,), dtype=dtypes.uint64)


def _signals(program: tile.Program) -> dict[tile.Buffer, list[tile.Statement]]:
    """For each buffer of barriers, the statements that move its phases on."""
    found: dict[tile.Buffer, list[tile.Statement]] = defaultdict(list)
    for statement in walk.statements(program.body):
        barrier = effects.barrier_of(statement)
        if barrier is not None and not isinstance(statement, tile.BarrierWait):
            found[barrier.buffer].append(statement)
    return found


def _barriers_of_the_leader(program: tile.Program) -> set[tile.Buffer]:
    """In a pair, the barriers at which both blocks arrive in block 0. Their loads must complete there too."""
    if not is_paired(program):
        return set()
    found = set()
    for barriers, signals in _signals(program).items():
        ranks = {signal.rank for signal in signals if isinstance(signal, tile.BarrierArrive)}
        if ranks == {arith.const(0)}:
            found.add(barriers)
    return found
