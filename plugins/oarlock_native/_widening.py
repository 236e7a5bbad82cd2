"""Products, pooling and reductions of 16-bit floats, as ops that give float32, between casts.

The casts fuse into the loops on either side. An operand needs none where a kernel reads it as it is: a
GEMM's B is converted as it is packed, and bfloat16 is multiplied directly where the processor can.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

from oarlock.extension.ops import is_narrow
from oarlock.extension.sparsity import weight_use
from oarlock_native._casts import FLOAT32, Casts, cast_node, twin_of
from oarlock_native._codegen import targets
from oarlock_native._gemm.operands import ROUNDS_B
from oarlock_native._kernels.narrow import can_convert
from oarlock_native._kernels.pairs import has_dot
from oarlock_native._steps.box_sums import BOX_SUMS
from oarlock_native._steps.pooling import PoolingStep

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.programs import Node, Value

_GEMMS = {"matmul", "linear", "conv2d", "conv2d_input_grad", "conv2d_weight_grad"}
_REDUCTIONS = {"sum", "max"}
_WIDENED = _GEMMS | _REDUCTIONS | {"max_pool2d_grad", "scatter_add", *BOX_SUMS}
_WIDENED |= {"oarlock.conv2d_transpose", "oarlock.resize", "oarlock.resize_grad"}


def _wide(value: Value) -> Value:
    return twin_of(value, FLOAT32) if is_narrow(value.spec.dtype) else value


def in_float32(node: Node) -> Node:
    """The node that does the arithmetic of `node`, on values of its own."""
    narrow = [one.spec.dtype.name for one in node.inputs if is_narrow(one.spec.dtype)]
    if (
        node.op.name not in _WIDENED
        or not narrow
        or PoolingStep.supports(node)
        or not all(can_convert(targets.host(), one) for one in narrow)
    ):
        return node
    return attrs.evolve(node, inputs=tuple(map(_wide, node.inputs)), outputs=tuple(map(_wide, node.outputs)))


def _is_one_gemm(node: Node) -> bool:
    return node.op.name in _GEMMS and node.attributes.get("groups", 1) == 1


def _runs_in_pairs(node: Node) -> bool:
    """A convolution reads its windows in place, so the channels that it sums must fill whole words."""
    a = node.inputs[0].spec
    summed = a.shape[1] if node.op.name in ("conv2d", "conv2d_input_grad") else 0
    is_even = isinstance(summed, int) and summed % 2 == 0
    return _is_one_gemm(node) and a.dtype.name == "bfloat16" and is_even and has_dot(targets.host())


def _with_b(node: Node, b: Value) -> Node:
    return attrs.evolve(node, inputs=(node.inputs[0], b, *node.inputs[2:]))


def _is_packed_once(node: Node, mutable: frozenset[Value]) -> bool:
    return bool(weight_use(node)) and node.attributes.get("groups", 1) == 1 and node.inputs[1] not in mutable


def _before_widening(node: Node, casts: Casts, mutable: frozenset[Value]) -> Node:
    """A float32 GEMM or reduction on the 16-bit values that its operands were cast from, if that gains."""
    if node.op.name in _REDUCTIONS and (source := casts.source_of(node.inputs[0])):
        return (
            attrs.evolve(node, inputs=(source,))
            if is_narrow(source.spec.dtype) and source not in mutable
            else node
        )
    if len(node.inputs) < 2 or node.inputs[1].spec.dtype != FLOAT32:
        return node
    a, b = map(casts.source_of, node.inputs[:2])
    if b is None or b in mutable or not (_is_one_gemm(node) or _is_packed_once(_with_b(node, b), mutable)):
        return node
    if a is None or a in mutable or a.spec.dtype != b.spec.dtype:
        return _with_b(node, b)
    both = attrs.evolve(node, inputs=(a, b, *node.inputs[2:]))
    return both if _runs_in_pairs(both) else _with_b(node, b)


def with_float32_arithmetic(nodes: Sequence[Node], mutable: frozenset[Value]) -> list[Node]:
    casts = Casts(mutable)
    for original in nodes:
        node = _before_widening(original, casts, mutable)
        if (wide := in_float32(node)) is node:
            casts.add(original)
            continue
        reads_narrow = node.op.name in _REDUCTIONS or _runs_in_pairs(node)
        kept, attributes = {0: node.inputs[0]} if reads_narrow else {}, dict(node.attributes)
        packs_b = _is_one_gemm(node) and node.op.name != "conv2d_input_grad"
        source = casts.source_of(node.inputs[1]) if packs_b else None
        if source and source.kind == "state":
            kept[1], attributes[ROUNDS_B] = source, node.inputs[1].spec.dtype
        elif _is_packed_once(node, mutable) or (packs_b and not weight_use(node)):
            kept[1] = node.inputs[1]
        inputs = [
            kept.get(index) or casts.converted(node, value, twin.spec.dtype)
            for index, (value, twin) in enumerate(zip(node.inputs, wide.inputs, strict=True))
        ]
        result = casts.add(attrs.evolve(wide, inputs=tuple(inputs), attributes=attributes))
        if result is not node.outputs[0]:
            casts.add(cast_node(node, result, node.outputs[0]))
    return casts.nodes()


def for_the_backend(node: Node, arrays: Sequence[Any]) -> tuple[Node, Sequence[Any]]:
    """Its kernels neither widen nor round an operand themselves."""
    if ROUNDS_B in node.attributes:
        attributes = dict(node.attributes)
        rounded = arrays[1].astype(attributes.pop(ROUNDS_B)).astype(FLOAT32)
        node, arrays = attrs.evolve(node, attributes=attributes), [arrays[0], rounded, *arrays[2:]]
    if (wide := in_float32(node)) is node:
        return node, arrays
    return wide, [array.astype(FLOAT32, copy=False) for array in arrays]
