"""Runs any problem on an engine, in panels of bounded size.

An operand that the engine cannot take as it lies (for its type, strides or conjugation) is converted into
scratch one panel at a time. Each panel of the result is summed over all of K before it is rounded.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.cpu.elementwise import combine, convert, scale
from gemmsmith.backends.cpu.engines import Access, Engine
from gemmsmith.backends.cpu.fusion import Fusion, further_inputs
from gemmsmith.backends.cpu.memory import CACHE_LINE, Array, Layout, halve, pieces
from gemmsmith.backends.cpu.routines import Matrix
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import OutOfMemoryError
from gemmsmith.core.integers import round_up
from gemmsmith.core.problem import SCALE_BLOCK, Operand, Problem
from gemmsmith.planner.builder import Builder, scalar_ref
from gemmsmith.planner.steps import Ref

# At most eight panels, scratch and temporaries together, are alive at once. With these bounds they stay
# within twice the operands plus 64 MiB.
_SMALLEST_PANEL_BYTES = 2**23
_LARGEST_PANEL_BYTES = 2**26
_PANELS_PER_PROBLEM = 6
_SMALLEST_MIRRORED_SIDE, _LARGEST_MIRRORED_SIDE = 128, 512


class _Buffer(NamedTuple):
    """A place in scratch for one operand's panel."""

    offset: int
    dtype: np.dtype[Any]
    column_major: bool

    def view(self, scratch: int, shape: tuple[int, ...]) -> Array:
        if self.column_major:
            shape = (*shape[:-2], shape[-1], shape[-2])
        array = Layout(shape, self.dtype).at(scratch + self.offset)
        return array.mT if self.column_major else array


def staged_types(problem: Problem, engine: Engine) -> dict[str, DType]:
    """What passes through scratch, and as which type. "sum" is one that is scaled or changes its type."""
    is_scaled = problem.block_scales or any(each.role == "scale" for each in problem.inputs)
    continues = is_scaled or problem.scalar_type is not problem.accumulator
    a_type, b_type = engine.factor_types or (engine.dtype, engine.dtype)
    needs: dict[str, tuple[DType, Access]] = {
        "a": (a_type, engine.access[0]),
        "b": (b_type, engine.access[1]),
        "out": (problem.scalar_type, "any" if continues else engine.access[2]),
    }
    operands = problem.operands()
    staged = {
        name: dtype
        for name, (dtype, access) in needs.items()
        if (problem.k or name == "out") and not _usable(*operands[name], dtype, access)
    }
    return staged | {"sum": problem.accumulator} if continues and problem.k else staged


def copies(problem: Problem, engine: Engine) -> tuple[list[str], list[str]]:
    """An operand's name for each extra pass over it, and those passes as phrases of `gs.explain`."""
    staged = {role: dtype for role, dtype in staged_types(problem, engine).items() if role != "sum"}
    phrases = [
        f"forms out in {dtype} panels" if role == "out" else f"copies {role} to {dtype} panels"
        for role, dtype in staged.items()
    ]
    copies_c = problem.c is not None and not problem.out_is_c
    return [*staged, *["out"] * copies_c], phrases + ["copies c"] * copies_c


def _usable(operand: Operand, shape: tuple[int, ...], dtype: DType, access: Access) -> bool:
    if operand.dtype is not dtype or operand.conjugated:
        return False
    if access == "blas":
        return Matrix.of(operand, shape).as_argument() is not None
    return access == "any" or operand.column_stride == 1 or shape[-1] == 1


def _panel_sizes(problem: Problem, extents: list[int]) -> dict[str, int]:
    """Elements in each operand's panel. A broadcast axis is never expanded."""
    *batch, m, n, k = extents

    def matrices(operand: Operand) -> int:
        return math.prod(size for size, step in zip(batch, operand.batch_strides, strict=True) if step)

    outputs = math.prod(batch) * m * n
    return {
        "a": matrices(problem.a) * m * k,
        "b": matrices(problem.b) * k * n,
        "out": outputs,
        "sum": outputs,
    }


def _panel_extents(problem: Problem, engine: Engine, mirrors: bool) -> list[int]:
    """(*batch, m, n, k): the batch is halved first, outermost axis first, then the longest matrix axis."""
    budget = min(max(problem.bytes_moved // _PANELS_PER_PROBLEM, _SMALLEST_PANEL_BYTES), _LARGEST_PANEL_BYTES)
    most = budget // max(engine.dtype.itemsize, problem.scalar_type.itemsize)
    extents = [*problem.batch, problem.m, problem.n, max(1, min(problem.k, engine.depth or problem.k))]
    rank = len(problem.batch)
    matrix_axes = range(rank, rank + (2 if engine.depth else 3))
    if mirrors:
        extents[rank : rank + 2], matrix_axes = [mirrored_side(problem)] * 2, range(rank + 2, rank + 3)
    while max(_panel_sizes(problem, extents).values()) > most:
        batch_axes = [axis for axis in range(rank) if extents[axis] > 1]
        halve(extents, batch_axes[0] if batch_axes else max(matrix_axes, key=extents.__getitem__))
    return extents


def mirrored_side(problem: Problem) -> int:
    """Of a `gram`'s square panels. Those on the diagonal are summed whole, so they must be a small share."""
    return min(max(round_up(problem.m // 8, 32), _SMALLEST_MIRRORED_SIDE), _LARGEST_MIRRORED_SIDE, problem.m)


def blas_refs(problem: Problem) -> list[Ref | int]:
    """`a`, `b`, `c`, `out`, alpha and beta. A missing `c` has the address 0."""
    matrices = (Ref(each.name) if each else 0 for each in (problem.a, problem.b, problem.c, problem.out))
    return [*matrices, scalar_ref(problem, "alpha"), scalar_ref(problem, "beta")]


def emit(
    plan: Builder,
    name: str,
    problem: Problem,
    engine: Engine,
    *about: Any,
    mirrors: bool = False,
    **more: Any,
) -> None:
    """Adds the product as one step. The further arguments are those of `Builder.add`.

    With `mirrors`, a panel of a `gram`'s sums below the diagonal also serves its mirror image.
    """
    product = PanelProduct(problem, engine, mirrors)
    refs = [
        *blas_refs(problem),
        plan.scratch("panels", product.scratch_bytes),
        *map(Ref, further_inputs(problem)),
    ]
    plan.call(name, product.prepare, refs, *about, **more)


class PanelProduct:
    def __init__(self, problem: Problem, engine: Engine, mirrors: bool) -> None:
        self.problem, self.engine, self.mirrors = problem, engine, mirrors
        self.extents = _panel_extents(problem, engine, mirrors)
        self.buffers: dict[str, _Buffer] = {}
        self.scratch_bytes = 0
        sizes = _panel_sizes(problem, self.extents)
        sums = {"sum": problem.accumulator} if mirrors else {}
        for name, dtype in (staged_types(problem, engine) | sums).items():
            self.buffers[name] = _Buffer(self.scratch_bytes, numpy_dtype(dtype), self._column_major(name))
            self.scratch_bytes += round_up(sizes[name] * dtype.itemsize, CACHE_LINE)

    def prepare(self) -> Callable[..., None]:
        """Does what only the chosen candidate needs."""
        problem = self.problem
        self.engine.load()
        self.layouts = {name: Layout.of(*described) for name, described in problem.operands().items()}
        self.panels = list(pieces(problem.result_shape, self.extents[:-1]))
        # Small calls feel the cost of slicing, so one that needs no cut and no copy goes straight through.
        uncut = self.extents == [*problem.result_shape, problem.k] and not (
            self.engine.depth or problem.is_fused
        )
        self._as_it_lies = uncut and not self.buffers and (problem.c is None or problem.out_is_c)
        return self._run

    def _column_major(self, name: str) -> bool:
        """A buffer keeps its operand's order where it may, so that converting is one straight pass."""
        position = {"a": 0, "b": 1}.get(name, 2)
        operand = (self.problem.a, self.problem.b, self.problem.out)[position]
        by_columns = 0 < abs(operand.row_stride) < abs(operand.column_stride)
        return by_columns and self.engine.access[position] != "rows"

    def _run(
        self, stream: int, a: int, b: int, c: int, out: int, alpha: Any, beta: Any, scratch: int, *inputs: Any
    ) -> None:
        problem = self.problem
        if problem.alpha == "device":
            alpha = Layout((), numpy_dtype(problem.scalar_type)).at(alpha).item()
        if problem.beta == "device":
            beta = Layout((), numpy_dtype(problem.scalar_type)).at(beta).item()
        arrays = {"out": self.layouts["out"].at(out)}
        if problem.k and alpha != 0:
            arrays["a"], arrays["b"] = self.layouts["a"].at(a), self.layouts["b"].at(b)
        if beta != 0:
            arrays["c"] = self.layouts["c"].at(c)
        try:
            with np.errstate(all="ignore"):
                if self._as_it_lies and "a" in arrays:
                    self.engine.multiply(arrays["a"], arrays["b"], arrays["out"], alpha, beta)
                    return
                run = _Run(self, arrays, scratch, Fusion(problem, self.layouts, inputs))
                write = run.write_mirrored if self.mirrors and "a" in arrays else run.write_panel
                for index in self.panels:
                    write(index, alpha, beta)
        except MemoryError as error:
            raise OutOfMemoryError(f"no memory for a panel of {problem}: {error}") from error


class _Run:
    """One run's state. `arrays` holds only the operands that may be read."""

    def __init__(self, product: PanelProduct, arrays: dict[str, Array], scratch: int, fusion: Fusion) -> None:
        self._product, self._arrays, self._scratch, self._fusion = product, arrays, scratch, fusion
        self._in_scratch: dict[str, tuple[slice, ...]] = {}

    def write_mirrored(self, index: tuple[slice, ...], alpha: Any, beta: Any) -> None:
        problem, (*batch, rows, columns) = self._product.problem, index
        if columns.start > rows.start:
            return
        sums = self._product.buffers["sum"].view(self._scratch, self._arrays["out"][index].shape)
        self._add_product(index, range(problem.k), sums, 1, 0)
        conjugates = problem.a.conjugated != problem.b.conjugated
        image = np.empty_like(sums, shape=sums.mT.shape)
        convert(sums.mT, image, conjugate=conjugates)
        if rows == columns:
            np.copyto(image, sums, where=np.tri(sums.shape[-1], dtype=bool))
            if conjugates:
                np.einsum("...ii->...i", image).imag = 0
        else:
            self.write_panel(index, alpha, beta, sums)
        self.write_panel((*batch, columns, rows), alpha, beta, image)

    def write_panel(self, index: tuple[slice, ...], alpha: Any, beta: Any, sums: Array | None = None) -> None:
        """Any `sums` are the panel's own, and may be overwritten."""
        problem, buffers = self._product.problem, self._product.buffers
        target = self._arrays["out"][index]
        total = buffers["out"].view(self._scratch, target.shape) if "out" in buffers else target
        if problem.c and beta != 0 and not (problem.out_is_c and total is target):
            convert(self._arrays["c"][index], total, conjugate=problem.c.conjugated)
        if "a" not in self._arrays:
            scale(total, beta)
        elif sums is not None:
            sums = sums.astype(numpy_dtype(problem.scalar_type), copy=False)
            self._fusion.scale(sums, index)
            combine(sums, total, alpha, beta)
        elif "sum" in buffers:
            combine(self._scaled_sums(index, target.shape), total, alpha, beta)
        else:
            self._add_product(index, range(problem.k), total, alpha, beta)
        self._fusion.finish(total, index)
        if total is not target:
            convert(total, target)

    def _scaled_sums(self, index: tuple[slice, ...], shape: tuple[int, ...]) -> Array:
        problem = self._product.problem
        exact = self._product.buffers["sum"].view(self._scratch, shape)
        length = SCALE_BLOCK if problem.block_scales else problem.k

        def stretch(start: int) -> Array:
            self._add_product(index, range(start, min(start + length, problem.k)), exact, 1, 0)
            sums = exact.astype(numpy_dtype(problem.scalar_type), copy=length < problem.k)
            self._fusion.scale(sums, index, start)
            return sums

        total = stretch(0)
        for start in range(length, problem.k, length):
            total += stretch(start)
        return total

    def _add_product(
        self, index: tuple[slice, ...], terms: range, total: Array, alpha: Any, beta: Any
    ) -> None:
        problem, step = self._product.problem, self._product.extents[-1]
        *batch, rows, columns = index
        for start in terms[::step]:
            depth = slice(start, min(start + step, terms.stop))
            a = self._factor("a", problem.a, batch, rows, depth)
            b = self._factor("b", problem.b, batch, depth, columns)
            self._product.engine.multiply(a, b, total, alpha, beta if start == terms.start else 1)

    def _factor(self, name: str, operand: Operand, batch: list[slice], rows: slice, columns: slice) -> Array:
        """A panel of `a` or `b` as the engine takes it, with an extent of 1 on each broadcast axis."""
        distinct = [cut if step else slice(1) for cut, step in zip(batch, operand.batch_strides, strict=True)]
        index = (*distinct, rows, columns)
        source = self._arrays[name][index]
        if name not in self._product.buffers:
            return source
        panel = self._product.buffers[name].view(self._scratch, source.shape)
        if self._in_scratch.get(name) != index:
            convert(source, panel, conjugate=operand.conjugated)
            self._in_scratch[name] = index
        return panel
