"""Resizing images, sequences and volumes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oarlock import Tensor
from oarlock.extension.ops import (
    Resampling,
    ResizedAxis,
    Shape,
    Size,
    as_shape,
    named,
    require_choice,
    resize,
    scaled_size,
)
from oarlock.nn.functional._pooling import adaptive_avg_pool1d, adaptive_avg_pool2d

_FORMATS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
_RANKS = {
    "nearest": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
    "area": (1, 2),
}


def _for_each_axis(argument: str, given: Any, rank: int) -> list[Any]:
    listed = list(given) if isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0 else [given] * rank
    if len(listed) != rank:
        raise ValueError(
            f"{argument} must be one number or {rank}, for the spatial axes, but it is {given!r}"
        )
    return listed


def _sizes_and_scales(
    lengths: Shape, size: Any, scale_factor: Any, recomputes: bool
) -> tuple[Shape, list[tuple[Any, Size]]]:
    if (size is None) == (scale_factor is None) or (recomputes and size is not None):
        raise ValueError("interpolate needs either size, or scale_factor and perhaps recompute_scale_factor")
    if size is not None:
        sizes = as_shape(_for_each_axis("size", size, len(lengths)))
    else:
        factors = [float(one) for one in _for_each_axis("scale_factor", scale_factor, len(lengths))]
        sizes = tuple(scaled_size(*pair, "float64") for pair in zip(lengths, factors, strict=True))
    if 0 in sizes:
        raise ValueError(
            f"interpolating {list(lengths)} would give the sizes {list(sizes)}; ask for at least 1"
        )
    if size is None and not recomputes:
        return sizes, [(factor, 1) for factor in factors]
    return sizes, list(zip(sizes, lengths, strict=True))


def _method(mode: str, align_corners: bool, align_mode: int, antialias: bool) -> Resampling:
    kind = "cubic" if mode == "bicubic" else "linear"
    if mode == "nearest":
        return Resampling("floor", "paddle_asymmetric")
    if antialias:
        return Resampling(kind, "paddle_half_pixel" if align_corners else "half_pixel", -0.5, True, True)
    if align_corners:
        return Resampling(kind, "align_corners")
    if mode == "bicubic":
        return Resampling(kind, "paddle_half_pixel")
    if align_mode:
        return Resampling(kind, "asymmetric")
    return Resampling(kind, "pytorch_half_pixel" if mode == "bilinear" else "half_pixel")


@named
def interpolate(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`x` with new sizes along its one, two or three spatial axes.

    Args:
        x: The input, with batch and channels.
        size: The new sizes, which may be another tensor's free ones.
        scale_factor: In place of `size`: one factor, or one for each axis. The sizes are rounded down.
        mode: "nearest", "linear", "bilinear", "trilinear", "bicubic" or "area".
        align_corners: Whether the centres of the first and last pixels stay in place.
        align_mode: For the linear modes: 0 lines up the pixels' centres, and 1 their starts.
        data_format: Such as "NCHW", the default, or "NHWC".
        recompute_scale_factor: Whether to sample by the ratio of the rounded sizes, and not by the factor.
        antialias: Whether "bilinear" and "bicubic" average over more pixels as the image shrinks.
    """
    mode, rank = mode.lower(), x.ndim - 2
    require_choice("mode", mode, *_RANKS)
    require_choice("align_mode", align_mode, 0, 1)
    if rank not in _RANKS[mode]:
        ranks = " or ".join(str(one + 2) for one in _RANKS[mode])
        raise ValueError(f"mode={mode!r} needs a tensor of {ranks} axes, but its shape is {x.shape}")
    if align_corners and mode == "nearest":
        raise ValueError("align_corners is for the linear and cubic modes, not for 'nearest'")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"antialias is for 'bilinear' and 'bicubic', not for {mode!r}")
    data_format = (data_format or _FORMATS[rank][0]).upper()
    require_choice("data_format", data_format, *_FORMATS[rank])
    first = 1 if data_format.endswith("C") else 2
    lengths = x.spec.shape[first : first + rank]
    sizes, scales = _sizes_and_scales(lengths, size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        pool: Any = adaptive_avg_pool1d if rank == 1 else adaptive_avg_pool2d
        pooled: Tensor = pool(x if first == 2 else x.moveaxis(-1, 1), sizes)
        return pooled if first == 2 else pooled.moveaxis(1, -1)
    if antialias and align_corners:  # Paddle then takes the corners' scale, and still samples at centres
        scales = [(new - 1, old - 1) for new, old in zip(sizes, lengths, strict=True)]
    axes = [ResizedAxis(first + at, sizes[at], scales[at]) for at in range(rank)]
    return resize(x, axes, _method(mode, align_corners, align_mode, antialias))


@named
def upsample(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
) -> Tensor:
    """See `interpolate`."""
    return interpolate(x, size, scale_factor, mode, align_corners, align_mode, data_format)
