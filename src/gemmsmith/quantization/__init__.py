"""Quantised matrices on the host, in NumPy: their codes, their rounding, and the layouts of checkpoints."""
