"""The program pass for dropout after a ReLU, as in a transformer's feed-forward part.

The dropped values are positive exactly where both let a gradient through, and the next layer keeps them
anyway. So the ReLU's own result is never stored, and the backward pass computes no mask.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import oarlock
from oarlock.extension.ops import is_narrow
from oarlock.extension.programs import rewrite_program

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock.static import Program

_DROPOUT = "oarlock.dropout"


def with_gradients_gated_by_dropped_values(program: Program) -> Program | None:
    dropouts = {node.inputs: node for node in program.nodes if node.op.name == _DROPOUT}
    if not dropouts:
        return None
    makers = {value: node for node in program.nodes for value in node.outputs}
    gates, made, casts = {}, set["Value"](), dict[tuple["Value", object], "Value"]()
    for node in program.nodes:
        if (found := _gated(node, makers, dropouts)) and found[0].outputs[0] in made:
            forward, backward = found
            # 16 bits keep the sign of what was 16 bits before it was scaled up.
            relu = makers.get(forward.inputs[0])
            cast = relu and relu.op.name == "relu" and makers.get(relu.inputs[0])
            narrow = cast.inputs[0].spec.dtype if cast and cast.op.name == "cast" else None
            gates[node] = casts.get((forward.outputs[0], narrow), forward.outputs[0]), backward
        if node.op.name == "cast" and is_narrow(node.outputs[0].spec.dtype):
            casts[node.inputs[0], node.outputs[0].spec.dtype] = node.outputs[0]
        made.update(node.outputs)

    def rewrite(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in gates:
            return None
        dropped, backward = gates[node]
        gate, grad = (program.var(value.name).detach() for value in (dropped, backward.inputs[0]))
        return [oarlock.where(gate > 0, grad * backward.attributes["scale"], 0)]

    return rewrite_program(program, rewrite) if gates else None


def _gated(
    node: Node, makers: Mapping[Value, Node], dropouts: Mapping[tuple[Value, ...], Node]
) -> tuple[Node, Node] | None:
    """For `where(0 < x, dropout(grad), 0)`, the dropout of x with the same mask, and that of `grad`."""
    if node.op.name != "where" or not all(value in makers for value in node.inputs):
        return None
    comparison, backward, otherwise = (makers[value] for value in node.inputs)
    if (comparison.op.name, backward.op.name) != ("less_than", _DROPOUT):
        return None
    forward = dropouts.get((comparison.inputs[1], *backward.inputs[1:]))
    if forward is None or forward.attributes != backward.attributes or forward.attributes["scale"] < 1:
        return None
    zeros = otherwise, makers.get(comparison.inputs[0])
    are_zeros = all(one and one.op.name == "full" and one.attributes["value"] == 0 for one in zeros)
    values = (*forward.inputs[:1], *backward.inputs[:1])
    are_alike = all(one.kind != "state" and one.spec == node.outputs[0].spec for one in values)
    return (forward, backward) if are_zeros and are_alike else None
