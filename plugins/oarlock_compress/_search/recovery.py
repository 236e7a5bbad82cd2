"""Recovery for a given time, of which the result is kept only if it is better."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from oarlock_compress._samples.batching import count_of
from oarlock_compress._search.trainer import Trainer

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock_compress._search.context import Context
    from oarlock_quant.quantizing import Fit, Matrix

_MOST_EPOCHS, _FEWEST_STEPS = 60, 3000  # past both, more training gains next to nothing
_AUGMENTATION, _EPOCHS_TO_VARY = 0.3, 6
_REPORTS = 20


def recovered(context: Context, fits: Mapping[Matrix, Fit], seconds: float) -> dict[Matrix, Fit] | None:
    """`fits` after about `seconds` of training, or `None` with a note on why they are best left."""
    deadline, pruned = context.clock.elapsed + seconds, context.choices.pruned(fits)
    if not pruned:
        return None
    if seconds <= 0:
        context.note("There was no time for recovery; allow more minutes.")
        return None
    before = context.validate(fits).smooth
    context.forget()
    context.progress("recovering", 0, 100)
    trainer = Trainer(context.choices.layers, fits, pruned, context.judge)
    if not trainer.can_train:
        context.note("There was no recovery, since no gradient reaches the pruned layers.")
        return None
    seen = _train(context, trainer, deadline)
    trained = {**fits, **trainer.results(context.choices.recipes)}
    if not (after := context.validate(trained).smooth) < before:
        context.note(f"Recovery on {seen:,} samples did no better on the validation ones, and was dropped.")
        return None
    context.note(
        f"Recovery on {seen:,} samples cut the divergence on the validation ones by {1 - after / before:.0%}."
    )
    return trained


def _train(context: Context, trainer: Trainer, deadline: float) -> int:
    """How many samples it saw, counting repeats."""
    clock, samples, random = context.clock, context.calibration.arrays, np.random.default_rng(0)
    # Samples are varied as they repeat. A classifier's are from the start, since it is sure of most of them.
    first = _EPOCHS_TO_VARY if any(one.output.kind == "choices" for one in context.judge.gauges) else 0
    strengths = (_AUGMENTATION * min(epoch / _EPOCHS_TO_VARY, 1) for epoch in itertools.count(first))
    epochs = (context.epoch(random, strength) for strength in strengths)
    seen, done, start = 0, 0.0, math.nan
    for step, batch in enumerate(itertools.chain.from_iterable(epochs), 1):
        is_finite = trainer.step(batch, done)
        seen, start = seen + count_of(batch), clock.elapsed if step == 1 else start  # the first one compiles
        by_time = (clock.elapsed - start) / (deadline - start) if deadline > start else 1
        by_work = min(seen / (_MOST_EPOCHS * count_of(samples)), step / _FEWEST_STEPS)
        previous, done = done, max(by_time, by_work)
        if done >= 1 or not is_finite:
            break
        if int(done * _REPORTS) > int(previous * _REPORTS):
            context.progress("recovering", int(100 * done), 100)
    return seen
