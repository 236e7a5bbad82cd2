"""Casts between float32 and 16 bits, placed so that they fuse and so that values are stored in 16 bits.

Every value keeps its bits. Nodes that the new ones replace stay, until unused nodes are dropped.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.ops import Spec, find_op, is_narrow
from oarlock_native._codegen import targets
from oarlock_native._kernels.narrow import can_convert
from oarlock_native._steps.pooling import tile_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.programs import Node, Value

FLOAT32 = np.dtype("float32")


def twin_of(value: Value, dtype: Any) -> Value:
    return attrs.evolve(value, name=f"{value.name}'", spec=Spec(value.spec.shape, dtype), kind="result")


def cast_node(model: Node, source: Value, target: Value) -> Node:
    attributes = {"dtype": target.spec.dtype}
    return attrs.evolve(model, op=find_op("cast"), inputs=(source,), outputs=(target,), attributes=attributes)


def _converts(node: Node) -> bool:
    dtypes = {one.spec.dtype for one in node.inputs + node.outputs}
    others = dtypes - {FLOAT32}
    return (
        node.op.name == "cast"
        and len(others) == 1 < len(dtypes)
        and all(is_narrow(one) and can_convert(targets.host(), one.name) for one in others)
    )


def _selects(node: Node) -> bool:
    """Whether each element of its result is one of its inputs', or zero."""
    if node.op.name == "max_pool2d_grad":
        return tile_of(node) is not None
    return node.op.name in ("reshape", "transpose", "relu", "max_pool2d", "copy")


class Casts:
    """Nodes in order. A value is cast once, right after it is made, so that the cast joins that loop."""

    def __init__(self, mutable: frozenset[Value]) -> None:
        self._mutable = mutable
        self._runs: list[list[Node]] = []
        self._makers: dict[Value, tuple[Node, list[Node]]] = {}
        self._twins: dict[Value, dict[Any, Value]] = {}
        self._sources: dict[Value, Value] = {}  # what each value is a cast of
        self._casts: dict[Value, list[Value]] = defaultdict(list)  # and the other way

    def nodes(self) -> list[Node]:
        return [node for run in self._runs for node in run]

    def add(self, node: Node, after: Value | None = None) -> Value:
        """At the end, or with the maker of `after`. Returns its result."""
        if after not in self._makers:
            self._runs.append([])
        run = self._makers[after][1] if after in self._makers else self._runs[-1]
        run.append(node)
        self._makers |= dict.fromkeys(node.outputs, (node, run))
        if _converts(node):
            self._sources[node.outputs[0]] = node.inputs[0]
            self._casts[node.inputs[0]].append(node.outputs[0])
        elif node.assigned:
            self._twins.pop(node.assigned, None)
            for outdated in self._casts.pop(node.assigned, ()):
                del self._sources[outdated]
        return (node.outputs or node.inputs)[0]

    def source_of(self, value: Value) -> Value | None:
        """What `value` is a cast of, if that still has the same elements."""
        return self._sources.get(value)

    def converted(self, model: Node, value: Value, dtype: Any) -> Value:
        if value.spec.dtype == dtype:
            return value
        source, twins = self.source_of(value), self._twins.setdefault(value, {})
        if source and source.spec.dtype == dtype and is_narrow(dtype) and source not in self._mutable:
            return source
        if dtype not in twins:
            maker = self._makers[value][0] if value in self._makers else None
            if maker and maker.op.name == "reshape" and maker.inputs[0] not in self._mutable:
                inner = self.converted(model, maker.inputs[0], dtype)
                twins[dtype] = self.add(
                    attrs.evolve(maker, inputs=(inner,), outputs=(twin_of(value, dtype),))
                )
            else:
                twins[dtype] = self.add(cast_node(model, value, twin_of(value, dtype)), after=value)
        return twins[dtype]


def with_narrow_storage(nodes: Sequence[Node], mutable: frozenset[Value]) -> Sequence[Node]:
    """A float32 value that has only 16 bits is kept in 16, and widened by each loop that reads it."""
    if not any(map(_converts, nodes)):
        return nodes
    casts, same = Casts(mutable), dict["Value", "Value"]()

    def narrow_form(value: Value) -> Value | None:
        source = casts.source_of(value) if value.spec.dtype == FLOAT32 else None
        return None if source in mutable else source

    for old in nodes:
        node = attrs.evolve(old, inputs=tuple(same.get(one, one) for one in old.inputs))
        narrow = [narrow_form(one) for one in node.inputs]
        if _converts(node) and node.inputs[0].spec.dtype == FLOAT32:
            (result,) = node.outputs
            same[result] = casts.converted(node, node.inputs[0], result.spec.dtype)
        elif _selects(node) and len(dtypes := {one and one.spec.dtype for one in narrow}) == 1 and narrow[0]:
            (result,) = node.outputs
            twin = twin_of(result, dtypes.pop())
            node = cast_node(
                node,
                casts.add(attrs.evolve(node, inputs=tuple(filter(None, narrow)), outputs=(twin,))),
                result,
            )
        elif any(narrow) and "elementwise" in node.op.traits:
            inputs = [
                casts.add(cast_node(node, source, twin_of(source, FLOAT32))) if source else value
                for value, source in zip(node.inputs, narrow, strict=True)
            ]
            node = attrs.evolve(node, inputs=tuple(inputs))
        casts.add(node)
    return casts.nodes()
