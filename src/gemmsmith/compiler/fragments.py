"""The fragment pass: decides whether each fragment lives in registers or in shared memory.

A fragment belongs in the registers of the threads that use it. Where no layout suits all of its uses, it
moves to shared memory and the layouts are inferred again, so that a valid program is at worst slower.
"""

from __future__ import annotations

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gemmsmith.compiler import desugar, products
from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Group, Groups
from gemmsmith.compiler.layouts.inference import ConflictError, Fragments, infer
from gemmsmith.compiler.options import Options
from gemmsmith.compiler.simplify import simplify
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARP, Target
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr

_log = logging.getLogger("gemmsmith")
_MOST_REPEATS = 4
_Team = tuple[int, ...]
_TILE_OPERATIONS = (tile.Parallel, tile.Gemm, tile.Reduce, tile.Copy)


class InFlightError(CompileError):
    """An accumulator would have to leave its registers, where a product that is left running needs it."""


def settle_fragments(
    program: tile.Program, target: Target, options: Options
) -> tuple[tile.Program, Fragments]:
    """Also rewrites as loops the products that no tensor core can run."""
    while True:
        groups = Groups(program)
        try:
            chosen, replaced = _choose_products(program, groups, target, options)
            if not replaced:
                return _in_registers(program, groups, chosen)
            body = walk.replace_statements(program.body, replaced)
        except ConflictError as conflict:
            body = _move_out(program, groups, conflict)
        program = simplify(dataclasses.replace(program, body=body))


def _in_registers(
    program: tile.Program, groups: Groups, chosen: dict[tile.Gemm, products.MmaProduct]
) -> tuple[tile.Program, Fragments]:
    handed: dict[tile.Statement, Group] = {}
    while replaced := _hand_to_owners(program, groups):
        for old, branches in replaced.items():
            handed.update(dict.fromkeys(walk.find(branches, tile.Parallel), handed.get(old, groups[old])))
        program = dataclasses.replace(program, body=walk.replace_statements(program.body, replaced))
        groups = Groups(program)
    return program, dataclasses.replace(infer(program.body, groups, chosen), handed=handed)


def _choose_products(
    program: tile.Program, groups: Groups, target: Target, options: Options
) -> tuple[dict[tile.Gemm, products.MmaProduct], dict[tile.Statement, Sequence[tile.Statement]]]:
    chosen: dict[tile.Gemm, products.MmaProduct] = {}
    replaced: dict[tile.Statement, Sequence[tile.Statement]] = {}
    for gemm in walk.statements(program.body):
        if not isinstance(gemm, tile.Gemm) or gemm not in groups or gemm.c.buffer.scope == "tmem":
            continue
        product = products.choose(gemm, groups.working(gemm, "this product"), target, options)
        accumulator, inputs = gemm.c.buffer, (gemm.a.buffer.storage, gemm.b.buffer.storage)
        if accumulator.scope != "fragment" and gemm.instruction != "auto":
            raise InFlightError(
                f"`wgmma_gemm` sums in registers, but `{accumulator.name}` is in {accumulator.scope} memory",
                gemm.location,
                remedy="allocate it with `T.alloc_fragment`",
            )
        is_too_narrow = product is None and accumulator.dtype is not products.sum_type(gemm)
        # Only wgmma has read all of its operands before it writes its first sum.
        is_an_input = accumulator.storage in inputs and not (product and product.instruction == "wgmma")
        if accumulator.scope != "fragment" or is_too_narrow or is_an_input:
            replaced[gemm] = desugar.accumulate_in_temporary(gemm)
        elif product is None:
            # Each thread needs whole rows and columns of the operands, which others hold.
            held = [buffer for buffer in inputs if buffer.scope == "fragment"]
            if held and groups[gemm].size > 1:
                raise ConflictError(gemm.location, *held, reason="is a product that no tensor core can run")
            _log.debug(
                "%s: no tensor-core instruction fits this product, so it uses multiply-adds", gemm.location
            )
            replaced[gemm] = [desugar.multiply_plainly(gemm)]
        else:
            chosen[gemm] = product
    return chosen, replaced


def _users(body: tile.Body, groups: Groups) -> Iterator[tuple[tile.Statement, effects.BufferAccess]]:
    """Each access to a fragment, with the tile operation or the single thread's statement that makes it."""
    for statement in body:
        if statement not in groups:
            continue
        is_whole = isinstance(statement, tile.Parallel)
        for access in effects.accesses([statement]) if is_whole else effects.own_accesses(statement):
            if access.region.buffer.scope == "fragment":
                yield statement, access
        for inner in () if is_whole else walk.bodies(statement):
            yield from _users(inner, groups)


def _owners(statements: Sequence[tile.Statement], groups: Groups) -> list[_Team]:
    """The smallest teams among a fragment's users. Each of them holds a fragment of its own."""
    teams = {team for s in statements if isinstance(s, _TILE_OPERATIONS) for team in groups[s].teams}
    return sorted(team for team in teams if not any(set(other) < set(team) for other in teams))


def _hand_to_owners(program: tile.Program, groups: Groups) -> dict[tile.Statement, Sequence[tile.Statement]]:
    """Gives a fragment's owners a loop that more threads reach, such as a `T.clear` before roles part."""
    users: dict[tile.Buffer, list[tuple[tile.Statement, effects.BufferAccess]]] = defaultdict(list)
    for statement, access in _users(program.body, groups):
        if access.region.buffer.base is not None or not isinstance(statement, _TILE_OPERATIONS):
            use = (
                "through a view" if access.region.buffer.base else "one element at a time, outside T.Parallel"
            )
            raise ConflictError(statement.location, access.storage, reason=f"uses it {use}")
        groups.working(statement, f"this use of `{access.storage.name}`")
        users[access.storage].append((statement, access))
    for buffer, uses in users.items():
        owners = _owners([statement for statement, _ in uses], groups)
        if not _are_separate(owners, [groups[statement] for statement, access in uses if access.writes]):
            raise ConflictError(uses[-1][0].location, buffer, reason="is run by other threads than fill it")
        for statement, _ in uses:
            if all(team in owners for team in groups[statement].teams):
                continue
            inside = [team for team in owners if groups[statement].members.issuperset(team)]
            if (
                len(groups[statement].teams) > 1
                or len(owners[0]) < WARP
                or not _can_hand(statement, len(inside))
            ):
                raise ConflictError(statement.location, buffer, reason="is run by more threads than hold it")
            return {statement: [_only_in(team, program.thread, statement) for team in inside]}
    return {}


def _only_in(team: _Team, thread: Expr, statement: tile.Statement) -> tile.If:
    is_member = arith.all_of([arith.le(0, arith.sub(thread, team[0])), arith.le(thread, team[-1])])
    return tile.If(is_member, walk.clone([statement]), location=statement.location)


def _can_hand(statement: tile.Statement, owners: int) -> bool:
    """Each owner repeats the loop, so with several it must be short and write only their own registers."""
    if not isinstance(statement, tile.Parallel) or any(
        map(desugar.is_temporary, effects.buffers([statement]))
    ):
        return False
    is_private = all(written.scope == "fragment" for written in effects.written([statement]))
    return owners == 1 or (is_private and (owners <= _MOST_REPEATS or not effects.read([statement])))


def _are_separate(owners: Sequence[_Team], writers: Sequence[Group]) -> bool:
    """Whether each owner fills its own fragment, rather than reading what another one wrote."""
    if len(owners) <= 1:
        return True
    size = len(owners[0])
    in_step = all(len(team) == size and (team[0] - owners[0][0]) % size == 0 for team in owners)
    return in_step and all(any(group.members.issuperset(team) for group in writers) for team in owners)


def _move_out(program: tile.Program, groups: Groups, conflict: ConflictError) -> tile.Body:
    buffer = _cheapest_to_move(program, conflict)
    uses = [
        (statement, access) for statement, access in _users(program.body, groups) if access.storage is buffer
    ]
    owners = _owners([statement for statement, _ in uses], groups)
    picks_by_thread = any(
        len(groups[statement].teams) == 1 and not groups.is_uniform(index, groups[statement])
        for statement, access in uses
        for index in access.region.origin
    )
    if not owners and not picks_by_thread:
        return _rehouse(program, buffer, dataclasses.replace(buffer, scope="local"), ())
    _log.debug(
        "%s: `%s` is kept in shared memory, as no layout suits this use", conflict.location, buffer.name
    )
    # Every thread runs a plain store, and in shared memory `total[0] += 1` must happen once.
    once: dict[tile.Statement, Sequence[tile.Statement]] = {
        statement: [tile.Parallel((), (), (statement,), location=statement.location)]
        for statement, _ in uses
        if isinstance(statement, tile.Store)
        and groups[statement].together
        and all(groups.is_uniform(index, groups[statement]) for index in statement.indices)
    }
    for store in once:
        if not all(groups.is_uniform(expr, groups[store]) for expr in walk.expressions(store)):
            raise CompileError(
                f"{groups[store]} store to one element of `{buffer.name}`, but their values may differ",
                store.location,
                remedy="use `T.alloc_var` for a thread's own value, or `T.atomic_add` to sum them",
            )
    program = dataclasses.replace(program, body=walk.replace_statements(program.body, once))
    writers = [groups[statement] for statement, access in uses if access.writes]
    is_own = all(
        any(Group((owner,)).covers(Group((t,))) for owner in owners) for s, _ in uses for t in groups[s].teams
    )
    shared = dataclasses.replace(buffer, scope="shared", moved=(conflict.location, conflict.reason))
    return _rehouse(program, buffer, shared, owners if is_own and _are_separate(owners, writers) else ())


def _rehouse(
    program: tile.Program, buffer: tile.Buffer, home: tile.Buffer, owners: Sequence[_Team]
) -> tile.Body:
    """With several owners, the buffer gains a leading axis that keeps them apart."""
    copies: tuple[Expr, ...] = ()
    leading: tuple[Expr, ...] = ()
    if len(owners) > 1:
        group = Group(tuple(owners), period=len(owners[0]))
        copies, leading = (arith.const(group.team_count),), (group.team_of(program.thread),)
    moved = {buffer: dataclasses.replace(home, shape=(*copies, *buffer.shape))}
    for view in effects.buffers(program.body):
        if view.base is buffer:
            moved[view] = dataclasses.replace(
                view, scope=home.scope, shape=(*copies, *view.shape), base=moved[buffer]
            )
    return walk.replace_buffers(program.body, moved, leading)


def _cheapest_to_move(program: tile.Program, conflict: ConflictError) -> tile.Buffer:
    gemms = walk.find(program.body, tile.Gemm)
    accumulators = {gemm.c.buffer for gemm in gemms}
    in_flight = {gemm.c.buffer: gemm for gemm in gemms if gemm.instruction == "wgmma"}
    movable = [b for b in conflict.suspects if b not in in_flight and not desugar.is_temporary(b)]
    if movable:
        return min(movable, key=lambda buffer: (buffer in accumulators, buffer.size))
    buffer = conflict.suspects[0]
    notes = (
        [("this product keeps it in registers", in_flight[buffer].location)] if buffer in in_flight else []
    )
    raise (InFlightError if in_flight else CompileError)(
        f"this needs elements of `{buffer.name}` that other threads hold, or registers chosen at run time",
        conflict.location,
        notes=notes,
        remedy="copy it to shared memory first, or index it only with loop variables and constants",
    )
