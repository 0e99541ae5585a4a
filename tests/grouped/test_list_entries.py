"""Kernels that take a list of entries: what they read, and what compiler, launch and simulator refuse."""

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.compiler.driver import lower
from gemmsmith.compiler.options import Options
from gemmsmith.core import dtypes
from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU, View
from gemmsmith.ir.signature import PARAMETER_BYTES
from gemmsmith.language import internal
from gemmsmith.runtime.simulated import SimulatedGpu
from support.cubins import assert_clean_build

TARGET = TARGETS["sm_90a"]
# An address and an int32, padded as in C.
ENTRY_BYTES = 16


def lowered(visit, capacity=4):
    """Each thread writes `value` to `out` in the entries that `visit` enters."""

    @T.prim_func
    def kernel():
        if capacity:
            internal.take_list(capacity)
        out, value = T.parameter("out", T.Tensor((64,), "int32")), T.parameter("value", T.int32)
        with T.Kernel(1, threads=64):
            for thread in visit(T.get_thread_binding()):
                out[thread] = value

    return lower(kernel.program, TARGET, Options())


def launched(kernel, count):
    function, outs = SimulatedGpu(TARGET).load(None, lambda: kernel), np.zeros((count, 64), np.int32)
    entry = function.prepare_entry({"out": View(0, (64,), (1,), dtypes.int32, CPU), "value": 0})
    numbers = [{"value": 10 + place} for place in range(count)]
    function.prepare_list([entry] * count, numbers, ["out"])(0, [[out.ctypes.data] for out in outs])
    return outs


@T.macro
def first_three(thread):
    for number in T.serial(3):
        internal.enter(number)
        yield thread


@T.macro
def one_for_each_warp(thread):
    internal.enter(thread // 32)
    yield thread


@T.macro
def one_for_each_thread(thread):
    internal.enter(thread % 2)
    yield thread


@T.macro
def one_inside_another(thread):
    internal.enter(0)
    yield from first_three(thread)


def test_parameters_are_those_of_the_entry_at_hand():
    assert launched(lowered(first_three), 4).tolist() == [[value] * 64 for value in (10, 11, 12, 0)]
    assert launched(lowered(one_for_each_warp), 2).tolist() == [[10] * 32 + [0] * 32, [0] * 32 + [11] * 32]


def test_the_longest_list_that_fits_builds():
    assert_clean_build(lowered(first_three, PARAMETER_BYTES // ENTRY_BYTES))


@pytest.mark.parametrize(
    ("visit", "capacity", "words"),
    [
        (one_inside_another, 4, "an entry is entered inside another"),
        (first_three, 0, "this kernel takes no list"),
        (
            first_three,
            PARAMETER_BYTES // ENTRY_BYTES + 1,
            f"2048 entries of {ENTRY_BYTES} bytes are more than",
        ),
    ],
)
def test_the_compiler_refuses(visit, capacity, words):
    with pytest.raises(gs.CompileError, match=words) as caught:
        lowered(visit, capacity)
    assert caught.value.remedy and f"--> {__file__}:" in str(caught.value)


@pytest.mark.parametrize(
    ("visit", "count", "error", "words"),
    [
        (first_three, 5, gs.ArgumentError, "takes 1 to 4 entries, not 5"),
        (first_three, 0, gs.ArgumentError, "takes 1 to 4 entries, not 0"),
        (first_three, 2, gs.SimulationError, "entry 2 of a list of 2 is used"),
        (one_for_each_thread, 2, gs.SimulationError, "an entry's number"),
    ],
)
def test_a_launch_refuses(visit, count, error, words):
    with pytest.raises(error, match=words):
        launched(lowered(visit), count)
