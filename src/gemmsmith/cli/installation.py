"""The commands that inspect an installation: `info`, `selftest` and `cache`."""

from __future__ import annotations

import platform
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich.table import Table

from gemmsmith.bench import machine
from gemmsmith.bench import selftest as checks
from gemmsmith.bench.isolation import Place
from gemmsmith.bench.selftest import Check
from gemmsmith.cli import options
from gemmsmith.cli.options import Simulate, counted, place_named
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.view import CPU
from gemmsmith.dispatch import validation
from gemmsmith.dispatch.tuning import progress
from gemmsmith.dispatch.tuning.search import title
from gemmsmith.runtime import cache, driver

# `gemmsmith info`.


def info(as_json: options.Json = False) -> None:
    """Show the devices and libraries found, and how to get those that are missing."""
    sections = {"devices": machine.devices(), "libraries": machine.libraries()}
    if as_json:
        options.print_json({heading: [row._asdict() for row in rows] for heading, rows in sections.items()})
        return
    console = options.console()
    for heading, rows in sections.items():
        table = Table(box=None, show_header=False)
        table.add_column(min_width=max(len(row.name) for rows in sections.values() for row in rows))
        for name, found, detail in rows:
            table.add_row(name, detail if found else f"missing ({detail})", style=None if found else "yellow")
        console.print(heading, style="bold")
        console.print(table)


# `gemmsmith selftest`.

_TimeLimit = Annotated[float, typer.Option("--time-limit", min=0, help="Seconds after which a check fails.")]


def selftest(
    device_name: options.DeviceName = None,
    simulate: Simulate = None,
    time_limit: _TimeLimit = checks.DEFAULT_TIME_LIMIT,
    as_json: options.Json = False,
) -> None:
    """Check every kernel family against float64, and print a report that you can send us."""
    place = place_named(device_name, simulate)
    results: list[Check] = []
    for each in dict.fromkeys((place, Place(CPU))):
        with progress.on_terminal(each.target or str(each.device)) as show:
            results += checks.run(each, time_limit, show)
    facts = machine.describe(CPU) | machine.describe(place.device) | {"system": platform.platform()}
    failed = sum(check.status == "failed" for check in results)
    conclusion = _conclude(place, results)
    if as_json:
        report = {"machine": facts, "simulated": simulate, "passed": not failed, "conclusion": conclusion}
        options.print_json(report | {"checks": [check._asdict() for check in results]})
    else:
        print(*(f"{name}: {detail}" for name, detail in facts.items()), "", *_lines(results), "", sep="\n")
        print(
            f"{failed} failed: please send us this report." if failed else "Every check passed.", conclusion
        )
    if failed:
        raise typer.Exit(1)


def _conclude(place: Place, results: Sequence[Check]) -> str:
    """Stores what follows from the results for this GPU, and says it."""
    if place.device == CPU:
        if place.target is not None:
            return f"Tile kernels ran in the simulator as {place.target}, which vouches for no card."
        reason = driver.why_unavailable()
        return f"No GPU was tested: {reason}." if reason else "No GPU was tested."
    statuses = {check.status for check in results if check.family == "tile"}
    if statuses <= {"skipped"}:
        return "Our kernels cannot run on this card."
    with place.entered() as gpu:
        assert gpu is not None
        try:
            if validation.is_known(gpu):
                return f"Our kernels are developed on {gpu.target.name}, so no default changes."
            validation.store_verdict(gpu, passed="failed" not in statuses)
        except UnavailableError as error:
            return f"No default changes, because {error}."
    if "failed" in statuses:
        return "cuBLAS stays the default on this card wherever it can serve."
    return "Our kernels now compete with cuBLAS on this card."


def _lines(results: Sequence[Check]) -> Iterator[str]:
    by_implementation = defaultdict(list)
    for check in results:
        by_implementation[f"{check.family} {check.name}"].append(check)
    for name, group in by_implementation.items():
        if group[0].status == "skipped":
            yield f"{name}: skipped: {group[0].detail}"
            continue
        counts = Counter(check.status for check in group)
        yield f"{name}: {', '.join(f'{count} {status}' for status, count in counts.items())}"
        for check in group:
            if check.status == "failed":
                yield f"  {check.subject} ({title(check.family, check.name, check.knobs)}): {check.detail}"


# `gemmsmith cache`.

app = typer.Typer(help="Show or clear the compiled kernels on disk.", no_args_is_help=True)


@app.command()
def show(as_json: options.Json = False) -> None:
    """Show where compiled kernels are kept, and how much room they take."""
    entries = cache.entries()
    folder, size = str(cache.folder()), sum(entry.size for entry in entries)
    if as_json:
        report = {"folder": folder, "kernels": len(entries), "bytes": size, "limit_bytes": cache.LIMIT_BYTES}
        options.print_json(report)
    else:
        kernels = counted(len(entries), "kernel")
        print(f"{folder}: {kernels}, {size / 2**20:.1f} of {cache.LIMIT_BYTES >> 20} MiB")


@app.command()
def clear(as_json: options.Json = False) -> None:
    """Delete every compiled kernel. Each is built again when it is next needed."""
    deleted = cache.clear()
    if as_json:
        options.print_json({"folder": str(cache.folder()), "deleted": deleted})
    else:
        print(f"Deleted {counted(deleted, 'kernel')} from {cache.folder()}.")
