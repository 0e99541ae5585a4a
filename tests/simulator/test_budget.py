"""A launch that would take too many steps is refused long before it has taken them."""

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.simulator import scheduler


@gs.jit
def count(x, outer: T.int32, inner: T.int32, blocks=1, per_lane=False):
    x: T.Tensor(32, T.int32)
    with T.Kernel(blocks, threads=32):
        lane = T.get_thread_binding()
        for _ in T.serial(outer + lane * per_lane):
            for _ in T.serial(inner):
                T.atomic_add(x[lane], 1)


@gs.jit
def count_without_end(x):
    x: T.Tensor(32, T.int32)
    with T.Kernel(1, threads=32):
        while True:
            for _ in T.serial(100):
                x[T.get_thread_binding()] += 1


@pytest.fixture
def x(monkeypatch):
    monkeypatch.setattr(scheduler, "STEPS_BETWEEN_REVIEWS", 100)
    with gs.simulate("sm_90a"):
        yield np.zeros(32, np.int32)


@pytest.mark.parametrize(
    "sizes", [(100_000, 100_000), (100_000, 100_000, 1, True), (10, 1000, 100_000)], ids=str
)
def test_nested_loops_and_blocks_multiply(x, sizes):
    with pytest.raises(gs.SimulationError, match=r"would take about .* limit is 30000000"):
        count(x, *sizes)
    assert x.max() <= 100


def test_a_launch_within_the_limit_runs(x, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_STEPS", 1500)
    count(x, 10, 10, 10)
    assert (x == 1000).all()


def test_a_loop_of_unknown_length_stops_at_the_limit(x, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_STEPS", 1000)
    with pytest.raises(gs.SimulationError, match="limit is 1000"):
        count_without_end(x)
    assert x.max() <= 1000
