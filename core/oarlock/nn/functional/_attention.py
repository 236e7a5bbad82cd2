"""Attention."""

from __future__ import annotations

from typing import Any

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import broadcast_shapes, draw_words, find_op, in_float32, named
from oarlock.extension.programs import by_mode
from oarlock.nn.functional._activations import softmax
from oarlock.nn.functional._basic import check_dropout, dropout

_ATTENTION, _DROPPED_ATTENTION = map(find_op, ("attention", "oarlock.dropped_attention"))
_HIDDEN = -1e9  # finite, so a fully hidden row gives no NaN


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    scale: float,
    wants_weights: bool,
    causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attention over `[batch, heads, positions, features]`, and perhaps its weights."""
    # In a list, the mask is neither rounded nor has a say in the results' dtype.
    return _attended(
        query, key, value, [] if mask is None else [mask], dropout_p, scale, wants_weights, causal
    )


@in_float32(like="attention")
def _attended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    dropout_p: float,
    scale: float,
    wants_weights: bool,
    causal: bool,
) -> tuple[Tensor, Tensor | None]:
    masks = [_additive(mask, query.dtype) for mask in masks]
    check_dropout(dropout_p, "upscale_in_train")

    def plain() -> Tensor:
        return _ATTENTION(query, key, value, *masks, scale=scale, causal=causal)

    def dropped() -> Tensor:
        shape = broadcast_shapes((*query.spec.shape[:-1], 1), (*key.spec.shape[:-2], 1, key.spec.shape[-2]))
        words = draw_words(broadcast_shapes(shape, masks[0].spec.shape) if masks else shape)
        return _DROPPED_ATTENTION(
            query, key, value, *words, *masks, scale=scale, causal=causal, p=float(dropout_p)
        )

    if dropout_p < 1 and not wants_weights:
        return by_mode(dropped, plain) if dropout_p else plain(), None
    if causal:
        masks = [
            _additive(
                oarlock.arange(query.shape[2]).unsqueeze(1) >= oarlock.arange(key.shape[2]), query.dtype
            )
        ]
    scores = oarlock.matmul(query * scale, key, transpose_y=True)
    weights = dropout(softmax(scores + masks[0] if masks else scores), dropout_p)
    return weights @ value, weights


def _additive(mask: Tensor, dtype: Any) -> Tensor:
    """A mask of bools or integers says what may be seen. One of floats is added as it is."""
    if mask.is_floating_point():
        return mask.astype(dtype)
    return oarlock.where(mask.astype("bool"), oarlock.zeros([], dtype), _HIDDEN)


@named
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    *,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * query @ keyᵀ + mask) @ value`, over `[batch, positions, heads, features]`."""
    if is_causal and attn_mask is not None:
        raise ValueError("give either attn_mask or is_causal; for both, combine them with oarlock.tril")
    query, key, value = (one.transpose([0, 2, 1, 3]) for one in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    mixed, _ = attend(
        query, key, value, attn_mask, dropout_p if training else 0.0, scale, False, bool(is_causal)
    )
    return mixed.transpose([0, 2, 1, 3])
