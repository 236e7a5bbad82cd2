"""The drift to expect of a model, from its smooth measure and the models that have been measured."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from oarlock_compress._options import SLACK

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_compress._outcome import Figure
    from oarlock_compress._quality.judge import Measurement

_UNKNOWN_POWER = 0.75, 0.25  # and how far off that may be
_KNOWN_POWER_ERROR = 0.08
_LEAST_AIM, _GREATEST_AIM = 0.4, 0.95  # of the budget
_MARGIN = 0.25  # of an interval's upper half, so that most models that are aimed at are confirmed
_TIMID = 0.7  # of the budget; an aim below it is worth a word
_AMPLE = 0.4  # the upper half, as a share of the budget, at which more samples would add little


def is_confirmed(measured: Measurement, budget: float) -> bool:
    return measured.worst <= budget and (measured.drift.high or 0) <= SLACK * budget


def samples_to_confirm(drift: Figure, budget: float) -> int | None:
    """About how many held-out samples would confirm this drift, if any number would."""
    if drift.high is None or not (drift.value <= budget and math.isfinite(drift.high)):
        return None
    ratio = max((drift.high - drift.value) / (SLACK * budget - drift.value), 1.1)
    # A bound on what was never seen falls with the count, and not its root. Leave room to see a few.
    return _rounded(drift.samples * ratio * (ratio if drift.value else 2.5))


def budget_to_confirm(drift: Figure) -> float:
    """A little over the least, so that it still does once it is rounded."""
    return 1.05 * max(drift.value, (drift.high or 0) / SLACK)


def _rounded(count: float) -> int:
    return int(float(f"{count * 1.05:.2g}"))


class Forecast:
    """The drift is taken to grow as a power of the smooth measure.

    Each measured model gives an estimate, which counts by its sampling error and by how far it is stretched.
    A few changed choices thus borrow strength from models that change many.
    """

    def __init__(self, budget: float, power: float | None, held_out: int) -> None:
        self._budget, self._held_out = budget, held_out
        self._power, self._power_error = _UNKNOWN_POWER if power is None else (power, _KNOWN_POWER_ERROR)
        self._points: list[Measurement] = []

    def add(self, measured: Measurement) -> None:
        if 0 < measured.smooth < math.inf and math.isfinite(measured.drift.high or 0):
            self._points.append(measured)

    def drift(self, smooth: NDArray[np.float64]) -> NDArray[np.float64]:
        if not self._points:
            return smooth
        own, value, low, high = np.array(
            [[one.smooth, one.worst, one.drift.low, one.drift.high] for one in self._points]
        ).T[..., None]
        centre = np.maximum(value + np.maximum(low + high - 2 * value, 0) / 8, 0)  # none seen is not none
        stretch = np.log(np.maximum(smooth, 1e-30) / own)
        factor = np.exp(self._power * stretch)
        variance = factor**2 * (((high - low) / 4) ** 2 + (self._power_error * stretch * centre) ** 2 + 1e-30)
        drift: NDArray[np.float64] = (centre * factor / variance).sum(0) / (1 / variance).sum(0)
        return drift

    def _spread(self, drift: float) -> float:
        """The upper half of the held-out samples' interval at this drift. It grows as the drift's root."""
        if not self._points:
            return 0
        near = min(self._points, key=lambda one: abs(one.worst - drift)).drift
        spread = ((near.high or 0) - near.value) * math.sqrt(near.samples / self._held_out)
        return spread * math.sqrt(drift / max(near.value, drift))

    def aim(self) -> float:
        """The greatest drift that the held-out samples are likely to confirm."""
        budget = self._budget
        for aim in np.linspace(_GREATEST_AIM * budget, _LEAST_AIM * budget, 12).tolist():
            spread = self._spread(aim)
            if aim + _MARGIN * spread <= min(budget, SLACK * budget - spread):
                break
        return float(aim)

    def ample_samples(self) -> int | None:
        """About how many held-out samples would let nearly the whole budget be used, if there are too few."""
        ratio = self._spread(self._budget) / (_AMPLE * self._budget)
        return (
            _rounded(self._held_out * ratio**2) if self.aim() < _TIMID * self._budget and ratio > 1 else None
        )
