from itertools import product

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.call import prepared
from gemmsmith.core import dtypes
from gemmsmith.core.errors import OutOfMemoryError
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.dispatch import ranking
from gemmsmith.dispatch.tuning import store
from gemmsmith.dispatch.tuning.trial import value_names
from gemmsmith.runtime.gpu import gpu_for
from support.planning import idle_gpu
from support.products import laid_out, poisoned, random_values, reference, small_integers
from support.tuning import record_for, use_empty_cache

pytestmark = pytest.mark.targets("sm_90a")

# The shapes of a and b. K is odd, so both are copied into scratch.
CUTS = {
    "rows": ((600, 67), (67, 40)),
    "columns": ((40, 67), (67, 777)),
    "batch": ((5, 40, 67), (5, 67, 41)),
    "broadcast batch": ((3, 1, 40, 67), (2, 67, 41)),
}
LIMIT = {"rows": 64 << 10, "columns": 64 << 10, "batch": 30 << 10, "broadcast batch": 20 << 10}


@pytest.fixture
def borrowed(monkeypatch):
    """The sizes of the scratch that calls ask for. Any above `borrowed.available` is refused."""

    class Sizes(list):
        available = 1 << 40

    sizes, borrow = Sizes(), prepared.borrow

    def watched(library, size, device, stream):
        sizes.append(size)
        if size > sizes.available:
            raise OutOfMemoryError(f"{size} bytes are needed")
        return borrow(library, size, device, stream)

    monkeypatch.setattr(prepared, "borrow", watched)
    monkeypatch.setattr(prepared, "lender", lambda *given: lambda: watched(*given, None))
    return sizes


def run(machine, a, b, c, **options):
    out = machine.put(laid_out(poisoned(c.shape, "float32"), "padded"))
    operands = [machine.put(x) for x in (a, b, c)]
    # A new plan remembers nothing that earlier calls prepared, and batch invariance settles the kernel.
    plan = gs.plan(*operands, out=out, beta=2, impl="tile", batch_invariant=True, **options)
    return machine.get(plan(*operands, out=out, beta=2, **options))


@pytest.mark.parametrize("cut", CUTS)
def test_a_product_over_the_limit_runs_in_panels(machine, borrowed, monkeypatch, cut):
    rng = np.random.default_rng(0)
    a, b = (small_integers(rng, shape, "float16") for shape in CUTS[cut])
    c = small_integers(rng, reference(a, b).shape, "float32")
    bias = small_integers(rng, c.shape[-1:], "float32")
    monkeypatch.setattr(ranking, "scratch_limit", lambda bytes_moved: LIMIT[cut])
    result = run(machine, a, b, c, bias=machine.put(bias))
    np.testing.assert_array_equal(result, reference(a, b, c, beta=2) + bias)
    assert 0 < max(borrowed) <= LIMIT[cut]


def test_short_memory_changes_no_bit(machine, borrowed):
    rng = np.random.default_rng(1)
    a, b = (random_values(rng, shape, "bfloat16") for shape in CUTS["rows"])
    c = random_values(rng, (600, 40), "float32")
    whole = run(machine, a, b, c)
    borrowed.available = borrowed[0] - 1
    np.testing.assert_array_equal(run(machine, a, b, c), whole)
    assert borrowed[-1] <= borrowed.available


def test_memory_too_short_for_any_panel_is_an_error(machine, borrowed):
    a, b = (np.ones(shape, "float16") for shape in CUTS["rows"])
    borrowed.available = 100
    with pytest.raises(gs.OutOfMemoryError, match="bytes"):
        run(machine, a, b, np.ones((600, 40), "float32"))


def ends(*values):
    return np.array(values, np.int32)


# Rules out the plain kernel, which would need no aligned copies.
COPYING = {"batch_invariant": True}
# A product, its type, the shapes of its factors, and what follows them.
KINDS = {
    "split": (
        gs.matmul,
        "float32",
        (520, 256),
        (256, 32),
        (),
        {"kernel": "split", "knobs": {"fused": "none"}},
    ),
    "ragged rows": (
        gs.ragged_matmul,
        "float16",
        (1100, 67),
        (4, 67, 8),
        (ends(100, 100, 700, 900),),
        COPYING,
    ),
    "ragged columns": (gs.ragged_matmul, "float16", (40, 64), (2, 64, 515), (ends(9, 30),), COPYING),
    "ragged sums": (gs.ragged_outer, "float16", (70, 515), (70, 8), (ends(9, 66),), COPYING),
    "beside a triangle": (gs.matmul, "float16", (64, 64), (64, 515), (), {}),
    # Each matrix is aligned otherwise than its neighbour, and K is cut.
    "vectors": (
        gs.matmul,
        "float32",
        (2, 24, 2048),
        (2, 2048, 1),
        (),
        {"kernel": "vector", "knobs": {"parts": 4}},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_each_kind_of_product_keeps_its_bits_in_panels(machine, borrowed, kind):
    call, dtype, *shapes, rest, options = KINDS[kind]
    a, b = (random_values(np.random.default_rng(2), shape, dtype) for shape in shapes)
    if kind == "vectors":
        a, b = (np.pad(x.reshape(2, -1), ((0, 0), (0, 1)))[:, :-1].reshape(x.shape) for x in (a, b))
    operands = [machine.put(x) for x in (a, b, *rest)]
    if kind == "beside a triangle":
        operands[0] = gs.triangular(operands[0])
    plan = gs.plan(call, *operands, impl="tile", **options)
    whole = machine.get(plan(*operands))
    borrowed.available = borrowed[0] - 1
    out = machine.put(poisoned(whole.shape, dtype))
    np.testing.assert_array_equal(machine.get(plan(*operands, out=out)), whole)
    assert 0 < borrowed[-1] <= borrowed.available


def test_a_plan_keeps_its_choice_when_memory_is_short(machine, borrowed, tmp_path, monkeypatch):
    use_empty_cache(tmp_path, monkeypatch)
    a, b = (machine.put(np.ones(shape, "float16")) for shape in CUTS["rows"])
    plan = gs.plan(a, b, impl="tile")
    plan(a, b)
    problem = gs.explain(a, b, impl="tile").problem
    store.add([record_for(problem, "plain", gpu_for(machine.device), knobs={"width": 64})])
    borrowed.available = borrowed[0] - 1
    plan(a, b)
    assert 0 < borrowed[-1] <= borrowed.available


def described(shape, dtype):
    """An array with no memory."""
    return gs.Array(View(1 << 20, shape, dense_strides(shape), dtypes.named(dtype), CPU))


HUGE = {
    "odd": lambda x: (x(70001, 30001), x(30001, 50001)),
    "long": lambda x: (x(500, 4_000_001), x(4_000_001, 500)),
    "batched": lambda x: (x(300, 3001, 3001), x(300, 3001, 3001)),
    "symmetric": lambda x: (gs.symmetric(x(8191, 8191)), x(8191, 200_001)),
    "ragged": lambda x: (gs.ragged_matmul, x(500_000, 4097), x(128, 4097, 4099), described((128,), "int32")),
    "outer": lambda x: (gs.ragged_outer, x(200_000, 8191), x(200_000, 8191), described((8,), "int32")),
}


@pytest.mark.parametrize("kind", HUGE)
def test_no_huge_product_passes_the_limit_and_explain_agrees(kind):
    for target, dtype in product(("sm_80", "sm_90a"), ("bfloat16", "float8_e4m3fn", "float32")):
        with idle_gpu(target) as gpu:
            told = gs.explain(*HUGE[kind](lambda *shape, dtype=dtype: described(shape, dtype)))
            candidate, plan, _ = ranking.choose(told.problem, gpu, None, None, value_names(told.problem))
        assert plan.scratch_bytes <= min(2 * told.problem.bytes_moved + (64 << 20), 2 << 30), told
        assert (candidate.name, candidate.knobs) == (told.candidates[0].name, told.candidates[0].knobs)
        if dtype == "bfloat16":
            assert ("gemm: cannot serve: its smallest panels" if kind == "long" else " panels)") in str(told)
