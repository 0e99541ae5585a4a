"""The contractions that are measured: some from real programs, and a seeded draw of any two-operand ones."""

from __future__ import annotations

import math
import random
from typing import NamedTuple

OFFLOADED = 'float32 16384,16384,16384 from NumPy, device="cuda"'

_MOST_ELEMENTS, _MOST_TERMS = 1 << 26, 1 << 34


class EinsumCase(NamedTuple):
    """Its operands are contiguous."""

    dtype: str
    subscripts: str
    # Of its letters, in the order of the alphabet.
    lengths: tuple[int, ...]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(sorted(set(filter(str.isalpha, self.subscripts))), self.lengths, strict=True))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The operands', and then the result's."""
        terms = self.subscripts.replace("->", ",").split(",")
        return [tuple(map(self.sizes.__getitem__, term)) for term in terms]

    def __str__(self) -> str:
        return f"{self.dtype} {self.subscripts}, " + " ".join(f"{x}={size}" for x, size in self.sizes.items())


def _case(dtype: str, subscripts: str, **sizes: int) -> EinsumCase:
    return EinsumCase(dtype, subscripts, tuple(size for _, size in sorted(sizes.items())))


CHEMISTRY = (
    _case("float32", "imae,mbej->ijab", i=32, j=32, m=32, a=128, b=128, e=128),
    _case("float32", "pqrs,pi->iqrs", p=128, q=128, r=128, s=128, i=128),
)
USUAL = (
    _case("bfloat16", "bqhd,bkhd->bhqk", b=8, q=1024, k=1024, h=16, d=64),
    _case("bfloat16", "bhqk,bkhd->bqhd", b=8, q=1024, k=1024, h=16, d=64),
    _case("bfloat16", "btd,hdf->bhtf", b=8, t=1024, d=2048, h=16, f=128),
    _case("float16", "nchw,kc->nkhw", n=32, c=256, h=56, w=56, k=64),
    _case("float32", "bij,bjk->bik", b=64, i=32, j=32, k=32),
    _case("float32", "ij,ij->i", i=16384, j=1024),
    _case("float32", "ij,ij->j", i=16384, j=1024),
    _case("float32", "ij,ji->", i=4096, j=4096),
    _case("float32", "ij,ij->ij", i=4096, j=4096),
    _case("bfloat16", "bi,bj->bij", b=512, i=256, j=256),
    _case("bfloat16", "btd,d->btd", b=8, t=2048, d=2048),
    _case("float32", "nij,nj->ni", n=1000000, i=3, j=3),
    _case("float64", "abcd,cdef->abef", a=40, b=40, c=40, d=40, e=40, f=40),
    _case("float64", "abcd,ebfd->aecf", a=48, b=48, c=48, d=48, e=48, f=48),
    _case("complex64", "aibjc,klij->akblc", a=256, i=2, b=128, j=2, c=64, k=2, l=2),
    _case("complex128", "aib,bjc->aijc", a=512, i=4, b=512, j=4, c=512),
)


def drawn(count: int = 48, seed: int = 0) -> list[EinsumCase]:
    """Letters in any order, with log-uniform lengths, from a hundred terms to ten billion."""
    generator, cases = random.Random(seed), list[EinsumCase]()
    while len(cases) < count:
        # How many letters are in the batch, in each operand and the result, in the sum, and in `a` alone.
        weights = ((5, 4, 1), (1, 5, 4), (2, 5, 3), (1, 5, 4), (12, 1, 0))
        letters = iter("abcdefghij")
        batch, m, n, k, lone = (
            [next(letters) for _ in range(generator.choices((0, 1, 2), x)[0])] for x in weights
        )
        terms = [[*batch, *m, *k, *lone], [*batch, *k, *n], [*batch, *m, *n]]
        for term in terms:
            if generator.random() < 0.7:
                generator.shuffle(term)
        shares = [generator.random() + 0.2 for _ in (*batch, *m, *n, *k, *lone)]
        total, multiple = 100 * (_MOST_TERMS / 100) ** generator.random() ** 0.7, generator.choice((1, 8))
        lengths = (math.ceil(total ** (x / sum(shares)) / multiple) * multiple for x in shares)
        dtype = generator.choice(
            ("float32", "float32", "bfloat16", "bfloat16", "float16", "float64", "complex64")
        )
        case = EinsumCase(dtype, "{},{}->{}".format(*map("".join, terms)), tuple(lengths))
        if all(terms[:2]) and max(map(math.prod, case.shapes)) <= _MOST_ELEMENTS:
            cases.append(case)
    return cases
