"""What calibration needs to know of a graph's shape."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from oarlock_asp._graph import passes_through

if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Mapping, Sequence

    from oarlock.extension import Node, Shape, Value


def needed_for(uses: Collection[Node], values: Iterable[Value], nodes: Sequence[Node]) -> list[Node]:
    """The uses, and what computes their inputs or `values`, or finds a size."""
    needed, kept = set(values), list["Node"]()
    for node in reversed(nodes):
        if node in uses or (node.finds and kept) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def residuals(uses: Iterable[Node], nodes: Sequence[Node]) -> dict[Node, Value]:
    """For each use whose results go nowhere but into a sum with an earlier result: that result."""
    readers: dict[Value, dict[Node, None]] = defaultdict(dict)
    made_at: dict[Value, int] = {}
    computed: set[Value] = set()  # from the feeds, as opposed to from variables alone
    for index, node in enumerate(nodes):
        for value in node.inputs:
            readers[value][node] = None
        made_at.update(dict.fromkeys(node.outputs, index))
        if any(value.kind == "feed" or value in computed for value in node.inputs):
            computed.update(node.outputs)

    found = {}
    for use in uses:
        (value,) = use.outputs
        while len(readers[value]) == 1:
            (reader,) = readers[value]
            others = [one for one in reader.inputs if one is not value and one in computed]
            if not (passes_through(reader) or reader.op.name in ("add", "copy", "reshape")):
                break
            if math.prod(reader.outputs[0].spec.shape) != math.prod(value.spec.shape):
                break
            if others:
                if made_at[others[0]] < made_at[use.outputs[0]] and reader.op.name == "add":
                    found[use] = others[0]
                break
            value = reader.outputs[0]
    return found


def earlier_shapes(value: Value, makers: Mapping[Value, Node]) -> list[Shape]:
    """Its shape, and those that its rows had before: a reshape may have merged samples and positions."""
    shapes = [value.spec.shape]
    while (maker := makers.get(value)) is not None:
        same_rows = [one for one in maker.inputs if one.spec.shape[:-1] == value.spec.shape[:-1]]
        if maker.op.name != "reshape" and (not same_rows or maker.op.name in ("transpose", "gather")):
            break
        value = (same_rows or maker.inputs)[0]
        shapes.append(value.spec.shape)
    return list(dict.fromkeys(shapes))
