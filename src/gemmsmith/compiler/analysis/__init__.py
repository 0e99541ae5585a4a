"""Analyses of a program: what it touches, which threads run it, and how its data can move."""
