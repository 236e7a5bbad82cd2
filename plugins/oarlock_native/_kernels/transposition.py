"""Reordering the axes of a float32 array."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._kernels.panels import transposed

if TYPE_CHECKING:
    from oarlock_native._expressions import Expr, Pointer


def _corners(k: KernelBuilder, index: Expr, outer_axes: int) -> tuple[Pointer, Pointer]:
    """Where one position along the outer axes is, in the source and in the result."""
    source, result = k.buffer("source"), k.buffer("result")
    for axis in reversed(range(outer_axes)):
        size = k.size(f"size{axis}")
        source += index % size * k.size(f"source_step{axis}")
        result += index % size * k.size(f"result_step{axis}")
        index //= size
    return source, result


@kernel
def move_rows(k: KernelBuilder, outer_axes: int) -> None:
    """The last axis stays last."""
    length = k.size("length")
    with k.loop(*k.share(k.size("count"))) as index:
        source, result = _corners(k, index, outer_axes)
        for column, count in k.vectors(0, length, k.lanes):
            (result + column).store((source + column).load(k.lanes, count), count)


@kernel
def move_squares(k: KernelBuilder, outer_axes: int) -> None:
    """The source's last axis has `length`, and the result's has `lines`. A unit is a strip of those lines."""
    length, lines = k.size("length"), k.size("lines")
    source_step, result_step = k.size("source_step"), k.size("result_step")
    strips = (lines + (k.lanes - 1)) // k.lanes
    with k.loop(*k.share(k.size("count") * strips)) as unit:
        source, result = _corners(k, unit // strips, outer_axes)
        line = unit % strips * k.lanes
        with k.loop(0, length, k.lanes) as column:
            for inside in k.either((line + k.lanes <= lines) & (column + k.lanes <= length)):
                counts = [
                    None if inside else (line + n < lines).choose(length - column, 0) for n in range(k.lanes)
                ]
                square = [
                    (source + ((line + n) * source_step + column)).load(k.lanes, one)
                    for n, one in enumerate(counts)
                ]
                for n, vector in enumerate(transposed(square)):
                    count = None if inside else (column + n < length).choose(lines - line, 0)
                    (result + ((column + n) * result_step + line)).store(vector, count)
