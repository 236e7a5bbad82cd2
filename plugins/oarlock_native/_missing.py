"""Without llvmlite, plans run on NumPy. The first pruned model to do so says what it is missing."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import attrs

from oarlock.extension import InterpretedSegment, find_pattern, product_weight

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock.extension import Node, PlanLine, Segment, Storage, Value
    from oarlock_hookspecs import Array, SegmentRunner

_warned = False


@attrs.frozen
class MissingCompiler:
    """Takes the products that could have been sparse, only to watch their weights."""

    reason: str

    def supports(self, node: Node) -> bool:
        return product_weight(node) is not None

    def compile(self, segment: Segment) -> _WatchedSegment:
        return _WatchedSegment(InterpretedSegment(segment), self.reason)


@attrs.frozen
class _WatchedSegment:
    interpreted: InterpretedSegment
    reason: str

    def describe(self, state: Mapping[Value, Storage]) -> Sequence[PlanLine]:
        return self.interpreted.describe(state)

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Array]) -> SegmentRunner:
        runner = self.interpreted.bind(sizes, constants)
        weights = [use for node in self.interpreted.segment.nodes if (use := product_weight(node))]

        def run(inputs: Sequence[Array], state: Mapping[Value, Storage]) -> Sequence[Array]:
            global _warned
            if not _warned and any(find_pattern(state[weight], axis) for weight, axis in weights):
                _warned = True
                warnings.warn(
                    f"this pruned model runs on NumPy, no faster than a dense one, because {self.reason}",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return runner(inputs, state)

        return run
