"""Runs the code of other processors on this one.

The generators see the other's features. Its own instructions are replaced by portable models, written from
Intel's descriptions, and LLVM splits the vectors that are too long.
"""

import functools
import itertools
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest

from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.builder import FLOAT, INDEX, INT8, INT16, INT32, POINTER, Builder, Value
from gemmsmith.runtime.native.compiler import Processor

_X86, _AVX2 = "x86_64-unknown-linux-gnu", "sse2 ssse3 avx avx2 fma f16c"
PROCESSORS = {
    name: Processor(triple, name, frozenset(features.split()))
    for triple, name, features in (
        (_X86, "znver4", f"{_AVX2} avx512f avx512bw avx512vl avx512vnni avx512bf16"),
        (_X86, "skylake-avx512", f"{_AVX2} avx512f avx512bw avx512vl"),
        (_X86, "alderlake", f"{_AVX2} avxvnni"),
        (_X86, "haswell", _AVX2),
        (_X86, "x86-64", "sse2"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "neon"),
    )
}


def _in_words(products, count):
    lanes = products.type.lanes
    first, *others = (products.shuffled(range(i, lanes, count)) for i in range(count))
    return sum(others, first)


def _flushed(bits):
    return bits.code.select((bits & 0x7F800000).equals(0), bits & -(1 << 31), bits).viewed(FLOAT)


def _dpbf16ps(total, a, b):
    for x, y in ((a & -0x10000, b & -0x10000), (a << 16, b << 16)):
        total = _flushed(total.code.multiply_add(_flushed(x), _flushed(y), total).viewed(INT32))
    return total


def _vpdpbusd(total, unsigned, signed):
    products = unsigned.viewed(INT8).cast("zext", INT32) * signed.viewed(INT8).cast("sext", INT32)
    return total + _in_words(products, 4)


def _pmaddwd(a, b):
    return _in_words(a.cast("sext", INT32) * b.cast("sext", INT32), 2)


def _lookup(table, indices):
    """Each 16 bytes have a table of their own. Every index is below 16."""
    code, lanes = table.code, range(table.type.lanes)
    code.store(table, memory := code.slot(64))
    places = (indices.lane(i).cast("zext", INDEX) + i // 16 * 16 for i in lanes)
    return code.vector([code.load(INT8, memory + place) for place in places])


# With the elements of each one's operands.
_MODELS = {
    "dpbf16ps": (_dpbf16ps, (FLOAT, INT32, INT32)),
    "vpdpbusd": (_vpdpbusd, (INT32,) * 3),
    "pmadd": (_pmaddwd, (INT16,) * 2),
    "pshuf": (_lookup, (INT8,) * 2),
}


@dataclass(frozen=True)
class _Model:
    """One instruction on operands in memory, out of line, since thousands of copies would compile slowly."""

    name: str
    types: tuple

    SIGNATURE = (POINTER,)

    def write(self, code, processor):
        model, (memory,) = _MODELS[self.name][0], code.parameters
        code.store(model(*(code.load(x, memory + 64 * i) for i, x in enumerate(self.types))), memory)


@functools.cache
def _link_models():
    """Cached kernels call them by name. The result keeps them alive."""
    linked = {}
    for size, (word, (_, elements)) in itertools.product((16, 32, 64), _MODELS.items()):
        types = tuple(each.vector(size // each.size) for each in elements)
        linked[word, size] = kernel = compiler.load(_Model(word, types))
        compiler._llvm().add_symbol(f"model_{word}_{size}", kernel.address)
    return linked


@contextmanager
def emulating(name):
    """The name "host" changes nothing. `gs.matmul` may remember a plan, so use `gs.plan`."""
    host, machine, intrinsic = compiler.processor(), compiler._machine, Builder.intrinsic

    def modelled(code, name, result, *arguments):
        if not name.startswith(("llvm.x86.", "llvm.aarch64.")):
            return intrinsic(code, name, result, *arguments)
        name = name.replace("tbl1", "pshuf")
        (word,), memory = (
            (word for word in _MODELS if word in name),
            vars(code).setdefault("memory", code.slot(192)),
        )
        for i, argument in enumerate(arguments):
            code.store(argument, memory + 64 * i)
        intrinsic(code, f"model_{word}_{result.size}", None, memory)
        return code.load(result, memory)

    with ExitStack() as patches:
        if name != "host":
            _link_models()
            other = PROCESSORS[name]._replace(name=f"a model of {name}")
            patches.enter_context(mock.patch.object(compiler, "processor", lambda: other))
            patches.enter_context(mock.patch.object(compiler, "_machine", lambda _: machine(host)))
            patches.enter_context(mock.patch.object(Builder, "intrinsic", modelled))
            patches.enter_context(mock.patch.object(Value, "pinned", lambda value: value))
        yield


def on(*names):
    """Runs a test with the `processor` fixture on each of those."""
    return pytest.mark.parametrize("processor", names, indirect=True)
