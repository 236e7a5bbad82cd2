"""The n:m product for many rows, where the time goes to arithmetic.

The lanes are rows of the batch. The activations come transposed, in panels of a few vectors, so a kept weight
multiplies the one line of the panel that its position names. Pruned weights cost nothing at all.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, Variable, kernel
from oarlock_native._expressions import F32, F64, I8, I32, I64
from oarlock_native._kernels.panels import transposed, write_square

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._expressions import Expr, Pointer
    from oarlock_native._kernels.sparse_layout import Layout

# The part of a panel, and the most of a strip, that stay in the first-level cache while they are used.
_BLOCK_BYTES, _BLOCK_CHUNKS = 16 << 10, 4
_UNROLLED = 32  # multiply-adds in the innermost loop


def panel_width(lanes: int, vectors: int) -> int:
    """A power of two, so that a position becomes an offset by a shift alone."""
    return lanes << (vectors - 1).bit_length()


@kernel
def sparse_many_rows(k: KernelBuilder, layout: Layout, vectors: int) -> None:
    """`left @ packed + bias`, with `left` in panels whose first `vectors` hold rows.

    Each task has one panel and `task_strips` strips. It keeps their sums transposed in its scratch memory,
    and then hands them to `store`.
    """
    left, packed, bias = map(k.buffer, ("left", "packed", "bias"))
    columns, chunks, padded_depth, task_strips = k.sizes("columns chunks padded_depth task_strips")
    lanes, width = k.lanes, panel_width(k.lanes, vectors)
    chunk_size = layout.vectors * lanes
    tile_columns = next(n for n in (8, 4, 2, 1) if n <= lanes and n * vectors <= k.target.registers * 3 // 4)
    block_chunks = min(max(1, _BLOCK_BYTES // (4 * width * layout.depth)), _BLOCK_CHUNKS)

    strip_count = (columns + (lanes - 1)) // lanes
    column_tasks = (strip_count + task_strips - 1) // task_strips
    top, first_strip = k.task // column_tasks * width, k.task % column_tasks * task_strips
    strips, panel = (strip_count - first_strip).at_most(task_strips), left + top * padded_depth

    # The sums start from the bias, as the dense kernel's do, so that both round alike.
    with k.loop(0, strips * lanes) as own_column:
        index = first_strip * lanes + own_column
        offset = (bias + index).load(lanes, (k.size("bias_count") - index).at_most(1)).shuffle([0] * lanes)
        for n in range(vectors):
            (k.scratch + (own_column * width + n * lanes)).store(offset)

    with k.loop(0, chunks, block_chunks) as front, k.loop(0, strips) as strip:
        weights = packed + (first_strip + strip) * chunks * chunk_size
        # Strips are far apart, so ask for what comes next; each tile asks for its part of that.
        onward = (strip + 1 < strips).choose(chunks, -strip * chunks + block_chunks) * chunk_size
        with k.loop(0, lanes, tile_columns) as lane:
            homes = [
                [
                    k.scratch + ((strip * lanes + lane) * width + (column * width + n * lanes))
                    for n in range(vectors)
                ]
                for column in range(tile_columns)
            ]
            tile = [[k.variable(home.load(lanes)) for home in line] for line in homes]
            with k.loop(front, (front + block_chunks).at_most(chunks)) as chunk:
                own = weights + chunk * chunk_size
                for part in range(0, tile_columns * layout.vectors, 16):
                    (own + (onward + lane * layout.vectors) + part).prefetch()
                _add_chunk(k, layout, tile, own + lane, panel + chunk * (layout.depth * width), width)
            for sums, line in zip(tile, homes, strict=True):
                for total, home in zip(sums, line, strict=True):
                    home.store(total.get())
    k.delegate("store", top, first_strip * lanes, ((first_strip + strips) * lanes).at_most(columns))


def _add_chunk(
    k: KernelBuilder, layout: Layout, tile: list[list[Variable]], own: Pointer, lines: Pointer, width: int
) -> None:
    """A kept weight costs a rotation, a mask and an addition beside its loads and multiply-adds."""
    fitting = _UNROLLED // (layout.keep * len(tile) * len(tile[0]))
    groups = max(
        n for n in range(1, layout.groups + 1) if n == 1 or (n <= fitting and layout.groups % n == 0)
    )
    shift = (4 * width).bit_length() - 1
    words = [k.variable((own + column).of(I32).load()) for column in range(len(tile))]
    with k.loop(0, layout.groups, groups) as group:
        weights, start = (
            (own + group * (layout.keep * k.lanes)).opaque(),
            (lines + group * (layout.m * width)).opaque(),
        )
        for slot in range(groups * layout.keep):
            factors = _each_repeated(k, weights + (slot + 1) * k.lanes, len(tile))
            for word, sums, weight in zip(words, tile, factors, strict=True):
                offset = (
                    word.get().rotated(slot * layout.bits - shift).opaque() & (1 << layout.bits) - 1 << shift
                )
                line = (start.of(I8) + offset.unsigned(I64)).of(start.element)
                if len(sums) > 1:  # on Intel, an address of two registers makes each multiply-add two steps
                    line = line.opaque()
                for n, total in enumerate(sums):
                    values = (line + (slot // layout.keep * layout.m * width + n * k.lanes)).load(k.lanes)
                    total.set(values.times_plus(weight, total.get()))
        for word in words:
            word.set(word.get().rotated(groups * layout.keep * layout.bits))


def _each_repeated(k: KernelBuilder, numbers: Pointer, count: int) -> Iterator[Expr]:
    """A vector for each. Loads are the limit, and with eight lanes shuffles are spare, so a few share one."""
    together = min(count, 4) if k.lanes == 8 else 1
    for first in range(0, count, together):
        if together == 1:
            yield (numbers + first).load().splat(k.lanes)
            continue
        pairs = (numbers + first).of(F64).load(together // 2)
        loaded = pairs.shuffle([n % (together // 2) for n in range(4)]).reinterpret(F32).opaque()
        for own in range(together):
            yield loaded.shuffle([own] * 4 + [own + 4] * 4)


@kernel
def store_transposed(k: KernelBuilder) -> None:
    """Some columns of one panel's sums, from scratch memory into `result`, and on to `epilogue`."""
    (top, first, end), (rows, columns, width, first_row) = (
        k.handed(3),
        k.sizes("rows columns width first_row"),
    )
    height, result = (rows - top).at_most(width), k.buffer("result")
    with k.loop(0, height, k.lanes) as row:
        with k.loop(first, end, k.lanes) as column:
            sums, corner = (
                k.scratch + ((column - first) * width + row),
                result + ((top + row) * columns + column),
            )
            square = transposed([(sums + width * n).load(k.lanes) for n in range(k.lanes)])
            write_square(k, square, lambda n: corner + columns * n, height - row, end - column)
        done = first_row + top + row
        k.delegate("epilogue", done, done + (height - row).at_most(k.lanes), first, end)
