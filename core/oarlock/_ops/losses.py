"""The commonest losses, each as one eager op. A Program records their parts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock._kernel.base.dtypes import int64
from oarlock._kernel.base.shapes import Spec
from oarlock._kernel.ir.op import Op, built_in
from oarlock._ops.elementwise import floating, square, where
from oarlock._ops.gathering import ONE_HOT
from oarlock._ops.maths import exp, log1p, sigmoid
from oarlock._ops.precision import in_float32
from oarlock._ops.reduction import LOG_SOFTMAX, SOFTMAX
from oarlock._ops.reduction import mean as mean_of

if TYPE_CHECKING:
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor


def _infer_cross_entropy(logits: Spec, labels: Spec, *, ignore_index: int, mean: bool) -> Spec:
    LOG_SOFTMAX.infer(logits, axis=-1)
    if labels.dtype != int64 or labels.shape != logits.shape[:-1]:
        raise ValueError(f"logits of {logits} need an int64 label for each row, not {labels}")
    return Spec(() if mean else labels.shape, logits.dtype)


def _label_masks(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The mask of rows that are not ignored, and the one-hot labels."""
    counted = labels != ignore_index
    return counted, ONE_HOT(where(counted, labels, 0), classes=logits.spec.shape[-1])


@in_float32(like="log_softmax")
def _decompose_cross_entropy(logits: Tensor, labels: Tensor, *, ignore_index: int, mean: bool) -> Tensor:
    log_probabilities = LOG_SOFTMAX(logits, axis=-1)
    counted, chosen = _label_masks(log_probabilities, labels, ignore_index)
    losses = where(counted, -where(chosen, log_probabilities, 0).sum(-1), 0)
    return losses.mean() if mean else losses


@in_float32(like="log_softmax")
def _decompose_cross_entropy_grad(
    logits: Tensor, labels: Tensor, grad: Tensor, *, ignore_index: int, mean: bool
) -> Tensor:
    counted, chosen = _label_masks(logits, labels, ignore_index)
    each = where(counted, grad / labels.size if mean else grad, 0).unsqueeze(-1)
    return SOFTMAX(logits, axis=-1) * each - where(chosen, each, 0)


def _gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    return [CROSS_ENTROPY_GRAD(context.input(0), context.input(1), grad, **context.attributes), None]


CROSS_ENTROPY = built_in(
    Op(
        "cross_entropy",
        _infer_cross_entropy,
        _gradient,
        saves="copies",
        traits={"inlined"},
        decomposition=_decompose_cross_entropy,
    )
)
"""The loss of each row, zero where its label is `ignore_index`; with `mean`, the mean over all rows."""
CROSS_ENTROPY_GRAD = built_in(
    Op(
        "cross_entropy_grad",
        lambda logits, labels, grad, **options: logits,
        traits={"inlined"},
        decomposition=_decompose_cross_entropy_grad,
    )
)


def _infer_each(input: Spec, label: Spec) -> Spec:
    if input.shape != label.shape:
        raise ValueError(f"an input of {input} needs a label of the same shape, not {label}")
    return floating(input, label)


def _squared_error_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    input = context.input(0)
    of_input = (input - context.input(1)) * (grad * (2 / max(input.size, 1)))
    return [of_input, -of_input if context.needs(1) else None]


MEAN_SQUARED_ERROR = built_in(
    Op(
        "oarlock.mean_squared_error",
        lambda input, label: Spec((), _infer_each(input, label).dtype),
        _squared_error_gradient,
        saves="copies",
        traits={"inlined"},
        decomposition=lambda input, label: mean_of(square(input - label)),
    )
)


def _decompose_logistic_loss(logit: Tensor, label: Tensor) -> Tensor:
    """Without overflow, and with the right gradient at zero."""
    against = -logit
    positive = where(against > 0, against, 0) + log1p(exp(where(against > 0, -against, against)))
    return logit * (1 - label) + positive


def _logistic_loss_gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    against = -context.input(0)
    return [
        grad * (1 - context.input(1) - sigmoid(against)) if context.needs(0) else None,
        grad * against if context.needs(1) else None,
    ]


LOGISTIC_LOSS = built_in(
    Op(
        "oarlock.logistic_loss",
        _infer_each,
        _logistic_loss_gradient,
        saves="copies",
        traits={"inlined"},
        decomposition=_decompose_logistic_loss,
    )
)
"""The binary cross-entropy of each logit's sigmoid."""
