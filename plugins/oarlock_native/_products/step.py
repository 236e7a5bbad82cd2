"""The step for a matrix product, which chooses between the dense and the sparse kernels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock.extension import find_pattern, product_weight
from oarlock_native._kernels.sparse_layout import Layout
from oarlock_native._products.dense import dense_launches
from oarlock_native._products.operands import Product
from oarlock_native._products.sparse import sparse_launches

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension import Group, Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering


class ProductStep:
    """`matmul` or `linear` with a matrix on the right. If that is a pruned weight, the kernel is sparse."""

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name not in ("matmul", "linear"):
            return False
        left, right = (value.spec for value in node.inputs[:2])
        stacked_and_flipped = len(left.shape) > 2 and node.attributes.get("transpose_x")
        return left.dtype == "float32" and len(right.shape) == 2 and not stacked_and_flipped

    def __init__(self, group: Group) -> None:
        self.group = group
        (self._node,) = group.nodes
        self._flip_left = bool(self._node.attributes.get("transpose_x"))
        self._flip_right = bool(self._node.attributes.get("transpose_y"))

    def label(self, state: Mapping[Value, Storage]) -> str:
        layout = self._layout(state)
        return "dense product" if layout is None else f"sparse {layout.keep}:{layout.m} product"

    def _layout(self, state: Mapping[Value, Storage]) -> Layout | None:
        weight = product_weight(self._node)
        if weight is None or self._flip_left or weight[0] not in state:
            return None
        pattern = find_pattern(state[weight[0]], weight[1])
        if pattern is None or 2 * pattern.keep > pattern.m:  # with more than half kept, dense is as fast
            return None
        layout = Layout(pattern.keep, pattern.m)
        return layout if layout.groups else None

    def launches(self, lowering: Lowering) -> list[Launch]:
        left, right, *bias = self._node.inputs
        (result,) = self._node.outputs
        *leading, columns = lowering.shape(result.spec.shape)
        depth = lowering.shape(right.spec.shape)[self._flip_right]
        product = Product(
            left, right, next(iter(bias), None), result, math.prod(leading), depth, columns, self._flip_right
        )
        if not product.rows or not columns:
            return []
        layout = self._layout(lowering.state)
        if layout is None:
            return dense_launches(lowering, product, flip_left=self._flip_left)
        return sparse_launches(lowering, product, layout)
