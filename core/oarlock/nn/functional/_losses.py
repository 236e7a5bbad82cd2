"""Losses. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import oarlock
from oarlock import Tensor, where
from oarlock.extension.ops import Size, find_op, in_float32, named, require_choice, widened
from oarlock.nn.functional._activations import log_one_plus_exp, log_softmax, relu, softmax
from oarlock.nn.functional._basic import label_smooth
from oarlock.nn.functional._normalisation import cosine_similarity

_ONE_HOT, _GATHER, _CROSS_ENTROPY = map(find_op, ("one_hot", "gather", "cross_entropy"))
_SQUARED_ERROR, _LOGISTIC_LOSS = map(find_op, ("oarlock.mean_squared_error", "oarlock.logistic_loss"))
_WIDE_FLOATS = (oarlock.float32, oarlock.float64)


def _alike(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Whether two shapes can be equal. Free sizes are compared when the program is fed."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    )


def _same_shape(input: Tensor, label: Tensor) -> Tensor:
    """Broadcasting `[n, 1]` against `[n]` would give a plausible but wrong loss."""
    if isinstance(label, Tensor) and label.spec.shape == input.spec.shape:
        return label
    if not _alike(input.shape, list(label.shape)):
        raise ValueError(f"the input has shape {input.shape}, but the label {list(label.shape)}; reshape one")
    return _held_to(label, input.spec.shape)


def _are_plain(input: Tensor, label: Tensor) -> bool:
    """Whether an op can take them as they are."""
    are_tensors = isinstance(input, Tensor) and isinstance(label, Tensor)
    return are_tensors and (spec := input.spec) == label.spec and spec.dtype in _WIDE_FLOATS


def _held_to(label: Tensor, shape: tuple[Size, ...]) -> Tensor:
    """A free size that is 1 would broadcast too."""
    if not isinstance(label, Tensor):
        return label
    return oarlock.extension.require_shape(label, shape, "the label does not have the size of the input")


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


@in_float32(like="square")
def square_error_cost(input: Tensor, label: Tensor) -> Tensor:
    """`(input - label) ** 2`, for each element."""
    return oarlock.square(input - _same_shape(input, label))


@named
@in_float32(like="sum")
def mse_loss(input: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """The squared error."""
    if reduction == "mean" and _are_plain(input, label):
        return _SQUARED_ERROR(input, label)
    return _reduced(oarlock.square(input - _same_shape(input, label)), reduction)


@named
@in_float32(like="sum")
def l1_loss(input: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    return _reduced(oarlock.abs(input - _same_shape(input, label)), reduction)


@named
@in_float32(like="sum")
def smooth_l1_loss(
    input: Tensor, label: Tensor, reduction: str = "mean", delta: float = 1.0, is_huber: bool = True
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond; over `delta` unless `is_huber`."""
    error = input - _same_shape(input, label)
    losses = where(error.abs() <= delta, error.square() * 0.5, (error.abs() - delta / 2) * delta)
    return _reduced(losses if is_huber else losses / delta, reduction)


@named
@in_float32(like="sum")
def margin_ranking_loss(
    input: Tensor, other: Tensor, label: Tensor, margin: float = 0.0, reduction: str = "mean"
) -> Tensor:
    """`max(0, margin - label * (input - other))`, for labels of 1 and -1."""
    return _reduced(relu((_same_shape(input, other) - input) * label + margin), reduction)


@named
@in_float32(like="sum")
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, label: Tensor, margin: float = 0, reduction: str = "mean"
) -> Tensor:
    """`1 - cosine` where the label is 1, and `max(0, cosine - margin)` where it is -1."""
    cosine = cosine_similarity(input1, _same_shape(input1, input2), -1)
    return _reduced(where(label == 1, 1 - cosine, where(label == -1, relu(cosine - margin), 0)), reduction)


@named
@in_float32(like="sum")
def triplet_margin_loss(
    input: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    epsilon: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """How far `negative` falls short of being `margin` further from `input` than `positive` is."""

    def distance(first: Tensor, second: Tensor) -> Tensor:
        return (first - _same_shape(first, second) + epsilon).norm(p, -1)

    far = distance(input, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return _reduced(relu(distance(input, positive) - far + margin), reduction)


@named
@in_float32(like="sum")
def sigmoid_focal_loss(
    logit: Tensor,
    label: Tensor,
    normalizer: Tensor | None = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
) -> Tensor:
    """`binary_cross_entropy_with_logits`, weighted down by `gamma` where the prediction is good already."""
    losses = binary_cross_entropy_with_logits(logit, label, reduction="none")
    missed = label + logit.sigmoid() * (1 - 2 * label)
    losses = losses * missed**gamma * (label * alpha + (1 - label) * (1 - alpha))
    return _reduced(losses if normalizer is None else losses / normalizer, reduction)


@named
@in_float32(like="sum")
def kl_div(input: Tensor, label: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`label * (log(label) - input)`, for log-probabilities `input`. `reduction` may also be "batchmean"."""
    _same_shape(input, label)
    if log_target:
        losses = label.exp() * (label - input)
    else:
        losses = where(label <= 0, 0, label * (where(label <= 0, 1, label).log() - input))
    return losses.sum() / input.shape[0] if reduction == "batchmean" else _reduced(losses, reduction)


@named
@in_float32(like="log")
def log_loss(input: Tensor, label: Tensor, epsilon: float = 1e-4) -> Tensor:
    """`-label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)`, for each element."""
    return -_same_shape(input, label) * (input + epsilon).log() - (1 - label) * (1 - input + epsilon).log()


def _bounded_log(x: Tensor) -> Tensor:
    """At least -100. Where `x` is 0 the gradient is 10¹², and not infinite."""
    return where(x == 0, x * 1e12 - 100, where(x == 0, 1, x).log().clip(-100))


@named
def binary_cross_entropy(
    input: Tensor, label: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """`-label * log(input) - (1 - label) * log(1 - input)`, for probabilities `input`."""
    return _binary_cross_entropy(widened(input), label, weight, reduction)  # and its result stays float32


@in_float32(like="sum")
def _binary_cross_entropy(input: Tensor, label: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    outside = ((input < 0) | (input > 1)).any().astype("int64")  # as an index, it fails in a plan too
    problem = "binary_cross_entropy takes probabilities; for logits, use binary_cross_entropy_with_logits"
    input = _GATHER(input.unsqueeze(0), outside, axis=0, wraps=False, problem=problem)
    losses = (_same_shape(input, label) - 1) * _bounded_log(1 - input) - label * _bounded_log(input)
    return _reduced(losses if weight is None else losses * weight, reduction)


@named
@in_float32(like="sum")
def binary_cross_entropy_with_logits(
    logit: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(logit)`, safe for large logits. `pos_weight` scales label 1."""
    if pos_weight is None and _are_plain(logit, label):
        losses = _LOGISTIC_LOSS(logit, label)
    else:
        positive = log_one_plus_exp(-logit)
        losses = logit * (1 - _same_shape(logit, label))
        losses = losses + (positive if pos_weight is None else positive * ((pos_weight - 1) * label + 1))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _classes(input: Tensor, label: Tensor) -> Tensor:
    """Integer labels in the shape of `input` without its last axis."""
    if isinstance(label, Tensor) and label.spec == (input.spec.shape[:-1], oarlock.int64):
        return label
    if not isinstance(label, Tensor) or label.dtype.kind not in "iu":
        given = label.dtype if isinstance(label, Tensor) else type(label).__name__
        raise TypeError(
            f"label must be a Tensor of integer classes, not {given}; for probabilities set soft_label"
        )
    has_column = label.ndim == input.ndim and label.spec.shape[-1] == 1
    classes = (label.squeeze(-1) if has_column else label).astype("int64")
    if not _alike(classes.shape, input.shape[:-1]):
        raise ValueError(
            f"label has shape {label.shape}, but logits of {input.shape} need {input.shape[:-1]}"
        )
    return _held_to(classes, input.spec.shape[:-1])


def _picked(
    log_probabilities: Tensor, label: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The weighted loss of each row, and its weight. Both are zero where its label is ignored."""
    classes = _classes(log_probabilities, label)
    counted = classes != ignore_index
    chosen = _ONE_HOT(where(counted, classes, 0), classes=log_probabilities.spec.shape[-1])
    if smoothing:
        shares = label_smooth(chosen.astype(log_probabilities.dtype), epsilon=smoothing)
        losses = -(shares * log_probabilities).sum(-1)
    else:
        shares, losses = chosen, -where(chosen, log_probabilities, 0).sum(-1)
    if weight is None:
        return where(counted, losses, 0), counted.astype(losses.dtype)
    weights = where(
        counted, (shares.astype(losses.dtype) * _class_weights(weight, log_probabilities)).sum(-1), 0
    )
    return where(counted, losses, 0) * weights, weights


def _shared(
    log_probabilities: Tensor, label: Tensor, weight: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    """`_picked`, for labels that are probabilities."""
    shares = _same_shape(log_probabilities, label)
    shares = label_smooth(shares, epsilon=smoothing) if smoothing else shares
    losses = -(log_probabilities * shares).sum(-1)
    weights = None if weight is None else (shares * _class_weights(weight, shares)).sum(-1)
    return losses if weights is None else losses * weights, weights


def _class_weights(weight: Tensor, input: Tensor) -> Tensor:
    if not _alike(weight.shape, input.shape[-1:]):
        raise ValueError(f"weight has shape {weight.shape}, but there are {input.shape[-1]} classes")
    return weight.astype(input.dtype)


def _weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum()
    return losses.sum() / where(total == 0, 1, total)


@named
@in_float32(like="sum")
def nll_loss(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each label. The classes are on axis 1 of `input`."""
    losses, weights = _picked(
        input if input.ndim == 2 else input.moveaxis(1, -1), label, weight, ignore_index
    )
    return _weighted_mean(losses, weights) if reduction == "mean" else _reduced(losses, reduction)


@named
@in_float32(like="log_softmax")
def cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Softmax cross-entropy.

    Args:
        input: Logits, with the classes on `axis`.
        label: Integer classes, without that axis or with it as size 1; with `soft_label`, probabilities.
        weight: One for each class. The mean is then over the rows' weights.
        ignore_index: A label that adds no loss. As in Paddle, a negative one still counts in a plain mean.
        reduction: "mean", "sum" or "none".
        soft_label: Whether `label` holds probabilities, in the shape of `input`.
        axis: The axis of the classes.
        use_softmax: If false, `input` holds probabilities already.
        label_smoothing: The share of each label that is spread evenly over all classes.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but it is {label_smoothing}")
    rank = input.ndim
    keeps_axis = getattr(label, "ndim", None) == rank
    if axis not in (-1, rank - 1):
        input, label = input.moveaxis(axis, -1), label.moveaxis(axis, -1) if keeps_axis else label
    plain = use_softmax and weight is None and not soft_label and not label_smoothing
    if plain and isinstance(input, Tensor) and rank and input.dtype in _WIDE_FLOATS:
        classes, mean = _classes(input, label), reduction == "mean" and ignore_index < 0
        losses = _CROSS_ENTROPY(input, classes, ignore_index=ignore_index, mean=mean)
        if mean:
            return losses
        weights = (classes != ignore_index).astype(losses.dtype) if reduction == "mean" else None
    else:
        log_probabilities = log_softmax(input) if use_softmax else where(input == 0, 1e-37, input).log()
        if soft_label or (label_smoothing and keeps_axis and label.is_floating_point()):
            if ignore_index != -100:
                raise ValueError("ignore_index needs integer labels; leave it out, or do not set soft_label")
            losses, weights = _shared(log_probabilities, label, weight, label_smoothing)
        else:
            losses, weights = _picked(log_probabilities, label, weight, ignore_index, label_smoothing)
    if reduction == "mean" and weights is not None and (weight is not None or ignore_index >= 0):
        return _weighted_mean(losses, weights)
    if reduction == "none" and (keeps_axis or label_smoothing):
        return losses.unsqueeze(axis)
    return _reduced(losses, reduction)


def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Any:
    """`cross_entropy` of each row, with `axis` kept, and perhaps the probabilities too."""
    require_choice("numeric_stable_mode", numeric_stable_mode, True)
    label = label if label.ndim == logits.ndim else label.unsqueeze(axis)
    losses = cross_entropy(logits, label, None, ignore_index, "none", soft_label, axis)
    return (losses, softmax(logits, axis)) if return_softmax else losses
