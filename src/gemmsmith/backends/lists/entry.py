"""One product as a list's kernel sees it."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence

from gemmsmith.backends.lists.member import Member
from gemmsmith.backends.protocol import Scalar
from gemmsmith.backends.tile.gemm.recipe import with_batch_axis
from gemmsmith.backends.tile.operands import epilogue_arguments, view_of
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Extra, Operand, Problem
from gemmsmith.core.view import View
from gemmsmith.kernels.gemm.config import GemmConfig
from gemmsmith.kernels.lists.config import ListConfig
from gemmsmith.runtime.gpu import Arguments

# What one product takes in a run: `a`, `b`, `c`, `out`, `alpha`, `beta`, a zero, and then its extras.
Values = Sequence[Scalar]

_PLACES = {name: place for place, name in enumerate(("a", "b", "c", "out", "alpha", "beta", "zero"))}


class EntryArguments:
    """It has the list's batch axis, and zeros for an addend that the product lacks."""

    def __init__(self, member: Member, config: ListConfig) -> None:
        self._member, self._config = member, config
        self.problem = _completed(member.problem, config)
        self.fixed: dict[str, int] = {}
        self.late: Arguments = {name: self._factor(name) for name in "ab"} | self._epilogue()

    def picker(self) -> Callable[[Values], Sequence[Scalar]]:
        """From a run's values to those of `late`."""
        given, places = self._member.problem, dict(_PLACES)
        if self._member.swapped:
            places["a"], places["b"] = places["b"], places["a"]
        for name in [*("ab" if given.k == 0 else ()), *(() if given.c else ("c", "beta"))]:
            places[name] = places["zero"]
        own = {extra.name: place for place, extra in enumerate(given.extras, len(_PLACES))}
        places |= {f"extra{n}": own.get(x.name, places["zero"]) for n, x in enumerate(self.problem.extras)}
        whole = [name.removesuffix("_imaginary") for name in self.late]
        pick = operator.itemgetter(*(places[name] for name in whole))
        if len(set(whole)) == len(whole):
            return pick
        parts = [operator.attrgetter("real" if name in places else "imag") for name in self.late]
        return lambda values: [part(value) for part, value in zip(parts, pick(values), strict=True)]

    def _factor(self, name: str) -> View:
        problem, product = self.problem, self._config.product
        operand, shape = problem.operands()[name]
        if not isinstance(product, GemmConfig):
            by_rows = abs(operand.column_stride) <= abs(operand.row_stride)
            self.fixed[f"{name}_along_k"] = int(by_rows == (name == "a"))
            return view_of(operand, shape, problem.device)
        by_rows = (product.a if name == "a" else product.b).unit_axis == -1
        if name in self._config.turning:
            lies_by_rows = self._member.side(name).k_major == (name == "a")
            self.fixed |= {f"{name}_turned": int(lies_by_rows != by_rows), "K": problem.k}
            # TMA takes a matrix in the order of memory, and threads in that of the tile.
            by_rows = by_rows if name in self._config.strided else lies_by_rows
        batch = [size if step else 1 for size, step in zip(problem.batch, operand.batch_strides, strict=True)]
        if by_rows:
            return view_of(operand, (*batch, *shape[-2:]), problem.device)
        return view_of(operand.transposed(), (*batch, shape[-1], shape[-2]), problem.device)

    def _epilogue(self) -> dict[str, View | int | float]:
        arguments, config = epilogue_arguments(self.problem, loose=True), self._config.product.epilogue
        forms = {"c": config.c} | {f"extra{n}": extra.form for n, extra in enumerate(config.extras)}
        given = self._member.problem
        lacks = {"c": given.c is None}
        for name, form in forms.items():
            if form is not None and isinstance(view := arguments[name], View):
                shape = list(form.collapsed(view.shape, 1))
                if name in self._config.optional and lacks.get(name, len(given.extras) < len(config.extras)):
                    shape[len(self.problem.batch)] = 0
                arguments[name] = view._replace(shape=tuple(shape))
        return arguments


def _completed(problem: Problem, config: ListConfig) -> Problem:
    epilogue, extras = config.product.epilogue, list(problem.extras)
    if epilogue.c is not None and problem.c is None:
        problem = dataclasses.replace(problem, c=_nothing(epilogue.c.dtype, problem), beta="host")
    for place, extra in enumerate(epilogue.extras if len(extras) < len(epilogue.extras) else ()):
        if extra.role == "bias":
            extras.insert(
                place, Extra("bias", "bias", _nothing(extra.form.dtype, problem) if extra.form else None)
            )
    problem = dataclasses.replace(problem, extras=tuple(extras))
    return with_batch_axis(problem) if config.product.batch_axes else problem


def _nothing(dtype: DType, problem: Problem) -> Operand:
    return Operand(dtype, (0,) * len(problem.batch), 0, 0)
