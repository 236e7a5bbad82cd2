"""Bringing a model of an old opset up to date."""

from __future__ import annotations

import onnx
import onnx.version_converter
from onnx import helper

from oarlock_onnx._flow import all_nodes


def upgraded(model: onnx.ModelProto, opset: int, wanted: int) -> onnx.ModelProto:
    """onnx's converter passes over some changes of meaning. A node that keeps an old one is marked."""
    if opset < 7:
        _align_operands(model)
    for node in all_nodes(model.graph):
        if node.op_type == "Hardmax" and not node.attribute:
            node.attribute.append(helper.make_attribute("axis", 1))
        for attribute in node.attribute:
            if attribute.s == b"tf_half_pixel_for_nn":  # the converter would refuse it
                attribute.s = attribute.s.upper()
    model = onnx.version_converter.convert_version(model, wanted)
    for node in all_nodes(model.graph):
        if node.op_type == "PRelu" and opset < 7:
            node.attribute.append(helper.make_attribute("by_channel", 1))
        elif node.op_type == "Hardmax":
            node.attribute.append(helper.make_attribute("flattens", 1))
        elif node.op_type == "Resize" and opset < 11:
            node.attribute.append(helper.make_attribute("by_direction", 1))
    return model


def _align_operands(model: onnx.ModelProto) -> None:
    """An `axis` used to say where a second operand lines up. It becomes trailing axes of size 1."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.HasField("shape"):
            ranks[value.name] = len(value.type.tensor_type.shape.dim)
    for index, node in reversed(list(enumerate(model.graph.node))):
        given = {attribute.name: attribute for attribute in node.attribute}
        if not {"axis", "broadcast"} <= given.keys():
            continue
        if not all(name in ranks for name in node.input):
            raise ValueError(f"the inputs of a {node.op_type} with an axis have no known number of axes")
        rank, own = (ranks[name] for name in node.input)
        added = list(range(own, rank - given["axis"].i % max(rank, 1)))
        node.attribute.remove(given["axis"])
        if added:
            aligned = helper.make_node("Unsqueeze", node.input[1:], [f"{node.output[0]}/aligned"], axes=added)
            node.input[1] = aligned.output[0]
            model.graph.node.insert(index, aligned)
