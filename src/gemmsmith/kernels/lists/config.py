"""What a kernel for a list of products is compiled for."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.kernels.config import PlainConfig
from gemmsmith.kernels.gemm.config import GemmConfig

# The side of the plain kernel's tiles.
PLAIN_WIDTH = 64


@dataclass(frozen=True)
class ListConfig:
    product: GemmConfig | PlainConfig
    # The most products that one launch takes.
    capacity: int
    # Those of "a" and "b" that threads load an element at a time, with any strides.
    strided: tuple[str, ...] = ()
    # Those that run along K in some products and across it in others.
    turning: tuple[str, ...] = ()
    # The inputs of the epilogue that some products lack. There they have no rows, and so read as zeros.
    optional: tuple[str, ...] = ()
