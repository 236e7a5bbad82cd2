"""The quantized operators that are standard ones in another guise, or that hold tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_onnx._expanding.fused import embedded, mask_index
from oarlock_onnx._expanding.writer import expands

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_onnx._expanding.writer import Writer


@expands("QuantizeLinear", domain="")
def _quantized_weight(graph: Writer, x: str, scale: str, zero: str = "", **attributes: Any) -> str | None:
    """A model trained for quantization keeps float weights, and rounds them in every run. Once is enough."""
    is_stored = all(graph.shape(name) is not None for name in filter(None, (x, scale, zero)))
    if not is_stored or len(graph.shape(x) or ()) < 2 or attributes.keys() - {"axis"}:
        return None
    weight, scales, axis = graph.array(x), graph.array(scale), attributes.get("axis", 1)
    zeros = graph.array(zero) if zero else np.zeros((), np.uint8)
    if not weight.dtype == scales.dtype == "float32" or zeros.dtype.name not in ("int8", "uint8"):
        return None

    def levels() -> NDArray[Any]:
        shape = [-1 if one in (axis, axis + weight.ndim) else 1 for one in range(weight.ndim)]
        with np.errstate(all="ignore"):
            rounded = np.rint(weight / scales.reshape(shape)) + zeros.reshape(shape)
        limits = np.iinfo(zeros.dtype)
        return np.asarray(np.fmin(np.fmax(rounded, limits.min), limits.max), zeros.dtype)

    return graph.stored(f"{x}_quantized", (x, scale, zero, axis), levels)


@expands("QuantizeLinear", "DequantizeLinear")
def _standard(graph: Writer, x: str, scale: str, zero: str = "", *, axis: int = 1) -> str:
    is_weight = graph.node.op_type == "QuantizeLinear" and _quantized_weight(graph, x, scale, zero, axis=axis)
    return is_weight or graph.op(graph.node.op_type, x, scale, zero, axis=axis)


@expands("QLinearConv")
def _convolution(graph: Writer, *inputs: str, **attributes: Any) -> str:
    return graph.op("QLinearConv", *inputs, **attributes)


@expands("NhwcMaxPool")
def _max_pool(graph: Writer, x: str, **attributes: Any) -> str:
    rank = len(attributes["kernel_shape"]) + 2
    pooled = graph.op(
        "MaxPool", graph.op("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]), **attributes
    )
    return graph.op("Transpose", pooled, perm=[0, *range(2, rank), 1])


@expands("QEmbedLayerNormalization")
def _embed(graph: Writer, ids: str, segments: str, *inputs: str, epsilon: float = 1e-12) -> list[str | None]:
    """The other inputs are three tables, gamma and beta; the mask; their scales; and their zero points."""
    if len(inputs) != 16:
        raise ValueError(f"it takes 18 inputs, not {len(inputs) + 2}")
    levels, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]

    def floats(index: int, rows: str = "") -> str:
        own = graph.op("Gather", levels[index], rows) if rows else levels[index]
        return graph.op("DequantizeLinear", own, scales[index], zeros[index])

    total = embedded(graph, floats, ids, segments, "")
    result = graph.op("LayerNormalization", total, floats(3), floats(4), epsilon=epsilon)
    return [result, mask_index(graph, ids, mask)]
