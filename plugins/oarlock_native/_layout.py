"""Chooses layouts across ops: images have their channels last from the first window op to the last.

A convolution is then a product, and pooling has whole vectors of channels. Elementwise ops, reductions,
cuts and joins follow the layout of their inputs. A value gets its own layout back only for an op that needs
it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from oarlock.extension.ops import Spec, find_op
from oarlock_native._steps.reductions import ReductionStep, are_neighbours

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock.extension.devices import Segment
    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node, Value

Order = tuple[int, ...]
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

# How many of each op's first inputs are images. The result is one too, but for the weight's gradient.
IMAGE_INPUTS = {
    "conv2d": 1,
    "oarlock.packed_conv2d": 1,
    "quant.conv2d": 1,
    "quant.integer_conv2d": 1,
    "conv2d_input_grad": 1,
    "conv2d_weight_grad": 2,
    "max_pool2d": 1,
    "max_pool2d_grad": 3,
}


class _Twin(NamedTuple):
    """A value's elements, with its axes in `order`."""

    value: Value
    order: Order


def with_channels_last(nodes: Sequence[Node], segment: Segment) -> Sequence[Node]:
    if not any(node.op.name in IMAGE_INPUTS for node in nodes):
        return nodes
    rewriter, outputs = _Rewriter(segment.mutable), set(segment.outputs)
    for node in nodes:
        rewriter.add(node)
        for value in node.outputs:
            if value in outputs:
                rewriter.restore(value)
    return rewriter.nodes


def in_own_layout(node: Node, kernel: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Any:
    """The result of a rewritten node, from the backend's kernel, which takes images with channels first."""
    images = IMAGE_INPUTS.get(node.op.name, 0)
    (result,) = kernel(*[one.transpose(CHANNELS_FIRST) for one in arrays[:images]], *arrays[images:])
    return result.transpose(CHANNELS_LAST) if images and node.op.name != "conv2d_weight_grad" else result


def _permuted(shape: Shape, order: Sequence[int]) -> Shape:
    padded = (1,) * (len(order) - len(shape)) + shape
    return tuple(padded[axis] for axis in order)


class _Rewriter:
    def __init__(self, mutable: frozenset[Value]) -> None:
        self.nodes: list[Node] = []
        self._mutable = mutable
        self._only_twin: dict[Value, _Twin] = {}  # values that have not been computed in their own layout
        self._twins: dict[tuple[Value, Order], Value] = {}

    def add(self, node: Node) -> None:
        self._model = node
        name, twins = node.op.name, [self._only_twin[one] for one in node.inputs if one in self._only_twin]
        rank = len(node.outputs[0].spec.shape) if node.outputs else None
        if images := IMAGE_INPUTS.get(name):
            inputs = [self._twin(one, CHANNELS_LAST) for one in node.inputs[:images]]
            inputs += map(self.restore, node.inputs[images:])
            result = node.outputs[0] if name == "conv2d_weight_grad" else self._new(node, CHANNELS_LAST)
            self.nodes.append(attrs.evolve(node, inputs=tuple(inputs), outputs=(result,)))
        elif name == "transpose" and (twins or self._enters(node)):
            value, order = twins[0] if twins else (node.inputs[0], range(4))
            self._keep(node.outputs[0], value, tuple(map(node.attributes["order"].index, order)))
        elif "elementwise" in node.op.traits and (alike := [one for one in twins if len(one.order) == rank]):
            order = alike[0].order
            inputs = [self._twin(one, order) for one in node.inputs]
            result = self._new(node, order)
            self._emit(node, inputs, result, **{"shape": result.spec.shape} if name == "broadcast_to" else {})
        elif name in ("concat", "split", "slice") and twins:
            order = twins[0].order
            inputs = [self._twin(one, order) for one in node.inputs]
            outputs = tuple(
                self._keep(one, _reshaped(one, _permuted(one.spec.shape, order)), order)
                for one in node.outputs
            )
            attributes = {**node.attributes, "axis": order.index(node.attributes["axis"] % len(order))}
            self.nodes.append(
                attrs.evolve(node, inputs=tuple(inputs), outputs=outputs, attributes=attributes)
            )
        elif name == "reshape" and twins and node.inputs[0].spec.shape == node.outputs[0].spec.shape:
            self._keep(node.outputs[0], *twins[0])
        elif not (twins and ReductionStep.supports(node) and self._reduce(node, twins[0])):
            for value in node.inputs:
                self.restore(value)
            self.nodes.append(node)

    def _enters(self, node: Node) -> bool:
        """Whether this transposes images that had their channels last to begin with."""
        return node.attributes["order"] == CHANNELS_FIRST and node.inputs[0] not in self._mutable

    def _reduce(self, node: Node, twin: _Twin) -> bool:
        reduced = node.attributes["axes"]
        if not are_neighbours(axes := tuple(sorted(map(twin.order.index, reduced)))):
            return False
        kept = [axis for axis in twin.order if node.attributes["keepdim"] or axis not in reduced]
        self._emit(node, [twin.value], self._new(node, tuple(map(sorted(kept).index, kept))), axes=axes)
        return True

    def restore(self, value: Value) -> Value:
        """Compute `value` in its own layout, unless that has been done."""
        if twin := self._only_twin.pop(value, None):
            self._move(twin.value, value, tuple(map(twin.order.index, range(len(twin.order)))))
        return value

    def _twin(self, value: Value, order: Order) -> Value:
        if (value, order) in self._twins:
            return self._twins[value, order]
        if not value.spec.shape:
            return self.restore(value)
        source, shape = self.restore(value), _permuted(value.spec.shape, range(len(order)))
        if value in self._mutable:  # a view of it would see later updates
            source = self._emit(self._made("copy"), [source], _reshaped(value, value.spec.shape))
        if shape != value.spec.shape:
            source = self._emit(self._made("reshape"), [source], _reshaped(value, shape), shape=shape)
        twin = self._move(source, _reshaped(value, _permuted(shape, order)), order)
        if value not in self._mutable:
            self._twins[value, order] = twin
        return twin

    def _move(self, source: Value, result: Value, order: Order) -> Value:
        moved = [axis for axis in order if source.spec.shape[axis] != 1]
        if moved == sorted(moved):
            return self._emit(self._made("reshape"), [source], result, shape=result.spec.shape)
        return self._emit(self._made("transpose"), [source], result, order=order)

    def _new(self, node: Node, order: Order) -> Value:
        (value,) = node.outputs
        return self._keep(value, _reshaped(value, _permuted(value.spec.shape, order)), order)

    def _keep(self, value: Value, twin: Value, order: Order) -> Value:
        self._only_twin[value], self._twins[value, order] = _Twin(twin, order), twin
        return twin

    def _made(self, name: str) -> Node:
        return attrs.evolve(self._model, op=find_op(name), attributes={})

    def _emit(self, model: Node, inputs: Sequence[Value], result: Value, **changed: Any) -> Value:
        attributes = {**model.attributes, **changed}
        self.nodes.append(attrs.evolve(model, inputs=tuple(inputs), outputs=(result,), attributes=attributes))
        return result


def _reshaped(value: Value, shape: Shape) -> Value:
    return attrs.evolve(value, name=f"{value.name}'", spec=Spec(shape, value.spec.dtype), kind="result")
