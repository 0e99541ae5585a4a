"""The binding to JAX: primitives for products, with their derivatives, batching and lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy.special import ndtr

from gemmsmith.arrays.numpy import Numpy
from gemmsmith.arrays.registry import adopt
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.autodiff import recipes, rules, running
from gemmsmith.autodiff.algebra import Algebra, joint_shape, operator_table, result_shape, sum_type
from gemmsmith.autodiff.batching import mapped
from gemmsmith.autodiff.compounds import FIRST_ORDER_ONLY, described, plain
from gemmsmith.autodiff.contractions import Means, contracted
from gemmsmith.autodiff.jax import internals, sharding
from gemmsmith.autodiff.jax.custom_call import Order, Site, custom_call, digest_of, first_device, register
from gemmsmith.autodiff.jax.jobs import ConversionJob, ProductJob
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.modes import safe_to_trace, traced_simulation
from gemmsmith.autodiff.running import check_call, understood
from gemmsmith.call import conversion as conversions
from gemmsmith.call.call import FACTORS, SCALARS, Call, Shape, is_number
from gemmsmith.call.conversion import Conversion
from gemmsmith.call.einsum import Einsum
from gemmsmith.call.epilogue import number_converter
from gemmsmith.call.outputs import has_outputs
from gemmsmith.core.choices import check_impl
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.precision import Mode
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import CPU
from gemmsmith.dispatch.families import misplaced
from gemmsmith.runtime.gpu import default_batch_invariant, default_precision

_PRODUCT = Primitive("gemmsmith_product")
_OUTPUTS = Primitive("gemmsmith_outputs")
_OUTPUTS.multiple_results = True
_CONVERSION = Primitive("gemmsmith_conversion")
_NO_OUT = "under JAX's transformations nothing is written in place, so there can be no out"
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
        _check_call(plain(call))
        _check_numbers(plain(call))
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
        return _varying_over(_varying_axes(like), jnp.arange(size))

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
        return _varying_over(_varying_axes(like), jnp.ones(shape, numpy_dtype(dtype)))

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


def _varying_axes(x: Any) -> frozenset[Any]:
    """The axes of `shard_map`'s mesh along which devices may hold different values."""
    kind = jax.typeof(x)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def _varying_over(axes: frozenset[Any], x: Any) -> Any:
    """Changes only the type. Its transpose sums the devices' gradients."""
    missing = axes - _varying_axes(x)
    if not missing:
        return x
    ordered = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in missing)
    return jax.lax.pcast(x, ordered, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary(x, ordered)


def typed_like(like: Any, shape: Shape, dtype: Any) -> Any:
    """A type that varies over `shard_map`'s axes as `like` does. On other axes each device has all of it."""
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec(*[None] * len(shape)))
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """As for JAX's own primitives, the result and each gradient vary wherever any input does."""
    axes = frozenset().union(*map(_varying_axes, arrays))
    return [_varying_over(axes, x) for x in arrays]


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


def defaults() -> tuple[Mode, bool]:
    return safe_to_trace(default_precision(), default_batch_invariant())


def adopted(call: Call) -> Call:
    given = {name: call.terms[name] for name in FACTORS if name in call.terms} | call.arrays
    return call.with_terms({name: as_jax_array(name, x) for name, x in given.items()})


def as_jax_array(name: str, x: Any) -> Any:
    """What an eager call takes through NumPy is a constant to JAX."""
    if isinstance(x, jax.Array):
        kind = jax.typeof(x)
        if any(
            getattr(y, "unreduced", ()) for y in (kind.sharding.spec, getattr(kind, "manual_axis_type", 0))
        ):
            raise ArgumentError(f"{name} is unreduced, so each device has only a part of it: sum it first")
        return x
    library, values, _ = adopt(x, name)
    if not isinstance(library, Numpy):
        raise ArgumentTypeError(f"{name} is a {type(x).__name__} but JAX traces another array: convert it")
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    with np.errstate(all="ignore"):
        narrow = np.asarray(values, dtype)
    if dtype != values.dtype and np.any(
        narrow != values if dtype.kind in "iu" else np.isinf(narrow) > np.isinf(values)
    ):
        raise ArgumentTypeError(
            f"JAX would narrow {name} to {dtype}, which cannot hold it: set jax_enable_x64"
        )
    return jnp.asarray(narrow)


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


def _check_call(call: Call) -> None:
    """Each symbolic size of an exported program stands for a number of its own, until the program runs."""
    numbers: dict[Any, int] = {}

    def outline(x: Any) -> Any:
        shape = [
            numbers.setdefault(size, 1009 + len(numbers)) if jax.export.is_symbolic_dim(size) else size
            for size in x.shape
        ]
        return jax.ShapeDtypeStruct(shape, x.dtype)

    check_call(ALGEBRA, call.with_terms({name: outline(x) for name, x in call.arrays.items()}))


def _check_numbers(call: Call) -> None:
    """From the running program, the same refusal would come later, and inside one of JAX's exceptions."""
    scalar = ALGEBRA.types(call).scalar
    for name, x in call.terms.items():
        if is_number(x) and x:
            number_converter(name, call.function, scalar)(x)


@computing_once()
def apply(call: Call, out: Any, stream: Any) -> Any:
    if out is not None:
        raise ArgumentError(_NO_OUT)
    _check_no_stream(stream)
    call = _with_traced_numbers(adopted(understood(call)[0]))
    _check_call(call)
    _check_numbers(call)
    check_held(_result_type(call))
    return ALGEBRA.product(call)


def apply_contraction(einsum: Einsum, out: Any, stream: Any) -> Any:
    if out is not None:
        raise ArgumentError(_NO_OUT)
    _check_no_stream(stream)
    einsum = einsum.with_call(adopted(einsum.call))
    if sharding.explicit_mesh(einsum.call.arrays.values()) is None:
        return contracted(_MEANS, einsum)
    arrays, numbers, recipe = recipes.encode(einsum.call)
    return _sharded_contraction(arrays, einsum.subscripts, einsum.optimize, tuple(numbers), recipe)


_MEANS = Means.of(ALGEBRA, lambda product: apply(product, None, None))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _sharded_contraction(arrays: Sequence[Any], subscripts: Any, optimize: Any, *encoded: Any) -> Any:
    def filled(*arrays: Any) -> Einsum:
        return Einsum(subscripts, optimize, recipes.decode(arrays, *encoded))

    result = sharding.typed_contraction(filled(*arrays), ALGEBRA)
    return sharding.left_to_xla(lambda *x: contracted(_MEANS, filled(*x)), arrays, result)


def _check_no_stream(stream: Any) -> None:
    if stream is not None:
        raise ArgumentError(
            "under JAX's transformations a product runs on XLA's stream, so it takes no stream"
        )


def check_held(dtype: np.dtype[Any]) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64, or out_dtype")


def apply_compound(given: Call, stream: Any) -> Any:
    _check_no_stream(stream)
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
        return (sharding.by_products if sharding.token_mesh(call) is None else sharding.by_tokens)(
            _compound, call
        )
    _check_call(plain(call))
    return sharding.left_to_xla(
        run, arrays, sharding.typed_results(sharding.product_rule(ALGEBRA, call), arrays)
    )


def _compound(given: Call) -> Any:
    rule = rule_for(given)
    names, count = list(given.arrays), rule.count(given)
    skeleton = given.with_terms(dict.fromkeys(names))

    def filled(arrays: Sequence[Any]) -> Call:
        return skeleton.with_terms(dict(zip(names, arrays, strict=True)))

    def forward(*primals: Any) -> tuple[Any, Any]:
        arrays = [x.value for x in primals]
        # The keys of a dictionary are not traced.
        wanted = {
            name: None for name, x in zip(names, primals, strict=True) if x.perturbed and _is_inexact(x.value)
        }
        made = list(rule.forward(ALGEBRA, filled(arrays), wanted))
        return made[:count], (arrays, made, wanted)

    def backward(residuals: Any, seeds: Sequence[Any]) -> tuple[Any, ...]:
        arrays, made, wanted = residuals
        # The rules give adjoints, and JAX wants plain transposes.
        seeds = [jnp.conj(x) if not isinstance(x, SymbolicZero) and _is_inexact(x) else None for x in seeds]
        is_reached = wanted and any(x is not None for x in seeds)
        found = rule.backward(ALGEBRA, filled(arrays), made, seeds, wanted) if is_reached else {}
        return tuple(jnp.conj(found[name]) if name in found else None for name in names)

    function = jax.custom_vjp(lambda *arrays: list(rule.forward(ALGEBRA, filled(arrays), ()))[:count])
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*varying_alike(list(given.arrays.values())))


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _is_spread(x: Any) -> bool:
    return len(x.sharding.device_set) > 1


def _run_eagerly(*given: Any, simulated: Any, **parameters: Any) -> Any:
    """As in JAX's own operations, arrays that are not committed to a device follow one that is."""
    call = recipes.decode(given, parameters["numbers"], parameters["recipe"])
    arrays = {name: jnp.asarray(x) for name, x in call.arrays.items()}
    if any(map(_is_spread, arrays.values())):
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
    return jax.ShapeDtypeStruct(result_shape(call), _result_type(call))


def _result_type(call: Call) -> np.dtype[Any]:
    return numpy_dtype(ALGEBRA.types(call).result)


def _is_for_partitioner(context: Any) -> bool:
    """Whether XLA is to cut the program up for several devices. An exported one can hold no rule for that."""
    axes = context.module_context.axis_context
    has_mesh = getattr(axes, "abstract_mesh", None) is not None and not axes.abstract_mesh.empty
    is_exported = context.module_context.lowering_parameters.for_export
    return has_mesh and len(axes.device_assignment or ()) > 1 and not is_exported


def register_lowering(primitive: Any, lower: Callable[..., Sequence[Any]]) -> None:
    """`lower(site, is_partitioned, *arrays, **parameters)` traces to a list of the results."""

    def rule(platform: str, context: Any, *values: Any, simulated: Any, **parameters: Any) -> Any:
        # A sharded program from JAX's cache has calls that this process never lowers.
        register(platform != "cpu")
        module = context.module_context
        is_alone = getattr(module.axis_context, "num_devices", None) == 1
        site = Site(platform, simulated, module.lowering_parameters.for_export, is_alone)
        traced = functools.partial(lower, site, _is_for_partitioner(context), **parameters)
        return mlir.lower_fun(lambda *arrays: traced(*arrays), multiple_results=True)(context, *values)

    internals.lower_with_devices(primitive)
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform)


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
    types = ALGEBRA.types(plain(call) if has_outputs(call) else call)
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
    if rules.saves_sums(ops, call):
        result, sums = rules.with_sums(ops, call, fused=False)
        return result, rules.pushforward(ops, call, given, sums)
    result = _PRODUCT.bind(*arrays, **{**parameters, "orders": tuple(orders.values())})
    return result, rules.pushforward(ops, call, given)


def _transpose(cotangent: Any, *arrays: Any, recipe: str, numbers: Any, orders: Any, **_: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * len(arrays)
    known = [jnp.zeros(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in arrays]
    call, ops = (
        recipes.decode(known, numbers, recipe),
        _Arrays(dict(zip(map(id, known), orders, strict=True))),
    )
    wanted = [name for name, x in zip(call.arrays, arrays, strict=True) if ad.is_undefined_primal(x)]
    # The rules give adjoints, and JAX wants plain transposes.
    gradients = rules.pullback(ops, call, jnp.conj(cotangent), wanted)
    return [jnp.conj(gradients[name]) if name in gradients else None for name in call.arrays]


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, recipe: str, numbers: Any, **_: Any) -> Any:
    call = recipes.decode(arrays, numbers, recipe)
    named = {name: axis for name, axis in zip(call.arrays, axes, strict=True) if axis is not None}
    return mapped(ALGEBRA, call, named, jax.lax.map), 0


def map_in_a_loop(
    primitive: Any, arrays: Sequence[Any], axes: Sequence[int | None], **parameters: Any
) -> Any:
    """The rule for `vmap` of a primitive with several results."""
    stacks = {
        place: jnp.moveaxis(arrays[place], axis, 0) for place, axis in enumerate(axes) if axis is not None
    }
    made = jax.lax.map(
        lambda slices: primitive.bind(*(slices.get(n, x) for n, x in enumerate(arrays)), **parameters), stacks
    )
    return made, [0] * len(made)


def _refuse_tangents(*arguments: Any, **parameters: Any) -> Any:
    raise ArgumentError(FIRST_ORDER_ONLY)


def convert(conversion: Conversion, array: Any) -> Any:
    dtype = numpy_dtype(conversion.result(array.shape)[1])
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64")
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
    if not _is_spread(array := jnp.asarray(array)):
        return conversions.convert(conversion, array)
    with jax.disable_jit(False):
        return _bind_sharded_conversion(array, conversion)


def _describe_conversion(array: Any, *, conversion: Conversion, **_: Any) -> Any:
    shape, dtype = conversion.result(array.shape)
    return typed_like(array, shape, numpy_dtype(dtype))


def _lower_conversion(
    site: Site, is_partitioned: bool, array: Any, *, conversion: Conversion
) -> Sequence[Any]:
    result, recipe = (
        _describe_conversion(jax.typeof(array), conversion=conversion),
        recipes.encode_conversion(conversion),
    )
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

for _primitive in (_PRODUCT, _OUTPUTS):
    _primitive.def_impl(_run_eagerly)
    _primitive.def_abstract_eval(_describe_result)
    register_lowering(_primitive, _lower_product)
ad.primitive_jvps[_OUTPUTS] = _refuse_tangents
batching.primitive_batchers[_OUTPUTS] = functools.partial(map_in_a_loop, _OUTPUTS)
ad.primitive_jvps[_PRODUCT] = _pushforward
ad.primitive_transposes[_PRODUCT] = _transpose
batching.primitive_batchers[_PRODUCT] = _map
