"""The work of `oarlock prune` and `compress`: change a model, write it, load that, and compare the two."""

from __future__ import annotations

import gc
import statistics
from typing import TYPE_CHECKING, Any

import attrs

from oarlock.extension.files import format_of, open_model
from oarlock_compress import _compressing, _latency, _peers, _timing
from oarlock_compress._compressing import Compressed
from oarlock_compress._models import weight_kernels
from oarlock_compress._options import SLACK
from oarlock_compress._outcome import Outcome
from oarlock_compress._pruning import pruned
from oarlock_compress._quality.judge import Judge
from oarlock_compress._recipes import Calibration, Choices
from oarlock_compress._report.verdict import verdict
from oarlock_compress._samples.batching import count_of
from oarlock_compress._samples.holding_out import Samples
from oarlock_compress._search.forecast import budget_to_confirm, is_confirmed, samples_to_confirm
from oarlock_quant.quantizing import require_floats

if TYPE_CHECKING:
    from pathlib import Path

    from oarlock.jit import TranslatedLayer
    from oarlock_compress._options import Job
    from oarlock_compress._outcome import Figure
    from oarlock_compress._progress import Clock, Reporter
    from oarlock_compress._samples.sets import Sets


def run(job: Job, clock: Clock, progress: Reporter) -> tuple[TranslatedLayer, Outcome]:
    progress("loading", 0, 1)
    original, judge, sets, each = job.source.load(), None, None, 0.0
    if job.output and job.output.exists() and job.source.file and job.output.samefile(job.source.file):
        raise ValueError(f"{job.output} is the model's own file; choose another name")
    require_floats(original)
    choices = None if job.options.pruned else Choices(original, job.options)
    if job.calibration is not None or job.held_out is not None:
        samples = Samples(
            original, job.calibration, job.held_out, job.mask_input, job.needs_labels, job.columns
        )
        judge, each = (
            Judge(original, samples.batcher, samples.example, job.metric),
            _compressing.sample_seconds(original, samples),
        )
        sets = samples.split(_compressing.wanted_samples(job, judge, samples, each, clock))
        judge.try_out(sets.held_out)
        del samples
    result = _changed(job, choices, judge, sets, each, clock, progress)
    if job.writes_folder and choices:
        note = "The folder holds these weights as floats, so only an .oarlock file runs them in int8."
        model = choices.layers.in_floats(result.fits, choices.pruned(result.fits))
        result = attrs.evolve(result, model=model, notes=[*result.notes, note])
    del choices
    result = attrs.evolve(result, fits={})
    if job.budget and (job.writes_folder or not job.options.searches) and judge and sets:
        _require_within(judge, result.model, sets, job.budget)
    if job.output is not None:
        progress("writing", 0, 1)
        writer: Any = job.source if job.writes_folder else format_of(job.output)
        writer.save(result.model, job.output)
        result = attrs.evolve(result, model=open_model(job.output).load())
    gc.collect()
    return result.model, _outcome(job, original, result, judge, sets, clock, progress)


def _stored_bytes(path: Path | None) -> int | None:
    if path is not None and path.is_dir():
        return sum(one.stat().st_size for one in path.rglob("*") if one.is_file())
    return None if path is None else format_of(path).stored_bytes(path)


def _changed(
    job: Job,
    choices: Choices | None,
    judge: Judge | None,
    sets: Sets | None,
    each: float,
    clock: Clock,
    progress: Reporter,
) -> Compressed:
    if choices and judge and sets and job.minutes:
        return _compressing.in_time(job, choices, judge, sets, each, clock, progress)
    calibration = Calibration()
    if judge and sets and sets.calibration is not None:
        calibration = Calibration(judge.batcher.batches(sets.calibration.arrays), judge.batcher.mask or False)
    if choices and job.options.recipe:
        return _compressing.with_recipe(choices, job.options.recipe, calibration, progress, job.writes_qdq)
    model = job.source.load()
    return Compressed(model, pruned(model, job.options, calibration, progress))


def _require_within(judge: Judge, model: TranslatedLayer, sets: Sets, budget: float) -> None:
    if not is_confirmed(measured := judge.measure(model, sets.held_out), budget):
        drift, needed = measured.drift, samples_to_confirm(measured.drift, budget)
        more = f"; about {needed - drift.samples:,} more held-out samples would confirm it" if needed else ""
        raise ValueError(
            f"nothing was written, since this recipe is not confirmed within the budget of {budget:g}: the "
            f"{drift.name} is {drift}{more}. A budget of {budget_to_confirm(drift):.2g} "
            "would admit it, and without a recipe the search finds one that fits"
        )


def _is_clearly_above(one: Figure, other: Figure) -> bool:
    return one.value > (other.high or 0) and (one.low or 0) > SLACK * other.value


def _outcome(
    job: Job,
    original: TranslatedLayer,
    result: Compressed,
    judge: Judge | None,
    sets: Sets | None,
    clock: Clock,
    progress: Reporter,
) -> Outcome:
    written, rows, notes = result.model, result.rows, list(result.notes)
    progress("comparing", 0, 1)
    measured, agreement = judge.report(written, sets.held_out) if judge and sets else (None, [])
    if measured and (other := result.perturbed_drift) and _is_clearly_above(other, measured.drift):
        notes.append(
            f"On perturbed samples the drift is {other.text(other.value)} ({other.interval}, on "
            f"{other.samples:,}). The model may have been trained on the given ones, and then new data will "
            "be nearer this figure."
        )
    latency, by_name = [], {}
    if not job.writes_qdq:  # which is for other runtimes' kernels; oarlock computes it in floats
        progress("timing", 0, 1)
        if judge and sets:
            groups = _timing.workload(original, judge.batcher, sets.held_out.arrays)
        else:
            groups = _latency.made_up(original)
        latency = [_latency.compared(original, written, calls) for calls in groups]
        kernels, state = weight_kernels(written), written.state_dict()
        by_name = {path.removesuffix(":values"): kernels.get(one) for path, one in state.items()}
        if groups and job.with_peers and not result.was_interrupted and _peers.is_installed():
            progress("timing onnxruntime", 0, 1)
            latency, failure = _latency.beside_peers(latency, job.source.file, original, groups, clock)
            notes += filter(None, [failure])
    before, after = map(_stored_bytes, (job.source.file, job.output))
    mask = judge and judge.batcher.mask
    counts = (
        [0 if one is None else count_of(one.arrays) for one in attrs.astuple(sets, recurse=False)]
        if sets
        else [0] * 3
    )
    ratios = [one.seconds_before / one.seconds_after for one in latency]
    speedup = statistics.geometric_mean(ratios) if ratios else None
    outcome = Outcome(
        model=job.source.name,
        output=str(job.output or "the result"),
        recipe=None if job.options.pruned else job.options.recipe or "search",
        keep=" and ".join(dict.fromkeys(row.pattern for row in rows if row.pattern and row.mask_algo))
        or None,
        mask_algo=" and ".join(dict.fromkeys(row.mask_algo for row in rows if row.mask_algo)),
        permuted=job.options.permute,
        mask_input="{}={}".format(*mask) if mask else None,
        budget=job.budget,
        drift=measured.drift if measured else None,
        speedup=speedup,
        calibration_samples=counts[0],
        validation_samples=counts[1],
        held_out_samples=counts[2],
        weights=[attrs.evolve(row, kernel=by_name.get(row.name)) for row in rows],
        bytes_before=before,
        bytes_after=after,
        latency=latency,
        agreement=agreement,
        tried=[attrs.evolve(one, speedup=one.speedup * (speedup or 1)) for one in result.tried],
        notes=notes,
        seconds=clock.elapsed,
    )
    return attrs.evolve(outcome, verdict=verdict(outcome, measured, has_usual_metric=job.metric is None))
