"""The first few cases of each fuzzer. `run.py --machine M --replay SEED` repeats one of the products."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.quantization import FORMATS
from support.fuzz.arena import Layout
from support.fuzz.cases import EPILOGUES
from support.fuzz.contractions import ContractionsMachine
from support.fuzz.experts import ExpertsMachine
from support.fuzz.judge import CASES_IN_A_SETUP, LIBRARIES, Machine, Wrong
from support.fuzz.layers import LayersMachine
from support.fuzz.setups import PRODUCTS, Setup
from support.fuzz.transformations import TRANSFORMATIONS
from support.machines import jax_card
from support.structured import KINDS

COSTLY = ("heavy", "wide")


def cases(machine, setups, each):
    for number in setups:
        if (setup := machine.setup(number)).size_class not in COSTLY:
            for seed in range(number * CASES_IN_A_SETUP + 7, number * CASES_IN_A_SETUP + 7 + each):
                yield machine.case(seed, setup), seed


@pytest.mark.parametrize(
    ("name", "setups", "each"),
    [
        ("cpu", range(120), 2),
        ("fake-cublas", range(20), 1),
        ("sm_90a", range(10), 2),
        ("sm_80", range(11, 14), 2),
        ("sm_100a", range(14, 17), 2),
        pytest.param("cuda", range(6), 20, marks=pytest.mark.gpu),
    ],
)
def test_random_calls_are_right(name, setups, each):
    machine = Machine(name)
    for case, seed in cases(machine, setups, each):
        print(f"seed {seed}: {case}")
        machine.check(case, seed)


@pytest.mark.parametrize(("name", "count"), [("cpu", 4), pytest.param("cuda", 3, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [ExpertsMachine, LayersMachine])
def test_random_layers_are_right(kind, name, count):
    machine = kind(name)
    for case, seed in cases(machine, range(count), 1):
        print(f"seed {seed}: {case}")
        machine.check(case, seed)


@pytest.mark.parametrize(
    ("name", "count"), [("cpu", 40), ("sm_90a", 2), pytest.param("cuda", 6, marks=pytest.mark.gpu)]
)
def test_random_contractions_are_right(name, count):
    machine = ContractionsMachine(name)
    for seed in range(count):
        print(f"seed {seed}: {(case := machine.case(seed))}")
        machine.check(case, seed)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("under", TRANSFORMATIONS)
def test_transformed_calls_agree_with_eager_ones(under, name):
    _needs_the_framework_of(under, name)
    machine, first = Machine(name), 10 * list(TRANSFORMATIONS).index(under)
    for case, seed in cases(machine, range(first, first + (10 if under == "checkpoint" else 3)), 1):
        print(f"seed {seed}: {case}")
        machine.check_under(under, case, seed)


def _needs_the_framework_of(under, device):
    if under in ("compile", "checkpoint"):
        if not pytest.importorskip("torch").cuda.is_available() and device == "cuda":
            pytest.skip("PyTorch was built without CUDA")
    elif device == "cuda":
        jax_card()
    else:
        pytest.importorskip("jax")


@pytest.mark.parametrize("part", ["results", "gradients"])
@pytest.mark.parametrize("under", ["shard_map", "checkpoint"])
def test_a_transformation_that_changes_one_element_is_caught(monkeypatch, under, part):
    _needs_the_framework_of(under, "cpu")
    machine, layouts = Machine("cpu"), dict.fromkeys(("a", "b"), Layout())
    setup = Setup("matmul", "small", (1, 8, 8, 8), layouts=layouts, options={"impl": None})
    seed = next(seed for seed in range(60) if machine.case(seed, setup).values.kind == "exact")
    real = TRANSFORMATIONS[under].transformed

    def faulty(way):
        outcome = real(way)
        arrays = getattr(outcome, part)
        arrays[0] = arrays[0] + (np.arange(arrays[0].size) == 3).reshape(arrays[0].shape)
        return outcome

    assert machine.check_under(under, machine.case(seed, setup), seed)
    monkeypatch.setattr(TRANSFORMATIONS[under], "transformed", faulty)
    with pytest.raises(Wrong, match=f"{part[:-1]}.* in 1 of"):
        machine.check_under(under, machine.case(seed, setup), seed)


def test_a_seed_from_a_card_replays_in_the_simulator():
    seed, simulated = 395029, Machine("simulated-card")
    case = simulated.case(seed)
    assert str(case) == str(Machine("cuda").case(seed))
    assert simulated.check(case, seed)


def test_every_call_option_and_type_is_drawn():
    setups = list(map(Machine("cuda").setup, range(900)))
    drawn = {name for each in setups for name in (*each.terms, *each.options)}
    # The gate is an argument of the epilogue. Streams have their own tests, and `device` its own cases.
    others = {"a", "b", "out", "epilogue", "epilogue_args", "stream", "device"}
    assert drawn - {"gate"} == inspect.signature(gs.matmul).parameters.keys() - others
    assert {each.product for each in setups} == PRODUCTS.keys()
    assert {each.epilogue for each in setups} == EPILOGUES.keys()
    assert {kind.format for each in setups for kind in each.quantized if kind} == FORMATS.keys()
    assert {how.kind for each in setups for how in each.readings} == set(KINDS)


def _miss_one_element(out, a):
    out[(-1,) * out.ndim] = 0.123


def _leave_one_element_unwritten(out, a):
    out[(0,) * out.ndim] = np.nan


def _write_past_the_end(out, a):
    np.lib.stride_tricks.as_strided(out[..., -1:, -1:], (2,), (out.itemsize,))[1] = 0


def _change_an_input(out, a):
    a[...] = 0


@pytest.mark.parametrize("product", [name for name in PRODUCTS if name != "structured"])
@pytest.mark.parametrize(
    "fault", [_miss_one_element, _leave_one_element_unwritten, _write_past_the_end, _change_an_input]
)
def test_a_faulty_library_is_caught(monkeypatch, product, fault):
    real = getattr(gs, product)

    def faulty(a, *others, out, **options):
        result = real(a, *others, out=out, **options)
        for pair in zip(out, a, strict=True) if isinstance(out, list) else [(out, a)]:
            if all(array.size for array in pair):
                fault(*pair)
        return result

    machine, aligned = Machine("cpu"), dict.fromkeys(("a", "b", "out"), Layout("aligned"))
    setup = Setup(product, "medium", (1, 20, 21, 22), layouts=aligned, out="apart")
    # These seeds pass NumPy's arrays.
    seeds = range(LIBRARIES.index("numpy"), 60, len(LIBRARIES))
    cases = {(case := machine.case(seed, setup)).values.kind: (case, seed) for seed in seeds}
    assert cases.keys() == {"exact", "special", "random"}
    for case, seed in cases.values():
        machine.check(case, seed)
    monkeypatch.setattr(gs, product, faulty)
    for case, seed in cases.values():
        with np.errstate(all="ignore"), pytest.raises(Wrong):
            machine.check(case, seed)


def test_the_script_counts_its_cases():
    command = [
        sys.executable,
        Path(__file__).with_name("run.py"),
        "--machine=cpu",
        "--cases=3",
        "--processes=1",
    ]
    assert subprocess.check_output(command, text=True).startswith("3 cases of ")
