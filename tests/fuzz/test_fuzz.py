"""The first few cases of each kind, what the fuzzer draws, and the faults that it catches."""

import inspect
import itertools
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
from support.fuzz.judge import (
    CASES_IN_A_SETUP,
    LIBRARIES,
    Machine,
    OffloadMachine,
    Wrong,
    favouring,
    pulled_back,
)
from support.fuzz.kinds import KINDS as CALLS
from support.fuzz.kinds import kind_of
from support.fuzz.layers import ExpertsMachine, LossMachine, MlpMachine
from support.fuzz.setups import IMPORTED, PRODUCTS, QUANTISED, REDUCTIONS, Setup
from support.fuzz.transformations import TRANSFORMATIONS
from support.machines import jax_card
from support.planning import idle_gpu
from support.structured import KINDS

COSTLY = ("heavy", "wide")
LAYERS = (MlpMachine, ExpertsMachine, LossMachine)


def cases(machine, setups, each):
    for number in setups:
        if (setup := machine.setup(number)).size_class not in COSTLY:
            for seed in range(number * CASES_IN_A_SETUP + 7, number * CASES_IN_A_SETUP + 7 + each):
                yield machine.case(seed, setup), seed


@pytest.mark.parametrize(
    ("name", "setups", "each"),
    [
        ("cpu", range(80), 1),
        ("fake-cublas", range(10), 1),
        ("sm_90a", range(4), 1),
        ("sm_80", range(11, 14), 1),
        ("sm_100a", range(14, 17), 1),
        pytest.param("cuda", range(6), 20, marks=pytest.mark.gpu),
    ],
)
def test_random_calls_are_right(name, setups, each):
    machine = Machine(name)
    for case, seed in cases(machine, setups, each):
        print(f"seed {seed}: {case}")
        machine.check(case, seed)


@pytest.mark.parametrize(
    ("kind", "name", "count"),
    [
        *((kind, "cpu", 6) for kind in LAYERS),
        (ContractionsMachine, "cpu", 40),
        (ContractionsMachine, "sm_90a", 2),
        (OffloadMachine, "sm_90a", 1),
        # A setup of a layer builds up to twenty kernels.
        *(pytest.param(kind, "cuda", 1, marks=pytest.mark.gpu) for kind in LAYERS),
        *(
            pytest.param(kind, "cuda", 4, marks=pytest.mark.gpu)
            for kind in (ContractionsMachine, OffloadMachine)
        ),
    ],
)
def test_the_other_kinds_of_call_are_right(kind, name, count):
    machine = kind(name)
    for case, seed in cases(machine, range(count), 1):
        print(f"seed {seed}: {case}")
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
    assert simulated.check(simulated.case(seed), seed)
    for kind, _ in CALLS.values():
        assert str(kind("simulated-card").case(seed)) == str(kind("cuda").case(seed))


def test_every_call_option_and_type_is_drawn():
    setups = [*map(Machine("cuda").setup, range(2500)), OffloadMachine("cuda").setup(0)]
    drawn = {name for each in setups for name in (*each.terms, *each.options)}
    # The gate is an argument of the epilogue. Streams have their own tests.
    others = {"a", "b", "out", "epilogue", "epilogue_args", "stream"}
    assert drawn - {"gate"} == inspect.signature(gs.matmul).parameters.keys() - others
    assert set(map(kind_of, range(200))) == CALLS.keys()
    assert {each.epilogue for each in setups} == EPILOGUES.keys()
    assert {how.kind for each in setups for how in each.readings} == set(KINDS)
    assert {kind for each in setups for kind in each.quantized if kind} == {*QUANTISED, *IMPORTED}
    reductions = {name.removeprefix("reduce_") for name in dir(gs.ops) if name.startswith("reduce_")}
    assert {each.outputs.reduction for each in setups if each.outputs} == reductions == set(REDUCTIONS)
    features = {
        "codes": lambda each: any(each.quantized),
        "float8": lambda each: each.favoured == "float8",
        "residues": lambda each: each.favoured == "residues",
        "outputs": lambda each: each.outputs,
        "batch_invariant": lambda each: each.options.get("batch_invariant"),
        "pin": lambda each: each.variant is not None,
    }
    for name, has in features.items():
        chosen = list(filter(has, setups))
        assert {each.product for each in chosen} == PRODUCTS.keys(), name
        assert {"alpha", "c", "bias", "scale_a", "gate"} <= {x for each in chosen for x in each.terms}, name
    assert {tuple(map(bool, each.quantized)) for each in setups} == set(itertools.product((0, 1), (0, 1)))


def test_every_format_has_all_its_groups_drawn():
    groups = {(x.format, x.group if isinstance(x.group, tuple) else (1, x.group or 0)) for x in QUANTISED}
    assert groups == {(name, group) for name, each in FORMATS.items() for group in each.groups}


@pytest.mark.parametrize("kind", LAYERS)
def test_every_option_and_format_of_a_layer_is_drawn(kind):
    setups = list(map(kind("cuda").setup, range(150)))
    named = inspect.signature(kind.layer.function).parameters.keys()
    wanted = named - {"options"} | {"precision", "impl"}
    wanted |= {"batch_invariant", "out_dtype", "out"} if "options" in named else set()
    assert {name for each in setups for name in (*each.options, *each.layouts)} - {"seed"} == wanted
    assert {x.format for each in setups for x in each.quantized.values()} == FORMATS.keys()
    assert {each.favoured for each in setups} == {None, "float8", "residues"}
    assert {name for each in setups for name in each.trained} >= {"x", *kind.layer.weights}


@pytest.mark.parametrize(
    ("name", "dtype", "arithmetic"), [("float8", "f2", "float8"), ("residues", "f8", "int8x15")]
)
def test_a_favoured_algorithm_serves_a_small_product(name, dtype, arithmetic):
    a = np.ones((32, 32), dtype)
    with idle_gpu(), favouring(name):
        assert gs.explain(a, a.T, precision="float8").arithmetic == arithmetic


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_with_one_wrong_gradient_is_caught(monkeypatch, kind):
    def faulty(*arguments):
        *_, last = (found := pulled_back(*arguments)).values()
        last[(-1,) * last.ndim] += 64
        return found

    case = (machine := kind("cpu")).case(7)
    assert machine.check(case, 7)
    monkeypatch.setattr("support.fuzz.layers.pulled_back", faulty)
    with pytest.raises(Wrong, match="wrong in 1 places"):
        machine.check(case, 7)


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
    total, *kinds = subprocess.check_output(command, text=True).splitlines()
    assert total.startswith("3 cases of ")
    assert sum(int(line.split()[1]) for line in kinds) == 3
