"""Who makes and who reads each value of a segment."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.devices import Segment
    from oarlock.extension.programs import Node, Value
    from oarlock_native._steps.attention_ops import Order


class Destination(NamedTuple):
    """Where a fused node writes a result."""

    value: Value
    order: Order
    passed: list[Node]  # which the fused node replaces


class Scaling(NamedTuple):
    node: Node
    source: Value
    factor: Value
    divides: bool


def is_scalar(value: Value) -> bool:
    return value.spec.dtype == "float32" and all(size == 1 for size in value.spec.shape)


class Graph:
    def __init__(self, nodes: Sequence[Node], segment: Segment) -> None:
        self._mutable = segment.mutable
        self._makers = {value: node for node in nodes if self.is_steady(node) for value in node.outputs}
        self._made = {value for node in nodes for value in node.outputs}
        self.places = {node: place for place, node in enumerate(nodes)}
        self.readers: dict[Value, list[Node | None]] = defaultdict(
            list, {one: [None] for one in segment.outputs}
        )
        for node in nodes:
            for value in node.inputs:
                self.readers[value].append(node)

    def is_steady(self, node: Node) -> bool:
        """A variable may have changed by the time that a fused node reads it."""
        return self._mutable.isdisjoint(node.inputs)

    def is_made(self, value: Value) -> bool:
        return value in self._made

    def fuse(self, fused: Node, absorbed: Sequence[Node]) -> None:
        """A later match must neither reach back through what is `absorbed`, nor absorb what `fused` reads."""
        for node in absorbed:
            self._makers.pop(node.outputs[0], None)
        for value in fused.inputs:
            self.readers[value].append(fused)

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 else None

    def maker(self, value: Value, *names: str) -> Node | None:
        node = self._makers.get(value)
        if node and node.op.name == "reshape" and node.inputs[0].spec.shape == value.spec.shape:
            return self.maker(node.inputs[0], *names)
        return node if node and node.op.name in names else None

    def inputs(self, value: Value | None, name: str) -> tuple[Any, ...]:
        """Those of the node that makes `value` if it is such an op, and `None` for any more."""
        node = value and self.maker(value, name)
        return (*(node.inputs if node else ()), None, None, None)

    def reduced(self, value: Value | None, name: str) -> Any:
        """What `value` is that reduction of, along its last axis."""
        node = value and self.maker(value, name)
        if (
            node
            and node.attributes["keepdim"]
            and node.attributes["axes"] == (len(node.inputs[0].spec.shape) - 1,)
        ):
            return node.inputs[0]
        return None

    def scaling(self, value: Value) -> Scaling | None:
        """How `value` is another one times a number, or divided by it."""
        if (node := self.maker(value, "multiply", "divide")) is None:
            return None
        divides = node.op.name == "divide"
        source, factor = node.inputs[:: 1 if divides or is_scalar(node.inputs[1]) else -1]
        return (
            Scaling(node, source, factor, divides)
            if is_scalar(factor) and source.spec == value.spec
            else None
        )

    def transposed(self, value: Value) -> tuple[Value, Order] | None:
        shape = value.spec.shape
        if node := self.maker(value, "transpose"):
            return node.inputs[0], node.attributes["order"]
        # One of torch's exporters merges the leading axes first.
        if (stack := self.inputs(value, "reshape")[0]) and (node := self.maker(stack, "transpose")):
            whole = self.inputs(node.inputs[0], "reshape")[0]
            is_swap = node.attributes["order"] == (0, 2, 1) and stack.spec.shape[1:] == shape[2:]
            if is_swap and whole and whole.spec.shape == (*shape[:2], *shape[:1:-1]):
                return whole, (0, 1, 3, 2)
        return None

    def ungrouped(self, value: Value, order: Order) -> tuple[Value, Order] | None:
        """Shared heads are repeated by a reshape to `[items, groups, 1, ...]`, a broadcast and a reshape."""
        shape = value.spec.shape
        repeated = self.inputs(value, "reshape")[0]
        single = self.inputs(repeated, "broadcast_to")[0]
        groups = self.inputs(single, "reshape")[0]
        if order != (0, 1, 2, 3) or not groups or len(own := groups.spec.shape) != 4:
            return None
        if single.spec.shape != (*own[:2], 1, *own[2:]) or len(wide := repeated.spec.shape) != 5:
            return None
        is_repeat = wide == (*own[:2], wide[2], *own[2:]) and shape == (own[0], own[1] * wide[2], *own[2:])
        return (groups, order) if is_repeat else None
