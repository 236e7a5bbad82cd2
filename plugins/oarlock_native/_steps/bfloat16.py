"""Products and convolutions on bfloat16 dot products.

Those do twice the work of a float32 multiply-add, which is more than 2:4 saves, so a pruned weight is dense.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock_native._steps.convolution import ConvolutionStep
from oarlock_native._steps.matmul import MatmulStep

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension.devices import Storage
    from oarlock.extension.programs import Node, Value


class Bfloat16MatmulStep(MatmulStep):
    kind = "bfloat16 product"

    @staticmethod
    def supports(node: Node) -> bool:
        return MatmulStep.supports(node) and node.inputs[0].spec.dtype.name == "bfloat16"

    def pattern_of_values(self, state: Mapping[Value, Storage]) -> None:
        return None


class Bfloat16ConvolutionStep(ConvolutionStep):
    kind = "bfloat16 convolution"

    @staticmethod
    def supports(node: Node) -> bool:
        return ConvolutionStep.supports(node) and node.inputs[0].spec.dtype.name == "bfloat16"

    def pattern_of_values(self, state: Mapping[Value, Storage]) -> None:
        return None
