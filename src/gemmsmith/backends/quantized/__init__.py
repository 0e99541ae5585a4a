"""Algorithms for quantised operands that serve both the CPU and the GPU."""
