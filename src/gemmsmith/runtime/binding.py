"""Turns a call's views and scalars into a kernel's parameter values, or says why it cannot."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.integers import round_up
from gemmsmith.core.promotion import stored_as
from gemmsmith.core.targets import GRID_LIMITS
from gemmsmith.core.view import Device, View
from gemmsmith.ir.arith import variables
from gemmsmith.ir.evaluate import evaluate
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import facts, limits
from gemmsmith.ir.signature import Signature, TensorParameter
from gemmsmith.runtime.protocols import Arguments, Entry, Launch

Values = dict[Var, int | float]


class Binding(NamedTuple):
    values: Values
    grid: tuple[int, ...]

    @property
    def is_empty(self) -> bool:
        return 0 in self.grid


class _Equation(NamedTuple):
    """A size or a stride: what the kernel declares, and what the view has."""

    declared: Expr
    actual: int
    tensor: str
    view: View
    axis: int
    is_stride: bool

    def __str__(self) -> str:
        if self.is_stride:
            return f"stride {self.axis} of {self.tensor} (strides {self.view.strides})"
        return f"axis {self.axis} of {self.tensor} (shape {self.view.shape})"


def bind(signature: Signature, arguments: Arguments, device: Device) -> Binding:
    """A value for each of the kernel's parameters, and its grid."""
    try:
        values = _parameter_values(signature, arguments, device)
        _check_requirements(signature, values)
        return Binding(values, _grid(signature, values))
    except ZeroDivisionError:
        raise ArgumentError(
            f"{signature.name}: its grid or a size divides by an argument that is 0"
        ) from None
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{signature.name}: {error}") from None


def bind_list(
    signature: Signature, entries: Sequence[Entry], numbers: Sequence[Mapping[str, int]]
) -> tuple[list[list[int | float]], tuple[int, ...]]:
    """Each entry's values with its `numbers` put in, and the grid."""
    if not 1 <= len(entries) <= signature.capacity:
        raise ArgumentError(f"{signature.name} takes 1 to {signature.capacity} entries, not {len(entries)}")
    rows, positions = [list(entry.values) for entry in entries], positions_of(signature)
    for row, own in zip(rows, numbers, strict=True):
        for name, value in own.items():
            row[positions[name]] = value
    return rows, _grid(signature, dict(zip(signature.parameters, rows[0], strict=True)))


def positions_of(signature: Signature) -> dict[str, int]:
    return {name: signature.parameters.index(var) for name, var in named_parameters(signature).items()}


def named_parameters(signature: Signature) -> dict[str, Var]:
    """The parameter that each late name sets."""
    return scalar_parameters(signature) | {tensor.name: tensor.address for tensor in signature.tensors}


def scalar_parameters(signature: Signature) -> dict[str, Var]:
    """The parameters that a caller may pass by name: all but the addresses."""
    addresses = {tensor.address for tensor in signature.tensors}
    return {var.name: var for var in signature.parameters if var not in addresses}


def without_late_owners(signature: Signature, arguments: Arguments, late: Sequence[str]) -> Arguments:
    """What a launch keeps of its arguments. Holding a late view's owner would pin memory it never uses."""
    if len(set(late)) != len(late) or not all(name in arguments for name in late):
        raise ArgumentError(f"{signature.name}: late names must be distinct arguments, not {list(late)}")
    return {
        name: value._replace(owner=None) if isinstance(value, View) and name in late else value
        for name, value in arguments.items()
    }


def rebinding(arguments: Arguments, late: Sequence[str], start: Callable[[Arguments, int], None]) -> Launch:
    """A launch that hands `start` a whole set of arguments each time."""

    def launch(stream: int, /, *late_values: int | float) -> None:
        if len(late_values) != len(late):
            raise ArgumentError(f"the launch takes values for {list(late)}, but got {len(late_values)}")
        updated = dict(arguments)
        for name, value in zip(late, late_values, strict=True):
            old = updated[name]
            updated[name] = old._replace(address=int(value)) if isinstance(old, View) else value
        start(updated, stream)

    return launch


def array_type(dtype: dtypes.DType) -> dtypes.DType:
    """The type of the arrays that a tensor of this type takes."""
    return dtypes.float32 if dtype is dtypes.tfloat32 else dtype


def _parameter_values(signature: Signature, arguments: Arguments, device: Device) -> Values:
    views = [(tensor, _view(tensor, arguments, device)) for tensor in signature.tensors]
    scalars, tensor_names = scalar_parameters(signature), {tensor.name for tensor in signature.tensors}
    values: Values = {}
    for name, value in arguments.items():
        if name not in tensor_names:
            if name not in scalars:
                raise ArgumentError(f"there is no parameter named {name!r}")
            values[scalars[name]] = _scalar(scalars[name], value)
    for tensor, view in views:
        values[tensor.address] = _address(tensor, view)
    _solve([equation for tensor, view in views for equation in _equations(tensor, view)], values)
    for tensor, view in views:
        for size, stride in zip(view.shape, tensor.strides, strict=True):
            if size == 1 or 0 in view.shape:
                values.update({var: _unused_stride(var) for var in variables(stride) if var not in values})
    missing = [var.name for var in signature.parameters if var not in values]
    if missing:
        raise ArgumentError(f"no value for {', '.join(missing)}")
    return values


def _view(tensor: TensorParameter, arguments: Arguments, device: Device) -> View:
    name, view = tensor.name, arguments.get(tensor.name)
    if view is None:
        raise ArgumentError(f"no value for {name}")
    if not isinstance(view, View):
        raise ArgumentTypeError(f"{name} must be an array, not {type(view).__name__}")
    stored = array_type(tensor.dtype)
    if stored_as(view.dtype) not in (stored, tensor.dtype):
        raise ArgumentTypeError(f"{name} must hold {stored}, not {view.dtype}")
    if view.device != device:
        raise ArgumentError(f"{name} is on {view.device}, but the kernel runs on {device}")
    if len(view.shape) != len(tensor.shape):
        raise ArgumentError(f"{name} must have {len(tensor.shape)} axes, but its shape is {view.shape}")
    if view.negated or (view.conjugated and view.dtype.is_complex):
        raise ArgumentError(f"{name} is lazily negated or conjugated: resolve it first")
    if tensor.written and view.read_only:
        raise ArgumentError(f"{name} is read-only, but the kernel writes to it")
    return view


def _scalar(var: Var, value: object) -> int | float:
    if var.dtype.is_float and isinstance(value, numbers.Real):
        try:
            return float(value)
        except OverflowError:
            raise ArgumentError(f"{var.name} is too large for any floating type") from None
    if not var.dtype.is_float and isinstance(value, numbers.Integral | np.bool_):
        return _within_facts(var, int(value), var.name)
    raise ArgumentTypeError(f"{var.name} must be a number of type {var.dtype}, not {type(value).__name__}")


def _address(tensor: TensorParameter, view: View) -> int:
    alignment = max(tensor.address.multiple, tensor.dtype.itemsize)
    excess = view.address % alignment
    if excess and 0 not in view.shape:
        raise ArgumentError(
            f"{tensor.name} must be aligned to {alignment} bytes, but is at {view.address:#x}"
        )
    return view.address - excess


def _within_facts(var: Var, value: int, description: object) -> int:
    low, high, multiple = facts(var) if var.dtype.is_integer else limits(var.dtype)
    if not low <= value <= high:
        raise ArgumentError(f"{description} must be between {low} and {high} ({var.dtype}), but is {value}")
    if value % multiple:
        raise ArgumentError(f"{description} must be a multiple of {multiple}, but is {value}")
    return value


def _equations(tensor: TensorParameter, view: View) -> Iterator[_Equation]:
    for axis, (size, actual) in enumerate(zip(tensor.shape, view.shape, strict=True)):
        yield _Equation(size, actual, tensor.name, view, axis, False)
    if 0 in view.shape:
        return
    for axis, (stride, actual) in enumerate(zip(tensor.strides, view.strides, strict=True)):
        if view.shape[axis] > 1:
            yield _Equation(stride, actual, tensor.name, view, axis, True)


def _solve(equations: list[_Equation], values: Values) -> None:
    """Reads each unknown off the first equation that it is alone in, and checks all of them."""
    while equations:
        unsolved = [equation for equation in equations if not _settle(equation, values)]
        if len(unsolved) == len(equations):
            names = ", ".join(var.name for var in variables(unsolved[0].declared) if var not in values)
            raise ArgumentError(f"{names} cannot be worked out from {unsolved[0]}")
        equations = unsolved


def _settle(equation: _Equation, values: Values) -> bool:
    declared, actual = equation.declared, equation.actual
    if isinstance(declared, Var) and declared not in values:
        values[declared] = _within_facts(declared, actual, equation)
        return True
    unknown = [var for var in variables(declared) if var not in values]
    if len(unknown) > 1 or (unknown and not _invert(equation, unknown[0], values)):
        return False
    expected = evaluate(declared, values)
    if expected != actual:
        name = f"{declared.name} = " if isinstance(declared, Var) else ""
        raise ArgumentError(f"{equation} must be {name}{expected}, but is {actual}")
    if actual > limits(declared.dtype).high:
        raise ArgumentError(f"{equation} is {actual}, which does not fit in {declared.dtype}")
    return True


def _invert(equation: _Equation, var: Var, values: Values) -> bool:
    """Solves `slope * var + offset == actual`, if the equation has that form."""
    steps = ("add", "sub", "mul", "cast")
    if any(getattr(node, "operator", "add") not in steps for node in equation.declared.walk()):
        return False
    offset, one, two = (int(evaluate(equation.declared, {**values, var: x})) for x in range(3))
    slope = one - offset
    if slope == 0 or two - one != slope:
        return False
    values[var] = _within_facts(var, (equation.actual - offset) // slope, f"{var.name} in {equation}")
    return True


def _unused_stride(var: Var) -> int:
    """A stride that only index 0 multiplies. Any value is right, so take one that TMA also accepts."""
    low, high, multiple = facts(var)
    aligned = math.lcm(16, multiple)
    preferred = round_up(max(low, 1), aligned)
    return preferred if preferred <= high else high - high % multiple


def _check_requirements(signature: Signature, values: Values) -> None:
    for requirement in signature.requirements:
        if not evaluate(requirement.condition, values):
            given = ", ".join(f"{var.name} = {values[var]}" for var in variables(requirement.condition))
            raise ArgumentError(f"the kernel requires {requirement.description} ({given})")


def _grid(signature: Signature, values: Values) -> tuple[int, ...]:
    grid = tuple(max(int(evaluate(extent, values)), 0) for extent in signature.grid)
    if 0 in grid:
        return grid
    if any(extent > limit for extent, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise ArgumentError(f"the grid {grid} is beyond the hardware's limit of {GRID_LIMITS}")
    if any(extent % size for extent, size in zip(grid, signature.cluster, strict=True)):
        raise ArgumentError(f"the grid {grid} is not a whole number of clusters of {signature.cluster}")
    return grid
