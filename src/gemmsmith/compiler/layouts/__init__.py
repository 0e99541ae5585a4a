"""Layouts: in which thread and register, or at which address, each element of a tile lives."""
