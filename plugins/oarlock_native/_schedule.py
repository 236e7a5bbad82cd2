"""A segment cut into steps, with all about it that depends on neither sizes nor weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock.extension.devices import lifetimes
from oarlock_native._attention import with_fused_attention
from oarlock_native._casts import with_narrow_storage
from oarlock_native._grouping import steps_of
from oarlock_native._layout import with_channels_last
from oarlock_native._quantized_inputs import with_int8_joined, with_quantized_inputs
from oarlock_native._requantized import with_levels_stored
from oarlock_native._steps.movement import ViewStep
from oarlock_native._widening import with_float32_arithmetic

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.devices import Segment
    from oarlock.extension.programs import Node, Value


class Schedule:
    """The steps, and where their results live.

    Attributes:
        owners: For each view, and each result that is written in place, the value whose memory it is.
        fresh: The results that outlive a call, and so get new memory in each.
        internal: The lifetimes of the other results, which share the arena.
        passing: A place in one list for the arrays that are new in every call: inputs, and fresh results.
        shapes: Theirs, each once, since a decoder has many alike. `passing_shapes` index them.
        weights: The variables whose values decide a kernel or are packed.
        only_packed: Those of them that no step reads as they are stored.
    """

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        nodes: Sequence[Node] = with_narrow_storage(segment.nodes, segment.mutable)
        nodes = _needed(with_float32_arithmetic(nodes, segment.mutable), segment.outputs)
        nodes = with_fused_attention(with_channels_last(nodes, segment), segment)
        nodes = with_quantized_inputs(_needed(nodes, segment.outputs), segment.mutable)
        nodes = with_levels_stored(nodes)
        self.steps = with_int8_joined(steps_of(nodes, segment.outputs, segment.mutable))
        self.owners: dict[Value, Value] = {}
        for node in (step.node for step in self.steps if isinstance(step, ViewStep)):
            self.owners[node.outputs[0]] = self.owners.get(node.inputs[0], node.inputs[0])
        spans = lifetimes([step.group for step in self.steps], self.owners)
        escaping = dict.fromkeys(self.owners.get(value, value) for value in segment.outputs)
        self.fresh = [value for value in escaping if value in spans]
        self.internal = {value: span for value, span in spans.items() if value not in escaping}
        self._work_in_place()
        self.passing = {value: index for index, value in enumerate([*segment.inputs, *self.fresh])}
        self.shapes = tuple(dict.fromkeys(value.spec.shape for value in self.passing))
        self.passing_shapes = [self.shapes.index(value.spec.shape) for value in self.passing]
        self.outputs = [(value, self.passing.get(value)) for value in segment.outputs]

        self.weights = {value for step in self.steps for value in step.weights()}
        self.only_packed = self.weights - segment.mutable
        for step in self.steps:
            read = [value for node in step.group.nodes for value in node.inputs]
            for weight in step.weights():
                read.remove(weight)
            self.only_packed.difference_update(read)

    def _work_in_place(self) -> None:
        spans, owners = self.internal, self.owners
        for index, step in enumerate(self.steps):
            if pair := step.may_overwrite():
                result, old = pair[0], owners.get(pair[1], pair[1])
                readers = [one for one in step.group.inputs if owners.get(one, one) is old]
                is_read_once = sum(one in readers for node in step.group.nodes for one in node.inputs) == 1
                if result in spans and old in spans and spans[old].stop == index + 1 and is_read_once:
                    spans[old] = range(spans[old].start, spans.pop(result).stop)
                    owners.update(
                        {one: old for one, owner in [*owners.items(), (result, result)] if owner is result}
                    )


def _needed(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """Without those that the rewrites have bypassed."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if node.assigned or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]
