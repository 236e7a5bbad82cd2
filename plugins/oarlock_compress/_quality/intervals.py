"""95% confidence intervals."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

Z = 1.96
_RESAMPLES = 400
_LEAST_DESIGN_EFFECT = 2  # a sample's choices tend to change together, even if few are seen to


def student(count: int) -> float:
    """The t distribution's 97.5th percentile for the mean of `count` values."""
    degrees = count - 1
    return {0: math.inf, 1: 12.71, 2: 4.30}.get(degrees) or Z + 2.37 / degrees + 3.8 / degrees**2


def wilson(share: float, count: float) -> tuple[float, float]:
    spread = Z * math.sqrt(share * (1 - share) / count + (Z / count / 2) ** 2)
    centre, scale = share + Z**2 / count / 2, 1 + Z**2 / count
    return max((centre - spread) / scale, 0), min((centre + spread) / scale, 1)


def of_share(events: NDArray[Any], trials: NDArray[Any]) -> tuple[float, float]:
    """Wilson's, for each sample's events among its trials. Those of one sample are not independent."""
    total = trials.sum()
    share = events.sum() / total
    variance = np.square(events - share * trials).sum()
    effect = max(variance / (total * share * (1 - share) or 1), _LEAST_DESIGN_EFFECT)
    return wilson(float(share), float(min(max(total / effect, len(trials)), total)))


def bootstrap(statistic: Callable[[NDArray[Any]], float], rows: NDArray[Any]) -> tuple[float, float]:
    """By percentiles, widened as Student's t is for few rows."""
    random, count, estimate = np.random.default_rng(0), len(rows), statistic(rows)
    if count < 2 or not math.isfinite(estimate):
        return -math.inf, math.inf
    draws = [statistic(rows[random.integers(count, size=count)]) for _ in range(_RESAMPLES)]
    low, high = np.percentile(np.nan_to_num(draws, nan=estimate), [2.5, 97.5])
    widening = student(count) / Z * math.sqrt(count / (count - 1))
    return estimate - max(estimate - low, 0) * widening, estimate + max(high - estimate, 0) * widening
