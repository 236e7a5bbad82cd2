"""What each output of a model is: choices, a language model's tokens, an embedding, or plain values."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.ops import Dim, is_float
from oarlock_compress._samples.batching import count_of, is_close, outputs_of
from oarlock_compress._samples.inputs import cache_sizes, token_input
from oarlock_hub.samples import origin_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock.extension.programs import Node, Value
    from oarlock.jit import TranslatedLayer
    from oarlock_compress._samples.batching import Arrays, Batcher

KINDS = ("choices", "tokens", "embedding", "values")
_SCORES = re.compile(r"logit|prob|class|label|softmax", re.IGNORECASE)
_EMBEDDING = re.compile(r"embed|hidden|pool|feature|vector|encod", re.IGNORECASE)
_MOVES = ("cast", "copy", "reshape", "transpose", "slice", "split", "gather", "broadcast_to", "where")
_PRODUCTS = ("matmul", "linear", "conv2d")
_NARROWEST_EMBEDDING = 8
_CONFIDENT = 1.0  # the median lead of the top score, in nats


@attrs.frozen
class Output:
    """
    Attributes:
        has_positions: Whether its second axis is the one that the mask covers.
        is_probability: Whether its choices are scored by probabilities, and not by logits.
    """

    index: int
    name: str
    kind: str
    has_positions: bool
    is_probability: bool


def find_outputs(model: TranslatedLayer, batcher: Batcher, samples: Arrays) -> list[Output]:
    """All but a decoder's cache, which only serves its later tokens."""
    batch = batcher.typical(samples, 32)
    makers = {value: node for node in model.program().nodes for value in node.outputs}
    mask = batcher.mask and model.program().var(batcher.mask.name).spec.shape[-1]
    fitted: set[Value] = set()  # what depends on a product's result, unlike a mask or a constant
    for value, node in makers.items():
        if node.op.name in _PRODUCTS or not fitted.isdisjoint(node.inputs):
            fitted.add(value)
    _, _, totals = cache_sizes(model)
    found = []
    for index, (value, result) in enumerate(
        zip(model.output_values(), outputs_of(model, batch), strict=True)
    ):
        name, shape = model.output_names[index], value.spec.shape
        if len(shape) > 3 and any(size in totals for size in shape):
            continue
        has_positions = bool(batcher.mask) and batcher.has_positions(index, result, batch)
        has_positions &= len(shape) > 1 and (shape[1] == mask or isinstance(shape[1], Dim))
        is_probability = is_float(result.dtype) and result.ndim > 1 and _sums_to_one(result)
        if _predicts_tokens(model, index, batch, result):
            kind = "tokens"
        elif origin_of(model).get("activation") in ("sigmoid", "none"):  # its scores do not compete
            kind = "values"
        else:
            kind = _kind(name, _last_op(value, makers, fitted), result, has_positions, is_probability)
        found.append(Output(index, name, kind, has_positions, is_probability))
    return found


def _kind(name: str, last_op: str, result: NDArray[Any], has_positions: bool, is_probability: bool) -> str:
    """Where the signs are unclear it is "values", whose relative error is the strictest measure."""
    if not is_float(result.dtype):
        return "choices"
    if result.ndim not in (2, 3) or result.shape[-1] < 2 or not result.size:
        return "values"
    if is_probability or last_op == "log_softmax":
        return "choices"
    is_wide = result.shape[-1] >= _NARROWEST_EMBEDDING and not (has_positions and result.ndim == 2)
    if last_op == "normalisation" or _EMBEDDING.search(name):
        return "embedding" if is_wide else "values"
    is_scored = _SCORES.search(name) or _are_logits(result.reshape(-1, result.shape[-1]).astype(np.float64))
    return "choices" if last_op == "product" and is_scored else "values"


def _last_op(value: Value, makers: dict[Value, Node], fitted: set[Value]) -> str:
    """What made a value, looking through moves, constant terms and factors, and pooling over positions."""

    while (node := makers.get(value)) is not None:
        name = node.op.name
        if name in _PRODUCTS:
            return "product"
        if name == "layer_norm" or (name in ("divide", "multiply") and _has_root(node, makers)):
            return "normalisation"
        floats = [one for one in node.inputs if is_float(one.spec.dtype) and one in fitted]
        if not floats or name not in (*_MOVES, "add", "subtract", "multiply", "divide", "mean", "sum"):
            return name
        value = floats[0]
    return "input"


def _has_root(node: Node, makers: dict[Value, Node]) -> bool:
    """Whether it scales by a norm, as L2 and RMS normalisation do."""
    for maker in (makers[value] for value in node.inputs if value in makers):
        is_guard = maker.op.name in (*_MOVES, "clip", "maximum", "reciprocal")
        if maker.op.name in ("sqrt", "rsqrt") or (is_guard and _has_root(maker, makers)):
            return True
    return False


def _sums_to_one(result: NDArray[Any]) -> bool:
    return result.shape[-1] > 1 and bool((result >= 0).all() and np.allclose(result.sum(-1), 1, atol=1e-2))


def _are_logits(rows: NDArray[np.float64]) -> bool:
    """Cross-entropy pulls one score ahead, and leaves a row's sum as it was. A regression does neither."""
    if len(rows) < 8 or not np.isfinite(rows).all():
        return False
    second, first = np.sort(rows)[:, -2:].T
    centred = rows - rows.mean(0)
    is_balanced = centred.sum(1).var() < 0.3 * centred.var(0).sum()
    return bool(np.median(first - second) > _CONFIDENT and is_balanced and np.ptp(rows.argmax(1)))


def _predicts_tokens(model: TranslatedLayer, index: int, batch: Arrays, result: NDArray[Any]) -> bool:
    """Whether it scores a whole vocabulary at each position, without seeing the later ones."""
    name = token_input(batch)
    if name is None or result.ndim != 3 or result.shape[:2] != batch[name].shape or result.shape[1] < 2:
        return False
    program, ids = model.program(), batch[name]
    tables = [node.inputs[0] for node in program.nodes if node.op.name in ("embedding", "gather")]
    sizes = {table.spec.shape[0] for table in tables if table.kind == "state" and len(table.spec.shape) == 2}
    if result.shape[2] not in sizes or ids.max() >= result.shape[2] or not count_of(batch):
        return False
    half = ids.shape[1] // 2
    other = np.concatenate([ids[:, :half], (ids[:, half:] + 1) % result.shape[2]], 1)
    return is_close(result[:, :half], outputs_of(model, batch | {name: other})[index][:, :half])
