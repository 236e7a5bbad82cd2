"""How long models take to answer."""

from __future__ import annotations

import statistics
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_compress._outcome import Timing

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock.jit import TranslatedLayer
    from oarlock_compress._samples.batching import Arrays, Batcher

SECONDS = 1.0  # for each runner and batch size
BATCHES = (1, 8)
_ROUNDS = 5
_CALLS = 1, 128  # different ones for each batch size: at least, and at most


def call_times(
    runners: Sequence[Callable[[Any], object]], feeds: Sequence[Any], seconds: float
) -> list[list[float]]:
    """Each runner's calls over about `seconds`, in whole passes. They take turns, to even out noise."""
    times: list[list[float]] = [[] for _ in runners]
    for run in runners:
        for feed in feeds:
            run(feed)  # which prepares its plan, and compiles what this shape needs
    for turn in range(1, _ROUNDS + 1):
        for run, own in zip(runners, times, strict=True):
            spent = sum(own)
            while spent < seconds * turn / _ROUNDS or len(own) < min(turn, 2) * len(feeds):
                for feed in feeds:
                    start = time.perf_counter()
                    run(feed)
                    own.append(time.perf_counter() - start)
                    spent += own[-1]
    return times


def latencies(
    models: Sequence[Callable[..., object]], inputs: Sequence[object], seconds: float = 0.5
) -> list[float]:
    """Median seconds for one call."""
    return list(
        map(
            statistics.median,
            call_times([lambda _, own=one: own(*inputs) for one in models], [None], seconds),
        )
    )


def timing(runner: str, times: Sequence[float]) -> Timing:
    median, slowest = np.percentile(times, [50, 99]).tolist()
    return Timing(runner, statistics.fmean(times), median, slowest, len(times))


def workload(model: TranslatedLayer, batcher: Batcher, samples: Arrays) -> list[list[Arrays]]:
    """Calls in the samples' own mix of shapes, at each batch size: as many as take a moment."""
    groups: dict[int, list[Arrays]] = {}
    for size in BATCHES:
        calls = batcher.as_they_come(samples, size, _CALLS[1])
        if (count := max(len(one) if one.ndim else 1 for one in calls[0].values())) not in groups:
            first = min(call_times([model.plan()], calls[:1], 0)[0])
            groups[count] = calls[: max(int(SECONDS / 2 / first), _CALLS[0])]
    return list(groups.values())


def speedup(original: TranslatedLayer, model: TranslatedLayer, groups: Sequence[Sequence[Arrays]]) -> float:
    """A quick look, on a part of each group: the geometric mean."""
    ratios = []
    for calls in groups:
        calls = calls[: len(calls) // 4 + 1]
        times = call_times([original.plan(), model.plan()], calls, SECONDS / 8)
        before, after = (np.reshape(own, (-1, len(calls))).min(0).sum() for own in times)
        ratios.append(before / after)
    return statistics.geometric_mean(ratios)
