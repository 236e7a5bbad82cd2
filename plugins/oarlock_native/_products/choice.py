"""Whether a pruned weight runs on the sparse kernel or the dense one, which is settled by timing both.

The two add the same products in the same order, so with finite inputs the choice never changes a result.
"""

from __future__ import annotations

import abc
import os
import time
from typing import TYPE_CHECKING

import attrs
import numpy as np

from oarlock.extension import find_pattern
from oarlock_native._builder import THREAD_SCRATCH_BYTES
from oarlock_native._commands import Commands
from oarlock_native._kernels.sparse_layout import Layout
from oarlock_native._memory import address_of, aligned_bytes
from oarlock_native._products.dense import dense_launch
from oarlock_native._products.operands import Constant, Offsets
from oarlock_native._products.sparse import sparse_launches
from oarlock_native._steps.loops import StepWithEpilogue

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping

    from oarlock.extension import Group, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering
    from oarlock_native._products.operands import Product

_TRIALS = 3
_TRIAL_SIZES = {"rows": 128, "depth": 512, "columns": 256}  # more than this takes time in proportion
_MARGIN = 0.9  # dense must win clearly: a trial is noisy
_CACHE_BYTES, _BYTES_A_SECOND = 16 << 20, 10e9  # roughly, for one core
_dense_wins: dict[Hashable, bool] = {}


def sparse_layout(weight: Storage, axis: int) -> Layout | None:
    pattern = find_pattern(weight, axis)
    if pattern is None or 2 * pattern.keep > pattern.m:  # with more than half kept, dense is as fast
        return None
    layout = Layout(pattern.keep, pattern.m)
    return layout if layout.groups else None


class SparseOrDense(StepWithEpilogue):
    """A step that multiplies by a weight which may be pruned."""

    def __init__(self, group: Group, mutable: frozenset[Value]) -> None:
        super().__init__(group, mutable)
        self._dense_at: set[int] = set()

    @abc.abstractmethod
    def layout(self, state: Mapping[Value, Storage]) -> Layout | None:
        """The weight's pattern, if the sparse kernels can use it."""

    def label(self, state: Mapping[Value, Storage]) -> str:
        if (layout := self.layout(state)) is None:
            return f"dense {self.kind}"
        sizes = ", ".join(map(str, sorted(self._dense_at)))
        return f"sparse {layout.keep}:{layout.m} {self.kind}" + (f" (dense at {sizes} rows)" if sizes else "")

    def multiply(self, lowering: Lowering, product: Product) -> list[Launch]:
        layout = self.layout(lowering.state)
        if (
            layout
            and not os.environ.get("OARLOCK_ALWAYS_SPARSE")
            and _dense_is_faster(lowering, product, layout)
        ):
            self._dense_at.add(product.rows)
            return [dense_launch(lowering, product, in_order=True)]
        return _launches(lowering, product, layout)


def _launches(lowering: Lowering, product: Product, layout: Layout | None) -> list[Launch]:
    return [dense_launch(lowering, product)] if layout is None else sparse_launches(lowering, product, layout)


def _dense_is_faster(lowering: Lowering, product: Product, layout: Layout) -> bool:
    rows, depth, columns = (min(getattr(product, name), most) for name, most in _TRIAL_SIZES.items())
    # A trial finds its weight in the cache. In a model too large for that, each run reads it from memory.
    is_large = sum(storage.array.nbytes for storage in lowering.state.values()) > _CACHE_BYTES
    reading = 4 * depth * columns / _BYTES_A_SECOND if is_large else 0
    is_constant, run = (
        isinstance(product.right, Constant),
        product.offsets and min(product.offsets.run, depth),
    )
    key = (lowering.target, layout, rows, depth, columns, product.flip_right, is_constant, run, is_large)
    if key not in _dense_wins:
        small = attrs.evolve(product, rows=rows, depth=depth, columns=columns, bias=None, epilogue=None)
        if run:
            depth -= depth % run
            small = attrs.evolve(
                small, depth=depth, offsets=Offsets(np.arange(rows) * depth, np.arange(depth), run)
            )
        sparse, dense = _least_times([_Trial(lowering, small, one) for one in (layout, None)])
        _dense_wins[key] = dense + reading < _MARGIN * (sparse + reading * layout.keep / layout.m)
    return _dense_wins[key]


class _Trial:
    """A product of zeros on one thread, whose own clock other processes do not disturb."""

    def __init__(self, lowering: Lowering, product: Product, layout: Layout | None) -> None:
        own = attrs.evolve(lowering, threads=1, temporary_bytes=THREAD_SCRATCH_BYTES, is_trial=True)
        rows, depth, columns = product.rows, product.depth, product.columns
        left, right, result = (
            own.temporary(4 * size) for size in (rows * depth, depth * columns, rows * columns)
        )
        product = attrs.evolve(
            product,
            left=left,
            right=product.right if isinstance(product.right, Constant) else right,
            result=result,
        )
        self._commands = Commands([_launches(own, product, layout)])
        self._memory = aligned_bytes(own.temporary_bytes)
        self._memory[:] = 0
        for buffer in self._commands.places:
            self._commands.point(buffer, address_of(self._memory) + buffer.offset)

    def seconds(self) -> float:
        start = time.thread_time()
        self._commands.run(0, len(self._commands.words), address_of(self._memory))
        return time.thread_time() - start


def _least_times(trials: list[_Trial]) -> list[float]:
    turns = [[trial.seconds() for trial in trials] for _ in range(_TRIALS)]
    return [min(times) for times in zip(*turns, strict=True)]
