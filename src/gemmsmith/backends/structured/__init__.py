"""Algorithms for structured operands that serve both the CPU and the GPU."""

from gemmsmith.backends.structured.expansion import Diagonal, Expanded, diagonals
from gemmsmith.backends.structured.vendor import routines

__all__ = ["Diagonal", "Expanded", "diagonals", "routines"]
