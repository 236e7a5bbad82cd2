"""What optimizers keep for each element of a parameter, which follows its channels and its mask."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from oarlock.extension.programs import is_symbolic
from oarlock.optimizer import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp
from oarlock.static import global_scope

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.optimizer import Optimizer

optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that are decorated, or have stepped


_ELEMENTWISE = {kind.update for kind in (SGD, Momentum, Adagrad, RMSProp, Adam, AdamW)}


def independent_moments(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    """Those whose elements affect no other. Another rule may take norms, and then needs them all."""
    if getattr(optimizer.update, "__func__", None) not in _ELEMENTWISE:
        return []
    return [slot for slot in optimizer.state_of(parameter).values() if slot.shape == parameter.shape]


def moments_of(parameter: Tensor) -> set[Tensor]:
    """A Program's count only once its startup program has made them."""
    return {
        slot
        for optimizer in optimizers
        for slot in optimizer.state_of(parameter).values()
        if slot.shape == parameter.shape and (not is_symbolic(slot) or global_scope().find_var(slot.name))
    }
