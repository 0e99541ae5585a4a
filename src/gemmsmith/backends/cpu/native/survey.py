"""Checks lists of NumPy matrices and allocates their results in generated code, through the C interfaces.

Asking one array for its shape and address takes Python longer than a small product takes.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gemmsmith.arrays.numpy import address_of
from gemmsmith.backends.cpu.library import capsule_pointer
from gemmsmith.backends.cpu.memory import Array
from gemmsmith.backends.cpu.native.listed import ARRAYS, FIELDS, LARGEST_SIDE, RECORD_BYTES
from gemmsmith.core.errors import OutOfMemoryError
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.builder import INDEX, INT32, POINTER, Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

# Offsets in `PyArrayObject_fields` and `PyArray_Descr`, from the end of the object's head.
_TYPE, _DATA, _RANK, _SHAPE, _STRIDES, _DESCR, _FLAGS = -8, 0, 8, 16, 24, 40, 48
_KIND_TYPE_AND_ORDER = 8
_WRITEABLE = 0x400
# The place of `PyArray_New` in NumPy's table of functions.
_ARRAY_NEW = 93
_HEAD = object.__basicsize__


def survey(lists: Sequence[tuple[Any, ...] | None]) -> tuple[Array, int]:
    """The records of `a`, `b`, and any `out` and `c`, and how many products are small.

    That is -1 unless all are NumPy's own matrices, of the first one's type and of shapes that fit.
    """
    a, _, out, c = lists
    assert a is not None
    records = np.empty((len(a), RECORD_BYTES // 8), np.int64)
    kernel = compiler.load(_Survey(out is not None, c is not None, _HEAD))
    arguments = _python("PyTuple_GetItem"), id(np.ndarray), id(a[0].dtype), a[0].itemsize, len(a)
    return records, kernel.call_with_gil(*arguments, address_of(records), *map(id, lists))


def allocate(records: Array, dtype: np.dtype[Any]) -> list[Any]:
    """New results, which it also enters in the records."""
    results = [None] * len(records)
    arguments = _array_new(), _python("PyList_SetItem"), id(np.ndarray), dtype.num, len(records)
    try:
        compiler.load(_Allocate(_HEAD)).call_with_gil(*arguments, address_of(records), id(results))
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"no memory for the results of the list: {error}") from None
    return results


@functools.cache
def _python(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


@functools.cache
def _array_new() -> int:
    table = capsule_pointer(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API)
    return ctypes.c_size_t.from_address(table + 8 * _ARRAY_NEW).value


def _enter(array: Value, record: Value, place: int) -> list[Value]:
    """Writes a matrix's part of a record, and gives that."""
    code = array.code
    pairs = (code.integers(code.load(POINTER, array + offset), 2) for offset in (_SHAPE, _STRIDES))
    values = [code.load(INDEX, array + _DATA), *(each for pair in pairs for each in pair)]
    for field, value in enumerate(values):
        code.store(value, record + 8 * (FIELDS * place + field))
    return values


@dataclass(frozen=True)
class _Survey:
    has_out: bool
    has_c: bool
    head: int

    SIGNATURE: ClassVar[tuple[Type, ...]] = (INDEX, INDEX, POINTER, INDEX, INDEX, POINTER, *[INDEX] * ARRAYS)

    def write(self, code: Builder, processor: Processor) -> None:
        get_item, ndarray, dtype, size, count, records, *lists = code.parameters

        def require(condition: Value) -> None:
            with code.when(~condition, likely=False):
                code.ir.ret(code.index(-1).node)

        def type_of(descr: Value) -> Value:
            return code.load(INT32, descr + (self.head + _KIND_TYPE_AND_ORDER)) & 0xFFFFFF

        def matrix(place: int) -> list[Value]:
            array = code.call(get_item, lists[place], index).cast("inttoptr", POINTER) + self.head
            require(code.load(INDEX, array + _TYPE).equals(ndarray))
            require(code.load(INT32, array + _RANK).equals(2))
            require(type_of(code.load(POINTER, array + _DESCR)).equals(type_of(dtype)))
            if place == 2:
                require(code.load(INT32, array + _FLAGS) & _WRITEABLE > 0)
            return _enter(array, record, place)

        with code.loop(count) as index:
            record = records + index * RECORD_BYTES
            (_, m, k, *_), (_, depth, n, *_) = matrix(0), matrix(1)
            require(k.equals(depth))
            is_small = code.minimum(code.minimum(m, n), k) > 0
            is_small &= code.maximum(code.maximum(m, n), k) < LARGEST_SIDE + 1
            for place in [2] * self.has_out + [3] * self.has_c:
                _, rows, columns, _, stride = matrix(place)
                require(rows.equals(m) & columns.equals(n))
                is_small &= stride.equals(size) | n.equals(1)
            code.store(is_small.cast("zext", INDEX), record + (RECORD_BYTES - 8))
            code.result.set(code.result.get() + is_small.cast("zext", INDEX))


@dataclass(frozen=True)
class _Allocate:
    head: int

    SIGNATURE: ClassVar[tuple[Type, ...]] = (*[INDEX] * 5, POINTER, INDEX)

    def write(self, code: Builder, processor: Processor) -> None:
        array_new, set_item, ndarray, type_number, count, records, results = code.parameters
        shape = code.slot(16)
        with code.loop(count) as index:
            record = records + index * RECORD_BYTES
            fields = code.integers(record, 2 * FIELDS)
            code.store(code.vector([fields[1], fields[FIELDS + 2]]), shape)
            array = code.call(array_new, ndarray, 2, shape, type_number, 0, 0, 0, 0, 0)
            # Then NumPy has set an exception, which ctypes raises.
            with code.when(array.equals(0), likely=False):
                code.ir.ret(array.node)
            _enter(array.cast("inttoptr", POINTER) + self.head, record, 2)
            code.call(set_item, results, index, array)
