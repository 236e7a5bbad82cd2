"""Rewrites a segment into what the kernels take, and adds the copies that its views make necessary."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.ops import Op, Spec, find_op, is_narrow
from oarlock.extension.programs import Value
from oarlock_cuda._access import VIEWS, Accesses, kept_shape, viewed
from oarlock_cuda._planning.gemm import GEMM_OPS, can_be_read

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.devices import Segment
    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node

_FLOAT32 = np.dtype("float32")
# Without the trait `elementwise`, so that it stays a view and is not fused.
_BROADCAST = attrs.evolve(find_op("broadcast_to"), traits={"view"})
_FIRST_LARGEST = Op("oarlock.first_largest", lambda x, largest, **options: [])
"""A reduction: the first position at which `x` is `largest`, or NaN."""
_HASH_OF_DRAWS = Op("oarlock.hash_of_draws", lambda **options: [])
"""A look-up: `oarlock.hash_words`, which computes the words of its two `draws` itself."""


class Rewriter:
    """`nodes` compute the segment. Each of `outputs` is a result in a buffer of its own, or all of one."""

    def __init__(self, segment: Segment) -> None:
        self.nodes: list[Node] = []
        self.accesses = Accesses()
        self._copies: dict[tuple[Value, Shape], Value] = {}
        self._words = {one.outputs[0]: one for one in segment.nodes if one.op.name == "oarlock.random_words"}
        for node in segment.nodes:
            self._model = node
            self._add(node)
        unread = self._words.keys() - {*segment.outputs, *(one for node in self.nodes for one in node.inputs)}
        self.nodes = [node for node in self.nodes if unread.isdisjoint(node.outputs)]
        computed = {value for node in self.nodes for value in node.outputs}
        self.outputs = [
            value if self._fills_one_of(computed, value) else self._copy(value) for value in segment.outputs
        ]

    def _fills_one_of(self, buffers: set[Value], value: Value) -> bool:
        access = self.accesses[value]
        return access.buffer in buffers and access.is_whole

    def _add(self, node: Node) -> None:
        name, inputs, attributes = node.op.name, node.inputs, node.attributes
        if name in VIEWS:
            self._view(node)
        elif name in GEMM_OPS:
            operands = self._operand(node, 0), self._operand(node, 1)
            self.nodes.append(attrs.evolve(node, inputs=(*operands, *inputs[2:])))
        elif name == "oarlock.hash_words" and all(one in self._words for one in inputs):
            draws = {"draws": tuple(self._words[one] for one in inputs)}
            self.nodes.append(attrs.evolve(node, op=_HASH_OF_DRAWS, inputs=(), attributes=draws))
        elif name == "argmax":
            axes = (attributes["axis"],)
            largest = self._reduced("max", inputs[0], axes)
            options = {"axes": axes, "keepdim": attributes["keepdim"]}
            self.nodes.append(
                attrs.evolve(node, op=_FIRST_LARGEST, inputs=(inputs[0], largest), attributes=options)
            )
        elif name in ("softmax", "log_softmax"):
            self._narrowed(self._softmax(self._widened(inputs[0]), attributes["axis"], name), node)
        elif name == "scatter_add" and is_narrow(inputs[0].spec.dtype):
            wide = [*map(self._widened, inputs[:2]), *inputs[2:]]
            self._narrowed(self._emit(name, wide, wide[0].spec, **attributes), node)
        else:
            self.nodes.append(node)

    def _view(self, node: Node) -> None:
        if node.op.name == "slice" and node.attributes["step"] < 0 and node is self._model:
            # Copied, so that no other stride is ever negative.
            backwards = self._emit("slice", node.inputs, node.outputs[0].spec, **node.attributes)
            self.nodes.append(attrs.evolve(node, op=find_op("copy"), inputs=(backwards,), attributes={}))
            return
        if (views := viewed(node, self.accesses[node.inputs[0]])) is None:
            self._view(attrs.evolve(node, inputs=(self._copy(node.inputs[0]),)))
            return
        self.accesses.update(zip(node.outputs, views, strict=True))
        self.nodes.append(attrs.evolve(node, op=_BROADCAST) if node.op.name == "broadcast_to" else node)

    def _operand(self, node: Node, side: int) -> Value:
        value = node.inputs[side]
        if can_be_read(node, side, self.accesses[value]):
            return value
        if can_be_read(node, side, Accesses()[value]):
            return self._copy(value)
        return self._copy(value, (*node.outputs[0].spec.shape[:-2], *value.spec.shape[-2:]))

    def _copy(self, value: Value, shape: Shape | None = None) -> Value:
        key = value, value.spec.shape if shape is None else shape
        if key not in self._copies or value.kind == "state":  # which may have been assigned since
            self._copies[key] = self._emit("copy", [value], Spec(key[1], value.spec.dtype))
        return self._copies[key]

    def _softmax(self, x: Value, axis: int, name: str) -> Value:
        axes = (axis % len(x.spec.shape),)
        shifted = self._emit("subtract", [x, self._reduced("max", x, axes)], x.spec)
        powers = self._emit("exp", [shifted], x.spec)
        total = self._reduced("sum", powers, axes)
        if name == "softmax":
            return self._emit("divide", [powers, total], x.spec)
        return self._emit("subtract", [shifted, self._emit("log", [total], total.spec)], x.spec)

    def _reduced(self, name: str, x: Value, axes: tuple[int, ...]) -> Value:
        return self._emit(
            name, [x], Spec(kept_shape(x.spec.shape, axes), x.spec.dtype), axes=axes, keepdim=True
        )

    def _widened(self, x: Value) -> Value:
        return self._emit("cast", [x], Spec(x.spec.shape, _FLOAT32), dtype=_FLOAT32)

    def _narrowed(self, wide: Value, node: Node) -> None:
        attributes = {"dtype": node.outputs[0].spec.dtype}
        self.nodes.append(attrs.evolve(node, op=find_op("cast"), inputs=(wide,), attributes=attributes))

    def _emit(self, name: str, inputs: Sequence[Value], spec: Spec, /, **attributes: Any) -> Value:
        result = Value(f"{inputs[0].name}'", spec, "result", self._model.origin)
        self._add(
            attrs.evolve(
                self._model, op=find_op(name), inputs=tuple(inputs), outputs=(result,), attributes=attributes
            )
        )
        return result
