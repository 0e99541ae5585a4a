"""Arguments that several commands take. `bench.case.Case.parse` turns those of a problem into a value."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from gemmsmith.api.array import parse_device
from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import driver


def lower(word: str | None) -> str | None:
    return word and word.strip().lower()


def target(name: str | None) -> str | None:
    """A target's own name for "SM90", "sm_90" and the like."""
    match = re.fullmatch(r"(?:sm[_-]?)?(\d+\.?\d)a?", lower(name) or "")
    capability = match and int(match[1].replace(".", ""))
    return next((each.name for each in TARGETS.values() if each.capability == capability), name)


Sizes = Annotated[
    str,
    typer.Argument(
        metavar="M,N,K", help="The sizes, also as MxNxK, or one number for all three.", show_default=False
    ),
]
DType = Annotated[str, typer.Option("--dtype", help="The type of both operands, as bfloat16 or bf16.")]
Layout = Annotated[str, typer.Option("--layout", help="nn, nt, tn or tt: t marks a transposed operand.")]
Batch = Annotated[int, typer.Option("--batch", help="How many products of that size.")]
Impl = Annotated[
    str | None, typer.Option("--impl", callback=lower, help="Force a family: tile, cublas or blas.")
]
Precision = Annotated[
    str, typer.Option("--precision", help="For float32: full, native, tf32x3, tf32 or bf16.")
]
DeviceName = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. A GPU by default, if there is one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Load = Annotated[Path | None, typer.Option("--load", help="Show saved results instead of measuring.")]


def device_named(name: str | None) -> Device:
    """A device that is present. Without a name, the best one."""
    if name is None:
        return CPU if driver.why_unavailable() else Device("cuda")
    device = parse_device(re.sub("^gpu", "cuda", name.strip().lower()))
    if device != CPU:
        # Raises with the reason if that card cannot be used.
        driver.context(device.ordinal)
    return device
