"""Pruning a model, and checking that it has stayed pruned."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension import NMPattern, is_float, storage_of
from oarlock.static import Program
from oarlock_asp._algorithms import ALGORITHMS, Mask
from oarlock_asp._exclusions import without_excluded
from oarlock_asp._masks import mask_name, store_mask, stored_mask
from oarlock_asp._supported import MaskAlgo
from oarlock_asp._training import warn_of_undecorated
from oarlock_asp._weights import Weight, weights_of

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from oarlock import Tensor
    from oarlock.nn import Layer


class UnknownAlgorithmError(ValueError, AssertionError):
    """A `mask_algo` that does not exist. Paddle raises `AssertionError` for this."""


def prune_model(
    model: Layer | Program,
    n: int | None = None,
    m: int = 4,
    mask_algo: str = "mask_1d",
    with_mask: bool = True,
    *,
    keep: int | None = None,
) -> dict[str, NDArray[Any]]:
    """Zero `n` of every `m` neighbouring inputs in the weight of each product and Conv2D, in place.

    Args:
        model: A Layer, or a Program whose startup program has run in the current scope.
        n: The zeros in each group; 2 by default.
        m: The size of a group.
        mask_algo: "mask_1d", or "mask_2d_greedy" or "mask_2d_best", whose pattern holds along both axes.
        with_mask: Whether decorated optimizers keep these zeros.
        keep: In place of `n`, the weights that each group keeps.

    Returns:
        The masks by parameter name, in their weight's dtype.
    """
    weights = without_excluded(weights_of(model), model)
    kept = _kept_in_group(n, keep, m)
    if mask_algo not in ALGORITHMS:
        raise UnknownAlgorithmError(f"there is no mask_algo {mask_algo!r}; choose from {list(ALGORITHMS)}")

    # Every mask is found before any weight changes, so that an error leaves the model as it was.
    planned = [
        (weight.parameter, *_plan(weight, kept, m, mask_algo)) for weight in weights if _is_prunable(weight)
    ]
    if not planned:
        warnings.warn("prune_model found no weight to prune, so the model is unchanged", stacklevel=2)
    if with_mask and isinstance(model, Program):
        _warn_if_updated_without_masks(
            model, [parameter for parameter, _, mask, _ in planned if not mask.all()]
        )

    for parameter, pattern, mask, changed in planned:
        values = parameter.numpy() if changed is None else changed
        parameter.set_value(np.where(mask, values, np.zeros((), values.dtype)))
        storage_of(parameter).pattern = pattern
        if with_mask:
            store_mask(parameter, mask)
        else:
            _release(parameter)
    return {parameter.name: mask.astype(parameter.dtype) for parameter, _, mask, _ in planned}


def remove_masks(model: Layer | Program) -> None:
    """Let a pruned model train, and be saved, as a dense one. Its values do not change."""
    for weight in weights_of(model):
        storage_of(weight.parameter).pattern = None
        _release(weight.parameter)


def calculate_density(x: Tensor | ArrayLike) -> float:
    """The fraction of elements that are not zero."""
    array = np.asarray(x)
    if not (array.dtype.kind in "biu" or is_float(array.dtype)) or not array.size:
        raise ValueError(
            f"expected a tensor or an array with some numbers, not {array.dtype}{list(array.shape)}"
        )
    return float(np.count_nonzero(array) / array.size)


def require_patterns(layer: Layer) -> None:
    """Refuse a layer with a pruned weight that has lost its pattern."""
    for path, parameter in layer.named_parameters():
        pattern = storage_of(parameter).pattern
        if pattern is not None and (broken := pattern.violations(parameter.numpy())):
            raise ValueError(
                f"{path} ({parameter.name}) was pruned to {pattern}, but {broken} of its groups now keep "
                f"more than {pattern.keep} of {pattern.m}, so nothing was saved. Call prune_model again and "
                "train with a decorated optimizer, or call asp.remove_masks(layer) to save it dense"
            )


def _kept_in_group(n: int | None, keep: int | None, m: int) -> int:
    if n is not None and keep is not None:
        raise ValueError("give either n, the zeros in each group, or keep, the weights that stay")
    count = keep if keep is not None else 2 if n is None else n
    if not (isinstance(count, int | np.integer) and isinstance(m, int | np.integer) and 0 < count < m):
        name = "n" if keep is None else "keep"
        raise ValueError(
            f"{name} must be a whole number from 1 to m - 1, but {name} is {count!r} and m is {m!r}"
        )
    return int(m - count if keep is None else count)


def _is_prunable(weight: Weight) -> bool:
    if weight.reason is not None:
        warnings.warn(
            f"{weight.names[-1]} stays dense, since {weight.reason}; name it in set_excluded_layers if that "
            "is intended",
            stacklevel=4,
        )
    return weight.axis is not None


def _plan(
    weight: Weight, keep: int, m: int, mask_algo: str
) -> tuple[NMPattern | None, Mask, NDArray[Any] | None]:
    """The pattern and the mask, and the new values if they are more than the old ones under that mask."""
    assert weight.axis is not None
    pattern = NMPattern(keep, int(m), weight.axis)
    values = weight.parameter.numpy()
    if weight.function is not None:
        results = weight.function(values, m, m - keep, MaskAlgo[mask_algo.upper()], weight.parameter.name)
        if not isinstance(results, tuple | list) or [np.shape(one) for one in results] != [values.shape] * 2:
            raise ValueError(
                f"nothing was pruned: the pruning_func for {weight.names[-1]} must return the pruned weight "
                f"and its mask, both of shape {list(values.shape)}"
            )
        mask = np.asarray(results[1]) != 0
        return (
            None if pattern.violations(mask) else pattern,
            mask,
            np.asarray(results[0]).astype(values.dtype),
        )
    if values.shape[weight.axis] < m or not values.size:
        warnings.warn(
            f"{weight.names[-1]} stays dense: its shape {list(values.shape)} holds no group of {m} inputs",
            stacklevel=4,
        )
        return None, np.ones(values.shape, bool), None
    scores = np.abs(np.moveaxis(values, weight.axis, 0)).astype(np.promote_types(values.dtype, "float32"))
    if not np.isfinite(scores).all():
        raise ValueError(
            f"{weight.names[-1]} holds NaN or infinity, so nothing was pruned; retrain or reload it"
        )
    # A convolution has a matrix of inputs by outputs for each position in its window.
    matrices = np.moveaxis(scores.reshape(*scores.shape[:2], -1), 2, 0)
    mask = np.stack([ALGORITHMS[mask_algo](matrix, keep, int(m)) for matrix in matrices], axis=2)
    return pattern, np.ascontiguousarray(np.moveaxis(mask.reshape(scores.shape), 0, weight.axis)), None


def _release(parameter: Tensor) -> None:
    if stored_mask(parameter) is not None:
        store_mask(parameter, np.ones(parameter.shape, bool))


def _warn_if_updated_without_masks(program: Program, parameters: list[Any]) -> None:
    updated = {node.assigned.name for node in program.nodes if node.assigned}
    read = {value.name for node in program.nodes for value in node.inputs}
    for parameter in parameters:
        if parameter.name in updated and mask_name(parameter) not in read:
            warn_of_undecorated(parameter.name)
            return
