"""The conformance suite for a metric."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from oarlock_compress.measuring import KINDS, figure_of, find_metric
from oarlock_pytest._suite import Suite

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_hookspecs import DriftMetric


class MetricSuite(Suite):
    """Inherit this in a test class, and set `metric`. Override `example` if it does not judge a classifier.

    Attributes:
        metric: What `--metric` calls it.
        noise: The deviation of a noise that, added to the outputs, gives a clear drift.
    """

    metric: ClassVar[str]
    noise: ClassVar[float] = 0.7

    def example(self, random: np.random.Generator) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        """One sample's output from a good model, and its inputs and labels."""
        label = np.array(random.integers(10))
        return (random.standard_normal(10) + 3 * (np.arange(10) == label)).astype("float32"), {
            "labels": label
        }

    @property
    def _metric(self) -> DriftMetric:
        found = find_metric(self.metric)
        assert found is not None
        return found

    def _rows(self, count: int, noise: float) -> NDArray[Any]:
        metric, random, rows = self._metric, np.random.default_rng(0), []
        for _ in range(count):
            output, sample = self.example(random)
            changed = (output + noise * random.standard_normal(output.shape)).astype(output.dtype)
            for array in (output, changed, *sample.values()):
                array.flags.writeable = False  # the original's outputs are used again
            rows.append(np.ravel(metric.compare(output, changed, sample)))
        assert len({row.shape for row in rows}) == 1, "every sample's row must have the same length"
        return np.stack(rows)

    def test_it_describes_itself(self) -> None:
        assert isinstance(self._metric.title, str)
        assert self._metric.title
        assert getattr(self._metric, "kind", None) in (None, *KINDS)
        output, _ = self.example(np.random.default_rng(0))
        assert getattr(self._metric, "refusal", lambda _: None)(output) is None

    def test_nothing_changed_is_no_drift(self) -> None:
        assert abs(self._metric.drift(self._rows(64, 0))) < 1e-6

    def test_more_noise_is_more_drift(self) -> None:
        small, large = (self._metric.drift(self._rows(512, share * self.noise)) for share in (0.5, 2))
        assert 0 < large > small

    def test_outputs_of_nan_are_not_within_a_budget(self) -> None:
        with np.errstate(all="ignore"):
            assert not self._metric.drift(self._rows(64, np.nan)) <= 0

    def test_the_order_and_the_number_of_rows_do_not_matter(self) -> None:
        rows = self._rows(128, self.noise)
        drifts = [self._metric.drift(one) for one in (rows, rows[::-1], np.concatenate([rows, rows]))]
        np.testing.assert_allclose(drifts, drifts[0], rtol=1e-4)

    def test_the_interval_covers_the_drift_on_new_samples(self) -> None:
        rows = self._rows(24 * 128, self.noise)
        figures, drift = (
            [figure_of(self._metric, part) for part in np.split(rows, 24)],
            self._metric.drift(rows),
        )
        ends = np.array([[one.low, one.value, one.high] for one in figures])
        assert (np.diff(ends) >= 0).all()
        assert ((ends[:, 0] <= drift) & (drift <= ends[:, 2])).sum() >= 19
