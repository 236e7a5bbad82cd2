"""What optimizers keep for each element of a parameter, which must move when its channels do."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from oarlock.extension.programs import is_symbolic
from oarlock.static import global_scope

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.optimizer import Optimizer

optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that are decorated, or have stepped


def moments_of(parameter: Tensor) -> set[Tensor]:
    """A Program's count only once its startup program has made them."""
    return {
        slot
        for optimizer in optimizers
        for slot in optimizer.state_of(parameter).values()
        if slot.shape == parameter.shape and (not is_symbolic(slot) or global_scope().find_var(slot.name))
    }
