"""The tile family's algorithms for each kind of problem, in the order in which they break ties."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.backends import gathered
from gemmsmith.backends.quantized import expansion
from gemmsmith.backends.quantized.operands import Simplified
from gemmsmith.backends.structured.expansion import Diagonal, Expanded, diagonals
from gemmsmith.backends.tile import copy
from gemmsmith.backends.tile.batched_small import SmallBatch
from gemmsmith.backends.tile.batched_tiny import TinyBatch
from gemmsmith.backends.tile.decode import Decoded, weight_of
from gemmsmith.backends.tile.emulate import Emulated
from gemmsmith.backends.tile.float8 import Float8, Float8Outer
from gemmsmith.backends.tile.float64 import Float64Cores
from gemmsmith.backends.tile.gemm import MOST_BATCH_AXES
from gemmsmith.backends.tile.gemv import Gemv
from gemmsmith.backends.tile.grouped.algorithms import GROUPED
from gemmsmith.backends.tile.grouped.members import Group
from gemmsmith.backends.tile.microscale import Microscaled, is_microscaled
from gemmsmith.backends.tile.residues import Residues
from gemmsmith.backends.tile.scales import Normalised, needs_normalising
from gemmsmith.backends.tile.simt import RaggedSimt, Simt
from gemmsmith.backends.tile.tensor_cores import Gathering, StoredHalves, TensorCores
from gemmsmith.core.problem import Problem
from gemmsmith.planner.algorithm import Algorithm
from gemmsmith.planner.rewrites import BatchLoop

DENSE: Sequence[Algorithm[Problem]] = (
    BatchLoop(TensorCores("gemm"), MOST_BATCH_AXES),
    BatchLoop(Emulated("split"), MOST_BATCH_AXES),
    BatchLoop(Float64Cores(), MOST_BATCH_AXES),
    BatchLoop(Residues(), 1),
    SmallBatch(),
    TinyBatch(),
    Gemv(),
    Simt(),
)
RAGGED = (TensorCores("ragged"), Emulated("ragged split"), RaggedSimt())
GATHERING = Gathering("gather")
STORED = StoredHalves("stored")
DECODED = Simplified(BatchLoop(Decoded(), MOST_BATCH_AXES))
MICROSCALED = BatchLoop(Microscaled(), MOST_BATCH_AXES)
RAGGED_DECODED = Simplified(Decoded())
# By the ragged axis.
FLOAT8 = {None: BatchLoop(Float8(), MOST_BATCH_AXES), "m": Float8(), "n": Float8(), "k": Float8Outer()}


def algorithms(problem: Problem | Group) -> Sequence[Algorithm[Any]]:
    if isinstance(problem, Group):
        return GROUPED
    if problem.is_gathered:
        return [GATHERING, *gathered.general(problem, algorithms)]
    rounded = [FLOAT8[problem.ragged]] if problem.precision == "float8" else []
    return [*_unrounded(problem), *rounded]


def _unrounded(problem: Problem) -> Sequence[Algorithm[Problem]]:
    decoded = [RAGGED_DECODED if problem.ragged else DECODED] if weight_of(problem) else []
    if problem.is_quantized:
        # M must not choose between two ways of summing.
        if decoded and problem.batch_invariant and decoded[0].reject(problem, None) is None:
            return decoded
        on_codes: Sequence[Algorithm[Problem]] = [MICROSCALED] if is_microscaled(problem) else decoded
        return [*on_codes, *expansion.general(problem, _unrounded)]
    plain = _unquantized(problem, decoded)
    return Normalised.around(plain) if needs_normalising(problem) else plain


def _unquantized(problem: Problem, decoded: Sequence[Algorithm[Problem]]) -> Sequence[Algorithm[Problem]]:
    if problem.ragged:
        return [*decoded, *RAGGED]
    if not problem.is_structured:
        return [*decoded, *DENSE]
    if diagonals(problem):
        return [Diagonal("tile", copy)]
    in_place = [STORED] if problem.a.structure or problem.b.structure else []
    return [*in_place, *Expanded.around(DENSE, copy)]
