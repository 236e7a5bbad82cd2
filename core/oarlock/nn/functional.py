"""Activations, the linear map and losses, as functions."""

from __future__ import annotations

import oarlock
from oarlock import Tensor, tanh
from oarlock.extension import find_op

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "l1_loss",
    "linear",
    "log_softmax",
    "mse_loss",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
    "square_error_cost",
    "tanh",
]

_LINEAR, _RELU, _SIGMOID, _SOFTMAX, _LOG_SOFTMAX, _ONE_HOT = map(
    find_op, ("linear", "relu", "sigmoid", "softmax", "log_softmax", "one_hot")
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`, over the last axis of `x`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"linear takes a Tensor, not {type(x).__name__}; use oarlock.to_tensor")
    if bias is None:
        return oarlock.matmul(x, weight)
    if x.ndim == 1:
        return _LINEAR(x.unsqueeze(0), weight, bias).squeeze(0)
    return _LINEAR(x, weight, bias)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. Its gradient at zero is zero."""
    return _RELU(x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _SIGMOID(x)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _SOFTMAX(x, axis=axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _LOG_SOFTMAX(x, axis=axis)


def one_hot(x: Tensor, num_classes: int) -> Tensor:
    """float32 rows with a 1 at each label. A label out of range is an error."""
    return _ONE_HOT(x, classes=int(num_classes)).astype("float32")


def square_error_cost(input: Tensor, label: Tensor) -> Tensor:
    """`(input - label) ** 2`, for each element."""
    return oarlock.square(input - _same_shape(input, label))


def mse_loss(input: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """The squared error. `reduction` is "mean", "sum" or "none"."""
    return _reduced(square_error_cost(input, label), reduction)


def l1_loss(input: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """The absolute error. `reduction` is "mean", "sum" or "none"."""
    return _reduced(oarlock.abs(input - _same_shape(input, label)), reduction)


def binary_cross_entropy_with_logits(logit: Tensor, label: Tensor, *, reduction: str = "mean") -> Tensor:
    """`-label * log(p) - (1 - label) * log(1 - p)` for `p = sigmoid(logit)`, safe for large logits."""
    softplus = oarlock.maximum(logit, 0) + oarlock.log(1 + oarlock.exp(-oarlock.abs(logit)))
    return _reduced(softplus - logit * _same_shape(logit, label), reduction)


def cross_entropy(
    input: Tensor,
    label: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
) -> Tensor:
    """Softmax cross-entropy over the last axis.

    Args:
        input: Logits, `[..., classes]`.
        label: Integer classes, `[...]` or `[..., 1]`; with `soft_label`, probabilities shaped like `input`.
        ignore_index: A label that adds no loss. As in Paddle, a negative one still counts in the mean.
        reduction: "mean", "sum" or "none".
        soft_label: Whether `label` holds probabilities.
    """
    log_probabilities = log_softmax(input)
    if soft_label:
        return _reduced(-(log_probabilities * _same_shape(input, label)).sum(-1, keepdim=True), reduction)

    if not isinstance(label, Tensor) or label.dtype.kind not in "iu":
        given = label.dtype if isinstance(label, Tensor) else type(label).__name__
        raise TypeError(
            f"label must be a Tensor of integer classes, not {given}; for probabilities set soft_label"
        )
    has_column = label.ndim == input.ndim and label.shape[-1] == 1
    classes = (label.squeeze(-1) if has_column else label).astype("int64")
    if not _alike(classes.shape, input.shape[:-1]):
        raise ValueError(
            f"label has shape {label.shape}, but logits of {input.shape} need {input.shape[:-1]}"
        )
    counted = classes != ignore_index
    chosen = _ONE_HOT(oarlock.where(counted, classes, 0), classes=int(input.shape[-1]))
    losses = oarlock.where(counted, -oarlock.where(chosen, log_probabilities, 0).sum(-1), 0)
    if reduction == "mean" and ignore_index >= 0:
        return losses.sum() / oarlock.maximum(counted.astype(input.dtype).sum(), 1)
    return _reduced(losses.unsqueeze(-1) if has_column else losses, reduction)


def _alike(first: list[object], second: list[object]) -> bool:
    """Whether two shapes can be equal. Free sizes are compared when the program is fed."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    )


def _same_shape(input: Tensor, label: Tensor) -> Tensor:
    """Broadcasting `[n, 1]` against `[n]` would give a plausible but wrong loss."""
    if not _alike(input.shape, list(label.shape)):
        raise ValueError(f"the input has shape {input.shape}, but the label {list(label.shape)}; reshape one")
    return label


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses
