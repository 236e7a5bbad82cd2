"""Normalisations, embeddings, activations, and products that carry an activation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._expanding.writer import OWN, expands, refuse

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock_onnx._expanding.writer import Writer

_EPSILON = 1e-12
# With the attributes that their parameters are, in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@expands("LayerNormalization")
def _layer_norm(
    graph: Writer,
    x: str,
    scale: str,
    bias: str = "",
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[str]:
    count = 3 if graph.wants(1) or graph.wants(2) else 1
    return graph.several(
        "LayerNormalization", count, x, scale, bias, axis=axis, epsilon=epsilon, stash_type=stash_type
    )


@expands("SimplifiedLayerNormalization")
def _rms_norm(
    graph: Writer, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    return graph.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)


@expands("SkipLayerNormalization")
def _skip_layer_norm(
    graph: Writer, x: str, skip: str, gamma: str, beta: str = "", bias: str = "", *, epsilon: float = _EPSILON
) -> list[str | None]:
    total = graph.plus(graph.plus(x, bias), skip)
    return [graph.op("LayerNormalization", total, gamma, beta, epsilon=epsilon), None, None, total]


@expands("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    graph: Writer, x: str, skip: str, gamma: str, bias: str = "", *, epsilon: float = _EPSILON
) -> list[str | None]:
    total = graph.plus(graph.plus(x, bias), skip)
    return [graph.op("RMSNormalization", total, gamma, epsilon=epsilon), None, None, total]


def embedded(
    graph: Writer, look_up: Callable[[int, str], str], ids: str, segments: str, positions: str
) -> str:
    """The sum of the rows that `look_up` gives of the tables of words, positions and segments."""
    if not positions:
        zero, one = (graph.op("Constant", value_int=number) for number in (0, 1))
        positions = graph.op("Range", zero, graph.op("Gather", graph.op("Shape", ids), one), one)
    total = graph.plus(look_up(0, ids), look_up(1, positions))
    return graph.plus(total, look_up(2, segments)) if segments else total


def mask_index(graph: Writer, ids: str, mask: str) -> str | None:
    return graph.op(f"{OWN}.MaskIndex", ids, mask) if graph.wants(1) else None


@expands("EmbedLayerNormalization")
def _embed(
    graph: Writer,
    ids: str,
    segments: str,
    word_table: str,
    position_table: str,
    segment_table: str,
    gamma: str,
    beta: str,
    mask: str = "",
    positions: str = "",
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[str | None]:
    refuse(mask_index_type=mask_index_type not in (0, 1))
    if bool(segments) != bool(segment_table):
        raise ValueError("it needs both segment ids and their table, or neither")
    tables = (word_table, position_table, segment_table)
    total = embedded(graph, lambda n, rows: graph.op("Gather", tables[n], rows), ids, segments, positions)
    result = graph.op("LayerNormalization", total, gamma, beta, epsilon=epsilon)
    return [result, mask_index(graph, ids, mask), total]


@expands("Gelu")
def _gelu(graph: Writer, x: str) -> str:
    return graph.op("Gelu", x)


@expands("BiasGelu")
def _bias_gelu(graph: Writer, x: str, bias: str) -> str:
    return graph.op("Gelu", graph.plus(x, bias))


@expands("FastGelu")
def _fast_gelu(graph: Writer, x: str, bias: str = "") -> str:
    return graph.op("Gelu", graph.plus(x, bias), approximate="tanh")


@expands("QuickGelu")
def _quick_gelu(graph: Writer, x: str, *, alpha: float = 1.702) -> str:
    return graph.op("Swish", x, alpha=alpha)


def _facing(graph: Writer, x: str, swaps: int, moves_batch: int) -> str:
    if not (swaps or moves_batch):
        return x
    if len(graph.shape(x) or ()) == 2 and not moves_batch:  # so that it is seen to be a weight
        return graph.op("Transpose", x)
    return graph.op(f"{OWN}.Facing", x, swaps=swaps, moves_batch=moves_batch)


@expands("FusedMatMul", "TransposeMatMul")
def _matmul(
    graph: Writer,
    a: str,
    b: str,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    a, b = _facing(graph, a, transA, transBatchA), _facing(graph, b, transB, transBatchB)
    return graph.times(graph.op("MatMul", a, b), alpha)


def _activated(graph: Writer, x: str, activation: bytes, parameters: dict[str, float]) -> str:
    if not (name := activation.decode()):
        return x
    if name not in _ACTIVATIONS or parameters.keys() - _ACTIVATIONS[name]:
        raise UnsupportedModelError(f"the activation {name}{list(parameters) or ''}")
    return graph.op(name, x, **parameters)


@expands("FusedGemm")
def _gemm(graph: Writer, a: str, b: str, c: str = "", *, activation: bytes = b"", **attributes: Any) -> str:
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(graph, graph.op("Gemm", a, b, *filter(None, [c]), **attributes), activation, parameters)


@expands("FusedConv")
def _convolution(
    graph: Writer,
    x: str,
    weight: str,
    bias: str = "",
    residual: str = "",
    *,
    activation: bytes = b"",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> str:
    result = graph.plus(graph.op("Conv", x, weight, *filter(None, [bias]), **attributes), residual)
    if activation == b"Clip":
        bounds = (graph.op("Constant", value_float=one) for one in activation_params)
        return graph.op("Clip", result, *(graph.op("CastLike", one, result) for one in bounds))
    names = _ACTIVATIONS.get(activation.decode(), ())
    return _activated(graph, result, activation, dict(zip(names, activation_params, strict=False)))
