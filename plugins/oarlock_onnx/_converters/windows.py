"""Convolution and pooling, over one or two spatial axes. One is run as two, with a height of 1."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import Op, Shape, Size, find_op, larger, smaller
from oarlock_onnx._converters.precision import widened
from oarlock_onnx._converters.registry import converts
from oarlock_onnx._errors import UnsupportedModelError

_CONV, _MAX_POOL, _UNFOLD = map(find_op, ("conv2d", "max_pool2d", "unfold"))
_CONV_TRANSPOSE = find_op("oarlock.conv2d_transpose")
Counts = list[int] | None


class _Geometry(NamedTuple):
    stride: Shape
    dilation: Shape
    padding: Shape
    overhang: Shape  # the part of `padding` that only `ceil_mode` asks for

    def attributes(self) -> dict[str, Shape]:
        return {"stride": self.stride, "dilation": self.dilation, "padding": self.padding}


def _as_image(x: Tensor) -> Tensor:
    if x.ndim not in (3, 4):
        raise UnsupportedModelError(f"{x.ndim - 2} spatial axes")
    return x.unsqueeze(2) if x.ndim == 3 else x


def _like(x: Tensor, image: Tensor) -> Tensor:
    return image.squeeze(2) if x.ndim == 3 else image


def _pair(counts: Any, fill: int) -> tuple[Any, ...]:
    return (fill, fill, *(counts or ()))[-2:]


def _geometry(
    image: Tensor,
    window: Shape,
    auto_pad: str,
    pads: Counts,
    strides: Counts,
    dilations: Counts,
    ceil_mode: int,
) -> _Geometry:
    stride, dilation, half = _pair(strides, 1), _pair(dilations, 1), len(pads or ()) // 2
    befores, afters = _pair(pads and pads[:half], 0), _pair(pads and pads[half:], 0)
    padding: list[Size] = []
    overhang: list[Size] = []
    for axis, (size, step) in enumerate(zip(image.spec.shape[2:], stride, strict=True)):
        reach, before, after = (window[axis] - 1) * dilation[axis] + 1, befores[axis], afters[axis]
        extra: Size = 0
        if auto_pad.startswith("SAME"):
            total = larger(((size + step - 1) // step - 1) * step + reach - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        elif ceil_mode:
            spare = size + before + after - reach
            # A last window that would start in the padding is left out.
            last = smaller((spare + step - 1) // step, (size + before - 1) // step)
            extra = larger(last * step - spare, 0)
        padding += [before, after + extra]
        overhang += [0, extra]
    return _Geometry(stride, dilation, tuple(padding), tuple(overhang))


def _within(image: Tensor, window: Shape, pads: Counts, dilations: Counts) -> Shape:
    """Some models pool globally with a huge window and `ceil_mode`. Its overhang has no effect."""
    if any(pads or ()) or any(gap != 1 for gap in dilations or ()):
        return window
    pairs = zip(window, image.spec.shape[2:], strict=True)
    return tuple(smaller(own, size) if isinstance(size, int) and size else own for own, size in pairs)


@converts("Conv", rounds_once=True)
def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Counts = None,
    group: int = 1,
    kernel_shape: Counts = None,
    pads: Counts = None,
    strides: Counts = None,
) -> Tensor:
    image, weight = _as_image(x), _as_image(weight)
    geometry = _geometry(image, weight.spec.shape[2:], auto_pad, pads, strides, dilations, 0)
    return _like(x, _with_bias(_CONV, image, weight, bias, groups=group, **geometry.attributes()))


def _with_bias(op: Op, image: Tensor, weight: Tensor, bias: Tensor | None, **attributes: Any) -> Tensor:
    if bias is None:
        return op(image, weight, **attributes)
    result = op(widened(image), widened(weight), **attributes)
    return (result + widened(bias).reshape([-1, 1, 1])).astype(image.dtype)


@converts("ConvTranspose", rounds_once=True)
def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Counts = None,
    group: int = 1,
    kernel_shape: Counts = None,
    output_padding: Counts = None,
    output_shape: Counts = None,
    pads: Counts = None,
    strides: Counts = None,
) -> Tensor:
    image, weight = _as_image(x), _as_image(weight)
    stride, dilation, half = _pair(strides, 1), _pair(dilations, 1), len(pads or ()) // 2
    befores, afters = _pair(pads and pads[:half], 0), _pair(pads and pads[half:], 0)
    wanted = _pair(output_shape and output_shape[2 - x.ndim :], 1)
    padding: list[Size] = []
    for axis, (size, added) in enumerate(zip(image.spec.shape[2:], _pair(output_padding, 0), strict=True)):
        before, after = befores[axis], afters[axis]
        if output_shape or auto_pad.startswith("SAME"):
            whole = (size - 1) * stride[axis] + (weight.spec.shape[2 + axis] - 1) * dilation[axis] + 1 + added
            total = whole - (wanted[axis] if output_shape else size * stride[axis])
            cut = larger(total, 0)  # a result that is too short is only extended at its end
            before = cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2
            after = total - before
        padding += [before, after - added]
    options = {"groups": group, "stride": stride, "dilation": dilation, "padding": tuple(padding)}
    return _like(x, _with_bias(_CONV_TRANSPOSE, image, weight, bias, **options))


@converts("MaxPool", rounds_once=True)
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Counts = None,
    pads: Counts = None,
    storage_order: int = 0,
    strides: Counts = None,
) -> Tensor:
    image, window = _as_image(x if x.is_floating_point() else x.astype("float32")), _pair(kernel_shape, 1)
    window = _within(image, window, pads, dilations) if ceil_mode and auto_pad == "NOTSET" else window
    geometry = _geometry(image, window, auto_pad, pads, strides, dilations, ceil_mode)
    return _like(x, _MAX_POOL(image, window=window, **geometry.attributes())).astype(x.dtype)


def _window_sums(image: Tensor, *, dilation: Shape, **options: Shape) -> Tensor:
    if dilation == (1, 1):
        return find_op("oarlock.window_sums")(image, **options)
    return _UNFOLD(image, fill=0, dilation=dilation, **options).sum([2, 3])


@converts("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Counts = None,
    pads: Counts = None,
    strides: Counts = None,
) -> Tensor:
    image, window = _as_image(x), _pair(kernel_shape, 1)
    window = _within(image, window, pads, dilations) if ceil_mode and auto_pad == "NOTSET" else window
    geometry = _geometry(image, window, auto_pad, pads, strides, dilations, ceil_mode)
    totals = _window_sums(image, window=window, **geometry.attributes())
    uncounted = geometry.overhang if count_include_pad else geometry.padding
    if uncounted == (0, 0, 0, 0):
        return _like(x, totals / math.prod(window))
    counted = [whole - part for whole, part in zip(geometry.padding, uncounted, strict=True)]
    size = [image.spec.shape[2 + axis] + counted[2 * axis] + counted[2 * axis + 1] for axis in (0, 1)]
    options = geometry.attributes() | {"padding": uncounted}
    return _like(x, totals / _window_sums(oarlock.ones([1, 1, *size], x.dtype), window=window, **options))
