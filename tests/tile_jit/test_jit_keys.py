"""A `gs.jit` kernel lasts as long as the values that it read, and no longer."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import os
import sys
import types

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T

THIS = sys.modules[__name__]
SETTING = SIZE = UNREAD = 0


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setattr(THIS, "SETTING", None)
    with gs.simulate("sm_90a"):
        yield


def filling(read):
    """A function that gives the number in a kernel which stores `read()`, and the list of its traces."""
    traces = []

    @gs.jit
    def kernel():
        out = T.empty(1, "float64")
        with T.Kernel(1, threads=32):
            T.fill(out, read())
        traces.append(1)
        return out

    return lambda: float(np.from_dlpack(kernel())[0]), traces


class Plain:
    def __init__(self, value):
        self.value = value

    @property
    def indirect(self):
        return self.value

    def method(self):
        return self.indirect

    __call__ = method


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def module_with(value):
    module = types.ModuleType("settings")
    module.value = value
    return module


def value_of(holder):
    return holder.value


@T.macro
def macro():
    return SETTING


def set_value(holder, value):
    holder.value = value


def set_first(holder, value):
    holder[0] = value


def imported():
    from os import environ

    return float(environ["GEMMSMITH_TEST_SETTING"])


REBOUND = {
    "a NumPy scalar": (np.float32, lambda: SETTING),
    "an array of no axes": (np.array, lambda: SETTING),
    "through a macro": (float, macro),
    "through a partial": (Plain, functools.partial(lambda scale: scale * SETTING.value, 1)),
    "by its name": (float, lambda: globals()["SETTING"]),
    "a function": (lambda x: lambda: x, lambda: SETTING()),
    "a default": (lambda x: lambda y=x: y, lambda: SETTING()),
}


@pytest.mark.parametrize("name", REBOUND)
def test_a_global_that_is_bound_anew(name):
    make, read = REBOUND[name]
    call, traces = filling(read)
    for value in (2, 4):
        THIS.SETTING = make(value)
        assert [call(), call()] == [value] * 2
    assert len(traces) == 2


CHANGED = {
    "a list": (lambda x: [x], set_first, lambda: SETTING[0]),
    "a dictionary": (lambda x: {0: x}, set_first, lambda: SETTING.get(0)),
    "a deque": (lambda x: collections.deque([x]), set_first, lambda: SETTING[0]),
    "a set": (lambda x: {x}, lambda s, x: (s.clear(), s.add(x)), lambda: max(SETTING)),
    "a list in a tuple": (lambda x: ([x],), lambda t, x: set_first(t[0], x), lambda: SETTING[0][0]),
    "a memoryview": (lambda x: memoryview(bytearray([x])), set_first, lambda: SETTING[0]),
    "a large array": (lambda x: np.full(10_000, x), set_first, lambda: SETTING[0]),
    "an attribute": (Plain, set_value, lambda: SETTING.value),
    "an attribute in a helper": (Plain, set_value, lambda: value_of(SETTING)),
    "a property": (Plain, set_value, lambda: [SETTING][0].indirect),
    "a method": (Plain, set_value, lambda: SETTING.method()),
    "a call": (Plain, set_value, lambda: SETTING()),
    "reflection": (Plain, set_value, lambda: sum(vars(SETTING).values())),
    "a slot": (Slotted, set_value, lambda: value_of(SETTING)),
    "a comparison": (Slotted, set_value, lambda: 2 if Slotted(2) == SETTING else 4),
    "a namespace": (lambda x: types.SimpleNamespace(value=x), set_value, lambda: value_of(SETTING)),
    "a module": (module_with, set_value, lambda: value_of(SETTING)),
    "a class": (lambda x: type("Settings", (), {"value": x}), set_value, lambda: value_of(SETTING())),
}


@pytest.mark.parametrize("name", CHANGED)
def test_an_object_that_changes_in_place(name):
    make, change, read = CHANGED[name]
    THIS.SETTING = make(2)
    call, traces = filling(read)
    for value in (2, 4, 2):
        change(SETTING, value)
        assert [call(), call()] == [value] * 2
    assert len(traces) == 2


def test_a_tensor_that_changes_in_place():
    THIS.SETTING = pytest.importorskip("torch").tensor(2.0)
    call, _ = filling(lambda: SETTING)
    assert [call(), SETTING.mul_(2).item(), call()] == [2, 4, 4]


@pytest.mark.parametrize("read", [lambda: float(os.environ.get("GEMMSMITH_TEST_SETTING")), imported])
def test_the_environment(monkeypatch, read):
    call, _ = filling(read)
    for value in (2, 4):
        monkeypatch.setenv("GEMMSMITH_TEST_SETTING", str(value))
        assert call() == value


def test_equal_values_of_different_kinds():
    call, traces = filling(lambda: SETTING[0])
    zeros = (0, False, 0.0, -0.0, np.float32(0), np.float32(-0.0))
    for zero in zeros:
        THIS.SETTING = [zero]
        assert np.signbit(call()) == np.signbit(zero)
    assert len(traces) == len(zeros)


def test_a_size_that_only_an_annotation_names(monkeypatch):
    @gs.jit
    def declared():
        @T.prim_func
        def kernel(x: T.Tensor(SIZE, "int32")):
            with T.Kernel(1):
                T.clear(x)

        return kernel

    @gs.jit
    def direct(x):
        x: T.Tensor(SIZE, "int32")
        with T.Kernel(1):
            T.clear(x)

    for size in (2, 4):
        monkeypatch.setattr(THIS, "SIZE", size)
        for kernel in (declared(), direct.compile()):
            assert kernel.prim_func.program.parameters[0].extents == (size,)


@pytest.mark.parametrize("holder", [Plain, Slotted])
def test_an_argument_that_changes_in_place(holder):
    @gs.jit
    def kernel(settings):
        out = T.empty(1, "float32")
        with T.Kernel(1, threads=32):
            T.fill(out, settings.value)
        return out

    settings = holder(2)
    first = kernel.compile(settings)
    assert kernel.compile(settings) is first
    settings.value = 4
    assert np.from_dlpack(kernel(settings))[0] == 4


def test_what_a_kernel_does_not_read_or_changes_itself_costs_no_trace():
    counts, settings, data, logger = {"traces": 0}, Plain(2), np.zeros(3), logging.getLogger("tests")

    def read():
        counts["traces"] += 1
        logger.debug("traced")
        return value_of(settings) + len(data) + data.shape[0]

    call, traces = filling(read)
    for step in range(3):
        THIS.UNREAD = settings.unread = data[0] = step
        assert call() == 8
    assert len(traces) == 1


def test_a_tuned_kernel_follows_its_globals_and_its_configurations():
    offsets = [1]

    @gs.autotune(configs=lambda: [{"offset": offsets[0]}])
    @gs.jit
    def kernel(offset):
        out = T.empty(1, "float32")
        with T.Kernel(1, threads=32):
            T.fill(out, SETTING + offset)
        return out

    for THIS.SETTING, offsets[0] in ((np.float32(2), 1), (np.float32(4), 1), (np.float32(4), 2)):
        assert np.from_dlpack(kernel())[0] == SETTING + offsets[0]
        assert kernel.compile() is kernel.compile()
