"""The `T.*` functions, which check their arguments and add statements to the trace."""
