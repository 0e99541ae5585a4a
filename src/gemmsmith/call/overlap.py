"""Whether views share memory. NumPy answers from addresses and strides, without touching the memory."""

from __future__ import annotations

import itertools
import mmap
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.numpy import address_of, window
from gemmsmith.core.dtypes import uint8
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU, View

# The exact question is NP-hard. After this many tries the answer is "yes", which is the safe one.
_EFFORT = 10_000
# Interleaved views are told apart by this many of their commonest strides.
_PERIODS = 4


def overlap(x: View, y: View) -> bool:
    return bool(np.may_share_memory(window(x.stored), window(y.stored), _EFFORT))  # type: ignore[arg-type]


def overlapping_pair(views: Sequence[View], written: int) -> tuple[int, int] | None:
    """The places of two that overlap, of which one is among the first `written`. No view is empty.

    Views are first sorted into heaps that cannot touch, so the slices of one array take n log n steps.
    """
    heaps = [list(range(len(views)))]
    while heaps:
        heap = heaps.pop()
        if len(heap) < 2 or min(heap) >= written:
            continue
        parts = next((parts for parts in _partitions(views, heap) if len(parts) > 1), None)
        if parts is not None:
            heaps += parts
            continue
        # Of the earlier ones, those that are written and the others.
        reaching: tuple[list[tuple[int, int]], ...] = [], []
        for start, end, place in sorted((*_extent(views[place]), place) for place in heap):
            is_read = place >= written
            for earlier in reaching[: 2 - is_read]:
                earlier[:] = [each for each in earlier if each[0] > start]
                for _, other in earlier:
                    if overlap(views[other], views[place]):
                        return min(other, place), max(other, place)
            reaching[is_read].append((end, place))
    return None


def refuse_overlap(outs: Mapping[int, View]) -> None:
    """Raises if two results overlap. They are given by their places in `out`, and none is empty."""
    if (pair := overlapping_pair(list(outs.values()), len(outs))) is not None:
        first, second = sorted(list(outs)[place] for place in pair)
        raise ArgumentError(f"out[{first}] overlaps out[{second}]")


def _partitions(views: Sequence[View], heap: list[int]) -> Iterator[list[list[int]]]:
    """By their addresses, and then by those modulo a stride, which separates the columns of a matrix."""
    yield _touching([(*_extent(views[place]), place) for place in heap])
    steps = Counter(
        abs(step) * views[place].dtype.itemsize
        for place in heap
        for size, step in zip(views[place].shape, views[place].strides, strict=True)
        if size > 1 and abs(step) > 1
    )
    for period, _ in steps.most_common(_PERIODS):
        arcs = []
        for place in heap:
            start, end = _extent(views[place], period)
            start, end = start % period, start % period + end - start
            arcs += [(start, end, place), *[(0, end - period, place)] * (end > period)]
        parts = _touching(arcs)
        if len(parts) > 1 and any(end > period for _, end, _ in arcs):
            parts[0] = list({*parts[0], *parts.pop()})
        yield [list(set(part)) for part in parts]


def _extent(view: View, period: int = 0) -> tuple[int, int]:
    """Its first address and the one after its last, without the axes that move by whole periods."""
    view = view.stored
    if period:
        strides = tuple(step if step * view.dtype.itemsize % period else 0 for step in view.strides)
        view = view._replace(strides=strides)
    low, high = view.span
    return view.address + low, view.address + high


def _touching(intervals: list[tuple[int, int, int]]) -> list[list[int]]:
    """The labels of the intervals in each connected stretch."""
    groups: list[list[int]] = []
    reach = 0
    for start, end, label in sorted(intervals):
        if not groups or start >= reach:
            groups.append([])
        groups[-1].append(label)
        reach = max(reach, end)
    return groups


def mapped_twice(outs: Sequence[View], inputs: Iterable[View]) -> set[int]:
    """The places of the results that may share bytes of a file with an array in another `np.memmap` of it."""
    # By a file's size and then its identity: a map's number, a result's place, and the view at its offset.
    files: dict[int, dict[object, list[tuple[int, int | None, View]]]] = {}
    # An update in place needs no copy.
    written = {view[:4] for view in outs}
    for place, view in [*enumerate(outs), *((None, x) for x in inputs if x[:4] not in written)]:
        if (mapped := _map_under(view)) is not None and 0 not in view.shape:
            in_file = view._replace(address=view.address - address_of(mapped) + mapped.offset + mmap.PAGESIZE)
            alike = files.setdefault(cast(mmap.mmap, mapped.base).size(), {})
            alike.setdefault(_identity(mapped), []).append((id(mapped), place, in_file))
    found: set[int] = set()
    for alike in files.values():
        # A file that has no name, or has lost it, may be any of its size.
        for arrays in [[*itertools.chain(*alike.values())]] if None in alike else alike.values():
            results = {place: view for _, place, view in arrays if place is not None}
            views = [*results.values(), *(view for _, place, view in arrays if place is None)]
            if len({number for number, *_ in arrays}) > 1 and overlapping_pair(views, len(results)):
                found.update(results)
    return found


def _map_under(view: View) -> np.memmap[Any, Any] | None:
    array = view.owner
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def _identity(mapped: np.memmap[Any, Any]) -> tuple[int, int] | None:
    try:
        status = os.stat(mapped.filename or "")
    except OSError:
        return None
    return status.st_dev, status.st_ino


def octets(array: NDArray[Any]) -> View:
    """The bytes of a NumPy array, whatever their alignment and order."""
    return View(address_of(array), (*array.shape, array.itemsize), (*array.strides, 1), uint8, CPU)


def distances_in_reach(source: View, out: View) -> tuple[int, int]:
    """The open interval of `out.address - source.address` outside which the two cannot overlap."""
    (source_low, source_high), (out_low, out_high) = source.span, out.span
    return (source_low - out_high, source_high - out_low) if source_high and out_high else (0, 0)


def check_distinct(out: View) -> None:
    if overlaps_itself(out):
        raise ArgumentError(f"out overlaps itself (shape {out.shape}, strides {out.strides})")


def overlaps_itself(view: View) -> bool:
    if 0 in view.shape:
        return False
    axes = sorted((abs(step), size) for size, step in zip(view.shape, view.strides, strict=True) if size > 1)
    reach = 0
    for count, (step, size) in enumerate(axes):
        if step <= reach:
            # This axis interleaves with the finer ones, so compare its first slice with the others.
            strides, shape = zip(*axes[:count], (step, size - 1), strict=True)
            others = view._replace(
                address=view.address + step * view.dtype.itemsize, shape=shape, strides=strides
            )
            if overlap(view._replace(shape=shape[:-1], strides=strides[:-1]), others):
                return True
        reach += step * (size - 1)
    return False
