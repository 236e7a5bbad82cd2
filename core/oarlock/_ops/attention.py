"""Attention. Its gradient computes the weights again, so nothing is kept that grows with queries × keys."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.shapes import Spec, broadcast_shapes
from oarlock._kernel.ir.op import Op, built_in
from oarlock._ops.creation import arange
from oarlock._ops.dropout import DROPOUT
from oarlock._ops.elementwise import floating, same_type, unbroadcast, where
from oarlock._ops.linalg import MATMUL
from oarlock._ops.precision import in_float32
from oarlock._ops.reduction import SOFTMAX, SOFTMAX_GRAD

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.tensor import Tensor

# Below, `rest` is what follows the operands: dropout's two words if there is a `p`, and then perhaps a mask.


def _infer(
    query: Spec, key: Spec, value: Spec, *rest: Spec, scale: float, causal: bool = False, p: float = 0.0
) -> Spec:
    if not 0 <= p < 1:
        raise ValueError(f"attention's dropout must be at least 0 and less than 1, but it is {p}")
    scores = MATMUL.infer(query, key, transpose_y=True)
    assert isinstance(scores, Spec)
    shape = scores.shape
    for other in rest:
        shape = broadcast_shapes(shape, other.shape)
    result = MATMUL.infer(Spec(shape, floating(scores).dtype), value)
    assert isinstance(result, Spec)
    return result


def _seen(query: Tensor, key: Tensor) -> Tensor:
    return arange(query.shape[-2]).unsqueeze(1) >= arange(key.shape[-2])


def _weights(scaled: Tensor, key: Tensor, masks: Sequence[Tensor], causal: bool) -> Tensor:
    scores = scaled.matmul(key, transpose_y=True)
    scores = scores + masks[0].astype(scores.dtype) if masks else scores
    return SOFTMAX(where(_seen(scaled, key), scores, -math.inf) if causal else scores, axis=-1)


def _dropped(weights: Tensor, rest: Sequence[Tensor], p: float) -> Tensor:
    return DROPOUT(weights, *rest[:2], p=p, scale=1 / (1 - p)) if p else weights


@in_float32(like="attention")  # in a sequence, the mask is neither rounded nor decides the result's dtype
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rest: Sequence[Tensor],
    *,
    scale: float,
    causal: bool = False,
    p: float = 0.0,
) -> Tensor:
    return _dropped(_weights(query * scale, key, rest[2 * bool(p) :], causal), rest, p) @ value


@in_float32(like="attention")
def _gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad: Tensor,
    rest: Sequence[Tensor],
    *,
    scale: float,
    causal: bool = False,
    p: float = 0.0,
    of_the_mask: bool = False,
) -> list[Tensor]:
    scaled = query * scale
    weights = _weights(scaled, key, rest[2 * bool(p) :], causal)
    of_weights = _dropped(grad.matmul(value, transpose_y=True), rest, p)
    of_scores = SOFTMAX_GRAD(weights, unbroadcast(of_weights, weights.spec.shape), axis=-1)
    of_scores = where(_seen(query, key), of_scores, 0) if causal else of_scores
    product = unbroadcast(of_scores, (*weights.spec.shape[:-2], query.spec.shape[-2], key.spec.shape[-2]))
    return [
        unbroadcast(product @ key, query.spec.shape) * scale,
        unbroadcast(product.matmul(scaled, transpose_x=True), key.spec.shape),
        unbroadcast(_dropped(weights, rest, p).matmul(grad, transpose_x=True), value.spec.shape),
        *([unbroadcast(of_scores, rest[-1].spec.shape)] if of_the_mask else []),
    ]


def _gradient(context: GradientContext, grad: Tensor) -> list[Tensor | None]:
    query, key, value, *rest = map(context.input, range(len(context.input_specs)))
    if rest and context.needs(2 + len(rest)):  # a mask that is trained needs the scores' whole gradient
        *grads, of_mask = _gradients(query, key, value, grad, rest, **context.attributes, of_the_mask=True)
        return [*grads, *[None] * len(rest[1:]), of_mask.astype(rest[-1].dtype)]
    return [*ATTENTION_GRAD.apply(query, key, value, grad, *rest, **context.attributes), *[None] * len(rest)]


def _decompose(query: Tensor, key: Tensor, value: Tensor, *rest: Tensor, **options: Any) -> Tensor:
    return _attend(query, key, value, rest, **options)


def _infer_plain(*inputs: Spec, scale: float, causal: bool = False) -> Spec:
    return _infer(*inputs, scale=scale, causal=causal)


def _infer_grad(query: Spec, key: Spec, value: Spec, grad: Spec, *rest: Spec, **options: Any) -> list[Spec]:
    same_type(_infer(query, key, value, *rest, **options), grad)
    return [query, key, value]


def _decompose_grad(*inputs: Tensor, **options: Any) -> list[Tensor]:
    query, key, value, grad, *rest = inputs
    return _gradients(query, key, value, grad, rest, **options)


ATTENTION = built_in(Op("attention", _infer_plain, _gradient, saves="copies", decomposition=_decompose))
"""`softmax(scale * query @ keyᵀ + mask) @ value`, where the mask may be left out. If it is `causal`, query i
sees the keys up to i."""

DROPPED_ATTENTION = built_in(
    Op("oarlock.dropped_attention", _infer, _gradient, saves="copies", decomposition=_decompose)
)
"""The same with `oarlock.dropout` of the weights, whose words come before the mask."""

ATTENTION_GRAD = built_in(Op("oarlock.attention_grad", _infer_grad, decomposition=_decompose_grad))
"""The gradients of either's query, key and value. The result's gradient follows those among its inputs."""
