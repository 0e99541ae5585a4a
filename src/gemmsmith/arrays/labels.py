"""Labels on axes, and units. A product goes by position and magnitude, so it refuses where they disagree."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.library import refused_kind
from gemmsmith.arrays.marked import Marked, last_two_swapped
from gemmsmith.arrays.wrappers import chunk_of, computed, packages_of
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.formula import Formula
from gemmsmith.core.problem import RaggedAxis

# By package, the attribute that holds an array's unit.
UNIT_ATTRIBUTES = {"astropy": "unit", "pint": "units", "quantities": "units", "unyt": "units"}
_LABELLING = frozenset({"dask", "pandas", "xarray", *UNIT_ATTRIBUTES})
_SUMMED = "k"


class _Axis(NamedTuple):
    size: int
    name: Hashable = None
    # An index of pandas.
    labels: Any = None
    # PyTorch's own products do not compare the names of the axes that they sum over.
    is_named_in_sums: bool = True


# "m", "n", "k", "group", or a batch axis by its distance from the matrices. None stands for no common axis.
_Role = str | int | None


def checked(terms: dict[str, Any], function: Formula | None, ragged: RaggedAxis | None) -> dict[str, Any]:
    """A call's terms, if their labels and units agree. Those that `matmul` lacks are like its result."""
    if not any(map(_may_be_labelled, terms.values())):
        return terms
    given = {name: x for name, x in terms.items() if x is not None}
    _check_axes({"a": (), "b": ()} | {name: _axes(x, name) for name, x in given.items()}, ragged)
    # Zero is the same in every unit.
    nonzero = {
        name: x for name, x in given.items() if not (name == "bias" and type(x) in (int, float) and not x)
    }
    _check_units({name: unit_of(x, name) for name, x in nonzero.items()}, function)
    return {name: x if name == "out" else _magnitudes(x) for name, x in terms.items()}


def checked_by_label(
    terms: dict[str, Any],
    labels: Mapping[str, Sequence[Hashable]],
    output: Sequence[Hashable],
    function: Formula | None,
) -> dict[str, Any]:
    """`checked`, for a contraction. `labels` has each operand's, and other terms are like `output`."""
    if not any(map(_may_be_labelled, terms.values())):
        return terms
    seen: dict[Hashable, list[tuple[str, _Axis]]] = {}
    for name, x in terms.items():
        # The subscripts say which axes meet, so only their labels count, and not their names.
        for label, axis in zip(labels.get(name, output)[::-1], _axes(x, name)[::-1], strict=False):
            if label is not None and axis.size != 1:
                for other_name, other in seen.setdefault(label, []):
                    _compare(other_name, other._replace(name=None), name, axis, None)
                seen[label].append((name, axis))
    units = {name: unit_of(x, name) for name, x in terms.items()}
    _check_units({**units, "a": functools.reduce(_times, map(units.get, labels))}, function)
    return {name: x if name == "out" else _magnitudes(x) for name, x in terms.items()}


def _magnitudes(x: Any) -> Any:
    """The call is remembered under these, so a later one with units is checked again."""
    if isinstance(x, Marked):
        return Marked(_magnitudes(x.array), x.marks)
    is_quantity = isinstance(x, np.ndarray) and not packages_of(type(x)).isdisjoint(UNIT_ATTRIBUTES)
    return x.view(np.ndarray) if is_quantity and not refused_kind(type(x)) else x


def _may_be_labelled(x: Any) -> bool:
    if isinstance(x, Marked):
        return _may_be_labelled(x.array)
    if isinstance(x, list | tuple):
        return not set(map(type, x)) <= {int, float, complex} and any(map(_may_be_labelled, x))
    return not _LABELLING.isdisjoint(packages_of(type(x))) or _has_names(x)


def _has_names(x: Any) -> bool:
    # A lazy module's parameter raises when it is asked.
    return hasattr(type(x), "has_names") and not hasattr(type(x), "materialize") and bool(x.has_names())


def _axes(x: Any, name: str) -> tuple[_Axis, ...]:
    if isinstance(x, Marked):
        axes, structure = _axes(x.array, name), x.marks.structure
        if (matrix := x.marks.quantization) is not None:
            axes = (*axes[:-1], _Axis(matrix.rows), _Axis(matrix.columns))
        if structure is not None and structure.kind == "diagonal":
            return (*axes, *axes[-1:])
        if structure is not None and structure.kind in ("symmetric", "hermitian") and len(axes) > 1:
            _check_mirrored(name, axes[-2].labels, axes[-1].labels)
        return last_two_swapped(axes) if x.marks.transposed else axes
    if isinstance(x, list | tuple):
        rows = [_axes(row, name) for row in (x if _may_be_labelled(x) else x[:1])]
        # The best-labelled row speaks for all.
        first = max(rows, key=lambda row: sum(axis.labels is not None for axis in row), default=())
        for number, row in enumerate(rows):
            for one, other in zip(first, row, strict=False):
                _compare(name, one, f"{name}[{number}]", other, None)
        return (_Axis(len(x)), *first)
    packages = packages_of(type(x))
    if "dask" in packages and "pandas" in packages_of(type(chunk_of(x))):
        return _axes(computed(x), name)
    if "pandas" in packages and hasattr(x, "axes"):
        return tuple(_Axis(len(index), None, index) for index in x.axes)
    if "xarray" in packages and hasattr(type(x), "dtype") and hasattr(x, "dims"):
        indexes = getattr(x, "indexes", {})
        # Those are the names that xarray makes up.
        names = [None if re.fullmatch(r"dim_\d+", str(dim)) else dim for dim in x.dims]
        return tuple(map(_Axis, x.shape, names, map(indexes.get, x.dims)))
    if _has_names(x):
        return tuple(_Axis(size, name, None, False) for size, name in zip(x.shape, x.names, strict=True))
    return tuple(map(_Axis, getattr(x, "shape", ())))


def _check_mirrored(name: str, rows: Any, columns: Any) -> None:
    """A triangle is mirrored by position, which is wrong for the same labels in two orders."""
    if rows is None or columns is None or rows.equals(columns):
        return
    if set(rows) == set(columns):
        _compare(
            f"{name}'s rows",
            _Axis(len(rows), None, rows),
            "its columns",
            _Axis(len(columns), None, columns),
            None,
        )


def _roles(ranks: Mapping[str, int], ragged: RaggedAxis | None) -> dict[str, tuple[_Role, ...]]:
    """Of each term's last axes."""
    batch: tuple[_Role, ...] = tuple(range(max(ranks.values()), 0, -1))
    roles: dict[str, tuple[_Role, ...]] = {"ends": ("group",)}
    result: tuple[_Role, ...]
    if ragged == "m":
        batch, result = ("group",), ("m", "n")
        roles.update(a=("m", _SUMMED), b=("group", _SUMMED, "n"), bias=("group", "n"))
    elif ragged == "k":
        batch, result = ("group",), ("group", "m", "n")
        roles.update(a=(_SUMMED, "m"), b=(_SUMMED, "n"))
    else:
        rows, columns = ("m",) * (ranks["a"] > 1), ("n",) * (ranks["b"] > 1)
        result = (*batch, *rows, *columns)
        roles.update(a=(*batch, *rows, _SUMMED), b=(*batch, _SUMMED, *columns))
    roles.update(scale_a=(*batch, "m", None), scale_b=(*batch, None, "n"))
    return {name: roles.get(name, result) for name in ranks}


def _check_axes(axes: Mapping[str, tuple[_Axis, ...]], ragged: RaggedAxis | None) -> None:
    roles = _roles({name: len(each) for name, each in axes.items()}, ragged)
    if ragged == "m" and 0 < len(scales := axes.get("scale_b", ())) < 3:
        sizes = [axis.size for axis in axes.get("ends", ())]
        roles["scale_b"] = ("group", "n")[: len(scales)] if [scales[0].size] == sizes else (None, "n")

    def placed() -> Iterator[tuple[str, _Role, _Axis]]:
        for name, each in axes.items():
            for role, axis in zip(roles[name][::-1], each[::-1], strict=False):
                if (
                    role is not None
                    and axis.size != 1
                    and (axis.name, type(axis.labels)) != (None, type(None))
                ):
                    yield name, role, axis

    seen: list[tuple[str, _Role, _Axis]] = []
    for name, role, axis in sorted(placed(), key=lambda entry: entry[0] not in ("a", "b")):
        for other_name, other_role, other in seen:
            if other_role == role:
                _compare(other_name, other, name, axis, role)
        # An axis that keeps its name in the result, but which this term has somewhere else.
        homes = {r: n for n, r, x in seen if n in ("a", "b") and r != _SUMMED and x.name == axis.name}
        if name not in ("a", "b") and axis.name is not None and homes and role not in homes:
            raise ArgumentError(
                f"{name} has the axis {axis.name!r} in another place than {min(homes.values())} gives it in "
                "the result: transpose or expand it, or pass plain arrays to go by position"
            )
        seen.append((name, role, axis))


def _compare(name: str, axis: _Axis, other_name: str, other: _Axis, role: _Role) -> None:
    if axis.size != other.size:
        # A scale for each block, or a shape that the product refuses.
        return
    by_name = role != _SUMMED or (axis.is_named_in_sums and other.is_named_in_sums)
    if by_name and None not in (axis.name, other.name) and axis.name != other.name:
        raise ArgumentError(
            f"the axis {axis.name!r} of {name} meets the axis {other.name!r} of {other_name}: transpose or "
            "rename one, or pass plain arrays to go by position"
        )
    ours, theirs = axis.labels, other.labels
    if ours is None or theirs is None or ours.equals(theirs):
        return
    if _only_counts(ours, beside=theirs) or _only_counts(theirs, beside=ours):
        return
    place = next((n for n, pair in enumerate(zip(ours, theirs, strict=True)) if _differ(*pair)), None)
    if place is not None:
        raise ArgumentError(
            f"the label {ours[place]!r} of {name} meets the label {theirs[place]!r} of {other_name}, at "
            f"position {place}: reindex one like the other, or pass plain arrays to go by position"
        )


def _differ(label: Any, other: Any) -> bool:
    # pandas' missing value is neither equal nor unequal to anything.
    return label is not other and str(label == other) != "True"


def _only_counts(labels: Any, beside: Any) -> bool:
    """Whether they are pandas' default, and the others cannot be the same ones out of order."""
    counts = type(labels).__name__ == "RangeIndex" and (labels.start, labels.step) == (0, 1)
    return counts and beside.inferred_type not in ("integer", "floating", "mixed-integer", "categorical")


def unit_of(x: Any, name: str = "") -> Any:
    """None for a pure number."""
    if isinstance(x, Marked):
        return unit_of(x.array, name)
    if isinstance(x, list | tuple):
        units = [unit_of(row, name) for row in x] if _may_be_labelled(x) else [None]
        for number, unit in enumerate(units):
            _require_unit(f"{name}[{number}]", unit, f"{name}[0]", units[0])
        return units[0]
    x = chunk_of(x)
    for package in packages_of(type(x)) & UNIT_ATTRIBUTES.keys():
        return _simplified(getattr(x, UNIT_ATTRIBUTES[package], None))
    return None


def _simplified(unit: Any) -> Any:
    return None if unit is None or unit == unit**0 else unit


def _times(unit: Any, other: Any, power: int = 1) -> Any:
    if other is None:
        return unit
    return _simplified(other**power if unit is None else unit * other**power)


def _require_unit(name: str, unit: Any, other_name: str, other: Any) -> None:
    if (unit is None) != (other is None) or (unit is not None and not unit == other):  # noqa: SIM201
        ours, theirs = ("no unit" if each is None else f"the unit {each}" for each in (unit, other))
        raise ArgumentError(
            f"{name} has {ours} but {other_name} has {theirs}, and only magnitudes are computed: convert it"
        )


def _check_units(units: Mapping[str, Any], function: Formula | None) -> None:
    """The result's magnitudes are in the unit that those of its terms multiply to."""
    unit = functools.reduce(_times, map(units.get, ("a", "b", "alpha", "scale_a", "scale_b")))
    if "c" in units:
        _require_unit("beta * c", _times(units["c"], units.get("beta")), "the product", unit)
    if "bias" in units:
        _require_unit("bias", units["bias"], "the product", unit)
    if function is not None:
        arguments = [units.get(f"epilogue_args[{place}]") for place in range(function.inputs - 1)]
        unit = function.run([unit, *arguments], lambda number: None if number else _ANY, _unit_of_step)
    for name in units.keys() & {"out", "d"}:
        if units[name] is not None and unit is not _ANY:
            _require_unit(name, units[name], "the result", unit)


# That of zero.
_ANY = object()


def _unit_of_step(operator: str, *units: Any) -> Any:
    if operator in ("mul", "div", "sqrt") and any(unit is _ANY for unit in units):
        return _ANY
    if operator in ("mul", "div"):
        return _times(*units[:2], power=1 if operator == "mul" else -1)  # type: ignore[misc]
    if operator == "sqrt":
        return None if units[0] is None else units[0] ** 0.5
    known = [unit for unit in units[operator == "where" :] if unit is not _ANY]
    comparisons = ("lt", "le", "eq", "ne")
    keeps = operator in (
        "add",
        "sub",
        "neg",
        "abs",
        "conj",
        "mod",
        "maximum",
        "minimum",
        "where",
        *comparisons,
    )
    wanted = known[0] if known and keeps else None
    for unit in known:
        _require_unit(f"an operand of the epilogue's {operator}", unit, "what it takes", wanted)
    return wanted if operator not in comparisons else None
