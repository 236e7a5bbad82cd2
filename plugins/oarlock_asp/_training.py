"""Keeping pruned weights at zero while a model trains."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, TypeVar

import oarlock
from oarlock.extension import NMPattern, depends_on, is_symbolic, storage_of
from oarlock.optimizer import Optimizer
from oarlock.static import default_main_program
from oarlock_asp._masks import LOADED, for_recording, stored
from oarlock_asp._sr_ste import move_mask
from oarlock_asp._weights import weights_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock import Tensor

Decorated = TypeVar("Decorated", bound=Optimizer)

KEEPS_HIDDEN = "asp.keeps_hidden"  # on a parameter: pruning hides its values, and does not drop them
RECORDED_PATTERN = (2, 4)  # what SR-STE records for a weight that is not pruned yet
_HOLDS_MASKS = "asp.holds_masks"
_SR_STE_DECAY = "asp.sr_ste_decay"
_WARNED = "asp.warned"


def decorate(optimizer: Decorated, *, sr_ste: bool = False, sr_ste_decay: float = 2e-4) -> Decorated:
    """Make `optimizer` keep pruned weights at zero, and return it.

    Call this before or after `prune_model`, but in static mode before `minimize`.

    Args:
        optimizer: Any optimizer.
        sr_ste: For training from scratch: pruned weights go on learning unseen, and each step keeps the
            largest in every group. Decorate before pruning, so that they start from their first values.
        sr_ste_decay: Times the learning rate, how much the unseen weights shrink each step; it calms masks.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"decorate takes an Optimizer, not {type(optimizer).__name__}")
    if not isinstance(sr_ste, bool) or not 0 <= sr_ste_decay < float("inf"):
        raise ValueError(
            f"sr_ste must be a bool and sr_ste_decay 0 or more, not {sr_ste!r} and {sr_ste_decay!r}"
        )
    optimizer.annotations[_HOLDS_MASKS] = True
    optimizer.annotations.pop(_SR_STE_DECAY, None)
    if sr_ste:
        optimizer.annotations[_SR_STE_DECAY] = sr_ste_decay
        with contextlib.suppress(ValueError):  # one for a Program may have no parameters yet
            for parameter in optimizer.parameters():
                parameter.annotations[KEEPS_HIDDEN] = True
    return optimizer


def hold_masks(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """The end of an optimizer's step."""
    axes: dict[Tensor, int | None] = {}
    if not optimizer.annotations.get(_HOLDS_MASKS):
        _warn_if_masked(optimizer, [one for one in parameters if LOADED not in one.annotations])
        depends_on(lambda: sum(map(_has_eager_mask, parameters)))  # so that pruning later warns too
        held = [one for one in parameters if LOADED in one.annotations]
    elif oarlock.in_dynamic_mode():
        held = [one for one in parameters if stored(one) is not None]
    else:  # pruning may come after recording, so every weight that could be pruned gets a mask
        axes = {one.parameter: one.axis for one in weights_of(default_main_program()) if one.axis is not None}
        held = [one for one in parameters if one in axes or _has_eager_mask(one)]
        others = [one for one in parameters if one.ndim > 1 and one not in axes]
        depends_on(lambda: [_has_eager_mask(one) for one in others])

    decay = optimizer.annotations.get(_SR_STE_DECAY)
    if decay is not None:
        depends_on(lambda: (optimizer.annotations.get(_SR_STE_DECAY), *map(_eager_pattern, held)))
        if not held:
            warnings.warn("sr_ste has no mask to move; choose the weights with asp.prune_model", stacklevel=2)
    for parameter in held:
        mask = stored(parameter) if oarlock.in_dynamic_mode() else for_recording(parameter)
        assert mask is not None
        if decay is not None and (pattern := _moving_pattern(parameter, axes.get(parameter))):
            hidden = for_recording(parameter, "hidden")
            move_mask(parameter, mask, hidden, pattern, optimizer.rate_for(parameter) * decay)
        else:  # a product with the mask would turn an infinite update into NaN, not zero
            oarlock.assign(oarlock.where(mask, parameter, 0), parameter)


def _eager_pattern(parameter: Tensor) -> NMPattern | None:
    return None if is_symbolic(parameter) else storage_of(parameter).pattern


def _moving_pattern(parameter: Tensor, axis: int | None) -> NMPattern | None:
    return _eager_pattern(parameter) or (None if axis is None else NMPattern(*RECORDED_PATTERN, axis))


def _has_eager_mask(parameter: Tensor) -> bool:
    return not is_symbolic(parameter) and stored(parameter) is not None


def _warn_if_masked(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    for parameter in () if _WARNED in optimizer.annotations else parameters:
        if stored(parameter) is not None and storage_of(parameter).pattern is not None:
            optimizer.annotations[_WARNED] = True
            warn_of_undecorated(parameter.name)
            return


def warn_of_undecorated(name: str) -> None:
    warnings.warn(
        f"{name} is pruned, but its optimizer is not decorated, so training makes it dense again; "
        "call asp.decorate(optimizer) before step() or minimize()",
        stacklevel=4,
    )
