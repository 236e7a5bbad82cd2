"""Cross-entropy and its gradient, which pick each row's class by position and so need no one-hot rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock_numpy._indexing import require_labels

if TYPE_CHECKING:
    from oarlock_hookspecs import Array, Kernel


def loss_kernels(xp: Any) -> dict[str, Kernel]:
    def locate(logits: Array, labels: Array, ignore_index: int) -> tuple[Array, Array | None]:
        """Where each row's class is in the flattened logits, and which rows count, if not all do."""
        classes, labels, counted = logits.shape[-1], labels.reshape(-1), None
        # As unsigned numbers, negative labels are too large, so that one pass clears the usual case.
        if 0 <= ignore_index < classes or (labels.size and labels.view("uint64").max() >= classes):
            counted = labels != ignore_index
            labels = xp.where(counted, labels, 0)
            require_labels(labels, classes)
        return xp.arange(0, logits.size, classes) + labels, counted

    def shifted_rows(logits: Array) -> Array:
        shifted = xp.ascontiguousarray(logits - logits.max(-1, keepdims=True))
        return shifted if shifted.ndim == 2 else shifted.reshape(-1, logits.shape[-1])

    def cross_entropy(logits: Array, labels: Array, *, ignore_index: int, mean: bool) -> Array:
        shifted = shifted_rows(logits)
        positions, counted = locate(logits, labels, ignore_index)
        losses = xp.log(xp.exp(shifted).sum(1)) - shifted.take(positions)
        if counted is not None:
            losses = xp.where(counted, losses, 0)
        return losses.sum() / losses.size if mean else losses.reshape(labels.shape)

    def cross_entropy_grad(
        logits: Array, labels: Array, grad: Array, *, ignore_index: int, mean: bool
    ) -> Array:
        positions, counted = locate(logits, labels, ignore_index)
        result = xp.exp(shifted_rows(logits))
        result /= result.sum(1, keepdims=True)
        result.reshape(-1)[positions] -= 1
        each = grad / labels.size if mean else grad.reshape(-1, 1)
        result *= each if counted is None else xp.where(counted[:, None], each, 0)
        return result.reshape(logits.shape)

    return {"cross_entropy": cross_entropy, "cross_entropy_grad": cross_entropy_grad}
