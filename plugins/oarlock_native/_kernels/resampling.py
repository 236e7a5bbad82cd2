"""Kernels that spread pixels out: a resize along one axis, and the overlaps of a transposed convolution."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import F32, I64, constant

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._codegen.expressions import Expr

MOST_UNROLLED = 4


def _pieces(f: KernelBuilder, width: Expr, is_single: bool) -> Iterator[tuple[Expr, int | None]]:
    """A row as vectors and then single elements, since masked stores would stall on short rows."""
    start = f.number(0)
    if is_single:
        yield start, None
    for lanes in () if is_single else dict.fromkeys((f.lanes, 4, 1)):
        with f.loop(start, stop := width & -lanes, lanes) as column:
            yield column, lanes if lanes > 1 else None
        start = stop


@kernel
def blend_rows(f: KernelBuilder, unrolled: int, is_single: bool) -> None:
    """`[outer, size, width]` from `[outer, length, width]`, by `places` and `weights` of `[size, taps]`.

    `unrolled` is the number of taps, or 0 to loop over them and skip the negative places. `is_single` says
    that the width is 1.
    """
    outer, size, length, width, taps = f.sizes("outer size length width taps")
    width = f.number(1) if is_single else width
    source, result, weights = map(f.buffer, ("source", "result", "weights"))
    places, (start, stop) = f.buffer("places", I64), f.task_range(outer * size)
    with f.when(start < stop), f.loop(start // size, (stop - 1) // size + 1) as slab:
        table, first = source + slab * length * width, slab * size
        with f.loop((start - first).max(0), (stop - first).min(size)) as at:
            own = [at * unrolled + tap for tap in range(unrolled)]
            rows = [(table + (places + tap).load() * width, (weights + tap).load()) for tap in own]
            for column, lanes in _pieces(f, width, is_single):
                total = f.variable(constant(f.code, F32, -0.0, lanes))  # which keeps the sign of a zero
                for row, weight in rows:
                    total.set((row + column).load(lanes).fma(weight, total.get()))
                if not unrolled:
                    with (
                        f.loop(at * taps, (at + 1) * taps) as tap,
                        f.when((place := (places + tap).load()) >= 0),
                    ):
                        values = (table + (place * width + column)).load(lanes)
                        total.set(values.fma((weights + tap).load(), total.get()))
                (result + ((first + at) * width + column)).store(total.get())


@kernel
def add_patches(f: KernelBuilder) -> None:
    """Images `[images, down, across, channels]` from `patches`, `[images, height, width, window, channels]`.

    A unit of work is up to `strip` pixels of one line, which stay in the cache until the `epilogue` is done.
    """
    images, height, width, down, across, channels, strip = f.sizes(
        "images height width down across channels strip"
    )
    window, stride, gap, cut = (
        f.sizes(f"{name}0 {name}1") for name in ("window", "stride", "dilation", "padding")
    )
    patches, result, strips = f.buffer("patches"), f.buffer("result"), (across + strip - 1) // strip
    with f.loop(*f.task_range(images * down * strips)) as unit:
        line, left = unit // strips, unit % strips * strip
        right, pixels = (left + strip).min(across), result + line * across * channels
        for index, count in f.vectors(left * channels, right * channels, f.lanes):
            (pixels + index).store(f.vector(0), count)
        with f.loop(0, window[0]) as row:
            y = line % down + cut[0] - row * gap[0]
            is_reached = (y >= 0) & (y % stride[0]).compare("==", 0) & (y < height * stride[0])
            with f.when(is_reached), f.loop(0, window[1]) as tap:
                first_patch, shift = (line // down * height + y // stride[0]) * width, tap * gap[1] - cut[1]
                low, high = (((one - shift).max(0) + stride[1] - 1) // stride[1] for one in (left, right))
                with f.loop(low, high.min(width)) as x:
                    part = patches + (((first_patch + x) * window[0] + row) * window[1] + tap) * channels
                    pixel = pixels + (x * stride[1] + shift) * channels
                    for column, lanes in _pieces(f, channels, is_single=False):
                        (pixel + column).store((pixel + column).load(lanes) + (part + column).load(lanes))
        f.delegate("epilogue", line * across + left, line * across + right, f.number(0), channels)
