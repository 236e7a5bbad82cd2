"""Ops that read and write at given positions, and that find positions."""

from __future__ import annotations

from typing import Any

import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import find_op, require_shape
from oarlock_onnx._converters.movement import axis_of, reshaped
from oarlock_onnx._converters.precision import widened
from oarlock_onnx._converters.registry import converts
from oarlock_onnx._errors import UnsupportedModelError

_GATHER = find_op("gather")
_SCATTERS = {"none": find_op("scatter"), "add": find_op("scatter_add")}


def _counting(indices: Tensor, axis: int, rank: int) -> Tensor:
    """Each position along `axis`, to broadcast against `rank` axes."""
    size = indices.spec.shape[axis]
    return reshaped(oarlock.arange(size), [size] + [1] * (rank - axis - 1))


def _coordinates(indices: Tensor) -> list[Tensor]:
    if not isinstance(count := indices.spec.shape[-1], int):
        raise UnsupportedModelError("a free number of coordinates")
    return [indices[..., axis] for axis in range(count)]


def _along(indices: Tensor, axis: int) -> list[Tensor]:
    axis = axis_of(axis, indices.ndim)
    return [indices if one == axis else _counting(indices, one, indices.ndim) for one in range(indices.ndim)]


def _scattered(x: Tensor, updates: Tensor, coordinates: list[Tensor], reduction: str) -> Tensor:
    if reduction not in _SCATTERS:
        raise UnsupportedModelError(f"the reduction {reduction!r}")
    if reduction == "add":  # several may fall on one place
        return _SCATTERS["add"](widened(x), widened(updates), *coordinates, axis=0, wraps=True).astype(
            x.dtype
        )
    return _SCATTERS[reduction](x, updates, *coordinates, axis=0, wraps=True)


@converts("Gather", rounds_once=True)
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _GATHER(x, indices, axis=axis_of(axis, x.ndim), wraps=True)


def read_positions(table: Tensor, positions: Tensor, *, axis: int = 0) -> Tensor:
    """A `Gather` that only too long an input can send out of range."""
    problem = (
        f"the model has only {table.spec.shape[axis]} positions, and the input needs more; shorten it to fit"
    )
    return _GATHER(table, positions, axis=axis_of(axis, table.ndim), wraps=True, problem=problem)


@converts("GatherElements", rounds_once=True)
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _GATHER(x, *_along(indices, axis), axis=0, wraps=True)


@converts("GatherND", rounds_once=True)
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [_counting(indices, axis, indices.ndim - 1) for axis in range(batch_dims)]
    return _GATHER(x, *batches, *_coordinates(indices), axis=0, wraps=True)


@converts("ScatterElements", rounds_once=True)
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, updates, _along(indices, axis), reduction)


@converts("ScatterND", rounds_once=True)
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, updates, _coordinates(indices), reduction)


@converts("NonZero", rounds_once=True)
def _nonzero(x: Tensor) -> Tensor:
    positions: Tensor = x.nonzero()
    return positions.transpose([1, 0])


@converts("OneHot", "depth", rounds_once=True)
def _one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    (classes,) = np.ravel(np.array(depth, object))
    classes = int(classes) if isinstance(classes, float) else classes
    labels = indices.astype("int64")
    hot = oarlock.where(labels < 0, labels + classes, labels).unsqueeze(-1) == oarlock.arange(classes)
    return oarlock.where(hot, values[1], values[0]).moveaxis(-1, axis)


@converts("TopK", "k", rounds_once=True)
def _top(x: Tensor, k: list[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    shape = list(x.spec.shape)
    shape[axis] = k[0]
    order = x.argsort(axis, descending=bool(largest), stable=True)
    positions = order if k[0] == x.spec.shape[axis] else oarlock.slice(order, [axis], [0], k)
    positions = require_shape(positions, tuple(shape), f"it takes the top {k[0]} of fewer")
    return [x.take_along_axis(positions, axis), positions]
