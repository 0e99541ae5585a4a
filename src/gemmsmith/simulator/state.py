"""The simulated machine: a launch of clusters of blocks of warps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gemmsmith.core.errors import SimulationError
from gemmsmith.ir import machine
from gemmsmith.ir.signature import TensorMap
from gemmsmith.simulator import lanes
from gemmsmith.simulator.barriers import Barriers, Mbarrier
from gemmsmith.simulator.clocks import NOTHING, Clock
from gemmsmith.simulator.memory.races import Access
from gemmsmith.simulator.memory.spaces import (
    RANK_SHIFT,
    GlobalMemory,
    SharedBuffers,
    SharedMemory,
    TensorMemory,
)
from gemmsmith.simulator.memory.tensor_maps import EncodedMap
from gemmsmith.simulator.queues import GroupQueue, Warpgroup
from gemmsmith.simulator.registers import Bank, Claim
from gemmsmith.simulator.scheduler import BlockContext, Budget, Scheduler, Sleep, WarpContext

# One statement, ready to run. It returns the pauses that it needs, if any.
Step = Callable[["Warp"], Iterable[Sleep | None] | None]


@dataclass(eq=False)
class Word:
    """An address that atomic operations have written: a source of events, and what reading it acquires."""

    writes: int = 0
    released: Clock = NOTHING


@dataclass(frozen=True)
class ListEntry:
    """One set of arguments. Most launches have no other."""

    # In the signature's order.
    parameters: list[lanes.Value]
    tensor_maps: dict[TensorMap, EncodedMap]


@dataclass(eq=False)
class Grid:
    """One launch of a kernel. It is also a source of one event: the end of the previous kernel."""

    kernel: machine.Kernel
    layout: SharedBuffers
    memory: GlobalMemory
    entries: list[ListEntry]
    scheduler: Scheduler
    budget: Budget
    # What each statement has issued, by PTX mnemonic.
    issued: defaultdict[machine.Statement, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    words: dict[tuple[object, int], Word] = field(default_factory=dict)
    # How often an atomic operation has changed memory, and the warps that spin until one does.
    changes: int = 0
    spinners: list[WarpContext] = field(default_factory=list)
    # The barrier of a cooperative launch: its counter, what its arrivals have released, and who waits at it.
    arrivals: int = 0
    arrived: Clock = NOTHING
    waiters: list[WarpContext] = field(default_factory=list)

    def entry(self, number: int) -> ListEntry:
        if not 0 <= number < len(self.entries):
            raise SimulationError(f"out of bounds: entry {number} of a list of {len(self.entries)} is used")
        return self.entries[number]


class Cluster:
    def __init__(self, launch: Grid, indices: list[tuple[int, int, int]]) -> None:
        self.blocks = [Block(launch, self, rank, index) for rank, index in enumerate(indices)]
        self.barriers = Barriers(launch.scheduler, [warp for block in self.blocks for warp in block.warps])

    def block(self, rank: int) -> Block:
        if not 0 <= rank < len(self.blocks):
            raise SimulationError(
                f"out of bounds: there is no rank {rank} in a cluster of {len(self.blocks)}",
                remedy="name a block below `cluster_dims`, which `T.ClusterKernel` sets",
            )
        return self.blocks[rank]

    def multicast(self, mask: int) -> list[Block]:
        if mask <= 0:
            raise SimulationError(f"the multicast mask {mask} names no block")
        return [self.block(rank) for rank in range(mask.bit_length()) if mask >> rank & 1]


class Block(BlockContext):
    """A thread block: its memories, barriers and warps."""

    warps: list[Warp]

    def __init__(self, launch: Grid, cluster: Cluster, rank: int, index: tuple[int, int, int]) -> None:
        threads = launch.kernel.signature.threads
        self.launch, self.cluster, self.rank, self.index = launch, cluster, rank, index
        self.name = f"block {index}"
        self.shared = SharedMemory(launch.layout)
        self.tensor_memory = TensorMemory(launch.kernel.tensor_memory)
        self.mbarriers: dict[int, Mbarrier] = {}
        self.warpgroups = [Warpgroup() for _ in range(0, threads, 128)]
        self.warps = [Warp(self, first // 32, min(32, threads - first)) for first in range(0, threads, 32)]
        self.barriers = Barriers(launch.scheduler, self.warps)
        # The latest access of each kind that would do harm if it outlived the block.
        self.visits: dict[tuple[machine.Statement, object, object], Access] = {}
        # What `setmaxnreg` has given up, for each lane, and the warps that wait for it.
        self.spare_registers = 0
        self.short_of_registers: list[WarpContext] = []

    def admit(self, access: Access, key: object = None) -> None:
        """Notes an asynchronous or remote access, which must be known to be over when this block exits.

        It replaces the last one with the same statement, agent and `key`.
        """
        if not self.barriers.running:
            raise access.outlives(self)
        self.visits[access.statement, access.agent, key] = access

    def exit(self) -> None:
        for access in self.visits.values():
            if not access.is_over(self.barriers.departed.done):
                raise access.outlives(self)
        self.tensor_memory.check_freed(self.name)
        del self.shared

    def offset(self, address: int) -> int:
        """A shared address of this block, without the rank."""
        if address >> RANK_SHIFT != self.rank:
            raise SimulationError(f"out of bounds: {address:#x} is not in this block's shared memory")
        return address - (self.rank << RANK_SHIFT)

    def mbarrier(self, offset: int) -> Mbarrier:
        if offset not in self.mbarriers:
            raise SimulationError(
                f"uninitialised mbarrier: {self.launch.layout.label(offset)} of {self.name} is used before, "
                "or without, its initialisation",
                remedy="initialise it, then synchronise every thread that uses it",
            )
        return self.mbarriers[offset]


class Warp(WarpContext):
    """A warp: its registers, variables and asynchronous work."""

    block: Block

    def __init__(self, block: Block, number: int, width: int) -> None:
        super().__init__(block, number, width, block.launch.kernel.location)
        self.launch = block.launch
        # The lanes that have left the innermost loop.
        self.broken = 0

        self.scopes: list[dict[object, lanes.Value]] = []
        self.banks = [Bank(file) for file in block.launch.kernel.register_files]
        # For a variable computed from an undefined register: in which lanes, and the register's name.
        self.undefined_variables: dict[object, tuple[int, str]] = {}
        self.last_undefined = ""
        self.register_limits: list[int] = []

        self.copies, self.bulk_reads, self.bulk_writes = GroupQueue(), GroupQueue(), GroupQueue()
        self.products = block.warpgroups[number // 4].enrol()

        # A source of events: with a lane, the tcgen05.mma which that lane issued.
        self.tensor_core = object()
        self.tensor_core_time = 0
        self.tensor_accesses: dict[str, list[Access]] = {"ld": [], "st": []}
        self.tensor_claims: list[tuple[Bank, Claim]] = []

    @property
    def instructions(self) -> Counter[str]:
        """The counts of the statement that it is running."""
        return self.launch.issued[self.statement]

    def own_mbarrier(self, address: int) -> Mbarrier:
        """One in this warp's block, which the warp is about to use."""
        barrier = self.block.mbarrier(self.block.offset(address))
        barrier.use(self)
        return barrier

    def collective(self, instruction: str, count: int = 1) -> None:
        """Issues an instruction that all lanes run together."""
        if self.mask != self.everyone:
            raise SimulationError(
                f"{instruction} needs the whole warp, but only {lanes.describe(self.mask)} reached it",
                remedy="move it out of the condition, or make the condition the same in every lane",
            )
        self.instructions[instruction] += count
        self.converge()

    def collective_of(self, instruction: str, mask: int) -> None:
        """Issues an instruction that the lanes in `mask` run together."""
        if mask & self.everyone == self.everyone:
            self.collective(instruction)
        elif mask & self.everyone == self.mask:
            self.instructions[instruction] += 1
        else:
            raise SimulationError(
                f"{instruction} names {lanes.describe(mask)}, but {lanes.describe(self.mask)} reached it",
                remedy="make its `mask` name just the lanes that run it",
            )

    def matrix_collective(self, instruction: str, count: int = 1) -> None:
        """As `collective`, where each of 32 lanes holds a part of the data."""
        if self.everyone != lanes.ALL:
            raise SimulationError(
                f"{instruction} needs 32 lanes, but the warp has {self.everyone.bit_count()}"
            )
        self.collective(instruction, count)
