import itertools

import pytest

from gemmsmith.runtime import timing
from gemmsmith.runtime.timing import HostClock, Turn, race


def scripted(name, seconds_a_call, log):
    """A stopwatch whose calls take these times, turn after turn."""
    times = itertools.chain(seconds_a_call, itertools.repeat(seconds_a_call[-1]))

    def stopwatch(seconds):
        each = next(times)
        calls = max(1, round(seconds / each))
        log.append((name, calls * each))
        return Turn(calls, calls * each)

    return stopwatch


def test_contenders_take_turns_until_each_has_had_its_time():
    log = []
    times = race({"x": scripted("x", [1 / 64], log), "y": scripted("y", [1 / 8], log)}, seconds=10)
    assert times == {"x": 1 / 64, "y": 1 / 8}
    assert "".join(name for name, _ in log) == "xyyx" * 5
    assert all(sum(spent for name, spent in log if name == each) >= 10 for each in "xy")


@pytest.mark.parametrize("count", range(5, 9))
def test_no_contender_gains_from_always_following_the_same_one(count):
    log = []

    def stopwatch(name):
        def turn(seconds):
            is_rested = log[-1:] == ["0"]
            log.append(name)
            return Turn(1 + is_rested, seconds)

        return turn

    times = race({name: stopwatch(name) for name in map(str, range(count))}, seconds=10)
    assert set(times.values()) == {1}


def test_a_clock_that_falls_in_mid_race_favours_no_one():
    turns = itertools.count()

    def stopwatch(seconds):
        return Turn(8 if next(turns) < 14 else 4, seconds)

    assert len(set(race(dict.fromkeys("xyz", stopwatch), seconds=10).values())) == 1


def test_one_disturbed_turn_does_not_count_even_for_slow_calls():
    log = []
    assert race({"slow": scripted("slow", [9.0, 2.0, 1.0], log)}) == {"slow": 2.0}
    assert len(log) == 3


def test_the_host_clock_rotates_over_the_sets_and_leaves_settling_out(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(seconds, name):
        def call():
            now[0] += seconds
            order.append(name)

        return call

    stopwatch = HostClock(settle=taking(100, "-")).prepare([taking(1, name) for name in "abc"])
    assert stopwatch(0) == (1, pytest.approx(1))
    assert stopwatch(3.5) == (4, pytest.approx(4))
    assert "".join(order) == "-a-bcab"
