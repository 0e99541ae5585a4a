"""A stand-in for cuBLAS that computes column-major products on host memory from the raw C arguments.

Its prototypes, constants and rules come from `cublas_api.h` and the manual, not from the code under test.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from gemmsmith.backends.cublas import library
from support import fake_routines
from support.products import dtype_of, widened

_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_longlong, "z": ctypes.c_size_t}
_SIGNATURES = {
    "cublasCreate_v2": "p",
    "cublasSetMathMode": "pi",
    "cublasSetStream_v2": "pp",
    "cublasSetWorkspace_v2": "ppz",
    "cublasGemmEx": "p ii iii p pii pii p pii ii",
    "cublasGemmStridedBatchedEx": "p ii iii p piil piil p piil i ii",
}
_TYPES = {
    0: "float32",
    1: "float64",
    2: "float16",
    3: "int8",
    4: "complex64",
    5: "complex128",
    10: "int32",
    14: "bfloat16",
}
# For each compute type, without its pedantic bit, and pair of input and output types: the scalars' type.
_SUPPORTED = {
    (68, "float16", "float16"): "float32",
    (68, "float16", "float32"): "float32",
    (68, "bfloat16", "bfloat16"): "float32",
    (68, "bfloat16", "float32"): "float32",
    (68, "float32", "float32"): "float32",
    (68, "complex64", "complex64"): "complex64",
    (70, "float64", "float64"): "float64",
    (70, "complex128", "complex128"): "complex128",
    (72, "int8", "int32"): "int32",
}
# These permit rounding the inputs, which this stand-in never does.
_ROUNDING = (75, 77)
_INVALID_VALUE, _NOT_SUPPORTED = 7, 15


class Call(NamedTuple):
    handle: int
    operations: str
    sizes: tuple[int, int, int]
    addresses: tuple[int, int, int]
    batch: int
    compute: int
    math_mode: int
    workspace: tuple[int, int] | None


def _memory(address: int, name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    dtype = dtype_of(name)
    count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    buffer = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, buffer, strides=[step * dtype.itemsize for step in strides])


class FakeCublas:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.handles: list[SimpleNamespace] = []
        # What the next product returns instead of running.
        self.status = 0
        bodies = (
            self._create,
            self._set_math,
            self._set_stream,
            self._set_workspace,
            self._gemm,
            self._batched,
        )
        for (name, codes), body in zip(_SIGNATURES.items(), bodies, strict=True):
            types = [_C_TYPES[code] for code in codes.replace(" ", "")]
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *types)(body))
        # The names of the structured routines that ran.
        self.routines: list[str] = []
        vars(self).update(fake_routines.functions(_memory, self.routines))

    def _create(self, pointer: int) -> int:
        self.handles.append(state := SimpleNamespace(math_mode=0, workspace=None))
        ctypes.c_void_p.from_address(pointer).value = id(state)
        return 0

    def _state(self, handle: int) -> SimpleNamespace:
        return next(state for state in self.handles if id(state) == handle)

    def _set_math(self, handle: int, mode: int) -> int:
        self._state(handle).math_mode = mode
        return 0

    def _set_stream(self, handle: int, stream: int | None) -> int:
        self._state(handle).workspace = None
        return 0

    def _set_workspace(self, handle: int, address: int | None, size: int) -> int:
        self._state(handle).workspace = (address or 0, size)
        return _INVALID_VALUE if (address or 0) % 256 else 0

    def _gemm(self, *arguments: Any) -> int:
        return self._batched(
            *arguments[:10], 0, *arguments[10:13], 0, *arguments[13:17], 0, 1, *arguments[17:]
        )

    def _batched(self, handle: int, op_a: int, op_b: int, m: int, n: int, k: int, *rest: Any) -> int:
        alpha, a, b, beta, c, (batch, compute, algorithm) = (
            rest[0],
            rest[1:5],
            rest[5:9],
            rest[9],
            rest[10:14],
            rest[14:],
        )
        scalar = _SUPPORTED.get(
            (
                68 if compute in _ROUNDING and _TYPES[a[1]] in ("float32", "complex64") else compute & ~1,
                _TYPES[a[1]],
                _TYPES[c[1]],
            )
        )
        if self.status or scalar is None or a[1] != b[1] or algorithm != -1:
            return self.status or _NOT_SUPPORTED
        if scalar == "int32" and (
            (op_a, op_b) != (1, 0) or any(x % 4 for x in (m, k, a[0], a[2], b[0], b[2], c[2]))
        ):
            return _NOT_SUPPORTED
        stored = [(k, m) if op_a else (m, k), (n, k) if op_b else (k, n), (m, n)]
        if (
            any(each[2] < rows or each[3] < 0 for each, (rows, _) in zip((a, b, c), stored, strict=True))
            or batch > 65535
        ):
            return _INVALID_VALUE
        x, y, z = (
            _memory(address, _TYPES[code], (batch, *shape), (stride, 1, leading))
            for (address, code, leading, stride), shape in zip((a, b, c), stored, strict=True)
        )
        state = self._state(handle)
        if state.workspace and state.workspace[1]:
            ctypes.memset(state.workspace[0], 0xFF, state.workspace[1])
        x, y = ((widened(v), widened(v).mT, widened(v).mT.conj())[op] for v, op in ((x, op_a), (y, op_b)))
        alpha, beta = (widened(_memory(address, scalar, (), ())) for address in (alpha, beta))
        with np.errstate(all="ignore"):
            z[...] = alpha * (x @ y) + (beta * widened(z) if beta else 0)
        record = ("NTC"[op_a] + "NTC"[op_b], (m, n, k), (a[0], b[0], c[0]), batch, compute)
        self.calls.append(Call(handle, *record, state.math_mode, state.workspace))
        return 0


class _NoContext:
    handle, capability, outside_capture = None, 80, nullcontext

    def serving(self, stream: int) -> _NoContext:
        return self


@contextmanager
def installed() -> Iterator[FakeCublas]:
    """Makes the fake serve `impl="cublas"` under `gs.simulate`."""
    fake = FakeCublas()
    session = library.Session(library.declare(fake), _NoContext(), lambda pointer: 0)
    with mock.patch.object(library, "session_for", lambda gpu: session):
        yield fake
