"""Which part of a problem's pattern a tiling can use, and how much time that saves."""

from __future__ import annotations

import dataclasses
import math

from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
from gemmsmith.core.structure import Pattern
from gemmsmith.kernels.gemm.spec import Tiling

# The squares on the diagonal are computed whole, so large ones save little.
_LARGEST_SQUARE = 512
# What clusters lose to waiting for the last of them, in units of the longest tile.
_IMBALANCE = 0.1


def usable(problem: Problem, tiling: Tiling, parts: int) -> Pattern:
    """Leaving out steps would move the places where a sum is rounded, which `batch_invariant` forbids."""
    if parts > 1 or problem.batch_invariant:
        return Pattern()
    can_mirror = not tiling.defer_store and tiling.square <= _LARGEST_SQUARE
    return dataclasses.replace(problem.pattern, gram=problem.pattern.gram and can_mirror)


def time_share(problem: Problem, tiling: Tiling, pattern: Pattern, clusters: int) -> float:
    """The main loop's time as a share of what the dense product takes, on that many resident clusters."""
    height, width = tiling.cluster_tile
    down, across = ceildiv(problem.m, height), ceildiv(problem.n, width)
    dense_rounds = ceildiv(problem.batch_count * down * across, clusters)
    tiles = tiling.lower_tiles(ceildiv(problem.m, tiling.square)) if pattern.gram else down * across
    rounds = problem.batch_count * tiles / clusters
    if not (pattern.a or pattern.b):
        return math.ceil(rounds) / dense_rounds
    length = (0.5 + 0.5 / down if pattern.a else 1) * (0.5 + 0.5 / across if pattern.b else 1)
    return min(max(rounds * length + _IMBALANCE, 1) / dense_rounds, 1)


def describe(pattern: Pattern) -> str:
    """Continues a candidate's reason."""
    return (
        ", skipping the zero tiles" * bool(pattern.a or pattern.b) + ", half of them mirrored" * pattern.gram
    )
