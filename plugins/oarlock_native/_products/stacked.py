"""The step for a stack of products, such as attention's."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs

from oarlock_native._products.dense import dense_launches
from oarlock_native._products.operands import Product

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension import Group, Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering


@attrs.frozen
class StackedProductStep:
    """`matmul` of two stacks that do not broadcast."""

    group: Group

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name != "matmul":
            return False
        left, right = (value.spec for value in node.inputs)
        ones = [[size == 1 for size in spec.shape[:-2]] for spec in (left, right)]
        return left.dtype == "float32" and len(left.shape) > 2 and ones[0] == ones[1]

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "stacked product"

    def launches(self, lowering: Lowering) -> list[Launch]:
        (node,) = self.group.nodes
        (left, right), (result,) = node.inputs, node.outputs
        flip_left, flip_right = (bool(node.attributes.get(name)) for name in ("transpose_x", "transpose_y"))
        *stack, rows, columns = lowering.shape(result.spec.shape)
        depth = lowering.shape(right.spec.shape)[-1 if flip_right else -2]
        product = Product(left, right, None, result, rows, depth, columns, flip_right, math.prod(stack))
        return (
            dense_launches(lowering, product, flip_left=flip_left) if product.stacks * rows * columns else []
        )
