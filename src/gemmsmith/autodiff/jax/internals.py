"""The two things that the binding needs and JAX has no public name for."""

from __future__ import annotations

from typing import Any

from jax._src import dispatch

# They keep each element's place, and XLA gives their results the layout of their operands.
_KEEPING_ORDER = ("convert_element_type", "conj", "pvary", "reshard", "sharding_constraint", "stop_gradient")


def memory_order(x: Any) -> tuple[int, ...]:
    """Its axes from the longest steps to the shortest, if the transpositions that made it move nothing.

    It is only a hint, and is row-major where the trace does not show where `x` came from.
    """
    order = tuple(range(x.ndim))
    while (equation := getattr(x, "parent", None)) is not None:
        if equation.primitive.name == "transpose":
            order = tuple(equation.params["permutation"][axis] for axis in order)
        elif equation.primitive.name not in _KEEPING_ORDER:
            break
        x = equation.in_tracers[0]
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def lower_with_devices(primitive: Any) -> None:
    """Lets its lowering use `custom_partitioning`, as JAX's own attention does."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)
