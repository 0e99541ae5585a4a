"""`gemmsmith selftest`."""

from __future__ import annotations

import platform
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from gemmsmith.bench import machine
from gemmsmith.bench import selftest as checks
from gemmsmith.bench.isolation import Place
from gemmsmith.bench.selftest import Check
from gemmsmith.cli import options, output
from gemmsmith.cli.places import Simulate, place_named
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.view import CPU
from gemmsmith.dispatch import validation
from gemmsmith.dispatch.tuning import progress
from gemmsmith.dispatch.tuning.search import title
from gemmsmith.runtime import driver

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
        output.print_json(report | {"checks": [check._asdict() for check in results]})
    else:
        print(*(f"{name}: {detail}" for name, detail in facts.items()), "", *_lines(results), "", sep="\n")
        print(
            f"{failed} failed: please send us this report." if failed else "Every check passed.", conclusion
        )
    if failed:
        raise typer.Exit(1)


def _conclude(place: Place, results: Sequence[Check]) -> str:
    """Stores what follows from the results for this card, and says it."""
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
