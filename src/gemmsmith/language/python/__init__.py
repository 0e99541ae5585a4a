"""Rewrites a kernel's Python function, runs it, and makes its trace into a program."""
