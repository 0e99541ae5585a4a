"""Algorithms for quantised operands that serve both the CPU and the GPU."""

from gemmsmith.backends.quantized.expansion import general
from gemmsmith.backends.quantized.operands import Passes, Simplified, as_bytes, is_grouped_along_k, section

__all__ = ["Passes", "Simplified", "as_bytes", "general", "is_grouped_along_k", "section"]
