import math

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.view import CPU
from gemmsmith.dispatch import validation
from gemmsmith.dispatch.tuning import store
from gemmsmith.dispatch.tuning.keys import device_key
from gemmsmith.runtime.gpu import gpu_for
from support.tuning import Entrant, Rig, record_for


def operands(m=400, n=40, k=40, dtype=np.float32):
    return np.ones((m, k), dtype), np.ones((k, n), dtype)


def remember(name, *arrays, **fields):
    record = record_for(gs.explain(*arrays).problem, name, gpu_for(CPU), **fields)
    store.add([record])
    return record


def chosen(*arrays, **options):
    return gs.explain(*arrays, **options).candidates[0].name


@pytest.fixture
def field(rig):
    rig.entrants = {"model": Entrant(1), "x": Entrant(2), "y": Entrant(3)}
    return rig


@pytest.fixture
def card(monkeypatch):
    """Rigged tile kernels that the estimates prefer to a rigged cuBLAS."""
    Rig({"model": Entrant(1), "x": Entrant(5), "y": Entrant(6)}, family="tile").install(monkeypatch)
    return Rig({"vendor": Entrant(2)}, family="cublas").install(monkeypatch)


def test_a_record_replaces_the_plan_that_calls_had_cached_but_not_a_gs_plan(field):
    a, b = operands()
    planned = gs.plan(a, b)
    gs.matmul(a, b)
    assert "untuned: the estimates decide" in str(gs.explain(a, b))
    remember("x", a, b)
    gs.matmul(a, b)
    planned(a, b)
    assert field.ran == ["model", "x", "model"]
    assert "tuned: your tuning record for 400,40,40 on " in str(gs.explain(a, b))


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        (operands(m=440), "x"),
        (operands(m=364, n=44, k=44), "x"),
        (operands(m=441), "model"),
        (operands(m=363), "model"),
        (operands(k=41), "model"),
        (operands(dtype=np.float64), "model"),
        ((operands()[0], np.ones((40, 40), np.float32).T), "model"),
        ((operands()[0][::-1], operands()[1]), "model"),
        ((np.ones(16001, np.float32)[1:].reshape(400, 40), operands()[1]), "model"),
        ((*operands(), np.ones((400, 40), np.float32)), "model"),
    ],
)
def test_only_a_truly_near_problem_borrows_a_record(field, arrays, expected):
    remember("x", *operands())
    assert chosen(*arrays) == expected
    assert ("tuned: near your tuning record for 400,40,40" in str(gs.explain(*arrays))) == (expected == "x")


def test_a_neighbour_that_needs_another_wave_does_not(field):
    field.entrants["x"] = Entrant(lambda problem: 2 * math.ceil(problem.m / 101))
    remember("x", *operands())
    assert [chosen(*operands(m)) for m in (380, 404, 405)] == ["x", "x", "model"]


@pytest.mark.parametrize("order", [1, -1])
def test_the_nearest_wins_whatever_the_order_of_the_file(field, order):
    for name, m in [("x", 400), ("y", 420)][::order]:
        remember(name, *operands(m))
    assert [chosen(*operands(m)) for m in (400, 409, 411, 420)] == ["x", "x", "y", "y"]


def test_records_of_other_devices_and_of_unknown_problems_do_not_apply(field):
    record = remember("x", *operands(), device=device_key(None) | {"threads": 999})
    remember("y", *operands(), problem=record.problem | {"epilogue": "relu"})
    assert chosen(*operands()) == "model"


def test_a_stale_record_gives_way_to_the_model_and_not_to_the_one_it_replaced(field):
    remember("x", *operands())
    remember("x", *operands(), knobs={"retired": 1})
    assert chosen(*operands()) == "model"
    assert "is not used: it has no knob 'retired'" in str(gs.explain(*operands()))


@pytest.mark.parametrize("error", [gs.CompileError, gs.DeviceError, ZeroDivisionError])
def test_a_record_that_no_longer_compiles_gives_way(field, caplog, error):
    field.entrants["x"].build_error = error("too many registers")
    remember("x", *operands())
    assert (gs.matmul(*operands()) == 40).all()
    assert "no longer compiles: too many registers" in caplog.text


def test_open_and_forced_races_serve_their_own_calls(card):
    arrays = operands()
    with gs.simulate("sm_90a"):
        remember("x", *arrays, impl="tile")
        assert (chosen(*arrays), chosen(*arrays, impl="tile")) == ("x", "x")
        card.entrants["vendor"].estimate = 0.5
        assert chosen(*arrays) == "vendor"
        remember("y", *arrays)
        assert (chosen(*arrays), chosen(*arrays, impl="tile")) == ("y", "y")
        assert chosen(*arrays, impl="cublas") == "vendor"


def test_the_vendor_goes_first_until_the_selftest_has_passed_on_that_card_and_version(card, monkeypatch):
    arrays = operands()
    with gs.simulate("sm_100a"):
        assert "until `gemmsmith selftest` has passed" in gs.explain(*arrays).candidates[0].reason
        gs.matmul(*arrays)
        validation.store_verdict(gpu_for(CPU), passed=True)
        gs.matmul(*arrays)
        assert (chosen(*arrays), card.ran) == ("model", ["vendor"])
        with gs.simulate("sm_100a", multiprocessors=5):
            assert chosen(*arrays) == "vendor"
        with monkeypatch.context() as patch:
            patch.setattr(validation, "__version__", "999")
            assert chosen(*arrays) == "vendor"
        validation.store_verdict(gpu_for(CPU), passed=False)
        assert chosen(*arrays) == "vendor"
