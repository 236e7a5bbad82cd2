"""Results as Markdown."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from results import Limit, Race, Section, Table

_ABSENT = "n/a"


def _figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_figure(seconds * scale)} {unit}"


def _amount(value: float, unit: str) -> str:
    return duration(value) if unit == "s" else f"{_figure(value)}{'' if unit == '×' else ' '}{unit}"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _grid(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(heads) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, rule, *rows))


def _time_cell(race: Race, name: str) -> str:
    if name not in race.seconds:
        return _ABSENT
    text = duration(race.seconds[name])
    return f"{text} ({race.seconds[name] / race.floors[name]:.1f}× floor)" if name in race.floors else text


def _target_cell(race: Race) -> str:
    if race.target is None or (speed := race.speed(race.target_rival)) is None:
        return _ABSENT
    against = f" {race.target_rival} (is {speed:.2f}×)" if race.target_rival else ""
    return f"{race.target:g}×{against}: {_verdict(speed >= race.target)}"


def _races(races: Sequence[Race]) -> str:
    names = list(dict.fromkeys(name for race in races for name in race.seconds))
    rows = [
        [
            race.work,
            *(_time_cell(race, name) for name in names),
            duration(race.floors[race.subject]),
            f"**{race.speed():.2f}×** {race.fastest_rival}" if race.fastest_rival else _ABSENT,
            _target_cell(race),
        ]
        for race in races
    ]
    return _grid(["Work", *names, "Floor", "Speed", "Target"], rows)


def _limit_cells(limit: Limit) -> list[str]:
    bound = _ABSENT
    if limit.at_most is not None:
        bound = f"{_amount(limit.at_most, limit.unit)}: {_verdict(limit.value <= limit.at_most)}"
    return [limit.what, _amount(limit.value, limit.unit), bound, limit.detail]


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 116, break_on_hyphens=False)


def _table(table: Table) -> str:
    parts = [f"### {table.title}", _paragraph(table.note)]
    if table.races:
        parts.append(_races(table.races))
    if table.limits:
        parts.append(_grid(["Work", "Measured", "At most", "Detail"], [*map(_limit_cells, table.limits)]))
    if table.mean_target and table.speeds:
        parts.append(
            f"Geometric mean **{table.mean_speed:.2f}×** (target {table.mean_target:g}×: "
            f"{_verdict(table.mean_speed >= table.mean_target)}); minimum {min(table.speeds.values()):.2f}×."
        )
    return "\n\n".join(parts)


def markdown(name: str, section: Section) -> str:
    parts = [f"## {name.capitalize()}", _paragraph(section.conditions), *map(_table, section.tables)]
    return "\n\n".join(parts) + "\n"


def page(sections: Mapping[str, Section]) -> str:
    heading = (
        "# Speed\n\n`make bench` writes this page. [Performance](performance.md) has the method, and the "
        "reasons for what is missed.\n"
    )
    return "\n".join([heading, *(markdown(name, section) for name, section in sections.items())])
