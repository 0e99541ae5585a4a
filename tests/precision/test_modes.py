"""How a mode is chosen, kept and told."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench.arena import placeholders
from gemmsmith.bench.case import Case
from gemmsmith.core import dtypes
from gemmsmith.core.precision import MODES
from gemmsmith.core.view import CPU
from support import fake_cublas
from support.paths import on_paths
from support.precision import SCHEME_OF
from support.products import assert_exact, random_values, reference, small_integers

# Every mode but "bf16" keeps it.
FINE = 1 + 2**-10
A, B = np.full((64, 256), FINE, np.float32), np.eye(256, 64, dtype=np.float32)


def _explained(target, dtype=dtypes.float32, k=4096, **options):
    with gs.simulate(target, multiprocessors=132):
        return gs.explain(*placeholders(Case(4096, 4096, k, dtype), CPU), **options)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.complex64])
@pytest.mark.parametrize("mode", MODES)
def test_explain_names_the_mode_and_the_arithmetic(mode, dtype):
    told = _explained("sm_90a", dtype, precision=mode)
    assert (told.precision, told.arithmetic) == (mode, SCHEME_OF.get(mode, "native"))
    assert f"precision {mode!r}, {told.arithmetic} arithmetic" in str(told)


@pytest.mark.parametrize(
    ("target", "options", "reason"),
    [
        ("sm_86", {}, "no faster"),
        ("sm_89", {}, "no faster"),
        ("sm_120", {}, "no faster"),
        ("sm_90a", {"k": 63}, "below K = 64"),
        ("sm_90a", {"batch_invariant": True, "precision": "tf32x3"}, "batch_invariant"),
        ("sm_90a", {"dtype": dtypes.float64, "precision": "native"}, "turns it off"),
    ],
)
def test_where_the_arithmetic_stays_native(target, options, reason):
    told = _explained(target, **options)
    assert told.arithmetic == "native"
    assert reason in str(told)


@on_paths()
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_every_path_serves_every_mode_at_a_small_size(path, dtype):
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (3, 5), dtype), small_integers(rng, (5, 2), dtype)
    for mode in MODES:
        assert_exact(path.matmul(a, b, precision=mode), reference(a, b), dtype)


@on_paths("cpu", "card-cublas", "card-default")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("factor", [1.0001, 0.9999])
def test_infinity_stays_infinite_and_in_its_row_in_every_mode(path, mode, factor):
    a = np.ones((256, 256), np.float32)
    a[0, 0] = np.inf
    result = path.matmul(a, np.full((256, 256), factor, np.float32), precision=mode)
    assert (result[0] == np.inf).all()
    np.testing.assert_allclose(result[1:], 256 * factor, rtol=2e-4)


@on_paths("cpu", "sm_90a", "card-default")
def test_batch_invariance_holds_in_a_reduced_mode(path):
    rng, (m, k, n) = np.random.default_rng(0), (40, 32, 8) if path.is_slow else (2048, 1024, 1024)
    a, b = random_values(rng, (m, k), "float32"), random_values(rng, (k, n), "float32")
    rows = [path.matmul(x, b, precision="bf16", batch_invariant=True)[0] for x in (a[:1], a)]
    assert_exact(*rows)


def test_the_block_sets_the_default_and_a_call_overrides_it():
    with gs.simulate("sm_90a"):
        with gs.precision("bf16"):
            assert (gs.matmul(A, B) == 1).all()
            assert (gs.matmul(A, B, precision="full") == FINE).all()
        assert (gs.matmul(A, B) == FINE).all()


def test_a_plan_keeps_the_mode_that_it_was_made_in():
    with gs.simulate("sm_90a"):
        full = gs.plan(A, B)
        with gs.precision("bf16"):
            coarse = gs.plan(A, B)
            assert (full(np.asfortranarray(A), B) == FINE).all()
        assert (coarse(np.asfortranarray(A), B) == 1).all()


def _mode():
    return gs.explain(A, B).precision


def test_blocks_nest_and_end_on_an_exception():
    with gs.precision("tf32"):
        with pytest.raises(KeyError), gs.precision("native"):
            assert _mode() == "native"
            raise KeyError
        assert _mode() == "tf32"
    assert _mode() == "full"


def test_a_block_reaches_no_other_thread_or_task():
    async def inside(mode):
        with gs.precision(mode):
            await asyncio.sleep(0)
            return _mode()

    async def both():
        return await asyncio.gather(inside("tf32"), inside("bf16"))

    assert asyncio.run(both()) == ["tf32", "bf16"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_mode).result()
        with gs.precision("bf16"):
            assert pool.submit(_mode).result() == "full"


@pytest.mark.parametrize("mode", ["high", "FULL", "", 32, ["full"], True])
def test_an_unknown_mode_is_refused(mode):
    for attempt in (lambda: gs.matmul(A, B, precision=mode), lambda: gs.precision(mode)):
        with pytest.raises(gs.ArgumentError, match="precision must be one of 'full', 'native'"):
            attempt()


@pytest.mark.parametrize(
    ("mode", "dtype", "compute"),
    [
        ("full", "float32", 68),
        ("native", "float32", 68),
        ("tf32x3", "float32", 68),
        ("tf32", "float32", 77),
        ("tf32", "complex64", 77),
        ("bf16", "float32", 75),
        ("bf16", "float16", 68),
        ("tf32", "float64", 70),
    ],
)
def test_cublas_may_round_only_where_the_mode_permits(mode, dtype, compute):
    a = np.ones((256, 256), dtype)
    with gs.simulate("sm_90a"), fake_cublas.installed() as cublas:
        gs.matmul(a, a, precision=mode, impl="cublas")
    assert [call.compute for call in cublas.calls] == [compute]
