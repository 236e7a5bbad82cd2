"""Results as Markdown."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from results import Measurement, Race, Section, Table

_ABSENT = "n/a"
_HEADINGS = {"int8": "int8", "mixed": "Mixed precision, masks and dropout"}


def _figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_figure(seconds * scale)} {unit}"


def _amount(value: float, unit: str) -> str:
    return duration(value) if unit == "s" else f"{_figure(value)}{'' if unit == '×' else ' '}{unit}"


def _grid(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(heads) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, rule, *rows))


def _time_cell(race: Race, name: str) -> str:
    if name not in race.seconds:
        return _ABSENT
    text = duration(race.seconds[name])
    return f"{text} ({race.seconds[name] / race.floors[name]:.1f}× floor)" if name in race.floors else text


def _speed_cell(race: Race) -> str:
    if race.fastest_rival is None:
        return _ABSENT
    speeds = ", ".join(f"**{race.speed(subject=subject):.2f}×**" for subject in race.subjects)
    text = f"{speeds} {race.fastest_rival}"
    if race.also_against in race.seconds and race.also_against != race.fastest_rival:
        text += f"; {race.speed(race.also_against):.2f}× {race.also_against}"
    return text


def _races(races: Sequence[Race]) -> str:
    names = list(dict.fromkeys(name for race in races for name in race.seconds))
    has_floors = all(race.floors for race in races)
    rows = [
        [
            race.work,
            *(_time_cell(race, name) for name in names),
            *([duration(race.floors[race.subject])] if has_floors else []),
            _speed_cell(race),
        ]
        for race in races
    ]
    return _grid(["Work", *names, *["Floor"] * has_floors, "Speed"], rows)


def _measurements(measurements: Sequence[Measurement]) -> str:
    names = list(dict.fromkeys(name for each in measurements for name in each.beside))
    detailed = any(each.detail for each in measurements)
    rows = [
        [
            each.what,
            _amount(each.value, each.unit),
            *(_amount(each.beside[name], each.unit) if name in each.beside else _ABSENT for name in names),
            *([each.detail] if detailed else []),
        ]
        for each in measurements
    ]
    return _grid(["Work", "oarlock", *names, *(["Detail"] if detailed else [])], rows)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 116, break_on_hyphens=False)


def _means(table: Table) -> str:
    def mean(subject: str | None) -> str:
        return f"**{table.mean_speed(subject):.2f}×**; minimum {min(table.speeds(subject).values()):.2f}×."

    if len(table.subjects) == 1:
        return f"Geometric mean {mean(None)}"
    return "\n".join(f"- `{subject}`: geometric mean {mean(subject)}" for subject in table.subjects)


def _table(table: Table) -> str:
    parts = [f"### {table.title}", _paragraph(table.note)]
    if table.races:
        parts.append(_races(table.races))
    if table.measurements:
        parts.append(_measurements(table.measurements))
    if table.averaged and table.speeds():
        parts.append(_means(table))
    return "\n\n".join(parts)


def markdown(name: str, section: Section) -> str:
    heading = _HEADINGS.get(name, name.capitalize())
    parts = [f"## {heading}", _paragraph(section.conditions), *map(_table, section.tables)]
    return "\n\n".join(parts) + "\n"


def page(sections: Mapping[str, Section]) -> str:
    heading = (
        "# Speed\n\n`make bench` writes this page. [Performance](performance.md) describes the method.\n"
    )
    return "\n".join([heading, *(markdown(name, section) for name, section in sections.items())])
