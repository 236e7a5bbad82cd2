"""Launching the dense product."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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
    width, stacks = PANEL_VECTORS * target.lanes, product.stacks
    panels, padded_depth = ceil_div(columns, width), round_up(depth, target.lanes)

    def pack(**buffers: object) -> Launch:
        kernel = pack_panels(target, flipped=product.flip_right, finite_only=False)
        units = stacks * panels * ceil_div(padded_depth, DEPTH_IN_A_SHARE)
        sizes = {"depth": depth, "columns": columns, "width": width, "padded_depth": padded_depth}
        return kernel.launch(
            lowering.tasks(stacks * depth * columns / 2, units), stacks=stacks, **sizes, **buffers
        )

    packed, packing = product.packed_right(
        lowering, "dense", 4 * stacks * panels * width * padded_depth, pack
    )
    arguments = product.arguments() | {"left": product.left, "packed": packed, "padded_depth": padded_depth}
    return [
        *packing,
        multiply_panels(lowering, arguments, flip_left=flip_left, stacks=stacks, left_step=rows * depth),
    ]


def multiply_panels(
    lowering: Lowering, arguments: dict[str, Any], *, flip_left: bool, stacks: int, left_step: int
) -> Launch:
    """The product of a right operand that is packed already. `left_step` leads to the next left one."""
    rows, depth, columns, target = (
        arguments["rows"],
        arguments["depth"],
        arguments["columns"],
        lowering.target,
    )
    panels = ceil_div(columns, PANEL_VECTORS * target.lanes)
    if flip_left or rows > 3:
        tile_rows, tile_panels = 6 if target.registers < 32 else 8, 1
    else:  # a wider tile, so that there are still enough sums in flight
        tile_rows, tile_panels = (1, 4) if rows == 1 else (3, 2)
    row_tiles, column_tiles = ceil_div(rows, tile_rows), ceil_div(panels, tile_panels)
    work = stacks * max(rows, 4) * depth * panels
    tasks = ceil_div(lowering.tasks(work, stacks * row_tiles * column_tiles), stacks)  # for each stack
    column_tasks = max(tasks, ceil_div(columns, _TASK_COLUMNS)) if row_tiles > 1 else tasks
    task_panels = ceil_div(column_tiles, column_tasks) * tile_panels
    column_tasks = ceil_div(panels, task_panels)
    task_rows = ceil_div(row_tiles, ceil_div(tasks, column_tasks)) * tile_rows
    rectangles = column_tasks * ceil_div(rows, task_rows)
    return dense_product(target, tile_rows, tile_panels, flipped=flip_left).launch(
        rectangles if stacks == 1 else lowering.tasks(work, stacks * rectangles),
        stacks=stacks,
        left_step=left_step,
        task_rows=task_rows,
        task_panels=task_panels,
        **arguments,
    )
