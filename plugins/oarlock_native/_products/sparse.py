"""Launching the sparse products: whole panels of rows first, then the rest in the kernel that suits them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock_native._commands import Inside
from oarlock_native._kernels.panels import DEPTH_IN_A_SHARE, pack_panels
from oarlock_native._kernels.sparse_few_rows import pad_rows, sparse_few_rows
from oarlock_native._kernels.sparse_layout import Layout, pack_sparse
from oarlock_native._kernels.sparse_many_rows import panel_width, sparse_many_rows, store_transposed
from oarlock_native._kernels.windows import pack_windows
from oarlock_native._memory import ceil_div, round_up
from oarlock_native._products.operands import Constant

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering
    from oarlock_native._machine import Target
    from oarlock_native._products.operands import Product

_FEW_ROWS = 12  # up to here, picking inputs within vectors beats transposing them
_TASK_COLUMNS = 256  # their sums stay in the second level
_BYTES_AT_ONCE = 1 << 20  # of transposed inputs, which are multiplied while they are still in the cache


def panel_rows(target: Target) -> int:
    return max(32, 4 * target.lanes)


def sparse_launches(lowering: Lowering, product: Product, layout: Layout) -> list[Launch]:
    depth, columns, target = product.depth, product.columns, lowering.target
    chunks, widest = ceil_div(depth, layout.depth), panel_rows(target)
    padded_depth = round_up(chunks * layout.depth, target.lanes)

    def pack(**buffers: object) -> Launch:
        tasks = lowering.tasks(depth * columns, ceil_div(columns, target.lanes))
        kernel = pack_sparse(target, layout, flipped=product.flip_right)
        return kernel.launch(tasks, depth=depth, columns=columns, chunks=chunks, **buffers)

    size, launches = 4 * round_up(columns, target.lanes) * chunks * layout.vectors, []
    if isinstance(product.right, Constant):
        packed = product.right.packed(lowering, (layout, product.flip_right), size, pack)
    else:
        launches.append(pack(source=product.right, packed=(packed := lowering.temporary(size))))

    at_once = widest * max(_BYTES_AT_ONCE // (4 * widest * max(padded_depth, 1)), lowering.threads)
    left = lowering.temporary(4 * min(at_once, round_up(product.rows, widest)) * padded_depth)
    for top, rows in _pieces(product.rows, at_once, target):
        arguments = product.arguments() | {"chunks": chunks, "padded_depth": padded_depth, "packed": packed}
        arguments |= {"rows": rows, "first_row": top, "left": left}
        arguments |= {
            "result": Inside(product.result, 4 * top * columns),
            "source": Inside(product.left, 4 * top * depth),
        }
        if rows <= _FEW_ROWS and layout.m == 4 and not product.offsets:
            launches += _few_rows(lowering, layout, arguments)
            continue
        vectors = ceil_div(min(rows, widest), target.lanes)
        arguments["width"] = width = panel_width(target.lanes, vectors)
        panels, transposing = ceil_div(rows, width), arguments | {"packed": left}
        if offsets := product.offsets:
            transposing |= {"source": product.left, "row_offsets": offsets.rows[top:], "run": offsets.run}
            kernel, units = pack_windows(target), depth // offsets.run
        else:
            transposing["columns"] = rows
            kernel, units = (
                pack_panels(target, flipped=True, finite_only=True),
                ceil_div(padded_depth, DEPTH_IN_A_SHARE),
            )
        launches.append(kernel.launch(lowering.tasks(rows * depth / 2, panels * units), **transposing))
        launches.append(_many_rows(lowering, layout, arguments, vectors))
    return launches


def _pieces(rows: int, at_once: int, target: Target) -> Iterator[tuple[int, int]]:
    """The first row of each piece, and how many it has."""
    rest = rows % panel_rows(target)
    whole = rows if rest > panel_rows(target) - target.lanes else rows - rest  # or it fills a panel anyway
    for top in range(0, whole, at_once):
        yield top, min(at_once, whole - top)
    if whole < rows:
        yield whole, rest


def _few_rows(lowering: Lowering, layout: Layout, arguments: dict[str, Any]) -> list[Launch]:
    rows, depth, columns, target = (
        arguments["rows"],
        arguments["depth"],
        arguments["columns"],
        lowering.target,
    )
    tile_rows = ceil_div(rows, ceil_div(rows, 8))
    tile_strips = 4 if tile_rows < 3 else 2 if tile_rows < 4 else 1
    tasks = lowering.tasks(max(rows, 2) * depth * columns / 14, ceil_div(columns, tile_strips * target.lanes))
    return [
        pad_rows(target).launch(1, **arguments | {"packed": arguments["left"]}),
        sparse_few_rows(target, layout, tile_rows, tile_strips).launch(tasks, **arguments),
    ]


def _many_rows(lowering: Lowering, layout: Layout, arguments: dict[str, Any], vectors: int) -> Launch:
    depth, columns, target = arguments["depth"], arguments["columns"], lowering.target
    panels = ceil_div(arguments["rows"], arguments["width"])
    strips = ceil_div(columns, target.lanes)
    tasks = lowering.tasks(panels * (vectors + 1) * depth * columns / 4, panels * strips)
    task_strips = min(ceil_div(strips, ceil_div(tasks, panels)), _TASK_COLUMNS // target.lanes)
    kernel, store = sparse_many_rows(target, layout, vectors), store_transposed(target).launch(1, **arguments)
    return kernel.launch(
        panels * ceil_div(strips, task_strips), task_strips=task_strips, store=store, **arguments
    )
