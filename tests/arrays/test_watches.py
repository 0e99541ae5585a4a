"""A watch hears of every write to its addresses, and of few others."""

import gc

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.arrays import storage
from gemmsmith.core import dtypes
from gemmsmith.core.view import CPU, View


class Listener(storage.Watch):
    def __init__(self, low, high):
        super().__init__()
        self._low, self._high, self.heard = low, high, []

    def written(self, view, low, high):
        self.heard.append((low, high))


@pytest.fixture(autouse=True)
def no_other_watches(monkeypatch):
    monkeypatch.setattr(storage, "_watches", storage._Watches())


@pytest.mark.parametrize("seed", range(4))
def test_no_write_is_missed_and_dead_watches_are_forgotten(seed):
    random, listeners = np.random.default_rng(seed), []

    def stretch():
        low = int(random.integers(1, 4096))
        return low, low + int(2 ** random.uniform(0, 12))

    for _ in range(200):
        listeners += [Listener(*stretch()), Listener(*stretch())]
        del listeners[random.integers(len(listeners))]
        low, high = stretch()
        storage.announce_write(View(low, (high - low,), (1,), dtypes.uint8, CPU))
        assert all(x.heard[-1:] == [(low, high)] for x in listeners if low < x._high and x._low < high)
    assert storage._watches
    listeners.clear()
    gc.collect()
    assert not storage._watches


def test_a_long_tape_of_writes_takes_linear_work(monkeypatch):
    near, asked = storage._watches.near, []
    monkeypatch.setattr(storage._watches, "near", lambda *span: asked.extend(found := near(*span)) or found)
    states, w = list(map(gs.array, np.ones((200, 2, 2)))), gs.array(np.eye(2), requires_grad=True)
    with gs.Tape() as tape:
        for number in range(1, len(states)):
            gs.matmul(states[number - 1], w, out=states[number])
    tape.backward(grads={states[-1]: 1})
    assert (w.grad.numpy() == 2 * 199).all()
    assert 0 < len(asked) < 10 * len(states)
