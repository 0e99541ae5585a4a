"""float64 and complex128 through exact int8 products: Ozaki scheme II, as `kernels/residues/spec.py` has it.

The steps are: measure the lines of `a` and `b`; let the guard judge each square of the result, by a product
of magnitudes; for each panel, write the residues, multiply them, and combine the products; and multiply
natively in the squares that the guard rejected. Its verdicts stay on the device, where later steps read them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import float64
from gemmsmith.backends.tile.arguments import (
    Side,
    by_rows,
    epilogue_arguments,
    factor_name,
    lines_of,
    tensor_spec,
)
from gemmsmith.backends.tile.gemm import KNOBS, Gemm, Operands
from gemmsmith.backends.tile.stage import GAP
from gemmsmith.backends.tile.tensor_cores import checked, cost
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.structure import Pattern
from gemmsmith.core.view import Device
from gemmsmith.kernels.gemm.spec import GemmSpec, MainLoop, Schedule, Store, Tiling
from gemmsmith.kernels.residues.spec import (
    IN_DOUBT,
    LONGEST_GUARD,
    LONGEST_PRODUCT,
    PASSED,
    SQUARE,
    VERDICTS,
    WORD,
    LinesSpec,
    StoreResidues,
    StoreVerdicts,
    moduli_for,
)
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import CACHE_LINE, Builder, KernelArguments, Tensor
from gemmsmith.planner.rewrites import scratch_limit
from gemmsmith.planner.steps import SCRATCH_ALIGNMENT, Kernel, Ref
from gemmsmith.runtime.gpu import Gpu

# Up to this K it pays to hide the stores. Beyond, these small tiles miss L2, and take up to half again.
_PING_PONG, _LONGEST_PING_PONG = Tiling(128, 128, 128, 6, 2, ping_pong=True, cluster_m=2), 1400
# The int8 tilings, the best first. A cluster's tile divides the guard's squares.
_TILINGS: dict[MainLoop, tuple[Tiling, ...]] = {
    "mma": (Tiling(128, 256, 64, 4, 2, store_buffers=1), Tiling(128, 128, 64, 4, 1, store_buffers=1)),
    "wgmma": (
        Tiling(128, 256, 128, 4, 2, cluster_m=2),
        _PING_PONG,
        Tiling(128, 256, 128, 4, 2, cluster_m=2, defer_store=True),
        Tiling(256, 128, 128, 4, 2, cluster_n=2),
    ),
    "tcgen05": (Tiling(128, 256, 128, 6, 1, cluster_m=2), Tiling(128, 256, 128, 4, 1)),
}
_NARROW = Tiling(64, 32, 128, 3, 1, store_buffers=1)
# The inner product's knobs that are fixed.
_FIXED = {"swap": False, "parts": 1, "cluster_k": 1, "prefetch": 0}
# Below this M, N or K, the passes alone take as long as a native product.
_SHORTEST = 384
# One stretch of K in so many certifies dense data, and a glance at fewer than one in four saves little.
_GLANCE, _LEAST_GLANCE = 8, 4
# A square that misses by more than this, beside what the glance left out, gets no second look.
_UNEVENNESS = 4
# The most bytes of one matrix's magnitudes. No verdict may depend on the limit on scratch.
_MOST_MAGNITUDES = 1 << 29
_MOST_PANELS = 2048
# Planes of residues are filled up to a multiple of this many lines, so that TMA can store their product.
_LINES = 16
# How much longer than at memory's full speed a pass takes.
_PASS_COST = 1.1
# The elements that an SM gets through in a microsecond where memory is no limit, for real and complex ones.
_RATES = {"residues": (1200, 420), "combine": (950, 320), "mirroring": (300, 150)}
# Under wgmma, the products of planes take this share of a plain product's estimate, and reduce this many sums
# on an SM in a microsecond.
_PRODUCT_SHARE, _REDUCTION_RATE = 0.91, 30e3
# Data that the guard rejects pay for it in vain, so the estimate must win by this much.
_CAUTION = 1.08
# What a step takes that finds nothing to do, in microseconds, and for each of its blocks on an SM.
_IDLE_STEP, _IDLE_BLOCK = 2.0, 0.4
# The lines that a block measures, its K at a time, and its threads, by whether K is contiguous.
_MEASURING = {True: (4, 256, 128), False: (16, 256, 512)}


class Residues(Algorithm[Problem]):
    """Its knobs are the int8 product's, and `scratch`, the bytes within which a matrix's panels must stay."""

    family, name = "tile", "residues"
    knobs = {  # noqa: RUF012
        **{name: knob for name, knob in KNOBS.items() if name not in _FIXED},
        "scratch": Knob(int, range(1, 1 << 40), None),
    }

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        reason = float64.reject_problem(problem)
        return reason or ("precision='native' turns it off" if problem.precision == "native" else None)

    def avoid(self, problem: Problem, gpu: Gpu) -> str | None:
        is_small = min(problem.m, problem.n, problem.k) < _SHORTEST
        return (
            f"with a size below {_SHORTEST}, its passes take longer than a native sum" if is_small else None
        )

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        operands = Operands(_int8_problem(problem.device, (1, 1), (SQUARE,) * 3), gpu.target)
        is_narrow = min(problem.m, problem.n) <= _NARROW.block_m
        is_short = problem.k <= _LONGEST_PING_PONG and gpu.target.tensor_core == "wgmma"
        favoured = [_NARROW] * is_narrow + [_PING_PONG] * is_short
        for tiling in dict.fromkeys([*favoured, *_TILINGS[gpu.target.tensor_core]]):
            knobs = Gemm(operands, tiling, group_m=16 // tiling.cluster_m).knobs()
            yield {name: value for name, value in knobs.items() if name in self.knobs}

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        plan.arithmetic = f"int8x{moduli_for(problem.product).planes}"
        first = len(plan.steps)
        _Steps(plan, by_rows(problem).with_batch_axis(), {**knobs, **_FIXED}).emit()
        plan.steps[first:] = [replace(x, microseconds=_CAUTION * x.microseconds) for x in plan.steps[first:]]


class _Span(NamedTuple):
    """A part of an axis. It starts on a multiple of `SQUARE`."""

    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size


class _Verdicts(NamedTuple):
    mask: Tensor
    flags: Tensor
    # Where the mask lies in their common buffer.
    place: Ref

    def arguments(self, name: str = "verdict", side: Side = "a") -> dict[str, Tensor]:
        """The mask's rows are the lines of that side."""
        mask = self.mask.transposed() if side == "b" else self.mask
        return {f"{name}_mask": mask, f"{name}_flags": self.flags}


@dataclass(frozen=True)
class _Lines:
    """The rows of `a` or the columns of `b`, and the names of what the measuring pass finds of them."""

    side: Side
    # As (batch, lines, K).
    operand: Operand
    shape: tuple[int, int, int]
    # What its scratch is named after. Both sides of a gram product share A's.
    name: str

    @cached_property
    def k_major(self) -> bool:
        return float64.is_k_major(self.operand)

    @cached_property
    def source(self) -> Tensor:
        lines = Tensor.of(self.operand, self.shape)
        return lines if self.k_major else lines.transposed()

    @cached_property
    def spec(self) -> LinesSpec:
        spec = tensor_spec(self.operand if self.k_major else self.operand.transposed())
        is_complex = spec.dtype.is_complex
        multiple = 1 if is_complex or self.source.shape[-1] % 2 else 2
        return LinesSpec(replace(spec, paired=is_complex), self.k_major, multiple)

    def array(self, name: str) -> Tensor:
        dtype = dtypes.float64 if name in ("quanta", "steps") else dtypes.float32
        return Tensor(f"{self.name}_{name}", self.shape[:2], (self.shape[1], 1), dtype)

    @property
    def arguments(self) -> dict[str, Tensor]:
        return {"source": self.source, "quanta": self.array("quanta"), "steps": self.array("steps")}


def _planes(name: str, batch: int, planes: int, rows: int, columns: int) -> Tensor:
    """int8 matrices whose rows start on cache lines."""
    pitch = round_up(columns, CACHE_LINE)
    strides = (planes * rows * pitch, rows * pitch, pitch, 1)
    return Tensor(name, (batch, planes, rows, columns), strides, dtypes.int8)


def _bytes(planes: Tensor) -> int:
    return planes.shape[0] * planes.strides[0]


def _part(planes: Tensor, rows: int, columns: int) -> Tensor:
    return planes._replace(shape=(*planes.shape[:2], rows, columns))


def _only_plane(planes: Tensor) -> Tensor:
    shape, strides = ((x[0], *x[2:]) for x in (planes.shape, planes.strides))
    return planes._replace(shape=shape, strides=strides)


def _as_words(planes: Tensor) -> Tensor:
    shape = (*planes.shape[:-1], ceildiv(planes.shape[-1], WORD))
    return Tensor(planes.name, shape, (*(step // WORD for step in planes.strides[:-1]), 1), dtypes.uint32)


def _int8_problem(device: Device, batch: tuple[int, ...], sizes: tuple[int, ...]) -> Problem:
    """A product of planes, as far as its kernel and its estimate depend on it."""
    m, n, k = sizes
    a, b, out = (
        Operand(dtypes.int8, x.strides[-2 - len(batch) : -2], x.strides[-2], 1)
        for x in (_planes("", 1, batch[-1], *shape) for shape in ((m, k), (n, k), (m, n)))
    )
    types = dtypes.int8, dtypes.int32, dtypes.int32
    return Problem.bare(device, (*batch, *sizes), a, b.transposed(), out, *types)


def _spans(size: int, step: int) -> list[_Span]:
    return [_Span(start, min(step, size - start)) for start in range(0, size, step)]


class _Steps:
    """Writes the plan of one problem, which has one batch axis and stores rows."""

    def __init__(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        self._plan, self._problem, self._knobs = plan, problem, knobs
        self._moduli, (batch,) = moduli_for(problem.product), problem.batch

        def lines(side: Side) -> _Lines:
            operand, count = lines_of(problem, side)
            shape = (batch if operand.batch_strides[0] else 1, count, problem.k)
            return _Lines(side, operand, shape, factor_name(problem, "a" if problem.pattern.gram else side))

        self._a, self._b = lines("a"), lines("b")
        self._distinct = [self._a] if problem.pattern.gram else [self._a, self._b]
        self._gemm = functools.cache(self._checked_gemm)

    def emit(self) -> None:
        plan, problem = self._plan, self._problem
        stretches = ceildiv(problem.k, CACHE_LINE)
        lines = sum(each.shape[1] for each in self._distinct)
        last = ceildiv(stretches, max(min(LONGEST_GUARD, _MOST_MAGNITUDES // lines) // CACHE_LINE, 1))
        first = min(_GLANCE, stretches // 2)
        # A glance would miss the few terms at a triangle's tip.
        may_glance = first >= _LEAST_GLANCE * last and not (problem.pattern.a or problem.pattern.b)
        strides = [first] * may_glance + [last]
        rounds = self._measure(len(strides))
        with plan.temporarily():
            self._guard(strides, rounds)
        plan.launch("tally", Kernel("residues.verdicts", ()), rounds[-1].arguments(), _IDLE_STEP)
        self._multiply(rounds[-1])
        native = replace(float64.ranked_gemms(problem, plan.gpu)[0], is_fallback=True)
        time = _IDLE_STEP + _IDLE_BLOCK * native.tiles / plan.gpu.multiprocessors
        native.emit(plan, "fallback", rounds[-1].arguments(), time, f"{native} takes what the guard rejects")

    def _pass_microseconds(self, size: float, work: str = "", elements: float = 0) -> float:
        gpu, rates = self._plan.gpu, _RATES.get(work)
        arithmetic = elements / rates[self._moduli.parts - 1] / gpu.multiprocessors if rates else 0
        return GAP + 1 + max(_PASS_COST * roofline.memory_microseconds(size, gpu), arithmetic)

    def _measure(self, rounds: int) -> list[_Verdicts]:
        """Gives the verdicts of each round of the guard, which these steps clear."""
        plan, problem = self._plan, self._problem
        shape = (*problem.batch, ceildiv(problem.m, SQUARE), ceildiv(problem.n, SQUARE))
        each = round_up(4 + math.prod(shape), 4)
        verdicts, found = plan.array("verdicts", (rounds * each,), dtypes.int32), []
        for number in range(rounds):
            mask = Tensor(f"mask{number}", shape, (shape[1] * shape[2], shape[2], 1), dtypes.int32)
            flags = Tensor(f"flags{number}", (len(VERDICTS),), (1,), dtypes.int32)
            found.append(_Verdicts(mask, flags, Ref(verdicts.name, 4 * (number * each + 4))))
            plan.alias(flags.name, Ref(verdicts.name, 4 * number * each))
            plan.alias(mask.name, found[-1].place)
        for lines in self._distinct:
            arrays = {name: lines.array(name) for name in ("quanta", "steps", "errors", "sizes")}
            for array in arrays.values():
                plan.array(array.name, array.shape, array.dtype)
            count, depth, threads = _MEASURING[lines.k_major]
            kernel = Kernel("residues.lines", (lines.spec, count, depth // self._moduli.parts, threads))
            time = self._pass_microseconds(math.prod(lines.shape) * problem.product.itemsize)
            plan.launch("measure", kernel, {"source": lines.source, **arrays, "verdicts": verdicts}, time)
        return found

    def _guard(self, strides: list[int], rounds: list[_Verdicts]) -> None:
        """Each round sums one stretch of K in `stride`, in the squares that the one before left in doubt."""
        plan, problem, sides = self._plan, self._problem, (self._a, self._b)
        lengths = [round_up(ceildiv(problem.k, x), CACHE_LINE) if x > 1 else problem.k for x in strides]
        whole = [_planes(f"{x.name}_magnitudes", x.shape[0], 1, x.shape[1], lengths[-1]) for x in sides]
        for planes in whole[: len(self._distinct)]:
            plan.scratch(planes.name, _bytes(planes))
        terms = {f"{x.side}_{name}": x.array(name) for x in sides for name in ("errors", "sizes")}
        for stride, k, verdicts, earlier in zip(strides, lengths, rounds, (None, *rounds), strict=False):
            parts = [_part(planes, planes.shape[2], k) for planes in whole]
            for lines, planes in zip(self._distinct, parts, strict=False):
                self._write_planes("magnitudes", lines, planes, (0, 0, stride), earlier)
            pattern = problem.pattern if stride == 1 else Pattern(gram=problem.pattern.gram)
            gemm = self._gemm(problem.batch, (problem.m, problem.n, k), pattern, is_guard=True)
            arguments = {
                **dict(zip("ab", map(_only_plane, parts), strict=True)),
                **terms,
                **(earlier.arguments() if earlier else {}),
                **verdicts.arguments("round"),
                **rounds[-1].arguments("final"),
            }
            doubt = 0 if verdicts is rounds[-1] else round(math.log2(_UNEVENNESS * stride / strides[-1]))
            spec = _spec(gemm, StoreVerdicts("direct"), IN_DOUBT if earlier else None)
            time = _IDLE_STEP if earlier else cost(gemm, plan.gpu).product
            self._launch(
                "guard", gemm, spec, {**arguments, "doubt": doubt}, time, "a guard certifies each element"
            )

    def _write_planes(
        self,
        name: Literal["magnitudes", "residues"],
        lines: _Lines,
        planes: Tensor,
        part: tuple[int, int, int],
        verdicts: _Verdicts | None,
    ) -> None:
        """`part` is the first line, the first K, and the stride of its stretches."""
        kernel = Kernel("residues.planes", (lines.spec, name == "residues", verdicts is not None))
        start = {"first_line": part[0] // SQUARE, "first_k": part[1] // SQUARE, "stride": part[2]}
        arguments: dict[str, Tensor | int] = {**lines.arguments, "planes": _as_words(planes), **start}
        batch, count, rows, k = planes.shape
        elements = batch * rows * k
        time = self._pass_microseconds(elements * (count + lines.operand.dtype.itemsize), name, elements)
        if verdicts is not None:
            arguments |= verdicts.arguments(side=lines.side)
            time = time if name == "residues" else _IDLE_STEP + time / 20
        copies = [f"writes the residues of {lines.operand.name}"] * (name == "residues")
        self._plan.launch(name, kernel, arguments, time, copies=copies)

    def _multiply(self, verdicts: _Verdicts) -> None:
        plan, problem, planes = self._plan, self._problem, self._moduli.planes
        height, width, depth = self._panel_shape()
        # A real line has the same residues on either side.
        is_symmetric = problem.pattern.gram and not problem.product.is_complex
        a = _planes(f"{factor_name(problem, 'a')}_residues", self._a.shape[0], planes, height, depth)
        b = _planes(f"{factor_name(problem, 'b')}_residues", self._b.shape[0], planes, width, depth)
        sums = _planes("residues", problem.batch_count, planes, height, width)
        for each in (b, sums) if is_symmetric and height >= problem.m else (a, b, sums):
            plan.scratch(each.name, _bytes(each))
        held: dict[Side, tuple[_Span, _Span]] = {}

        def hold(lines: _Lines, buffer: Tensor, span: _Span, terms: _Span) -> Tensor:
            part = _part(buffer, span.size, terms.size)
            if held.get(lines.side) != (span, terms):
                self._write_planes("residues", lines, part, (span.start, terms.start, 1), verdicts)
                held[lines.side] = span, terms
            return part

        for columns, rows in itertools.product(
            _spans(round_up(problem.n, _LINES), width), _spans(round_up(problem.m, _LINES), height)
        ):
            if problem.pattern.gram and rows.start < columns.start:
                continue
            out = _part(sums, rows.size, columns.size)
            for number, terms in enumerate(self._stretches(rows, columns, depth)):
                right = hold(self._b, b, columns, terms)
                left = right if is_symmetric and rows == columns else hold(self._a, a, rows, terms)
                self._multiply_planes(left, right, out, (rows, columns, terms), verdicts, adds=number > 0)
            self._combine(out, rows, columns, verdicts)

    def _panel_shape(self) -> tuple[int, int, int]:
        """The M, N and K at a time with which one matrix keeps to the limit on scratch, and moves least."""
        problem, planes, is_gram = self._problem, self._moduli.planes, self._problem.pattern.gram
        m, n, k = round_up(problem.m, _LINES), round_up(problem.n, _LINES), problem.k
        reserved = self._plan.reserved // problem.batch_count + 3 * SCRATCH_ALIGNMENT
        room: int = (self._knobs.get("scratch", scratch_limit(problem.bytes_moved)) - reserved) // planes

        def steps(size: int, longest: int) -> list[int]:
            counts = (round(2 ** (power / 2)) for power in range(23))
            even = (min(round_up(ceildiv(size, count), SQUARE), size) for count in counts)
            return [step for step in dict.fromkeys(even) if step <= longest]

        def fits(height: int, width: int, depth: int) -> bool:
            is_shared = is_gram and height == m and not problem.product.is_complex
            lines = width if is_shared else height + width
            return lines * round_up(depth, CACHE_LINE) + height * round_up(width, CACHE_LINE) <= room

        def microseconds(shape: tuple[int, int, int]) -> float:
            down, across, deep = map(ceildiv, (m, n, k), shape)
            written = m * k * across + n * k * (down if deep > 1 else 1)
            size = written * (planes + problem.product.itemsize) + 2 * planes * m * n * deep
            # Each product also ends with a wave that is partly empty.
            return self._pass_microseconds(size) + 20 * GAP * down * across * deep

        heights, shapes = steps(m, m), []
        for width, depth in itertools.product(steps(n, n), steps(k, LONGEST_PRODUCT)):
            fitting = (x for x in ([width] if is_gram else heights) if fits(x, width, depth))
            shapes += [(height, width, depth) for height in itertools.islice(fitting, 1)]
        best = min(shapes, key=microseconds, default=None)
        if best is None or math.prod(map(ceildiv, (m, n, k), best)) > _MOST_PANELS:
            raise Rejected("within the limit on scratch, its residues would take too many panels")
        return best

    def _stretches(self, rows: _Span, columns: _Span, depth: int) -> Iterator[_Span]:
        """Those of K in which neither operand's panel is all zeros, and at least one."""
        pattern, k = self._problem.pattern, self._problem.k
        start = max(rows.start * (pattern.a == "upper"), columns.start * (pattern.b == "lower"))
        stop = min(rows.stop if pattern.a == "lower" else k, columns.stop if pattern.b == "upper" else k)
        spans = _spans(k, depth)
        return iter([span for span in spans if span.start < stop and start < span.stop] or spans[:1])

    def _multiply_planes(
        self, a: Tensor, b: Tensor, out: Tensor, spans: tuple[_Span, ...], verdicts: _Verdicts, adds: bool
    ) -> None:
        """With `adds`, to the residues that `out` holds."""
        plan, given, (rows, columns, terms) = self._plan, self._problem.pattern, spans
        # A pattern speaks of a panel only if the diagonal runs from its corner.
        pattern = Pattern(
            given.a if rows.start == terms.start else None,
            given.b if columns.start == terms.start else None,
            given.gram and rows == columns,
        )
        gemm = self._gemm(out.shape[:2], (rows.size, columns.size, terms.size), pattern, is_guard=False)
        spec = _spec(gemm, StoreResidues(gemm.spec.store.route, moduli=self._moduli), PASSED)
        arguments: dict[str, Tensor | int] = {"a": a, "b": b, "out": out}
        if adds:
            spec = replace(spec, epilogue=replace(spec.epilogue, c=spec.epilogue.out, beta="host"))
            arguments |= {"c": out, "beta": 1}
        mask = verdicts.mask
        corner = 4 * (rows.start // SQUARE * mask.strides[1] + columns.start // SQUARE)
        plan.alias("panel_mask", verdicts.place._replace(offset=verdicts.place.offset + corner))
        shape = (mask.shape[0], ceildiv(rows.size, SQUARE), ceildiv(columns.size, SQUARE))
        arguments |= verdicts._replace(mask=mask._replace(name="panel_mask", shape=shape)).arguments()
        note = f"{self._moduli.planes} exact int8 products of residues by {gemm.operands.main_loop}"
        time = cost(gemm, plan.gpu).product
        if gemm.operands.main_loop == "wgmma":
            sums = math.prod(out.shape) / (1 + pattern.gram)
            time = _PRODUCT_SHARE * time + sums / _REDUCTION_RATE / plan.gpu.multiprocessors
        self._launch("gemm", gemm, spec, arguments, time, note)

    def _combine(self, residues: Tensor, rows: _Span, columns: _Span, verdicts: _Verdicts) -> None:
        problem, mirrors = self._problem, self._problem.pattern.gram
        specs = self._moduli, float64.paired_epilogue(problem), 1 if problem.n % 2 else 2, mirrors
        arguments = {
            "residues": _as_words(residues),
            **{f"{lines.side}_quanta": lines.array("quanta") for lines in (self._a, self._b)},
            "first_row": rows.start // SQUARE,
            "first_column": columns.start // SQUARE,
            **verdicts.arguments(),
            **epilogue_arguments(problem),
            **self._moduli.weight_limbs,
        }
        results = problem.out.dtype.itemsize * (1 + mirrors) * (1 + (problem.c is not None))
        elements = problem.batch_count * rows.size * columns.size / (1 + (mirrors and rows == columns))
        size = elements * (self._moduli.planes + results)
        time = self._pass_microseconds(size, "mirroring" if mirrors else "combine", elements)
        self._plan.launch("combine", Kernel("residues.combine", specs), arguments, time)

    def _checked_gemm(
        self, batch: tuple[int, ...], sizes: tuple[int, int, int], pattern: Pattern, is_guard: bool
    ) -> Gemm:
        problem = replace(_int8_problem(self._problem.device, batch, sizes), pattern=pattern)
        gemm = Operands(problem, self._plan.gpu.target).tiled(self._knobs)
        if any(SQUARE % side or side < 32 for side in gemm.tiling.cluster_tile):
            raise Rejected(f"the sides of a cluster's tile are from 32 up, and divide {SQUARE}")
        # The guard stores nothing, and `Gemm` estimates a gram product as dense if its stores wait.
        waits = gemm.tiling.defer_store and not (is_guard or pattern.gram)
        return checked(gemm.with_tiling(defer_store=waits))

    def _launch(
        self, name: str, gemm: Gemm, spec: GemmSpec, given: KernelArguments, microseconds: float, note: str
    ) -> None:
        arguments = {**given, "clusters": gemm.grid, "group_m": gemm.group_m}
        self._plan.launch(name, Kernel("gemm.kernel", (spec,)), arguments, microseconds, note)


def _spec(gemm: Gemm, store: Store, only: int | None) -> GemmSpec:
    """Its tiles stay where the squares are, and it reads nothing before it has read the verdicts."""
    spec = gemm.spec
    schedule, epilogue = Schedule(pattern=gemm.problem.pattern, only=only), replace(spec.epilogue, alpha=None)
    return replace(spec, a=spec.b, epilogue=epilogue, store=store, schedule=schedule, prefetches=False)
