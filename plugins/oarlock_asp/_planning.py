"""Finding every weight's mask and new values, before any of them is set."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

import oarlock
from oarlock.extension import NMPattern, converting_inputs, eager_mode
from oarlock_asp._algorithms import Mask
from oarlock_asp._calibration.batches import input_spec_for, read_batches
from oarlock_asp._calibration.padding import MaskInput, find_mask_input
from oarlock_asp._calibration.spool import Spool
from oarlock_asp._calibration.walk import Walk
from oarlock_asp._graph import graph_of, likely_input_spec
from oarlock_asp._offered import Algorithm, Solution, find_algorithm
from oarlock_asp._permutation.applying import permuted
from oarlock_asp._supported import MaskAlgo

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.nn import Layer
    from oarlock.static import InputSpec, Program
    from oarlock_asp._calibration.statistics import Statistics
    from oarlock_asp._weights import Weight


@attrs.frozen
class Request:
    """The arguments of `prune_model`, checked."""

    keep: int
    m: int
    algorithm: Algorithm
    calibration: object = None
    mask_input: MaskInput | str | bool = True
    permute: bool = False
    input_spec: Sequence[InputSpec | Tensor] | None = None


@attrs.frozen(eq=False)
class Planned:
    """
    Attributes:
        values: The new values, if they are more than the old ones under the mask.
        error: The relative error of the layer's results on the calibration data.
    """

    weight: Weight
    pattern: NMPattern | None
    mask: Mask
    values: NDArray[Any] | None = None
    error: float | None = None


def holds_a_group(weight: Weight, m: int) -> bool:
    return (
        weight.axis is not None and weight.parameter.shape[weight.axis] >= m and bool(weight.parameter.size)
    )


def plan_pruning(
    model: Layer | Program,
    weights: Sequence[Weight],
    request: Request,
    progress: Callable[[Planned], object] | None = None,
) -> list[Planned]:
    """One for each of `weights`. This permutes the model if asked to, unless it fails."""
    by_parameter: dict[Tensor, Weight] = {weight.parameter: weight for weight in weights}
    patterns: dict[Tensor, NMPattern] = {
        weight.parameter: NMPattern(request.keep, request.m, weight.axis)
        for weight in weights
        if weight.axis is not None and weight.function is None and holds_a_group(weight, request.m)
    }
    for parameter in patterns:
        if not np.isfinite(parameter.numpy()).all():
            name = by_parameter[parameter].names[-1]
            raise ValueError(f"{name} holds NaN or infinity, so nothing was pruned; retrain or reload it")
    planned: dict[Tensor, Planned] = {}

    def record(one: Planned) -> Planned:
        planned[one.weight.parameter] = one
        if progress is not None:
            progress(one)
        return one

    def prune(parameter: Tensor, statistics: Statistics) -> NDArray[Any]:
        one = record(_from_statistics(by_parameter[parameter], statistics, request))
        return (
            np.where(one.mask, parameter.numpy(), np.zeros((), parameter.dtype))
            if one.values is None
            else one.values
        )

    with contextlib.ExitStack() as stack:
        for context in (eager_mode(), converting_inputs(None), oarlock.no_grad(), np.errstate(all="ignore")):
            stack.enter_context(context)
        batches, spec = stack.enter_context(contextlib.closing(Spool())), request.input_spec
        if request.calibration is not None:
            read_batches(model, request.calibration, batches)
            spec = spec or input_spec_for(batches)
        if batches.layouts or request.permute:
            graph = graph_of(model, spec or likely_input_spec(model))
        if batches.layouts:
            chosen = request.mask_input
            mask = chosen if isinstance(chosen, MaskInput) else find_mask_input(batches, chosen)
            walk = Walk(graph, patterns, batches, mask, follows_dense="drift" in request.algorithm.takes)
        if request.permute:
            stack.enter_context(permuted(model, graph, patterns))
        if batches.layouts:
            walk.run(prune)
        for weight in weights:
            if weight.parameter not in planned:
                record(_from_values(weight, patterns.get(weight.parameter), request))
    return [planned[weight.parameter] for weight in weights]


def _from_statistics(weight: Weight, statistics: Statistics, request: Request) -> Planned:
    matrices = statistics.matrices
    if not (np.isfinite(statistics.gram).all() and np.isfinite(statistics.drift).all()):
        raise ValueError(
            f"the calibration data gives {weight.names[-1]} inputs with NaN or infinity, so nothing was "
            "pruned; check the samples, and that the dense model runs on them"
        )
    if not statistics.row_count:
        raise ValueError(
            f"{weight.names[-1]} saw no sample, so nothing was pruned: the batches are empty, or all "
            "padding. A mask input that is 0 at real positions is given as NAME=0"
        )
    if not request.algorithm.is_calibrated:
        planned = _without_samples(weight, matrices.pattern, request.algorithm)
        kept = statistics.weight if planned.values is None else matrices.of(planned.values)
        error = statistics.relative_error(kept * matrices.of(planned.mask), statistics.weight)
        return attrs.evolve(planned, error=error)
    parts = zip(statistics.weight, statistics.gram, statistics.drift, strict=True)
    solutions = [
        request.algorithm.solve(matrix, request.keep, request.m, gram=gram, drift=drift)
        for matrix, gram, drift in parts
    ]
    masks, values = np.stack([one.mask for one in solutions]), _new_values(solutions, statistics.weight)
    error = statistics.relative_error(
        statistics.weight * masks if values is None else values, np.stack([one.target for one in solutions])
    )
    changed = None if values is None else matrices.as_weight(values).astype(weight.parameter.dtype)
    return Planned(weight, matrices.pattern, matrices.as_weight(masks), changed, error)


def _from_values(weight: Weight, pattern: NMPattern | None, request: Request) -> Planned:
    values, name = weight.parameter.numpy(), weight.names[-1]
    algorithm = find_algorithm("mask_1d") if request.algorithm.is_calibrated else request.algorithm
    if weight.function is not None:
        zeros = request.m - request.keep
        as_enum = MaskAlgo.__members__.get(algorithm.name.upper(), MaskAlgo.MASK_1D)
        results = weight.function(values, request.m, zeros, as_enum, weight.parameter.name)
        if not isinstance(results, tuple | list) or [np.shape(one) for one in results] != [values.shape] * 2:
            raise ValueError(
                f"nothing was pruned: the pruning_func for {name} must return the pruned weight "
                f"and its mask, both of shape {list(values.shape)}"
            )
        pattern, mask = NMPattern(request.keep, request.m, weight.axis or 0), np.asarray(results[1]) != 0
        changed = np.asarray(results[0]).astype(values.dtype)
        return Planned(weight, None if pattern.violations(mask) else pattern, mask, changed)
    if pattern is None:
        warnings.warn(
            f"{name} stays dense: its shape {list(values.shape)} holds no group of {request.m} inputs",
            stacklevel=4,
        )
        return Planned(weight, None, np.ones(values.shape, bool))
    if algorithm != request.algorithm:
        warnings.warn(
            f"{name} is pruned by magnitude, since no product or convolution reads it directly in eval mode",
            stacklevel=4,
        )
    return _without_samples(weight, pattern, algorithm)


def _without_samples(weight: Weight, pattern: NMPattern, algorithm: Algorithm) -> Planned:
    dtype = weight.parameter.dtype
    turned = np.moveaxis(weight.parameter.numpy(), pattern.axis, 0).astype(np.promote_types(dtype, "float32"))
    # A convolution has a matrix of inputs by outputs for each position in its window.
    matrices = np.moveaxis(turned.reshape(*turned.shape[:2], -1), 2, 0)

    def as_weight(stacked: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(
            np.moveaxis(np.moveaxis(stacked, 0, 2).reshape(turned.shape), 0, pattern.axis)
        )

    solutions = [algorithm.solve(matrix, pattern.keep, pattern.m) for matrix in matrices]
    mask, values = as_weight(np.stack([one.mask for one in solutions])), _new_values(solutions, matrices)
    return Planned(weight, pattern, mask, None if values is None else as_weight(values).astype(dtype))


def _new_values(solutions: Sequence[Solution], matrices: NDArray[Any]) -> NDArray[Any] | None:
    if all(one.values is None for one in solutions):
        return None
    pairs = zip(solutions, matrices, strict=True)
    return np.stack([matrix * one.mask if one.values is None else one.values for one, matrix in pairs])
