"""Max pooling of `[batch, height, width, channels]`, and its gradient. The lanes are channels."""

from __future__ import annotations

import itertools
import math
from contextlib import contextmanager
from typing import TYPE_CHECKING

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import BOOL, F32, constant
from oarlock_native._kernels.maths import maximum
from oarlock_native._kernels.narrow import as_stored, element_of, widened

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._codegen.expressions import Expr

Window = tuple[int, int]


@contextmanager
def _taps(f: KernelBuilder, image: Expr, down: Expr, across: Expr) -> Iterator[tuple[Expr, Expr]]:
    """A loop over one window: whether each place is inside the image, and the offset of its pixel."""
    (height, width, channels), windows = f.sizes("height width channels"), f.sizes("window0 window1")
    strides, gaps, pads = (f.sizes(f"{name}0 {name}1") for name in ("stride", "dilation", "padding"))
    top, left = down * strides[0] - pads[0], across * strides[1] - pads[1]
    with f.loop(top, top + windows[0] * gaps[0], gaps[0]) as y:
        line, line_inside = (image * height + y) * width, (y >= 0) & (y < height)
        with f.loop(left, left + windows[1] * gaps[1], gaps[1]) as x:
            yield line_inside & (x >= 0) & (x < width), (line + x) * channels


def _channel_runs(f: KernelBuilder, channels: Expr) -> Iterator[tuple[Expr, int, Expr | None]]:
    """Loops over wide vectors and then narrower ones, since a mask over several registers is slow."""
    start = f.number(0)
    for width in (4 * f.lanes, 2 * f.lanes):
        with f.loop(start, stop := channels & -width, width) as channel:
            yield channel, width, None
        start = stop
    for channel, count in f.vectors(start, channels, f.lanes):
        yield channel, f.lanes, count


def _tile(f: KernelBuilder, image: Expr, down: Expr, across: Expr, window: Window) -> list[Expr]:
    """The offsets of a window's pixels, where windows lie side by side inside the image."""
    height, width, channels = f.sizes("height width channels")
    corner = (image * height + down * window[0]) * width + across * window[1]
    return [(corner + width * y + x) * channels for y, x in itertools.product(*map(range, window))]


@kernel
def max_pool(f: KernelBuilder, dtype: str, tile: Window | None) -> None:
    """With a `tile`, that is the window and the stride, and there is no padding."""
    source, result = (f.buffer(name, element_of(dtype)) for name in ("source", "result"))
    images, down, across, channels = f.sizes("images down across channels")
    with f.loop(*f.task_range(images * down)) as line:
        image, y = line // down, line % down
        with f.loop(0, across) as x:
            for channel, width, count in _channel_runs(f, channels):
                largest = f.variable(constant(f.code, F32, -math.inf, width))
                for pixel in _tile(f, image, y, x, tile) if tile else _inner_taps(f, image, y, x):
                    values = widened((source + (pixel + channel)).load(width, count), dtype)
                    largest.set(maximum(largest.get(), values))
                place = result + ((line * across + x) * channels + channel)
                place.store(as_stored(largest.get(), dtype), count)
        f.delegate("epilogue", line * across, (line + 1) * across, f.number(0), channels)


def _inner_taps(f: KernelBuilder, image: Expr, down: Expr, across: Expr) -> Iterator[Expr]:
    with _taps(f, image, down, across) as (inside, pixel), f.when(inside):
        yield pixel


@kernel
def tiled_pool_gradient(f: KernelBuilder, dtype: str, tile: Window) -> None:
    """As `max_pool_gradient`, where no pixel is in two windows, so each is written once."""
    source, pooled, grad, result = (
        f.buffer(n, element_of(dtype)) for n in ("source", "pooled", "grad", "result")
    )
    images, down, across, height, width, channels = f.sizes("images down across height width channels")
    lines = down.max(1)
    with f.loop(*f.task_range(images * lines)) as line:
        image, y = line // lines, line % lines
        top = (image * height + y * tile[0]) * width
        bottom = (y + 1 < lines).select(top + width * tile[0], (image + 1) * height * width)
        with f.when((across * tile[1] < width) | (bottom > top + width * tile[0]) | (down < 1)):
            for index, count in f.vectors(top * channels, bottom * channels, f.lanes):  # pixels in no window
                (result + index).store(as_stored(f.vector(0), dtype), count)
        with f.loop(0, across * down.min(1)) as x:
            pixels = _tile(f, image, y, x, tile)
            for channel, count in f.vectors(0, channels, f.lanes):
                own = (line * across + x) * channels + channel
                largest, share = (widened((one + own).load(f.lanes, count), dtype) for one in (pooled, grad))
                waiting, nothing = f.vector(1, BOOL), share * 0  # so that NaN spreads as on the backend
                for pixel in pixels:
                    values = widened((source + (pixel + channel)).load(f.lanes, count), dtype)
                    wins = largest.compare("==", values) & waiting
                    waiting = waiting.compare("!=", wins)
                    (result + (pixel + channel)).store(
                        as_stored(wins.select(share, nothing) + 0, dtype), count
                    )
        f.delegate("epilogue", top, bottom, f.number(0), channels)


@kernel
def max_pool_gradient(f: KernelBuilder) -> None:
    """The first place in each window that has the `pooled` value gets its `grad`."""
    source, pooled, grad, result = map(f.buffer, ("source", "pooled", "grad", "result"))
    images, down, across, channels = f.sizes("images down across channels")
    pixels = f.size("height") * f.size("width")
    with f.loop(*f.task_range(images)) as image:
        for index, count in f.vectors(image * pixels * channels, (image + 1) * pixels * channels, f.lanes):
            (result + index).store(f.vector(0), count)
        with f.loop(0, down) as y, f.loop(0, across) as x:
            for channel, count in f.vectors(0, channels, f.lanes):
                own = ((image * down + y) * across + x) * channels + channel
                largest, share = ((buffer + own).load(f.lanes, count) for buffer in (pooled, grad))
                waiting = f.variable(f.vector(1, BOOL))
                with _taps(f, image, y, x) as (within, pixel):
                    for inside in f.either(within):
                        values = (source + (pixel + channel)).load(f.lanes, count) if inside else -math.inf
                        wins = largest.compare("==", values) & waiting.get()
                        waiting.set(waiting.get().compare("!=", wins))
                        if inside:
                            total = result + (pixel + channel)
                            # A product, as in the backend's kernel, so that NaN spreads alike.
                            total.store(
                                share.fma(wins.select(f.vector(1), 0), total.load(f.lanes, count)),
                                count,
                            )
        f.delegate("epilogue", image * pixels, (image + 1) * pixels, f.number(0), channels)
