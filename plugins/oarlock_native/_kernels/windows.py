"""Preparing images, `[batch, height, breadth, channels]`, for a product to read their windows."""

from __future__ import annotations

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import I64
from oarlock_native._kernels.panels import read_square, transposed, write_square, zero_if_finite
from oarlock_native._kernels.transposition import copy_words


@kernel
def pad_images(k: KernelBuilder) -> None:
    """Lines of zeros, with the source's from the line `top` and the word `left` on."""
    height, padded_height, top, words, padded_words = k.sizes("height padded_height top words padded_words")
    with k.loop(*k.share(k.size("images") * padded_height)) as line:
        target, down = k.buffer("result") + line * padded_words, line % padded_height - top
        for column, count in k.vectors(0, padded_words, k.lanes):
            (target + column).store(k.vector(0), count)
        with k.when((down >= 0) & (down < height)):
            source = k.buffer("source") + (line // padded_height * height + down) * words
            copy_words(k, source, target + k.size("left"), words)


@kernel
def require_finite(k: KernelBuilder) -> None:
    """Declines NaN and infinity among the `count` elements of `source`."""
    unusual = k.variable(k.vector(0))
    for index, count in k.vectors(*k.share(k.size("count")), k.lanes):
        unusual.set(unusual.get() + zero_if_finite([(k.buffer("source") + index).load(k.lanes, count)]))
    k.decline_if(unusual.get().compare("!=", 0).any())


@kernel
def pack_windows(k: KernelBuilder) -> None:
    """Windows as the sparse product's panels, `[panel][depth][width]`. NaN and infinity are declined.

    A window has `depth` levels at `row_offsets[row] + level_offsets[level]`, neighbours in runs of `run`.
    """
    source, packed = k.buffer("source"), k.buffer("packed")
    row_offsets, level_offsets = k.buffer("row_offsets", I64), k.buffer("level_offsets", I64)
    rows, depth, run, width, padded_depth = k.sizes("rows depth run width padded_depth")
    runs, unusual = depth // run, k.variable(k.vector(0))
    with k.loop(*k.share((rows + width - 1) // width * runs)) as unit:
        first_row, front = unit // runs * width, unit % runs * run
        panel, start = packed + first_row * padded_depth, source + (level_offsets + front).load()
        with k.when(front.compare("==", 0)), k.loop(depth * width, padded_depth * width, k.lanes) as index:
            (panel + index).store(k.vector(0))
        with k.loop(0, width, k.lanes) as column, k.loop(0, run, k.lanes) as level:
            offsets, corner = row_offsets + (first_row + column), panel + ((front + level) * width + column)
            square = read_square(
                k, lambda n: start + ((offsets + n).load() + level), rows - first_row - column, run - level
            )
            unusual.set(unusual.get() + zero_if_finite(square))
            write_square(k, transposed(square), lambda n: corner + width * n, run - level, width - column)
    k.decline_if(unusual.get().compare("!=", 0).any())
