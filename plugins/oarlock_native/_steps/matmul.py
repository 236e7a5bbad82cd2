"""The step for a matrix product, or a batch of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock.extension.sparsity import find_pattern, weight_use
from oarlock_native._gemm.operands import FusedEnding, Gemm, Weight, config_for
from oarlock_native._lowering.formulas import prod
from oarlock_native._steps.gemm import GemmStep, takes_packed

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping

    from oarlock.extension.devices import Storage
    from oarlock.extension.programs import Node, Value
    from oarlock.extension.sparsity import NMPattern
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering


def _has_one_matrix(node: Node) -> bool:
    """Whether all rows on the left are multiplied by the same matrix, which may have leading axes of 1."""
    return set(node.inputs[1].spec.shape[:-2]) <= {1} and not node.attributes.get("transpose_x")


class MatmulStep(GemmStep):
    """`linear`, packed or not, or `matmul` with a matrix on the right or of batches that do not broadcast."""

    kind = "product"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name not in ("matmul", "linear"):
            return node.op.name == "oarlock.packed_linear" and takes_packed(node)
        a, b = ([size == 1 for size in value.spec.shape[:-2]] for value in node.inputs[:2])
        return config_for(node) is not None and (a == b or _has_one_matrix(node))

    def label(self, state: Mapping[Value, Storage]) -> str:
        is_batched = not self.packed and len(self.node.inputs[1].spec.shape) > 2
        return "stacked product" if is_batched else super().label(state)

    def pattern_of_values(self, state: Mapping[Value, Storage]) -> NMPattern | None:
        weight = weight_use(self.node)
        if weight is None or self.node.attributes.get("transpose_x") or weight[0] not in state:
            return None
        return find_pattern(state[weight[0]], weight[1])

    def launches(self, lowering: Lowering) -> list[Launch]:
        a, second, *bias = self.node.inputs
        transpose_a, transpose_b = (
            bool(self.node.attributes.get(name)) for name in ("transpose_x", "transpose_y")
        )
        *leading, N = lowering.shape(self.result.spec.shape)
        b: Hashable
        if self.packed:
            axis = self.packed.pattern.axis
            b, bias, batch, K = self.packed_b((axis, 1 - axis)), bias[1:], 0, self.packed.shape[axis]
        else:
            shape = lowering.shape(second.spec.shape)
            b = Weight(second, (0, 1)) if self.has_constant_weight() else second
            batch, K = 0 if _has_one_matrix(self.node) else len(shape) - 2, shape[-1 if transpose_b else -2]
            N = shape[-2 if transpose_b else -1]
        ending = None if self.is_sparse(lowering.state) else self.narrowing()
        c, epilogue = self.ended(lowering, ending)
        M = prod(leading[batch:])
        gemm = Gemm(
            config=self.config,
            a=a,
            b=b,
            c=c,
            bias=next(iter(bias), None),
            epilogue=epilogue,
            ending=ending or FusedEnding(),
            M=M,
            N=N,
            K=K,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            batch=prod(leading[:batch]),
            a_stride=M * K,
        )
        return self.multiply(lowering, gemm)
