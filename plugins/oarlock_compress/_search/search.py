"""The search for the fastest model within a budget.

It chooses on the validation samples. The held-out ones only ever answer yes or no.
"""

from __future__ import annotations

import gc
import itertools
import math
from typing import TYPE_CHECKING

import attrs
import numpy as np

from oarlock_compress import _timing
from oarlock_compress._options import SLACK
from oarlock_compress._outcome import Point
from oarlock_compress._recipes import INT8, Calibration
from oarlock_compress._search.forecast import Forecast, budget_to_confirm, is_confirmed, samples_to_confirm
from oarlock_compress._search.harm import measure_harm
from oarlock_compress._search.ladder import Ladder
from oarlock_compress._search.layer_times import FLOAT, measure_times
from oarlock_compress._search.recovery import recovered

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock_compress._outcome import Figure
    from oarlock_compress._samples.batching import Arrays
    from oarlock_compress._samples.sets import SampleSet
    from oarlock_compress._search.context import Context
    from oarlock_quant.quantizing import Fit, Matrix

    Fits = dict[Matrix, Fit]
    Alternatives = Mapping[Matrix, Mapping[str, Fit]]

_DRAFTING, _PROBING, _FITTING = 0.14, 0.025, 0.2  # shares of the whole time
_PROBED_BATCHES = 3, 48  # at least, and at most
_FITTING_GAIN, _RECOVERY_GAIN = 2.5, 1.6  # by how much each may be hoped to cut the smooth measure
_LOOKS, _ATTEMPTS, _RETREAT = 3, 3, 0.65
NOVELTY = 0.15  # how far samples are perturbed, to be like new ones
_SAME_TIME = 0.01
_WORTH_OFFERING = 1.08
_FASTER = 1.03  # less may be noise


@attrs.define
class _Family:
    """The models that one set of fits makes. `smooth` has the rungs that were measured."""

    ladder: Ladder[Matrix]
    fits: Alternatives
    is_recovered: bool = False
    smooth: dict[int, float] = attrs.field(factory=dict)

    def at(self, rung: int) -> Fits:
        return {matrix: self.fits[matrix][name] for matrix, name in self.ladder.recipes(rung).items()}

    def expected(self) -> NDArray[np.float64]:
        """Every rung's smooth measure: its harm, corrected as at the nearest measured rungs."""
        harms = np.array(self.ladder.harms)
        rungs = sorted(rung for rung, one in self.smooth.items() if 0 < one < math.inf)
        errors = np.log([self.smooth[rung] / harms[rung] for rung in rungs])
        expected: NDArray[np.float64] = harms * np.exp(
            np.interp(np.log(harms), np.log(harms[rungs]), errors) if rungs else 0
        )
        expected[
            min((rung for rung, one in self.smooth.items() if one == math.inf), default=len(harms)) :
        ] = 1e30
        return expected


class Search:
    """
    Attributes:
        best: The fastest model that is confirmed so far.
    """

    def __init__(
        self, context: Context, held_out: SampleSet, workload: Sequence[Sequence[Arrays]], budget: float
    ) -> None:
        self._context, self._held_out, self._workload, self._budget = context, held_out, workload, budget
        self._forecast = Forecast(
            budget, getattr(context.judge.gauges[0].metric, "power", None), len(held_out)
        )
        self.best: Fits | None = None
        self._tried: list[Point] = []
        self._best_time = self._best_smooth = math.inf
        self._refused: list[Figure] = []
        self._confirming_seconds = 0.0
        self._was_slower = False
        self._drafted: _Family | None = None

    def run(self) -> None:
        context, choices, total = self._context, self._context.choices, self._context.clock.total
        keeps = context.judge.keeps(self._held_out)
        self._confirming_seconds = len(self._held_out) * context.sample_seconds * (0.5 if keeps else 2)
        if keeps and self._confirming_seconds < 0.05 * total:
            # Something to write, should the job be cut short.
            plain = choices.fit(choices.allowed([INT8]), Calibration(), lambda *_: None, is_draft=True)
            caveat = "rounded without samples"
            self._confirm({one: attrs.evolve(own[INT8], caveat=caveat) for one, own in plain.items()}, 1)
            del plain
        seconds = min(_DRAFTING * total, (context.clock.free - self._confirming_seconds) / 2)
        drafts = context.fit("drafting", choices.allowed(choices.recipes), seconds, is_draft=True)
        if context.clock.free < 6 * self._confirming_seconds:
            self._confirm({matrix: own[INT8] for matrix, own in drafts.items() if INT8 in own}, 0.99)
            context.note("There was no time to search; allow more minutes.")
            return
        context.forget()
        context.progress("timing layers", 0, 1)
        self._times, self._whole = measure_times(choices.layers, drafts, self._workload)
        context.progress("probing layers", 0, 1)
        self._harms = measure_harm(choices.layers, drafts, context.judge, self._probed())
        gc.collect()  # a Program's cycles hold its plan's memory
        family = self._drafted = self._family(drafts)
        del drafts
        self._was_slower |= not family.ladder.top
        if self.best is not None:
            self._best_time = self._time_of(self.best)
        if family.ladder.top:
            self._settle(family)
            self._try_int8(family)
            self._improve(family)

    def _try_int8(self, family: _Family) -> None:
        """Where few samples make the search timid, they may still confirm int8 throughout."""
        fits = {matrix: own[INT8] for matrix, own in family.fits.items() if INT8 in own}
        time = self._time_of(fits)
        if time < self._best_time * (1 - _SAME_TIME) and self._context.clock.free > self._confirming_seconds:
            self._confirm(fits, time)

    def _probed(self) -> Iterator[Arrays]:
        context, (fewest, most) = self._context, _PROBED_BATCHES
        random, deadline = np.random.default_rng(0), math.inf
        epochs = (context.epoch(random, NOVELTY) for _ in range(most))
        for count, batch in enumerate(itertools.islice(itertools.chain.from_iterable(epochs), most), 1):
            yield batch
            deadline = min(deadline, context.clock.elapsed + _PROBING * context.clock.total)
            if context.clock.free < 0 or (count >= fewest and context.clock.elapsed > deadline):
                return

    def _family(self, fits: Alternatives, is_recovered: bool = False) -> _Family:
        harms = {matrix: {name: self._harms[matrix][name] for name in own} for matrix, own in fits.items()}
        return _Family(Ladder(self._times, harms, self._whole), fits, is_recovered)

    def _time_of(self, fits: Fits) -> float:
        savings = (self._times[one][FLOAT] - self._times[one][fit.recipe] for one, fit in fits.items())
        return 1 - sum(savings) / self._whole

    def _improve(self, drafted: _Family) -> None:
        """Prune past the budget, fit that with care, recover it, and undo what is still too much."""
        context, choices = self._context, self._context.choices
        hoped = drafted.at(self._highest(drafted, self._forecast.aim(), _FITTING_GAIN * _RECOVERY_GAIN))
        if not (pruned := choices.pruned(hoped)):
            return
        if (
            seconds := min(
                _FITTING * context.clock.total, (context.clock.free - self._settling_seconds()) / 2
            )
        ) <= 0:
            context.note("There was no time to refit or recover the pruned layers; allow more minutes.")
            return
        plain = {
            matrix: {name: fit for name, fit in own.items() if not choices.recipes[name].prunes}
            for matrix, own in drafted.fits.items()
        }
        drafted.fits = {}

        def family_of(fits: Fits, is_recovered: bool) -> _Family:
            own = {matrix: {fits[matrix].recipe: fits[matrix]} for matrix in choices.pruned(fits)}
            return self._family(
                {matrix: one | own.get(matrix, {}) for matrix, one in plain.items()}, is_recovered
            )

        wanted = {
            one: {hoped[one].recipe: choices.recipes[hoped[one].recipe]}
            for one in choices.layers.matrices
            if one in pruned
        }
        for matrix, own in context.fit("pruning", wanted, seconds).items():
            hoped[matrix] = own.get(hoped[matrix].recipe, hoped[matrix])
        self._settle(fitted := family_of(hoped, False))
        hoped = fitted.at(self._highest(fitted, self._forecast.aim(), _RECOVERY_GAIN))
        if trained := recovered(
            context, hoped, context.clock.free - self._settling_seconds() - context.validating_seconds
        ):
            before = self.best
            self._settle(family_of(trained, True))
            if self.best is before or not choices.pruned(self.best or {}):
                context.note("That was not enough to confirm a faster model, so no layer here is recovered.")

    def _settling_seconds(self) -> float:
        return (
            _LOOKS * self._context.validating_seconds
            + 2 * self._confirming_seconds
            + _LOOKS * _timing.SECONDS
        )

    def _highest(self, family: _Family, aim: float, gain: float = 1) -> int:
        """The last rung that is expected to be within `aim`, once its smooth measure is cut by `gain`."""
        is_over = self._forecast.drift(family.expected() / gain) > aim
        return max(int(is_over.argmax()) - 1, 0) if is_over.any() else family.ladder.top

    def _settle(self, family: _Family) -> None:
        """Find the fastest rung that should be within the budget, and retreat until one is confirmed."""
        context, times, rung = self._context, family.ladder.times, family.ladder.top
        for look in range(_LOOKS):
            if not rung or any(abs(times[rung] / times[one] - 1) < _SAME_TIME for one in family.smooth):
                break
            if context.clock.free < context.validating_seconds + self._confirming_seconds and family.smooth:
                break
            context.progress("searching", look, _LOOKS)
            self._forecast.add(measured := context.validate(family.at(rung)))
            family.smooth[rung] = measured.smooth
            self._tried.append(Point(1 / times[rung], measured.worst, family.is_recovered))
            rung = self._highest(family, self._forecast.aim())
        aim, smooth = self._forecast.aim(), family.expected()
        # Failing a faster one, a rung that is as fast as the best so far and closer to the original.
        equal = next((at for at, time in enumerate(times) if time < self._best_time * (1 + _SAME_TIME)), 0)
        equal *= smooth[equal] < self._best_smooth and self.best is not None
        for _ in range(_ATTEMPTS):
            rung = self._highest(family, aim)
            rung = rung if times[rung] < self._best_time * (1 - _SAME_TIME) else equal
            if not rung or (self.best is not None and context.clock.free < self._confirming_seconds):
                return
            if self._confirm(family.at(rung), times[rung], smooth[rung]) or rung == equal:
                return
            aim = _RETREAT * min(aim, float(self._forecast.drift(smooth)[rung]))

    def _confirm(self, fits: Fits, time: float, smooth: float = math.inf) -> bool:
        context, start = self._context, self._context.clock.elapsed
        context.progress("confirming", 0, 1)
        model = context.built(fits).model
        measured = context.judge.measure(model, self._held_out)
        if not (passes := is_confirmed(measured, self._budget)):
            self._refused.append(attrs.evolve(measured.drift, value=measured.worst))
        elif not (passes := _timing.speedup(context.choices.layers.model, model, self._workload) > _FASTER):
            self._was_slower = True
        else:
            self.best, self._best_time, self._best_smooth = fits, time, smooth
        self._confirming_seconds = context.clock.elapsed - start
        return passes

    def tried(self) -> list[Point]:
        """Every model that was measured on the validation samples, with its speed against the best."""
        return [attrs.evolve(one, speedup=one.speedup * self._best_time) for one in self._tried]

    def advice(self) -> list[str]:
        """What more samples, or a wider budget, would buy."""
        if (drafted := self._drafted) is None:
            return []
        speeds, lines, count = (
            min(self._best_time, 1) / np.array(drafted.ladder.times),
            [],
            len(self._held_out),
        )
        if speeds[-1] < _WORTH_OFFERING:
            return []
        if ample := self._forecast.ample_samples():
            lines.append(
                f"{count:,} held-out samples can confirm only a part of the budget; about "
                f"{ample - count:,} more would let nearly all of it be used."
            )
        drifts, offers = self._forecast.drift(drafted.expected()), []
        for rung in dict.fromkeys([int(np.argmax(speeds >= _WORTH_OFFERING)), drafted.ladder.top]):
            if self._budget < drifts[rung] < 1e9:
                offers.append(f"{speeds[rung]:.2f}x for a drift of about {drifts[rung]:.2g}")
        if offers:
            base = "this model" if self.best else "the original"
            lines.append(
                f"A wider budget would buy, against {base} and before recovery, {', or '.join(offers)}."
            )
        return lines

    def failure(self) -> ValueError:
        """Why there is no `best`."""
        budget, lines = self._budget, []
        if self._refused and not self._was_slower:
            drift = min(self._refused, key=lambda one: one.high or 0)
            lines.append(
                f"no faster model could be confirmed within the budget of {budget:g}. For the closest, the "
                f"{drift.name} is {drift}, and the interval must end within {SLACK} times the budget."
            )
            if needed := samples_to_confirm(drift, budget):
                lines.append(f"About {needed - drift.samples:,} more held-out samples would confirm it.")
            lines.append(f"A budget of {budget_to_confirm(drift):.2g} would admit it.")
        elif self._was_slower:
            lines.append(
                "no compressed form is faster than the original here, whatever the budget. Small layers gain "
                "nothing from int8, and its kernels need the `native` extra. A recipe compresses it anyway."
            )
        else:
            lines.append(f"no faster model was found within the budget of {budget:g}.")
        return ValueError(
            " ".join(["nothing was written, since", *lines, *self.advice(), *self._context.notes])
        )
