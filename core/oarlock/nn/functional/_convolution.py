"""Convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oarlock import Tensor
from oarlock.extension.ops import Shape, as_shape, find_op, in_float32, named, require_between
from oarlock.nn.functional._geometry import Layout, Padding, Sizes

_CONV, _CONV_TRANSPOSE = find_op("conv2d"), find_op("oarlock.conv2d_transpose")
_BIASED_CONV = find_op("oarlock.biased_conv2d")


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    layout: Layout,
) -> Tensor:
    x = layout.enter(x)
    if weight.ndim != layout.rank + 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError(
            f"expected a weight [outputs, channels / groups, {layout.rank} window sizes] and a bias "
            f"[outputs], but the weight is {weight.spec}"
            + ("" if bias is None else f" and the bias {bias.spec}")
        )
    weight = weight.unsqueeze(2) if layout.rank == 1 else weight
    steps, gaps = layout.sizes("stride", stride), layout.sizes("dilation", dilation)
    if str(padding).upper() == "SAME" and gaps != (1, 1):
        raise ValueError("Paddle drops the dilation under padding='SAME'; give the padding in numbers")
    pads = layout.padding(padding, x.spec.shape[2:], weight.spec.shape[2:], steps)
    options = {"stride": steps, "dilation": gaps, "padding": pads, "groups": int(groups)}
    if bias is None:
        return layout.leave(_CONV(x, weight, **options))
    return layout.leave(_BIASED_CONV(x, weight, bias.astype(weight.dtype), **options))


@named
def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str = "NCL",
) -> Tensor:
    """Slide `weight`, `[outputs, channels / groups, length]`, along `x`."""
    return _convolve(x, weight, bias, stride, padding, dilation, groups, Layout.of(data_format, 1))


@named
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    """Slide `weight`, `[outputs, channels / groups, height, width]`, over `x`.

    `padding` is "SAME", "VALID", one count, one for each axis, or `[top, bottom, left, right]`.
    """
    return _convolve(x, weight, bias, stride, padding, dilation, groups, Layout.of(data_format, 2))


def _for_each_axis(argument: str, given: Any, rank: int) -> Shape:
    several = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    listed = list(given) if several else [given] * rank
    if len(listed) != rank or any(isinstance(one, int) and one < 0 for one in listed):
        raise ValueError(f"{argument} must be a count that is not negative, or {rank} of them, not {given!r}")
    return as_shape(listed)


def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Padding,
    output_padding: Sizes,
    dilation: Sizes,
    groups: int,
    output_size: Any,
    layout: Layout,
) -> Tensor:
    x, rank = layout.enter(x), layout.rank
    if weight.ndim != rank + 2 or (bias is not None and bias.shape != [weight.shape[1] * groups]):
        raise ValueError(
            f"expected a weight [channels, outputs / groups, {rank} window sizes] and a bias [outputs], but "
            f"the weight is {weight.spec}" + ("" if bias is None else f" and the bias {bias.spec}")
        )
    weight = weight.unsqueeze(2) if rank == 1 else weight
    steps, gaps = layout.sizes("stride", stride), layout.sizes("dilation", dilation)
    if str(padding).upper() == "SAME" and gaps != (1, 1):
        raise ValueError("Paddle drops the dilation under padding='SAME'; give the padding in numbers")
    size, window = x.spec.shape[2:], weight.spec.shape[2:]
    pads = list(layout.padding(padding, size, window, steps))
    added = [0] * (2 - rank) + [*_for_each_axis("output_padding", output_padding, rank)]
    problem = f"output_padding must be less than the stride, {stride}"
    if output_size is not None:
        if added != [0, 0]:
            raise ValueError("give either output_padding or output_size, since each decides the other")
        least = [
            (size[at] - 1) * steps[at] + (window[at] - 1) * gaps[at] + 1 - pads[2 * at] - pads[2 * at + 1]
            for at in (0, 1)
        ]
        wanted = [1] * (2 - rank) + [*_for_each_axis("output_size", output_size, rank)]
        added = [wanted[at] - least[at] for at in (0, 1)]
        problem = f"output_size must be {least[-rank:]}, or exceed that by less than the stride, {stride}"
    pads[1::2] = pads[1] - added[0], pads[3] - added[1]
    options = {"stride": steps, "dilation": gaps, "padding": tuple(pads), "groups": int(groups)}
    if bias is None:
        result = _CONV_TRANSPOSE(x, weight, **options)
    else:
        result = _transposed_with_bias(x, weight, bias.astype(weight.dtype), options)
    for count, step in zip(added, steps, strict=True):
        require_between(count, 0, step - 1, problem)
    return layout.leave(result)


@in_float32(like="oarlock.conv2d_transpose")
def _transposed_with_bias(x: Tensor, weight: Tensor, bias: Tensor, options: dict[str, Any]) -> Tensor:
    return _CONV_TRANSPOSE(x, weight, **options) + bias.reshape([-1, 1, 1])


@named
def conv1d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    output_size: Any = None,
    data_format: str = "NCL",
) -> Tensor:
    """`conv2d_transpose` along one axis, with a `weight` of `[channels, outputs / groups, length]`."""
    layout = Layout.of(data_format, 1)
    return _convolve_transposed(
        x, weight, bias, stride, padding, output_padding, dilation, groups, output_size, layout
    )


@named
def conv2d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    output_size: Any = None,
    data_format: str = "NCHW",
) -> Tensor:
    """Add up a copy of `weight`, `[channels, outputs / groups, height, width]`, for each pixel of `x`.

    The copies are `stride` apart. `padding` is cut from the result, and then `output_padding` is added at the
    end of each axis, or as much as gives `output_size`. That is less than the stride.
    """
    layout = Layout.of(data_format, 2)
    return _convolve_transposed(
        x, weight, bias, stride, padding, output_padding, dilation, groups, output_size, layout
    )
