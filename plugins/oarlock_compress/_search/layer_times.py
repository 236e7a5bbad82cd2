"""What each layer takes in each recipe, by a profile of the whole model, where caches are as in use."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from typing import TYPE_CHECKING

from oarlock.profiler import Profiler
from oarlock_compress import _timing

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from oarlock.extension.programs import Node
    from oarlock.jit import TranslatedLayer
    from oarlock_compress._samples.batching import Arrays
    from oarlock_quant.quantizing import Fit, Layers, Matrix

FLOAT = "float32"
_FEWEST_PASSES, _MOST_PASSES = 3, 50


def measure_times(
    layers: Layers, fits: Mapping[Matrix, Mapping[str, Fit]], groups: Sequence[Sequence[Arrays]]
) -> tuple[dict[Matrix, dict[str, float]], float]:
    """Each layer's time in each recipe, and the whole original's. Each batch size counts alike."""
    originals = _marks(layers)
    profiles = {FLOAT: [_profile(layers.model, calls, originals) for calls in groups]}
    for recipe in dict.fromkeys(name for own in fits.values() for name in own):
        # The others are in their first recipe, as a layer's neighbours mostly will be.
        chosen = {matrix: own.get(recipe) or next(iter(own.values())) for matrix, own in fits.items() if own}
        rewritten = layers.rewritten(chosen, tables=False)
        profiles[recipe] = [_profile(rewritten.model, calls, rewritten.variables) for calls in groups]
        del rewritten
    weights = [1 / min(sum(own[group].values()) for own in profiles.values()) for group in range(len(groups))]

    def seconds(recipe: str, matrix: Matrix | None) -> float:
        return sum(weight * own.get(matrix, 0) for weight, own in zip(weights, profiles[recipe], strict=True))

    # Layers of one shape differ only by noise.
    shapes: dict[Matrix, tuple[Hashable, ...]] = defaultdict(tuple)
    for site in layers.sites:
        shapes[site.matrix] += (site.matrix.shape, site.node.outputs[0].spec.shape, *site.geometry.values())
    alike: dict[Hashable, list[float]] = defaultdict(list)
    for matrix, own in fits.items():
        for recipe in (FLOAT, *own):
            alike[shapes[matrix], recipe].append(seconds(recipe, matrix))
    times = {
        matrix: {recipe: statistics.median(alike[shapes[matrix], recipe]) for recipe in (FLOAT, *own)}
        for matrix, own in fits.items()
    }
    rest = min(seconds(recipe, None) for recipe in profiles)
    return times, rest + sum(own[FLOAT] for own in times.values())


def _marks(layers: Layers) -> dict[str, Matrix]:
    """Each layer's result, which a plan may rename, and its weight, which a plan may transpose."""
    program, readers = layers.model.program(), defaultdict(list)
    for matrix in layers.matrices:
        for owner in matrix.owners:
            readers[owner].append(matrix)
    variables = (value.name for node in program.nodes for value in node.inputs if value.kind == "state")
    weights = {name: own[0] for name in variables if len(own := readers[program.var(name)]) == 1}
    return weights | {site.node.outputs[0].name: site.matrix for site in layers.sites}


def _profile(
    model: TranslatedLayer, calls: Sequence[Arrays], marks: Mapping[str, Matrix]
) -> dict[Matrix | None, float]:
    """The least that each layer took in a pass. Its steps are those that read or make a value in `marks`."""
    plan, calls = model.plan(), calls[: len(calls) // 2 + 1]
    for call in calls:
        plan(call)
    owners = {str(step): _owners(step.nodes, marks) for step in plan.steps()}
    least: dict[Matrix | None, float] = {}
    deadline = time.perf_counter() + _timing.SECONDS / 2
    for number in range(_MOST_PASSES):
        with Profiler() as profiler:
            for call in calls:
                plan(call)
        spent: dict[Matrix | None, float] = defaultdict(float)
        for row in profiler.times():
            for owner in (own := owners.get(row.step) or [None]):
                spent[owner] += row.seconds / len(own)
        least = {owner: min(one, least.get(owner, one)) for owner, one in spent.items()}
        if number + 1 >= _FEWEST_PASSES and time.perf_counter() > deadline:
            break
    return least


def _owners(nodes: Sequence[Node], marks: Mapping[str, Matrix]) -> list[Matrix | None]:
    values = [
        one for node in nodes for one in (*node.outputs, *(v for v in node.inputs if v.kind == "state"))
    ]
    return list(dict.fromkeys(marks[value.name] for value in values if value.name in marks))
