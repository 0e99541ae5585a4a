"""`Kernel.report`: where a kernel's buffers went, what resources it takes, and what its lines issue."""

from __future__ import annotations

import contextlib
import io
import linecache
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.compiler.desugar import counters, is_temporary
from gemmsmith.compiler.layouts.fragment import FragmentLayout
from gemmsmith.compiler.layouts.shared import SharedLayout
from gemmsmith.core.errors import ArgumentError, UnavailableError
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.location import Location
from gemmsmith.core.targets import TARGETS
from gemmsmith.ir import machine, tile
from gemmsmith.ir.evaluate import tabulate
from gemmsmith.ir.text import show
from gemmsmith.runtime import nvrtc

# One layout, as a table and as a picture.

_MOST_SHOWN = 16
_MOST_LABELLED = 2048


@dataclass(frozen=True)
class LayoutMap:
    """Where each element of a tile is. It prints as a table of its corner; index it for another part."""

    name: str
    # What `holders` and `places` are: "thread" and "slot" for a fragment, "bank" and "byte" in shared memory.
    kinds: tuple[str, str]
    # With the tile's shape. Threads count from the first of their team, and of several copies the first
    # shows.
    holders: NDArray[np.int64]
    places: NDArray[np.int64]

    def __getitem__(self, key: Any) -> LayoutMap:
        return LayoutMap(self.name, self.kinds, np.asarray(self.holders[key]), np.asarray(self.places[key]))

    def __str__(self) -> str:
        cells = self._cells()
        shown = cells[:_MOST_SHOWN, :_MOST_SHOWN]
        corner = "" if shown.shape == cells.shape else ", in its first {}x{}".format(*shown.shape)
        width = max(map(len, shown.flat))
        rows = (" ".join(cell.rjust(width) for cell in row) for row in shown)
        return "\n".join([f"{self.name}: {':'.join(self.kinds)} of each element{corner}", *rows])

    def draw(self, path: str | Path) -> None:
        """Writes a picture with a colour for each thread or bank. The suffix of `path` gives its format."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise UnavailableError("drawing needs Matplotlib: pip install 'gemmsmith[plot]'") from None
        cells = self._cells()
        (rows, columns), is_labelled = cells.shape, cells.size <= _MOST_LABELLED
        inches = 0.45 if is_labelled else 12 / max(rows, columns)
        figure = Figure((columns * inches + 1.5, rows * inches * 0.6 + 1), layout="constrained")
        axes = figure.subplots()
        axes.imshow(
            self.holders.reshape(cells.shape) % 20,
            "tab20",
            aspect="auto",
            vmin=0,
            vmax=19,
            interpolation="none",
        )
        for (row, column), cell in np.ndenumerate(cells) if is_labelled else ():
            axes.text(column, row, cell, ha="center", va="center", fontsize=7)
        axes.set_title(f"{self.name}: {':'.join(self.kinds)}", parse_math=False)
        figure.savefig(path)

    def _cells(self) -> NDArray[Any]:
        """Leading axes lie one below another."""
        texts = [
            f"{holder}:{place}" for holder, place in zip(self.holders.flat, self.places.flat, strict=True)
        ]
        return np.array(texts).reshape(-1, (1, *self.holders.shape)[-1])


def _in_registers(buffer: tile.Buffer, layout: FragmentLayout) -> LayoutMap:
    ranks, slots = np.nonzero(layout.held.T)
    flat = np.ravel_multi_index(tuple(layout.indices[slots, ranks].T), layout.shape)
    first = np.unique(flat, return_index=True)[1]
    return LayoutMap(
        buffer.name,
        ("thread", "slot"),
        ranks[first].reshape(layout.shape),
        slots[first].reshape(layout.shape),
    )


def _in_shared_memory(buffer: tile.Buffer, layout: SharedLayout) -> LayoutMap:
    position = counters(buffer.extents)
    table = tabulate(
        layout.offset(buffer, position), dict(zip(position, np.indices(buffer.extents), strict=True))
    )
    offsets = np.broadcast_to(np.asarray(table, np.int64), buffer.extents)
    return LayoutMap(buffer.name, ("bank", "byte"), offsets // 4 % 32, offsets)


# The report.

_HOMES = {"fragment": "registers", "local": "registers", "tmem": "tensor memory", "barrier": "shared"}


@dataclass(frozen=True)
class BufferReport:
    """Where one buffer lives. A pipeline's stages are a leading axis of its shape."""

    name: str
    # "global", "shared", "registers" or "tensor memory".
    home: str
    dtype: str
    shape: str
    description: str
    _placement: machine.Placement

    @cached_property
    def layout(self) -> LayoutMap:
        buffer, layout = self._placement.buffer, self._placement.layout
        if isinstance(layout, FragmentLayout):
            return _in_registers(buffer, layout)
        if isinstance(layout, SharedLayout):
            return _in_shared_memory(buffer, layout)
        raise ArgumentError(
            f"`{self.name}` is neither a fragment nor a shared tile, so it has no layout to show"
        )


@dataclass(frozen=True)
class LaunchReport:
    """One `T.Kernel`. What only NVRTC knows is None without it."""

    name: str
    target: str
    # With any that the compiler has added to load tiles.
    threads: int
    shared_bytes: int
    # Of each thread.
    registers: int | None
    spill_bytes: int | None
    # How many blocks fit on a multiprocessor, and what keeps more off it.
    resident_blocks: int
    limited_by: str
    # The share of a multiprocessor's threads that those blocks fill.
    occupancy: float
    buffers: Mapping[str, BufferReport]
    # What each source line issued in the simulator, by PTX mnemonic, and its extra wavefronts.
    instructions: Mapping[Location, Counter[str]]
    bank_conflicts: Mapping[Location, int]

    def __str__(self) -> str:
        registers = "registers unknown without NVRTC"
        if self.registers is not None:
            registers = f"{self.registers} registers, {self.spill_bytes} bytes of spills"
        parts = [
            f"{self.name} for {self.target}: {self.threads} threads, {registers}, {self.shared_bytes} "
            "bytes of shared memory\n"
            f"occupancy {self.occupancy:.0%}: {self.resident_blocks} blocks on a multiprocessor, limited "
            f"by {self.limited_by}",
            _table(
                ("buffer", "lives in", "type", "shape", "layout"),
                ((b.name, b.home, b.dtype, b.shape, b.description) for b in self.buffers.values()),
            ),
        ]
        if self.instructions:
            parts.append(
                _table(
                    ("line", "source", "bank conflicts", "instructions"), map(self._row, self.instructions)
                )
            )
        return "\n\n".join(parts)

    def _row(self, at: Location) -> tuple[str, ...]:
        counts = ", ".join(f"{count} {name}" for name, count in self.instructions[at].most_common())
        source = linecache.getline(at.file, at.line).strip()[:48]
        return f"{Path(at.file).name}:{at.line}", source, str(self.bank_conflicts.get(at, 0)), counts


@dataclass(frozen=True)
class Report:
    """What `Kernel.report` gives. With one `T.Kernel`, it also has the attributes of that launch."""

    launches: tuple[LaunchReport, ...]

    def __getattr__(self, name: str) -> Any:
        if name not in LaunchReport.__dataclass_fields__:
            raise AttributeError(f"a report has no attribute {name!r}")
        if len(self.launches) > 1:
            raise AttributeError(
                f"each of the {len(self.launches)} kernels has its own {name}: use `launches`"
            )
        return getattr(self.launches[0], name)

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.launches))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    # Imported here, since importing the library must stay quick.
    from rich.console import Console
    from rich.table import Table

    table, text = Table(*head, box=None, pad_edge=False), io.StringIO()
    for row in rows:
        table.add_row(*("".join(filter(str.isprintable, cell)) for cell in row))
    Console(file=text, width=160, color_system=None, markup=False, emoji=False, force_jupyter=False).print(
        table
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def report_on(kernel: machine.Kernel, by_line: Mapping[Location, Counter[str]]) -> LaunchReport:
    signature, built = kernel.signature, None
    with contextlib.suppress(UnavailableError):
        built = nvrtc.build(print_kernel(kernel), signature.target)
    limits = _resident_limits(kernel, built.registers if built else 0)
    limit = min(limits, key=limits.__getitem__)
    counts = {
        at: Counter(by_line[at]) for at in sorted(by_line, key=lambda at: (at.file, at.line)) if by_line[at]
    }
    conflicts = {at: count for at, own in counts.items() if (count := own.pop("shared.bank_conflicts", 0))}
    placements = [placement for placement in kernel.placements if not is_temporary(placement.buffer)]
    buffers: dict[str, BufferReport] = {}
    for placement in placements:
        buffer = placement.buffer
        home, shape = _HOMES.get(buffer.scope, buffer.scope), show(buffer.shape)
        entry = BufferReport(
            buffer.name, home, buffer.dtype.name, shape, _described(kernel, placement), placement
        )
        # A buffer with stages in one loop and none in another is two.
        buffers[f"{buffer.name} {len(buffers)}" if buffer.name in buffers else buffer.name] = entry
    return LaunchReport(
        *(signature.name, signature.target, signature.threads, signature.launch_shared_bytes),
        *(built.registers if built else None, built.spill_bytes if built else None),
        resident_blocks=limits[limit],
        limited_by=limit,
        occupancy=limits[limit] * signature.threads / _capacity(signature.target)[0],
        buffers=buffers,
        instructions=counts,
        bank_conflicts=conflicts,
    )


def _capacity(target: str) -> tuple[int, int]:
    """The threads and the blocks that a multiprocessor holds, from the CUDA programming guide."""
    return {"sm_86": (1536, 16), "sm_89": (1536, 24), "sm_120": (1536, 24)}.get(target, (2048, 32))


def _resident_limits(kernel: machine.Kernel, registers: int) -> dict[str, int]:
    signature = kernel.signature
    warps, (threads, blocks) = ceildiv(signature.threads, 32), _capacity(signature.target)
    limits = {"threads": threads // 32 // warps, "the number of blocks": blocks}
    # The driver keeps 1024 bytes for each block. Each of four register files has 512 registers a lane.
    limits["shared memory"] = (TARGETS[signature.target].shared_limit + 1024) // (
        round_up(signature.launch_shared_bytes, 128) + 1024
    )
    if registers:
        limits["registers"] = 4 * (512 // round_up(registers, 8)) // warps
    if columns := sum(span.size for span in kernel.tensor_memory):
        limits["tensor memory"] = 512 >> (columns - 1).bit_length()
    return limits


def _described(kernel: machine.Kernel, placement: machine.Placement) -> str:
    buffer, layout = placement.buffer, placement.layout
    if buffer.scope == "global":
        return f"strides {show(buffer.strides)}"
    if isinstance(layout, FragmentLayout):
        copies = math.prod(digit.size for digit in layout.digits if digit.axis is None)
        shared = f", each held by {copies} threads" * (copies > 1)
        return (
            f"{layout.threads} threads with {len(layout.slots)} elements in "
            f"{ceildiv(placement.register_bytes, 4)} registers{shared}"
        )
    if buffer.scope == "local":
        return f"each thread's own, {placement.register_bytes} bytes"
    spans = kernel.tensor_memory if buffer.scope == "tmem" else kernel.shared
    span = next(
        (span for span in spans if (span.name, span.location) == (buffer.name, buffer.location)), None
    )
    unit = "columns" if buffer.scope == "tmem" else "bytes"
    words = [] if span is None else [f"{unit} {span.offset} to {span.offset + span.size - 1}"]
    if isinstance(layout, SharedLayout):
        unswizzled = "16-byte panels" if layout.width else "row-major"
        words.append(f"{layout.swizzle}-byte swizzle" if layout.swizzle else unswizzled)
    if buffer.arrivals:
        words.append(f"mbarriers for {' or '.join(map(str, sorted(set(buffer.arrivals))))} arrivals")
    if buffer.moved is not None:
        words.append(f"a fragment, moved because line {buffer.moved[0].line} {buffer.moved[1]}")
    return "; ".join(words)
