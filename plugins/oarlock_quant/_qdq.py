"""ONNX's QuantizeLinear and DequantizeLinear, for models that come from other runtimes or go to them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

import oarlock
from oarlock.extension.ops import Op, Spec, find_op
from oarlock_quant._integer import BYTES, SATURATE

if TYPE_CHECKING:
    from oarlock import Tensor

_LINEAR = find_op("linear")


def _require_grid(values: Spec, levels: Spec, scales: Spec, zeros: Spec, axis: int) -> None:
    shapes = ((), (1,), levels.shape[axis : axis + 1])
    fits = scales.shape in shapes and zeros.shape in shapes and zeros.dtype == levels.dtype
    if not fits or levels.dtype.kind not in "iu" or not scales.dtype == values.dtype == "float32":
        raise ValueError(f"{scales} and {zeros} are not scales and zero points for axis {axis} of {values}")


def _infer_quantize(x: Spec, scales: Spec, zeros: Spec, *, axis: int = 0) -> Spec:
    _require_grid(x, levels := Spec(x.shape, zeros.dtype), scales, zeros, axis)
    if zeros.dtype not in BYTES:
        raise ValueError(f"quantizing takes int8 or uint8 zero points, not {zeros}")
    return levels


def _infer_dequantize(levels: Spec, scales: Spec, zeros: Spec, *, axis: int) -> Spec:
    _require_grid(values := Spec(levels.shape, oarlock.float32), levels, scales, zeros, axis)
    return values


def along(numbers: Tensor, rank: int, axis: int) -> Tensor:
    """One number, or one for each position along `axis`, to broadcast against `rank` axes."""
    shape = [] if numbers.spec.shape in ((), (1,)) else [-1, *[1] * (rank - axis - 1)]
    return numbers if len(shape) == numbers.ndim else numbers.reshape(shape)


def _quantize_parts(x: Tensor, scales: Tensor, zeros: Tensor, *, axis: int = 0) -> Tensor:
    return SATURATE(x / along(scales, x.ndim, axis), along(zeros, x.ndim, axis))


def _dequantize_parts(levels: Tensor, scales: Tensor, zeros: Tensor, *, axis: int) -> Tensor:
    centred = levels.astype("int32") - along(zeros.astype("int32"), levels.ndim, axis)
    return centred.astype("float32") * along(scales, levels.ndim, axis)


def _infer_biased(x: Spec, weight: Spec, bias: Spec, **attributes: Any) -> Spec:
    if bias != Spec(weight.shape[:1], weight.dtype):
        raise ValueError(f"{bias} is not a bias for a convolution with {weight}")
    return cast("Spec", find_op("conv2d").infer(x, weight, **attributes))


def biased_conv2d(x: Tensor, weight: Tensor, bias: Tensor, **attributes: Any) -> Tensor:
    return find_op("conv2d")(x, weight, **attributes) + bias.reshape([-1, 1, 1])


BIASED_CONV2D = Op("quant.biased_conv2d", _infer_biased, decomposition=biased_conv2d)
"""One node, as in ONNX, where a separate bias would keep the convolution from running in int8."""
GEMM = Op("quant.gemm", _LINEAR.infer, decomposition=_LINEAR)
"""The same for a product of two matrices."""
QUANTIZE = Op("quant.quantize", _infer_quantize, decomposition=_quantize_parts)
DEQUANTIZE = Op("quant.dequantize", _infer_dequantize, decomposition=_dequantize_parts)


def grid_for(least: float, greatest: float) -> tuple[np.float32, np.uint8]:
    """The scale and the zero point of 256 levels that span this range, and zero."""
    least, greatest = min(least, 0), max(greatest, 0)
    scale = np.float32((greatest - least) / 255) or np.float32(1)
    return scale, np.uint8(np.clip(round(-least / float(scale)), 0, 255))
