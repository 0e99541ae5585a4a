"""Where `entry` sends a call that JAX traces or shards: a product, contraction, layer or conversion."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.autodiff import recipes
from gemmsmith.autodiff.algebra import (
    with_arrays,
)
from gemmsmith.autodiff.contractions import ContractionOps, contracted
from gemmsmith.autodiff.jax import sharding
from gemmsmith.autodiff.jax.custom_call import Site, custom_call, digest_of
from gemmsmith.autodiff.jax.jobs import ConversionJob
from gemmsmith.autodiff.jax.modes import safe_to_trace, traced_simulation
from gemmsmith.autodiff.jax.primitives import (
    as_jax_array,
    check_held,
    is_spread,
    register_lowering,
    typed_like,
    varying_alike,
)
from gemmsmith.autodiff.jax.products import ALGEBRA, check_numbers, check_traced, result_type
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.running import understood
from gemmsmith.call import conversion as conversions
from gemmsmith.call.call import FACTORS, Call
from gemmsmith.call.conversion import Conversion
from gemmsmith.call.einsum import Einsum
from gemmsmith.call.outputs import has_outputs, ordinary
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.precision import Mode
from gemmsmith.runtime.gpu import default_batch_invariant, default_precision

_CONVERSION = Primitive("gemmsmith_conversion")


def defaults() -> tuple[Mode, bool]:
    return safe_to_trace(default_precision(), default_batch_invariant())


def adopted(call: Call) -> Call:
    given = {name: call.terms[name] for name in FACTORS if name in call.terms} | call.arrays
    return call.with_terms({name: as_jax_array(name, x) for name, x in given.items()})


def _with_traced_numbers(call: Call) -> Call:
    """Python's numbers have the same effect on types when they are arguments of a traced function."""
    scalars = {
        name: x for name, x in call.arrays.items() if name in ("alpha", "beta", "bias") and not x.shape
    }
    call = call.with_terms({name: x.astype(jnp.int8) for name, x in scalars.items() if x.dtype == bool})
    if "bias" not in scalars or not jax.typeof(scalars["bias"]).weak_type:
        return call
    number = np.ones((), scalars["bias"].dtype).item()
    return call._replace(out_dtype=ALGEBRA.types(call.with_terms({"bias": number})).result)


@computing_once()
def apply(call: Call, out: Any, stream: Any) -> Any:
    _check_functional(out, stream)
    call = _with_traced_numbers(adopted(understood(call)[0]))
    check_traced(call)
    check_numbers(call)
    check_held(result_type(call))
    return ALGEBRA.product(call)


def apply_contraction(einsum: Einsum, out: Any, stream: Any) -> Any:
    _check_functional(out, stream)
    einsum = einsum.with_call(adopted(einsum.call))
    if sharding.explicit_mesh(einsum.call.arrays.values()) is None:
        return contracted(_CONTRACTION_OPS, einsum)
    arrays, numbers, recipe = recipes.encode(einsum.call)
    return _sharded_contraction(arrays, einsum.subscripts, einsum.optimize, tuple(numbers), recipe)


_CONTRACTION_OPS = ContractionOps.of(ALGEBRA, lambda product: apply(product, None, None))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _sharded_contraction(arrays: Sequence[Any], subscripts: Any, optimize: Any, *encoded: Any) -> Any:
    def filled(*arrays: Any) -> Einsum:
        return Einsum(subscripts, optimize, recipes.decode(arrays, *encoded))

    result = sharding.typed_contraction(filled(*arrays), ALGEBRA)
    return sharding.left_to_xla(lambda *x: contracted(_CONTRACTION_OPS, filled(*x)), arrays, result)


def _check_functional(out: Any, stream: Any) -> None:
    if out is not None:
        raise ArgumentError("under JAX's transformations nothing is written in place, so there can be no out")
    if stream is not None:
        raise ArgumentError(
            "under JAX's transformations a product runs on XLA's stream, so it takes no stream"
        )


def apply_compound(given: Call, stream: Any) -> Any:
    _check_functional(None, stream)
    given = adopted(given)
    if sharding.explicit_mesh(given.arrays.values()) is None and sharding.token_mesh(given) is None:
        return _compound(given)
    rule_for(given).check(ALGEBRA, given)
    arrays, numbers, recipe = recipes.encode(given)
    return _sharded_compound(*arrays, recipe=recipe, numbers=tuple(numbers))


@functools.partial(jax.jit, static_argnames=("recipe", "numbers"))
def _sharded_compound(*arrays: Any, recipe: str, numbers: tuple[Any, ...]) -> Any:
    def run(*arrays: Any) -> Any:
        return _compound(recipes.decode(arrays, numbers, recipe))

    call = recipes.decode(arrays, numbers, recipe)
    if not has_outputs(call):
        share = sharding.by_products if sharding.token_mesh(call) is None else sharding.by_tokens
        return share(_compound, call)
    check_traced(ordinary(call))
    return sharding.left_to_xla(
        run, arrays, sharding.typed_results(sharding.product_rule(ALGEBRA, call), arrays)
    )


def _compound(given: Call) -> Any:
    """The results of a layer or of several outputs, under a `custom_vjp`."""
    rule = rule_for(given)
    names, count = list(given.arrays), rule.count(given)
    skeleton = given.with_terms(dict.fromkeys(names))

    def forward(*primals: Any) -> tuple[Any, Any]:
        arrays = [x.value for x in primals]
        # The keys of a dictionary are not traced.
        wanted = {
            name: None for name, x in zip(names, primals, strict=True) if x.perturbed and _is_inexact(x.value)
        }
        made = list(rule.forward(ALGEBRA, with_arrays(skeleton, arrays), wanted))
        return made[:count], (arrays, made, wanted)

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        arrays, made, wanted = residuals
        # The rules give adjoints, and JAX wants plain transposes.
        cotangents = [
            jnp.conj(x) if not isinstance(x, SymbolicZero) and _is_inexact(x) else None for x in cotangents
        ]
        is_reached = wanted and any(x is not None for x in cotangents)
        found = (
            rule.backward(ALGEBRA, with_arrays(skeleton, arrays), made, cotangents, wanted)
            if is_reached
            else {}
        )
        return tuple(jnp.conj(found[name]) if name in found else None for name in names)

    function = jax.custom_vjp(
        lambda *arrays: list(rule.forward(ALGEBRA, with_arrays(skeleton, arrays), ()))[:count]
    )
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*varying_alike(list(given.arrays.values())))


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def convert(conversion: Conversion, array: Any) -> Any:
    check_held(numpy_dtype(conversion.result(array.shape)[1]))
    bind = _bind_conversion if sharding.explicit_mesh([array]) is None else _bind_sharded_conversion
    return bind(jax.lax.stop_gradient(array), conversion)


def _bind_conversion(array: Any, conversion: Conversion) -> Any:
    return _CONVERSION.bind(array, conversion=conversion, simulated=traced_simulation())


@functools.partial(jax.jit, static_argnums=1)
def _bind_sharded_conversion(array: Any, conversion: Conversion) -> Any:
    if sharding.explicit_mesh([array]) is None:
        return _bind_conversion(array, conversion)
    (result,) = sharding.typed_results(_conversion_rule(array, conversion), [array])
    return sharding.left_to_xla(lambda x: _bind_conversion(x, conversion), [array], result)


def _conversion_rule(array: Any, conversion: Conversion) -> sharding.Rule:
    """Devices share a batch by whole matrices."""
    ranks = array.ndim, len(conversion.result(array.shape)[0])
    batch = range(1 - min(ranks), 0)
    given, made = ([*batch, *[None] * (rank - len(batch))] for rank in ranks)
    return sharding.Rule([given], [made], lambda parts, *_: [_bind_conversion(parts[0], conversion)])


def _convert_eagerly(array: Any, *, conversion: Conversion, **_: Any) -> Any:
    if not is_spread(array := jnp.asarray(array)):
        return conversions.convert(conversion, array)
    with jax.disable_jit(False):
        return _bind_sharded_conversion(array, conversion)


def _describe_conversion(array: Any, *, conversion: Conversion, **_: Any) -> Any:
    shape, dtype = conversion.result(array.shape)
    return typed_like(array, shape, numpy_dtype(dtype))


def _lower_conversion(
    site: Site, is_partitioned: bool, array: Any, *, conversion: Conversion
) -> Sequence[Any]:
    result = _describe_conversion(jax.typeof(array), conversion=conversion)
    recipe = recipes.encode_conversion(conversion)
    if is_partitioned:
        return sharding.partitioned(
            _conversion_rule(array, conversion), [array], [result], site, digest_of(recipe)
        )
    return custom_call(ConversionJob(recipe), site, [array], [result])


def _map_conversion(arrays: Sequence[Any], axes: Sequence[int], *, conversion: Conversion, **_: Any) -> Any:
    return convert(conversion, jnp.moveaxis(arrays[0], axes[0], 0)), 0


_CONVERSION.def_impl(_convert_eagerly)
_CONVERSION.def_abstract_eval(_describe_conversion)
register_lowering(_CONVERSION, _lower_conversion)
batching.primitive_batchers[_CONVERSION] = _map_conversion
