"""Quantizing, and arithmetic on 8-bit levels, as the quantization plugin's ops."""

from __future__ import annotations

from typing import Any

import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import find_op
from oarlock.extension.programs import eager_mode
from oarlock_onnx._converters.movement import axis_of
from oarlock_onnx._converters.registry import converts
from oarlock_onnx._converters.windows import Counts, _as_image, _geometry, _like, _pair
from oarlock_onnx._errors import UnsupportedModelError


def zero_point(given: Tensor | None, dtype: Any) -> Tensor:
    """One that is left out becomes a constant, as kernels want a weight's to be."""
    if given is not None:
        return given
    with eager_mode():
        return oarlock.to_tensor(np.zeros((), dtype))


def _is_one(numbers: Tensor) -> bool:
    return all(size == 1 for size in numbers.spec.shape)


def _along(numbers: Tensor, x: Tensor, axis: int) -> Tensor:
    """One number, or one for each position along `axis` of `x`."""
    if _is_one(numbers):
        return numbers.reshape([]) if numbers.ndim else numbers
    return numbers.reshape([-1] + [1] * (x.ndim - 1 - axis_of(axis, x.ndim)))


def _grid_axis(x: Tensor, scale: Tensor, axis: int) -> int:
    return 0 if _is_one(scale) else axis_of(axis, x.ndim)


@converts("QuantizeLinear", rounds_once=True)
def quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    x, zero = x if x.dtype == scale.dtype else x.astype(scale.dtype), zero_point(zero, "uint8")
    if zero.dtype.kind not in "iu":
        raise UnsupportedModelError(f"a result of {zero.dtype}")
    if scale.dtype == "float32" and zero.dtype.itemsize == 1:
        return find_op("quant.quantize")(x, scale, zero, axis=_grid_axis(x, scale, axis))
    levels = (x / _along(scale, x, axis)).astype("float32").round() + _along(zero, x, axis).astype("float32")
    return levels.clip(np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max).astype(zero.dtype)


@converts("DequantizeLinear", rounds_once=True)
def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    zero, axis = zero_point(zero, x.dtype), _grid_axis(x, scale, axis)
    if scale.dtype == "float32":
        return find_op("quant.dequantize")(x, scale, zero, axis=axis)
    return find_op("quant.dequantize")(x, scale.astype("float32"), zero, axis=axis).astype(scale.dtype)


@converts("DynamicQuantizeLinear", rounds_once=True)
def quantize_dynamically(x: Tensor) -> list[Tensor]:
    return find_op("quant.dynamic_quantize").apply(x)


def by_row(numbers: Tensor) -> Tensor:
    """A scale or zero point of a product's first operand. A vector has one for each row."""
    return numbers if numbers.ndim != 1 else numbers.reshape([] if _is_one(numbers) else [-1, 1])


def by_column(numbers: Tensor) -> Tensor:
    return numbers.reshape([]) if numbers.spec.shape == (1,) else numbers


def summed(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None, transposed: bool) -> Tensor:
    zeros = by_row(zero_point(a_zero, a.dtype)), zero_point(b_zero, b.dtype)
    return find_op("quant.integer_matmul")(a, zeros[0], b, zeros[1], transpose_y=transposed)


def requantized(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    return find_op("quant.saturate")(sums.astype("float32") * factor, zero)


@converts("MatMulInteger", rounds_once=True)
def _matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return summed(a, b, a_zero, b_zero, False)


@converts("QLinearMatMul", rounds_once=True)
def _requantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    a_scale, b_scale, scale = (one.astype("float32") for one in (a_scale, b_scale, scale))
    factor = by_row(a_scale) * by_column(b_scale) / by_row(scale)
    return requantized(summed(a, b, a_zero, b_zero, False), factor, by_row(zero))


@converts("ConvInteger", rounds_once=True)
def _convolve(
    x: Tensor,
    weight: Tensor,
    zero: Tensor | None = None,
    zeros: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Counts = None,
    group: int = 1,
    kernel_shape: Counts = None,
    pads: Counts = None,
    strides: Counts = None,
) -> Tensor:
    image = _as_image(x)
    geometry = _geometry(image, _pair(weight.spec.shape[2:], 1), auto_pad, pads, strides, dilations, 0)
    operands = image, zero_point(zero, x.dtype), weight, zero_point(zeros, weight.dtype)
    return _like(x, find_op("quant.integer_conv2d")(*operands, groups=group, **geometry.attributes()))


@converts("QLinearConv", rounds_once=True)
def convolve_and_requantize(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,  # onnxruntime's own
    dilations: Counts = None,
    group: int = 1,
    kernel_shape: Counts = None,
    pads: Counts = None,
    strides: Counts = None,
) -> Tensor:
    x = x.moveaxis(-1, 1) if channels_last else x
    sums = _convolve(
        x,
        weight,
        x_zero,
        zeros,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        pads=pads,
        strides=strides,
    )
    factor = _along(x_scale.reshape([]) * scales / scale.reshape([]), sums, 1)
    levels = requantized(sums if bias is None else sums + _along(bias, sums, 1), factor, zero.reshape([]))
    return levels.moveaxis(1, -1) if channels_last else levels
