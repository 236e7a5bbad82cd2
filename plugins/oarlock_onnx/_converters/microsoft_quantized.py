"""onnxruntime's own quantized operators. Its products sum integers, and the others compute in floats."""

from __future__ import annotations

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import find_op
from oarlock.nn import functional
from oarlock_onnx._converters.microsoft import softmax_of_rows
from oarlock_onnx._converters.quantization import (
    by_column,
    by_row,
    dequantize,
    quantize,
    quantize_dynamically,
    requantized,
    summed,
    zero_point,
)
from oarlock_onnx._converters.registry import CONVERTERS, converts
from oarlock_onnx._converters.windows import Counts

Zero = Tensor | None


@converts("com.microsoft.MatMulIntegerToFloat", rounds_once=True)
def _to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Tensor | None = None,
) -> Tensor:
    # The optimizer may have swapped the scales, so a vector is for the columns on either side.
    first, second = (
        by_column(one if one.dtype == "float32" else one.astype("float32")) for one in (a_scale, b_scale)
    )
    result = summed(a, b, a_zero, b_zero, False).astype("float32") * (first * second)
    result = result if bias is None else result + bias
    return result if a_scale.dtype == "float32" else result.astype(a_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul", rounds_once=True)
def _dynamic(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Zero = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantize_dynamically(x)
    return _to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("com.microsoft.QGemm", rounds_once=True)
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = summed(a.transpose([1, 0]) if transA else a, b, a_zero, b_zero, bool(transB))
    sums, factor = sums if c is None else sums + c, by_row(a_scale) * alpha * by_column(b_scale)
    if scale is None:
        return sums.astype("float32") * factor
    return requantized(sums, factor / by_row(scale), by_row(zero_point(zero, a.dtype)))


def _like(levels: Tensor, result: Tensor, scale: Tensor, zero: Zero) -> Tensor:
    return quantize(result, scale, zero_point(zero, levels.dtype))


@converts("com.microsoft.QLinearAdd", rounds_once=True)
def _add(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Zero,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
) -> Tensor:
    """In onnxruntime's order of steps. That decides where halves go, and a GELU's `1 + erf` is all halves."""
    a_ratio, b_ratio = (one.reshape([]) / scale.reshape([]) for one in (a_scale, b_scale))
    a_at, b_at, at = (
        zero_point(one, a.dtype).astype("float32").reshape([]) for one in (a_zero, b_zero, zero)
    )
    shift = at - (a_ratio * a_at + b_ratio * b_at)
    total = dequantize(a, a_ratio) + (dequantize(b, b_ratio) + shift)
    return find_op("quant.saturate")(total, zero_point(None, a.dtype))


@converts("com.microsoft.QLinearMul", rounds_once=True)
def _multiply(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Zero,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
) -> Tensor:
    return _like(a, dequantize(a, a_scale, a_zero) * dequantize(b, b_scale, b_zero), scale, zero)


@converts("com.microsoft.QLinearSigmoid", rounds_once=True)
def _sigmoid(x: Tensor, x_scale: Tensor, x_zero: Zero, scale: Tensor, zero: Zero = None) -> Tensor:
    return _like(x, functional.sigmoid(dequantize(x, x_scale, x_zero)), scale, zero)


@converts("com.microsoft.QLinearLeakyRelu", rounds_once=True)
def _leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Zero, scale: Tensor, zero: Zero = None, *, alpha: float = 0.01
) -> Tensor:
    return _like(x, functional.leaky_relu(dequantize(x, x_scale, x_zero), alpha), scale, zero)


@converts("com.microsoft.QLinearSoftmax", rounds_once=True)
def _softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Tensor,
    *,
    opset: int,
    axis: int | None = None,
) -> Tensor:
    scores, axis = dequantize(x, x_scale, x_zero), (1 if opset < 13 else -1) if axis is None else axis
    return quantize(
        softmax_of_rows(scores, axis=axis) if opset < 13 else functional.softmax(scores, axis), scale, zero
    )


@converts("com.microsoft.QLinearConcat", rounds_once=True)
def _concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return oarlock.concat([quantize(dequantize(*part), scale, zero) for part in parts], axis)


@converts("com.microsoft.QLinearWhere", rounds_once=True)
def _where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    chosen = oarlock.where(condition, dequantize(x, x_scale, x_zero), dequantize(y, y_scale, y_zero))
    return quantize(chosen, scale, zero)


@converts("com.microsoft.QLinearGlobalAveragePool", rounds_once=True)
def _global_average(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return quantize(dequantize(x, x_scale, x_zero).mean(axes, keepdim=True), scale, zero)


@converts("com.microsoft.QLinearAveragePool", rounds_once=True)
def _average(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Counts = None,
    strides: Counts = None,
) -> Tensor:
    pooled = CONVERTERS["AveragePool"].function(
        dequantize(x.moveaxis(-1, 1) if channels_last else x, x_scale, x_zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    levels = _like(x, pooled, scale, zero)
    return levels.moveaxis(1, -1) if channels_last else levels
