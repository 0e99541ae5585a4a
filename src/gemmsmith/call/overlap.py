"""Whether views share memory. NumPy answers from addresses and strides, without touching the memory."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gemmsmith.arrays.numpy import address_of, window
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import View

# The exact question is NP-hard. After this many tries the answer is "yes", which is the safe one.
_EFFORT = 10_000
# Interleaved views are told apart by this many of their commonest strides.
_PERIODS = 4


def overlap(x: View, y: View) -> bool:
    return bool(np.may_share_memory(window(x.stored), window(y.stored), _EFFORT))  # type: ignore[arg-type]


def overlap_in_file(x: View, y: View) -> bool:
    """Whether they reach the same bytes of a file through two `np.memmap` objects, at two addresses."""
    first, second = _map_under(x), _map_under(y)
    if first is None or second is None or first is second:
        return False
    # A file that has no name, or has lost it, may be any.
    with suppress(OSError):
        if first.filename and second.filename and not os.path.samefile(first.filename, second.filename):
            return False
    shift = address_of(first) - first.offset - (address_of(second) - second.offset)
    return overlap(x, y._replace(address=y.address + shift))


def _map_under(view: View) -> np.memmap[Any, Any] | None:
    array = view.owner
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.base is not None else None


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
