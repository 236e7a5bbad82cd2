"""Ops that make tensors, and that reshape, cut and join them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import Size, as_shape, broadcast_shapes, find_op, larger, sizes_from, smaller
from oarlock.nn import functional
from oarlock_onnx._converters.precision import widened
from oarlock_onnx._converters.registry import converts
from oarlock_onnx._errors import UnsupportedModelError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_RESHAPE = find_op("reshape")
_ENDLESS = 2**31 - 1  # exporters write the largest int32 or int64 for "to the end"


def reshaped(x: Tensor, shape: Any) -> Tensor:
    """A 0 is a size here, and not a copy of one."""
    return _RESHAPE(x, shape=as_shape(shape))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


@converts("ConstantOfShape", "shape", rounds_once=True)
def _filled(shape: list[Size], *, value: NDArray[Any] | None = None) -> Tensor:
    value = np.zeros(1, "float32") if value is None else value
    return oarlock.full(shape, value.item(), value.dtype)


@converts("Range", rounds_once=True)
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Any = None) -> Tensor:
    try:
        return oarlock.arange(start, limit, delta, start.dtype)
    except (RuntimeError, TypeError):  # a bound depends on the data
        pass
    first, end, step = (widened(one.reshape([1])) for one in (start, limit, delta))
    steps = ((end - first) / step).ceil() if start.is_floating_point() else -((first - end) // step)
    (count,) = sizes_from(steps.astype("int64"))
    return (oarlock.arange(count).astype(first.dtype) * step + first).astype(start.dtype)


@converts("Reshape", "shape", rounds_once=True)
def _reshape(x: Tensor, shape: list[Size], *, allowzero: int = 0) -> Tensor:
    return reshaped(x, shape) if allowzero and -1 not in shape else x.reshape(shape)


@converts("Flatten", rounds_once=True)
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshaped(x, [math.prod(x.spec.shape[:axis]), math.prod(x.spec.shape[axis:])])


@converts("Squeeze", "axes", rounds_once=True)
def _squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if axes is None and not all(isinstance(size, int) for size in x.spec.shape):
        raise UnsupportedModelError(
            "no axes on a tensor with free sizes, any of which might be 1; write squeeze(-1)"
        )
    if axes is None:
        return x.squeeze()
    dropped = [axis_of(axis, x.ndim) for axis in np.ravel(axes).tolist()]
    return reshaped(x, [size for axis, size in enumerate(x.spec.shape) if axis not in dropped])


@converts("Unsqueeze", "axes", rounds_once=True)
def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    listed = np.ravel(axes).tolist()
    return x.unsqueeze(sorted(axis_of(axis, x.ndim + len(listed)) for axis in listed))


@converts("Transpose", rounds_once=True)
def _transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.transpose(reversed(range(x.ndim)) if perm is None else perm)


@converts("Expand", "shape", rounds_once=True)
def _expand(x: Tensor, shape: list[Size]) -> Tensor:
    whole = broadcast_shapes(x.spec.shape, as_shape(shape))
    return x if tuple(shape) == x.spec.shape else x.broadcast_to(whole)


@converts("Tile", "repeats", rounds_once=True)
def _tile(x: Tensor, repeats: list[Size]) -> Tensor:
    return x.tile(repeats)


@converts("Concat", rounds_once=True)
def _concat(*parts: Tensor, axis: int) -> Tensor:
    return oarlock.concat(parts, axis)


@converts("Split", "split", rounds_once=True)
def _split(
    x: Tensor, split: list[Size] | None = None, *, axis: int = 0, num_outputs: int = 0, output_count: int
) -> list[Tensor]:
    if split is None:
        total, count = x.spec.shape[axis], num_outputs or output_count
        each = (total + count - 1) // count
        split = [smaller(each, larger(total - each * index, 0)) for index in range(count)]
    return x.split(split, axis)


@converts("Slice", "starts", "ends", "axes", "steps", rounds_once=True)
def _slice(
    x: Tensor,
    starts: list[Size],
    ends: list[Size],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    for axis, start, end, step in zip(
        range(len(starts)) if axes is None else axes, starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = x.spec.shape[axis]
        sign = 1 if step > 0 else -1
        first: Any = None if _is_endless(-start * sign) else start
        if step < 0 and first not in (None, -1):
            first = larger(
                start, -size
            )  # it is clamped to the first element, where Python would take nothing
        last: Any = None if _is_endless(end * sign) else end
        x = oarlock.strided_slice(x, [axis], [first], [last], [step])
    return x


def _is_endless(bound: Size) -> bool:
    return isinstance(bound, int) and bound >= _ENDLESS


def _cut(x: Tensor, axis: int, before: Size, after: Size) -> Tensor:
    return (
        x if (before, after) == (0, 0) else oarlock.slice(x, [axis], [before], [x.spec.shape[axis] - after])
    )


@converts("Pad", "pads", "value", "axes", rounds_once=True)
def _pad(
    x: Tensor, pads: list[Size], value: Any = None, axes: list[int] | None = None, *, mode: str = "constant"
) -> Tensor:
    named = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode]
    value = np.ravel([] if value is None else value).tolist() or [0]
    half = len(pads) // 2
    for axis, before, after in zip(
        range(half) if axes is None else axes, pads[:half], pads[half:], strict=True
    ):
        added, cut = [larger(before, 0), larger(after, 0)], (larger(-before, 0), larger(-after, 0))
        # A constant's padding may be cut again. The other modes repeat what is left after the cut.
        x = x if mode == "constant" else _cut(x, axis, *cut)
        if added != [0, 0] and mode == "constant":
            counts = [count if one == axis % x.ndim else 0 for one in range(x.ndim) for count in added]
            x = functional.pad(x, counts, named, value[0])
        elif added != [0, 0]:
            last = x.moveaxis(axis, -1).unsqueeze(0)
            x = functional.pad(last, added, named, value[0]).squeeze(0).moveaxis(-1, axis)
        x = _cut(x, axis, *cut) if mode == "constant" else x
    return x


@converts("Trilu", rounds_once=True)
def _triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal: Any = 0 if k is None else k
    return oarlock.triu(x, diagonal) if upper else oarlock.tril(x, diagonal)


@converts("DepthToSpace", rounds_once=True)
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.spec.shape
    depth, block = channels // blocksize**2, [blocksize] * 2
    parts, order = (
        ([*block, depth], [0, 3, 4, 1, 5, 2]) if mode == "DCR" else ([depth, *block], [0, 1, 4, 2, 5, 3])
    )
    spread = reshaped(x, [batch, *parts, height, width]).transpose(order)
    return reshaped(spread, [batch, depth, height * blocksize, width * blocksize])
