"""Keeping pruned weights at zero while a model trains."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, TypeVar

import oarlock
from oarlock.extension import depends_on, is_symbolic, storage_of
from oarlock.optimizer import Optimizer
from oarlock.static import default_main_program
from oarlock_asp._masks import mask_for_recording, stored_mask
from oarlock_asp._weights import weights_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock import Tensor

Decorated = TypeVar("Decorated", bound=Optimizer)

_HOLDS_MASKS = "asp.holds_masks"
_WARNED = "asp.warned"


def decorate(optimizer: Decorated) -> Decorated:
    """Make `optimizer` keep pruned weights at zero, and return it.

    Call this before or after `prune_model`, but in static mode before `minimize`.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"decorate takes an Optimizer, not {type(optimizer).__name__}")
    optimizer.annotations[_HOLDS_MASKS] = True
    return optimizer


def hold_masks(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """The end of an optimizer's step."""
    if not optimizer.annotations.get(_HOLDS_MASKS):
        _warn_if_masked(optimizer, parameters)
        depends_on(lambda: sum(map(_has_eager_mask, parameters)))  # so that pruning later warns too
        return
    if oarlock.in_dynamic_mode():
        masks = [(parameter, stored_mask(parameter)) for parameter in parameters]
    else:  # pruning may come after recording, so every weight that could be pruned gets a mask
        prunable = {one.parameter for one in weights_of(default_main_program()) if one.axis is not None}
        masks = [
            (one, mask_for_recording(one)) for one in parameters if one in prunable or _has_eager_mask(one)
        ]
        others = [one for one in parameters if one.ndim > 1 and one not in prunable]
        depends_on(lambda: [_has_eager_mask(one) for one in others])
    for parameter, mask in masks:
        if mask is not None:  # a product with the mask would turn an infinite update into NaN, not zero
            oarlock.assign(oarlock.where(mask, parameter, 0), parameter)


def _has_eager_mask(parameter: Tensor) -> bool:
    return not is_symbolic(parameter) and stored_mask(parameter) is not None


def _warn_if_masked(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    for parameter in () if _WARNED in optimizer.annotations else parameters:
        if stored_mask(parameter) is not None and storage_of(parameter).pattern is not None:
            optimizer.annotations[_WARNED] = True
            warn_of_undecorated(parameter.name)
            return


def warn_of_undecorated(name: str) -> None:
    warnings.warn(
        f"{name} is pruned, but its optimizer is not decorated, so training makes it dense again; "
        "call asp.decorate(optimizer) before step() or minimize()",
        stacklevel=4,
    )
