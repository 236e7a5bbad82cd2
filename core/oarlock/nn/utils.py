"""Clipping `.grad` itself, between `backward()` and `step()`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import converting_inputs
from oarlock.extension.training import refuse_real_paddle
from oarlock.nn._clipping import clipped_values, total_norm

if TYPE_CHECKING:
    from collections.abc import Iterable

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _with_gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    refuse_real_paddle(listed)
    return [(parameter, grad) for parameter in listed if (grad := parameter.grad) is not None]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients down to a norm of at most `max_norm` together, and return the norm they had."""
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, but it is {norm_type}")
    pairs = _with_gradients(parameters)
    if not pairs:
        return oarlock.zeros([])
    with oarlock.no_grad(), converting_inputs(None):
        norm = total_norm([grad for _, grad in pairs], norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"the gradients' norm is {norm.item()}, so they cannot be clipped")
        factor = (max_norm / (norm + 1e-6)).minimum(1)
        for parameter, grad in pairs:
            parameter.grad = grad * factor
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Keep every element of the gradients within `±clip_value`."""
    with oarlock.no_grad(), converting_inputs(None):
        for parameter, grad in _with_gradients(parameters):
            parameter.grad = clipped_values(grad, -clip_value, clip_value)
