"""What each statement does. Importing a family of instructions enters its models in `models.MODELS`."""

from gemmsmith.simulator.instructions import (
    control,
    copies,
    mma,
    synchronisation,
    tcgen05,
    transfers,
    values,
    wgmma,
)

__all__ = ["control", "copies", "mma", "synchronisation", "tcgen05", "transfers", "values", "wgmma"]
