"""Kernels written as LLVM IR and compiled for this processor. Running one needs the `cpu` extra."""
