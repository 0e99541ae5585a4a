"""Algorithms for structured operands that serve both the CPU and the GPU."""
