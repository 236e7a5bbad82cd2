"""What the steps that multiply by a weight, which may be pruned or packed, have in common."""

from __future__ import annotations

import abc
import math
from typing import TYPE_CHECKING

import attrs

from oarlock.extension.sparsity import packed_operands, weight_use
from oarlock_native._gemm.choice import is_too_narrow, pays_in_training, rows_worth_packing, sparse_layout
from oarlock_native._gemm.dense import dense_launch
from oarlock_native._gemm.operands import Gemm, PackedB, config_for
from oarlock_native._gemm.sparse import sparse_launches
from oarlock_native._steps.loops import StepWithEpilogue

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from oarlock.extension.devices import Group, Storage
    from oarlock.extension.programs import Node, Value
    from oarlock.extension.sparsity import NMPattern
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._kernels.sparse_layout import SparseLayout
    from oarlock_native._lowering.steps import Lowering


def takes_packed(node: Node) -> bool:
    """Whether this is a packed op that the sparse kernels can run."""
    packed = packed_operands(node)
    return bool(packed and all(packed.shape) and sparse_layout(packed.pattern) and config_for(node))


class GemmStep(StepWithEpilogue):
    def __init__(self, group: Group, mutable: frozenset[Value]) -> None:
        super().__init__(group, mutable)
        config = config_for(self.node)
        assert config is not None
        self.config, self.packed = config, packed_operands(self.node)

    def weights(self) -> Collection[Value]:
        if self.packed:
            return self.packed[:2] if all(one.kind == "state" for one in self.packed[:2]) else ()
        return self.node.inputs[1:2] if weight_use(self.node) else ()

    def has_constant_weight(self) -> bool:
        return bool(self.weights()) and self.mutable.isdisjoint(self.weights())

    def packed_b(self, order: tuple[int, ...]) -> PackedB:
        assert self.packed is not None
        return PackedB(*self.packed, order, self.has_constant_weight())

    @abc.abstractmethod
    def pattern_of_values(self, state: Mapping[Value, Storage]) -> NMPattern | None:
        """The pattern of a weight that is stored dense, if the sparse kernels could use it."""

    def _layout(self, state: Mapping[Value, Storage]) -> tuple[SparseLayout | None, bool]:
        """The weight's layout, and whether it runs in that."""
        layout = sparse_layout(self.packed.pattern if self.packed else self.pattern_of_values(state))
        if layout is None or (self.packed and not self.has_constant_weight()):
            return layout, layout is not None
        outputs = int(self.result.spec.shape[-1])
        if not self.has_constant_weight():
            return layout, pays_in_training(
                math.prod(map(int, self.node.inputs[1].spec.shape)) // outputs, outputs
            )
        return layout, not is_too_narrow(self.config, outputs)

    def is_sparse(self, state: Mapping[Value, Storage]) -> bool:
        return self._layout(state)[1]

    def label(self, state: Mapping[Value, Storage]) -> str:
        layout, is_sparse = self._layout(state)
        if layout is None:
            return f"dense {self.kind}"
        pattern = f"{layout.keep}:{layout.m}"
        return (
            f"sparse {pattern} {self.kind}" if is_sparse else f"dense {self.kind} (too narrow for {pattern})"
        )

    def multiply(self, lowering: Lowering, gemm: Gemm) -> list[Launch]:
        layout, is_sparse = self._layout(lowering.state)
        if not (layout and is_sparse):
            return [dense_launch(lowering, gemm)]
        if self.packed or self.has_constant_weight():
            return sparse_launches(lowering, gemm, layout)
        sparse_rows = (rows_worth_packing() <= gemm.M) * gemm.M
        return [
            *sparse_launches(lowering, attrs.evolve(gemm, M=sparse_rows), layout),
            dense_launch(lowering, attrs.evolve(gemm, M=gemm.M - sparse_rows)),
        ]
