"""`gs.compile`, `gs.jit` and `gs.autotune`: from a user's tile program to a kernel that takes arrays."""
