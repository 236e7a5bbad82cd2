"""Kernels that read and write at given positions, and that find positions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock_hookspecs import Array, Kernel


def _out_of_range(index: Array, lowest: int, size: int) -> bool:
    index = index.astype("int64", copy=False)
    return bool(((index < lowest) | (index >= size)).any())


def _checked_index(
    x: Array, indices: Sequence[Array], axis: int, wraps: bool, problem: str | None = None
) -> tuple[Any, ...]:
    """The index for `x`, once every position is known to be in range. Not all array modules check."""
    for number, (index, size) in enumerate(zip(indices, x.shape[axis:], strict=False), axis):
        lowest = -size if wraps else 0
        if not isinstance(index, np.ndarray | np.generic) and not _out_of_range(index, lowest, size):
            continue  # on a GPU, each read synchronises
        for position in (int(index.min()), int(index.max())) if index.size else ():
            if problem and not lowest <= position < size:
                raise ValueError(problem)
            if not lowest <= position < size:
                raise IndexError(
                    f"index {position} is out of range for axis {number} of a tensor of shape "
                    f"{list(x.shape)}, which takes {lowest} to {size - 1}"
                )
    return (*[slice(None)] * axis, *indices)


def require_labels(labels: Array, classes: int) -> None:
    outside = (labels < 0) | (labels >= classes)
    if outside.any():
        label = int(labels.reshape(-1)[outside.argmax()])
        raise ValueError(f"the label {label} is out of range: {classes} classes need 0 to {classes - 1}")


def indexing_kernels(xp: Any) -> dict[str, Kernel]:
    def gather(x: Array, *indices: Array, axis: int, wraps: bool, problem: str | None = None) -> Array:
        index = _checked_index(x, indices, axis, wraps, problem)
        if len(indices) == 1 and x.flags.c_contiguous:
            return x.take(indices[0], axis)
        return xp.array(x[index], order="C", copy=None if any(one.ndim for one in indices) else True)

    def scatter(x: Array, updates: Array, *indices: Array, axis: int, wraps: bool) -> Array:
        result = xp.array(x, order="C")
        result[_checked_index(x, indices, axis, wraps)] = updates
        return result

    def scatter_add(x: Array, updates: Array, *indices: Array, axis: int, wraps: bool) -> Array:
        # `add.at` is quick only with one flat index.
        _checked_index(x, indices, axis, wraps)
        stop = axis + len(indices)
        outer, middle, inner = (
            math.prod(part) for part in (x.shape[:axis], x.shape[axis:stop], x.shape[stop:])
        )
        line: Array = 0
        for index, size in zip(indices, x.shape[axis:stop], strict=True):
            line = line * size + index.astype("int64") % max(size, 1)
        starts = (xp.arange(outer)[:, None] * middle + line.reshape(-1)) * inner
        spread = xp.broadcast_to(updates, (*x.shape[:axis], *line.shape, *x.shape[stop:]))
        result = xp.array(x, order="C")
        xp.add.at(result.reshape(-1), (starts[:, :, None] + xp.arange(inner)).reshape(-1), spread.reshape(-1))
        return result

    def assign_rows(variable: Array, values: Array, rows: Array) -> None:
        variable[_checked_index(variable, [rows], 0, False)] = values

    def one_hot(labels: Array, *, classes: int) -> Array:
        require_labels(labels, classes)
        return labels[..., None] == xp.arange(classes)

    def argsort(x: Array, *, axis: int, descending: bool) -> Array:
        x = x.astype("float32") if x.dtype.name == "bfloat16" else x
        if not descending:
            return xp.argsort(x, axis, kind="stable").astype("int64", copy=False)
        backwards = xp.argsort(
            xp.flip(x, axis), axis, kind="stable"
        )  # so that equal elements keep their order
        return (x.shape[axis] - 1 - xp.flip(backwards, axis)).astype("int64", copy=False)

    return {
        "gather": gather,
        "scatter": scatter,
        "scatter_add": scatter_add,
        "assign_rows": assign_rows,
        "one_hot": one_hot,
        "argsort": argsort,
        "nonzero": lambda x: xp.argwhere(x != 0).astype("int64", order="C"),
    }
