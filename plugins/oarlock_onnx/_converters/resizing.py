"""`Resize`, which is also what onnx's version converter makes of `Upsample`."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import (
    Dim,
    Resampling,
    ResizedAxis,
    Size,
    require_choice,
    resize,
    scaled_size,
    sizes_from,
)
from oarlock_onnx._converters.movement import axis_of
from oarlock_onnx._converters.registry import converts
from oarlock_onnx._fractions import Ratio, as_pair

Numbers = list[Any] | Tensor | None
"""A tensor, if they depend on the data."""


def _listed(numbers: Numbers) -> list[Any]:
    if isinstance(numbers, Tensor):
        return list(numbers.astype("float32").unbind()) if numbers.size != 0 else []
    return numbers or []


def _by_scales(x: Tensor, axes: list[int], scales: Numbers) -> list[ResizedAxis]:
    lengths = [x.spec.shape[axis] for axis in axes]
    if isinstance(scales, Tensor):
        sizes = sizes_from((oarlock.to_tensor(lengths, "float32") * scales).astype("int64"))
        return [ResizedAxis(*one[:2], (one[2], 1)) for one in zip(axes, sizes, _listed(scales), strict=True)]
    resized = []
    for axis, length, scale in zip(axes, lengths, _listed(scales), strict=True):
        if isinstance(scale, Ratio | Dim):
            new, old = as_pair(scale)
            resized.append(ResizedAxis(axis, new if old == length else length * new // old, (new, old)))
        else:
            resized.append(ResizedAxis(axis, scaled_size(length, scale, "float32"), (float(scale), 1)))
    return resized


def _by_sizes(x: Tensor, axes: list[int], sizes: list[Size], policy: str) -> list[ResizedAxis]:
    require_choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    lengths = [x.spec.shape[axis] for axis in axes]
    scales: list[Any] = list(zip(sizes, lengths, strict=True))
    if policy != "stretch" and all(isinstance(size, int) for size in (*sizes, *lengths)):
        new, old = (min if policy == "not_larger" else max)(scales, key=lambda pair: pair[0] / pair[1])
        scales, sizes = [(new, old)] * len(axes), [(2 * one * new + old) // (2 * old) for one in lengths]
    elif policy != "stretch":
        before, wanted = (oarlock.to_tensor(one, "float64") for one in (lengths, sizes))
        choose = oarlock.minimum if policy == "not_larger" else oarlock.maximum
        scale = functools.reduce(choose, (wanted / before).unbind())
        scales, sizes = [(scale, 1)] * len(axes), sizes_from((before * scale + 0.5).astype("int64"))
    return [ResizedAxis(*one) for one in zip(axes, sizes, scales, strict=True)]


def _is_idle(x: Tensor, one: ResizedAxis) -> bool:
    if any(isinstance(number, Tensor) for number in (*one.scale, *one.crop)):
        return False
    return one.size == x.spec.shape[one.axis] and one.scale[0] == one.scale[1] and one.crop == (0, 1)


def _shrinks(one: ResizedAxis) -> bool:
    """A scale that is computed in so old a file is taken to be an `Upsample`'s, which is at least 1."""
    return isinstance(one.scale[0], float) and one.scale[0] < 1


@converts("Resize", "roi", "scales", "sizes", rounds_once=True)
def _resize(
    x: Tensor,
    roi: Numbers = None,
    scales: Numbers = None,
    sizes: list[Size] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    by_direction: int = 0,
) -> Tensor:
    """Before opset 11, coordinates were asymmetric, and rounded `by_direction`: up along axes that shrink."""
    require_choice("mode", mode, "nearest", "linear", "cubic")
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    if len(_listed(scales)) + len(sizes or ()) != len(axes):
        raise ValueError(f"it needs either scales or sizes, with one for each of the {len(axes)} axes")
    resized = _by_sizes(x, axes, sizes, keep_aspect_ratio_policy) if sizes else _by_scales(x, axes, scales)
    if coordinate_transformation_mode == "tf_crop_and_resize":
        if len(bounds := _listed(roi)) != 2 * len(axes):
            raise ValueError(f"tf_crop_and_resize needs a roi of {2 * len(axes)} numbers")
        resized = [attrs.evolve(one, crop=tuple(bounds[at :: len(axes)])) for at, one in enumerate(resized)]
    if not (resized := [one for one in resized if not _is_idle(x, one)]):
        return x
    method = Resampling(
        nearest_mode if mode == "nearest" else mode,
        "asymmetric" if by_direction else coordinate_transformation_mode.lower(),
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
    )
    if by_direction and method.is_nearest:
        for one in resized:
            x = resize(x, [one], attrs.evolve(method, mode="ceil" if _shrinks(one) else "floor"))
        return x
    if method.is_nearest or x.is_floating_point():
        return resize(x, resized, method, extrapolation_value)
    wide, limits = x.astype("float32" if x.dtype.itemsize < 4 else "float64"), np.iinfo(x.dtype)
    result = resize(wide, resized, method, extrapolation_value)
    return result.round().clip(float(limits.min), float(limits.max)).astype(x.dtype)
