"""An int8 weight, laid out once in the panels of `Int8Layout`. A loaded model then drops its own arrays."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from oarlock.extension.sparsity import NMPattern, PackedWeight
from oarlock_native._runtime.memory import aligned_bytes, round_up

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock.extension.programs import Node
    from oarlock_native._kernels.int8_layout import Int8Layout
    from oarlock_native._lowering.steps import Lowering

_OVERREAD = 2048  # AMX reads whole tiles, past the end of the last panel
_SECOND_GROUP = np.array([0, 0, 4, 4], np.uint8)  # a lane's last two weights pick from there


@attrs.frozen
class _Tiling:
    """Between `[taps, slots, N]`, where a slot is a stored weight's place along the channels, and lanes."""

    layout: Int8Layout
    lanes: int
    shape: tuple[int, int, int]

    @property
    def _padded(self) -> tuple[int, int, int]:
        (taps, slots, N), layout = self.shape, self.layout
        return taps, round_up(slots, 4 * layout.steps), round_up(N, layout.vectors * self.lanes)

    @property
    def _axes(self) -> tuple[int, ...]:
        """Chunks, steps, bytes, panels, and a panel's columns, in which a pair's outputs are neighbours."""
        (taps, slots, N), layout = self._padded, self.layout
        pair = 1 + (layout.pattern == "paired")
        columns = (N // (layout.vectors * self.lanes), layout.vectors // pair, self.lanes, pair)
        return taps * slots // (4 * layout.steps), layout.steps, 4, *columns

    _ORDER = (3, 0, 1, 4, 6, 5, 2)

    def tiled(self, slots: NDArray[Any]) -> NDArray[Any]:
        """`[panels, chunks, steps, pairs, outputs of a pair, lanes, 4]`."""
        if slots.shape != self._padded:
            slots = np.pad(
                slots, [(0, size - had) for size, had in zip(self._padded, slots.shape, strict=True)]
            )
        return slots.reshape(self._axes).transpose(self._ORDER)

    def untiled(self, tiles: NDArray[Any]) -> NDArray[Any]:
        shaped = tiles.reshape([self._axes[axis] for axis in self._ORDER]).transpose(np.argsort(self._ORDER))
        return shaped.reshape(self._padded)[:, : self.shape[1], : self.shape[2]]


def _as_slots(stored: NDArray[Any], node: Node) -> NDArray[Any]:
    """A view or copy of the values, or of their positions, as `[taps, slots, N]`."""
    shape = node.attributes["shape"]
    N, taps = shape[len(shape) == 2], math.prod(shape[2:])
    if node.attributes["pattern"] == "dense" and len(shape) > 2:
        return stored.reshape(N, -1, taps).T
    return stored.reshape(-1, N, taps).transpose(2, 0, 1)


def _as_stored(slots: NDArray[Any], is_dense_window: bool, shape: tuple[Any, ...]) -> NDArray[Any]:
    return (slots.T if is_dense_window else slots.transpose(1, 2, 0)).copy().reshape(shape)


def panels_of(lowering: Lowering, node: Node, layout: Int8Layout) -> NDArray[np.uint8]:
    values, indices = node.inputs[2:4]
    cells, shape, lanes = (
        (lowering.state[values], lowering.state[indices]),
        node.attributes["shape"],
        lowering.target.lanes,
    )
    pattern = NMPattern(2, 4, int(len(shape) > 2), node.attributes["pattern"] == "paired")

    def build() -> NDArray[np.uint8]:
        slots = _as_slots(cells[0].array, node)
        tiling, positions = _Tiling(layout, lanes, slots.shape), None
        if layout.is_sparse:
            packed = PackedWeight(pattern, shape, cells[0].array, cells[1].array)
            packed.validate()
            positions = tiling.tiled(_as_slots(packed.positions(), node))
        panels, chunks = _panels(layout, tiling.tiled(slots), positions)
        sums = np.pad(slots.sum((0, 1), np.int32), (0, -slots.shape[2] % (layout.vectors * lanes)))
        by_lane = sums.reshape(len(panels), -1, lanes, 1 + (layout.pattern == "paired")).swapaxes(2, 3)
        panels[:, : layout.vectors].view(np.int32)[...] = by_lane.reshape(len(panels), -1, lanes, 1)

        stored, is_dense_window = values.spec.shape, len(shape) > 2 and not layout.is_sparse
        if values in lowering.only_packed:
            cells[0].offload(
                lambda: _as_stored(tiling.untiled(_weights(layout, chunks)), is_dense_window, stored)
            )
        if indices in lowering.only_packed and layout.is_sparse:
            cells[1].offload(
                lambda: _indices(
                    _as_stored(tiling.untiled(_positions(layout, chunks)), False, stored), pattern
                )
            )
        return np.reshape(panels, (len(panels), -1))

    return cells[0].derived((layout, lanes, shape, pattern, cells[1], cells[1].version), build)


class IntegerPanels(NamedTuple):
    """A weight that has zero points, moved into int8's range.

    Attributes:
        zeros: What is left of the zero points, padded as the panels are, unless all are 0.
        largest: Of the magnitudes.
    """

    panels: NDArray[np.uint8]
    zeros: NDArray[np.int32] | None
    largest: int


def integer_panels(lowering: Lowering, node: Node, layout: Int8Layout) -> IntegerPanels:
    """For `quant.integer_matmul` or `quant.integer_conv2d`."""
    cell, zeros_cell, lanes = *(lowering.state[one] for one in node.inputs[2:4]), lowering.target.lanes
    stored, dtype = node.inputs[2].spec
    by_row = node.attributes.get("transpose_y", True)  # as a convolution's filters are

    def build() -> IntegerPanels:
        levels = cell.array.reshape(*stored[:2], -1).T if by_row else cell.array[None]
        low, high = (one.astype(np.int32) for one in (levels.min((0, 1)), levels.max((0, 1))))
        zeros = np.broadcast_to(zeros_cell.array.ravel(), low.shape).astype(np.int32)
        fits = (low - zeros >= -128) & (high - zeros <= 127)
        centres = zeros if fits.all() else (low + high + 1) // 2
        shifts = centres.astype(np.uint8)  # the arithmetic on bytes wraps
        slots = (levels.view(np.uint8) - shifts).view(np.int8)
        tiling, padding = _Tiling(layout, lanes, slots.shape), (0, -len(low) % (layout.vectors * lanes))
        panels, chunks = _panels(layout, tiling.tiled(slots), None)
        sums = np.pad(slots.sum((0, 1), np.int32), padding)
        panels[:, : layout.vectors].view(np.int32)[...] = sums.reshape(len(panels), -1, lanes, 1)

        def restore() -> NDArray[Any]:
            own = (tiling.untiled(chunks) + shifts).view(dtype)
            return np.ascontiguousarray(own.T if by_row else own).reshape(cell.spec.shape)

        if node.inputs[2] in lowering.only_packed:
            cell.offload(restore)
        left = None if fits.all() else np.pad(zeros - centres, padding)
        return IntegerPanels(panels.reshape(len(panels), -1), left, max(*(centres - low), *(high - centres)))

    return cell.derived((layout.vectors, lanes, by_row, zeros_cell, zeros_cell.version), build)


def _panels(layout: Int8Layout, weights: NDArray[np.int8], positions: NDArray[np.uint8] | None) -> Any:
    """`[panels, vectors, lanes, 4]` with room for the sums, and a view of the chunks after those."""
    count, depth, *_, lanes, _ = weights.shape
    shape = (count, layout.vectors + depth * layout.chunk_vectors, lanes, 4)
    panels = aligned_bytes(math.prod(shape) + _OVERREAD)[:-_OVERREAD].reshape(shape)
    chunks = panels[:, layout.vectors :].reshape(count, depth, -1, lanes, 4)
    own = chunks[:, :, layout.position_vectors :].view(np.int8).reshape(weights.shape)
    for byte in range(4):  # NumPy is slow to copy along so short an axis
        own[..., byte] = weights[..., byte]
    if positions is not None:
        nibbles = np.stack([positions[..., 0, :, n] + _SECOND_GROUP[n] for n in range(4)], -1)
        if layout.rows.negated:
            nibbles |= (own[..., 0, :, :] < 0).view(np.uint8) << 3
            np.abs(own, out=own)
        chunks[:, :, : layout.position_vectors] = nibbles[:, :, 0] | nibbles[:, :, 1] << 4
    return panels, chunks


def _nibbles(layout: Int8Layout, chunks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    both = chunks[:, :, : layout.position_vectors]
    return np.stack([both & 15, both >> 4], 2)


def _weights(layout: Int8Layout, chunks: NDArray[np.uint8]) -> NDArray[np.int8]:
    weights = chunks[:, :, layout.position_vectors :].view(np.int8)
    if not layout.rows.negated:
        return weights
    return np.where(_nibbles(layout, chunks).reshape(weights.shape) > 7, -weights, weights)


def _positions(layout: Int8Layout, chunks: NDArray[np.uint8]) -> NDArray[Any]:
    return (_nibbles(layout, chunks) & 3).repeat(layout.vectors // layout.position_vectors, 3)


def _indices(positions: NDArray[np.uint8], pattern: NMPattern) -> NDArray[np.uint8]:
    stored = positions[:, :, :: 1 + pattern.paired]
    return np.packbits(np.stack([stored & 1, stored >> 1], -1), bitorder="little")
