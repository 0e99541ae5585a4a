"""tcgen05: products into tensor memory, and moves between it and registers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gemmsmith.core.errors import SimulationError
from gemmsmith.core.integers import ceildiv
from gemmsmith.ir import machine
from gemmsmith.simulator import formats, lanes, layouts
from gemmsmith.simulator.expressions import Expressions
from gemmsmith.simulator.instructions.memory import GIVE_WAY, each_lane
from gemmsmith.simulator.instructions.mma import DESCRIPTOR_BITS, read_operand
from gemmsmith.simulator.lanes import ALL, Array
from gemmsmith.simulator.layouts import InstructionDescriptor
from gemmsmith.simulator.memory import sites
from gemmsmith.simulator.memory.races import Access, Background, Kind, Mark
from gemmsmith.simulator.memory.spaces import BAND, LANES, RANK_SHIFT
from gemmsmith.simulator.program import models, with_tcgen05
from gemmsmith.simulator.registers import Claim
from gemmsmith.simulator.scheduler import Pauses, Sleep
from gemmsmith.simulator.state import Block, Step, Warp

if TYPE_CHECKING:
    from gemmsmith.simulator.program import Translator

_A_COLUMNS = layouts.K_BYTES // 4
_REGISTERS_PER_REPEAT = {"32x32b": 1, "16x256b": 4}
_AFTER_PRODUCTS = "signal a barrier with `mbar=` or T.tcgen05_mma_arrive, and wait at it"
_PRODUCT = Background("tcgen05.mma", _AFTER_PRODUCTS, async_proxy=True)
_COPY = Background("tcgen05.cp", _AFTER_PRODUCTS, async_proxy=True)
# The fields of a block-scaled instruction's descriptor that pick a byte of A's and of B's scales.
_BYTE_FIELDS = 29, 4
_LOAD = Background(
    "tcgen05.ld", "wait for the load as T.copy does, then T.mbarrier_arrive or T.sync_threads()"
)
_STORE = Background(
    "tcgen05.st", "wait for the store as T.copy does, then T.mbarrier_arrive or T.sync_threads()"
)


def _split(address: int) -> tuple[int, int]:
    """The lane and the column."""
    return address >> 16, address & 0xFFFF


def _pair(warp: Warp) -> list[Block]:
    return [warp.block.cluster.block(warp.block.rank & ~1 | half) for half in (0, 1)]


@models(machine.TmemAllocate, on=with_tcgen05)
def allocate(statement: machine.TmemAllocate, scope: Translator) -> Step:
    scope.agree_on_pairing(statement.pair)
    slot = scope.operand(statement.slot)

    def step(warp: Warp) -> Pauses:
        warp.matrix_collective("tcgen05.alloc")
        if statement.pair:
            sites.check_started(warp, warp.block.cluster.block(warp.block.rank ^ 1))
        memory, access = warp.block.tensor_memory, Access(warp, "write", ALL)
        while (base := memory.allocate(statement.columns, access)) is None:
            yield Sleep(memory.sleepers, lambda: f"for {statement.columns} free columns of tensor memory")
        site = sites.in_shared(warp.block, lanes.pick(lanes.uniform(slot(warp), ALL, "the slot"), 1), 4)
        site.fill(access, np.array([base], np.int32).view("V4"))
        warp.converge()

    return step


@models(machine.TmemRelinquish, on=with_tcgen05)
def relinquish(statement: machine.TmemRelinquish, scope: Translator) -> Step:
    scope.agree_on_pairing(statement.pair)

    def step(warp: Warp) -> None:
        warp.matrix_collective("tcgen05.relinquish_alloc_permit")
        warp.block.tensor_memory.relinquished = True

    return step


@models(machine.TmemFree, on=with_tcgen05)
def free(statement: machine.TmemFree, scope: Translator) -> Step:
    scope.agree_on_pairing(statement.pair)
    address = scope.operand(statement.address)

    def step(warp: Warp) -> None:
        warp.matrix_collective("tcgen05.dealloc")
        memory = warp.block.tensor_memory
        memory.free(
            lanes.uniform(address(warp), ALL, "the address"), statement.columns, Access(warp, "write", ALL)
        )
        warp.launch.scheduler.wake(memory.sleepers)

    return step


class _Issue(NamedTuple):
    """One tcgen05.mma, as each block of it sees it."""

    warp: Warp
    lane: int
    form: InstructionDescriptor
    blocks: list[Block]
    marks: list[Mark]

    def access(self, kind: Kind, agent: object) -> Access:
        return Access(self.warp, kind, 1 << self.lane, agent=agent, marks=self.marks)

    def lanes_of(self, address: int) -> Array:
        """The tensor-memory lanes of a block's rows of D or A. A pair with M = 128 has each row in two."""
        lane, rows = _split(address)[0], np.arange(LANES)
        halves = self.form.m == 64
        if lane not in ((0, BAND) if halves else (0,)):
            raise SimulationError(
                f"misaligned access: a tcgen05.mma operand of M = {self.form.m} is at lane {lane}"
            )
        return rows[rows // BAND % 2 == lane // BAND] if halves else rows

    def shared_rows(self, block: Block, descriptor: int, count: int, is_a: bool) -> Array:
        form = self.form
        dtype, mn_major = (form.a_type, form.a_mn_major) if is_a else (form.b_type, form.b_mn_major)
        operand = layouts.operand(descriptor & DESCRIPTOR_BITS, range(count), dtype.itemsize, mn_major, True)
        access = self.access("read", self.warp.tensor_core)
        block.admit(access)
        return read_operand(block, operand, dtype, access).rows

    def tensor_rows(self, block: Block, address: int) -> Array:
        memory, rows, column = block.tensor_memory, self.lanes_of(address), _split(address)[1]
        access = self.access("read", self.warp.tensor_core)
        memory.shadow.share(memory.locate(access, rows[::BAND] // BAND, column, _A_COLUMNS), access)
        return formats.multiplicand(memory.cells[rows, column : column + _A_COLUMNS], self.form.a_type)

    def scales(self, block: Block, address: int, count: int, byte: int) -> Array:
        """e8m0 scales, by the quarter of the lanes that holds a copy. Scale `n` is in column `n // 32`."""
        memory, (lane, column), columns = block.tensor_memory, _split(address), ceildiv(count, 32)
        if lane or column % 4:
            raise SimulationError(f"misaligned access: scales are at lane {lane} and column {column}")
        access = self.access("read", self.warp.tensor_core)
        memory.shadow.share(memory.locate(access, range(LANES // BAND), column, columns), access)
        words = memory.cells[:, column : column + columns].reshape(4, 32, columns).transpose(0, 2, 1)
        codes = (words.reshape(4, -1)[:, :count] >> 8 * byte & 255).astype(np.int64)
        return np.where(codes == 255, np.nan, np.exp2(codes - 127.0))

    def factors(self, block: Block, a: int, b: int, fields: int) -> Array:
        """What scales each of a block's sums. A row takes them from its own quarter of the lanes."""
        if fields & ~sum(3 << field for field in _BYTE_FIELDS):
            raise SimulationError(f"invalid descriptor: {fields:#010x} does more than pick scales")
        a_byte, b_byte = (fields >> field & 3 for field in _BYTE_FIELDS)
        rows = np.arange(LANES)
        left = self.scales(block, a, LANES, a_byte)[rows // 32, rows]
        return np.asarray(left[:, None] * self.scales(block, b, self.form.n, b_byte)[rows // 32])

    def add_into(self, block: Block, address: int, products: Array, accumulate: bool) -> None:
        form, memory = self.form, block.tensor_memory
        rows, column, width = self.lanes_of(address), _split(address)[1], products.shape[1]
        access = self.access("write", (self.warp, self.lane, address, form.m, form.n))
        place = memory.locate(access, rows[::BAND] // BAND, column, width)
        if accumulate:
            memory.shadow.share(place, self.access("read", access.agent))
        memory.shadow.write(place, access)
        # A 16-bit value has the low half of its column.
        stride = 4 // form.d_type.itemsize
        cells = memory.cells.view(formats.storage(form.d_type))[:, ::stride]
        where = (rows if len(rows) < LANES else slice(None), slice(column, column + width))
        previous = cells[where] if accumulate else None
        if form.saturating:
            products = np.clip(products + (0 if previous is None else previous), -(2**31), 2**31 - 1)
            previous = None
        cells[where] = formats.accumulate(products, previous, form.d_type)


@models(machine.Tcgen05Mma, on=with_tcgen05, background=_PRODUCT)
def multiply(statement: machine.Tcgen05Mma, scope: Translator) -> Step:
    scope.agree_on_pairing(statement.pair)
    form = layouts.instruction(
        statement.instruction_descriptor, statement.kind, statement.pair, statement.a_in_tmem
    )
    operands = [
        scope.operand(expr)
        for expr in (statement.d, statement.a, statement.b, statement.accumulate, *statement.scales)
    ]
    if len(statement.scales) != 3 * (statement.kind == "mxf8f6f4"):
        raise SimulationError(
            f"kind::{statement.kind} does not go with {len(statement.scales)} operands for scales"
        )
    m, n = form.m >> statement.pair, form.n >> statement.pair

    def issue(warp: Warp, lane: int, d: int, a: int, b: int, accumulate: int, *scales: int) -> None:
        warp.tensor_core_time += 1
        marks: list[Mark] = [((warp.tensor_core, lane), warp.tensor_core_time)]
        product = _Issue(warp, lane, form, _pair(warp) if statement.pair else [warp.block], marks)
        if statement.a_in_tmem and _split(a)[0] != _split(d)[0]:
            raise SimulationError("A and D of a tcgen05.mma must start at the same lane of tensor memory")
        right = [product.shared_rows(block, b, n, is_a=False) for block in product.blocks]
        for block in product.blocks:
            left = (
                product.tensor_rows(block, a)
                if statement.a_in_tmem
                else product.shared_rows(block, a, m, True)
            )
            if statement.pair and m == 64:
                # The two halves of N lie in the two halves of the lanes.
                products = np.concatenate([left[:m] @ right[0].T, left[-m:] @ right[1].T])
            else:
                products = left @ np.concatenate(right).T
            if scales:
                products *= product.factors(block, *scales)
            product.add_into(block, d, -products if form.negated else products, bool(accumulate))

    def step(warp: Warp) -> None:
        warp.instructions["tcgen05.mma"] += 1
        for lane, values in each_lane(warp, operands):
            issue(warp, lane, *values)

    return step


@models(machine.Tcgen05Copy, on=with_tcgen05, background=_COPY)
def copy(statement: machine.Tcgen05Copy, scope: Translator) -> Step:
    scope.agree_on_pairing(statement.pair)
    operands = [scope.operand(statement.address), scope.operand(statement.descriptor)]

    def issue(warp: Warp, lane: int, address: int, descriptor: int) -> None:
        warp.tensor_core_time += 1
        marks: list[Mark] = [((warp.tensor_core, lane), warp.tensor_core_time)]
        rows, (first, column) = layouts.rows_of_16_bytes(descriptor & DESCRIPTOR_BITS, 32), _split(address)
        if first:
            raise SimulationError(f"misaligned access: a tcgen05.cp to all lanes starts at lane {first}")
        for block in _pair(warp) if statement.pair else [warp.block]:
            read, write = (
                Access(warp, kind, 1 << lane, agent=warp.tensor_core, marks=marks)
                for kind in ("read", "write")
            )
            block.admit(read)
            words = sites.in_shared(block, rows + (block.rank << RANK_SHIFT), 16).read(read).view(np.uint32)
            memory = block.tensor_memory
            memory.shadow.write(memory.locate(write, range(LANES // BAND), column, 4), write)
            memory.cells[:, column : column + 4] = np.tile(words.reshape(32, 4), (4, 1))

    def step(warp: Warp) -> None:
        warp.instructions["tcgen05.cp"] += 1
        for lane, values in each_lane(warp, operands):
            issue(warp, lane, *values)

    return step


@models(machine.Tcgen05Commit, on=with_tcgen05)
def commit(statement: machine.Tcgen05Commit, scope: Translator) -> Step:
    scope.agree_on_pairing(statement.pair)
    operands = [scope.operand(expr) for expr in (statement.barrier, statement.multicast) if expr is not None]

    def step(warp: Warp) -> tuple[None]:
        warp.instructions["tcgen05.commit"] += 1
        for lane, (address, *multicast) in each_lane(warp, operands):
            rank, offset = divmod(address, 1 << RANK_SHIFT)
            source, cluster = (warp.tensor_core, lane), warp.block.cluster
            warp.tensor_core_time += 1
            blocks = cluster.multicast(multicast[0]) if multicast else [cluster.block(rank)]
            barriers = [sites.visit(warp, block.rank, 1 << lane).mbarrier(offset) for block in blocks]
            # A commit implies the before-fence.
            clock = warp.release(1 << lane).including(
                {source: warp.tensor_core_time, warp.tensor_fence: warp.time - 1}
            )
            for barrier in barriers:
                barrier.use(warp)
                warp.launch.scheduler.post(warp, partial(barrier.arrive, warp, 1, clock), source)
        return GIVE_WAY

    return step


@models(machine.TmemLoad, on=with_tcgen05, background=_LOAD)
@models(machine.TmemStore, on=with_tcgen05, background=_STORE)
def move(statement: machine.TmemLoad | machine.TmemStore, scope: Expressions) -> Step:
    loads, count = isinstance(statement, machine.TmemLoad), statement.registers.count
    address = scope.operand(statement.address)
    direction = "ld" if loads else "st"
    if count & count - 1 or not _REGISTERS_PER_REPEAT[statement.shape] <= count <= 128:
        raise SimulationError(f"tcgen05.{direction}.{statement.shape} cannot move {count} registers")
    number, rows, registers = scope.vector(statement.registers, count)
    lane_map, column_map = layouts.tensor_memory(statement.shape, count)
    height, width = int(lane_map.max()) + 1, int(column_map.max()) + 1 << statement.packed
    held = np.uint16 if statement.packed else np.uint32
    if statement.packed:
        # In 16-bit units: the low halves of columns 2c and 2c + 1.
        lane_map = lane_map.repeat(2, axis=1)
        column_map = (4 * column_map[:, :, None] + (0, 2)).reshape(count, -1)

    def step(warp: Warp) -> None:
        warp.matrix_collective(f"tcgen05.{direction}")
        lane, column = _split(lanes.uniform(address(warp), ALL, "a tensor-memory address"))
        own = warp.number % 4 * 32
        if lane not in range(own, own + 32, height):
            raise SimulationError(
                f"out of bounds: tensor-memory lanes {lane} to {lane + height - 1} are accessed "
                f"by a warp that owns lanes {own} to {own + 31}, in groups of {height}",
                remedy="add 32 * (warp % 4) to the address's lane",
            )
        memory, bank = warp.block.tensor_memory, warp.banks[number]
        access = Access(warp, "read" if loads else "write", ALL, marks=[])
        place = memory.locate(access, range(lane // BAND, (lane + height) // BAND), column, width)
        cells, values = memory.cells[lane:, column:].view(held), bank.values.view(held)
        warp.tensor_accesses[direction].append(access)
        if loads:
            memory.shadow.share(place, access)
            bank.note_write(statement, registers)
            values[rows] = cells[lane_map, column_map]
            warp.tensor_claims.append((bank, Claim(registers, True, statement)))
            bank.claim(warp.tensor_claims[-1][1])
        else:
            bank.check_idle(registers, writing=False)
            bank.check_defined(registers)
            memory.shadow.write(place, access)
            cells[lane_map, column_map] = values[rows]

    return step


@models(machine.TmemWait, on=with_tcgen05)
def wait(statement: machine.TmemWait, scope: Expressions) -> Step:
    def step(warp: Warp) -> None:
        warp.matrix_collective(f"tcgen05.wait::{statement.access}")
        for access in warp.tensor_accesses[statement.access]:
            access.marks.append((warp, warp.converged))
        warp.tensor_accesses[statement.access].clear()
        while statement.access == "ld" and warp.tensor_claims:
            bank, claim = warp.tensor_claims.pop()
            bank.release(claim)

    return step
