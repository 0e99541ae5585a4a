"""Checks a call whose arrays have no memory yet."""

from __future__ import annotations

from typing import Any

from gemmsmith.arrays.storage import ALIGNMENT, Storage
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.autodiff.call import Call
from gemmsmith.core.view import CPU, View, dense_strides


def check_call(ops: Algebra, call: Call) -> None:
    """Raises as the product would for bad shapes, types and options. Where it will run is not known."""

    def stand_in(name: str, x: Any) -> Any:
        dtype, shape = ops.dtype(x), tuple(x.shape)
        if not shape and name not in ("a", "b", "c", "ends", *call.marks):
            # On the host it would be read.
            return 2j if dtype.is_complex else 2 if dtype.is_integer else 2.0
        # At address 0, `c` would be taken for the new result.
        return Storage(View(ALIGNMENT, shape, dense_strides(shape), dtype, CPU))

    call.with_terms({name: stand_in(name, x) for name, x in call.arrays.items()}).check()
