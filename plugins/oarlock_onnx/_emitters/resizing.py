"""Resizing. It is one `Resize` where that surely reads the same elements, and otherwise its decomposition."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.ops import Resampling, ResizedAxis, Size, resize_tables
from oarlock_onnx._emitters.registry import emits

if TYPE_CHECKING:
    from oarlock.extension.programs import Node
    from oarlock_onnx._emitters.builder import Builder

_LONG = 1 << 12  # stands for a free length, where two ways to round are compared


def _factor(axis: ResizedAxis, length: Size) -> float | None:
    """Its scale, if ONNX would get its size from that. A short binary fraction is never rounded."""
    if not isinstance(scale := axis.scale[0], float) or axis.scale[1] != 1:
        return None
    if isinstance(length, int):
        return scale if int(np.float32(length) * np.float32(scale)) == axis.size else None
    new, old = Fraction(scale).as_integer_ratio()
    return scale if max(new, old) <= 256 and length * new // old == axis.size else None


def _follows_sizes(axis: ResizedAxis, length: Size) -> bool:
    new, old = (int(one) if isinstance(one, float) and one.is_integer() else one for one in axis.scale)
    return not isinstance(new, float) and new * length == old * axis.size


def _is_also_asymmetric(axis: ResizedAxis, length: Size, method: Resampling) -> bool:
    """Whether dividing by the scale picks the elements that Paddle's multiplying does."""
    if not (isinstance(length, int) and isinstance(axis.size, int)):
        if not isinstance(axis.scale[0], float):
            return False
        length, axis = _LONG, attrs.evolve(axis, size=int(_LONG * axis.scale[0]))
    ours, theirs = (
        resize_tables((length,), [attrs.astuple(axis)], one)[0][0]
        for one in (method, attrs.evolve(method, coordinates="asymmetric"))
    )
    return np.array_equal(ours, theirs)


def _coordinates(axes: list[ResizedAxis], lengths: list[Size], method: Resampling) -> str | None:
    if method.coordinates == "paddle_asymmetric":
        agrees = all(_is_also_asymmetric(*pair, method) for pair in zip(axes, lengths, strict=True))
        return "asymmetric" if agrees else None
    if method.coordinates == "paddle_half_pixel":  # it differs for a size of 1
        grows = [isinstance(one.scale[0], float) and one.scale[0] >= 2 for one in axes]
        fixed = [isinstance(one.size, int) and one.size > 1 for one in axes]
        return "half_pixel" if all(map(max, grows, fixed)) else None
    # The first has left the standard, and runtimes disagree on the second.
    return (
        None if method.coordinates in ("tf_half_pixel_for_nn", "tf_crop_and_resize") else method.coordinates
    )


@emits("oarlock.resize")
def _resize(graph: Builder, node: Node, x: str, *, axes: Any, **options: Any) -> str | None:
    (shape, dtype), method = node.inputs[0].spec, Resampling(**options)
    listed = [ResizedAxis(*one) for one in axes]
    lengths = [shape[one.axis] for one in listed]
    coordinates, numbers = _coordinates(listed, lengths, method), [one.axis for one in listed]
    # onnxruntime only interpolates the last two axes of an image, and the last three of a volume.
    is_usual = len(shape) in (4, 5 if method.mode == "linear" else 4) and numbers[0] >= 2
    if (
        coordinates in (None, "half_pixel_symmetric")
        or dtype != "float32"
        or not (is_usual or method.is_nearest)
    ):
        return None
    factors = dict(zip(numbers, map(_factor, listed, lengths), strict=True))
    if None not in factors.values():
        target = [graph.constant([factors.get(axis, 1) for axis in range(len(shape))], "float32")]
    elif all(map(_follows_sizes, listed, lengths)):
        target = ["", graph.sizes(node.outputs[0].spec.shape)]
    else:
        return None
    attributes: dict[str, Any] = {"mode": "nearest", "nearest_mode": method.mode}
    if not method.is_nearest:
        attributes = {
            "mode": method.mode,
            "cubic_coeff_a": float(method.cubic_a),
            "antialias": int(method.antialias),
        }
        attributes["exclude_outside"] = int(
            method.exclude_outside and (method.antialias or method.mode == "cubic")
        )
    return graph.op("Resize", x, "", *target, coordinate_transformation_mode=coordinates, **attributes)
