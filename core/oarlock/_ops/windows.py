"""Ops that slide a window over the last two axes of `[batch, channels, height, width]`.

`padding` is `(top, bottom, left, right)`. Only `unfold` and `fold` need kernels; the rest are made of them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.dims import larger
from oarlock._kernel.base.shapes import Shape, Spec, require_at_least, same_size
from oarlock._kernel.ir.op import Op, built_in
from oarlock._kernel.ir.primitives import RESHAPE
from oarlock._ops.elementwise import floating, where
from oarlock._ops.gathering import ONE_HOT
from oarlock._ops.linalg import matmul
from oarlock._ops.precision import in_float32
from oarlock._ops.slicing import SLICE, UNSLICE

if TYPE_CHECKING:
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor


def _output_size(x: Shape, window: Shape, stride: Shape, dilation: Shape, padding: Shape) -> Shape:
    """The output's height and width: (padded - span) // stride + 1."""
    if len(x) != 4:
        raise ValueError(f"expected an input [batch, channels, height, width], but its shape is {list(x)}")
    counts = []
    for axis in (0, 1):
        padded = x[2 + axis] + padding[2 * axis] + padding[2 * axis + 1]
        reach = (window[axis] - 1) * dilation[axis] + 1
        require_at_least(
            padded, reach, f"a window that spans {reach} does not fit into {padded}; pad the input"
        )
        counts.append((padded - reach) // stride[axis] + 1)
    return tuple(counts)


def _infer_unfold(x: Spec, *, window: Shape, fill: float, **geometry: Shape) -> Spec:
    return Spec((*x.shape[:2], *window, *_output_size(x.shape, window, **geometry)), x.dtype)


def _infer_fold(windows: Spec, *, size: Shape, **geometry: Shape) -> Spec:
    return Spec((*windows.shape[:2], *size), windows.dtype)


def _geometry(attributes: Any) -> dict[str, Shape]:
    return {name: attributes[name] for name in ("stride", "dilation", "padding")}


def _unfold_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [FOLD(grad, size=context.input_specs[0].shape[2:], **_geometry(context.attributes))]


def _fold_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [UNFOLD(grad, window=context.input_specs[0].shape[2:4], fill=0, **_geometry(context.attributes))]


UNFOLD = built_in(Op("unfold", _infer_unfold, _unfold_gradient, saves="nothing"))
"""Every window, as `[batch, channels, window height, window width, down, across]`."""
FOLD = built_in(Op("fold", _infer_fold, _fold_gradient, saves="nothing"))
"""Adds windows back where `unfold` took them from."""


def _infer_conv2d(x: Spec, weight: Spec, *, groups: int, **geometry: Shape) -> Spec:
    if len(weight.shape) != 4 or x.dtype != floating(weight).dtype:
        raise ValueError(f"cannot convolve {x} with {weight}: a weight has four axes and the input's dtype")
    positions = _output_size(x.shape, weight.shape[2:], **geometry)
    if groups < 1 or weight.shape[0] % groups or same_size(x.shape[1], weight.shape[1] * groups) is None:
        raise ValueError(
            f"cannot convolve {x} with {weight} in {groups} groups: the weight must be "
            "[outputs, channels / groups, height, width], and the groups must divide its outputs"
        )
    return Spec((x.shape[0], weight.shape[0], *positions), x.dtype)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """Windows or results as `[batch, groups, the rest, positions]`."""
    batch, *middle, down, across = x.spec.shape
    return RESHAPE(x, shape=(batch, groups, math.prod(middle) // groups, down * across))


def _decompose_conv(x: Tensor, weight: Tensor, *, groups: int, **geometry: Shape) -> Tensor:
    windows = UNFOLD(x, window=weight.spec.shape[2:], fill=0, **geometry)
    products = matmul(weight.reshape([groups, weight.shape[0] // groups, -1]), _grouped(windows, groups))
    return RESHAPE(products, shape=(x.spec.shape[0], weight.spec.shape[0], *windows.spec.shape[4:]))


@in_float32(like="conv2d")
def _decompose_input_grad(
    grad: Tensor, weight: Tensor, *, size: Shape, groups: int, **geometry: Shape
) -> Tensor:
    (batch, outputs, *positions), (_, channels, *window) = grad.spec.shape, weight.spec.shape
    windows = matmul(weight.reshape([groups, outputs // groups, -1]), _grouped(grad, groups), True)
    return FOLD(
        RESHAPE(windows, shape=(batch, channels * groups, *window, *positions)), size=size, **geometry
    )


@in_float32(like="conv2d")
def _decompose_weight_grad(
    x: Tensor, grad: Tensor, *, window: Shape, groups: int, **geometry: Shape
) -> Tensor:
    windows = _grouped(UNFOLD(x, window=window, fill=0, **geometry), groups)
    total = matmul(_grouped(grad, groups), windows, False, True).sum(0)
    return RESHAPE(total, shape=(grad.spec.shape[1], x.spec.shape[1] // groups, *window))


def conv_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    (x, weight), options = context.input_specs[:2], context.attributes
    return [
        CONV_INPUT_GRAD(grad, context.input(1), size=x.shape[2:], **options) if context.needs(0) else None,
        CONV_WEIGHT_GRAD(context.input(0), grad, window=weight.shape[2:], **options)
        if context.needs(1)
        else None,
    ]


def _input_gradient(grad: Spec, weight: Spec, *, size: Shape, groups: int, **geometry: Shape) -> Spec:
    return Spec((grad.shape[0], weight.shape[1] * groups, *size), grad.dtype)


def _weight_gradient(x: Spec, grad: Spec, *, window: Shape, groups: int, **geometry: Shape) -> Spec:
    return Spec((grad.shape[1], x.shape[1] // groups, *window), grad.dtype)


CONV = built_in(Op("conv2d", _infer_conv2d, conv_gradient, decomposition=_decompose_conv))
CONV_INPUT_GRAD = built_in(Op("conv2d_input_grad", _input_gradient, decomposition=_decompose_input_grad))
CONV_WEIGHT_GRAD = built_in(Op("conv2d_weight_grad", _weight_gradient, decomposition=_decompose_weight_grad))


def _infer_transposed(
    x: Spec, weight: Spec, *, groups: int, stride: Shape, dilation: Shape, padding: Shape
) -> Spec:
    if len(x.shape) != 4 or len(weight.shape) != 4 or x.dtype != floating(weight).dtype:
        raise ValueError(f"cannot convolve {x} with {weight}: both need four axes, and the same dtype")
    if groups < 1 or weight.shape[0] % groups or same_size(x.shape[1], weight.shape[0]) is None:
        raise ValueError(
            f"cannot convolve {x} with {weight} in {groups} groups: a transposed convolution's weight must "
            "be [channels, outputs / groups, height, width], and the groups must divide its channels"
        )
    size = []
    for axis in (0, 1):
        for least in (x.shape[2 + axis], weight.shape[2 + axis], stride[axis], dilation[axis]):
            require_at_least(least, 1, "a transposed convolution needs sizes and strides of at least 1")
        whole = (x.shape[2 + axis] - 1) * stride[axis] + (weight.shape[2 + axis] - 1) * dilation[axis] + 1
        size.append(whole - padding[2 * axis] - padding[2 * axis + 1])
        require_at_least(size[-1], 1, "the padding cuts away all of the transposed convolution's result")
    return Spec((x.shape[0], weight.shape[1] * groups, *size), x.dtype)


def _margins(padding: Shape, size: Shape) -> list[dict[str, Any]]:
    """For each axis where negative padding adds zeros, the slice of a result of `size` that is not those."""
    added = [larger(-count, 0) for count in padding]
    return [
        {"axis": 2 + axis, "start": added[2 * axis], "stop": size[axis] - added[2 * axis + 1], "step": 1}
        for axis in (0, 1)
        if added[2 * axis : 2 * axis + 2] != [0, 0]
    ]


def _decompose_transposed(x: Tensor, weight: Tensor, *, padding: Shape, **options: Any) -> Tensor:
    cut = tuple(larger(count, 0) for count in padding)
    size, inner = (
        _infer_transposed(x.spec, weight.spec, padding=one, **options).shape[2:] for one in (padding, cut)
    )
    result = CONV_INPUT_GRAD(x, weight, size=inner, padding=cut, **options)
    for part in _margins(padding, size):
        result = UNSLICE(result, size=size[part["axis"] - 2], **part)
    return result


def _transposed_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    padding, window = context.attributes["padding"], context.input_specs[1].shape[2:]
    for part in _margins(padding, grad.spec.shape[2:]):
        grad = SLICE(grad, **part)
    options = {**context.attributes, "padding": tuple(larger(count, 0) for count in padding)}
    return [
        CONV(grad, context.input(1), **options) if context.needs(0) else None,
        CONV_WEIGHT_GRAD(grad, context.input(0), window=window, **options) if context.needs(1) else None,
    ]


CONV_TRANSPOSE = built_in(
    Op(
        "oarlock.conv2d_transpose",
        _infer_transposed,
        _transposed_gradient,
        decomposition=_decompose_transposed,
    )
)
"""The weight is `[channels, outputs / groups, height, width]`. `padding` cuts the result, or extends it with
zeros where it is negative."""


def _infer_pool(x: Spec, *, window: Shape, **geometry: Shape) -> Spec:
    return Spec((*x.shape[:2], *_output_size(x.shape, window, **geometry)), floating(x).dtype)


def _decompose_max_pool(x: Tensor, **options: Shape) -> Tensor:
    return UNFOLD(x, fill=-math.inf, **options).max([2, 3])


def _decompose_max_pool_grad(x: Tensor, result: Tensor, grad: Tensor, **options: Shape) -> Tensor:
    windows = UNFOLD(x.detach(), fill=-math.inf, **options)
    flat = windows.flatten(2, 3)
    first = ONE_HOT(flat.argmax(2), classes=flat.spec.shape[2]).transpose([0, 1, 4, 2, 3])
    spread = RESHAPE(where(first, grad.unsqueeze(2), 0), shape=windows.spec.shape)
    return FOLD(spread, size=x.spec.shape[2:], **_geometry(options))


def _max_pool_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [MAX_POOL_GRAD(context.input(0), context.output(), grad, **context.attributes)]


MAX_POOL = built_in(
    Op("max_pool2d", _infer_pool, _max_pool_gradient, saves="both", decomposition=_decompose_max_pool)
)
MAX_POOL_GRAD = built_in(
    Op("max_pool2d_grad", lambda x, result, grad, **options: x, decomposition=_decompose_max_pool_grad)
)
"""As in Paddle, the first of equal values gets the whole gradient."""
