"""Products, normalisations and windows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock_onnx._emitters.movement import sliced
from oarlock_onnx._emitters.registry import emits

if TYPE_CHECKING:
    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node
    from oarlock_onnx._emitters.builder import Builder


@emits("matmul")
def _matmul(
    graph: Builder, node: Node, *operands: str, transpose_x: bool = False, transpose_y: bool = False
) -> str:
    def facing(name: str, rank: int, transposed: bool) -> str:
        return (
            graph.op("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2]) if transposed else name
        )

    ranks = (len(value.spec.shape) for value in node.inputs)
    return graph.op("MatMul", *map(facing, operands, ranks, (transpose_x, transpose_y)))


@emits("layer_norm")
def _layer_norm(graph: Builder, node: Node, *inputs: str, epsilon: float) -> str:
    return graph.op(
        "LayerNormalization", *inputs, axis=-len(node.inputs[1].spec.shape), epsilon=float(epsilon)
    )


@emits("batch_norm")
def _batch_norm(
    graph: Builder,
    node: Node,
    x: str,
    mean: str,
    variance: str,
    weight: str,
    bias: str,
    *,
    axis: int,
    epsilon: float,
) -> str | None:
    if axis != 1:
        return None
    return graph.op("BatchNormalization", x, weight, bias, mean, variance, epsilon=float(epsilon))


def _padded(graph: Builder, node: Node, x: str, padding: Shape, fill: float) -> str:
    top, bottom, left, right = padding
    counts = graph.sizes([0, 0, top, left, 0, 0, bottom, right])
    return graph.op("Pad", x, counts, graph.constant(fill, node.inputs[0].spec.dtype))


@emits("conv2d")
def convolution(
    graph: Builder,
    node: Node,
    x: str,
    weight: str,
    *bias: str,
    stride: Shape,
    dilation: Shape,
    padding: Shape,
    groups: int,
) -> str:
    if not all(isinstance(count, int) for count in padding):
        x, padding = _padded(graph, node, x, padding, 0), (0, 0, 0, 0)
    pads = [*padding[::2], *padding[1::2]]
    return graph.op("Conv", x, weight, *bias, strides=stride, dilations=dilation, pads=pads, group=groups)


@emits("oarlock.conv2d_transpose")
def _transposed_convolution(
    graph: Builder,
    node: Node,
    x: str,
    weight: str,
    *,
    stride: Any,
    dilation: Shape,
    padding: Any,
    groups: int,
) -> str:
    options = {"strides": stride, "dilations": dilation, "group": groups}
    top, bottom, left, right = padding
    if all(isinstance(count, int) for count in padding):
        added = [max(-bottom, 0), max(-right, 0)]
        if min(top, left) >= 0 and added[0] < stride[0] and added[1] < stride[1]:
            pads = [top, left, max(bottom, 0), max(right, 0)]
            return graph.op("ConvTranspose", x, weight, pads=pads, output_padding=added, **options)
    whole = graph.op("ConvTranspose", x, weight, **options)
    return _padded(graph, node, whole, tuple(-count for count in padding), 0)


@emits("max_pool2d")
def _max_pool(
    graph: Builder, node: Node, x: str, *, window: Any, stride: Shape, dilation: Shape, padding: Shape
) -> str:
    # onnxruntime wants padding that is smaller than the window.
    if not all(isinstance(count, int) and count < min(window) for count in padding):
        x, padding = _padded(graph, node, x, padding, float("-inf")), (0, 0, 0, 0)
    pads = [*padding[::2], *padding[1::2]]
    return graph.op("MaxPool", x, kernel_shape=window, strides=stride, dilations=dilation, pads=pads)


@emits("unfold")
def _unfold(
    graph: Builder,
    node: Node,
    x: str,
    *,
    window: Any,
    fill: float,
    stride: Shape,
    dilation: Shape,
    padding: Shape,
) -> str:
    """A slice for each row of the window, and of that a slice for each column."""
    positions = node.outputs[0].spec.shape[4:]
    x = _padded(graph, node, x, padding, fill)
    for axis in (0, 1):
        starts = (offset * dilation[axis] for offset in range(window[axis]))
        span = (positions[axis] - 1) * stride[axis] + 1
        parts = (
            sliced(graph, None, x, axis=axis - 2, start=one, stop=one + span, step=stride[axis])
            for one in starts
        )
        x = graph.op(
            "Concat", *(graph.op("Unsqueeze", part, graph.sizes([2 + axis])) for part in parts), axis=2 + axis
        )
    return x
