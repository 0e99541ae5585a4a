"""What tracing records: parameters, facts, names and lines. Annotations in this file are postponed."""

from __future__ import annotations

import linecache
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Annotated

import numpy as np

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.ir import tile, walk
from gemmsmith.ir.evaluate import evaluate


def of_kind(function, kind):
    return [item for item in walk.statements(function.program.body) if isinstance(item, kind)]


def test_every_way_to_declare_a_parameter():
    rows = 8

    def make(columns):
        default = T.Tensor(3, "int8")

        @T.prim_func
        def kernel(
            a: T.Tensor((columns, rows), T.float16),
            b: T.Tensor[[2, 4], T.int32],
            c: Annotated[T.Buffer, T.StridedTensor((5, 6), (None, 1), "float64", alignment=32)],
            alpha: T.float32,
            d: T.Buffer = default,
        ):
            T.parameter("count", "int64")
            with T.Kernel(1):
                pass

        return kernel

    a, b, c, alpha, d, count = make(16).program.parameters
    assert [(item.name, item.extents) for item in (a, b, c, d)] == [
        ("a", (16, 8)),
        ("b", (2, 4)),
        ("c", (5, 6)),
        ("d", (3,)),
    ]
    assert [item.address.multiple for item in (a, b, c, d)] == [2, 4, 32, 1]
    assert [step.value for step in a.strides] == [8, 1]
    assert (alpha.dtype, count.dtype, c.strides[0].dtype) == (dtypes.float32, dtypes.int64, dtypes.int64)


def test_assumptions_become_facts_or_requirements():
    @T.prim_func
    def kernel(x: T.Tensor((T.dynamic("M"), T.dynamic("N", multiple_of=3))), shift: T.int32):
        m, n = x.shape
        T.assume(n % 8 == 0 and 0 < m <= 100)
        with T.Kernel(1):
            T.assume(shift >= -4)
            assert m < n
            if shift > 0:
                T.assume(m == 1)
            x[m - 1, 0] = shift

    x, shift = kernel.program.parameters
    m, n = x.shape
    assert (m.low, m.high, n.multiple, shift.low) == (1, 100, 24, -4)
    (requirement,) = kernel.program.requirements
    assert "assert m < n" in requirement.description
    assert [evaluate(requirement.condition, {m: 30, n: size}) for size in (24, 48)] == [False, True]
    assert of_kind(kernel, tile.Store)[0].buffer is x


def test_statements_and_buffers_carry_the_authors_lines_and_names():
    def helper(tensor, destination):
        T.copy(tensor, destination)

    @T.prim_func
    def kernel(x: T.Tensor((4, 4))):
        with T.Kernel(1):
            first, second = T.alloc_shared((4, 4), "float32"), T.alloc_fragment((4, 4), "float32")
            helper(x, first)
            T.copy(
                first,
                second,
            )

    copies = of_kind(kernel, tile.Copy)
    lines = [linecache.getline(item.location.file, item.location.line).strip() for item in copies]
    assert lines == ["T.copy(tensor, destination)", "T.copy("]
    assert [item.destination.buffer.name for item in copies] == ["first", "second"]


def test_results_may_be_made_inside_other_calls():
    @T.prim_func
    def kernel():
        results = []
        for _ in range(3):
            results.append(T.empty(4, dtype="int8"))
        last = T.empty(2, 3, np.float16)
        with T.Kernel(1):
            return (*results, last)

    *firsts, last = kernel.program.parameters
    assert [item.name for item in firsts] == ["result", "result_2", "result_3"]
    assert (last.name, last.extents, last.dtype) == ("last", (2, 3), dtypes.float16)


def test_a_known_condition_leaves_the_other_arm_untraced():
    @T.prim_func
    def kernel(x: T.Tensor(4)):
        with T.Kernel(1, threads=64):
            if T.get_thread_binding() < 64:
                x[0] = 1
            else:
                raise AssertionError

    assert [type(item) for item in kernel.program.body] == [tile.Store]


def test_naming_an_element_reads_it_only_if_its_value_is_used():
    @T.prim_func
    def kernel(x: T.Tensor(4)):
        with T.Kernel(1):
            place = x[0]
            T.atomic_add(place, 1)

    assert [type(item) for item in kernel.program.body] == [tile.Atomic]


def test_threads_trace_at_the_same_time():
    meeting = Barrier(4, timeout=60)

    def make(value):
        @T.prim_func
        def kernel(x: T.Tensor(4, "int32")):
            with T.Kernel(1):
                meeting.wait()
                x[0] = value
                meeting.wait()

        return [store.value.value for store in of_kind(kernel, tile.Store)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(make, range(4))) == [[0], [1], [2], [3]]
