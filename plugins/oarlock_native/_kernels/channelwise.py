"""The product of a depthwise convolution, in which each channel meets only its own weights."""

from __future__ import annotations

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import F32, I64, constant

TILE_ROWS = 4


@kernel
def channelwise_product(k: KernelBuilder) -> None:
    """`result[row]` is the sum over levels of `left[row, level] * right[level]`, for each of `stacks`.

    Each of those is a line of `columns`. The left ones are at `row_offsets[row] + level_offsets[level]`.
    """
    (rows, depth, columns), width = k.sizes("rows depth columns"), 2 * k.lanes
    row_offsets, level_offsets = k.buffer("row_offsets", I64), k.buffer("level_offsets", I64)
    tiles = (rows + (TILE_ROWS - 1)) // TILE_ROWS
    with k.loop(*k.share(k.size("stacks") * tiles)) as unit:
        stack, top = unit // tiles, unit % tiles * TILE_ROWS
        left, right = (
            k.buffer("left") + stack * k.size("left_step"),
            k.buffer("right") + stack * depth * columns,
        )
        tile_row = [(top + n).at_most(rows - 1) for n in range(TILE_ROWS)]  # the last tile repeats a row
        lines = [left + (row_offsets + row).load() for row in tile_row]
        for column, count in k.vectors(0, columns, width):
            sums = [k.variable(constant(k.code, F32, 0, width)) for _ in lines]
            with k.loop(0, depth) as level:
                offset = (level_offsets + level).load() + column
                factors = (right + (level * columns + column)).load(width, count)
                for total, line in zip(sums, lines, strict=True):
                    total.set((line + offset).load(width, count).times_plus(factors, total.get()))
            for total, row in zip(sums, tile_row, strict=True):
                (k.buffer("result") + ((stack * rows + row) * columns + column)).store(total.get(), count)
        k.delegate("epilogue", stack * rows + top, stack * rows + tile_row[-1] + 1, k.number(0), columns)
