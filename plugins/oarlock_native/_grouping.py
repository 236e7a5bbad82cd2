"""Which nodes run as one step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock.extension.devices import fuse_elementwise, merge_runs
from oarlock_native._steps.assembling import AssembleStep
from oarlock_native._steps.attention import AttentionStep
from oarlock_native._steps.bfloat16 import Bfloat16ConvolutionStep, Bfloat16MatmulStep
from oarlock_native._steps.box_sums import BoxSumsStep
from oarlock_native._steps.convolution import ConvolutionStep
from oarlock_native._steps.convolution_gradients import InputGradientStep, WeightGradientStep
from oarlock_native._steps.indexing import (
    AssignRowsStep,
    CountStep,
    FirstMentionsStep,
    GatherStep,
    OneHotStep,
    ScatterAddStep,
    ScatterStep,
)
from oarlock_native._steps.int8 import Int8Step
from oarlock_native._steps.integer import IntegerStep, WholeMatmulStep
from oarlock_native._steps.loops import LoopStep, StepWithEpilogue
from oarlock_native._steps.matmul import MatmulStep
from oarlock_native._steps.movement import CopyStep, StridedSliceStep, TransposeStep, ViewStep
from oarlock_native._steps.pooling import PoolingStep
from oarlock_native._steps.quantizing import QuantizeStep
from oarlock_native._steps.random_words import RandomWordsStep
from oarlock_native._steps.recurrence import RecurrenceStep
from oarlock_native._steps.reductions import ReductionStep, RunningSumStep
from oarlock_native._steps.resizing import ResizeStep
from oarlock_native._steps.tiled import KeptGradientStep, RetilingStep, TiledProductStep
from oarlock_native._steps.transposed_convolution import TransposedConvolutionStep

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.programs import Node, Value
    from oarlock_native._lowering.steps import Step

_STEP_KINDS: tuple[type[Step], ...] = (
    LoopStep,
    ViewStep,
    Int8Step,
    IntegerStep,
    WholeMatmulStep,
    QuantizeStep,
    AttentionStep,
    RecurrenceStep,
    Bfloat16MatmulStep,
    Bfloat16ConvolutionStep,
    MatmulStep,
    ReductionStep,
    TransposeStep,
    ConvolutionStep,
    InputGradientStep,
    WeightGradientStep,
    TransposedConvolutionStep,
    ResizeStep,
    PoolingStep,
    BoxSumsStep,
    CopyStep,
    AssembleStep,
    StridedSliceStep,
    GatherStep,
    ScatterStep,
    RunningSumStep,
    CountStep,
    RandomWordsStep,
    OneHotStep,
    ScatterAddStep,
    AssignRowsStep,
    FirstMentionsStep,
    TiledProductStep,
    KeptGradientStep,
    RetilingStep,
)


def step_kind(node: Node) -> type[Step] | None:
    return next((kind for kind in _STEP_KINDS if kind.supports(node)), None)


def steps_of(nodes: Sequence[Node], outputs: Sequence[Value], mutable: frozenset[Value]) -> list[Step]:
    kinds = {node: step_kind(node) or LoopStep for node in nodes}

    def share_rows(earlier: Sequence[Node], later: Sequence[Node]) -> bool:
        """Whether all are reductions along the last axis of one shape, or loops over it or over its rows."""
        both = [*earlier, *later]
        reductions = [node for node in both if kinds[node] is ReductionStep]
        loops = [node for node in both if kinds[node] is LoopStep and not node.assigned]
        if not reductions or len(reductions) + len(loops) < len(both):
            return False
        shape, read = reductions[0].inputs[0].spec.shape, {value for node in both for value in node.inputs}
        return all(node.outputs[0].spec.shape in (shape, (*shape[:-1], 1)) for node in loops) and all(
            node.inputs[0].spec.shape == shape
            and node.attributes["axes"] == (len(shape) - 1,)
            and (node.attributes["keepdim"] or node.outputs[0] not in read)
            for node in reductions
        )

    def is_epilogue(earlier: Sequence[Node], later: Sequence[Node]) -> bool:
        first, kind = earlier[0], kinds[earlier[0]]
        return (
            len(earlier) == 1
            and issubclass(kind, StepWithEpilogue)
            and kind.takes_epilogue(first)
            and all(kinds[node] is LoopStep and not node.assigned for node in later)
            and later[-1].outputs[0].spec.shape == first.outputs[0].spec.shape
        )

    groups = fuse_elementwise(nodes, outputs)
    for joins in (share_rows, is_epilogue):
        groups = merge_runs([group.nodes for group in groups], outputs, joins)
    steps = []
    for group in groups:
        kind = kinds[group.nodes[0]]
        steps.append((LoopStep if kind is ReductionStep and group.nodes[1:] else kind)(group, mutable))
    return steps
