"""What an optimizer does with all its parameters on every step, with one look at the mode for them all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.state import thread
from oarlock._kernel.ir.tensor import Parameter, Tensor

if TYPE_CHECKING:
    from collections.abc import Iterable


def gradients_of(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each of these that is trainable and has a gradient, with that gradient."""
    are_their_own = thread.trace is None and not thread.live_gradients
    pairs = []
    for parameter in parameters:
        if not parameter.stop_gradient:
            grad = parameter._grad if are_their_own else None
            if grad is not None or (grad := parameter.grad) is not None:
                pairs.append((parameter, grad))
    return pairs


def clear_gradients(parameters: Iterable[Tensor], set_to_zero: bool = True) -> None:
    """`clear_grad` of each."""
    zeroes_their_own = set_to_zero and thread.trace is None and not thread.live_gradients
    for parameter in parameters:
        grad = parameter._grad
        if zeroes_their_own and type(grad) is Tensor and grad._storage.value is None:
            parameter._grad, parameter._zeroed = None, "dense"
        else:
            parameter.clear_grad(set_to_zero)


def update_sources(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Any] | None:
    """What decides the ops of these updates, beside an optimizer's options, to compare with another step's.

    It is `None` unless all are Parameters with dense gradients.
    """
    sources: list[Any] = []
    for parameter, grad in pairs:
        if type(parameter) is not Parameter or type(grad) is not Tensor:
            return None
        factor = parameter.optimize_attr["learning_rate"]
        sources += parameter._storage, parameter.regularizer, factor, grad._storage.spec
    return sources


class updating:
    """A block whose ops update parameters: not differentiated or converted, and left out of a test clone."""

    def __enter__(self) -> None:
        self._outside = thread.grad_enabled, thread.role, thread.converter
        thread.grad_enabled, thread.role, thread.converter = False, "optimize", None

    def __exit__(self, *exception: object) -> None:
        thread.grad_enabled, thread.role, thread.converter = self._outside
