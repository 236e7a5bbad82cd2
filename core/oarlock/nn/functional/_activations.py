"""Activation functions."""

from __future__ import annotations

import math

import oarlock
from oarlock import Tensor, where
from oarlock.extension.ops import DTypeLike, Op, find_op, in_float32, is_narrow, named, require_choice

_RELU, _GELU, _SOFTMAX, _LOG_SOFTMAX = map(find_op, ("relu", "gelu", "softmax", "log_softmax"))
_LEAKY_RELU = find_op("oarlock.leaky_relu")


def _clipped(x: Tensor, low: float, high: float) -> Tensor:
    """Unlike `clip`, it passes no gradient at the bounds themselves."""
    return where(x <= low, low, where(x >= high, high, x))


@named
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. Its gradient at zero is zero."""
    return _RELU(x)


@named
def relu6(x: Tensor) -> Tensor:
    """`x` kept from 0 to 6."""
    return _clipped(x, 0, 6)


@named
def hardtanh(x: Tensor, min: float = -1.0, max: float = 1.0) -> Tensor:
    """`x` kept from `min` to `max`."""
    return _clipped(x, min, max)


@named
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`negative_slope * x` where `x` is negative, and `x` elsewhere."""
    if (
        type(negative_slope) is float
        and negative_slope
        and isinstance(x, Tensor)
        and x.dtype == oarlock.float32
    ):
        return _LEAKY_RELU(x, slope=negative_slope)
    return where(x < 0, x * negative_slope, x)


@named
def prelu(x: Tensor, weight: Tensor, data_format: str = "NCHW") -> Tensor:
    """`leaky_relu` with a learned slope: one for all, or one for each channel."""
    require_choice("data_format", data_format, "NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")
    trailing = max(x.ndim - 2, 0) if data_format[1] == "C" else 0
    return where(x > 0, x, x * weight.reshape([-1] + [1] * trailing if weight.size != 1 else []))


@named
@in_float32(like="exp")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return where(x > 0, x, where(x > 0, 0, x).expm1() * alpha)


@named
@in_float32(like="exp")
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if not alpha:
        raise ValueError("celu needs an alpha other than 0")
    return where(x > 0, x, (where(x > 0, 0, x) / alpha).expm1() * alpha)


@named
@in_float32(like="exp")
def selu(x: Tensor, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Tensor:
    """`scale * elu(x, alpha)`."""
    return elu(x, alpha) * scale


@named
def gelu(x: Tensor, approximate: bool | str = False) -> Tensor:
    """`x` times the chance that a standard normal number is below it; with `approximate`, by way of tanh."""
    require_choice("approximate", approximate, False, True, "none", "tanh")
    if approximate in (False, "none"):
        return _GELU(x)
    return _gelu_by_tanh(x)


@in_float32(like="gelu")
def _gelu_by_tanh(x: Tensor) -> Tensor:
    return x * 0.5 * (oarlock.tanh(x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) + 1)


@named
@in_float32(like="multiply")
def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return x * x.sigmoid()


@named
@in_float32(like="exp")
def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return x * softplus(x).tanh()


@named
@in_float32(like="multiply")
def hardsigmoid(x: Tensor, slope: float = 0.1666667, offset: float = 0.5) -> Tensor:
    """`slope * x + offset`, kept from 0 to 1."""
    return _clipped(x * slope + offset, 0, 1)


@named
@in_float32(like="multiply")
def hardswish(x: Tensor) -> Tensor:
    """`x * relu6(x + 3) / 6`."""
    return x * relu6(x + 3) / 6


def log_one_plus_exp(x: Tensor) -> Tensor:
    """Without overflow, and with the right gradient at zero."""
    return where(x > 0, x, 0) + where(x > 0, -x, x).exp().log1p()


@named
@in_float32(like="exp")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    return where(x * beta > threshold, x, log_one_plus_exp(x * beta) / beta)


@named
@in_float32(like="multiply")
def softsign(x: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    return x / (x.abs() + 1)


@named
@in_float32(like="multiply")
def softshrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """`x` moved `threshold` towards zero, and no further."""
    return where(x.abs() <= threshold, 0, x - x.sign() * threshold)


@named
def hardshrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """`x`, but zero within `threshold` of zero."""
    return where(x.abs() <= threshold, 0, x)


@named
@in_float32(like="multiply")
def tanhshrink(x: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    return x - x.tanh()


@named
def thresholded_relu(x: Tensor, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    """`x` where it is above `threshold`, and `value` elsewhere."""
    return where(x <= threshold, value, x)


@named
@in_float32(like="exp")
def log_sigmoid(x: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, without its underflow."""
    return -log_one_plus_exp(-x)


def _normalised(op: Op, x: Tensor, axis: int, dtype: DTypeLike | None) -> Tensor:
    """The gradient reads the result, so where there is one, that is kept in float32."""
    x = x if dtype is None else x.astype(dtype)
    if isinstance(x, Tensor) and not x.stop_gradient and is_narrow(x.dtype):
        return in_float32(like=op.name)(op.__call__)(x, axis=axis)
    return op(x, axis=axis)


@named
def softmax(x: Tensor, axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _normalised(_SOFTMAX, x, axis, dtype)


@named
def log_softmax(x: Tensor, axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _normalised(_LOG_SOFTMAX, x, axis, dtype)


@named
@in_float32(like="multiply")
def glu(x: Tensor, axis: int = -1) -> Tensor:
    """The first half along `axis`, times the sigmoid of the second."""
    values, gates = x.split(2, axis)
    return values * gates.sigmoid()
