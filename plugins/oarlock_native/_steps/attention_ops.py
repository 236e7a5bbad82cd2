"""Attention and its gradient as `_attention/` finds them, and what they compute when a kernel declines."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock.extension.ops import Op, Spec, find_op, unbroadcast, widened
from oarlock_native._kernels.attention import AttentionForm
from oarlock_native._kernels.attention_strips import gradient_zeros

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock import Tensor

Order = tuple[int, ...]


def named_inputs(inputs: Sequence[Any], matrices: int, form: AttentionForm, p: float) -> dict[str, Any]:
    names = ["q", "k", "v", "grad"][:matrices] + ["rows", "columns"] * bool(p)
    names += [f"factor{number}" for number in range(len(form.divides))]
    for number, kind in enumerate(form.masks):
        names += [f"mask{number}", f"fill{number}"][: 1 + (kind != "add")]
    names += ["for_nan"] * form.replaces_nan + (gradient_zeros(form) if matrices == 4 else [])
    return dict(zip(names, inputs, strict=True))


def _restored(shape: Sequence[Any], order: Order, dtype: Any) -> Spec:
    return Spec(tuple(shape[order.index(axis)] for axis in range(len(shape))), dtype)


def _shapes(inputs: Sequence[Spec], orders: Sequence[Order]) -> list[list[Any]]:
    return [[one.shape[axis] for axis in order] for one, order in zip(inputs, orders[:3], strict=False)]


def _infer(*inputs: Spec, orders: Sequence[Order], dtypes: Sequence[Any], **_: Any) -> Spec:
    q, _k, v = _shapes(inputs, orders)
    return _restored([*q[:-1], v[-1]], orders[3], dtypes[0])


def _infer_grad(*inputs: Spec, orders: Sequence[Order], dtypes: Sequence[Any], **_: Any) -> list[Spec]:
    return list(map(_restored, _shapes(inputs, orders), orders[4:], dtypes))


def _as_stored(result: Tensor, order: Order, dtype: Any) -> Tensor:
    return result.transpose(np.argsort(order).tolist()).astype(dtype)


class _Reference:
    """The formula in plain ops."""

    def __init__(
        self, inputs: Sequence[Tensor], orders: Sequence[Order], *, scale: float, p: float, **options: Any
    ) -> None:
        self.form, self.scale, self.p = AttentionForm(**options), scale, p
        self.named = named_inputs(inputs, len(orders), self.form, p)
        self.given = [widened(one).transpose(order) for one, order in zip(inputs, orders, strict=False)]
        q, self.k, self.v = self.given[:3]
        if q.ndim > 2 and self.k.shape[-3] not in (1, q.shape[-3]):
            heads = oarlock.arange(q.shape[-3]) // (q.shape[-3] // self.k.shape[-3])
            self.k, self.v = self.k[..., heads, :, :], self.v[..., heads, :, :]
        self.q = self.scaled(q)
        scores = self.q.matmul(self.k, transpose_y=True)
        for number, kind in enumerate(self.form.masks):
            scores = (
                scores + self.named[f"mask{number}"] if kind == "add" else self.filled(scores, number, "fill")
            )
        self.weights = oarlock.nn.functional.softmax(self.seen(scores, -math.inf))

    def scaled(self, x: Tensor) -> Tensor:
        for number, divides in enumerate(self.form.divides):
            x = x / self.named[f"factor{number}"] if divides else x * self.named[f"factor{number}"]
        return x * self.scale

    def filled(self, x: Tensor, number: int, fill: str) -> Tensor:
        mask = self.named[f"mask{number}"]
        return oarlock.where(
            mask == 0 if self.form.masks[number] == "keep" else mask != 0, self.named[f"{fill}{number}"], x
        )

    def seen(self, x: Tensor, otherwise: float) -> Tensor:
        if not self.form.causal:
            return x
        return oarlock.where(
            oarlock.arange(x.shape[-2]).unsqueeze(1) >= oarlock.arange(x.shape[-1]), x, otherwise
        )

    def thinned(self, x: Tensor, for_nan: str) -> Tensor:
        """What happens to the weights after the softmax, and to their gradient before it."""
        if self.form.replaces_nan:
            x = oarlock.where(self.weights != self.weights, self.named[for_nan], x)
        if not self.p:
            return x
        return find_op("oarlock.dropout")(
            x, self.named["rows"], self.named["columns"], p=self.p, scale=1 / (1 - self.p)
        )


def _in_parts(*inputs: Tensor, orders: Sequence[Order], dtypes: Sequence[Any], **options: Any) -> Tensor:
    parts = _Reference(inputs, orders[:3], **options)
    return _as_stored(parts.thinned(parts.weights, "for_nan") @ parts.v, orders[3], *dtypes)


def _grad_in_parts(
    *inputs: Tensor, orders: Sequence[Order], dtypes: Sequence[Any], **options: Any
) -> list[Tensor]:
    parts = _Reference(inputs, orders[:4], **options)
    grad, weights = parts.given[3], parts.weights
    of_weights = parts.thinned(grad.matmul(parts.v, transpose_y=True), "zero_for_nan")
    of_scores = parts.seen(weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)), 0)
    for number, kind in reversed(list(enumerate(parts.form.masks))):
        of_scores = of_scores if kind == "add" else parts.filled(of_scores, number, "zero")
    grads = [
        parts.scaled(of_scores @ parts.k),
        of_scores.matmul(parts.q, transpose_x=True),
        parts.thinned(weights, "for_nan").matmul(grad, transpose_x=True),
    ]
    summed = map(unbroadcast, grads, (one.spec.shape for one in parts.given))
    return list(map(_as_stored, summed, orders[4:], dtypes))


FUSED_ATTENTION = Op("fused_attention", _infer, decomposition=_in_parts)
"""Only a schedule has it. In their `orders`, Q, K, V and the result are `[items, heads, positions,
features]`, less any leading axes. The other attributes are the results' `dtypes`, a `scale`, dropout's `p`,
and the fields of `AttentionForm`."""

FUSED_ATTENTION_GRAD = Op("fused_attention_grad", _infer_grad, decomposition=_grad_in_parts)
"""Likewise, from Q, K, V and the result's gradient to the gradients of Q, K and V."""
