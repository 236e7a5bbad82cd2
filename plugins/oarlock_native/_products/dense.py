"""Launching the dense product."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._kernels.dense import PANEL_VECTORS, dense_product
from oarlock_native._kernels.panels import DEPTH_IN_A_SHARE, pack_panels
from oarlock_native._memory import ceil_div, round_up

if TYPE_CHECKING:
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering
    from oarlock_native._products.operands import Product

_TASK_COLUMNS = 128  # their packed weights stay in the second-level cache while the rows go by


def dense_launches(lowering: Lowering, product: Product, *, flip_left: bool) -> list[Launch]:
    rows, depth, columns, target = product.rows, product.depth, product.columns, lowering.target
    width = PANEL_VECTORS * target.lanes
    panels, padded_depth = ceil_div(columns, width), round_up(depth, target.lanes)

    def pack(**buffers: object) -> Launch:
        kernel = pack_panels(target, flipped=product.flip_right, finite_only=False)
        tasks = lowering.tasks(depth * columns / 2, panels * ceil_div(padded_depth, DEPTH_IN_A_SHARE))
        return kernel.launch(
            tasks, depth=depth, columns=columns, width=width, padded_depth=padded_depth, **buffers
        )

    packed, packing = product.packed_right(lowering, "dense", 4 * panels * width * padded_depth, pack)

    if flip_left or rows > 3:
        tile_rows, tile_panels = 6 if target.registers < 32 else 8, 1
    else:  # a wider tile, so that there are still enough sums in flight
        tile_rows, tile_panels = (1, 4) if rows == 1 else (3, 2)
    row_tiles, column_tiles = ceil_div(rows, tile_rows), ceil_div(panels, tile_panels)
    tasks = lowering.tasks(max(rows, 4) * depth * panels, row_tiles * column_tiles)
    column_tasks = max(tasks, ceil_div(columns, _TASK_COLUMNS)) if row_tiles > 1 else tasks
    task_panels = ceil_div(column_tiles, column_tasks) * tile_panels
    column_tasks = ceil_div(panels, task_panels)
    task_rows = ceil_div(row_tiles, ceil_div(tasks, column_tasks)) * tile_rows
    multiplying = dense_product(target, tile_rows, tile_panels, flipped=flip_left).launch(
        column_tasks * ceil_div(rows, task_rows),
        left=product.left,
        packed=packed,
        padded_depth=padded_depth,
        task_rows=task_rows,
        task_panels=task_panels,
        **product.arguments(),
    )
    return [*packing, multiplying]
