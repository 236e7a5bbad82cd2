"""The report's latency: of the original, of the result, and of onnxruntime."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING

import attrs

from oarlock_compress import _peers, _timing
from oarlock_compress._outcome import Latency
from oarlock_compress._samples.inputs import decoding_sizes, synthetic_inputs

if TYPE_CHECKING:
    from pathlib import Path

    from oarlock.jit import TranslatedLayer
    from oarlock_compress._progress import Clock
    from oarlock_compress._samples.batching import Arrays

_LAST_SECONDS = 3  # for printing, and for the page


def beside_peers(
    latency: list[Latency],
    source: Path | None,
    original: TranslatedLayer,
    groups: list[list[Arrays]],
    clock: Clock,
) -> tuple[list[Latency], str | None]:
    """With onnxruntime's timings, as far as there is time; and why any is missing."""
    seconds = None if clock.left == math.inf else max(clock.left - _LAST_SECONDS, 0)
    peers, failure = _peers.peer_timings(source, original, groups, seconds)
    pairs = zip(latency, peers, strict=True)
    return [attrs.evolve(one, timings=one.timings + own) for one, own in pairs], failure


def made_up(model: TranslatedLayer) -> list[list[Arrays]]:
    """A call at each batch size, for a job without samples."""
    names, groups = [str(spec.name) for spec in model.input_spec], {}
    for count in _timing.BATCHES:
        call = dict(
            zip(names, synthetic_inputs(model.input_spec, count, decoding_sizes(model, {})), strict=True)
        )
        try:
            model.plan()(call)
            groups[str(_shapes(call))] = [call]
        except (IndexError, ValueError) as error:
            warnings.warn(
                f"latency was not measured on {_shapes(call)} ({error}); see `oarlock bench`", stacklevel=2
            )
    return list(groups.values())


def _shapes(call: Arrays) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in call.items()}


def compared(original: TranslatedLayer, written: TranslatedLayer, calls: list[Arrays]) -> Latency:
    times = _timing.call_times([original.plan(), written.plan()], calls, _timing.SECONDS)
    before, after = map(_timing.timing, ("before", "after"), times)
    median = sorted(calls, key=lambda call: sum(one.size for one in call.values()))[len(calls) // 2]
    return Latency(
        _shapes(median), len({str(_shapes(call)) for call in calls}), before.mean, after.mean, [before, after]
    )
