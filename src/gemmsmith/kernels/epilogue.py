"""The epilogue: the one place where a finished accumulator becomes an element of the result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.formula import Formula
from gemmsmith.core.promotion import integer_range, real_part
from gemmsmith.kernels import formulas
from gemmsmith.kernels.scales import scaled, scaled_sum_of_bytes
from gemmsmith.kernels.spec import EpilogueSpec, TensorSpec
from gemmsmith.kernels.tensors import (
    Index,
    Number,
    Tensor,
    add,
    converted,
    multiply_add,
    negated,
    part_count,
    working_type,
)


class Placement(NamedTuple):
    """Where an accumulator fragment lies in the result: its matrix, and its first row and column there."""

    matrix: Index
    row: T.Scalar
    column: T.Scalar
    # Whether it goes to its mirror image instead. In a "conjugate" one, two columns are one complex number.
    mirror: Literal["transpose", "conjugate"] | None = None

    def element(self, i: T.Value, j: T.Value) -> Index:
        if self.mirror == "conjugate":
            return *self.matrix, self.column // 2 + j // 2, 2 * (self.row + i) + j % 2
        return *self.matrix, *(self.row + i, self.column + j)[:: -1 if self.mirror else 1]


class Epilogue:
    """Turns accumulators into elements of the result.

    Declares `out`, those of `alpha`, `c` and `beta` that it uses, and `input0` and so on.
    `shape` is (*batch, M, N). A complex number from the host has a second parameter, `<name>_imaginary`.
    """

    def __init__(self, spec: EpilogueSpec, shape: Index) -> None:
        self.spec, self._shape = spec, shape
        self._clip: tuple[int, T.Scalar] | None = None
        self._is_empty: T.Value | bool = False
        self._out = self._tensor("out", spec.out, shape)
        self.out = self._out.buffer
        # The inputs that have the result's shape, and those that are one number.
        self.tensors: dict[str, Tensor] = {}
        self._numbers: dict[str, Callable[[], Number]] = {}
        self._declare_scalar("alpha", spec.alpha)
        if spec.c is not None:
            self.tensors["c"] = self._tensor("c", spec.c, shape)
        self._declare_scalar("beta", spec.beta)
        for number, each in enumerate(spec.inputs):
            if each.tensor is None:
                self._declare_scalar(f"input{number}", "host")
            else:
                self.tensors[f"input{number}"] = self._tensor(f"input{number}", each.tensor, shape)

    @property
    def reads_matrices(self) -> bool:
        """Whether it has an input that changes along both axes, and so needs many registers."""
        return any(x and not x.repeated for x in (self.spec.c, *(each.tensor for each in self.spec.inputs)))

    def with_output(
        self, function: Formula | None, name: str = "", out: TensorSpec | None = None
    ) -> Epilogue:
        """The epilogue of another function of the same inputs. With no `out`, it only gives a `value`."""
        epilogue = copy.copy(self)
        unrounded = replace(self.spec.out, dtype=self.spec.scalar_type)
        epilogue.spec = replace(self.spec, function=function, out=out or unrounded)
        if out is not None:
            epilogue._out = Tensor(name, out, self._shape)
            epilogue.out = epilogue._out.buffer
        return epilogue

    def bare(self, name: str, out: TensorSpec, shape: Index) -> Epilogue:
        """An epilogue that only rounds, into a result that it declares."""
        epilogue = copy.copy(self)
        epilogue.spec, epilogue._shape = EpilogueSpec(out, self.spec.scalar_type), shape
        return epilogue.with_output(None, name, out)

    def value(self, acc: Number, index: Index, fetched: Mapping[str, T.Value] | None = None) -> Number:
        """What an accumulator becomes at that place, where the `fetched` inputs have those values."""
        return self._result(acc, self._inside(index), fetched or {})

    def stored(self, index: Index) -> Number:
        """What `out` holds there."""
        return self._out.read(index)

    def clipped(self, axis: int, stop: T.Scalar) -> Epilogue:
        """For a group of a ragged M or N: from `stop` on along `axis`, nothing is read or written."""
        epilogue = copy.copy(self)
        epilogue._clip = axis, stop
        return epilogue

    def emptied(self, is_empty: T.Value | bool) -> Epilogue:
        """For a group of a ragged K. An empty one's product is zero even if its scale is infinite."""
        epilogue = copy.copy(self)
        epilogue._is_empty = is_empty
        return epilogue

    def apply(
        self,
        acc: T.Buffer,
        place: Placement,
        into: T.Buffer | None = None,
        fetched: Mapping[str, T.Buffer] | None = None,
        transposed: bool = False,
    ) -> None:
        """Takes a fragment of real accumulators to the result, or else `into` a tile on the way there.

        The fragment may reach outside the result. A mirrored one lies in `into` as a stack of transposed
        squares, and a `transposed` one as one transposed tile. `fetched` has the tiles of those inputs
        that the caller has loaded or computed itself.
        """
        side = acc.shape[1]
        for i, j in T.Parallel(*acc.shape):
            index, value = self._inside(place.element(i, j)), acc[i, j]
            if place.mirror == "conjugate":
                value = T.if_then_else(j % 2 == 0, value, -value)
            result = self._result((value,), index, {name: x[i, j] for name, x in (fetched or {}).items()})
            if into is None:
                self._out.write(index, result)
            elif transposed:
                into[j, i] = result[0]
            else:
                into[(i // side * side + j, i % side) if place.mirror else (i, j)] = result[0]

    def store(self, acc: Any, index: Index) -> None:
        """Takes one thread's accumulator to the result. A complex one is a pair."""
        index = self._inside(index)
        self._out.write(index, self._result(acc if isinstance(acc, tuple) else (acc,), index, {}))

    def _inside(self, index: Index) -> Index:
        """Moves an index past its group's end to outside the result, where accesses have no effect."""
        if self._clip is None:
            return index
        (axis, stop), moved = self._clip, list(index)
        moved[axis] = T.if_then_else(index[axis] < stop, index[axis], self._shape[axis])
        return moved

    def _result(self, acc: Number, index: Index, fetched: Mapping[str, Any]) -> Number:
        def read(name: str, as_integer: bool = False) -> Number:
            if name in self._numbers:
                return self._working((fetched[name],) if name in fetched else self._numbers[name]())
            number = (fetched[name],) if name in fetched else self.tensors[name].read(index)
            is_exact = as_integer and self.tensors[name].dtype.is_integer
            return converted(number, dtypes.int64) if is_exact else self._working(number)

        spec, value = self.spec, self._working(acc)
        inputs: dict[str, list[Number]] = {"scale": [], "bias": [], "argument": []}
        integers = spec.function.integer_inputs if spec.function else ()
        for position, each in enumerate(spec.inputs):
            is_integer = each.role == "argument" and 1 + len(inputs["argument"]) in integers
            number = read(f"input{position}", is_integer)
            inputs[each.role].append(negated(number) if each.negated else number)
        value = self._scaled(value, [self._scaling(scale) for scale in inputs["scale"]])
        if spec.alpha is not None:
            value = self._add_term(self._scaling(read("alpha")), spec.alpha, value, ())
        if spec.c is not None:
            value = self._add_term(read("beta"), spec.beta, read("c"), value)
        for bias in inputs["bias"]:
            value = add(value, bias)
        if spec.function is not None:
            arguments = [tuple(part.named("input") for part in x) for x in (value, *inputs["argument"])]
            value = formulas.evaluate(spec.function, arguments, working_type(spec.scalar_type))
        # Both parts are computed before either is written, since `out` may be `c`.
        return tuple(self._rounded(part.named("result") if len(value) > 1 else part) for part in value)

    def _scaled(self, value: Number, scales: Sequence[Number]) -> Number:
        if not self.spec.scales_bytes:
            return scaled(value, scales, working_type(self.spec.scalar_type))
        # A thread has few rows and many columns.
        first = next(each.tensor for each in self.spec.inputs if each.role == "scale")
        splits_first = first is None or -1 in first.repeated
        return (scaled_sum_of_bytes(value[0], scales[0][0], scales[1][0], splits_first),)

    def _scaling(self, factor: Number) -> Number:
        """`alpha` or a scale, as it meets the sum."""
        return tuple(T.if_then_else(self._is_empty, 0, part) for part in factor)

    def _add_term(self, scale: Number, kind: str | None, term: Number, acc: Number) -> Number:
        """A part of the scale that is zero adds nothing, so that it does not turn Inf into NaN."""
        scalar = self.spec.scalar_type
        if scalar.is_integer or (kind == "host" and not scalar.is_complex):
            return multiply_add(scale, term, acc)
        result: list[Any] = [*acc, 0, 0][: part_count(scalar)]
        for i, factor in enumerate(scale):
            for j, part in enumerate(term):
                grown = T.fma(-factor if i & j else factor, part, result[i ^ j])
                result[i ^ j] = T.if_then_else(factor == 0, result[i ^ j], grown).named("term")
        return tuple(result)

    def _working(self, number: Number) -> Number:
        scalar = self.spec.scalar_type
        return converted(converted(number, real_part(scalar)), working_type(scalar))

    def _rounded(self, part: T.Value) -> T.Value:
        scalar, out = real_part(self.spec.scalar_type), real_part(self.spec.out.dtype)
        value = T.cast(part, scalar)
        if out.is_integer and not scalar.is_integer:
            # Adding and removing this rounds to an even integer, where the cast alone would truncate.
            shift = T.cast(1.5 * 2.0 ** (23 if scalar is dtypes.float32 else 52), scalar)
            value = (value + shift) - shift
        elif out.is_integer and out.itemsize == 1:
            inner, outer = integer_range(out), integer_range(scalar)
            value = T.clamp(value, max(inner[0], outer[0]), min(inner[-1], outer[-1]))
        return T.cast(value, out)

    def _tensor(self, name: str, spec: TensorSpec, shape: Index) -> Tensor:
        if name in self.spec.optional:
            shape = (*shape[:-2], T.dynamic(f"{name}_rows"), shape[-1])
        return Tensor(name, spec, shape)

    def _declare_scalar(self, name: str, kind: str | None) -> None:
        dtype = self.spec.scalar_type
        if kind == "device":
            tensor = Tensor(name, TensorSpec(dtype, -1, dtype.itemsize), (1,))
            self._numbers[name] = lambda: tensor.read((0,))
        elif kind == "host":
            names = (name, f"{name}_imaginary")[: part_count(dtype)]
            number = tuple(T.parameter(each, real_part(dtype)) for each in names)
            self._numbers[name] = lambda: number
