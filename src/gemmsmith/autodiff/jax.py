"""The binding to JAX: one primitive, which runs on XLA's buffers and stream."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy.special import ndtr

from gemmsmith.arrays import dlpack
from gemmsmith.arrays.storage import Storage
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.autodiff import recipes, rules
from gemmsmith.autodiff.algebra import Algebra, joint_shape, operator_table, result_shape
from gemmsmith.autodiff.batching import mapped
from gemmsmith.autodiff.call import Call, Shape, is_number
from gemmsmith.autodiff.checking import check_call
from gemmsmith.autodiff.modes import safe_to_trace
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.precision import Mode
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.runtime.gpu import default_precision

_PRODUCT = Primitive("gemmsmith_product")
_OPERATORS = operator_table(jnp, jax.lax, sigmoid=jax.nn.sigmoid, normal_cdf=ndtr)


class _Arrays(Algebra):
    def dtype(self, x: Any) -> DType:
        return as_dtype(x.dtype)

    def product(self, call: Call) -> Any:
        arrays, numbers, recipe = recipes.encode(call)
        return _PRODUCT.bind(*arrays, recipe=recipe, numbers=tuple(numbers))

    def permute(self, x: Any, axes: Sequence[int]) -> Any:
        return jnp.transpose(x, axes)

    def reshape(self, x: Any, shape: Shape) -> Any:
        return jnp.reshape(x, shape)

    def broadcast(self, x: Any, shape: Shape) -> Any:
        return jnp.broadcast_to(x, shape)

    def conj(self, x: Any) -> Any:
        return jnp.conj(x)

    def real(self, x: Any) -> Any:
        return jnp.real(x)

    def ones(self, shape: Shape, dtype: DType, like: Any) -> Any:
        return jnp.ones(shape, numpy_dtype(dtype))

    def sum(self, x: Any, axes: Sequence[int], dtype: DType) -> Any:
        if axes:
            x = jnp.sum(x.astype(jnp.float32) if x.dtype.itemsize < 4 else x, tuple(axes), keepdims=True)
        return x.astype(numpy_dtype(dtype))

    def evaluate(self, formula: Formula, inputs: Sequence[Any], working: DType, dtype: DType) -> Any:
        def typed(x: Any) -> Any:
            return jnp.asarray(x, numpy_dtype(working)) if is_number(x) else x.astype(numpy_dtype(working))

        result = formula.run(list(map(typed, inputs)), typed, lambda name, *xs: typed(_OPERATORS[name](*xs)))
        shape = joint_shape(*(x.shape for x in inputs if not is_number(x)))
        return jnp.broadcast_to(result.astype(numpy_dtype(dtype)), shape)


ALGEBRA = _Arrays()


def default_mode() -> Mode:
    return safe_to_trace(default_precision())


def adopted(call: Call) -> Call:
    for name, x in {"a": call.terms["a"], "b": call.terms["b"], **call.arrays}.items():
        # NumPy arrays are constants to JAX.
        if not isinstance(x, jax.Array | np.ndarray):
            raise ArgumentTypeError(
                f"{name} is a {type(x).__name__} but JAX traces another array: convert it"
            )
    return _with_jax_arrays(call)


def apply(call: Call, out: Any, stream: Any) -> Any:
    if out is not None:
        raise ArgumentError("under JAX's transformations nothing is written in place, so there can be no out")
    if stream is not None:
        raise ArgumentError(
            "under JAX's transformations a product runs on XLA's stream, so it takes no stream"
        )
    call = adopted(call)
    check_call(ALGEBRA, call)
    dtype = numpy_dtype(ALGEBRA.types(call).result)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64, or out_dtype")
    return ALGEBRA.product(call)


def _with_jax_arrays(call: Call) -> Call:
    return call.with_terms({name: jnp.asarray(x) for name, x in call.arrays.items()})


def _taking_call(rule: Callable[[Call], Any]) -> Callable[..., Any]:
    return lambda *arrays, recipe, numbers: rule(recipes.decode(arrays, numbers, recipe))


def _describe_result(call: Call) -> Any:
    return jax.core.ShapedArray(result_shape(call), numpy_dtype(ALGEBRA.types(call).result))


def _run_in_xla(call: Call) -> Any:
    skeleton = call.with_terms(dict.fromkeys(call.arrays))

    def run(context: Any, out: Any, *buffers: Any) -> None:
        target = _storage(out)
        filled = skeleton.with_terms(dict(zip(skeleton.arrays, map(_storage, buffers), strict=True)))
        stream = None if target.view.device == CPU else context.stream
        # XLA calls from its own threads or from the user's, and the result must not depend on which.
        contextvars.Context().run(filled.run, out=target, stream=stream)

    return buffer_callback(run, _describe_result(call))(*call.arrays.values())


def _storage(buffer: Any) -> Storage:
    """XLA hands a callback dense row-major buffers."""
    shape, device = tuple(buffer.shape), dlpack.device_of(buffer)
    address = dlpack.address_in(buffer.__dlpack__())
    return Storage(View(address, shape, dense_strides(shape), as_dtype(buffer.dtype), device))


def _pushforward(arrays: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> tuple[Any, Any]:
    call = recipes.decode(arrays, **parameters)
    rules.check_differentiable(ALGEBRA, call)
    given = {name: x for name, x in zip(call.arrays, tangents, strict=True) if type(x) is not ad.Zero}
    return _PRODUCT.bind(*arrays, **parameters), rules.pushforward(ALGEBRA, call, given)


def _transpose(cotangent: Any, *arrays: Any, recipe: str, numbers: tuple[Any, ...]) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * len(arrays)
    known = [jnp.zeros(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in arrays]
    call = recipes.decode(known, numbers, recipe)
    wanted = [name for name, x in zip(call.arrays, arrays, strict=True) if ad.is_undefined_primal(x)]
    # The rules give adjoints, and JAX wants plain transposes.
    gradients = rules.pullback(ALGEBRA, call, jnp.conj(cotangent), wanted)
    return [jnp.conj(gradients[name]) if name in gradients else None for name in call.arrays]


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, recipe: str, numbers: Any) -> tuple[Any, int]:
    call = recipes.decode(arrays, numbers, recipe)
    named = {name: axis for name, axis in zip(call.arrays, axes, strict=True) if axis is not None}
    return mapped(ALGEBRA, call, named, jax.lax.map), 0


_PRODUCT.def_impl(_taking_call(lambda call: _with_jax_arrays(call).run()))
_PRODUCT.def_abstract_eval(_taking_call(_describe_result))
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_taking_call(_run_in_xla), multiple_results=False))
ad.primitive_jvps[_PRODUCT] = _pushforward
ad.primitive_transposes[_PRODUCT] = _transpose
batching.primitive_batchers[_PRODUCT] = _map
