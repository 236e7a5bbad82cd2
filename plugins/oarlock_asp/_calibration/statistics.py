"""Second-order statistics of a weight's inputs. Their size does not depend on the number of samples."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from collections.abc import Callable

Floats: TypeAlias = NDArray[np.floating[Any]]

_ROWS_AT_ONCE = 4096  # with fewer, adding to the Gram matrix costs more than the GEMM
_SURVEYED_ROWS = 512
_WIDE, _WIDEST, _PART = 5120, 12288, 2048  # inputs
_INPUTS_AN_OUTPUT = 8  # with more, a wide layer's Hessian costs far more than its weight is worth


@attrs.frozen(eq=False)
class Matrices:
    """What an op reads of a weight, as `[groups, inputs, outputs]`.

    A convolution's inputs are its channels at each window position. Each run of channels is padded, so that
    every `m` neighbouring inputs share a pattern. A wide matrix comes as several `parts` of its inputs, each
    a group of its own, since time grows with the cube of a Hessian's size.

    Attributes:
        positions: Those of a `Use`.
        gains: The factor that the graph applies to each element before the op, arranged alike.
    """

    positions: NDArray[np.integer[Any]]
    gains: Floats | None
    m: int

    def same_as(self, other: Matrices) -> bool:
        equal: Callable[[Any, Any], bool] = np.array_equal
        return equal(self.positions, other.positions) and equal(self.gains, other.gains)

    @property
    def inputs(self) -> int:
        """Of a whole matrix, with the channels' padding."""
        channels, window = self.positions.shape[2:]
        return int(window * (channels + -channels % self.m))

    @property
    def parts(self) -> int:
        is_wide = self.inputs > min(max(_WIDE, _INPUTS_AN_OUTPUT * self.positions.shape[1]), _WIDEST)
        return math.ceil(self.inputs / _PART) if is_wide else 1

    def split(self, flat: NDArray[Any]) -> NDArray[Any]:
        """`[groups, n, inputs]` as `[groups × parts, n, a part's inputs]`, with zeros at the end."""
        if self.parts == 1:
            return flat
        padded = np.pad(flat, [(0, 0), (0, 0), (0, -self.inputs % (self.parts * self.m))])
        (groups, count), width = flat.shape[:2], padded.shape[2] // self.parts
        by_part = padded.reshape(groups, count, self.parts, width).swapaxes(1, 2)
        return by_part.reshape(groups * self.parts, count, width)

    def joined(self, parts: NDArray[Any]) -> NDArray[Any]:
        """The reverse of `split`."""
        groups, (count, width) = len(self.positions), parts.shape[1:]
        by_part = parts.reshape(groups, self.parts, count, width).swapaxes(1, 2)
        return by_part.reshape(groups, count, self.parts * width)[..., : self.inputs]

    def _flat(self, channels_last: NDArray[Any]) -> NDArray[Any]:
        padding = -channels_last.shape[-1] % self.m
        padded = np.pad(channels_last, [(0, 0)] * 3 + [(0, padding)]) if padding else channels_last
        return self.split(padded.reshape(*padded.shape[:2], self.inputs))

    def of(self, weight: NDArray[Any]) -> Floats:
        arranged = weight.take(self.positions).astype(np.float32, copy=False)
        scaled = arranged if self.gains is None else arranged * self.gains
        return np.ascontiguousarray(self._flat(scaled.swapaxes(2, 3)).swapaxes(1, 2))

    def arranged(self, matrices: NDArray[Any]) -> NDArray[Any]:
        """As `positions` is."""
        groups, outputs, channels, window = self.positions.shape
        whole = self.joined(matrices.swapaxes(1, 2))
        return whole.reshape(groups, outputs, window, -1)[..., :channels].swapaxes(2, 3)

    def stored(self, matrices: Floats) -> Floats:
        """Arranged, and without the gains. What is multiplied by zero may as well be zero."""
        scaled = self.arranged(matrices)
        if self.gains is None:
            return scaled
        values: Floats = np.divide(scaled, self.gains, out=np.zeros_like(scaled), where=self.gains != 0)
        return values

    def rows(self, rows: NDArray[Any]) -> Floats:
        """`[groups, rows, inputs]`, from those of a `Use`."""
        listed = rows.reshape(len(rows), math.prod(rows.shape[1:-2]), *rows.shape[-2:])
        return self._flat(listed.astype(np.float32, copy=False))


class Survey:
    """What a Gram matrix does not tell of a weight's inputs: their extremes, and how a row looks.

    Attributes:
        rows: A uniform sample of them, as `[rows, inputs]`.
        inputs: The least and the greatest of each input, as `[2, inputs]`. Zero counts as seen.
        outputs: The same of the product's results, with `of_outputs`.
    """

    def __init__(self, of_outputs: bool) -> None:
        self.rows: Floats = np.empty((0, 0), np.float32)
        self.inputs: Floats = np.zeros((2, 1), np.float32)
        self.outputs: Floats | None = np.zeros((2, 1), np.float32) if of_outputs else None
        self._lots, self._random = np.empty(0), np.random.default_rng(0)

    def add(self, rows: Floats, weight: Floats) -> None:
        self.inputs = _widened(self.inputs, rows)
        if self.outputs is not None:
            self.outputs = _widened(self.outputs, rows @ weight)
        old = len(self._lots)
        lots = np.concatenate([self._lots, self._random.random(len(rows))])
        drawn = np.sort(np.argsort(lots)[:_SURVEYED_ROWS])
        kept = self.rows.reshape(old, rows.shape[1])[drawn[drawn < old]]
        self.rows, self._lots = np.concatenate([kept, rows[drawn[drawn >= old] - old]]), lots[drawn]


def _widened(extremes: Floats, rows: Floats) -> Floats:
    least, greatest = rows.min(axis=0, initial=0), rows.max(axis=0, initial=0)
    return np.stack([np.minimum(extremes[0], least), np.maximum(extremes[1], greatest)])


class Statistics:
    """For the inputs X that a weight gets once the weights before it are pruned.

    Attributes:
        weight: The dense weight, as `Matrices`.
        gram: XᵀX, the Hessian of the reconstruction error ‖XŴ - Y_dense‖² / 2.
        drift: XᵀD, where D = Y_dense - XW is the error that pruning the earlier layers has caused.
        is_from_samples: False if X is the same whatever the samples, as a table of positions is.
        survey: More about X, if that was asked for.
    """

    def __init__(self, matrices: Matrices, weight: NDArray[Any], survey: Survey | None = None) -> None:
        self.matrices, self.survey = matrices, survey
        self.weight = matrices.of(weight)
        groups, inputs, _ = self.weight.shape
        self.gram: Floats = np.zeros((groups, inputs, inputs))
        self.drift: Floats = np.zeros(self.weight.shape)
        self.is_from_samples = False
        self._waiting: list[tuple[Floats, Floats | None]] = []
        self._rows_waiting = self.row_count = 0

    def add(self, rows: Floats, deviation: Floats | None) -> None:
        self._waiting.append((rows, deviation))
        self._rows_waiting += rows.shape[1]
        self.row_count += rows.shape[1]
        if self._rows_waiting >= _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        rows = np.concatenate([one for one, _ in self._waiting], axis=1)
        for group, own in enumerate(rows):
            self.gram[group] += own.T @ own
        if self.survey is not None:
            joined = self.matrices.joined
            for own, weight in zip(joined(rows), joined(self.weight.swapaxes(1, 2)), strict=True):
                self.survey.add(own, weight.T)
        if any(deviation is not None for _, deviation in self._waiting):
            parts = [
                np.zeros((*one.shape[:2], self.weight.shape[2]), np.float32)
                if deviation is None
                else deviation
                for one, deviation in self._waiting
            ]
            self.drift += rows.swapaxes(1, 2) @ np.concatenate(parts, axis=1)
        self._waiting, self._rows_waiting = [], 0

    def squared_norm(self, matrices: Floats) -> float:
        """‖XW‖², for W = `matrices`. For a matrix in parts, it is the sum of theirs."""
        return max(float((matrices * (self.gram.astype(np.float32) @ matrices)).sum(dtype=np.float64)), 0)
