"""Calls of several products or with several results, each with a backward pass of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from gemmsmith.autodiff import rules
from gemmsmith.autodiff.algebra import Algebra, operand_shape, result_shape
from gemmsmith.call.call import FACTORS, Call, Shape
from gemmsmith.call.outputs import Result, ordinary, outputs_of, results, with_outputs
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.formula import INDICES, Output, Reduction
from gemmsmith.core.promotion import Types, promote, real_part
from gemmsmith.epilogue import ops as elementwise
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

FIRST_ORDER_ONLY = "several outputs, reductions and layers have first derivatives only, in reverse mode"
# Tells the tracer that an argument holds integers.
INTEGERS = np.zeros(1, np.int64)


class Compound(ABC):
    """The forward and backward passes of one kind of call. No framework differentiates their steps."""

    # The terms that autocast applies to.
    factors: Sequence[str]

    def check(self, ops: Algebra, call: Call) -> None:  # noqa: B027
        """Refuses what its products would not, or not in its own words."""

    def count(self, call: Call) -> int:
        """The number of its results."""
        return 1

    @abstractmethod
    def forward(self, ops: Algebra, call: Call, wanted: Collection[str]) -> Sequence[Any]:
        """The results, and then whatever else the gradients of those arrays will need."""

    def kept(self, ops: Algebra, call: Call) -> Collection[int]:
        """The results whose values `backward` reads."""
        return ()

    @abstractmethod
    def backward(
        self,
        ops: Algebra,
        call: Call,
        made: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        """`made` is what `forward` gave. Each result has a cotangent or None, but not all have None."""

    def last_backward(
        self,
        ops: Algebra,
        call: Call,
        made: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        """`backward` where no other will follow, so that it may overwrite what `forward` saved."""
        return self.backward(ops, call, made, cotangents, wanted)


class Mlp(Compound):
    """A layer that ends in a product, which can therefore write into the user's own array."""

    @abstractmethod
    def all_but_last(self, ops: Algebra, call: Call, wanted: Collection[str]) -> tuple[Call, Sequence[Any]]:
        """Runs the rest. Gives the last product, and what the gradients of those arrays will need."""

    def forward(self, ops: Algebra, call: Call, wanted: Collection[str]) -> Sequence[Any]:
        last, saved = self.all_but_last(ops, call, wanted)
        return [ops.product(last), *saved]


def described(ops: Algebra, call: Call) -> list[Result]:
    """The shape and type of each output. An index is as wide as the framework allows."""
    vectors = sum(len(operand_shape(call, name)) == 1 for name in FACTORS)
    shape, types = result_shape(call), ops.types(ordinary(call))
    found = results(call, shape, vectors, types)
    parts = zip(outputs_of(call).parts, call.out_dtype, found, strict=True)
    chosen = [
        given or (ops.nearest(x.dtype) if part.reduction in INDICES else x.dtype) for part, given, x in parts
    ]
    return results(call._replace(out_dtype=chosen), shape, vectors, types)


class SeveralOutputs(Compound):
    """Its backward pass is that of one ordinary epilogue: the sum of each output times its cotangent."""

    factors = FACTORS

    def count(self, call: Call) -> int:
        return len(outputs_of(call).parts)

    def forward(self, ops: Algebra, call: Call, wanted: Collection[str]) -> Sequence[Any]:
        if wanted:
            rules.check_differentiable(ops, ordinary(call), wanted)
            if any(x.dtype.itemsize == 1 and x.dtype.is_float for x in described(ops, call)):
                raise ArgumentTypeError(
                    "a gradient is needed, but none passes through one of several float8 outputs"
                )
        hidden, outputs = list(_hidden(call).values()) if wanted else [], outputs_of(call)
        call = with_outputs(
            call, outputs._replace(parts=(*outputs.parts, *hidden)), (*call.out_dtype, *[None] * len(hidden))
        )
        return ops.outputs(call._replace(out_dtype=tuple(x.dtype for x in described(ops, call))))

    def kept(self, ops: Algebra, call: Call) -> Collection[int]:
        """The epilogue's own input, if it returns that. `exp` would magnify the rounding of a narrow one."""
        parts, scalar = outputs_of(call).parts, ops.types(ordinary(call)).scalar
        if any(len(operand_shape(call, name)) == 1 for name in FACTORS):
            return ()
        is_steep = any(x.reduction == "logsumexp" for x in parts)
        return [
            place
            for place, (x, (_, dtype, _)) in enumerate(zip(parts, described(ops, call), strict=True))
            if x.function.result == 0
            and not x.reduction
            and not dtype.is_integer
            and (dtype is scalar or not (is_steep or dtype.is_complex))
        ][:1]

    def backward(
        self,
        ops: Algebra,
        call: Call,
        made: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        outputs, shape, found = outputs_of(call), result_shape(call), described(ops, call)
        hidden = dict(zip(_hidden(call), made[len(cotangents) :], strict=True))
        active = [place for place, cotangent in enumerate(cotangents) if cotangent is not None]
        # For each active output: its cotangent, any hidden output, and for an index each axis's places.
        groups = []
        for place in active:
            axes, like = found[place].axes, cotangents[place]
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape, -len(shape)))
            group = [ops.reshape(x, kept) for x in (like, hidden.get(place)) if x is not None]
            if outputs.parts[place].reduction in _INDEX_OF:
                group += [ops.reshape(ops.arange(shape[x], like), (shape[x], *[1] * (-1 - x))) for x in axes]
            groups.append(group)

        def total(*inputs: Any) -> Any:
            own, rest = inputs[: outputs.inputs], iter(inputs[outputs.inputs :])
            terms = [
                _weighted(outputs.parts[place], own, shape, *(next(rest) for _ in group))
                for place, group in zip(active, groups, strict=True)
            ]
            return sum(terms[1:], terms[0])

        more = [x for group in groups for x in group]
        kinds = [INTEGERS if ops.dtype(x).is_integer else 1.0 for x in more]
        single = ordinary(call).with_epilogue(trace(total, outputs.inputs - 1 + len(more), kinds), *more)
        types = Types(*map(ops.nearest, ops.types(single)))
        dtype = _widest(types, [found[place].dtype for place in active if not found[place].axes])
        ones = ops.ones(
            (1,) * len(shape), rules.cotangent_type(types._replace(result=dtype)), cotangents[active[0]]
        )
        preactivation = next((made[place] for place in self.kept(ops, call)), None)
        return rules.pullback(
            ops, single._replace(out_dtype=dtype), ops.broadcast(ones, shape), wanted, preactivation
        )


_INDEX_OF: dict[Reduction | None, Reduction] = {"max": "argmax", "min": "argmin", "absmax": "argmax"}


def _hidden(call: Call) -> dict[int, Output]:
    """By each output's place, another that its gradient needs: an index, or an unrounded `logsumexp`."""
    hidden = {}
    for place, (function, reduction, axis) in enumerate(outputs_of(call).parts):
        if reduction == "logsumexp" or reduction in _INDEX_OF:
            function = function.then("abs") if reduction == "absmax" else function
            hidden[place] = Output(function, _INDEX_OF.get(reduction, reduction), axis)
    return hidden


def _weighted(output: Output, inputs: Sequence[Any], shape: Shape, cotangent: Any, *more: Any) -> Any:
    """A term whose derivative is what this output sends back. Of equal extremes, the first takes all."""
    value = as_function(output.function)(*inputs)
    if not more:
        return elementwise.conj(cotangent) * value
    if output.reduction == "logsumexp":
        # Summed in another order than before, a value may pass the `logsumexp`. Its slope then stays one.
        is_over = (below := value - elementwise.real(more[0])) > 0
        return cotangent * elementwise.where(
            is_over, below, elementwise.exp(elementwise.where(is_over, 0, below))
        )
    index, *places = more
    place = places[0] * int(shape[-1]) + places[1] if len(places) == 2 else places[0] if places else 0
    return elementwise.where(
        index == place, cotangent * (abs(value) if output.reduction == "absmax" else value), 0
    )


def _widest(types: Types, matrices: Sequence[DType]) -> DType:
    """As for one output, a matrix that is wider than the product has a gradient as wide."""
    dtype = types.result
    for each in matrices:
        dtype = promote(dtype, each if types.scalar.is_complex else real_part(each))
    return dtype
