"""What the search and recovery work with: the layers, the samples, the judge and the clock."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs

from oarlock_compress._recipes import Calibration

if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Mapping

    import numpy as np

    from oarlock_compress._progress import Clock, Reporter
    from oarlock_compress._quality.judge import Judge, Measurement
    from oarlock_compress._recipes import Choices
    from oarlock_compress._samples.batching import Arrays
    from oarlock_compress._samples.sets import SampleSet
    from oarlock_hookspecs import Recipe
    from oarlock_quant.quantizing import Fit, Matrix, Rewritten

# A calibration walk takes about as long as so many forward passes, and more for each layer that it corrects.
_WALKING_PASSES, _DRAFTING_PASSES, _CORRECTING_PASSES = 3, 3, 10
_SAMPLING_SHARE = 0.4  # of a walk's time; the rest goes to solving
_FEWEST_CALIBRATED, _MOST_CALIBRATED = 4, 2048


@attrs.define
class Context:
    """
    Attributes:
        sample_seconds: What the original takes for one sample.
        is_perturbed: Whether the validation samples are.
        validating_seconds: What making a model and validating it last took.
    """

    choices: Choices
    judge: Judge
    calibration: SampleSet
    validation: SampleSet
    sample_seconds: float
    clock: Clock
    progress: Reporter
    is_perturbed: bool
    notes: list[str] = attrs.field(factory=list)
    validating_seconds: float = 0
    _last: tuple[dict[Matrix, Fit], Rewritten, Measurement | None] | None = None

    def note(self, text: str) -> None:
        self.notes.append(text)

    def fit(
        self,
        activity: str,
        wanted: Mapping[Matrix, Mapping[str, Recipe]],
        seconds: float,
        *,
        is_draft: bool = False,
    ) -> dict[Matrix, dict[str, Fit]]:
        """On as many samples as suit `seconds`. Layers that a walk has not reached by twice that get none."""
        self._last, batcher = None, self.judge.batcher
        share = len(wanted) / len(self.choices.layers.matrices) if wanted else 0
        passes = _WALKING_PASSES + share * (_DRAFTING_PASSES if is_draft else _CORRECTING_PASSES)
        count = _SAMPLING_SHARE * seconds / (passes * self.sample_seconds)
        count = math.ceil(min(max(count, _FEWEST_CALIBRATED), _MOST_CALIBRATED) / batcher.unit) * batcher.unit
        deadline = self.clock.elapsed + min(2 * seconds, self.clock.free)

        def is_late(done: int, total: int) -> bool:
            self.progress(activity, done, total)
            return self.clock.elapsed > deadline

        self.progress(activity, 0, len(wanted))
        calibration = Calibration(
            batcher.batches(self.calibration.split(count)[0].arrays), batcher.mask or False
        )
        return self.choices.fit(wanted, calibration, is_late, is_draft=is_draft)

    def epoch(self, random: np.random.Generator, strength: float) -> Iterator[Arrays]:
        """Of batches for a backward pass. Any stretch of a text is a sample for a language model."""
        may_crop = all(one.output.kind == "tokens" for one in self.judge.gauges)
        return self.judge.batcher.shuffled(self.calibration.arrays, random, strength, may_crop)

    def built(self, fits: Mapping[Matrix, Fit]) -> Rewritten:
        """Only the latest model is kept."""
        if self._last is None or self._last[0] != fits:
            self._last = None
            self._last = dict(fits), self.choices.layers.rewritten(fits, tables=self.has_tables(fits)), None
        return self._last[1]

    def has_tables(self, changed: Collection[Matrix]) -> bool:
        """An int8 embedding saves no time, so it waits until most weights have left float32."""
        sizes = {matrix: math.prod(matrix.shape) for matrix in self.choices.layers.matrices}
        return 2 * sum(sizes[matrix] for matrix in changed) >= sum(sizes.values())

    def validate(self, fits: Mapping[Matrix, Fit]) -> Measurement:
        start, result = self.clock.elapsed, self.built(fits)
        assert self._last is not None
        if (measured := self._last[2]) is None:
            measured = self.judge.measure(result.model, self.validation, smoothly=True)
            self._last = self._last[0], result, measured
            self.validating_seconds = self.clock.elapsed - start
        return measured

    def forget(self) -> None:
        self._last = None
