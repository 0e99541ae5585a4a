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
from gemmsmith.kernels.gemm.spec import GemmSpec, LoadMixed, Schedule, Store
from gemmsmith.kernels.spec import EpilogueSpec, SimtSpec, TensorSpec
from gemmsmith.runtime.gpu import Arguments

# What one product takes in a run: those of `PLACES`, and then its extras.
Values = Sequence[Scalar]

PLACES = {name: place for place, name in enumerate(("a", "b", "c", "out", "alpha", "beta", "zero"))}


# The side of the plain kernel's tiles.
PLAIN_WIDTH = 64


@dataclasses.dataclass(frozen=True)
class ListConfig:
    product: GemmSpec | SimtSpec
    # The most products that one launch takes.
    capacity: int
    # Those of "a" and "b" that threads load an element at a time, with any strides.
    strided: tuple[str, ...] = ()
    # Those that run along K in some products and across it in others.
    turning: tuple[str, ...] = ()
    # The inputs of the epilogue that some products lack. There they have no rows, and so read as zeros.
    optional: tuple[str, ...] = ()

    @property
    def kernel(self) -> tuple[str, *tuple[object, ...]]:
        product = self.product
        epilogue = dataclasses.replace(product.epilogue, optional=self.optional)
        if isinstance(product, SimtSpec):
            # The widest sums leave fewer registers for the elements on their way.
            depth = 8 if product.accumulator.itemsize > 8 else 16
            return (
                "simt",
                dataclasses.replace(product, epilogue=epilogue, capacity=self.capacity),
                PLAIN_WIDTH,
                depth,
            )
        a, b = (
            LoadMixed(x.dtype, x.k_major, name in self.strided, name in self.turning)
            for name, x in (("a", product.a), ("b", product.b))
        )
        store, schedule = Store(product.store.route), Schedule(capacity=self.capacity)
        return "gemm.kernel", dataclasses.replace(
            product, a=a, b=b, epilogue=epilogue, store=store, schedule=schedule
        )


class EntryArguments:
    """Its values of the kernel's parameters. Those in `late` are only examples of what each run brings."""

    def __init__(self, member: Member, config: ListConfig) -> None:
        self._member, self._config = member, config
        self._problem, self._lacking = _completed(member.problem, config)
        self.fixed: dict[str, int] = {}
        self.late: Arguments = {name: self._factor(name) for name in "ab"} | self._epilogue()

    def picker(self) -> Callable[[Values], Sequence[Scalar]]:
        """From a run's values to those of `late`."""
        member, places = self._member, dict(PLACES)
        if member.swapped:
            places["a"], places["b"] = places["b"], places["a"]
        for number, extra in enumerate(member.problem.extras):
            places[f"input{number}"] = len(PLACES) + member.extra_names.index(extra.name)
        unread = [*self._lacking, *("ab" if member.problem.k == 0 else ())]
        places |= dict.fromkeys(unread, PLACES["zero"])
        pick = operator.itemgetter(*(places[name.removesuffix("_imaginary")] for name in self.late))
        if all(name in places for name in self.late):
            return pick
        # A complex number fills two parameters. An address is its own real part.
        parts = [operator.attrgetter("real" if name in places else "imag") for name in self.late]
        return lambda values: [part(value) for part, value in zip(parts, pick(values), strict=True)]

    def _factor(self, name: str) -> View:
        problem, product = self._problem, self._config.product
        operand, shape = problem.operands()[name]
        if not isinstance(product, GemmSpec):
            by_rows = abs(operand.column_stride) <= abs(operand.row_stride)
            self.fixed[f"{name}_along_k"] = int(by_rows == (name == "a"))
            return view_of(operand, shape, problem.device)
        by_rows = product.a.k_major if name == "a" else not product.b.k_major
        if name in self._config.turning:
            lies_by_rows = self._member.side(name).k_major == (name == "a")
            self.fixed |= {f"{name}_transposed": int(lies_by_rows != by_rows), "K": problem.k}
            # TMA takes a matrix in the order of memory, and threads in that of the tile.
            by_rows = by_rows if name in self._config.strided else lies_by_rows
        batch = [size if step else 1 for size, step in zip(problem.batch, operand.batch_strides, strict=True)]
        if by_rows:
            return view_of(operand, (*batch, *shape[-2:]), problem.device)
        return view_of(operand.transposed(), (*batch, shape[-1], shape[-2]), problem.device)

    def _epilogue(self) -> dict[str, View | int | float]:
        arguments = epilogue_arguments(self._problem, loose=True)
        for name, form in input_forms(self._config.product.epilogue).items():
            view = arguments[name]
            assert isinstance(view, View)
            shape = list(form.collapsed(view.shape, 1))
            if name in self._lacking:
                shape[len(self._problem.batch)] = 0
            arguments[name] = view._replace(shape=tuple(shape))
        return arguments


def input_forms(epilogue: EpilogueSpec) -> dict[str, TensorSpec]:
    """The arrays that it reads, by the names of their parameters."""
    forms = {"c": epilogue.c} | {f"input{n}": extra.tensor for n, extra in enumerate(epilogue.inputs)}
    return {name: form for name, form in forms.items() if form is not None}


def _completed(problem: Problem, config: ListConfig) -> tuple[Problem, list[str]]:
    """With the batch axis and the addends that the kernel has, and the parameters that it lacks itself."""
    epilogue, lacking = config.product.epilogue, []
    if epilogue.c is not None and problem.c is None:
        lacking += ["c", "beta"]
        problem = dataclasses.replace(problem, c=_nothing(epilogue.c.dtype, problem), beta="host")
    if len(problem.extras) < len(epilogue.inputs):
        lacking += [f"input{len(problem.extras)}"]
        form = epilogue.inputs[-1].tensor
        bias = Extra("bias", "bias", None if form is None else _nothing(form.dtype, problem))
        problem = dataclasses.replace(problem, extras=(*problem.extras, bias))
    return with_batch_axis(problem) if config.product.batch_axes else problem, lacking


def _nothing(dtype: DType, problem: Problem) -> Operand:
    return Operand(dtype, (0,) * len(problem.batch), 0, 0)
