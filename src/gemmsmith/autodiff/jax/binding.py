"""The binding to JAX: one primitive, which runs on XLA's buffers and stream."""

from __future__ import annotations

import contextvars
import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy.special import ndtr

from gemmsmith.arrays import dlpack
from gemmsmith.arrays.numpy import Numpy
from gemmsmith.arrays.registry import adopt
from gemmsmith.arrays.storage import Storage
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.autodiff import recipes, rules, running
from gemmsmith.autodiff.algebra import Algebra, joint_shape, operator_table, result_shape, sum_type
from gemmsmith.autodiff.batching import mapped
from gemmsmith.autodiff.compounds import FIRST_ORDER_ONLY, described, plain
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.modes import safe_to_trace
from gemmsmith.autodiff.running import check_call, understood
from gemmsmith.call import conversion as conversions
from gemmsmith.call.call import FACTORS, Call, Shape, is_number
from gemmsmith.call.conversion import Conversion
from gemmsmith.call.epilogue import number_converter
from gemmsmith.call.outputs import has_outputs
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.precision import Mode
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.dispatch.families import misplaced
from gemmsmith.dispatch.ranking import check_impl
from gemmsmith.runtime.gpu import default_batch_invariant, default_precision

_PRODUCT = Primitive("gemmsmith_product")
_OUTPUTS = Primitive("gemmsmith_outputs")
_OUTPUTS.multiple_results = True
_CONVERSION = Primitive("gemmsmith_conversion")
_OPERATORS = operator_table(jnp, jax.lax, imag=jnp.imag, sigmoid=jax.nn.sigmoid, normal_cdf=ndtr)


class _Arrays(Algebra):
    def dtype(self, x: Any) -> DType:
        return as_dtype(x.dtype)

    def product(self, call: Call) -> Any:
        arrays, numbers, recipe = recipes.encode(call)
        return _PRODUCT.bind(*_placed_alike(arrays), recipe=recipe, numbers=tuple(numbers))

    def outputs(self, call: Call) -> Sequence[Any]:
        check_call(self, plain(call))
        _check_numbers(plain(call))
        for each in described(self, call):
            _check_held(numpy_dtype(each.dtype))
        arrays, numbers, recipe = recipes.encode(call)
        made: Sequence[Any] = _OUTPUTS.bind(*_placed_alike(arrays), recipe=recipe, numbers=tuple(numbers))
        return made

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


def _whole(kind: Any, rank: int) -> Any:
    """The sharding on that type's mesh with which each device has all of an array."""
    return kind.sharding.update(spec=jax.sharding.PartitionSpec(*[None] * rank))


def _gathered(x: Any) -> Any:
    """XLA gathers a callback's arrays in any case. Where types name shardings, a gradient needs it said."""
    kind = jax.typeof(x)
    return jax.sharding.reshard(x, _whole(kind, x.ndim)) if any(kind.sharding.spec) else x


def _placed_alike(arrays: Sequence[Any]) -> list[Any]:
    """As for JAX's own primitives, the result and each gradient vary wherever any input does."""
    axes = frozenset().union(*map(_varying_axes, arrays))
    return [_varying_over(axes, _gathered(x)) for x in arrays]


def defaults() -> tuple[Mode, bool]:
    return safe_to_trace(default_precision(), default_batch_invariant())


def adopted(call: Call) -> Call:
    given = {name: call.terms[name] for name in FACTORS if name in call.terms} | call.arrays
    return call.with_terms({name: _as_jax_array(name, x) for name, x in given.items()})


def _as_jax_array(name: str, x: Any) -> Any:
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


def _check_numbers(call: Call) -> None:
    """From the callback, the same refusal would come later, and inside one of JAX's exceptions."""
    scalar = ALGEBRA.types(call).scalar
    for name, x in call.terms.items():
        if is_number(x) and x:
            number_converter(name, call.function, scalar)(x)


@computing_once()
def apply(call: Call, out: Any, stream: Any) -> Any:
    if out is not None:
        raise ArgumentError("under JAX's transformations nothing is written in place, so there can be no out")
    _check_no_stream(stream)
    call = _with_traced_numbers(adopted(understood(call)[0]))
    check_call(ALGEBRA, call)
    _check_numbers(call)
    _check_held(_result_type(call))
    return ALGEBRA.product(call)


def _check_no_stream(stream: Any) -> None:
    if stream is not None:
        raise ArgumentError(
            "under JAX's transformations a product runs on XLA's stream, so it takes no stream"
        )


def _check_held(dtype: np.dtype[Any]) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64, or out_dtype")


def apply_compound(given: Call, stream: Any) -> Any:
    _check_no_stream(stream)
    given, rule = adopted(given), rule_for(given)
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
    return function(*_placed_alike(list(given.arrays.values())))


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _run_eagerly(call: Call) -> Any:
    """As in JAX's own operations, arrays that are not committed to a device follow one that is."""
    arrays = {name: jnp.asarray(x) for name, x in call.arrays.items()}
    home = next((x.sharding for x in arrays.values() if x.committed), None)
    if home is not None and len(home.device_set) == 1:
        arrays = {
            name: x if x.committed else jax.device_put(x, *home.device_set) for name, x in arrays.items()
        }
    if has_outputs(call):
        types = tuple(x.dtype for x in described(ALGEBRA, call))
        return running.run_outputs(call.with_terms(arrays)._replace(out_dtype=types))
    return running.run(call.with_terms(arrays))


def _taking_call(rule: Callable[[Call], Any]) -> Callable[..., Any]:
    return lambda *arrays, recipe, numbers: rule(recipes.decode(arrays, numbers, recipe))


def _describe_result(call: Call) -> Any:
    """It varies over `shard_map`'s axes as `a` does, and on any other axes each device has all of it."""
    like = call.terms["a"]
    return jax.tree.map(
        lambda x: like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=_whole(like, x.ndim)),
        _outline(call),
    )


def _outline(call: Call) -> Any:
    """The shape and type of its result, or a list of them for several outputs."""
    if has_outputs(call):
        return [jax.ShapeDtypeStruct(x.shape, numpy_dtype(x.dtype)) for x in described(ALGEBRA, call)]
    return jax.ShapeDtypeStruct(result_shape(call), _result_type(call))


def _result_type(call: Call) -> np.dtype[Any]:
    return numpy_dtype(ALGEBRA.types(call).result)


def _floating_point_state() -> Any:
    """This thread's `fenv_t`, in more bytes than any system's has."""
    state = (ctypes.c_uint64 * 32)()
    _C_LIBRARY.fegetenv(state)
    return state


_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_USERS_STATE = _floating_point_state()


@contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """XLA has the CPU flush them to zero. So would any thread that a product started from there, for good."""
    xlas_state = _floating_point_state()
    _C_LIBRARY.fesetenv(_USERS_STATE)
    try:
        yield
    finally:
        _C_LIBRARY.fesetenv(xlas_state)


def _run_in_xla(call: Call) -> Any:
    skeleton = call.with_terms(dict.fromkeys(call.arrays))
    runner = running.run_outputs if has_outputs(call) else running.run

    def run(context: Any, out: Any, *buffers: Any) -> None:
        target = list(map(_storage, out)) if has_outputs(skeleton) else _storage(out)
        filled = skeleton.with_terms(dict(zip(skeleton.arrays, map(_storage, buffers), strict=True)))
        stream = None if filled.terms["a"].view.device == CPU else context.stream
        # XLA calls from its own threads or from the user's, and the result must not depend on which.
        with _keeping_subnormals():
            contextvars.Context().run(runner, filled, target, stream)

    return buffer_callback(run, _outline(call))(*call.arrays.values())


def _run_on_host(call: Call) -> Any:
    """Only now is it known that a family for GPUs cannot serve."""
    impl = check_impl(call.options.impl)
    if impl is not None and (reason := misplaced(impl, None)):
        raise ArgumentError(f"impl={impl!r} cannot serve this call: {reason}")
    return _run_in_xla(call)


def _storage(buffer: Any) -> Storage:
    """XLA hands a callback dense row-major buffers."""
    shape, device = tuple(buffer.shape), dlpack.device_of(buffer)
    address = dlpack.address_in(buffer.__dlpack__())
    return Storage(View(address, shape, dense_strides(shape), as_dtype(buffer.dtype), device))


def _pushforward(arrays: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> tuple[Any, Any]:
    call = recipes.decode(arrays, **parameters)
    given = {name: x for name, x in zip(call.arrays, tangents, strict=True) if type(x) is not ad.Zero}
    rules.check_differentiable(ALGEBRA, call, given)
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


def _map_outputs(arrays: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> tuple[Any, Any]:
    stacks = {
        place: jnp.moveaxis(arrays[place], axis, 0) for place, axis in enumerate(axes) if axis is not None
    }
    made = jax.lax.map(
        lambda slices: _OUTPUTS.bind(*(slices.get(n, x) for n, x in enumerate(arrays)), **parameters), stacks
    )
    return made, [0] * len(made)


def _refuse_tangents(*arguments: Any, **parameters: Any) -> Any:
    raise ArgumentError(FIRST_ORDER_ONLY)


def convert(conversion: Conversion, array: Any) -> Any:
    dtype = numpy_dtype(conversion.result(array.shape)[1])
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64")
    return _CONVERSION.bind(_gathered(jax.lax.stop_gradient(array)), conversion=conversion)


def _describe_conversion(array: Any, *, conversion: Conversion) -> Any:
    shape, dtype = conversion.result(array.shape)
    return array.update(
        shape=shape, dtype=numpy_dtype(dtype), weak_type=False, sharding=_whole(array, len(shape))
    )


def _convert_in_xla(array: Any, *, conversion: Conversion) -> Any:
    def run(context: Any, out: Any, buffer: Any) -> None:
        target = _storage(out).view
        stream = None if target.device == CPU else context.stream
        with _keeping_subnormals():
            contextvars.Context().run(
                conversions.convert, conversion, _storage(buffer), target.address, stream
            )

    shape, dtype = conversion.result(array.shape)
    return buffer_callback(run, jax.ShapeDtypeStruct(shape, numpy_dtype(dtype)))(array)


def _map_conversion(arrays: Sequence[Any], axes: Sequence[int], *, conversion: Conversion) -> tuple[Any, int]:
    return _CONVERSION.bind(jnp.moveaxis(arrays[0], axes[0], 0), conversion=conversion), 0


_CONVERSION.def_impl(lambda array, conversion: conversions.convert(conversion, jnp.asarray(array)))
_CONVERSION.def_abstract_eval(_describe_conversion)
mlir.register_lowering(_CONVERSION, mlir.lower_fun(_convert_in_xla, multiple_results=False))
batching.primitive_batchers[_CONVERSION] = _map_conversion

for _primitive in (_PRODUCT, _OUTPUTS):
    _primitive.def_impl(_taking_call(_run_eagerly))
    _primitive.def_abstract_eval(_taking_call(_describe_result))
    for _platform, _rule in ((None, _run_in_xla), ("cpu", _run_on_host)):
        _lowering = mlir.lower_fun(_taking_call(_rule), multiple_results=_primitive.multiple_results)
        mlir.register_lowering(_primitive, _lowering, _platform)
ad.primitive_jvps[_OUTPUTS] = _refuse_tangents
batching.primitive_batchers[_OUTPUTS] = _map_outputs
ad.primitive_jvps[_PRODUCT] = _pushforward
ad.primitive_transposes[_PRODUCT] = _transpose
batching.primitive_batchers[_PRODUCT] = _map
