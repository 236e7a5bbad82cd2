"""Rounding a recorded Program's ops to 16 bits. Every result keeps its dtype, so fetches and hooks hold."""

from __future__ import annotations

from collections import Counter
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
    """Only white-listed ops and their biases: any other op may be part of a norm or a loss."""
    scores = _attention_scores(program)
    biased, bias_gradients = _biased_convolutions(program, lists), _bias_gradients(program, lists)
    unrounded = scores | {node.inputs[0] for node in biased}

    def rounded(x: Tensor) -> Tensor:
        return x.astype(dtype).astype(x.dtype) if x.dtype == oarlock.float32 else x

    def rewrite(node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
        if node in biased:
            return [rounded(inputs[0] + rounded(inputs[1]))]
        if node in bias_gradients:
            return node.op.apply(rounded(inputs[0]), **node.attributes)
        has_floats = any(value.spec.dtype == oarlock.float32 and value.spec.shape for value in node.inputs)
        if not has_floats or node.op.name not in lists.white or node.op.name == "cast":
            return None
        operands = inputs[: _ROUNDED_INPUTS.get(node.op.name)]
        narrowed = [one.astype(dtype) if one.dtype == oarlock.float32 else one for one in operands]
        if node.op.name in ("matmul", "conv2d") and node.outputs[0] in unrounded:
            narrowed = list(map(widened, narrowed))
        results = node.op.apply(*narrowed, *inputs[len(operands) :], **node.attributes)
        return [result.astype(value.spec.dtype) for result, value in zip(results, node.outputs, strict=True)]

    rewrite_for_training(program, rewrite)


def _biased_convolutions(program: Program, lists: OpLists) -> set[Node]:
    """The additions of a convolution's bias. As in eager mode, their sum is rounded, and not its terms."""
    makers = {value: node for node in program.nodes for value in node.outputs}
    readers = Counter(value for node in program.nodes if node.role == "forward" for value in node.inputs)

    def adds_bias(node: Node) -> bool:
        first, second = map(makers.get, node.inputs)
        is_convolved = first is not None and first.op.name == "conv2d" and readers[node.inputs[0]] == 1
        return (
            is_convolved
            and second is not None
            and second.op.name == "reshape"
            and second.inputs[0].kind == "state"
        )

    adding = (node for node in program.nodes if node.op.name == "add" and node.role == "forward")
    return set(filter(adds_bias, adding)) if "conv2d" in lists.white else set()


def _bias_gradients(program: Program, lists: OpLists) -> set[Node]:
    """The sums of a gradient that a white-listed op reads too, so that it is needed in 16 bits alone."""
    read: set[Value] = set()
    for node in reversed(program.nodes):
        is_passed_on = "callback" in node.op.traits and not read.isdisjoint(node.outputs)
        if node.role == "backward" and (node.op.name in lists.white or is_passed_on):
            read.update(node.inputs)
    return {
        node
        for node in program.nodes
        if node.op.name == "sum"
        and node.role == "backward"
        and node.inputs[0] in read
        and 0 in node.attributes["axes"]
    }


def _attention_scores(program: Program) -> set[Value]:
    """What a softmax reads, before and after a mask is added, where attention is spelled out."""
    read = {node.inputs[0] for node in program.nodes if node.op.name == "softmax"}
    masked = (node for node in program.nodes if node.op.name == "add" and node.outputs[0] in read)
    return read | {value for node in masked for value in node.inputs}
