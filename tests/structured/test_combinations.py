"""Random combinations of every structure and option, against dense products in double precision."""

import numpy as np
import pytest

from support.paths import on_paths
from support.products import (
    LAYOUTS,
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    reference,
    small_integers,
)
from support.structured import KINDS, TURNS, factor, multiply

_BLAS_TYPES = ("float32", "float64", "complex64", "complex128")
_TYPES = (*_BLAS_TYPES, "complex64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8")
_BATCHES = (((), ()),) * 3 + (((2,), (2,)), ((), (3,)), ((3,), ()), ((2, 1), (1, 2)))
_ROUNDS = {"cpu": 600, "fake-cublas": 12, "card": 24}


class _Draw:
    def __init__(self, path, seed):
        self.rng, self.path = np.random.default_rng([seed, *path.name.encode()]), path
        self.sizes = (1, 2, 7, 16, 40) if path.is_slow else (1, 2, 7, 16, 40, 129, 264)
        if path.name.startswith("card"):
            self.sizes += (520, 776, 1096)

    def one(self, choices):
        return choices[self.rng.integers(len(choices))]

    def layout(self):
        return self.one(("dense", "transposed") * 3 + LAYOUTS)

    def factor(self, shape, dtype, kind):
        options = {"uplo": self.one(("lower", "upper")), "turn": self.one(TURNS), "layout": self.layout()}
        return factor(self.rng, shape, dtype, kind, **options)

    def factors(self):
        """`b` is None for a gram product. cuBLAS has only some diagonal products, which are tested apart."""
        kinds = KINDS[:-1] if self.path.impl == "cublas" else KINDS
        dtype = self.one(_TYPES[:-1] if self.path.impl == "cublas" else _TYPES)
        left, right = (self.one(("general",) * 3 + kinds) for _ in "ab")
        k, (a_batch, b_batch) = self.one(self.sizes), self.one(_BATCHES)
        m, n = (self.one(self.sizes) if kind == "general" else k for kind in (left, right))
        a = self.factor((*a_batch, m, k), dtype, left)
        if self.rng.random() < (0.8 if left == right == "general" else 0.1):
            return a, None
        other = self.one(_BLAS_TYPES) if self.rng.random() < 0.1 else dtype
        return a, self.factor((*b_batch, k, n), other, right)

    def scalar(self, dtype):
        number = self.one((1, 1, 2, -0.5, 0, *((1 - 2j,) if "complex" in dtype else ())))
        return np.array(number, dtype) if self.rng.random() < 0.15 else number


def _check(draw):
    a, b = draw.factors()
    left, right = a.dense, a.dense.mT.conj() if b is None else b.dense
    shape, is_complex = (left @ right).shape, np.iscomplexobj(left) or np.iscomplexobj(right)
    wide = "complex64" if is_complex else "float32"
    options, c = {"alpha": draw.scalar(wide)}, None
    if draw.rng.random() < 0.4:
        c = laid_out(small_integers(draw.rng, draw.one((shape, shape, shape[-1:])), wide), draw.layout())
        options["beta"] = draw.scalar(wide)
    expected = reference(left, right, c, **options)
    if draw.rng.random() < 0.2:
        options["bias"] = small_integers(draw.rng, shape[-1:], "float32")
        options["epilogue"] = lambda x, weight: x * weight
        options["epilogue_args"] = (2,)
        expected = 2 * (expected + options["bias"])
    if draw.rng.random() < 0.5:
        dtype = draw.one((wide, a.stored.dtype if a.stored.dtype.name in _BLAS_TYPES and b is None else wide))
        options["out"] = laid_out(poisoned(shape, dtype), draw.layout())
    options["precision"] = draw.one(("full", "full", "native", "tf32x3", "bf16"))
    result = multiply(draw.path, a, b, c, **options)
    assert_exact(result, expected)
    if "out" in options:
        assert_surroundings_intact(result)


@on_paths()
@pytest.mark.parametrize("part", range(2))
@pytest.mark.sweep
def test_any_combination_matches_the_dense_product(path, part):
    rounds = _ROUNDS.get("card" if path.name.startswith("card") else path.name, 8)
    for seed in range(part, rounds, 2):
        try:
            _check(_Draw(path, seed))
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
