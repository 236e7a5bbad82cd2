"""Kernels that read and write at given positions. Only a kernel sees those, so it must check them.

The index tensors broadcast together, and address neighbouring axes from `axis` on. Merging those axes into
one leaves a single list of positions, which is what PyTorch's `index_*` functions take.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock_torch_backend._conversion import widened


def _first_outside(index: Tensor, lowest: int, size: int) -> int | None:
    outside = index[(index < lowest) | (index >= size)]
    return int(outside[0]) if len(outside) else None


def _locate(
    x: Tensor, indices: Sequence[Tensor], axis: int, wraps: bool, problem: str | None = None
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """`x` with the addressed axes merged, the positions along that axis, and the shape that they choose."""
    positions = x.new_zeros((), dtype=torch.int64)
    for number, index in enumerate((one.long() for one in indices), axis):
        size = x.shape[number]
        lowest = -size if wraps else 0
        if (outside := _first_outside(index, lowest, size)) is not None:
            if problem:
                raise ValueError(problem)
            raise IndexError(
                f"index {outside} is out of range for axis {number} of a tensor of shape {list(x.shape)}, "
                f"which takes {lowest} to {size - 1}"
            )
        positions = positions * size + index % size
    stop = axis + len(indices)
    chosen_shape = (*x.shape[:axis], *positions.shape, *x.shape[stop:])
    return x.flatten(axis, stop - 1), positions.flatten(), chosen_shape


def _one_for_each(updates: Tensor, merged: Tensor, count: int, shape: tuple[int, ...], axis: int) -> Tensor:
    return updates.expand(shape).reshape(*merged.shape[:axis], count, *merged.shape[axis + 1 :])


def gather(x: Tensor, *indices: Tensor, axis: int, wraps: bool, problem: str | None = None) -> Tensor:
    merged, positions, shape = _locate(x, indices, axis, wraps, problem)
    return merged.index_select(axis, positions).reshape(shape)


def scatter(x: Tensor, updates: Tensor, *indices: Tensor, axis: int, wraps: bool) -> Tensor:
    merged, positions, shape = _locate(x, indices, axis, wraps)
    updates = _one_for_each(updates, merged, len(positions), shape, axis)
    # The last update for a position must stay. PyTorch may keep any, so each becomes a copy of the last.
    numbers = torch.arange(len(positions), device=x.device)
    last = positions.new_zeros(merged.shape[axis]).scatter_reduce(0, positions, numbers, "amax")
    return merged.index_copy(axis, positions, updates.index_select(axis, last[positions])).reshape(x.shape)


def scatter_add(x: Tensor, updates: Tensor, *indices: Tensor, axis: int, wraps: bool) -> Tensor:
    merged, positions, shape = _locate(x, indices, axis, wraps)
    updates = _one_for_each(updates, merged, len(positions), shape, axis)
    return widened(merged).index_add(axis, positions, widened(updates)).to(x.dtype).reshape(x.shape)


def one_hot(labels: Tensor, *, classes: int) -> Tensor:
    labels = labels.long()
    if (outside := _first_outside(labels, 0, classes)) is not None:
        raise ValueError(f"the label {outside} is out of range: {classes} classes need 0 to {classes - 1}")
    return labels.unsqueeze(-1) == torch.arange(classes, device=labels.device)
