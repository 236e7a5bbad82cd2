"""The step for a matrix product, or a stack of them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock.extension import product_weight
from oarlock_native._products.choice import SparseOrDense, sparse_layout
from oarlock_native._products.operands import Constant, Product

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension import Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._kernels.sparse_layout import Layout
    from oarlock_native._lowering import Lowering


class ProductStep(SparseOrDense):
    """`linear`, or `matmul` with a matrix on the right or of two stacks that do not broadcast."""

    kind = "product"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name not in ("matmul", "linear") or node.inputs[0].spec.dtype != "float32":
            return False
        left, right = ([size == 1 for size in value.spec.shape[:-2]] for value in node.inputs[:2])
        return left == right or not (right or node.attributes.get("transpose_x"))

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "stacked product" if len(self.node.inputs[1].spec.shape) > 2 else super().label(state)

    def layout(self, state: Mapping[Value, Storage]) -> Layout | None:
        weight = product_weight(self.node)
        if weight is None or self.node.attributes.get("transpose_x") or weight[0] not in state:
            return None
        return sparse_layout(state[weight[0]], weight[1])

    def launches(self, lowering: Lowering) -> list[Launch]:
        left, right, *bias = self.node.inputs
        flip_left, flip_right = (
            bool(self.node.attributes.get(name)) for name in ("transpose_x", "transpose_y")
        )
        *leading, columns = lowering.shape(self.result.spec.shape)
        if not math.prod(leading) * columns:
            return []
        *stack, depth, other = lowering.shape(right.spec.shape)
        depth, rows = other if flip_right else depth, math.prod(leading) // math.prod(stack)
        is_constant = product_weight(self.node) is not None and right not in self.mutable
        result, epilogue = self.destination(lowering)
        product = Product(
            left=left,
            right=Constant(lowering.state[right], (0, 1)) if is_constant else right,
            bias=next(iter(bias), None),
            result=result,
            epilogue=epilogue,
            rows=rows,
            depth=depth,
            columns=columns,
            flip_left=flip_left,
            flip_right=flip_right,
            stacks=math.prod(stack),
            left_step=rows * depth,
        )
        return self.multiply(lowering, product)
