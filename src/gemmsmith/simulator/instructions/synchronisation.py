"""Barriers, fences, waits for groups of asynchronous work, and the register pool."""

from __future__ import annotations

from functools import partial

from gemmsmith.core.errors import SimulationError
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine
from gemmsmith.simulator import lanes
from gemmsmith.simulator.barriers import MBARRIER_LIMIT, Mbarrier
from gemmsmith.simulator.clocks import later
from gemmsmith.simulator.expressions import Expressions
from gemmsmith.simulator.instructions import mma
from gemmsmith.simulator.instructions.memory import GIVE_WAY
from gemmsmith.simulator.memory import sites
from gemmsmith.simulator.memory.races import Access
from gemmsmith.simulator.memory.spaces import RANK_SHIFT
from gemmsmith.simulator.program import models, since_hopper
from gemmsmith.simulator.scheduler import Pauses, Sleep
from gemmsmith.simulator.state import Step, Warp

_REGISTERS_PER_MULTIPROCESSOR = 65536


@models(machine.SyncWarp, may_poll=True)
def sync_warp(statement: machine.SyncWarp, scope: Expressions) -> Step:
    def step(warp: Warp) -> None:
        warp.instructions["bar.warp.sync"] += 1
        if warp.mask != statement.mask & warp.everyone:
            raise SimulationError(
                f"bar.warp.sync names {lanes.describe(statement.mask)}, "
                f"but {lanes.describe(warp.mask)} reached it"
            )
        if warp.mask == warp.everyone:
            warp.converge()
        else:
            warp.acquire(warp.release(warp.mask))

    return step


@models(machine.SyncThreads)
def sync_threads(statement: machine.SyncThreads, scope: Expressions) -> Step:
    barrier, threads = scope.operand(statement.barrier), statement.threads
    if threads is not None and (threads <= 0 or threads % 32):
        raise SimulationError(f"bar.sync counts a multiple of 32 threads, not {threads}")

    def step(warp: Warp) -> Pauses:
        warp.collective("bar.sync")
        number = lanes.uniform(barrier(warp), warp.mask, "a barrier's number")
        if not 0 <= number < 16:
            raise SimulationError(f"out of bounds: there is no barrier {number}; they run from 0 to 15")
        warp.block.barriers.arrive(warp, f"barrier {number}", None if threads is None else threads // 32)
        return warp.block.barriers.wait(warp)

    return step


@models(machine.ClusterArrive, on=since_hopper)
def cluster_arrive(statement: machine.ClusterArrive, scope: Expressions) -> Step:
    def step(warp: Warp) -> None:
        warp.collective("barrier.cluster.arrive")
        warp.block.cluster.barriers.arrive(warp, "the cluster barrier", None, statement.order == "release")

    return step


@models(machine.ClusterWait, on=since_hopper)
def cluster_wait(statement: machine.ClusterWait, scope: Expressions) -> Step:
    def step(warp: Warp) -> Pauses:
        warp.collective("barrier.cluster.wait")
        return warp.block.cluster.barriers.wait(warp)

    return step


@models(machine.SyncGrid)
def sync_grid(statement: machine.SyncGrid, scope: Expressions) -> Step:
    weight = scope.operand(statement.weight)

    def step(warp: Warp) -> Pauses:
        launch = warp.launch
        if not launch.kernel.signature.cooperative:
            raise SimulationError("invalid launch: only a cooperative one has a barrier for its grid")
        warp.instructions["grid.sync"] += 1
        phase = launch.arrivals >> 31
        launch.arrivals += sum(lanes.pick(weight(warp), warp.mask).tolist())
        launch.arrived = launch.arrived.join(warp.release(warp.mask))
        if launch.arrivals >> 31 == phase:
            yield Sleep(launch.waiters, lambda: "at T.sync_grid, which some blocks have not reached")
        else:
            # A block that wakes late learns nothing from arrivals at the next barrier.
            for waiter in (*launch.waiters, warp):
                waiter.acquire(launch.arrived)
            launch.scheduler.wake(launch.waiters)

    return step


def _has_queue(statement: machine.CommitGroup | machine.WaitGroup, target: Target) -> bool:
    if statement.queue == "wgmma":
        return target.tensor_core == "wgmma"
    return statement.queue == "cp.async" or target.has_tma


@models(machine.CommitGroup, on=_has_queue)
def commit_group(statement: machine.CommitGroup, scope: Expressions) -> Step:
    if statement.queue == "wgmma":
        return mma.commit

    def step(warp: Warp) -> None:
        warp.instructions[f"{statement.queue}.commit_group"] += 1
        for queue in (warp.copies,) if statement.queue == "cp.async" else (warp.bulk_reads, warp.bulk_writes):
            queue.commit(warp.mask)

    return step


@models(machine.WaitGroup, on=_has_queue)
def wait_group(statement: machine.WaitGroup, scope: Expressions) -> Step:
    if statement.queue == "wgmma":
        return partial(mma.wait, pending=statement.pending)
    name = f"{statement.queue.removesuffix('.read')}.wait_group"

    def step(warp: Warp) -> None:
        warp.instructions[name] += 1
        (warp.copies if statement.queue == "cp.async" else warp.bulk_reads).wait(warp, statement.pending)
        if statement.queue == "cp.async.bulk":
            warp.bulk_writes.wait(warp, statement.pending)

    return step


def _has_fence(statement: machine.Fence, target: Target) -> bool:
    family = statement.kind.partition(".")[0]
    if family in ("wgmma", "tcgen05"):
        return target.tensor_core == family
    return family == "gpu" or target.has_tma


@models(machine.Fence, on=_has_fence, may_poll=True)
def fence(statement: machine.Fence, scope: Expressions) -> Step:
    kind = statement.kind
    if kind == "wgmma":
        return mma.fence
    name = kind.replace(".", ".fence::") if kind.startswith("tcgen05") else f"fence.{kind}"

    def step(warp: Warp) -> None:
        warp.instructions[name] += 1
        clock = warp.clock
        match kind:
            case "proxy.async":
                warp.clock = clock._replace(
                    shared_fenced=later(clock.shared_fenced, warp.release(warp.mask).visible)
                )
            case "gpu":
                warp.acquire(warp.observed)
                warp.fenced = warp.fenced.join(warp.release(warp.mask))
            case "tcgen05.before_thread_sync":
                warp.clock = clock.including({warp.tensor_fence: warp.time})
                warp.time += 1
            case "tcgen05.after_thread_sync":
                warp.tensor_view = clock.done

    return step


@models(machine.MbarrierInit)
def mbarrier_init(statement: machine.MbarrierInit, scope: Expressions) -> Step:
    address = scope.operand(statement.address)
    if not 0 < statement.count < MBARRIER_LIMIT:
        raise SimulationError(
            f"an mbarrier counts from 1 to {MBARRIER_LIMIT - 1} arrivals, not {statement.count}"
        )

    def step(warp: Warp) -> None:
        warp.instructions["mbarrier.init"] += 1
        block = warp.block
        for where, part in lanes.groups(address(warp), warp.mask).items():
            offset, site = block.offset(where), sites.in_shared(block, lanes.pick(where, 1), 8)
            name = warp.launch.layout.label(offset)
            if offset in block.mbarriers:
                raise SimulationError(
                    f"the mbarrier {name} is initialised twice", remedy="let one thread do it, once"
                )
            # A write that is never over, so that every ordinary access to these bytes is reported.
            site.fill(Access(warp, "write", part, marks=[]), site.units[site.indices])
            block.mbarriers[offset] = Mbarrier(
                warp.launch.scheduler, block, name, statement.count, Access(warp, "write", part)
            )

    return step


def _announced(value: lanes.Value, mask: int) -> int:
    counts = lanes.pick(value, mask).tolist()
    if not 0 <= min(counts) <= max(counts) < MBARRIER_LIMIT:
        raise SimulationError(
            f"an mbarrier expects from 0 to {MBARRIER_LIMIT - 1} bytes, not {max(counts, key=abs)}",
            remedy="announce the bytes of the tiles that this phase loads",
        )
    return int(sum(counts))


def _has_arrival(statement: machine.MbarrierArrive, target: Target) -> bool:
    is_plain = statement.expect_bytes is None and not statement.remote and statement.scope == "cta"
    return is_plain or target.has_tma


@models(machine.MbarrierArrive, on=_has_arrival)
def mbarrier_arrive(statement: machine.MbarrierArrive, scope: Expressions) -> Step:
    address = scope.operand(statement.address)
    expected = None if statement.expect_bytes is None else scope.operand(statement.expect_bytes)

    def reach(warp: Warp, where: int, mask: int) -> Mbarrier:
        if not statement.remote:
            return warp.own_mbarrier(where)
        rank, offset = divmod(where, 1 << RANK_SHIFT)
        barrier = sites.visit(warp, rank, mask).mbarrier(offset)
        barrier.use(warp)
        return barrier

    def step(warp: Warp) -> tuple[None]:
        warp.instructions["mbarrier.arrive"] += 1
        targets = [
            (reach(warp, where, part), part) for where, part in lanes.groups(address(warp), warp.mask).items()
        ]
        for barrier, part in targets:
            if expected is not None:
                barrier.expect(_announced(expected(warp), part))
            clock = warp.release(part)
            near = clock if barrier.block is warp.block else clock.without_writes()
            barrier.arrive(warp, part.bit_count(), near, clock if statement.scope == "cluster" else near)
        return GIVE_WAY

    return step


@models(machine.MbarrierExpect, on=since_hopper)
def mbarrier_expect(statement: machine.MbarrierExpect, scope: Expressions) -> Step:
    address, expected = scope.operand(statement.address), scope.operand(statement.expect_bytes)

    def step(warp: Warp) -> tuple[None]:
        warp.instructions["mbarrier.expect_tx"] += 1
        for where, part in lanes.groups(address(warp), warp.mask).items():
            warp.own_mbarrier(where).expect(_announced(expected(warp), part))
        return GIVE_WAY

    return step


@models(machine.MbarrierWait, on=lambda wait, target: wait.scope == "cta" or target.has_tma)
def mbarrier_wait(statement: machine.MbarrierWait, scope: Expressions) -> Step:
    address, parity = scope.operand(statement.address), scope.operand(statement.parity)

    def step(warp: Warp) -> Pauses:
        warp.instructions["mbarrier.try_wait"] += 1
        parities = parity(warp)
        for where, part in lanes.groups(address(warp), warp.mask).items():
            for value in lanes.groups(parities, part):
                if value not in (0, 1):
                    raise SimulationError(f"a parity is 0 or 1, not {value}")
                yield from warp.own_mbarrier(where).wait(warp, value, statement.scope == "cluster")

    return step


@models(machine.SetMaxRegisters, on=lambda _, target: target.moves_registers)
def set_max_registers(statement: machine.SetMaxRegisters, scope: Expressions) -> Step:
    count = statement.count
    if count % 8 or not 24 <= count <= 256:
        raise SimulationError(f"setmaxnreg takes a multiple of 8 from 24 to 256, not {count}")

    def step(warp: Warp) -> Pauses:
        warp.matrix_collective("setmaxnreg")
        block, limits = warp.block, warp.register_limits
        signature = warp.launch.kernel.signature
        share = (
            _REGISTERS_PER_MULTIPROCESSOR // (32 * len(block.warps) * signature.min_resident_blocks) // 8 * 8
        )
        growth = count - (limits[-1] if limits else min(share, 256))
        # With more than a thread can use, the count at entry is the assembler's choice.
        if (growth < 0 if statement.increase else growth > 0) and (limits or share < 256):
            verb = "raise" if statement.increase else "lower"
            raise SimulationError(
                f"setmaxnreg cannot {verb} the register count from {count - growth} to {count}"
            )
        limits.append(count)
        for other in block.warps[warp.number // 4 * 4 :][:4]:
            if other.register_limits[len(limits) - 1 : len(limits)] not in ([], [count]):
                raise SimulationError(
                    f"setmaxnreg gives warps {other.number} and {warp.number} different counts"
                )
        while growth > block.spare_registers:
            yield Sleep(
                block.short_of_registers, lambda: f"for {growth} more registers than the block has spare"
            )
        block.spare_registers -= growth
        warp.launch.scheduler.wake(block.short_of_registers)

    return step


@models(machine.GridDependency, on=since_hopper)
def grid_dependency(statement: machine.GridDependency, scope: Expressions) -> Step:
    def step(warp: Warp) -> None:
        warp.instructions["griddepcontrol"] += 1
        if statement.action == "wait":
            warp.clock = warp.clock.including({warp.launch: 1})

    return step
