"""Which knobs the tensor-core product offers and accepts, and that its choices build well for real GPUs."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench import workloads
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.core.dtypes import bfloat16, complex64, float8_e4m3fn, float16, int8
from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch import families
from gemmsmith.planner.algorithm import Candidate, Refusal, offer, variants
from support.cubins import assert_clean_plan
from support.planning import IdleGpu, algorithm_for
from support.products import dtype_of
from support.tensor_cores import SMALL

SQUARE = Case(4096, 4096, 4096, bfloat16, "nt")
GENERATIONS = ("sm_80", "sm_90a", "sm_100a")


def offered(problem, target, knobs=None):
    return offer(algorithm_for(problem, "gemm"), problem, IdleGpu(TARGETS[target]), knobs)


def tunable(problem, target):
    return [
        each.knobs for each in variants(algorithm_for(problem, "gemm"), problem, IdleGpu(TARGETS[target]))
    ]


def assert_builds(problem, target, knobs=None):
    assert_clean_plan(offered(problem, target, knobs).plan, TARGETS[target])


def lowered(problem, target, knobs=None):
    """The product's own kernel."""
    (step,) = (step for step in offered(problem, target, knobs).plan.steps if step.name == "gemm")
    return step.operation.kernel.lower(TARGETS[target])


def benchmark_cases():
    rows = workloads.select(Device("cuda", 0), ("dense", "decode", "odd", "batched"))
    return [row.subject for row in rows if row.subject.dtype in (bfloat16, float16) and row.subject.n > 32]


# The other targets have sm_80's instructions.
@pytest.mark.parametrize(
    ("target", "case"),
    [
        *itertools.product(GENERATIONS, benchmark_cases()),
        *((name, SQUARE) for name in ("sm_86", "sm_89", "sm_120")),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_each_benchmark_builds_without_spills(target, case):
    offers = families.offers("tile", problem_of(case, CPU), IdleGpu(TARGETS[target]))
    best = min((each for each in offers if isinstance(each, Candidate)), key=lambda each: each.microseconds)
    assert_clean_plan(best.plan, TARGETS[target])


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120"])
def test_an_update_builds_without_spills(target):
    assert_builds(problem_of(SQUARE, CPU, updates=True), target)


@pytest.mark.parametrize(
    ("target", "case", "options"),
    [
        ("sm_90a", Case(8192, 8192, 512, bfloat16, "nt", structure="gram"), {}),
        ("sm_90a", Case(8192, 8192, 8192, bfloat16, "nt", structure="gram"), {}),
        ("sm_90a", Case(2048, 2048, 2048, int8, "nt", structure="gram"), {"misaligned": True}),
        ("sm_90a", Case(3000, 3001, 777, bfloat16, "nt"), {"device_scalars": True}),
        ("sm_80", Case(8192, 8192, 512, bfloat16, "tn", structure="gram"), {}),
        ("sm_120", Case(4095, 4097, 4093, bfloat16, "nt"), {}),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_an_update_that_reads_c_by_single_elements_builds_without_spills(target, case, options):
    problem = problem_of(case, CPU, updates=True, **options)
    assert ("mirrored" in offered(problem, target).reason) == (case.structure == "gram")
    assert_builds(problem, target)


def test_a_cut_product_divides_once_for_each_tile_and_not_for_each_load():
    source = print_kernel(lowered(problem_of(SQUARE, CPU), "sm_90a", SMALL | {"parts": 2}))
    step = source[source.index("gs::mbarrier_arrive_expect_tx", source.index("__global__")) :]
    assert not re.search(r" [/%] ", step[: step.rindex("gs::tma_load")])


def test_a_large_product_on_blackwell_takes_pairs():
    knobs = offered(problem_of(SQUARE, CPU), "sm_100a").knobs
    assert (knobs["cluster_m"], knobs["block_n"] > 128) == (2, True)


@pytest.mark.parametrize(
    "case", [Case(4096, 1024, 1024, bfloat16, "nt", 48), Case(5120, 6144, 8192, int8, "nt")], ids=str
)
def test_many_waves_of_long_tiles_on_hopper_take_wide_ones(case):
    knobs = offered(problem_of(case, CPU), "sm_90a").knobs
    assert knobs["block_n"] >= 192


def test_two_blocks_share_an_a100s_multiprocessor():
    signature = lowered(problem_of(SQUARE, CPU), "sm_80").signature
    # Each block also takes 1 KiB for the driver and up to 1 KiB for alignment, of 164.
    assert 2 * (signature.shared_bytes + 2048) <= 164 << 10
    assert 2 * signature.threads * 256 <= 1 << 16


def test_two_writing_warpgroups_get_their_registers_on_blackwell():
    knobs = SMALL | {"block_m": 128, "teams": 2}
    assert_builds(problem_of(SQUARE, CPU), "sm_100a", knobs)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", [SQUARE, Case(9, 1000, 3001, float16, "nn")], ids=str)
def test_variants_start_with_the_untuned_choice_and_survive_json(target, case):
    problem = problem_of(case, CPU)
    settings = json.loads(json.dumps(tunable(problem, target)))
    assert len(settings) > 3
    assert settings[0] == offered(problem, target).knobs
    assert [offered(problem, target, knobs).knobs for knobs in settings] == settings


@pytest.mark.sweep
@pytest.mark.parametrize("target", GENERATIONS)
@pytest.mark.parametrize("dtype", [float16, int8, float8_e4m3fn], ids=str)
def test_the_narrowest_tile_that_tuning_tries_builds(target, dtype):
    problem = problem_of(Case(6, 64, 3392, dtype, "nt"), CPU)
    narrowest = min(tunable(problem, target), key=lambda knobs: knobs["block_n"])
    assert_builds(problem, target, narrowest)


@pytest.mark.parametrize(
    ("targets", "changed", "reason"),
    [
        (GENERATIONS, {"warps": 4}, "no knob 'warps'"),
        (GENERATIONS, {"block_n": "32"}, "no value for its knob 'block_n'"),
        (GENERATIONS, {"parts": 0}, "no value for its knob 'parts'"),
        (GENERATIONS, {"band": 1 << 40}, "no value for its knob 'band'"),
        (GENERATIONS, {"teams": True}, "no value for its knob 'teams'"),
        (GENERATIONS, {"swap": 1}, "no value for its knob 'swap'"),
        (GENERATIONS, {"stages": 1}, "stages"),
        (GENERATIONS, {"block_m": 96}, "64"),
        (GENERATIONS, {"block_n": 20}, "multiple of"),
        (GENERATIONS, {"block_k": 48}, "a step is"),
        (GENERATIONS, {"teams": 4}, "one (or two|to three)"),
        (GENERATIONS, {"cluster_m": 3, "cluster_n": 3}, "cluster"),
        (["sm_80", "sm_90a"], {"block_m": 128, "block_n": 256}, "registers"),
        (["sm_80", "sm_100a"], {"teams": 2, "ping_pong": True}, "together"),
        (["sm_80", "sm_100a"], {"defer": True}, "together"),
        (["sm_80", "sm_100a"], {"cluster_n": 2}, "cluster"),
        (["sm_90a"], {"block_m": 192, "teams": 3, "block_n": 208}, "registers"),
        (["sm_80", "sm_100a"], {"occupancy": 2}, "only wgmma"),
        (["sm_90a"], {"ping_pong": True}, "two consumer"),
        (["sm_90a"], {"cluster_m": 2, "block_n": 8}, "too few rows"),
        (["sm_100a"], {"cluster_m": 2}, "128 rows"),
        (["sm_100a"], {"cluster_m": 2, "block_m": 128, "block_n": 24}, "multiple of 16"),
        (["sm_86"], {"block_m": 128, "block_n": 256, "block_k": 128, "teams": 2}, "stages"),
    ],
    ids=str,
)
def test_bad_knobs_are_refused(targets, changed, reason):
    for target in targets:
        assert isinstance(offered(problem_of(SQUARE, CPU), target, SMALL), Candidate)
        assert_refused(offered(problem_of(SQUARE, CPU), target, SMALL | changed), reason)


@pytest.mark.parametrize("target", GENERATIONS)
def test_restored_knobs_keep_as_many_of_their_stages_as_fit(target):
    def stages(asked):
        knobs = SMALL | {"stages": asked, "block_k": 128, "block_n": 128}
        return offered(problem_of(SQUARE, CPU), target, knobs).knobs["stages"]

    assert stages(2) == 2 < stages(8) == stages(30) < 8


def test_missing_knobs_are_named():
    assert_refused(offered(problem_of(SQUARE, CPU), "sm_90a", {"block_m": 64}), "lack block_n")


@pytest.mark.parametrize("target", GENERATIONS)
def test_a_long_k_is_cut_unless_the_product_is_batch_invariant(target):
    case = Case(64, 128, 32768, bfloat16, "nt")
    cut, problem = offered(problem_of(case, CPU), target), problem_of(case, CPU, batch_invariant=True)
    assert cut.knobs["parts"] > 1
    assert {knobs["parts"] for knobs in tunable(problem, target)} == {1}
    assert_refused(offered(problem, target, cut.knobs), "size of the batch")


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (problem_of(Case(64, 64, 64, complex64), CPU), "complex64"),
        (dataclasses.replace(problem_of(SQUARE, CPU), k=0), "nothing to multiply"),
        (problem_of(Case(1 << 31, 64, 64), CPU), "too large"),
    ],
    ids=["type", "empty", "huge"],
)
def test_problems_that_it_cannot_serve(problem, reason):
    target = "sm_90a"
    assert_refused(offered(problem, target), reason)
    assert_refused(offered(problem, target, SMALL), reason)
    assert tunable(problem, target) == []


def assert_refused(offer, reason):
    assert isinstance(offer, Refusal)
    assert re.search(reason, offer.reason), offer.reason


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_batch_invariance_leaves_one_kind_of_arithmetic_for_every_m(dtype):
    b = np.ones((33, 127), dtype_of(dtype))
    with gs.simulate("sm_90a"):
        for rows in (np.ones((m, 33), b.dtype) for m in (1, 40, 1000)):
            for a in (rows, np.broadcast_to(rows[:1], rows.shape)):
                verdicts = gs.explain(a, b, batch_invariant=True).candidates
                assert [verdict.name for verdict in verdicts if verdict.microseconds is not None] == ["gemm"]
