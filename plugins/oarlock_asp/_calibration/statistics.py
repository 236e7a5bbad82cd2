"""What a weight's inputs add up to. Its size depends on the weight, and not on the number of samples."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from oarlock.extension import NMPattern

Floats: TypeAlias = NDArray[np.floating[Any]]

_ROWS_AT_ONCE = 4096  # fewer would spend their time on the sums, and not on the products


@attrs.frozen
class Matrices:
    """A weight as `[groups, inputs, outputs]`, where every `m` neighbouring inputs share a pattern.

    A convolution's inputs are its channels at each window position. Each run of channels is padded.
    """

    shape: tuple[int, ...]
    pattern: NMPattern
    groups: int

    def _padded(self, channels_last: NDArray[Any]) -> NDArray[Any]:
        padding = -channels_last.shape[-1] % self.pattern.m
        return np.pad(channels_last, [(0, 0)] * 3 + [(0, padding)]) if padding else channels_last

    def of(self, weight: NDArray[Any]) -> NDArray[Any]:
        ordered = np.moveaxis(weight, self.pattern.axis, 1)
        split = ordered.reshape(self.groups, len(ordered) // self.groups, ordered.shape[1], -1)
        return self._padded(split.swapaxes(2, 3)).reshape(*split.shape[:2], -1).swapaxes(1, 2)

    def as_weight(self, matrices: NDArray[Any]) -> NDArray[Any]:
        channels, others = self.shape[self.pattern.axis], np.delete(self.shape, self.pattern.axis)
        split = matrices.swapaxes(1, 2).reshape(others[0], math.prod(others[1:]), -1)[:, :, :channels]
        ordered = split.swapaxes(1, 2).reshape(others[0], channels, *others[1:])
        return np.ascontiguousarray(np.moveaxis(ordered, 1, self.pattern.axis))

    def rows(self, inputs: NDArray[Any]) -> Floats:
        """`[groups, rows, inputs]`, from a product's input or from a convolution's windows."""
        if len(self.shape) == 2:
            split = inputs.reshape(1, -1, 1, inputs.shape[-1])
        else:
            grouped = inputs.reshape(len(inputs), self.groups, self.shape[1], math.prod(self.shape[2:]), -1)
            split = grouped.transpose(1, 0, 4, 3, 2).reshape(self.groups, -1, grouped.shape[3], self.shape[1])
        padded = self._padded(split.astype(np.float32, copy=False))
        return padded.reshape(*padded.shape[:2], padded.shape[2] * padded.shape[3])

    def results(self, outputs: NDArray[Any]) -> Floats:
        """`[groups, rows, outputs]`, from what the product or the convolution gives."""
        if len(self.shape) == 2:
            return outputs.reshape(1, -1, outputs.shape[-1]).astype(np.float32, copy=False)
        grouped = outputs.reshape(len(outputs), self.groups, self.shape[0] // self.groups, -1)
        return grouped.transpose(1, 0, 3, 2).reshape(self.groups, -1, grouped.shape[2]).astype(np.float32)


class Statistics:
    """For the inputs X that a weight gets once the weights before it are pruned.

    Attributes:
        weight: The dense weight, as `Matrices`.
        gram: XᵀX.
        drift: XᵀD, where D is what the dense model's results have that X times `weight` lacks.
    """

    def __init__(self, matrices: Matrices, weight: NDArray[Any]) -> None:
        self.matrices = matrices
        self.weight: Floats = np.ascontiguousarray(matrices.of(weight), np.float32)
        groups, inputs, _ = self.weight.shape
        self.gram: Floats = np.zeros((groups, inputs, inputs))
        self.drift: Floats = np.zeros(self.weight.shape)
        self._waiting: list[tuple[Floats, Floats | None]] = []
        self._rows_waiting = self.row_count = 0

    def add(self, rows: Floats, lacking: Floats | None) -> None:
        self._waiting.append((rows, lacking))
        self._rows_waiting += rows.shape[1]
        self.row_count += rows.shape[1]
        if self._rows_waiting >= _ROWS_AT_ONCE:
            self.settle()

    def settle(self) -> None:
        if not self._waiting:
            return
        rows = np.concatenate([one for one, _ in self._waiting], axis=1)
        for group, own in enumerate(rows):
            self.gram[group] += own.T @ own
        if any(lacking is not None for _, lacking in self._waiting):
            parts = [
                np.zeros((*one.shape[:2], self.weight.shape[2]), np.float32) if lacking is None else lacking
                for one, lacking in self._waiting
            ]
            self.drift += rows.swapaxes(1, 2) @ np.concatenate(parts, axis=1)
        self._waiting, self._rows_waiting = [], 0

    def relative_error(self, pruned: Floats, target: Floats) -> float:
        """How far the results with `pruned` are from those with `target`, against the size of those."""
        gram = self.gram.astype(np.float32)
        lost, whole = (float((one * (gram @ one)).sum(dtype=np.float64)) for one in (pruned - target, target))
        return math.sqrt(max(lost, 0) / whole) if whole > 0 else 0.0
