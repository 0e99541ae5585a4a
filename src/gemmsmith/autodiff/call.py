"""A call of a product, as a value that rules can take apart and put together."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.library import Spelling
from gemmsmith.arrays.marked import Marked, Marks
from gemmsmith.arrays.registry import understood
from gemmsmith.arrays.types import as_dtype
from gemmsmith.autodiff.float8 import Lines, check_range
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula
from gemmsmith.core.precision import Mode, check_mode
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.core.structure import Structure
from gemmsmith.dispatch.tuning import store
from gemmsmith.products.arguments import gather
from gemmsmith.products.caller import Caller
from gemmsmith.products.fusion import Fusion, fusion_of
from gemmsmith.products.request import describe
from gemmsmith.runtime.gpu import setting

Shape = tuple[int, ...]

FACTORS = ("a", "b")
SCALES = ("scale_a", "scale_b")
# What multiplies `a @ b`.
MULTIPLIERS = ("alpha", *SCALES)

_RAGGED_AXES: dict[str, RaggedAxis] = {"ragged_matmul": "m", "ragged_outer": "k"}

_caller = Caller(capacity=4096)
store.watch(_caller.forget)


class Options(NamedTuple):
    precision: Mode
    batch_invariant: bool = False
    impl: str | None = None
    # Set where the call only rounds a gradient, its `c`, to float8: the parts that must each survive that.
    checked: Lines | None = None


class Call(NamedTuple):
    # The name of the public function.
    kind: str
    # Arrays and numbers, by the names of `matmul`'s arguments. Each of `epilogue_args` has a name of its own.
    terms: Mapping[str, Any]
    # Of the terms that are read in a special way.
    marks: Mapping[str, Marks]
    options: Options
    function: Formula | None = None
    out_dtype: DType | None = None

    @property
    def arrays(self) -> dict[str, Any]:
        return arrays_of(self)

    @property
    def argument_names(self) -> list[str]:
        count = 0 if self.function is None else self.function.inputs - 1
        return [f"epilogue_args[{number}]" for number in range(count)]

    def structure(self, name: str) -> Structure | None:
        return self.marks[name].structure if name in self.marks else None

    def with_terms(self, terms: Mapping[str, Any]) -> Call:
        return Call(
            self.kind, {**self.terms, **terms}, self.marks, self.options, self.function, self.out_dtype
        )

    def with_epilogue(self, function: Formula, *more: Any) -> Call:
        """With another function, which takes the present arguments and then `more`."""
        call = self._replace(function=function)
        names = call.argument_names[len(self.argument_names) :]
        return call.with_terms(dict(zip(names, more, strict=True)))

    def without(self, *names: str) -> Call:
        return self._replace(
            terms={name: value for name, value in self.terms.items() if name not in names},
            marks={name: marks for name, marks in self.marks.items() if name not in names},
        )

    def before_epilogue(self, out_dtype: DType) -> Call:
        return self.without(*self.argument_names)._replace(function=None, out_dtype=out_dtype)

    def bare(self, out_dtype: DType) -> Call:
        """Only the factors and their multipliers."""
        return self.before_epilogue(out_dtype).without("c", "beta", "bias")

    def run(self, out: Any = None, stream: Any = None) -> Any:
        """On arrays that nothing watches."""
        if self.options.checked is not None:
            assert self.out_dtype is not None
            check_range(self.terms["c"], self.out_dtype, self.options.checked, stream)
        operands, options, fusion = self._arguments()
        return _caller.call(*operands, out, stream, options, setting(), fusion)

    def understood(self, **like_result: Any) -> tuple[Call, Spelling]:
        """With labels checked and elements spelled out, which the spelling also does for the other arrays."""
        marked = {name: Marked(self.terms[name], marks) for name, marks in self.marks.items()}
        terms = {**self.terms, **marked, **like_result}
        spelling = understood(terms, self.function, _RAGGED_AXES.get(self.kind))
        changed = {
            name: x for name, x in spelling.terms.items() if name in self.terms and x is not terms[name]
        }
        return self.with_terms(
            {name: x.array if name in marked else x for name, x in changed.items()}
        ), spelling

    def check(self) -> None:
        """Raises for bad shapes, types and options, without reading any matrix."""
        operands, options, fusion = self._arguments()
        arguments = gather(*operands, None, None, options, fusion)
        describe(arguments.request._replace(impl=None), arguments.gpu)

    def _arguments(self) -> tuple[tuple[Any, Any, Any, Any, Any], tuple[Any, Any, Any, Any], Fusion | None]:
        terms = {
            **self.terms,
            **{name: Marked(self.terms[name], marks) for name, marks in self.marks.items()},
        }
        operands = (terms["a"], terms["b"], terms.get("c"), terms.get("alpha", 1), terms.get("beta"))
        extras = {
            name: terms[name] for name in (*SCALES, "bias", *self.argument_names, "ends") if name in terms
        }
        fusion = (
            Fusion(self.function, extras, _RAGGED_AXES.get(self.kind)) if extras or self.function else None
        )
        precision, batch_invariant, impl, _ = self.options
        return operands, (self.out_dtype, batch_invariant, impl, precision), fusion


def arrays_of(call: Call) -> dict[str, Any]:
    """`call.arrays`, for code that `torch.compile` traces."""
    return {name: value for name, value in call.terms.items() if not is_number(value)}


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex))


def parse(
    kind: str,
    default_precision: Mode,
    *,
    a: Any,
    b: Any,
    ends: Any = None,
    c: Any = None,
    alpha: Any = 1,
    beta: Any = None,
    bias: Any = None,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = (),
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    batch_invariant: bool = False,
    impl: str | None = None,
) -> Call:
    """The precision is settled here, so that a backward pass has that of its forward call."""
    given = {"a": a, "b": b, "alpha": alpha}
    given.update({name: x for name, x in (("ends", ends), ("c", c), ("beta", beta)) if x is not None})
    batch_invariant = bool(batch_invariant) if isinstance(batch_invariant, np.bool_) else batch_invariant
    fusion = fusion_of(bias, epilogue, epilogue_args, scale_a, scale_b)
    if fusion is not None:
        given.update(fusion.extras)
    return Call(
        kind,
        {name: x.array if isinstance(x, Marked) else _plain(name, x) for name, x in given.items()},
        {name: x.marks for name, x in given.items() if isinstance(x, Marked)},
        Options(default_precision if precision is None else check_mode(precision), batch_invariant, impl),
        None if fusion is None else fusion.function,
        None if out_dtype is None else as_dtype(out_dtype),
    )


def _plain(name: str, value: Any) -> Any:
    """Any library's number on the host as Python's."""
    if name in (*FACTORS, "c", "ends") or type(value) in (int, float, complex):
        return value
    if isinstance(value, (np.generic, np.ndarray)) and not value.shape:
        return value.item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value
