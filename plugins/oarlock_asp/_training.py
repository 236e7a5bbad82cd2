"""Keeping pruned weights at zero while a model trains."""

from __future__ import annotations

import contextlib
import operator
import warnings
from typing import TYPE_CHECKING, TypeVar

import oarlock
from oarlock.extension.devices import storage_of
from oarlock.extension.programs import is_symbolic
from oarlock.extension.sparsity import NMPattern
from oarlock.extension.training import depends_on
from oarlock.optimizer import Optimizer
from oarlock.static import default_main_program
from oarlock_asp._masks import LOADED, for_recording, removes_any, stored
from oarlock_asp._moments import optimizers
from oarlock_asp._sr_ste import move_mask
from oarlock_asp._undecorated import note_update
from oarlock_asp._weights import weights_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock import Tensor

Decorated = TypeVar("Decorated")  # unbound, since a wrapper such as AMP's is only registered as an Optimizer

KEEPS_HIDDEN = "asp.keeps_hidden"  # on a parameter: pruning hides its values, and does not drop them
MOVING_PATTERNS = (
    "asp.moving_patterns"  # on a Program: the pattern that SR-STE keeps, as text, by parameter name
)
_RECORDED_PATTERN = (2, 4)  # what SR-STE records for a weight that is not pruned yet
_HOLDS_MASKS = "asp.holds_masks"
_SR_STE_DECAY = "asp.sr_ste_decay"
_ANNOTATIONS = operator.attrgetter("annotations")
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
    optimizers.add(optimizer)
    optimizer.annotations[_HOLDS_MASKS] = True
    optimizer.annotations.pop(_SR_STE_DECAY, None)
    if sr_ste:
        optimizer.annotations[_SR_STE_DECAY] = sr_ste_decay
        with contextlib.suppress(ValueError):  # one for a Program may have no parameters yet
            for parameter in optimizer.parameters():
                parameter.annotations[KEEPS_HIDDEN] = True
    return optimizer


def hold_masks(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """The start of a step. Under SR-STE the optimizer updates, and decays, the dense weight."""
    optimizers.add(optimizer)
    if not optimizer.annotations and oarlock.in_dynamic_mode() and not any(map(_ANNOTATIONS, parameters)):
        return  # every optimizer's steps come through here, and most have nothing to do with pruning
    held, moves = _held(optimizer, parameters), _SR_STE_DECAY in optimizer.annotations
    note_update(parameters, held)
    for parameter, pattern in held.items():
        if moves and pattern is not None:
            oarlock.assign(parameter + for_recording(parameter, "hidden"), parameter)
        else:
            optimizer.mask_update(parameter, _mask_of(parameter))


def move_masks(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """The end of a step."""
    if (decay := optimizer.annotations.get(_SR_STE_DECAY)) is None:
        return
    held = _held(optimizer, parameters)
    depends_on(lambda: (optimizer.annotations.get(_SR_STE_DECAY), *map(_pattern_of, held)))
    if not held:
        warnings.warn("sr_ste has no mask to move; choose the weights with asp.prune_model", stacklevel=2)
    for parameter, pattern in held.items():
        if pattern is not None:
            mask, hidden = _mask_of(parameter), for_recording(parameter, "hidden")
            move_mask(parameter, mask, hidden, pattern, optimizer.rate_for(parameter) * decay)


def _mask_of(parameter: Tensor) -> Tensor:
    mask = stored(parameter) if oarlock.in_dynamic_mode() else for_recording(parameter)
    assert mask is not None
    return mask


def _held(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[Tensor, NMPattern | None]:
    """The parameters whose masks this optimizer holds, each with the pattern in which SR-STE moves it."""
    if not optimizer.annotations.get(_HOLDS_MASKS):
        _warn_if_masked(optimizer, [one for one in parameters if LOADED not in one.annotations])
        depends_on(lambda: sum(map(_has_eager_mask, parameters)))  # so that pruning later warns too
        return {one: None for one in parameters if LOADED in one.annotations}
    if oarlock.in_dynamic_mode():
        return {one: _pattern_of(one) for one in parameters if stored(one) is not None}
    # Pruning may come after recording, so every weight that could be pruned gets a mask.
    presumed: dict[Tensor, NMPattern | None] = {
        weight.parameter: None if weight.axis is None else NMPattern(*_RECORDED_PATTERN, weight.axis)
        for weight in weights_of(default_main_program())
        if weight.is_prunable
    }
    others = [one for one in parameters if one.ndim > 1 and one not in presumed]
    depends_on(lambda: [_has_eager_mask(one) for one in others])
    held = [one for one in parameters if one in presumed or _has_eager_mask(one)]
    patterns = {one: _pattern_of(one) or presumed.get(one) for one in held}
    if _SR_STE_DECAY in optimizer.annotations:
        recorded = default_main_program().annotations.setdefault(MOVING_PATTERNS, {})
        recorded.update({one.name: str(p) for one, p in patterns.items() if p is not None})
    return patterns


def _pattern_of(parameter: Tensor) -> NMPattern | None:
    return None if is_symbolic(parameter) and stored(parameter) is None else storage_of(parameter).pattern


def _has_eager_mask(parameter: Tensor) -> bool:
    return not is_symbolic(parameter) and stored(parameter) is not None


def _warn_if_masked(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    for parameter in () if _WARNED in optimizer.annotations else parameters:
        if removes_any(parameter):
            optimizer.annotations[_WARNED] = True
            warn_of_undecorated(parameter.name)
            return


def warn_of_undecorated(name: str) -> None:
    warnings.warn(
        f"{name} is pruned, but its optimizer is not decorated, so training makes it dense again; "
        "call asp.decorate(optimizer) before step() or minimize()",
        stacklevel=4,
    )
