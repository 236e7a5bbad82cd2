"""In-place edits. Each gives a tensor a new array and a new version; no array is written to."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from oarlock._kernel import tensor as tensors
from oarlock._kernel.op import Op
from oarlock._kernel.ops.creation import to_tensor, zeros_like
from oarlock._kernel.shapes import Spec, same_spec
from oarlock._kernel.state import thread
from oarlock._kernel.static.modes import recording_program
from oarlock._kernel.static.scope import real_storage

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock._kernel.ops.elementwise import Operand
    from oarlock._kernel.tensor import Tensor


def _assignable(target: Spec, source: Spec) -> list[Spec]:
    if not same_spec(target, source):
        raise ValueError(f"cannot put {source} into a tensor of {target}; shape and dtype must match")
    return []


ASSIGN = Op("assign", _assignable, traits={"elementwise"})
"""`assign(variable, value)` writes to a scope's variable. It is the only op with an effect."""


def set_value(self: Tensor, value: object) -> None:
    """Replace the values, outside autograd. A Program's parameter is set in the current scope, at once."""
    if isinstance(value, tensors.Tensor) and value._storage.value is not None and recording_program():
        _overwrite(self, value.detach())
        return
    storage = real_storage(self._storage)
    keeps_dtype = hasattr(value, "dtype")
    source = to_tensor(value, None if keeps_dtype else self.dtype, storage.device)
    _assignable(storage.spec, source.spec)
    storage.replace(source._storage.array)


def assign(x: object, output: Tensor | None = None) -> Tensor:
    """A copy of `x`, or `output` after `x` has been copied into it. A Program does this on every run."""
    source = x if isinstance(x, tensors.Tensor) else to_tensor(x)
    if output is None:
        return source.clone()
    # A clone has a place in the graph of its own, so that the hooks of the two stay apart.
    return _edit(output, lambda _: source.clone() if thread.grad_enabled else source.detach())


def add_(self: Tensor, y: Operand) -> Tensor:
    """Add `y` in place."""
    return _edit(self, lambda x: x + (x if y is self else y))


def subtract_(self: Tensor, y: Operand) -> Tensor:
    """Subtract `y` in place."""
    return _edit(self, lambda x: x - (x if y is self else y))


def multiply_(self: Tensor, y: Operand) -> Tensor:
    """Multiply by `y` in place."""
    return _edit(self, lambda x: x * (x if y is self else y))


def scale_(self: Tensor, scale: float = 1.0, bias: float = 0.0) -> Tensor:
    """Multiply by `scale` and add `bias`, in place."""
    return _edit(self, lambda x: x * scale + bias if bias else x * scale)


def zero_(self: Tensor) -> Tensor:
    """Fill with zeros."""
    return _edit(self, zeros_like)


def _is_variable(tensor: Tensor) -> bool:
    """Whether a Program keeps `tensor` from run to run."""
    value = tensor._storage.value
    return value is None or value.kind == "state"


def _edit(target: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    if thread.grad_enabled and target.is_leaf and not target.stop_gradient:
        raise RuntimeError(
            f"{target.name} is a leaf that needs a gradient, so it cannot be edited in place; "
            "do it under oarlock.no_grad(), or use set_value"
        )
    recorded_variable = recording_program() is not None and _is_variable(target)
    before = target
    if thread.grad_enabled and not recorded_variable:  # the op's gradient may need the old values
        before = tensors.Tensor._wrap(copy.copy(target._storage))
        before._origin, before.stop_gradient = target._origin, target.stop_gradient
    result = compute(before)
    if recorded_variable and not result.stop_gradient:
        raise RuntimeError(
            f"a Program cannot differentiate through its variable {target.name}; detach() what it is given"
        )
    _overwrite(target, result)
    if thread.grad_enabled and (not result.stop_gradient or not target.is_leaf):
        target._origin, target.stop_gradient = result._origin, result.stop_gradient
    return target


def _overwrite(target: Tensor, source: Tensor) -> None:
    storage = target._storage
    if recording_program() is None:
        storage, new = real_storage(storage), real_storage(source._storage)
        _assignable(storage.spec, new.spec)
        storage.replace(new.share())
        return
    if _is_variable(target):
        ASSIGN.apply(target.detach(), source.detach())
    else:
        _assignable(storage.spec, source.spec)
        storage.value = source.detach().clone()._storage.value
    storage.version += 1
