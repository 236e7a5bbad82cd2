"""Where masks live: on an eager parameter itself, and beside a Program's parameter in its scope."""

from __future__ import annotations

from typing import TYPE_CHECKING

import oarlock
from oarlock import Tensor
from oarlock.extension import create_state, eager_mode, is_symbolic
from oarlock.static import default_startup_program, global_scope

if TYPE_CHECKING:
    from oarlock_asp._algorithms import Mask

_KEY = "asp.mask"


def mask_name(parameter: Tensor) -> str:
    return f"{parameter.name}.asp_mask"


def stored_mask(parameter: Tensor) -> Tensor | None:
    """The parameter's mask, with real values, if it has one."""
    if not is_symbolic(parameter):
        return parameter.annotations.get(_KEY)
    variable = global_scope().find_var(mask_name(parameter))
    return variable.get_tensor() if variable else None


def store_mask(parameter: Tensor, mask: Mask) -> None:
    """Set the mask. An existing one is set in place, since plans may be reading it."""
    with eager_mode():
        if (stored := stored_mask(parameter)) is not None:
            stored.set_value(mask)
        elif is_symbolic(parameter):
            global_scope().set_var(mask_name(parameter), oarlock.to_tensor(mask))
        else:
            parameter.annotations[_KEY] = tensor = oarlock.to_tensor(mask)
            tensor.name = mask_name(parameter)


def mask_for_recording(parameter: Tensor) -> Tensor:
    """A mask for the program being recorded to read. It keeps everything until the weight is pruned."""
    if is_symbolic(parameter):
        # A startup program that gives the weight new values also gives it a new mask. Any other must not.
        restarts = any(parameter is other for other in default_startup_program().all_parameters())
        return create_state(mask_name(parameter), parameter.shape, "bool", True, in_startup=restarts)
    if _KEY not in parameter.annotations:
        with eager_mode():
            store_mask(parameter, oarlock.ones_like(parameter, "bool").numpy())
    mask: Tensor = parameter.annotations[_KEY]
    return mask
