"""The options that say where kernels run."""

from __future__ import annotations

from typing import Annotated

import typer

from gemmsmith.bench.isolation import Place
from gemmsmith.cli.options import device_named, target
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU
from gemmsmith.runtime.gpu import target_named

Simulate = Annotated[
    str | None,
    typer.Option(
        "--simulate", callback=target, help="Run tile kernels in the simulator as this target, as sm_100a."
    ),
]


def place_named(device_name: str | None, simulate: str | None) -> Place:
    if simulate is None:
        return Place(device_named(device_name))
    if device_name is not None:
        raise ArgumentError("choose one of --device and --simulate")
    return Place(CPU, target_named(simulate).name)
