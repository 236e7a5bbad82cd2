"""Products and convolutions on bfloat16 dot products.

Those do twice the work of a float32 multiply-add, which is more than the float32 sparse kernels save. So a
pruned weight is dense, but for a 2:4 matrix in training, which has a kernel of its own on AVX-512.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import attrs

from oarlock_native._gemm.choice import rows_worth_packing
from oarlock_native._gemm.dense import dense_launch
from oarlock_native._kernels.sparse_pairs import sparse_pairs_gemm
from oarlock_native._steps.convolution import ConvolutionStep
from oarlock_native._steps.matmul import MatmulStep

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension.devices import Storage
    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._gemm.config import GemmConfig
    from oarlock_native._gemm.operands import Gemm
    from oarlock_native._lowering.steps import Lowering


_PICKING_ROWS = 8


@functools.cache
def _picking(config: GemmConfig) -> GemmConfig:
    """The dense GEMM's blocking and packing, around the other kernel."""
    kernels = attrs.evolve(
        config.dense,
        tile=lambda form, M, panels: (_PICKING_ROWS, 1),
        gemm=lambda target, mr, panels, form, ending: sparse_pairs_gemm(target, mr, ending),
    )
    return attrs.evolve(config, dense=kernels)


class Bfloat16MatmulStep(MatmulStep):
    kind = "bfloat16 product"

    @staticmethod
    def supports(node: Node) -> bool:
        return MatmulStep.supports(node) and node.inputs[0].spec.dtype.name == "bfloat16"

    def pattern_of_values(self, state: Mapping[Value, Storage]) -> None:
        return None

    def _picks_pairs(self, state: Mapping[Value, Storage]) -> bool:
        target = self.config.target
        if self.has_constant_weight() or target.is_arm or target.has("amx-bf16"):
            return False
        if (pattern := super().pattern_of_values(state)) is None or pattern.keep > 2 or pattern.m % 4:
            return False
        return int(self.node.inputs[1].spec.shape[pattern.axis]) % 4 == 0

    def label(self, state: Mapping[Value, Storage]) -> str:
        return f"sparse 2:4 {self.kind}" if self._picks_pairs(state) else super().label(state)

    def multiply(self, lowering: Lowering, gemm: Gemm) -> list[Launch]:
        if not self._picks_pairs(lowering.state):
            return super().multiply(lowering, gemm)
        sparse_rows = (2 * rows_worth_packing() <= gemm.M) * gemm.M  # these dot products take half as long
        return [
            dense_launch(lowering, attrs.evolve(gemm, config=_picking(gemm.config), M=sparse_rows)),
            dense_launch(lowering, attrs.evolve(gemm, M=gemm.M - sparse_rows)),
        ]


class Bfloat16ConvolutionStep(ConvolutionStep):
    kind = "bfloat16 convolution"

    @staticmethod
    def supports(node: Node) -> bool:
        return ConvolutionStep.supports(node) and node.inputs[0].spec.dtype.name == "bfloat16"

    def pattern_of_values(self, state: Mapping[Value, Storage]) -> None:
        return None
