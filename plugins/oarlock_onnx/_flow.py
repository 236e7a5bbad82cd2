"""How values flow through a graph: who reads each, and what has last been done to the data in it."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Literal

import onnx
from onnx import helper

if TYPE_CHECKING:
    from collections.abc import Iterator

Stage = Literal["input", "centred", "deviation", "normalised", "scaled", "product", "embedded", "hidden"]
"""The last thing of note. An "input" has met no weight yet, and a "product" no bias."""

_MOVES = (
    "Cast CastLike Dropout Expand Flatten Identity Pad Reshape Resize Slice Split Squeeze Tile Transpose "
    "Unsqueeze"
)
MOVES = frozenset(_MOVES.split())
"""These hand on the elements of their first input, or blends of them."""
LOOK_UPS = frozenset({"Gather", "GatherElements", "GatherND"})
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
NORMALISATIONS = frozenset(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS"))


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


class Flow:
    """
    Attributes:
        readers: For each value, the nodes that read its elements, and at which position.
        stages: Of the values that depend on the inputs' elements.
        shapes: Of the stored tensors, and of what is only moved from one.
        widths: Of a product with a stored matrix or vector: how many results each row has.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.widths: dict[str, int] = {}
        stored = {tensor.name for tensor in graph.initializer}
        self.stages: dict[str, Stage] = {one.name: "input" for one in graph.input if one.name not in stored}
        for node in self._nodes(graph):
            if node.op_type == "Constant":
                self._add_constant(node)
            elif node.op_type not in ("Shape", "Size") and node.input and node.output:
                self._add(node)

    def _nodes(self, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
        """With the branches of an `If` in its place."""
        self.shapes.update({tensor.name: tuple(tensor.dims) for tensor in graph.initializer})
        for node in graph.node:
            branches = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            for branch in branches:
                yield from self._nodes(branch)
                for inner, outer in zip(branch.output, node.output, strict=False):
                    yield helper.make_node("Cast", [inner.name], [outer])
            if not branches:
                yield node

    def _add_constant(self, node: onnx.NodeProto) -> None:
        for attribute in node.attribute:
            listed = (len(attribute.floats),) if attribute.floats else ()
            self.shapes[node.output[0]] = tuple(attribute.t.dims) or listed

    def _add(self, node: onnx.NodeProto) -> None:
        op, first, result = node.op_type, node.input[0], node.output[0]
        for position, name in enumerate(node.input):
            self.readers[name].append((node, position))
        if op in MOVES and first in self.shapes:
            self.shapes[result] = self.shapes[first][:: -1 if op == "Transpose" else 1]
        if op in MOVES and first in self.widths:
            self.widths[result] = self.widths[first]
        if op in PRODUCTS and (shape := self.shapes.get(node.input[-1])):
            by_row = op == "Conv" or any(one.name == "transB" and one.i for one in node.attribute)
            axis = 0 if by_row else 1 if op == "ConvTranspose" else -1
            self.widths[result] = shape[axis] if len(shape) > 1 else 1
        if any(name in self.stages for name in node.input[: 1 if op in MOVES else None]):
            self.stages.update(dict.fromkeys(node.output, self._stage(node)))

    def _is_number(self, name: str) -> bool:
        return name in self.shapes and math.prod(self.shapes[name]) == 1

    def _stage(self, node: onnx.NodeProto) -> Stage:
        op = node.op_type
        stages = [self.stages.get(name) for name in node.input]
        data = [stage for stage in stages if stage]
        has_bias = op != "Einsum" and any(node.input[2:])
        if op in MOVES or (op in LOOK_UPS and stages[0]):
            return data[0]
        if op in LOOK_UPS:
            return "embedded"
        if op in PRODUCTS:
            return "product" if None in stages and not has_bias else "hidden"
        if op in ("RNN", "GRU", "LSTM"):
            return "hidden"
        if op in NORMALISATIONS or op == "LpNormalization":
            return "normalised"
        if op in ("Sqrt", "ReduceL2") or (op == "Pow" and self._is_number(node.input[1])):
            return "deviation"
        if op in ("Reciprocal", "Clip", "Max") and data == ["deviation"]:
            return "deviation"
        if op in ("Add", "Sub", "Mul", "Div", "Sum") and (stage := self._arithmetic_stage(node, stages)):
            return stage
        return "input" if set(data) <= {"input", "centred", "deviation"} else "hidden"

    def _arithmetic_stage(self, node: onnx.NodeProto, stages: list[Stage | None]) -> Stage | None:
        op, data = node.op_type, [stage for stage in stages if stage]
        adds = op in ("Add", "Sum")
        if any(map(self._is_number, node.input)):
            return None if adds and data[0] != "deviation" else data[0]
        if len(data) == 1:  # the other operand is stored
            if op == "Sub" and stages[0]:
                return "centred"
            if op == "Div" and stages[0] == "centred":
                return "normalised"
            return "scaled" if op == "Mul" and data[0] in ("normalised", "deviation") else None
        if op in ("Mul", "Div") and "deviation" in stages[op == "Div" :]:
            return "normalised"
        if op == "Mul":
            return "scaled" if "scaled" in data else None
        return (
            "product" if adds and "product" in data else "embedded" if adds and "embedded" in data else None
        )

    def ends(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        """The readers of a value, past those that only move it."""
        for node, position in self.readers[name]:
            if node.op_type not in MOVES and node.op_type != "Concat":
                yield node, position
            elif position == 0 or node.op_type == "Concat":
                for result in node.output:
                    yield from self.ends(result)
