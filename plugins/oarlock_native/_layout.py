"""Chooses layouts across ops: images have their channels last from the first window op to the last.

A convolution is then a product, and pooling has whole vectors of channels. Elementwise ops, reductions,
cuts and joins follow the layout of their inputs. A value gets its own layout back only for an op that needs
it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from oarlock.extension.ops import Spec, find_op
from oarlock_native._steps.assembling import with_joins_in_place
from oarlock_native._steps.box_sums import BOX_SUMS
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
    "oarlock.conv2d_transpose": 1,
    "conv2d_input_grad": 1,
    "conv2d_weight_grad": 2,
    "tiled.conv2d": 1,
    "tiled.conv2d_input_grad": 1,
    "kept.conv2d_weight_grad": 2,
    "max_pool2d": 1,
    "max_pool2d_grad": 3,
    **dict.fromkeys(BOX_SUMS, 1),
}
_WEIGHT_GRADIENTS = ("conv2d_weight_grad", "kept.conv2d_weight_grad")
_WEIGHTED = ("conv2d", "oarlock.conv2d_transpose")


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
    return with_joins_in_place(rewriter.nodes, segment.outputs)


def in_own_layout(node: Node, kernel: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Any:
    """The result of a rewritten node, from the backend's kernel, which takes images with channels first."""
    images = IMAGE_INPUTS.get(node.op.name, 0)
    others = [
        one[:, :, None] if node.op.name in _WEIGHTED and one.ndim == 3 else one for one in arrays[images:]
    ]
    (result,) = kernel(*[one.transpose(CHANNELS_FIRST) for one in arrays[:images]], *others)
    return result.transpose(CHANNELS_LAST) if images and node.op.name not in _WEIGHT_GRADIENTS else result


def _permuted(shape: Shape, order: Sequence[int]) -> Shape:
    padded = (1,) * (len(order) - len(shape)) + shape
    return tuple(padded[axis] for axis in order)


def _with_height(shape: Shape, axis: int = 1) -> Shape:
    return (*shape[:axis], 1, *shape[axis:])


def _adds_height(sequence: Value, image: Value, axis: int) -> bool:
    return len(sequence.spec.shape) == 3 and _with_height(sequence.spec.shape, axis) == image.spec.shape


def _keeps_axes_in_order(resize: Node, order: Order) -> bool:
    """Whether its axes still follow one another as its shape rule wants."""
    places = [order.index(axis) for axis, *_ in resize.attributes["axes"]]
    return places == sorted(places)


def _past_unit_axes(reshape: Node, order: Order) -> Order | None:
    """The same layout for its result, if it only adds and drops axes of size 1, as a 1-D convolution does."""
    old, new = reshape.inputs[0].spec.shape, reshape.outputs[0].spec.shape
    had, has = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    if len(had) < 2 or [old[axis] for axis in had] != [new[axis] for axis in has]:
        return None
    moved = [has[had.index(axis)] for axis in order if axis in had]
    channels_last = (0, *range(2, len(new)), 1)
    if [axis for axis in channels_last if axis in has] == moved:
        return channels_last
    return (*(axis for axis in range(len(new)) if axis not in has), *moved)


class _Rewriter:
    def __init__(self, mutable: frozenset[Value]) -> None:
        self.nodes: list[Node] = []
        self._mutable = mutable
        self._only_twin: dict[Value, _Twin] = {}  # values that have not been computed in their own layout
        self._twins: dict[tuple[Value, Order], Value] = {}
        # A 1-D convolution is a 2-D one between reshapes, which would hide its weight and its epilogue.
        self._stored_as: dict[Value, Value] = {}  # for a weight with a height of 1: the variable without it
        self._images: dict[Value, Value] = {}  # for a sequence's twin: the same with a height of 1

    def add(self, node: Node) -> None:
        self._model = node
        name, twins = node.op.name, [self._only_twin[one] for one in node.inputs if one in self._only_twin]
        rank = len(node.outputs[0].spec.shape) if node.outputs else None
        if images := IMAGE_INPUTS.get(name):
            inputs = [self._twin(one, CHANNELS_LAST) for one in node.inputs[:images]]
            inputs += map(self.restore, node.inputs[images:])
            if name in _WEIGHTED and node.attributes["groups"] == 1:
                inputs[1] = self._stored_as.get(inputs[1], inputs[1])
            result = node.outputs[0] if name in _WEIGHT_GRADIENTS else self._new(node, CHANNELS_LAST)
            self.nodes.append(attrs.evolve(node, inputs=tuple(inputs), outputs=(result,)))
        elif name == "transpose" and (twins or self._enters(node)):
            value, order = twins[0] if twins else (node.inputs[0], range(4))
            self._keep(node.outputs[0], value, tuple(map(node.attributes["order"].index, order)))
        elif "elementwise" in node.op.traits and (alike := [one for one in twins if len(one.order) == rank]):
            self._elementwise(node, alike[0].order)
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
        elif (
            name in ("oarlock.resize", "oarlock.resize_grad")
            and twins
            and _keeps_axes_in_order(node, twins[0].order)
        ):
            value, order = twins[0]
            axes = tuple((order.index(axis), *rest) for axis, *rest in node.attributes["axes"])
            self._emit(node, [value], self._new(node, order), axes=axes)
        elif name == "reshape" and twins and node.inputs[0].spec.shape == node.outputs[0].spec.shape:
            self._keep(node.outputs[0], *twins[0])
        elif name == "reshape" and twins and (kept := _past_unit_axes(node, twins[0].order)):
            self._reshape(node, twins[0].value, kept)
        elif not (twins and ReductionStep.supports(node) and self._reduce(node, twins[0])):
            for value in node.inputs:
                self.restore(value)
            self.nodes.append(node)
            is_stored = name == "reshape" and node.inputs[0].kind == "state"
            if (
                is_stored
                and node.inputs[0] not in self._mutable
                and _adds_height(node.inputs[0], node.outputs[0], axis=2)
            ):
                self._stored_as[node.outputs[0]] = node.inputs[0]

    def _elementwise(self, node: Node, order: Order) -> None:
        inputs, result = [self._twin(one, order) for one in node.inputs], self._new(node, order)
        is_sequence = any(one in self._images for one in inputs)
        target = _reshaped(result, _with_height(result.spec.shape)) if is_sequence else result
        inputs = list(map(self._image, inputs)) if is_sequence else inputs
        self._emit(
            node, inputs, target, **{"shape": target.spec.shape} if node.op.name == "broadcast_to" else {}
        )
        if is_sequence:
            self._images[result] = target
            self._emit(self._made("reshape"), [target], result, shape=result.spec.shape)

    def _image(self, sequence: Value) -> Value:
        if sequence in self._images or not sequence.spec.shape:
            return self._images.get(sequence, sequence)
        shape = _with_height(sequence.spec.shape)
        return self._emit(self._made("reshape"), [sequence], _reshaped(sequence, shape), shape=shape)

    def _reshape(self, node: Node, twin: Value, order: Order) -> None:
        result = self._new(node, order)
        if twin in self._images and _adds_height(twin, result, axis=1):
            self._keep(node.outputs[0], self._images[twin], order)
            return
        self._emit(node, [twin], result, shape=result.spec.shape)
        if _adds_height(result, twin, axis=1):
            self._images[result] = twin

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
