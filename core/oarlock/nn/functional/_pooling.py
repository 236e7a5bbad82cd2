"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import Shape, as_shape, find_op, in_float32, larger, named
from oarlock.nn.functional._geometry import Layout, Padding, Sizes

_UNFOLD, _MAX_POOL = map(find_op, ("unfold", "max_pool2d"))
_WINDOW_SUMS, _BIN_SUMS = map(find_op, ("oarlock.window_sums", "oarlock.bin_sums"))


def _windows(
    x: Tensor, layout: Layout, kernel_size: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool
) -> tuple[dict[str, Any], Shape]:
    """The attributes for `unfold`, and the padding as it is without `ceil_mode`."""
    size, window = x.spec.shape[2:], layout.sizes("kernel_size", kernel_size)
    steps = window if stride is None else layout.sizes("stride", stride)
    asked = layout.padding(padding, size, window, steps)
    pads = list(asked)
    for axis in (0, 1) if ceil_mode else ():
        spare = size[axis] + pads[2 * axis] + pads[2 * axis + 1] - window[axis]
        count = (spare + steps[axis] - 1) // steps[axis] + 1
        # The last window must start on an element, or it would see nothing but padding.
        count = -larger(-count, -((size[axis] + pads[2 * axis] + steps[axis] - 1) // steps[axis]))
        pads[2 * axis + 1] += larger((count - 1) * steps[axis] - spare, 0)
    return {"window": window, "stride": steps, "dilation": (1, 1), "padding": tuple(pads)}, asked


def _max_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    return_mask: bool,
    ceil_mode: bool,
    layout: Layout,
) -> Any:
    x = layout.enter(x)
    options, _ = _windows(x, layout, kernel_size, stride, padding, ceil_mode)
    result = layout.leave(_MAX_POOL(x, **options))
    if not return_mask:
        return result
    height, width = x.spec.shape[2:]
    places = _UNFOLD(oarlock.arange(height * width).reshape([1, 1, height, width]), fill=0, **options)
    best = _UNFOLD(x.detach(), fill=-math.inf, **options).flatten(2, 3).argmax(2, keepdim=True)
    return result, layout.leave(places.flatten(2, 3).take_along_axis(best, 2).squeeze(2).astype("int32"))


@in_float32(like="sum")
def _average_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    exclusive: bool,
    ceil_mode: bool,
    divisor: float | None,
    layout: Layout,
) -> Tensor:
    x = layout.enter(x)
    options, asked = _windows(x, layout, kernel_size, stride, padding, ceil_mode)
    del options["dilation"]
    totals = _WINDOW_SUMS(x, **options)
    if divisor is not None and divisor <= 0:
        raise ValueError(f"divisor_override must be positive, but it is {divisor}")
    # What counts towards a mean is the input and, unless `exclusive`, the padding that was asked for.
    counted = (0, 0, 0, 0) if exclusive else asked
    uncounted = tuple(whole - part for whole, part in zip(options["padding"], counted, strict=True))
    if divisor is not None or uncounted == (0, 0, 0, 0):
        return layout.leave(totals / (divisor or math.prod(options["window"])))
    size = [x.spec.shape[2 + axis] + counted[2 * axis] + counted[2 * axis + 1] for axis in (0, 1)]
    counts = _WINDOW_SUMS(oarlock.ones([1, 1, *size], totals.dtype), **{**options, "padding": uncounted})
    return layout.leave(totals / counts)


@named
def max_pool1d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
) -> Any:
    """`max_pool2d`, for `[batch, channels, length]`."""
    return _max_pool(x, kernel_size, stride, padding, return_mask, ceil_mode, Layout(1, False))


@named
def max_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
) -> Any:
    """The largest element of each window and, with `return_mask`, its position in the flattened image."""
    return _max_pool(x, kernel_size, stride, padding, return_mask, ceil_mode, Layout.of(data_format, 2))


@named
def avg_pool1d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    exclusive: bool = True,
    ceil_mode: bool = False,
) -> Tensor:
    """`avg_pool2d`, for `[batch, channels, length]`."""
    return _average_pool(x, kernel_size, stride, padding, exclusive, ceil_mode, None, Layout(1, False))


@named
def avg_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """The mean of each window. With `exclusive`, padding does not count."""
    layout = Layout.of(data_format, 2)
    return _average_pool(x, kernel_size, stride, padding, exclusive, ceil_mode, divisor_override, layout)


def _bin_counts(output_size: Any, layout: Layout) -> list[Any]:
    """Across, and then down if there is a height. `None` keeps an axis."""
    listed = list(output_size) if isinstance(output_size, Sequence) else [output_size] * layout.rank
    layout.sizes("output_size", [1 if count is None else count for count in listed])
    return listed[::-1]


def _adaptive_maxima(x: Tensor, output_size: Any, layout: Layout, return_mask: bool) -> list[Tensor]:
    """One axis after the other, width first, so that the first of equal maxima wins."""
    x = layout.enter(x)
    height, width = x.spec.shape[2:]
    places = (
        [oarlock.arange(height * width).reshape([height, width]).expand(x.spec.shape)] if return_mask else []
    )
    for axis, count in zip((3, 2), _bin_counts(output_size, layout), strict=False):
        if count is None:
            continue
        lines, inside = _bins(x.moveaxis(axis, -1), count)
        best = (lines if inside is None else oarlock.where(inside, lines, -math.inf)).argmax(-1, keepdim=True)
        places = [_bins(one.moveaxis(axis, -1), count)[0].take_along_axis(best, -1) for one in places]
        places = [one.squeeze(-1).moveaxis(-1, axis) for one in places]
        x = lines.take_along_axis(best, -1).squeeze(-1).moveaxis(-1, axis)
    return [layout.leave(x), *(layout.leave(one.astype("int32")) for one in places)]


@in_float32(like="mean")
def _adaptive_means(x: Tensor, output_size: Any, layout: Layout) -> Tensor:
    x = layout.enter(x)
    given, counts = x.spec.shape[2:], [*_bin_counts(output_size, layout), None][1::-1]
    size = as_shape([had if count is None else count for had, count in zip(given, counts, strict=True)])
    totals, lengths = _BIN_SUMS(x, size=size), list(map(_bin_length, given, size))
    if None in lengths:
        return layout.leave(totals / _BIN_SUMS(oarlock.ones([1, 1, *given], x.dtype), size=size))
    return layout.leave(totals / math.prod(lengths))


def _bin_length(size: Any, count: Any) -> Any:
    """`None` unless it is known that the bins share `size` evenly."""
    if count == size:
        return 1
    return size // count if count == 1 or (isinstance(size, int) and not size % count) else None


def _bins(x: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
    """The last axis as `[count, longest bin]` and, if the bins differ in length, what belongs to each."""
    *leading, size = x.spec.shape
    if (length := _bin_length(size, count)) is not None:
        return x.reshape([*leading, count, length]), None
    edges = oarlock.arange(count + 1).unsqueeze(1) * size
    starts, stops = edges[:-1] // count, (edges[1:] + (count - 1)) // count
    positions = starts + oarlock.arange(size // count + 2)
    return x[..., positions.minimum(size - 1)], positions < stops


@named
def adaptive_avg_pool1d(x: Tensor, output_size: int) -> Tensor:
    """The means of `output_size` bins that cover the length."""
    return _adaptive_means(x, output_size, Layout(1, False))


@named
def adaptive_avg_pool2d(x: Tensor, output_size: Any, data_format: str = "NCHW") -> Tensor:
    """The means of a grid of bins that cover the image. A size of `None` keeps that axis."""
    return _adaptive_means(x, output_size, Layout.of(data_format, 2))


@named
def adaptive_max_pool1d(x: Tensor, output_size: int, return_mask: bool = False) -> Any:
    """The maxima of `output_size` bins that cover the length."""
    results = _adaptive_maxima(x, output_size, Layout(1, False), return_mask)
    return tuple(results) if return_mask else results[0]


@named
def adaptive_max_pool2d(x: Tensor, output_size: Any, return_mask: bool = False) -> Any:
    """The maxima of a grid of bins that cover the image. A size of `None` keeps that axis."""
    results = _adaptive_maxima(x, output_size, Layout(2, False), return_mask)
    return tuple(results) if return_mask else results[0]
