"""A convolution as a product: a row for each window, and a column for each output channel."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock.extension import convolution_weight, resolve
from oarlock_native._products.choice import SparseOrDense, sparse_layout
from oarlock_native._products.operands import Constant, Product
from oarlock_native._products.windows import forward_windows, is_depthwise, is_supported, window_product
from oarlock_native._steps.movement import transposing

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping

    from oarlock.extension import Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._kernels.sparse_layout import Layout
    from oarlock_native._lowering import Lowering

_WEIGHT_ORDER = (2, 3, 1, 0)


class ConvolutionStep(SparseOrDense):
    """A pruned weight that the plan does not train is sparse."""

    kind = "convolution"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op.name == "conv2d" and is_supported(node)

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "depthwise convolution" if is_depthwise(self.node) else super().label(state)

    def _is_packed_once(self) -> bool:
        is_constant = convolution_weight(self.node) is not None and self.node.inputs[1] not in self.mutable
        return is_constant and not is_depthwise(self.node)

    def layout(self, state: Mapping[Value, Storage]) -> Layout | None:
        weight = self.node.inputs[1]
        layout = sparse_layout(state[weight], 1) if self._is_packed_once() and weight in state else None
        # A short last group would run into the next place in the window.
        return layout if layout and state[weight].spec.shape[1] % layout.m == 0 else None

    def launches(self, lowering: Lowering) -> list[Launch]:
        weight, options = self.node.inputs[1], resolve(self.node.attributes, lowering.sizes)
        images, *positions, columns = lowering.shape(self.result.spec.shape)
        if not (rows := images * math.prod(positions)) or not columns:
            return []
        shape = lowering.shape(weight.spec.shape)
        padded, offsets = forward_windows(lowering, self.node, positions, shape[2:], options)
        right: Hashable
        if self._is_packed_once():
            right, launches = Constant(lowering.state[weight], _WEIGHT_ORDER), []
        else:
            right = lowering.temporary(4 * math.prod(shape))
            launches = transposing(lowering, weight, right, shape, _WEIGHT_ORDER)
        result, epilogue = self.destination(lowering)
        product = Product(
            left=padded.buffer,
            offsets=offsets,
            right=right,
            result=result,
            epilogue=epilogue,
            rows=rows,
            depth=len(offsets.levels),
            columns=columns,
        )
        if is_depthwise(self.node):
            return [*launches, *padded.launches, window_product(lowering, self.node, product)]
        return [*launches, *padded.launches, *self.multiply(lowering, product)]
