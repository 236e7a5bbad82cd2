"""What `oarlock prune` does to a model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from oarlock.extension.devices import storage_of
from oarlock_asp.planning import PruningRequest, apply_pruning, find_algorithm, plan_pruning, weights_of
from oarlock_compress._outcome import WeightRow
from oarlock_compress._selection import nothing_done, reasons_to_skip

if TYPE_CHECKING:
    from oarlock.jit import TranslatedLayer
    from oarlock_asp.planning import PrunedWeight
    from oarlock_compress._options import Options
    from oarlock_compress._progress import Reporter
    from oarlock_compress._recipes import Calibration


def pruned(
    model: TranslatedLayer, options: Options, calibration: Calibration, progress: Reporter
) -> list[WeightRow]:
    """`model` itself is changed."""
    reasons = reasons_to_skip(model, weights_of(model), options)
    if not (chosen := [weight for weight, reason in reasons.items() if reason is None]):
        raise nothing_done("pruned", {weight.names[-1]: reason for weight, reason in reasons.items()})
    request = PruningRequest(
        *options.pattern,
        find_algorithm(options.algorithm),
        calibration.batches,
        calibration.mask_input,
        permute=options.permute,
        paired=options.paired,
    )
    errors = {}

    def note(planned: PrunedWeight) -> None:
        error = _weight_error(planned) if request.calibration is None else planned.error
        errors[planned.weight.parameter] = error
        progress("pruning", len(errors), len(chosen))

    progress("pruning", 0, len(chosen))
    plans = {planned.weight.parameter: planned for planned in plan_pruning(model, chosen, request, note)}
    for one in plans.values():
        apply_pruning(one, with_mask=False)
    paths = {tensor: path for path, tensor in model.named_parameters()}
    rows = []
    for weight, reason in reasons.items():
        parameter = weight.parameter
        if planned := plans.get(parameter):
            pattern, method = "paired " * options.paired + "{}:{}".format(*options.pattern), planned.method
        else:  # it may have come pruned
            pattern, method = str(storage_of(parameter).pattern or ""), None
        shape, error, dtype = list(parameter.shape), errors.get(parameter), parameter.dtype.name
        rows.append(WeightRow(paths[parameter], shape, dtype, pattern or None, method, error, None, reason))
    return rows


def _weight_error(planned: PrunedWeight) -> float:
    values = planned.weight.parameter.numpy().astype(np.float64)
    return float(np.linalg.norm(values - planned.pruned()) / (np.linalg.norm(values) or 1))
