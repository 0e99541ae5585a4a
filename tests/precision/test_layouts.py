"""Split products of every layout, batch and finish, on values whose sums are exact."""

import itertools

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench.arena import placeholders
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.core import dtypes
from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU
from gemmsmith.planner.algorithm import Candidate, offer, variants
from gemmsmith.runtime import nvrtc
from support.paths import on_paths
from support.planning import IdleGpu, algorithm_for, idle_gpu
from support.precision import ONE_TILE_PATH, side_for, split, splitting
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    reference,
    small_integers,
)


def _operands(path, dtype, k=259, a_batch=(), b_batch=()):
    """Odd sizes. A few elements of each have more bits than a piece, in different places along K."""
    rng, side = np.random.default_rng(0), side_for(path)
    a = small_integers(rng, (*a_batch, side - 3, k), dtype)
    b = small_integers(rng, (*b_batch, k, side - 5), dtype)
    a[..., -1] *= 4099
    b[..., 0, :] *= 4099
    return a, b


@on_paths(*ONE_TILE_PATH)
@pytest.mark.parametrize(
    ("precision", "dtype", "layouts"),
    [
        ("full", "float32", ("padded", "transposed", "padded")),
        ("full", "float32", ("transposed", "reversed", "transposed")),
        ("full", "float32", ("stepped", "shifted", "stepped")),
        ("tf32x3", "float32", ("transposed", "transposed", "shifted")),
        ("tf32x3", "complex64", ("transposed", "transposed", "padded")),
        ("tf32x3", "complex64", ("padded", "reversed", "transposed")),
    ],
)
@pytest.mark.sweep
def test_any_strides_and_alignment(path, precision, dtype, layouts):
    a, b = _operands(path, dtype, 259 if precision == "full" else 67)
    expected = reference(a, b)
    a, b, out = map(laid_out, (a, b, poisoned(expected.shape, dtype)), layouts)
    assert_exact(split(path, a, b, out=out, precision=precision), expected)
    assert_surroundings_intact(out)


@on_paths(*ONE_TILE_PATH)
def test_broadcast_batches_of_which_one_entry_falls_back(path):
    a, b = _operands(path, "float32", 131, (2, 1), (2,))
    a[1, 0, 2] *= 2.0**70
    out = poisoned(reference(a, b).shape, "float32")
    assert_exact(split(path, a, b, out=out, precision="tf32x3"), reference(a, b))


@on_paths(*ONE_TILE_PATH)
def test_complex_scalars_a_bias_and_an_epilogue(path):
    a, b = _operands(path, "complex64")
    c = small_integers(np.random.default_rng(1), (b.shape[1],), "complex64")
    result = split(path, a, b, c, alpha=2j, beta=-1j, bias=c, epilogue=lambda x: -x)
    assert_exact(result, -reference(a, b, c, 2j, 1 - 1j))


@on_paths(*ONE_TILE_PATH)
def test_a_narrow_operand_a_bias_and_a_narrow_result(path):
    a, b = _operands(path, "float32")
    a = a.astype(np.float16)
    result = split(path, a, b, bias=b[1], epilogue="relu", out_dtype="bfloat16")
    assert_exact(result, np.maximum(reference(a, b, b[1]), 0), "bfloat16")


@on_paths(*ONE_TILE_PATH)
def test_conjugates_in_the_pieces_and_in_the_native_sum(path):
    a, b = _operands(path, "complex64", 131)
    a[0, 130] *= 2.0**-30
    a[0, :130] = 0
    result = splitting("tf32x3").on()(
        gs.conj(path.put(a)), gs.conj(path.put(b)), precision="tf32x3", impl="tile"
    )
    assert_exact(path.machine.get(result), reference(a, b).conj())


def test_a_cut_k_with_trouble_in_one_part():
    rng = np.random.default_rng(0)
    a, b = (
        small_integers(rng, (40, 600), "float32"),
        small_integers(rng, (600, 50), "float32"),
    )
    a[3, 599] = np.inf
    with gs.simulate("sm_90a"), np.errstate(invalid="ignore"):
        assert gs.explain(a, b, kernel="split").candidates[0].knobs["parts"] == 2
        assert_exact(splitting().on()(a, b), reference(a, b))


def _offered(case, target="sm_90a", knobs=None):
    problem = problem_of(case, CPU)
    return offer(algorithm_for(problem, "split"), problem, IdleGpu(TARGETS[target]), knobs)


def test_the_scratch_stays_within_twice_the_operands_and_the_result():
    sizes = [
        (4096, 4096, 4096),
        (16, 16384, 16384),
        (16384, 3, 16385),
        (129, 129, 1 << 20),
        (1 << 20, 33, 257),
    ]
    for size, dtype, layout in itertools.product(sizes, (dtypes.float32, dtypes.complex64), ("nn", "tt")):
        case = Case(*size, dtype, layout)
        if isinstance(found := _offered(case), Candidate):
            assert found.plan.scratch_bytes <= 2 * case.nbytes + (64 << 20), case
        else:
            assert dtype.is_complex and "twice the memory" in found.reason, case


@pytest.mark.parametrize(
    ("target", "precision", "layout"),
    [
        ("sm_80", "full", "tn"),
        ("sm_90a", "full", "nn"),
        ("sm_90a", "tf32x3", "nt"),
        ("sm_100a", "full", "tt"),
    ],
)
def test_the_large_kernels_keep_their_sums_in_registers(target, precision, layout):
    plan = _offered(Case(4096, 4096, 4096, dtypes.float32, layout, precision=precision), target).plan
    gemm = next(step for step in plan.steps if step.name == "gemm")
    build = nvrtc.build(print_kernel(gemm.operation.kernel.lower(TARGETS[target])), target)
    # A few values of the loop over tiles may be spilled, but no sums.
    assert not build.serialised and build.spill_bytes <= 32


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"scheme": "f16x3"}, "too few bits"),
        ({"scheme": ["bf16x6"]}, "no value for its knob 'scheme'"),
        ({"block_k": 128}, "a step"),
        ({"block_n": 256}, "registers"),
        ({"stages": 1}, "stages"),
        ({"fold": 3}, "fold"),
    ],
)
def test_stored_knobs_cannot_weaken_or_break_a_product(change, reason):
    case = Case(4096, 4096, 4096, dtypes.float32)
    problem = problem_of(case, CPU)
    tunable = variants(algorithm_for(problem, "split"), problem, IdleGpu())
    assert tunable and [_offered(case, knobs=each.knobs) for each in tunable] == tunable
    assert reason in _offered(case, knobs={**_offered(case).knobs, **change}).reason


def test_block_scales_are_left_to_another_kernel():
    a, scales = np.ones((128, 256), np.float32), np.ones((128, 2), np.float32)
    with gs.simulate("sm_90a"):
        assert gs.explain(a, a.T, scale_a=scales).arithmetic == "native"


@pytest.mark.parametrize(
    ("sizes", "parts"), [("768,3072,16384", 5), ("768,3072,1024", 1), ("4096,768,12000", 1)]
)
def test_a_long_k_is_cut_where_that_fills_the_last_wave(sizes, parts):
    a, b = placeholders(Case.parse(sizes, "float32", "tn"), CPU)
    with idle_gpu():
        assert gs.explain(a, b).candidates[0].knobs["parts"] == parts
