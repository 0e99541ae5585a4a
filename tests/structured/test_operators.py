"""Structured operands as linear operators of SciPy."""

import numpy as np
import pytest
from scipy.sparse import linalg

import gemmsmith as gs
from support.structured import KINDS, TURNS, Factor

REAL, IMAGINARY, X = np.random.default_rng(0).integers(-3, 4, (3, 12, 12)).astype(float)


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "general"])
def test_every_operand_is_an_operator(kind, turn):
    stored = REAL + 1j * IMAGINARY
    factor = Factor(stored[0] if kind == "diagonal" else stored, kind, "upper", turn)
    operand = factor.on(type("Host", (), {"put": staticmethod(np.asarray)}))
    operator, dense = linalg.aslinearoperator(operand), factor.dense
    assert (operand.shape, operand.ndim, operand.dtype) == ((12, 12), 2, np.complex128)
    for x in (X[0], X[:, :1], X[:, :3]):
        np.testing.assert_array_equal(operator @ x, dense @ x, strict=True)
        np.testing.assert_array_equal(operator.H @ x, dense.conj().T @ x, strict=True)


@pytest.mark.parametrize("library", ["numpy", "list", "torch", "gemmsmith"])
def test_solvers_take_operands(library):
    dense = REAL @ REAL.T + np.eye(12)
    convert = {"numpy": np.asarray, "list": np.ndarray.tolist, "gemmsmith": gs.array}.get(library)
    convert = convert or pytest.importorskip("torch").from_numpy
    operand = gs.symmetric(convert(np.where(np.tri(12), dense, np.nan)))
    np.testing.assert_allclose(linalg.eigsh(operand, v0=X[0])[0], np.linalg.eigvalsh(dense)[-6:])
    np.testing.assert_allclose(linalg.cg(operand, X[0], rtol=1e-12)[0], np.linalg.solve(dense, X[0]))
    wide = gs.conj(convert(REAL[:5].copy())).T
    np.testing.assert_allclose(linalg.svds(wide, 1, v0=X[0, :5])[1], np.linalg.norm(REAL[:5], 2))


def test_a_traced_operand_knows_its_shape():
    jax = pytest.importorskip("jax")
    assert jax.jit(lambda v: gs.diagonal(v).shape)(np.ones((2, 3))) == (2, 3, 3)
