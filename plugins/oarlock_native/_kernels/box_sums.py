"""Sums over boxes of images with their channels last: average pooling, and its gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import F32, F64, constant

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr


def _span(f: KernelBuilder, axis: int, index: Expr) -> tuple[Expr, Expr]:
    step, start, stop, divisor, size = (
        f.size(f"{n}{axis}") for n in ("step", "start", "stop", "divisor", "size")
    )
    return (index * step + start).max(0) // divisor, ((index * step + stop).max(0) // divisor).min(size)


@kernel
def box_sums(f: KernelBuilder, are_long: bool) -> None:
    """Along an axis, box i is from `(i * step + start) // divisor` up to the same with `stop`, in the image.

    Sums that `are_long` would drift in float32.
    """
    source, result, element = f.buffer("source"), f.buffer("result"), F64 if are_long else F32
    images, height, width, down, across, channels = f.sizes("images size0 size1 down across channels")
    wide = channels & -4 * f.lanes

    def add_up(
        first_line: Expr,
        place: Expr,
        spans: list[tuple[Expr, Expr]],
        channel: Expr,
        lanes: int,
        count: Expr | None,
    ) -> None:
        total = f.variable(constant(f.code, element, 0, lanes))
        with f.loop(*spans[0]) as y, f.loop(*spans[1]) as x:
            pixel = source + (((first_line + y) * width + x) * channels + channel)
            total.set(total.get() + pixel.load(lanes, count).convert(element))
        (result + (place + channel)).store(total.get().convert(F32), count)

    with f.loop(*f.task_range(images * down)) as line:
        first_line, lines = line // down * height, _span(f, 0, line % down)
        with f.loop(0, across) as column:
            box = first_line, (line * across + column) * channels, [lines, _span(f, 1, column)]
            with f.loop(0, wide, 4 * f.lanes) as channel:
                add_up(*box, channel, 4 * f.lanes, None)
            for channel, count in f.vectors(wide, channels, f.lanes):
                add_up(*box, channel, f.lanes, count)
        f.delegate("epilogue", line * across, (line + 1) * across, f.number(0), channels)
