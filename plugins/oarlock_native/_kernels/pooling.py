"""Max pooling of `[batch, height, breadth, channels]`, and its gradient. The lanes are channels."""

from __future__ import annotations

import math
from contextlib import contextmanager
from typing import TYPE_CHECKING

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import BOOL
from oarlock_native._kernels.maths import maximum

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._expressions import Expr


@contextmanager
def _taps(k: KernelBuilder, image: Expr, down: Expr, across: Expr) -> Iterator[tuple[Expr, Expr]]:
    """A loop over one window: whether each place is inside the image, and the offset of its pixel."""
    (height, breadth, channels), windows = k.sizes("height breadth channels"), k.sizes("window0 window1")
    strides, gaps, pads = (k.sizes(f"{name}0 {name}1") for name in ("stride", "dilation", "padding"))
    top, left = down * strides[0] - pads[0], across * strides[1] - pads[1]
    with k.loop(top, top + windows[0] * gaps[0], gaps[0]) as y:
        line, line_inside = (image * height + y) * breadth, (y >= 0) & (y < height)
        with k.loop(left, left + windows[1] * gaps[1], gaps[1]) as x:
            yield line_inside & (x >= 0) & (x < breadth), (line + x) * channels


@kernel
def max_pool(k: KernelBuilder) -> None:
    source, result = k.buffer("source"), k.buffer("result")
    images, down, across, channels = k.sizes("images down across channels")
    with k.loop(*k.share(images * down)) as line:
        image, y = line // down, line % down
        with k.loop(0, across) as x:
            for channel, count in k.vectors(0, channels, k.lanes):
                largest = k.variable(k.vector(-math.inf))
                with _taps(k, image, y, x) as (inside, pixel), k.when(inside):
                    largest.set(maximum(largest.get(), (source + (pixel + channel)).load(k.lanes, count)))
                (result + ((line * across + x) * channels + channel)).store(largest.get(), count)
        k.delegate("epilogue", line * across, (line + 1) * across, k.number(0), channels)


@kernel
def max_pool_gradient(k: KernelBuilder) -> None:
    """The first place in each window that has the `pooled` value gets its `grad`."""
    source, pooled, grad, result = map(k.buffer, ("source", "pooled", "grad", "result"))
    images, down, across, channels = k.sizes("images down across channels")
    pixels = k.size("height") * k.size("breadth")
    with k.loop(*k.share(images)) as image:
        for index, count in k.vectors(image * pixels * channels, (image + 1) * pixels * channels, k.lanes):
            (result + index).store(k.vector(0), count)
        with k.loop(0, down) as y, k.loop(0, across) as x:
            for channel, count in k.vectors(0, channels, k.lanes):
                own = ((image * down + y) * across + x) * channels + channel
                largest, share = ((buffer + own).load(k.lanes, count) for buffer in (pooled, grad))
                waiting = k.variable(k.vector(1, BOOL))
                with _taps(k, image, y, x) as (within, pixel):
                    for inside in k.either(within):
                        values = (source + (pixel + channel)).load(k.lanes, count) if inside else -math.inf
                        wins = largest.compare("==", values) & waiting.get()
                        waiting.set(waiting.get().compare("!=", wins))
                        if inside:
                            total = result + (pixel + channel)
                            # A product, as in the backend's kernel, so that NaN spreads alike.
                            total.store(
                                share.times_plus(wins.choose(k.vector(1), 0), total.load(k.lanes, count)),
                                count,
                            )
        k.delegate("epilogue", image * pixels, (image + 1) * pixels, k.number(0), channels)
