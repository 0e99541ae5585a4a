"""`gemmsmith tune`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmsmith.bench import machine, workloads
from gemmsmith.bench.case import Case
from gemmsmith.bench.isolation import Place
from gemmsmith.bench.tuning import Tuner, Tuning
from gemmsmith.cli import options
from gemmsmith.cli.options import Simulate, counted, place_named
from gemmsmith.core.choices import check_impl
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch.tuning import progress, store
from gemmsmith.dispatch.tuning.records import Record, in_force
from gemmsmith.dispatch.tuning.search import DEFAULT_SECONDS, title
from gemmsmith.runtime import files

# Only a GPU's kernels can hang, and the other devices can be slow without limit.
_GPU_TIME_LIMIT = 30.0

_Problems = Annotated[
    list[str] | None, typer.Argument(metavar="[M,N,K]...", help="The problems to tune.", show_default=False)
]
_Groups = Annotated[
    list[str] | None,
    typer.Option("--group", "-g", help="A benchmark group. May be repeated."),
]
_Quick = Annotated[bool, typer.Option("--quick", help="Only a few problems of each group.")]
_Seconds = Annotated[float, typer.Option("--seconds", min=0, help="How long each finalist runs.")]
_TimeLimit = Annotated[
    float | None, typer.Option("--time-limit", min=0, help="Seconds after which a candidate counts as hung.")
]
_Save = Annotated[Path | None, typer.Option("--save", help="Write the JSON report here after every problem.")]
_Import = Annotated[Path | None, typer.Option("--import", help="First add the records in this file.")]
_Export = Annotated[Path | None, typer.Option("--export", help="Afterwards write your records to this file.")]
_List = Annotated[bool, typer.Option("--list", help="Show your records.")]


def tune(
    problems: _Problems = None,
    groups: _Groups = None,
    quick: _Quick = False,
    dtype: options.DType = "bfloat16",
    layout: options.Layout = "nn",
    batch: options.Batch = 1,
    precision: options.Precision = "full",
    impl: options.Impl = None,
    device_name: options.DeviceName = None,
    simulate: Simulate = None,
    seconds: _Seconds = DEFAULT_SECONDS,
    time_limit: _TimeLimit = None,
    save: _Save = None,
    source: _Import = None,
    destination: _Export = None,
    listed: _List = False,
    as_json: options.Json = False,
) -> None:
    """Check and time every candidate for a product, and store the fastest for later calls."""
    if not (problems or groups or source or destination or listed):
        raise ArgumentError("give a problem as M,N,K, or --group, --list, --import or --export")
    cases = [Case.parse(sizes, dtype, layout, batch, precision) for sizes in problems or ()]
    _check_files(save, source, destination)
    report = _Report(as_json, save)
    if source is not None:
        _import(source, report)
    if cases or groups:
        place = place_named(device_name, simulate)
        if time_limit is None and place.device != CPU:
            time_limit = _GPU_TIME_LIMIT
        with closing(Tuner(place, check_impl(impl), seconds, time_limit)) as tuner:
            report.fields.update(machine=machine.describe(place.device), problems=[])
            _tune(tuner, list(dict.fromkeys(cases + _grouped(place, groups or (), quick))), report)
    if destination is not None:
        count = store.export_to(destination)
        report.add(f"Exported {counted(count, 'record')} to {destination}.", exported=count)
    if listed:
        records = in_force(store.own())
        lines = [f"{store.path()}: {counted(len(records), 'record')}", *map(_record_line, records)]
        report.add(*lines, file=str(store.path()), records=[record.to_json() for record in records])
    report.add()
    if as_json:
        options.print_json(report.fields)
    if any(problem["error"] for problem in report.fields.get("problems", ())):
        raise typer.Exit(1)


def _check_files(save: Path | None, source: Path | None, destination: Path | None) -> None:
    """Before anything is tuned or written."""
    if destination is not None:
        store.check_export(destination)
    if save is not None:
        store.check_report(save)
        for option, other in (("--import", source), ("--export", destination)):
            if other is not None and files.is_same(save, other) and not files.is_stream(save):
                raise ArgumentError(
                    f"--save and {option} both name {save}: give the report a file of its own"
                )


class _Report:
    """Shows and saves each part as it comes, so that a run that is cut short loses nothing."""

    def __init__(self, as_json: bool, save: Path | None) -> None:
        self.fields: dict[str, Any] = {}
        self._as_json, self._save = as_json, save

    def add(self, *lines: str, **fields: Any) -> None:
        self.fields |= fields
        for line in lines:
            print(line, file=sys.stderr if self._as_json else sys.stdout, flush=True)
        if self._save is not None:
            files.write(self._save, f"{json.dumps(self.fields)}\n".encode())


def _import(source: Path, report: _Report) -> None:
    new, skipped = store.import_from(source)
    lines = [
        f"Imported {counted(len(new), 'record')} from {source}.",
        *(f"  skipped: {line}" for line in skipped),
    ]
    report.add(*lines, imported=len(new), skipped=skipped)


def _grouped(place: Place, groups: Sequence[str], quick: bool) -> list[Case]:
    device = Device("cuda") if place.target else place.device
    rows = workloads.select(device, [group.lower() for group in groups], quick=quick) if groups else []
    cases = [row.subject for row in rows if isinstance(row.subject, Case)]
    if rows and not cases:
        print(f"There is no single product to tune in {', '.join(groups)}.", file=sys.stderr)
    return cases


def _tune(tuner: Tuner, cases: Sequence[Case], report: _Report) -> None:
    with progress.on_terminal("all problems") as show:
        tuner.compile(cases, show)
    for number, case in enumerate(cases, 1):
        with progress.on_terminal(f"{case} ({number} of {len(cases)})") as show:
            tuning = tuner.tune(case, show)
        report.add(*_tuning_lines(tuning), problems=[*report.fields["problems"], tuning.to_json()])


def _tuning_lines(tuning: Tuning) -> Iterator[str]:
    outcomes, records = tuning.found.outcomes, tuning.found.records
    if not records:
        yield f"{tuning.case}: failed: {tuning.error}"
    else:
        yield f"{tuning.case}: {_choice(records[0])}, of {len(outcomes)} tried"
    for outcome in sorted(outcomes, key=lambda outcome: outcome.final or 0):
        untuned = " (the untuned choice)" * (outcome is outcomes[0])
        if outcome.fault is not None:
            yield f"  rejected {outcome}{untuned}: {outcome.fault}"
        elif outcome.final is not None:
            yield f"  {outcome.final:12,.1f} us  {outcome}{untuned}"


def _record_line(record: Record) -> str:
    problem = record.problem
    types = f"{problem['a']['dtype']} @ {problem['b']['dtype']} -> {problem['out']['dtype']}"
    layout = "".join("n" if problem[name]["column_stride"] == 1 else "t" for name in "ab")
    forced = f", impl={record.impl}" if record.impl else ""
    forced += f", precision={problem['precision']}" if "precision" in problem else ""
    sizes = " x ".join([*map(str, record.sizes[:-3]), ",".join(map(str, record.sizes[-3:]))])
    return f"  {types} {layout} {sizes}{forced} on {record.device['name']}: {_choice(record)}"


def _choice(record: Record) -> str:
    time = "" if record.microseconds is None else f", {record.microseconds:,.1f} us"
    return title(record.family, record.name, record.knobs) + time
