"""Models from the original to the fastest, each one step on: the one that saves most time for its harm."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from oarlock_compress._search.layer_times import FLOAT

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

Layer = TypeVar("Layer")

_NOTICEABLE = 0.03  # of a layer's time; a smaller saving may be noise
_HARMLESS = 1e-30


class _Step(NamedTuple):
    recipe: str
    saving: float
    harm: float


class Ladder(Generic[Layer]):
    """Rung 0 is the original. If times and harms add up, no model is both faster and less harmed than a rung.

    Attributes:
        times: Of each rung, as a share of the original's.
        harms: Of each rung.
    """

    def __init__(
        self,
        times: Mapping[Layer, Mapping[str, float]],
        harms: Mapping[Layer, Mapping[str, float]],
        whole: float,
    ) -> None:
        steps = [(layer, step) for layer, own in harms.items() for step in _hull(times[layer], own)]
        self._steps = sorted(steps, key=lambda pair: pair[1].harm / pair[1].saving)
        self.times = [
            1 - one / whole for one in itertools.accumulate((s.saving for _, s in self._steps), initial=0.0)
        ]
        self.harms = list(itertools.accumulate((step.harm for _, step in self._steps), initial=_HARMLESS))

    @property
    def top(self) -> int:
        return len(self._steps)

    def recipes(self, rung: int) -> dict[Layer, str]:
        """Of the layers that do not stay floats."""
        return {layer: step.recipe for layer, step in self._steps[:rung]}


def _hull(times: Mapping[str, float], harms: Mapping[str, float]) -> Iterator[_Step]:
    """One layer's steps along the lower convex hull of its recipes."""
    time, harm, slope = times[FLOAT], 0.0, 0.0
    while faster := [name for name in harms if times[name] < time * (1 - _NOTICEABLE)]:
        steps = [_Step(name, time - times[name], harms[name] - harm) for name in faster]
        step = min(steps, key=lambda one: one.harm / one.saving)
        time, harm = times[step.recipe], harms[step.recipe]
        # A saving that was too small to notice can leave a dent, which must not reorder the steps.
        slope = max(step.harm / step.saving, slope * (1 + 1e-9))
        yield _Step(step.recipe, step.saving, slope * step.saving)
