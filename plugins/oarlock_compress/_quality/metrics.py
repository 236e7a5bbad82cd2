"""The metrics that come with oarlock."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock.extension.ops import is_float
from oarlock_compress._outcome import Figure
from oarlock_compress._quality import intervals
from oarlock_compress._samples.files import LABELS
from oarlock_compress._samples.inputs import token_input

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from numpy.typing import NDArray

    from oarlock_hookspecs import DriftMetric

    Array = NDArray[Any]
    Sample = Mapping[str, Array]

_NEIGHBOURS, _MOST_SEARCHED = 10, 4096


def _figure(name: str, unit: str, statistic: Callable[[Array], float], rows: Array) -> Figure:
    return Figure(name, statistic(rows), *intervals.bootstrap(statistic, rows), len(rows), unit)


def _choices(output: Array) -> Array:
    """argmax would point at a NaN, which must not count as a choice."""
    if not is_float(output.dtype):
        return output
    return np.where(np.isnan(output).any(-1), -1, output.argmax(-1))


def _why_no_choices(output: Array) -> str | None:
    is_scalar = is_float(output.dtype) and (not output.ndim or output.shape[-1] < 2)
    return "it has fewer than two scores to choose from" if is_scalar else None


class TopChoice:
    title, unit, kind = "share of changed top choices", "%", "choices"
    power = 0.5  # of the smooth measure, with which the drift grows
    refusal = staticmethod(_why_no_choices)

    def compare(self, original: Array, compressed: Array, sample: Sample, /) -> Array:
        changed = _choices(original) != _choices(compressed)
        return np.array([np.sum(changed), np.size(changed)])

    def drift(self, rows: Array, /) -> float:
        return float(rows[:, ::2].sum() / (rows[:, 1::2].sum() or 1))

    def interval(self, rows: Array) -> tuple[float, float]:
        return intervals.of_share(rows[:, ::2].sum(1), np.maximum(rows[:, 1::2].sum(1), 1))


class Accuracy:
    """Labels of -100 are left out, as they are for a tagger's word pieces."""

    title, unit, kind, needs_labels = "loss of accuracy", "points", "choices", True
    refusal = staticmethod(_why_no_choices)

    def compare(self, original: Array, compressed: Array, sample: Sample, /) -> Array:
        labels, choices = sample[LABELS], [_choices(one) for one in (original, compressed)]
        classes = original.shape[-1] if is_float(original.dtype) else math.inf
        counted = labels != -100
        if (
            labels.size != choices[0].size
            or (counted & ((labels % 1 != 0) | (labels < 0) | (labels >= classes))).any()
        ):
            raise ValueError(
                f"accuracy needs a class from 0 to {classes - 1} for each of a sample's {choices[0].size} "
                f"choices, but a sample's labels are {np.array2string(labels, threshold=8)}"
            )
        return np.array([*(np.sum(one.ravel() == labels.ravel()) for one in choices), np.sum(counted)])

    def drift(self, rows: Array, /) -> float:
        if rows.shape[1] != 3:
            raise ValueError("accuracy needs a label for each sample, not for each pair")
        return float(100 * (rows[:, 0] - rows[:, 1]).sum() / (rows[:, 2].sum() or 1))

    def interval(self, rows: Array) -> tuple[float, float]:
        """Bonett and Price's for paired proportions, which allows for changes that no sample shows."""
        drift, total = self.drift(rows), rows[:, 2].sum() or 1
        squares = np.square(rows[:, 0] - rows[:, 1] - drift / 100 * rows[:, 2]).sum()
        spread = 100 * intervals.student(len(rows)) * math.sqrt(squares + 2) / total
        return drift - spread, drift + spread

    def figures(self, rows: Array) -> list[Figure]:
        counts = np.maximum(rows[:, 2], 1)
        return [
            Figure(name, float(own.sum() / counts.sum()), *intervals.of_share(own, counts), len(rows), "%")
            for name, own in (("accuracy before", rows[:, 0]), ("accuracy after", rows[:, 1]))
        ]


def _embedding(output: Array) -> Array:
    """Mean-pooled, and of length 1. Padding has been cut off already."""
    pooled = output.reshape(-1, output.shape[-1]).sum(0, dtype=np.float64)
    return np.asarray(pooled / (np.linalg.norm(pooled) or 1), np.float32)


class Cosine:
    title, unit, kind = "loss of mean cosine", "", "embedding"
    power = 1

    def refusal(self, output: Array) -> str | None:
        is_vector = is_float(output.dtype) and output.ndim in (1, 2) and output.shape[-1] > 1
        return None if is_vector else "it is not a vector of floats, or one for each position"

    def compare(self, original: Array, compressed: Array, sample: Sample, /) -> Array:
        before, after = _embedding(original), _embedding(compressed)
        distance = np.square(before - after).sum() / 2 if before.any() == after.any() else 1
        return np.concatenate([np.full(1, distance, np.float32), before, after])

    def drift(self, rows: Array, /) -> float:
        return float(rows[:, 0].mean(dtype=np.float64))

    def interval(self, rows: Array) -> tuple[float, float]:
        return intervals.bootstrap(self.drift, rows[:, :1])

    def figures(self, rows: Array) -> list[Figure]:
        count, (low, high) = len(rows), self.interval(rows)
        bound = f"under {1 - 0.05 ** (1 / count):.2%} of new samples are worse"
        found = [
            Figure("mean cosine", 1 - self.drift(rows), 1 - high, min(1 - low, 1), count, ""),
            Figure("worst cosine", float(1 - rows[:, 0].max()), None, None, count, "", bound),
        ]
        if count > 2 * _NEIGHBOURS:
            before, after = map(_neighbours, np.split(rows[:_MOST_SEARCHED, 1:], 2, axis=1))
            kept = (before[:, :, None] == after[:, None]).sum((1, 2)) / _NEIGHBOURS
            found.append(
                _figure(f"top-{_NEIGHBOURS} neighbour overlap", "%", lambda one: float(one.mean()), kept)
            )
        return found


def _neighbours(vectors: Array) -> Array:
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    return np.argpartition(similarities, -_NEIGHBOURS)[:, -_NEIGHBOURS:]


def _ranks(values: Array) -> Array:
    """Ties get their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (np.cumsum(counts) - counts / 2)[which]
    ranks -= ranks.mean()
    return ranks


def _spearman(scores: Array, labels: Array) -> float:
    first, second = _ranks(scores), _ranks(labels)
    value = 100 * first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1)
    return float(value) if np.isfinite(scores).all() else math.nan


class Spearman:
    """Of the labels with a score for each sample, or with the cosine of each pair's embeddings."""

    title, unit, needs_labels = "loss of Spearman correlation", "points", True

    def refusal(self, output: Array) -> str | None:
        is_score = is_float(output.dtype) and output.size == 1
        return None if is_score or Cosine().refusal(output) is None else "it is no score, and no embedding"

    def compare(self, original: Array, compressed: Array, sample: Sample, /) -> Array:
        if sample[LABELS].size != 1:
            raise ValueError("spearman needs one number as the label of each sample, or of each pair")
        values = [one.ravel() if one.size == 1 else _embedding(one) for one in (original, compressed)]
        return np.concatenate([[original.size > 1 and len(values[0])], sample[LABELS].ravel(), *values])

    def _scores(self, rows: Array) -> Array:
        """`[units, 3]`: the label, and the score before and after."""
        width = int(rows[0, 0])
        if rows.shape[1] != (2 * (2 + 2 * width) if width else 4):
            raise ValueError(
                "spearman needs one label for each two consecutive samples of an embedding model, or one for "
                "each sample of a model that gives a score"
            )
        if not width:
            return rows[:, 1:]
        first, second = np.split(rows, 2, axis=1)
        return np.column_stack([first[:, 1], (first * second)[:, 2:].reshape(len(rows), 2, -1).sum(2)])

    @staticmethod
    def _loss(scores: Array) -> float:
        return _spearman(scores[:, 1], scores[:, 0]) - _spearman(scores[:, 2], scores[:, 0])

    def drift(self, rows: Array, /) -> float:
        return self._loss(self._scores(rows))

    def interval(self, rows: Array) -> tuple[float, float]:
        return intervals.bootstrap(self._loss, self._scores(rows))

    def figures(self, rows: Array) -> list[Figure]:
        scores = self._scores(rows)
        return [
            _figure(f"Spearman {when}", "points", lambda one: _spearman(*one.T), scores[:, [column, 0]])
            for column, when in ((1, "before"), (2, "after"))
        ]


class Perplexity:
    title, unit, kind = "rise in perplexity", "%", "tokens"
    power = 1

    def refusal(self, output: Array) -> str | None:
        is_logits = is_float(output.dtype) and output.ndim == 2
        return None if is_logits else "it does not have a row of logits for each token"

    def compare(self, original: Array, compressed: Array, sample: Sample, /) -> Array:
        name = token_input({key: one[None] for key, one in sample.items() if key != LABELS})
        if (
            name is None
            or len(ids := sample[name]) != len(original)
            or ids.max(initial=0) >= original.shape[1]
        ):
            raise ValueError(
                "perplexity needs an input of token ids, and logits for them all at each position"
            )
        return np.array([*(_surprise(one[:-1], ids[1:]) for one in (original, compressed)), len(ids[1:])])

    def drift(self, rows: Array, /) -> float:
        return float(np.expm1((rows[:, 1] - rows[:, 0]).sum() / (rows[:, 2].sum() or 1)))

    def figures(self, rows: Array) -> list[Figure]:
        def perplexity(own: Array) -> float:
            return float(np.exp(own[:, 0].sum() / (own[:, 1].sum() or 1)))

        return [
            _figure(f"perplexity {when}", "", perplexity, rows[:, [column, 2]])
            for column, when in enumerate(("before", "after"))
        ]


def _surprise(logits: Array, ids: Array) -> float:
    """The sum of the tokens' negative log-likelihoods."""
    scores = oarlock.nn.functional.log_softmax(oarlock.to_tensor(logits, "float32"), -1)
    return -float(np.asarray(scores)[np.arange(len(ids)), ids].sum(dtype=np.float64))


class RelativeError:
    title, unit, kind = "relative error", "%", "values"
    power = 0.5

    def refusal(self, output: Array) -> str | None:
        return None if is_float(output.dtype) else "it holds no floats"

    def compare(self, original: Array, compressed: Array, sample: Sample, /) -> Array:
        finite = np.isfinite(original)  # a model may hide a score with -inf
        wanted, got = (
            np.where(finite, one, 0).astype(np.float32, copy=False) for one in (original, compressed)
        )
        return np.array([np.square(one).sum(dtype=np.float64) for one in (got - wanted, wanted)])

    def drift(self, rows: Array, /) -> float:
        difference, whole = rows[:, ::2].sum(), rows[:, 1::2].sum()
        return math.sqrt(difference / whole) if whole else difference and math.inf


BUILT_IN: dict[str, DriftMetric] = {
    "top-choice": TopChoice(),
    "cosine": Cosine(),
    "perplexity": Perplexity(),
    "relative-error": RelativeError(),
    "accuracy": Accuracy(),
    "spearman": Spearman(),
}
BY_KIND = {"choices": "top-choice", "embedding": "cosine", "tokens": "perplexity", "values": "relative-error"}
