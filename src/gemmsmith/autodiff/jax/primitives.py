"""What all our JAX primitives share: their inputs, types under `shard_map`, lowering and batching."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from gemmsmith.arrays.numpy import Numpy
from gemmsmith.arrays.registry import adopt
from gemmsmith.autodiff.jax import internals
from gemmsmith.autodiff.jax.custom_call import Site, register
from gemmsmith.call.call import Shape
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError


def varying_axes(x: Any) -> frozenset[Any]:
    """The axes of `shard_map`'s mesh along which devices may hold different values."""
    kind = jax.typeof(x)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def varying_over(axes: frozenset[Any], x: Any) -> Any:
    """Changes only the type. Its transpose sums the devices' gradients."""
    missing = axes - varying_axes(x)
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
    axes = frozenset().union(*map(varying_axes, arrays))
    return [varying_over(axes, x) for x in arrays]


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


def check_held(dtype: np.dtype[Any]) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64, or out_dtype")


def is_spread(x: Any) -> bool:
    return len(x.sharding.device_set) > 1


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
