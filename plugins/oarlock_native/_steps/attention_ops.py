"""Attention and its gradient as `_attention.py` finds them, and what they compute when a kernel declines."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock.extension.ops import Op, Spec, find_op, widened
from oarlock_native._kernels.attention import AttentionForm

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock import Tensor

Order = tuple[int, ...]


def named_inputs(inputs: Sequence[Any], matrices: int, form: AttentionForm, p: float) -> dict[str, Any]:
    names = ["q", "k", "v", "grad"][:matrices] + ["rows", "columns"] * bool(p)
    names += [f"factor{number}" for number in range(len(form.divides))]
    for number, kind in enumerate(form.masks):
        names += [f"mask{number}", f"fill{number}"][: 1 + (kind != "add")]
    return dict(zip(names + ["for_nan"] * form.replaces_nan, inputs, strict=True))


def _restored(shape: Sequence[Any], order: Order, dtype: Any) -> Spec:
    return Spec(tuple(shape[order.index(axis)] for axis in range(len(shape))), dtype)


def _shapes(inputs: Sequence[Spec], orders: Sequence[Order]) -> list[list[Any]]:
    return [[one.shape[axis] for axis in order] for one, order in zip(inputs, orders[:3], strict=False)]


def _infer(*inputs: Spec, orders: Sequence[Order], dtypes: Sequence[Any], **_: Any) -> Spec:
    q, _k, v = _shapes(inputs, orders)
    return _restored([*q[:-1], v[-1]], orders[3], dtypes[0])


def _infer_grad(*inputs: Spec, orders: Sequence[Order], dtypes: Sequence[Any], **_: Any) -> list[Spec]:
    return list(map(_restored, _shapes(inputs, orders), orders[4:], dtypes))


def _in_order(inputs: Sequence[Tensor], orders: Sequence[Order]) -> list[Tensor]:
    return [widened(one).transpose(order) for one, order in zip(inputs, orders, strict=False)]


def _as_stored(result: Tensor, order: Order, dtype: Any) -> Tensor:
    return result.transpose(np.argsort(order).tolist()).astype(dtype)


def _attended(
    q: Tensor, k: Tensor, v: Tensor, named: dict[str, Any], form: AttentionForm, scale: float, p: float
) -> Tensor:
    if q.ndim > 2 and q.shape[-3] != k.shape[-3]:
        heads = oarlock.arange(q.shape[-3]) // (q.shape[-3] // k.shape[-3])
        k, v = k[..., heads, :, :], v[..., heads, :, :]
    for number, divides in enumerate(form.divides):
        q = q / named[f"factor{number}"] if divides else q * named[f"factor{number}"]
    scores = (q * scale).matmul(k, transpose_y=True)
    for number, kind in enumerate(form.masks):
        mask, fill = named[f"mask{number}"], named.get(f"fill{number}")
        scores = (
            scores + mask
            if fill is None
            else oarlock.where(mask == 0 if kind == "keep" else mask != 0, fill, scores)
        )
    if form.causal:
        is_seen = oarlock.arange(q.shape[-2]).unsqueeze(1) >= oarlock.arange(k.shape[-2])
        scores = oarlock.where(is_seen, scores, -math.inf)
    weights = oarlock.nn.functional.softmax(scores)
    weights = oarlock.where(weights != weights, named["for_nan"], weights) if form.replaces_nan else weights
    if p:
        weights = find_op("oarlock.dropout")(weights, named["rows"], named["columns"], p=p, scale=1 / (1 - p))
    return weights @ v


def _in_parts(
    *inputs: Tensor, orders: Sequence[Order], dtypes: Sequence[Any], scale: float, p: float, **options: Any
) -> Tensor:
    form, (q, k, v) = AttentionForm(**options), _in_order(inputs, orders[:3])
    return _as_stored(
        _attended(q, k, v, named_inputs(inputs, 3, form, p), form, scale, p), orders[3], *dtypes
    )


def _grad_in_parts(
    *inputs: Tensor, orders: Sequence[Order], dtypes: Sequence[Any], scale: float, p: float, **options: Any
) -> list[Tensor]:
    named = named_inputs(inputs, 4, AttentionForm(**options), p)
    rest = [named[name] for name in ("rows", "columns", "mask0") if name in named]
    grads = find_op("oarlock.attention_grad").apply(
        *_in_order(inputs, orders[:4]), *rest, scale=scale, causal=options["causal"], p=p
    )
    return list(map(_as_stored, grads, orders[4:], dtypes))


FUSED_ATTENTION = Op("fused_attention", _infer, decomposition=_in_parts)
"""Only a schedule has it. In their `orders`, Q, K, V and the result are `[items, heads, positions,
features]`, less any leading axes. The other attributes are the results' `dtypes`, a `scale`, dropout's `p`,
and the fields of `AttentionForm`."""

FUSED_ATTENTION_GRAD = Op("fused_attention_grad", _infer_grad, decomposition=_grad_in_parts)
"""Likewise, from Q, K, V and the result's gradient to the gradients of Q, K and V."""
