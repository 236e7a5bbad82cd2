"""The n:m product for many rows, where the time goes to arithmetic.

The lanes are rows of the batch. The activations come transposed, in panels of a few vectors, so a kept weight
multiplies the one line of the panel that its position names. Pruned weights cost nothing at all.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import I32, I64
from oarlock_native._kernels.panels import transposed, write_square

if TYPE_CHECKING:
    from oarlock_native._kernels.sparse_layout import Layout

_SUMS_IN_FLIGHT = 8  # enough independent sums to hide the latency of a multiply-add
_BLOCK_BYTES = 16 << 10  # the part of a panel that stays in the first-level cache while all columns use it


@kernel
def sparse_many_rows(k: KernelBuilder, layout: Layout, panel_vectors: int) -> None:
    """`result = left @ packed + bias`, with `left` from `pack_panels`.

    Each task has one panel and `task_strips` strips, whose sums it keeps transposed in its scratch memory.
    """
    left, packed, result = k.buffer("left"), k.buffer("packed"), k.buffer("result")
    bias, bias_count = k.buffer("bias"), k.size("bias_count")
    rows, columns, chunks, padded_depth = (
        k.size(name) for name in ("rows", "columns", "chunks", "padded_depth")
    )
    task_strips = k.size("task_strips")
    lanes, width = k.lanes, panel_vectors * k.lanes
    chunk_size = layout.vectors * lanes
    tile_columns = next((n for n in (1, 2, 4) if n * panel_vectors >= _SUMS_IN_FLIGHT), min(8, lanes))
    block_chunks = max(1, _BLOCK_BYTES // (4 * width * layout.depth))

    strip_count = (columns + (lanes - 1)) // lanes
    column_tasks = (strip_count + task_strips - 1) // task_strips
    number = k.task // column_tasks
    top, first_strip = number * width, k.task % column_tasks * task_strips
    strips = (strip_count - first_strip).at_most(task_strips)
    panel = left + number * width * padded_depth

    # The sums start from the bias, as the dense kernel's do, so that both round alike.
    with k.loop(0, strips * lanes) as own_column:
        index = first_strip * lanes + own_column
        offset = (bias + index).load(lanes, (bias_count - index).at_most(1)).shuffle([0] * lanes)
        for n in range(panel_vectors):
            (k.scratch + (own_column * width + n * lanes)).store(offset)

    with k.loop(0, chunks, block_chunks) as front, k.loop(0, strips) as strip:
        weights = packed + (first_strip + strip) * chunks * chunk_size
        with k.loop(0, lanes, tile_columns) as lane:
            home = k.scratch + (strip * lanes + lane) * width
            tile = [k.variable((home + n * lanes).load(lanes)) for n in range(tile_columns * panel_vectors)]
            with k.loop(front, (front + block_chunks).at_most(chunks)) as chunk:
                # Strips are far apart, so ask for the next one's chunk; each tile asks for its part of it.
                ahead = weights + ((chunks + chunk) * chunk_size + lane * layout.vectors)
                for part in range(0, tile_columns * layout.vectors, 16):
                    (ahead + part).prefetch()
                lines = panel + chunk * (layout.depth * width)
                own = [weights + (chunk * chunk_size + lane + column) for column in range(tile_columns)]
                words = [one.of(I32).load().convert(I64) for one in own]
                for slot in range(layout.slots):
                    for column in range(tile_columns):
                        position = (words[column] >> slot * layout.bits) & (1 << layout.bits) - 1
                        line = lines + position * width + slot // layout.keep * layout.m * width
                        weight = (own[column] + (slot + 1) * lanes).load().splat(lanes)
                        for n in range(panel_vectors):
                            total = tile[column * panel_vectors + n]
                            total.set((line + n * lanes).load(lanes).times_plus(weight, total.get()))
            for n, total in enumerate(tile):
                (home + n * lanes).store(total.get())

    height = (rows - top).at_most(width)
    with k.loop(0, height, lanes) as row, k.loop(0, strips) as strip:
        start = (first_strip + strip) * lanes
        square = transposed(
            [(k.scratch + ((strip * lanes + n) * width + row)).load(lanes) for n in range(lanes)]
        )
        corner = result + ((top + row) * columns + start)
        write_square(k, square, lambda n: corner + columns * n, height - row, columns - start)
    top += k.size("first_row")
    k.delegate(
        "epilogue", top, top + height, first_strip * lanes, ((first_strip + strips) * lanes).at_most(columns)
    )
