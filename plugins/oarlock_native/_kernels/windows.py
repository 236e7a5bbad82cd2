"""Preparing images, `[batch, height, width, channels]`, for a GEMM to read their windows."""

from __future__ import annotations

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import I64
from oarlock_native._kernels.panels import read_square, transposed, write_square, zero_if_finite
from oarlock_native._kernels.transposition import copy_elements

PADDED_AT_ONCE = 1024  # elements; tasks part within lines, since a sequence is one long line


@kernel
def pad_images(f: KernelBuilder) -> None:
    """Lines of zeros, with the source's from the line `top` and the element `left` on."""
    height, padded_height, top, length, padded_length = f.sizes(
        "height padded_height top length padded_length"
    )
    total, left = f.size("images") * padded_height * padded_length, f.size("left")
    shares = f.task_range((total + (PADDED_AT_ONCE - 1)) // PADDED_AT_ONCE)
    start, stop = ((share * PADDED_AT_ONCE).min(total) for share in shares)
    with f.loop(start // padded_length, (stop + padded_length - 1) // padded_length) as line:
        target, down = f.buffer("result") + line * padded_length, line % padded_height - top
        first, end = (start - line * padded_length).max(0), (stop - line * padded_length).min(padded_length)
        own_length = ((down >= 0) & (down < height)).select(length, 0)
        low, high = (edge.max(first).min(end) for edge in (left, left + own_length))
        for margin in ((first, low), (high, end)):
            for column, count in f.vectors(*margin, f.lanes):
                (target + column).store(f.vector(0), count)
        source = f.buffer("source") + ((line // padded_height * height + down) * length + low - left)
        copy_elements(f, source, target + low, high - low)


@kernel
def place_images(f: KernelBuilder, is_blank: bool) -> None:
    """`source`, or zeros, into larger images, where its images, lines and pixels have these strides."""
    (images, height, width, channels), strides = (
        f.sizes("images height width channels"),
        f.sizes("stride0 stride1 stride2"),
    )
    with f.loop(*f.task_range(images * height)) as line:
        start = f.buffer("result") + (line // height * strides[0] + line % height * strides[1])
        with f.loop(0, width) as x:
            pixel, source = start + x * strides[2], f.buffer("source") + (line * width + x) * channels
            for column, count in f.vectors(0, channels, f.lanes):
                (pixel + column).store(
                    f.vector(0) if is_blank else (source + column).load(f.lanes, count), count
                )


@kernel
def require_finite(f: KernelBuilder) -> None:
    """Declines NaN and infinity among the `count` elements of `source`."""
    unusual = f.variable(f.vector(0))
    for index, count in f.vectors(*f.task_range(f.size("count")), f.lanes):
        unusual.set(unusual.get() + zero_if_finite([(f.buffer("source") + index).load(f.lanes, count)]))
    f.decline_if(unusual.get().compare("!=", 0).any())


@kernel
def fill_grid(f: KernelBuilder) -> None:
    """`result[i, j, k] = start + i * step0 + j * step1 + k * step2`."""
    counts, steps = f.sizes("count0 count1 count2"), f.sizes("step0 step1 step2")
    with f.loop(*f.task_range(counts[0] * counts[1])) as line:
        start = f.size("start") + line // counts[1] * steps[0] + line % counts[1] * steps[1]
        with f.loop(0, counts[2]) as index:
            (f.buffer("result", I64) + (line * counts[2] + index)).store(start + index * steps[2])


@kernel
def pack_windows(f: KernelBuilder) -> None:
    """One run of one panel of windows, as the sparse GEMM's `pack_a`. NaN and infinity are declined.

    A window has K elements, at `row_offsets[row] + k_offsets[k]`, which are contiguous in runs of `run`.
    """
    (top, part, address), (M, K, run, width, padded_K) = f.caller_args(3), f.sizes("M K run width padded_K")
    k0, panel, unusual = part * run, f.scratch.at(address), f.variable(f.vector(0))
    start = f.buffer("source") + (f.buffer("k_offsets", I64) + k0).load()
    with f.when(k0.compare("==", 0)), f.loop(K * width, padded_K * width, f.lanes) as index:
        (panel + index).store(f.vector(0))
    with f.loop(0, width, f.lanes) as row, f.loop(0, run, f.lanes) as k:
        offsets, corner = f.buffer("row_offsets", I64) + (top + row), panel + ((k0 + k) * width + row)
        square = read_square(f, lambda n: start + ((offsets + n).load() + k), M - top - row, run - k)
        unusual.set(unusual.get() + zero_if_finite(square))
        write_square(f, transposed(square), lambda n: corner + width * n, run - k, width - row)
    f.decline_if(unusual.get().compare("!=", 0).any())
