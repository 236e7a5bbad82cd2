"""Rounding a recorded Program's ops to 16 bits. Every result keeps its dtype, so fetches and hooks hold."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension.ops import widened
from oarlock.extension.programs import rewrite_for_training

if TYPE_CHECKING:
    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock.static import Program
    from oarlock_amp._lists import OpLists

# How many inputs come before attention's mask, which stays as it is: in float16, -1e9 would be infinite.
_ROUNDED_INPUTS = {"attention": 3, "oarlock.dropped_attention": 3, "oarlock.attention_grad": 4}


def round_program(program: Program, dtype: Any, lists: OpLists) -> None:
    """Only white-listed ops: any other may be part of a norm or a loss, which must stay in float32."""
    scores = _attention_scores(program)

    def rewrite(node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
        has_floats = any(value.spec.dtype == oarlock.float32 and value.spec.shape for value in node.inputs)
        if not has_floats or node.op.name not in lists.white or node.op.name == "cast":
            return None
        rounded = inputs[: _ROUNDED_INPUTS.get(node.op.name)]
        narrowed = [one.astype(dtype) if one.dtype == oarlock.float32 else one for one in rounded]
        if node.op.name == "matmul" and node.outputs[0] in scores:
            narrowed = list(map(widened, narrowed))
        results = node.op.apply(*narrowed, *inputs[len(rounded) :], **node.attributes)
        return [result.astype(value.spec.dtype) for result, value in zip(results, node.outputs, strict=True)]

    rewrite_for_training(program, rewrite)


def _attention_scores(program: Program) -> set[Value]:
    """What a softmax reads, before and after a mask is added, where attention is spelled out."""
    read = {node.inputs[0] for node in program.nodes if node.op.name == "softmax"}
    masked = (node for node in program.nodes if node.op.name == "add" and node.outputs[0] in read)
    return read | {value for node in masked for value in node.inputs}
