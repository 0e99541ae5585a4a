"""`gs.PassConfigKey`: the compiler's switches, under TileLang's names."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from gemmsmith.compiler.options import Options
from gemmsmith.core.errors import ArgumentError


class PassConfigKey(enum.StrEnum):
    """The keys of `pass_configs`. They govern what the compiler picks, never an explicit operation."""

    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    # A permission to be less accurate, which this compiler does not use.
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"


def options_from(pass_configs: Mapping[Any, Any] | None) -> Options:
    given = dict(pass_configs or {})
    for key in given:
        if key not in list(PassConfigKey):
            known = ", ".join(member.name for member in PassConfigKey)
            raise ArgumentError(f"pass_configs has the unknown key {key!r}: gs.PassConfigKey has {known}")
    return Options(
        warp_specialise=not given.get(PassConfigKey.TL_DISABLE_WARP_SPECIALIZED),
        tma=not given.get(PassConfigKey.TL_DISABLE_TMA_LOWER),
        wgmma=not given.get(PassConfigKey.TL_DISABLE_WGMMA),
    )
