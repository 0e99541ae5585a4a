"""`gemmsmith accuracy`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from gemmsmith.bench import machine
from gemmsmith.bench.accuracy import data, picture
from gemmsmith.bench.accuracy.contest import Report, Row, Survey, Task, hold, survey
from gemmsmith.bench.accuracy.entrants import OURS, libraries_for
from gemmsmith.bench.case import Case
from gemmsmith.bench.plot import new_figure
from gemmsmith.cli import options
from gemmsmith.core.dtypes import float32
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.precision import DOUBLE_TYPES
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch.tuning import store

_Sizes = Annotated[
    str | None,
    typer.Argument(metavar="M,N,K", help="The sizes, or one for all three: 4096, or 1024 on the CPU."),
]
_Data = Annotated[
    str, typer.Option("--data", callback=options.lower, help=f"One of {', '.join(data.ALL_KINDS)}.")
]
_DType = Annotated[str, typer.Option("--dtype", help="float32, float64 or complex128.")]
_ByData = Annotated[
    bool, typer.Option("--by-data", help="Compare the errors of full and native on every kind of data.")
]
_Plot = Annotated[Path | None, typer.Option("--plot", help="Draw speed against error in this file.")]
_Seconds = Annotated[float, typer.Option("--seconds", help="How long each mode is timed for.")]
_TimeLimit = Annotated[float, typer.Option("--time-limit", help="Leave out a library that stalls this long.")]


def accuracy(
    sizes: _Sizes = None,
    kind: _Data = "normal",
    plot: _Plot = None,
    device_name: options.DeviceName = None,
    seconds: _Seconds = 0.4,
    time_limit: _TimeLimit = 120,
    as_json: options.Json = False,
    load: options.Load = None,
    by_data: _ByData = False,
    dtype: _DType = "float32",
) -> None:
    """Show the speed and the error of each precision mode, beside those of other libraries."""
    if not (0 < seconds < math.inf and time_limit > 0):
        raise ArgumentError("--seconds and --time-limit must be positive")
    if by_data:
        if plot is not None or kind != "normal":
            raise ArgumentError("--by-data times nothing and takes all data, so it has no --plot or --data")
        _show(Survey.load(load) if load else survey(*_case_on(sizes, dtype, device_name)), as_json)
        return
    figure = None if plot is None else new_figure(plot)
    if plot is not None:
        store.check_report(plot)
    if load is not None:
        report = Report.load(load)
    else:
        case, device = _case_on(sizes, dtype, device_name)
        libraries = libraries_for(device, case.dtype)
        found = hold(Task(case, data.check_kind(kind), device, seconds), libraries, time_limit)
        report = Report(str(case), kind, machine.describe(device), found)
    standings = report.standings
    if as_json:
        options.print_json(report.to_json())
    else:
        options.console().print(report.title, _table(standings.rows), *standings.notes, sep="\n")
    if plot is not None and standings.rows:
        picture.draw(figure, standings.rows, report.title, plot)
    if not any(row.library == OURS for row in standings.rows):
        raise typer.Exit(1)


def _case_on(sizes: str | None, dtype: str, device_name: str | None) -> tuple[Case, Device]:
    device = options.device_named(device_name)
    case = Case.parse(sizes or ("1024" if device == CPU else "4096"), dtype)
    if case.dtype not in (float32, *DOUBLE_TYPES) or case.precision != "full":
        raise ArgumentError(f"--dtype must be float32, float64 or complex128, not {dtype!r}")
    return case, device


def _show(found: Survey, as_json: bool) -> None:
    if as_json:
        options.print_json(found.to_json())
        return
    table = Table("data", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("full", found.vendor, "ratio", "share of bound"):
        table.add_column(heading, justify="right")
    for row in found.rows:
        errors = f"{row.full:.1e}", f"{row.native:.1e}"
        table.add_row(row.data, *errors, f"{row.ratio:,.2f}", f"{row.share_of_bound:.1e}")
    options.console().print(found.title, table, sep="\n")


def _table(rows: list[Row]) -> Table:
    table = Table("library", "mode", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("us", "TFLOP/s", "error", "bits"):
        table.add_column(heading, justify="right")
    for row in rows:
        bits = f"{-math.log2(row.error):.1f}" if row.error else "exact"
        table.add_row(
            row.library,
            row.mode,
            f"{row.microseconds:,.1f}",
            f"{row.teraflops:.3g}",
            f"{row.error:.1e}",
            bits,
        )
    return table
