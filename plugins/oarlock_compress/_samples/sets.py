"""Samples with their labels, and the sets that a job keeps apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock_compress._samples.batching import chosen, count_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_compress._samples.batching import Arrays


@attrs.frozen(eq=False)
class SampleSet:
    """`labels` has an entry for each unit: a sample, or a pair of consecutive ones."""

    arrays: Arrays
    labels: NDArray[Any] | None = None

    def __len__(self) -> int:
        """In units."""
        return count_of(self.arrays) // self.group

    @property
    def group(self) -> int:
        return 1 if self.labels is None or not len(self.labels) else count_of(self.arrays) // len(self.labels)

    def labels_of(self, positions: NDArray[np.intp]) -> NDArray[Any] | None:
        return None if self.labels is None else self.labels[positions // self.group]

    def chosen(self, units: NDArray[np.intp]) -> SampleSet:
        positions = (units[:, None] * self.group + np.arange(self.group)).ravel()
        return SampleSet(chosen(self.arrays, positions), None if self.labels is None else self.labels[units])

    def split(self, count: int) -> tuple[SampleSet, SampleSet]:
        """`count` units at random, and the others."""
        order = np.random.default_rng(0).permutation(len(self))
        return self.chosen(np.sort(order[:count])), self.chosen(np.sort(order[count:]))


@attrs.frozen
class Sets:
    """No sample is in two of them.

    Attributes:
        calibration: What weights are fitted to, and trained on.
        validation: What recipes and trained weights are chosen by.
        held_out: What confirms the choice, and what the report is about.
    """

    calibration: SampleSet | None
    validation: SampleSet | None
    held_out: SampleSet
