"""Code for the host, written with llvmlite: its builder, its compiler, and the launcher of plans."""
