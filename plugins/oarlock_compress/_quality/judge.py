"""Comparing a model with the original on a set of samples."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

import oarlock
from oarlock.extension.ops import is_float
from oarlock.extension.plugins import absent_plugins_hint, offers
from oarlock_compress._outcome import Agreement, Figure
from oarlock_compress._quality import intervals, smooth
from oarlock_compress._quality.callables import FunctionMetric
from oarlock_compress._quality.metrics import BUILT_IN, BY_KIND
from oarlock_compress._quality.outputs import KINDS, Output, find_outputs
from oarlock_compress._samples.batching import count_of, outputs_of
from oarlock_compress._samples.files import LABELS

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock_compress._samples.batching import Arrays, Batcher
    from oarlock_compress._samples.sets import SampleSet
    from oarlock_hookspecs import DriftMetric

_CACHED_BYTES = 1 << 27  # of the original's outputs, for each set


def find_metric(given: object) -> DriftMetric | None:
    """By its name, as it is, or from a function."""
    if isinstance(given, str):
        offered: dict[str, DriftMetric] = offers("oarlock_metrics")
        if given not in offered:
            hint = absent_plugins_hint("oarlock_metrics")
            raise ValueError(f"there is no metric {given!r}; choose from {list(offered)}.{hint}")
        return offered[given]
    if given is None or hasattr(given, "compare"):
        return given  # type: ignore[return-value]
    if not callable(given):
        raise TypeError(f"a metric is a name or a callable, not {type(given).__name__}")
    return FunctionMetric(given)


def figure_of(metric: DriftMetric, rows: NDArray[Any]) -> Figure:
    """The drift, with its interval."""
    own = getattr(metric, "interval", None)
    drift = float(metric.drift(rows))
    low, high = own(rows) if own and math.isfinite(drift) else intervals.bootstrap(metric.drift, rows)
    return Figure(metric.title, drift, float(low), float(high), len(rows), getattr(metric, "unit", ""))


@attrs.frozen(eq=False)
class Gauge:
    output: Output
    metric: DriftMetric


@attrs.frozen
class Measurement:
    """
    Attributes:
        drift: That of the output with the highest bound.
        worst: The greatest drift of any output.
    """

    drift: Figure
    worst: float
    smooth: float


class Judge:
    """
    Attributes:
        gauges: What a budget bounds: each output by its kind's metric, or those that the given metric suits.
    """

    def __init__(
        self, original: TranslatedLayer, batcher: Batcher, samples: Arrays, metric: DriftMetric | None
    ):
        self._original, self.batcher = original, batcher
        self._outputs = find_outputs(original, batcher, samples)
        self._cache: dict[SampleSet, list[list[NDArray[Any]]]] = defaultdict(list)
        self.gauges = [Gauge(one, BUILT_IN[BY_KIND[one.kind]]) for one in self._outputs]
        self._is_chosen = metric is not None
        if metric is not None:
            self.gauges = self._suited(metric, batcher.typical(samples, 1))

    def _suited(self, metric: DriftMetric, batch: Arrays) -> list[Gauge]:
        results, kind = outputs_of(self._original, batch), getattr(metric, "kind", None)
        if kind not in (None, *KINDS):
            raise ValueError(f"a metric's kind is one of {list(KINDS)}, not {kind!r}")
        refuse = getattr(metric, "refusal", lambda _: None)
        refusals = {one: refuse(self._parts(one, results[one.index], batch)[0]) for one in self._outputs}
        if not (suited := [one for one, refusal in refusals.items() if refusal is None]):
            reasons = "; ".join(f"{one.name}: {refusal}" for one, refusal in refusals.items())
            raise ValueError(f"no output has a {metric.title} ({reasons}); choose another metric")
        suited = [one for one in suited if one.kind == kind] or suited
        suited = suited[:1] if getattr(metric, "needs_labels", False) else suited
        return [Gauge(attrs.evolve(one, kind=kind or one.kind), metric) for one in suited]

    @property
    def smooth_outputs(self) -> list[Output]:
        """Those of the gauges that have gradients."""
        values = self._original.output_values()
        return [one.output for one in self.gauges if is_float(values[one.output.index].spec.dtype)]

    def try_out(self, samples: SampleSet) -> None:
        """So that labels or a metric that do not suit the model are refused before the work."""
        if self._is_chosen:
            few = samples.chosen(np.arange(min(len(samples), 8 * self.batcher.unit)))
            rows, _ = self._rows(None, few, self.gauges, [])
            del self._cache[few]
            for gauge in self.gauges:
                gauge.metric.drift(rows[gauge])

    def keeps(self, samples: SampleSet) -> bool:
        """Whether the original's outputs for them fit in memory, so that it runs only once."""
        batch = self.batcher.typical(samples.arrays, 1)
        results = outputs_of(self._original, batch)
        each = sum(results[one.index].nbytes for one in self._outputs) / count_of(batch)
        return each * count_of(samples.arrays) < _CACHED_BYTES

    def measure(
        self, model: TranslatedLayer | None, samples: SampleSet, *, smoothly: bool = False
    ) -> Measurement:
        """With `smoothly`, the smooth measure too. For outputs of integers, that is the drift itself.

        Without a model, the original is compared with itself.
        """
        rows, divergence = self._rows(model, samples, self.gauges, self.smooth_outputs if smoothly else [])
        figures = [self._named(one.output, figure_of(one.metric, rows[one])) for one in self.gauges]
        drift = max(figures, key=lambda one: _or_infinity(one.high))
        worst = max(_or_infinity(one.value) for one in figures)
        return Measurement(drift, worst, _or_infinity(divergence) if self.smooth_outputs else worst)

    def report(self, model: TranslatedLayer, samples: SampleSet) -> tuple[Measurement, list[Agreement]]:
        """With every figure that suits each output."""
        gauges, kinds = list(self.gauges), {one.output.index: one.output for one in self.gauges}
        outputs = [kinds.get(one.index, one) for one in self._outputs]
        for output in outputs:
            is_real = is_float(self._original.output_values()[output.index].spec.dtype)
            names = [
                BY_KIND[output.kind],
                *["top-choice"] * (output.kind == "tokens"),
                *["relative-error"] * is_real,
            ]
            used = [one.metric for one in gauges if one.output == output]
            gauges += [
                Gauge(output, BUILT_IN[one]) for one in dict.fromkeys(names) if BUILT_IN[one] not in used
            ]
        rows, _ = self._rows(model, samples, gauges, [])
        drifts = {one: figure_of(one.metric, rows[one]) for one in gauges}
        agreements = [
            _agreement(output, {one: rows[one] for one in gauges if one.output == output}, drifts)
            for output in outputs
        ]
        figures = [self._named(one.output, drifts[one]) for one in self.gauges]
        drift = max(figures, key=lambda one: _or_infinity(one.high))
        return Measurement(drift, max(_or_infinity(one.value) for one in figures), math.nan), agreements

    def _named(self, output: Output, figure: Figure) -> Figure:
        return (
            attrs.evolve(figure, name=f"{figure.name} in {output.name}") if len(self.gauges) > 1 else figure
        )

    def _rows(
        self,
        model: TranslatedLayer | None,
        samples: SampleSet,
        gauges: Sequence[Gauge],
        smoothed: Sequence[Output],
    ) -> tuple[dict[Gauge, NDArray[Any]], float]:
        """Each gauge's rows, with one for each labelled unit, and the mean divergence."""
        rows: dict[Gauge, list[tuple[int, NDArray[Any]]]] = {gauge: [] for gauge in gauges}
        total, count = 0.0, 0
        for positions, batch, originals in self._batches(samples):
            results = originals if model is None else outputs_of(model, batch)
            inputs = self.batcher.samples_in(batch, samples.labels_of(positions), LABELS)
            for gauge in gauges:
                before, after = (one[gauge.output.index] for one in (originals, results))
                after = after if after.shape == before.shape else _spoilt(before)
                pairs = zip(*(self._parts(gauge.output, one, batch) for one in (before, after)), strict=True)
                with np.errstate(all="ignore"):
                    rows[gauge] += [
                        (positions[at % len(positions)], np.ravel(gauge.metric.compare(old, new, inputs[at])))
                        for at, (old, new) in enumerate(pairs)
                    ]
            total += len(positions) * self._divergence(smoothed, results, originals, batch)
            count += len(positions)
        ordered = {
            one: np.stack([row for _, row in sorted(own, key=lambda pair: pair[0])])
            for one, own in rows.items()
        }
        for gauge, own in ordered.items():
            if getattr(gauge.metric, "needs_labels", False):
                ordered[gauge] = own.reshape(-1, samples.group * own.shape[1])
        return ordered, total / count

    def _divergence(
        self,
        outputs: Sequence[Output],
        results: list[NDArray[Any]],
        originals: list[NDArray[Any]],
        batch: Arrays,
    ) -> float:
        mask, total = self.batcher.mask, 0.0
        for output in outputs:
            pair = results[output.index], originals[output.index]
            if pair[0].shape != pair[1].shape:
                return math.inf
            real = oarlock.to_tensor(mask.real(batch), "float32") if mask and output.has_positions else None
            with np.errstate(all="ignore"):
                total += float(
                    smooth.divergence(output, oarlock.to_tensor(pair[0]), oarlock.to_tensor(pair[1]), real)
                )
        return total

    def _batches(self, samples: SampleSet) -> Iterator[tuple[NDArray[np.intp], Arrays, list[NDArray[Any]]]]:
        """With the original's outputs, of which as many are kept as fit."""
        cache, judged = self._cache[samples], {one.index for one in self._outputs}
        for number, (positions, batch) in enumerate(self.batcher.indexed(samples.arrays)):
            if number < len(cache):
                yield positions, batch, cache[number]
                continue
            results = outputs_of(self._original, batch)
            results = [one if index in judged else np.empty(0) for index, one in enumerate(results)]
            if (
                number == len(cache)
                and sum(one.nbytes for own in [*cache, results] for one in own) < _CACHED_BYTES
            ):
                cache.append(results)
            yield positions, batch, results

    def _parts(self, output: Output, result: NDArray[Any], batch: Arrays) -> list[NDArray[Any]]:
        """One for each sample, without its padding; or the whole, if it has no axis for samples."""
        if result.shape[:1] != (count_of(batch),):
            return [result]
        return [
            np.asarray(self.batcher.real_part(output.index, result, batch, at)) for at in range(len(result))
        ]


def _spoilt(original: NDArray[Any]) -> NDArray[Any]:
    """What stands for a result of another size than the original's: nothing in it is right."""
    return np.full_like(original, np.nan) if is_float(original.dtype) else ~original


def _or_infinity(number: float | None) -> float:
    return math.inf if number is None or math.isnan(number) else number


def _agreement(output: Output, rows: dict[Gauge, NDArray[Any]], drifts: dict[Gauge, Figure]) -> Agreement:
    figures, by_metric = [], {id(gauge.metric): gauge for gauge in rows}
    for gauge, own in rows.items():
        figures += [drifts[gauge], *getattr(gauge.metric, "figures", lambda _: [])(own)]
    choices, errors = (by_metric.get(id(BUILT_IN[name])) for name in ("top-choice", "relative-error"))
    each = [math.sqrt(part / whole) for part, whole in (rows[errors] if errors else []) if whole > 0]
    return Agreement(
        output.name,
        output.kind,
        drifts[errors].value if errors else None,
        1 - drifts[choices].value if choices else None,
        list(filter(math.isfinite, each)),
        figures,
    )
