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


def _stacking(node: Node) -> tuple[int, bool] | None:
    """How many leading axes pick a matrix on the right, and whether all those share the one on the left.

    The other axes add rows. `None` if the operands broadcast in some other way.
    """
    rank = len(node.outputs[0].spec.shape)
    a, b = ([size != 1 for size in ((1,) * rank + one.spec.shape)[-rank:-2]] for one in node.inputs[:2])
    axes = max((axis + 1 for axis, varies in enumerate(b) if varies), default=0)
    if a[:axes] == b[:axes] and not (node.attributes.get("transpose_x") and any(a[axes:])):
        return axes, False
    return None if any(a) else (axes, True)


class MatmulStep(GemmStep):
    """`linear`, packed or not, or `matmul` of stacks that broadcast in a simple way if at all."""

    kind = "product"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name not in ("matmul", "linear"):
            return node.op.name == "oarlock.packed_linear" and takes_packed(node)
        return config_for(node) is not None and _stacking(node) is not None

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
        shares_a = False
        if self.packed:
            axis = self.packed.pattern.axis
            b, bias, batch, K = self.packed_b((axis, 1 - axis)), bias[1:], 0, self.packed.shape[axis]
        else:
            shape = lowering.shape(second.spec.shape)
            b = Weight(second, (0, 1)) if self.has_constant_weight() else second
            (batch, shares_a), K = _stacking(self.node) or (0, False), shape[-1 if transpose_b else -2]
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
            a_stride=0 if shares_a else M * K,
        )
        return self.multiply(lowering, gemm)
