"""float64 and complex128 through int8 residues, and natively on tensor cores, against exact integers.

Each layout takes a dozen kernels, so the tests share one, and leave the others to the fuzzer.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench.accuracy import data
from gemmsmith.core import dtypes
from gemmsmith.kernels.residues.spec import COMPLEX, REAL, SQUARE, limbs, moduli_for
from gemmsmith.planner.algorithm import offer
from gemmsmith.planner.rewrites import Panels, scratch_limit
from support import pinning
from support.paths import on_paths
from support.pinning import Pin, with_knobs
from support.planning import algorithm_for, idle_gpu, problem_of
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    small_integers,
)

TYPES = ("float64", "complex128")
RESIDUES, NATIVE = Pin("residues"), Pin("float64")
DENSE = ("normal", "same-sign", "cancelling")
UNIT = Fraction(1, 2**53)
# Every float64 is a whole number of these.
SMALLEST = 1074


def multiply(path, pin, *operands, product=gs.matmul, **options):
    return path.matmul(*operands, call=pin.on(product), **options)


def whole(values):
    return np.frompyfunc(lambda x: int(Fraction(x) * 2**SMALLEST), 1, 1)(values)


def squared_errors(a, b, d):
    """Exactly, as fractions."""
    scale = min(x & -x for x in [*whole(np.stack([a.real, a.imag])).flat, 1 << SMALLEST] if x)
    (p, q), (r, s) = [whole(x) // scale for x in (a.real, a.imag)], map(whole, (b.real, b.imag))
    sums = (p @ r - q @ s, p @ s + q @ r) if np.iscomplexobj(d) else (p @ r,)
    missed = (x * scale - whole(y) * 2**SMALLEST for x, y in zip(sums, (d.real, d.imag), strict=False))
    return sum(x * x for x in missed) * Fraction(1, 2 ** (4 * SMALLEST))


def assert_promise(a, b, d, native, lines=6):
    """On a sample of the rows and columns. Gives the share of the elements that differ from native ones."""
    rows, columns = (np.unique(np.linspace(0, size - 1, lines, dtype=int)) for size in d.shape)
    a, b, sample = a[rows], b[:, columns], np.ix_(rows, columns)
    sizes = np.frompyfunc(Fraction, 1, 1)(np.abs(a) @ np.abs(b) * (1 - 1e-9))
    is_within = squared_errors(a, b, d[sample]) <= a.shape[1] * (UNIT * sizes) ** 2
    assert (is_within | (d[sample] == native[sample])).all()
    return np.mean(d != native)


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(*(np.ascontiguousarray(x).view(np.float64) for x in (found, expected)))


def hard_operands(dtype, m, n, k):
    """Each name, with operands that the guard must leave wholly to the native kernel."""
    a, b = data.operands("normal", m, n, k, dtype)
    spoilt, places = a.copy(), np.arange(m)
    spoilt[places, places % k] = np.resize([np.nan, np.inf, -np.inf], m)
    yield "graded", data.operands("graded", m, n, k, dtype)
    yield "non-finite", (spoilt, np.where(np.arange(n) == 1, 0, b))
    yield "overflowing", (a * 1e160, b * 1e148)
    yield "underflowing", (a * 1e-200, b * 1e-115)
    yield "permutation", (1 + data.operands("same-sign", m, n, k, dtype)[0], np.eye(k, n, dtype=dtype)[::-1])


@pytest.mark.parametrize("moduli", [REAL, COMPLEX], ids=TYPES)
def test_the_weights_recover_an_integer_and_their_limbs_sum_exactly(moduli):
    assert all(math.gcd(*pair) == 1 for pair in itertools.combinations(moduli.values, 2))
    for part in range(moduli.parts):
        number, weights = -(moduli.product // 2) + 12345, moduli.weights(part)
        residues = [moduli.parts * moduli.units(p)[part] * number % p for p in moduli.values]
        assert (sum(x * w for x, w in zip(residues, weights, strict=True)) - number) % moduli.product == 0
        most = 128 * moduli.parts
        for place, unit in enumerate((2**80, 2**40, 1)):
            multiples = most * len(weights) // 2 * abs(limbs(moduli.product)[place])
            assert most * sum(abs(limbs(w)[place]) for w in weights) + multiples < 2**53 * unit
        assert all(sum(map(int, limbs(w))) == w for w in (*weights, moduli.product))


@on_paths("sm_90a", "card-tile")
@pytest.mark.parametrize("dtype", TYPES)
def test_the_promise_holds_on_every_kind_of_data(path, dtype):
    """A batch holds all kinds, so that one call takes both ways."""
    sizes = (4, 8, 64) if path.is_slow else (300, 522, 1100)
    kinds = ("normal", "cancelling", "same-sign", "sparse", "spread") if path.is_slow else data.ALL_KINDS
    kinds = kinds[:1] if path.is_slow and dtype == "complex128" else kinds
    cases = {kind: data.operands(kind, *sizes, dtype) for kind in kinds}
    hard = dict(hard_operands(dtype, *sizes))
    a, b = map(np.stack, zip(*cases.values(), *hard.values(), strict=True))
    found, native = (
        multiply(path, pin, a, b, out=poisoned((len(a), *sizes[:2]), dtype)) for pin in (RESIDUES, NATIVE)
    )
    for kind, *matrices in zip(cases, a, b, found, native, strict=False):
        differing = assert_promise(*matrices)
        if kind in DENSE:
            exact = data.Exact(*matrices[:2])
            assert differing > 0.3 and exact.relative_error(matrices[2]) < exact.relative_error(matrices[3])
    assert_same_bits(found[len(cases) :], native[len(cases) :])
    assert_same_bits(found[-1], a[-1][:, ::-1][:, : sizes[1]])
    with np.errstate(all="ignore"):
        terms = (a[-4][:4, :, None] * b[-4]).sum(1)
    assert_same_bits(found[-4][:4], terms)


@on_paths("sm_90a", "card-tile")
def test_a_row_of_nan_sends_only_its_own_squares_to_the_native_kernel(path):
    a, b = data.operands("normal", *((SQUARE + 4, 8, 64) if path.is_slow else (1100, 900, 2100)), "float64")
    a[3, 5] = np.nan
    found, native = (multiply(path, pin, a, b) for pin in (RESIDUES, NATIVE))
    assert np.isnan(found[3]).all() and not np.isnan(np.delete(found, 3, 0)).any()
    assert_same_bits(found[:SQUARE], native[:SQUARE])
    exact = data.Exact(a[SQUARE:], b)
    assert exact.relative_error(found[SQUARE:]) < exact.relative_error(native[SQUARE:]) / 2


@on_paths("card-tile")
@pytest.mark.parametrize("dtype", TYPES)
def test_the_guard_holds_where_every_rounding_goes_the_same_way(path, dtype):
    """Each small element is nearly half a quantum off, and meets a one. The least would break the promise."""
    k, turn = 128, 1 + 1j * (dtype == "complex128")
    quantum = 2.0 ** math.ceil(math.log2(abs(turn) * 8.1 / moduli_for(dtypes.named(dtype)).largest_norm))
    small = 2.0 ** -np.arange(4.0, 9.0) + 15 / 32 * quantum
    rows = np.stack([np.repeat([1, x], k // 2) for x in small]) * turn
    a, b = (
        np.repeat(x.real if turn == 1 else x, 4 if path.is_slow else 66, 1)
        for x in (rows[:, None], rows[:, None, ::-1])
    )
    b = b.mT.copy()
    found, native = (multiply(path, pin, a, b) for pin in (RESIDUES, NATIVE))
    for matrices in zip(a, b, found, native, strict=True):
        assert_promise(*matrices)
    rounded = [np.round(x[-1] / quantum) * quantum for x in (a, b)]
    with pytest.raises(AssertionError):
        assert_promise(a[-1], b[-1], np.matmul(*rounded), native[-1])


@on_paths("card-tile")
def test_the_second_round_certifies_what_the_glance_leaves_in_doubt(path):
    """The glance takes only stretches of K in which `a` is small."""
    a, b = data.operands("normal", *((4, 8, 1024) if path.is_slow else (600, 300, 2048)), "float64")
    a[:, np.arange(a.shape[1]) % 512 < 128] /= 12
    found, native = (multiply(path, pin, a, b) for pin in (RESIDUES, NATIVE))
    assert assert_promise(a, b, found, native) > 0.5
    b[np.arange(len(b)) % 512 >= 128] = 0
    a[:, np.arange(a.shape[1]) % 512 < 128] /= 1000
    assert_same_bits(*(multiply(path, pin, a, b) for pin in (RESIDUES, NATIVE)))


@on_paths("card-tile")
def test_a_few_passed_squares_are_not_worth_their_residues(path):
    a, b = data.operands("normal", 5 * SQUARE, 66, 300, "float64")
    a[SQUARE::SQUARE, 0] = np.inf
    assert_same_bits(*(multiply(path, pin, a, b) for pin in (RESIDUES, NATIVE)))


@on_paths("sm_90a", "card-tile")
def test_a_limit_on_scratch_changes_no_bit(path):
    a, b = data.operands("normal", *((4, 8, SQUARE + 4) if path.is_slow else (1100, 900, 2100)), "float64")
    a[SQUARE : SQUARE + 1] *= 1e-300
    steps, thrifty = [], with_knobs("residues", scratch=170_000 if path.is_slow else 6_000_000)
    found = multiply(path, thrifty._replace(inspect=lambda plan: steps.extend(plan.steps)), a, b)
    assert sum(step.name == "gemm" for step in steps) > sum(step.name == "combine" for step in steps)
    assert_promise(a[:4], b, found[:4], np.full_like(found[:4], np.nan), lines=4)
    if not path.is_slow:
        assert_same_bits(found, multiply(path, RESIDUES, a, b))


@on_paths("card-tile")
@pytest.mark.parametrize("dtype", TYPES)
def test_gram_in_panels_has_halves_that_agree(path, dtype):
    x, _ = data.operands("normal", 778, 1, 300, dtype)
    x[300] *= np.logspace(-20, 20, 300)
    out = laid_out(poisoned((778, 778), dtype), "padded")
    d = multiply(path, with_knobs("residues", scratch=10_000_000), x, product=gs.gram, out=out)
    assert (d == d.conj().T).all()
    assert (data.Exact(x, x.conj().T).errors(d) <= gs.error_bound(x, x.conj().T) / 10).all()
    assert_surroundings_intact(out)


@on_paths("card-tile")
def test_a_triangle_in_panels_with_an_epilogue(path):
    rng = np.random.default_rng(0)
    a, b = (small_integers(rng, (778, 778), "float64") for _ in range(2))
    multiplying = with_knobs("residues", scratch=19_000_000).on()
    found = multiplying(gs.triangular(path.put(a)), path.put(b), bias=path.put(b[0]), epilogue="relu")
    assert_exact(path.machine.get(found), np.maximum(np.tril(a) @ b + b[0], 0))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("layout", ["transposed", "shifted"])
@pytest.mark.targets("sm_80")
def test_the_native_kernel_is_exact_in_each_layout(machine, dtype, layout):
    pinning.check(machine, NATIVE, ((), 35, 37, 21), dtype, (layout, layout, "padded"), c="dense")


@pytest.mark.targets("sm_90a")
def test_the_native_kernel_conjugates(machine):
    rng = np.random.default_rng(0)
    a, b = (small_integers(rng, (9, 9), "complex128") for _ in range(2))
    found = NATIVE.on()(gs.conj(machine.put(a)), gs.conj(machine.put(b)), alpha=2j)
    assert_exact(machine.get(found), 2j * a.conj() @ b.conj())


@on_paths("card-tile")
@pytest.mark.parametrize("dtype", TYPES)
def test_sums_at_the_limits_of_the_moduli_and_of_int32(path, dtype):
    """Equal rows and columns reach the product of the norms, here with norms just either side of a step."""
    k, limit = 70_000, (COMPLEX if dtype == "complex128" else REAL).largest_norm
    values = limit / 2**58 / math.sqrt(k) * (1 + np.linspace(-1e-4, 1e-4, 66))
    a = np.repeat(values[:, None], k, 1).astype(dtype) * np.resize([1, -1], (66, 1))
    exact = np.array([[float(k * Fraction(x) * Fraction(y)) for y in a[:, 0].real] for x in a[:, 0].real])
    assert (abs(multiply(path, RESIDUES, a, a.T.copy()) - exact) <= 2.0**-48 * abs(exact)).all()


@on_paths("card-default")
@pytest.mark.parametrize(("dtype", "kind"), [("float64", "normal"), ("complex128", "same-sign")])
def test_a_large_product_is_emulated_and_errs_less_than_cublas(path, dtype, kind):
    a, b = data.operands(kind, 3072, 3072, 3072, dtype)
    left, right = path.put(a), path.put(b)
    assert gs.explain(left, right).arithmetic.startswith("int8")
    ours, theirs = (path.machine.get(gs.matmul(left, right, impl=x)[::64, ::64]) for x in (None, "cublas"))
    a, b = a[::64], b[:, ::64]
    assert data.Exact(a, b).relative_error(ours) < data.Exact(a, b).relative_error(theirs)
    assert gs.diagnose(a, b, ours).likely == "full"
    assert_promise(a, b, ours, np.full_like(ours, np.nan), lines=4)


def test_it_serves_large_products_unless_native_is_asked_for():
    def served(dtype, n, k, **options):
        a, b = np.empty((n, k), dtype), np.empty((k, n), dtype)
        return gs.explain(a, b, impl="tile", **options).arithmetic

    with idle_gpu():
        assert served("float64", 4096, 4096) == served("float64", 4096, 4096, precision="bf16") == "int8x15"
        assert served("complex128", 4096, 4096) == "int8x32"
        assert served("float64", 512, 512) == served("float64", 8192, 128) == "native"
        assert served("float64", 4096, 4096, batch_invariant=True) == "native"
        with gs.precision("native"):
            assert served("float64", 4096, 4096) == served("complex128", 4096, 4096) == "native"


@pytest.mark.parametrize(("k", "takes_turns"), [(768, True), (3000, False)])
def test_only_short_sums_of_residues_take_the_small_tiles(k, takes_turns):
    problem = problem_of(((), 6144, 5120, k), "complex128")
    with idle_gpu() as gpu:
        knobs = offer(algorithm_for(problem, "residues"), problem, gpu).knobs
    assert (knobs["ping_pong"], knobs["block_n"]) == (takes_turns, 128 if takes_turns else 256)


@pytest.mark.parametrize(
    "sizes", [((), 8192, 8192, 8192), ((), 2048, 2048, 300_000), ((24,), 2048, 2048, 2048)]
)
@pytest.mark.parametrize("dtype", TYPES)
def test_it_keeps_to_the_limit_on_scratch_and_to_a_lower_one(dtype, sizes):
    problem = problem_of(sizes, dtype)
    with idle_gpu() as gpu:
        candidate = offer(algorithm_for(problem, "residues"), problem, gpu)
        for limit in (scratch_limit(problem.bytes_moved), 600 << 20):
            assert Panels(problem, candidate, gpu, limit).plan.scratch_bytes <= limit


def test_diagnose_tells_an_emulation_with_too_few_bits():
    a, b = data.operands("normal", 30, 30, 200, "float64")
    found = gs.diagnose(a, b, np.ldexp(np.rint(np.ldexp(a, 40)), -40) @ b)
    assert found.likely == "emulated" and 39 < found.bits < 43
