"""Reading and writing at given positions, and finding positions."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from oarlock_onnx._emitters.movement import count
from oarlock_onnx._emitters.registry import emits

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.ops import Size
    from oarlock.extension.programs import Node
    from oarlock_onnx._emitters.builder import Builder


def _coordinates(graph: Builder, indices: Sequence[str]) -> str:
    """The indices, broadcast together, along a new last axis."""
    wide = [graph.cast(index, "int64") for index in indices]
    shape = graph.op("Shape", functools.reduce(functools.partial(graph.op, "Add"), wide))
    columns = (graph.op("Unsqueeze", graph.op("Expand", index, shape), graph.sizes([-1])) for index in wide)
    return graph.op("Concat", *columns, axis=-1)


def _swapped(graph: Builder, x: str, first: int, second: int, rank: int) -> str:
    """The first `first` axes moved behind the next `second`."""
    order = [*range(first, first + second), *range(first), *range(first + second, rank)]
    return graph.op("Transpose", x, perm=order) if first and second else x


@emits("gather")
def _gather(graph: Builder, node: Node, x: str, *indices: str, axis: int, **checks: Any) -> str:
    if len(indices) == 1:
        wide = node.inputs[1].spec.dtype.itemsize >= 4
        return graph.op("Gather", x, indices[0] if wide else graph.cast(indices[0], "int64"), axis=axis)
    rank, result_rank = len(node.inputs[0].spec.shape), len(node.outputs[0].spec.shape)
    picked = graph.op("GatherND", _swapped(graph, x, axis, len(indices), rank), _coordinates(graph, indices))
    return _swapped(graph, picked, result_rank - rank + len(indices), axis, result_rank)


@emits("scatter", "scatter_add")
def _scatter(graph: Builder, node: Node, x: str, updates: str, *indices: str, axis: int, wraps: bool) -> str:
    shape, coordinates = node.inputs[0].spec.shape, _coordinates(graph, indices)
    index_rank = max(len(value.spec.shape) for value in node.inputs[2:])
    around = graph.sizes(shape[:axis]), graph.sizes(shape[axis + len(indices) :])
    chosen = graph.op("Concat", around[0], graph.op("Shape", coordinates, end=-1), around[1], axis=0)
    spread = _swapped(
        graph, graph.op("Expand", updates, chosen), axis, index_rank, len(shape) - len(indices) + index_rank
    )
    leading = _swapped(graph, x, axis, len(indices), len(shape))
    result = graph.op(
        "ScatterND", leading, coordinates, spread, reduction="add" if "add" in node.op.name else "none"
    )
    return _swapped(graph, result, len(indices), axis, len(shape))


@emits("one_hot")
def _one_hot(graph: Builder, node: Node, labels: str, *, classes: Size) -> str:
    column = graph.op("Unsqueeze", graph.cast(labels, "int64"), graph.sizes([-1]))
    return graph.op("Equal", column, count(graph, None, size=classes))


@emits("argsort")
def _argsort(graph: Builder, node: Node, x: str, *, axis: int, descending: bool) -> str:
    x = graph.cast(x, "int32") if node.inputs[0].spec.dtype == "bool" else x
    everything = graph.sizes([node.inputs[0].spec.shape[axis]])
    return graph.several("TopK", 2, x, everything, axis=axis, largest=int(descending))[1]


@emits("nonzero")
def _nonzero(graph: Builder, node: Node, x: str) -> str:
    return graph.op("Transpose", graph.op("NonZero", graph.cast(x, "bool")))


@emits("oarlock.sizes")
def _sizes(graph: Builder, node: Node, counts: str) -> list[str]:
    shapes = (
        graph.op("Concat", graph.op("Gather", counts, graph.sizes([at])), graph.sizes([0]), axis=0)
        for at in range(len(node.outputs))
    )
    blanks = (graph.op("ConstantOfShape", graph.op("Max", shape, graph.constant(0))) for shape in shapes)
    return [graph.cast(blank, "bool") for blank in blanks]
