"""Which axes of a graph's values must be reordered together, and which cannot be reordered at all."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, TypeAlias

from oarlock_asp._graph import Graph, passes_through

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence

    from oarlock.extension.programs import Node, Value

Axis: TypeAlias = "tuple[Value, int]"
Links: TypeAlias = "Iterator[Sequence[Axis]]"
"""Sets of axes that a node lets be reordered, each set alike. Any other axis is fixed."""


def _axes(value: Value) -> list[Axis]:
    return [(value, axis) for axis in range(len(value.spec.shape))]


def _aligned(operands: Iterable[Sequence[Axis]]) -> Links:
    """As in broadcasting. An axis of size 1 has no order to keep."""
    by_position = defaultdict(list)
    for axes in operands:
        for position, (value, axis) in enumerate(reversed(axes)):
            if value.spec.shape[axis] != 1:
                by_position[position].append((value, axis))
    yield from by_position.values()


def _elementwise(node: Node) -> Links:
    return _aligned(map(_axes, node.inputs + node.outputs))


def _along_one_axis(node: Node) -> Links:
    """The other axes pass through."""
    values = [*(node.inputs if node.op.name == "concat" else node.inputs[:1]), *node.outputs]
    others = (axis for _, axis in _axes(values[0]) if axis != node.attributes["axis"])
    return ([(value, axis) for value in values] for axis in others)


def _product(node: Node) -> Links:
    x, y, *bias = map(_axes, node.inputs)
    result = _axes(node.outputs[0])
    rows, inner = x[:-3:-1] if node.attributes.get("transpose_x") else x[-2:]
    other_inner, columns = y[:-3:-1] if node.attributes.get("transpose_y") else y[-2:]
    yield from ([rows, result[-2]], [inner, other_inner], [columns, result[-1], *(one[0] for one in bias)])
    yield from _aligned([x[:-2], y[:-2], result[:-2]])


def _convolution(node: Node) -> Links:
    x, weight, result = map(_axes, node.inputs + node.outputs)
    if node.attributes["groups"] == 1:
        yield from ([x[1], weight[1]], [weight[0], result[1]])
    elif node.inputs[1].spec.shape[:2] == (node.attributes["groups"], 1):  # depthwise
        yield [x[1], weight[0], result[1]]


def _transposed_convolution(node: Node) -> Links:
    x, weight, result = map(_axes, node.inputs + node.outputs)
    if node.attributes["groups"] == 1:
        yield from ([x[1], weight[0]], [weight[1], result[1]])


def _resize(node: Node) -> Links:
    resized = [axis for axis, *_ in node.attributes["axes"]]
    pairs = zip(_axes(node.inputs[0]), _axes(node.outputs[0]), strict=True)
    return (pair for pair in pairs if pair[0][1] not in resized)


def _pooling(node: Node) -> Links:
    yield [(node.inputs[0], 1), (node.outputs[0], 1)]


def _batch_norm(node: Node) -> Links:
    axis = node.attributes["axis"]
    yield [(node.inputs[0], axis), (node.outputs[0], axis), *((value, 0) for value in node.inputs[1:])]


def _reduction(node: Node) -> Links:
    results = iter(_axes(node.outputs[0]))
    for axis in _axes(node.inputs[0]):
        reduced = axis[1] in node.attributes["axes"]
        result = next(results) if node.attributes["keepdim"] or not reduced else None
        yield [axis] if reduced or result is None else [axis, result]


def _transpose(node: Node) -> Links:
    return (
        [(node.inputs[0], old), (node.outputs[0], new)] for new, old in enumerate(node.attributes["order"])
    )


def _reshape(node: Node) -> Links:
    """An axis survives if it keeps its size, and as many elements lie behind it."""

    def place(axis: Axis) -> object:
        shape = axis[0].spec.shape
        return shape[axis[1]], math.prod(shape[axis[1] + 1 :])

    results = {place(axis): axis for axis in _axes(node.outputs[0])}
    return ([axis, results[place(axis)]] for axis in _axes(node.inputs[0]) if place(axis) in results)


def _gather(node: Node) -> Links:
    source, result = _axes(node.inputs[0]), _axes(node.outputs[0])
    first = node.attributes.get("axis", 0)
    yield from zip(source[:first], result, strict=False)
    yield from zip(reversed(source[first + len(node.inputs) - 1 :]), reversed(result), strict=False)


_RULES: dict[str, Callable[[Node], Links]] = {
    **dict.fromkeys(("full", "layer_norm", "softmax", "log_softmax"), _elementwise),
    **dict.fromkeys(("slice", "split", "concat"), _along_one_axis),
    **dict.fromkeys(("matmul", "linear"), _product),
    **dict.fromkeys(("max_pool2d", "unfold", "oarlock.window_sums", "oarlock.bin_sums"), _pooling),
    **dict.fromkeys(("sum", "mean", "max"), _reduction),
    **dict.fromkeys(("gather", "embedding"), _gather),
    "conv2d": _convolution,
    "oarlock.conv2d_transpose": _transposed_convolution,
    "oarlock.resize": _resize,
    "batch_norm": _batch_norm,
    "transpose": _transpose,
    "reshape": _reshape,
}


def _links(node: Node) -> Iterable[Sequence[Axis]]:
    if passes_through(node):
        sources = node.inputs if node.op.name != "by_mode" else node.inputs[:1]
        return [
            link for pair in zip(sources, node.outputs, strict=False) for link in _aligned(map(_axes, pair))
        ]
    rule = _elementwise if "elementwise" in node.op.traits else _RULES.get(node.op.name)
    return list(rule(node)) if rule else []


def channel_sets(graph: Graph, may_change: Callable[[Value], bool]) -> list[list[Axis]]:
    """Sets of variables' axes. Reordering all in a set alike leaves the graph's outputs as they are."""
    parents: dict[Axis | None, Axis | None] = {}  # union-find; `None` stands for all that is fixed

    def root(axis: Axis | None) -> Axis | None:
        while (parent := parents.setdefault(axis, axis)) != axis:
            parents[axis] = axis = parents[parent]
        return axis

    def join(first: Axis | None, *others: Axis | None) -> None:
        for other in others:
            parents[root(other)] = root(first)

    variables: dict[Value, None] = {}
    for node in graph.nodes:
        links = _links(node)
        for link in links:
            join(*link)
        linked = {axis for link in links for axis in link}
        for value in node.inputs + node.outputs:
            fixed = value.kind == "feed" or (value.kind == "state" and not may_change(value))
            join(None, *(axis for axis in _axes(value) if fixed or axis not in linked))
            variables |= {value: None} if value.kind == "state" else {}
    join(None, *(axis for value in graph.outputs for axis in _axes(value)))

    sets = defaultdict(list)
    for axis in (axis for value in variables for axis in _axes(value)):
        sets[root(axis)].append(axis)
    return [axes for key, axes in sets.items() if key != root(None)]
