"""The types of tensors, and the sizes that a launch reads off them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.core import dtypes, forks
from gemmsmith.core.dtypes import DType
from gemmsmith.ir import arith
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import INDEX_TYPES, facts, is_multiple
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.values import Dtype, Value, code_type, integer, resolve, static

# Sizes that are declared alike are one size, wherever they are declared.
_sizes: weakref.WeakValueDictionary[tuple[str, DType, int], Var] = weakref.WeakValueDictionary()
_sizes_lock = forks.lock()


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Expr, ...]
    # None for a row-major tensor. A string names a stride that a launch reads off the array.
    strides: tuple[Expr | str | None, ...] | None
    dtype: DType
    alignment: int
    # The type of the codes that it holds, in which case the other fields describe its bytes.
    codes: Dtype | None = None


def as_shape(shape: object) -> list[Any]:
    return list(shape) if isinstance(shape, tuple | list) else [shape]


def in_bytes(count: Any, dtype: Dtype) -> Any:
    """A number of codes along the last axis."""
    if not is_multiple(integer(count, "a size"), 8 // dtype.bits):
        raise error(
            f"a row of {dtype} starts or ends at {count}, which is not known to be even",
            "two elements share a byte: use an even number, or a T.dynamic with `multiple_of=2`",
        )
    return count // (8 // dtype.bits)


def storage_of(shape: object, codes: Dtype) -> tuple[list[Any], DType]:
    """The shape and the type of the bytes that hold these codes."""
    *leading, last = as_shape(shape) or [1]
    return [*leading, in_bytes(last, codes)], dtypes.int8 if codes == "int4" else dtypes.uint8


def tensor_type(
    shape: object, strides: Sequence[Any] | None, dtype: object, alignment: int | None
) -> TensorType:
    if codes := code_type(dtype):
        size, byte = storage_of(shape, codes)
        return replace(tensor_type(size, strides, byte, alignment), codes=codes)
    element = resolve(dtype)
    sizes = tuple(
        integer(dynamic(size) if isinstance(size, str) else size, "a size") for size in as_shape(shape)
    )
    if any(facts(size).high < 0 for size in sizes):
        raise error(
            f"the shape {shape} has a negative size", "use T.dynamic for a size that the call decides"
        )
    boundary = element.itemsize if alignment is None else static(alignment, "alignment", element.itemsize)
    if boundary & (boundary - 1):
        raise error(f"the alignment is {boundary} bytes", "make it a power of two")
    if strides is None:
        return TensorType(sizes, None, element, boundary)
    strides = as_shape(strides)
    if len(strides) != len(sizes):
        raise error(
            f"a shape of {len(sizes)} axes has {len(strides)} strides", "give one stride for each axis"
        )
    steps = tuple(step if step is None or isinstance(step, str) else _fixed_stride(step) for step in strides)
    return TensorType(sizes, steps, element, boundary)


def _fixed_stride(step: object) -> Expr:
    expr = integer(step, "a stride")
    return expr if isinstance(expr, Var) else arith.cast(expr, dtypes.int64)


def split_names(names: str) -> list[str]:
    parts = names.replace(",", " ").split() if isinstance(names, str) else []
    if not parts or not all(part.isidentifier() for part in parts):
        raise error(f"{names!r} is not a list of names", 'write it as in "M, N, K"')
    return parts


def _size(name: str, dtype: DType, multiple: int) -> Var:
    with _sizes_lock:
        return _sizes.setdefault((name, dtype, multiple), Var(name, 0, None, multiple, dtype=dtype))


def dynamic(names: str, dtype: object = "int32", multiple_of: int = 1) -> Any:
    """Sizes or strides that each launch reads off its arrays. Several names give a tuple."""
    element = resolve(dtype)
    if element not in INDEX_TYPES:
        raise error(f"a size cannot be {element}", "use int32 or int64")
    sizes = [Value(_size(name, element, static(multiple_of, "multiple_of"))) for name in split_names(names)]
    return tuple(sizes) if len(sizes) > 1 else sizes[0]
