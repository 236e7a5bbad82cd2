"""The plan compiler: cuts a segment into steps, and works out where each value lives."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from oarlock.extension import (
    PlanLine,
    fuse_elementwise,
    lifetimes,
    resolve,
    share_memory,
    weight_use,
)
from oarlock_native._frame import Blueprint, Runner, Workspace
from oarlock_native._memory import CACHE_LINE, round_up
from oarlock_native._products.convolution import ConvolutionStep
from oarlock_native._products.stacked import StackedProductStep
from oarlock_native._products.step import ProductStep
from oarlock_native._steps import LoopStep, OneHotStep, ReductionStep, ViewStep
from oarlock_native._transposing import TransposeStep

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension import Group, Node, Segment, Storage, Value
    from oarlock_native._lowering import Step

_STEP_KINDS = (LoopStep, ProductStep, StackedProductStep, ReductionStep, OneHotStep, TransposeStep, ViewStep)


class NativeCompiler:
    def supports(self, node: Node) -> bool:
        return ConvolutionStep.supports(node) or any(kind.supports(node) for kind in _STEP_KINDS)

    def compile(self, segment: Segment) -> NativeSegment:
        return NativeSegment(segment)


def _step_for(group: Group, segment: Segment) -> Step:
    if ConvolutionStep.supports(group.nodes[0]):
        return ConvolutionStep(group, segment.mutable)
    return next(kind(group) for kind in _STEP_KINDS if kind.supports(group.nodes[0]))


class NativeSegment:
    """Ops that run in one call to machine code."""

    def __init__(self, segment: Segment) -> None:
        groups = fuse_elementwise(segment.nodes, segment.outputs)
        self._segment = segment
        self._steps = [_step_for(group, segment) for group in groups]
        self._owners: dict[Value, Value] = {}  # for each view, the value whose memory it is
        for step in self._steps:
            if isinstance(step, ViewStep):
                (node,) = step.group.nodes
                self._owners[node.outputs[0]] = self._owners.get(node.inputs[0], node.inputs[0])
        self._spans = lifetimes(groups, self._owners)
        self._workspaces: list[Workspace] = []  # idle ones; all sizes share them

    def describe(self, state: Mapping[Value, Storage]) -> list[PlanLine]:
        return [PlanLine(step.group.nodes, f"native {step.label(state)}") for step in self._steps]

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Any]) -> Runner:
        segment = self._segment
        # What outlives the call gets new memory each time. The rest shares one block.
        escaping = dict.fromkeys(self._owners.get(value, value) for value in segment.outputs)
        internal = {
            value: round_up(
                math.prod(resolve(value.spec.shape, sizes)) * value.spec.dtype.itemsize, CACHE_LINE
            )
            for value in self._spans
            if value not in escaping
        }
        offsets, total = share_memory(self._spans, internal)
        blueprint = Blueprint(
            segment=segment,
            steps=self._steps,
            sizes=sizes,
            constants=constants,
            owners=self._owners,
            fresh=[value for value in escaping if value in self._spans],
            offsets=offsets,
            internal_bytes=total,
            weights={use[0] for node in segment.nodes if (use := weight_use(node))},
        )
        return Runner(blueprint, self._workspaces)
