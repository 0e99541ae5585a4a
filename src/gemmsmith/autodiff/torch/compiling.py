"""What `torch.compile` traces in place of the public functions.

Eager code never imports it, or the compiler. What it calls keeps to the Python that the oldest supported
compiler can trace: no `isinstance` with `|`, no `zip` of unequal lengths, and of a named tuple neither
slices, properties, `_replace` nor `_asdict`.
"""

from __future__ import annotations

import json
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from gemmsmith.arrays.libraries.torch_internals import (
    hide_from_compiler,
    is_transforming,
    require,
    teach_compiler_operators,
)
from gemmsmith.arrays.types import as_dtype
from gemmsmith.autodiff import recipes
from gemmsmith.autodiff.contractions import contracted
from gemmsmith.autodiff.entry import SUBSTITUTED, settled
from gemmsmith.autodiff.rules import summed
from gemmsmith.autodiff.torch import ambient, products
from gemmsmith.autodiff.torch.binding import adopted, served
from gemmsmith.autodiff.torch.compounds import compound
from gemmsmith.autodiff.torch.contractions import CONTRACTION_OPS
from gemmsmith.call.call import Call, arrays_of, parse_call
from gemmsmith.call.conversion import Conversion
from gemmsmith.call.einsum import Einsum, einsum_call
from gemmsmith.call.outputs import output_types
from gemmsmith.core.dtypes import DType, named
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.formula import Outputs
from gemmsmith.core.subscripts import (
    Subscripts,
    check_optimize,
    of_tensordot,
    operand_name,
    parse_lists,
    parse_text,
)
from gemmsmith.epilogue.tracing import record, trace
from gemmsmith.epilogue.values import Recording, Value

teach_compiler_operators(Value)


def compiled(
    kind: str,
    *,
    out: Any = None,
    stream: Any = None,
    epilogue: Any = None,
    out_dtype: Any = None,
    device: Any = None,
    **arguments: Any,
) -> Any:
    _prepare(callable(epilogue))
    if device is not None:
        raise ArgumentError("under torch.compile a product runs where its arrays are, so it takes no device")
    if stream is not None:
        raise ArgumentError("under torch.compile a product runs on the graph's stream, so it takes no stream")
    formula = _formula(epilogue, arguments.get("epilogue_args", ()))
    if isinstance(formula, Outputs):
        _, terms, marks, options, _, _, _, _ = parse_call(
            kind, epilogue=formula.parts[0].function, **arguments
        )
        if out is not None:
            terms = {**terms, "out": out}
        types = output_types(formula, out_dtype, traced_type)
        made = compiled_compound(Call(kind, terms, marks, options, formula, types))  # type: ignore[arg-type]
        return tuple(made) if formula.is_tuple else made[0]
    type_name = None if out_dtype is None else _type_name(out_dtype)
    given = parse_call(kind, epilogue=formula, out_dtype=type_name, **arguments)
    call = settled(given, ambient.precision, ambient.batch_invariant)
    return served(_node, adopted(call, out), out)


def compiled_activation(function: Any) -> Any:
    _prepare(callable(function))
    return trace(_formula(function, ()), 0)


def compiled_compound(given: Call) -> Any:
    """The results of a layer, or of a product with several outputs."""
    kind, terms, marks, options, function, out_dtype, stream, _ = given
    if stream is not None or "out" in terms:
        raise ArgumentError("under torch.compile this call takes neither a stream nor out")
    if out_dtype is not None and not isinstance(function, Outputs):
        out_dtype = _type_name(out_dtype)
    call = Call(kind, terms, marks, options, function, out_dtype)
    call = adopted(settled(call, ambient.precision, ambient.batch_invariant))
    # A layer's numbers become constants of its epilogues.
    if "ignore_index" in terms:
        call = call.with_terms({"ignore_index": guard_scalar(terms["ignore_index"])})
    return _compound(*recipes.encode(call, _specialised_dumps))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _compound(tensors: list[Any], numbers: list[Any], recipe: str) -> Any:
    return compound(recipes.decode(tensors, numbers, recipe))


def compiled_sum(x: Any, fn: Any) -> Any:
    _prepare(callable(fn))
    return _summed(x, _dumps(recipes.formula_fields(None if fn is None else trace(_formula(fn, ()), 0))))


def compiled_einsum(subscripts: Any, arguments: Any, optimize: Any, options: Any) -> Any:
    if isinstance(subscripts, str):
        return _compiled_contraction("einsum", _parsed_text(subscripts), arguments, optimize, options)
    given, count = [subscripts, *arguments], (len(arguments) + 1) // 2
    lists = [
        [x if x is Ellipsis else guard_scalar(x) for x in each]
        for each in [*given[1::2], *given[2 * count :]]
    ]
    return _compiled_contraction(
        "einsum", _parsed_lists(lists, count), given[: 2 * count : 2], optimize, options
    )


def compiled_tensordot(a: Any, b: Any, axes: Any, options: Any) -> Any:
    subscripts = _parsed_axes([a.dim(), b.dim()], _specialised_dumps(axes))
    others = {name: x for name, x in options.items() if name != "optimize"}
    return _compiled_contraction("tensordot", subscripts, (a, b), "auto", others)


def _compiled_contraction(function: str, subscripts: str, operands: Any, optimize: Any, options: Any) -> Any:
    epilogue, out, out_dtype = options.get("epilogue"), options.get("out"), options.get("out_dtype")
    _prepare(callable(epilogue))
    if options.get("stream") is not None:
        raise ArgumentError("under torch.compile a product runs on the graph's stream, so it takes no stream")
    known = {
        "epilogue": _formula(epilogue, options.get("epilogue_args", ())),
        "out_dtype": None if out_dtype is None else _type_name(out_dtype),
    }
    call = einsum_call(function, operands, {**options, **known})
    call = adopted(settled(call, ambient.precision, ambient.batch_invariant), out)

    def run(call: Call) -> Any:
        return _contracted(*recipes.encode(call, _dumps), subscripts, _specialised_dumps(optimize))

    return served(run, call, out, [operand_name(place) for place in range(len(operands))])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _contracted(tensors: list[Any], numbers: list[Any], recipe: str, subscripts: str, optimize: str) -> Any:
    inputs, output = json.loads(subscripts)
    given = Subscripts(tuple(map(tuple, inputs)), None if output is None else tuple(output))
    call = recipes.decode(tensors, numbers, recipe)
    return contracted(CONTRACTION_OPS, Einsum(given, check_optimize(json.loads(optimize)), call))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parsed_text(text: str) -> str:
    return json.dumps(parse_text(text))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parsed_lists(lists: Any, count: int) -> str:
    return json.dumps(parse_lists(lists[:count], lists[count:]))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parsed_axes(ranks: Any, axes: str) -> str:
    return json.dumps(of_tensordot(ranks, json.loads(axes)))


def compiled_conversion(conversion: Conversion, array: Any) -> Any:
    _prepare(False)
    return torch.ops.gemmsmith.convert.default(
        array.detach(), recipes.encode_conversion(conversion, _specialised_dumps)
    )


def outline(array: Any) -> tuple[list[Any], DType]:
    """A shape and a type. The graph fixes a matrix's columns, as part of its encoding."""
    shape = list(array.shape)
    return [*shape[:-1], *[guard_scalar(size) for size in shape[-1:]]], traced_type(array.dtype)


def traced_type(dtype: Any) -> DType:
    return named(_type_name(dtype))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _summed(x: Any, function: str) -> Any:
    return summed(products.TENSORS, x, recipes.formula_from(json.loads(function)))


def _node(call: Call) -> Any:
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in arrays_of(call).values())
    needs_more = is_transforming() or (is_trained and call.function is not None)
    function = _transformed if needs_more else torch.ops.gemmsmith.product.default
    has_codes = any(marks.quantization is not None for marks in call.marks.values())
    rulers = products.rulers(call, has_static_value)
    return function(*recipes.encode(call, _specialised_dumps if has_codes else _dumps, rulers))


def _specialised_dumps(fields: Any) -> Any:
    """The compiler may make an encoding's sizes symbolic, but a recipe needs their values."""

    def known(x: Any) -> Any:
        if isinstance(x, (tuple, list)):
            return [known(each) for each in x]
        return guard_scalar(x) if isinstance(x, int) and not isinstance(x, bool) else x

    return _dumps(known(fields))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _transformed(tensors: list[Any], numbers: list[Any], recipe: str) -> Any:
    """The operator alone would drop a tangent without a word, and could not save an epilogue's input."""
    return products.traced_product(recipes.decode(tensors, numbers, recipe))


# These run once while the code is traced, and the compiler does not look inside.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _dumps(fields: Any) -> str:
    return json.dumps(fields)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _type_name(dtype: Any) -> str:
    return as_dtype(dtype).name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare(has_function: bool) -> None:
    require("gemmsmith under torch.compile", (2, 7) if has_function else (2, 6))
    # After a graph break the function itself runs, and the compiler would try each one that it calls.
    for function in SUBSTITUTED:
        hide_from_compiler(function)
    products.register_with_tools()


class _Specialising(Recording):
    """The compiler may make a number that an epilogue reads symbolic, but a formula needs its value."""

    def number_of(self, operand: Any, as_integer: bool = False) -> int:
        known = guard_scalar(operand) if isinstance(operand, (int, float)) else operand
        return super().number_of(known, as_integer)


def _formula(epilogue: Any, arguments: Any) -> Any:
    return record(epilogue, _Specialising(1 + len(arguments), arguments)) if callable(epilogue) else epilogue
