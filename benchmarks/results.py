"""What the sections measure, and the JSON file that keeps it."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Race:
    """One workload: the median seconds of `subject`, of its rivals, and of runners shown beside them."""

    work: str
    subject: str
    seconds: dict[str, float]
    rivals: list[str]
    floors: dict[str, float]
    """For each of oarlock's runners."""
    target: float | None = None
    target_rival: str | None = None
    """Whom the target is set against, if not the fastest rival."""

    @property
    def fastest_rival(self) -> str | None:
        present = [name for name in self.rivals if name in self.seconds]
        return min(present, key=self.seconds.__getitem__, default=None)

    def speed(self, rival: str | None = None) -> float | None:
        """How many times as fast as `rival` the subject is; by default, as the fastest."""
        rival = rival or self.fastest_rival
        return self.seconds[rival] / self.seconds[self.subject] if rival in self.seconds else None


@dataclass
class Limit:
    """A figure that should not pass `at_most`."""

    what: str
    value: float
    unit: str
    at_most: float | None
    detail: str = ""


@dataclass
class Table:
    title: str
    note: str
    races: list[Race] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    mean_target: float | None = None
    """For the geometric mean of the races' speeds, which then stands for them in the chart."""

    @property
    def speeds(self) -> dict[str, float]:
        return {race.work: speed for race in self.races if (speed := race.speed())}

    @property
    def mean_speed(self) -> float:
        return statistics.geometric_mean(self.speeds.values())


@dataclass
class Section:
    conditions: str
    """Each section has its own, since it can be measured alone."""
    tables: list[Table]


def among(seconds: Mapping[str, float], names: Iterable[str]) -> dict[str, float]:
    return {name: seconds[name] for name in names if name in seconds}


def save(sections: Mapping[str, Section], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    plain = {name: asdict(section) for name, section in sections.items()}
    path.write_text(json.dumps(plain, indent=1, ensure_ascii=False) + "\n", "utf-8")


def load(path: Path) -> dict[str, Section]:
    def table(races: list[dict], limits: list[dict], **rest) -> Table:
        return Table(races=[Race(**r) for r in races], limits=[Limit(**each) for each in limits], **rest)

    plain = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return {
        name: Section(section["conditions"], [table(**each) for each in section["tables"]])
        for name, section in plain.items()
    }
