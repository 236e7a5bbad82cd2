"""Which elements of an axis a resize reads for each of its own, and with what weights.

`xp` is NumPy, for a compiler's tables, or has oarlock's functions of the same names, for free sizes.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs

from oarlock._kernel.base.dims import Dim, Size, larger

if TYPE_CHECKING:
    from oarlock._kernel.base.dtypes import DTypeLike

_TIE = 1e-6  # so near to a half, it is a half that was rounded
_ROUNDED_UP_ABOVE = {"floor": 1, "ceil": 0, "round_prefer_floor": 0.5 + _TIE, "round_prefer_ceil": 0.5 - _TIE}
_RADII = {"linear": 1, "cubic": 2}
MODES = (*_ROUNDED_UP_ABOVE, *_RADII)
COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric"),
    *("align_corners", "tf_crop_and_resize", "paddle_asymmetric", "paddle_half_pixel"),
)


@attrs.frozen
class Resampling:
    """How a resize finds its values.

    Attributes:
        mode: "linear", "cubic", or the rounding that picks the nearest element.
        coordinates: One of ONNX's transformations, or of Paddle's two, which multiply by 1 / scale.
        cubic_a: The slope of the cubic kernel at 1.
        antialias: Whether the kernel widens along an axis that shrinks.
        exclude_outside: Whether taps beyond the ends are dropped. Otherwise they repeat the ends.
    """

    mode: str
    coordinates: str
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    @property
    def is_nearest(self) -> bool:
        return self.mode not in _RADII


@attrs.frozen
class ResizedAxis:
    """An axis that gets `size` elements.

    Attributes:
        scale: A numerator and a denominator, which are numbers or sizes.
        crop: For "tf_crop_and_resize": where the part starts and ends, as shares of the axis.
    """

    axis: int
    size: Size
    scale: tuple[Any, Any]
    crop: tuple[Any, Any] = (0.0, 1.0)


def _quotient(xp: Any, numerator: Any, denominator: Any, dtype: DTypeLike) -> Any:
    return (xp.full([], numerator, "float64") / xp.full([], denominator, "float64")).astype(dtype)


def source_positions(xp: Any, length: Size, axis: ResizedAxis, coordinates: str, dtype: DTypeLike) -> Any:
    """Where each new element lies among the old. The order of rounding decides a nearest element at ties."""
    index = xp.arange(axis.size).astype(dtype)
    old, new, start, end = (xp.full([], one, dtype) for one in (length, axis.size, *axis.crop))
    scale, step = (_quotient(xp, *pair, dtype) for pair in (axis.scale, axis.scale[::-1]))
    match coordinates:
        case "paddle_asymmetric":
            return index * step
        case "paddle_half_pixel":
            return xp.where(new > 1, (index + 0.5) * step - 0.5, -0.5)
        case "tf_crop_and_resize":
            spread = start * (old - 1) + index * (end - start) * (old - 1) / (new - 1)
            return xp.where(new > 1, spread, (start + end) * 0.5 * (old - 1))
        case "align_corners":
            return xp.where(new > 1, index * (old - 1) / (new - 1), 0)
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return xp.where(scale == 1, index, (index + 0.5) / scale)
        case "pytorch_half_pixel":
            return xp.where(new > 1, (index + 0.5) / scale - 0.5, 0)
        case "half_pixel_symmetric":
            offset = (old / 2 * (1 - new / (scale * old))).astype("float64")
            return (offset + (index.astype("float64") + 0.5) / scale.astype("float64") - 0.5).astype(dtype)
    return (index + 0.5) / scale - 0.5


def _rounded(xp: Any, positions: Any, mode: str) -> Any:
    below = xp.floor(positions)
    return below + (positions - below > _ROUNDED_UP_ABOVE[mode]).astype(below.dtype)


def _widened_radius(radius: int, length: Size, axis: ResizedAxis) -> Size:
    """At least radius / scale."""
    new, old = axis.scale
    if isinstance(new, float):
        return math.ceil(radius * max(old / new, 1))
    if not isinstance(new, int | Dim):  # a tensor, of which the size is the rounded result
        new, old = axis.size, 2 * length
    return larger((radius * old + new - 1) // larger(new, 1), radius)


def _kernel(xp: Any, distance: Any, method: Resampling) -> Any:
    if method.mode == "linear":
        return xp.maximum(1 - distance, 0)
    a = method.cubic_a
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))


def taps(
    xp: Any, length: Size, axis: ResizedAxis, method: Resampling, change: Size, dtype: DTypeLike
) -> tuple[Any, Any]:
    """Positions and their weights, as `[size, taps]`. A nearest element is `[size]`, and has no weights.

    If the `change` in the sizes of all axes is 0, only a crop moves anything, whatever the scales.
    """
    dtype = "float32" if method.is_nearest else dtype
    positions = source_positions(xp, length, axis, method.coordinates, dtype)
    moves = xp.full([], 1 if method.coordinates == "tf_crop_and_resize" else change, "int64") > 0
    positions, weights = xp.where(moves, positions, xp.arange(axis.size).astype(dtype)), None
    last = xp.full([], length - 1, dtype)
    if method.is_nearest:
        places = _rounded(xp, positions, method.mode)
    else:
        radius: Size = _RADII[method.mode]
        width = 1
        if method.antialias:
            radius = _widened_radius(_RADII[method.mode], length, axis)
            step = _quotient(xp, *axis.scale[::-1], dtype)
            width = xp.where(moves & (step > 1) & (step < math.inf), step, 1)
        places = xp.floor(positions)[:, None] + (xp.arange(2 * radius) - (radius - 1)).astype(dtype)
        weights = _kernel(xp, abs(places - positions[:, None]) / width, method)
        if method.exclude_outside:
            weights = xp.where((places < 0) | (places > last), 0, weights)
        if method.exclude_outside or method.antialias:
            total = weights.sum(1)[:, None]
            weights = weights / xp.where(total == 0, 1, total)
    within = xp.minimum(xp.maximum(places, 0), last).astype("int64")
    return xp.minimum(within, xp.full([], length - 1, "int64")), weights  # float32 may round `last` up
