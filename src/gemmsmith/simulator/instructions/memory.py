"""Models of loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine
from gemmsmith.ir.expr import STORAGE_TYPES, Const, Expr
from gemmsmith.simulator import expressions, formats, lanes, layouts
from gemmsmith.simulator.barriers import Mbarrier
from gemmsmith.simulator.clocks import NOTHING, Clock
from gemmsmith.simulator.expressions import Expressions
from gemmsmith.simulator.lanes import ALL, Array
from gemmsmith.simulator.memory import sites
from gemmsmith.simulator.memory.races import Access, Background, Mark
from gemmsmith.simulator.memory.sites import Site
from gemmsmith.simulator.memory.spaces import RANK_SHIFT
from gemmsmith.simulator.memory.tensor_maps import CHUNK, Box, EncodedMap
from gemmsmith.simulator.program import models, since_hopper
from gemmsmith.simulator.state import Block, Step, Warp, Word

# Loads, stores and atomics that a thread waits for.

_SPACE_NAMES = {"global": "global", "shared": "shared", "cluster": "shared::cluster"}
# What a step returns to let other warps run.
GIVE_WAY = (None,)


def _has_space(statement: machine.Load | machine.Store | machine.Atomic, target: Target) -> bool:
    return statement.space != "cluster" or target.has_tma


def _vector_size(values: Sequence[Expr]) -> int:
    size = len(values) * values[0].dtype.itemsize
    if (
        len(values) not in (1, 2, 4)
        or size > 16
        or any(value.dtype is not values[0].dtype for value in values)
    ):
        raise SimulationError("a load or store moves 1, 2 or 4 values of one type, and at most 16 bytes")
    return size


def _synchronise(warp: Warp, site: Site, access: Access, order: str, observes: bool) -> None:
    """The ordering effects of a strong access."""
    launch = warp.launch
    released = warp.release(access.lanes) if order in ("release", "acq_rel") else warp.fenced
    for address in dict.fromkeys(site.place.starts.tolist()):
        word = launch.words.setdefault((site.block, address), Word())
        if observes and word.writes:
            warp.clock = warp.clock.including({word: word.writes})
            if order in ("acquire", "acq_rel"):
                warp.acquire(word.released)
            else:
                warp.observed = warp.observed.join(word.released)
        if access.kind != "strong read":
            word.writes += 1
            access.marks.append((word, word.writes))
            word.released = word.released.join(released) if access.kind == "atomic" else released


def _note_change(warp: Warp) -> None:
    warp.launch.changes += 1
    warp.launch.scheduler.wake(warp.launch.spinners)


@models(machine.Load, on=_has_space, may_poll=True)
def load(statement: machine.Load, scope: Expressions) -> Step:
    size, dtype = _vector_size(statement.results), statement.results[0].dtype
    address = scope.operand(statement.address)
    predicate = None if statement.predicate is None else scope.operand(statement.predicate)
    variables = [scope.bind(result) for result in statement.results]
    space, order, name = statement.space, statement.order, f"ld.{_SPACE_NAMES[statement.space]}"
    held, unit, depth, count = formats.storage(dtype), np.dtype(f"V{size}"), scope.depth, len(variables)

    def read(warp: Warp, mask: int) -> Array:
        entered, warp.mask = warp.mask, mask
        addresses, warp.mask = address(warp), entered
        data = np.zeros(32, unit)
        for part, site in sites.resolve(warp, space, addresses, mask, size, writing=False):
            access = Access(warp, "strong read" if order else "read", part, site.place)
            if order:
                _synchronise(warp, site, access, order, observes=True)
            if part == ALL:
                return site.read(access)
            data[lanes.numbers(part)] = site.read(access)
        return data

    def step(warp: Warp) -> tuple[None] | None:
        warp.instructions[name] += 1
        mask = warp.mask if predicate is None else warp.mask & lanes.mask_of(predicate(warp))
        values = (read(warp, mask) if mask else np.zeros(32, unit)).view(held)
        variable_values = warp.scopes[depth]
        if count == 1 and dtype.kind == "int":
            variable_values[variables[0]] = lanes.simplest(values, warp.mask)
        else:
            for place, variable in enumerate(variables):
                variable_values[variable] = values[place::count]
        return GIVE_WAY if order else None

    return step


@models(machine.Store, on=_has_space)
def store(statement: machine.Store, scope: Expressions) -> Step:
    size = _vector_size(statement.values)
    address, values = scope.operand(statement.address), scope.operands(statement.values)
    space, order, name = statement.space, statement.order, f"st.{_SPACE_NAMES[statement.space]}"
    unit = np.dtype(f"V{size}")

    def step(warp: Warp) -> None:
        warp.instructions[name] += 1
        data = values(warp).T.ravel().view(unit)
        for part, site in sites.resolve(warp, space, address(warp), warp.mask, size, writing=True):
            access = Access(warp, "strong write" if order else "write", part, site.place)
            if order:
                _synchronise(warp, site, access, order, observes=False)
                _note_change(warp)
            site.write(access, data if part == ALL else data[lanes.numbers(part)])

    return step


def combine(operator: str, dtype: DType, old: Array, value: Array) -> Array:
    """What an atomic operation leaves in memory."""
    working = dtypes.float32 if dtype in STORAGE_TYPES else dtype
    result = expressions.function_for(operator, working, working)(
        formats.widen(old, dtype), formats.widen(value, dtype)
    )
    return result if working is dtype else formats.cast(result, working, dtype)


def _add_flushing(old: Array, value: Array) -> Array:
    """A float32 atomic addition in global memory, where subnormal numbers count as zero."""
    return formats.flushed(formats.flushed(old) + formats.flushed(value))


def _has_atomic(statement: machine.Atomic, target: Target) -> bool:
    if not statement.further:
        return _has_space(statement, target)
    dtype, count = statement.value.dtype, 1 + len(statement.further)
    is_sum = (statement.space, statement.operator, statement.result) == ("global", "add", None)
    counts = {dtypes.float32: (2, 4), dtypes.float16: (2, 4, 8), dtypes.bfloat16: (2, 4, 8)}.get(dtype, ())
    return is_sum and count in counts and (target.capability >= 90 or (dtype, count) == (dtypes.float16, 2))


@models(machine.Atomic, on=_has_atomic, may_poll=True)
def atomic(statement: machine.Atomic, scope: Expressions) -> Step:
    dtype, order = statement.value.dtype, statement.order
    if dtype.itemsize < (2 if dtype.is_float else 4):
        raise SimulationError(f"there is no atomic operation on {dtype}")
    address, value = scope.operand(statement.address), scope.operands([statement.value, *statement.further])
    result = None if statement.result is None else scope.bind(statement.result)
    name = f"{'red' if result is None else 'atom'}.{_SPACE_NAMES[statement.space]}"
    held, count = formats.storage(dtype), 1 + len(statement.further)
    flushes = (statement.space, statement.operator, dtype) == ("global", "add", dtypes.float32)
    operate = _add_flushing if flushes else partial(combine, statement.operator, dtype)
    observes = result is not None or order in ("acquire", "acq_rel")

    def update(warp: Warp, site: Site, values: Array) -> Array:
        memory, index = site.units.view(held).reshape(-1, count), site.indices
        first = memory[index]
        old = first.copy()
        distinct = len(set(index.tolist())) == len(index)
        for part in [slice(None)] if distinct else [slice(lane, lane + 1) for lane in range(len(index))]:
            old[part] = memory[index[part]]
            memory[index[part]] = operate(old[part], values[part])
        if memory[index].tobytes() != first.tobytes():
            _note_change(warp)
        return old

    def step(warp: Warp) -> tuple[None] | None:
        warp.instructions[name] += 1
        values, old, size = value(warp).T, np.zeros(32, held), count * held.itemsize
        for part, site in sites.resolve(warp, statement.space, address(warp), warp.mask, size, True):
            access, active = Access(warp, "atomic", part, site.place), lanes.numbers(part)
            # Tiles of sums would fill the table of words, and publish nothing.
            if observes or order != "relaxed" or dtype.is_integer or warp.fenced is not NOTHING:
                _synchronise(warp, site, access, order, observes)
            site.read(access)
            old[active] = update(warp, site, values[active])[:, 0]
        if result is None:
            return None
        warp.scopes[result.depth][result] = lanes.simplest(old, warp.mask) if dtype.is_integer else old
        return GIVE_WAY

    return step


def _matrix_rows(values: Sequence[Expr]) -> int:
    """The lanes that supply row addresses."""
    if len(values) not in (1, 2, 4) or any(value.dtype is not dtypes.uint32 for value in values):
        raise SimulationError("ldmatrix and stmatrix move 1, 2 or 4 uint32 values")
    return (1 << 8 * len(values)) - 1


@models(machine.LoadMatrix)
def load_matrix(statement: machine.LoadMatrix, scope: Expressions) -> Step:
    mask, address = _matrix_rows(statement.results), scope.operand(statement.address)
    variables, depth = [scope.bind(result) for result in statement.results], scope.depth
    positions = layouts.matrices(len(variables), statement.transposed)

    def step(warp: Warp) -> None:
        warp.matrix_collective("ldmatrix")
        site = sites.in_shared(warp.block, lanes.pick(address(warp), mask), 16, mask)
        data = site.read(Access(warp, "read", mask, site.place))
        warp.converge()
        warp.scopes[depth].update(
            zip(variables, data.view(np.uint16).take(positions).view(np.uint32), strict=True)
        )

    return step


@models(machine.StoreMatrix, on=since_hopper)
def store_matrix(statement: machine.StoreMatrix, scope: Expressions) -> Step:
    mask, address = _matrix_rows(statement.values), scope.operand(statement.address)
    values = scope.operands(statement.values)
    positions = layouts.inverse(layouts.matrices(len(statement.values), statement.transposed), -1)

    def step(warp: Warp) -> None:
        warp.matrix_collective("stmatrix")
        site = sites.in_shared(warp.block, lanes.pick(address(warp), mask), 16, mask)
        data = np.ascontiguousarray(values(warp)).view(np.uint16).take(positions).view("V16")
        site.write(Access(warp, "write", mask, site.place), data)
        warp.converge()

    return step


# Asynchronous copies: cp.async and TMA.

_CHUNK_TYPE = np.dtype(f"V{CHUNK}")
# The entry of a launch that passes no list.
_FIRST = Const(0, dtype=dtypes.int32)
_COPY = Background("cp.async", "commit the copy, then call T.ptx_wait_group and T.sync_threads")
_LOAD = Background(
    "a TMA load",
    "call T.mbarrier_wait_parity on the load's barrier, with the right parity and byte count",
    async_proxy=True,
)
_SEND = Background(
    "st.async", "call T.mbarrier_wait_parity on the store's barrier, with the right parity and byte count"
)
_STORE = Background(
    "a TMA store", "call T.tma_store_wait in the threads that store, then T.sync_threads", async_proxy=True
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


def _land(barrier: Mbarrier, size: int, clock: Clock, accesses: Sequence[Access]) -> None:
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
                rows = (site.units[site.indices] == data).all(axis=1)
                if site.shadow is not None and rows.any():
                    repeated = sites.in_global(warp, box.starts[rows], box.length, CHUNK, writing=True)
                    site.shadow.forget_repeated(repeated.place, write)
                site.fill(write, data)

    def step(warp: Warp) -> None:
        warp.instructions["cp.reduce.async.bulk.tensor" if statement.add else "cp.async.bulk.tensor"] += 1
        for lane, values in each_lane(warp, operands):
            issue(warp, lane, *values)

    return step


@models(machine.StoreAsync, on=since_hopper, background=_SEND)
def store_async(statement: machine.StoreAsync, scope: Expressions) -> Step:
    size = _vector_size(statement.values)
    if statement.values[0].dtype.itemsize != 4:
        raise SimulationError("st.async moves 32-bit values")
    address, values = scope.operand(statement.address), scope.operands(statement.values)
    signalled, unit = scope.operand(statement.barrier), np.dtype(f"V{size}")

    def step(warp: Warp) -> tuple[None]:
        warp.instructions["st.async"] += 1
        data, addresses = values(warp).T.ravel().view(unit), address(warp)
        for where, part in lanes.groups(signalled(warp), warp.mask).items():
            rank, offset = divmod(where, 1 << RANK_SHIFT)
            block = warp.block.cluster.block(rank)
            if block is warp.block:
                raise SimulationError("st.async goes to another block of the cluster")
            barrier, write = block.mbarrier(offset), Access(warp, "write", part, marks=[])
            barrier.use(warp)
            block.admit(write, key=barrier)
            sites.in_shared(block, lanes.pick(addresses, part), size).fill(write, data[lanes.numbers(part)])
            clock = warp.release(part).without_writes()
            warp.launch.scheduler.post(warp, partial(_land, barrier, size * part.bit_count(), clock, [write]))
        return GIVE_WAY

    return step


@models(machine.TmaPrefetch, on=since_hopper)
def tma_prefetch(statement: machine.TmaPrefetch, scope: Expressions) -> Step:
    def step(warp: Warp) -> None:
        warp.instructions["cp.async.bulk.prefetch.tensor"] += 1

    return step


@models(machine.PrefetchTensorMap, on=since_hopper)
def prefetch_tensor_map(statement: machine.PrefetchTensorMap, scope: Expressions) -> Step:
    def step(warp: Warp) -> None:
        warp.instructions["prefetch.tensormap"] += 1

    return step
