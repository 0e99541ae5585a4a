"""The family "tile": every algorithm whose kernels are written in the tile language."""
