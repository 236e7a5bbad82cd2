"""The step for a matrix product, which chooses between the dense and the sparse kernels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs

from oarlock.extension import product_weight
from oarlock_native._products.choice import SparseOrDense, sparse_layout
from oarlock_native._products.dense import dense_launches
from oarlock_native._products.operands import Product
from oarlock_native._products.sparse import sparse_launches

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension import Group, Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._kernels.sparse_layout import Layout
    from oarlock_native._lowering import Lowering

_TRIAL_ROWS = 128  # more rows than this take time in proportion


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
        self._choice = SparseOrDense("product", "rows", self._node.inputs[1])
        self._flip_left = bool(self._node.attributes.get("transpose_x"))
        self._flip_right = bool(self._node.attributes.get("transpose_y"))

    def label(self, state: Mapping[Value, Storage]) -> str:
        return self._choice.label(self._layout(state))

    def _layout(self, state: Mapping[Value, Storage]) -> Layout | None:
        weight = product_weight(self._node)
        if weight is None or self._flip_left or weight[0] not in state:
            return None
        return sparse_layout(state[weight[0]], weight[1])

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
        trial = attrs.evolve(product, rows=min(product.rows, _TRIAL_ROWS))

        def build(lowering: Lowering, layout: Layout | None, is_trial: bool) -> list[Launch]:
            if layout is None:
                return dense_launches(lowering, trial if is_trial else product, flip_left=self._flip_left)
            return sparse_launches(lowering, trial if is_trial else product, layout)

        key = (trial.rows, depth, columns, self._flip_right, right in lowering.mutable)
        return self._choice.launches(lowering, self._layout(lowering.state), key, product.rows, build)
