"""The quantization plugin's ops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock_onnx._emitters.neural import convolution
from oarlock_onnx._emitters.registry import emits
from oarlock_onnx._errors import UnsupportedModelError

if TYPE_CHECKING:
    from oarlock.extension.programs import Node
    from oarlock_onnx._emitters.builder import Builder

emits("quant.biased_conv2d")(convolution)


@emits("quant.gemm")
def _gemm(graph: Builder, node: Node, *inputs: str) -> str:
    return graph.op("Gemm", *inputs)


@emits("quant.quantize")
def _quantize(graph: Builder, node: Node, *inputs: str, **axis: int) -> str:
    return graph.op("QuantizeLinear", *inputs, **axis)


@emits("quant.saturate")
def _saturate(graph: Builder, node: Node, x: str, zero: str) -> str | None:
    return (
        None
        if node.inputs[1].spec.shape
        else graph.op("QuantizeLinear", x, graph.constant(1, "float32"), zero)
    )


@emits("quant.dynamic_quantize")
def _quantize_dynamically(graph: Builder, node: Node, x: str) -> list[str]:
    return graph.several("DynamicQuantizeLinear", 3, x)


@emits("quant.integer_matmul")
def _integer_matmul(
    graph: Builder, node: Node, a: str, a_zeros: str, b: str, b_zeros: str, *, transpose_y: bool
) -> str:
    if transpose_y:
        rank = len(node.inputs[2].spec.shape)
        b = graph.op("Transpose", b, perm=[*range(rank - 2), rank - 1, rank - 2])
    return graph.op("MatMulInteger", a, b, a_zeros, b_zeros)


@emits("quant.integer_conv2d")
def _integer_conv2d(
    graph: Builder, node: Node, x: str, zero: str, weight: str, zeros: str, **geometry: Any
) -> str | None:
    top, bottom, left, right = geometry["padding"]
    if not all(isinstance(size, int) for size in geometry["padding"]):
        return None
    if len(node.inputs[2].spec.shape) == 3:
        weight = graph.op("Unsqueeze", weight, graph.constant([2]))
    stored = graph.arrays.get(zeros)
    if stored is not None and (stored == stored.flat[0]).all():  # onnxruntime takes only one
        zeros = graph.constant(stored.flat[0], stored.dtype)
    options = {"strides": geometry["stride"], "dilations": geometry["dilation"], "group": geometry["groups"]}
    return graph.op("ConvInteger", x, weight, zero, zeros, pads=[top, left, bottom, right], **options)


@emits("quant.dequantize")
def _dequantize(graph: Builder, node: Node, *inputs: str, axis: int) -> str:
    return graph.op("DequantizeLinear", *inputs, axis=axis)


@emits("quant.linear", "quant.conv2d")
def _refuse(graph: Builder, node: Node, *inputs: str, **attributes: Any) -> None:
    raise UnsupportedModelError(
        "nothing was written: this model finds its activations' int8 scales at run time, for each row, and "
        "ONNX has no op for that. Save it with jit.save, or make a QDQ model from the original with "
        "`oarlock compress MODEL -o OUT.onnx --recipe int8 --calibration FILE`"
    )
