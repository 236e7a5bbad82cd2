"""The outcome in one sentence."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_compress._options import DROP_IN_BUDGET
from oarlock_compress._search.forecast import is_confirmed

if TYPE_CHECKING:
    from oarlock_compress._outcome import Outcome
    from oarlock_compress._quality.judge import Measurement


def verdict(outcome: Outcome, measured: Measurement | None, has_usual_metric: bool) -> str:
    if outcome.speedup is None:
        speed = "was not timed"
    elif outcome.speedup < 1:
        speed = f"is slower than the original, at {outcome.speedup:.2f}x its speed"
    else:
        speed = f"is {outcome.speedup:.2f}x as fast as the original"
    if measured is None:
        return f"Quality not measured: {outcome.output} {speed}, but there were no samples to judge it by."
    if outcome.budget is not None:
        is_within = is_confirmed(measured, outcome.budget)
        lead = f"{'Within' if is_within else 'Not within'} the budget of {outcome.budget:g}"
    elif not has_usual_metric:
        lead = "No budget was set"
    elif is_confirmed(measured, DROP_IN_BUDGET):
        lead = "A drop-in replacement"
    elif not (measured.drift.low or 0) <= DROP_IN_BUDGET or not measured.worst < float("inf"):
        lead = "Not a drop-in replacement"
    else:
        lead = "Too few samples to call it a drop-in replacement"
    return f"{lead}: {outcome.output} {speed}, and the {measured.drift.name} is {measured.drift}."
