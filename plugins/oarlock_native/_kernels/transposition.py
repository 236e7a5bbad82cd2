"""Reordering an array's axes, and copying parts of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import F32, I8, I16, I64
from oarlock_native._kernels.panels import read_square, transposed, write_square

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr, Pointer

UNITS = {1: I8, 2: I16, 4: F32, 8: I64}
"""What an element of so many bytes is moved as, whatever its dtype."""
INTERLEAVED = 1024  # elements of each line in a unit of work


def copy_elements(f: KernelBuilder, source: Pointer, result: Pointer, length: Expr) -> None:
    for column, count in f.vectors(0, length, f.lanes):
        (result + column).store((source + column).load(f.lanes, count), count)


@kernel
def fill_zeros(f: KernelBuilder, itemsize: int) -> None:
    for index, count in f.vectors(*f.task_range(f.size("count")), f.lanes):
        (f.buffer("result", UNITS[itemsize]) + index).store(f.vector(0, UNITS[itemsize]), count)


def _corners(f: KernelBuilder, index: Expr, outer_axes: int, itemsize: int) -> tuple[Pointer, Pointer]:
    """Where one position along the outer axes is, in the source and in the result."""
    source, result = f.buffer("source", UNITS[itemsize]), f.buffer("result", UNITS[itemsize])
    for axis in reversed(range(outer_axes)):
        size = f.size(f"size{axis}")
        source += index % size * f.size(f"source_stride{axis}")
        result += index % size * f.size(f"result_stride{axis}")
        index //= size
    return source, result


@kernel
def move_rows(f: KernelBuilder, outer_axes: int, itemsize: int) -> None:
    """The last axis stays last."""
    length = f.size("length")
    with f.loop(*f.task_range(f.size("count"))) as index:
        copy_elements(f, *_corners(f, index, outer_axes, itemsize), length)


@kernel
def move_squares(f: KernelBuilder, outer_axes: int, itemsize: int) -> None:
    """The source's last axis has `length`, and the result's has `lines`. A unit is a strip of those lines."""
    length, lines = f.size("length"), f.size("lines")
    source_stride, result_stride = f.size("source_stride"), f.size("result_stride")
    strips = (lines + (f.lanes - 1)) // f.lanes
    with f.loop(*f.task_range(f.size("count") * strips)) as unit:
        source, result = _corners(f, unit // strips, outer_axes, itemsize)
        line = unit % strips * f.lanes
        with f.loop(0, length, f.lanes) as column:
            height, width = lines - line, length - column
            square = read_square(
                f, lambda n: source + ((line + n) * source_stride + column), height, width, source.element
            )
            write_square(
                f, transposed(square), lambda n: result + ((column + n) * result_stride + line), width, height
            )


@kernel
def move_elements(f: KernelBuilder, outer_axes: int, itemsize: int) -> None:
    """As `move_squares`, for an axis so short, such as an image's colours, that squares are mostly empty."""
    length, lines, source_stride, result_stride = f.sizes("length lines source_stride result_stride")
    with f.loop(*f.task_range(f.size("count"))) as index:
        source, result = _corners(f, index, outer_axes, itemsize)
        with f.loop(0, lines) as line, f.loop(0, length) as column:
            (result + (column * result_stride + line)).store(
                (source + (line * source_stride + column)).load()
            )


@kernel
def interleave(f: KernelBuilder, outer_axes: int, itemsize: int, lines: int) -> None:
    """As `move_squares`, for a few lines that are contiguous in the result, as an image's colours are."""
    length, source_stride = f.sizes("length source_stride")
    strips = (length + (INTERLEAVED - 1)) // INTERLEAVED
    with f.loop(*f.task_range(f.size("count") * strips)) as unit:
        source, result = _corners(f, unit // strips, outer_axes, itemsize)
        start = unit % strips * INTERLEAVED
        for column, count in f.vectors(start, (start + INTERLEAVED).min(length), f.lanes):
            vectors = [
                (source + (source_stride * min(n, lines - 1) + column)).load(f.lanes, count) for n in range(4)
            ]
            low, high = (vectors[n].shuffle(range(2 * f.lanes), vectors[n + 1]) for n in (0, 2))
            mixed = low.shuffle([n % lines * f.lanes + n // lines for n in range(lines * f.lanes)], high)
            (result + column * lines).store(mixed, None if count is None else count * lines)
