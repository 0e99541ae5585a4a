"""Address resolution: one instruction's bytes in any memory space, moved with every check."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gemmsmith.core.errors import RaceError
from gemmsmith.ir import machine
from gemmsmith.simulator import lanes
from gemmsmith.simulator.lanes import Array, Value
from gemmsmith.simulator.memory.races import Access, Footprint, Shadow
from gemmsmith.simulator.memory.spaces import RANK_SHIFT
from gemmsmith.simulator.state import Block, Warp


class Site(NamedTuple):
    """Pieces of memory: `units[indices]`."""

    units: Array
    indices: Array
    place: Footprint
    # None where nothing can write.
    shadow: Shadow | None
    # None in global memory.
    block: Block | None

    def read(self, access: Access) -> Array:
        if self.shadow is not None:
            self.shadow.share(self.place, access)
        return self.units.take(self.indices)

    def fill(self, access: Access, data: Array) -> None:
        """A write that is not made lane by lane."""
        assert self.shadow is not None
        self.shadow.write(self.place, access)
        self.units[self.indices] = data

    def write(self, access: Access, data: Array) -> None:
        """A plain or strong store of one piece for each lane."""
        assert self.shadow is not None
        if access.kind == "write":
            self.shadow.write(
                self.place, access, lambda: lanes.subset(access.lanes, self.units[self.indices] == data)
            )
        else:
            self.shadow.share(self.place, access)
        self.units[self.indices] = data
        if access.kind == "write" and self.units.take(self.indices).tobytes() != data.tobytes():
            clashes = np.isin(self.indices, self.indices[self.units[self.indices] != data])
            raise RaceError(
                f"race on {self.place.name}: {lanes.describe(lanes.subset(access.lanes, clashes))} "
                "write different values to the same address in one instruction",
                remedy="let one thread write each element, or use an atomic",
            )


def in_shared(block: Block, starts: Array, size: int, mask: int = 0) -> Site:
    """With `mask`, the lanes that own `starts`, bank conflicts are counted."""
    pattern = block.launch.layout.pattern(starts, size, mask, block.rank)
    if pattern.bank_conflicts and (warp := block.launch.scheduler.running):
        block.launch.issued[warp.statement]["shared.bank_conflicts"] += pattern.bank_conflicts
    return Site(
        block.shared.units[size], pattern.indices, pattern.place, block.shared.shadows[pattern.region], block
    )


def in_global(warp: Warp, starts: Array, size: int, unit: int, writing: bool) -> Site:
    """`size` bytes at each start, which is aligned to `unit`. The indices are those of the first units."""
    if warp.launch.kernel.signature.dependent_launch and warp.launch not in warp.clock.done:
        raise RaceError(
            "race with the previous kernel: this launch may start early, and touches global memory at once",
            remedy="call T.pdl_sync() before the first global read or write",
        )
    region = warp.launch.memory.locate(starts, size, unit, writing)
    place = Footprint(region.name, starts, size, unit)
    return Site(region.units[unit], region.index(starts, unit), place, region.shadow, None)


def resolve(
    warp: Warp, space: machine.Space, address: Value, mask: int, size: int, writing: bool
) -> list[tuple[int, Site]]:
    """The lanes that reach each memory, and where."""
    if space == "global":
        return [(mask, in_global(warp, lanes.pick(address, mask), size, size, writing))]
    if space == "shared":
        return [(mask, in_shared(warp.block, lanes.pick(address, mask), size, mask))]
    return [
        (part, in_shared(visit(warp, rank, part), lanes.pick(address, part), size))
        for rank, part in lanes.groups(address >> RANK_SHIFT, mask).items()
    ]


def check_started(warp: Warp, block: Block) -> None:
    if not any(other.progress(warp.clock.done) for other in block.warps):
        raise RaceError(
            f"race on the memory of {block.name}, which may not have started yet",
            remedy="call T.cluster_sync() before the first remote access",
        )


def visit(warp: Warp, rank: int, mask: int) -> Block:
    """A block of the cluster, whose shared memory the lanes of `mask` are about to touch."""
    block = warp.block.cluster.block(rank)
    if block is not warp.block:
        check_started(warp, block)
        block.admit(Access(warp, "read", mask))
    return block
