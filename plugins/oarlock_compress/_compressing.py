"""What `oarlock compress` does to a model: one recipe, perhaps with recovery, or the search."""

from __future__ import annotations

import math
import time
import warnings
from typing import TYPE_CHECKING

import attrs

from oarlock_compress import _peers, _timing
from oarlock_compress._options import DROP_IN_BUDGET, SLACK
from oarlock_compress._recipes import Calibration, Choices
from oarlock_compress._samples.batching import count_of, outputs_of
from oarlock_compress._samples.holding_out import Wanted
from oarlock_compress._samples.sets import SampleSet
from oarlock_compress._search.context import Context
from oarlock_compress._search.forecast import budget_to_confirm, samples_to_confirm
from oarlock_compress._search.recovery import recovered
from oarlock_compress._search.search import NOVELTY, Search

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.jit import TranslatedLayer
    from oarlock_compress._options import Job
    from oarlock_compress._outcome import Figure, Point, WeightRow
    from oarlock_compress._progress import Clock, Reporter
    from oarlock_compress._quality.judge import Judge
    from oarlock_compress._samples.holding_out import Samples
    from oarlock_compress._samples.sets import Sets
    from oarlock_quant.quantizing import Fit, Matrix

_CONFIRMING, _VALIDATING, _FITTING = 0.04, 0.015, 0.35  # shares of the time, for one pass of the original
_CHANGES = 8, 30  # changed choices that a budget allows in the held-out set: needed, and ample
_AMPLE, _AMPLE_LABELLED, _AMPLE_TOKENS = 1024, 8192, 8192
_FEWEST_CONFIRMING = 8
_WRITING, _PEERS = 25e-9, 60e-9  # seconds for each byte of the original's weights


@attrs.frozen(eq=False)
class Compressed:
    model: TranslatedLayer
    rows: list[WeightRow]
    fits: Mapping[Matrix, Fit] = attrs.field(factory=dict)
    notes: list[str] = attrs.field(factory=list)
    tried: list[Point] = attrs.field(factory=list)
    was_interrupted: bool = False
    perturbed_drift: Figure | None = None


def with_recipe(
    choices: Choices, recipe: str, calibration: Calibration, progress: Reporter, qdq: bool = False
) -> Compressed:
    """In one shot, with every sample."""
    progress("quantizing", 0, 1)
    fitted = choices.fit(
        choices.allowed([recipe]), calibration, lambda *count: progress("quantizing", *count), qdq=qdq
    )
    result = choices.layers.rewritten(fits := _firsts(fitted), qdq=qdq)
    return Compressed(result.model, choices.rows(fits, result), fits)


def _firsts(fitted: Mapping[Matrix, Mapping[str, Fit]]) -> dict[Matrix, Fit]:
    return {matrix: next(iter(own.values())) for matrix, own in fitted.items() if own}


def sample_seconds(model: TranslatedLayer, samples: Samples) -> float:
    batch = samples.batcher.typical(samples.example, 16)
    outputs_of(model, batch)
    start = time.perf_counter()
    outputs_of(model, batch)
    return (time.perf_counter() - start) / (1 if samples.batcher.takes_calls else count_of(batch))


def wanted_samples(job: Job, judge: Judge, samples: Samples, each: float, clock: Clock) -> Wanted | None:
    """As many as tell the drift well, if there is time for them. `each` is a sample's seconds."""
    if not (job.minutes or job.budget):
        return None
    kinds, budget, needed = {one.output.kind for one in judge.gauges}, job.budget or DROP_IN_BUDGET, 0
    if job.needs_labels:
        ample, needed = _AMPLE_LABELLED, math.ceil(50 * _CHANGES[0] / budget)
    elif "choices" in kinds:
        needed, ample = (math.ceil(count / budget) for count in _CHANGES)
    else:
        ample = math.ceil(_AMPLE_TOKENS / samples.positions) if kinds == {"tokens"} else _AMPLE
    ample = max(ample, 2 * _FEWEST_CONFIRMING if kinds == {"tokens"} else _AMPLE // 2)
    held_out = max(min(ample, _CONFIRMING * clock.total / each), min(needed, _AMPLE // 2), _FEWEST_CONFIRMING)
    validation = min(ample / (4 if kinds == {"tokens"} else 2), _VALIDATING * clock.total / each)
    return Wanted(int(held_out), math.ceil(validation) if job.minutes else 0, needed * bool(job.budget))


def in_time(
    job: Job, choices: Choices, judge: Judge, sets: Sets, each: float, clock: Clock, progress: Reporter
) -> Compressed:
    """The search, or a recipe with recovery. Ctrl-C ends either with the best model so far."""
    assert sets.calibration is not None
    assert sets.validation is not None
    validation, original = sets.validation, choices.layers.model
    if not job.needs_labels and any(one.output.kind == "choices" for one in judge.gauges):
        # A classifier is surer of the samples that it was trained on, and changes fewer choices there.
        validation = SampleSet(judge.batcher.perturbed(validation.arrays, NOVELTY))
    size = 4 * sum(math.prod(one.shape) for one in original.parameters())
    clock.reserved = 1 + size * _WRITING + 8 * _timing.SECONDS + 20 * each
    clock.reserved += count_of(sets.held_out.arrays) * each * (1 if judge.keeps(sets.held_out) else 3)
    if job.with_peers and _peers.is_installed():
        clock.reserved += min(3 + 6 * _timing.SECONDS + size * _PEERS, 0.08 * clock.total)
    context = Context(
        choices, judge, sets.calibration, validation, each, clock, progress, validation is not sets.validation
    )
    if job.options.recipe is not None:
        return _recovered_recipe(context, job.options.recipe)
    assert job.budget is not None
    _require_enough(judge, sets.held_out, job.budget)
    search = Search(
        context, sets.held_out, _timing.workload(original, judge.batcher, sets.calibration.arrays), job.budget
    )
    was_interrupted = False
    try:
        search.run()
    except KeyboardInterrupt:
        if search.best is None:
            warnings.warn("no model was confirmed yet, so nothing is written", stacklevel=2)
            raise
        was_interrupted = True
    if search.best is None:
        raise search.failure()
    return _finished(context, search.best, search.advice(), search.tried(), was_interrupted)


def _recovered_recipe(context: Context, recipe: str) -> Compressed:
    fits = _firsts(
        context.fit(
            "quantizing", context.choices.allowed([recipe]), _FITTING * min(context.clock.total, 1200)
        )
    )
    try:
        if context.choices.pruned(fits):
            context.validate(fits)
            fits = recovered(context, fits, context.clock.free - 2 * context.validating_seconds) or fits
        else:
            context.note("No layer is pruned, so there was nothing to recover.")
    except KeyboardInterrupt:
        return _finished(context, fits, [], [], True)
    return _finished(context, fits, [], [], False)


def _finished(
    context: Context, fits: dict[Matrix, Fit], advice: list[str], tried: list[Point], was_interrupted: bool
) -> Compressed:
    result = context.built(fits)
    notes = (
        ["It was interrupted, so this is the best model up to then."] * was_interrupted
        + context.notes
        + advice
    )
    perturbed = context.validate(fits).drift if context.is_perturbed and not was_interrupted else None
    rows = context.choices.rows(fits, result)
    return Compressed(result.model, rows, fits, notes, tried, was_interrupted, perturbed)


def _require_enough(judge: Judge, held_out: SampleSet, budget: float) -> None:
    """Refuse at once if the samples could not even confirm a model that changes nothing."""
    if len(held_out) < _FEWEST_CONFIRMING:
        raise ValueError(
            f"nothing was written, since {len(held_out)} held-out samples cannot confirm a budget; give "
            f"at least {3 * _FEWEST_CONFIRMING} samples, or cut long ones into pieces"
        )
    if not judge.keeps(held_out):
        return
    drift = judge.measure(None, held_out).drift
    if not abs(drift.value) < 1e-6:
        raise ValueError(
            f"the {drift.name} is {drift.value:g} for the original itself; a metric must be 0 when "
            "nothing has changed, and the original's outputs must be finite"
        )
    if (drift.high or 0) > SLACK * budget:
        more = (samples_to_confirm(drift, budget) or 0) - drift.samples
        raise ValueError(
            f"nothing was written, since {drift.samples:,} held-out samples cannot confirm a budget of "
            f"{budget:g}: even if none changes, the {drift.name} may be up to {drift.text(drift.high)} "
            f"on new data. Give about {more:,} more held-out samples, or a budget of at least "
            f"{budget_to_confirm(drift):.2g}"
        )
