"""Adding gradients to a Program."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.state import overriding
from oarlock._kernel.executor.passes import drop_unused
from oarlock._kernel.ir.modes import program_guard, recording_program
from oarlock._kernel.ir.tensor import Tensor
from oarlock._ops.gradients import grad

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from oarlock._kernel.ir.program import Program


def _recording(tensor: object) -> tuple[Program, ExitStack]:
    program = tensor._storage.program if isinstance(tensor, Tensor) else None
    if program is None:
        raise TypeError("expected a result of a Program; in eager mode, use backward() or oarlock.grad")
    stack = ExitStack()
    if recording_program() is not program:
        stack.enter_context(program_guard(program))
    return program, stack


def _tensors(program: Program, items: Any) -> list[Tensor]:
    listed = [items] if isinstance(items, Tensor | str) else list(items or ())
    return [program.var(item) if isinstance(item, str) else item for item in listed]


def append_backward(
    loss: Tensor,
    parameter_list: Iterable[Tensor | str] | None = None,
    no_grad_set: Iterable[Tensor | str] | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """Record the backward pass of `loss`, and return each trainable parameter with its gradient.

    Args:
        loss: What to differentiate.
        parameter_list: The parameters wanted, or their names; all of the program's by default.
        no_grad_set: Parameters or results to treat as constants.
    """
    program, stack = _recording(loss)
    with stack:
        wanted = program.all_parameters() if parameter_list is None else _tensors(program, parameter_list)
        for tensor in _tensors(program, no_grad_set):
            stack.enter_context(overriding(tensor, stop_gradient=True))
        for parameter in wanted:
            parameter.clear_grad(set_to_zero=False)
        loss.backward()
        return [(one, gradient) for one in wanted if (gradient := one.grad) is not None]


def gradients(
    targets: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    target_gradients: Tensor | Sequence[Tensor | None] | None = None,
    no_grad_set: Iterable[Tensor | str] | None = None,
) -> list[Any]:
    """Record the gradients of `targets` for each of `inputs`; `None` for one that they do not depend on."""
    program, stack = _recording(targets if isinstance(targets, Tensor) else next(iter(targets), None))
    with stack:
        roots, wanted, constants = (_tensors(program, items) for items in (targets, inputs, no_grad_set))
        found = grad(roots, wanted, target_gradients, None, True, allow_unused=True, no_grad_vars=constants)
    nodes = drop_unused(program.clone(for_test=True)._nodes, map(program._value_of, roots))
    feeds = {value for node in nodes for value in node.inputs if value.kind == "feed"}
    for tensor, gradient in zip(wanted, found, strict=True):
        if gradient is None and not constants and program._find_value(tensor) in feeds:
            raise ValueError(
                f"the targets depend on {tensor.name}, but have no gradient for it; set its stop_gradient to "
                "False before any op uses it"
            )
    return found
