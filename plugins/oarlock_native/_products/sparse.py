"""Launching the sparse products: whole panels of rows first, then the rest in the kernel that suits them."""

from __future__ import annotations

import functools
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
    from oarlock_native._machine import Target
    from oarlock_native._products.operands import Product

_FEW_ROWS = 12  # up to here, picking inputs within vectors beats transposing them
_PANEL_ROWS, _PANEL_VECTORS = 64, 8  # the limits of the first-level cache, and of the registers
_TASK_COLUMNS = min(256, THREAD_SCRATCH_BYTES // (4 * _PANEL_ROWS))  # their sums stay in the second level


def panel_rows(target: Target) -> int:
    return min(_PANEL_ROWS, _PANEL_VECTORS * target.lanes)


def packed_bytes(target: Target, layout: Layout, depth: int, columns: int) -> int:
    return 4 * round_up(columns, target.lanes) * ceil_div(depth, layout.depth) * layout.vectors


def sparse_packing(
    lowering: Lowering, layout: Layout, depth: int, columns: int, *, flipped: bool, **buffers: object
) -> Launch:
    tasks = lowering.tasks(depth * columns, ceil_div(columns, lowering.target.lanes))
    kernel = pack_sparse(lowering.target, layout, flipped=flipped)
    return kernel.launch(tasks, depth=depth, columns=columns, chunks=ceil_div(depth, layout.depth), **buffers)


def sparse_launches(lowering: Lowering, product: Product, layout: Layout) -> list[Launch]:
    depth, columns, lanes = product.depth, product.columns, lowering.target.lanes
    chunks, widest = ceil_div(depth, layout.depth), panel_rows(lowering.target)
    pack = functools.partial(sparse_packing, lowering, layout, depth, columns, flipped=product.flip_right)
    packed, launches = product.packed_right(
        lowering, layout, packed_bytes(lowering.target, layout, depth, columns), pack
    )

    whole = product.rows - product.rows % widest
    if product.rows - whole > widest - lanes:  # the rest would be a full panel anyway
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
            launches += _many_rows(lowering, layout, source, arguments, min(round_up(rows, lanes), widest))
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
    rows, depth, padded_depth = (arguments[name] for name in ("rows", "depth", "padded_depth"))
    target, panels = lowering.target, ceil_div(rows, width)
    left = lowering.temporary(4 * panels * width * padded_depth)
    transposing = pack_panels(target, flipped=True, finite_only=True).launch(
        lowering.tasks(rows * depth / 2, panels * ceil_div(padded_depth, DEPTH_IN_A_SHARE)),
        source=source,
        stacks=1,
        depth=depth,
        columns=rows,
        packed=left,
        width=width,
        padded_depth=padded_depth,
    )

    return [transposing, multiply_transposed(lowering, layout, arguments | {"left": left}, width)]


def multiply_transposed(
    lowering: Lowering,
    layout: Layout,
    arguments: dict[str, Any],
    width: int,
    *,
    stacks: int = 1,
    stays_transposed: bool = False,
) -> Launch:
    """The product of a left operand that is in panels of `width` rows already."""
    depth, columns, target = arguments["depth"], arguments["columns"], lowering.target
    panels = stacks * ceil_div(arguments["rows"], width)
    vectors, strips = width // target.lanes, ceil_div(columns, target.lanes)
    tasks = lowering.tasks(panels * (vectors + 1) * depth * columns / 4, panels * strips)
    task_strips = min(ceil_div(strips, ceil_div(tasks, panels)), _TASK_COLUMNS // target.lanes)
    kernel = sparse_many_rows(target, layout, vectors, stays_transposed=stays_transposed)
    return kernel.launch(panels * ceil_div(strips, task_strips), task_strips=task_strips, **arguments)
