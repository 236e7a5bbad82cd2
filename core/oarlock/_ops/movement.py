"""Ops that rearrange a tensor's axes."""

from __future__ import annotations

import functools
from collections import Counter
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.dims import Dim, Size, smaller
from oarlock._kernel.base.shapes import (
    Requirement,
    Shape,
    Spec,
    as_shape,
    as_sizes,
    broadcast_shapes,
    element_count,
    is_several,
    require_sizes,
    same_size,
)
from oarlock._kernel.ir.op import Op, built_in
from oarlock._kernel.ir.primitives import RESHAPE
from oarlock._kernel.ir.views import as_view
from oarlock._ops.arguments import as_axes, as_axis, named
from oarlock._ops.elementwise import unbroadcast
from oarlock._ops.requirements import state_requirements
from oarlock._ops.size_rules import divide_sizes
from oarlock._ops.strides import is_contiguous, reshaped_strides, strides_of

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor


def _infer_transpose(x: Spec, *, order: tuple[int, ...]) -> Spec:
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{list(order)} must name each axis of a tensor of shape {list(x.shape)} once")
    return Spec(tuple(x.shape[axis] for axis in order), x.dtype)


def _infer_broadcast_to(x: Spec, *, shape: Shape) -> Spec:
    result = broadcast_shapes(require_sizes(shape, x.shape), x.shape)
    if len(result) != len(shape) or None in map(same_size, result, shape):
        raise ValueError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return Spec(shape, x.dtype)


def _transpose_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [_inverse_transpose(grad, context.attributes["order"])]


def _inverse_transpose(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return TRANSPOSE(x, order=tuple(order.index(axis) for axis in range(len(order))))


def _broadcast_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [unbroadcast(grad, context.input_specs[0].shape)]


TRANSPOSE = built_in(Op("transpose", _infer_transpose, _transpose_gradient, saves="nothing", traits={"view"}))
BROADCAST_TO = built_in(
    Op(
        "broadcast_to",
        _infer_broadcast_to,
        _broadcast_gradient,
        saves="nothing",
        traits={"view", "elementwise"},
    )
)


def _reshaped_view(x: Tensor, shape: Shape, requirements: Sequence[Requirement] = ()) -> Tensor:
    def take(base: Tensor) -> Tensor:
        view = RESHAPE(base, shape=shape)
        if requirements:
            state_requirements(requirements)
        return view

    strides = None
    if not is_contiguous(x) and (strides := reshaped_strides(x, shape)) is None:
        return take(x)  # a copy, as in NumPy and Paddle
    return as_view(x, take, lambda base, view: RESHAPE(view, shape=base.spec.shape), strides)


def contiguous(x: Tensor) -> Tensor:
    """`x` itself, or a copy if it is a view with gaps or with its axes in another order."""
    return x if is_contiguous(x) else RESHAPE(x, shape=x.spec.shape)


def require_shape(x: Tensor, shape: Shape, problem: str) -> Tensor:
    """`x`, with a check in each run that it has `shape`. Use it where a size of 1 must not broadcast."""
    if x.spec.shape == shape:
        return x
    pairs = zip(shape, x.spec.shape, strict=True)
    return _reshaped_view(x, shape, [Requirement(*pair, problem) for pair in pairs])


def _nonzero_size_requirements(old: Shape, sizes: Sequence[Size]) -> list[Requirement]:
    """In eager mode a 0 copies the input's size. A free size cannot, so a run that makes it 0 is refused."""
    problem = "a size comes to 0, which in a reshape would keep that axis's size; use flatten or unsqueeze"
    if -1 not in sizes and sum(isinstance(size, Dim) or size == 0 for size in sizes) < 2:
        return []  # if it is the only 0, copying the size would change the element count
    return [
        Requirement.at_least(size, 1 if -1 in sizes else smaller(had, 1), problem)
        for had, size in zip(old, sizes, strict=False)
        if isinstance(size, Dim) and size != had
    ]


@named
def reshape(x: Tensor, shape: Any, *more: Size) -> Tensor:
    """The same elements in another shape. One size may be -1 (the rest), and a 0 keeps that axis's size."""
    old = x.spec.shape
    if type(shape) in (list, tuple) and not more and {*map(type, (*old, *shape))} == {int}:
        return _reshaped_view(x, _fixed_shape(old, tuple(shape)))
    return _reshaped_view(x, *_new_shape(old, as_sizes(shape) + as_sizes(more)))


@functools.lru_cache(1024)
def _fixed_shape(old: Shape, asked: Shape) -> Shape:
    return _new_shape(old, asked)[0]


def _new_shape(old: Shape, asked: Sequence[Size]) -> tuple[Shape, Sequence[Requirement]]:
    sizes = [old[axis] if size == 0 and axis < len(old) else size for axis, size in enumerate(asked)]
    requirements = _nonzero_size_requirements(old, sizes) if Dim in map(type, sizes) else ()
    if sizes.count(-1) == 1:
        # Sizes on both sides cancel first, which also serves empty tensors and sums of free sizes.
        had, given = Counter(old), Counter(size for size in sizes if size != -1)
        rest = divide_sizes(element_count((had - given).elements()), element_count((given - had).elements()))
        if rest is None:
            raise ValueError(f"cannot reshape {list(old)} to {sizes}: no size fits the -1")
        sizes[sizes.index(-1)] = rest
    return as_shape(sizes), requirements


@named
def flatten(x: Tensor, start_axis: int = 0, stop_axis: int = -1) -> Tensor:
    """Merge the axes from `start_axis` to `stop_axis` into one."""
    old = x.spec.shape or (1,)
    start, stop = as_axis(start_axis, len(old)), as_axis(stop_axis, len(old)) + 1
    if start >= stop:
        raise ValueError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    return _reshaped_view(x, (*old[:start], element_count(old[start:stop]), *old[stop:]))


@named
def unsqueeze(x: Tensor, axis: Any) -> Tensor:
    """Insert axes of size 1, one after another."""
    sizes = list(x.spec.shape)
    for one in axis if is_several(axis) else [axis]:
        sizes.insert(as_axis(one, len(sizes) + 1), 1)
    return _reshaped_view(x, tuple(sizes))


@named
def squeeze(x: Tensor, axis: int | Iterable[int] | None = None) -> Tensor:
    """Drop those of the given axes that have size 1; all such axes by default.

    A Program's number of axes cannot vary. So a free size is dropped if its axis is given, and a run is
    refused if it is then not 1, or if it is 1 and no axes are given.
    """
    axes = as_axes(axis, x.ndim)
    kept, requirements = [], []
    for one, size in enumerate(x.spec.shape):
        if one not in axes or (isinstance(size, int) and size != 1):
            kept.append(size)
        elif isinstance(size, Dim) and axis in (None, [], ()):
            kept.append(size)
            problem = f"squeeze() would drop axis {one} in this run alone; give it the axes to drop"
            requirements.append(Requirement.at_least(abs(size - 1), 1, problem))
        elif isinstance(size, Dim):
            problem = f"squeeze drops axis {one}, whose size is not 1; leave that axis out"
            requirements.append(Requirement(size, 1, problem))
    return _reshaped_view(x, tuple(kept), requirements)


@named
def transpose(x: Tensor, perm: Iterable[int]) -> Tensor:
    """The axes in the order `perm`."""
    order = tuple(as_axis(axis, x.ndim) for axis in perm)
    return as_view(
        x,
        lambda base: TRANSPOSE(base, order=order),
        lambda base, view: _inverse_transpose(view, order),
        tuple(map(strides_of(x).__getitem__, order)),
    )


@named
def broadcast_to(x: Tensor, shape: Iterable[Size]) -> Tensor:
    """Repeat `x` along new axes and those of size 1. A -1 keeps that axis's size."""
    sizes, old = as_sizes(shape), x.spec.shape
    if -1 in sizes:
        added = len(sizes) - len(old)
        sizes = tuple(old[a - added] if size == -1 and a >= added else size for a, size in enumerate(sizes))
    return BROADCAST_TO(x, shape=as_shape(sizes))
