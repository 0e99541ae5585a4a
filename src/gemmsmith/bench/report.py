"""Results as tables, for a terminal or for a Markdown page. Floors and aims show only with `goals`."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gemmsmith.bench.results import Result, Run, Verdict

_COLUMNS = ("workload", "served by", "time", "TFLOP/s", "fastest peer", "speed-up", "of limit")
_GOAL_COLUMNS = ("floor", "aim", "verdict")
_TEXT_COLUMNS = ("workload", "served by", "verdict")
_DISPENSABLE_COLUMNS = ("TFLOP/s", "served by", "aim", "of limit")
_STYLES: dict[Verdict, str] = {
    "failed": "bold red",
    "misses": "red",
    "reaches aim": "green",
    "skipped": "dim",
}
_TALLY: dict[Verdict, str] = {
    "reaches aim": "at the aim",
    "holds": "holding the floor",
    "misses": "below the floor",
    "measured": "with no floor",
    "failed": "failed",
    "skipped": "skipped",
}
_STANDINGS = ("faster than the fastest peer", "level", "slower", "with no peer", "failed", "skipped")
# These are counted even when there are none.
_ALWAYS_TALLIED = ("reaches aim", "holds", "misses")
# A longer group is summed up, and shows only its worst rows.
_MOST_ROWS = 16
_WORST_ROWS = 10


class _Section(NamedTuple):
    title: str
    rows: list[Result]
    notes: list[str]


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-2 else (1e6, "us")
    return f"{_figure(seconds * scale)} {unit}"


def line(result: Result, goals: bool = False) -> Text:
    """One row on its own, to show as soon as it is measured."""
    cells = _cells(result)
    found = result.measured.error or "  ".join(filter(None, (cells["time"], cells["speed-up"])))
    verdict = f"  {cells['verdict']}" * goals
    return Text(f"{result.group}: {result.workload}  {found}{verdict}", _style(result, goals))


def tables(run: Run, width: int, goals: bool = False) -> RenderableType:
    parts: list[RenderableType] = [Text(_machine(run))]
    for title, rows, notes in _sections(run, goals):
        columns = _fitted(rows, width, goals)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column in columns:
            table.add_column(column, justify="left" if column in _TEXT_COLUMNS else "right", overflow="fold")
        for row in rows:
            cells = _cells(row)
            table.add_row(*(Text(cells[column]) for column in columns), style=_style(row, goals))
        parts += [Text(f"\n{title}", "bold"), table, *map(Text, notes)]
    # A terminal shows the end of a long report.
    return Group(*parts, *(Text(f"\n{paragraph}") for paragraph in _overview(run, goals)))


def markdown(run: Run, goals: bool = False) -> str:
    paragraphs = [_machine(run), *_overview(run, goals)]
    for title, rows, notes in _sections(run, goals):
        columns = _columns(rows, goals)
        rule = ["---" if column in _TEXT_COLUMNS else "--:" for column in columns]
        lines = [columns, rule, *([_cells(row)[column] for column in columns] for row in rows)]
        paragraphs += [f"### {title}", "\n".join(f"| {' | '.join(cells)} |" for cells in lines), *notes]
    return "\n\n".join(paragraphs)


def _machine(run: Run) -> str:
    return "; ".join(f"{name}: {value}" for name, value in run.machine.items())


def _style(result: Result, goals: bool) -> str:
    usual = "yellow" if result.is_slower else ""
    return _STYLES.get(result.verdict, usual) if goals or result.measured.seconds is None else usual


def _groups(run: Run) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in run.results:
        groups.setdefault(result.group, []).append(result)
    return groups


def _overview(run: Run, goals: bool) -> Iterator[str]:
    """Counts the rows and names the losses. A long group is counted apart, or it would drown the rest."""
    long = {group: rows for group, rows in _groups(run).items() if len(rows) > _MOST_ROWS}
    if rows := [row for row in run.results if row.group not in long]:
        yield _tally(rows, "", goals)
        if losses := sorted((row for row in rows if row.is_slower), key=lambda row: row.speedup or 0):
            yield "\n".join(f"- {row.speedup:.2f}x: {row.group}, {row.workload}" for row in losses)
    for group, rows in long.items():
        yield _tally(rows, " in the sweep" if group == "sweep" else f" in {group}", goals)


def _tally(rows: Sequence[Result], where: str, goals: bool) -> str:
    total = f"{len(rows)} row{'s' * (len(rows) > 1)}{where}"
    if not goals:
        standings = Counter(map(_standing, rows))
        return f"{total}: {', '.join(f'{standings[x]} {x}' for x in _STANDINGS if standings[x])}."
    counts = Counter(row.verdict for row in rows)
    parts = [f"{counts[x]} {words}" for x, words in _TALLY.items() if counts[x] or x in _ALWAYS_TALLIED]
    return f"{total}: {', '.join(parts)}. Slower than the fastest peer: {sum(x.is_slower for x in rows)}."


def _standing(row: Result) -> str:
    faster, level, slower, alone, *_ = _STANDINGS
    if row.speedup is None:
        return alone if row.measured.seconds else row.verdict
    return slower if row.is_slower else level if round(row.speedup, 2) == 1 else faster


def _sections(run: Run, goals: bool) -> Iterator[_Section]:
    said: set[str] = set()
    for group, rows in _groups(run).items():
        errors = [f"{row.workload} failed: {row.measured.error}" for row in rows if row.measured.error]
        notes = [*errors, *dict.fromkeys(x for row in rows for x in row.measured.notes if x not in said)]
        said.update(notes)
        if len(rows) <= _MOST_ROWS:
            yield _Section(group, rows, notes)
        else:
            worst = sorted(rows, key=lambda row: row.speedup or math.inf)[:_WORST_ROWS]
            yield _Section(group, worst, [_summary(rows, goals), *notes])


def _summary(rows: Sequence[Result], goals: bool) -> str:
    verdicts = [row.verdict for row in rows]
    faults = (
        f"{verdicts.count('misses')} missed the floor and " * goals + f"{verdicts.count('failed')} failed"
    )
    text = f"The worst {_WORST_ROWS} of {len(rows)} problems, of which {faults}."
    if speedups := [row.speedup for row in rows if row.speedup]:
        mean, worst, best = statistics.geometric_mean(speedups), min(speedups), max(speedups)
        text += f" Speed-up: geometric mean {mean:.2f}, worst {worst:.2f}, best {best:.2f}."
        goal = rows[0].goal
        if goals and goal.mean_floor is not None:
            verdict = "misses" if mean < goal.mean_floor else "holds"
            text += f" The mean {verdict} its floor of {goal.mean_floor:g}; the aim is {goal.mean_aim:g}."
    return text


def _columns(rows: Sequence[Result], goals: bool) -> list[str]:
    return [column for column in _COLUMNS + _GOAL_COLUMNS * goals if any(_cells(row)[column] for row in rows)]


def _fitted(rows: Sequence[Result], width: int, goals: bool) -> list[str]:
    """The columns, without those that matter least if the rest would otherwise wrap."""
    widths = {
        name: max(len(name), *(len(_cells(row)[name]) for row in rows)) + 2 for name in _columns(rows, goals)
    }
    for name in _DISPENSABLE_COLUMNS:
        if sum(widths.values()) - 2 > width:
            widths.pop(name, None)
    return list(widths)


def _cells(result: Result) -> dict[str, str]:
    seconds, goal, peer, speedup = result.measured.seconds, result.goal, result.fastest_peer, result.speedup
    allowance = f"{'+' if peer else ''}{duration(goal.allowance)}" if goal.allowance else ""
    return {
        "workload": result.workload,
        "served by": result.measured.impl,
        "time": duration(seconds) if seconds else result.verdict,
        "TFLOP/s": _figure(result.flops / seconds / 1e12) if result.flops and seconds else "",
        "fastest peer": f"{peer[0]} {duration(peer[1])}" if peer else "",
        "speed-up": f"{speedup:.2f}x" if speedup else "",
        "of limit": f"{share:.0%}" if (share := result.share_of_limit) else "",
        "floor": f"{goal.floor:g}" if goal.floor else allowance,
        "aim": f"{goal.aim:g}" if goal.aim else "",
        "verdict": f"{result.verdict}, slower" if result.is_slower else result.verdict,
    }


def _figure(value: float) -> str:
    """Three significant digits, or more before the point, and never an exponent."""
    return f"{value:.{max(2 - math.floor(math.log10(value or 1)), 0)}f}"
