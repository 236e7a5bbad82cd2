"""The linear map, embeddings, labels, dropout and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import oarlock
from oarlock import Tensor, where
from oarlock.extension.ops import (
    DTypeLike,
    Size,
    as_shape,
    draw_words,
    find_op,
    in_float32,
    named,
    require_choice,
)
from oarlock.extension.programs import by_mode

_LINEAR, _ONE_HOT, _EMBEDDING, _GATHER = map(find_op, ("linear", "one_hot", "embedding", "gather"))
_DROPOUT = find_op("oarlock.dropout")


@named
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`, over the last axis of `x`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"linear takes a Tensor, not {type(x).__name__}; use oarlock.to_tensor")
    if bias is None:
        return oarlock.matmul(x, weight)
    if x.ndim == 1:
        return _LINEAR(x.unsqueeze(0), weight, bias).squeeze(0)
    return _LINEAR(x, weight, bias)


@named
def one_hot(x: Tensor, num_classes: Size = -1) -> Tensor:
    """float32 rows with a 1 at each label. A label out of range is an error. -1 fits the largest."""
    fits = isinstance(num_classes, int) and num_classes == -1
    return _ONE_HOT(x, classes=int(x.max()) + 1 if fits else as_shape(num_classes)[0]).astype("float32")


@named
@in_float32(like="multiply")
def label_smooth(label: Tensor, prior_dist: Tensor | None = None, epsilon: float = 0.1) -> Tensor:
    """`label` with a share `epsilon` of it given to `prior_dist`; evenly to all classes by default."""
    prior = oarlock.ones([], label.dtype) / label.shape[-1] if prior_dist is None else prior_dist
    return label * (1 - epsilon) + prior * epsilon


@named
def sequence_mask(x: Tensor, maxlen: Size | None = None, dtype: DTypeLike = "int64") -> Tensor:
    """For each length in `x`, that many ones and then zeros; as many as the longest by default."""
    positions = oarlock.arange(x.max() if maxlen is None else maxlen)
    return (positions < x.astype("int64").unsqueeze(-1)).astype(dtype)


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx is {padding_idx}, but the table has {rows} rows")
    return None if padding_idx is None else int(padding_idx) % rows


@named
def embedding(
    x: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    sparse: bool = False,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """The rows of `weight` for the ids `x`. An id out of range is an error.

    `padding_idx` gives zeros and gets no gradient. With `sparse`, the gradient is a `RowSparseTensor`.
    """
    require_choice("max_norm", max_norm, None)
    require_choice("norm_type", norm_type, 2.0)
    require_choice("scale_grad_by_freq", scale_grad_by_freq, False)
    return _EMBEDDING(weight, x, padding=padding_row(padding_idx, len(weight)), sparse=bool(sparse))


def check_dropout(p: float, mode: str) -> None:
    require_choice("mode", mode, "upscale_in_train", "downscale_in_infer")
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout's p must be from 0 to 1, but it is {p}")


@named
def dropout(
    x: Tensor,
    p: float = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
) -> Tensor:
    """In training, zeros in place of a share `p` of the elements.

    Args:
        x: The input.
        p: The chance of a zero.
        axis: The axes along which the choice varies; all of them by default.
        training: If false, nothing is dropped.
        inplace: Must be false.
        mode: "upscale_in_train" divides by `1 - p` in training; "downscale_in_infer" multiplies otherwise.
    """
    check_dropout(p, mode)
    require_choice("inplace", inplace, False)
    upscales = mode == "upscale_in_train"

    def dropped() -> Tensor:
        shape = list(x.spec.shape)
        if axis is not None:
            varied = [range(x.ndim)[one] for one in ([axis] if isinstance(axis, int) else axis)]
            shape = [size if one in varied else 1 for one, size in enumerate(shape)]
        if p == 1:
            return where(oarlock.full([], False), x, 0)
        values = x * 1.0 if upscales and not x.is_floating_point() else x
        return _DROPOUT(
            values, *draw_words(tuple(shape)), p=float(p), scale=1 / (1 - float(p)) if upscales else 1.0
        )

    def kept() -> Tensor:
        return x if upscales or not p else x * (1 - p)

    return by_mode(dropped, kept) if training and p else kept()


@named
def dropout2d(x: Tensor, p: float = 0.5, training: bool = True, data_format: str = "NCHW") -> Tensor:
    """`dropout` of whole channels."""
    require_choice("data_format", data_format, "NCHW", "NHWC")
    if x.ndim != 4:
        raise ValueError(f"dropout2d takes an input with four axes, but its shape is {x.shape}")
    return dropout(x, p, [0, data_format.index("C")], training)


@named
def pad(
    x: Tensor,
    pad: Sequence[Any],
    mode: str = "constant",
    value: float = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
) -> Tensor:
    """`x` with more elements before and after it along some axes.

    Args:
        x: The input.
        pad: Pairs of counts. For "constant" there may be a pair for every axis, from the first on.
            Otherwise they are for the spatial axes, from the last backwards.
        mode: "constant", "reflect", "replicate" or "circular".
        value: The constant.
        data_format: Such as "NCHW", the default, or "NHWC".
        pad_from_left_axis: If false, a pair for every axis starts at the last.
    """
    require_choice("mode", mode, "constant", "reflect", "replicate", "circular")
    require_choice("data_format", data_format, None, "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")
    if any(isinstance(count, int) and count < 0 for count in pad):
        raise ValueError(f"pad takes no negative counts, but got {list(pad)}; to cut, use slices")
    counts = list(as_shape(pad))
    pairs = list(zip(counts[::2], counts[1::2], strict=False))
    last = x.ndim - 1 - (len(pairs) < x.ndim and (data_format or "").endswith("C"))
    if len(counts) % 2 or len(pairs) > x.ndim:
        raise ValueError(f"pad must hold pairs of counts for a tensor of shape {x.shape}, but it is {counts}")
    from_first = mode == "constant" and len(pairs) == x.ndim and pad_from_left_axis
    axes = range(x.ndim) if from_first else range(last, -1, -1)
    steps = [(axis, *pair) for axis, pair in zip(axes, pairs, strict=False) if pair != (0, 0)]
    sums = mode != "constant" and len(steps) > 1 and not x.stop_gradient  # its gradient, axis by axis
    return (_all_padded_wide if sums else _all_padded)(x, steps, mode, value) if steps else x.clone()


def _all_padded(x: Tensor, steps: Sequence[tuple[int, Size, Size]], mode: str, value: float) -> Tensor:
    for axis, before, after in steps:
        x = _padded(x, axis, before, after, mode, value)
    return x


_all_padded_wide = in_float32(like="gather")(_all_padded)


def _padded(x: Tensor, axis: int, before: Size, after: Size, mode: str, value: float) -> Tensor:
    shape = x.spec.shape
    if mode == "constant":
        first, last = (
            oarlock.full([*shape[:axis], n, *shape[axis + 1 :]], value, x.dtype) for n in (before, after)
        )
        return oarlock.concat([first, x, last], axis)
    end = shape[axis] - 1
    positions = oarlock.arange(-before, shape[axis] + after)
    if mode == "reflect":
        positions = where(positions > end, 2 * end - positions, positions.abs())
    else:
        positions = positions.clip(0, end) if mode == "replicate" else positions % shape[axis]
    return _GATHER(
        x, positions, axis=axis, wraps=False, problem="padding must be smaller than what it reflects"
    )
