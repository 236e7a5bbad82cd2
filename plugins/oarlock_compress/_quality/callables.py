"""A user's function as a metric."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_compress._quality import intervals
from oarlock_compress._samples.files import LABELS

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from numpy.typing import NDArray

_SWAPS = 32


class FunctionMetric:
    """`function(original, compressed)`, or with `labels` too, over many samples' outputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        name = getattr(function, "__name__", type(function).__name__)
        self.title = f"drift by {'the given function' if name == '<lambda>' else name}"
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # one that is built in
            parameters = []
        self.needs_labels = any(one.name == LABELS for one in parameters)

    def compare(
        self, original: NDArray[Any], compressed: NDArray[Any], sample: Mapping[str, NDArray[Any]], /
    ) -> NDArray[Any]:
        row = np.empty(3, object)
        row[0], row[1], row[2] = original.copy(), compressed.copy(), sample.get(LABELS)
        return row

    def drift(self, rows: NDArray[Any], /) -> float:
        samples = rows.reshape(-1, 3)
        labels = {LABELS: _stacked(rows[:, 2])} if self.needs_labels else {}
        try:
            return float(np.mean(self._function(_stacked(samples[:, 0]), _stacked(samples[:, 1]), **labels)))
        except Exception as error:
            error.add_note(
                "raised in the metric. It takes the original's outputs and the compressed model's, and "
                "`labels` if it names them, and gives a number that is 0 when nothing is lost"
            )
            raise

    def interval(self, rows: NDArray[Any]) -> tuple[float, float]:
        """The bootstrap cannot see events too rare for these samples, so a count gets Poisson's bound."""
        low, high = intervals.bootstrap(self.drift, rows)
        if (step := self._step(rows)) and math.isfinite(high):
            count = max(self.drift(rows) / step, 0)
            high = max(high, step * (count + intervals.Z**2 / 2 + intervals.Z * math.sqrt(count + 1)))
        return low, high

    def _step(self, rows: NDArray[Any]) -> float:
        """What one wrong answer adds, if the drift counts such answers; else 0."""
        random, drift, steps = np.random.default_rng(0), self.drift(rows), []
        for one, other in random.integers(len(rows), size=(_SWAPS, 2)):
            if rows[one, 1].shape == rows[other, 1].shape:
                swapped = rows.copy()
                swapped[one, 1] = rows[other, 1]
                steps.append(float(f"{abs(self.drift(swapped) - drift):.4g}"))
        is_count = len(set(steps)) <= max(len(steps) // 4, 1)
        return (max(steps, default=0) or 1 / len(rows)) if is_count else 0


def _stacked(arrays: NDArray[Any]) -> Any:
    """A list, if their shapes differ."""
    return np.stack(list(arrays)) if len({one.shape for one in arrays}) == 1 else list(arrays)
