"""A recurrence and the product of its inputs, as one RNN, GRU or LSTM."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.recurrent import Cell, buffer_shapes, scan_of
from oarlock_onnx._emitters.registry import emits
from oarlock_onnx._recurrent import ACTIVATIONS, GATES

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from oarlock.extension.programs import Node, Value
    from oarlock_onnx._emitters.builder import Builder

_OPS = {len(gates): op for op, gates in GATES.items()}
_NAMES = {own: (name, len(numbers)) for name, (own, numbers) in ACTIVATIONS.items()}


def with_input_products(nodes: Sequence[Node], outputs: Collection[Value]) -> list[Node]:
    """For `emit_nodes`: a recurrence reads the operands of the product before it, the weight last."""
    makers = {value: node for node in nodes for value in node.outputs}
    joined, absorbed = [], set()
    for node in nodes:
        product = makers.get(node.inputs[0]) if node.op.name == "oarlock.recurrence" else None
        if product and _is_input_product(product):
            x, weight = product.inputs
            node = attrs.evolve(node, inputs=(x, *node.inputs[1:], weight))
            absorbed.add(product)
        joined.append(node)
    read = {*outputs, *(value for node in joined for value in node.inputs)}
    return [node for node in joined if node not in absorbed or node.outputs[0] in read]


def _is_input_product(node: Node) -> bool:
    flips = [bool(node.attributes.get(name)) for name in ("transpose_x", "transpose_y")]
    return node.op.name == "matmul" and flips == [False, True] and len(node.inputs[1].spec.shape) == 2


@emits("oarlock.recurrence")
def _recurrence(graph: Builder, node: Node, *inputs: str, **attributes: Any) -> list[str]:
    scan, dtype = scan_of(node), node.inputs[0].spec.dtype
    assert scan is not None
    cell, named = scan.cell, dict(zip((*scan.inputs, "input_weight"), inputs, strict=False))
    shapes = buffer_shapes(scan, [value.spec.shape for value in node.inputs[: len(scan.inputs)]])
    op, length, hidden = _OPS[len(cell.gates)], shapes["x"][0], shapes["inner"][1]
    first, second = graph.constant([0]), graph.constant([1])

    def stacked(name: str | None) -> str:
        return graph.op("Unsqueeze", name, first) if name else ""

    def reordered(name: str) -> str:
        if cell.gates == GATES[op]:
            return name
        parts = graph.several("Split", len(cell.gates), name, graph.sizes([hidden] * len(cell.gates)))
        return graph.op("Concat", *(parts[cell.gates.index(gate)] for gate in GATES[op]), axis=0)

    def zeros(gates: int) -> str:
        return graph.op("Expand", graph.constant(0, dtype), graph.sizes([gates * hidden]))

    x, recurrent, h = named["x"], named["weight"], named["h"]
    weight = named.get("input_weight") or graph.constant(np.eye(int(shapes["x"][2])), dtype)
    lengths = (
        graph.cast(graph.op("ReduceSum", named["active"], first, keepdims=0), "int64")
        if "active" in named
        else ""
    )
    if projection := named.get("projection"):
        # ONNX has none. Its state is ours before the projection, so the initial one comes as more inputs.
        start = _first_positions(graph, length, lengths, cell.reverse)
        x = graph.op("Concat", x, graph.op("Where", start, h, graph.constant(0, dtype)), axis=2)
        weight = graph.op("Concat", weight, recurrent, axis=1)
        recurrent, h = graph.op("MatMul", recurrent, graph.op("Transpose", projection)), ""
    if "candidate_weight" in named:
        recurrent = graph.op("Concat", recurrent, named["candidate_weight"], axis=0)
    later = [zeros(2), named["candidate_bias"]] if "candidate_bias" in named else [zeros(len(cell.gates))]
    operands = [
        x,
        *map(stacked, map(reordered, (weight, recurrent))),
        stacked(graph.op("Concat", reordered(named["bias"]), *later, axis=0)),
        lengths and graph.cast(graph.op("Squeeze", lengths, second), "int32"),
        stacked(h),
        *[stacked(named.get(name)) for name in ("c", "peepholes") if name in named],
    ]
    y, *states = graph.several(op, len(scan.outputs), *operands, hidden_size=int(hidden), **_options(cell))
    y, states = graph.op("Squeeze", y, second), [graph.op("Squeeze", one, first) for one in states]
    if projection:
        y, states[0] = graph.op("MatMul", y, projection), graph.op("MatMul", states[0], projection)
    if lengths:  # onnxruntime gives an empty sequence zeros
        has_any = graph.op("Greater", lengths, first)
        states = [
            graph.op("Where", has_any, *pair)
            for pair in zip(states, map(named.__getitem__, cell.states), strict=True)
        ]
    return [y, *states]


def _first_positions(graph: Builder, length: Any, lengths: str, reverse: bool) -> str:
    """`[length, batch or 1, 1]`: whether a row's first step is here."""
    count = graph.op("Range", graph.constant(1), graph.number(length + 1), graph.constant(1))
    first = (lengths or graph.number(length)) if reverse else graph.constant(1)
    return graph.op("Equal", graph.op("Unsqueeze", count, graph.constant([1, 2])), first)


def _options(cell: Cell) -> dict[str, Any]:
    options = {
        "direction": "reverse" if cell.reverse else "forward",
        "activations": [_NAMES[name][0] for name, _, _ in cell.activations],
        "activation_alpha": [float(alpha) for name, alpha, _ in cell.activations if _NAMES[name][1] > 0],
        "activation_beta": [float(beta) for name, _, beta in cell.activations if _NAMES[name][1] > 1],
        "clip": cell.clip and float(cell.clip),
        "input_forget": int(cell.coupled),
        "linear_before_reset": int("candidate_bias" in cell.extras),
    }
    return {name: value for name, value in options.items() if value}
