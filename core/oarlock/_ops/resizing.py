"""Resizing a tensor along some of its axes, one after another, from the last to the first."""

from __future__ import annotations

import functools
from fractions import Fraction
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock._kernel.base.choices import require_choice
from oarlock._kernel.base.dims import Size, smaller
from oarlock._kernel.base.dtypes import DTypeLike
from oarlock._kernel.base.shapes import Shape, Spec, require_at_least, same_spec, with_size
from oarlock._kernel.ir.op import Op, built_in
from oarlock._kernel.ir.primitives import RESHAPE
from oarlock._kernel.ir.tensor import Tensor
from oarlock._ops.creation import arange, full, zeros
from oarlock._ops.elementwise import floating, maximum, minimum, where
from oarlock._ops.gathering import GATHER, SCATTER_ADD, sizes_from
from oarlock._ops.precision import in_float32
from oarlock._ops.taps import COORDINATES, MODES, Resampling, ResizedAxis, source_positions, taps

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import NDArray

    from oarlock._kernel.ir.graph import GradientContext

_OPS = SimpleNamespace(
    arange=arange, floor=lambda x: x.floor(), full=full, maximum=maximum, minimum=minimum, where=where
)
_LENGTHS_TRIED = 1 << 16


def _infer(x: Spec, *, axes: Sequence[Any], **options: Any) -> Spec:
    method, listed = Resampling(**options), [ResizedAxis(*one) for one in axes]
    require_choice("mode", method.mode, *MODES)
    require_choice("coordinates", method.coordinates, *COORDINATES)
    numbers = [one.axis for one in listed]
    if not numbers or numbers != sorted(set(numbers) & set(range(len(x.shape)))):
        raise ValueError(f"cannot resize {x} along the axes {numbers}; give some that it has, in order")
    for one in listed:
        require_at_least(one.size, 0, f"axis {one.axis} cannot be resized to a negative size")
        require_at_least(
            x.shape[one.axis], smaller(one.size, 1), f"axis {one.axis} is empty, so it cannot be enlarged"
        )
        x = with_size(x, one.axis, one.size)
    return x if method.is_nearest else floating(x)


def _infer_grad(grad: Spec, *, lengths: Shape, axes: Sequence[Any], **options: Any) -> Spec:
    x = floating(grad)
    for length, (axis, *_) in zip(lengths, axes, strict=True):
        x = with_size(x, axis, length)
    if not same_spec(_infer(x, axes=axes, **options), grad):
        raise ValueError(f"{grad} is not the gradient of {x} resized along {axes}")
    return x


def _tables(xp: Any, lengths: Shape, axes: Sequence[Any], method: Resampling, dtype: DTypeLike) -> list[Any]:
    pairs = [(length, ResizedAxis(*one)) for length, one in zip(lengths, axes, strict=True)]
    change = sum(abs(axis.size - length) for length, axis in pairs)
    return [(axis.axis, *taps(xp, length, axis, method, change, dtype)) for length, axis in pairs]


def resize_tables(
    lengths: Shape, axes: Sequence[Any], method: Resampling
) -> list[tuple[NDArray[np.int64], NDArray[np.float32]]]:
    """For compilers: the positions that `resize` reads along each axis and their weights, `[size, taps]`."""
    with np.errstate(all="ignore"):
        return [
            (places[:, None], np.ones((len(places), 1), "float32")) if weights is None else (places, weights)
            for _, places, weights in _tables(np, lengths, axes, method, "float32")
        ]


def _along(weights: Tensor, axis: int, rank: int) -> Tensor:
    return RESHAPE(weights, shape=weights.spec.shape + (1,) * (rank - 1 - axis))


@in_float32(like="gather")
def _parts(x: Tensor, *, axes: Sequence[Any], **options: Any) -> Tensor:
    lengths, rank = tuple(x.spec.shape[one[0]] for one in axes), x.ndim
    for axis, places, weights in reversed(_tables(_OPS, lengths, axes, Resampling(**options), x.dtype)):
        x = GATHER(x, places, axis=axis, wraps=False)
        x = x if weights is None else (x * _along(weights, axis, rank)).sum(axis + 1)
    return x


@in_float32(like="gather")
def _grad_parts(grad: Tensor, *, lengths: Shape, axes: Sequence[Any], **options: Any) -> Tensor:
    tables = _tables(_OPS, lengths, axes, Resampling(**options), grad.dtype)
    for length, (axis, places, weights) in zip(lengths, tables, strict=True):
        blank = zeros(with_size(grad.spec, axis, length).shape, grad.dtype)
        shares = grad if weights is None else grad.unsqueeze(axis + 1) * _along(weights, axis, grad.ndim)
        grad = SCATTER_ADD(blank, shares, places, axis=axis, wraps=False)
    return grad


def _gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    lengths = tuple(context.input_specs[0].shape[one[0]] for one in context.attributes["axes"])
    return [RESIZE_GRAD(grad, lengths=lengths, **context.attributes)]


def _grad_gradient(context: GradientContext, grad: Tensor) -> list[Tensor]:
    return [RESIZE(grad, **{name: one for name, one in context.attributes.items() if name != "lengths"})]


RESIZE = built_in(Op("oarlock.resize", _infer, _gradient, saves="nothing", decomposition=_parts))
"""`axes` has the fields of a `ResizedAxis` for each, and the other attributes are those of `Resampling`."""
RESIZE_GRAD = built_in(
    Op("oarlock.resize_grad", _infer_grad, _grad_gradient, saves="nothing", decomposition=_grad_parts)
)


def resize(x: Tensor, axes: Sequence[ResizedAxis], method: Resampling, outside: float = 0.0) -> Tensor:
    """`x` with new sizes. A scale or a crop may be a tensor. What a crop finds beyond `x` is `outside`."""
    listed = tuple(attrs.astuple(one, recurse=False) for one in sorted(axes, key=lambda one: one.axis))
    if any(isinstance(number, Tensor) for one in axes for number in (*one.scale, *one.crop)):
        _infer(x.spec, axes=listed, **attrs.asdict(method))
        result = _parts(x, axes=listed, **attrs.asdict(method))
    else:
        result = RESIZE(x, axes=listed, **attrs.asdict(method))
    for one in axes if method.coordinates == "tf_crop_and_resize" else ():
        length = x.spec.shape[one.axis]
        positions = source_positions(_OPS, length, one, method.coordinates, "float32")
        is_outside = (positions < 0) | (positions > full([], length - 1, "float32"))
        result = where(_along(is_outside, one.axis, x.ndim), full([], outside, x.dtype), result)
    return result


@functools.lru_cache(maxsize=64)
def _as_fraction(scale: float, dtype: str) -> Fraction | None:
    """One that gives the same sizes as the rounded product does. 0.7 has none, since 90 × 0.7 is below 63."""
    fraction, lengths = Fraction(scale).limit_denominator(1000), np.arange(_LENGTHS_TRIED)
    exact = lengths * fraction.numerator // fraction.denominator
    return fraction if np.array_equal(np.floor(lengths.astype(dtype) * scale), exact) else None


def scaled_size(length: Size, scale: float, dtype: str) -> Size:
    """`floor(length * scale)`, where the product is rounded to `dtype`."""
    if not 0 < scale < 2**31:
        raise ValueError(f"a scale must be above 0 and finite, but it is {scale}")
    if fraction := _as_fraction(scale, dtype):
        return length * fraction.numerator // fraction.denominator
    if isinstance(length, int):
        return int(np.array(length, dtype) * scale)
    return sizes_from((full([1], length, dtype) * scale).astype("int64"))[0]
