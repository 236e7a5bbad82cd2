"""Launching the sparse products: whole panels of rows first, then the rest in the kernel that suits them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock_native._builder import THREAD_SCRATCH_BYTES
from oarlock_native._commands import Inside
from oarlock_native._kernels.panels import DEPTH_IN_A_SHARE, pack_panels
from oarlock_native._kernels.sparse_few_rows import pad_rows, sparse_few_rows
from oarlock_native._kernels.sparse_layout import Layout, pack_sparse
from oarlock_native._kernels.sparse_many_rows import sparse_many_rows
from oarlock_native._memory import ceil_div, round_up

if TYPE_CHECKING:
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering
    from oarlock_native._products.operands import Product

_FEW_ROWS = 12  # up to here, picking inputs within vectors beats transposing them
_PANEL_ROWS, _PANEL_VECTORS = 64, 8  # the limits of the first-level cache, and of the registers
_TASK_COLUMNS = min(256, THREAD_SCRATCH_BYTES // (4 * _PANEL_ROWS))  # their sums stay in the second level


def sparse_launches(lowering: Lowering, product: Product, layout: Layout) -> list[Launch]:
    depth, columns, lanes = product.depth, product.columns, lowering.target.lanes
    chunks, strips = ceil_div(depth, layout.depth), ceil_div(columns, lanes)

    def pack(**buffers: object) -> Launch:
        kernel = pack_sparse(lowering.target, layout, flipped=product.flip_right)
        tasks = lowering.tasks(depth * columns, strips)
        return kernel.launch(tasks, depth=depth, columns=columns, chunks=chunks, **buffers)

    packed, launches = product.packed_right(
        lowering, layout, 4 * strips * chunks * layout.vectors * lanes, pack
    )

    panel_rows = min(_PANEL_ROWS, _PANEL_VECTORS * lanes)
    whole = product.rows - product.rows % panel_rows
    if product.rows - whole > panel_rows - lanes:  # the rest would be a full panel anyway
        whole = product.rows
    for top, rows in ((0, whole), (whole, product.rows - whole)):
        arguments = product.arguments() | {
            "rows": rows,
            "result": Inside(product.result, 4 * top * columns),
            "packed": packed,
            "chunks": chunks,
            "padded_depth": round_up(chunks * layout.depth, lanes),
        }
        source = Inside(product.left, 4 * top * depth)
        if 0 < rows <= _FEW_ROWS and layout.m == 4:
            launches += _few_rows(lowering, layout, source, arguments)
        elif rows:
            launches += _many_rows(
                lowering, layout, source, arguments, min(round_up(rows, lanes), panel_rows)
            )
    return launches


def _few_rows(lowering: Lowering, layout: Layout, source: Inside, arguments: dict[str, Any]) -> list[Launch]:
    rows, depth, columns, padded_depth = (
        arguments[name] for name in ("rows", "depth", "columns", "padded_depth")
    )
    target, left = lowering.target, lowering.temporary(4 * rows * padded_depth)
    padding = pad_rows(target).launch(
        1, source=source, packed=left, rows=rows, depth=depth, padded_depth=padded_depth
    )

    tile_rows = ceil_div(rows, ceil_div(rows, 4))
    tile_strips = 4 if tile_rows < 3 else 2
    tasks = lowering.tasks(max(rows, 2) * depth * columns / 14, ceil_div(columns, tile_strips * target.lanes))
    return [
        padding,
        sparse_few_rows(target, layout, tile_rows, tile_strips).launch(tasks, left=left, **arguments),
    ]


def _many_rows(
    lowering: Lowering, layout: Layout, source: Inside, arguments: dict[str, Any], width: int
) -> list[Launch]:
    rows, depth, columns, padded_depth = (
        arguments[name] for name in ("rows", "depth", "columns", "padded_depth")
    )
    target, panels = lowering.target, ceil_div(rows, width)
    left = lowering.temporary(4 * panels * width * padded_depth)
    transposing = pack_panels(target, flipped=True, finite_only=True).launch(
        lowering.tasks(rows * depth / 2, panels * ceil_div(padded_depth, DEPTH_IN_A_SHARE)),
        source=source,
        depth=depth,
        columns=rows,
        packed=left,
        width=width,
        padded_depth=padded_depth,
    )

    vectors, strips = width // target.lanes, ceil_div(columns, target.lanes)
    tasks = lowering.tasks(panels * (vectors + 1) * depth * columns / 4, panels * strips)
    task_strips = min(ceil_div(strips, ceil_div(tasks, panels)), _TASK_COLUMNS // target.lanes)
    multiplying = sparse_many_rows(target, layout, vectors).launch(
        panels * ceil_div(strips, task_strips), left=left, task_strips=task_strips, **arguments
    )
    return [transposing, multiplying]
