"""The dense product: a tile of the result stays in registers while a packed panel streams past."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel

if TYPE_CHECKING:
    from oarlock_native._expressions import Expr, Pointer

PANEL_VECTORS = 2
DEPTH_BLOCK = 256  # a tile's rows of the left operand then stay in the first-level cache


@kernel
def dense_product(k: KernelBuilder, tile_rows: int, tile_panels: int, *, flipped: bool) -> None:
    """`result = left @ packed + bias`. With `flipped`, the left operand is stored `[depth, rows]`.

    A unit of work is a rectangle of `task_rows` by `task_panels` in one of the `stacks`. At the edges, a tile
    repeats its last row or panel, and stores only what exists.
    """
    rows, columns, task_rows, task_panels = (
        k.size(name) for name in ("rows", "columns", "task_rows", "task_panels")
    )
    panels = (columns + (PANEL_VECTORS * k.lanes - 1)) // (PANEL_VECTORS * k.lanes)
    row_tasks = (rows + task_rows - 1) // task_rows
    rectangles = row_tasks * ((panels + task_panels - 1) // task_panels)
    with k.loop(*k.share(k.size("stacks") * rectangles)) as unit:
        top, first_panel = unit % row_tasks * task_rows, unit % rectangles // row_tasks * task_panels
        spans = (
            (top, (top + task_rows).at_most(rows)),
            (first_panel, (first_panel + task_panels).at_most(panels)),
        )
        _rectangle(k, unit // rectangles, *spans, tile_rows, tile_panels, flipped=flipped)


def _rectangle(
    k: KernelBuilder,
    stack: Expr,
    row_span: tuple[Expr, Expr],
    panel_span: tuple[Expr, Expr],
    tile_rows: int,
    tile_panels: int,
    *,
    flipped: bool,
) -> None:
    bias, bias_count = k.buffer("bias"), k.size("bias_count")
    rows, depth, columns, padded_depth = (
        k.size(name) for name in ("rows", "depth", "columns", "padded_depth")
    )
    (top, bottom), (first_panel, end_panel), width = row_span, panel_span, PANEL_VECTORS * k.lanes
    left, result = k.buffer("left") + stack * k.size("left_step"), k.buffer("result") + stack * rows * columns
    packed = k.buffer("packed") + stack * ((columns + (width - 1)) // width * width * padded_depth)

    with k.loop(0, depth.at_least(1), DEPTH_BLOCK) as front, k.loop(top, bottom, tile_rows) as row:
        levels = (depth - front).at_most(DEPTH_BLOCK)
        tile_row = [(row + n).at_most(bottom - 1) for n in range(tile_rows)]
        if flipped:
            lines, line_step = _gather_rows(
                k, left + (front * rows + row), rows, bottom - row, levels, tile_rows
            )
        else:
            lines, line_step = [left + (one * depth + front) for one in tile_row], 1

        with k.loop(first_panel, end_panel, tile_panels) as panel:
            panels = [(panel + n).at_most(end_panel - 1) for n in range(tile_panels)]
            parts = [(one, vector * k.lanes) for one in panels for vector in range(PANEL_VECTORS)]
            weights = [packed + ((one * padded_depth + front) * width + offset) for one, offset in parts]
            starts = [one * width + offset for one, offset in parts]
            places = [[result + (one * columns + start) for start in starts] for one in tile_row]
            whole = starts[-1] + k.lanes <= columns

            tile = [
                [k.variable((bias + start).load(k.lanes, bias_count - start)) for start in starts]
                for _ in lines
            ]
            with k.when(front > 0):
                for sums, line in zip(tile, places, strict=True):
                    for total, place, start in zip(sums, line, starts, strict=True):
                        total.set(place.load(k.lanes, columns - start))

            with k.loop(0, levels) as level:
                vectors = [(weight + level * width).load(k.lanes) for weight in weights]
                for sums, source in zip(tile, lines, strict=True):
                    factor = (source + level * line_step).load().splat(k.lanes)
                    for total, vector in zip(sums, vectors, strict=True):
                        total.set(vector.times_plus(factor, total.get()))

            for inside in k.either(whole):
                for sums, line in zip(tile, places, strict=True):
                    for total, place, start in zip(sums, line, starts, strict=True):
                        place.store(total.get(), None if inside else columns - start)


def _gather_rows(
    k: KernelBuilder, corner: Pointer, stride: Expr, rows_left: Expr, levels: Expr, tile_rows: int
) -> tuple[list[Pointer], int]:
    """Copy a flipped tile to scratch: read in place, its far-apart levels would evict one another."""
    padded = 1 << (tile_rows - 1).bit_length()
    with k.loop(0, levels) as level:
        (k.scratch + level * padded).store((corner + level * stride).load(padded, rows_left))
    return [k.scratch + k.number(n).at_most(rows_left - 1) for n in range(tile_rows)], padded
