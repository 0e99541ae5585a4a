"""The memory spaces: shared, global and tensor memory."""

from __future__ import annotations

import ctypes
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gemmsmith.core.errors import SimulationError
from gemmsmith.ir import machine
from gemmsmith.ir.machine import Allocation
from gemmsmith.simulator import lanes
from gemmsmith.simulator.lanes import Array
from gemmsmith.simulator.memory.races import Access, Footprint, Shadow
from gemmsmith.simulator.scheduler import WarpContext

# Shared memory: its buffers, its banks and its bytes.

BASE = 1024
RANK_SHIFT = 24
UNIT_SIZES = (1, 2, 4, 8, 16)


class AccessPattern(NamedTuple):
    """All that follows from an instruction's addresses alone. Loops repeat them, so it is kept."""

    place: Footprint
    # Which run of overlapping buffers it lies in.
    region: int
    # The addresses in units of the access's size.
    indices: Array
    bank_conflicts: int


class SharedBuffers:
    """One kernel's buffers."""

    def __init__(self, allocations: Sequence[Allocation], size: int) -> None:
        self.size = size
        self._regions: list[tuple[Allocation, int]] = []
        self.region_count, end = 0, 0
        for allocation in sorted(allocations, key=lambda allocation: allocation.offset):
            if not 0 <= allocation.offset <= size - allocation.size:
                raise SimulationError(
                    f"out of bounds: `{allocation.name}` lies outside the {size} bytes of shared memory",
                    allocation.location,
                )
            self.region_count += allocation.offset >= end
            self._regions.append((allocation, self.region_count - 1))
            end = max(end, allocation.offset + allocation.size)
        self._pattern = lru_cache(maxsize=4096)(self._analyse)

    def pattern(self, starts: Array, size: int, mask: int = 0, rank: int = 0) -> AccessPattern:
        """`starts` are int64 addresses in block `rank`: one for each lane of `mask`, if that is given."""
        return self._pattern(starts.tobytes(), size, mask, rank)

    def label(self, address: int) -> str:
        """Names the mbarrier at an address."""
        for allocation in self._holders(address - BASE, address - BASE + 8):
            index = f"[{(address - BASE - allocation.offset) // 8}]" if allocation.size > 8 else ""
            return f"`{allocation.name}{index}`"
        return f"shared byte {address - BASE}"

    def _holders(self, low: int, high: int) -> dict[Allocation, int]:
        return {a: region for a, region in self._regions if a.offset <= low and high <= a.offset + a.size}

    def _analyse(self, addresses: bytes, size: int, mask: int, rank: int) -> AccessPattern:
        starts = np.frombuffer(addresses, np.int64) - (rank << RANK_SHIFT)
        listed = starts.tolist()
        low, high = min(listed) - BASE, max(listed) - BASE + size
        holders = self._holders(low, high)
        if not holders:
            raise self._out_of_bounds(low, high)
        # Buffers with different lifetimes may share bytes.
        name = " or ".join(f"`{allocation.name}`" for allocation in holders)
        index, remainders = np.divmod(starts, size)
        if remainders.any():
            offset = listed[remainders.argmax()] - BASE
            raise SimulationError(f"misaligned access: {size} bytes of {name} at shared byte {offset}")
        conflicts = _bank_conflicts(listed, size, mask) if mask else 0
        region = next(iter(holders.values()))
        return AccessPattern(Footprint(name, starts, size, size), region, index, conflicts)

    def _out_of_bounds(self, low: int, high: int) -> SimulationError:
        touched = [a for a, _ in self._regions if a.offset < high and low < a.offset + a.size]
        touched = touched or [a for a, _ in self._regions if a.offset <= low][-1:]
        return SimulationError(
            f"out of bounds: shared bytes {low} to {high - 1} are not all in one buffer",
            notes=[
                (f"`{a.name}` has bytes {a.offset} to {a.offset + a.size - 1}:", a.location)
                for a in touched[:3]
            ],
        )


def _bank_conflicts(starts: list[int], size: int, mask: int) -> int:
    """The wavefronts beyond the fewest. One serves 128 bytes: all lanes, half or a quarter of them."""
    unit = max(size, 4)
    width = 128 // unit
    units = {
        (lane // width, start // unit)
        for lane, start in zip(lanes.numbers(mask).tolist(), starts, strict=True)
    }
    deepest: dict[int, int] = {}
    for (phase, _), depth in Counter([(phase, number % width) for phase, number in units]).items():
        deepest[phase] = max(depth, deepest.get(phase, 0))
    return sum(deepest.values()) - len(deepest)


def units_of(data: Array) -> dict[int, Array]:
    """Views of bytes as pieces of each size that one lane can move."""
    return {size: data.view(f"V{size}") for size in UNIT_SIZES}


class SharedMemory:
    def __init__(self, layout: SharedBuffers) -> None:
        self.bytes = np.full(BASE + layout.size + -layout.size % 16, 0xFF, np.uint8)
        self.units = units_of(self.bytes)
        self.shadows = [Shadow("shared") for _ in range(layout.region_count)]


# Global memory: the host's own bytes, reachable only where a tensor of the launch has an element.

_MOST_RUNS = 1 << 25


class GlobalTensor(NamedTuple):
    name: str
    address: int
    shape: tuple[int, ...]
    # In bytes.
    strides: tuple[int, ...]
    itemsize: int
    written: bool

    @property
    def low(self) -> int:
        return self.address + sum(
            min(0, (n - 1) * step) for n, step in zip(self.shape, self.strides, strict=True)
        )

    @property
    def high(self) -> int:
        reach = sum((n - 1) * abs(step) for n, step in zip(self.shape, self.strides, strict=True))
        return self.low + reach + self.itemsize

    def runs(self) -> tuple[Array, int]:
        """The starts and the length of its stretches of consecutive bytes."""
        starts, length = np.array([self.low], np.int64), self.itemsize
        for step, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if step <= length:
                length += (extent - 1) * step
            elif extent * len(starts) > _MOST_RUNS:
                raise SimulationError(f"`{self.name}` has too many separate pieces to simulate")
            else:
                starts = (np.arange(extent)[:, None] * step + starts).ravel()
        return starts, length


class _Coverage:
    """The bytes of some tensors, as sorted and disjoint intervals."""

    def __init__(self, tensors: Sequence[GlobalTensor]) -> None:
        runs = [tensor.runs() for tensor in tensors]
        # An empty interval at the front catches the addresses below all others.
        nothing = np.array([-(1 << 62)])
        starts = np.concatenate([nothing, *(first for first, _ in runs)])
        order = starts.argsort(kind="stable")
        starts = starts[order]
        ends = np.maximum.accumulate(np.concatenate([nothing, *(first + n for first, n in runs)])[order])
        gaps = starts[1:] > ends[:-1]
        self._starts, self._ends = starts[1:][gaps], ends[np.append(gaps, True)]

    def misses(self, starts: Array, size: int) -> Array:
        ends = self._ends.take(self._starts.searchsorted(starts, "right"))
        return (starts > ends - size) | (starts < 0)


class AliasGroup:
    """Tensors whose spans overlap. Only those that something may write need a history."""

    def __init__(self, tensors: Sequence[GlobalTensor]) -> None:
        self.tensors = tensors
        self.name = " or ".join(f"`{tensor.name}`" for tensor in tensors)
        self.base = tensors[0].low // 16 * 16
        length = max(tensor.high for tensor in tensors) - self.base
        data = (ctypes.c_uint8 * (length + -length % 16)).from_address(self.base)
        self.units = units_of(np.frombuffer(memoryview(data), np.uint8))
        written = [tensor for tensor in tensors if tensor.written]
        self.readable, self.writable = _Coverage(tensors), _Coverage(written)
        self.shadow = Shadow("global") if written else None

    def index(self, starts: Array, unit: int) -> Array:
        return (starts - self.base) // unit


class GlobalMemory:
    def __init__(self, tensors: Sequence[GlobalTensor]) -> None:
        self._tensors = sorted(
            (tensor for tensor in tensors if all(tensor.shape)), key=lambda tensor: tensor.low
        )
        groups: list[list[GlobalTensor]] = []
        for tensor in self._tensors:
            if groups and tensor.low < max(other.high for other in groups[-1]):
                groups[-1].append(tensor)
            else:
                groups.append([tensor])
        self._regions = [AliasGroup(group) for group in groups]
        self._lows = [group[0].low for group in groups]

    def locate(self, starts: Array, size: int, alignment: int, writing: bool) -> AliasGroup:
        """The region that holds `size` bytes at each start. One instruction stays within one region."""
        if not self._regions:
            raise SimulationError("out of bounds: global memory is accessed, but every tensor is empty")
        region = self._regions[bisect_right(self._lows, int(starts[0])) - 1]
        misses = (region.writable if writing else region.readable).misses(starts, size)
        if misses.any():
            address = starts[misses.argmax(), None]
            if not region.readable.misses(address, size)[0]:
                raise SimulationError(f"out of bounds: a write {self._describe(address)}, which is read-only")
            verb = "write" if writing else "read"
            raise SimulationError(f"out of bounds: a {verb} of {size} bytes {self._describe(address)}")
        if np.bitwise_or.reduce(starts) & alignment - 1:
            address = starts[(starts % alignment).argmax(), None]
            raise SimulationError(f"misaligned access: {alignment} bytes {self._describe(address)}")
        return region

    def _describe(self, addresses: Array) -> str:
        address = int(addresses[0])
        tensor = min(
            self._tensors, key=lambda tensor: max(tensor.low - address, address - tensor.high + 1, 0)
        )
        strides = tuple(stride // tensor.itemsize for stride in tensor.strides)
        return (
            f"at byte {address - tensor.address} of `{tensor.name}` (shape {tensor.shape}, strides {strides})"
        )


# Tensor memory: 128 lanes of 512 columns, its allocator, and the fences that hand it between warps.

LANES, COLUMNS = 128, 512
# Every instruction covers whole bands of this many lanes, so the history is kept by band.
BAND = 16


class _TensorShadow(Shadow):
    def check(self, earlier: Access, access: Access, place: Footprint) -> None:
        warp = access.warp
        if isinstance(earlier.statement, machine.Tcgen05Mma | machine.Tcgen05Copy):
            # A thread's products into one accumulator run in order, as do they and its copies of scales.
            if earlier.agent == access.agent:
                return
            handover = earlier.marks
        elif earlier.marks and earlier.warp is warp:
            return
        else:
            handover = [(earlier.warp.tensor_fence, time) for _, time in earlier.marks]
        if any(warp.tensor_view.get(source, 0) >= time for source, time in handover):
            return
        if not earlier.is_over(warp.clock.done):
            raise access.race(earlier, place.name)
        if isinstance(access.statement, machine.TmemFree):
            return
        if any(warp.clock.done.get(source, 0) >= time for source, time in handover):
            remedy = "call T.tcgen05_after_thread_sync() between the wait and this access"
        else:
            remedy = (
                "the earlier warp must call T.tcgen05_before_thread_sync() after its wait, and then arrive"
            )
        raise access.conflict(earlier, "missing tcgen05 fence", place.name, remedy)

    def _check_overwrite(
        self, earlier: Iterable[Access], access: Access, place: Footprint, unchanged: Callable[[], int] | None
    ) -> None:
        for other in earlier:
            self.check(other, access, place)

    def _check_proxy(self, earlier: Access, access: Access, place: Footprint) -> None:
        """Tensor memory has no proxies."""


class _Grant(NamedTuple):
    columns: int
    access: Access


class TensorMemory:
    def __init__(self, buffers: Sequence[machine.Allocation]) -> None:
        self.shadow = _TensorShadow("tensor")
        self.relinquished = False
        self.sleepers: list[WarpContext] = []
        self._buffers = buffers
        self._grants: dict[int, _Grant] = {}
        self._largest_allowed = COLUMNS

    @cached_property
    def cells(self) -> Array:
        return np.full((LANES, COLUMNS), 0xFFFFFFFF, np.uint32)

    def allocate(self, columns: int, access: Access) -> int | None:
        """The first column of a new allocation, or None until there is room."""
        if self.relinquished:
            raise SimulationError("tensor memory is allocated after the right to do so was relinquished")
        if columns not in (32, 64, 128, 256, 512) or columns > self._largest_allowed:
            raise SimulationError(
                f"{columns} columns of tensor memory cannot be allocated: it takes a power of two from 32 "
                f"to {self._largest_allowed}, and no more than any earlier allocation"
            )
        # From the top, so that a kernel which takes its base to be zero fails.
        for base in range(COLUMNS - columns, -1, -columns):
            if all(base + columns <= at or at + grant.columns <= base for at, grant in self._grants.items()):
                self._grants[base] = _Grant(columns, access)
                self._largest_allowed = columns
                return base
        return None

    def free(self, base: int, columns: int, access: Access) -> None:
        if base not in self._grants or self._grants[base].columns != columns:
            raise SimulationError(
                f"{columns} columns of tensor memory at {base:#x} are freed, but not allocated"
            )
        place = _place("tensor memory", range(LANES // BAND), base, columns)
        self.shadow.write(place, access)
        self.shadow.forget(place)
        del self._grants[base]

    def check_freed(self, block: str) -> None:
        for grant in self._grants.values():
            raise SimulationError(
                f"leak: {block} exits without freeing these {grant.columns} columns of tensor memory",
                grant.access.statement.location,
            )

    def locate(self, access: Access, bands: Iterable[int], column: int, count: int) -> Footprint:
        for base, grant in self._grants.items():
            if base <= column and column + count <= base + grant.columns:
                if grant.access.warp is not access.warp and not grant.access.is_over(access.warp.clock.done):
                    raise access.race(grant.access, "the allocation of tensor memory")
                return _place(self._name(column - base, count), bands, column, count)
        raise SimulationError(
            f"out of bounds: tensor-memory columns {column} to {column + count - 1} are not in one allocation"
        )

    def _name(self, offset: int, count: int) -> str:
        names = [f"`{b.name}`" for b in self._buffers if b.offset <= offset <= b.offset + b.size - count]
        if self._buffers and not names:
            raise SimulationError(
                f"out of bounds: tensor-memory columns {offset} to {offset + count - 1} are in no one buffer",
                notes=[
                    (f"`{b.name}` has columns {b.offset} to {b.offset + b.size - 1}:", b.location)
                    for b in self._buffers
                ],
            )
        return " or ".join(names) or "tensor memory"


def _place(name: str, bands: Iterable[int], column: int, count: int) -> Footprint:
    return Footprint(name, np.array([band * COLUMNS + column for band in bands]), count, math.gcd(column, 16))
