"""The instruction models. Importing a family of instructions enters its models in `program.MODELS`."""

from gemmsmith.simulator.instructions import control, memory, mma, synchronisation, tcgen05

__all__ = ["control", "memory", "mma", "synchronisation", "tcgen05"]
