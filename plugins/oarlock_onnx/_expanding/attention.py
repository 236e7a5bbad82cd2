"""Attention, with its packed weights parted into those of the queries, the keys and the values."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock_onnx._expanding.writer import OWN, expands, refuse

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import NDArray

    from oarlock_onnx._expanding.writer import Writer

_PARTS = ("query", "key", "value")
_ATTENTION = f"{OWN}.Attention"


def _scopes(graph: Writer) -> list[str]:
    """The node has a made-up name, but its result keeps the path of the module that it came from."""
    path = graph.node.output[0].rpartition("/")[0] or graph.node.name or graph.node.output[0]
    return [f"{path}/{part}" for part in _PARTS]


def _parted(graph: Writer, packed: str, sizes: Sequence[int]) -> list[str]:
    """Along the last axis: by `sizes`, or else evenly."""
    if not packed or (shape := graph.shape(packed)) in ((), (1,)):
        return [packed] * 3
    if shape is None:
        return graph.several("Split", 3, packed, axis=-1, split=sizes or None)
    sizes = sizes or [shape[-1] // 3] * 3
    if len(sizes) != 3 or sum(sizes) != shape[-1]:
        raise ValueError(f"{packed!r} has the shape {list(shape)}, which does not part into {list(sizes)}")

    def part(index: int) -> NDArray[Any]:
        return np.split(graph.array(packed), np.cumsum(sizes)[:-1], -1)[index]

    # Names like these count as generated, and give way to those of the nodes' scopes.
    return [
        graph.stored(f"/{packed}/{name}", (packed, *sizes, index), functools.partial(part, index))
        for index, name in enumerate(_PARTS)
    ]


@expands("Attention")
def _attention(
    graph: Writer,
    x: str,
    weights: str,
    bias: str = "",
    mask_index: str = "",
    past: str = "",
    attention_bias: str = "",
    past_sequence_length: str = "",
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> str:
    refuse(past=past, past_sequence_length=past_sequence_length, do_rotary=do_rotary)
    refuse(past_present_share_buffer=past_present_share_buffer, rotary_embedding_dim=rotary_embedding_dim)
    parts = zip(
        _scopes(graph), *(_parted(graph, one, qkv_hidden_sizes) for one in (weights, bias)), strict=True
    )
    operands = [
        graph.plus(graph.op("MatMul", x, weight, scope=scope), own, scope=scope)
        for scope, weight, own in parts
    ]
    return graph.op(_ATTENTION, *operands, "", mask_index, attention_bias, **attributes)


@expands("QAttention")
def _quantized_attention(
    graph: Writer,
    x: str,
    weights: str,
    bias: str,
    input_scale: str,
    weight_scale: str,
    mask_index: str = "",
    input_zero_point: str = "",
    weight_zero_point: str = "",
    past: str = "",
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> str:
    refuse(past=past, do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    product, packed = "com.microsoft.MatMulIntegerToFloat", (weights, weight_scale, weight_zero_point, bias)
    if any(name and graph.shape(name) is None for name in packed):
        whole = graph.op(product, x, weights, input_scale, weight_scale, input_zero_point, *packed[2:])
        return graph.op(_ATTENTION, *_parted(graph, whole, ()), "", mask_index, **attributes)
    parts = zip(_scopes(graph), *(_parted(graph, one, ()) for one in packed), strict=True)
    operands = [
        graph.op(product, x, weight, input_scale, scale, input_zero_point, *others, scope=scope)
        for scope, weight, scale, *others in parts
    ]
    return graph.op(_ATTENTION, *operands, "", mask_index, **attributes)


def _width(graph: Writer, product: str) -> int:
    """The outputs of a product with a stored matrix; 0 for anything else."""
    node = graph.makers.get(product)
    shape = graph.shape(node.input[1]) if node and node.op_type == "MatMul" else None
    return shape[1] if shape and len(shape) == 2 else 0


@expands("MultiHeadAttention")
def _multi_head(
    graph: Writer,
    query: str,
    key: str = "",
    value: str = "",
    bias: str = "",
    key_padding_mask: str = "",
    attention_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    past_sequence_length: str = "",
    cache_indirection: str = "",
    **attributes: Any,
) -> str:
    refuse(past_key=past_key, past_value=past_value, past_sequence_length=past_sequence_length)
    refuse(cache_indirection=cache_indirection, **{"packed keys and values": not (key and value)})
    operands = [query, key, value]
    if bias and all(widths := [_width(graph, one) for one in operands]):  # each joins its own product
        parts = zip(_scopes(graph), operands, _parted(graph, bias, widths), strict=True)
        operands, bias = [graph.plus(one, own, scope=scope) for scope, one, own in parts], ""
    return graph.op(_ATTENTION, *operands, bias, key_padding_mask, attention_bias, **attributes)
