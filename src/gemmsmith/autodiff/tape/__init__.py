"""Tapes whose arrays hold their own gradients: `gs.Tape`, and Warp's."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Pickles of earlier releases look for `Tape` here."""
    if name != "Tape":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gemmsmith.autodiff.tape.tape import Tape

    return Tape
