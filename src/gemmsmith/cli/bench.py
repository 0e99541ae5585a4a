"""`gemmsmith bench`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from gemmsmith.bench import machine, plot, report, runner, workloads
from gemmsmith.bench.case import Case
from gemmsmith.bench.results import Result, Run
from gemmsmith.bench.workloads import Workload
from gemmsmith.cli import options
from gemmsmith.core.choices import check_impl
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch.tuning import store
from gemmsmith.planner.algorithm import Family
from gemmsmith.runtime.gpu import target_named

_Problems = Annotated[
    list[str] | None,
    typer.Argument(metavar="M,N,K", help="Problems of your own to measure.", show_default=False),
]
_Groups = Annotated[
    list[str] | None,
    typer.Option("--group", "-g", help="Only this group. May be repeated."),
]
_Quick = Annotated[bool, typer.Option("--quick", help="Only a few rows of each group.")]
_Seed = Annotated[
    int | None, typer.Option("--seed", min=0, help="Draw other problems for the layers and the sweep.")
]
_Count = Annotated[int | None, typer.Option("--count", min=1, max=10000, help="How many problems to draw.")]
_Seconds = Annotated[float | None, typer.Option("--seconds", min=0, help="How long each contender runs.")]
_TimeLimit = Annotated[float, typer.Option("--time-limit", min=0, help="Seconds after which a row fails.")]
_Target = Annotated[
    str | None,
    typer.Option("--target", callback=options.target, help="Use an older GPU's instructions, as sm_80."),
]
_Markdown = Annotated[bool, typer.Option("--markdown", help="Print the report as Markdown.")]
_Goals = Annotated[bool, typer.Option("--goals", help="Show the floors and aims that we hold ourselves to.")]
_Plot = Annotated[Path | None, typer.Option("--plot", help="Draw the speed-ups in this file.")]
_Save = Annotated[Path | None, typer.Option("--save", help="Write JSON to this file after every row.")]


def bench(
    problems: _Problems = None,
    groups: _Groups = None,
    quick: _Quick = False,
    seed: _Seed = None,
    count: _Count = None,
    device_name: options.DeviceName = None,
    dtype: options.DType = "bfloat16",
    layout: options.Layout = "nn",
    batch: options.Batch = 1,
    precision: options.Precision = "full",
    impl: options.Impl = None,
    target: _Target = None,
    seconds: _Seconds = None,
    time_limit: _TimeLimit = runner.DEFAULT_TIME_LIMIT,
    as_json: options.Json = False,
    as_markdown: _Markdown = False,
    save: _Save = None,
    load: options.Load = None,
    goals: _Goals = False,
    picture: _Plot = None,
) -> None:
    """Check products against float64, then time them beside PyTorch and cuBLAS or NumPy."""
    if as_json and as_markdown:
        raise ArgumentError("choose one of --json and --markdown")
    figure = None if picture is None else plot.new_figure(picture)
    if picture is not None:
        store.check_report(picture)
    if load is not None:
        run = Run.load(load)
    else:
        if save:
            store.check_report(save)
        device = options.device_named(device_name)
        cases = [Case.parse(sizes, dtype, layout, batch, precision) for sizes in problems or ()]
        rows = [workloads.custom(case, device) for case in cases]
        draw = None if seed is count is None else workloads.Draw(seed or 0, count)
        if groups or not rows:
            rows += workloads.select(
                device, [group.lower() for group in groups or ()], quick=quick, draw=draw
            )
        if draw and not any(row.group in workloads.DRAWN_GROUPS for row in rows):
            names = ", ".join(workloads.DRAWN_GROUPS)
            raise ArgumentError(f"--seed and --count need one of these groups, on a GPU: {names}")
        rows = [_overridden(row, check_impl(impl), seconds) for row in rows]
        target = _target_on(device, target)
        run = Run(machine.describe(device) | ({"target": target} if target else {}))
        run.machine |= {"seed": str(draw.seed)} if draw else {}
        with closing(runner.run(device, rows, lowered_to=target, time_limit=time_limit)) as results:
            _collect(run, [row for each in rows for row in each.rows], results, save, goals)

    if as_json or as_markdown:
        print(run.to_json() if as_json else report.markdown(run, goals))
    else:
        console = options.console()
        console.print(report.tables(run, console.width, goals))
    if picture is not None:
        plot.draw_speedups(figure, run, picture)
    if any(result.verdict == "failed" for result in run.results):
        raise typer.Exit(1)


def _target_on(device: Device, name: str | None) -> str | None:
    target = name and target_named(name).name
    if target and device == CPU:
        options.console(stderr=True).print("--target has no effect on the CPU.")
        return None
    return target


def _overridden(row: Workload, impl: Family | None, seconds: float | None) -> Workload:
    return replace(row, impl=impl or row.impl, seconds=row.seconds if seconds is None else seconds)


def _collect(
    run: Run, rows: Sequence[Workload], results: Iterator[Result], save: Path | None, goals: bool
) -> None:
    """Shows and saves each result as it comes, so that a run that is cut short loses nothing."""
    console = options.console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Rare redrawing keeps the bar from taking a core away from what is being timed.
    bar = Progress(
        *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task("", total=len(rows))
        for row in rows:
            bar.update(task, description=str(row.subject), completed=len(run.results), refresh=True)
            result = next(results)
            run.results.append(result)
            if save:
                run.save(save)
            if row.group != "sweep" or result.verdict != "holds":
                console.print(report.line(result, goals))
