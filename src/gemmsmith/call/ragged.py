"""Checks a ragged call, and describes it as the ordinary call of its first group with a step to the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gemmsmith.arrays.numpy import host_array
from gemmsmith.call.call import ROWS, SCALARS, SCALES, Call
from gemmsmith.call.overlap import check_distinct
from gemmsmith.call.shapes import broadcast
from gemmsmith.core.dtypes import int32
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.problem import Gathered, Operand, Problem, matrix_strides
from gemmsmith.core.view import View, dense_strides


class Groups:
    """The groups of an adopted ragged call. `a` is x, and `b` is w if M is ragged and y if K is."""

    def __init__(self, call: Call) -> None:
        # The gathered factors, as they are stored.
        self._stored = {name: call.terms[name] for name, rows in ROWS.items() if rows in call.terms}
        call = _as_gathered(call)
        self._call, self._ends, self._is_outer = call, _checked_ends(call), call.ragged == "k"
        x, b, (self._count,) = call.terms["a"], call.terms["b"], self._ends.shape
        self._shape = (self._count, x.shape[1], b.shape[1]) if self._is_outer else (x.shape[0], b.shape[2])
        # The elements from one group to the next, of the terms that have an axis for the groups.
        self._steps: dict[str, int] = {}
        terms = {name: x for name, x in call.terms.items() if name != "ends"}
        for name, view in terms.items():
            if isinstance(view, View) and name not in SCALARS and (whole := self._by_group(name, view)):
                terms[name] = whole._replace(shape=whole.shape[1:], strides=whole.strides[1:])
                self._steps[name] = whole.strides[0]
        if self._is_outer:
            matrix = x.quantization and x.quantization.transposed()
            terms["a"] = x._replace(shape=x.shape[::-1], strides=x.strides[::-1], quantization=matrix)
        # The ordinary call of the first group, were it as long as all of them.
        self.first = call._replace(kind="matmul", terms=terms)

    def whole(self, result: View, problem: Problem | None) -> tuple[View, Problem | None]:
        """The result and the problem of the call, from those of `first`."""
        steps, out = self._steps, self._call.terms.get("out")
        if self._is_outer:
            result = result._replace(
                shape=self._shape, strides=out.strides if out else dense_strides(self._shape)
            )
            steps = {**steps, "out": result.strides[0]}
        if problem is None or (self._is_outer and not self._count):
            return result, None
        for scale in problem.block_scales:
            if self._is_outer or (scale.role == "a_scales" and scale.span > 1):
                raise ArgumentError(
                    f"{scale.name} has a scale for each block of rows, which groups would cut"
                )
        if not self._count:
            return result, _zeros(problem)

        def by_group(operand: Operand) -> Operand:
            if operand.name in self._stored and problem.k:
                operand = self._gathered(operand)
            moves = self._count > 1 and (problem.k or operand.role != "b")
            return replace(operand, batch_strides=(steps.get(operand.name, 0) if moves else 0,))

        dtype = self._ends.dtype
        ends = Operand(dtype, self._ends.strides, 0, 0, dtype.itemsize, name="ends", role="ends")
        grouped = problem.map_operands(by_group, batch=(self._count,), ragged=self._call.ragged)
        out_is_c = problem.out_is_c and steps.get("c") == steps.get("out")
        return result, replace(grouped, inputs=(*grouped.inputs, ends), out_is_c=out_is_c)

    def _gathered(self, factor: Operand) -> Operand:
        stored = self._stored[factor.name]
        (lines, width), (down, across) = stored.shape, stored.strides
        steps = matrix_strides(lines, width, down, across, stored.dtype)
        down, across = steps[:: -1 if self._is_outer and factor.name == "a" else 1]
        encoding = Gathered(lines, ROWS[factor.name])
        return replace(factor, row_stride=down, column_stride=across, encoding=encoding)

    def _by_group(self, name: str, view: View) -> View | None:
        """The term with a leading axis for the groups, or None if they share it."""
        shape, groups, is_outer = self._shape, self._count, self._is_outer
        if name in ("a", "b"):
            return view if name == "b" and not is_outer else None
        if name in SCALES:
            return _scales_by_group(name, view, groups, is_outer)
        if name == "bias" and not is_outer and len(view.shape) == 2:
            if (whole := broadcast(view, (groups, shape[-1]))) is None:
                raise ArgumentError(f"bias has shape {view.shape}, not {(groups, shape[-1])} or {shape[-1:]}")
            return whole
        if name == "out":
            if view.shape != shape:
                raise ArgumentError(f"out has shape {view.shape}, not {shape}")
            check_distinct(view)
        if (whole := broadcast(view, shape)) is None:
            raise ArgumentError(f"{name} of shape {view.shape} does not broadcast to the result's {shape}")
        return whole if is_outer else None


def _as_gathered(call: Call) -> Call:
    """With each gathered factor as long as the term that picks its rows, and without that term."""
    for name, rows in ROWS.items():
        if (picks := call.terms.get(rows)) is not None:
            assert picks.dtype is int32 and (picks.strides == (1,) or picks.shape[0] < 2)
            stored = call.terms[name]
            call = call.without(rows).with_terms(
                {name: stored._replace(shape=(*picks.shape, stored.shape[1]))}
            )
    return call


def host_check(call: Call) -> Callable[[int], int]:
    """Passes the address of the ends on, if they are in order and within x."""
    view, rows = call.terms["ends"], _as_gathered(call).terms["a"].shape[0]

    def check(address: int) -> int:
        previous = 0
        for group, end in enumerate(host_array(view._replace(address=address)).tolist()):
            if end < previous:
                raise ArgumentError(f"ends must not decrease, but ends[{group}] is {end}, after {previous}")
            if end > rows:
                raise ArgumentError(f"ends[{group}] is {end}, but x has only {rows} rows")
            previous = end
        return address

    return check


def _checked_ends(call: Call) -> View:
    """The view of the ends, once they and the factors have been checked."""
    x, b, ends = call.terms["a"], call.terms["b"], call.terms["ends"]
    if not isinstance(ends, View) or len(ends.shape) != 1:
        raise ArgumentError(f"ends must have one axis, but its shape is {getattr(ends, 'shape', ())}")
    if not ends.dtype.is_integer or ends.negated:
        raise ArgumentTypeError(
            f"ends must hold integers, not {'lazily negated ' * ends.negated}{ends.dtype}"
        )
    if x.structure or b.structure:
        raise ArgumentError("a ragged product takes no structured operand")
    if call.ragged == "k":
        if len(x.shape) != 2 or len(b.shape) != 2 or x.shape[0] != b.shape[0]:
            raise ArgumentError(
                f"x must be (T, K) and y (T, N), but their shapes are {x.shape} and {b.shape}"
            )
    elif len(x.shape) != 2 or b.shape[:-1] != (*ends.shape, x.shape[1]):
        raise ArgumentError(
            f"x must be (T, K), w (G, K, N) and ends (G,), but their shapes are {x.shape}, {b.shape} and "
            f"{ends.shape}"
        )
    return ends


def _scales_by_group(name: str, view: View, groups: int, is_outer: bool) -> View | None:
    """Scales with a leading G, as (G, rows, columns). Those of `w` may leave out axes of length one."""
    if name == "scale_b" and not is_outer and view.shape[:1] == (groups,) and len(view.shape) < 3:
        missing = 3 - len(view.shape)
        shape, strides = (
            (groups, *[1] * missing, *view.shape[1:]),
            (view.strides[0], *[0] * missing, *view.strides[1:]),
        )
        return view._replace(shape=shape, strides=strides)
    if len(view.shape) != 3 or (name == "scale_a" and not is_outer):
        return None
    if (whole := broadcast(view, (groups, *view.shape[1:]))) is None:
        raise ArgumentError(f"{name} has shape {view.shape}, but there are {groups} groups")
    return whole


def _zeros(problem: Problem) -> Problem:
    """With no groups, every row lies past the last end."""
    a, b = (Operand(each.dtype, (), 0, 0, name=each.name) for each in (problem.a, problem.b))
    types = problem.product, problem.accumulator, problem.scalar_type
    return Problem.bare(problem.device, (problem.m, problem.n, 0), a, b, problem.out, *types)
