"""The GPU's passes over tensors with any number of axes: the permuting copy, and the direct contraction."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmsmith.backends import roofline
from gemmsmith.backends.tile.arguments import epilogue_arguments, epilogue_spec, loose_spec
from gemmsmith.backends.tile.copy import merged
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.normalise import Axis, alignment_of, merge_axes
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.view import View, dense_strides
from gemmsmith.kernels.spec import CONTRACTION_THREADS, DirectSpec, PermuteSpec, TensorSpec
from gemmsmith.planner.builder import CACHE_LINE, Builder, KernelArguments, Tensor
from gemmsmith.planner.steps import Kernel, Ref
from gemmsmith.runtime.gpu import Gpu

_SECTOR, _WARP = 32, 32
# Counts and offsets below this leave 32-bit integers room for a tile's overhang.
_NARROW_LIMIT = 1 << 29
# A side's axes are padded to a multiple of this, so that few kernels serve every permutation.
_RANK_STEP = 3
# A side this long wastes little in its last tile.
_LONG_SIDE = 1024
# The threads that keep one SM's share of memory busy.
_THREADS_PER_SM = 1024
_BLOCKS_PER_SM = 2
# A float32 chain of this many terms is still about as accurate as a pairwise sum.
_LONGEST_CHAIN, _MOST_PARTS = 512, 65535
# In microseconds: a kernel that waits for memory once, each further wait, and the part that nothing hides.
_LAUNCH, _WAIT, _EXPOSED_WAIT = 1.2, 0.55, 0.16
# For each SM and microsecond: the instructions that warps issue, their passes through L1, and bytes from L2.
_ISSUES, _LINES, _L2_BYTES = 5000, 1600, 38_000
# What a block can count on in L1, and what an SM has.
_L1_BYTES, _WHOLE_L1_BYTES, _RESIDENT_BLOCKS = 1 << 16, 1 << 18, 5
# The instructions of a thread in any case, of a division, of one axis of an address, and of an access.
_THREAD, _DIVIDING, _INDEXING, _ACCESS = 20, 6, 4, 5
# An estimate follows a thread's terms this far, to see which sectors it comes back to.
_TURNS_SEEN = 8
# The share of the memory's speed that a permutation reaches, by whether it transposes.
_PERMUTING = {False: 0.92, True: 0.8}


def permute(plan: Builder, source: View, target: View, note: str) -> None:
    """Copies the bits of the buffer "a" to "out"."""
    item, views = source.dtype.itemsize, (source, target)
    axes = merge_axes([Axis(size, tuple(x.strides[n] for x in views)) for n, size in enumerate(source.shape)])
    # In bytes, with an element's own bytes as the innermost axis.
    axes = [Axis(size, tuple(item * step for step in steps)) for size, steps in axes]
    together = axes.pop().size * item if axes and axes[-1].strides == (item, item) else item
    steps = (step for axis in axes for step in axis.strides)
    unit = math.gcd(together, *(alignment_of(x.address) for x in views), *steps)
    axes = [Axis(size, tuple(step // unit for step in steps)) for size, steps in axes]
    axes += [Axis(together // unit, (1, 1))] * (together > unit or not axes)

    rows, columns = _sides(axes)
    down, across = (abs(side[-1].strides[0]) * unit if side else math.inf for side in (rows, columns))
    transposes = together < _SECTOR and down < max(across, _SECTOR)
    # A small copy takes small tiles, so that every SM has some.
    filling = _count(axes) // (CONTRACTION_THREADS * _BLOCKS_PER_SM * plan.gpu.multiprocessors)
    units = CONTRACTION_THREADS * min(64 // unit, 16 if filling >= 16 else 4 if filling >= 4 else 1)
    longest = [1 << (_count(side) - 1).bit_length() for side in (rows, columns)]
    width = min(max(math.isqrt(units), units // longest[0]), max(longest[1], 2), _LONG_SIDE)
    width = 1 << width.bit_length() - 1
    height = min(units // width, _LONG_SIDE)
    word = dtypes.named(f"uint{8 * min(unit, 4)}")
    spans, words = [x.span for x in views], unit // word.itemsize
    is_wide = max(_count(axes), *((high - low) // unit for low, high in spans)) >= _NARROW_LIMIT

    arguments: dict[str, Tensor | int] = {}
    for name, buffer, (low, high) in zip(("source", "target"), ("a", "out"), spans, strict=True):
        plan.alias(name, Ref(buffer, low))
        arguments[name] = Tensor(name, ((high - low) // unit, words), (words, 1), word)
        arguments[f"{name}_origin"] = -low // unit
    ranks = [round_up(max(len(side), 1), _RANK_STEP) for side in (rows, columns)]
    for name, side, rank in zip(("row", "column"), (rows, columns), ranks, strict=True):
        for number, (size, strides) in enumerate([*side, *[Axis(1, (0, 0))] * (rank - len(side))]):
            fields = (f"{name}_{what}{number}" for what in ("size", "source", "target"))
            arguments |= zip(fields, (size, *strides), strict=True)
    spec = PermuteSpec(word, words, (height, width), (ranks[0], ranks[1]), transposes, is_wide)
    time = _LAUNCH + roofline.memory_microseconds(2 * unit * _count(axes), plan.gpu) / _PERMUTING[transposes]
    plan.launch("permute", Kernel("contraction:permute", (spec,)), arguments, time, copies=[note])


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _sides(axes: Sequence[Axis]) -> tuple[list[Axis], list[Axis]]:
    """The rows and columns of a permutation, outermost first. The shorter side claims its next axis."""
    rows: list[Axis] = []
    columns = [axes[-1]]
    by_target, by_source = list(axes[:-1]), sorted(axes[:-1], key=lambda axis: -abs(axis.strides[0]))
    while by_source and by_target[-1] not in rows and _count(columns) < _LONG_SIDE:
        if _count(rows) < _count(columns):
            rows.insert(0, by_source.pop())
        else:
            columns.insert(0, by_target.pop())
            by_source.remove(columns[0])
    return [*by_source, *rows], columns


class _Sharing(NamedTuple):
    """How threads share out a direct contraction."""

    along_sum: bool
    run: int
    is_vector: bool
    run_axis: int = -1
    lanes: int = 1
    depth: int = 1
    steps: int = 1
    parts: int = 1

    def counts(self, shape: Sequence[int], summed: Sequence[Axis]) -> list[list[int]]:
        """The lengths of the kept axes and of the summed ones, where that of the runs counts runs."""
        counts = [list(shape), [axis.size for axis in summed]]
        counts[self.along_sum][self.run_axis] = ceildiv(counts[self.along_sum][self.run_axis], self.run)
        return counts


def contract(plan: Builder, problem: Problem, factors: int, summed: Sequence[Axis]) -> None:
    """Sums products of the first `factors` of `a` and `b` over `summed`, which has their strides.

    The problem has the kept axes and the epilogue, and a K of one.
    """
    a, b = replace(problem.a, column_stride=0), replace(problem.b, row_stride=0)
    flat, read = merged(problem, (a, b)[:factors], lambda rank: max(rank, 2))
    batch, shape = flat.batch, flat.result_shape
    sharing = _shared(flat, read, summed, plan.gpu)
    if sharing.parts == 1:
        _launch(plan, flat, read, summed, sharing)
        return
    *steps, row, column = dense_strides((sharing.parts, *shape))
    plan.array("partials", (sharing.parts, *shape), flat.accumulator)
    partials = Operand(flat.accumulator, tuple(steps), row, column, name="partials")
    sums = replace(flat.summed_into(partials), batch=(sharing.parts, *batch), scalar_type=flat.accumulator)
    _launch(plan, sums, read, summed, sharing)
    read, summed = [replace(partials, batch_strides=tuple(steps[1:]))], [Axis(sharing.parts, (steps[0],))]
    _launch(plan, flat, read, summed, _shared(flat, read, summed, plan.gpu, most_parts=1))


def _followed(
    shape: Sequence[int], read: Sequence[Operand], summed: Sequence[Axis], along_sum: bool
) -> list[Tensor]:
    """The factors, with the axis that threads follow last."""
    tensors = []
    for place, each in enumerate(read):
        halves = (list(zip(shape, each.strides, strict=True)), [(x.size, x.strides[place]) for x in summed])
        sizes, strides = zip(
            *(axis for half in halves[:: 1 if along_sum else -1] for axis in half), strict=True
        )
        tensors.append(Tensor(each.name, sizes, strides, each.dtype))
    return tensors


def _is_aligned(strides: Sequence[int], operand: Operand, run: int) -> bool:
    size = min(run * operand.dtype.itemsize, MAX_ALIGNMENT)
    steps = (step * operand.dtype.itemsize for step in strides[:-1])
    return strides[-1] == 1 and math.gcd(operand.alignment, *steps) % size == 0


def _shared(
    problem: Problem, read: Sequence[Operand], summed: Sequence[Axis], gpu: Gpu, most_parts: int = _MOST_PARTS
) -> _Sharing:
    """The one with the lowest estimate."""

    def microseconds(sharing: _Sharing) -> float:
        adding = _LAUNCH + _WAIT * ceildiv(sharing.parts, 4 * _WARP)
        return _microseconds(problem, read, summed, sharing, gpu) + adding * (sharing.parts > 1)

    found = [
        sharing
        for along_sum in ((True, False) if summed else (False,))
        for runs in _runs(problem, read, summed, along_sum)
        for sharing in _sharings(problem.result_shape, summed, runs, gpu, most_parts)
    ]
    return min(dict.fromkeys(found), key=microseconds)


def _runs(
    problem: Problem, read: Sequence[Operand], summed: Sequence[Axis], along_sum: bool
) -> list[_Sharing]:
    """The runs that are worth weighing."""
    tensors = _followed(problem.result_shape, read, summed, along_sum)
    length = summed[-1].size if along_sum else problem.n
    streams = [(x.strides, each) for x, each in zip(tensors, read, strict=True)]
    streams += [(problem.out.strides, problem.out)] * (not along_sum)
    streams = [(strides, each) for strides, each in streams if strides[-1] == 1 and not each.dtype.is_complex]
    widest = MAX_ALIGNMENT // min((each.dtype.itemsize for _, each in streams), default=MAX_ALIGNMENT)
    vectors = [
        _Sharing(along_sum, run, True)
        for run in (8, 4, 2)
        if run <= widest and length % run == 0 and all(_is_aligned(*each, run) for each in streams)
    ]
    # Runs along a short last axis would leave a warp's accesses in pieces.
    lengths = {-1: length} | ({} if along_sum or length >= _LONG_SIDE else {0: problem.result_shape[0]})
    spaced = [
        [_Sharing(along_sum, run, False, axis) for run in (4, 3, 2) if round_up(size, run) <= 1.2 * size][:1]
        for axis, size in lengths.items()
    ]
    return [_Sharing(along_sum, 1, False), *vectors[:1], *itertools.chain(*spaced)]


def _sharings(
    shape: Sequence[int], summed: Sequence[Axis], runs: _Sharing, gpu: Gpu, most_parts: int
) -> Iterator[_Sharing]:
    """With the lanes that fill the GPU, and along a sum also with those that read whole sectors or lines."""
    results, terms = map(math.prod, runs.counts(shape, summed))
    enough = gpu.multiprocessors * _THREADS_PER_SM
    filling = max(min(ceildiv(enough, results), terms // 2), ceildiv(terms, _LONGEST_CHAIN), 1)
    for least, groups in ((1, 1), (8, 1), (_WARP, 1)) if runs.along_sum else ((1, 8), (1, _WARP)):
        most = CONTRACTION_THREADS // min(groups, 1 << (results - 1).bit_length())
        lanes = min(1 << (max(filling, min(least, terms)) - 1).bit_length(), most)
        chain = ceildiv(terms, lanes)
        for wanted in (1, min(ceildiv(enough, results * lanes), chain // 2)):
            parts = min(max(wanted, ceildiv(chain, _LONGEST_CHAIN)), most_parts)
            depth = min(1 << (ceildiv(chain, parts) - 1).bit_length(), 4)
            steps = ceildiv(chain, parts * depth)
            yield runs._replace(lanes=lanes, depth=depth, steps=steps, parts=ceildiv(chain, steps * depth))


def _distinct(tensor: Tensor) -> int:
    return tensor.dtype.itemsize * math.prod(
        size for size, step in zip(tensor.shape, tensor.strides, strict=True) if step
    )


def _launch(
    plan: Builder, problem: Problem, read: Sequence[Operand], summed: Sequence[Axis], sharing: _Sharing
) -> None:
    along_sum, run, is_vector, run_axis, lanes, depth, steps, parts = sharing
    shape = problem.result_shape[parts > 1 :]
    from_end = run_axis or -len(shape)
    tensors = _followed(shape, read, summed, along_sum)

    def spec_of(strides: Sequence[int], operand: Operand, may_repeat: bool) -> TensorSpec:
        if is_vector and _is_aligned(strides, operand, run) and not operand.dtype.is_complex:
            return TensorSpec(operand.dtype, -1, min(run * operand.dtype.itemsize, MAX_ALIGNMENT))
        repeated = (from_end,) * (may_repeat and strides[from_end] == 0)
        return replace(loose_spec(operand), repeated=repeated, paired=operand.dtype.is_complex)

    # A term past the end must read as zero in both factors, or Inf in the other would make it NaN.
    specs = [spec_of(x.strides, each, not along_sum) for x, each in zip(tensors, read, strict=True)]
    epilogue = epilogue_spec(problem, loose=True)
    if not along_sum or problem.accumulator.is_complex:
        out, c = problem.out, problem.c
        epilogue = replace(
            epilogue, out=spec_of(out.strides, out, False), c=spec_of(c.strides, c, False) if c else None
        )
    is_wide = max(math.prod(shape), _count(summed)) >= _NARROW_LIMIT
    axes = len(shape), len(summed)
    spec = DirectSpec(
        tuple(specs),
        problem.accumulator,
        epilogue,
        axes,
        along_sum,
        run,
        is_vector,
        run_axis,
        lanes,
        depth,
        parts > 1,
        is_wide,
    )
    arguments: KernelArguments = {
        **{
            name: x._replace(shape=s.collapsed(x.shape, 1))
            for name, x, s in zip("ab", tensors, specs, strict=False)
        },
        **epilogue_arguments(problem, loose=True),
        **({"steps": steps} if summed else {}),
        **({} if is_wide else _reciprocals(*sharing.counts(shape, summed))),
    }
    note = (
        f"{lanes} lane{'s' * (lanes > 1)} to a sum, read in place" + f", in {parts} parts" * (parts > 1)
        if summed
        else "one pass over the elements"
    )
    time = _microseconds(replace(problem, batch=shape[:-2]), read, summed, sharing, plan.gpu)
    plan.launch("direct", Kernel("contraction:direct", (spec,)), arguments, time, note)


def _reciprocals(kept: Sequence[int], summed: Sequence[int]) -> dict[str, int]:
    """For n below 2^30, `n // count` is `2 * n * multiplier >> 32 + shift`."""
    found: dict[str, int] = {}
    for name, counts in (("size", kept), ("length", summed)):
        for axis, count in enumerate(counts[1:], 1):
            shift = (count - 1).bit_length()
            found |= {
                f"{name}_multiplier{axis}": ceildiv(1 << 31 + shift, count),
                f"{name}_shift{axis}": shift,
            }
    return found


def _microseconds(
    problem: Problem, read: Sequence[Operand], summed: Sequence[Axis], sharing: _Sharing, gpu: Gpu
) -> float:
    """From the addresses that the first block touches."""
    along_sum, run, is_vector, run_axis, lanes, depth, steps, parts = sharing
    shape, groups = problem.result_shape, CONTRACTION_THREADS // lanes
    kept, terms = sharing.counts(shape, summed)
    thread, turns = np.arange(CONTRACTION_THREADS), min(steps * depth, _TURNS_SEEN)
    group, lane = divmod(thread, lanes) if along_sum else divmod(thread, groups)[::-1]
    places = (
        np.unravel_index(group % math.prod(kept), kept),
        np.unravel_index((np.arange(turns)[:, None] * lanes + lane) % math.prod(terms), terms)
        if terms
        else (),
    )

    def accesses(operand: Operand, along: Sequence[int], count: int, turns: int) -> tuple[int, float, float]:
        """For one turn: a thread's instructions, a warp's passes through L1, and a block's bytes from L2."""
        item, strides = operand.dtype.itemsize, [list(operand.strides[-len(shape) :]), list(along)]
        step = strides[along_sum][run_axis] if count > 1 else 0
        is_whole = (is_vector and step == 1 and not operand.dtype.is_complex) or (step == 0 and not along_sum)
        if is_vector and count > 1:
            strides[along_sum][-1] *= run
        first = sum(
            (i * x for each in zip(places, strides, strict=True) for i, x in zip(*each, strict=False)),
            0 * thread,
        )
        spacing = step * (1 if is_vector else (kept, terms)[along_sum][run_axis])
        addresses = (first.reshape(-1, len(thread)) + np.arange(count)[:, None, None] * spacing) * item
        loads = ceildiv(count * item, MAX_ALIGNMENT) if is_whole and step else 1 if is_whole else count
        lines = len(np.unique(addresses[0, 0, :_WARP] // CACHE_LINE))
        # L1 serves a sector's later loads, but each store goes through to L2.
        passes = list(addresses) if operand is problem.out and not is_whole else [addresses]
        # A sector takes up a whole line there, so scattered ones are gone by the next turn.
        if turns > 1 and CACHE_LINE * len(np.unique(addresses // CACHE_LINE)) > _WHOLE_L1_BYTES:
            passes = list(addresses.swapaxes(0, 1))
        return loads, loads * lines, _SECTOR * sum(len(np.unique(x // _SECTOR)) for x in passes) / turns

    loads = [
        accesses(x, [axis.strides[place] for axis in summed], run, turns) for place, x in enumerate(read)
    ]
    stores = accesses(problem.out, [0] * len(summed), 1 if along_sum else run, 1)
    arithmetic = run * (4 if problem.accumulator.is_complex else 1 if problem.product.itemsize >= 4 else 2)
    turn = (
        arithmetic
        + _DIVIDING * max(len(summed) - 1, 0)
        + sum(_ACCESS * x[0] + _INDEXING * len(summed) for x in loads)
    )
    outside = (_DIVIDING + _INDEXING * (len(read) + 1)) * len(shape) + _ACCESS * stores[0] + _THREAD
    outside += 3 * (lanes.bit_length() - 1) * (1 if along_sum else run)
    blocks, chain = ceildiv(ceildiv(math.prod(kept), groups) * parts, gpu.multiprocessors), steps * depth
    sizes = list(map(_distinct, _followed(shape, read, summed, along_sum)))
    # What fits in L1 comes from L2 once.
    fetches = [
        min(blocks * chain * x[2], size if size < _L1_BYTES else math.inf)
        for x, size in zip(loads, sizes, strict=True)
    ]
    # What does not fit in L2 comes from memory each time, as a transposed factor's sectors do.
    moved = sum(
        max(size, fetched * gpu.multiprocessors) if size > roofline.CACHED_BYTES else size
        for fetched, size in zip(fetches, sizes, strict=True)
    )
    warps = blocks * CONTRACTION_THREADS / _WARP
    latency = _LAUNCH + _EXPOSED_WAIT * (steps - 1)
    return latency + roofline.slowest(
        roofline.memory_microseconds(moved + parts * math.prod(shape) * problem.out.dtype.itemsize, gpu),
        warps * (outside + chain * turn) / _ISSUES,
        warps * (stores[1] + chain * sum(x[1] for x in loads)) / _LINES,
        (sum(fetches) + blocks * stores[2]) / _L2_BYTES,
        (ceildiv(blocks, _RESIDENT_BLOCKS) * steps - 1) * _WAIT,
    )
