"""An interrupt at any line of a `with` block's own code leaves no state behind."""

import itertools
import sys

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.api import capture
from gemmsmith.arrays.storage import capturing_stream
from gemmsmith.autodiff.tape.tape import is_recording
from gemmsmith.runtime.gpu import setting
from support import fake_driver

BLOCKS = {
    "tape": gs.Tape,
    "precision": lambda: gs.precision("bf16"),
    "simulate": lambda: gs.simulate("sm_80"),
}


def interrupted(function, place, files=("gemmsmith/", "contextlib")):
    """The interrupt that was raised at that line or call, if it gets so far. It keeps its frames alive."""
    events = itertools.count()

    def tracer(frame, event, _):
        is_ours = any(name in frame.f_code.co_filename for name in files)
        if (
            is_ours
            and frame.f_code is not function.__code__
            and event in ("call", "line")
            and next(events) == place
        ):
            raise KeyboardInterrupt
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        function()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(before)
    return None


@pytest.mark.parametrize("name", BLOCKS)
def test_an_interrupt_leaves_no_state_behind(name):
    def use():
        with BLOCKS[name]():
            assert is_recording() or setting() is not None

    use()
    for place in itertools.count():
        interrupt = interrupted(use, place)
        assert (is_recording(), setting()) == (False, None), place
        if interrupt is None:
            break
    assert place > 10


def test_an_interrupted_capture_ends(monkeypatch):
    monkeypatch.setattr(capture, "_torch_with_cuda", lambda: None)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)

    def use():
        with gs.capture():
            assert fake.capturing

    with fake_driver.installed() as fake:
        use()
        for place in itertools.count():
            interrupt = interrupted(use, place, ("api/capture", "core/blocks", "runtime/graphs"))
            assert not fake.capturing and capturing_stream.get() is None, place
            if interrupt is None:
                break
    assert place > 10


def test_a_block_serves_as_a_decorator_and_survives_a_look_at_its_exit():
    a = np.ones((2, 2), np.float32)
    mode = gs.precision("bf16")(lambda: gs.explain(a, a).precision)
    assert [mode(), mode(), gs.explain(a, a).precision] == ["bf16", "bf16", "full"]
    with gs.Tape() as tape:
        assert callable(tape.__exit__) and is_recording()
        with pytest.raises(gs.ArgumentError, match="do not nest"), tape:
            pass
        assert is_recording()
