"""The GPU's passes over tensors with any number of axes: the permuting copy, and the direct contraction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.backends import roofline
from gemmsmith.backends.tile.arguments import epilogue_arguments, epilogue_arrays, epilogue_spec, loose_spec
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.normalise import Axis, alignment_of, merge_axes
from gemmsmith.core.problem import MAX_ALIGNMENT, RESULT_ROLES, Operand, Problem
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
# In microseconds: a kernel that waits for memory once, and each further wait.
_LAUNCH, _WAIT = 1.4, 0.35
# For each SM and microsecond: the instructions that warps issue, and the cache lines that they can touch.
_ISSUES, _LINES = 5000, 1500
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
    lanes: int
    depth: int
    steps: int
    parts: int


def contract(plan: Builder, problem: Problem, factors: int, summed: Sequence[Axis]) -> None:
    """Sums products of the first `factors` of `a` and `b` over `summed`, which has their strides.

    The problem has the kept axes and the epilogue, and a K of one.
    """
    a, b = replace(problem.a, column_stride=0), replace(problem.b, row_stride=0)
    arrays = [*(a, b)[:factors], *epilogue_arrays(problem).values(), problem.out]
    given = [each.strides for each in arrays]
    kept = merge_axes([Axis(*x) for x in zip(problem.result_shape, zip(*given, strict=True), strict=True)])
    kept = [Axis(1, (0,) * len(given))] * (2 - len(kept)) + kept

    def merged(operand: Operand) -> Operand:
        if operand.is_number:
            return operand
        *batch, row, column = (axis.strides[given.index(operand.strides)] for axis in kept)
        return replace(operand, batch_strides=tuple(batch), row_stride=row, column_stride=column)

    *batch, m, n = shape = [axis.size for axis in kept]
    flat = problem.map_operands(merged, RESULT_ROLES, batch=tuple(batch), m=m, n=n)
    read = [merged(each) for each in arrays[:factors]]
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


def _lines(tensor: Tensor, threads: int) -> float:
    """The cache lines that a warp's load touches, if up to that many threads follow the last axis."""
    following = min(tensor.shape[-1], threads, _WARP)
    step = min(abs(tensor.strides[-1]) * tensor.dtype.itemsize, CACHE_LINE)
    # The other threads go on along the axis before it, which may continue the same line.
    is_near = abs(tensor.strides[-2]) * tensor.dtype.itemsize <= max(step * following, _SECTOR)
    lines = following * step / CACHE_LINE
    return max(lines * _WARP / following if is_near else max(lines, 1) * _WARP / following, 1)


def _shared(
    problem: Problem, read: Sequence[Operand], summed: Sequence[Axis], gpu: Gpu, most_parts: int = _MOST_PARTS
) -> _Sharing:
    shape, terms = problem.result_shape, _count(summed)

    def touched(along_sum: bool) -> float:
        # A factor that the followed axis repeats, or that is small, stays in the caches.
        return sum(_lines(x, _WARP) * _distinct(x) for x in _followed(shape, read, summed, along_sum))

    along_sum = terms >= 8 and (math.prod(shape) == 1 or touched(True) < touched(False))
    tensors = _followed(shape, read, summed, along_sum)
    length = summed[-1].size if along_sum else shape[-1]
    streams = [(x.strides, each) for x, each in zip(tensors, read, strict=True)]
    streams += [(problem.out.strides, problem.out)] * (not along_sum)
    streams = [(strides, each) for strides, each in streams if strides[-1] == 1]
    widest = MAX_ALIGNMENT // min((each.dtype.itemsize for _, each in streams), default=MAX_ALIGNMENT)
    enough = gpu.multiprocessors * _THREADS_PER_SM
    fitting = [
        run
        for run in (8, 4, 2)
        if run <= widest and length % run == 0 and all(_is_aligned(*each, run) for each in streams)
    ]
    is_vector = bool(fitting) and not problem.accumulator.is_complex
    run = fitting[0] if is_vector else 4 if length >= 64 and math.prod(shape) * terms >= 4 * enough else 1

    runs = [math.prod(shape), terms]
    runs[along_sum] = runs[along_sum] // length * ceildiv(length, run)
    results, terms = runs
    # Along a sum, a group's lanes should read whole lines. Across it, they only make up for few results.
    least = min(_WARP, terms // 2) if along_sum else 1
    most = CONTRACTION_THREADS // (1 if along_sum else min(_WARP, 1 << (results - 1).bit_length()))
    wanted = max(min(ceildiv(enough, results), terms // 2), least, ceildiv(terms, _LONGEST_CHAIN), 1)
    lanes = min(1 << (wanted - 1).bit_length(), most)
    chain = ceildiv(terms, lanes)
    # A second launch costs as much as many steps.
    filling = min(ceildiv(enough, results * lanes), chain // 4) if chain > 16 else 1
    parts = min(max(filling, ceildiv(chain, _LONGEST_CHAIN)), most_parts)
    depth = 4 if ceildiv(chain, parts) >= 3 else min(ceildiv(chain, parts), 2)
    steps = ceildiv(chain, parts * depth)
    return _Sharing(along_sum, run, is_vector, lanes, depth, steps, ceildiv(chain, steps * depth))


def _distinct(tensor: Tensor) -> int:
    return tensor.dtype.itemsize * math.prod(
        size for size, step in zip(tensor.shape, tensor.strides, strict=True) if step
    )


def _launch(
    plan: Builder, problem: Problem, read: Sequence[Operand], summed: Sequence[Axis], sharing: _Sharing
) -> None:
    along_sum, run, is_vector, lanes, depth, steps, parts = sharing
    shape = problem.result_shape[parts > 1 :]
    tensors = _followed(shape, read, summed, along_sum)

    def spec_of(strides: Sequence[int], operand: Operand, may_repeat: bool) -> TensorSpec:
        if is_vector and _is_aligned(strides, operand, run) and not operand.dtype.is_complex:
            return TensorSpec(operand.dtype, -1, min(run * operand.dtype.itemsize, MAX_ALIGNMENT))
        repeated = (-1,) * (may_repeat and strides[-1] == 0)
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
    }
    note = (
        f"{lanes} lane{'s' * (lanes > 1)} to a sum, read in place" + f", in {parts} parts" * (parts > 1)
        if summed
        else "one pass over the elements"
    )
    time = _microseconds(problem, tensors, sharing, len(summed), plan.gpu)
    plan.launch("direct", Kernel("contraction:direct", (spec,)), arguments, time, note)


def _microseconds(
    problem: Problem, tensors: Sequence[Tensor], sharing: _Sharing, summed_axes: int, gpu: Gpu
) -> float:
    along_sum, run, is_vector, lanes, depth, steps, _ = sharing
    results, kept_axes = math.prod(problem.result_shape), len(problem.result_shape)
    warps = ceildiv(results * lanes, _WARP * (1 if along_sum else run)) / gpu.multiprocessors
    following = lanes if along_sum else CONTRACTION_THREADS // lanes
    loads = [1 if x.strides[-1] == 0 or (is_vector and x.strides[-1] == 1) else run for x in tensors]
    lines = sum(
        _lines(x, following)
        * (count if count > 1 or x.strides[-1] == 0 else max(run * x.dtype.itemsize / 4, 1))
        for x, count in zip(tensors, loads, strict=True)
    )
    arithmetic = (
        run * (4 if problem.accumulator.is_complex else 1) * (2 if problem.product.itemsize < 4 else 1)
    )
    issues = 12 * max(summed_axes - 1, 0) + 5 * sum(loads) + 4 * summed_axes * len(tensors) + arithmetic
    setup = 30 * kept_axes + 6 * run * (not along_sum) + 3 * lanes.bit_length()
    memory = sum(map(_distinct, tensors)) + results * problem.out.dtype.itemsize
    return _LAUNCH + roofline.slowest(
        roofline.memory_microseconds(memory, gpu),
        warps * (setup + steps * depth * issues) / _ISSUES,
        warps * steps * depth * lines / _LINES,
        (steps - 1) * _WAIT,
    )
