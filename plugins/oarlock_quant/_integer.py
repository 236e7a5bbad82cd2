"""The integer arithmetic of models that other tools have quantized, and that bring their own scales.

Levels are int8 or uint8 over their whole range, and each stands for its distance from a zero point. Sums of
their products are exact, and wrap at 32 bits.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import oarlock
from oarlock.extension.ops import Op, Spec, broadcast_shapes, find_op

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.extension.ops import Shape

BYTES = (oarlock.int8, oarlock.uint8)
_EXACT_IN_FLOAT32 = 256  # so many products of up to 255 × 255 stay below 2^24
_CONV2D, _MATMUL = map(find_op, ("conv2d", "matmul"))


def _infer_saturate(x: Spec, zero: Spec) -> Spec:
    if x.dtype != "float32" or zero.dtype not in BYTES:
        raise ValueError(f"levels come from float32 and an int8 or uint8 zero point, not {x} and {zero}")
    return Spec(broadcast_shapes(x.shape, zero.shape), zero.dtype)


def _saturate_parts(x: Tensor, zero: Tensor) -> Tensor:
    least, greatest = np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max
    levels = x.detach().clip(-512, 512).round() + zero.astype("float32")
    return oarlock.where(levels > least, levels.clip(max=greatest), least).astype(zero.dtype)


SATURATE = Op("quant.saturate", _infer_saturate, traits={"elementwise"}, decomposition=_saturate_parts)
"""`round(x) + zero`, held within the range of `zero`'s dtype. Halves round to even, and NaN is the least."""


def _infer_dynamic(x: Spec) -> list[Spec]:
    if x.dtype != "float32":
        raise ValueError(f"only float32 is quantized at run time, not {x}")
    return [Spec(x.shape, oarlock.uint8), Spec((), x.dtype), Spec((), oarlock.uint8)]


def _dynamic_parts(x: Tensor) -> list[Tensor]:
    # The extremes of each row, or of an image's pixel, can be found in the loop that computes it.
    x, axis = x.detach(), 1 if x.ndim == 4 else -1
    has_rows = x.ndim and isinstance(length := x.spec.shape[axis], int) and length
    sides = [x.max(axis, keepdim=True), (-x).max(axis, keepdim=True)] if has_rows else [x, -x]
    above, below = (oarlock.concat([one.flatten(), oarlock.zeros([1], x.dtype)]).max() for one in sides)
    span = above + below
    scale = oarlock.where(span == 0, 1, span / 255)
    zero = SATURATE(below / scale, oarlock.zeros([], "uint8"))
    return [SATURATE(x / scale, zero), scale, zero]


DYNAMIC_QUANTIZE = Op("quant.dynamic_quantize", _infer_dynamic, decomposition=_dynamic_parts)
"""uint8 levels, with the one scale and zero point that span all of `x`, and zero."""


def _as_floats(spec: Spec) -> Spec:
    return Spec(spec.shape, oarlock.float32)


def _require_levels(levels: Spec, zeros: Spec, *shapes: Shape) -> None:
    if levels.dtype not in BYTES or zeros.dtype != levels.dtype or zeros.shape not in ((), (1,), *shapes):
        raise ValueError(f"{levels} and {zeros} are not int8 or uint8 levels and their zero points")


def _centred(levels: Tensor, zeros: Tensor, *shape: int) -> Tensor:
    numbers = zeros.astype("float32")
    if math.prod(zeros.spec.shape) == 1:
        return levels.astype("float32") - numbers.reshape([])
    return levels.astype("float32") - (numbers.reshape(shape) if shape else numbers)


def _unsigned(levels: Tensor) -> Tensor:
    return (levels.astype("int32") + 128).astype("uint8")


def _wrapped(sums: Tensor) -> Tensor:
    return sums.astype("int64").astype("int32")


def _infer_whole(a: Spec, b: Spec) -> Spec:
    if (a.dtype, b.dtype) != (oarlock.float32,) * 2 or a.shape[:-2] != b.shape[:-2] or len(b.shape) < 2:
        raise ValueError(f"{a} and {b} are not two stacks of as many float32 matrices")
    return Spec(cast("Spec", _MATMUL.infer(a, b)).shape, oarlock.int32)


WHOLE_MATMUL = Op(
    "quant.whole_matmul",
    _infer_whole,
    decomposition=lambda a, b: _wrapped(a.astype("float64") @ b.astype("float64")),
)
"""The int32 product of floats that are whole numbers within ±255."""


def _infer_matmul(a: Spec, a_zeros: Spec, b: Spec, b_zeros: Spec, *, transpose_y: bool) -> Spec:
    result = cast("Spec", _MATMUL.infer(_as_floats(a), _as_floats(b), transpose_y=transpose_y))
    columns = result.shape[-1:] if len(b.shape) > 1 else ()
    _require_levels(a, a_zeros, (*a.shape[:-1], 1), (*a.shape[-2:-1], 1))
    _require_levels(b, b_zeros, columns, (*b.shape[:-2], 1, *columns))
    return Spec(result.shape, oarlock.int32)


def _matmul_parts(a: Tensor, a_zeros: Tensor, b: Tensor, b_zeros: Tensor, *, transpose_y: bool) -> Tensor:
    if a.dtype == "int8":  # kernels take unsigned activations
        return INTEGER_MATMUL(_unsigned(a), _unsigned(a_zeros), b, b_zeros, transpose_y=transpose_y)
    result = _infer_matmul(a.spec, a_zeros.spec, b.spec, b_zeros.spec, transpose_y=transpose_y)
    left, right = _centred(a, a_zeros), _centred(b.moveaxis(-1, -2) if transpose_y else b, b_zeros)
    left, right = left.unsqueeze(0) if a.ndim < 2 else left, right.unsqueeze(1) if b.ndim < 2 else right
    if right.ndim == 2:
        left = left.flatten(0, -2)
    elif left.spec.shape[:-2] != right.spec.shape[:-2]:
        stack = broadcast_shapes(left.spec.shape[:-2], right.spec.shape[:-2])
        left, right = (one.broadcast_to([*stack, *one.spec.shape[-2:]]) for one in (left, right))
    return find_op("reshape")(WHOLE_MATMUL(left, right), shape=result.shape)


INTEGER_MATMUL = Op("quant.integer_matmul", _infer_matmul, decomposition=_matmul_parts)
"""`(a - a_zeros) @ (b - b_zeros)` in int32. `a` has one zero point or a column of them, and `b` has one or
one for each column of the result."""


def _kernel_shape(weight: Shape) -> Shape:
    return (*weight[:2], 1, weight[2]) if len(weight) == 3 else weight


def _infer_conv2d(x: Spec, zero: Spec, weight: Spec, zeros: Spec, **geometry: Any) -> Spec:
    _require_levels(x, zero)
    _require_levels(weight, zeros, weight.shape[:1])
    result = _CONV2D.infer(_as_floats(x), Spec(_kernel_shape(weight.shape), oarlock.float32), **geometry)
    return Spec(cast("Spec", result).shape, oarlock.int32)


def _conv2d_parts(x: Tensor, zero: Tensor, weight: Tensor, zeros: Tensor, **geometry: Any) -> Tensor:
    if x.dtype == "int8" and geometry["groups"] == 1:
        return INTEGER_CONV2D(_unsigned(x), _unsigned(zero), weight, zeros, **geometry)
    images, filters = _centred(x, zero), _centred(weight, zeros, -1, *[1] * (weight.ndim - 1))
    filters = filters.unsqueeze(2) if weight.ndim == 3 else filters
    if isinstance(length := math.prod(weight.spec.shape[1:]), int) and length <= _EXACT_IN_FLOAT32:
        return WHOLE_NUMBERS(_CONV2D(images, filters, **geometry))
    return _wrapped(_CONV2D(images.astype("float64"), filters.astype("float64"), **geometry))


WHOLE_NUMBERS = Op(
    "quant.whole_numbers",
    lambda x: Spec(x.shape, oarlock.int32),
    traits={"elementwise"},
    decomposition=lambda x: x.astype("int32"),
)
"""A cast to int32, of floats that are known to fit."""
INTEGER_CONV2D = Op("quant.integer_conv2d", _infer_conv2d, decomposition=_conv2d_parts)
"""`conv2d(x - zero, weight - zeros)` in int32, with one zero point for `weight` or one for each filter. A
weight with three axes has a height of 1."""

INTEGER_OPS = (SATURATE, DYNAMIC_QUANTIZE, WHOLE_MATMUL, WHOLE_NUMBERS, INTEGER_MATMUL, INTEGER_CONV2D)
