"""Made-up operands for a ragged product: those of `reference`, and uneven groups."""

from __future__ import annotations

import itertools

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.problem import Problem
from gemmsmith.core.promotion import integer_range
from gemmsmith.dispatch.tuning.reference import Array, Reference, pieces_of, stored

# Sizes then spread by about half of their mean.
_EVENNESS = 4


def uneven_ends(length: int, groups: int) -> Array:
    """Seeded ends of groups that cover all of `length`."""
    generator = np.random.default_rng(0)
    ends: Array = np.cumsum(generator.multinomial(length, generator.dirichlet([_EVENNESS] * groups)))
    return ends


class RaggedReference(Reference):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        groups, dtype, (stride,) = problem.batch_count, problem.ends.dtype, problem.ends.batch_strides
        ends = uneven_ends(min(problem.ragged_length, integer_range(dtype)[-1]), groups)
        sequence = np.zeros(groups * abs(stride) or 1, numpy_dtype(dtype))
        places = np.arange(groups) * stride % len(sequence)
        sequence[places] = ends
        self.sequences[problem.ends.name] = sequence
        self._bounds = [0, *sequence[places].tolist()]

    def first_error(self, result: Array) -> str | None:
        problem = self._problem
        for group, (start, stop) in enumerate(itertools.pairwise(self._bounds)):
            if problem.ragged == "k":
                self._products, self._errors = self._table(*self._terms(start, stop - start))
                if problem.c is None and not problem.is_fused:
                    self._products, self._errors = stored(self._products, self._errors, problem)
                start, stop = 0, problem.m
            for rows, columns in pieces_of((stop - start, problem.n)) if stop > start else ():
                piece = slice(group, group + 1), slice(start + rows.start, start + rows.stop), columns
                if error := self._compare(result, piece):
                    return error
        if problem.ragged == "m" and result[0, self._bounds[-1] :].any():
            return "a row past the last end is not zero"
        return None
