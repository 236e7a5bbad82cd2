"""The losses of `nn.functional`, as layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock.extension import Layer
from oarlock.nn import functional

if TYPE_CHECKING:
    from oarlock import Tensor


class _ReducedLoss(Layer):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class MSELoss(_ReducedLoss):
    """See `functional.mse_loss`."""

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return functional.mse_loss(input, label, self.reduction)


class L1Loss(_ReducedLoss):
    """See `functional.l1_loss`."""

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return functional.l1_loss(input, label, self.reduction)


class BCEWithLogitsLoss(_ReducedLoss):
    """See `functional.binary_cross_entropy_with_logits`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)

    def forward(self, logit: Tensor, label: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logit, label, reduction=self.reduction)


class CrossEntropyLoss(_ReducedLoss):
    """See `functional.cross_entropy`."""

    def __init__(
        self, *, ignore_index: int = -100, reduction: str = "mean", soft_label: bool = False
    ) -> None:
        super().__init__(reduction)
        self.ignore_index, self.soft_label = ignore_index, soft_label

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return functional.cross_entropy(
            input, label, ignore_index=self.ignore_index, reduction=self.reduction, soft_label=self.soft_label
        )
