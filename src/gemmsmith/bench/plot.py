"""Figures: making and saving one, and the plot of a run's speed-ups."""

from __future__ import annotations

import importlib
import io
import statistics
from pathlib import Path
from typing import Any

from gemmsmith.bench.results import Run
from gemmsmith.core.errors import ArgumentError, UnavailableError
from gemmsmith.runtime import files

_FASTER, _SLOWER = "#2e7d32", "#d1495b"
_TICKS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 50)
# In inches.
_MARGINS, _LINE = 1.3, 0.3


def new_figure(path: Path) -> Any:
    """Raises for whatever would keep the picture from being saved, before anything is measured."""
    try:
        figure = importlib.import_module("matplotlib.figure").Figure(figsize=(8, 5), layout="constrained")
    except ImportError:
        raise UnavailableError("drawing needs matplotlib: pip install 'gemmsmith[plot]'") from None
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes() or not path.parent.is_dir():
        raise ArgumentError(
            f"cannot save a picture as {path}: name a .png, .svg or .pdf in a folder that exists"
        )
    return figure


def save(figure: Any, path: Path) -> None:
    drawn = io.BytesIO()
    figure.savefig(drawn, format=path.suffix[1:].lower(), dpi=130)
    files.write(path, drawn.getvalue())


def draw_speedups(figure: Any, run: Run, path: Path) -> None:
    """A line for each group, with a dot for each row and a bar at their geometric mean.

    A run of one group gets a line for each row.
    """
    rows = [(row, speedup) for row in run.results if (speedup := row.speedup)]
    if not rows:
        raise ArgumentError("there is nothing to plot: no row was timed beside a peer")
    is_one_short_group = len({row.group for row, _ in rows}) == 1 and len(rows) * _LINE < 12
    lines: dict[str, list[float]] = {}
    for row, speedup in rows:
        lines.setdefault(row.workload if is_one_short_group else row.group, []).append(speedup)
    figure.set_figheight(_MARGINS + _LINE * len(lines))
    axes = figure.subplots()
    for place, speedups in enumerate(lines.values()):
        colours = [_SLOWER if round(x, 2) < 1 else _FASTER for x in speedups]
        axes.scatter(speedups, [place] * len(speedups), c=colours, s=24, alpha=0.6, linewidths=0, zorder=3)
        axes.scatter(statistics.geometric_mean(speedups), place, c="black", marker="|", s=160, zorder=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed-up over the fastest peer", ylim=(len(lines) - 0.5, -0.5))
    low, high = axes.get_xlim()
    ticks = [x for x in _TICKS if low <= x <= high]
    axes.set_xticks(ticks, [f"{x:g}x" for x in ticks])
    axes.minorticks_off()
    # Names come from a file, and a dollar sign in one is not mathematics.
    axes.set_yticks(range(len(lines)), list(lines), parse_math=False)
    axes.set_title(next(iter(run.machine.values()), ""), parse_math=False, fontsize=10)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    save(figure, path)
