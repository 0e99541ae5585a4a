"""The Python front end: rewrites a kernel's function, runs it, and makes its trace into a program."""
