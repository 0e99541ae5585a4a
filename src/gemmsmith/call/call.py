"""`Call`, the one record of a call of a product, and the parsers of the public functions' arguments.

`torch.compile` traces the parsers, so they keep to the Python that `autodiff.torch.compiling` describes.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gemmsmith.arrays.marked import Marked, Marks
from gemmsmith.arrays.registry import to_view
from gemmsmith.call.shapes import Shape as Shape
from gemmsmith.core.choices import Pin, check_impl
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.precision import check_mode
from gemmsmith.core.problem import RaggedAxis, Role
from gemmsmith.core.quantization import Quantization
from gemmsmith.core.structure import Structure
from gemmsmith.core.view import View
from gemmsmith.epilogue.tracing import trace

Lines = Literal["all", "rows", "columns"]

FACTORS = ("a", "b")
SCALARS = ("alpha", "beta")
SCALES = ("scale_a", "scale_b")
# What multiplies `a @ b`.
MULTIPLIERS = ("alpha", *SCALES)
# The terms that are arrays even with no axes. Any other may be a number.
ARRAYS = (*FACTORS, "c", "ends", "out")
# For a factor of a layer's ragged product, the term that picks its rows.
ROWS = {"a": "a_rows", "b": "b_rows"}
RAGGED_AXES: dict[str, RaggedAxis] = {"ragged_matmul": "m", "ragged_outer": "k"}
# The keywords of `gs.matmul`, for the functions that take them as `**options`.
OPTIONS = frozenset(
    [
        "c",
        "alpha",
        "beta",
        "bias",
        "epilogue",
        "epilogue_args",
        "scale_a",
        "scale_b",
        "out",
        "out_dtype",
        "precision",
        "batch_invariant",
        "impl",
        "stream",
    ]
)

# The epilogue's inputs beside its arguments. They apply in this order, so it decides the last bit.
_EPILOGUE_ROLES: dict[str, Role] = {"scale_a": "scale", "scale_b": "scale", "bias": "bias"}
_ONE_OR_A_LIST = ("alpha", "beta", "bias", "scale_a", "scale_b")


class Options(NamedTuple):
    """How a product is to be computed. Exported graphs store the fields in this order."""

    # For these two, None stands for the enclosing block's.
    precision: Any = None
    batch_invariant: Any = False
    impl: Any = None
    # Set where the call only rounds a gradient, its `c`, to float8: the parts that must each survive that.
    checked: Lines | None = None


class Call(NamedTuple):
    """A call of a product.

    `parse_call` fills it with what the user gave, unchecked. `adopt` gives one with views in place of arrays
    and with checked options, and the rules of differentiation take such calls apart and build others.
    """

    # "matmul", a key of RAGGED_AXES, or one of `routing.KINDS`.
    kind: str
    # Arrays and numbers, by the names of `matmul`'s arguments. Each of `epilogue_args` has a name of its own.
    terms: Mapping[str, Any]
    # Of the terms that are read in a special way, where those are not `Marked` themselves.
    marks: Mapping[str, Marks]
    options: Options
    function: Formula | None = None
    out_dtype: Any = None
    stream: Any = None
    pin: Pin | None = None

    @property
    def arrays(self) -> dict[str, Any]:
        return arrays_of(self)

    @property
    def views(self) -> dict[str, View]:
        return {name: value for name, value in self.terms.items() if isinstance(value, View)}

    @property
    def ragged(self) -> RaggedAxis | None:
        return RAGGED_AXES.get(self.kind)

    @property
    def argument_names(self) -> list[str]:
        return [argument_name(place) for place in range(self.function.inputs - 1 if self.function else 0)]

    @property
    def epilogue_inputs(self) -> dict[str, Any]:
        """The scales, the bias and the function's arguments."""
        names = (*_EPILOGUE_ROLES, *self.argument_names)
        return {name: self.terms[name] for name in names if name in self.terms}

    def structure(self, name: str) -> Structure | None:
        return self.marks[name].structure if name in self.marks else None

    def quantization(self, name: str) -> Quantization | None:
        return self.marks[name].quantization if name in self.marks else None

    def with_terms(self, terms: Mapping[str, Any]) -> Call:
        kind, own, marks, options, function, out_dtype, stream, pin = self
        return Call(kind, {**own, **terms}, marks, options, function, out_dtype, stream, pin)

    def with_epilogue(self, function: Formula, *more: Any) -> Call:
        """With another function, which takes the present arguments and then `more`."""
        call = self._replace(function=function)
        names = call.argument_names[len(self.argument_names) :]
        return call.with_terms(dict(zip(names, more, strict=True)))

    def with_marked_terms(self) -> Call:
        """With the marks on the arrays themselves, as a user gives them."""
        marked = {name: Marked(self.terms[name], marks) for name, marks in self.marks.items()}
        return self.with_terms(marked)._replace(marks={}) if marked else self

    def without(self, *names: str) -> Call:
        return self._replace(
            terms={name: value for name, value in self.terms.items() if name not in names},
            marks={name: marks for name, marks in self.marks.items() if name not in names},
        )

    def without_owners(self) -> Call:
        """With views that keep no array alive."""
        bare = {name: view._replace(owner=None) for name, view in self.views.items()}
        return self.with_terms(bare)._replace(stream=None)

    def before_epilogue(self, out_dtype: Any) -> Call:
        return self.without(*self.argument_names)._replace(function=None, out_dtype=out_dtype)

    def bare(self, out_dtype: Any) -> Call:
        """Only the factors and their multipliers."""
        return self.before_epilogue(out_dtype).without("c", "beta", "bias")


def arrays_of(call: Call) -> dict[str, Any]:
    """`call.arrays`, for code that `torch.compile` traces."""
    return {name: value for name, value in call.terms.items() if not is_number(value)}


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex))


def argument_name(place: int) -> str:
    return f"epilogue_args[{place}]"


def epilogue_role(name: str) -> Role:
    return _EPILOGUE_ROLES.get(name, "argument")


def parse_call(
    kind: str,
    a: Any,
    b: Any,
    c: Any = None,
    ends: Any = None,
    alpha: Any = 1,
    beta: Any = None,
    bias: Any = None,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = (),
    scale_a: Any = None,
    scale_b: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    batch_invariant: Any = None,
    impl: Any = None,
    stream: Any = None,
    takes_outputs: bool = False,
) -> Call:
    """The `Call` of a product's arguments, with its epilogue traced.

    The other checks are left to `adopt`, which a remembered call never needs.
    """
    if ends is None and kind != "matmul":
        raise ArgumentTypeError("ends must be an array of integers, not None")
    terms = further_terms({"a": a, "b": b}, alpha, ends, c, beta, scale_a, scale_b, bias)
    if not isinstance(epilogue_args, (tuple, list)):
        raise ArgumentTypeError(f"epilogue_args must be a tuple, not {type(epilogue_args).__name__}")
    function = None
    if epilogue is not None:
        arguments = {argument_name(place): value for place, value in enumerate(epilogue_args)}
        typed = [_with_dtype(x, name) for name, x in arguments.items()] if callable(epilogue) else []
        function = trace(epilogue, len(arguments), typed, takes_outputs)
        terms.update(arguments)
    elif epilogue_args:
        raise ArgumentError("there are epilogue_args, but no epilogue to take them")
    if out is not None:
        terms["out"] = out
    return Call(kind, terms, {}, Options(precision, batch_invariant, impl), function, out_dtype, stream)


def further_terms(
    terms: dict[str, Any], alpha: Any, ends: Any, c: Any, beta: Any, scale_a: Any, scale_b: Any, bias: Any
) -> dict[str, Any]:
    """Adds to `terms` each of the others that was given, in the order that keys rely on."""
    terms["alpha"] = alpha
    if ends is not None:
        terms["ends"] = ends
    if c is not None:
        terms["c"] = c
    if beta is not None:
        terms["beta"] = beta
    if scale_a is not None:
        terms["scale_a"] = scale_a
    if scale_b is not None:
        terms["scale_b"] = scale_b
    if bias is not None:
        terms["bias"] = bias
    return terms


def _with_dtype(value: Any, name: str) -> Any:
    """A number, or something that says what the elements of an epilogue's argument are."""
    is_plain = hasattr(value, "dtype") or isinstance(value, (float, int, numbers.Complex))
    return value if is_plain else to_view(value, name)


def check_options(function: str, options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in OPTIONS:
            raise ArgumentTypeError(f"gs.{function} has no option {name!r}")


def split_list(a_list: Any, b_list: Any, c_list: Any, options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The arguments of `gs.grouped_matmul`, as those of `matmul` for each product."""
    if "c" in options:
        raise ArgumentTypeError("gs.grouped_matmul has no option 'c': pass c_list")
    check_options("grouped_matmul", options)
    check_impl(options.get("impl"))
    if options.get("precision") is not None:
        check_mode(options["precision"])

    def one_each(name: str, value: Any, *, shared: bool) -> Sequence[Any]:
        if not isinstance(value, (list, tuple)):
            if not shared:
                raise ArgumentTypeError(f"{name} must be a list of arrays, not {type(value).__name__}")
            return [value] * len(a_list)
        if len(value) != len(a_list):
            raise ArgumentError(f"{name} has {len(value)} entries, but a_list has {len(a_list)}")
        return value

    factors = one_each("a_list", a_list, shared=False), one_each("b_list", b_list, shared=False)
    own = {name: one_each(name, options[name], shared=True) for name in _ONE_OR_A_LIST if name in options}
    if c_list is not None:
        own["c"] = one_each("c_list", c_list, shared=False)
        if "beta" in options and not isinstance(options["beta"], (list, tuple)):
            own["beta"] = [None if c is None else options["beta"] for c in c_list]
    if options.get("out") is not None:
        own["out"] = one_each("out", options["out"], shared=False)
        if any(out is None for out in own["out"]):
            raise ArgumentTypeError("out must hold an array for every product, not None")
    arguments = options.get("epilogue_args")
    if isinstance(arguments, (list, tuple)) and arguments:
        columns = [one_each(argument_name(place), x, shared=True) for place, x in enumerate(arguments)]
        own["epilogue_args"] = list(zip(*columns, strict=True))
    products = [{**options, "a": a, "b": b} for a, b in zip(*factors, strict=True)]
    for name, values in own.items():
        for product, value in zip(products, values, strict=True):
            product[name] = value
    return products
