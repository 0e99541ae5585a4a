"""Asynchronous copies: cp.async and TMA."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.errors import SimulationError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine
from gemmsmith.ir.expr import Const
from gemmsmith.simulator import formats, lanes
from gemmsmith.simulator.barriers import Mbarrier
from gemmsmith.simulator.clocks import Clock
from gemmsmith.simulator.expressions import Expressions
from gemmsmith.simulator.instructions.transfers import GIVE_WAY, combine
from gemmsmith.simulator.lanes import ALL, Array
from gemmsmith.simulator.memory import sites
from gemmsmith.simulator.memory.access import Access, Mark
from gemmsmith.simulator.memory.shared import RANK_SHIFT
from gemmsmith.simulator.memory.sites import Site
from gemmsmith.simulator.memory.tensor_maps import CHUNK, Box, EncodedMap
from gemmsmith.simulator.models import Background, models, since_hopper
from gemmsmith.simulator.state import Block, Step, Warp

_CHUNK_TYPE = np.dtype(f"V{CHUNK}")
# The entry of a launch that passes no list.
_FIRST = Const(0, dtype=dtypes.int32)
_COPY = Background("cp.async", "commit the copy and wait for its group, then synchronise the threads")
_LOAD = Background(
    "a TMA load", "wait on the load's mbarrier, with the right parity and byte count", async_proxy=True
)
_STORE = Background(
    "a TMA store", "commit and wait in the thread that stores, then synchronise", async_proxy=True
)


def each_lane(warp: Warp, operands: list[Callable[[Warp], lanes.Value]]) -> Iterator[tuple[int, list[int]]]:
    """For an instruction that each active thread issues by itself: its lane, and its operands."""
    values = [operand(warp) for operand in operands]
    for lane in lanes.numbers(warp.mask).tolist():
        yield lane, [lanes.at(value, lane) for value in values]


@models(machine.CopyAsync, background=_COPY)
def copy_async(statement: machine.CopyAsync, scope: Expressions) -> Step:
    size = statement.size
    if size not in (4, 8, 16):
        raise SimulationError(f"cp.async copies 4, 8 or 16 bytes, not {size}")
    destination, source = scope.operand(statement.destination), scope.operand(statement.source)
    read_bytes, unit = scope.operand(statement.read_bytes), np.dtype(f"V{size}")

    def step(warp: Warp) -> None:
        warp.instructions["cp.async"] += 1
        mask, sources, data = warp.mask, source(warp), np.zeros(32, unit)
        marks: list[Mark] = []
        for count, part in lanes.groups(read_bytes(warp), mask).items():
            if not 0 <= count <= size:
                raise SimulationError(f"cp.async of {size} bytes is told to read {count}")
            if count:
                site = sites.in_global(warp, lanes.pick(sources, part), count, size, writing=False)
                pieces = site.read(Access(warp, "read", part, site.place, agent=warp.copies, marks=marks))
                if count < size:
                    pieces.view(np.uint8).reshape(-1, size)[:, count:] = 0
                data[lanes.numbers(part)] = pieces
        site = sites.in_shared(warp.block, lanes.pick(destination(warp), mask), size, mask)
        access = Access(warp, "write", mask, site.place, marks=marks)
        site.write(access, data if mask == ALL else data[lanes.numbers(mask)])
        warp.copies.add(access)

    return step


@models(machine.CopyAsyncArrive)
def copy_async_arrive(statement: machine.CopyAsyncArrive, scope: Expressions) -> Step:
    address = scope.operand(statement.address)

    def step(warp: Warp) -> tuple[None]:
        warp.instructions["cp.async.mbarrier.arrive"] += 1
        for where, part in lanes.groups(address(warp), warp.mask).items():
            barrier, landed = warp.own_mbarrier(where), warp.time
            warp.copies.signal(part, (warp.copies, landed))
            clock = warp.release(part).without_writes().including({warp.copies: landed})
            warp.launch.scheduler.post(
                warp, partial(barrier.arrive, warp, part.bit_count(), clock), warp.copies
            )
        return GIVE_WAY

    return step


def _box_in_shared(block: Block, tensor_map: EncodedMap, address: int) -> Site:
    return sites.in_shared(block, tensor_map.shared_chunks(address) + (block.rank << RANK_SHIFT), CHUNK)


def _box_in_global(warp: Warp, box: Box, writing: bool) -> Site:
    site = sites.in_global(warp, box.starts, box.length, CHUNK, writing)
    return site._replace(indices=site.indices[:, None] + np.arange(ceildiv(box.length, CHUNK)))


def _fetch(warp: Warp, box: Box, access: Access) -> Array:
    data = np.zeros(box.shape, _CHUNK_TYPE)
    if box.length:
        data[box.rows, box.columns] = _box_in_global(warp, box, writing=False).read(access)
        data.view(np.uint8)[:, box.skipped * CHUNK + box.length :] = 0
    return data.ravel()


def _land(barrier: Mbarrier, size: int, clock: Clock, accesses: tuple[Access, Access]) -> None:
    for access in accesses:
        access.marks.append((barrier, barrier.phases + 1))
    barrier.receive(size, clock)


def _has_tma_load(statement: machine.TmaLoad, target: Target) -> bool:
    return target.tensor_core == "tcgen05" if statement.pair else target.has_tma


@models(machine.TmaLoad, on=_has_tma_load, background=_LOAD)
def tma_load(statement: machine.TmaLoad, scope: Expressions) -> Step:
    multicast = [] if statement.multicast is None else [statement.multicast]
    places = statement.entry or _FIRST, statement.destination, statement.barrier
    operands = [scope.operand(expr) for expr in (*places, *multicast, *statement.coordinates)]

    def issue(warp: Warp, lane: int, entry: int, destination: int, barrier_address: int, *rest: int) -> None:
        tensor_map, cluster = warp.launch.entry(entry).tensor_maps[statement.tensor_map], warp.block.cluster
        rank, offset = divmod(destination, 1 << RANK_SHIFT)
        barrier_rank, barrier_offset = divmod(barrier_address, 1 << RANK_SHIFT)
        if barrier_rank >> statement.pair != rank >> statement.pair:
            raise SimulationError(
                f"a TMA load into block rank {rank} cannot signal a barrier in rank {barrier_rank}"
            )
        read = Access(warp, "read", 1 << lane, agent=object(), marks=[])
        data = _fetch(warp, tensor_map.box(list(rest[len(multicast) :])), read)
        clock = warp.release(1 << lane).without_writes()
        for block in cluster.multicast(rest[0]) if multicast else [cluster.block(rank)]:
            signalled = cluster.block(block.rank & ~1 | barrier_rank & 1) if statement.pair else block
            barrier = signalled.mbarrier(barrier_offset)
            barrier.use(warp)
            write = Access(warp, "write", 1 << lane, marks=[])
            block.admit(write, key=offset)
            if signalled is not block:
                signalled.admit(write, key=barrier)
            _box_in_shared(block, tensor_map, offset).fill(write, data)
            warp.launch.scheduler.post(warp, partial(_land, barrier, tensor_map.bytes, clock, (read, write)))

    def step(warp: Warp) -> tuple[None]:
        warp.instructions["cp.async.bulk.tensor"] += 1
        for lane, values in each_lane(warp, operands):
            issue(warp, lane, *values)
        return GIVE_WAY

    return step


@models(machine.TmaStore, on=since_hopper, background=_STORE)
def tma_store(statement: machine.TmaStore, scope: Expressions) -> Step:
    operands = [
        scope.operand(expr) for expr in (statement.entry or _FIRST, statement.source, *statement.coordinates)
    ]
    dtype, tensor = statement.tensor_map.dtype, statement.tensor_map.tensor
    held = formats.storage(dtype)
    if statement.add and dtype.itemsize < (2 if dtype.is_float else 4):
        raise SimulationError(f"TMA cannot add {dtype}")

    def issue(warp: Warp, lane: int, entry: int, source: int, *coordinates: int) -> None:
        tensor_map = warp.launch.entry(entry).tensor_maps[statement.tensor_map]
        if min(coordinates) < 0:
            raise SimulationError(f"out of bounds: a TMA store to `{tensor}` starts at {coordinates}")
        box = tensor_map.box(list(coordinates))
        if box.length % CHUNK:
            raise SimulationError(
                f"out of bounds: a TMA store writes 16-byte chunks, so it overwrites {-box.length % CHUNK} "
                f"bytes past the end of each row of `{tensor}`",
                remedy="store this tile from registers, or make the rows a multiple of 16 bytes",
            )
        read = Access(warp, "read", 1 << lane, agent=warp.bulk_reads, marks=[])
        warp.block.admit(read)
        warp.bulk_reads.add(read)
        data = _box_in_shared(warp.block, tensor_map, warp.block.offset(source)).read(read)
        if box.length:
            site = _box_in_global(warp, box, writing=True)
            data = data.reshape(box.shape)[box.rows, box.columns]
            write = Access(
                warp, "atomic" if statement.add else "write", 1 << lane, agent=warp.bulk_writes, marks=[]
            )
            warp.bulk_writes.add(write)
            if statement.add:
                site.units[site.indices] = combine(
                    "add", dtype, site.read(write).view(held), data.view(held)
                ).view(_CHUNK_TYPE)
            else:
                site.fill(write, data)

    def step(warp: Warp) -> None:
        warp.instructions["cp.reduce.async.bulk.tensor" if statement.add else "cp.async.bulk.tensor"] += 1
        for lane, values in each_lane(warp, operands):
            issue(warp, lane, *values)

    return step


@models(machine.PrefetchTensorMap, on=since_hopper)
def prefetch_tensor_map(statement: machine.PrefetchTensorMap, scope: Expressions) -> Step:
    def step(warp: Warp) -> None:
        warp.instructions["prefetch.tensormap"] += 1

    return step
