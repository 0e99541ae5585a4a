"""The plot of speed against error."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gemmsmith.bench.accuracy.contest import Row
from gemmsmith.bench.accuracy.entrants import OURS
from gemmsmith.bench.plot import save

_STYLES = {
    OURS: ("#d1495b", "o"),
    "cuBLAS": ("#2e7d32", "s"),
    "NumPy": ("#2e7d32", "s"),
    "PyTorch": ("#8d6e63", "x"),
    "Triton": ("#00798c", "^"),
    "JAX": ("#6a4c93", "D"),
}
_OTHER_STYLE = ("#555555", "+")
# As shares of the axes.
_LETTER_WIDTH, _LABEL_HEIGHT, _MARKER_RADIUS, _LABEL_GAP = 0.008, 0.034, 0.01, 0.015
_SMALLEST_ERROR = 1e-9


def draw(figure: Any, rows: Sequence[Row], title: str, path: Path) -> None:
    # A logarithmic axis has no place for an exact result.
    least = min([_SMALLEST_ERROR, *(row.error for row in rows if row.error > 0)])
    rows = [row._replace(error=max(row.error, least)) for row in rows if math.isfinite(row.error)]
    axes = figure.subplots()
    for library in dict.fromkeys(row.library for row in rows):
        colour, marker = _STYLES.get(library, _OTHER_STYLE)
        points = [(row.error, row.teraflops) for row in rows if row.library == library]
        size = 90 if library == OURS else 40
        axes.scatter(*zip(*points, strict=True), s=size, c=colour, marker=marker, label=library, zorder=3)
    axes.set(xscale="log", title=title, xlabel="relative error (left is better)", ylabel="TFLOP/s")
    axes.margins(x=0.14, y=0.08)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", framealpha=1)
    _label(axes, rows)
    save(figure, path)


def _label(axes: Any, rows: Sequence[Row]) -> None:
    """A label takes the nearest height at which it is clear of the markers and of earlier labels."""
    axes.autoscale_view()
    to_share = axes.transData + axes.transAxes.inverted()
    points = [to_share.transform((row.error, row.teraflops)) for row in rows]
    placed = [(x - _MARKER_RADIUS, x + _MARKER_RADIUS, y) for x, y in points]
    for row, (x, y) in zip(rows, points, strict=True):
        is_ours = row.library == OURS
        text = f'"{row.mode}"' if is_ours else f"{row.library} {row.mode}"
        start = x + _LABEL_GAP
        end = start + len(text) * _LETTER_WIDTH
        taken = [height for left, right, height in placed if left < end and start < right]
        heights = (y + sign * step * _LABEL_HEIGHT / 8 for step in itertools.count() for sign in (1, -1))
        height = next(h for h in heights if all(abs(h - other) >= _LABEL_HEIGHT for other in taken))
        placed.append((start, end, height))
        colour, _ = _STYLES.get(row.library, _OTHER_STYLE)
        style = {"size": 9, "weight": "bold" if is_ours else "normal", "color": colour}
        axes.text(start, height, text, transform=axes.transAxes, va="center", **style)
