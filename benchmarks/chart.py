"""The README's chart: oarlock's speed relative to the fastest peer on each workload."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from results import Table

# The background is transparent, so each colour has to show on white and on black.
_TEXT, _AHEAD, _BEHIND = "#768390", "#2f81f7", "#c9841a"
_STYLE = {
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "oarlock",  # the same results give the same file
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "text.color": _TEXT,
}


def _bars(table: Table) -> dict[str, float]:
    """Races with no floor are left out, as are those among oarlock's own runners."""
    if any(race.fastest_rival in race.floors or not race.floors for race in table.races):
        return {}
    if table.averaged and table.speeds():
        return {f"Geometric mean of {len(table.speeds())} shapes": table.mean_speed()}
    return table.speeds()


def _grouped_bars(table: Table) -> dict[str, float]:
    """The first subject and the last, which keeps the chart short."""
    ends = table.subjects[:1] + table.subjects[-1:] if table.speeds() else []
    return {f"{table.title}, {subject}": table.mean_speed(subject) for subject in ends}


def draw(tables: Iterable[Table], path: Path) -> None:
    """Writes nothing if no table has a peer."""
    groups: dict[str, dict[str, float]] = {}
    for table in tables:
        if bars := _grouped_bars(table) if table.group else _bars(table):
            groups.setdefault(table.group or table.title, {}).update(bars)
    lines = [line for title, bars in groups.items() for line in [(title, None), *bars.items()]]
    if not lines:
        return
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(7.5, 0.2 * (len(lines) + 2)))
        axes = figure.add_axes((0.4, 0, 0.6, 1))
        axes.set_axis_off()
        margin = axes.get_yaxis_transform()
        for y, (label, speed) in enumerate(lines):
            if speed is None:
                axes.text(-0.65, y, label, transform=margin, va="center", weight="bold")
                continue
            axes.text(-0.62, y, label, transform=margin, va="center")
            axes.barh(y, speed, 0.7, color=_AHEAD if speed >= 1 else _BEHIND)
            # A short bar's figure goes past the line, so that the line never crosses it.
            axes.annotate(
                f"{speed:.2f}×", (max(speed, 1), y), (4, 0), textcoords="offset points", va="center"
            )
        axes.vlines(1, 0.3, len(lines) - 0.3, _TEXT, linewidth=1)
        axes.text(1, len(lines) + 0.3, "1× = the fastest peer; longer is faster", ha="center", va="center")
        axes.set(xlim=(0, 1.15 * max(1.5, *(speed or 0 for _, speed in lines))), ylim=(len(lines) + 1, -1))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, transparent=True, metadata={"Date": None})
