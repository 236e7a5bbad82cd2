"""Ops that rearrange a tensor's axes."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from oarlock._kernel.op import Op, built_in
from oarlock._kernel.ops.elementwise import unbroadcast
from oarlock._kernel.shapes import (
    Dim,
    Shape,
    Size,
    Spec,
    as_axis,
    as_shape,
    broadcast_shapes,
    divide_sizes,
    element_count,
    same_size,
)

if TYPE_CHECKING:
    from oarlock._kernel.autograd.graph import GradientContext
    from oarlock._kernel.tensor import Tensor


def _reshaped(x: Spec, *, shape: Shape) -> Spec:
    if same_size(element_count(x.shape), element_count(as_shape(shape))) is None:
        raise ValueError(f"cannot reshape {list(x.shape)} to {list(shape)}: the element counts differ")
    return Spec(shape, x.dtype)


def _transposed(x: Spec, *, order: tuple[int, ...]) -> Spec:
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{list(order)} must name each axis of a tensor of shape {list(x.shape)} once")
    return Spec(tuple(x.shape[axis] for axis in order), x.dtype)


def _stretched(x: Spec, *, shape: Shape) -> Spec:
    result = broadcast_shapes(as_shape(shape), x.shape)
    if len(result) != len(shape) or any(new != 1 == old for new, old in zip(result, shape, strict=True)):
        raise ValueError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return Spec(shape, x.dtype)


def _reshape_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [RESHAPE(grad, shape=context.input_specs[0].shape)]


def _transpose_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    order = context.attributes["order"]
    return [transpose(grad, [order.index(axis) for axis in range(len(order))])]


def _broadcast_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [unbroadcast(grad, context.input_specs[0].shape)]


RESHAPE = built_in(Op("reshape", _reshaped, _reshape_gradient, saves="nothing", traits={"view"}))
TRANSPOSE = built_in(Op("transpose", _transposed, _transpose_gradient, saves="nothing", traits={"view"}))
BROADCAST_TO = built_in(
    Op("broadcast_to", _stretched, _broadcast_gradient, saves="nothing", traits={"view", "elementwise"})
)


def reshape(x: Tensor, shape: Iterable[Size]) -> Tensor:
    """The same elements in another shape. One size may be -1 (the rest), and a 0 keeps that axis's size."""
    old = x.spec.shape
    sizes = [size if isinstance(size, Dim) else operator.index(size) for size in shape]
    sizes = [old[axis] if size == 0 and axis < len(old) else size for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1:
        rest = divide_sizes(element_count(old), element_count(size for size in sizes if size != -1))
        if rest is None:
            free = any(isinstance(size, Dim) for size in sizes)
            remedy = "; if two free sizes are one, declare both by one name, such as 'batch'" if free else ""
            raise ValueError(f"cannot reshape {list(old)} to {sizes}: no size fits the -1{remedy}")
        sizes[sizes.index(-1)] = rest
    return RESHAPE(x, shape=as_shape(sizes))


def flatten(x: Tensor, start_axis: int = 0, stop_axis: int = -1) -> Tensor:
    """Merge the axes from `start_axis` to `stop_axis` into one."""
    old = x.spec.shape or (1,)
    start, stop = as_axis(start_axis, len(old)), as_axis(stop_axis, len(old)) + 1
    if start >= stop:
        raise ValueError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    return RESHAPE(x, shape=(*old[:start], element_count(old[start:stop]), *old[stop:]))


def unsqueeze(x: Tensor, axis: int | Iterable[int]) -> Tensor:
    """Insert axes of size 1, one after another."""
    sizes = x.shape
    for one in axis if isinstance(axis, Iterable) else [axis]:
        sizes.insert(as_axis(one, len(sizes) + 1), 1)
    return RESHAPE(x, shape=tuple(sizes))


def squeeze(x: Tensor, axis: int | Iterable[int] | None = None) -> Tensor:
    """Drop those of the given axes that have size 1; all such axes by default."""
    axes = as_axes(axis, x.ndim)
    return RESHAPE(x, shape=tuple(size for one, size in enumerate(x.shape) if size != 1 or one not in axes))


def transpose(x: Tensor, perm: Iterable[int]) -> Tensor:
    """The axes in the order `perm`."""
    return TRANSPOSE(x, order=tuple(as_axis(axis, x.ndim) for axis in perm))


def broadcast_to(x: Tensor, shape: Iterable[Size]) -> Tensor:
    """Repeat `x` along new axes and those of size 1."""
    return BROADCAST_TO(x, shape=as_shape(shape))


def as_axes(axis: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted axes counted from the front. As in Paddle, `None` and `[]` both mean all of them."""
    given = [] if axis is None else list(axis) if isinstance(axis, Iterable) else [axis]
    axes = sorted(as_axis(one, rank) for one in given)
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis {given} names an axis twice")
    return tuple(axes or range(rank))
