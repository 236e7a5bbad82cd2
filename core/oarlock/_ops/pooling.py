"""The sums behind average pooling, over the last two axes of `[batch, channels, height, width]`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock._kernel.base.dims import larger
from oarlock._kernel.base.shapes import Shape, Spec
from oarlock._kernel.ir.op import Op, built_in
from oarlock._ops.creation import arange
from oarlock._ops.elementwise import floating, where
from oarlock._ops.precision import in_float32
from oarlock._ops.windows import FOLD, MAX_POOL, UNFOLD

if TYPE_CHECKING:
    from oarlock._kernel.base.dims import Size
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor


def _infer_windows(x: Spec, *, window: Shape, stride: Shape, padding: Shape) -> Spec | list[Spec]:
    return MAX_POOL.infer(x, window=window, stride=stride, dilation=(1, 1), padding=padding)


def _infer_resized(x: Spec, *, size: Shape, **geometry: Shape) -> Spec:
    if len(x.shape) != 4 or len(size) != 2:
        raise ValueError(
            f"expected an input [batch, channels, height, width] and two sizes, not {x} and {size}"
        )
    return Spec((*x.shape[:2], *size), floating(x).dtype)


def _decompose_windows(x: Tensor, **geometry: Shape) -> Tensor:
    return UNFOLD(x, fill=0, dilation=(1, 1), **geometry).sum([2, 3])


def _decompose_windows_grad(grad: Tensor, *, window: Shape, **geometry: Shape) -> Tensor:
    shape = grad.spec.shape
    windows = grad.unsqueeze([2, 3]).broadcast_to((*shape[:2], *window, *shape[2:]))
    return FOLD(windows, dilation=(1, 1), **geometry)


def _windows_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [WINDOW_SUMS_GRAD(grad, size=context.input_specs[0].shape[2:], **context.attributes)]


def _second_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [WINDOW_SUMS(grad, **{name: one for name, one in context.attributes.items() if name != "size"})]


WINDOW_SUMS: Op = built_in(
    Op(
        "oarlock.window_sums",
        _infer_windows,
        _windows_gradient,
        saves="nothing",
        decomposition=_decompose_windows,
    )
)
"""The sum of each window. `padding` is `(top, bottom, left, right)`."""

WINDOW_SUMS_GRAD: Op = built_in(
    Op(
        "oarlock.window_sums_grad",
        _infer_resized,
        _second_gradient,
        saves="nothing",
        decomposition=_decompose_windows_grad,
    )
)
"""For each pixel of an image of `size`, the sum over the windows that it is in."""


def _sums_along(x: Tensor, axis: int, count: Size) -> Tensor:
    before, size, after = x.spec.shape[:axis], x.spec.shape[axis], x.spec.shape[axis + 1 :]
    if count == size:
        return x
    if size in (0, 1):
        return x.sum(axis, keepdim=True).broadcast_to((*before, count, *after))
    if count == 1 or (isinstance(size, int) and isinstance(count, int) and count and not size % count):
        return x.reshape([*before, count, size // count, *after]).sum(axis + 1)
    edges = arange(count + 1).unsqueeze(1) * size
    starts, stops = edges[:-1] // count, (edges[1:] + (count - 1)) // count
    positions = starts + arange(size // larger(count, 1) + 2)
    inside = (positions < stops).reshape([*positions.spec.shape, *[1] * len(after)])
    return where(inside, x[(*[slice(None)] * axis, positions.minimum(size - 1))], 0).sum(axis + 1)


@in_float32(like="sum")
def _decompose_bins(x: Tensor, *, size: Shape) -> Tensor:
    return _sums_along(_sums_along(x, 3, size[1]), 2, size[0]).clone()


BIN_SUMS: Op = built_in(
    Op(
        "oarlock.bin_sums",
        _infer_resized,
        lambda context, grad: [BIN_SUMS(grad, size=context.input_specs[0].shape[2:])],
        saves="nothing",
        decomposition=_decompose_bins,
    )
)
"""The sums of a grid of `size` bins. Bin i of m has the pixels of n from ⌊in / m⌋ up to ⌈(i + 1)n / m⌉: those
that it overlaps. Overlapping is mutual, so this op is its own gradient."""
