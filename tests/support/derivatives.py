"""Calls that cover every derivative rule, each with a NumPy reference and its finite differences."""

import sys
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np

import gemmsmith as gs
from gemmsmith.autodiff import running

ENDS = np.array([2, 2, 5], np.int32)
# The group of each of six rows. The last is in none.
MEMBERSHIP = np.array([[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1], [0, 0, 1], [0, 0, 0]])


@dataclass(frozen=True)
class Case:
    # A shape that ends in "j" is that of a complex array.
    shapes: tuple
    # Takes the arrays, and `ends` if `is_ragged`.
    ours: Callable
    reference: Callable
    is_ragged: bool = False

    def inputs(self, seed=0):
        random = np.random.default_rng(seed)
        return [
            draw(random, shape[:-1], True) if "j" in shape else draw(random, shape, False)
            for shape in self.shapes
        ]

    def function(self, convert):
        """Of the arrays alone. `convert` makes one of the same library."""
        return (lambda *arrays: self.ours(*arrays, convert(ENDS))) if self.is_ragged else self.ours

    def seed(self):
        result = np.asarray(self.reference(*self.inputs()))
        return draw(np.random.default_rng(1), result.shape, np.iscomplexobj(result))

    def slope(self, directions, step=1e-6):
        inputs = self.inputs()
        ahead, behind = (
            self.reference(*(x + sign * step * d for x, d in zip(inputs, directions, strict=True)))
            for sign in (1, -1)
        )
        return (ahead - behind) / (2 * step)

    def gradients(self):
        """Of the real part of `vdot(seed, result)`, as PyTorch defines them for complex numbers."""
        seed, gradients = self.seed(), [np.zeros_like(x) for x in self.inputs()]
        for place, gradient in enumerate(gradients):
            for index in np.ndindex(gradient.shape):
                for unit in (1, 1j) if np.iscomplexobj(gradient) else (1,):
                    directions = [np.zeros_like(x) for x in gradients]
                    directions[place][index] = unit
                    gradient[index] += unit * np.vdot(seed, self.slope(directions)).real
        return gradients


def draw(random, shape, is_complex):
    real, imaginary = random.standard_normal((2, *shape))
    return np.array(real + 1j * imaginary if is_complex else real)


def assert_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@contextmanager
def modes_of_products():
    """Collects the precision of each product that the rules run, except those with K = 0, which only copy."""
    modes, run = [], running._caller.run

    def spy(call, *arguments, **keywords):
        if getattr(call.terms["a"], "array", call.terms["a"]).shape[-1]:
            modes.append(call.options.precision)
        return run(call, *arguments, **keywords)

    with mock.patch.object(running._caller, "run", spy), without_replays():
        yield modes


def without_replays():
    """Within the block PyTorch's backward rules run, even for tensors that they have seen."""
    if "torch" not in sys.modules:
        return nullcontext()
    from gemmsmith.autodiff.torch import replay

    return mock.patch.object(replay.REPLAYS, "get", lambda *given: False)


def _h(x):
    return x.conj().mT


def _hermitian_upper(x):
    return np.triu(x, 1) + _h(np.triu(x, 1)) + np.eye(x.shape[-1]) * x.real


def _gate(x, gate, shift):
    return gs.ops.silu(x) * gate + shift


def _wave(x, y):
    return gs.ops.exp(0.1 * x) * gs.ops.conj(y) / (3j + y * y) + gs.ops.conj(x)


def _ragged(x, w):
    return np.einsum("tg,tk,gkn->tn", MEMBERSHIP, x, w)


_LIVE = MEMBERSHIP.sum(1, keepdims=True)

CASES = {
    "scalars and c": Case(
        ((3, 4), (4, 2), (2,), (), ()),
        lambda a, b, c, alpha, beta: gs.matmul(a, b, c, alpha=alpha, beta=beta),
        lambda a, b, c, alpha, beta: alpha * a @ b + beta * c,
    ),
    "both broadcast": Case(
        ((2, 1, 2, 3), (3, 3, 2)), lambda a, b: gs.matmul(a, b, alpha=0.5), lambda a, b: 0.5 * a @ b
    ),
    "vector first": Case(((3,), (2, 3, 4), (2, 1)), gs.matmul, lambda a, b, c: a @ b + c),
    "vector second": Case(
        ((2, 4, 3), (3,), (4,)), lambda a, b, v: gs.matmul(a, b, bias=v), lambda a, b, v: a @ b + v
    ),
    "two vectors": Case(((3,), (3,)), gs.matmul, np.matmul),
    "no K": Case(((2, 0), (0, 3), (2, 3)), lambda a, b, c: gs.matmul(a, b, c, beta=2), lambda a, b, c: 2 * c),
    "complex": Case(
        ((2, 3, "j"), (3, 2), (2, 2), ("j",)),
        lambda a, b, c, alpha: gs.matmul(gs.conj(a), b, c, alpha=alpha, beta=2 - 1j),
        lambda a, b, c, alpha: alpha * a.conj() @ b + (2 - 1j) * c,
    ),
    "epilogue": Case(
        ((2, 3, 4), (4, 2), (2,), (3, 1)),
        lambda a, b, v, gate: gs.matmul(a, b, bias=v, epilogue=_gate, epilogue_args=(gate, 0.5)),
        lambda a, b, v, gate: (a @ b + v) / (1 + np.exp(-(a @ b + v))) * gate + 0.5,
    ),
    "complex epilogue": Case(
        ((2, 3, "j"), (3, 2, "j"), (2, "j")),
        lambda a, b, y: gs.matmul(a, b, epilogue=_wave, epilogue_args=(y,)),
        lambda a, b, y: _wave(a @ b, y),
    ),
    "scales": Case(
        ((3, 4), (4, 2), (3, 1), (1, 2)),
        lambda a, b, s, t: gs.matmul(a, b, scale_a=s, scale_b=t, epilogue="relu"),
        lambda a, b, s, t: np.maximum((s * a) @ (t * b), 0),
    ),
    "symmetric": Case(
        ((3, 3), (2, 3, 2)),
        lambda a, b: gs.matmul(gs.symmetric(a), b),
        lambda a, b: (np.tril(a) + np.tril(a, -1).T) @ b,
    ),
    "hermitian": Case(
        ((2, 3, "j"), (2, 3, 3, "j")),
        lambda a, b: gs.matmul(a, gs.hermitian(b, "upper").T),
        lambda a, b: a @ _hermitian_upper(b).mT,
    ),
    "triangular": Case(
        ((3, 3, "j"), (3, 3)),
        lambda a, b: gs.matmul(gs.triangular(a, unit=True).H, gs.triangular(b, "upper")),
        lambda a, b: _h(np.tril(a, -1) + np.eye(3)) @ np.triu(b),
    ),
    "diagonal": Case(
        ((2, 3, "j"), (3, 2), (2,)),
        lambda u, b, v: gs.matmul(gs.matmul(gs.diagonal(u).H, b), gs.diagonal(v), alpha=2j),
        lambda u, b, v: 2j * u.conj()[..., None] * b * v,
    ),
    "gram": Case(
        ((2, 3, 2, "j"), (3, 3)), lambda a, c: gs.gram(a, c, alpha=2), lambda a, c: 2 * a @ _h(a) + c
    ),
    "sum": Case(
        ((2, 3), (3, 2)), lambda a, b: gs.sum(gs.matmul(a, b), gs.ops.tanh), lambda a, b: np.tanh(a @ b).sum()
    ),
    "grouped": Case(
        ((2, 3), (3, 4), (4, 1), (1, 3)),
        lambda a, b, c, d: gs.matmul(*gs.grouped_matmul([a, c], [b, d], alpha=[2, 3])),
        lambda a, b, c, d: 6 * a @ b @ c @ d,
    ),
    "ragged": Case(
        ((6, 3, "j"), (3, 3, 2, "j"), (3, 2), (6, 2)),
        lambda x, w, v, c, ends: gs.ragged_matmul(x, w, ends, bias=v, c=c, beta=2),
        lambda x, w, v, c: _ragged(x, w) + MEMBERSHIP @ v + 2 * _LIVE * c,
        is_ragged=True,
    ),
    "ragged epilogue": Case(
        ((6, 3), (3, 3, 2), (2,), (6, 2)),
        lambda x, w, v, gate, ends: gs.ragged_matmul(
            x, w, ends, bias=v, epilogue=_gate, epilogue_args=(gate, 1)
        ),
        lambda x, w, v, gate: _LIVE * _gate(_ragged(x, w) + v, gate, 1),
        is_ragged=True,
    ),
    # With as many experts as columns, the scale could be mistaken for one for each column.
    "ragged scale for each expert": Case(
        ((6, 2), (3, 2, 3), (3,)),
        lambda x, w, s, ends: gs.ragged_matmul(x, w, ends, scale_b=s),
        lambda x, w, s: _ragged(x, w * s[:, None, None]),
        is_ragged=True,
    ),
    "ragged scales": Case(
        ((6, 3), (3, 3, 2), (6, 1), (3, 1, 2)),
        lambda x, w, s, t, ends: gs.ragged_matmul(x, w, ends, scale_a=s, scale_b=t),
        lambda x, w, s, t: _ragged(s * x, t * w),
        is_ragged=True,
    ),
    "ragged outer": Case(
        ((6, 3, "j"), (6, 2, "j"), (2,)),
        lambda x, y, v, ends: gs.ragged_outer(x, y, ends, alpha=1j, bias=v),
        lambda x, y, v: 1j * np.einsum("tg,tk,tn->gkn", MEMBERSHIP, x, y) + v,
        is_ragged=True,
    ),
}
