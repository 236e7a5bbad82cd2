"""What is left of onnxruntime's fused operators once they are written out: the parts that need shapes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import find_op, require_shape, smaller
from oarlock.nn import functional
from oarlock_onnx._converters.movement import axis_of, reshaped
from oarlock_onnx._converters.registry import converts
from oarlock_onnx._errors import UnsupportedModelError

if TYPE_CHECKING:
    from oarlock.extension.ops import Size

_ATTENTION, _GATHER = map(find_op, ("attention", "gather"))


@converts("oarlock.Facing", rounds_once=True)
def _facing(x: Tensor, *, swaps: int, moves_batch: int) -> Tensor:
    """`moves_batch` makes the first axis the rows. A vector has nothing to swap."""
    order = list(range(x.ndim))
    order = [*order[1:-1], 0, order[-1]] if moves_batch else order
    return x.transpose([*order[:-2], *order[:-3:-1]] if swaps else order)


@converts("oarlock.SoftmaxOfRows")
def softmax_of_rows(x: Tensor, *, axis: int = 1) -> Tensor:
    """Before opset 13, it was taken over all the axes from `axis` on."""
    if axis_of(axis, x.ndim) == x.ndim - 1:
        return functional.softmax(x, -1)
    return reshaped(functional.softmax(x.flatten(axis), -1), x.spec.shape)


@converts("oarlock.MaskIndex", rounds_once=True)
def _mask_index(ids: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        return oarlock.zeros(ids.spec.shape[:1], "int32")
    return (mask == 1).astype("float32").sum(1).astype("int32")


def _within_ends(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """A vector has each sample's end, and then its start, or sums of lengths that only a GPU needs."""
    places, (count,) = oarlock.arange(keys).astype(mask.dtype), mask.spec.shape
    if count == batch:
        return places < mask.unsqueeze(1)
    excess = (count - batch) * (count - 2 * batch) * (count - 3 * batch - 2)
    problem = "a mask with one axis must hold ends, or ends and starts, for each sample"
    samples = require_shape(oarlock.arange(batch + smaller(excess * excess, 1)), (batch,), problem)
    ends, starts = (_GATHER(mask, one, axis=0, wraps=True).unsqueeze(1) for one in (samples, samples - batch))
    has_starts = oarlock.to_tensor(count - 2 * batch, "int64") == 0
    return (places < ends) & (places >= oarlock.where(has_starts, starts, 0))


def _seen(mask: Tensor, batch: Size, queries: Size, keys: Size) -> Tensor:
    """Which keys count, to broadcast against `[batch, heads, queries, keys]`."""
    if mask.dtype.kind not in "iu" or not 0 < mask.ndim < 5:
        raise UnsupportedModelError(f"a mask of {mask.spec}")
    if mask.ndim == 4:  # for the longest sequence that the model takes
        return oarlock.slice(mask, [2, 3], [0, 0], [queries, keys]) > 0
    seen = _within_ends(mask, batch, keys) if mask.ndim == 1 else mask > 0
    return seen.unsqueeze([1] if mask.ndim == 3 else [1, 2])


@converts("oarlock.Attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    added: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> Tensor:
    """Keys and values that come with their heads apart have had their bias."""
    if query.ndim != 3 or key.ndim not in (3, 4) or value.ndim != key.ndim:
        raise UnsupportedModelError(
            f"queries, keys and values of {query.ndim}, {key.ndim} and {value.ndim} axes"
        )
    if bias is not None:
        width = int(query.spec.shape[-1])
        query = query + bias[:width]
        if key.ndim == 3:
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    query, key, value = (
        one.reshape([0, 0, num_heads, one.spec.shape[2] // num_heads]).transpose([0, 2, 1, 3])
        if one.ndim == 3
        else one
        for one in (query, key, value)
    )
    (batch, _, queries, size), keys = query.spec.shape, key.spec.shape[2]
    if unidirectional:
        shape = (*key.spec.shape[:2], queries, size)
        key = require_shape(key, shape, "unidirectional attention needs a key for each query")
    if mask is not None and (mask.ndim != 2 or mask.spec.shape[1] != 1):  # one column hides nothing
        hidden = oarlock.where(
            _seen(mask, batch, queries, keys), oarlock.zeros([], query.dtype), mask_filter_value
        )
        added = hidden if added is None else added + hidden
    mixed = _ATTENTION(
        query,
        key,
        value,
        *[added] if added is not None else [],
        scale=scale or int(size) ** -0.5,
        causal=bool(unidirectional),
    )
    return mixed.transpose([0, 2, 1, 3]).flatten(2)
