"""Adds a producer's threads to a block, after the author's, and shares out the registers."""

from __future__ import annotations

import dataclasses

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import WARP, WARPGROUP
from gemmsmith.compiler.limits import even_share
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith, tile, walk

MAX_THREADS = 1024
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
        if isinstance(statement, tile.Sync) and statement.scope == "cluster":
            return f"line {statement.location.line} waits for every thread of the cluster"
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
    if not any(isinstance(statement, tile.Gemm) for statement in walk.statements(program.body)):
        return words + OVERHEAD
    return words + OVERHEAD + (0 if target.tensor_core == "wgmma" else MMA_OPERANDS)
