"""PyLayer: a function with a backward of the user's own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.shapes import same_spec
from oarlock._kernel.base.state import overriding, thread
from oarlock._kernel.ir.graph import GradientContext, attach_gradient_node
from oarlock._kernel.ir.modes import recording_program
from oarlock._kernel.ir.op import Op
from oarlock._kernel.ir.tensor import Tensor

if TYPE_CHECKING:
    from collections.abc import Sequence


class PyLayerContext:
    """What `forward` leaves for `backward`. Any attribute may be set on it."""

    def __init__(self) -> None:
        self._saved: list[tuple[Any, int]] = []
        self._constant: list[Tensor] = []
        self._restored: tuple[Any, ...] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`. Editing one in place before then is an error."""
        self._saved = [(one, one._storage.version if isinstance(one, Tensor) else 0) for one in tensors]

    def saved_tensor(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given."""
        return tuple(one for one, _ in self._saved) if self._restored is None else self._restored

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Give these results `stop_gradient=True`. `backward` gets zeros for them."""
        self._constant = list(tensors)


class PyLayer:
    """Subclass this with static methods `forward(ctx, *args)` and `backward(ctx, *grads)`, and call `apply`.

    `backward` gets a gradient for each tensor that `forward` returned, and returns one, or `None`, for each
    tensor that it was given. In a Program both are recorded, and so must keep to oarlock's ops.
    """

    forward: Any
    backward: Any

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        context = PyLayerContext()
        inputs = _tensors_in([*args, *kwargs.values()])
        versions = [tensor._storage.version for tensor in inputs]
        with overriding(thread, grad_enabled=False):
            returned = cls.forward(context, *args, **kwargs)
        results = _tensors_in([returned])
        if not results:
            raise ValueError(f"{cls.__name__}.forward must return at least one Tensor")
        if not thread.grad_enabled or all(tensor.stop_gradient for tensor in inputs):
            return _replaced(returned, [result.detach() for result in results])

        if thread.trace is not None:
            thread.trace.has_py_layer = True
        # New tensors, so that the graph neither changes an input that was returned nor refers to itself.
        outputs = [one.detach().clone() if recording_program() else one._snapshot() for one in results]
        positions = [_position(one, results) for one, _ in context._saved]
        op = Op(f"{cls.__name__}.apply", list, _gradient, saves="nothing", traits={"reentrant"})
        attributes = {"layer": cls, "context": context, "positions": positions}
        attach_gradient_node(op, attributes, inputs, outputs)
        for result, output in zip(results, outputs, strict=True):
            if _position(result, context._constant) is not None:
                output._origin, output.stop_gradient = None, True
        for tensor, version in zip(inputs, versions, strict=True):
            if tensor._storage.version != version and not tensor.stop_gradient:
                if tensor.is_leaf or (position := _position(tensor, results)) is None:
                    raise RuntimeError(
                        f"{cls.__name__}.forward edits {tensor.name} in place, which needs a gradient; that "
                        "input must be no leaf, and be returned. Otherwise edit a clone()"
                    )
                tensor._origin = outputs[position]._origin
        return _replaced(returned, outputs)


def _position(item: object, tensors: Sequence[Tensor]) -> int | None:
    return next((index for index, tensor in enumerate(tensors) if tensor is item), None)


def _tensors_in(items: Sequence[Any]) -> list[Tensor]:
    nested = (_tensors_in(item) if isinstance(item, list | tuple) else [item] for item in items)
    return [item for found in nested for item in found if isinstance(item, Tensor)]


def _replaced(item: Any, tensors: list[Tensor]) -> Any:
    if isinstance(item, list | tuple):
        parts = [_replaced(part, tensors) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return tensors.pop(0) if isinstance(item, Tensor) else item


def _gradient(node: GradientContext, *grads: Tensor) -> list[Tensor | None]:
    layer, context = node.attributes["layer"], node.attributes["context"]
    restored = []
    for (saved, version), position in zip(context._saved, node.attributes["positions"], strict=True):
        if isinstance(saved, Tensor) and saved._storage.version != version:
            raise RuntimeError(
                f"the gradient of {layer.__name__} needs a saved tensor ({saved.spec}), which has been "
                "edited in place since; edit it after backward(), or edit a clone()"
            )
        if position is not None:  # a saved result leads back to this op, for second derivatives
            saved = Tensor._wrap(saved._storage)
            saved._origin, saved.stop_gradient = (node, position), False
        restored.append(saved)
    # Each gradient is the function's own: it may edit it in place.
    given = [grad.clone() for grad in grads]
    with overriding(context, _restored=tuple(restored)):
        returned = layer.backward(context, *given)

    passed = [
        one
        for item in (returned if isinstance(returned, list | tuple) else [returned])
        for one in (item if isinstance(item, list | tuple) else [item])
    ]
    if len(passed) != len(node.input_specs):
        raise ValueError(
            f"{layer.__name__}.backward returned {len(passed)} gradients, but forward was given "
            f"{len(node.input_specs)} tensors; return one, or None, for each"
        )
    for index, (grad, spec) in enumerate(zip(passed, node.input_specs, strict=True)):
        with overriding(thread, requirements=[]):
            fits = isinstance(grad, Tensor) and same_spec(grad.spec, spec)
        if grad is not None and node.needs(index) and not fits:
            raise ValueError(
                f"{layer.__name__}.backward returned {getattr(grad, 'spec', type(grad).__name__)} for input "
                f"{index}, which is {spec}; a gradient must be a Tensor of the same shape and dtype"
            )
    return [one.to_dense() if hasattr(one, "to_dense") else one for one in passed]
