"""The derivatives of a product, and of `gs.sum`.

A product is `epilogue(alpha * scale_a * scale_b * (a @ b) + beta * c + bias, *epilogue_args)`, and its
pre-activation is the first argument there. Complex gradients are adjoints, as in PyTorch: that of `a` in
`a @ b` is `cotangent @ b^H`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff import ragged
from gemmsmith.autodiff.algebra import (
    Algebra,
    canonical,
    matrix_shape,
    operand_shape,
    result_shape,
    sum_type,
    viewed,
)
from gemmsmith.autodiff.factors import block_scaled_gradient, block_scales, factor_gradient, stored_part
from gemmsmith.autodiff.float8 import converted
from gemmsmith.call import routing
from gemmsmith.call.call import FACTORS, MULTIPLIERS, ROWS, SCALES, Call, Lines, is_number
from gemmsmith.call.epilogue import check_function
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula, Output, Outputs
from gemmsmith.core.promotion import Types, holds, promote, real_part, resolve_types
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.ops import clip, conj, where
from gemmsmith.epilogue.tracing import ACTIVATIONS, trace


def check_differentiable(ops: Algebra, call: Call, wanted: Collection[str]) -> None:
    """Refuses a call that has no rule for the gradients of those arrays."""
    result = ops.types(call).result
    if result.is_integer and call.kind not in routing.KINDS:
        raise ArgumentTypeError(f"a gradient is needed, but a result of {result} has none")
    is_encoded = any(call.structure(name) or call.quantization(name) for name in FACTORS)
    for name in block_scales(call):
        if name in wanted or is_encoded:
            what = "beside a structured or quantised operand" if is_encoded else "that needs one itself"
            raise ArgumentError(
                f"a gradient is needed, but there is no rule for a {name} of each block {what}: repeat it "
                "to the operand's shape and multiply the operand by it first, or detach it"
            )


def values_needed(call: Call, wanted: Collection[str]) -> set[str]:
    """The arrays whose values `pullback` reads. Of the others it needs only the shape and the type."""
    unread = set()
    if call.function is None:
        unread = {"bias"} if "beta" in wanted else {"bias", "c"}
        if not any(name in wanted for name in MULTIPLIERS):
            unread |= {own for own, other in ("ab", "ba") if other not in wanted}
    return call.arrays.keys() - unread


def saves_preactivation(ops: Algebra, call: Call) -> bool:
    """Whether `pullback` would run the product again unless it got the pre-activation."""
    if call.function is None or call.kind in routing.KINDS or ops.types(call).product.is_integer:
        return False
    a, b = (operand_shape(call, name) for name in FACTORS)
    depth = a[0] if call.kind == "ragged_outer" else a[-1:] and a[-1]
    return len(a) > 1 and len(b) > 1 and not (type(depth) is int and depth == 0)


def with_preactivation(ops: Algebra, call: Call, fused: bool = True) -> tuple[Any, Any]:
    """The result and the pre-activation. Unless they may be `fused`, both can be differentiated.

    Rounding that input to 16 bits moves a named activation's slope by less than a rounding of one. Any other
    function may be steep, so its input is kept as it is.
    """
    assert call.function is not None
    types = _types(ops, call)
    is_dense = call.kind == "matmul" and not any(x.structure or x.quantization for x in call.marks.values())
    if (
        fused
        and is_dense
        and types.product.itemsize == 2
        and types.product is types.result
        and types.product.is_float
    ):
        dtype = types.result if call.function in ACTIVATIONS.values() else types.scalar
        outputs: Any = _with_input(call.function, dtype)
        result, preactivation = ops.outputs(call._replace(function=outputs, out_dtype=(types.result, dtype)))
        return result, preactivation
    preactivation = ops.product(call.before_epilogue(types.scalar))
    return ops.product(
        from_preactivation(ops, call, preactivation, types.scalar)._replace(out_dtype=types.result)
    ), preactivation


@functools.lru_cache(maxsize=256)
def _with_input(function: Formula, dtype: DType) -> Outputs:
    """The activations' slopes have long been constant where float16 would overflow."""
    own = trace(lambda x, *_: clip(x, -65504, 65504) if dtype is dtypes.float16 else x, function.inputs - 1)
    return Outputs(function.inputs, (Output(function), Output(own)))


def pullback(
    ops: Algebra, call: Call, cotangent: Any, wanted: Collection[str], preactivation: Any = None
) -> dict[str, Any]:
    """The gradients of the named arrays, in their shapes and types. One may be `cotangent` itself.

    Without a saved `preactivation`, the derivative of an epilogue runs the product again.
    """
    call = _unchecked(call)
    types, simple = _types(ops, call), canonical(ops, call)
    shape = matrix_shape(call, cotangent.shape)
    cotangent = cotangent if len(shape) == len(cotangent.shape) else ops.reshape(cotangent, shape)
    cotangent = ops.sum_to(cotangent, shape, cotangent_type(types, given=ops.dtype(cotangent)))
    gradients = {}
    for name, gradient in _gradients(ops, simple, cotangent, wanted, types, preactivation):
        array, marks, shape = call.terms[name], call.marks.get(name), tuple(simple.terms[name].shape)
        if ops.dtype(array).itemsize == 1:
            gradient = ops.sum_to(gradient, shape, real_part(types.scalar))
            gradient = converted(ops, gradient, ops.dtype(array), _scaled_lines(simple, name))
        else:
            gradient = ops.sum_to(gradient, shape, ops.dtype(array))
        if len(gradient.shape) != len(array.shape):
            gradient = ops.reshape(gradient, operand_shape(call, name))
        gradients[name] = viewed(ops, gradient, marks)
    return gradients


def _unchecked(call: Call) -> Call:
    """Without the check of a float8 gradient's range, which is not for the derivatives of that call."""
    if call.kind in routing.KINDS or any(name in call.terms for name in ROWS.values()):
        raise ArgumentError(
            "the steps inside gs.moe have no derivatives of their own: it has only first ones"
        )
    return call._replace(options=call.options._replace(checked=None)) if call.options.checked else call


def _types(ops: Algebra, call: Call) -> Types:
    return Types(*map(ops.nearest, ops.types(call)))


def cotangent_type(types: Types, function: Formula | None = None, *, given: DType | None = None) -> DType:
    """The type of the cotangent of `a @ b`, behind this epilogue and for one of the `given` type after it.

    16 bits keep the backward products on tensor cores. bfloat16 has the range of float32, but float16 has
    room only behind the named activations, whose slopes are near or below one.
    """
    wide = promote(types.product, types.result if types.scalar.is_complex else real_part(types.result))
    if wide.itemsize == 1 or types.product.is_integer:
        return types.scalar
    is_steep = wide is dtypes.float16 and function is not None and function not in ACTIVATIONS.values()
    would_round = wide.itemsize == 2 and given is not None and promote(wide, given) is not wide
    return types.scalar if is_steep or would_round else wide


def _scaled_lines(call: Call, name: str) -> Lines:
    """The parts of an array that have a scale of their own, and so a gradient of their own size."""
    if math.prod(getattr(call.terms.get(f"scale_{name}"), "shape", ())) == 1:
        return "all"
    return "rows" if name == "a" and call.kind != "ragged_outer" else "columns"


def _gradients(
    ops: Algebra, call: Call, cotangent: Any, wanted: Collection[str], types: Types, preactivation: Any
) -> Iterator[tuple[str, Any]]:
    """Each before its sum over the axes that it was broadcast along."""
    for_factors = cotangent_type(types, call.function, given=ops.dtype(cotangent))
    if call.function is not None:
        source = call if preactivation is None else from_preactivation(ops, call, preactivation, types.scalar)
        for index, name in enumerate(call.argument_names, 1):
            if name in wanted:
                # One that was not broadcast is rounded once, into its own type.
                own = ops.dtype(call.terms[name])
                is_final = own.itemsize == 2 and tuple(call.terms[name].shape) == tuple(cotangent.shape)
                dtype = own if is_final and not types.scalar.is_complex else types.scalar
                yield name, _through_epilogue(ops, source, cotangent, index, types, dtype)
        if all(name in call.argument_names for name in wanted):
            return
        others = [call.terms[name] for name in wanted if name not in (*FACTORS, *call.argument_names)]
        is_wide = any(ops.dtype(x) is not for_factors for x in others) or any(
            name in call.terms for name in SCALES
        )
        cotangent = _through_epilogue(
            ops, source, cotangent, 0, types, types.scalar if is_wide else for_factors
        )
    elif any(name not in FACTORS for name in wanted):
        cotangent = ragged.in_groups(ops, call, cotangent)
    yield from _addend_gradients(ops, call, cotangent, wanted, types)
    for name in MULTIPLIERS:
        if name in wanted:
            rest = ops.product(call.bare(types.scalar).without(name))
            terms = ops.elementwise(_times_conjugate, cotangent, rest, dtype=types.scalar)
            yield name, ragged.for_each_group(ops, call, name, terms, types.scalar)
    if not any(name in wanted for name in FACTORS):
        return
    by_blocks = block_scales(call)
    has_bytes = any(ops.dtype(call.terms[name]).itemsize == 1 for name in FACTORS)
    scales = [
        ragged.for_each_row(ops, call, name, call.terms[name], types.scalar)
        for name in SCALES
        if name in call.terms and name not in by_blocks
    ]
    if scales:
        # bfloat16 has the range for any scale, and keeps the products with narrow weights on tensor cores.
        dtype = for_factors if has_bytes and for_factors is dtypes.bfloat16 else types.scalar
        cotangent = ops.elementwise(_times_conjugate, cotangent, *scales, dtype=dtype)
    else:
        cotangent = ops.sum_to(cotangent, tuple(cotangent.shape), for_factors)
    rule = block_scaled_gradient if by_blocks else factor_gradient
    for name in FACTORS:
        if name in wanted:
            product = _in_enough_bits(call, ops.dtype(call.terms[name]), for_factors) if has_bytes else call
            yield name, rule(ops, product, cotangent, name, types.scalar)


def _in_enough_bits(call: Call, gradient: DType, for_factors: DType) -> Call:
    """Beside an 8-bit factor, a cotangent may be float32 only for its range, and need fewer bits."""
    if call.options.precision != "full" or not (gradient.itemsize == 1 or for_factors is dtypes.float16):
        return call
    return call._replace(
        options=call.options._replace(precision="bf16" if gradient.itemsize == 1 else "tf32")
    )


def from_preactivation(ops: Algebra, call: Call, preactivation: Any, dtype: DType) -> Call:
    """A product with K = 0 whose epilogue gets the same values."""
    terms = {name: call.terms[name] for name in call.argument_names} | {"c": preactivation}
    kind, groups = "matmul", ()
    if call.kind == "ragged_matmul":
        kind, groups, terms["ends"] = call.kind, tuple(call.terms["ends"].shape), call.terms["ends"]
    a, b = (
        ops.ones(shape, dtype, preactivation)
        for shape in ((*preactivation.shape[:-1], 0), (*groups, 0, *preactivation.shape[-1:]))
    )
    marks = {name: marks for name, marks in call.marks.items() if name in call.argument_names}
    return Call(kind, {"a": a, "b": b, **terms}, marks, call.options._replace(impl=None), call.function)


def _through_epilogue(
    ops: Algebra, call: Call, cotangent: Any, index: int, types: Types, dtype: DType
) -> Any:
    """The derivative is the epilogue of `call`, which reads a pre-activation or multiplies again."""
    assert call.function is not None
    derivative = derivatives.pullback(call.function, index, is_complex=types.scalar.is_complex)
    return ops.product(call.with_epilogue(derivative, cotangent)._replace(out_dtype=dtype))


def _addend_gradients(
    ops: Algebra, call: Call, cotangent: Any, wanted: Collection[str], types: Types
) -> Iterator[tuple[str, Any]]:
    beta = call.terms.get("beta", 1)
    if "bias" in wanted:
        yield "bias", ragged.for_each_group(ops, call, "bias", cotangent, types.scalar)
    if "c" in wanted and is_number(beta) and beta == 1:
        yield "c", cotangent
    elif "c" in wanted:
        beta = ragged.for_each_row(ops, call, "beta", beta, types.scalar)
        yield "c", ops.elementwise(_times_conjugate, cotangent, beta, dtype=types.scalar)
    if "beta" in wanted:
        c = ragged.for_each_row(ops, call, "c", call.terms["c"], types.scalar)
        yield "beta", ops.elementwise(_times_conjugate, cotangent, c, dtype=types.scalar)


def _times_conjugate(x: Any, *others: Any) -> Any:
    return functools.reduce(operator.mul, map(conj, others), x)


def pushforward(ops: Algebra, call: Call, tangents: Mapping[str, Any], preactivation: Any = None) -> Any:
    """The result's tangent, given those of some arrays. Every step that touches a tangent is linear in it.

    JAX transposes these steps, so they also decide the types in which its gradients are summed.
    """
    call = _unchecked(call)
    types, simple = _types(ops, call), canonical(ops, call)
    moved = canonical(ops, call.with_terms(tangents))
    tangents = {
        name: moved.terms[name] if name in FACTORS else _widened(ops, simple, name, moved.terms[name], types)
        for name in tangents
    }
    parts = list(_tangent_terms(ops, simple, tangents, types))
    # By their places among the epilogue's inputs.
    changes = {}
    if parts:
        changes[0] = parts[0] if len(parts) == 1 else ops.elementwise(_total, *parts, dtype=types.scalar)
    if simple.function is None:
        tangent = changes[0]
    else:
        names = simple.argument_names
        changes.update({index: tangents[name] for index, name in enumerate(names, 1) if name in tangents})
        preactivation = (
            ops.product(simple.before_epilogue(types.scalar)) if preactivation is None else preactivation
        )
        inputs = (preactivation, *(simple.terms[name] for name in names))
        derivative = derivatives.pushforward(
            simple.function, tuple(changes), is_complex=types.scalar.is_complex
        )
        tangent = ops.elementwise(derivative, *inputs, *changes.values(), dtype=types.scalar)
    if any(name not in FACTORS for name in tangents) or simple.function is not None:
        tangent = ragged.in_groups(ops, simple, tangent)
    shape = result_shape(simple)
    return ops.reshape(ops.sum_to(ops.broadcast(tangent, shape), shape, types.result), result_shape(call))


def _widened(ops: Algebra, call: Call, name: str, tangent: Any, types: Types) -> Any:
    """The tangent of a term that is applied to the accumulator, in its type and for each row."""
    own = ops.dtype(tangent)
    if own.itemsize == 1:
        # Its transpose is then a product, which checks the gradient's range.
        tangent = converted(ops, tangent, dtypes.float32)
    tangent = ops.sum_to(
        tangent, tuple(tangent.shape), types.scalar if own.is_complex else real_part(types.scalar)
    )
    return ragged.for_each_row(ops, call, name, tangent, types.scalar)


def _tangent_terms(ops: Algebra, call: Call, tangents: Mapping[str, Any], types: Types) -> Iterator[Any]:
    """What each tangent adds to the value before the epilogue."""
    bare = call.bare(cotangent_type(types, call.function))
    for name, tangent in tangents.items():
        if name in FACTORS:
            yield ops.product(_with_tangent(ops, bare, name, tangent))
        elif name in MULTIPLIERS:
            rest = ops.product(call.bare(types.scalar).without(name))
            yield ops.elementwise(operator.mul, tangent, rest, dtype=types.scalar)
        elif name in ("c", "beta"):
            other = call.terms.get("beta", 1) if name == "c" else call.terms["c"]
            yield ops.elementwise(operator.mul, tangent, other, dtype=types.scalar)
        elif name == "bias":
            yield tangent


def _with_tangent(ops: Algebra, call: Call, name: str, tangent: Any) -> Call:
    structure = call.structure(name)
    if structure is not None and structure.unit:
        # The ones on the diagonal do not move.
        tangent = stored_part(ops, tangent, structure)
        call = call._replace(marks={**call.marks, name: Marks(replace(structure, unit=False))})
    return call.with_terms({name: tangent})


def _total(*terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


def _sum_types(ops: Algebra, x: Any, function: Formula | None) -> Types:
    if ops.dtype(x) is dtypes.bool_:
        raise ArgumentTypeError("gs.sum takes numbers, not bool: convert x to an integer type")
    types = resolve_types(
        ops.dtype(x), ops.dtype(x), {} if function is None else {"fn": dtypes.float64}, None, function
    )
    check_function(function, types.scalar)
    return types


def summed(ops: Algebra, x: Any, function: Formula | None) -> Any:
    """`gs.sum`."""
    types = _sum_types(ops, x, function)
    if ops.dtype(x).is_float and ops.dtype(x).itemsize == 1:
        # Unlike a framework's own conversion, this one checks the range of its gradient.
        x = converted(ops, x, dtypes.float32)
    terms = x if function is None else ops.elementwise(function, x, dtype=types.scalar)
    if not types.result.is_integer:
        return ops.sum_to(terms, (), types.result)
    widest = ops.nearest(sum_type(ops.dtype(x)))
    return ops.sum_to(terms, (), widest if holds(widest, ops.dtype(x)) else ops.dtype(x))


def sum_gradient(ops: Algebra, x: Any, function: Formula | None, cotangent: Any) -> Any:
    if function is None:
        gradient = ops.broadcast(cotangent, tuple(x.shape))
    else:
        scalar = _sum_types(ops, x, function).scalar
        slope = as_function(derivatives.pullback(function, 0, is_complex=scalar.is_complex))

        def masked(value: Any, change: Any) -> Any:
            """A sum that nothing depends on passes nothing on, even where its slope is infinite."""
            return where(change == 0, 0, slope(value, change))

        gradient = ops.elementwise(slope if scalar.is_complex else masked, x, cotangent, dtype=scalar)
    return converted(ops, gradient, ops.dtype(x), "all") if ops.dtype(x).itemsize == 1 else gradient
