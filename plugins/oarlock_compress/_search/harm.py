"""What each recipe of each layer adds to the smooth measure, from one backward pass for all of them.

A layer's result changes by d, and a random probe of the outputs has the gradient g there. The mean of
(g·d)² / 2 is the Gauss-Newton estimate of the divergence that this change alone would cause.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import static
from oarlock_compress._quality import smooth
from oarlock_compress._samples.batching import count_of
from oarlock_compress._search.replay import Replay, constant

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.extension.programs import Value
    from oarlock_compress._quality.judge import Judge
    from oarlock_compress._samples.batching import Arrays
    from oarlock_quant.quantizing import Fit, Layers, Matrix, Site

# A batch's rows are added up in so many runs: errors that neighbours share count, and there are many draws.
_DRAWS = 16


def measure_harm(
    layers: Layers, fits: Mapping[Matrix, Mapping[str, Fit]], judge: Judge, batches: Iterable[Arrays]
) -> dict[Matrix, dict[str, float]]:
    """Where no gradient tells, it is the square of the layer's own relative error."""
    harm = {
        matrix: {name: (fit.error or 0) ** 2 for name, fit in own.items()} for matrix, own in fits.items()
    }
    try:
        program, effects = _recorded(layers, fits, judge)
    except NotImplementedError:  # an op has no gradient rule
        return harm
    if not effects:
        return harm
    executor, names = static.Executor(), [str(spec.name) for spec in layers.model.input_spec]
    run, state = executor.prepare(program, names, list(effects.values())), oarlock.get_rng_state()
    totals: dict[tuple[Matrix, str], float] = defaultdict(float)
    count = 0
    try:
        oarlock.seed(0)
        for batch in batches:
            count += count_of(batch)
            for (site, name), rows in zip(effects, run(batch), strict=True):
                draws = [part.sum(dtype=np.float64) for part in np.array_split(rows.ravel(), _DRAWS)]
                totals[site.matrix, name] += count_of(batch) * float(np.square(draws).sum()) / 2
    finally:
        oarlock.set_rng_state(state)
        executor.close()
    for (matrix, name), total in totals.items():
        harm[matrix][name] = total / count if np.isfinite(total) else harm[matrix][name]
    return harm


def _recorded(
    layers: Layers, fits: Mapping[Matrix, Mapping[str, Fit]], judge: Judge
) -> tuple[static.Program, dict[tuple[Site, str], Tensor]]:
    """g·d for each row of each site's result, in each recipe."""
    values = layers.model.output_values()
    outputs = {values[one.index]: one for one in judge.smooth_outputs}
    sites = {site.epilogue.last.outputs[0]: site for site in layers.sites if site.matrix in fits}
    replay = Replay(layers.model, list(sites.values()), outputs, replaces=False)
    results: dict[Site, Tensor] = {}
    variables: dict[int, tuple[NDArray[Any], Tensor]] = {}

    def variable(role: str, array: NDArray[Any]) -> Tensor:
        if id(array) not in variables:
            variables[id(array)] = array, constant(array)
        return variables[id(array)][1]

    def watched(value: Value, result: Tensor) -> Tensor:
        if value in sites:
            if result.stop_gradient:
                result.stop_gradient = False
            results[sites[value]] = result
        return result

    effects = {}
    with replay.recording():
        replay.run(watched)
        real = replay.real(judge.batcher.mask)
        probes = [smooth.probe(outputs[value], replay.read(value), real) for value in replay.outputs]
        if not (probes := [one for one in probes if not one.stop_gradient]):
            return replay.program, {}
        gradients = static.gradients(oarlock.add_n(probes), list(results.values()))
        with oarlock.no_grad():
            for (site, result), gradient in zip(results.items(), gradients, strict=True):
                x, bias = (
                    site.operand(replay.read(site.source)),
                    constant(site.epilogue.bias.astype(np.float32)),
                )
                for name, fit in fits[site.matrix].items() if gradient is not None else ():
                    changed = site.result(fit.form.record(x, bias, variable, **site.geometry), replay.read)
                    change = changed.astype("float32") - result.astype("float32")
                    effects[site, name] = (gradient.astype("float32") * change).sum(
                        1 if site.geometry else -1
                    )
    return replay.program, effects
