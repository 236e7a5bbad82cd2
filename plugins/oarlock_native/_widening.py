"""Products, pooling and reductions of 16-bit floats, as the float32 ops between casts.

The casts fuse into the loops on either side. A constant weight needs none, since it is widened as it is
packed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.ops import Spec, find_op, is_narrow
from oarlock.extension.sparsity import weight_use
from oarlock_native._codegen import targets
from oarlock_native._kernels.narrow import can_convert

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.programs import Node, Value

_FLOAT32 = np.dtype("float32")
_WIDENED = {"matmul", "linear", "sum", "max", "max_pool2d", "max_pool2d_grad"}
_WIDENED |= {
    "conv2d",
    "conv2d_input_grad",
    "conv2d_weight_grad",
    "oarlock.conv2d_transpose",
    "oarlock.resize",
    "oarlock.resize_grad",
}


def _wide(value: Value) -> Value:
    if not is_narrow(value.spec.dtype):
        return value
    return attrs.evolve(value, name=f"{value.name}'", spec=Spec(value.spec.shape, _FLOAT32), kind="result")


def in_float32(node: Node) -> Node:
    """The node that does the arithmetic of `node`, on values of its own."""
    narrow = [one.spec.dtype.name for one in node.inputs if is_narrow(one.spec.dtype)]
    if (
        node.op.name not in _WIDENED
        or not narrow
        or not all(can_convert(targets.host(), one) for one in narrow)
    ):
        return node
    return attrs.evolve(node, inputs=tuple(map(_wide, node.inputs)), outputs=tuple(map(_wide, node.outputs)))


def with_float32_arithmetic(nodes: Sequence[Node], mutable: frozenset[Value]) -> list[Node]:
    result: list[Node] = []
    twins: dict[Value, Value] = {}

    def cast(model: Node, source: Value, target: Value) -> Value:
        attributes = {"dtype": target.spec.dtype}
        result.append(
            attrs.evolve(
                model, op=find_op("cast"), inputs=(source,), outputs=(target,), attributes=attributes
            )
        )
        return target

    def is_packed(node: Node) -> bool:
        return (
            bool(weight_use(node)) and node.attributes.get("groups", 1) == 1 and node.inputs[1] not in mutable
        )

    uncast: dict[Value, Value] = {}
    for node in nodes:
        if (
            node.op.name == "cast"
            and is_narrow(node.inputs[0].spec.dtype)
            and node.outputs[0].spec.dtype == _FLOAT32
        ):
            uncast[node.outputs[0]] = node.inputs[0]
        if (wide := in_float32(node)) is node:
            if node.inputs[1:] and node.inputs[1] in uncast:
                direct = attrs.evolve(node, inputs=(node.inputs[0], uncast[node.inputs[1]], *node.inputs[2:]))
                node = direct if is_packed(direct) else node
            result.append(node)
            continue
        inputs = []
        for index, (value, twin) in enumerate(zip(node.inputs, wide.inputs, strict=True)):
            is_kept = twin is value or (index == 1 and is_packed(node))
            if not is_kept and (value not in twins or value in mutable):
                twins[value] = cast(node, value, twin)
            inputs.append(value if is_kept else twins[value])
        result.append(attrs.evolve(wide, inputs=tuple(inputs)))
        cast(node, wide.outputs[0], node.outputs[0])
    return result


def for_the_backend(node: Node, arrays: Sequence[Any]) -> tuple[Node, Sequence[Any]]:
    """Its kernels do not widen a weight themselves."""
    if (wide := in_float32(node)) is node:
        return node, arrays
    return wide, [array.astype(_FLOAT32, copy=False) for array in arrays]
