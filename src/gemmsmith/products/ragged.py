"""Checks a ragged call, and describes it as the ordinary call of its first group with a step to the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from gemmsmith.arrays.numpy import host_array
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.ragged import ENDS, RaggedProblem, dense_fields
from gemmsmith.core.view import View, dense_strides
from gemmsmith.products.overlap import check_distinct
from gemmsmith.products.shapes import broadcast

if TYPE_CHECKING:
    from gemmsmith.products.request import Description, Request


def describe(request: Request, dense: Callable[[Request], Description]) -> Description:
    """`a` is x. `b` is w if M is ragged, and y if K is."""
    ends = _checked_factors(request)
    (groups,), is_outer = ends.shape, request.ragged == "k"
    x, b = request.a, request.b
    shape = (groups, x.shape[1], b.shape[1]) if is_outer else (x.shape[0], b.shape[2])
    steps = {"b": 0 if is_outer else b.strides[0]}

    def first(name: str, view: View, whole: View | None) -> View:
        """`whole` is `view` with a leading axis for the groups, if it has one."""
        steps[name] = 0 if whole is None else whole.strides[0]
        return view if whole is None else _first(whole)

    def like_result(name: str, view: View) -> View:
        if (whole := broadcast(view, shape)) is None:
            raise ArgumentError(f"{name} of shape {view.shape} does not broadcast to the result's {shape}")
        return first(name, view, whole if is_outer else None)

    def extra(name: str, view: View) -> View:
        if name == "bias" and not is_outer and len(view.shape) == 2:
            if (whole := broadcast(view, (groups, shape[-1]))) is None:
                raise ArgumentError(f"bias has shape {view.shape}, not {(groups, shape[-1])} or {shape[-1:]}")
            return first(name, view, whole)
        if name.startswith("scale"):
            return first(name, view, _scales_by_group(name, view, groups, is_outer))
        return like_result(name, view)

    extras = {name: x for name, x in request.extras.items() if name != ENDS}
    one = request._replace(
        a=x._replace(shape=x.shape[::-1], strides=x.strides[::-1]) if is_outer else x,
        b=b if is_outer else _first(b),
        c=request.c and like_result("c", request.c),
        out=request.out and like_result("out", _checked_out(request.out, shape)),
        extras={name: extra(name, x) if isinstance(x, View) else x for name, x in extras.items()},
        ragged=None,
    )
    described = dense(one)
    result = described.result
    if is_outer:
        result = result._replace(
            shape=shape, strides=request.out.strides if request.out else dense_strides(shape)
        )
        steps["out"] = result.strides[0]
    if described.problem is None or (is_outer and not groups):
        return described._replace(result=result, problem=None)
    _check_block_scales(described.problem, is_outer)
    problem = _in_groups(described.problem, request, ends, steps) if groups else _zeros(described.problem)
    return described._replace(result=result, problem=problem)


def host_check(request: Request) -> Callable[[int], int]:
    """Passes the address of the ends on, if they are in order and within x."""
    view, rows = request.extras[ENDS], request.a.shape[0]
    assert isinstance(view, View)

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


def _checked_factors(request: Request) -> View:
    """Gives the ends."""
    x, b, ends = request.a, request.b, request.extras[ENDS]
    if not isinstance(ends, View) or len(ends.shape) != 1:
        raise ArgumentError(f"ends must have one axis, but its shape is {getattr(ends, 'shape', ())}")
    if not ends.dtype.is_integer or ends.negated:
        raise ArgumentTypeError(
            f"ends must hold integers, not {'lazily negated ' * ends.negated}{ends.dtype}"
        )
    if x.structure or b.structure:
        raise ArgumentError("a ragged product takes no structured operand")
    if request.ragged == "k":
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


def _checked_out(out: View, shape: tuple[int, ...]) -> View:
    if out.shape != shape:
        raise ArgumentError(f"out has shape {out.shape}, not {shape}")
    check_distinct(out)
    return out


def _first(view: View) -> View:
    return view._replace(shape=view.shape[1:], strides=view.strides[1:])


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


def _check_block_scales(problem: Problem, is_outer: bool) -> None:
    for scale in problem.block_scales:
        if is_outer or (scale.side == "a" and scale.span > 1):
            raise ArgumentError(f"{scale.name} has a scale for each block of rows, which groups would cut")


def _in_groups(problem: Problem, request: Request, ends: View, steps: dict[str, int]) -> RaggedProblem:
    def lifted(name: str, operand: Operand) -> Operand:
        return replace(operand, batch_strides=(steps.get(name, 0) if ends.shape[0] > 1 else 0,))

    assert request.ragged is not None
    return replace(
        RaggedProblem(
            **dense_fields(problem), axis=request.ragged, ends_dtype=ends.dtype, ends_stride=ends.strides[0]
        ),
        batch=ends.shape,
        a=lifted("a", problem.a),
        b=lifted("b" if problem.k else "", problem.b),
        c=problem.c and lifted("c", problem.c),
        out=lifted("out", problem.out),
        out_is_c=problem.out_is_c and steps["c"] == steps["out"],
        block_scales=tuple(replace(x, operand=lifted(x.name, x.operand)) for x in problem.block_scales),
        extras=tuple(replace(x, operand=x.operand and lifted(x.name, x.operand)) for x in problem.extras),
    )


def _zeros(problem: Problem) -> Problem:
    """With no groups, every row lies past the last end."""
    nothing = Operand(problem.a.dtype, (), 0, 0), Operand(problem.b.dtype, (), 0, 0)
    types = problem.product, problem.accumulator, problem.scalar_type
    return Problem(problem.device, (), problem.m, problem.n, 0, *nothing, None, problem.out, *types)
