"""Structured operands and `gs.gram` through every entry point, and what is refused."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.call import caller
from support.paths import DISTINCT_PATHS, on_paths
from support.products import assert_exact, random_values, small_integers
from support.structured import KINDS, Factor, factor, multiply
from support.tuning import use_empty_cache

SQUARE = np.arange(9.0).reshape(3, 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gs.symmetric(np.ones((2, 3))), ValueError, r"square, but the shape is \(2, 3\)"),
        (lambda: gs.matmul(gs.triangular([[1, 2]]), [1, 2]), ValueError, "a cannot be used.*square"),
        (lambda: gs.diagonal(np.ones(())), ValueError, "at least one axis"),
        (lambda: gs.hermitian(SQUARE, "L"), ValueError, 'uplo must be "lower" or "upper"'),
        (lambda: gs.triangular(SQUARE, unit="yes"), TypeError, "unit must be True or False"),
        (lambda: gs.symmetric(gs.triangular(SQUARE)), ValueError, "cannot also be symmetric"),
        (lambda: gs.conj("text"), TypeError, "not an array"),
        (lambda: gs.matmul(SQUARE, SQUARE, gs.symmetric(SQUARE)), TypeError, "c cannot be used.*only a or b"),
        (lambda: gs.matmul(SQUARE, SQUARE, out=gs.conj(SQUARE.copy())), ValueError, "read-only"),
        (lambda: gs.matmul(gs.diagonal(np.ones(2)), SQUARE), ValueError, "2 columns but b has 3 rows"),
        (lambda: gs.plan(gs.symmetric(SQUARE), SQUARE)(SQUARE, SQUARE), ValueError, "a is lower symmetric"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words) as raised:
        call()
    assert isinstance(raised.value, gs.Error)


def test_a_diagonal_takes_no_block_scales():
    with pytest.raises(gs.ArgumentError, match="no scales for blocks"):
        gs.matmul(np.ones((2, 256), "f4"), gs.diagonal(np.ones(256, "f4")), scale_a=np.ones((2, 2), "f4"))


def test_operands_turn_in_any_order_and_multiply_with_the_operator():
    z = SQUARE + 1j * SQUARE.T**2
    assert_exact(gs.triangular(gs.conj(z).T, "upper") @ z, np.triu(z.conj().T) @ z)
    assert_exact(z @ gs.triangular(z).H.T, z @ np.tril(z).conj())
    assert_exact(gs.matmul(z, z, gs.conj(z)), z @ z + z.conj())
    assert repr(gs.symmetric(z).H) == "<gemmsmith operand: transposed conjugated lower symmetric ndarray>"


def test_vectors_and_empty_sizes():
    assert_exact(gs.matmul(SQUARE[0], gs.triangular(SQUARE)), SQUARE[0] @ np.tril(SQUARE))
    assert_exact(gs.matmul(gs.diagonal(SQUARE), SQUARE[1]), SQUARE * SQUARE[1])
    assert gs.gram(np.array([3j, 4])) == 25
    assert_exact(gs.gram(np.ones((3, 0))), np.zeros((3, 3)))
    assert gs.matmul(gs.symmetric(np.ones((0, 0))), np.ones((0, 2))).shape == (0, 2)


def test_the_result_is_of_the_library_inside():
    torch = pytest.importorskip("torch")
    z = torch.tensor(SQUARE + 1j)
    for _ in range(3):
        assert torch.equal(gs.matmul(gs.triangular(z.conj()), z), z.conj().tril() @ z)
        assert isinstance(gs.gram(gs.array(SQUARE)), gs.Array)
        assert isinstance(gs.matmul(gs.symmetric(SQUARE.tolist()), SQUARE), np.ndarray)
    with pytest.raises(gs.ArgumentError, match="resolve_neg"):
        gs.matmul(gs.triangular(z.conj().imag, unit=True), z)


def test_a_repeated_call_is_not_planned_again(monkeypatch):
    first = gs.matmul(gs.triangular(SQUARE), gs.conj(SQUARE))
    monkeypatch.setattr(caller.Caller, "_run_carefully", None)
    assert_exact(gs.matmul(gs.triangular(SQUARE + 0), gs.conj(SQUARE)), first)


@on_paths(*DISTINCT_PATHS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_the_halves_of_a_gram_matrix_agree_to_the_last_bit(path, dtype):
    a = random_values(np.random.default_rng(0), (37, 40) if path.is_slow else (333, 700), dtype)
    result = multiply(path, Factor(a, "general"), None)
    assert_exact(result, result.T.conj() if dtype == "complex64" else result.T)


@on_paths("cpu", "sm_90a", "card-tile")
def test_out_may_be_the_structured_operand_itself(path):
    a = factor(np.random.default_rng(0), (9, 9), "float32", "symmetric")
    expected = a.dense @ a.dense
    assert_exact(multiply(path, a, a, out=a.stored), expected)


@on_paths("cpu", "sm_90a", "card-tile")
def test_block_scales_follow_a_triangle_along_k(path):
    rng, dtype = np.random.default_rng(0), "float8_e4m3fn"
    size = 256 if path.is_slow else 2176
    a, b = (
        factor(rng, (size, size), dtype, "triangular", uplo="upper"),
        factor(rng, (size, size // 4), dtype, "general"),
    )
    scales = small_integers(rng, (size, size // 128), "float32")
    assert_exact(multiply(path, a, b, scale_a=scales), a.dense * scales.repeat(128, 1) @ b.dense)


def test_the_error_bound_ignores_the_unused_triangle():
    a = factor(np.random.default_rng(0), (5, 5), "complex128", "hermitian")
    assert_exact(gs.error_bound(gs.hermitian(a.stored).T, a.dense), gs.error_bound(a.dense.T, a.dense))


@on_paths("cpu", "card-default")
@pytest.mark.parametrize("kind", KINDS)
def test_every_candidate_passes_the_tuner(path, kind, tmp_path, monkeypatch, caplog):
    use_empty_cache(tmp_path, monkeypatch)
    monkeypatch.setattr("gemmsmith.dispatch.tuning.search._race", lambda *arguments: None)
    rng = np.random.default_rng(0)
    a, b = factor(rng, (2, 20, 20), "complex64", kind, turn="H"), small_integers(rng, (20, 20), "complex64")
    operands = (a.on(path), path.put(b))
    plan = gs.tune(gs.gram, *operands) if kind == "general" else gs.tune(*operands)
    expected = a.dense @ a.dense.mT.conj() + b if kind == "general" else a.dense @ b
    assert_exact(path.machine.get(plan(*operands)), expected)
    assert "rejected" not in caplog.text
    assert "your tuning record" in str(gs.explain(*[gs.gram][: kind == "general"], *operands))
