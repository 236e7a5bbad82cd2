"""Reordering an array's axes, and copying parts of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._kernels.chain import in_memory
from oarlock_native._kernels.panels import read_square, transposed, write_square

if TYPE_CHECKING:
    from oarlock_native._expressions import Expr, Pointer


def copy_words(k: KernelBuilder, source: Pointer, result: Pointer, length: Expr) -> None:
    for column, count in k.vectors(0, length, k.lanes):
        (result + column).store((source + column).load(k.lanes, count), count)


def _corners(k: KernelBuilder, index: Expr, outer_axes: int, dtype: str) -> tuple[Pointer, Pointer]:
    """Where one position along the outer axes is, in the source and in the result."""
    source, result = k.buffer("source", in_memory(dtype)), k.buffer("result", in_memory(dtype))
    for axis in reversed(range(outer_axes)):
        size = k.size(f"size{axis}")
        source += index % size * k.size(f"source_step{axis}")
        result += index % size * k.size(f"result_step{axis}")
        index //= size
    return source, result


@kernel
def move_rows(k: KernelBuilder, outer_axes: int, dtype: str) -> None:
    """The last axis stays last."""
    length = k.size("length")
    with k.loop(*k.share(k.size("count"))) as index:
        copy_words(k, *_corners(k, index, outer_axes, dtype), length)


@kernel
def move_squares(k: KernelBuilder, outer_axes: int, dtype: str) -> None:
    """The source's last axis has `length`, and the result's has `lines`. A unit is a strip of those lines."""
    length, lines = k.size("length"), k.size("lines")
    source_step, result_step = k.size("source_step"), k.size("result_step")
    strips = (lines + (k.lanes - 1)) // k.lanes
    with k.loop(*k.share(k.size("count") * strips)) as unit:
        source, result = _corners(k, unit // strips, outer_axes, dtype)
        line = unit % strips * k.lanes
        with k.loop(0, length, k.lanes) as column:
            height, width = lines - line, length - column
            square = read_square(
                k, lambda n: source + ((line + n) * source_step + column), height, width, source.element
            )
            write_square(
                k, transposed(square), lambda n: result + ((column + n) * result_step + line), width, height
            )


@kernel
def move_elements(k: KernelBuilder, outer_axes: int, dtype: str) -> None:
    """As `move_squares`, for an axis so short, such as an image's colours, that squares are mostly empty."""
    length, lines, source_step, result_step = k.sizes("length lines source_step result_step")
    with k.loop(*k.share(k.size("count"))) as index:
        source, result = _corners(k, index, outer_axes, dtype)
        with k.loop(0, lines) as line, k.loop(0, length) as column:
            (result + (column * result_step + line)).store((source + (line * source_step + column)).load())
