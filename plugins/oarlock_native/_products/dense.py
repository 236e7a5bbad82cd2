"""Launching the dense product: its tile, and how the work is cut."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._kernels.dense import BLOCK_FLOATS, DEEPEST_BLOCK, LeftForm, dense_product
from oarlock_native._kernels.panels import DEPTH_IN_A_SHARE, PANEL_VECTORS, pack_block, pack_panels
from oarlock_native._memory import CACHE_LINE, ceil_div, round_up
from oarlock_native._products.operands import Constant

if TYPE_CHECKING:
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering
    from oarlock_native._machine import Target
    from oarlock_native._products.operands import Product

_TALLEST_TASK = 512
_LONGEST_SUM = 1 << 13  # a running sum of more terms drifts


def _even_part(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts of `total` that are about `most` at most."""
    return round_up(ceil_div(total, ceil_div(total, max(most, 1))), multiple)


def _tile(target: Target, form: LeftForm, rows: int, panels: int) -> tuple[int, int]:
    """Its rows and panels: as many sums as the registers hold, with few of them wasted."""
    if form == "rows" and rows <= (2 if target.registers < 32 else 3):
        return rows, 4 if rows == 1 else 2
    if target.registers < 32:
        return 4 if 1.1 * round_up(rows, 4) < round_up(rows, 6) else 6, 1
    wide_waste = round_up(rows, 6) * round_up(panels, 2) / (round_up(rows, 8) * panels)
    return (6, 2) if wide_waste < 1.1 else (6 if form == "indexed" else 8, 1)


def dense_launch(lowering: Lowering, product: Product, *, in_order: bool = False) -> Launch:
    """With `in_order`, even a deep product is one running sum, as it is in the sparse kernels."""
    rows, depth, columns, stacks, target = (
        product.rows,
        product.depth,
        product.columns,
        product.stacks,
        lowering.target,
    )
    width = PANEL_VECTORS * target.lanes
    panels, padded_depth = ceil_div(columns, width), round_up(depth, target.lanes)
    form: LeftForm = "indexed" if product.offsets else "flipped" if product.flip_left else "rows"
    tile_rows, tile_panels = _tile(target, form, rows, panels)
    block = _even_part(max(depth, 1), DEEPEST_BLOCK, target.lanes)

    # Columns are cut first, so that threads neither pack nor fetch the same weights.
    row_tiles, column_tiles = ceil_div(rows, tile_rows), ceil_div(panels, tile_panels)
    tasks = lowering.tasks(stacks * max(rows, 4) * max(depth, 8) * panels, stacks * row_tiles * column_tiles)
    row_parts = ceil_div(rows, _TALLEST_TASK)
    column_parts = ceil_div(
        min(tasks, lowering.threads * (1 if product.flip_left else 2)), stacks * row_parts
    )
    widest = BLOCK_FLOATS // (block * width * tile_panels)
    task_tiles = _even_part(column_tiles, min(widest, ceil_div(column_tiles, column_parts)))
    others = stacks * ceil_div(column_tiles, task_tiles)
    while others * row_parts < 8 * lowering.threads and others * row_parts % min(tasks, lowering.threads):
        row_parts += 1  # so that every thread gets as many rectangles
    task_rows = ceil_div(row_tiles, row_parts) * tile_rows

    sizes = {"depth": depth, "columns": columns, "padded_depth": padded_depth, "block": block}
    if isinstance(product.right, Constant):
        units = panels * ceil_div(padded_depth, DEPTH_IN_A_SHARE)

        def pack(**buffers: object) -> Launch:
            kernel = pack_panels(target, flipped=product.flip_right, finite_only=False)
            return kernel.launch(lowering.tasks(depth * columns / 2, units), width=width, **sizes, **buffers)

        size = 4 * panels * width * padded_depth
        right = {
            "packed": product.right.packed(lowering, ("dense", product.flip_right), size, pack),
            "packer": None,
        }
        pace = min(
            ceil_div(4 * max(width, 32) * tile_panels, min(task_rows, rows + tile_rows - 1) // tile_rows),
            CACHE_LINE,
        )
    else:
        packer = pack_block(target, flipped=product.flip_right).launch(1, source=product.right, **sizes)
        right, pace = {"packed": None, "packer": packer}, 0
    return dense_product(target, tile_rows, tile_panels, form).launch(
        min(others * ceil_div(rows, task_rows), 64 * lowering.threads) if tasks > 1 else 1,
        task_rows=task_rows,
        task_panels=task_tiles * tile_panels,
        pace=pace,
        blocks_apart=int(depth > _LONGEST_SUM and not in_order),
        **product.arguments() | sizes | right,
    )
