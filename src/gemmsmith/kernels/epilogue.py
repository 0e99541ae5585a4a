"""The one place where a finished sum becomes an element of the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.promotion import integer_range, real_part
from gemmsmith.kernels import formulas
from gemmsmith.kernels.config import EpilogueConfig, TensorForm
from gemmsmith.kernels.elements import (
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


class Epilogue:
    """Declares `out`, those of `alpha`, `c` and `beta` that it uses, and `extra0` and so on.

    `shape` is (*batch, M, N). A complex number from the host has a second parameter, `<name>_imaginary`.
    """

    def __init__(self, config: EpilogueConfig, shape: Index) -> None:
        self.config = config
        self._out = self._tensor("out", config.out, shape)
        self.out = self._out.buffer
        # The inputs that have the result's shape, and those that are one number.
        self.tensors: dict[str, Tensor] = {}
        self._numbers: dict[str, Callable[[], Number]] = {}
        self._declare_scalar("alpha", config.alpha)
        if config.c is not None:
            self.tensors["c"] = self._tensor("c", config.c, shape)
        self._declare_scalar("beta", config.beta)
        for number, extra in enumerate(config.extras):
            if extra.form is None:
                self._declare_scalar(f"extra{number}", "host")
            else:
                self.tensors[f"extra{number}"] = self._tensor(f"extra{number}", extra.form, shape)

    def value(self, total: Any, index: Index, fetched: Mapping[str, Any] | None = None) -> Any:
        """A real result's element at `index`, which may lie outside it, rounded once to its type.

        `fetched` has the elements of those of `tensors` that the caller has read itself.
        """
        return self._result((total,), index, fetched or {})[0]

    def store(self, total: Any, index: Index) -> None:
        """A complex total is a pair."""
        self._out.write(index, self._result(total if isinstance(total, tuple) else (total,), index, {}))

    def _result(self, total: Number, index: Index, fetched: Mapping[str, Any]) -> Number:
        def read(name: str, as_integer: bool = False) -> Number:
            if name in self._numbers:
                return self._working(self._numbers[name]())
            number = (fetched[name],) if name in fetched else self.tensors[name].read(index)
            is_exact = as_integer and self.tensors[name].dtype.is_integer
            return converted(number, dtypes.int64) if is_exact else self._working(number)

        config, value = self.config, self._working(total)
        extras: dict[str, list[Number]] = {"scale": [], "bias": [], "argument": []}
        integers = config.function.integer_inputs if config.function else ()
        for position, extra in enumerate(config.extras):
            number = read(
                f"extra{position}", extra.role == "argument" and 1 + len(extras["argument"]) in integers
            )
            extras[extra.role].append(negated(number) if extra.negated else number)
        for scale in extras["scale"]:
            value = multiply_add(self._scaling(scale), value)
        if config.alpha is not None:
            value = self._add_term(self._scaling(read("alpha")), config.alpha, value, ())
        if config.c is not None:
            value = self._add_term(read("beta"), config.beta, read("c"), value)
        for bias in extras["bias"]:
            value = add(value, bias)
        if config.function is not None:
            inputs = [tuple(part.named("input") for part in x) for x in (value, *extras["argument"])]
            value = formulas.evaluate(config.function, inputs, working_type(config.scalar_type))
        # Both parts are computed before either is written, since `out` may be `c`.
        return tuple(self._rounded(part.named("result") if len(value) > 1 else part) for part in value)

    def _scaling(self, factor: Number) -> Number:
        """`alpha` or a scale, as it meets the sum."""
        return factor

    def _add_term(self, scale: Number, kind: str | None, term: Number, total: Number) -> Number:
        """A part of the scale that is zero adds nothing, so that it does not turn Inf into NaN."""
        scalar = self.config.scalar_type
        if scalar.is_integer or (kind == "host" and not scalar.is_complex):
            return multiply_add(scale, term, total)
        result: list[Any] = [*total, 0, 0][: part_count(scalar)]
        for i, factor in enumerate(scale):
            for j, part in enumerate(term):
                grown = T.fma(-factor if i & j else factor, part, result[i ^ j])
                result[i ^ j] = T.if_then_else(factor == 0, result[i ^ j], grown).named("term")
        return tuple(result)

    def _working(self, number: Number) -> Number:
        scalar = self.config.scalar_type
        return converted(converted(number, real_part(scalar)), working_type(scalar))

    def _rounded(self, part: T.Value) -> T.Value:
        scalar, out = real_part(self.config.scalar_type), real_part(self.config.out.dtype)
        value = T.cast(part, scalar)
        if out.is_integer and not scalar.is_integer:
            # Adding and removing this rounds to an even integer, where the cast alone would truncate.
            shift = T.cast(1.5 * 2.0 ** (23 if scalar is dtypes.float32 else 52), scalar)
            value = (value + shift) - shift
        elif out.is_integer and out.itemsize == 1:
            inner, outer = integer_range(out), integer_range(scalar)
            value = T.clamp(value, max(inner[0], outer[0]), min(inner[-1], outer[-1]))
        return T.cast(value, out)

    def _tensor(self, name: str, form: TensorForm, shape: Index) -> Tensor:
        return Tensor(name, form, shape)

    def _declare_scalar(self, name: str, kind: str | None) -> None:
        dtype = self.config.scalar_type
        if kind == "device":
            tensor = Tensor(name, TensorForm(dtype, -1, dtype.itemsize), (1,))
            self._numbers[name] = lambda: tensor.read((0,))
        elif kind == "host":
            names = (name, f"{name}_imaginary")[: part_count(dtype)]
            number = tuple(T.parameter(each, real_part(dtype)) for each in names)
            self._numbers[name] = lambda: number
