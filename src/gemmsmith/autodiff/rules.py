"""The derivatives of `epilogue(alpha * scale_a * scale_b * (a @ b) + beta * c + bias, *epilogue_args)`.

Complex gradients are adjoints, as in PyTorch: that of `a` in `a @ b` is `seed @ b^H`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff import blocks, ragged
from gemmsmith.autodiff.algebra import Algebra, operand_shape, result_shape
from gemmsmith.autodiff.canonical import canonical, matrix_shape, viewed
from gemmsmith.autodiff.factors import factor_gradient
from gemmsmith.autodiff.narrowing import carrier, converted
from gemmsmith.autodiff.structure import stored_part
from gemmsmith.call import routing
from gemmsmith.call.call import FACTORS, MULTIPLIERS, ROWS, SCALES, Call, Lines, is_number
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula, Output, Outputs
from gemmsmith.core.promotion import Types, real_part
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue.ops import clip, conj
from gemmsmith.epilogue.tracing import ACTIVATIONS, trace


def check_differentiable(ops: Algebra, call: Call, wanted: Collection[str]) -> None:
    """Refuses a call that has no rule for the gradients of those arrays."""
    result = ops.types(call).result
    if result.is_integer and call.kind not in routing.KINDS:
        raise ArgumentTypeError(f"a gradient is needed, but a result of {result} has none")
    is_encoded = any(call.structure(name) or call.quantization(name) for name in FACTORS)
    for name in blocks.block_scales(call):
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


def saves_sums(ops: Algebra, call: Call) -> bool:
    """Whether `pullback` would run the product again unless it got the epilogue's input."""
    if call.function is None or call.kind in routing.KINDS or ops.types(call).product.is_integer:
        return False
    a, b = (operand_shape(call, name) for name in FACTORS)
    depth = a[0] if call.kind == "ragged_outer" else a[-1:] and a[-1]
    return len(a) > 1 and len(b) > 1 and not (type(depth) is int and depth == 0)


def with_sums(ops: Algebra, call: Call, fused: bool = True) -> tuple[Any, Any]:
    """The result, and the epilogue's input. Unless they may be `fused`, both can be differentiated.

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
        result, sums = ops.outputs(call._replace(function=outputs, out_dtype=(types.result, dtype)))
        return result, sums
    sums = ops.product(call.before_epilogue(types.scalar))
    return ops.product(from_sums(ops, call, sums, types.scalar)._replace(out_dtype=types.result)), sums


@functools.lru_cache(maxsize=256)
def _with_input(function: Formula, dtype: DType) -> Outputs:
    """The activations' slopes have long been constant where float16 would overflow."""
    own = trace(lambda x, *_: clip(x, -65504, 65504) if dtype is dtypes.float16 else x, function.inputs - 1)
    return Outputs(function.inputs, (Output(function), Output(own)))


def pullback(
    ops: Algebra, call: Call, seed: Any, wanted: Collection[str], sums: Any = None
) -> dict[str, Any]:
    """The gradients of the named arrays, each of its array's shape and type. One may be `seed` itself.

    `sums` is the epilogue's input, if that was saved.
    """
    call = _unchecked(call)
    types, simple = _types(ops, call), canonical(ops, call)
    shape = matrix_shape(call, seed.shape)
    seed = seed if len(shape) == len(seed.shape) else ops.reshape(seed, shape)
    seed = ops.sum_to(seed, shape, carrier(types, given=ops.dtype(seed)))
    gradients = {}
    for name, gradient in _gradients(ops, simple, seed, wanted, types, sums):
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
    if call.kind in routing.KINDS or any(name in call.terms for name in ROWS.values()):
        raise ArgumentError(
            "the steps inside gs.moe have no derivatives of their own: it has only first ones"
        )
    return call._replace(options=call.options._replace(checked=None)) if call.options.checked else call


def _types(ops: Algebra, call: Call) -> Types:
    return Types(*map(ops.nearest, ops.types(call)))


def _scaled_lines(call: Call, name: str) -> Lines:
    """The parts of an array that have a scale of their own, and so a gradient of their own size."""
    if math.prod(getattr(call.terms.get(f"scale_{name}"), "shape", ())) == 1:
        return "all"
    return "rows" if name == "a" and call.kind != "ragged_outer" else "columns"


def _gradients(
    ops: Algebra, call: Call, seed: Any, wanted: Collection[str], types: Types, sums: Any
) -> Iterator[tuple[str, Any]]:
    """Each before its sum over the axes that it was broadcast along."""
    for_factors = carrier(types, call.function, given=ops.dtype(seed))
    if call.function is not None:
        source = call if sums is None else from_sums(ops, call, sums, types.scalar)
        for index, name in enumerate(call.argument_names, 1):
            if name in wanted:
                # One that was not broadcast is rounded once, into its own type.
                own = ops.dtype(call.terms[name])
                is_final = own.itemsize == 2 and tuple(call.terms[name].shape) == tuple(seed.shape)
                dtype = own if is_final and not types.scalar.is_complex else types.scalar
                yield name, _through_epilogue(ops, source, seed, index, types, dtype)
        if all(name in call.argument_names for name in wanted):
            return
        others = [call.terms[name] for name in wanted if name not in (*FACTORS, *call.argument_names)]
        is_wide = any(ops.dtype(x) is not for_factors for x in others) or any(
            name in call.terms for name in SCALES
        )
        seed = _through_epilogue(ops, source, seed, 0, types, types.scalar if is_wide else for_factors)
    elif any(name not in FACTORS for name in wanted):
        seed = ragged.in_groups(ops, call, seed)
    yield from _addend_gradients(ops, call, seed, wanted, types)
    for name in MULTIPLIERS:
        if name in wanted:
            rest = ops.product(call.bare(types.scalar).without(name))
            terms = ops.elementwise(_times_conjugate, seed, rest, dtype=types.scalar)
            yield name, ragged.for_each_group(ops, call, name, terms, types.scalar)
    if not any(name in wanted for name in FACTORS):
        return
    by_blocks = blocks.block_scales(call)
    has_bytes = any(ops.dtype(call.terms[name]).itemsize == 1 for name in FACTORS)
    scales = [
        ragged.for_each_row(ops, call, name, call.terms[name], types.scalar)
        for name in SCALES
        if name in call.terms and name not in by_blocks
    ]
    if scales:
        # bfloat16 has the range for any scale, and keeps the products with narrow weights on tensor cores.
        dtype = for_factors if has_bytes and for_factors is dtypes.bfloat16 else types.scalar
        seed = ops.elementwise(_times_conjugate, seed, *scales, dtype=dtype)
    else:
        seed = ops.sum_to(seed, tuple(seed.shape), for_factors)
    rule = blocks.factor_gradient if by_blocks else factor_gradient
    for name in FACTORS:
        if name in wanted:
            product = _in_enough_bits(call, ops.dtype(call.terms[name]), for_factors) if has_bytes else call
            yield name, rule(ops, product, seed, name, types.scalar)


def _in_enough_bits(call: Call, gradient: DType, for_factors: DType) -> Call:
    """Beside an 8-bit factor, a seed may be float32 for its range alone. Its product needs fewer bits."""
    if call.options.precision != "full" or not (gradient.itemsize == 1 or for_factors is dtypes.float16):
        return call
    return call._replace(
        options=call.options._replace(precision="bf16" if gradient.itemsize == 1 else "tf32")
    )


def from_sums(ops: Algebra, call: Call, sums: Any, dtype: DType) -> Call:
    """A product with K = 0 whose epilogue gets the same values."""
    terms = {name: call.terms[name] for name in call.argument_names} | {"c": sums}
    kind, groups = "matmul", ()
    if call.kind == "ragged_matmul":
        kind, groups, terms["ends"] = call.kind, tuple(call.terms["ends"].shape), call.terms["ends"]
    a, b = (ops.ones(shape, dtype, sums) for shape in ((*sums.shape[:-1], 0), (*groups, 0, *sums.shape[-1:])))
    marks = {name: marks for name, marks in call.marks.items() if name in call.argument_names}
    return Call(kind, {"a": a, "b": b, **terms}, marks, call.options._replace(impl=None), call.function)


def _through_epilogue(ops: Algebra, call: Call, seed: Any, index: int, types: Types, dtype: DType) -> Any:
    """The derivative is the epilogue of `call`, which reads saved sums or else multiplies again."""
    assert call.function is not None
    derivative = derivatives.pullback(call.function, index, is_complex=types.scalar.is_complex)
    return ops.product(call.with_epilogue(derivative, seed)._replace(out_dtype=dtype))


def _addend_gradients(
    ops: Algebra, call: Call, seed: Any, wanted: Collection[str], types: Types
) -> Iterator[tuple[str, Any]]:
    beta = call.terms.get("beta", 1)
    if "bias" in wanted:
        yield "bias", ragged.for_each_group(ops, call, "bias", seed, types.scalar)
    if "c" in wanted and is_number(beta) and beta == 1:
        yield "c", seed
    elif "c" in wanted:
        beta = ragged.for_each_row(ops, call, "beta", beta, types.scalar)
        yield "c", ops.elementwise(_times_conjugate, seed, beta, dtype=types.scalar)
    if "beta" in wanted:
        c = ragged.for_each_row(ops, call, "c", call.terms["c"], types.scalar)
        yield "beta", ops.elementwise(_times_conjugate, seed, c, dtype=types.scalar)


def _times_conjugate(x: Any, *others: Any) -> Any:
    return functools.reduce(operator.mul, map(conj, others), x)


def pushforward(ops: Algebra, call: Call, tangents: Mapping[str, Any], sums: Any = None) -> Any:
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
        sums = ops.product(simple.before_epilogue(types.scalar)) if sums is None else sums
        inputs = (sums, *(simple.terms[name] for name in names))
        derivative = derivatives.pushforward(
            simple.function, tuple(changes), is_complex=types.scalar.is_complex
        )
        tangent = ops.elementwise(derivative, *inputs, *changes.values(), dtype=types.scalar)
    if any(name not in FACTORS for name in tangents) or simple.function is not None:
        tangent = ragged.in_groups(ops, simple, tangent)
    shape = result_shape(simple)
    return ops.reshape(ops.sum_to(ops.broadcast(tangent, shape), shape, types.result), result_shape(call))


def _widened(ops: Algebra, call: Call, name: str, tangent: Any, types: Types) -> Any:
    """The tangent of a term that is applied to the sums, in their type and for each row."""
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
    bare = call.bare(carrier(types, call.function))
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
