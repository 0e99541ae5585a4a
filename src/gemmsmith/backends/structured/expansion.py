"""Writes structured operands out in scratch, so that a plan which knows less about them can go on."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection

from gemmsmith.backends.protocol import Candidate, Offer, Plan, RunValues, log
from gemmsmith.backends.structured.passes import Pass, Passes, result_bytes, room_for
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.structure import Structure


class Expansion:
    """`problem` is what remains of `given` once its structured operands, but for those `kept`, are whole."""

    def __init__(self, given: Problem, kept: Collection[str] = ()) -> None:
        self.given, self.rooms, zeros = given, {}, {}
        whole: dict[str, Operand] = {}
        for name in ("a", "b"):
            operand, shape = given.operands()[name]
            if operand.structure is None or name in kept:
                continue
            if name == "b" and given.pattern.gram and "a" in whole:
                written = whole["a"].transposed()
            else:
                self.rooms[name] = room_for(operand, shape, operand.dtype, by_columns=operand.is_by_columns)
                written = self.rooms[name].operand
            whole[name] = dataclasses.replace(written, conjugated=operand.conjugated)
            if operand.structure.kind == "triangular":
                zeros[name] = operand.structure.uplo
        self.shares_room = "b" in whole and "b" not in self.rooms
        self.scratch_bytes = sum(room.size for room in self.rooms.values())
        pattern = dataclasses.replace(given.pattern, a=zeros.get("a"), b=zeros.get("b"))
        self.problem = dataclasses.replace(
            given, a=whole.get("a", given.a), b=whole.get("b", given.b), pattern=pattern
        )

    def around(self, offer: Offer, passes: Passes, *, mirror: bool = False) -> Offer:
        """Takes an offer for `problem`.

        With `mirror`, the result's lower half is then copied to its upper.
        """
        if not isinstance(offer, Candidate) or not (self.rooms or mirror):
            return offer
        sizes = [1.5 * room.size for room in self.rooms.values()]
        sizes += [result_bytes(self.given, self.given.out.dtype)] * mirror
        copies = [f"copies {name} with its other triangle filled in" for name in self.rooms]
        copies += ["makes the halves of out agree"] * mirror
        return dataclasses.replace(
            offer,
            microseconds=offer.microseconds + sum(map(passes.microseconds, sizes)),
            reason=f"{offer.reason.removesuffix('; no copies')}; {', '.join(copies)}",
            build=lambda: _Plan(self, offer.build(), passes, mirror),
        )


def mirroring(problem: Problem, half: Operand, passes: Passes) -> Pass:
    """Completes Hermitian matrices of the result's shape, in place, from their lower triangles."""
    shape = (*problem.batch, problem.m, problem.n)
    return passes.expand(shape, dataclasses.replace(half, structure=Structure("hermitian")), None)


class _Plan:
    def __init__(self, expansion: Expansion, inner: Plan, passes: Passes, mirror: bool) -> None:
        given, rooms = expansion.given, expansion.rooms
        self._given, self._inner, self._own_bytes = given, inner, expansion.scratch_bytes
        self.scratch_bytes = self._own_bytes + inner.scratch_bytes
        self._expand_a, self._expand_b = (
            passes.expand(rooms[name].shape, operand, rooms[name].operand) if name in rooms else None
            for name, operand in (("a", given.a), ("b", given.b))
        )
        self._b_offset, self._shares_room = rooms["a"].size if "a" in rooms else 0, expansion.shares_room
        self._mirror = mirroring(given, given.out, passes) if mirror else None

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        if log.isEnabledFor(logging.DEBUG):
            log.debug("expand(a=%#x: %s; b=%#x: %s)", a, self._given.a, b, self._given.b)
        if self._expand_a is not None:
            self._expand_a(stream, a, a := scratch)
        if self._expand_b is not None:
            self._expand_b(stream, b, b := scratch + self._b_offset)
        rest = scratch + self._own_bytes
        self._inner.run((a, a if self._shares_room else b, c, out, alpha, beta, rest, stream, extras))
        if self._mirror is not None:
            self._mirror(stream, out, out)
