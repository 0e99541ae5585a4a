"""The learnt choice of a tiling: where it applies, what it may choose, and that its choices are right."""

from __future__ import annotations

import random
import runpy
from pathlib import Path

import numpy as np
import pytest

from gemmsmith.backends import network, tile
from gemmsmith.backends.tile import learnt, tensor_cores
from gemmsmith.bench import layers
from gemmsmith.core.targets import TARGETS
from gemmsmith.planner.algorithm import offer, variants
from support.cubins import assert_clean_plan
from support.pinning import Pin
from support.planning import IdleGpu, algorithm_for, problem_of
from support.tensor_cores import check

CHOICE = Path(__file__).parents[3] / "tools" / "choice"
LAYER = ((), 330, 3584, 5120)


def chosen(problem, gpu=None):
    return offer(algorithm_for(problem, "gemm"), problem, gpu or IdleGpu())


def shape_of(problem, gpu=None):
    return tensor_cores.by_rows(problem, gpu or IdleGpu())[1]


def drawn(seed, count):
    return [problem_of(((), m, n, k), "bfloat16", layout) for m, n, k, layout in layers.draw(seed, count)]


@pytest.mark.parametrize(
    ("problem", "gpu"),
    [
        (problem_of(((4,), 330, 3584, 5120), "bfloat16", "nt"), IdleGpu()),
        (problem_of(((), 330, 3585, 5120), "bfloat16", "nt"), IdleGpu()),
        (problem_of(((), 330, 3584, 128), "bfloat16", "nt"), IdleGpu()),
        (problem_of(LAYER, "int8", "nt"), IdleGpu()),
        (problem_of(LAYER, "bfloat16", "nt"), IdleGpu(TARGETS["sm_100a"])),
        (problem_of(LAYER, "bfloat16", "nt"), IdleGpu(name="NVIDIA H20", multiprocessors=78)),
    ],
    ids=["batch", "odd N", "short K", "int8", "Blackwell", "H20"],
)
def test_products_unlike_those_timed_keep_the_ladder(problem, gpu):
    assert shape_of(problem_of(LAYER, "bfloat16", "nt")) is not None
    assert shape_of(problem, gpu) is None
    assert chosen(problem, gpu).plan.steps


def test_every_shortlisted_tiling_is_valid_and_estimated_near_its_rough_time():
    for problem in drawn(11, 25):
        operands, shape = tensor_cores.by_rows(problem, IdleGpu())
        if shape is not None:
            found, times = learnt.ranking(shape)
            assert len(list(tensor_cores.learnt_gemms(operands, shape))) == len(times) > 8, problem
            assert (abs(np.log(times / found.rough)) < 1).all(), problem
            assert chosen(problem).microseconds == pytest.approx(times.min()), problem


def test_the_choice_does_not_depend_on_what_was_planned_before():
    problems = drawn(12, 30)
    first = [chosen(problem).knobs for problem in problems]
    assert [chosen(problem).knobs for problem in reversed(problems)] == first[::-1]


def test_batch_invariance_never_splits_k():
    plain, invariant = (
        problem_of(((), 8, 1024, 8192), "bfloat16", "nt", batch_invariant=x) for x in (False, True)
    )
    assert chosen(plain).knobs["cluster_k"] * chosen(plain).knobs["parts"] > 1
    for each in variants(algorithm_for(invariant, "gemm"), invariant, IdleGpu()):
        assert each.knobs["cluster_k"] == each.knobs["parts"] == 1


@pytest.mark.sweep
@pytest.mark.parametrize("problem", drawn(13, 6), ids=str)
def test_its_choices_build_without_spills(problem):
    assert_clean_plan(chosen(problem).plan, TARGETS["sm_90a"])


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("seed", range(4))
def test_its_choices_are_exact(machine, seed):
    """On a result of a few tiles, with an edge inside each last tile."""
    knobs = dict(chosen(drawn(seed, 1)[0]).knobs) | {"parts": 1}
    extra = random.Random(seed).randrange(1, 8)
    sizes = knobs["block_m"] + 8 * extra, knobs["block_n"] + 8 * extra
    k = knobs["cluster_k"] * knobs["block_k"] + 8
    check(machine, Pin("gemm", knobs), ((), *sizes[:: -1 if knobs["swap"] else 1], k))


def test_the_network_fits_the_stored_timings_of_unpublished_shapes():
    """It fails if a feature changes with no refit."""
    pytest.importorskip("torch")
    races = runpy.run_path(str(CHOICE / "fit.py"))["read"](CHOICE / "timings.jsonl.xz")
    assert not {(race.case.n, race.case.k) for race in races if race.case.layout == "nt"} & {
        *layers.PUBLISHED_WEIGHTS
    }
    regrets = []
    for race in (race for race in races if race.is_held_out):
        estimates = network.corrected(tile.__name__, race.tilings.rough, race.tilings.features())
        regrets.append(race.times[estimates.argmin(), 0] / race.times[:, 0].min())
    assert len(regrets) > 100
    assert np.mean(regrets) < 1.025
