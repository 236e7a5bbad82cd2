"""Whether a pruned weight runs on the sparse kernel or the dense one, which is settled by timing both.

The two add the same products in the same order, so the choice never changes a result.
"""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension import find_pattern
from oarlock_native._builder import THREAD_SCRATCH_BYTES
from oarlock_native._commands import Commands
from oarlock_native._kernels.sparse_layout import Layout
from oarlock_native._lowering import Temporary
from oarlock_native._memory import address_of, aligned_bytes

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    from oarlock.extension import Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering

    Build = Callable[[Lowering, Layout | None, bool], list[Launch]]

_TRIALS = 3
_MARGIN = 0.9  # dense must win clearly: a trial is noisy
_CACHE_BYTES, _BYTES_A_SECOND = 16 << 20, 10e9  # roughly, for one core
_dense_wins: dict[Hashable, bool] = {}


def sparse_layout(weight: Storage, axis: int) -> Layout | None:
    pattern = find_pattern(weight, axis)
    if pattern is None or 2 * pattern.keep > pattern.m:  # with more than half kept, dense is as fast
        return None
    layout = Layout(pattern.keep, pattern.m)
    return layout if layout.groups else None


@attrs.define
class SparseOrDense:
    """One step's choices. `unit` is what its sizes count."""

    kind: str
    unit: str
    weight: Value
    _dense_at: set[int] = attrs.field(factory=set)

    def label(self, layout: Layout | None) -> str:
        if layout is None:
            return f"dense {self.kind}"
        sizes = ", ".join(map(str, sorted(self._dense_at)))
        return f"sparse {layout.keep}:{layout.m} {self.kind}" + (
            f" (dense at {sizes} {self.unit})" if sizes else ""
        )

    def launches(
        self, lowering: Lowering, layout: Layout | None, key: Hashable, size: int, build: Build
    ) -> list[Launch]:
        """`build(lowering, layout, is_trial)`. Steps with one `key` share a choice."""
        if layout is not None and not os.environ.get("OARLOCK_ALWAYS_SPARSE"):
            reading = _reading_seconds(lowering, self.weight)
            key = (self.kind, key, layout, lowering.target, reading)
            if key not in _dense_wins:
                sparse, dense = _least_times([_Trial(lowering, one, build) for one in (layout, None)])
                _dense_wins[key] = dense + reading < _MARGIN * (sparse + reading * layout.keep / layout.m)
            if _dense_wins[key]:
                self._dense_at.add(size)
                layout = None
        return build(lowering, layout, False)


def _reading_seconds(lowering: Lowering, weight: Value) -> float:
    """A trial finds its weight in the cache. In a model too large for that, each run reads it from memory."""
    total = sum(storage.array.nbytes for storage in lowering.state.values())
    return float(lowering.state[weight].array.nbytes / _BYTES_A_SECOND) if total > _CACHE_BYTES else 0


class _Trial:
    """A step's launches, on zeros and on one thread, whose own clock other processes do not disturb."""

    def __init__(self, lowering: Lowering, layout: Layout | None, build: Build) -> None:
        own = attrs.evolve(lowering, threads=1, temporary_bytes=0, keeps_packings=False)
        self.commands = Commands([build(own, layout, True)])
        self.scratch, temporary = aligned_bytes(THREAD_SCRATCH_BYTES), aligned_bytes(own.temporary_bytes)
        self._buffers: list[Any] = [temporary]
        for buffer in self.commands.places:
            if isinstance(buffer, Temporary):
                self.commands.point(buffer, address_of(temporary) + buffer.offset)
            else:  # only the pages that the trial touches cost anything
                self._buffers.append(np.zeros(own.shape(buffer.spec.shape), buffer.spec.dtype))
                self.commands.point(buffer, address_of(self._buffers[-1]))


def _least_times(trials: list[_Trial]) -> list[float]:
    least = [float("inf")] * len(trials)
    for _ in range(_TRIALS):
        for index, trial in enumerate(trials):
            start = time.thread_time()
            trial.commands.run(0, address_of(trial.scratch))
            least[index] = min(least[index], time.thread_time() - start)
    return least
