"""The primitives for a product, with their derivatives, and the algebra of JAX's arrays that binds them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.scipy.special import ndtr

from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.autodiff import recipes, rules, running
from gemmsmith.autodiff.algebra import Algebra, joint_shape, operator_table, result_shape, sum_type
from gemmsmith.autodiff.axes import mapped
from gemmsmith.autodiff.jax import internals, sharding
from gemmsmith.autodiff.jax.custom_call import Order, Site, custom_call, digest_of, first_device
from gemmsmith.autodiff.jax.jobs import ProductJob
from gemmsmith.autodiff.jax.modes import traced_simulation
from gemmsmith.autodiff.jax.primitives import (
    check_held,
    is_spread,
    map_in_a_loop,
    register_lowering,
    typed_like,
    varying_alike,
    varying_axes,
    varying_over,
)
from gemmsmith.autodiff.layers.compounds import FIRST_ORDER_ONLY, described
from gemmsmith.autodiff.running import check_call
from gemmsmith.call.call import FACTORS, SCALARS, Call, Shape, is_number
from gemmsmith.call.epilogue import number_converter
from gemmsmith.call.outputs import has_outputs, ordinary
from gemmsmith.core.choices import check_impl
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.formula import Formula
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import CPU
from gemmsmith.dispatch.families import misplaced

_PRODUCT = Primitive("gemmsmith_product")
_OUTPUTS = Primitive("gemmsmith_outputs")
_OUTPUTS.multiple_results = True
_OPERATORS = operator_table(jnp, jax.lax, imag=jnp.imag, sigmoid=jax.nn.sigmoid, normal_cdf=ndtr)


class _Arrays(Algebra):
    def __init__(self, orders: Mapping[int, Order] | None = None) -> None:
        # By their identities, for tracers that stand for other arrays and should lie in memory as those do.
        self._orders = orders or {}

    def dtype(self, x: Any) -> DType:
        return as_dtype(x.dtype)

    def product(self, call: Call) -> Any:
        return self._bound(call)

    def outputs(self, call: Call) -> Sequence[Any]:
        check_traced(ordinary(call))
        check_numbers(ordinary(call))
        types = tuple(each.dtype for each in described(self, call))
        for dtype in types:
            check_held(numpy_dtype(dtype))
        # An index's type depends on `jax_enable_x64`, which may differ where the call is lowered.
        made: Sequence[Any] = self._bound(call._replace(out_dtype=types))
        return made

    def _bound(self, call: Call) -> Any:
        arrays, numbers, recipe = recipes.encode(call)
        orders = tuple(self.order(call, name) for name in call.arrays)
        bind = _bind if sharding.explicit_mesh(arrays) is None else _bind_sharded
        return bind(*varying_alike(arrays), recipe=recipe, numbers=tuple(numbers), orders=orders)

    def order(self, call: Call, name: str) -> Order:
        """How the product takes that array: a factor as it lies, if its rows or columns are dense."""
        x, structure = call.terms[name], call.structure(name)
        order = self._orders.get(id(x)) or internals.memory_order(x)
        has_matrices = not call.quantization(name) and not (structure and structure.kind == "diagonal")
        is_kept = name in FACTORS and has_matrices and order[-1] >= x.ndim - 2
        return order if is_kept else tuple(range(x.ndim))

    def is_column_major(self, x: Any) -> bool:
        return bool((self._orders.get(id(x)) or internals.memory_order(x))[-1] == x.ndim - 2)

    def arange(self, size: int, like: Any) -> Any:
        return varying_over(varying_axes(like), jnp.arange(size))

    def concatenate(self, pieces: Sequence[Any]) -> Any:
        return jnp.concatenate(pieces)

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
        return varying_over(varying_axes(like), jnp.ones(shape, numpy_dtype(dtype)))

    def sum(self, x: Any, axes: Sequence[int], dtype: DType) -> Any:
        if axes:
            wide = dtype if dtype.is_integer else self.nearest(sum_type(self.dtype(x)))
            x = jnp.sum(x.astype(numpy_dtype(wide)), tuple(axes), keepdims=True)
        return x.astype(numpy_dtype(dtype))

    def nearest(self, dtype: DType) -> DType:
        return as_dtype(jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)))

    def evaluate(self, formula: Formula, inputs: Sequence[Any], working: DType, dtype: DType) -> Any:
        def typed(x: Any) -> Any:
            return jnp.asarray(x, numpy_dtype(working)) if is_number(x) else x.astype(numpy_dtype(working))

        def real(x: Any) -> Any:
            return jnp.asarray(jnp.real(x), numpy_dtype(real_part(working)))

        result = formula.compute(
            inputs,
            lambda name, *xs: _OPERATORS[name](*xs),
            typed,
            lambda x: jnp.asarray(x, int),
            real if working.is_complex else None,
        )
        shape = joint_shape(*(x.shape for x in inputs if not is_number(x)))
        return jnp.broadcast_to(result.astype(numpy_dtype(dtype)), shape)


ALGEBRA = _Arrays()


def _bind(*arrays: Any, recipe: str, numbers: tuple[Any, ...], orders: tuple[Order, ...]) -> Any:
    primitive = _OUTPUTS if has_outputs(recipes.decode(arrays, numbers, recipe)) else _PRODUCT
    return primitive.bind(
        *arrays, recipe=recipe, numbers=numbers, orders=orders, simulated=traced_simulation()
    )


@functools.partial(jax.jit, static_argnames=("recipe", "numbers", "orders"))
def _bind_sharded(*arrays: Any, **parameters: Any) -> Any:
    """For arrays on several devices that no trace holds, and for those whose types name their shardings."""
    if sharding.explicit_mesh(arrays) is None:
        return _bind(*arrays, **parameters)
    call = recipes.decode(arrays, parameters["numbers"], parameters["recipe"])
    results = sharding.typed_results(sharding.product_rule(ALGEBRA, call), arrays)
    bind = functools.partial(_bind, **parameters)
    return sharding.left_to_xla(bind, arrays, results if has_outputs(call) else results[0])


def check_traced(call: Call) -> None:
    """Raises as the product would. Each symbolic size of an exported program stands for its own number."""
    numbers: dict[Any, int] = {}

    def outline(x: Any) -> Any:
        shape = [
            numbers.setdefault(size, 1009 + len(numbers)) if jax.export.is_symbolic_dim(size) else size
            for size in x.shape
        ]
        return jax.ShapeDtypeStruct(shape, x.dtype)

    check_call(ALGEBRA, call.with_terms({name: outline(x) for name, x in call.arrays.items()}))


def check_numbers(call: Call) -> None:
    """From the running program, the same refusal would come later, and inside one of JAX's exceptions."""
    scalar = ALGEBRA.types(call).scalar
    for name, x in call.terms.items():
        if is_number(x) and x:
            number_converter(name, call.function, scalar)(x)


def _run_eagerly(*given: Any, simulated: Any, **parameters: Any) -> Any:
    """As in JAX's own operations, arrays that are not committed to a device follow one that is."""
    call = recipes.decode(given, parameters["numbers"], parameters["recipe"])
    arrays = {name: jnp.asarray(x) for name, x in call.arrays.items()}
    if any(map(is_spread, arrays.values())):
        with jax.disable_jit(False):
            return _bind_sharded(*arrays.values(), **parameters)
    if (home := next((x.sharding for x in arrays.values() if x.committed), None)) is not None:
        arrays = {
            name: x if x.committed else jax.device_put(x, *home.device_set) for name, x in arrays.items()
        }
    if has_outputs(call):
        return running.run_outputs(call.with_terms(arrays))
    return running.run(call.with_terms(arrays))


def _describe_result(*arrays: Any, recipe: str, numbers: tuple[Any, ...], **_: Any) -> Any:
    call = recipes.decode(arrays, numbers, recipe)
    return jax.tree.map(lambda x: typed_like(call.terms["a"], x.shape, x.dtype), _outline(call))


def _outline(call: Call) -> Any:
    """The shape and type of its result, or a list of them for several outputs."""
    if has_outputs(call):
        return [jax.ShapeDtypeStruct(x.shape, numpy_dtype(x.dtype)) for x in described(ALGEBRA, call)]
    return jax.ShapeDtypeStruct(result_shape(call), result_type(call))


def result_type(call: Call) -> np.dtype[Any]:
    return numpy_dtype(ALGEBRA.types(call).result)


def _lower_product(
    site: Site, is_partitioned: bool, *arrays: Any, recipe: str, numbers: Any, orders: Sequence[Order]
) -> Sequence[Any]:
    call = recipes.decode(arrays, numbers, recipe)
    impl, results = check_impl(call.options.impl), jax.tree.leaves(_outline(call))
    # Only now is it known that a family for GPUs cannot serve.
    if (
        impl is not None
        and first_device(site.platform) == CPU
        and (reason := misplaced(impl, site.simulated))
    ):
        raise ArgumentError(f"impl={impl!r} cannot serve this call: {reason}")
    if is_partitioned:

        def run(part: Call) -> Any:
            own = {
                id(part.terms[x]): order for x, order in zip(call.arrays, orders, strict=True) if x in FACTORS
            }
            return _Arrays(own)._bound(part)

        rule = sharding.product_rule(ALGEBRA, call, run)
        return sharding.partitioned(rule, arrays, results, site, digest_of(repr((recipe, numbers, orders))))
    converted, numbers, recipe = recipes.encode(_with_converted_scalars(call))
    return custom_call(ProductJob(recipe, numbers), site, converted, results, orders)


def _with_converted_scalars(call: Call) -> Call:
    """A plan would have to convert them in a step of its own, which needs Python."""
    types = ALGEBRA.types(ordinary(call) if has_outputs(call) else call)
    if types.product.is_integer or ALGEBRA.nearest(types.scalar) is not types.scalar:
        return call
    scalars = {name: x for name, x in call.arrays.items() if name in SCALARS}
    return call.with_terms({name: x.astype(numpy_dtype(types.scalar)) for name, x in scalars.items()})


def _pushforward(arrays: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> tuple[Any, Any]:
    call = recipes.decode(arrays, parameters["numbers"], parameters["recipe"])
    given = {name: x for name, x in zip(call.arrays, tangents, strict=True) if type(x) is not ad.Zero}
    rules.check_differentiable(ALGEBRA, call, given)
    # A trace that differentiates hides where its arrays came from, so their orders may show only now.
    orders = {
        name: order if order != tuple(sorted(order)) else ALGEBRA.order(call, name)
        for name, order in zip(call.arrays, parameters["orders"], strict=True)
    }
    ops = _Arrays({id(x): orders[name] for name, x in (*call.arrays.items(), *given.items())})
    if rules.saves_preactivation(ops, call):
        result, preactivation = rules.with_preactivation(ops, call, fused=False)
        return result, rules.pushforward(ops, call, given, preactivation)
    result = _PRODUCT.bind(*arrays, **{**parameters, "orders": tuple(orders.values())})
    return result, rules.pushforward(ops, call, given)


def _transpose(cotangent: Any, *arrays: Any, recipe: str, numbers: Any, orders: Any, **_: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * len(arrays)
    known = [jnp.zeros(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in arrays]
    call = recipes.decode(known, numbers, recipe)
    ops = _Arrays(dict(zip(map(id, known), orders, strict=True)))
    wanted = [name for name, x in zip(call.arrays, arrays, strict=True) if ad.is_undefined_primal(x)]
    # The rules give adjoints, and JAX wants plain transposes.
    gradients = rules.pullback(ops, call, jnp.conj(cotangent), wanted)
    return [jnp.conj(gradients[name]) if name in gradients else None for name in call.arrays]


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, recipe: str, numbers: Any, **_: Any) -> Any:
    call = recipes.decode(arrays, numbers, recipe)
    named = {name: axis for name, axis in zip(call.arrays, axes, strict=True) if axis is not None}
    return mapped(ALGEBRA, call, named, jax.lax.map), 0


def _refuse_tangents(*arguments: Any, **parameters: Any) -> Any:
    raise ArgumentError(FIRST_ORDER_ONLY)


for _primitive in (_PRODUCT, _OUTPUTS):
    _primitive.def_impl(_run_eagerly)
    _primitive.def_abstract_eval(_describe_result)
    register_lowering(_primitive, _lower_product)
ad.primitive_jvps[_OUTPUTS] = _refuse_tangents
batching.primitive_batchers[_OUTPUTS] = functools.partial(map_in_a_loop, _OUTPUTS)
ad.primitive_jvps[_PRODUCT] = _pushforward
ad.primitive_transposes[_PRODUCT] = _transpose
batching.primitive_batchers[_PRODUCT] = _map
