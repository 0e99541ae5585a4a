"""What the commands share: their arguments, their device options and their console."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from gemmsmith.api.array import parse_device
from gemmsmith.bench.isolation import Place
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import driver
from gemmsmith.runtime.gpu import target_named

# Arguments that several commands take. `bench.case.Case.parse` turns those of a problem into a value.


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
    str,
    typer.Option(
        "--precision",
        help="For float32: full, native, tf32x3, tf32, bf16 or float8. For 16 bits: full or float8. "
        "For float64: full or native.",
    ),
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
        # Raises with the reason if that GPU cannot be used.
        driver.context(device.ordinal)
    return device


# The options that say where kernels run.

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


# Where the commands print.

# A file or a pipe has no edge to wrap at.
_UNWRAPPED = 1000


def console(*, stderr: bool = False) -> Console:
    """Reports go to standard output, and progress to standard error."""
    result = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not result.is_terminal:
        result.width = _UNWRAPPED
    return result


def print_json(report: object) -> None:
    print(json.dumps(report, indent=1))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
