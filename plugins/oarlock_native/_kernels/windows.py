"""A convolution's windows, cut straight into the panels that the products stream."""

from __future__ import annotations

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import BOOL, I32, lane_numbers
from oarlock_native._kernels.panels import is_not_finite


@kernel
def pack_windows(k: KernelBuilder, *, finite_only: bool) -> None:
    """`[image][panel][depth][width]`, where the lanes are positions of the result.

    A channel at a place in the window is at the depth `channel * channel_step + place * place_step`. With
    `finite_only`, NaN and infinity are declined.
    """
    source, packed = k.buffer("source"), k.buffer("packed")
    images, channels, height, breadth = (k.size(name) for name in ("images", "channels", "height", "breadth"))
    positions, across, places, window_across = (
        k.size(name) for name in ("positions", "across", "places", "window_across")
    )
    width, padded_depth = k.size("width"), k.size("padded_depth")
    channel_step, place_step = k.size("channel_step"), k.size("place_step")
    stride, dilation, padding = (
        [k.size(f"{name}{axis}") for axis in (0, 1)] for name in ("stride", "dilation", "padding")
    )
    panels, lanes = (positions + width - 1) // width, lane_numbers(k.code, I32, k.lanes)
    unusual = k.variable(k.vector(0, BOOL))

    with k.loop(*k.share(images * panels)) as unit:
        image = source + unit // panels * channels * height * breadth
        panel = packed + unit * padded_depth * width
        with k.loop(channels * places * width, padded_depth * width, k.lanes) as index:
            (panel + index).store(k.vector(0))
        with k.loop(0, width, k.lanes) as column:
            position = lanes + (unit % panels * width + column).convert(I32)
            result_row = position // across.convert(I32)
            corner = [result_row, position - result_row * across.convert(I32)]
            with k.loop(0, places) as place:
                down, right = (
                    corner[axis] * stride[axis].convert(I32)
                    + (step * dilation[axis] - padding[axis]).convert(I32)
                    for axis, step in enumerate((place // window_across, place % window_across))
                )
                inside = (position < positions.convert(I32)) & (down >= 0) & (right >= 0)
                inside &= (down < height.convert(I32)) & (right < breadth.convert(I32))
                offsets = down * breadth.convert(I32) + right
                target = panel + (place * place_step * width + column)
                # At stride 1 the lanes are mostly neighbours, and a load is much quicker than a gather.
                for scattered in k.either((inside & offsets.compare("!=", lanes + offsets.lane(0))).any()):
                    with k.loop(0, channels) as channel:
                        plane = image + channel * height * breadth
                        values = (
                            plane.gather(offsets, inside)
                            if scattered
                            else (plane + offsets.lane(0)).load_where(inside)
                        )
                        (target + channel * channel_step * width).store(values)
                        if finite_only:
                            unusual.set(unusual.get() | is_not_finite(values))
    k.decline_if(unusual.get().any())
